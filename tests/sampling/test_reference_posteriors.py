"""FBU against independent samplers and closed forms."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import hepunfold as hu
from tests.cases.posterior import (
    GENERATED_CASES,
    STORED_CASES,
    assert_moments_close,
    load_case,
    load_reference_moments,
)


@pytest.mark.parametrize("prior", ["flat", "wide", "gamma"])
@pytest.mark.parametrize("name", STORED_CASES)
def test_fbu_matches_reference_moments_for_several_seeds(name, prior):
    case = load_case(name)
    for seed in range(10 if prior == "gamma" else 3):
        result = case.build_unfolder("fbu", prior=prior, seed=seed).unfold(case.measured)
        assert_moments_close(result, *load_reference_moments(name, prior))


@pytest.mark.parametrize("name", GENERATED_CASES)
def test_fbu_matches_reference_moments_of_generated_cases(name):
    case = load_case(name)
    result = case.build_unfolder("fbu").unfold(case.measured)
    assert_moments_close(result, *load_reference_moments(name, "gamma"))


@pytest.mark.parametrize("name", STORED_CASES)
def test_fbu_matches_reference_quantiles_correlations_and_total(name):
    case = load_case(name)
    reference = case.reference
    # The outer quantiles need more samples than the means do.
    result = case.build_unfolder("fbu", prior="flat", samples=40_000).unfold(case.measured)
    quantiles = np.quantile(result.samples, reference["levels"], axis=0)
    assert np.abs((quantiles - reference["quantiles"]) / reference["std"]).max() < 0.2
    assert np.abs(result.correlation - reference["correlation"]).max() < 0.06
    # The stored chains of systematics12 are 3% narrower than 200,000 draws of benchmarks.nuts.
    expected_total_std = 18_140 if name == "systematics12" else reference["total_std"]
    assert np.sqrt(result.cov.sum()) == pytest.approx(expected_total_std, rel=0.04)


def test_fbu_reports_degeneracy_that_ibu_data_errors_omit():
    case = load_case("degenerate")
    result = case.build_unfolder("fbu").unfold(case.measured)
    totals = result.samples.sum(1)
    assert stats.kstest(result.samples[:, 0] / totals, "uniform").statistic < 0.02
    assert totals.std() == pytest.approx(np.sqrt(case.measured.sum()), rel=0.03)
    assert result.diagnostics["prior_dominated"] == [0, 1]
    assert 'prior="smooth"' in str(result)
    ibu_result = case.build_unfolder("ibu").unfold(case.measured)
    assert ibu_result.uncertainties["data"].max() ** 0.5 < 0.01 * result.errors.min()
    assert ibu_result.errors.min() > 0.5 * result.errors.max()


@pytest.mark.parametrize("prior", ["flat", "wide"])
def test_diagonal_response_gives_gamma_posteriors(prior):
    counts, efficiency = np.array([0, 1, 3, 40, 5000]), np.array([0.5, 0.9, 0.2, 1.0, 0.7])
    response = hu.Response.from_matrix(np.diag(efficiency), truth=[4, 4, 4, 40, 7000])
    scaled_simulation = response.truth.values() * counts.sum() / response.measured.values().sum()
    rate = efficiency + (prior == "wide") / np.maximum(counts / efficiency, scaled_simulation)
    expected = stats.gamma(counts + 1, scale=1 / rate)

    result = hu.Unfolder(response, "fbu", prior=prior, samples=40_000).unfold(counts)

    assert_moments_close(result, expected.mean(), expected.std(), mean_sigmas=0.03, std_rtol=0.03)
    assert result.mode == pytest.approx(counts / rate, abs=1e-3)
    assert expected.cdf(result.interval(0.9)[1]) == pytest.approx(0.95, abs=0.006)
    spectra = result.samples[:5]
    assert result.log_prob(spectra) == pytest.approx(expected.logpdf(spectra).sum(1), abs=0.02)
    assert result.log_prob([-1, 1, 1, 1, 1]) == -np.inf


def test_mode_equals_maximum_likelihood_estimate_under_flat_prior():
    case = load_case("falling20")
    expected = case.simulated.copy()
    for _ in range(20_000):  # expectation maximization
        expected *= case.measured / (case.matrix @ expected) @ case.matrix / case.matrix.sum(0)
    result = case.build_unfolder("fbu", prior="flat").unfold(case.measured)
    assert np.abs((result.mode - expected) / result.errors).max() < 0.01


def test_fbu_does_not_import_tensorflow():
    code = (
        "import sys, hepunfold as hu;"
        "hu.Unfolder(hu.Response.from_matrix([[1.0]]), 'fbu').unfold([5]);"
        "sys.exit('tensorflow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
