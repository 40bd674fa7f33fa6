"""With many events, asymmetric systematics make the posterior multimodal, narrow and curved."""

import math
from string import ascii_letters
from typing import NamedTuple

import numpy as np
import pytest

import hepunfold as hu
from hepunfold.result import get_estimate
from hepunfold.result.error_bars import compute_signed_shifts
from tests.cases.interpolation import interpolate_factor
from tests.cases.posterior import assert_moments_close, build_response_matrix, build_varied_response

TRUTH_FRACTIONS = np.exp(-np.arange(5) / 4) / np.exp(-np.arange(5) / 4).sum()


class AsymmetricCase(NamedTuple):
    """A problem whose systematics scale the measured bins, differently up and down."""

    unfolder: hu.Unfolder
    matrix: np.ndarray
    up_shifts: np.ndarray
    down_shifts: np.ndarray
    data: np.ndarray

    def compute_signal_factors(self, theta):
        return interpolate_signal_factors(theta, self.up_shifts, self.down_shifts)


def interpolate_signal_factors(theta, up_shifts, down_shifts):
    return math.prod(map(interpolate_factor, theta.T, 1 + up_shifts, 1 + down_shifts, strict=True))


def build_case(seed, measured_bin_count, event_count, systematic_count=2):
    rng, matrix = np.random.default_rng(seed), build_response_matrix(5, 0.5, measured_bin_count)
    x = np.linspace(-1, 1, measured_bin_count)

    def draw_shift():
        return 0.05 * np.sin(rng.uniform(1, 4) * x + rng.uniform(0, 6))

    shift_pairs = []
    for _ in range(systematic_count):
        up, independent_shift = draw_shift(), draw_shift()
        shift_pairs.append((up, rng.uniform(-1, 1) * up + rng.choice([0, 0.5]) * independent_shift))
    systematics = [
        hu.Systematic(name, response=tuple(build_varied_response(matrix, shift) for shift in pair))
        for name, pair in zip(ascii_letters, shift_pairs, strict=False)
    ]
    response = hu.Response.from_matrix(matrix, truth=event_count * TRUTH_FRACTIONS)
    unfolder = hu.Unfolder(response, "fbu", systematics=systematics, prior="flat")

    up_shifts, down_shifts = np.swapaxes(shift_pairs, 0, 1)
    factors = interpolate_signal_factors(rng.normal(size=systematic_count), up_shifts, down_shifts)
    data = rng.poisson(factors * (matrix @ TRUTH_FRACTIONS) * event_count)
    return AsymmetricCase(unfolder, matrix, up_shifts, down_shifts, data)


def integrate_on_grid(case):
    """Return the means and standard deviations of (theta, t). Given theta, t is Gaussian."""
    matrix, data = case.matrix, case.data

    def build_grid(axis):
        return np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)

    def marginalize_truth(theta):
        factors = case.compute_signal_factors(theta)
        precision = np.tensordot(factors**2 / data, matrix[:, :, None] * matrix[:, None], 1)
        truth = np.linalg.solve(precision, (factors @ matrix)[..., None])[..., 0]
        chi2 = ((factors * (truth @ matrix.T) - data) ** 2 / data).sum(1) + (theta**2).sum(1)
        log_volume = np.log(factors @ matrix).sum(1) - np.linalg.slogdet(precision)[1] / 2
        return log_volume - chi2 / 2, truth, precision

    coarse_grid = build_grid(np.arange(-4.5, 4.5, 0.04))
    coarse_log_density = marginalize_truth(coarse_grid)[0]
    cell_corners = coarse_grid[coarse_log_density > coarse_log_density.max() - 50]
    theta = (cell_corners[:, None] + build_grid(np.arange(4) * 0.01)).reshape(-1, 2)

    log_density, truth, precision = marginalize_truth(theta)
    weights, points = np.exp(log_density - log_density.max()), np.column_stack([theta, truth])
    mean = np.average(points, 0, weights)
    squared_deviations = (points - mean) ** 2
    squared_deviations[:, 2:] += np.einsum("pii->pi", np.linalg.inv(precision))
    return mean, np.sqrt(np.average(squared_deviations, 0, weights))


@pytest.mark.parametrize(
    ("seed", "measured_bin_count", "event_count"),
    [(14, 10, 1e7), (23, 10, 1e7), (24, 6, 1e8), (25, 7, 1e8)],
)
def test_multimodal_posterior_matches_grid_integration(seed, measured_bin_count, event_count):
    case = build_case(seed, measured_bin_count, event_count)
    mean, std = integrate_on_grid(case)
    result = case.unfolder.unfold(case.data)
    assert_moments_close(result, mean[2:], std[2:])
    theta_mean, theta_std = np.transpose(list(result.pulls.values()))
    assert np.abs((theta_mean - mean[:2]) / std[:2]).max() < 0.1
    assert theta_std == pytest.approx(std[:2], rel=0.07)


def test_posterior_with_24_systematics_matches_weighted_prior_draws():
    case = build_case(3, 6, 1e7, systematic_count=24)
    factors = case.compute_signal_factors(np.random.default_rng(0).normal(size=(200_000, 24)))
    corrected_data, variances = case.data / factors, case.data / factors**2
    # The corrected data must lie in the range of the response, which has one null direction.
    null_vector = np.linalg.svd(case.matrix).U[:, -1]
    residual, residual_variance = corrected_data @ null_vector, variances @ null_vector**2
    weights = np.exp(-(residual**2) / residual_variance / 2) / np.sqrt(residual_variance)
    weights *= (factors @ case.matrix).prod(1) / factors.prod(1)
    fitted_data = corrected_data - variances * np.outer(residual / residual_variance, null_vector)
    truth = fitted_data @ np.linalg.pinv(case.matrix).T
    mean = np.average(truth, 0, weights)
    std = np.sqrt(np.average((truth - mean) ** 2, 0, weights))
    assert_moments_close(case.unfolder.unfold(case.data), mean, std)


@pytest.mark.parametrize("event_count", [1e7, 1e10, 1e12])
def test_square_response_does_not_constrain_systematics(event_count):
    case, rng = build_case(1, 5, event_count), np.random.default_rng(0)
    factors = case.compute_signal_factors(rng.normal(size=(50_000, 2)))
    truth = np.linalg.solve(case.matrix, (rng.poisson(case.data, factors.shape) / factors).T)
    for seed in range(3):
        result = case.unfolder.replace(samples=2000, seed=seed).unfold(case.data)
        assert_moments_close(result, truth.mean(1), truth.std(1))
        assert result.diagnostics["efficiency"] > 0.9


def test_smooth_prior_samples_both_modes_of_one_sided_systematic():
    matrix, truth = build_response_matrix(5, 0.5, 10), 1e7 * TRUTH_FRACTIONS
    varied_response = build_varied_response(matrix, 0.02 * np.cos(2.5 * np.arange(10)))
    systematics = [hu.Systematic("a", response=(varied_response, varied_response))]
    response = hu.Response.from_matrix(matrix, truth=truth)
    unfolder = hu.Unfolder(response, "fbu", systematics=systematics, prior="smooth")
    result = unfolder.unfold(varied_response.fold(truth))
    assert result.pulls["a"] == pytest.approx((0, 1), abs=0.06)


@pytest.mark.parametrize("method", ["fbu", "profile"])
@pytest.mark.parametrize("event_count", [1e7, 1e10])
def test_data_uncertainty_is_unaffected_by_much_larger_systematics(method, event_count):
    case = build_case(1, 5, event_count)
    result = case.unfolder.replace(method=method).unfold(case.data)
    expected = np.sqrt(np.linalg.inv(case.matrix) ** 2 @ case.data)
    assert np.sqrt(np.diag(result.uncertainties["data"])) == pytest.approx(expected, rel=0.15)
    if method == "fbu":
        assert result.cov == pytest.approx(np.cov(result.samples.T), rel=1e-6)


def test_normalized_data_uncertainty_is_unaffected_by_much_larger_systematics():
    case = build_case(1, 5, 1e10)
    inverse = np.linalg.inv(case.matrix)
    values = inverse @ case.data
    jacobian = (np.eye(5) - values[:, None] / values.sum()) @ inverse / values.sum()
    variances = np.diag(case.unfolder.unfold(case.data).normalized().uncertainties["data"])
    assert np.sqrt(variances) == pytest.approx(np.sqrt(jacobian**2 @ case.data), rel=0.2)


def test_signed_shifts_have_signs_of_variation_and_sum_to_total_error():
    case = build_case(1, 5, 1e10)
    result = case.unfolder.unfold(case.data)
    # Products of the systematics add an incoherent term to the source.
    assert "a" in get_estimate(result).covariance_by_source

    up_factors = case.compute_signal_factors(np.array([1, 0]))
    expected_shift = np.linalg.solve(case.matrix, case.data / up_factors - case.data)
    up_shift = compute_signed_shifts(result, "a")[0]
    is_large = np.abs(expected_shift) > 0.3 * np.abs(expected_shift).max()
    assert np.array_equal(np.sign(up_shift)[is_large], np.sign(expected_shift)[is_large])

    shifts = np.array([compute_signed_shifts(result, source) for source in result.uncertainties])
    assert (shifts**2).mean(1).sum(0) == pytest.approx(result.errors**2)
