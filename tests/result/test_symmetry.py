"""Every covariance equals its transpose bit for bit."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hepunfold as hu
from hepunfold.methods import METHODS


@pytest.mark.parametrize("method", METHODS)
def test_covariances_are_exactly_symmetric(method):
    rng = np.random.default_rng(0)
    edges, truth = np.geomspace(1, 20, 9), rng.uniform(1, 20, 50_000)
    response = hu.Response.empty(edges, edges).fill(truth * rng.normal(1, 0.1, truth.size), truth)
    unfolder = hu.Unfolder(response, method, systematics=[hu.Systematic("trigger", scale=0.02)])
    result = unfolder.unfold(rng.poisson(response.measured.values() / 5))
    derived_results = result.normalized(), result.rebin(2), result.cross_section(3, 0.1).density()
    for checked in (result, *derived_results):
        matrices = checked.cov, checked.correlation, *checked.uncertainties.values()
        for matrix in matrices:
            assert_array_equal(matrix, matrix.T)
