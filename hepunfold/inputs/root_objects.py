"""Convert ROOT histograms and matrices, from both uproot and PyROOT."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any, cast

import numpy as np

from hepunfold.binning import Axis
from hepunfold.binning.cells import pad_flow_cells
from hepunfold.errors import InputError
from hepunfold.inputs.histogram import Histogram, check_grid_size
from hepunfold.inputs.root_contents import (
    add_buffer_entries,
    check_not_saturated,
    create_undefined_axis_error,
)
from hepunfold.inputs.sparse import AnyHistogram, SparseHistogram, check_filled_cell_count
from hepunfold.linalg import safe_divide
from hepunfold.typing import Array

DEFAULT_AXIS_NAMES = "xaxis", "yaxis", "zaxis"  # ROOT assigns these, so they identify no variable
# Subclasses of TH1 that hold means, or whose bins form no grid.
UNSUPPORTED_TH1_CLASS_PREFIXES = "TProfile", "TH2Poly"
ALPHANUMERIC_BIT, CAN_EXTEND_BIT = 1, 2  # of TAxis::fBits2
DTYPE_BY_ARRAY_CLASS = {"TArrayC": "i1", "TArrayS": "i2", "TArrayI": "i4", "TArrayF": "f4"}
DTYPE_BY_ELEMENT_TYPE = {"char": "i1", "short": "i2", "int": "i4", "float": "f4"}


@cache
def import_pyroot() -> Any:
    """Import the module ROOT, which is not a dependency: only PyROOT scripts need it."""
    return import_module("ROOT")


def is_pyroot_object(source: object) -> bool:
    """Return True for a PyROOT proxy of a TObject."""
    return hasattr(source, "InheritsFrom")


def is_uproot_model(source: object) -> bool:
    """Return True for an object that uproot has deserialized."""
    return hasattr(source, "classname")


def is_root_object(source: object) -> bool:
    """Return True for an object of uproot or PyROOT."""
    return is_uproot_model(source) or is_pyroot_object(source)


def is_null_pointer(source: object) -> bool:
    """Return True for a PyROOT null pointer, which ``TFile.Get`` returns for an unknown key."""
    return is_pyroot_object(source) and import_pyroot().addressof(source) == 0


def is_root_matrix(source: object) -> bool:
    """Return True for any TMatrix class."""
    return is_root_object(source) and get_class_name(source).startswith("TMatrix")


def get_class_name(source: Any) -> str:
    """Return the C++ class name of a ROOT object."""
    return str(source.classname if is_uproot_model(source) else source.ClassName())


def convert_root_cells(source: Any, name: str, compress: bool) -> AnyHistogram:
    """Convert a TH1, TH2, TH3, THn, THnSparse, TMatrix or TEfficiency.

    A sparse class gives its filled cells. With `compress`, so does a large and mostly empty one.
    """
    if is_null_pointer(source):
        raise InputError(f"{name} is a null pointer. Check the key that it was read with.")
    if _inherits_from(source, "TEfficiency"):
        return _convert_tefficiency(source, name)
    if not is_root_matrix(source):
        return _drop_spare_bins(_convert_counts(source, name, compress), source)
    histogram = _convert_matrix_cells(source, name)
    return _compress_histogram(histogram) if compress else histogram


def _compress_histogram(histogram: AnyHistogram) -> AnyHistogram:
    if isinstance(histogram, SparseHistogram):
        return histogram
    axes, sumw, sumw2 = histogram.axes, histogram.sumw, histogram.sumw2
    return SparseHistogram.from_dense(axes, sumw, sumw2, histogram.name) or histogram


def _convert_counts(source: Any, name: str, compress: bool = False) -> AnyHistogram:
    is_pyroot, class_name = is_pyroot_object(source), get_class_name(source)
    histogram: AnyHistogram
    if _inherits_from(source, "TH1") and not class_name.startswith(UNSUPPORTED_TH1_CLASS_PREFIXES):
        histogram = (_convert_pyroot_th1 if is_pyroot else _convert_uproot_th1)(source, name)
    elif not _inherits_from(source, "THnBase"):
        raise InputError(
            f"{name} is a {class_name}, not a histogram of counts. "
            "Use a TH1, TH2, TH3, THn or THnSparse; `hepunfold inspect` lists those in a file."
        )
    elif is_pyroot:
        histogram = _convert_pyroot_thn(source, name)
    elif _inherits_from(source, "THnSparse"):
        histogram = _convert_uproot_thnsparse(source, name)
    else:
        histogram = _convert_uproot_thn(source, name)
    if compress:
        histogram = _compress_histogram(histogram)
    if isinstance(histogram, Histogram):  # copied only now, as a large one rarely stays dense
        sumw2 = None if histogram.sumw2 is None else histogram.sumw2.astype(float)
        histogram = replace(histogram, sumw=histogram.sumw.astype(float), sumw2=sumw2)
    _check_saturation(source, histogram, name)
    return histogram


def _convert_matrix_cells(source: Any, name: str) -> AnyHistogram:
    if "Sparse" in get_class_name(source):
        shape, cells, elements = _list_matrix_elements(source)
        axes = tuple(map(Axis.from_size, shape))
        return SparseHistogram(axes, elements, None, name, tuple(item + 1 for item in cells))
    matrix = convert_root_matrix(source)
    axes = tuple(map(Axis.from_size, matrix.shape))
    return Histogram(axes, pad_flow_cells(matrix, 0.0), None, name, missing_flow_bins=[(1, 1)] * 2)


def convert_root_matrix(source: Any) -> Array:
    """Convert a dense, symmetric or sparse TMatrix of floats or doubles."""
    if "Sparse" in get_class_name(source):
        shape, cells, elements = _list_matrix_elements(source)
        check_grid_size(shape, "The sparse matrix")
        matrix = np.zeros(shape)
        matrix[cells] = elements
        return matrix
    shape, elements = _read_matrix_array(source)
    if is_pyroot_object(source):
        return elements.reshape(shape)
    if "Sym" not in source.classname:
        return elements.reshape(shape)
    upper_triangle = np.zeros(shape)
    upper_triangle[np.triu_indices(shape[0])] = elements
    return upper_triangle + np.triu(upper_triangle, 1).T


def _read_matrix_array(source: Any) -> tuple[tuple[int, int], Array]:
    """Return the shape of a TMatrix, and the elements that it stores."""
    if is_pyroot_object(source):
        shape = source.GetNrows(), source.GetNcols()
        return shape, _copy_c_array(source.GetMatrixArray(), source.GetNoElements())
    shape = source.member("fNrows"), source.member("fNcols")
    return shape, np.array(source.member("fElements"), dtype=float)


def _list_matrix_elements(source: Any) -> tuple[tuple[int, int], tuple[Array, Array], Array]:
    """Return the shape, the rows and columns, and the elements of a TMatrixTSparse."""
    shape, elements = _read_matrix_array(source)
    if is_pyroot_object(source):
        row_starts = _copy_c_array(source.GetRowIndexArray(), shape[0] + 1)
        columns = _copy_c_array(source.GetColIndexArray(), elements.size)
    else:
        row_starts, columns = source.member("fRowIndex"), source.member("fColIndex")
    rows = np.repeat(np.arange(shape[0]), np.diff(row_starts).astype(int))
    # `columns` and `elements` may have unused capacity.
    return shape, (rows, columns[: rows.size].astype(int)), elements[: rows.size]


def _inherits_from(source: Any, base_class: str) -> bool:
    if is_pyroot_object(source):
        return bool(source.InheritsFrom(base_class))
    return is_uproot_model(source) and base_class in _list_class_names(source)


def _list_class_names(model: Any) -> list[str]:
    """Return the class of an uproot object and all its bases, faster than ``is_instance``."""
    bases = filter(is_uproot_model, getattr(model, "bases", ()))
    return [model.classname, *(name for base in bases for name in _list_class_names(base))]


def _convert_tefficiency(source: Any, name: str) -> Histogram:
    if is_pyroot_object(source):
        components = source.GetPassedHistogram(), source.GetTotalHistogram()
    else:
        components = source.member("fPassedHistogram"), source.member("fTotalHistogram")
    passed, total = (cast(Histogram, _convert_counts(item, name)) for item in components)
    fractions = safe_divide(passed.sumw, total.sumw)
    return replace(total, sumw=fractions, sumw2=None, denominator=total)


def _check_saturation(source: Any, contents: AnyHistogram, name: str) -> None:
    class_name = get_class_name(source)
    # THn and THnSparse are templates over the element type and the array class.
    argument = class_name.partition("<")[2].removesuffix(">").lower().removesuffix("_t")
    if class_name in ("TH1D", "TH2D", "TH3D"):  # the usual case needs no search of the bases
        return
    dtypes = [
        dtype
        for array_class, dtype in DTYPE_BY_ARRAY_CLASS.items()
        if array_class in class_name or _inherits_from(source, array_class)
    ]
    if dtype := DTYPE_BY_ELEMENT_TYPE.get(argument, next(iter(dtypes), None)):
        entry_count = source.GetEntries() if is_pyroot_object(source) else source.member("fEntries")
        check_not_saturated(contents.sumw, contents.sumw2, np.dtype(dtype), entry_count, name)


def _drop_spare_bins(histogram: AnyHistogram, source: Any) -> AnyHistogram:
    """Remove the empty bins after the last label, which filling by label leaves on an axis."""
    for index, axis in enumerate(histogram.axes):
        label_count = sum(map(bool, axis.bin_labels))
        if not 0 < label_count < len(axis) or not all(axis.bin_labels[:label_count]):
            continue
        spare_cells = np.arange(label_count, len(axis)) + 1
        root_axis = _list_root_axes(source)[index]
        if is_pyroot_object(source):
            is_alphanumeric = root_axis.IsAlphanumeric()
        else:
            is_alphanumeric = root_axis.member("fBits2") & ALPHANUMERIC_BIT
        if not is_alphanumeric:
            continue
        axes, sumw, sumw2 = list(histogram.axes), histogram.sumw, histogram.sumw2
        axes[index] = replace(
            axis, edges=axis.edges[: label_count + 1], bin_labels=axis.bin_labels[:label_count]
        )
        if isinstance(histogram, SparseHistogram):
            cells = list(histogram.cells)
            if not sumw[np.isin(cells[index], spare_cells)].any():
                cells[index] = np.minimum(cells[index], label_count + 1)
                histogram = replace(histogram, axes=tuple(axes), cells=tuple(cells))
        elif not sumw.take(spare_cells, index).any():
            histogram = replace(
                histogram,
                axes=tuple(axes),
                sumw=np.delete(sumw, spare_cells, index),
                sumw2=None if sumw2 is None else np.delete(sumw2, spare_cells, index),
            )
    return histogram


def _list_root_axes(source: Any) -> Sequence[Any]:
    """Return each TAxis of a TH1 or a THnBase."""
    is_th1 = _inherits_from(source, "TH1")
    if not is_pyroot_object(source):
        return source.axes if is_th1 else source.member("fAxes")
    if is_th1:
        return [source.GetXaxis(), source.GetYaxis(), source.GetZaxis()][: source.GetDimension()]
    return [source.GetAxis(index) for index in range(source.GetNdimensions())]


def _convert_axes(source: Any, name: str) -> tuple[Axis, ...]:
    convert_axis = _convert_pyroot_axis if is_pyroot_object(source) else _convert_uproot_axis
    axes = tuple(map(convert_axis, _list_root_axes(source)))
    if None in axes:
        raise create_undefined_axis_error(name)
    return tuple(axis for axis in axes if axis is not None)


def _build_axis(
    bin_count: int,
    low: float,
    high: float,
    variable_edges: Array,
    name: str,
    title: str,
    label_by_bin: Mapping[int, str],
) -> Axis | None:
    """Convert the members of a TAxis, whose `variable_edges` are empty if it is regular.

    Returns None if the axis has no limits yet.
    """
    name = "" if name in DEFAULT_AXIS_NAMES else name
    if len(variable_edges):
        axis = Axis(variable_edges, "variable", name, title)
    elif low < high:
        axis = Axis.from_range(bin_count, low, high, name, title)
    else:
        return None
    if not any(label_by_bin.values()):
        return axis
    labels = tuple(label_by_bin.get(number, "") for number in range(1, bin_count + 1))
    return replace(axis, bin_labels=labels)


def _validate_grid_shape(axes: tuple[Axis, ...], name: str) -> tuple[int, ...]:
    """Return the shape of the grid including flow cells, after checking its size."""
    shape = tuple(len(axis) + 2 for axis in axes)
    check_grid_size(shape, name)
    return shape


# uproot


def _convert_uproot_axis(axis: Any) -> Axis | None:
    labels = axis.member("fLabels", none_if_missing=True) or ()
    return _build_axis(
        axis.member("fNbins"),
        axis.member("fXmin"),
        axis.member("fXmax"),
        np.array(axis.member("fXbins"), dtype=float),
        str(axis.member("fName")),
        str(axis.member("fTitle")),
        # Each label stores its bin number. The labels that uproot writes may store none.
        {
            label.member("@fUniqueID", none_if_missing=True) or number: str(label)
            for number, label in enumerate(labels, 1)
        },
    )


def _convert_uproot_th1(source: Any, name: str) -> Histogram:
    """Return views of the contents, in the type and the byte order that uproot has."""
    axes = _convert_axes(source, name)
    shape = _validate_grid_shape(axes, name)
    # values() would convert all cells to the native byte order.
    sumw = np.asarray(_find_array_base(source)).reshape(shape, order="F")
    sumw2 = np.asarray(source.member("fSumw2"))
    histogram = Histogram(axes, sumw, sumw2.reshape(shape, order="F") if sumw2.size else None, name)
    buffer = np.array(source.member("fBuffer"), dtype=float)
    is_extendable = any(axis.member("fBits2") & CAN_EXTEND_BIT for axis in source.axes)
    return add_buffer_entries(histogram, buffer, is_extendable)


def _find_array_base(source: Any) -> Any:
    """Return the base of a TH1 that holds its contents."""
    return next(base for base in source.bases if base.classname.startswith("TArray"))


def _convert_uproot_thn(source: Any, name: str) -> Histogram:
    axes = _convert_axes(source, name)
    shape = _validate_grid_shape(axes, name)
    flat_sumw = np.array(source.member("fArray").member("fData"), dtype=float)
    flat_sumw2 = np.array(source.member("fSumw2").member("fData"), dtype=float)
    # THn allocates its arrays at the first fill.
    sumw = flat_sumw.reshape(shape) if flat_sumw.size else np.zeros(shape)
    sumw2 = flat_sumw2.reshape(shape) if flat_sumw2.size else None
    return Histogram(axes, sumw, sumw2, name)


def _convert_uproot_thnsparse(source: Any, name: str) -> SparseHistogram:
    axes = _convert_axes(source, name)
    shape = tuple(len(axis) + 2 for axis in axes)
    check_filled_cell_count(source.member("fFilledBins"), len(axes), name)
    cells, sums = [np.empty((len(axes), 0), int)], [np.empty((2, 0))]
    for chunk in source.member("fBinContent"):
        cells.append(np.array(_unpack_coordinates(chunk, shape)))
        filled_count = cells[-1].shape[1]
        sumw = np.array(chunk.member("fContent"), dtype=float)[:filled_count]
        chunk_sumw2 = chunk.member("fSumw2")
        sumw2 = np.abs(sumw) if chunk_sumw2 is None else np.asarray(chunk_sumw2)[:filled_count]
        sums.append(np.array([sumw, sumw2]))
    sumw, sumw2 = np.hstack(sums)
    has_sumw2 = source.member("fTsumw2") >= 0  # as in THnBase::GetCalculateErrors
    return SparseHistogram(axes, sumw, sumw2 if has_sumw2 else None, name, tuple(np.hstack(cells)))


def _unpack_coordinates(chunk: Any, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Return the grid indices of a THnSparse chunk's cells, stored as little-endian bit fields."""
    buffer = np.asarray(chunk.member("fCoordinates")).view(np.uint8)
    bytes_by_cell = buffer[: chunk.member("fCoordinatesSize")].reshape(
        -1, chunk.member("fSingleCoordinateSize")
    )
    bits = np.unpackbits(bytes_by_cell, axis=1, bitorder="little")
    field_ends = np.cumsum([size.bit_length() for size in shape])
    *fields, _padding = np.split(bits, field_ends, axis=1)
    return tuple(field @ (1 << np.arange(field.shape[1])) for field in fields)


# PyROOT


def _copy_c_array(pointer: Any, size: int) -> Array:
    if not size:
        return np.empty(0)
    pointer.reshape((size,))  # in place: PyROOT does not know the length of a C array
    return np.array(pointer, dtype=float)


def _convert_pyroot_axis(axis: Any) -> Axis | None:
    variable_edges = axis.GetXbins()
    return _build_axis(
        axis.GetNbins(),
        axis.GetXmin(),
        axis.GetXmax(),
        _copy_c_array(variable_edges.GetArray(), variable_edges.GetSize()),
        axis.GetName(),
        axis.GetTitle(),
        {label.GetUniqueID(): label.GetName() for label in axis.GetLabels() or ()},
    )


def _convert_pyroot_th1(source: Any, name: str) -> Histogram:
    source.BufferEmpty()
    axes = _convert_axes(source, name)
    shape = _validate_grid_shape(axes, name)
    if source.InheritsFrom("TArrayC"):  # PyROOT would convert its char array to a string
        contents = np.array([source.GetBinContent(cell) for cell in range(source.GetNcells())])
    else:
        contents = _copy_c_array(source.GetArray(), source.GetNcells())
    sumw = contents.reshape(shape, order="F")
    sumw2 = _copy_c_array(source.GetSumw2().GetArray(), source.GetSumw2N())
    return Histogram(axes, sumw, sumw2.reshape(shape, order="F") if sumw2.size else None, name)


def _convert_pyroot_thn(source: Any, name: str) -> SparseHistogram:
    axes, cell_count = _convert_axes(source, name), source.GetNbins()
    check_filled_cell_count(cell_count, len(axes), name)
    cells = np.zeros((cell_count, len(axes)), dtype=np.int32)
    # GetBinContent writes the indices of the cell to its second argument.
    sumw = np.array([source.GetBinContent(index, cell) for index, cell in enumerate(cells)], float)
    sumw2 = None
    if source.GetCalculateErrors():
        sumw2 = np.abs([source.GetBinError2(index) for index in range(cell_count)])
    is_filled = sumw != 0 if sumw2 is None else (sumw != 0) | (sumw2 != 0)  # a THn lists all cells
    sumw2 = None if sumw2 is None else sumw2[is_filled]
    return SparseHistogram(axes, sumw[is_filled], sumw2, name, tuple(cells[is_filled].T))
