"""Merge bins into as many boxes as possible that meet limits on purity and relative error.

Each axis but the last is divided into slices by dynamic programming. The last axis is divided
separately in each slice, by a greedy search from its lower end.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from hepunfold.binning.binning import Binning
from hepunfold.binning.cells import find_cell_ranges
from hepunfold.linalg import safe_divide
from hepunfold.typing import Array, BoolArray, IndexArray

# Unfolding multiplies the variance of a bin by about its purity to this power.
VARIANCE_PURITY_EXPONENT = -3
# A slice with n of N boxes in all scores n / (1 + n / N) - SLICE_COST, which is largest for about
# as many slices as boxes in each. N is at least MIN_BOX_COUNT, so that one box scores above 0.
SLICE_COST, MIN_BOX_COUNT = 0.5, 4
FAILURE_COST = 1e6  # for each bin in a box that misses a limit; exceeds any score
# Wider slices are not tried once one has this multiple of the best width so far.
MAX_WIDTH_RATIO = 2


class Migrations(NamedTuple):
    """The simulated `counts` from the bins `columns` that are measured in the bins `rows`."""

    rows: IndexArray
    columns: IndexArray
    counts: Array


class _Division(NamedTuple):
    """The boxes of a region, as arrays of bin indices, and the number of bins in failing boxes."""

    boxes: list[IndexArray]
    failure_count: int


@dataclass(frozen=True, eq=False)
class PartitionSearch:
    """The inputs of the search. Arrays are over the flat bins of `binning`.

    Attributes
    ----------
    extents
        [axis, start or stop, bin]: a range of cells that includes the bin, and must not be split.
    migrations, measured
        The terms of the numerator of the purity, and of its denominator.
    signal, variances
        The measured signal from each bin, and its variance without migrations.
    """

    binning: Binning
    extents: Array
    migrations: Migrations
    measured: Array
    signal: Array
    variances: Array
    min_purity: float
    max_relative_error: float

    def find_boxes(self) -> IndexArray:
        """Return the index of each bin's box. Boxes are ordered by their first bins."""
        first_bins = np.empty(self.binning.size, np.intp)
        for box in self._divide_region(np.arange(self.binning.size), self.migrations, 0).boxes:
            first_bins[box] = box.min()
        return np.unique(first_bins, return_inverse=True)[1]

    def evaluate_boxes(self, box_indices: IndexArray) -> tuple[Array, Array]:
        """Return the purity and the approximate relative error of each box."""
        rows, columns, counts = self.migrations
        is_diagonal = box_indices[rows] == box_indices[columns]
        diagonal = np.bincount(box_indices[rows], counts * is_diagonal, box_indices.max() + 1)
        return _evaluate_sums(diagonal, self._sum_bins(slice(None), box_indices))

    def freeze_slices(self, box_indices: IndexArray) -> Self:
        """Return a faster search that can merge the slices of these boxes, but not split them."""
        extents = self.extents.copy()
        for starts, stops in extents[:-1]:
            for limits, reduction in ((starts, np.minimum), (stops, np.maximum)):
                box_limits = np.empty_like(limits)
                box_limits[box_indices] = limits
                reduction.at(box_limits, box_indices, limits)
                limits[:] = box_limits[box_indices]
        return replace(self, extents=extents)

    def _sum_bins(self, bins: IndexArray | slice, target_indices: IndexArray) -> Array:
        """Return the sums as [measured or signal or variance, target]."""
        terms = self.measured, self.signal, self.variances
        return np.array([np.bincount(target_indices, term[bins]) for term in terms])

    def _check_limits(self, diagonal: Array, sums: Array) -> BoolArray:
        purity, relative_errors = _evaluate_sums(diagonal, sums)
        return (purity >= self.min_purity) & (relative_errors <= self.max_relative_error)

    def _divide_region(self, bins: IndexArray, migrations: Migrations, axis: int) -> _Division:
        """Divide `bins` along `axis` and the later axes. `migrations` are those among them."""
        layers = find_layers(*self.extents[axis][:, bins])
        layer_by_bin = np.empty(self.binning.size, np.intp)
        layer_by_bin[bins] = layers
        order = np.argsort(layers, kind="stable")
        bins, layers = bins[order], layers[order]
        offsets = np.searchsorted(layers, np.arange(layers[-1] + 2))
        pair = layer_by_bin[migrations.rows], layer_by_bin[migrations.columns]
        region = _Region(bins, layers, offsets, migrations, np.minimum(*pair), np.maximum(*pair))
        if axis < len(self.binning.axes) - 1:
            return self._divide_into_slices(region, axis)
        return self._divide_last_axis(region)

    def _divide_into_slices(self, region: _Region, axis: int) -> _Division:
        order = np.argsort(region.first_layers, kind="stable")
        migrations = Migrations(*(array[order] for array in region.migrations))
        last_layers = region.last_layers[order]
        cell_offsets = np.searchsorted(region.first_layers[order], np.arange(region.offsets.size))
        is_boundary = self._find_boundaries(region, axis)

        # For each number of layers: their best score, and the start and boxes of the last slice.
        best = [(0.0, 0, _Division([], 0))]
        for stop in range(1, region.offsets.size):
            best.append((-np.inf, 0, _Division([], 0)))
            for start in range(stop - 1, -1, -1):
                cells = slice(cell_offsets[start], cell_offsets[stop])
                is_inside = last_layers[cells] < stop
                division = self._divide_region(
                    region.get_bins(start, stop),
                    Migrations(*(array[cells][is_inside] for array in migrations)),
                    axis + 1,
                )
                if (score := best[start][0] + self._score_slice(division)) > best[stop][0]:
                    best[stop] = score, start, division
                is_wide = stop - start >= MAX_WIDTH_RATIO * (stop - best[stop][1])
                if is_boundary[start] or (is_wide and best[stop][0] > 0):
                    break

        divisions, stop = [], len(best) - 1
        while stop:
            _, stop, division = best[stop]
            divisions.append(division)
        boxes = [box for division in divisions for box in division.boxes]
        return _Division(boxes, sum(division.failure_count for division in divisions))

    def _score_slice(self, division: _Division) -> float:
        count = len(division.boxes)
        score = count / (1 + count / self._max_box_count) - SLICE_COST
        return score - FAILURE_COST * division.failure_count

    def _divide_last_axis(self, region: _Region) -> _Division:
        starts, stops = self._cell_ranges[:, :, region.bins].swapaxes(0, 1)
        lower = np.minimum.reduceat(starts, region.offsets[:-1], axis=1)
        upper = np.maximum.reduceat(stops, region.offsets[:-1], axis=1)
        is_box = (upper - lower).prod(0) == np.bincount(region.layers, (stops - starts).prod(0))
        # Masked cells can leave adjacent layers with different cross sections.
        has_same_section = ((np.diff(lower[:-1]) == 0) & (np.diff(upper[:-1]) == 0)).all(0)
        is_boundary = self._find_boundaries(region, -1)
        is_boundary[1:] |= ~(has_same_section & is_box[1:] & is_box[:-1])

        cells = _merge_duplicate_cells(region)
        cumulative_sums = np.pad(self._sum_bins(region.bins, region.layers), [(0, 0), (1, 0)])
        cumulative_sums = cumulative_sums.cumsum(1)
        boxes: list[IndexArray] = []
        failure_count = 0
        for start, stop in pairwise([*np.flatnonzero(is_boundary).tolist(), is_boundary.size]):
            bins = region.get_bins(start, stop)
            edges = self._find_edges(cells, cumulative_sums, start, stop) if is_box[start] else []
            if edges:
                boxes += [region.get_bins(*limits) for limits in pairwise(edges)]
            else:
                boxes += [bins] if is_box[start] else list(bins[:, None])
                failure_count += int(np.count_nonzero(~self.is_flow[bins]))
        return _Division(boxes, failure_count)

    def _find_edges(
        self, cells: Migrations, cumulative_sums: Array, start: int, stop: int
    ) -> list[int]:
        """Return the layers at which to divide those from `start` to `stop`; none if all fail."""
        first_layers, last_layers, counts = cells
        edges, complete_count = [start], 0
        while (edge := edges[-1]) < stop:
            later = slice(first_layers.searchsorted(edge), None)
            diagonal = np.bincount(last_layers[later], counts[later], stop)[edge:stop].cumsum()
            sums = cumulative_sums[:, edge + 1 : stop + 1] - cumulative_sums[:, edge, None]
            is_passing = self._check_limits(diagonal, sums)
            if not is_passing.any():
                break
            if is_passing[-1]:  # the last box can start here
                complete_count = len(edges)
            edges.append(edge + 1 + int(is_passing.argmax()))
        return [*edges[:complete_count], stop] if complete_count else []

    def _find_boundaries(self, region: _Region, axis: int) -> BoolArray:
        """Return True for the layers that cannot be merged with the preceding one."""
        starts, stops = self._cell_ranges[axis][:, region.bins]
        lower = np.minimum.reduceat(starts, region.offsets[:-1])
        upper = np.maximum.reduceat(stops, region.offsets[:-1])
        definition = self.binning.axes[axis]
        is_separate = (upper == 1) | (lower > len(definition)) | bool(definition.categories)
        return np.append(True, (lower[1:] != upper[:-1]) | is_separate[1:] | is_separate[:-1])

    @cached_property
    def is_flow(self) -> BoolArray:
        """True for the underflow and overflow bins, which need not meet the limits."""
        starts, stops = self._cell_ranges.swapaxes(0, 1)
        sizes = np.array([len(axis) for axis in self.binning.axes])
        return ((stops == 1) | (starts > sizes[:, None])).any(0)

    @cached_property
    def _cell_ranges(self) -> Array:
        return find_cell_ranges(self.binning.lookup, self.binning.size)

    @cached_property
    def _max_box_count(self) -> float:
        """The number of boxes that the limit on the error would allow without migrations."""
        event_count = safe_divide(self.signal**2, self.variances).sum()
        count = min(event_count * self.max_relative_error**2, self.binning.size)
        return max(count, MIN_BOX_COUNT)


class _Region(NamedTuple):
    """Bins, ordered by their layer along one axis. A layer is the thinnest possible slice.

    `offsets` has the index in `bins` at which each layer starts, and their count. `first_layers`
    and `last_layers` have the lower and the higher layer of each of the `migrations`.
    """

    bins: IndexArray
    layers: IndexArray
    offsets: IndexArray
    migrations: Migrations
    first_layers: IndexArray
    last_layers: IndexArray

    def get_bins(self, start: int, stop: int) -> IndexArray:
        """Return the bins of the layers from `start` up to but excluding `stop`."""
        return self.bins[self.offsets[start] : self.offsets[stop]]


def find_layers(starts: IndexArray, stops: IndexArray) -> IndexArray:
    """Return the index of each range among the groups of overlapping ranges, in ascending order."""
    order = np.argsort(starts, kind="stable")
    is_new_layer = starts[order][1:] >= np.maximum.accumulate(stops[order])[:-1]
    layers = np.zeros(starts.size, np.intp)
    layers[order[1:]] = is_new_layer.cumsum()
    return layers


def _merge_duplicate_cells(region: _Region) -> Migrations:
    """Return the migrations between each lower and higher layer, ordered by the lower one."""
    layer_count, counts = region.offsets.size - 1, region.migrations.counts
    keys = region.first_layers * layer_count + region.last_layers
    if layer_count**2 <= keys.size:  # faster than sorting
        sums = np.bincount(keys, counts)
        keys = np.flatnonzero(sums)
        sums = sums[keys]
    else:
        keys, inverse = np.unique(keys, return_inverse=True)
        sums = np.bincount(inverse, counts)
    return Migrations(*np.divmod(keys, layer_count), sums)


def _evaluate_sums(diagonal: Array, sums: Array) -> tuple[Array, Array]:
    """Return the purity and the relative error; the latter is NaN or infinite without signal."""
    measured, signal, variances = sums
    with np.errstate(divide="ignore", invalid="ignore"):
        purity = diagonal / measured
        return purity, np.sqrt(variances * purity**VARIANCE_PURITY_EXPONENT) / signal
