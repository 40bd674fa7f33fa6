"""The internal representation to which every histogram-like input is converted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.binning.cells import pad_flow_cells, rebin_covariance, strip_flow_cells
from hepunfold.errors import InputError
from hepunfold.inputs.replicas import Replicas
from hepunfold.memory import FLOAT_BYTES, check_memory
from hepunfold.typing import Array

ARRAYS_PER_GRID = 4  # the weights, their squares, and a temporary copy of each
MAX_LISTED_CATEGORIES = 10  # keeps an error message short

# For each axis, (underflow, overflow): 1 if the source lacks that flow bin, otherwise 0.
type MissingFlowBins = Sequence[tuple[int, int]]


@dataclass(frozen=True, eq=False)
class GridContents:
    """Contents on a grid that has an underflow and an overflow cell on every axis.

    Attributes
    ----------
    axes
        The axes of the grid.
    sumw
        The sum of weights in each stored cell.
    sumw2
        The sum of squared weights in each stored cell. It is None if the source stores plain
        counts, and NaN if the source is known to be weighted but did not store its squared weights.
    name
        The subject of error messages, such as ``"The data file.root:h"``.
    """

    axes: tuple[Axis, ...]
    sumw: Array
    sumw2: Array | None
    name: str

    @property
    def variances(self) -> Array:
        """The sums of squared weights, or the Poisson variances of plain counts."""
        return np.abs(self.sumw) if self.sumw2 is None else self.sumw2

    @cached_property
    def has_variances(self) -> bool:
        """Whether the squared weights are stored, or the contents are integer counts."""
        if self.sumw2 is None:
            return np.array_equal(self.sumw, np.rint(self.sumw))
        return not (self.sumw2.size and np.isnan(self.sumw2.flat[0]))

    @property
    def is_array(self) -> bool:
        """Whether the source is a plain array, which has no edges."""
        return all(axis.kind == "index" for axis in self.axes)

    def check_no_category_axes(self, allowed: Sequence[Axis] = ()) -> None:
        """Raise an `InputError` if there is a category axis other than those in `allowed`."""
        for axis in self.axes:
            if axis.kind == "category" and axis not in allowed:
                name, first_category = axis.name or "<axis>", next(iter(axis.categories), "")
                raise InputError(
                    f"{self.name} has the category axis {name!r} with "
                    f"{list(axis.categories[:MAX_LISTED_CATEGORIES])}, which is not summed "
                    f"implicitly. Choose with hu.select(h, {name}={first_category!r}) or sum with "
                    f"{name}=sum; a Response also takes select= and variations=."
                )


@dataclass(frozen=True, eq=False)
class Histogram(GridContents):
    """The contents of all cells, in arrays with the shape of the grid.

    Attributes
    ----------
    binning
        The binning of a source that has one, such as a `Spectrum`. The grid then has a single axis
        of flat bin indices.
    cov
        The covariance over the bins of `binning`, if the source has one.
    missing_flow_bins
        The flow bins that the source lacks, whose cells hold 0. Empty if it has all of them.
    denominator
        The total histogram of a TEfficiency, whose fractions are in `sumw`.
    replicas
        The bootstrap fluctuations of the bins of `binning`, if the source has them.
    """

    binning: Binning | None = None
    cov: Array | None = None
    missing_flow_bins: MissingFlowBins = ()
    denominator: Histogram | None = None
    replicas: Replicas | None = None

    @property
    def is_array(self) -> bool:
        """Whether the source is a plain array, which has no edges."""
        return self.binning is None and super().is_array

    def transpose_axes(self, order: Sequence[int]) -> Self:
        """Return the histogram with its axes permuted, as by `np.transpose`."""
        return replace(
            self,
            axes=tuple(self.axes[index] for index in order),
            sumw=self.sumw.transpose(order),
            sumw2=None if self.sumw2 is None else self.sumw2.transpose(order),
        )

    def map_cells_to_bins(self, binning: Binning) -> Array | None:
        """Return the index in `binning` of each cell, or None if the two are incompatible.

        A cell that is in no bin has the index ``binning.size``.
        """
        if binning.describe_name_conflict(self._source_axes) or self._list_extra_labels(binning):
            return None
        if self.binning is not None:
            try:
                return pad_flow_cells(self.binning.merged_into(binning), binning.size)
            except InputError:
                return None
        shape = tuple(map(len, self.axes))
        if self.is_array and shape in (binning.shape, (binning.size,)):
            return pad_flow_cells(np.arange(binning.size).reshape(shape), binning.size)
        is_one_dimensional = len(self.axes) == len(binning.axes) == 1
        if is_one_dimensional and _are_different_bin_numberings(self.axes[0], binning.axes[0]):
            return None
        return binning.locate(self.axes)

    @property
    def _source_axes(self) -> tuple[Axis, ...]:
        return (self.binning or self).axes

    def _list_extra_labels(self, binning: Binning) -> list[str]:
        """Return the labels of the filled bins that matching by label would discard."""
        axes = self.axes
        if len(axes) != len(binning.axes) or not any(a.bin_labels for a in axes + binning.axes):
            return []
        extra_labels = []
        for target, index in zip(binning.axes, binning.pair_axes(axes), strict=True):
            source = axes[index]
            if not (source.bin_names and target.bin_names):
                continue
            if (cell_map := target.map_cells(source)) is not None:
                is_filled = np.moveaxis(self.sumw, index, 0).reshape(cell_map.size, -1).any(1)
                is_extra = (is_filled & np.isin(cell_map, [0, len(target) + 1]))[1:-1]
                extra_labels += [source.bin_names[cell] for cell in np.flatnonzero(is_extra)]
        return extra_labels

    def _require_cell_map(self, binning: Binning, side: str = "requested") -> Array:
        """Return `map_cells_to_bins`, or raise an `InputError` that describes the mismatch."""
        cell_bins = self.map_cells_to_bins(binning)
        if cell_bins is not None:
            return cell_bins
        binning.check_axis_names(self._source_axes, self.name)
        if extra_labels := self._list_extra_labels(binning):
            raise InputError(
                f"{self.name} has entries in bins with the labels {extra_labels}, which the {side} "
                "side lacks. Remove these bins, or add them to the response."
            )
        check_labels(binning, self._source_axes, self.name)
        if len(self.axes) > len(binning.axes):
            self.check_no_category_axes()
        remedy = "Use the same edges, or finer ones that include them."
        if len(self.axes) > 1 and binning.shape == (math.prod(map(len, self.axes)),):
            remedy = "Flatten it as the matrix is, or give the response totals in this shape."
        raise InputError(
            f"{self.name} has {self.binning or Binning(self.axes)}, but the {side} side has "
            f"{binning}{describe_edge_mismatch(binning, self.axes)}. {remedy}"
        )

    def rebin_to(self, binning: Binning, side: str) -> tuple[Array, Array]:
        """Return flat values and variances in the bins of `binning`, merging finer cells.

        `side` is ``"measured"`` or ``"truth"``: the side of the response that `binning` describes.
        """
        is_flat = self.sumw.shape == (binning.size + 2,)
        if side == "measured" and binning.input_is_fortran_order and is_flat:
            raise InputError(
                f"{self.name} is flat, but the response was unflattened to {binning.shape}. Give "
                f"it that shape: reshape({binning.shape}, order='F') if x varies fastest, as in "
                "the matrix."
            )
        cell_bins = self._require_cell_map(binning, side).ravel()
        values, variances = (
            np.bincount(cell_bins, sums.ravel(), binning.size + 1)[:-1]
            for sums in (self.sumw, self.variances)
        )
        return values, variances

    def rebin_covariance(self, binning: Binning) -> Array | None:
        """Return the covariance in the bins of `binning`, or None if they are uncorrelated."""
        if self.binning is None or self.cov is None:
            return None
        cov = rebin_covariance(self.cov, self.binning.merged_into(binning), binning.size)
        is_correlated = np.count_nonzero(cov) > np.count_nonzero(np.diag(cov))
        return cov if is_correlated else None

    def map_bins(self, binning: Binning) -> Array:
        """Return the index in `binning` of each element of the source's ``values.ravel()``."""
        cell_bins = self._require_cell_map(binning)
        includes_flow = binning.flow and not self.is_array and self.binning is None
        return (cell_bins if includes_flow else strip_flow_cells(cell_bins)).ravel()

    def is_finer_than(self, binning: Binning) -> bool:
        """Return True if some bin of `binning` contains several cells."""
        cell_counts = np.bincount(self._require_cell_map(binning).ravel())
        return bool(cell_counts[: binning.size].max() > 1)

    def get_missing_flow_mask(self, binning: Binning) -> Array:
        """Return a mask of the bins of `binning` that contain a flow cell that the source lacks."""
        is_missing = np.ones(self.sumw.shape, dtype=bool)
        is_missing[get_stored_cell_slices(self.missing_flow_bins)] = False
        return np.isin(np.arange(binning.size), self._require_cell_map(binning)[is_missing])


def get_stored_cell_slices(missing_flow_bins: MissingFlowBins) -> tuple[slice, ...]:
    """Return the index into the full grid that selects the cells that the source stores."""
    return tuple(slice(underflow, -overflow or None) for underflow, overflow in missing_flow_bins)


def check_grid_size(shape: Sequence[int], name: str) -> None:
    """Raise an `InputError` if dense arrays of `shape` do not fit in memory. Call this first."""
    check_memory(
        ARRAYS_PER_GRID * FLOAT_BYTES * math.prod(map(int, shape)),
        f"{name} has {' x '.join(map(str, shape))} cells, and as a dense grid it",
        "Use wider bins or fewer axes; a response may also be a THnSparse or a scipy.sparse array.",
    )


def check_labels(binning: Binning, source_axes: Sequence[Axis], name: str) -> None:
    """Raise an `InputError` if the bin labels of `source_axes` do not match those of `binning`."""
    if len(source_axes) != len(binning.axes):
        return
    for axis, index in zip(binning.axes, binning.pair_axes(source_axes), strict=True):
        source = source_axes[index]
        if not (axis.bin_names and source.bin_names) or axis.bin_names == source.bin_names:
            continue
        if axis.map_cells(source) is None:
            missing = [label for label in axis.bin_names if label not in source.bin_names]
            raise InputError(
                f"{name} has the bin labels {list(source.bin_names[:MAX_LISTED_CATEGORIES])}, "
                f"but {list(axis.bin_names[:MAX_LISTED_CATEGORIES])} are expected"
                f"{f'; it lacks {missing[0]!r}' if missing else ''}. Bins are matched by label: "
                "give every bin its own label, and include the bins without entries."
            )


def describe_edge_mismatch(binning: Binning, source_axes: Sequence[Axis]) -> str:
    """Return a clause for an error message on the first edge of `binning` that the source lacks."""
    for axis, source_axis in zip(binning.axes, source_axes, strict=False):
        if not (axis.has_coordinates and source_axis.has_coordinates):
            continue
        if axis.map_cells(source_axis) is not None:
            continue
        for edge in axis.edges[np.isfinite(axis.edges)]:
            if Axis(np.array([edge, np.inf])).map_cells(source_axis) is None:
                nearest_edge = source_axis.edges[np.abs(source_axis.edges - edge).argmin()]
                return f" (the edge {edge:.9g} is missing; the nearest is {nearest_edge:.9g})"
    return ""


def _are_different_bin_numberings(first: Axis, second: Axis) -> bool:
    """Return True if both axes hold global bin numbers, and their lengths differ.

    The longer axis then enumerates other bins; it is not a wider range of the same variable.
    """
    if first.bin_names and second.bin_names:
        return False
    if len(first) == len(second) or "integer" in (first.kind, second.kind):
        return False
    return any(
        np.array_equal(first.edges, first_edge + np.arange(len(first) + 1))
        and np.array_equal(second.edges, first_edge + np.arange(len(second) + 1))
        for first_edge in (0, 0.5)
    )
