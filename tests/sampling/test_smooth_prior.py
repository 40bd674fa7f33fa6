import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

import hepunfold as hu
from hepunfold.sampling.smooth_prior import AMPLITUDES, LENGTH_SCALES
from tests.cases.posterior import (
    assert_moments_close,
    build_response_matrix,
    compare_smooth_prior_with_ibu,
)


def compute_mixture_moments(matrix, prior_mean, data):
    """Sum the analytic posteriors of the grid's components, for Gaussian data far from zero."""
    positions = np.linspace(0, 1, prior_mean.size)
    r = np.abs(positions[:, None] - positions) / LENGTH_SCALES[:, None, None]
    matern_kernels = (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r)
    log_evidences, means, second_moments = [], [], []
    for amplitude in AMPLITUDES:
        for kernel in [*matern_kernels, *np.exp(-(r**2) / 2)]:
            prior_cov = (1 + amplitude**2 * kernel) * np.outer(prior_mean, prior_mean)
            data_cov = matrix @ prior_cov @ matrix.T + np.diag(data)
            gain_matrix = prior_cov @ matrix.T @ np.linalg.inv(data_cov)
            residual = data - matrix @ prior_mean
            log_evidences.append(stats.multivariate_normal.logpdf(residual, cov=data_cov))
            means.append(prior_mean + gain_matrix @ residual)
            variances = np.diag(prior_cov - gain_matrix @ matrix @ prior_cov)
            second_moments.append(variances + means[-1] ** 2)
    weights = softmax(log_evidences)
    mean = weights @ means
    return mean, np.sqrt(weights @ second_moments - mean**2)


def test_smooth_prior_matches_analytic_sum_over_grid():
    matrix, simulated = build_response_matrix(12, 1.2), np.linspace(9000, 3000, 12)
    data = matrix @ (simulated * (1 + 0.2 * np.sin(np.arange(12) / 2)))
    scaled_simulation = simulated * data.sum() / (matrix @ simulated).sum()
    unfolder = hu.Unfolder(hu.Response.from_matrix(matrix, truth=simulated), "fbu", prior="smooth")
    result = unfolder.unfold(data, cov=np.diag(data))
    assert_moments_close(result, *compute_mixture_moments(matrix, scaled_simulation, data))


def test_smooth_prior_reduces_errors_without_bias_in_two_dimensions():
    axis_matrix, x = build_response_matrix(8, 0.9), np.linspace(-1, 1, 8)
    matrix, simulated = np.kron(axis_matrix, axis_matrix), 2000 * np.exp(-np.add.outer(x**2, x**2))
    truth = simulated * (1 + 0.2 * np.subtract.outer(x, x**2))
    response = hu.Response.from_matrix(matrix.reshape(8, 8, 8, 8), truth=simulated)
    data = np.random.default_rng(0).poisson(matrix @ truth.ravel()).reshape(8, 8)
    smooth_result = hu.Unfolder(response, "fbu", prior="smooth").unfold(data)
    wide_result = hu.Unfolder(response, "fbu", prior="wide").unfold(data)
    assert np.abs((smooth_result.values - truth) / smooth_result.errors).max() < 3.5
    assert np.median(smooth_result.errors / wide_result.errors) < 0.2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_smooth_prior_has_lower_squared_error_than_ibu():
    error_ratios, coverages = compare_smooth_prior_with_ibu(toy_count=60)
    assert coverages.min() >= 0.6
    assert error_ratios.max() <= 1
    assert stats.gmean(error_ratios) <= 0.4
