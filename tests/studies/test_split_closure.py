import numpy as np
import pytest
from scipy import stats

import hepunfold as hu
from hepunfold import studies
from hepunfold.response import MigrationCounts
from hepunfold.studies.split_closure import split_counts
from tests.cases.reports import (
    FINE_PT_AXIS,
    simulate_data,
    simulate_response,
)

RESPONSE = simulate_response(1)
DATA = simulate_data(2, slope=35)


def test_split_counts_gives_integer_halves_that_sum_to_input():
    first, second = split_counts(RESPONSE.simulation, np.random.default_rng(0))
    assert np.array_equal(first.sumw, first.sumw.round())
    assert np.array_equal(first.sumw, first.sumw2)
    assert (first + second).is_close(RESPONSE.simulation)


@pytest.mark.parametrize("weights", [[1.0], [1, 1, 1], [0.3, 2, 1.1, 5], [1, -1], [-2, -1, 0.5]])
@pytest.mark.parametrize("unit", [1, 1e-38])
def test_split_counts_has_variance_of_random_assignment(weights, unit):
    sumw, sumw2 = np.sum(weights) * unit, np.sum(np.square(weights)) * unit**2
    cells = MigrationCounts.from_components(np.full((200, 200), sumw), np.full((200, 200), sumw2))
    first, second = split_counts(cells, np.random.default_rng(0))
    assert (first.counts.mean() - sumw / 2) / np.sqrt(sumw2) == pytest.approx(0, abs=0.01)
    assert first.counts.var() / sumw2 == pytest.approx(0.25, rel=0.03)
    assert (first.count_variances + second.count_variances) / sumw2 == pytest.approx(1)


@pytest.mark.parametrize("method", ["ibu", "fbu"])
def test_closure_fails_for_sample_with_other_energy_scale(method):
    unfolder = hu.Unfolder(RESPONSE, method)
    assert studies.closure(unfolder, sample=simulate_response(7)).passed
    assert studies.closure(unfolder, sample=simulate_response(7, scale=1.08)).p_value < 1e-6


def test_closure_fails_for_flat_prior_and_depends_on_seed():
    unfolder = hu.Unfolder(RESPONSE, "ibu")
    assert not studies.closure(unfolder.replace(prior="flat", iterations=1)).passed
    chi2 = [studies.closure(unfolder, seed=seed).chi2 for seed in (None, 0, 1)]
    assert chi2[0] == chi2[1] != chi2[2]


def run_closure_with_channels(seed):
    responses = {
        "e": simulate_response(seed, 20_000),
        "mu": 3 * simulate_response(seed + 500, 60_000, measured=FINE_PT_AXIS),
    }
    background = np.full(8, 300.0)
    data = {
        "e": simulate_data(seed + 1000).values() + background,
        "mu": simulate_data(seed + 1500, measured=FINE_PT_AXIS),
    }
    unfolder = hu.Unfolder(responses, "ibu", background={"e": background}, seed=seed)
    return studies.closure(unfolder, data)


def run_closure_with_correlated_data(seed):
    sigma = np.sqrt(DATA.values())
    cov = np.diag(sigma**2) + np.outer(sigma, sigma)
    return studies.closure(
        hu.Unfolder(simulate_response(seed, 50_000), "ibu", seed=seed), DATA, cov=cov
    )


def run_closure_with_small_sample(seed):
    unfolder = hu.Unfolder(simulate_response(seed, 50_000), "ibu", seed=seed)
    return studies.closure(unfolder, DATA, sample=simulate_response(seed + 500, 5000))


@pytest.mark.slow
@pytest.mark.parametrize(
    "run_closure",
    [run_closure_with_channels, run_closure_with_correlated_data, run_closure_with_small_sample],
)
@pytest.mark.exhaustive
def test_closure_p_values_are_uniform_for_nonstandard_inputs(run_closure):
    assert (
        stats.kstest([run_closure(seed).p_value for seed in range(300)], "uniform").pvalue > 0.001
    )
