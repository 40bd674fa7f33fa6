"""Map the coordinates of entries to flat bin indices, with the rounding of boost-histogram."""

import boost_histogram as bh
import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.errors import InputError
from hepunfold.typing import Array

BLOCK_SIZE = 250_000  # entries; the temporary arrays of one block fit in the CPU cache


class BinIndexer:
    """Find the flat bin index of entries: ``binning.size`` if they are missing or in no bin.

    Attributes
    ----------
    binning
        The bins.
    boost_axes
        The boost-histogram axes on which to fill the result of `get_fill_coordinates`.
    has_unbounded_bins
        Whether there are flow bins or infinite edges.
    """

    def __init__(self, binning: Binning) -> None:
        self.binning = binning
        self.boost_axes = [_create_boost_axis(axis) for axis in binning.axes]
        self.has_unbounded_bins = binning.flow or any(
            np.isinf(axis.edges).any() for axis in binning.axes
        )
        self._is_integer_axis = [_is_integer_axis(axis) for axis in binning.axes]

    def get_fill_coordinates(self, columns: list[Array]) -> list[Array]:
        """Return the values to fill on `boost_axes`: those of integer axes are rounded down."""
        return [
            np.floor(column, dtype=float) if is_integer else column
            for column, is_integer in zip(columns, self._is_integer_axis, strict=True)
        ]

    def find_bins(self, columns: list[Array]) -> Array:
        """Return the flat bin index of each entry, given one flat column for each axis."""
        coordinates = self.get_fill_coordinates(columns)
        bin_indices = np.empty(coordinates[0].size, dtype=np.int32)
        for start in range(0, bin_indices.size, BLOCK_SIZE):
            block = slice(start, start + BLOCK_SIZE)
            flat_cells: Array | int = 0
            is_missing: Array | bool = False
            for axis, column in zip(self.boost_axes, coordinates, strict=True):
                # The index of the underflow is -1. The annotation of index() omits arrays.
                axis_cells = axis.index(column[block].astype(float)) + 1  # type: ignore[arg-type]
                flat_cells = flat_cells * axis.extent + axis_cells
                is_missing |= np.isnan(column[block])
            cell_bins = self.binning.lookup.take(flat_cells)
            bin_indices[block] = np.where(is_missing, self.binning.size, cell_bins)
        return bin_indices


def _is_integer_axis(axis: Axis) -> bool:
    return axis.kind in ("integer", "index")


def _create_boost_axis(axis: Axis) -> bh.axis.Axis:
    if axis.kind == "category":
        raise InputError(
            f"The axis {axis.name!r} has categories, which cannot be filled. Use an Integer axis "
            "for numbers, variation= for systematics and one response for each dataset."
        )
    if axis.kind == "variable":
        return bh.axis.Variable(axis.edges)
    # Center the bins on the integers: on an edge, rounding could put one in the bin below.
    offset = 0.5 if _is_integer_axis(axis) else 0
    return bh.axis.Regular(len(axis), axis.edges[0] - offset, axis.edges[-1] - offset)
