"""The flow of the NPU paper: one affine autoregressive layer on spectra, conditioned on counts.

The conditioner is a MADE (Germain, Gregor, Murray and Larochelle, arXiv:1502.03509), implemented
by TensorFlow Probability's `AutoregressiveNetwork`.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hepunfold.neural.backend import Tensor, import_tfp, raise_if_forked, tf
from hepunfold.neural.training import Trainer, describe_batch, minimize_loss
from hepunfold.typing import Array, Record

# The settings of the paper.
HIDDEN_UNITS = 16
LEARNING_RATE = 0.001
BATCH_SIZE = 1000

ARRAYS_PER_LAYER = 3  # the masked kernel, the bias and the kernel of the counts
VALIDATION_FRACTION = 0.1
MODE_STEP_COUNT = 1000
MODE_LEARNING_RATE = 0.02  # in standard deviations of the samples
# Records of format 1 with this many arrays have the counts as inputs of the first layer only.
FIRST_LAYER_CONDITIONING_ARRAY_COUNT = 7


@dataclass(frozen=True, eq=False)
class ReferenceFlow:
    """A trained flow on standardized spectra and counts.

    Attributes
    ----------
    parameters
        The weights of the `AutoregressiveNetwork`: for each of its three layers, the masked
        kernel, the bias and the kernel of the counts.
    truth_moments, count_moments
        The mean and the standard deviation of the training data, [2, bin].
    """

    parameters: list[Array]
    truth_moments: Array
    count_moments: Array

    @classmethod
    def train(cls, truth: Array, counts: Array, epochs: int, seed: int) -> Self:
        """Fit a flow to simulated pairs, [pair, bin], by maximum likelihood."""
        raise_if_forked()
        truth_moments, count_moments = _compute_moments(truth), _compute_moments(counts)
        pairs = _standardize(truth, truth_moments), _standardize(counts, count_moments)
        network = _build_network(truth.shape[1], counts.shape[1])
        _initialize_network(network, seed)

        def compute_loss(batch: tuple[Tensor, ...]) -> Tensor:
            truth_batch, count_batch = batch
            return -tf.reduce_mean(_build_distribution(network, count_batch).log_prob(truth_batch))

        validation_count = int(VALIDATION_FRACTION * len(truth))
        Trainer(compute_loss, network.weights, describe_batch(pairs, BATCH_SIZE)).fit(
            tuple(array[validation_count:] for array in pairs),
            step_count=epochs * (len(truth) - validation_count) // BATCH_SIZE,
            learning_rate=LEARNING_RATE,
            seed=seed,
            validation_data=tuple(array[:validation_count] for array in pairs),
        )
        return cls(network.get_weights(), truth_moments, count_moments)

    def sample(self, counts: Array, sample_count: int, rng: np.random.Generator) -> Array:
        """Draw spectra, [sample, bin], given the `counts` of one dataset."""
        noise = rng.standard_normal((sample_count, self.truth_moments.shape[1]), np.float32)
        standardized_truth = self._condition(counts).bijector.forward(tf.constant(noise))
        return _unstandardize(standardized_truth.numpy(), self.truth_moments)

    def compute_log_prob(self, counts: Array, truth: Array) -> Array:
        """Return the log density of spectra, [spectrum, bin], given `counts`."""
        log_prob = self._condition(counts).log_prob(_standardize(truth, self.truth_moments))
        return log_prob.numpy() - np.log(self.truth_moments[1]).sum()

    def find_mode(self, counts: Array, samples: Array) -> Array:
        """Maximize the density with Adam, from the mean of `samples` and scaled by their width."""
        distribution = self._condition(counts)
        standardized_samples = _standardize(samples, self.truth_moments)
        mean, std = standardized_samples.mean(0), standardized_samples.std(0)
        (offset,) = minimize_loss(
            lambda parameters, _: -distribution.log_prob(mean + std * parameters[0][None])[0],
            [np.zeros_like(mean)],
            (np.zeros(1),),  # the loss uses no data
            step_count=MODE_STEP_COUNT,
            batch_size=1,
            learning_rate=MODE_LEARNING_RATE,
            seed=0,
        )
        return _unstandardize(mean + std * offset, self.truth_moments)

    @functools.cached_property
    def _network(self) -> Any:
        network = _build_network(self.truth_moments.shape[1], self.count_moments.shape[1])
        network.set_weights(self.parameters)
        return network

    def _condition(self, counts: Array) -> Any:
        """Return the distribution of standardized spectra, given the `counts` of one dataset."""
        raise_if_forked()
        return _build_distribution(self._network, _standardize(counts[None], self.count_moments))

    def to_record(self) -> Record:
        """Return the record of a saved file."""
        return {
            "parameters": self.parameters,
            "truth_moments": self.truth_moments,
            "count_moments": self.count_moments,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Rebuild a flow from the value of `to_record`."""
        parameters = record["parameters"]
        if len(parameters) == FIRST_LAYER_CONDITIONING_ARRAY_COUNT:
            parameters = _convert_first_layer_conditioning(parameters)
        return cls(parameters, record["truth_moments"], record["count_moments"])


def _compute_moments(values: Array) -> Array:
    std = values.std(0)
    return np.array([values.mean(0), np.where(std > 0, std, 1)])


def _standardize(values: Array, moments: Array) -> Array:
    mean, std = moments
    return ((values - mean) / std).astype(np.float32)


def _unstandardize(standardized_values: Array, moments: Array) -> Array:
    mean, std = moments
    return mean + std * standardized_values


def _build_network(truth_bin_count: int, measured_bin_count: int) -> Any:
    """Build a MADE that gives the shift and the log scale of each bin. Its weights are zero."""
    network = import_tfp().bijectors.AutoregressiveNetwork(
        params=2,
        event_shape=[truth_bin_count],
        conditional=True,
        conditional_event_shape=[measured_bin_count],
        hidden_units=[HIDDEN_UNITS, HIDDEN_UNITS],
        activation="swish",
        kernel_initializer="zeros",
    )
    network.build((None, truth_bin_count))
    return network


def _initialize_network(network: Any, seed: int) -> None:
    """Draw the hidden layers' kernels. The output layer stays zero, which gives the identity."""
    rng = np.random.default_rng(seed)
    for variable in network.weights[:-ARRAYS_PER_LAYER]:
        if variable.shape.rank == 2:
            kernel = rng.normal(0, variable.shape[0] ** -0.5, variable.shape).astype(np.float32)
            # The constraint of a kernel applies its autoregressive mask.
            variable.assign(variable.constraint(kernel) if variable.constraint else kernel)


def _build_distribution(network: Any, standardized_counts: Tensor) -> Any:
    tfp = import_tfp()
    base = tfp.distributions.Sample(tfp.distributions.Normal(0.0, 1.0), network.event_shape)
    bijector = tfp.bijectors.MaskedAutoregressiveFlow(
        lambda truth: network(truth, conditional_input=standardized_counts)
    )
    return tfp.distributions.TransformedDistribution(base, bijector)


def _convert_first_layer_conditioning(parameters: Sequence[Array]) -> list[Array]:
    """Return the weights of an `AutoregressiveNetwork` that computes the same function.

    `parameters` has unmasked kernels, and an output layer with all shifts before all log scales.
    The network applies its masks only in training, so it can hold kernels with other masks.
    """
    kernel_1, count_kernel, bias_1, kernel_2, bias_2, kernel_3, bias_3 = parameters
    truth_bin_count, measured_bin_count = len(kernel_1), len(count_kernel)
    bin_degrees = np.arange(truth_bin_count)
    hidden_degrees = np.arange(HIDDEN_UNITS) * truth_bin_count // HIDDEN_UNITS
    interleaved = np.arange(2 * truth_bin_count).reshape(2, -1).T.ravel()
    return [
        kernel_1 * (bin_degrees[:, None] < hidden_degrees),
        bias_1,
        count_kernel,
        kernel_2 * (hidden_degrees[:, None] <= hidden_degrees),
        bias_2,
        np.zeros((measured_bin_count, HIDDEN_UNITS), np.float32),
        kernel_3[:, interleaved] * (hidden_degrees[:, None] <= bin_degrees.repeat(2)),
        bias_3[interleaved],
        np.zeros((measured_bin_count, 2 * truth_bin_count), np.float32),
    ]
