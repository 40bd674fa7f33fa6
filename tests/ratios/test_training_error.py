"""The errors of `mle` against the standard deviation over independent trainings."""

import numpy as np
import pytest
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from hepunfold import ratios
from tests.cases.ratios import compute_rms
from tests.cases.toy_problems import assert_not_inflated

pytestmark = pytest.mark.filterwarnings("ignore:The training error")


def draw_mixture(rng, count, fraction):
    return rng.normal(1.0 * (rng.random(count) < fraction), 1)


def compute_normal_quantiles(count, mean=0.0):
    return stats.norm.ppf((np.arange(count) + 0.5) / count, mean)


@pytest.fixture(scope="module")
def dominated_fit():
    """A fit with a large training error, most of which is from the first component."""
    rng = np.random.default_rng(1)
    samples = [rng.normal(mean, 1, size) for mean, size in [(-2, 100), (0, 8000), (2, 8000)]]
    model = ratios.MixtureRatio(LinearDiscriminantAnalysis(), calibration=None).fit(samples)
    return model.mle(rng.normal(rng.choice([-2, 0, 2], 4000), 1))


@pytest.mark.slow
def test_ratio_interval_with_training_error(rng):
    fits = []
    for seed in range(120):
        model = ratios.MixtureRatio(seed=seed, classifier=LogisticRegression())
        model.fit({"signal": draw_mixture(rng, 2000, 1), "background": draw_mixture(rng, 2000, 0)})
        fits.append(model.mle(draw_mixture(rng, 8000, 0.3)))
    lower, upper = np.stack([fit.interval() for fit in fits], axis=1)[..., 0]
    assert np.mean((lower <= 0.3) & (upper >= 0.3)) >= 0.55
    assert_not_inflated((upper - lower) / 2, compute_rms([fit.values[0] - 0.3 for fit in fits]))


def test_training_error_with_weights_that_depend_on_features():
    """For a binary feature with the means p and q, the fitted fraction is (mean - q) / (p - q)."""
    signal, background = np.repeat([0, 1], [8000, 12_000]), np.repeat([0, 1], [18_000, 200])
    weights = np.where(background, 10, 1)  # the events that resemble the signal are prescaled
    model = ratios.MixtureRatio(LogisticRegression(), calibration=None)
    fit = model.fit([signal, background], [None, weights]).mle(np.repeat([0, 1], [750, 250]))

    p, q, fraction = 0.6, 0.1, 0.3
    p_variance = p * (1 - p) / len(signal)
    q_variance = np.sum((weights * (background - q)) ** 2) / weights.sum() ** 2
    expected = np.sqrt(fraction**2 * p_variance + (1 - fraction) ** 2 * q_variance) / (p - q)
    assert fit.values[0] == pytest.approx(fraction, abs=0.01)
    assert fit.estimator_errors[0] == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
def test_training_error_of_parameterized_sklearn_classifier(rng):
    classifier = make_pipeline(PolynomialFeatures(), LogisticRegression())
    model = ratios.ParameterizedRatio(classifier, calibration=None)
    observed, fits = compute_normal_quantiles(200, 0.3), []
    for _ in range(30):
        theta = rng.uniform(-1.5, 1.5, 2000)
        fits.append(model.fit(rng.normal(theta), theta, rng.normal(0, 1, 2000)).mle(observed))
    expected = compute_rms([fit.values[0] - 0.3 for fit in fits])
    errors = [fit.estimator_errors[0] for fit in fits]
    assert compute_rms(errors) == pytest.approx(expected, rel=0.35)


def test_cov_is_sum_of_reported_parts(dominated_fit):
    fit = dominated_fit
    np.testing.assert_allclose(fit.cov, fit.data_cov + fit.estimator_cov)
    np.testing.assert_allclose(fit.errors, np.hypot(fit.data_errors, fit.estimator_errors))
    assert fit.estimator_errors[0] > fit.data_errors[0]
    assert "from training" in str(fit)


def test_interval_and_contour_match_total_cov(dominated_fit):
    fit = dominated_fit
    lower, upper = fit.interval()
    np.testing.assert_allclose(upper - lower, 2 * fit.errors, rtol=0.02)
    offsets = fit.contour(0, 2, size=12) - fit.values[::2]
    chi2 = np.vecdot(offsets @ np.linalg.inv(fit.cov[::2, ::2]), offsets)
    np.testing.assert_allclose(chi2, 2.296, rtol=0.1)


@pytest.mark.slow
def test_p_value_matches_total_error(dominated_fit):
    fit = dominated_fit
    null = {0: fit.values[0] + fit.errors[0]}
    result = fit.test(null, toys=200)
    assert result.statistic == pytest.approx(fit.deviance(null), abs=0.01)
    assert stats.kstest(result.toys, stats.chi2(1).cdf).pvalue > 0.01
    assert result.p_value == pytest.approx(0.317, abs=0.1)
