"""Train the flow by maximum likelihood on weighted draws, both to pretrain and to fine-tune it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hepunfold.neural.backend import Tensor, tf
from hepunfold.neural.flow import (
    ConditionedFlow,
    FlowParameters,
    build_bijector,
    build_conditioners,
)
from hepunfold.neural.training import minimize_loss
from hepunfold.sampling.look_ahead import LookAhead
from hepunfold.sampling.transport import GaussianTransportMap
from hepunfold.sampling.weights import find_tempering_exponent
from hepunfold.statistics import normalize_log_weights, resample_systematically
from hepunfold.typing import Array, BoolArray

DRAWS_PER_EXAMPLE = 64  # draws of one bin, which share one evaluation of the hypernetwork
BATCH_SIZE = 32
MIN_EFFICIENCY = 0.03  # weights are tempered to this, as more uneven ones leave too few draws
MAX_LOG_DENSITY_RATIO = 5.0  # bounds the exponential in the loss


class Examples(NamedTuple):
    """Draws of single bins. Each array has the examples along its first axis.

    Attributes
    ----------
    features, correlations, offsets
        The inputs of the flow; see `LookAhead`.
    latent, log_proposal
        The bin's latent variable u, and its conditional log density when it was drawn.
    weights, control_weights
        The weights that make the draws follow the posterior, and a multiple of the proposal.
    """

    features: Array
    correlations: Array
    offsets: Array
    latent: Array
    log_proposal: Array
    weights: Array
    control_weights: Array


@dataclass(frozen=True, eq=False)
class _RecordingFlow:
    """A `BinFlow` that keeps the offsets, u and its log density for each bin of `records`."""

    flow: ConditionedFlow
    records: dict[int, tuple[Array, ...]] = field(default_factory=dict)

    @property
    def is_active(self) -> BoolArray:
        return self.flow.is_active

    def transform_bin(
        self, index: int, noise: Array, whitened: Array, conditional_mean: Array
    ) -> tuple[Array, Array]:
        latent, log_derivatives = self.flow.transform_bin(index, noise, whitened, conditional_mean)
        if index in self.records:
            offsets = self.flow.look_ahead.compute_offsets(index, whitened, conditional_mean)
            self.records[index] = offsets, latent.copy(), -(noise**2) / 2 - log_derivatives
        return latent, log_derivatives


def draw_examples(
    parameters: FlowParameters,
    transport_map: GaussianTransportMap,
    rng: np.random.Generator,
    *,
    draw_count: int,
    examples_per_bin: int,
    max_bin_count: int,
) -> Examples | None:
    """Draw `draw_count` times from the flow, and resample examples for some of its active bins.

    Returns None if no bin is active.
    """
    look_ahead = LookAhead.from_map(transport_map)
    if not look_ahead.is_active.any():
        return None
    bins = rng.permutation(np.flatnonzero(look_ahead.is_active))[:max_bin_count].tolist()
    flow = ConditionedFlow.from_parameters(parameters, look_ahead)
    recorder = _RecordingFlow(flow, dict.fromkeys(bins, ()))
    noise = rng.standard_normal((transport_map.latent_size, draw_count))
    log_weights = transport_map.transform(noise, lambda _: recorder).log_weights
    exponent = find_tempering_exponent(log_weights, MIN_EFFICIENCY)
    weights = draw_count * normalize_log_weights(exponent * log_weights)

    # The control variate helps as far as the weights are equal, so the efficiency scales it.
    control_weight = 1 / np.mean(weights**2)
    frequencies = (weights + control_weight) / (1 + control_weight)
    example_draw_count = examples_per_bin * DRAWS_PER_EXAMPLE
    examples = []
    for index in bins:
        order = rng.permutation(draw_count)  # so that each bin gets other draws
        selected = resample_systematically(frequencies[order] / draw_count, example_draw_count, rng)
        draws, row = order[selected].reshape(examples_per_bin, -1), look_ahead.get_row(index)
        offsets, latent, log_proposal = recorder.records[index]
        examples.append(
            Examples(
                look_ahead.features[[row] * examples_per_bin],
                look_ahead.correlations[[row] * examples_per_bin],
                offsets[:, draws].swapaxes(0, 1),
                latent[draws],
                log_proposal[draws],
                weights[draws] / frequencies[draws],
                control_weight / frequencies[draws],
            )
        )
    return concatenate_examples(examples)


def concatenate_examples(examples: Sequence[Examples]) -> Examples:
    """Join several sets of examples, in float32."""
    return Examples(
        *(np.concatenate(arrays, dtype=np.float32) for arrays in zip(*examples, strict=True))
    )


def train_flow(
    parameters: FlowParameters,
    examples: Examples,
    *,
    step_count: int,
    learning_rate: float,
    seed: int,
    validation_examples: Examples | None = None,
) -> FlowParameters:
    """Return the parameters after training. See `minimize_loss` for the options."""
    arrays = minimize_loss(
        compute_loss,
        parameters,
        examples,
        step_count=step_count,
        batch_size=BATCH_SIZE,
        learning_rate=learning_rate,
        seed=seed,
        validation_data=validation_examples,
    )
    return FlowParameters(*arrays)


def compute_loss(parameters: list[Tensor], batch: tuple[Tensor, ...]) -> Tensor:
    """Return the negative weighted log likelihood of one bin, relative to the proposal."""
    examples = Examples(*batch)
    conditioners = build_conditioners(parameters, examples.features, examples.correlations)
    bijector = build_bijector(conditioners, examples.offsets)
    noise = bijector.inverse(examples.latent)
    log_density = bijector.inverse_log_det_jacobian(examples.latent, 0) - noise**2 / 2
    log_ratio = log_density - examples.log_proposal
    # The density ratio has a mean of 1 under the proposal, for any flow. As a control variate, it
    # cancels the noise of the log likelihood when the proposal approaches the posterior.
    control_variate = tf.exp(tf.minimum(log_ratio, MAX_LOG_DENSITY_RATIO)) - 1
    return tf.reduce_mean(examples.control_weights * control_variate - examples.weights * log_ratio)
