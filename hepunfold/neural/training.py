"""The training loop of the flows and the classifiers: minibatch Adam, compiled with XLA.

Batches are drawn with NumPy and passed to XLA in chunks of many steps. The compiled code therefore
depends on the loss and on the shape of a batch, but not on the number of examples or of steps.
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence

import numpy as np

from hepunfold.neural.backend import Tensor, raise_if_forked, tf, tf_keras
from hepunfold.progress import Task, report_progress
from hepunfold.typing import Array, IndexArray

type LossFunction = Callable[[list[Tensor], tuple[Tensor, ...]], Tensor]
type BatchSpecs = tuple[tf.TensorSpec, ...]
type Shapes = tuple[tuple[int, ...], ...]

ADAM_BETA_1, ADAM_BETA_2, ADAM_EPSILON = 0.9, 0.99, 1e-8  # a small beta_2 suits short trainings
MAX_WARMUP_STEPS = 50
WARMUP_DIVISOR = 4  # a short training spends about a quarter of its steps on the warm-up
MAX_GRADIENT_NORM_RATIO = 4.0  # to the running root mean square of the norm; clips outliers
CHECKPOINT_COUNT = 10
# A chunk is long enough to amortize the call from Python, and bounded in memory.
MAX_CHUNK_STEPS, MAX_CHUNK_BYTES = 100, 2**24
MAX_CACHED_TRAINERS = 32


def minimize_loss(
    loss: LossFunction,
    parameters: Sequence[Array],
    data: tuple[Array, ...],
    *,
    step_count: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
    validation_data: tuple[Array, ...] | None = None,
) -> list[Array]:
    """Minimize `loss` with Adam, a linear warm-up and a cosine decay, and return the parameters.

    Unusually large gradients are clipped, and a step whose gradient is not finite is skipped.

    Parameters
    ----------
    loss
        ``loss(parameters, batch)``, a pure TensorFlow function that returns the mean over the
        batch. Pass the same function object again to reuse the compiled loop.
    parameters
        The initial values.
    data
        Arrays with examples along the first axis. `loss` receives floats as float32.
    step_count, batch_size, learning_rate
        The number of updates, the number of examples in each, and the peak learning rate.
    seed
        Determines the order of the examples, which are shuffled in each epoch.
    validation_data
        Arrays like `data`. If given, the result is the checkpoint with the lowest loss on them.
        The initial values count as a checkpoint.
    """
    raise_if_forked()
    shapes = tuple(array.shape for array in parameters)
    trainer = _thread_cache.get_trainer(loss, shapes, describe_batch(data, batch_size))
    (flat_parameters,) = trainer.variables
    flat_parameters.assign(
        np.concatenate([array.ravel() for array in parameters], dtype=np.float32)
    )
    trainer.fit(
        data,
        step_count=step_count,
        learning_rate=learning_rate,
        seed=seed,
        validation_data=validation_data,
    )
    return [tensor.numpy() for tensor in _unflatten_parameters(flat_parameters, shapes)]


def describe_batch(data: tuple[Array, ...], batch_size: int) -> BatchSpecs:
    """Return the shapes and types of a batch of `data`."""
    return tuple(
        tf.TensorSpec((batch_size, *array.shape[1:]), _get_batch_dtype(array)) for array in data
    )


class Trainer:
    """The compiled loop that minimizes ``compute_loss(batch)`` over TensorFlow `variables`."""

    def __init__(
        self,
        compute_loss: Callable[[tuple[Tensor, ...]], Tensor],
        variables: Sequence[tf.Variable],
        batch_specs: BatchSpecs,
    ) -> None:
        self.variables = list(variables)
        self._compute_loss = compute_loss
        self._batch_size = batch_specs[0].shape[0]
        self._optimizer = tf_keras.optimizers.Adam(
            beta_1=ADAM_BETA_1, beta_2=ADAM_BETA_2, epsilon=ADAM_EPSILON, jit_compile=False
        )
        self._optimizer.build(self.variables)
        self._mean_squared_norm = tf.Variable(0.0)
        self._optimizer_state = [*self._optimizer.variables, self._mean_squared_norm]

        batch_bytes = sum(spec.shape.num_elements() * spec.dtype.size for spec in batch_specs)
        self._chunk_steps = max(1, min(MAX_CHUNK_STEPS, MAX_CHUNK_BYTES // batch_bytes))
        chunk_specs = tuple(
            tf.TensorSpec((self._chunk_steps, *spec.shape), spec.dtype) for spec in batch_specs
        )
        # A concrete function, because TensorFlow logs a warning about functions traced often.
        compiled_function = tf.function(self._run_chunk, jit_compile=True, autograph=False)
        self._run_compiled_chunk = compiled_function.get_concrete_function(
            chunk_specs, tf.TensorSpec([self._chunk_steps]), tf.TensorSpec([], tf.int32)
        )

    def fit(
        self,
        data: tuple[Array, ...],
        *,
        step_count: int,
        learning_rate: float,
        seed: int,
        validation_data: tuple[Array, ...] | None = None,
    ) -> None:
        """Train the variables from their current values. See `minimize_loss` for the options."""
        for variable in self._optimizer_state:
            variable.assign(tf.zeros_like(variable))
        batches = _BatchSampler(data, self._batch_size, seed)
        learning_rates = _compute_learning_rates(step_count, learning_rate)
        with report_progress("Training steps", step_count) as task:
            if validation_data is None:
                self._run_steps(batches, learning_rates, task)
                return

            best_loss = self._compute_validation_loss(validation_data, seed)
            best_values = _read_variables(self.variables)
            for stage_rates in np.array_split(learning_rates, CHECKPOINT_COUNT):
                self._run_steps(batches, stage_rates, task)
                validation_loss = self._compute_validation_loss(validation_data, seed)
                if validation_loss < best_loss:
                    best_loss, best_values = validation_loss, _read_variables(self.variables)
        _assign_variables(self.variables, best_values)

    def _compute_validation_loss(self, data: tuple[Array, ...], seed: int) -> float:
        """Run one epoch at a learning rate of zero, which saves compiling a second function."""
        batches = _BatchSampler(data, self._batch_size, seed)
        saved_state = _read_variables(self._optimizer_state)
        loss = self._run_steps(batches, np.zeros(batches.batches_per_epoch, np.float32))
        _assign_variables(self._optimizer_state, saved_state)
        return loss if math.isfinite(loss) else math.inf

    def _run_steps(
        self, batches: _BatchSampler, learning_rates: Array, task: Task | None = None
    ) -> float:
        """Take one step for each learning rate, and return the sum of the losses."""
        total_loss = 0.0
        for start in range(0, len(learning_rates), self._chunk_steps):
            chunk_rates = learning_rates[start : start + self._chunk_steps]
            chunk_loss = self._run_compiled_chunk(
                batches.draw_chunk(len(chunk_rates), self._chunk_steps),
                tf.constant(np.resize(chunk_rates, self._chunk_steps)),
                tf.constant(len(chunk_rates)),
            )
            total_loss += float(chunk_loss)
            if task:
                task.advance(len(chunk_rates))
        return total_loss

    def _run_chunk(
        self, chunk: tuple[Tensor, ...], learning_rates: Tensor, step_count: Tensor
    ) -> Tensor:
        """Take the first `step_count` steps of a chunk. This is the function that XLA compiles."""

        def run_step(step: Tensor, total_loss: Tensor) -> tuple[Tensor, Tensor]:
            batch = tuple(tf.gather(array, step) for array in chunk)
            return step + 1, total_loss + self._take_step(batch, tf.gather(learning_rates, step))

        return tf.while_loop(lambda step, _: step < step_count, run_step, (0, 0.0))[1]

    def _take_step(self, batch: tuple[Tensor, ...], learning_rate: Tensor) -> Tensor:
        """Take one step of Adam, and return the loss before it."""
        with tf.GradientTape() as tape:
            loss = self._compute_loss(batch)
        gradients = tape.gradient(loss, self.variables)
        is_finite = tf.math.is_finite(_compute_squared_norm(gradients))
        gradients = [tf.where(is_finite, gradient, 0.0) for gradient in gradients]
        gradients = self._clip_gradients(gradients)
        self._optimizer.learning_rate.assign(tf.where(is_finite, learning_rate, 0.0))
        self._optimizer.apply_gradients(zip(gradients, self.variables, strict=True))
        return loss

    def _clip_gradients(self, gradients: list[Tensor]) -> list[Tensor]:
        """Limit the norm of `gradients` relative to its running average, and update that."""
        completed_steps = tf.cast(self._optimizer.iterations, tf.float32)
        bias_correction = 1 - ADAM_BETA_2 ** tf.maximum(completed_steps, 1.0)
        limit = MAX_GRADIENT_NORM_RATIO**2 * self._mean_squared_norm / bias_correction
        squared_norm = _compute_squared_norm(gradients)
        scale = tf.where((squared_norm > limit) & (limit > 0), tf.sqrt(limit / squared_norm), 1.0)
        self._mean_squared_norm.assign_add(
            (1 - ADAM_BETA_2) * (scale**2 * squared_norm - self._mean_squared_norm)
        )
        return [scale * gradient for gradient in gradients]


def _create_flat_trainer(loss: LossFunction, shapes: Shapes, batch_specs: BatchSpecs) -> Trainer:
    """Hold all parameters in one variable, as one update is faster than one for each array."""
    flat_parameters = tf.Variable(tf.zeros(sum(map(math.prod, shapes))))

    def compute_loss(batch: tuple[Tensor, ...]) -> Tensor:
        return loss(_unflatten_parameters(flat_parameters, shapes), batch)

    return Trainer(compute_loss, [flat_parameters], batch_specs)


def _unflatten_parameters(flat_parameters: tf.Variable, shapes: Shapes) -> list[Tensor]:
    segments = tf.split(flat_parameters, list(map(math.prod, shapes)))
    return list(map(tf.reshape, segments, shapes, strict=True))


def _read_variables(variables: Sequence[tf.Variable]) -> list[Array]:
    return [variable.numpy() for variable in variables]


def _assign_variables(variables: Sequence[tf.Variable], values: Sequence[Array]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _compute_squared_norm(gradients: list[Tensor]) -> Tensor:
    return tf.add_n([tf.reduce_sum(gradient * gradient) for gradient in gradients])


class _BatchSampler:
    """An infinite sequence of batches. Each epoch is a new permutation of the examples."""

    def __init__(self, data: tuple[Array, ...], batch_size: int, seed: int) -> None:
        self._data = [np.ascontiguousarray(array, _get_batch_dtype(array)) for array in data]
        self._batch_size = batch_size
        self.batches_per_epoch = math.ceil(len(data[0]) / batch_size)
        self._rng = np.random.default_rng(seed)
        self._pending_indices = np.empty(0, np.intp)

    def draw_chunk(self, batch_count: int, padded_count: int) -> tuple[Tensor, ...]:
        """Return the next `batch_count` batches, repeated to [padded_count, batch size, ...]."""
        indices = self._draw_indices(batch_count * self._batch_size)
        padded_indices = np.resize(indices, (padded_count, self._batch_size))
        return tuple(tf.constant(array.take(padded_indices, axis=0)) for array in self._data)

    def _draw_indices(self, count: int) -> IndexArray:
        example_count, indices = len(self._data[0]), self._pending_indices
        epoch_count = math.ceil((count - len(indices)) / example_count)
        if epoch_count > 0:
            epochs = [self._rng.permutation(example_count) for _ in range(epoch_count)]
            indices = np.concatenate([indices, *epochs])
        self._pending_indices = indices[count:]
        return indices[:count]


def _compute_learning_rates(step_count: int, peak_rate: float) -> Array:
    """Return the learning rate of each step: a cosine decay, times a linear warm-up."""
    schedules, steps = tf_keras.optimizers.schedules, np.arange(step_count, dtype=np.float32)
    warmup_steps = min(MAX_WARMUP_STEPS, 1 + step_count // WARMUP_DIVISOR)
    warmup = schedules.PolynomialDecay(0.0, warmup_steps, end_learning_rate=1.0)
    decay = schedules.CosineDecay(float(peak_rate), max(step_count, 1))
    return (warmup(steps + 1) * decay(steps)).numpy()


def _get_batch_dtype(array: Array) -> np.dtype:
    return np.dtype(np.float32) if array.dtype.kind == "f" else array.dtype


class _ThreadCache(threading.local):
    """A trainer has mutable variables, so threads must not share one."""

    def __init__(self) -> None:
        self.get_trainer = functools.lru_cache(MAX_CACHED_TRAINERS)(_create_flat_trainer)


_thread_cache = _ThreadCache()
