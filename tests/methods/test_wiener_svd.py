"""Wiener-SVD unfolding."""

import numpy as np
import pytest

import hepunfold as hu
from tests.cases.classical import (
    TRIDIAGONAL_MATRIX,
    TRIDIAGONAL_TRUTH,
    build_response,
    draw_cells,
    draw_data,
)
from tests.cases.toy_problems import (
    MIN_COVERAGE,
    assert_not_inflated,
    build_matrix,
    compute_rms,
    compute_unbiased_errors,
)


def test_filter_matches_closed_form_for_two_bins():
    response = hu.Response.from_matrix([[0.8, 0.2], [0.2, 0.8]], truth=[30.0, 10.0])
    data, variance = np.array([28, 12]), 16
    modes, singular_values = np.array([[1, 1], [1, -1]]) / 2**0.5, np.array([1, 0.6])
    signal_to_noise = (singular_values * (modes @ [30, 10])) ** 2 / variance
    filter_factors = signal_to_noise / (signal_to_noise + 1)
    gain_matrix = modes * filter_factors / singular_values @ modes

    unfolder = hu.Unfolder(response, "wiener_svd", penalty="size", bias="zero")
    result = unfolder.unfold(data, cov=variance * np.eye(2))

    np.testing.assert_allclose(result.diagnostics["filter"], filter_factors)
    np.testing.assert_allclose(result.smearing, modes * filter_factors @ modes)
    np.testing.assert_allclose(result.values, gain_matrix @ data)
    np.testing.assert_allclose(result.uncertainties["data"], variance * gain_matrix @ gain_matrix.T)


def test_curvature_penalty_matches_published_formula():
    cells = draw_cells(9, 6, fake_ratio=0)
    response, data = build_response(cells), draw_data(cells)
    gradient = np.diff(np.eye(6), axis=0)
    laplacian = 1e-5 * np.eye(6) - gradient.T @ gradient
    expected_truth = response.simulation.truth * data.sum() / response.simulation.measured.sum()
    whitened = response.matrix / np.sqrt(data)[:, None] @ np.linalg.inv(laplacian)
    u, singular_values, vt = np.linalg.svd(whitened, full_matrices=False)
    filter_factors = 1 - 1 / ((singular_values * (vt @ laplacian @ expected_truth)) ** 2 + 1)
    filtered_modes = np.linalg.solve(laplacian, vt.T * filter_factors)

    result = hu.Unfolder(response, "wiener_svd", bias="zero").unfold(data, cov=np.diag(data))

    np.testing.assert_allclose(result.smearing, filtered_modes @ vt @ laplacian, atol=1e-7)
    np.testing.assert_allclose(result.values, filtered_modes / singular_values @ u.T @ data**0.5)


def test_truth_is_recovered_without_simulated_spectrum():
    unfolder = hu.Unfolder(hu.Response.from_matrix(TRIDIAGONAL_MATRIX), "wiener_svd")
    result = unfolder.unfold(TRIDIAGONAL_MATRIX @ TRIDIAGONAL_TRUTH)
    assert np.all(np.abs(result.values - TRIDIAGONAL_TRUTH) < result.errors)


@pytest.mark.slow
def test_wiener_svd_closure(rng):
    """The total error covers every bin when the truth equals the simulated spectrum."""
    truth, matrix = 10_000 * np.exp(-np.arange(20) / 6), build_matrix(20, 20, 1.0)
    unfolder = hu.Unfolder(hu.Response.from_matrix(matrix, truth=truth), "wiener_svd")
    batch = unfolder.unfold_many(rng.poisson(matrix @ truth, (300, 20)))
    assert np.mean(np.abs(batch.values - truth) <= batch.errors, axis=0).min() >= MIN_COVERAGE
    deviations = compute_rms(batch.values - truth, axis=0)
    unbiased_errors = compute_unbiased_errors(matrix, truth)
    assert_not_inflated(batch.errors, np.maximum(deviations, unbiased_errors))


def test_explicit_prior_unfolds_to_itself():
    truth = np.array([40.0, 5, 30, 10])
    unfolder = hu.Unfolder(hu.Response.from_matrix(TRIDIAGONAL_MATRIX), "wiener_svd", prior=truth)
    np.testing.assert_allclose(unfolder.unfold(3 * TRIDIAGONAL_MATRIX @ truth).values, 3 * truth)


def test_significant_modes_are_kept_with_flat_simulation():
    response = hu.Response.from_matrix(TRIDIAGONAL_MATRIX, truth=np.full(4, 100.0))
    result = hu.Unfolder(response, "wiener_svd").unfold(TRIDIAGONAL_MATRIX @ TRIDIAGONAL_TRUTH)
    np.testing.assert_allclose(result.values, TRIDIAGONAL_TRUTH, rtol=0.05)
