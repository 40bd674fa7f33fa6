"""Rebinning an irregular binning keeps its masked and merged cells."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hepunfold as hu

GRID = hu.Binning.of([np.arange(5.0), np.arange(3.0)])


def test_masked_cells_stay_masked():
    binning = GRID.masked({0: (0, 2), 1: (1, 2)})
    assert_array_equal(binning.merged_into(binning.rebinned(2)), [0, 0, 1, 2, 1, 2])


def test_merged_cells_stay_merged():
    binning = GRID.merged({0: (0, 1)}, {0: (1, 2)})
    assert_array_equal(binning.merged_into(binning.rebinned(2)), [0, 0, 1, 2, 1, 2])


def test_narrower_range_drops_bins():
    binning = GRID.masked({0: (0, 2), 1: (1, 2)})
    assert_array_equal(binning.merged_into(binning.rebinned([0, 2, 3])), [0, 0, 1, 2, 3, 3])


def test_partly_masked_bin_is_refused():
    binning = GRID.masked({0: (0, 1), 1: (1, 2)})
    with pytest.raises(hu.InputError, match="masked cells"):
        binning.merged_into(binning.rebinned(2))
