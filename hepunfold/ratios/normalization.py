"""The normalization Z(theta) of a learned ratio: its mean over the reference, ideally 1.

The log likelihood of N events contains N log Z(theta), so the percent-level errors that training
leaves in Z would shift a fit by several standard deviations. Dividing the ratio by Z removes them.

Z is estimated by multiple importance sampling with the balance heuristic (Veach and Guibas,
SIGGRAPH 1995), and interpolated in theta with radial basis functions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from hepunfold.ratios.classifier import MAX_LOG_RATIO
from hepunfold.ratios.events import Sample
from hepunfold.ratios.scaling import FeatureScaler
from hepunfold.typing import Array

# These limit the cost, which is the product of the two for each member of the ensemble.
GROUP_SIZE = 256
MAX_EVENT_COUNT = 200_000
# There are NODE_COUNT_FACTOR * parameters^2 interpolation nodes. Their cost is cubic.
NODE_COUNT_FACTOR, MAX_NODE_COUNT = 64, 512
MIN_NORMALIZATION = 1e-3  # negative weights can make an estimate non-positive
# They can also cancel a group's density, which is otherwise about the sum of its ratios.
MIN_DENSITY_FRACTION = 0.05


@dataclass(frozen=True)
class Normalization:
    """``log_values[node, member]`` of Z at scaled ``nodes[node, parameter]``."""

    nodes: Array
    log_values: Array

    @classmethod
    def estimate(
        cls,
        nodes: Array,
        predict_log_ratios: Callable[[Array, Array], Array],
        sample: Sample,
        theta: Array,
        reference: Sample | None,
        theta_scaler: FeatureScaler,
        rng: np.random.Generator,
    ) -> Self:
        """Integrate the ratio whose logarithm is ``predict_log_ratios(events, points)``.

        That function returns an array [member, event, point], and the `nodes` are from
        `choose_nodes`. The reference alone has too few events where a distant theta has its
        density, so each group of reference events is pooled with a group of events from `sample`,
        whose parameters are `theta`.

        Without a `reference`, all of `sample` is used. That gives Z up to a constant factor, and
        its dependence on theta is then free of the errors of the ratio to the reference.
        """
        if reference is None:
            event_count, reference = len(theta), Sample(sample.events[:0], sample.weights[:0])
        else:
            event_count = min(max(len(theta), len(reference.events)), MAX_EVENT_COUNT)
        group_count = min(1 + event_count // GROUP_SIZE, len(theta))
        sample_groups, reference_groups = (
            np.array_split(rng.permutation(len(events))[:event_count], group_count)
            for events in (sample.events, reference.events)
        )
        sample_weights = sample.weights / sample.weights.mean()
        reference_weights = reference.weights * len(reference.weights) / reference.weights.sum()

        total = np.zeros(())
        for sample_rows, reference_rows in zip(sample_groups, reference_groups, strict=True):
            events = np.concatenate([sample.events[sample_rows], reference.events[reference_rows]])
            weights = np.append(sample_weights[sample_rows], reference_weights[reference_rows])
            log_ratios = predict_log_ratios(events, np.concatenate([theta[sample_rows], nodes]))
            total = total + _integrate_group(log_ratios, weights, len(sample_rows))
        normalizations = np.maximum(total.T / group_count, MIN_NORMALIZATION)
        return cls(theta_scaler.transform(nodes), np.log(normalizations))

    def interpolate(self, scaled_theta: Array) -> Array:
        """Return ``log Z[member, point]`` at ``scaled_theta[point, parameter]``."""
        return self._interpolator(scaled_theta).T

    @cached_property
    def _interpolator(self) -> Callable[[Array], Array]:
        from scipy.interpolate import RBFInterpolator

        return RBFInterpolator(self.nodes, self.log_values, kernel="quintic")


def _integrate_group(log_ratios: Array, weights: Array, sample_size: int) -> Array:
    """Return one group's estimate of ``Z[member, node]``.

    In ``log_ratios[member, event, point]``, the first `sample_size` events are from the sample
    and the others from the reference. The first `sample_size` points are the theta of those
    events, and the others are the nodes.
    """
    ratios = np.exp(np.minimum(log_ratios, MAX_LOG_RATIO))
    sample_ratios, node_ratios = ratios[..., :sample_size], ratios[..., sample_size:]
    sample_weights, reference_size = weights[:sample_size], len(weights) - sample_size

    # Each theta counts with the weight of its event. An event's true theta counts with the mean
    # weight 1 instead, because the event's weight multiplies its importance weight.
    sample_density = sample_ratios @ sample_weights.astype(ratios.dtype)
    matched_ratios = np.diagonal(sample_ratios, axis1=1, axis2=2)
    sample_density[:, :sample_size] += (1 - sample_weights) * matched_ratios
    min_density = MIN_DENSITY_FRACTION * sample_ratios.sum(2) + np.finfo(ratios.dtype).tiny
    proposal_density = np.maximum(sample_density, min_density) + reference_size
    importance_weights = (weights / proposal_density).astype(ratios.dtype)
    return (importance_weights[:, None] @ node_ratios)[:, 0]


def choose_nodes(theta: Array, rng: np.random.Generator) -> Array:
    """Return a Halton design in the quantiles of each parameter, including both extremes."""
    from scipy.stats import qmc

    parameter_count = theta.shape[1]
    node_count = min(NODE_COUNT_FACTOR * parameter_count**2, MAX_NODE_COUNT)
    design = qmc.Halton(parameter_count, seed=rng).random(node_count)
    quantiles = (design - design.min(0)) / np.ptp(design, axis=0)
    return np.transpose(
        [np.quantile(np.unique(theta[:, i]), quantiles[:, i]) for i in range(parameter_count)]
    )
