"""Bin lookup with ROOT's conventions: index 0 is the underflow, and NaN is an overflow."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from hepunfold.binning import Axis, Binning, pad_flow_cells
from hepunfold.events.bin_indexer import BinIndexer
from hepunfold.inputs.root_objects import import_pyroot
from hepunfold.typing import Array

EDGE_TOLERANCE = 1e-6  # in bin widths; this close to an edge, rounding can determine the bin


class CellIndexer:
    """Maps the coordinates of one side of a response to cells of its histograms.

    A value on an edge goes to the same bin as in the user's data histogram, which ROOT fills if
    `use_pyroot`, and `hist` otherwise.
    """

    def __init__(self, axes: tuple[Axis, ...], use_pyroot: bool) -> None:
        self._axes, self._use_pyroot = axes, use_pyroot

    def find_cells(self, columns: Sequence[Array]) -> Array:
        """Return each entry's index in the C-order cell array, given a column for each axis."""
        cells = np.zeros(len(columns[0]), dtype=np.intp)
        for axis, indexer, column in zip(self._axes, self._bin_indexers, columns, strict=True):
            overflow_bin = len(axis) + 1
            bins = np.minimum(indexer.find_bins([column]), overflow_bin)  # NaN is beyond it
            if self._use_pyroot and axis.kind != "variable":
                _apply_root_rounding(axis, column, bins)
            cells = cells * (overflow_bin + 1) + bins
        return cells

    def get_matrix_bins(self, cells: Array) -> Array:
        """Return the bin of each cell along this side's axis of the migration matrix."""
        return cells if len(self._axes) == 1 else self._matrix_bin_by_cell.take(cells)

    def find_matrix_coordinate(self, point: Sequence[float]) -> float:
        """Return the coordinate of one point along this side's axis of the migration matrix."""
        if len(self._axes) == 1:
            return point[0]
        cells = self.find_cells([np.array([coordinate]) for coordinate in point])
        return float(self.get_matrix_bins(cells)[0]) - 0.5  # bin n spans n - 1 to n

    @cached_property
    def _bin_indexers(self) -> list[BinIndexer]:
        # `BinIndexer` rejects category axes; here they are filled by bin index, as in ROOT.
        axes = [Axis.from_size(len(axis)) if axis.categories else axis for axis in self._axes]
        return [BinIndexer(Binning((axis,), flow=True)) for axis in axes]

    @cached_property
    def _matrix_bin_by_cell(self) -> Array:
        """Bins from 1, x fastest. The first axis that is out of range determines the flow bin."""
        shape = tuple(map(len, self._axes))
        bin_count = math.prod(shape)
        bins = pad_flow_cells(np.arange(1, bin_count + 1).reshape(shape, order="F"), 0)
        for axis_index in reversed(range(len(shape))):
            view = np.moveaxis(bins, axis_index, 0)
            view[0], view[-1] = 0, bin_count + 1
        return bins


def _apply_root_rounding(axis: Axis, column: Array, bins: Array) -> None:
    """Overwrite `bins` with ROOT's result for the values near an edge of a regular axis.

    The rounding differs between boost-histogram and ROOT, and between versions of ROOT.
    """
    low, high = axis.edges[[0, -1]].tolist()
    unbounded_positions = (column - low) * (len(axis) / (high - low))
    positions = np.minimum(np.maximum(unbounded_positions, -0.5), len(axis) + 0.5)
    is_near_edge = np.abs(positions - np.rint(positions)) < EDGE_TOLERANCE
    if is_near_edge.any():
        root_axis = import_pyroot().TAxis(len(axis), low, high)
        values, inverse = np.unique(column[is_near_edge], return_inverse=True)
        bins[is_near_edge] = np.array(list(map(root_axis.FindFixBin, values.tolist())))[inverse]
