"""The expected signal as a function of the shape of the truth, and of its bin contents.

The log ratio of the truth to the simulation is a sum of modes with coefficients a. Their means over
each truth bin give its content t(a), and their variation within it the response E(a).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hepunfold.linalg import safe_divide, to_dense
from hepunfold.matrices import compute_column_sums, scale_rows, stack_rows
from hepunfold.problem import Problem
from hepunfold.shape.basis import Basis
from hepunfold.shape.coordinates import Coordinate, describe_missing_interior
from hepunfold.shape.point_response import PointResponse, build_point_response, compute_centers
from hepunfold.shape.reweighting import ChannelReweighter
from hepunfold.typing import Array, Matrix

# On an axis of n bins, a ratio that changes by a factor e biases a bin by about 0.3 / n.
MAX_AXIS_BINS = 500
MAX_DENSE_CELLS = 250_000  # the correction of a larger matrix adds no distant elements to it
MAX_MODE_VALUES = 50_000_000  # modes times points; more would take several GB
MAX_LOG_RATIO = 30  # prevents an overflow in bins that the data do not constrain


class ShapeExpansion(NamedTuple):
    """The model at one shape. The signal excludes the entries that the fake model adds."""

    truth: Array
    matrix: Matrix  # E, as [measured bin, truth bin]
    jacobian: Array  # of ``E t`` at fixed t, as [measured bin, mode]
    total_jacobian: Array  # the same, with t following the coefficients
    outside_change: Array  # the part of ``(E - P) t`` that is due to entries outside the bins


@dataclass(frozen=True, eq=False)
class ShapeModel:
    """The part of the shape correction that depends only on the simulation.

    Attributes
    ----------
    reweighters
        One for each channel with signal.
    bin_modes
        The mean of each mode over the simulated entries, as [truth bin, mode].
    """

    problem: Problem
    basis: Basis
    reweighters: Sequence[ChannelReweighter]
    bin_modes: Array

    @property
    def is_estimated(self) -> bool:
        """True if a resolution model, and not sub-bins, has located the entries of a channel."""
        return any(reweighter.points.is_estimated for reweighter in self.reweighters)

    @property
    def is_large(self) -> bool:
        """True if the corrected response must be as sparse as the simulated one."""
        return self.problem.measured_bin_count * self.problem.truth_binning.size > MAX_DENSE_CELLS

    @cached_property
    def simulated_expansion(self) -> ShapeExpansion:
        """The expansion at a = 0, for the simulated spectrum."""
        return self.expand(np.zeros(self.basis.kinds.size), 1)

    def compute_max_deviation(self, coefficients: Array) -> float:
        """Return the largest deviation of the log ratio inside a truth bin from its mean there."""
        return max(
            np.abs(reweighter.modes @ coefficients).max(
                where=~reweighter.points.is_outside, initial=0
            )
            for reweighter in self.reweighters
        )

    def expand(self, coefficients: Array, scale: float) -> ShapeExpansion:
        """Evaluate the model at `coefficients`, for `scale` times the simulated spectrum."""
        problem = self.problem
        responses = [reweighter.reweight(coefficients) for reweighter in self.reweighters]
        log_ratios = (self.bin_modes @ coefficients).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        truth = scale * np.maximum(problem.simulated_truth, 0) * problem.truth_bin_mask
        truth *= np.exp(log_ratios) * sum(part.mean_weights for part in responses) / len(responses)

        matrices = {channel: channel.matrix for channel in problem.channels}
        outside_change = np.zeros(problem.measured_bin_count)
        jacobian, bin_jacobian = np.zeros((2, outside_change.size, coefficients.size))
        truth_jacobian = truth[:, None] * self.bin_modes
        for reweighter, response in zip(self.reweighters, responses, strict=True):
            channel, outside_counts = reweighter.channel, reweighter.outside_counts
            rows, matched = channel.bin_slice, channel.simulation.matched_measured
            outside_signal = reweighter.fold_outside_entries(response, truth)
            signal, bin_jacobian[rows] = response.matrix @ truth, response.matrix @ truth_jacobian
            # The simulated entries outside the bins are fakes too, which the fake model scales.
            if problem.fake_model_name == "share":
                factors = safe_divide(matched, matched + outside_counts)
                matrices[channel] = scale_rows(response.matrix, factors)
                bin_jacobian[rows] *= factors[:, None]
                ratios = safe_divide(signal - outside_signal, matched)
            else:
                ratio_wrt_truth = compute_column_sums(channel.matrix) / matched.sum()
                factors, ratios = np.ones(matched.size), ratio_wrt_truth @ truth
                bin_jacobian[rows] -= np.outer(outside_counts, ratio_wrt_truth @ truth_jacobian)
                matrices[channel] = (
                    scale_rows(response.matrix, 1 - safe_divide(ratios * outside_counts, signal))
                    if self.is_large
                    else to_dense(response.matrix) - np.outer(outside_counts, ratio_wrt_truth)
                )
            outside_change[rows] = factors * (outside_signal - ratios * outside_counts)
            jacobian[rows] = factors[:, None] * reweighter.differentiate(response, truth)
        matrix = stack_rows(list(matrices.values()))
        return ShapeExpansion(truth, matrix, jacobian, jacobian + bin_jacobian, outside_change)


def find_axes_without_interior(problem: Problem) -> dict[int, str]:
    """Return for each truth axis why no shape is known inside its bins, or ``""``."""
    default = "" if problem.has_simulated_truth else "no simulated spectrum"
    narrow_bins = f"more than {MAX_AXIS_BINS} bins, in which the shape has no effect"
    return {
        index: describe_missing_interior(axis)
        or (narrow_bins if len(axis) > MAX_AXIS_BINS else default)
        for index, axis in enumerate(problem.truth_binning.axes)
    }


def build_shape_model(problem: Problem) -> tuple[ShapeModel | None, Mapping[int, str]]:
    """Return the model, and for each truth axis that it does not correct, the reason."""
    binning, reasons = problem.truth_binning, find_axes_without_interior(problem)
    channels = [channel for channel in problem.channels if channel.has_signal]
    while not all(reasons.values()):
        coordinates = [
            None if reasons[index] else Coordinate.from_axis(axis)
            for index, axis in enumerate(binning.axes)
        ]
        responses = [
            build_point_response(channel.simulation, channel.binning, binning, coordinates)
            for channel in channels
        ]
        if new_reasons := {axis: why for part in responses for axis, why in part.reasons.items()}:
            reasons |= new_reasons
            continue
        basis = Basis.from_coordinates(coordinates, compute_centers(binning, coordinates))
        if basis.kinds.size * sum(response.bins.size for response in responses) > MAX_MODE_VALUES:
            return None, dict.fromkeys(reasons, "too many channels or uncorrected bins")
        point_modes = [basis.evaluate(response.positions) for response in responses]
        bin_modes = _average_modes(responses, point_modes)
        reweighters = [
            ChannelReweighter(channel, response, modes - bin_modes[response.bins])
            for channel, response, modes in zip(channels, responses, point_modes, strict=True)
        ]
        model = ShapeModel(problem, basis, reweighters, bin_modes)
        return model, {axis: reason for axis, reason in reasons.items() if reason}
    return None, reasons


def _average_modes(responses: Sequence[PointResponse], point_modes: Sequence[Array]) -> Array:
    """Return the mean of the modes over each truth bin's entries, as [truth bin, mode]."""
    pairs = zip(responses, point_modes, strict=True)
    sums = sum(response.sum_by_bin(modes.T * response.totals) for response, modes in pairs)
    return safe_divide(sums, sum(response.sum_by_bin(response.totals) for response in responses)).T
