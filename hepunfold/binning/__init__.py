"""Axes, and the map from the cells of their grid to flat bin indices.

A *cell* is one element of the grid of the axes, which always includes an underflow and an
overflow on each axis. A *bin* is one element of the flat vectors that the methods work on. It
consists of one cell or of a box of cells.
"""

from hepunfold.binning.axis import Axis, RebinSpec
from hepunfold.binning.binning import Binning, BinningLike, Slice
from hepunfold.binning.cells import pad_flow_cells, rebin_matrices
from hepunfold.binning.regions import RegionLike

__all__ = [
    "Axis",
    "Binning",
    "BinningLike",
    "RebinSpec",
    "RegionLike",
    "Slice",
    "pad_flow_cells",
    "rebin_matrices",
]
