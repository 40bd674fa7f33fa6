"""The properties that the least-squares methods share."""

import numpy as np
import pytest

import hepunfold as hu
from tests.cases.classical import assert_covariances_close, build_response, draw_cells, draw_data


@pytest.mark.parametrize("method", ["invert", "tikhonov", "svd"])
def test_correlated_data_give_generalized_least_squares(method):
    cells = draw_cells(9, 6, fake_ratio=0)
    data, response = draw_data(cells), build_response(cells)
    bin_distances = np.abs(np.subtract.outer(np.arange(9), np.arange(9)))
    cov = np.diag(data) + 1e-3 * np.outer(data, data) * 0.5**bin_distances
    matrix, truth, precision = response.matrix, response.simulation.truth, np.linalg.inv(cov)
    if method == "invert":
        options, penalty = {}, np.zeros((0, 6))
    elif method == "tikhonov":
        options, penalty = {"tau": 0.02, "bias": None}, 0.02 * np.diff(np.eye(6), 2, axis=0)
    else:
        gradient = np.diff(np.eye(6), axis=0)
        laplacian = 1e-5 * np.eye(6) - gradient.T @ gradient
        whitened = np.linalg.cholesky(precision).T @ (matrix * truth) @ np.linalg.inv(laplacian)
        options, penalty = {"k": 3}, np.linalg.svdvals(whitened)[2] * laplacian / truth
    hessian = matrix.T @ precision @ matrix + penalty.T @ penalty
    gain_matrix = np.linalg.solve(hessian, matrix.T @ precision)

    result = hu.Unfolder(response, method, **options).unfold(data, cov=cov)

    np.testing.assert_allclose(result.values, gain_matrix @ data, rtol=1e-7)
    np.testing.assert_allclose(result.smearing, gain_matrix @ matrix, atol=1e-7)
    assert_covariances_close(result.uncertainties["data"], gain_matrix @ cov @ gain_matrix.T, 1e-7)


@pytest.mark.parametrize("scale", [1e-38, 1, 1e12])
@pytest.mark.parametrize("method", ["svd", "wiener_svd"])
@pytest.mark.parametrize(("measured_bin_count", "fake_model"), [(6, "bin"), (4, "share")])
def test_underdetermined_system_recovers_simulated_truth(
    method, measured_bin_count, fake_model, scale
):
    response = build_response(100 * draw_cells(measured_bin_count, 6)) * scale
    result = hu.Unfolder(response, method, fake_model=fake_model).unfold(response.measured)
    np.testing.assert_allclose(result.values, response.truth.values(), rtol=0.02)
    assert np.all(result.errors < 0.2 * result.values)


def test_fitted_fakes_with_one_measured_bin_raise_input_error():
    with pytest.raises(hu.InputError, match="signal from the fakes"):
        hu.Unfolder(build_response(draw_cells(1, 1)), "gp", fake_model="bin")
