"""The bins of one side of an unfolding, measured or truth."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, cast

import hist
import numpy as np

from hepunfold.binning.axis import Axis, RebinSpec
from hepunfold.binning.axis_names import COORDINATE_NAMES, are_names_compatible
from hepunfold.binning.cells import find_cell_ranges, group_cells, pad_flow_cells
from hepunfold.binning.projection import build_common_axis, find_cells, format_range
from hepunfold.binning.regions import RegionLike, compute_range_mask
from hepunfold.errors import InputError, check_choice
from hepunfold.linalg import make_read_only
from hepunfold.typing import Array, AxisLike, Record

NO_BIN = -1  # in `Binning.cells`, a cell that belongs to no bin
BIN_AXIS_NAME = "bin"  # the axis of a histogram over flat bin indices

# A binning, one axis or a sequence of axes.
type BinningLike = Binning | AxisLike | Axis | Sequence[AxisLike | Axis]


@dataclass(frozen=True, eq=False)
class Binning:
    """Bins on one or more axes. Create one with `of` or `sliced`, then `masked` and `merged`.

    In a plain grid every cell is a bin, indexed in C order: the last axis varies fastest. With
    `flow`, the underflow and overflow are ordinary bins, first and last on each axis.

    In an irregular binning each bin is a box of cells, and a cell may be in no bin. `cells` then
    holds each cell's bin index or -1, flow cells included, and arrays over the bins are flat.
    """

    axes: tuple[Axis, ...]
    flow: bool = False
    cells: Array | None = None
    # The response matrix was flattened with the first axis fastest, so flat data are ambiguous.
    input_is_fortran_order: bool = False

    def __post_init__(self) -> None:
        if self.cells is not None:
            object.__setattr__(self, "cells", make_read_only(self.cells))

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        # Unpickled arrays are writable, so unpickling must call the constructor.
        return type(self), (self.axes, self.flow, self.cells, self.input_is_fortran_order)

    @classmethod
    def of(cls, axes: BinningLike, flow: bool = False) -> Binning:
        """Convert an axis, a list of edges, or a list of either, to a plain grid.

        Parameters
        ----------
        axes
            The axes. A `Binning` is returned as it is, except that `flow` applies to a plain grid.
        flow
            Treat the underflow and overflow as bins.

        Examples
        --------
        >>> Binning.of([[0, 1, 2], [0, 5, 10, 20]]).shape
        (2, 3)
        """
        if isinstance(axes, Binning):
            return replace(axes, flow=True) if flow and axes.is_grid else axes
        is_axis_list = isinstance(axes, list | tuple) and len(axes) > 0 and not np.isscalar(axes[0])
        sources = cast(Sequence[AxisLike | Axis], axes if is_axis_list else [axes])
        return cls(tuple(map(Axis.from_axis_like, sources)), flow)

    @classmethod
    def sliced(
        cls,
        outer: BinningLike,
        inner: Sequence[AxisLike | Axis],
        *,
        name: str = "",
        label: str = "",
    ) -> Binning:
        """Create a binning whose last axis has different edges in each bin of the other axes.

        Parameters
        ----------
        outer
            The axis, or axes, whose bins are the slices.
        inner
            An axis or edges for each slice. An edge may be infinite.
        name, label
            The name and label of the last axis; by default those of ``inner[0]``.
        """
        outer_binning, inner_axes = cls.of(outer), list(map(Axis.from_axis_like, inner))
        if len(inner_axes) != outer_binning.size:
            raise InputError(
                f"outer has {outer_binning.size} slices, but inner has edges for {len(inner_axes)}."
            )
        last_axis = replace(
            Axis.from_union(inner_axes),
            name=name or inner_axes[0].name,
            label=label or inner_axes[0].label,
        )
        # The additional last row is for the outer cells that are in no slice.
        cells_by_slice = np.full((outer_binning.size + 1, len(last_axis) + 2), NO_BIN)
        first_bin = 0
        for slice_index, axis in enumerate(inner_axes):
            slice_bins = pad_flow_cells(first_bin + np.arange(len(axis)), NO_BIN)
            cells_by_slice[slice_index] = slice_bins[axis.map_cells(last_axis)]
            first_bin += len(axis)
        return cls((*outer_binning.axes, last_axis), cells=cells_by_slice[outer_binning.lookup])

    def masked(self, *regions: RegionLike) -> Binning:
        """Remove bins. Their entries become misses or fakes, like entries out of range.

        Each region is ``{axis name or index: (low, high)}`` or a boolean array over the bins.
        """
        is_removed = np.zeros(self.size, dtype=bool)
        for region in regions:
            is_removed |= self._compute_region_mask(region)
        if is_removed.all():
            raise InputError(f"The regions mask all of {self}. At least one bin must remain.")
        return self._reindex_bins(np.where(is_removed, NO_BIN, np.cumsum(~is_removed) - 1))

    def merged(self, *regions: RegionLike) -> Binning:
        """Merge each region into one bin. A region is given as for `masked` and must be a box."""
        if not regions:
            return self
        masks = np.array([self._compute_region_mask(region) for region in regions])
        if masks.sum(axis=0).max() > 1:
            raise InputError("The regions to merge overlap. A bin may be in at most one region.")

        # A merged bin is ordered by the first of its bins.
        first_bins = np.arange(self.size)
        for mask in masks:
            first_bins[mask] = mask.argmax()
        merged = self._reindex_bins(np.unique(first_bins, return_inverse=True)[1])
        if not merged._has_only_box_bins():
            raise InputError("Merged bins must fill a box, with no gap or masked cell inside.")

        # On a single numeric axis, merging only removes edges.
        is_single_numeric_axis = len(self.axes) == 1 and not self.axes[0].categories
        return merged.projected([0])[0] if is_single_numeric_axis else merged

    def _compute_region_mask(self, region: RegionLike) -> Array:
        if not isinstance(region, Mapping):
            mask = np.asarray(region)
            if mask.dtype != bool or mask.shape not in (self.shape, (self.size,)):
                raise InputError(
                    f"A region must be {{axis: (low, high)}} or a boolean array of shape "
                    f"{self.shape}, not {mask.dtype.name} of shape {mask.shape}."
                )
            return mask.ravel()
        mask = np.ones(self.size, dtype=bool)
        for key, axis_range in region.items():
            axis = self.axes[self.position(key)]
            mask &= compute_range_mask(axis, key, self.bounds(key), axis_range)
        if not mask.any():
            raise InputError(f"No bin of {self} lies in the region {region}.")
        return mask

    def _reindex_bins(self, new_indices: Array) -> Binning:
        if np.array_equal(new_indices, np.arange(self.size)):
            return self
        return Binning(self.axes, cells=np.append(new_indices, NO_BIN)[self.lookup])

    def _has_only_box_bins(self) -> bool:
        box_shapes = self._cell_ranges[:, 1] - self._cell_ranges[:, 0]
        cell_counts = np.bincount(self.lookup.ravel())[: self.size]
        return np.array_equal(box_shapes.prod(axis=0), cell_counts)

    @property
    def is_grid(self) -> bool:
        """Whether every cell of the axes is one bin."""
        return self.cells is None

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array with one value for each bin."""
        if self.cells is not None:
            return (int(self.cells.max()) + 1,)
        return tuple(len(axis) + 2 * self.flow for axis in self.axes)

    @cached_property
    def size(self) -> int:
        """The number of bins."""
        return math.prod(self.shape)

    @cached_property
    def lookup(self) -> Array:
        """The bin index of each cell, flow cells included; `size` for a cell that is in no bin."""
        if self.cells is not None:
            return make_read_only(np.where(self.cells < 0, self.size, self.cells))
        bin_indices = np.arange(self.size).reshape(self.shape)
        return make_read_only(bin_indices if self.flow else pad_flow_cells(bin_indices, self.size))

    @cached_property
    def _cell_ranges(self) -> Array:
        """The half-open range of cell indices of each bin, as [axis, start or stop, bin]."""
        return find_cell_ranges(self.lookup, self.size)

    @cached_property
    def _bounds(self) -> Array:
        """The edges of each bin, as [axis, lower or upper, bin]."""
        pairs = zip(self.axes, self._cell_ranges, strict=True)
        return make_read_only([axis.cell_edges[cell_ranges] for axis, cell_ranges in pairs])

    def bounds(self, axis: int | str = 0) -> tuple[Array, Array]:
        """Return each flat bin's lower and upper edge on `axis`. Flow bins extend to infinity."""
        lower_edges, upper_edges = self._bounds[self.position(axis)]
        return lower_edges, upper_edges

    def find_neighbors(self, axis: int) -> Array:
        """Return the bin across each face on `axis`, as [lower or upper, bin]; `size` if none."""
        starts, stops = self._cell_ranges.swapaxes(0, 1)
        cells = np.repeat(((starts + stops - 1) // 2)[:, None], 2, axis=1)
        cells[axis] = starts[axis] - 1, stops[axis]
        is_in_grid = (cells[axis] >= 0) & (cells[axis] < self.lookup.shape[axis])
        cells[axis] *= is_in_grid
        return np.where(is_in_grid, self.lookup[tuple(cells)], self.size)

    @property
    def widths(self) -> Array:
        """Each flat bin's width on each axis, as [axis, bin]. An infinite width counts as 1."""
        with np.errstate(invalid="ignore"):
            widths = self._bounds[:, 1] - self._bounds[:, 0]
        return np.where(np.isfinite(widths), widths, 1)

    @property
    def volumes(self) -> Array:
        """The product of each bin's `widths`."""
        return self.widths.prod(axis=0)

    def __str__(self) -> str:
        grid = " by ".join(map(str, self.axes))
        return grid if self.is_grid else f"{self.size} irregular bins on {grid}"

    __repr__ = __str__

    def matches(self, other: Binning) -> bool:
        """Return True if both binnings have the same bins, with edges to float32 precision."""
        if self.shape != other.shape or len(self.axes) != len(other.axes):
            return False
        if not all(map(Axis.matches, self.axes, other.axes, strict=True)):
            return False
        return (self.is_grid and other.is_grid) or np.array_equal(self.lookup, other.lookup)

    def position(self, axis: int | str) -> int:
        """Return the non-negative index of an axis that is given by name or index."""
        names = [candidate.name for candidate in self.axes]
        if isinstance(axis, int) and -len(names) <= axis < 0:
            return axis + len(names)
        check_choice("axis", axis, [*filter(None, names), *range(len(names))])
        return names.index(axis) if isinstance(axis, str) else axis

    def locate(self, axes: Sequence[Axis]) -> Array | None:
        """Return the bin index of each cell of another grid, or None if it lacks an edge.

        The grid of `axes` includes its flow cells. It may be finer or wider than this binning, and
        its named axes may be in another order. For an irregular binning it may also be a single
        axis of bin numbers. A cell that is in no bin has the index `size`.
        """
        if len(axes) == len(self.axes) and (cell_bins := self._map_grid_cells(axes)) is not None:
            return cell_bins
        if not self.is_grid and len(axes) == 1 and self._is_bin_number_axis(axes[0]):
            return pad_flow_cells(np.arange(self.size), self.size)
        return None

    def pair_axes(self, source_axes: Sequence[Axis]) -> list[int]:
        """Return the index in `source_axes` of each axis: by name if all agree, else in order."""
        names, source_names = ([axis.name for axis in axes] for axes in (self.axes, source_axes))
        has_same_names = sorted(source_names) == sorted(set(names))
        return list(map(source_names.index, names) if has_same_names else range(len(names)))

    def describe_name_conflict(self, source_axes: Sequence[Axis]) -> str:
        """Return a clause on the first of `source_axes` that holds another variable, or ``""``."""
        if len(source_axes) != len(self.axes):
            return ""
        for axis, source_index in zip(self.axes, self.pair_axes(source_axes), strict=True):
            name = source_axes[source_index].name
            # On a single axis, "x" and "y" usually denote the position in a migration matrix.
            is_generic = len(self.axes) == 1 and {name, axis.name} & {*COORDINATE_NAMES}
            if not (is_generic or are_names_compatible(axis.name, name)):
                return f"has the axis {name!r} where {axis.name!r} is expected"
        return ""

    def check_axis_names(self, source_axes: Sequence[Axis], source_name: str) -> None:
        """Raise an `InputError` if the name of one of `source_axes` denotes another variable."""
        if conflict := self.describe_name_conflict(source_axes):
            raise InputError(
                f"{source_name} {conflict}. If both hold one variable, give them the same name."
            )

    def _map_grid_cells(self, source_axes: Sequence[Axis]) -> Array | None:
        order = self.pair_axes(source_axes)
        cell_bins = self.lookup
        for axis_index, source_index in enumerate(order):
            cell_map = self.axes[axis_index].map_cells(source_axes[source_index])
            if cell_map is None:
                return None
            cell_bins = cell_bins.take(cell_map, axis_index)
        inverse_order = list(map(order.index, range(len(order))))
        return cell_bins.transpose(inverse_order)

    def _is_bin_number_axis(self, axis: Axis) -> bool:
        if not axis.is_bin_numbering(self.size):
            return False
        # Unit-width bins can also be a subrange of this binning's only axis.
        is_subrange = len(self.axes) == 1 and axis.map_cells(self.axes[0]) is not None
        return axis.name == BIN_AXIS_NAME or not is_subrange

    @property
    def _numeric_axes(self) -> list[Axis]:
        """The axes, with the indices of a plain array as edges, so that its bins can be merged."""
        return [replace(a, kind="regular") if a.kind == "index" else a for a in self.axes]

    def merged_into(self, coarse: Binning) -> Array:
        """Return the index in `coarse` of each bin; ``coarse.size`` for one outside `coarse`."""
        cell_targets = coarse.locate(self._numeric_axes)
        if cell_targets is not None:
            bin_targets = np.full(self.size + 1, coarse.size)
            bin_targets[self.lookup] = cell_targets
            bin_targets[-1] = coarse.size
            # All cells of a bin must have one target, and cells in no bin must have none.
            if np.all(bin_targets[self.lookup] == cell_targets):
                return bin_targets[:-1]
        raise InputError(
            f"{self} cannot be merged into {coarse}: every new edge must be an old edge, and "
            "no new bin may contain masked cells or excluded flow bins."
        )

    def rebinned(self, *bins: RebinSpec | Binning | None, **named: RebinSpec | None) -> Binning:
        """Merge bins: pass a factor, edges, an axis or None for each axis, in order or by name.

        A single `Binning` is returned as it is. Masked cells stay masked, and merged ones merged.
        """
        if len(bins) == 1 and isinstance(bins[0], Binning):
            return bins[0]
        axes = list(self.axes)
        specs: list[tuple[int | str, Any]] = [*enumerate(bins), *named.items()]
        for key, spec in specs:
            if spec is not None:
                axis_index = self.position(key)
                axes[axis_index] = axes[axis_index].rebin(spec)
        if axes == list(self.axes):
            return self
        grid = Binning(tuple(axes), self.flow)
        return grid if self.is_grid else self._transfer_bins(grid)

    def _transfer_bins(self, grid: Binning) -> Binning:
        """Return `grid` with the masked and the merged cells of this irregular binning."""
        cell_grid = Binning(grid.axes, flow=True)
        new_cells = cell_grid.locate(self._numeric_axes)
        if new_cells is None:
            return grid  # `merged_into` reports the missing edge
        # Cells that are masked even in part are in no bin if they are flow cells.
        is_masked = self.lookup == self.size
        is_flow = (grid.lookup == grid.size).ravel()
        is_used = ~is_masked & ~(is_flow[new_cells] & np.isin(new_cells, new_cells[is_masked]))
        groups = group_cells(new_cells[is_used], self.lookup[is_used], cell_grid.size)
        cells = groups.reshape(cell_grid.shape)
        coarse = Binning(grid.axes, cells=cells)
        is_grid = coarse.size == grid.size and np.array_equal(groups == NO_BIN, is_flow)
        return grid if is_grid or not coarse.size or not coarse._has_only_box_bins() else coarse

    def projected(self, axes: Sequence[int | str]) -> tuple[Binning, Array]:
        """Project onto some of the axes.

        Returns
        -------
        projection
            The finest binning of `axes` whose edges split no bin.
        target_bins
            The index in `projection` of each bin. A bin that is unbounded in both directions on
            one of the `axes` has the index ``projection.size``.
        """
        axis_indices = [self.position(axis) for axis in axes]
        if not axis_indices or len(set(axis_indices)) < len(axis_indices):
            raise InputError(f"axes must name one or more different axes, not {tuple(axes)}.")
        return self._project_bins(axis_indices, slice(None))

    def _project_bins(self, axis_indices: list[int], bins: Array | slice) -> tuple[Binning, Array]:
        axes = tuple(self.axes[index] for index in axis_indices)
        lower_edges, upper_edges = self._bounds[:, :, bins][axis_indices].swapaxes(0, 1)
        if self.is_grid:
            grid = replace(self, axes=axes)
            return grid, grid.lookup[find_cells(axes, lower_edges)]

        is_bounded = (np.isfinite(lower_edges) | np.isfinite(upper_edges)).all(axis=0)
        if not is_bounded.any():
            return Binning((Axis.from_size(is_bounded.size),)), np.arange(is_bounded.size)
        bounds = lower_edges[:, is_bounded], upper_edges[:, is_bounded]
        grid = Binning(tuple(map(build_common_axis, axes, *bounds, strict=True)))
        cells = find_cells(grid.axes, lower_edges)
        projection = grid.masked(~np.isin(np.arange(grid.size), grid.lookup[cells][is_bounded]))
        return projection, np.where(is_bounded, projection.lookup[cells], projection.size)

    def slices(self, axis: int | str = -1) -> list[Slice]:
        """Partition the bins into one-dimensional slices along `axis`."""
        slice_axis = self.position(axis)
        other_axes = [index for index in range(len(self.axes)) if index != slice_axis]
        other_bounds = self._bounds[other_axes].transpose(2, 0, 1).tolist()
        bins_by_ranges: dict[tuple[tuple[float, float], ...], list[int]] = defaultdict(list)
        for bin_index in np.argsort(self.bounds(slice_axis)[0], kind="stable").tolist():
            bins_by_ranges[tuple(map(tuple, other_bounds[bin_index]))].append(bin_index)
        return [
            self._build_slice(
                slice_axis, np.array(bins), dict(zip(other_axes, ranges, strict=True))
            )
            for ranges, bins in sorted(bins_by_ranges.items())
        ]

    def _build_slice(
        self, slice_axis: int, bins: Array, ranges: Mapping[int, tuple[float, float]]
    ) -> Slice:
        labels = [format_range(self.axes[index], index, *ranges[index]) for index in ranges]
        binning, _ = self._project_bins([slice_axis], bins)
        return Slice(bins, binning, ranges, ", ".join(filter(None, labels)))

    def describe(self, number: int | np.integer) -> str:
        """Return a label, such as ``"[0, 1) x [5, 10)"``, for the bin with this flat index."""
        bin_ranges = self._cell_ranges[:, :, number] - 1  # cell 0 is the underflow
        pairs = zip(self.axes, bin_ranges, strict=True)
        return " x ".join(filter(None, (axis.format_bins(*limits) for axis, limits in pairs)))

    def to_hist(self, values: Array, variances: Array) -> hist.Hist:
        """Return flat values and variances as a histogram.

        Masked cells hold 0. If any cells are merged, the histogram has one axis of bin indices.
        """
        has_merged_cells = np.count_nonzero(self.lookup < self.size) > self.size
        if has_merged_cells:
            bin_axis = replace(Axis.from_size(self.size), kind="integer", name=BIN_AXIS_NAME)
            return Binning((bin_axis,)).to_hist(values, variances)
        # The category axes of `hist` have no underflow, so a filled one needs a numeric axis.
        is_filled = np.append(np.nan_to_num(values), 0)[self.lookup] != 0
        axes = [
            replace(axis, bin_labels=())
            if axis.bin_labels and is_filled.take(0, index).any()
            else axis
            for index, axis in enumerate(self.axes)
        ]
        hist_axes: list[Any] = [axis.to_hist() for axis in axes]
        histogram = hist.Hist(*hist_axes, storage=hist.storage.Weight())
        stored_cells = tuple(slice(int(not axis.traits.underflow), None) for axis in hist_axes)
        cell_bins = self.lookup[stored_cells]
        view: Any = histogram.view(flow=True)
        view.value = np.append(values, 0)[cell_bins]
        view.variance = np.append(variances, 0)[cell_bins]
        return histogram

    def to_record(self) -> Record:
        """Return the fields to serialize."""
        return {
            "axes": [axis.to_record() for axis in self.axes],
            "flow": self.flow,
            "cells": self.cells,
            "came_x_fastest": self.input_is_fortran_order,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Deserialize the result of `to_record`."""
        return cls(
            axes=tuple(map(Axis.from_record, record["axes"])),
            flow=record["flow"],
            cells=record["cells"],
            input_is_fortran_order=record.get("came_x_fastest", False),
        )


@dataclass(frozen=True, eq=False)
class Slice:
    """The bins along one axis that have the same ranges on all other axes.

    Attributes
    ----------
    bins
        Their flat indices, in order along the axis.
    binning
        The same bins as a one-dimensional binning.
    ranges
        (low, high) on each other axis, by axis index.
    label
        The ranges as a string.
    """

    bins: Array
    binning: Binning
    ranges: Mapping[int, tuple[float, float]]
    label: str
