"""Unknown variances of a response are detected in every cell."""

import hist
import numpy as np
import pytest

import hepunfold as hu


def test_unknown_variances_outside_the_first_column_are_refused():
    """The underflow below an edge at minus infinity receives no cell of the histogram."""
    rng = np.random.default_rng(0)
    values = rng.uniform(0, 2, 1000)
    migration = hist.Hist.new.Reg(2, 0, 2).Reg(2, 0, 2).Double()
    migration.fill(values, values, weight=rng.uniform(0.5, 1.5, 1000))
    response = hu.Response(migration, truth_binning=hu.Binning.of([-np.inf, 1, 2], flow=True))
    with pytest.raises(hu.InputError, match="squared weights"):
        hu.Unfolder(response, "ibu")
