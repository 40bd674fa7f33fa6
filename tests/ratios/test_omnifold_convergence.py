"""OmniFold against the true spectrum: its stopping rule, its remaining bias and its chi-square."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import ndtr
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression

import hepunfold as hu
from tests.cases.ratios import compute_rms, compute_statistical_errors

EDGES = np.array([-3, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 3])
# A linear classifier is fast. It cannot change a width, which the other steps must then correct.
LINEAR_OPTIONS = {"classifier": LogisticRegression(), "calibration": None, "bootstraps": 8}


def compute_pull_rms(result, expected):
    return compute_rms((result.values - expected) / result.errors)


@pytest.mark.slow
def test_omnifold_coverage(rng):
    """The total error covers a shifted, narrower Gaussian truth at a resolution of 0.7."""
    count = 20_000
    expected = count * np.diff(ndtr((EDGES - 0.2) / 0.8))
    simulated = rng.normal(0, 1, count)
    data = rng.normal(rng.normal(0.2, 0.8, rng.poisson(count)), 0.7)
    result = hu.OmniFold(rng.normal(simulated, 0.7), simulated).unfold(data).result(EDGES)
    assert compute_pull_rms(result, expected) <= 2
    assert np.median(result.errors / expected) <= 0.08
    assert result.diagnostics["converged"]
    assert result.diagnostics["iterations"] <= 4
    merged = result.rebin(2)
    assert merged.chi2(expected.reshape(-1, 2).sum(1)).p_value >= 0.001


@pytest.mark.slow
def test_omnifold_chi2(rng):
    """For a correct simulation, chi2 refuses 25 bins and is valid in 5. Errors are not inflated."""
    simulated, edges = rng.normal(0, 1, 20_000), np.linspace(-2.5, 2.5, 26)
    data = rng.normal(rng.normal(0, 1, rng.poisson(10_000)), 0.3)
    result = hu.OmniFold(rng.normal(simulated, 0.3), simulated).unfold(data).result(edges)
    with pytest.raises(hu.InputError, match="bootstraps"):
        result.chi2(10_000 * np.diff(ndtr(edges)))
    merged = result.rebin(5)
    assert merged.chi2(10_000 * np.diff(ndtr(edges[::5]))).p_value >= 0.001
    assert merged.chi2(10_000 * np.diff(ndtr(edges[::5] - 0.2))).p_value < 0.001
    assert np.median(result.errors / compute_statistical_errors(result)) < 1.1


@pytest.mark.slow
@pytest.mark.parametrize("iterations", [1, None])
def test_errors_cover_bias_with_misses_fakes_background_and_weights(rng, iterations):
    """The data are the reweighted simulation, so the deviation from the truth is the bias."""
    truth, weights = rng.normal(size=6000), rng.uniform(-0.1, 2, 6000)
    is_detected = rng.random(6000) < 0.65 + 0.25 * np.tanh(truth)
    measured = np.where(is_detected, rng.normal(truth, 1.0), np.nan)
    true_weights = weights * norm.pdf(truth, 0.5, 0.9) / norm.pdf(truth)
    truth[rng.random(6000) < 0.05] = np.nan
    background = rng.normal(1, 0.7, 500)
    model = hu.OmniFold(
        measured, truth, weights, iterations, background=background, **LINEAR_OPTIONS
    )

    data = np.r_[measured[is_detected], background]
    result = model.unfold(data, np.r_[true_weights[is_detected], np.ones(500)]).result(EDGES)

    bias = result.values - np.histogram(truth, EDGES, weights=true_weights)[0]
    statistical_pull_rms = compute_rms(bias / compute_statistical_errors(result))
    assert compute_rms(bias / result.errors) < 1.5
    assert result.diagnostics["converged"] is (iterations is None)
    if iterations is None:
        assert statistical_pull_rms < 1
    else:
        assert statistical_pull_rms > 3
        assert compute_rms(bias / result.errors) > 0.5
        assert result.diagnostics["iterations"] == 1


@pytest.mark.slow
def test_default_recovers_correlation_that_simulation_lacks(rng):
    count, correlation = 10_000, 0.4
    truth = rng.normal(size=(count, 2))
    data_truth = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], count)
    model = hu.OmniFold(rng.normal(truth, 0.7), truth, **LINEAR_OPTIONS)

    result = model.unfold(rng.normal(data_truth, 0.7)).result(EDGES, lambda events: events.sum(1))

    expected = count * np.diff(ndtr(EDGES / np.sqrt(2 + 2 * correlation)))
    assert compute_pull_rms(result, expected) < 2
    assert np.median(result.errors / expected) < 0.08


@pytest.mark.slow
def test_newton_steps_leave_no_oscillation(rng):
    """At a resolution of 1, an oscillation of the weights hardly shows at the measured level."""
    truth = rng.normal(size=50_000)
    measured, true_weights = rng.normal(truth, 1.0), norm.pdf(truth, 0.2, 0.8) / norm.pdf(truth)
    model = hu.OmniFold(measured, truth, **LINEAR_OPTIONS | {"bootstraps": 0})
    result = model.unfold(measured, true_weights).result(EDGES[1:-1])
    expected, _ = np.histogram(truth, EDGES[1:-1], weights=true_weights)
    np.testing.assert_allclose(result.values, expected, rtol=0.02)


@pytest.mark.slow
def test_thirty_iterations_cover_truth(rng):
    truth = rng.normal(size=1000)
    options = LINEAR_OPTIONS | {"bootstraps": 4}
    model = hu.OmniFold(rng.normal(truth, 0.7), truth, iterations=30, **options)
    result = model.unfold(rng.normal(rng.normal(0.2, 0.8, 1000), 0.7)).result(EDGES)
    assert compute_pull_rms(result, 1000 * np.diff(ndtr((EDGES - 0.2) / 0.8))) < 2
    assert result.diagnostics["iterations"] == 30


def test_chi2_of_format_1_file_refuses_too_many_bins():
    unfolded = hu.load(Path(__file__).parents[1] / "data" / "saved" / "unfolded.root")
    result = unfolded.result(EDGES)
    assert result.diagnostics["iterations"] == 1
    with pytest.raises(hu.InputError, match="bootstraps"):
        result.chi2(result.values)


def test_few_events_with_constant_and_discrete_features_have_finite_errors(rng):
    events = np.column_stack([np.full(25, 7.0), rng.integers(2, size=25), rng.random(25)])
    model = hu.OmniFold(events, events, **LINEAR_OPTIONS | {"bootstraps": 4})
    result = model.unfold(events).result([0, 0.5, 1], features=2)
    assert np.isfinite(result.errors).all()
    assert result.diagnostics["converged"]
