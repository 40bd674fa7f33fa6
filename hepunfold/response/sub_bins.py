"""What is known about the positions of simulated entries inside the truth bins."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, cast

import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.linalg import to_dense
from hepunfold.matrices import (
    add_matrices,
    build_matrix,
    is_sparse,
    list_cells,
    matrix_from_record,
    matrix_to_record,
)
from hepunfold.typing import Array, Matrix, Record

# Up to this size, which filling never exceeds, the cells are dense, so SciPy is not imported.
MAX_DENSE_CELLS = 2**19


@dataclass(frozen=True, eq=False)
class SubBinCounts:
    """Simulated counts on a truth grid that is finer or wider than the truth bins.

    They give only the distribution inside each bin. `MigrationCounts` holds the totals.

    Attributes
    ----------
    axes
        The axes of the grid, in the order of the truth axes.
    sumw
        The sums of weights, as [measured bin + 1, flat cell of `grid`]. The last row holds the
        entries that are in no measured bin.
    """

    axes: tuple[Axis, ...]
    sumw: Matrix

    @classmethod
    def from_cell_list(
        cls, axes: Sequence[Axis], rows: Array, cells: Array, sumw: Array, row_count: int
    ) -> Self:
        """Add each of `sumw` to its row and its flat cell."""
        shape = row_count, math.prod(len(axis) + 2 for axis in axes)
        return cls(tuple(axes), build_matrix(rows, cells, sumw, shape, MAX_DENSE_CELLS))

    @cached_property
    def grid(self) -> Binning:
        """The cells, including the flow cells."""
        return Binning(self.axes, flow=True)

    def find_truth_bins(self, truth_binning: Binning) -> Array:
        """Return the truth bin of each flat cell; ``truth_binning.size`` for a cell in no bin."""
        return cast(Array, truth_binning.locate(self.axes)).ravel()

    def merge_rows(self, rows: Array, row_count: int) -> SubBinCounts:
        """Add row j to row ``rows[j]`` of a result with `row_count` rows."""
        old_rows, cells, sumw = list_cells(self.sumw)
        return self.from_cell_list(self.axes, rows[old_rows], cells, sumw, row_count)

    def add_misses(self, misses: Array) -> SubBinCounts:
        """Add to the last row the `misses` of each flat cell."""
        rows, cells, sumw = list_cells(self.sumw)
        rows = np.append(rows, np.full(misses.size, self.sumw.shape[0] - 1))
        cells = np.append(cells, np.arange(misses.size))
        sumw = np.append(sumw, misses)
        return self.from_cell_list(self.axes, rows, cells, sumw, self.sumw.shape[0])

    def to_dense(self) -> SubBinCounts:
        """Return the same counts in a dense array."""
        return replace(self, sumw=to_dense(self.sumw)) if is_sparse(self.sumw) else self

    def merge_cells(self, axes: Sequence[Axis]) -> SubBinCounts | None:
        """Return the counts on coarser `axes`, or None if this grid lacks one of their edges."""
        grid = Binning(tuple(axes), flow=True)
        if (cells := grid.locate(self.axes)) is None:
            return None
        rows, old_cells, sumw = list_cells(self.sumw)
        return self.from_cell_list(axes, rows, cells.ravel()[old_cells], sumw, self.sumw.shape[0])

    def __add__(self, other: SubBinCounts) -> SubBinCounts | None:
        """Add on the coarser of both grids. Return None if neither contains the other's edges."""
        if self.grid.matches(other.grid):
            return replace(self, sumw=add_matrices(self.sumw, other.sumw))
        for coarse, fine in (self, other), (other, self):
            if (merged := fine.merge_cells(coarse.axes)) is not None:
                return replace(coarse, sumw=add_matrices(coarse.sumw, merged.sumw))
        return None

    def to_record(self) -> Record:
        """Return the record for a saved file."""
        axes = [axis.to_record() for axis in self.axes]
        return {"axes": axes, "sumw": matrix_to_record(self.sumw)}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Rebuild from the output of `to_record`."""
        return cls(tuple(map(Axis.from_record, record["axes"])), matrix_from_record(record["sumw"]))
