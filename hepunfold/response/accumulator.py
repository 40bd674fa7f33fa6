"""Accumulate events into the nominal and the varied counts of a response."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, reduce

import boost_histogram as bh
import numpy as np

from hepunfold.binning import Binning
from hepunfold.errors import InputError
from hepunfold.events import AxisColumns, ColumnLike
from hepunfold.events.bin_indexer import BinIndexer
from hepunfold.events.columns import Entries, flatten_pairs, match_objects, split_by_axis
from hepunfold.events.sentinels import create_sentinel_error, find_conventional_sentinel
from hepunfold.matrices import prefers_sparse
from hepunfold.response.counts import MigrationCounts
from hepunfold.response.entry_buffer import CellGrouper, EntryBuffer
from hepunfold.response.sub_bin_indexer import SubBinIndexer
from hepunfold.response.sub_bins import SubBinCounts
from hepunfold.typing import Array

# The key of the nominal counts is None.
type CountsByVariation = dict[str | None, MigrationCounts]
type WeightedHistogram = bh.Histogram[bh.storage.Weight]

# Binning by value is three times faster than computing bin indices first, but it needs memory for
# every cell of the underlying grid. These limit the cells for an irregular binning.
MAX_CELLS_PER_BIN = 2
MAX_EXTRA_CELLS = 20_000

# A dense histogram fills several times faster than an `EntryBuffer`. Large responses use one for
# their first variations, up to this many cells in all, which take 64 MB.
MAX_DENSE_CELLS = 2**22

# A call to boost-histogram takes as long as filling 1,000 entries, so small chunks are combined.
MAX_BUFFERED_CHUNK_SIZE = 2_000
CHUNKS_PER_BUFFER = 12

# The values of the status axis. An entry that is missing on both sides has the status
# MISS + FAKE, which is outside the axis, so it is discarded.
MATCHED, MISS, FAKE = 0, 1, 2


class ResponseAccumulator:
    """The counts of each variation, and a histogram of the entries filled since the last `flush`.

    The cost of `fill` does not depend on the number of bins, so small chunks stay fast for a
    large matrix.

    The histogram has the measured axes and the truth axes. NaN falls in an overflow cell, which
    is out of range, so misses and fakes need no special treatment. If an overflow cell is part
    of a bin, a leading status axis separates them from the matched entries. The nominal
    histogram has sub-bins on its truth axes, unless it would be too large. Beyond
    `MAX_DENSE_CELLS`, an `EntryBuffer` replaces the histogram.
    """

    def __init__(
        self, measured_binning: Binning, truth_binning: Binning, counts: CountsByVariation
    ) -> None:
        self.measured_binning = measured_binning
        self.truth_binning = truth_binning
        self._counts = counts  # replaced, never modified: copies of a response share it
        self._histograms: dict[str | None, WeightedHistogram | EntryBuffer] = {}
        self._buffers: dict[str | None, list[Array]] = {}

    def fill(
        self,
        measured: AxisColumns,
        truth: AxisColumns,
        weight: ColumnLike | None,
        match: ColumnLike | None,
        variation: str | None,
    ) -> None:
        """Add entries. `Response.fill` describes the parameters."""
        measured_columns = split_by_axis(measured, len(self.measured_binning.axes), "measured")
        truth_columns = split_by_axis(truth, len(self.truth_binning.axes), "truth")
        if match is None:
            batches = [flatten_pairs(measured_columns, truth_columns, weight)]
        else:
            batches = match_objects(measured_columns, truth_columns, weight, match)
        if variation not in self._histograms:
            if variation is not None and not (isinstance(variation, str) and variation):
                raise InputError(
                    f"variation must be a non-empty string, such as 'jesUp', not {variation!r}."
                )
            self._histograms[variation] = self._create_histogram(variation)
        for entries in batches:
            self._check_no_sentinels(entries)
            if entries.truth[0].size > MAX_BUFFERED_CHUNK_SIZE:
                self._fill_histogram(variation, entries)
            else:
                self._buffer_entries(variation, entries)

    def add_counts(self, partial_counts: Iterable[CountsByVariation]) -> None:
        """Add counts in their order. If the iteration raises, none are added."""
        self._counts = reduce(add_by_variation, partial_counts, self.flush())

    def flush(self) -> CountsByVariation:
        """Add the filled entries to the counts, and return those of every variation."""
        for variation in list(self._histograms):
            self._drain_buffer(variation)
            filled_counts = self._convert_to_counts(variation)
            self._counts = add_by_variation(self._counts, {variation: filled_counts})
            del self._histograms[variation]
        self.__dict__.pop("_cell_grouper", None)  # frees its copy of the last coordinates
        return self._counts

    def get_nominal_counts(self) -> MigrationCounts:
        """Return the nominal counts, which are zero if nothing was filled."""
        if None not in self.flush():
            self._counts = {None: MigrationCounts.create_empty(self._shape), **self._counts}
        return self._counts[None]

    def __reduce__(self) -> tuple[object, ...]:
        return ResponseAccumulator, (self.measured_binning, self.truth_binning, self.flush())

    def _check_no_sentinels(self, entries: Entries) -> None:
        """Raise an `InputError` for a sentinel in an unbounded bin. In no bin, it acts as NaN."""
        sides = ("measured", entries.measured), ("truth", entries.truth)
        for (side, columns), indexer in zip(sides, self._indexers, strict=True):
            if not indexer.has_unbounded_bins:
                continue
            for column in columns:
                if (sentinel := find_conventional_sentinel(column)) is None:
                    continue
                marked_bins = indexer.find_bins([other[column == sentinel] for other in columns])
                if np.any(marked_bins < indexer.binning.size):
                    remedy = "Mark misses and fakes with NaN, or with measured_cut and truth_cut."
                    raise create_sentinel_error(side, sentinel, remedy)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.measured_binning.size, self.truth_binning.size

    @cached_property
    def _indexers(self) -> tuple[BinIndexer, BinIndexer]:
        return BinIndexer(self.measured_binning), BinIndexer(self.truth_binning)

    @cached_property
    def _cell_grouper(self) -> CellGrouper:
        return CellGrouper(*self._indexers)

    @cached_property
    def _has_index_axes(self) -> bool:
        """Whether each side is one axis of bin indices, because its grid has too many cells."""
        measured, truth = self.measured_binning, self.truth_binning
        if measured.is_grid and truth.is_grid:
            return False
        cell_count = measured.lookup.size * truth.lookup.size
        return cell_count >= MAX_CELLS_PER_BIN * math.prod(self._shape) + MAX_EXTRA_CELLS

    @cached_property
    def _nominal_sub_bin_indexer(self) -> SubBinIndexer | None:
        measured = self.measured_binning
        row_count = measured.size + 1 if self._has_index_axes else measured.lookup.size
        return SubBinIndexer.create(self.truth_binning, row_count)

    def _get_sub_bin_indexer(self, variation: str | None) -> SubBinIndexer | None:
        # A variation enters as its ratio to the nominal response, which needs no sub-bins.
        return self._nominal_sub_bin_indexer if variation is None else None

    @cached_property
    def _has_overflow_bins(self) -> bool:
        return any(map(_has_overflow_bins, (self.measured_binning, self.truth_binning)))

    def _has_status_axis(self, variation: str | None) -> bool:
        has_value_axes = not self._has_index_axes or bool(self._get_sub_bin_indexer(variation))
        return has_value_axes and self._has_overflow_bins

    def _create_histogram(self, variation: str | None) -> WeightedHistogram | EntryBuffer:
        if not self._get_sub_bin_indexer(variation):
            grid_shape = self.measured_binning.lookup.size, self.truth_binning.lookup.size
            shape = self._shape if self._has_index_axes else grid_shape
            cell_count = math.prod(shape) * (len(self._histograms) + 1)
            if prefers_sparse(shape) and cell_count > MAX_DENSE_CELLS:
                return EntryBuffer(self._cell_grouper)
        measured_axes: Sequence[bh.axis.Axis]
        truth_axes: Sequence[bh.axis.Axis]
        measured_axes, truth_axes = (indexer.boost_axes for indexer in self._indexers)
        if self._has_index_axes:
            measured_axes, truth_axes = (
                [bh.axis.Integer(0, size, underflow=False)] for size in self._shape
            )
        if sub_bin_indexer := self._get_sub_bin_indexer(variation):
            truth_axes = sub_bin_indexer.boost_axes
        axes = [*measured_axes, *truth_axes]
        if self._has_status_axis(variation):
            axes.insert(0, bh.axis.Integer(MATCHED, FAKE + 1, underflow=False, overflow=False))
        # boost-histogram stores its cells in Fortran order, so reversed axes give C order.
        return bh.Histogram(*reversed(axes), storage=bh.storage.Weight())

    def _buffer_entries(self, variation: str | None, entries: Entries) -> None:
        """Copy a small chunk to the buffer, and fill the histogram if the buffer is full."""
        measured, truth, weights = entries
        weights = np.ones(truth[0].size) if weights is None else weights
        buffer = self._buffers.setdefault(variation, [])
        buffer.append(np.array([*measured, *truth, weights], dtype=float))
        if len(buffer) == CHUNKS_PER_BUFFER:
            self._drain_buffer(variation)

    def _drain_buffer(self, variation: str | None) -> None:
        if chunks := self._buffers.pop(variation, None):
            *columns, weights = np.concatenate(chunks, axis=1)
            axis_count = len(self.measured_binning.axes)
            entries = Entries(columns[:axis_count], columns[axis_count:], weights)
            self._fill_histogram(variation, entries)

    def _fill_histogram(self, variation: str | None, entries: Entries) -> None:
        measured_indexer, truth_indexer = self._indexers
        measured, truth, weights = entries
        if isinstance(histogram := self._histograms[variation], EntryBuffer):
            histogram.append(entries)
            return
        if self._has_index_axes:
            coordinates = [measured_indexer.find_bins(measured)]
        else:
            coordinates = measured_indexer.get_fill_coordinates(measured)
        if sub_bin_indexer := self._get_sub_bin_indexer(variation):
            coordinates += sub_bin_indexer.get_fill_coordinates(
                truth_indexer.get_fill_coordinates(truth)
            )
        elif self._has_index_axes:
            coordinates.append(truth_indexer.find_bins(truth))
        else:
            coordinates += truth_indexer.get_fill_coordinates(truth)
        if self._has_status_axis(variation):
            is_miss, is_fake = (
                reduce(np.logical_or, map(np.isnan, side)) for side in (measured, truth)
            )
            coordinates.insert(0, np.int8(MISS) * is_miss + np.int8(FAKE) * is_fake)
        histogram.fill(*reversed(coordinates), weight=weights)

    def _convert_to_counts(self, variation: str | None) -> MigrationCounts:
        if isinstance(histogram := self._histograms[variation], EntryBuffer):
            return histogram.merge_entries()
        rows, columns = self.measured_binning.lookup.ravel(), self.truth_binning.lookup.ravel()
        if self._has_index_axes:
            rows, columns = (np.arange(size + 1) for size in self._shape)
        if sub_bin_indexer := self._get_sub_bin_indexer(variation):
            columns = sub_bin_indexer.lookup.ravel()
        view = np.asarray(histogram.view(flow=True))
        cells = view.T.reshape(-1, rows.size, columns.size)
        sumw, sumw2 = cells["value"], cells["variance"]
        counts = MigrationCounts.from_cells(
            sumw[MATCHED], sumw2[MATCHED], rows, columns, self._shape
        )
        if sub_bin_indexer:
            sub_bins = SubBinCounts(sub_bin_indexer.axes, sumw[MATCHED])
            sub_bins = sub_bins.merge_rows(rows, self.measured_binning.size + 1)
            if self._has_status_axis(variation):
                sub_bins = sub_bins.add_misses(sumw[MISS].sum(0))
            counts = replace(counts, sub_bins=sub_bins)
        if not self._has_status_axis(variation):
            return counts

        def sum_by_bin(bins: Array, cell_sums: Array, bin_count: int) -> Array:
            return np.bincount(bins, cell_sums, minlength=bin_count + 1)[:bin_count]

        measured_size, truth_size = self._shape
        misses, miss_variances = (
            sum_by_bin(columns, sums[MISS].sum(0), truth_size) for sums in (sumw, sumw2)
        )
        fakes, fake_variances = (
            sum_by_bin(rows, sums[FAKE].sum(1), measured_size) for sums in (sumw, sumw2)
        )
        return counts.replace_components(
            misses=counts.misses + misses,
            miss_variances=counts.miss_variances + miss_variances,
            fakes=counts.fakes + fakes,
            fake_variances=counts.fake_variances + fake_variances,
        )


def add_by_variation(first: CountsByVariation, second: CountsByVariation) -> CountsByVariation:
    """Add the counts of the variations that both have, and keep those of the others."""
    sums = {name: first[name] + second[name] for name in first.keys() & second.keys()}
    return first | second | sums


def _has_overflow_bins(binning: Binning) -> bool:
    """Return True if the overflow cell of any axis is part of a bin."""
    lookup = binning.lookup
    return any((lookup.take(-1, axis) < binning.size).any() for axis in range(lookup.ndim))
