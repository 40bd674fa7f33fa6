"""A simulation as weighted points in the truth space, which any smooth function can reweight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hepunfold.binning import Binning
from hepunfold.linalg import safe_divide
from hepunfold.matrices import build_matrix, compute_row_sums, list_cells
from hepunfold.response import MigrationCounts
from hepunfold.shape.cells import TruthCells
from hepunfold.shape.coordinates import Coordinate, describe_missing_interior
from hepunfold.shape.subdivision import Subdivision, subdivide_cells
from hepunfold.typing import Array, Matrix

# In several dimensions, this many sub-bins on an axis are not divided further, which would be slow.
MIN_SUFFICIENT_SUB_BINS = 4
MAX_NODE_CELLS = 2000  # a larger matrix has narrow bins, in which a linear function suffices
# At most this multiple of the extrapolated simulation is taken from the fakes.
MAX_OUTSIDE_RATIO = 3


@dataclass(frozen=True, eq=False)
class PointResponse:
    """The simulated entries of one channel, at points in the truth space.

    Attributes
    ----------
    positions
        The coordinates u, as [axis, point]. On an axis without a coordinate, the lower bin edge.
    bins
        The truth bin of each point, in ascending order. A point outside has the nearest bin.
    counts, totals
        The measured entries as [measured bin, point], and all entries of each point that are
        within a truth bin.
    is_outside
        True for the points outside the truth bins. Their entries are a part of the fakes.
    is_estimated
        True if a resolution model has located the entries in whole truth bins.
    reasons
        By axis index, why the entries could not be located along that axis.
    """

    positions: Array
    bins: Array
    counts: Matrix
    totals: Array
    is_outside: Array
    is_estimated: bool
    reasons: Mapping[int, str]
    bin_count: int

    @cached_property
    def _bin_starts(self) -> tuple[Array, Array]:
        return np.unique(self.bins, return_index=True)

    def sum_by_bin(self, values: Array) -> Array:
        """Convert a last axis of points to the sums over the points of each truth bin."""
        bins, starts = self._bin_starts
        sums = np.zeros((*values.shape[:-1], self.bin_count))
        sums[..., bins] = np.add.reduceat(values, starts, -1)
        return sums

    def build_bin_matrix(self, point_weights: Array) -> Matrix:
        """Return the weighted sums of `counts` over the points of each truth bin."""
        rows, points, counts = list_cells(self.counts)
        shape = self.counts.shape[0], self.bin_count
        return build_matrix(rows, self.bins[points], counts * point_weights[points], shape)


class _PointGroup(NamedTuple):
    """Points with their cells and totals, and the elements of their counts."""

    positions: Array
    cells: Array
    totals: Array
    rows: Array
    points: Array
    counts: Array


def build_point_response(
    simulation: MigrationCounts,
    measured_binning: Binning,
    truth_binning: Binning,
    coordinates: Sequence[Coordinate | None],
) -> PointResponse:
    """Locate the entries of `simulation` along each truth axis that has a coordinate.

    The mean of a weight function w over a cell is taken as additive in the axes: its value at the
    center, plus for each axis the mean change along that axis.
    """
    cells = TruthCells.from_simulation(simulation, truth_binning)
    centers = compute_centers(cells.binning, coordinates)
    subdivisions, reasons, is_estimated = {}, {}, False
    for axis, coordinate in enumerate(coordinates):
        if coordinate is None:
            continue
        sub_bin_count = _count_sub_bins(cells, truth_binning, axis)
        if sub_bin_count >= 2 and not _varies_within_bins(cells, centers[axis], truth_binning.size):
            reasons[axis] = "one value in each bin"
            continue
        is_exact = describe_missing_interior(cells.binning.axes[axis])
        if is_exact or (len(coordinates) > 1 and sub_bin_count >= MIN_SUFFICIENT_SUB_BINS):
            continue
        is_small = measured_binning.size * cells.binning.size <= MAX_NODE_CELLS
        is_coarse = len(coordinates) == 1 and sub_bin_count < 2 and is_small
        subdivision = subdivide_cells(
            cells, measured_binning, axis, coordinate, 4 if is_coarse else 2
        )
        if isinstance(subdivision, Subdivision):
            subdivisions[axis] = subdivision
            is_estimated |= sub_bin_count < 2
        elif sub_bin_count < 2:
            reasons[axis] = subdivision

    is_inside = cells.bins < truth_binning.size
    bins = cells.bins.copy()
    bins[~is_inside] = _find_nearest_bins(
        centers[:, ~is_inside], simulation, truth_binning, coordinates
    )
    totals, all_cells = cells.totals * is_inside, np.arange(bins.size)
    rows, filled_cells, counts = list_cells(cells.counts)
    groups = []
    if weight := 1 - len(subdivisions):
        groups.append(
            _PointGroup(centers, all_cells, weight * totals, rows, filled_cells, weight * counts)
        )
    for axis, subdivision in subdivisions.items():
        groups.append(
            _PointGroup(
                *_locate_points(centers, all_cells, axis, subdivision.nodes),
                (totals[:, None] * subdivision.truth_weights).ravel(),
                *_flatten_counts(rows, filled_cells, counts[:, None] * subdivision.weights),
            )
        )
    inner_count = sum(group.cells.size for group in groups)

    shares = _compute_outside_shares(cells, list(subdivisions.values()))
    for axis, subdivision in subdivisions.items() if shares.any() else ():
        (rows, faces), points = subdivision.outside_indices, subdivision.outside_points
        groups.append(
            _PointGroup(
                *_locate_points(centers, subdivision.boundary_cells, axis, points),
                np.zeros(points.size),
                *_flatten_counts(rows, faces, subdivision.outside_counts * shares[rows, None]),
            )
        )
    positions, point_cells, totals, rows, points, counts = _concatenate_groups(groups)
    is_outside = ~is_inside[point_cells] | (np.arange(totals.size) >= inner_count)
    is_filled, is_used = counts != 0, totals != 0
    is_used[points[is_filled]] = True
    order = np.flatnonzero(is_used)
    order = order[bins[point_cells[order]].argsort(kind="stable")]
    columns = np.empty(totals.size, int)
    columns[order] = np.arange(order.size)
    shape = measured_binning.size, order.size
    return PointResponse(
        positions[:, order],
        bins[point_cells[order]],
        build_matrix(rows[is_filled], columns[points[is_filled]], counts[is_filled], shape),
        totals[order],
        is_outside[order],
        is_estimated,
        reasons,
        truth_binning.size,
    )


def compute_centers(binning: Binning, coordinates: Sequence[Coordinate | None]) -> Array:
    """Return the center in u of each bin, as [axis, bin]; the lower edge without a coordinate."""
    return np.array(
        [
            coordinate.convert_intervals(*binning.bounds(axis)).mean(0)
            if coordinate
            else np.nan_to_num(binning.bounds(axis)[0], neginf=binning.axes[axis].edges[0] - 1)
            for axis, coordinate in enumerate(coordinates)
        ]
    )


def _count_sub_bins(cells: TruthCells, truth_binning: Binning, axis: int) -> float:
    """Return the mean number of cells in a truth bin along `axis`."""
    edges, cell_edges = truth_binning.axes[axis].edges, cells.binning.axes[axis].edges
    centers = (cell_edges[1:] + cell_edges[:-1]) / 2
    return np.count_nonzero((centers >= edges[0]) & (centers <= edges[-1])) / (edges.size - 1)


def _varies_within_bins(cells: TruthCells, centers: Array, bin_count: int) -> bool:
    """Return True if any truth bin has entries at several of the cells' `centers`."""
    is_filled = (cells.totals != 0) & (cells.bins < bin_count)
    bins, centers = cells.bins[is_filled], centers[is_filled]
    center_by_bin = np.zeros(bin_count)
    center_by_bin[bins] = centers
    return bool(np.any(center_by_bin[bins] != centers))


def _find_nearest_bins(
    positions: Array,
    simulation: MigrationCounts,
    truth_binning: Binning,
    coordinates: Sequence[Coordinate | None],
) -> Array:
    """Return the truth bin with matched entries that is nearest to each of `positions`."""
    if not positions.size:
        return np.empty(0, int)
    bins = np.flatnonzero((simulation.matched_truth > 0) & (simulation.truth > 0))
    centers = compute_centers(truth_binning, coordinates)[:, bins]
    return bins[((centers**2).sum(0) - 2 * positions.T @ centers).argmin(1)]


def _locate_points(centers: Array, cells: Array, axis: int, points: Array) -> tuple[Array, Array]:
    """Return the flat positions and cells of `points[cell, point]` along `axis`."""
    point_cells = cells.repeat(points.shape[1])
    positions = centers[:, point_cells]
    positions[axis] = points.ravel()
    return positions, point_cells


def _flatten_counts(rows: Array, cells: Array, counts: Array) -> tuple[Array, Array, Array]:
    """Return the rows, the flat points and the values of `counts[element, point of its cell]`."""
    point_count = counts.shape[1]
    points = cells[:, None] * point_count + np.arange(point_count)
    return rows.repeat(point_count), points.ravel(), counts.ravel()


def _concatenate_groups(groups: Sequence[_PointGroup]) -> _PointGroup:
    """Join `groups`, with consecutive point indices."""
    offsets = np.cumsum([0, *(group.cells.size for group in groups)])
    groups = [
        group._replace(points=group.points + offset)
        for group, offset in zip(groups, offsets, strict=False)
    ]
    return _PointGroup(*(np.concatenate(arrays, -1) for arrays in zip(*groups, strict=True)))


def _compute_outside_shares(cells: TruthCells, subdivisions: Sequence[Subdivision]) -> Array:
    """Return the factor that scales the extrapolated entries of each measured bin to its fakes.

    The fakes that every measured bin has, in proportion to its other entries, are not included.
    """
    matched = compute_row_sums(cells.counts)
    extrapolated = np.zeros(matched.size)
    for part in subdivisions:
        extrapolated += np.bincount(
            part.outside_indices[0], part.outside_counts.sum(1), matched.size
        )
    is_filled = matched > 0
    baseline = max(
        np.median((cells.fakes - MAX_OUTSIDE_RATIO * extrapolated)[is_filled] / matched[is_filled]),
        0,
    )
    return safe_divide(cells.fakes - baseline * matched, extrapolated).clip(0, MAX_OUTSIDE_RATIO)
