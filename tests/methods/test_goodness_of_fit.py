import pickle

import hist
import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import ndtr

import hepunfold as hu
from tests.cases.toy_problems import build_matrix, build_unfolder, draw_response

TRUTH = 20_000 * np.exp(-np.arange(10) / 4)
MATRIX = build_matrix(10, 30, 0.45)
RESPONSE = hu.Response.from_matrix(MATRIX, truth=TRUTH)
METHODS = ["ibu", "invert", "svd", "tikhonov", "gp", "wiener_svd", "profile", "fbu"]


def compute_p_value(response, data, cov=None, **options):
    unfolder = hu.Unfolder(response, "ibu", errors=None, max_unexpected=1, **options)
    return unfolder.unfold(data, cov=cov).diagnostics["p_value"]


def assert_rejection_rate_is_bounded(p_values):
    rejection_count = int(np.sum(np.array(p_values) < 0.05))
    assert stats.binomtest(rejection_count, len(p_values), 0.05, "greater").pvalue > 0.001


def test_deviance_matches_independent_fit(rng):
    data = rng.poisson(MATRIX @ TRUTH)

    def compute_deviance_residuals(ratios):
        expected = MATRIX @ (ratios * TRUTH)
        deviances = 2 * (expected - data + data * np.log(data / expected))
        return np.sign(expected - data) * np.sqrt(np.abs(deviances))

    deviance = 2 * optimize.least_squares(compute_deviance_residuals, np.ones(10)).cost
    diagnostics = hu.Unfolder(RESPONSE, "ibu").unfold(data).diagnostics
    assert diagnostics["chi2"] == pytest.approx(deviance, abs=1e-3)
    assert diagnostics["ndf"] == 20
    assert diagnostics["p_value"] == pytest.approx(stats.chi2.sf(deviance, 20), rel=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_p_value_does_not_depend_on_method_or_simulated_spectrum(rng, method):
    truth = TRUTH * (1 + 0.5 * np.sin(np.arange(10)))
    data = rng.poisson(MATRIX @ truth)
    expected = compute_p_value(hu.Response.from_matrix(MATRIX, truth=truth), data)
    diagnostics = build_unfolder(RESPONSE, method).unfold(data).diagnostics
    assert diagnostics["p_value"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("method", ["ibu", "invert", "profile", "fbu"])
def test_square_response_has_no_degrees_of_freedom(rng, method):
    matrix = build_matrix(10, 10, 0.45)
    unfolder = build_unfolder(hu.Response.from_matrix(matrix, truth=TRUTH), method)
    result = unfolder.unfold(rng.poisson(matrix @ TRUTH))
    assert result.diagnostics["ndf"] == 0
    assert np.isnan(result.diagnostics["p_value"])
    assert "Goodness of fit: not tested" in str(result)


def test_singular_covariance_reduces_degrees_of_freedom(rng):
    expected = MATRIX @ TRUTH
    cov = np.diag(expected) - np.outer(expected, expected) / expected.sum()
    data = rng.multinomial(round(expected.sum()), expected / expected.sum())
    diagnostics = hu.Unfolder(RESPONSE, "ibu").unfold(data, cov=cov).diagnostics
    assert diagnostics["ndf"] in (19, 20)
    assert diagnostics["p_value"] > 0.001


@pytest.mark.parametrize("method", ["ibu", "profile"])
def test_free_rate_and_control_region_count_in_degrees_of_freedom(method):
    top, sideband = np.linspace(50.5, 500.5, 30), np.full(5, 900.5)
    unfolder = hu.Unfolder(
        {"signal": RESPONSE, "sideband": None},
        method,
        background={"signal": {"top": top}, "sideband": {"top": sideband}},
        free_rates=["top"],
    )
    result = unfolder.unfold({"signal": MATRIX @ TRUTH + 1.5 * top, "sideband": 1.5 * sideband})
    assert result.diagnostics["ndf"] == 35 - 10 - 1
    assert result.diagnostics["chi2"] == pytest.approx(0, abs=1e-4)


def test_lazy_p_value_ignores_later_changes_of_data_and_survives_pickling(rng):
    data = rng.poisson(MATRIX @ TRUTH).astype(float)
    expected, result = compute_p_value(RESPONSE, data), hu.Unfolder(RESPONSE, "ibu").unfold(data)
    data[0] = 0
    restored = pickle.loads(pickle.dumps(result.normalized()))
    assert restored.diagnostics["p_value"] == pytest.approx(expected)


def test_failure_names_prior_only_if_data_can_be_described(rng):
    def compute_log_prior(truth):
        return 0.0 if truth[0] < 1e-3 * TRUTH[0] else -np.inf

    unfolder = build_unfolder(RESPONSE, "fbu", prior=compute_log_prior)
    with pytest.raises(hu.FitError, match="prior"):
        unfolder.unfold(rng.poisson(MATRIX @ TRUTH))
    with pytest.raises(hu.FitError, match="No truth spectrum describes the data"):
        unfolder.unfold(rng.poisson(np.tile([0.8, 1.2], 15) * (MATRIX @ TRUTH)))


@pytest.mark.slow
def test_classical_p_value_with_systematics(rng):
    """The p-value is uniform when the data vary as the declared systematics describe."""
    scales = {"a": 0.01, "b": 0.1}
    matrices = {"a": build_matrix(10, 10, 0.45), "b": build_matrix(10, 10, 0.3, 0.5)}
    unfolder = build_unfolder(
        {name: hu.Response.from_matrix(matrices[name], truth=TRUTH) for name in scales},
        "invert",
        systematics=[hu.Systematic(f"{name} id", scale={name: scales[name]}) for name in scales],
    )
    datasets = [
        {name: rng.poisson(matrices[name] @ TRUTH * rng.normal(1, scales[name])) for name in scales}
        for _ in range(200)
    ]
    p_values = np.array([unfolder.unfold(data).diagnostics["p_value"] for data in datasets])
    assert np.mean(p_values < 0.05) <= 0.12
    assert 0.4 <= p_values.mean() <= 0.6


@pytest.mark.slow
def test_posterior_p_value(rng):
    """With 8 measured and 52 truth bins, the p-value rejects only data outside the model."""
    centers = np.linspace(0, 1, 52)
    matrix = np.exp(-(((centers - np.linspace(0, 1, 8)[:, None]) / 0.35) ** 2))
    matrix *= 0.9 / matrix.sum(axis=0).max()
    truth = np.where(centers < 0.3, 10.0, 1.0)
    truth *= 300 / truth.sum()
    unfolder = build_unfolder(hu.Response.from_matrix(matrix, truth=truth), "fbu")
    results = map(unfolder.unfold, rng.poisson(matrix @ truth, (40, 8)))
    assert sum(result.diagnostics["p_value"] < 0.01 for result in results) <= 3
    result = unfolder.unfold(np.tile([60, 5], 4))
    assert result.diagnostics["p_value"] < 0.01
    assert "No truth spectrum describes the data" in str(result)
    assert "prior matters" not in str(result)


@pytest.mark.slow
def test_p_value_is_uniform_at_two_events_in_each_bin(rng):
    """The deviance alone has a mean of 1.14 in each bin, and would reject a third of the toys."""
    matrix, truth = build_matrix(10, 200, 0.45), np.full(10, 50.0)
    response = hu.Response.from_matrix(matrix, truth=truth)
    p_values = [compute_p_value(response, data) for data in rng.poisson(matrix @ truth, (80, 200))]
    assert stats.kstest(p_values, "uniform").pvalue > 0.001
    ripple = 1 + 0.6 * (-1) ** np.arange(200)
    assert compute_p_value(response, rng.poisson(ripple * (matrix @ truth))) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("case", ["weights", "simulation", "background", "variation"])
def test_p_value_allows_for_noise(rng, case):
    def run_toy():
        if case == "simulation":
            data = rng.poisson(MATRIX @ TRUTH / 100)
            return compute_p_value(draw_response(rng, MATRIX, TRUTH / 200), data)
        if case == "background":
            background = hist.Hist.new.Reg(30, 0, 30).Weight()
            background.fill(rng.uniform(0, 30, rng.poisson(60)), weight=25)
            data = rng.poisson(MATRIX @ TRUTH / 20 + 50)
            return compute_p_value(RESPONSE, data, background=background)
        if case == "variation":
            slopes = np.linspace(-0.1, 0.1, 30)[:, None] * np.cos(np.arange(30) * 2)[:, None]
            varied = draw_response(rng, MATRIX * (1 + slopes), TRUTH)
            data = rng.poisson(MATRIX * (1 + rng.normal() * slopes) @ TRUTH)
            systematics = [hu.Systematic("efficiency", response=varied)]
            nominal = draw_response(rng, MATRIX, 10 * TRUTH)
            return compute_p_value(nominal, data, systematics=systematics)
        indices = np.repeat(np.arange(30), rng.poisson(MATRIX @ TRUTH / 200))
        data = hist.Hist.new.Reg(30, 0, 30).Weight()
        data.fill(indices, weight=rng.exponential(1, indices.size))
        return compute_p_value(RESPONSE, data)

    p_values = [run_toy() for _ in range(70)]
    assert_rejection_rate_is_bounded(p_values)
    assert np.mean(p_values) < 0.7


@pytest.mark.slow
def test_p_value_shows_unmodeled_threshold(rng):
    pulse_height = (np.arange(512)[:, None] + 0.5) / 512
    light_output = (np.arange(1, 129) / 128) ** 1.5
    matrix = ndtr((0.9 * light_output - pulse_height) / (0.04 * np.sqrt(light_output) + 0.002))
    matrix *= 1 + 20 * np.exp(-pulse_height / 0.02)
    matrix *= 0.3 / matrix.sum(axis=0)
    truth = np.exp(-(((np.arange(128) / 128 - 0.3) / 0.15) ** 2))
    truth *= 4e7 / truth.sum()
    response = hu.Response.from_matrix(matrix, truth=truth)
    threshold = ndtr((np.arange(512) / 512 - 0.018) / 0.002)
    assert compute_p_value(response, rng.poisson(threshold * (matrix @ truth))) < 0.001
    assert compute_p_value(response, rng.poisson(matrix @ truth)) > 0.001
