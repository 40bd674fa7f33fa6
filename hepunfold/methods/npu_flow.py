"""Condition the pretrained flow on a transport map, test it there, and fine-tune it.

`parameters` are the arrays of a fine-tuned flow by name, or None for the pretrained flow.
TensorFlow is imported only when a flow has bins to transform.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hepunfold.likelihood.log_posterior import LogPosterior
from hepunfold.progress import report_progress, track_progress
from hepunfold.sampling.importance import draw_weighted_sample
from hepunfold.sampling.look_ahead import LookAhead
from hepunfold.sampling.sample import PosteriorSample
from hepunfold.sampling.transport import Flow, MixtureTransportMap, TransportMap
from hepunfold.typing import Array, Record

# Relative to the largest weight of a mixture. Lighter components have too few draws for a call.
MIN_COMPONENT_WEIGHT_RATIO = 0.3

PILOT_DRAW_COUNT = 2000  # to compare the proposals with and without the flow
# The flow must reduce 1 - efficiency to this fraction, within the pilot's noise. With a smaller
# gain, rare large weights that the pilot misses can make it worse than the map.
MAX_INEFFICIENCY_RATIO, EFFICIENCY_TOLERANCE = 0.9, 0.005
# Below this efficiency of the map, single outliers decide the pilot's efficiencies. The flow then
# also passes if it narrows the range of the log weights to this fraction.
MAX_DEFICIENT_EFFICIENCY, MAX_LOG_WEIGHT_RANGE_RATIO = 0.5, 0.6
LOG_WEIGHT_QUANTILES = 0.05, 0.95  # their range is robust against single outliers
MIN_LOG_WEIGHT = -1e300  # replaces -inf, between which a quantile would be NaN

# Measured costs, in units of one draw from the transport map.
FLOW_COST = 1.2  # for each draw, of which TensorFlow computes at least `MIN_FLOW_DRAW_COUNT`
MIN_FLOW_DRAW_COUNT = 4096
# Fine-tuning costs a number of draws, and training steps that equal a number of draws times bins.
FINE_TUNING_DRAW_COUNT, FINE_TUNING_VALUE_COUNT = 70_000, 2e7
FINE_TUNING_GAIN = 0.15  # the fraction of the excess draws that fine-tuning saves
RESAMPLING_EFFICIENCY = 0.1  # below about this, resampling keeps the cost from growing

# The limits within which a fine-tuned flow replaces the pretrained one.
MIN_REUSE_LUMINOSITY, MAX_REUSE_LUMINOSITY = 0.2, 15.0
MAX_SHAPE_DISTANCE = 0.5  # relative L1 distance between luminosity-scaled spectra

DRAWS_PER_DATASET = 4096
EXAMPLES_PER_BIN, MAX_BINS_PER_DATASET = 20, 40
VALIDATION_STRIDE = 5  # every fifth dataset is held out
STEP_COUNT, LEARNING_RATE = 800, 5e-4


def build_flow(parameters: Record | None, transport_map: TransportMap) -> Flow | None:
    """Condition the flow on the main components of a map. Returns None if no bin is active."""
    components = [transport_map.dominant_component]
    if isinstance(transport_map, MixtureTransportMap):
        weights = transport_map.mixture_weights
        indices = np.flatnonzero(weights >= MIN_COMPONENT_WEIGHT_RATIO * weights.max())
        components = [transport_map.components[index] for index in indices.tolist()]
    look_aheads = {component: LookAhead.from_map(component) for component in components}
    look_aheads = {key: value for key, value in look_aheads.items() if value.is_active.any()}
    if not look_aheads:
        return None

    from hepunfold.neural.flow import ConditionedFlow, FlowParameters, load_pretrained_parameters

    arrays = FlowParameters(**parameters) if parameters else load_pretrained_parameters()
    return {
        component: ConditionedFlow.from_parameters(arrays, look_ahead)
        for component, look_ahead in look_aheads.items()
    }.get


@dataclass(frozen=True, eq=False)
class FlowPilot:
    """Small samples from a transport map with and without the flow, from the same noise."""

    transport_map: TransportMap
    seed: Sequence[int]

    @property
    def map_efficiency(self) -> float:
        """The efficiency of the transport map alone."""
        return self._map_draws.compute_efficiency()

    def draw_with_flow(self, parameters: Record | None) -> PosteriorSample:
        """Return the weighted draws with the flow."""
        flow = build_flow(parameters, self.transport_map)
        return self._draw(flow) if flow else self._map_draws

    def accepts(self, parameters: Record | None) -> bool:
        """Return False if the flow gains too little, or is harmful as on a very unusual problem."""
        draws = self.draw_with_flow(parameters)
        max_inefficiency = MAX_INEFFICIENCY_RATIO * (1 - self.map_efficiency) + EFFICIENCY_TOLERANCE
        return 1 - draws.compute_efficiency() < max_inefficiency or (
            self.map_efficiency < MAX_DEFICIENT_EFFICIENCY
            and _compute_log_weight_range(draws)
            < MAX_LOG_WEIGHT_RANGE_RATIO * _compute_log_weight_range(self._map_draws)
        )

    @cached_property
    def _map_draws(self) -> PosteriorSample:
        return self._draw(None)

    def _draw(self, flow: Flow | None) -> PosteriorSample:
        rng = np.random.default_rng(self.seed)
        return draw_weighted_sample(self.transport_map, PILOT_DRAW_COUNT, rng, flow)


def is_flow_faster(map_efficiency: float, sample_count: int) -> bool:
    """Return True if an exact flow would reach `sample_count` sooner than the map alone."""
    flow_cost = sample_count + FLOW_COST * max(sample_count, MIN_FLOW_DRAW_COUNT)
    return map_efficiency * flow_cost < sample_count


def is_fine_tuning_faster(pilot: FlowPilot, sample_count: int) -> bool:
    """Return True if fine-tuning should save more draws than it costs, for `sample_count`."""
    yield_count = pilot.transport_map.dominant_component.posterior.parameters.yield_count
    cost = FINE_TUNING_DRAW_COUNT + FINE_TUNING_VALUE_COUNT / yield_count

    def is_profitable(efficiency: float) -> bool:
        excess_count = sample_count * (1 / max(efficiency, RESAMPLING_EFFICIENCY) - 1)
        return FINE_TUNING_GAIN * excess_count > cost

    return is_profitable(pilot.map_efficiency) and is_profitable(
        pilot.draw_with_flow(None).compute_efficiency()
    )


def is_flow_reusable(trained_scale: Array, flat_posterior: LogPosterior) -> bool:
    """Return True if a dataset resembles the one whose prior had `trained_scale`."""
    scale = flat_posterior.prior.scale
    if scale.shape != trained_scale.shape:
        return False
    luminosity = scale.sum() / trained_scale.sum()
    shape_distance = np.abs(scale / luminosity - trained_scale).sum() / trained_scale.sum()
    return bool(
        MIN_REUSE_LUMINOSITY < luminosity < MAX_REUSE_LUMINOSITY
        and shape_distance < MAX_SHAPE_DISTANCE
    )


def fine_tune_flow(training_maps: Sequence[TransportMap], rng: np.random.Generator) -> Record:
    """Continue the training of the pretrained flow on these maps, and return its parameters.

    The result is the checkpoint with the lowest loss on held-out maps, which can be the start.
    """
    from hepunfold.neural.flow import load_pretrained_parameters
    from hepunfold.neural.flow_training import concatenate_examples, draw_examples, train_flow

    parameters, examples = load_pretrained_parameters(), []
    for transport_map in track_progress(training_maps, "Drawing training examples"):
        map_examples = draw_examples(
            parameters,
            transport_map.dominant_component,
            rng,
            draw_count=DRAWS_PER_DATASET,
            examples_per_bin=EXAMPLES_PER_BIN,
            max_bin_count=MAX_BINS_PER_DATASET,
        )
        examples += [map_examples] if map_examples else []
    if len(examples) > 1:
        validation_examples = concatenate_examples(examples[::VALIDATION_STRIDE])
        del examples[::VALIDATION_STRIDE]
        with report_progress("Fine-tuning the flow"):
            parameters = train_flow(
                parameters,
                concatenate_examples(examples),
                step_count=STEP_COUNT,
                learning_rate=LEARNING_RATE,
                seed=int(rng.integers(2**31)),
                validation_examples=validation_examples,
            )
    return parameters._asdict()


def _compute_log_weight_range(draws: PosteriorSample) -> float:
    lower, upper = np.quantile(np.maximum(draws.log_weights, MIN_LOG_WEIGHT), LOG_WEIGHT_QUANTILES)
    return float(upper - lower)
