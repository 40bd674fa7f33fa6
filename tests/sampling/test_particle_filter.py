"""Resampling between the bins, and the diagnostics of the samplers."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import hepunfold as hu
from hepunfold.sampling import importance, weights, yield_map
from hepunfold.sampling.importance import draw_weighted_sample, sample_posterior
from hepunfold.sampling.sample import PosteriorSample
from hepunfold.sampling.weights import compute_log_mean_weight, estimate_pareto_k
from hepunfold.statistics import normalize_log_weights
from tests.cases.posterior import (
    LARGE_CASES,
    assert_moments_close,
    build_narrow_case,
    load_case,
    load_reference_moments,
)

EXHAUSTIVE = [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.fixture
def forced_filter(monkeypatch):
    """Select the particle filter for any problem, and resample at almost every yield."""
    monkeypatch.setattr(importance, "MIN_BOUNDED_YIELD_COUNT", 0)
    monkeypatch.setattr(importance, "MIN_EFFICIENCY", 1)
    monkeypatch.setattr(importance, "MIN_EFFICIENCY_WITH_FLOW", 1)
    monkeypatch.setattr(yield_map, "FLOW_RESAMPLING_INTERVAL", 6)
    monkeypatch.setattr(importance, "PILOT_DRAW_COUNT", 0)
    monkeypatch.setattr(weights, "MIN_PARTICLE_EFFICIENCY", 0.999)


@pytest.mark.parametrize(
    ("name", "prior", "method"),
    [
        pytest.param("narrow100", "gamma", "fbu", marks=pytest.mark.slow),
        pytest.param("narrow100", "gamma", "npu", marks=pytest.mark.slow),
        *(
            pytest.param(name, prior, method, marks=EXHAUSTIVE)
            for name, prior in [("narrow100", "flat"), *((n, "gamma") for n in LARGE_CASES[1:])]
            for method in ["fbu", "npu"]
        ),
    ],
)
def test_large_case_matches_reference_moments(name, prior, method):
    case = load_case(name)
    result = case.build_unfolder(method, prior=prior).unfold(case.measured)
    assert_moments_close(result, *load_reference_moments(name, prior))
    diagnostics = result.diagnostics
    assert diagnostics["ess"] > 9900
    assert diagnostics["flow_used"] == (method == "npu")
    assert diagnostics["sampler"] == "particle_filter" or method == "npu"
    assert diagnostics["pareto_k"] < 0.7
    assert not diagnostics["mended"]


@pytest.mark.usefixtures("forced_filter")
@pytest.mark.parametrize(
    "name",
    [
        "underdetermined",
        "background12",  # gamma shapes below 1
        pytest.param("ill40_nuisances100", marks=pytest.mark.slow),
    ],
)
def test_filter_matches_reference_moments_and_importance_sampling_evidence(name, rng):
    transport_map = load_case(name).build_transport_map("gamma")
    expected_mean, expected_std = load_reference_moments(name, "gamma")

    sample, statistics = sample_posterior(transport_map, 8000, rng)

    assert statistics.sampler == "particle_filter"
    assert np.abs((sample.truth.mean(0) - expected_mean) / expected_std).max() < 0.1
    assert sample.truth.std(0) == pytest.approx(expected_std, rel=0.07)
    log_weights = draw_weighted_sample(transport_map, 8000, rng).log_weights
    assert statistics.log_evidence == pytest.approx(compute_log_mean_weight(log_weights), abs=0.1)


@pytest.mark.slow
@pytest.mark.usefixtures("forced_filter")
def test_filter_with_flow_matches_reference_moments():
    case = load_case("ill40")
    result = case.build_unfolder("npu", samples=8000).unfold(case.measured)
    assert result.diagnostics["sampler"] == "particle_filter"
    assert result.diagnostics["flow_used"]
    assert_moments_close(result, *load_reference_moments("ill40", "gamma"))


@pytest.mark.slow
def test_tempered_smc_starts_from_flow(monkeypatch):
    monkeypatch.setattr(importance, "MAX_DRAW_BUDGET_RATIO", 1)
    monkeypatch.setattr(importance, "MIN_SMC_COST", 1)
    case = load_case("underdetermined")
    result = case.build_unfolder("npu").unfold(case.measured)
    assert result.diagnostics["sampler"] == "tempered_smc"
    assert result.diagnostics["flow_used"]
    assert_moments_close(result, *load_reference_moments("underdetermined", "gamma"))


@pytest.mark.usefixtures("forced_filter")
def test_filter_applies_both_bounds(rng):
    case = load_case("underdetermined")
    unfolder = case.build_unfolder("fbu", bounds=(0.5 * case.simulated, 1.3 * case.simulated))
    draws = draw_weighted_sample(
        unfolder.estimator.build_transport_map(unfolder.read(case.measured)), 20_000, rng
    )
    probabilities = normalize_log_weights(draws.log_weights)
    mean = probabilities @ draws.truth

    result = unfolder.unfold(case.measured)

    assert result.diagnostics["sampler"] == "particle_filter"
    assert_moments_close(result, mean, np.sqrt(probabilities @ (draws.truth - mean) ** 2))
    assert (result.samples <= 1.3 * case.simulated).all()


@pytest.mark.slow
def test_ess_predicts_variance_of_first_bins_between_runs(rng):
    transport_map = build_narrow_case(60).build_transport_map("gamma")
    runs = [transport_map.transform(rng.standard_normal((60, 1000)), rng=rng) for _ in range(60)]
    means = [normalize_log_weights(run.log_weights) @ run.truth for run in runs]
    variances = PosteriorSample.concatenate(runs).truth.var(0)
    ratios = np.var(means, 0, ddof=1) / variances / np.mean([1 / run.compute_ess() for run in runs])
    # The first bins share the most ancestors, so their ESS is the smallest.
    assert 0.7 < ratios[:15].mean() < 1.3
    assert ratios[-15:].mean() < 0.8


def test_ess_counts_descendants_of_one_draw_once():
    sample = PosteriorSample(np.ones((4, 1)), np.empty((4, 0)), np.zeros(4), np.array([0, 0, 3, 3]))
    assert sample.compute_ess() == pytest.approx(2)
    assert PosteriorSample.concatenate([sample, sample]).compute_ess() == pytest.approx(4)


@pytest.mark.parametrize("expected", [0.2, 0.9])
def test_pareto_k_of_pareto_weights(expected, rng):
    log_weights = 1000 + expected * rng.standard_exponential(200_000)
    log_weights[::2] = -np.inf
    assert estimate_pareto_k(log_weights) == pytest.approx(expected, abs=0.2)


def test_pareto_k_of_degenerate_weights():
    assert estimate_pareto_k(np.zeros(1000)) == 0
    assert estimate_pareto_k(-1000.0 * np.arange(1000)) == np.inf
    assert estimate_pareto_k(np.full(1000, -np.inf)) == np.inf


def test_printout_mentions_only_bad_pareto_k(tmp_path):
    case = load_case("underdetermined")
    assert "Pareto" not in str(case.build_unfolder("fbu").unfold(case.measured))

    # The transport map ignores this prior, which is 20,000 times narrower than the likelihood.
    prior = hu.VectorizedPrior(lambda truth: -0.5 * ((truth[:, 0] - 400) / 0.001) ** 2)
    result = hu.Unfolder(hu.Response.from_matrix([[1.0]]), "fbu", prior=prior).unfold([400])
    assert result.diagnostics["sampler"] == "tempered_smc"
    assert result.diagnostics["pareto_k"] > 0.7
    assert "Pareto k" in str(result)
    hu.save(result, tmp_path / "result.zip")
    assert (
        hu.load(tmp_path / "result.zip").diagnostics["pareto_k"] == result.diagnostics["pareto_k"]
    )


def test_pareto_k_survives_pickling():
    case = load_case("gauss10")
    result = case.build_unfolder("fbu").unfold(case.measured)
    restored = pickle.loads(pickle.dumps(result))
    assert restored.diagnostics["pareto_k"] == result.diagnostics["pareto_k"] < 0.7


@pytest.mark.slow
def test_pareto_k_library_is_imported_on_access():
    code = (
        "import sys, hepunfold as hu; "
        "result = hu.Unfolder(hu.Response.from_matrix([[1.0]]), 'fbu').unfold([400]); "
        "str(result); assert 'arviz_stats' not in sys.modules; "
        "result.diagnostics['pareto_k']; assert 'arviz_stats' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
