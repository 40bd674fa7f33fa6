"""The response of one channel under a smooth reweighting of its simulation."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.matrices import scale_columns
from hepunfold.problem import Channel
from hepunfold.shape.point_response import PointResponse
from hepunfold.typing import Array, Matrix

MAX_LOG_WEIGHT = 3.0  # relative to the bin's mean; a step in the spectrum would overshoot further


class ReweightedResponse(NamedTuple):
    """The response at one shape. The matrices include the entries from outside the truth bins."""

    matrix: Matrix  # [measured bin, truth bin]
    point_weights: Array  # for one entry in the point's truth bin
    mean_weights: Array  # of each truth bin, before the normalization


@dataclass(frozen=True, eq=False)
class ChannelReweighter:
    """Weight each point by ``exp(modes @ coefficients)``, normalized within its truth bin.

    Attributes
    ----------
    modes
        The basis functions minus their mean in the point's truth bin, as [point, mode].
    """

    channel: Channel
    points: PointResponse
    modes: Array

    @cached_property
    def outside_counts(self) -> Array:
        """The simulated entries of each measured bin that come from outside the truth bins."""
        return self.points.counts @ self.points.is_outside

    def reweight(self, coefficients: Array) -> ReweightedResponse:
        """Return the response for a log ratio to the simulation of ``modes @ coefficients``."""
        points = self.points
        weights = np.exp((self.modes @ coefficients).clip(-MAX_LOG_WEIGHT, MAX_LOG_WEIGHT))
        truth = self.channel.simulation.truth
        # Negative weights can cancel the sum, so its mean is limited like the weights themselves.
        mean_weights = safe_divide(points.sum_by_bin(points.totals * weights), truth, 1)
        mean_weights = mean_weights.clip(np.exp(-MAX_LOG_WEIGHT), np.exp(MAX_LOG_WEIGHT))
        weights *= self.channel.compute_count_weights(1 / mean_weights)[points.bins]
        return ReweightedResponse(points.build_bin_matrix(weights), weights, mean_weights)

    def fold_outside_entries(self, response: ReweightedResponse, truth: Array) -> Array:
        """Return the part of ``matrix @ truth`` that comes from outside the truth bins."""
        points = self.points
        return points.counts @ (response.point_weights * truth[points.bins] * points.is_outside)

    def differentiate(self, response: ReweightedResponse, truth: Array) -> Array:
        """Return ``d (matrix @ truth) / d coefficients``, as [measured bin, mode]."""
        points, weights = self.points, response.point_weights
        mean_modes = points.sum_by_bin(self.modes.T * (points.totals * weights)).T
        mean_modes /= self.channel.luminosity_fraction
        direct = scale_columns(points.counts, weights * truth[points.bins]) @ self.modes
        return direct - scale_columns(response.matrix, truth) @ mean_modes
