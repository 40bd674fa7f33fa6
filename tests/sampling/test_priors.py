"""The options `prior` and `bounds`."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

import hepunfold as hu
from tests.cases.posterior import assert_moments_close

MATRIX = np.array([[0.6, 0.3], [0.3, 0.6]])
COUNTS = np.array([30, 22])


def integrate_on_grid(log_prior):
    """Return the mean, the standard deviation and the mode of the posterior."""
    points = np.stack(np.meshgrid(*[np.arange(0.05, 110, 0.1)] * 2), -1).reshape(-1, 2)
    log_density = stats.poisson.logpmf(COUNTS, points @ MATRIX.T).sum(1) + log_prior(points)
    weights = softmax(log_density)
    mean = weights @ points
    return mean, np.sqrt(weights @ (points - mean) ** 2), points[log_density.argmax()]


def unfold_counts(prior="flat", **options):
    response = hu.Response.from_matrix(MATRIX)
    return hu.Unfolder(response, "fbu", prior=prior, **options).unfold(COUNTS)


@pytest.mark.parametrize(("lower", "upper"), [(10, 35), ([0, 40], [np.inf, 41]), (None, [8, 90])])
def test_bounds_truncate_posterior(lower, upper):
    def compute_log_uniform(truth):
        return np.where(((truth > (lower or 0)) & (truth < upper)).all(1), 0, -np.inf)

    mean, std, mode = integrate_on_grid(compute_log_uniform)
    result = unfold_counts(bounds=(lower, upper))
    assert_moments_close(result, mean, std)
    assert np.all(compute_log_uniform(result.samples) == 0)
    assert result.mode == pytest.approx(mode, abs=0.15)


def test_bounds_apply_to_truth_under_luminosity_uncertainty():
    result = unfold_counts(bounds=(10, 35), systematics=[hu.Systematic("lumi", scale=0.1)])
    assert 10 < result.samples.min() < result.samples.max() < 35


@pytest.mark.parametrize("event_count", [1e2, 1e6])
@pytest.mark.parametrize("prior", ["flat", lambda truth: -np.log(truth).sum(-1)])
def test_mode_lies_at_active_nonzero_bounds(prior, event_count):
    truth, sigma = event_count * np.array([3.0, 2, 1]), np.sqrt(event_count)
    lower, upper = truth + sigma * np.array([4, -9, -9]), truth + sigma * np.array([9, 9, -3])
    response = hu.Response.from_matrix(np.eye(3))
    result = hu.Unfolder(response, "fbu", prior=prior, bounds=(lower, upper)).unfold(truth)
    assert result.mode == pytest.approx([lower[0], truth[1], upper[2]], abs=1.01)


@pytest.mark.parametrize(
    "log_prior",
    [
        lambda truth: -0.5 * ((truth[:, 0] - truth[:, 1]) / 3) ** 2,
        lambda truth: -0.5 * ((truth[:, 0] - 20) / 0.4) ** 2,
        lambda truth: np.where(truth[:, 0] < truth[:, 1], 0.0, -np.inf),
    ],
)
def test_vectorized_user_prior_matches_grid_integration(log_prior):
    mean, std, _ = integrate_on_grid(log_prior)
    assert_moments_close(unfold_counts(prior=hu.VectorizedPrior(log_prior)), mean, std)


def test_user_prior_of_one_spectrum_matches_grid_integration():
    mean, std, mode = integrate_on_grid(lambda truth: -0.5 * np.diff(truth)[:, 0] ** 2 / 25)
    result = unfold_counts(prior=lambda truth: -0.5 * np.sum(np.diff(truth) ** 2) / 25)
    assert_moments_close(result, mean, std)
    assert result.mode == pytest.approx(mode, abs=0.15)


@pytest.mark.parametrize("prior", ["gamma", "wide", "smooth"])
def test_data_below_background_do_not_shrink_prior(prior):
    response = hu.Response.from_matrix([[0.1]], truth=[500])
    unfolder = hu.Unfolder(response, "fbu", background=[10_000.5], prior=prior)
    upper_limit = unfolder.unfold([9950]).interval(0.95)[1]
    flat_upper_limit = unfolder.replace(prior="flat").unfold([9950]).interval(0.95)[1]
    assert upper_limit == pytest.approx(flat_upper_limit, rel=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": "smoth"}, "Did you mean 'smooth'"),
        ({"prior": "smooth"}, "simulated spectrum"),
        ({"prior": [1.0, 2.0]}, "Valid: gamma, wide, flat, smooth"),
        ({"prior": lambda truth: np.nan}, "NaN"),
        ({"bounds": (5, 1)}, "lower < upper"),
        ({"bounds": 5}, r"\(lower, upper\)"),
        ({"samples": 10**9}, "samples must be"),
    ],
)
def test_invalid_option_raises_input_error(options, message):
    with pytest.raises(hu.InputError, match=message):
        unfold_counts(**options)
