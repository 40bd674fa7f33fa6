"""Penalty matrices: finite differences between neighboring truth bins.

Each row of a penalty matrix is Newton's divided difference over a stencil, which is a sequence of
consecutive bins along one axis that have the same ranges on the other axes.
"""

from math import factorial

import numpy as np

from hepunfold.binning import Binning
from hepunfold.linalg import safe_divide
from hepunfold.linear.products import multiply_matrices
from hepunfold.typing import Array, BoolArray, IndexArray

PENALTY_ORDERS = {"size": 0, "derivative": 1, "curvature": 2}
RIDGE = 1e-5  # added to the diagonal, as a difference matrix maps a constant spectrum to zero


def build_difference_matrix(
    binning: Binning, axis: int | str, order: int, density: bool = False
) -> Array:
    """Return the differences of `order` along `axis`, as [stencil, bin].

    No stencil spans a masked bin. With `density`, the rows act on contents per bin volume, are
    divided by the distances between bin centers, and exclude flow bins. Volumes and distances are
    relative to their means in each region, so `density` has no effect on uniform bins.
    """
    stencils = find_adjacent_stencils(binning, binning.position(axis), order)
    if not density:
        unit_positions = np.broadcast_to(np.arange(order + 1.0), stencils.shape)
        return factorial(order) * build_divided_differences(stencils, unit_positions, binning.size)

    is_flow = np.any([find_flow_bins(binning, index) for index in range(len(binning.axes))], (0, 1))
    stencils = stencils[~is_flow[stencils].any(1)]
    regions = get_region_indices(binning)

    def compute_region_means(values: Array) -> Array:
        sums, counts = np.bincount(regions, values * ~is_flow), np.bincount(regions, ~is_flow)
        return safe_divide(sums, counts, fill=1)[regions]

    widths = binning.widths[binning.position(axis)]
    centers = (binning.bounds(axis)[0] + widths / 2) / compute_region_means(widths)
    centers = centers[stencils]
    relative_volumes = binning.volumes / compute_region_means(binning.volumes)
    differences = build_divided_differences(stencils, centers, binning.size)
    return factorial(order) * differences / relative_volumes


def build_curvature_matrix(binning: Binning) -> Array:
    """Return the curvature q of the density along every axis, as [stencil, bin].

    ``q = ((g3 - g2) / h2 - (g2 - g1) / h1) / (h1 + h2)`` for the densities g of three consecutive
    bins and the distances h between their centers, in the units of the axes. A stencil may span
    masked bins. It excludes the flow bins of its own axis only.
    """
    blocks = []
    for axis_index in range(len(binning.axes)):
        low, high = binning.bounds(axis_index)
        stencils = _find_stencils(binning, axis_index, order=2)
        stencils = stencils[np.isfinite(high - low)[stencils].all(1)]
        centers = (low[stencils] + high[stencils]) / 2
        blocks.append(build_divided_differences(stencils, centers, binning.size))
    return np.vstack(blocks) / binning.volumes


def build_gradient_matrix(binning: Binning) -> Array:
    """Return the first differences along every axis, as [stencil, bin]."""
    axis_indices = range(len(binning.axes))
    return np.vstack([build_difference_matrix(binning, index, order=1) for index in axis_indices])


def build_laplacian(gradient_matrix: Array) -> Array:
    """Return the invertible second differences (1, -2, 1), with -1 in the bins at a boundary."""
    ridge = RIDGE * np.eye(gradient_matrix.shape[1])
    return ridge - multiply_matrices(gradient_matrix.T, gradient_matrix)


def find_free_components(gradient_matrix: Array) -> Array:
    """Return the indicator of each connected component of the penalty, as [bin, component].

    The differences do not constrain a constant in any component. There are no columns for a
    single component, whose constant is the first mode of `build_laplacian`.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    incidence = csr_array(gradient_matrix)
    component_count, labels = connected_components(incidence.T @ incidence, directed=False)
    return np.eye(component_count)[labels] if component_count > 1 else np.zeros((labels.size, 0))


def restrict_penalty(penalty: Array, bin_mask: BoolArray) -> Array:
    """Select the columns in `bin_mask`, and the rows that are zero in all other columns."""
    if bin_mask.all():
        return penalty
    return penalty[~penalty[:, ~bin_mask].any(1)][:, bin_mask]


def get_region_indices(binning: Binning) -> IndexArray:
    """Return the index of each bin's node of a TUnfoldBinning; zeros for any other binning."""
    if binning.axes[0].name == "region" and binning.axes[0].categories:
        return np.unique(binning.bounds(0)[0], return_inverse=True)[1]
    return np.zeros(binning.size, np.intp)


def find_flow_bins(binning: Binning, axis_index: int) -> tuple[BoolArray, BoolArray]:
    """Return the masks of the underflow and of the overflow of an axis.

    A bin whose region lacks the axis is unbounded on both sides, and is in neither mask.
    """
    lacks_low, lacks_high = np.isinf(binning.bounds(axis_index))
    return lacks_low & ~lacks_high, lacks_high & ~lacks_low


def find_adjacent_stencils(binning: Binning, axis_index: int, order: int) -> IndexArray:
    """Return the flat indices of each ``order + 1`` bins without a gap along an axis."""
    low, high = binning.bounds(axis_index)
    stencils = _find_stencils(binning, axis_index, order)
    return stencils[(high[stencils[:, :-1]] == low[stencils[:, 1:]]).all(1)]


def _find_stencils(binning: Binning, axis_index: int, order: int) -> IndexArray:
    """Return the flat indices of each ``order + 1`` consecutive bins along an axis."""
    if order == 0:
        return np.arange(binning.size)[:, None]
    if binning.axes[axis_index].categories:  # categories are unordered
        return np.empty((0, order + 1), np.intp)
    other_axes = [index for index in range(len(binning.axes)) if index != axis_index]
    other_bounds = np.reshape([binning.bounds(index) for index in other_axes], (-1, binning.size))
    sorted_bins = np.lexsort([binning.bounds(axis_index)[0], *other_bounds[::-1]])
    windows = sorted_bins[np.add.outer(np.arange(binning.size - order), np.arange(order + 1))]
    is_aligned = other_bounds[:, windows[:, 1:]] == other_bounds[:, windows[:, :-1]]
    return windows[is_aligned.all((0, 2))]


def build_divided_differences(stencils: IndexArray, positions: Array, bin_count: int) -> Array:
    """Return a row of coefficients for each stencil, whose bins lie at `positions`."""
    stencil_count, width = stencils.shape
    coefficients = np.broadcast_to(np.eye(width), (stencil_count, width, width))
    for order in range(1, width):
        distances = positions[:, order:] - positions[:, :-order]
        coefficients = np.diff(coefficients, axis=1) / distances[..., None]
    matrix = np.zeros((stencil_count, bin_count))
    np.put_along_axis(matrix, stencils, coefficients[:, 0], axis=1)
    return matrix
