import numpy as np
import pytest

import hepunfold as hu
from hepunfold.sampling.importance import sample_posterior
from hepunfold.sampling.sample import PosteriorSample
from hepunfold.sampling.smc import PARTICLE_COUNT, has_moment_drift, run_smc
from tests.cases.posterior import assert_moments_close, load_case, load_reference_moments


@pytest.mark.parametrize(
    ("case_name", "prior"),
    [
        ("falling20", "flat"),
        ("ill40", "flat"),
        ("systematics12", "flat"),
        ("background12", "gamma"),
    ],
)
def test_run_smc_matches_reference_moments_and_importance_sampling_evidence(case_name, prior):
    transport_map, rng = load_case(case_name).build_transport_map(prior), np.random.default_rng(0)
    expected_mean, expected_std = load_reference_moments(case_name, prior)

    sample, _, log_evidence = run_smc(transport_map, 10_000, rng)

    assert np.abs((sample.truth.mean(0) - expected_mean) / expected_std).max() < 0.1
    assert sample.truth.std(0) == pytest.approx(expected_std, rel=0.07)
    assert sample.truth.min() >= 0
    _, importance_statistics = sample_posterior(transport_map, 10_000, rng)
    assert not importance_statistics.used_smc
    assert log_evidence == pytest.approx(importance_statistics.log_evidence, abs=0.2)


def test_run_smc_ess_predicts_variance_between_seeds():
    transport_map = load_case("underdetermined").build_transport_map("wide")
    runs = [run_smc(transport_map, 2000, np.random.default_rng(seed)) for seed in range(10)]
    predicted_variance = np.mean([sample.truth.var(0) / ess for sample, ess, _ in runs], 0)
    observed_variance = np.var([sample.truth.mean(0) for sample, _, _ in runs], 0, ddof=1)
    assert 0.5 < np.mean(observed_variance / predicted_variance) < 1.4


def test_unfold_falls_back_to_smc_for_degenerate_weights():
    # This prior is 100 times narrower than the likelihood, and the transport map ignores it.
    prior = hu.VectorizedPrior(lambda truth: -0.5 * ((truth[:, 0] - 400) / 0.2) ** 2)
    result = hu.Unfolder(hu.Response.from_matrix([[1.0]]), "fbu", prior=prior).unfold([400])
    assert result.diagnostics["mended"]
    assert_moments_close(result, 400, 0.2)
    assert result.log_prob([400]) == pytest.approx(-np.log(0.2 * np.sqrt(2 * np.pi)), abs=0.2)


def test_has_moment_drift_detects_ten_percent_change_of_width():
    def draw_state(seed, std):
        truth = std * np.random.default_rng(seed).normal(size=(PARTICLE_COUNT, 50))
        return PosteriorSample(
            truth,
            np.empty((PARTICLE_COUNT, 0)),
            np.zeros(PARTICLE_COUNT),
            np.arange(PARTICLE_COUNT),
        )

    assert not has_moment_drift(draw_state(0, std=1), draw_state(1, std=1))
    assert has_moment_drift(draw_state(0, std=1), draw_state(1, std=1.1))
