"""The uncertainty of the truth bins that have no simulated entries.

No method can fit such a bin, as its response is unknown. Its value stays 0, and its error bounds
the content that the data allow. The bound comes from the measured bins at the same coordinates.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from hepunfold.binning import Binning
from hepunfold.covariance import FactoredCovariance
from hepunfold.linalg import safe_divide
from hepunfold.matrices import (
    build_matrix,
    clip_negative,
    compute_column_sums,
    list_cells,
    stack_rows,
)
from hepunfold.problem import Dataset, Problem
from hepunfold.result import BatchResult, Estimate
from hepunfold.result.estimate import IntervalFunction
from hepunfold.result.mappings import chain_mappings
from hepunfold.statistics import compute_event_weights, convert_level_to_sigmas
from hepunfold.typing import Array, BoolArray, IndexArray, Matrix

SOURCE_NAME = "unsimulated"

# Next to a bin with fewer effective entries, a bin may be empty by chance.
MIN_BOUNDARY_ENTRIES = 10
MIN_EXCESS_SIGMAS = 3  # a larger excess of the data shows that a bin is not forbidden
# The fit attributes up to half of a bin's content to its neighbors, and only the rest is an excess.
EXCESS_FACTOR = 2
# If less of the matched signal stays at its coordinates, the measured axes are other quantities.
MIN_DIAGONAL_FRACTION = 0.05
FINITE_EDGE_LIMIT = 1e300  # replaces infinite edges, so that a flow bin has a center
BLOCK_SIZE = 256  # unsimulated bins whose distances to all other bins are in memory together


@dataclass(frozen=True, eq=False)
class UnsimulatedBins:
    """The truth bins without simulated entries, and the measured bins that would show them.

    Attributes
    ----------
    indices
        The flat truth bins.
    overlaps
        [bin of `indices`, measured bin]: 1 where a measured bin has the same coordinates.
    probabilities
        The probability that an event is measured in these bins, taken from nearby truth bins.
    neighbor_shares
        [bin of `indices`, flat truth bin]: equal shares for the nearest fitted bins, else 0.
    is_near_sparse_bin
        True where the simulation may be empty by chance, rather than at a kinematic boundary.
    """

    problem: Problem
    indices: IndexArray
    overlaps: Matrix
    probabilities: Array
    neighbor_shares: Matrix
    is_near_sparse_bin: BoolArray

    @classmethod
    def from_problem(cls, problem: Problem) -> Self | None:
        """Locate the bins, or return None if every truth bin has simulated entries."""
        is_fitted = problem.truth_bin_mask
        indices = np.flatnonzero(~is_fitted & ~problem.unconstrained_bin_mask)
        if not indices.size:
            return None
        find_overlaps, own_probabilities = _locate_truth_bins(problem)
        fitted_bins = np.flatnonzero(is_fitted)
        entry_counts = np.minimum(_count_entries(problem)[is_fitted], MIN_BOUNDARY_ENTRIES)
        overlaps, probabilities, shares, is_near_sparse_bin = [], [], [], []
        for block in np.split(indices, range(BLOCK_SIZE, indices.size, BLOCK_SIZE)):
            distances = _compute_distances(problem.truth_binning, block, fitted_bins)
            extra_distances = distances - distances.min(1, keepdims=True)
            weights = entry_counts / np.square(np.square(1 + extra_distances))
            probabilities.append(
                safe_divide(weights @ own_probabilities[is_fitted], weights.sum(1))
            )
            is_nearest = extra_distances == 0
            rows, columns = np.nonzero(is_nearest)
            cells = rows, fitted_bins[columns], 1 / is_nearest.sum(1)[rows]
            shares.append(build_matrix(*cells, (block.size, is_fitted.size)))
            is_near_sparse_bin.append(is_nearest @ (entry_counts < MIN_BOUNDARY_ENTRIES))
            is_overlapping = find_overlaps(block)
            overlaps.append(build_matrix(*list_cells(is_overlapping), is_overlapping.shape))
        return cls(
            problem,
            indices,
            stack_rows(overlaps),
            np.concatenate(probabilities),
            stack_rows(shares),
            np.concatenate(is_near_sparse_bin),
        )

    def _compute_errors(self, data: Dataset, values: Array) -> Array:
        """Return the error of each flat truth bin, for one dataset or many.

        An unsimulated bin has ``(2 excess + sigma) / probability``, for the excess of the data
        over the refolded `values`, and its standard deviation sigma of at least one event. If the
        excess is significant, the neighbors may hold its events, and share the same error.
        """
        problem, overlaps = self.problem, self.overlaps.T
        expected = problem.fold(values, data.values) + problem.background.values
        event_weights = compute_event_weights(data.values, data.variances)
        fold_variances = [problem.compute_fold_variances(row) for row in np.atleast_2d(values)]
        variances = np.maximum(expected, 0) * event_weights + problem.background.variances
        variances += np.array(fold_variances).reshape(*values.shape[:-1], -1)
        one_event = safe_divide(event_weights @ overlaps, overlaps.sum(0))
        sigmas = np.sqrt(variances @ overlaps + one_event**2)
        excess = np.maximum((data.values - expected) @ overlaps, 0)
        is_significant = excess > MIN_EXCESS_SIGMAS * sigmas
        has_data = (data.values != 0) @ overlaps > 0

        # A grid on several axes cannot avoid forbidden regions, and a range on one axis can.
        binning = problem.truth_binning
        if len(binning.axes) == 1:
            is_allowed = has_data | np.isfinite(binning.bounds()).all(0)[self.indices]
        else:
            is_allowed = has_data & self.is_near_sparse_bin | is_significant
        bounds = safe_divide(EXCESS_FACTOR * excess + sigmas, self.probabilities)
        errors = (is_significant * bounds) @ self.neighbor_shares
        errors[..., self.indices] = is_allowed * bounds
        return errors

    def add_uncertainty(self, estimate: Estimate, data: Dataset, seed: int) -> Estimate:
        """Add the source ``"unsimulated"``, also to the samples and intervals of `estimate`."""
        errors = self._compute_errors(data, estimate.values)
        if not (errors.any() and estimate.sources):
            return estimate
        samples, compute_interval = estimate.samples, estimate.compute_interval
        bins, listed_bins = np.flatnonzero(errors), self.indices[errors[self.indices] > 0].tolist()
        factor = build_matrix(np.arange(bins.size), bins, errors[bins], (bins.size, errors.size))
        cov = FactoredCovariance.from_factor(factor)
        if samples is not None:
            noise = _draw_uncorrelated_noise(samples, int(np.sum(errors > 0)), seed)
            samples = samples.copy()
            samples[:, errors > 0] += noise * errors[errors > 0]
        return replace(
            estimate,
            covariance_by_source=chain_mappings(estimate.covariance_by_source, {SOURCE_NAME: cov}),
            diagnostics={**estimate.diagnostics, SOURCE_NAME: listed_bins},
            samples=samples,
            compute_interval=compute_interval
            and partial(_extend_interval, compute_interval, estimate.values, errors),
        )

    def add_batch_errors(self, batch: BatchResult, data: Dataset) -> BatchResult:
        """Add the same errors to a result over flat bins, of many datasets."""
        return BatchResult(
            batch.values, lambda: np.hypot(batch.errors, self._compute_errors(data, batch.values))
        )


def _locate_truth_bins(problem: Problem) -> tuple[Callable[[IndexArray], BoolArray], Array]:
    """Return a function that gives the overlaps [bin, measured bin] of some truth bins.

    Also return each truth bin's probability to be measured in the bins that it overlaps. Without
    comparable axes, those are the bins that no simulated signal reaches, or else the one with the
    least.
    """
    truth_binning, matrix = problem.truth_binning, clip_negative(problem.matrix)
    signal = np.full(problem.measured_bin_count, np.inf)
    probabilities, test_by_channel = np.zeros(truth_binning.size), {}
    for channel in filter(lambda channel: channel.has_signal, problem.channels):
        signal[channel.bin_slice] = np.maximum(channel.simulation.matched_measured, 0)
        if len(channel.binning.axes) == len(truth_binning.axes):
            rows, columns, values = list_cells(matrix[channel.bin_slice])
            # The axes of a plain array have either the same range or the same bin width.
            tests = [
                partial(_test_overlaps, truth_binning, channel.binning, has_same_range)
                for has_same_range in (True, False)
            ]
            overlapping_values = np.array([values * test(columns, rows) for test in tests])
            best = overlapping_values.sum(1).argmax()
            probabilities += np.bincount(columns, overlapping_values[best], truth_binning.size)
            test_by_channel[channel] = tests[best]

    def find_overlaps(truth_bins: IndexArray) -> BoolArray:
        overlaps = np.zeros((truth_bins.size, signal.size), bool)
        for channel, test in test_by_channel.items():
            overlaps[:, channel.bin_slice] = test(
                truth_bins[:, None], np.arange(channel.binning.size)
            )
        return overlaps

    efficiency = compute_column_sums(matrix)
    if probabilities.sum() > MIN_DIAGONAL_FRACTION * efficiency.sum():
        return find_overlaps, probabilities
    return lambda truth_bins: np.tile(signal == signal.min(), (truth_bins.size, 1)), efficiency


def _test_overlaps(
    truth_binning: Binning,
    measured_binning: Binning,
    has_same_range: bool,
    truth_bins: IndexArray,
    measured_bins: IndexArray,
) -> BoolArray:
    """Return True for each pair of bins in which one contains the other's center, on every axis."""
    overlaps = np.ones(np.broadcast_shapes(truth_bins.shape, measured_bins.shape), dtype=bool)
    for index, (truth_axis, axis) in enumerate(
        zip(truth_binning.axes, measured_binning.axes, strict=True)
    ):
        truth_edges, edges = (
            np.clip(binning.bounds(index), -FINITE_EDGE_LIMIT, FINITE_EDGE_LIMIT)[:, bins]
            for binning, bins in ((truth_binning, truth_bins), (measured_binning, measured_bins))
        )
        if has_same_range and "index" in (truth_axis.kind, axis.kind):
            edges = edges * len(truth_axis) / len(axis)
        overlaps &= _contains_center(truth_edges, edges) | _contains_center(edges, truth_edges)
    return overlaps


def _contains_center(outer_edges: Array, inner_edges: Array) -> BoolArray:
    centers = inner_edges.mean(0)
    return (outer_edges[0] <= centers) & (centers < outer_edges[1])


def _count_entries(problem: Problem) -> Array:
    """Return the effective simulated entries of each truth bin; infinite if they are exact."""
    truth = sum(simulation.truth for simulation in problem.simulations)
    variances = sum(np.nan_to_num(simulation.truth_variances) for simulation in problem.simulations)
    return safe_divide(truth**2, variances, fill=np.inf)


def _compute_distances(binning: Binning, rows: IndexArray, columns: IndexArray) -> Array:
    """Return the number of steps along the axes between the flat bins `rows` and `columns`."""
    distances = np.zeros((rows.size, columns.size))
    for index in range(len(binning.axes)):
        _, ranks = np.unique(binning.bounds(index)[0], return_inverse=True)
        distances += np.abs(np.subtract.outer(ranks[rows], ranks[columns]))
    return distances


def _draw_uncorrelated_noise(samples: Array, count: int, seed: int) -> Array:
    """Return `count` normal columns of mean 0 and variance 1, uncorrelated with `samples`."""
    noise = np.random.default_rng([seed, *SOURCE_NAME.encode()]).normal(size=(len(samples), count))
    columns = np.column_stack([np.ones(len(samples)), samples[:, samples.any(0)], noise])
    if len(columns) < columns.shape[1]:  # too few samples to remove the chance correlations
        return (noise - noise.mean(0)) / noise.std(0, ddof=1)
    return np.linalg.qr(columns).Q[:, -count:] * np.sqrt(len(samples) - 1)


def _extend_interval(
    compute_interval: IntervalFunction, values: Array, errors: Array, level: float
) -> tuple[Array, Array]:
    """Add `errors` to both limits in quadrature, keeping the lower one at or above 0."""
    lower, upper = compute_interval(level)
    widths = convert_level_to_sigmas(level) * errors
    return (
        np.maximum(values - np.hypot(values - lower, widths), 0),
        values + np.hypot(upper - values, widths),
    )
