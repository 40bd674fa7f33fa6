"""A histogram that stores only its filled cells, so that its grid need not fit in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from hepunfold.binning import Axis
from hepunfold.errors import InputError
from hepunfold.inputs.histogram import GridContents, Histogram, MissingFlowBins, check_grid_size
from hepunfold.matrices import list_cells, prefers_sparse
from hepunfold.memory import FLOAT_BYTES, check_memory
from hepunfold.typing import Array

# For each filled cell, reading holds its indices, and this many more numbers at its peak.
NUMBERS_PER_FILLED_CELL = 8

type AnyHistogram = Histogram | SparseHistogram


@dataclass(frozen=True, eq=False)
class SparseHistogram(GridContents):
    """The contents of the filled cells, in flat arrays. The sums of a repeated cell add.

    Attributes
    ----------
    cells
        For each axis, the index of each filled cell. Index 0 is the underflow.
    """

    cells: tuple[Array, ...]

    @classmethod
    def from_dense(
        cls,
        axes: tuple[Axis, ...],
        sumw: Array,
        sumw2: Array | None,
        name: str,
        missing_flow_bins: MissingFlowBins = (),
    ) -> Self | None:
        """Return the nonzero cells of a grid without its `missing_flow_bins`, if they are few."""
        if not prefers_sparse(sumw.shape) or any(axis.kind == "category" for axis in axes):
            return None
        is_filled = _find_nonzero(sumw)
        # NaN in every cell marks unknown variances.
        if sumw2 is not None and not (np.isnan(sumw2.flat[0]) and np.isnan(sumw2).all()):
            is_filled |= _find_nonzero(sumw2)
        if not prefers_sparse(sumw.shape, np.count_nonzero(is_filled)):
            return None
        order: Any = "F" if is_filled.flags.f_contiguous else "C"
        cells = np.unravel_index(np.flatnonzero(is_filled.ravel(order)), sumw.shape, order)
        if order == "F" and sumw.ndim == 2:  # a radix sort of the rows gives the order of CSR
            permutation = cells[0].astype(np.min_scalar_type(len(sumw))).argsort(kind="stable")
            cells = tuple(indices.take(permutation) for indices in cells)
        offsets = [underflow for underflow, _ in missing_flow_bins] or [0] * len(axes)
        return cls(
            axes,
            sumw[cells].astype(float, copy=False),
            None if sumw2 is None else sumw2[cells].astype(float, copy=False),
            name,
            tuple(indices + offset for indices, offset in zip(cells, offsets, strict=True)),
        )

    @classmethod
    def from_scipy(cls, matrix: Any, name: str) -> Self:
        """Convert any array or matrix of `scipy.sparse`, which is read like a plain array."""
        if matrix.dtype.kind not in "biuf" or 0 in matrix.shape:
            raise InputError(
                f"{name} is a sparse array of {matrix.dtype} with the shape {matrix.shape}. Pass "
                "real numbers, with at least one bin on each axis."
            )
        check_filled_cell_count(matrix.nnz, matrix.ndim, name)
        # The variances of plain counts are the absolute sums, so duplicates are added first.
        if not getattr(matrix, "has_canonical_format", True):
            matrix = matrix.astype(float, copy=True)
            matrix.sum_duplicates()
        if matrix.format == "csr" and matrix.ndim == 2:
            *cells, sumw = list_cells(matrix)
        else:
            listed = matrix.tocoo()
            cells, sumw = listed.coords, listed.data
        sumw = sumw.astype(float, copy=False)
        if not sumw.all():
            cells, sumw = [indices[sumw != 0] for indices in cells], sumw[sumw != 0]
        axes = tuple(map(Axis.from_size, matrix.shape))
        return cls(axes, sumw, None, name, tuple(indices + 1 for indices in cells))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the grid, including its flow cells."""
        return tuple(len(axis) + 2 for axis in self.axes)

    def to_dense(self) -> Histogram:
        """Return the histogram of all cells."""
        check_grid_size(self.shape, self.name)

        def scatter_sums(sums: Array) -> Array:
            is_unknown = sums.size and np.isnan(sums).all()
            grid = np.full(self.shape, np.nan if is_unknown else 0.0)
            np.add.at(grid, self.cells, sums)
            return grid

        sumw2 = None if self.sumw2 is None else scatter_sums(self.sumw2)
        missing_flow_bins = [(1, 1)] * len(self.axes) if self.is_array else ()
        return Histogram(
            self.axes,
            scatter_sums(self.sumw),
            sumw2,
            self.name,
            missing_flow_bins=missing_flow_bins,
        )

    def strip_flow_cells(self) -> Self:
        """Return the cells that are within the range of every axis."""
        pairs = zip(self.cells, self.axes, strict=True)
        mask = np.logical_and.reduce([(cells > 0) & (cells <= len(axis)) for cells, axis in pairs])
        sumw2 = None if self.sumw2 is None else self.sumw2[mask]
        cells = tuple(indices[mask] for indices in self.cells)
        return replace(self, sumw=self.sumw[mask], sumw2=sumw2, cells=cells)

    def sum_axis(self, axis_index: int) -> Self:
        """Remove an axis, by summing over all its cells."""
        axes = self.axes[:axis_index] + self.axes[axis_index + 1 :]
        return replace(
            self, axes=axes, cells=self.cells[:axis_index] + self.cells[axis_index + 1 :]
        )

    def ravel_cells(self, axis_indices: Sequence[int]) -> Array:
        """Return the index of each filled cell in the flattened grid of some of the axes."""
        if len(axis_indices) == 1:
            return self.cells[axis_indices[0]]
        shape = [self.shape[index] for index in axis_indices]
        return np.ravel_multi_index([self.cells[index] for index in axis_indices], shape)


def _find_nonzero(array: Array) -> Array:
    """Return ``array != 0``, without swapping the bytes of an array from a ROOT file."""
    return (array if array.dtype.isnative else array.view(f"u{array.itemsize}")) != 0


def check_filled_cell_count(cell_count: int, axis_count: int, name: str) -> None:
    """Raise an `InputError` if a list of `cell_count` cells does not fit in memory."""
    check_memory(
        FLOAT_BYTES * (axis_count + NUMBERS_PER_FILLED_CELL) * int(cell_count),
        f"{name} has {cell_count:,} filled cells, and reading it",
        "Fill it with wider bins or fewer axes.",
    )
