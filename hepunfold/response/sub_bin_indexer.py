"""The finer and wider truth grid on which a response is filled."""

import math
from dataclasses import replace
from typing import Self, cast

import boost_histogram as bh
import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.typing import Array

# Powers of two, so that a value on an edge is rounded into the same bin as without sub-bins.
SUB_BIN_COUNTS = 8, 4, 2
EXTENSION_BIN_COUNT = 2  # the grid extends this many bin widths beyond each end
# More cells take longer to clear and to sum than a typical chunk takes to fill.
MAX_CELLS, MAX_SUB_BINS_PER_AXIS = 2**19, 400
BLOCK_SIZE = 2**15  # entries; the temporary array of one block fits in the CPU cache


class SubBinIndexer:
    """Divide each bin of the continuous truth axes into `sub_bin_count` equal parts.

    Attributes
    ----------
    axes, boost_axes
        The grid, and the axes on which to fill the result of `get_fill_coordinates`.
    lookup
        The truth bin of each cell of the grid, flow cells included.
    """

    def __init__(self, binning: Binning, sub_bin_count: int) -> None:
        self._binning, self._sub_bin_count = binning, sub_bin_count
        self.axes = tuple(_subdivide_axis(axis, sub_bin_count) for axis in binning.axes)
        self.boost_axes = list(map(self._create_boost_axis, binning.axes, self.axes, strict=True))
        self.lookup = cast(Array, binning.locate(self.axes))

    @classmethod
    def create(cls, binning: Binning, row_count: int) -> Self | None:
        """Return the finest grid within the limits for `row_count` measured cells, if any."""
        sizes = [len(axis) for axis in binning.axes if _is_continuous(axis)]
        other_count = math.prod(len(axis) + 2 for axis in binning.axes if not _is_continuous(axis))
        for count in SUB_BIN_COUNTS[len(sizes) - 1 :] if sizes else ():
            cell_count = math.prod(count * (size + 2 * EXTENSION_BIN_COUNT) + 2 for size in sizes)
            is_small = row_count * other_count * cell_count <= MAX_CELLS
            if is_small and count * max(sizes) <= MAX_SUB_BINS_PER_AXIS:
                return cls(binning, count)
        return None

    def get_fill_coordinates(self, coordinates: list[Array]) -> list[Array]:
        """Convert the result of `BinIndexer.get_fill_coordinates` for `boost_axes`."""
        return [
            self._compute_indices(column, axis) if axis.kind == "regular" else column
            for column, axis in zip(coordinates, self._binning.axes, strict=True)
        ]

    def _compute_indices(self, column: Array, axis: Axis) -> Array:
        """Return the sub-bin indices as floats, with the operations of a regular boost axis."""
        low, high = axis.edges[[0, -1]]
        indices = np.empty(column.size)
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, column.size, BLOCK_SIZE):
                block = indices[start : start + BLOCK_SIZE]
                np.subtract(column[start : start + BLOCK_SIZE], low, out=block, dtype=float)
                block /= high - low
                block *= len(axis) * self._sub_bin_count
                np.floor(block, out=block)
        return indices

    def _create_boost_axis(self, axis: Axis, fine_axis: Axis) -> bh.axis.Axis:
        if axis.kind == "variable":
            return bh.axis.Variable(fine_axis.edges)
        first = (
            -EXTENSION_BIN_COUNT * self._sub_bin_count if _is_continuous(axis) else axis.edges[0]
        )
        return bh.axis.Regular(len(fine_axis), first - 0.5, first - 0.5 + len(fine_axis))


def _is_continuous(axis: Axis) -> bool:
    has_finite_bin = np.isfinite(axis.edges).sum() > 1
    return axis.kind == "regular" or (axis.kind == "variable" and has_finite_bin)


def _subdivide_axis(axis: Axis, count: int) -> Axis:
    if not _is_continuous(axis):
        return axis
    edges = axis.edges[np.isfinite(axis.edges)]
    offsets = np.arange(1, EXTENSION_BIN_COUNT + 1)
    lower_edges = edges[0] - (edges[1] - edges[0]) * offsets[::-1]
    edges = np.concatenate([lower_edges, edges, edges[-1] + (edges[-1] - edges[-2]) * offsets])
    fine_edges = edges[:-1, None] + np.diff(edges)[:, None] * np.arange(count) / count
    return replace(
        axis, edges=np.union1d(fine_edges, np.append(axis.edges, edges[-1])), bin_labels=()
    )
