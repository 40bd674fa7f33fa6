import numpy as np
import pytest
from numpy.testing import assert_allclose

from hepunfold import linalg


@pytest.mark.parametrize("size", [1, 7, 150])
def test_triangular_inverse_times_matrix_is_identity(size):
    rows = np.random.default_rng(size).normal(size=(2 * size, size))
    cholesky_factor = np.linalg.cholesky(rows.T @ rows)
    inverse = linalg.invert_lower_triangular(cholesky_factor)
    assert_allclose(inverse @ cholesky_factor, np.eye(size), atol=1e-12)


def test_chi2_and_rank_do_not_depend_on_bin_units():
    cov, residual = np.array([[1.0, 1, 0], [1, 1, 0], [0, 0, 4]]), np.array([2.0, 2, 2])
    units = np.array([1e-20, 1, 1e20])
    chi2, rank = linalg.compute_chi2(residual * units, cov * np.outer(units, units))
    assert (chi2, rank) == (pytest.approx(5), 2)


def test_matrix_power_of_minus_one_is_pseudo_inverse():
    rows = np.random.default_rng(0).normal(size=(3, 5))
    cov = rows.T @ rows
    assert_allclose(linalg.compute_matrix_power(cov, -1), np.linalg.pinv(cov), atol=1e-10)
