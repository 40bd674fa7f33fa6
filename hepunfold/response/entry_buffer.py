"""Accumulate entries into sparse counts, without an array over all cells."""

from typing import NamedTuple

import numpy as np

from hepunfold.events.bin_indexer import BinIndexer
from hepunfold.events.columns import Entries
from hepunfold.matrices import get_values
from hepunfold.response.counts import MigrationCounts
from hepunfold.typing import Array, IndexArray

# Merging costs as much as the filled cells, so the buffer holds as many sums, and at least this
# many. The time for each entry is then constant, and the memory follows the filled cells.
MIN_BUFFER_SIZE = 2**14
MAX_MASK_CELLS_PER_ENTRY = 32  # up to this, a mask over all cells is faster than sorting
BLOCK_SIZE = 2**21  # entries; bounds the temporary arrays of a large chunk


class CellGroups(NamedTuple):
    """The sorted distinct flat `cells` of some entries, and the index of each entry among them."""

    cells: IndexArray
    indices: IndexArray


class CellGrouper:
    """Group entries by cell. Each side has one more index, for the entries in no bin.

    Variations of the weight repeat the coordinates, so the groups of the last ones are cached.
    """

    def __init__(self, measured_indexer: BinIndexer, truth_indexer: BinIndexer) -> None:
        self._measured_indexer, self._truth_indexer = measured_indexer, truth_indexer
        self.shape = measured_indexer.binning.size, truth_indexer.binning.size
        self._cache: tuple[list[Array], CellGroups] | None = None

    def group_entries(self, measured: list[Array], truth: list[Array]) -> CellGroups:
        """Return the groups of the entries with these coordinates."""
        # The bits are compared, so that NaN equals itself.
        bits = [np.asarray(column, float).view(np.int64) for column in (*measured, *truth)]
        if self._cache is None or not all(map(np.array_equal, bits, self._cache[0], strict=True)):
            rows = self._measured_indexer.find_bins(measured)
            columns = self._truth_indexer.find_bins(truth)
            groups = self.group_cells(rows * np.int64(self.shape[1] + 1) + columns)
            self._cache = [column.copy() for column in bits], groups
        return self._cache[1]

    def group_cells(self, cells: IndexArray) -> CellGroups:
        """Return the groups of the entries with these flat cells."""
        cell_count = (self.shape[0] + 1) * (self.shape[1] + 1)
        if cell_count > MAX_MASK_CELLS_PER_ENTRY * cells.size:
            return CellGroups(*np.unique(cells, return_inverse=True))
        is_filled = np.zeros(cell_count, dtype=bool)
        is_filled[cells] = True
        distinct_cells = np.flatnonzero(is_filled)
        index_by_cell = np.empty(cell_count, dtype=np.int32)
        index_by_cell[distinct_cells] = np.arange(distinct_cells.size)
        return CellGroups(distinct_cells, index_by_cell.take(cells).astype(np.intp))


class EntryBuffer:
    """The counts of one variation, and the sums by cell that are not yet merged into them."""

    def __init__(self, grouper: CellGrouper) -> None:
        self._grouper = grouper
        self._counts = MigrationCounts.create_empty(grouper.shape)
        self._chunks: list[tuple[IndexArray, Array, Array]] = []
        self._sum_count = 0

    def append(self, entries: Entries) -> None:
        """Add entries."""
        measured, truth, weights = entries
        for start in range(0, truth[0].size, BLOCK_SIZE):
            block = slice(start, start + BLOCK_SIZE)
            cells, indices = self._grouper.group_entries(
                [column[block] for column in measured], [column[block] for column in truth]
            )
            block_weights = np.ones(indices.size) if weights is None else weights[block]
            sumw = np.bincount(indices, block_weights)
            sumw2 = np.bincount(indices, np.square(block_weights, dtype=float))
            self._chunks.append((cells, sumw, sumw2))
            self._sum_count += cells.size
            if self._sum_count >= max(MIN_BUFFER_SIZE, get_values(self._counts.counts).size):
                self.merge_entries()

    def merge_entries(self) -> MigrationCounts:
        """Empty the buffer, and return the counts of all entries."""
        if self._chunks:
            cells, sumw, sumw2 = map(np.concatenate, zip(*self._chunks, strict=True))
            if len(self._chunks) > 1:
                cells, indices = self._grouper.group_cells(cells)
                sumw, sumw2 = np.bincount(indices, sumw), np.bincount(indices, sumw2)
            shape = self._grouper.shape
            rows, columns = np.divmod(cells, shape[1] + 1)
            counts = MigrationCounts.from_cell_list(rows, columns, sumw, sumw2, shape)
            self._counts = (
                counts
                if self._counts.is_empty and not self._counts.has_variances
                else self._counts + counts
            )
            self._chunks, self._sum_count = [], 0
        return self._counts
