"""The penalty matrices on unequal, masked and category bins."""

import hist
import numpy as np
import pytest

import hepunfold as hu
from hepunfold.linear.regularization import build_curvature_matrix, build_difference_matrix

EDGES = np.array([0, 1, 2, 4, 8, 9, 16, 18.0])
CENTERS, WIDTHS = (EDGES[1:] + EDGES[:-1]) / 2, np.diff(EDGES)


@pytest.mark.parametrize("density", [False, True])
@pytest.mark.parametrize("order", [0, 1, 2])
def test_difference_matrix_matches_numpy_on_uniform_bins(order, density):
    matrix = build_difference_matrix(hu.Binning.of(np.linspace(0, 3, 7)), 0, order, density)
    np.testing.assert_allclose(matrix, np.diff(np.eye(6), order, axis=0))


def test_curvature_equals_quadratic_coefficient_of_density():
    contents = WIDTHS * (3 * CENTERS**2 - 5 * CENTERS + 7)
    curvatures = build_curvature_matrix(hu.Binning.of(EDGES)) @ contents
    np.testing.assert_allclose(curvatures, np.full(5, 3))


def test_only_curvature_matrix_spans_masked_bins():
    binning = hu.Binning.of(EDGES).masked(np.arange(7) == 3)
    assert build_curvature_matrix(binning).shape == (4, 6)
    expected = [[1, -2, 1, 0, 0, 0], [0, 0, 0, 1, -2, 1]]
    np.testing.assert_allclose(build_difference_matrix(binning, 0, order=2), expected)


def test_curvature_matrix_does_not_couple_categories():
    binning = hu.Binning.of((hist.axis.StrCategory(["e", "mu", "tau"]), hist.axis.Regular(3, 0, 3)))
    np.testing.assert_allclose(build_curvature_matrix(binning), np.kron(np.eye(3), [0.5, -1, 0.5]))
