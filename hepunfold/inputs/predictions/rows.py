"""The rows of a prediction, and their assignment to the bins of a result."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import permutations
from typing import NamedTuple, Protocol, Self

import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.binning.cells import pad_flow_cells, strip_flow_cells
from hepunfold.errors import InputError
from hepunfold.inputs.histogram import Histogram
from hepunfold.typing import Array, BoolArray, IndexArray

DENSITIES, SLICE_DENSITIES = "densities", "densities along the last axis"
EDGE_TOLERANCE = 0.01  # of a row's width; published edges have as few as three digits
COVERAGE_RTOL = 1e-3  # covers the rounding of the edges between the rows of one bin

_NUMBER = r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
_RANGE_PATTERNS = (
    rf"{_NUMBER}(?:--?|to){_NUMBER}",
    rf"(?:>=|>|≥|\\geq?){_NUMBER}()",
    rf"<(){_NUMBER}",
    r"any()()",
)


class RowMap(NamedTuple):
    """The assignment of the rows of a prediction to flat bins.

    Attributes
    ----------
    target_indices
        The bin of each row, or the number of bins for a row that is in none.
    volumes_by_units
        The divisor of each row, for each kind of density that the rows may hold.
    is_covered
        True for the bins that their rows fill exactly.
    """

    target_indices: IndexArray
    volumes_by_units: Mapping[str, Array]
    is_covered: BoolArray


class Rows(Protocol):
    """The regions of the truth space to which the values of a prediction refer."""

    @property
    def is_in_range(self) -> BoolArray:
        """False for the rows that are flow bins."""

    def map_to_bins(self, binning: Binning, name: str) -> RowMap:
        """Assign the rows to the bins of `binning`. `name` is the subject of error messages."""

    def matches(self, other: Rows) -> bool:
        """Return True if `other` has the same rows."""


@dataclass(frozen=True, eq=False)
class HistogramRows:
    """The cells of a histogram in C order, including the flow cells."""

    histogram: Histogram

    @property
    def is_in_range(self) -> BoolArray:
        """False for the flow cells."""
        shape = strip_flow_cells(self.histogram.sumw).shape
        return pad_flow_cells(np.ones(shape, dtype=int), 0).ravel() > 0

    def map_to_bins(self, binning: Binning, name: str) -> RowMap:
        """Assign the cells to bins. Those of a plain array have the volumes of the bins."""
        histogram = self.histogram
        histogram.rebin_to(binning, "truth")  # raises the error that describes a mismatch
        target_indices = np.ravel(histogram.map_cells_to_bins(binning))  # type: ignore[arg-type]
        volumes = np.append(binning.volumes, 1)[target_indices]
        if histogram.is_finer_than(binning):
            source = histogram.binning or Binning(histogram.axes, flow=True)
            volumes = pad_flow_cells(source.volumes, 1) if histogram.binning else source.volumes
        return RowMap(target_indices, {DENSITIES: volumes}, np.ones(binning.size, dtype=bool))

    def matches(self, other: Rows) -> bool:
        """Return True if `other` is a histogram with the same axes."""
        return isinstance(other, HistogramRows) and Binning(self.histogram.axes).matches(
            Binning(other.histogram.axes)
        )


@dataclass(frozen=True, eq=False)
class Coordinate:
    """One variable of a table: the range of each row, and its label if it has one.

    A point has equal limits, and a label that is neither a number nor a range has NaN.
    """

    lower: Array
    upper: Array
    labels: tuple[str, ...] = ()

    @classmethod
    def from_labels(cls, labels: Sequence[str]) -> Self:
        """Interpret labels such as ``"2"``, ``"0-10"`` and ``">= 4"``."""
        lower, upper = np.transpose(list(map(parse_range, labels)))
        return cls(lower, upper, tuple(labels))

    @property
    def keys(self) -> Sequence[object]:
        """A value for each row that identifies its range or label."""
        return self.labels or list(zip(self.lower.tolist(), self.upper.tolist(), strict=True))

    def matches(self, other: Coordinate) -> bool:
        """Return True if `other` has the same ranges and labels."""
        limits, other_limits = ([item.lower, item.upper] for item in (self, other))
        return self.labels == other.labels and np.array_equal(limits, other_limits, equal_nan=True)

    def compute_ranks(self, is_included: BoolArray) -> IndexArray:
        """Return the index of each row among the distinct included ones, or -1.

        Ranges are in ascending order, and other labels in the order of their appearance.
        """
        keys, order = self.keys, np.flatnonzero(is_included)
        if not np.isnan(self.lower[order]).any():
            order = order[np.argsort(self.lower[order], kind="stable")]
        distinct_keys = dict.fromkeys(keys[row] for row in order.tolist())
        rank_by_key = {key: rank for rank, key in enumerate(distinct_keys)}
        return np.array([rank_by_key.get(key, -1) for key in keys])


def parse_range(label: str) -> tuple[float, float]:
    """Return the limits that a label states, or NaN.

    Examples
    --------
    >>> parse_range("3"), parse_range("-1.5 - 2"), parse_range(">= 4"), parse_range("ee")
    ((3.0, 3.0), (-1.5, 2.0), (4.0, inf), (nan, nan))
    """
    compact = re.sub(r"[\s$]", "", label)
    if re.fullmatch(_NUMBER, compact):
        return float(compact), float(compact)
    for pattern in _RANGE_PATTERNS:
        if match := re.fullmatch(pattern, compact):
            return float(match[1] or "-inf"), float(match[2] or "inf")
    return np.nan, np.nan


@dataclass(frozen=True, eq=False)
class TableRows:
    """Rows that each have their own range on every axis, so they need not form a grid."""

    coordinates: tuple[Coordinate, ...]
    is_in_range: BoolArray

    def map_to_bins(self, binning: Binning, name: str) -> RowMap:
        """Assign the rows to bins, with the variables in the order of the axes if that fits."""
        coordinates, axis_count = list(self.coordinates), len(binning.axes)
        if len(coordinates) > axis_count:  # such as the energy, or the range of one slice
            coordinates = [item for item in coordinates if len(set(item.keys)) > 1]
        if len(coordinates) == 1 < axis_count and self._is_bin_numbering(coordinates[0], binning):
            ranks = coordinates[0].compute_ranks(self.is_in_range)
            target_indices = np.where(ranks < 0, binning.size, ranks)
            volumes = np.append(binning.volumes, 1)[target_indices]
            return RowMap(target_indices, {DENSITIES: volumes}, np.ones(binning.size, dtype=bool))
        if len(coordinates) != axis_count:
            raise InputError(
                f"{name} has {len(coordinates)} variables, but the result has {binning}. Project "
                "the result, or pass a list with the table of each slice."
            )
        row_maps = (self._map_boxes(order, binning) for order in permutations(coordinates))
        return max(row_maps, key=lambda row_map: row_map.is_covered.sum())

    def matches(self, other: Rows) -> bool:
        """Return True if `other` is a table with the same ranges and labels."""
        if not isinstance(other, TableRows) or len(self.coordinates) != len(other.coordinates):
            return False
        return all(map(Coordinate.matches, self.coordinates, other.coordinates, strict=True))

    def _is_bin_numbering(self, coordinate: Coordinate, binning: Binning) -> bool:
        widths = (coordinate.upper - coordinate.lower)[self.is_in_range]
        return widths.size == binning.size and bool(np.all(~(widths > 0) | np.isclose(widths, 1)))

    def _map_boxes(self, coordinates: Sequence[Coordinate], binning: Binning) -> RowMap:
        """Assign each row to the bin that contains it. A row that crosses an edge is in none."""
        first_cells, last_cells, widths = [], [], []
        row_volumes, bin_volumes = np.ones(self.is_in_range.size), np.ones(binning.size)
        is_located = np.ones(self.is_in_range.size, dtype=bool)
        for index, (axis, coordinate) in enumerate(zip(binning.axes, coordinates, strict=True)):
            limits = self._locate_on_axis(coordinate, axis)
            is_located &= ~np.isnan(limits[0])
            limits = np.where(is_located, limits, axis.edges[:2, None])
            first_cells.append(axis.cell_edges.searchsorted(limits[0], "right") - 1)
            last_cells.append(axis.cell_edges.searchsorted(limits[1], "left") - 1)
            width = limits[1] - limits[0]
            if not axis.has_coordinates:  # the result has no widths, but a density has
                width = coordinate.upper - coordinate.lower
            widths.append(np.where(np.isfinite(width) & (width > 0), width, 1))

            # For the test of the coverage, an infinite edge is just beyond all finite ones.
            edges = np.append(limits, axis.edges)
            finite_edges = edges[np.isfinite(edges)] if np.isfinite(edges).any() else np.zeros(1)
            margin = np.ptp(finite_edges) or 1
            finite_range = finite_edges.min() - margin, finite_edges.max() + margin
            row_volumes *= np.ptp(limits.clip(*finite_range), axis=0)
            bin_volumes *= np.ptp(np.clip(binning.bounds(index), *finite_range), axis=0)

        first_bins, last_bins = (binning.lookup[*cells] for cells in (first_cells, last_cells))
        target_indices = np.where(is_located & (first_bins == last_bins), first_bins, binning.size)
        covered_volumes = np.bincount(target_indices, row_volumes, binning.size + 1)[:-1]
        is_covered = np.isclose(covered_volumes, bin_volumes, COVERAGE_RTOL, atol=0)
        return RowMap(target_indices, {DENSITIES: reduce(np.multiply, widths)}, is_covered)

    def _locate_on_axis(self, coordinate: Coordinate, axis: Axis) -> Array:
        """Return the limits of each row on `axis` as [lower or upper, row], or NaN."""
        limits = np.array([coordinate.lower, coordinate.upper])
        if set(axis.bin_names) & set(coordinate.labels):
            index_by_name = {name: index for index, name in enumerate(axis.bin_names)}
            indices = np.array([index_by_name.get(label, -1) for label in coordinate.labels])
        elif axis.has_coordinates and not np.isnan(limits[0, self.is_in_range]).any():
            return _snap_limits(limits, axis)
        else:
            indices = coordinate.compute_ranks(self.is_in_range)
            if axis.bin_names or indices.max() + 1 != len(axis):
                indices[:] = -1
        return np.where(indices < 0, np.nan, axis.edges[[indices, indices + 1]])


def _snap_limits(limits: Array, axis: Axis) -> Array:
    """Move limits to the edges that they equal up to rounding, and extend a point to its cell."""
    cell_edges, widths = axis.cell_edges, limits[1] - limits[0]
    cells = (cell_edges.searchsorted(limits[0], "right") - 1).clip(0, len(axis) + 1)
    limits = np.where(widths == 0, cell_edges[[cells, cells + 1]], limits)
    edges = axis.edges[np.isfinite(axis.edges)]
    if not edges.size:
        return limits
    nearest = edges[((edges[1:] + edges[:-1]) / 2).searchsorted(limits)]
    min_width = np.diff(edges).min() if edges.size > 1 else 1
    tolerances = EDGE_TOLERANCE * np.where(np.isfinite(widths), widths, min_width)
    return np.where(np.abs(limits - nearest) <= tolerances, nearest, limits)


@dataclass(frozen=True, eq=False)
class SlicedRows:
    """The concatenated rows of one table for each slice along the last axis."""

    slices: tuple[Rows, ...]

    @property
    def is_in_range(self) -> BoolArray:
        """False for the flow bins of each slice."""
        return np.concatenate([rows.is_in_range for rows in self.slices])

    def map_to_bins(self, binning: Binning, name: str) -> RowMap:
        """Assign the rows of each table to the bins of its slice."""
        slices = binning.slices()
        if len(slices) != len(self.slices):
            raise InputError(
                f"{name} has {len(self.slices)} tables, but the result has {len(slices)} slices "
                "along its last axis. Pass one table for each slice, in ascending order."
            )
        targets, widths, is_covered = [], [], np.zeros(binning.size, dtype=bool)
        for rows, item in zip(self.slices, slices, strict=True):
            row_map = rows.map_to_bins(item.binning, name)
            targets.append(np.append(item.bins, binning.size)[row_map.target_indices])
            widths.append(row_map.volumes_by_units[DENSITIES])
            is_covered[item.bins] = row_map.is_covered
        target_indices, inner_widths = np.concatenate(targets), np.concatenate(widths)
        outer_volumes = np.append(binning.widths[:-1].prod(0), 1)[target_indices]
        volumes = {DENSITIES: inner_widths * outer_volumes, SLICE_DENSITIES: inner_widths}
        return RowMap(target_indices, volumes, is_covered)

    def matches(self, other: Rows) -> bool:
        """Return True if `other` has the same slices."""
        if not isinstance(other, SlicedRows) or len(self.slices) != len(other.slices):
            return False
        return all(rows.matches(item) for rows, item in zip(self.slices, other.slices, strict=True))
