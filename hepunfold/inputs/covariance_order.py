"""Bring the rows and columns of a covariance into the order of the data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.binning.cells import rebin_matrices, strip_flow_cells
from hepunfold.errors import InputError
from hepunfold.inputs.histogram import Histogram
from hepunfold.typing import Array

# The data and the measured binning of each channel.
type ChannelData = Sequence[tuple[Histogram, Binning]]

# The mismatch of an order is 1 minus the correlation, on a log scale, of the diagonal with the
# data's variances. An order is evident if its mismatch is below MAX_MISMATCH, and below
# MAX_MISMATCH_RATIO times that of the other order. The bounds allow for systematic terms.
MAX_MISMATCH = 0.1
MAX_MISMATCH_RATIO = 0.1
ROUNDING_MISMATCH = 1e-9  # of variances that are proportional up to float32 rounding


def align_labels(cov: Histogram, channels: ChannelData) -> Histogram:
    """Reorder a covariance with bin labels to the labels of the data, or else of the response."""
    if len(cov.axes) != 2 or not any(axis.bin_names for axis in cov.axes):
        return cov
    row_axis, column_axis = (axis if axis.bin_names else _get_named_axis(cov) for axis in cov.axes)
    if len(cov.axes[0]) != len(cov.axes[1]):
        return cov  # the caller rejects its shape
    references = _list_reference_axes(channels, row_axis) or [row_axis]
    for reference in references:
        rows, columns = reference.map_cells(row_axis), reference.map_cells(column_axis)
        if rows is not None and columns is not None:
            (sumw,) = rebin_matrices([cov.sumw], rows, columns, (len(reference) + 2,) * 2)
            return replace(cov, axes=(reference, reference), sumw=sumw, sumw2=None)
    raise InputError(
        f"{cov.name} has the bin labels {list(row_axis.bin_names)} by "
        f"{list(column_axis.bin_names)}, but {list(references[0].bin_names)} are expected on both "
        "axes. Use the labels of the data."
    )


def _get_named_axis(cov: Histogram) -> Axis:
    return next(axis for axis in cov.axes if axis.bin_names)


def _list_reference_axes(channels: ChannelData, cov_axis: Axis) -> list[Axis]:
    """Return the axes whose labels can define the order, by priority."""
    axes_by_channel = [
        [axes[0] for axes in (data.axes, binning.axes) if len(axes) == 1 and axes[0].bin_names]
        for data, binning in channels
    ]
    if len(channels) == 1:
        return axes_by_channel[0]
    names = tuple(name for axes in axes_by_channel if axes for name in axes[0].bin_names)
    is_permutation = sorted(names) == sorted(cov_axis.bin_names)
    return [replace(cov_axis, kind="variable", categories=(), bin_labels=names)] * is_permutation


def convert_to_c_order(cov: Array, channels: ChannelData, is_from_root: bool) -> Array:
    """Return a covariance over multidimensional bins with the last axis varying fastest.

    ROOT programs flatten in either order, so the diagonal must show which one a ROOT object has.
    An array is in C order by definition, and is rejected only if it is clearly not.
    """
    if all(len(data.axes) == len(binning.shape) == 1 for data, binning in channels):
        return cov
    grids = [_get_variance_grid(data, binning) for data, binning in channels]
    if sum(grid.size for grid in grids) != len(cov):  # the matrix is over the measured bins
        grids = [
            data.rebin_to(binning, "measured")[1].reshape(binning.shape)
            for data, binning in channels
        ]
    offsets = np.cumsum([0, *(grid.size for grid in grids)])
    fortran_indices = np.concatenate(
        [
            offset + np.arange(grid.size).reshape(grid.shape, order="F").ravel()
            for offset, grid in zip(offsets, grids, strict=False)
        ]
    )
    reordered = cov[np.ix_(fortran_indices, fortran_indices)]
    if np.array_equal(reordered, cov):
        return cov

    variances = np.concatenate([grid.ravel() for grid in grids])
    c_mismatch, fortran_mismatch = (
        _compute_mismatch(np.diag(matrix), variances) for matrix in (cov, reordered)
    )
    is_fortran_order = _is_evident(fortran_mismatch, c_mismatch)
    if not is_from_root:
        if is_fortran_order and fortran_mismatch <= ROUNDING_MISMATCH:
            raise InputError(
                "The covariance is in x-fastest order: its diagonal matches the data's variances "
                "only in that order. Pass an array over data.ravel(), with the last axis fastest."
            )
        return cov
    if is_fortran_order:
        return reordered
    if _is_evident(c_mismatch, fortran_mismatch):
        return cov
    raise InputError(
        "The order of the covariance's bins is ambiguous: its diagonal does not show whether the "
        "first axis of the data varies fastest, as in ROOT, or the last. Pass it as an array over "
        "data.ravel(), with the last axis fastest."
    )


def _get_variance_grid(data: Histogram, binning: Binning) -> Array:
    """Return the variances of `data` in its own shape; its contents if they are not stored."""
    has_variances = data.has_variances and data.variances.any()
    variances = data.variances if has_variances else np.abs(data.sumw)
    if data.map_bins(binning).size != variances.size:
        variances = strip_flow_cells(variances)
    shape = (data.binning or binning).shape
    is_flat = variances.ndim == 1 and variances.size == np.prod(shape)
    return variances.reshape(shape) if is_flat else variances


def _compute_mismatch(diagonal: Array, variances: Array) -> float:
    """Return 1 minus the correlation of the logarithms, or 1 if it is undefined."""
    logarithms = []
    for values in (diagonal, variances):
        is_positive = values > 0
        if not is_positive.any() or np.ptp(values) == 0:
            return 1.0
        logarithms.append(np.log(np.where(is_positive, values, values[is_positive].min() / 2)))
    return max(1 - float(np.corrcoef(logarithms)[0, 1]), ROUNDING_MISMATCH)


def _is_evident(mismatch: float, other_mismatch: float) -> bool:
    return mismatch < min(MAX_MISMATCH, MAX_MISMATCH_RATIO * other_mismatch)
