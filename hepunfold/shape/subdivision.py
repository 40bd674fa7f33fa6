"""Estimate where the entries of each cell lie along one truth axis, and those beyond its range."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from hepunfold.binning import Binning
from hepunfold.linalg import safe_divide
from hepunfold.matrices import list_cells
from hepunfold.shape.adjacency import describe_mismatch
from hepunfold.shape.cells import TruthCells
from hepunfold.shape.coordinates import MAX_EXTRAPOLATION, Coordinate, is_integer_axis
from hepunfold.shape.resolution import AxisMatrix, ResolutionModel
from hepunfold.typing import Array

MAX_PROJECTED_CELLS = 5_000_000  # the model of a larger `AxisMatrix` would take several GB
MIN_BIN_COUNT = 3  # fewer do not show how the simulated density varies within them
# The points that divide a truth interval: their total over all rows and columns, and their limits.
POINT_BUDGET, MIN_POINT_COUNT, MAX_POINT_COUNT = 4000, 4, 12
# The points beyond each end, and their range in units of the resolution.
OUTSIDE_POINT_COUNT, OUTSIDE_SIGMAS = 10, 7
MAX_TAIL_RATIO = 2  # of the model to the simulation, in the cell next to those points

# The slope of the simulated log density is a local linear regression with this width in bins.
DENSITY_BANDWIDTH = 0.7
MAX_DENSITY_SLOPE = 4.0  # for each bin width
MAX_DENSITY_ENTRIES = 1000  # an interval with more has no larger weight in the regression
DENSITY_KNOT_COUNT = 80


@dataclass(frozen=True, eq=False)
class Subdivision:
    """The distribution of the entries along one axis, as weights on the nodes of each cell.

    A weighted sum of a function over the nodes is its mean over the entries, if the function is a
    polynomial whose degree is below the number of nodes.

    Attributes
    ----------
    nodes, truth_weights
        The coordinate u of the nodes, and the weights for all entries, as [cell, node].
    weights
        The weights for each element of ``list_cells(cells.counts)``, as [element, node].
    boundary_cells
        The cell of each face that has no adjacent cell.
    outside_points
        The coordinate of points beyond each face, as [face, point].
    outside_indices, outside_counts
        Pairs of a measured bin and a face, and the entries that the extrapolated simulation has
        beyond that face, as [pair, point].
    """

    nodes: Array
    truth_weights: Array
    weights: Array
    boundary_cells: Array
    outside_points: Array
    outside_indices: tuple[Array, Array]
    outside_counts: Array


class _Rows(NamedTuple):
    """The rows of an `AxisMatrix`, each measured bin's row and slice, and each slice's set."""

    limits: Array
    sets: Array
    row_by_bin: Array
    slice_by_bin: Array
    set_by_slice: Array


def subdivide_cells(
    cells: TruthCells, measured: Binning, axis: int, coordinate: Coordinate, node_count: int
) -> Subdivision | str:
    """Return the subdivision along the truth `axis`, or the reason why there is none."""
    if len(cells.binning.axes[axis]) < MIN_BIN_COUNT:
        return f"fewer than {MIN_BIN_COUNT} bins"
    limits = coordinate.convert_intervals(*cells.binning.bounds(axis))
    bins, cell_indices, counts = list_cells(cells.counts)
    counts = counts.clip(0)
    entries = counts / cells.event_weights[cell_indices]
    measured_axis = _find_measured_axis(measured, bins, entries, limits.mean(0)[cell_indices])
    if measured_axis is None:
        return "no measured axis with bin edges"
    rows = _build_rows(measured, measured_axis)
    intervals, columns = _find_unique_intervals(limits)
    shape = rows.limits.shape[1], intervals.shape[1]
    if shape[0] * shape[1] > MAX_PROJECTED_CELLS:
        return f"more than {MAX_PROJECTED_CELLS:,} pairs of a measured and a truth interval"
    projected_indices = rows.row_by_bin[bins], columns[cell_indices]
    entries = _sum_by_index(*projected_indices, entries, shape)

    neighbors = cells.binning.find_neighbors(axis)
    has_upper_neighbor = neighbors[1] < cells.binning.size
    pairs = np.array([np.flatnonzero(has_upper_neighbor), neighbors[1, has_upper_neighbor]])
    point_count = int(np.clip(POINT_BUDGET // entries.size, MIN_POINT_COUNT, MAX_POINT_COUNT))
    # The points are denser near the edges, where the entries of other measured bins lie.
    fractions = (1 - np.cos(np.linspace(0, np.pi, point_count + 1))) / 2
    points, spacings = _divide_intervals(intervals, fractions)
    truth_density = _fit_log_density(cells.totals, cells.event_weights, limits, pairs)
    truth_densities = spacings * _evaluate_density(truth_density, points, intervals.mean(0))
    matrix = AxisMatrix(rows.limits, rows.sets, entries, points, spacings, truth_densities)
    model = ResolutionModel.fit(matrix, coordinate)
    probabilities = model.compute_probabilities(matrix)
    expected = np.vecdot(probabilities, truth_densities)
    if mismatch := describe_mismatch(
        matrix, expected, _find_unique_intervals(columns[pairs])[0].astype(int)
    ):
        return mismatch

    # The efficiency varies within a cell, so the measured entries have their own density.
    shape = rows.set_by_slice.size, columns.size
    slice_counts = _sum_by_index(rows.slice_by_bin[bins], cell_indices, counts, shape)
    acceptances = rows.sets @ safe_divide(expected, truth_densities.sum(1))
    scales = safe_divide(slice_counts, acceptances[rows.set_by_slice][:, columns])
    density = _fit_log_density(scales.sum(0), cells.event_weights, limits, pairs)
    densities = spacings * _evaluate_density(density, points, intervals.mean(0))

    node_fractions, basis = _build_lagrange_basis(node_count, tuple(fractions))
    weights = (probabilities * densities) @ basis
    weights = safe_divide(weights, weights.sum(-1, keepdims=True), 1 / node_count)
    truth_weights = truth_densities @ basis / truth_densities.sum(1, keepdims=True)

    is_boundary = (neighbors == cells.binning.size) & np.isfinite(cells.binning.bounds(axis))
    sides, boundary_cells = np.nonzero(is_boundary)
    offsets = np.linspace(0, 1, OUTSIDE_POINT_COUNT + 1) ** 1.5
    edges = limits[sides, boundary_cells]
    reach = np.minimum(model.compute_reach(edges, OUTSIDE_SIGMAS), MAX_EXTRAPOLATION)
    outside_points, outside_spacings = _divide_intervals(
        np.array([edges, edges + (2 * sides - 1) * reach]), offsets
    )
    outside_matrix = replace(matrix, points=outside_points, spacings=outside_spacings)
    boundary_columns = columns[boundary_cells]
    outside_counts = model.compute_probabilities(outside_matrix) * (
        outside_spacings
        * _evaluate_density(density, outside_points, intervals.mean(0)[boundary_columns])
        / densities.sum(1)[boundary_columns, None]
    )
    # In a steep spectrum, a tail that only the model has would dominate distant rows.
    tail_ratios = safe_divide(
        entries, expected * safe_divide(*matrix.sum_within_sets(np.array([entries, expected])))
    )
    outside_counts *= np.minimum(MAX_TAIL_RATIO * tail_ratios[:, boundary_columns, None], 1)
    has_tail, has_entries = outside_counts.any(-1), scales[:, boundary_cells] != 0
    outside_bins, faces = np.nonzero(has_tail[rows.row_by_bin] & has_entries[rows.slice_by_bin])
    return Subdivision(
        nodes=limits[0, :, None] + (limits[1] - limits[0])[:, None] * node_fractions,
        truth_weights=truth_weights[columns],
        weights=weights[projected_indices],
        boundary_cells=boundary_cells,
        outside_points=outside_points,
        outside_indices=(outside_bins, faces),
        outside_counts=outside_counts[rows.row_by_bin[outside_bins], faces]
        * scales[rows.slice_by_bin[outside_bins], boundary_cells[faces], None],
    )


def _find_measured_axis(
    measured: Binning, bins: Array, entries: Array, centers: Array
) -> int | None:
    """Return the axis with edges on which the `bins` of `entries` follow their `centers` best."""
    axes = [
        index
        for index, axis in enumerate(measured.axes)
        if axis.has_coordinates and not axis.is_labeled and len(axis) > 1
    ]
    if len(axes) < 2 or not entries.any():
        return axes[0] if axes and entries.any() else None
    row_totals = np.bincount(bins, entries, measured.size)
    deviations = centers - entries @ centers / row_totals.sum()
    moments = np.bincount(bins, entries * deviations, measured.size)
    ranks = np.array([np.searchsorted(measured.axes[a].edges, measured.bounds(a)[0]) for a in axes])
    ranks = ranks - ranks @ row_totals[:, None] / row_totals.sum()
    scores = safe_divide((ranks @ moments) ** 2, ranks**2 @ row_totals)
    return axes[scores.argmax()]


def _find_unique_intervals(limits: Array) -> tuple[Array, Array]:
    """Return the sorted distinct columns of `limits[lower or upper, item]`, and each item's."""
    keys = np.empty(limits.shape[1], complex)  # sorts many times faster than unique(axis=1)
    keys.real, keys.imag = limits
    unique_keys, indices = np.unique(keys, return_inverse=True)
    return np.array([unique_keys.real, unique_keys.imag]), indices


def _build_rows(measured: Binning, axis: int) -> _Rows:
    limits = np.array(measured.bounds(axis))
    if is_integer_axis(measured.axes[axis]):
        limits = np.ceil(limits) - 0.5
    if len(measured.axes) == 1:
        bins = np.arange(measured.size)
        return _Rows(limits, np.ones((1, measured.size)), bins, np.zeros_like(bins), bins[:1])
    intervals, interval_by_bin = _find_unique_intervals(limits)
    other_bounds = [measured.bounds(other) for other in range(len(measured.axes)) if other != axis]
    slice_by_bin = np.unique(np.concatenate(other_bounds), axis=1, return_inverse=True)[1]
    incidence = np.zeros((slice_by_bin.max() + 1, intervals.shape[1]), bool)
    incidence[slice_by_bin, interval_by_bin] = True
    set_by_slice = np.unique(incidence, axis=0, return_inverse=True)[1]
    keys, row_by_bin = _find_unique_intervals(
        np.array([set_by_slice[slice_by_bin], interval_by_bin])
    )
    set_by_row, interval_by_row = keys.astype(int)
    sets = (set_by_row == np.arange(set_by_row.max() + 1)[:, None]).astype(float)
    return _Rows(intervals[:, interval_by_row], sets, row_by_bin, slice_by_bin, set_by_slice)


def _sum_by_index(rows: Array, columns: Array, values: Array, shape: tuple[int, int]) -> Array:
    """Add each of `values` to its element of a dense matrix."""
    return np.bincount(rows * shape[1] + columns, values, shape[0] * shape[1]).reshape(shape)


def _divide_intervals(intervals: Array, fractions: Array) -> tuple[Array, Array]:
    """Return the centers and the lengths of the parts of each interval, as [interval, part]."""
    edges = intervals[0, :, None] + (intervals[1] - intervals[0])[:, None] * fractions
    return (edges[:, 1:] + edges[:, :-1]) / 2, np.abs(edges[:, 1:] - edges[:, :-1])


@cache
def _build_lagrange_basis(node_count: int, fractions: tuple[float, ...]) -> tuple[Array, Array]:
    """Return Gauss-Legendre nodes in (0, 1), and their Lagrange basis as [part, node]."""
    nodes = (np.polynomial.legendre.leggauss(node_count)[0] + 1) / 2
    centers = np.convolve(fractions, [0.5, 0.5], "valid")
    return nodes, np.vander(centers, node_count) @ np.linalg.inv(np.vander(nodes))


def _fit_log_density(counts: Array, event_weights: Array, limits: Array, pairs: Array) -> Array:
    """Return knots in u and the log density there, from the ratios of adjacent cells' counts."""
    pairs = pairs[:, (counts[pairs] > 0).all(0)]
    if not pairs.size:
        return np.array([[0.0], [0.0]])
    centers = limits.mean(0)[pairs]
    log_densities = np.log(counts[pairs] / (limits[1] - limits[0])[pairs])
    distances = centers[1] - centers[0]
    slopes = (log_densities[1] - log_densities[0]) / distances
    weights = distances**2 / (event_weights[pairs] / counts[pairs] + 1 / MAX_DENSITY_ENTRIES).sum(0)
    positions, indices = np.unique(centers.mean(0), return_inverse=True)
    weights, moments = np.bincount(indices, weights), np.bincount(indices, weights * slopes)

    # The slope is constant from a bin width beyond the outermost estimate.
    start, stop = positions[0] - 1.5, positions[-1] + 1.5
    knots = np.linspace(start, stop, DENSITY_KNOT_COUNT)
    offsets = positions - knots[:, None]
    kernel = 1 / (1 + (offsets / DENSITY_BANDWIDTH) ** 2)
    kernel *= kernel * kernel
    total, first, second = (
        terms @ weights for terms in (kernel, kernel * offsets, kernel * offsets**2)
    )
    second += 0.01 * total  # a single estimate has no gradient
    knot_slopes = (second * (kernel @ moments) - first * (kernel * offsets @ moments)) / (
        total * second - first**2
    )
    knot_slopes = knot_slopes.clip(-MAX_DENSITY_SLOPE, MAX_DENSITY_SLOPE)
    knots = np.concatenate([[start - 2 * MAX_EXTRAPOLATION], knots, [stop + 2 * MAX_EXTRAPOLATION]])
    knot_slopes = np.concatenate([knot_slopes[:1], knot_slopes, knot_slopes[-1:]])
    steps = (knots[1:] - knots[:-1]) * (knot_slopes[1:] + knot_slopes[:-1]) / 2
    return np.array([knots, np.append(0, steps.cumsum())])


def _evaluate_density(log_density: Array, points: Array, references: Array) -> Array:
    """Return the density at `points[interval, point]`, relative to that at each reference."""
    return np.exp(np.interp(points, *log_density) - np.interp(references, *log_density)[:, None])
