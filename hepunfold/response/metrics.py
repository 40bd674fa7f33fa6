"""The purity and the stability of the truth bins."""

import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.linalg import safe_divide
from hepunfold.matrices import list_cells
from hepunfold.response.counts import MigrationCounts
from hepunfold.typing import Array

FLOAT_MAX = np.finfo(float).max
MIN_OVERLAP_FRACTION = 1e-3  # of a bin's width; a smaller overlap is the rounding of an edge


def compute_purity(simulation: MigrationCounts, measured: Binning, truth: Binning) -> Array:
    """Return N_ii / m_i; NaN for a truth bin i that is not a union of measured bins."""
    diagonal_bins = _find_diagonal_bins(measured, truth)
    totals = np.bincount(diagonal_bins, simulation.measured, truth.size + 1)[:-1]
    return _divide_diagonal(simulation, diagonal_bins, totals)


def compute_stability(simulation: MigrationCounts, measured: Binning, truth: Binning) -> Array:
    """Return N_ii / sum_j N_ji; NaN for a truth bin i that is not a union of measured bins."""
    diagonal_bins = _find_diagonal_bins(measured, truth)
    return _divide_diagonal(simulation, diagonal_bins, simulation.matched_truth)


def locate_measured_bins(measured: Binning, truth: Binning) -> tuple[Array, Array] | None:
    """Locate the measured bins on the truth axes, or return None if the axes are not comparable.

    Returns
    -------
    truth_bins
        The truth bin at the center of each measured bin, or ``truth.size`` if there is none.
    cell_ranges
        The cells of the truth axes that each one overlaps, as [axis, start or stop, measured bin].
    """
    if not (measured.matches(truth) or _have_comparable_axes(measured, truth)):
        return None
    center_cells, cell_ranges = [], []
    for index, axis in enumerate(truth.axes):
        lower, upper = np.clip(measured.bounds(index), -FLOAT_MAX / 2, FLOAT_MAX / 2)
        tolerances = MIN_OVERLAP_FRACTION * measured.widths[index]
        points = lower + tolerances, (lower + upper) / 2, upper - tolerances
        first, center, last = np.searchsorted(axis.edges, points)
        center_cells.append(center)
        cell_ranges.append([first, last + 1])
    return truth.lookup[tuple(center_cells)], np.array(cell_ranges)


def _have_comparable_axes(measured: Binning, truth: Binning) -> bool:
    return (
        all(axis.kind != "index" for axis in measured.axes + truth.axes)
        and len(measured.axes) == len(truth.axes)
        and not any(map(_has_permuted_categories, measured.axes, truth.axes, strict=True))
    )


def _divide_diagonal(simulation: MigrationCounts, diagonal_bins: Array, totals: Array) -> Array:
    rows, columns, counts = list_cells(simulation.counts)
    diagonal_counts = np.bincount(columns, counts * (diagonal_bins[rows] == columns), totals.size)
    is_union = np.isin(np.arange(totals.size), diagonal_bins)
    return np.where(is_union, safe_divide(diagonal_counts, totals), np.nan)


def _find_diagonal_bins(measured: Binning, truth: Binning) -> Array:
    """Return for each measured bin the truth bin that is a union including it; else their count."""
    if measured.matches(truth):
        return np.arange(truth.size)
    if not _have_comparable_axes(measured, truth):
        return np.full(measured.size, truth.size)
    axis_pairs = zip(measured.axes, truth.axes, strict=True)

    # Bounds are compared as indices of the common edges, so that rounding has no effect.
    measured_ranges, truth_ranges, corner_cells = [], [], []
    for index, (measured_axis, truth_axis) in enumerate(axis_pairs):
        centers = _compute_common_centers(measured_axis, truth_axis)
        measured_ranges.append(np.searchsorted(centers, measured.bounds(index)))
        truth_ranges.append(np.searchsorted(centers, truth.bounds(index)))
        corners = centers.take(measured_ranges[-1][0], mode="clip")
        corner_cells.append(np.searchsorted(truth_axis.edges, corners, "right"))
    measured_starts, measured_stops = np.swapaxes(measured_ranges, 0, 1)
    truth_starts, truth_stops = np.swapaxes(truth_ranges, 0, 1)
    bins = truth.lookup[tuple(corner_cells)]
    is_contained = (measured_stops <= truth_stops.take(bins, 1, mode="clip")).all(0)
    bins = np.where(is_contained, bins, truth.size)
    volumes = np.bincount(bins, (measured_stops - measured_starts).prod(0), truth.size + 1)
    is_union = np.append(volumes[:-1] == (truth_stops - truth_starts).prod(0), False)
    return np.where(is_union[bins], bins, truth.size)


def _has_permuted_categories(first: Axis, second: Axis) -> bool:
    """Return True if the axes share a category or a bin label, but their lists differ."""
    shared_names = set(first.bin_names) & set(second.bin_names) - {""}
    return bool(shared_names) and first.bin_names != second.bin_names


def _compute_common_centers(first: Axis, second: Axis) -> Array:
    """Return one point in each interval between the edges of both axes, flow included."""
    edges = Axis.from_union([first, second]).edges
    finite_edges = edges[np.isfinite(edges)]
    return np.concatenate([[-FLOAT_MAX], (finite_edges[1:] + finite_edges[:-1]) / 2, [FLOAT_MAX]])
