"""Operations on arrays over the cells of a grid."""

from collections.abc import Sequence

import numpy as np

from hepunfold.typing import Array


def pad_flow_cells(array: Array, fill_value: float) -> Array:
    """Add a flow cell that holds `fill_value` at both ends of every axis.

    The result has the dtype of `fill_value`. This is faster than `np.pad` for small arrays.
    """
    padded = np.full([size + 2 for size in array.shape], fill_value)
    padded[(slice(1, -1),) * array.ndim] = array
    return padded


def strip_flow_cells(array: Array) -> Array:
    """Return a view without the first and the last cell of every axis."""
    return array[(slice(1, -1),) * array.ndim]


def find_cell_ranges(cell_bins: Array, bin_count: int) -> Array:
    """Return the half-open range of cell indices of each bin, as [axis, start or stop, bin].

    `cell_bins` holds the bin index of each cell, or `bin_count` for a cell that is in no bin. The
    first and the last cell of a box-shaped bin, in C order, are two opposite corners.
    """
    flat_bins = cell_bins.ravel()
    first_cells = np.unique(flat_bins, return_index=True)[1]
    last_cells = flat_bins.size - 1 - np.unique(flat_bins[::-1], return_index=True)[1]
    starts = np.array(np.unravel_index(first_cells[:bin_count], cell_bins.shape))
    stops = np.array(np.unravel_index(last_cells[:bin_count], cell_bins.shape)) + 1
    return np.stack([starts, stops], axis=1)


def group_cells(cell_indices: Array, bin_indices: Array, cell_count: int) -> Array:
    """Return the group of each cell, given pairs of a cell and a bin that overlap.

    Cells that are connected through bins form a group. Groups are numbered in the order of their
    first bins, and a cell that is in no pair has the group -1.
    """
    unused = bin_indices.max(initial=0) + 1
    first_bins = bin_indices
    while True:
        first_by_cell, first_by_bin = np.full(cell_count, unused), np.full(unused, unused)
        np.minimum.at(first_by_cell, cell_indices, first_bins)
        np.minimum.at(first_by_bin, bin_indices, first_by_cell[cell_indices])
        if np.array_equal(first_by_bin[bin_indices], first_bins):
            groups = np.unique(first_by_cell, return_inverse=True)[1]
            return np.where(first_by_cell == unused, -1, groups)
        first_bins = first_by_bin[bin_indices]


def rebin_matrices(
    matrices: Sequence[Array], row_indices: Array, column_indices: Array, shape: tuple[int, int]
) -> list[Array]:
    """Sum element [i, j] of each matrix into element [row_indices[i], column_indices[j]].

    Each result has `shape`. If the index arrays are multidimensional, i and j are tuples.
    """
    flat_indices = np.add.outer(row_indices.ravel() * shape[1], column_indices.ravel()).ravel()
    return [
        np.bincount(flat_indices, matrix.ravel(), shape[0] * shape[1]).reshape(shape)
        for matrix in matrices
    ]


def rebin_covariance(cov: Array, target_bins: Array, bin_count: int) -> Array:
    """Sum row and column i of `cov` into bin ``target_bins[i]``; the index `bin_count` drops it."""
    (rebinned,) = rebin_matrices([cov], target_bins, target_bins, (bin_count + 1, bin_count + 1))
    return rebinned[:-1, :-1]
