"""Convert histogram-like objects to `Histogram`, and binning sources to `Binning`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import boost_histogram as bh
import numpy as np

from hepunfold.binning import Axis, Binning, BinningLike
from hepunfold.errors import InputError
from hepunfold.inputs.histogram import (
    Histogram,
    MissingFlowBins,
    check_grid_size,
    get_stored_cell_slices,
)
from hepunfold.inputs.root_files import resolve_object
from hepunfold.inputs.root_objects import convert_root_cells, is_root_object, is_uproot_model
from hepunfold.inputs.sparse import AnyHistogram, SparseHistogram
from hepunfold.inputs.tunfold_binning import read_binning
from hepunfold.inputs.variances import mark_lost_variances
from hepunfold.matrices import is_sparse
from hepunfold.typing import Array, FilePath, HistogramLike, UprootModel

# A binning, axes or edges, or a TUnfoldBinning as "file.root:key" or as read by uproot.
type BinningSource = BinningLike | FilePath | UprootModel


def read_histogram(
    source: HistogramLike | Histogram, role: str, *, validate: bool = True
) -> Histogram:
    """Convert a histogram-like object.

    Parameters
    ----------
    source
        A `hist`, boost-histogram, uproot, PyROOT or other UHI histogram, the tuple that
        ``np.histogram``, ``histogram2d`` or ``histogramdd`` returns, an array of counts, or
        ``"file.root:dir/key"``.
    role
        The name of the input in error messages, such as ``"data"``.
    validate
        Raise an `InputError` for NaN, infinity and negative variances.
    """
    if isinstance(source, Histogram):
        return source
    histogram = _read_source(source, role, validate, compress=False)
    return histogram.to_dense() if isinstance(histogram, SparseHistogram) else histogram


def read_filled_cells(source: HistogramLike | AnyHistogram, role: str) -> AnyHistogram:
    """Call `read_histogram`, but keep only the filled cells of a sparse or mostly empty source."""
    if isinstance(source, Histogram | SparseHistogram):
        return source
    return _read_source(source, role, validate=True, compress=True)


def _read_source(source: object, role: str, validate: bool, compress: bool) -> AnyHistogram:
    name = f"The {role}"
    if isinstance(source, str | os.PathLike):
        name += f" {os.fspath(source)}"
    histogram = _convert_object(resolve_object(source), name, compress)
    if validate:
        validate_contents(histogram)
    return histogram


def read_counts(source: HistogramLike | Histogram, role: str) -> Histogram:
    """Call `read_histogram` for an input whose variances are used, and mark lost ones as NaN."""
    return mark_lost_variances(read_histogram(source, role), source)


def read_bins(
    source: HistogramLike | Histogram, binning: Binning, role: str, side: str
) -> tuple[Array, Array]:
    """Return the flat values and variances of `source` in the bins of `binning`.

    See `read_histogram` for `role`, and `Histogram.rebin_to` for `side`.
    """
    return read_histogram(source, role).rebin_to(binning, side)


def convert_to_binning(source: BinningSource, flow: bool = False) -> Binning:
    """Convert a `Binning`, axes, edges or a TUnfoldBinning."""
    resolved = resolve_object(source)
    if is_uproot_model(resolved):
        return read_binning(source)  # type: ignore[arg-type]  # its messages name the path
    return Binning.of(resolved, flow)


def is_numpy_histogram(source: object) -> bool:
    """Return True for the result of ``np.histogram``, ``histogram2d`` or ``histogramdd``."""
    if not (isinstance(source, tuple) and len(source) > 1 and isinstance(source[0], np.ndarray)):
        return False
    edge_shapes = [getattr(edges, "shape", None) for edges in _get_numpy_edges(source)]
    return edge_shapes == [(bin_count + 1,) for bin_count in source[0].shape]


def _get_numpy_edges(source: tuple[Any, ...]) -> Sequence[Array]:
    is_histogramdd = isinstance(source[1], list | tuple)
    return source[1] if is_histogramdd else source[1:]


def _convert_object(source: Any, name: str, compress: bool) -> AnyHistogram:
    if hasattr(source, "to_histogram"):
        return source.to_histogram(name)
    if is_sparse(source):
        return SparseHistogram.from_scipy(source, name)
    if is_root_object(source):
        return convert_root_cells(source, name, compress)
    if hasattr(source, "axes") and hasattr(source, "variances"):
        return _convert_uhi_histogram(source, name, compress)
    if is_numpy_histogram(source):
        axes = tuple(map(Axis.from_edges, _get_numpy_edges(source)))
        return _build_histogram(axes, source[0], None, name, compress)
    return _convert_array(source, name, compress)


def _convert_array(source: Any, name: str, compress: bool) -> AnyHistogram:
    if np.ma.is_masked(source):
        raise InputError(f"{name} has masked entries. Assign them values, or exclude those bins.")
    counts = None
    with suppress(TypeError, ValueError):
        array = np.asarray(source)
        if not np.iscomplexobj(array):
            counts = array.astype(float, copy=False)
    if counts is None or counts.ndim == 0 or counts.size == 0:
        raise InputError(
            f"{name} is a {type(source).__name__}, not a histogram. Pass a histogram, "
            "an array of counts or 'file.root:key'."
        )
    return _build_histogram(tuple(map(Axis.from_size, counts.shape)), counts, None, name, compress)


def _convert_uhi_histogram(source: Any, name: str, compress: bool) -> AnyHistogram:
    axes = read_uhi_axes(source, name)
    if isinstance(source, bh.Histogram):
        return convert_boost_cells(source, axes, name, compress)
    # The UHI protocol has no flow bins.
    return _build_histogram(axes, source.values(), source.variances(), name, compress)


def read_uhi_axes(source: Any, name: str) -> tuple[Axis, ...]:
    """Return the axes of a UHI histogram of counts."""
    if source.kind != "COUNT":
        raise InputError(f"{name} is a profile, which holds means. Use a histogram of counts.")
    return tuple(map(Axis.from_axis_like, source.axes))


def convert_boost_cells(
    source: bh.Histogram[Any],
    axes: tuple[Axis, ...],
    name: str,
    compress: bool,
    category: tuple[int, int] | None = None,
) -> AnyHistogram:
    """Convert a boost-histogram with `axes`, or only one `category`: (axis index, bin index)."""
    traits = (axis.traits for axis in source.axes)
    missing_flow_bins = [(1 - trait.underflow, 1 - trait.overflow) for trait in traits]
    # One view is faster than values(), variances() and storage_type, which each create one.
    view: Array = np.asarray(source.view(flow=True))
    if category:
        axis_index, bin_index = category
        view = np.moveaxis(view, axis_index, 0)[bin_index, ...]
        axes = axes[:axis_index] + axes[axis_index + 1 :]
        del missing_flow_bins[axis_index]
    if view.dtype.names:
        values, variances = view["value"], view["variance"]
        return _build_histogram(axes, values, variances, name, compress, missing_flow_bins)
    histogram = _build_histogram(axes, view, None, name, compress, missing_flow_bins)
    if source.variances() is None:  # filled with weights, but without Weight storage
        return replace(histogram, sumw2=np.full_like(histogram.sumw, np.nan))
    return histogram


def _build_histogram(
    axes: tuple[Axis, ...],
    values: Array,
    variances: Array | None,
    name: str,
    compress: bool,
    missing_flow_bins: MissingFlowBins | None = None,
) -> AnyHistogram:
    """Copy the contents, by default without flow bins, to float64. `compress` drops empty cells."""
    missing_flow_bins = missing_flow_bins or [(1, 1)] * len(axes)
    if compress and (
        sparse := SparseHistogram.from_dense(axes, values, variances, name, missing_flow_bins)
    ):
        return sparse
    check_grid_size([len(axis) + 2 for axis in axes], name)
    stored_cells = get_stored_cell_slices(missing_flow_bins)

    def pad_to_grid(array: Array) -> Array:
        padded = np.zeros([len(axis) + 2 for axis in axes])
        padded[stored_cells] = array
        return padded

    sumw2 = None if variances is None else pad_to_grid(variances)
    return Histogram(axes, pad_to_grid(values), sumw2, name, missing_flow_bins=missing_flow_bins)


def validate_contents(histogram: AnyHistogram) -> None:
    """Raise an `InputError` for NaN, infinity and negative variances."""
    sumw, sumw2 = histogram.sumw, histogram.sumw2
    if not np.isfinite(sumw).all():
        raise _build_invalid_cell_error(histogram, "content", sumw, ~np.isfinite(sumw))
    if sumw2 is None or (sumw2.min(initial=0) >= 0 and sumw2.max(initial=0) < np.inf):
        return
    if not np.isnan(sumw2).all():  # NaN in every cell marks unknown variances
        is_invalid = ~np.isfinite(sumw2) | (sumw2 < 0)
        raise _build_invalid_cell_error(histogram, "variance", sumw2, is_invalid)


def _build_invalid_cell_error(
    histogram: AnyHistogram, quantity: str, sums: Array, is_invalid: Array
) -> InputError:
    index = int(is_invalid.argmax())
    if isinstance(histogram, SparseHistogram):
        cell = [indices[index] for indices in histogram.cells]
    else:
        cell = list(np.unravel_index(index, sums.shape))
    labels = (axis.format_bins(int(i) - 1) for axis, i in zip(histogram.axes, cell, strict=True))
    return InputError(
        f"{histogram.name} has the {quantity} {sums.flat[index]} in bin "
        f"{' x '.join(filter(None, labels))}. Check the weights that it was filled with."
    )
