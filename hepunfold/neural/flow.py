"""An autoregressive flow on the latent variables of the transport map, for any problem.

The flow (compare Papamakarios, Pavlakou and Murray, arXiv:1705.07057) maps standard normal noise to
the latent variable u of each bin in turn, by TensorFlow Probability's bijectors: a sinh-arcsinh
transformation (Jones and Pewsey, Biometrika 96 (2009) 761), a scale and a shift. Two networks give
their parameters, from the neighbors that `sampling.look_ahead` describes:

1. The *hypernetwork* runs once for each dataset. It passes messages between the features of a bin's
   neighbors, and returns the weights of that bin's conditioner.
2. The *conditioner* runs for each draw, on the neighbors' conditional means. It is small enough to
   cost less than the transport map.

No shape depends on the number of bins, so the conditioner is compiled once.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple, Self

import numpy as np

from hepunfold.neural.backend import Tensor, import_tfp, raise_if_forked, tf
from hepunfold.sampling.look_ahead import (
    DISTANCE_FEATURE,
    FEATURE_COUNT,
    MASK_FEATURE,
    NEIGHBOR_COUNT,
    WIDTH_FEATURE,
    LookAhead,
)
from hepunfold.typing import Array, BoolArray

PRETRAINED_FILE = resources.files("hepunfold.neural") / "pretrained_flow.npz"

# The architecture. Trained flows depend on all of these.
EMBEDDING_SIZE, HIDDEN_UNITS = 32, 16
BOUND_UNIT_BIASES = 0.0, 1.5  # one unit for each, which responds within that many widths of a bound
UNITS_PER_NEIGHBOR = 1 + len(BOUND_UNIT_BIASES)
OUTPUT_COUNT = 4  # shift, log scale, skewness, log tail weight
# Inputs and outputs are bounded, so that an unusual dataset cannot give a degenerate proposal.
MAX_INPUT = 8.0
MAX_SHIFT, MAX_LOG_SCALE, MAX_SKEWNESS, MAX_LOG_TAIL_WEIGHT = 3, 1.0, 0.6, 0.3

BATCH_SIZE = 4096  # draws are padded to this count; a call itself costs as much as 2,000 draws


class FlowParameters(NamedTuple):
    """The trained arrays. The last row of each matrix is a bias."""

    embedding: Tensor
    first_update: Tensor
    second_update: Tensor
    neighbor_head: Tensor
    bin_layer: Tensor
    bin_head: Tensor
    hidden_layer: Tensor
    output_layer: Tensor

    @classmethod
    def initialize(cls, rng: np.random.Generator) -> Self:
        """Draw the parameters of the identity flow, whose output layer is zero."""

        def draw_layer(input_count: int, output_count: int, gain: float = 0.7) -> Array:
            shape = input_count + 1, output_count
            return rng.normal(0, gain / np.sqrt(input_count), shape).astype(np.float32)

        size, neighbor_output_count = EMBEDDING_SIZE, UNITS_PER_NEIGHBOR * (2 + HIDDEN_UNITS) - 2
        return cls(
            draw_layer(FEATURE_COUNT, size),
            draw_layer(4 * size, size, 0.4),
            draw_layer(4 * size, size, 0.4),
            draw_layer(size, neighbor_output_count, 0.2),
            draw_layer(2 * size, size),
            draw_layer(size, 2 * HIDDEN_UNITS + 2 * OUTPUT_COUNT, 0.1),
            draw_layer(HIDDEN_UNITS, HIDDEN_UNITS),
            draw_layer(HIDDEN_UNITS, OUTPUT_COUNT, 0),
        )


class Conditioner(NamedTuple):
    """The weights for one bin, or for several along a first axis. The last axis broadcasts."""

    unit_slopes: Tensor  # [unit, neighbor, 1]
    unit_biases: Tensor
    input_kernel: Tensor  # [hidden unit, unit * neighbor]
    input_bias: Tensor
    hidden_kernel: Tensor
    hidden_bias: Tensor
    output_kernel: Tensor
    output_bias: Tensor


@functools.cache
def load_pretrained_parameters() -> FlowParameters:
    """Return the parameters that ``python -m scripts.train_flow`` has written."""
    with PRETRAINED_FILE.open("rb") as file, np.load(file) as arrays:
        return FlowParameters(**arrays)


@dataclass(frozen=True, eq=False)
class ConditionedFlow:
    """The flow for one transport map. It implements `sampling.transport.BinFlow`."""

    look_ahead: LookAhead
    _packed_conditioners: list[Tensor]

    @classmethod
    def from_parameters(cls, parameters: FlowParameters, look_ahead: LookAhead) -> Self:
        """Run the hypernetwork for all active bins."""
        raise_if_forked()
        conditioners = build_conditioners(parameters, look_ahead.features, look_ahead.correlations)
        # One tensor for each bin, as each argument of a compiled function adds to the call's cost.
        rows = [tf.reshape(weights, [len(weights), -1]) for weights in conditioners]
        return cls(look_ahead, tf.unstack(tf.concat(rows, 1)))

    @property
    def is_active(self) -> BoolArray:
        """The mask of the yields that the flow transforms."""
        return self.look_ahead.is_active

    def transform_bin(
        self, index: int, noise: Array, whitened: Array, conditional_mean: Array
    ) -> tuple[Array, Array]:
        """Map the `noise` of bin `index` to its latent variable. Also returns the log derivatives.

        See `LookAhead.compute_offsets` for the other arguments.
        """
        conditioner = self._packed_conditioners[self.look_ahead.get_row(index)]
        offsets = self.look_ahead.compute_offsets(index, whitened, conditional_mean)
        outputs = np.empty((2, noise.size))
        for start in range(0, noise.size, BATCH_SIZE):
            count = min(BATCH_SIZE, noise.size - start)
            inputs = np.zeros((1 + NEIGHBOR_COUNT, BATCH_SIZE), np.float32)
            inputs[0, :count] = noise[start : start + count]
            inputs[1:, :count] = offsets[:, start : start + count]
            batch_outputs = compile_sampler()(conditioner, tf.constant(inputs))
            outputs[:, start : start + count] = batch_outputs.numpy()[:, :count]
        return outputs[0], outputs[1]


def build_conditioners(
    parameters: Sequence[Tensor], features: Tensor, correlations: Tensor
) -> Conditioner:
    """Run the hypernetwork on the `features` and `correlations` of a `LookAhead`."""
    layers, bin_count = FlowParameters(*parameters), features.shape[0]
    masks = features[..., MASK_FEATURE, None]
    embeddings = masks * _apply_swish(_apply_layer(layers.embedding, features))
    for layer in (layers.first_update, layers.second_update):
        messages = [
            embeddings,
            tf.matmul(correlations, embeddings) / 2,
            tf.broadcast_to(embeddings[:, :1], embeddings.shape),
            tf.broadcast_to(tf.reduce_mean(embeddings, 1, keepdims=True), embeddings.shape),
        ]
        embeddings += masks * _apply_swish(_apply_layer(layer, tf.concat(messages, 2)))

    bound_unit_count = len(BOUND_UNIT_BIASES)
    slopes, biases, input_kernel = tf.split(
        tf.transpose(_apply_layer(layers.neighbor_head, embeddings) * masks, [0, 2, 1]),
        [bound_unit_count, bound_unit_count, -1],
        1,
    )
    # A unit's input is linear in the neighbor's distance from its bound, in conditional widths.
    slopes = -(1 + slopes) * tf.exp(features[:, None, :, WIDTH_FEATURE])
    biases += slopes * tf.sinh(features[:, None, :, DISTANCE_FEATURE])
    biases += np.array(BOUND_UNIT_BIASES, np.float32)[:, None]

    summary = tf.concat([embeddings[:, 0], tf.reduce_mean(embeddings, 1)], 1)
    input_bias, hidden_bias, output_gain, output_bias = tf.split(
        _apply_layer(layers.bin_head, _apply_swish(_apply_layer(layers.bin_layer, summary))),
        [HIDDEN_UNITS, HIDDEN_UNITS, OUTPUT_COUNT, OUTPUT_COUNT],
        1,
    )
    return Conditioner(
        slopes[..., None],
        biases[..., None],
        tf.reshape(input_kernel, [bin_count, HIDDEN_UNITS, -1]),
        input_bias[..., None],
        tf.tile(tf.transpose(layers.hidden_layer[:-1])[None], [bin_count, 1, 1]),
        (hidden_bias + layers.hidden_layer[-1])[..., None],
        (1 + output_gain[..., None]) * tf.transpose(layers.output_layer[:-1]),
        (0.2 * output_bias + layers.output_layer[-1])[..., None],
    )


def build_bijector(conditioner: Conditioner, offsets: Tensor) -> Any:
    """Run a conditioner on `offsets`, [..., neighbor, draw], and return each draw's bijector."""
    offsets = tf.clip_by_value(offsets, -MAX_INPUT, MAX_INPUT)[..., None, :, :]
    bound_inputs = tf.minimum(
        conditioner.unit_slopes * offsets + conditioner.unit_biases, MAX_INPUT
    )
    bound_units = (bound_inputs + tf.sqrt(1 + bound_inputs**2)) / 2  # a smooth rectifier
    units = tf.concat([offsets, bound_units], -3)
    units = tf.reshape(units, [*units.shape[:-3], -1, units.shape[-1]])
    hidden = _apply_swish(tf.matmul(conditioner.input_kernel, units) + conditioner.input_bias)
    hidden += _apply_swish(tf.matmul(conditioner.hidden_kernel, hidden) + conditioner.hidden_bias)
    outputs = (tf.matmul(conditioner.output_kernel, hidden) + conditioner.output_bias) / 4
    shift, log_scale, skewness, log_tail_weight = tf.unstack(tf.tanh(outputs), axis=-2)
    tfb = import_tfp().bijectors
    sinh_arcsinh = tfb.SinhArcsinh(
        skewness=MAX_SKEWNESS * skewness, tailweight=tf.exp(MAX_LOG_TAIL_WEIGHT * log_tail_weight)
    )
    return tfb.Chain(
        [tfb.Shift(MAX_SHIFT * shift), tfb.Scale(log_scale=MAX_LOG_SCALE * log_scale), sinh_arcsinh]
    )


@functools.cache
def compile_sampler() -> Callable[[Tensor, Tensor], Tensor]:
    """Compile the forward pass of one bin.

    Its arguments are the packed conditioner, and the noise stacked on the offsets. It returns the
    latent variable stacked on its log derivative.
    """
    shapes = [
        (len(BOUND_UNIT_BIASES), NEIGHBOR_COUNT, 1),
        (len(BOUND_UNIT_BIASES), NEIGHBOR_COUNT, 1),
        (HIDDEN_UNITS, UNITS_PER_NEIGHBOR * NEIGHBOR_COUNT),
        (HIDDEN_UNITS, 1),
        (HIDDEN_UNITS, HIDDEN_UNITS),
        (HIDDEN_UNITS, 1),
        (OUTPUT_COUNT, HIDDEN_UNITS),
        (OUTPUT_COUNT, 1),
    ]
    sizes = [int(np.prod(shape)) for shape in shapes]

    def transform_batch(packed_conditioner: Tensor, inputs: Tensor) -> Tensor:
        segments = tf.split(packed_conditioner, sizes)
        conditioner = Conditioner(*map(tf.reshape, segments, shapes, strict=True))
        bijector, noise = build_bijector(conditioner, inputs[1:]), inputs[0]
        return tf.stack([bijector.forward(noise), bijector.forward_log_det_jacobian(noise, 0)])

    return tf.function(transform_batch, jit_compile=True, autograph=False).get_concrete_function(
        tf.TensorSpec([sum(sizes)]), tf.TensorSpec([1 + NEIGHBOR_COUNT, BATCH_SIZE])
    )


def _apply_layer(layer: Tensor, inputs: Tensor) -> Tensor:
    return tf.tensordot(inputs, layer[:-1], 1) + layer[-1]


def _apply_swish(x: Tensor) -> Tensor:
    """Return ``swish(2 x) / 2``."""
    return x * (0.5 + 0.5 * tf.tanh(x))
