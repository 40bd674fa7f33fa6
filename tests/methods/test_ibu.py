"""Iterative Bayesian unfolding."""

import subprocess
import sys

import numpy as np
import pytest

import hepunfold as hu
from tests.cases.classical import (
    TRIDIAGONAL_MATRIX,
    assert_covariances_close,
    build_response,
    build_tridiagonal_response,
    draw_cells,
    draw_data,
)


def test_jacobian_matches_forward_recursion_for_large_banded_response():
    cells = draw_cells(300, 260, fake_ratio=0)
    data, response = draw_data(cells), build_response(cells)
    matrix, prior = response.matrix, response.simulation.truth
    jacobian = np.zeros(matrix.T.shape)
    for _ in range(4):
        folded = matrix @ prior
        unfolding_matrix = (matrix / folded[:, None] * prior / matrix.sum(0)).T
        solution = unfolding_matrix @ data
        wrt_prior = np.diag(solution / prior) - (unfolding_matrix * data / folded) @ matrix
        jacobian, prior = unfolding_matrix + wrt_prior @ jacobian, solution

    result = hu.Unfolder(response, "ibu", roounfold_bins=True).unfold(data)

    assert_covariances_close(result.uncertainties["data"], jacobian * data @ jacobian.T, 1e-10)
    np.testing.assert_allclose(result.smearing, jacobian @ matrix, atol=1e-12)


def test_negative_total_signal_raises_input_error():
    unfolder = hu.Unfolder(build_tridiagonal_response(), "ibu", background=[100, 100, 100, 150])
    with pytest.raises(hu.InputError, match="positive signal"):
        unfolder.unfold([90, 90, 90, 100])


def test_bin_below_background_is_negative_with_nonzero_error():
    response = hu.Response.from_matrix([[0.8, 0], [0, 0.5]])
    result = hu.Unfolder(response, "ibu", background=[10.5, 150.5]).unfold([800, 100])
    assert result.values == pytest.approx([789.5 / 0.8, -50.5 / 0.5])
    assert result.errors == pytest.approx([800**0.5 / 0.8, 10 / 0.5], rel=0.1)


def test_errors_cover_truth_in_background_dominated_bins():
    truth, background = np.array([4000.0, 500, 20, 20]), np.full(4, 400.5)
    response = hu.Response.from_matrix(TRIDIAGONAL_MATRIX, truth=truth)
    toys = np.random.default_rng(0).poisson(TRIDIAGONAL_MATRIX @ truth + background, (600, 4))

    batch = hu.Unfolder(response, "ibu", background=background).unfold_many(toys)

    absolute_pulls = np.abs(batch.values - truth)[:, 2:] / batch.errors[:, 2:]
    assert np.mean(absolute_pulls < 1) == pytest.approx(0.68, abs=0.08)
    assert np.mean(absolute_pulls < 2) > 0.9
    assert np.all(batch.values.std(0) < 1.1 * np.median(batch.errors, 0))


def test_subnormal_probability_does_not_overflow():
    response = hu.Response.from_matrix([[1, 0], [1e-320, 1]])
    np.testing.assert_allclose(hu.Unfolder(response, "ibu").unfold([1, 0]).values, [1, 0])


def test_zero_in_prior_warns_once_and_stays_zero():
    with pytest.warns(hu.UnfoldingWarning, match="prior is 0"):
        unfolder = hu.Unfolder(build_tridiagonal_response(), "ibu", prior=[1, 1, 0, 1])
    assert unfolder.unfold([30, 20, 10, 5]).values[2] == 0  # a second warning would be an error


def test_unfolding_does_not_import_scipy():
    code = (
        "import sys, hepunfold as hu;"
        "hu.Unfolder(hu.Response([[8, 2], [2, 8]]), 'ibu').unfold([5, 7]).cov;"
        "sys.exit('scipy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
