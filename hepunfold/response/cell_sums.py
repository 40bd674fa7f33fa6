"""One sum, of weights or of their squares, in every cell of a response."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from hepunfold.linalg import make_read_only, to_dense
from hepunfold.matrices import (
    build_matrix,
    get_values,
    is_sparse,
    matrix_from_record,
    matrix_to_record,
    replace_values,
)
from hepunfold.typing import Array, Matrix, Record

# The location of each component in a padded array [measured + 1, truth + 1].
_MATCHED = np.s_[..., :-1, :-1]
_MISSES = np.s_[..., -1, :-1]
_FAKES = np.s_[..., :-1, -1]


@dataclass(frozen=True, eq=False)
class CellSums:
    """The sums of the `matched` cells [measured, truth], of the `misses` and of the `fakes`."""

    matched: Matrix
    misses: Array
    fakes: Array

    def __post_init__(self) -> None:
        # Otherwise the zeros of thousands of variations would take gigabytes.
        if is_sparse(self.matched) and not self.fakes.any():
            object.__setattr__(self, "fakes", _get_shared_zeros(self.fakes.size))

    @classmethod
    def from_padded(cls, cells: Array) -> Self:
        """Split an array whose last row holds the misses, and whose last column the fakes."""
        return cls(cells[_MATCHED], cells[_MISSES], cells[_FAKES])

    @classmethod
    def from_cell_list(
        cls, rows: Array, columns: Array, sums: Array, shape: tuple[int, int]
    ) -> Self:
        """Add each of `sums` to its cell. An index equal to the size of its side is in no bin."""
        is_measured, has_truth = rows < shape[0], columns < shape[1]
        if is_measured.all() and has_truth.all():
            matched = build_matrix(rows, columns, sums, shape)
            return cls(matched, np.zeros(shape[1]), np.zeros(shape[0]))

        def sum_by_bin(bins: Array, mask: Array, size: int) -> Array:
            return np.bincount(bins[mask], sums[mask], size).astype(float, copy=False)

        is_matched = is_measured & has_truth
        return cls(
            build_matrix(rows[is_matched], columns[is_matched], sums[is_matched], shape),
            sum_by_bin(columns, has_truth & ~is_measured, shape[1]),
            sum_by_bin(rows, is_measured & ~has_truth, shape[0]),
        )

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        """The stored values of the three components."""
        return get_values(self.matched), self.misses, self.fakes

    def replace_arrays(self, values: Array, misses: Array, fakes: Array) -> CellSums:
        """Return sums with this pattern and other `arrays`."""
        return CellSums(replace_values(self.matched, values), misses, fakes)

    def create_zeros(self) -> CellSums:
        """Return zeros with this pattern."""
        return self.replace_arrays(*(np.zeros(item.shape) for item in self.arrays))

    def to_array(self) -> Array:
        """Return a new array of all stored cells: padded if dense, and flat if sparse."""
        if is_sparse(self.matched):
            return np.concatenate(self.arrays)
        *toy_shape, row_count, column_count = self.matched.shape
        cells = np.zeros((*toy_shape, row_count + 1, column_count + 1))
        cells[_MATCHED], cells[_MISSES], cells[_FAKES] = self.arrays
        return cells

    def split_array(self, cells: Array) -> CellSums:
        """Return sums with this pattern from an array like that of `to_array`."""
        if not is_sparse(self.matched):
            return CellSums.from_padded(cells)
        ends = np.cumsum([self.matched.nnz, self.misses.size])
        return self.replace_arrays(*np.split(cells, ends))

    def to_dense(self) -> CellSums:
        """Return the same sums with dense matched cells."""
        return CellSums(to_dense(self.matched), self.misses, self.fakes)

    def to_record(self) -> Array | Record:
        """Return the padded array, or the components if the matched cells are sparse."""
        if not is_sparse(self.matched):
            return self.to_array()
        matched = matrix_to_record(self.matched)
        return {"matched": matched, "misses": self.misses, "fakes": self.fakes}

    @classmethod
    def from_record(cls, record: Array | Record) -> Self:
        """Rebuild from the output of `to_record`."""
        if not isinstance(record, dict):
            return cls.from_padded(record)
        return cls(matrix_from_record(record["matched"]), record["misses"], record["fakes"])


@lru_cache
def _get_shared_zeros(size: int) -> Array:
    return make_read_only(np.zeros(size))
