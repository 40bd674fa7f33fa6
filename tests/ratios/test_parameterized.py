import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import hepunfold as hu
from hepunfold import ratios
from tests.cases.ratios import compute_rms

OBSERVED = np.random.default_rng(1).normal(0.3, 1.1, 300)


def simulate_normal(values, size, rng):
    return rng.normal(*values, size)


@pytest.fixture(scope="module")
def model():
    """A normal distribution with a free mean and width, so that log r is not a polynomial."""
    rng = np.random.default_rng(2)
    theta = {"mean": rng.uniform(-1, 1, 100_000), "width": rng.uniform(0.6, 1.6, 100_000)}
    x, reference = rng.normal(theta["mean"], theta["width"]), rng.normal(0, 1.5, 100_000)
    return ratios.ParameterizedRatio(steps=1500).fit(x, theta, reference)


@pytest.fixture(scope="module")
def fit(model):
    return model.mle(OBSERVED)


def test_log_ratio_matches_exact_ratio(model):
    expected = stats.norm.logpdf(OBSERVED, 0.3, 1.1) - stats.norm.logpdf(OBSERVED, 0, 1.5)
    assert compute_rms(model.log_ratio(OBSERVED, [0.3, 1.1]) - expected) < 0.04


@pytest.mark.parametrize(
    "theta", [{"width": 1.1, "mean": 0.3}, np.tile([0.3, 1.1], (300, 1))], ids=["dict", "per event"]
)
def test_log_ratio_is_independent_of_theta_format(model, theta):
    expected = model.log_ratio(OBSERVED, [0.3, 1.1])
    np.testing.assert_allclose(model.log_ratio(OBSERVED, theta), expected, atol=1e-6)


def test_mle_matches_exact_likelihood(fit):
    expected_values = [OBSERVED.mean(), OBSERVED.std()]
    expected_errors = OBSERVED.std() / np.sqrt([300, 600])
    assert np.abs((fit.values - expected_values) / expected_errors).max() < 0.4
    np.testing.assert_allclose(fit.errors, expected_errors, rtol=0.1)
    assert (fit.estimator_errors < 0.5 * expected_errors).all()


def test_fit_prints_parameter_names(fit):
    assert "width" in str(fit)


@pytest.mark.parametrize("simulate", [None, simulate_normal])
def test_toy_statistics_follow_chi2(fit, simulate):
    toy_statistics = fit.test({"mean": 0.2}, toys=60, simulate=simulate).toys
    assert stats.kstest(toy_statistics, stats.chi2(1).cdf).pvalue > 0.01


def test_contour_at_unit_deviance_spans_errors(fit):
    contour = hu.plot.ratios.contours(fit, levels=[0.3935], ax=Figure()).artists["Fit"][1]
    np.testing.assert_allclose(np.ptp(contour.get_xydata(), axis=0), 2 * fit.errors, rtol=0.05)


def test_mle_warns_at_edge_of_training_range(model):
    with pytest.warns(hu.UnfoldingWarning, match="mean = 1 is at the edge|mean = 0.99"):
        model.mle(OBSERVED[:50] + 1)


def test_mle_warns_if_estimator_error_dominates(model):
    with pytest.warns(hu.UnfoldingWarning, match="training error"):
        model.mle(np.tile(OBSERVED, 400))


def test_saved_model_reproduces_fit_and_toys(model, fit, tmp_path):
    hu.save(model, tmp_path / "model.root")
    loaded_fit = hu.load(tmp_path / "model.root").mle(OBSERVED)
    np.testing.assert_allclose(loaded_fit.cov, fit.cov, rtol=1e-4)
    expected_toys = fit.test({0: 0.1}, toys=2).toys
    np.testing.assert_allclose(loaded_fit.test({0: 0.1}, toys=2).toys, expected_toys, atol=1e-4)


@pytest.mark.parametrize(
    ("theta", "message"),
    [([2, 1], "mean is 2, but the model was trained"), (np.ones((7, 2)), "7 rows")],
)
def test_log_ratio_rejects_invalid_theta(model, theta, message):
    with pytest.raises(hu.InputError, match=message):
        model.log_ratio(OBSERVED, theta)


def test_fit_rejects_parameter_with_two_values():
    with pytest.raises(hu.InputError, match=r"2 distinct values.*at least 3"):
        ratios.ParameterizedRatio().fit(OBSERVED, OBSERVED > 0, OBSERVED)
