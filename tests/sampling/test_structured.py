"""Posteriors of models that eliminate the statistics of the simulation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hepunfold as hu
from hepunfold import matrices
from hepunfold.likelihood import model_builder
from hepunfold.sampling import chunks, importance, local_moves, nuisance_proposal
from hepunfold.sampling.importance import draw_weighted_sample
from hepunfold.sampling.mean_correction import correct_mean
from tests.cases.large import BandedProblem
from tests.cases.posterior import assert_moments_close, load_case, load_reference_moments
from tests.likelihood.test_elimination import build_inputs

pytestmark = pytest.mark.filterwarnings("ignore::hepunfold.UnfoldingWarning")


@pytest.fixture
def force_structure(monkeypatch):
    """Return a function that makes every model structured, and every matrix sparse."""

    def apply_patches():
        monkeypatch.setattr(model_builder, "MAX_DENSE_STAT_COUNT", -1)
        monkeypatch.setattr(matrices, "MIN_SPARSE_CELL_COUNT", 0)
        monkeypatch.setattr(matrices, "MAX_SPARSE_FILL_FRACTION", 1)

    return apply_patches


@pytest.fixture
def reject_importance_weights(monkeypatch):
    """Make `sample_posterior` treat every structured model as one whose weights collapse."""
    monkeypatch.setattr(importance, "MAX_SMC_LATENT_SIZE", 0)
    monkeypatch.setattr(importance, "PILOT_DRAW_COUNT", 0)
    monkeypatch.setattr(importance, "MIN_LARGE_EFFICIENCY", 2)
    monkeypatch.setattr(importance, "MIN_EFFICIENCY", 2)


def unfold_channels(**options):
    unfolder, data = build_inputs()
    return unfolder.replace(method="fbu", **options).unfold(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prior": "flat", "fake_model": "bin"},
    ],
)
def test_structured_posterior_equals_dense_posterior(force_structure, options):
    """Two channels have fakes, backgrounds with statistics, and an asymmetric systematic."""
    expected = unfold_channels(**options)
    force_structure()

    result = unfold_channels(**options)

    assert_moments_close(result, expected.values, expected.errors)
    assert np.all(np.abs(result.mode - expected.mode) < 0.1 * expected.errors)
    assert_allclose(list(result.pulls.values()), list(expected.pulls.values()), atol=0.07)
    for source, cov in expected.uncertainties.items():
        differences = np.sqrt(np.diag(result.uncertainties[source])) - np.sqrt(np.diag(cov))
        assert np.all(np.abs(differences) < 0.07 * expected.errors), source
    spectra = expected.samples[:20]
    assert np.ptp(result.log_prob(spectra) - expected.log_prob(spectra)) < 0.2


def test_log_prob_is_normalized(force_structure):
    """At high counts, its mean is minus the entropy of a Gaussian."""
    force_structure()
    problem = BandedProblem(12, 4, 3)

    result = problem.build_unfolder("fbu", samples=2000).unfold(problem.draw_data())

    entropy = np.linalg.slogdet(2 * np.pi * np.e * result.cov)[1] / 2
    assert result.log_prob(result.samples).mean() == pytest.approx(-entropy, abs=0.1)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_smooth_prior_matches_dense_posterior(force_structure):
    problem = BandedProblem(12, 4, 2, event_count=300, simulation_factor=100)
    expected = problem.build_unfolder("fbu", prior="smooth").unfold(problem.draw_data())
    force_structure()

    result = problem.build_unfolder("fbu", prior="smooth").unfold(problem.draw_data())

    assert_moments_close(result, expected.values, expected.errors)


def test_draws_do_not_depend_on_thread_count(force_structure, monkeypatch):
    force_structure()
    problem = BandedProblem(12, 4, 3)
    unfolder, samples = problem.build_unfolder("fbu", samples=1000), []

    for thread_count in 1, 3:
        monkeypatch.setattr(chunks, "count_blas_threads", lambda count=thread_count: count)
        samples.append(unfolder.unfold(problem.draw_data()).samples)

    assert_array_equal(*samples)


def test_unfold_many_equals_single_unfoldings(force_structure):
    force_structure()
    problem = BandedProblem(12, 4, 3)
    unfolder = problem.build_unfolder("fbu", samples=3000)
    datasets = np.array([problem.draw_data(0), 2 * problem.draw_data(1)])

    batch = unfolder.unfold_many(datasets)

    for values, errors, data in zip(batch.values, batch.errors, datasets, strict=True):
        assert_moments_close(unfolder.unfold(data), values, errors)


def test_mean_correction_removes_bias_of_total(force_structure, monkeypatch):
    force_structure()
    monkeypatch.setattr(nuisance_proposal, "correct_mean", lambda transport_map, _: transport_map)
    problem, rng = (
        BandedProblem(60, 20, event_count=300, simulation_factor=2),
        np.random.default_rng(0),
    )
    unfolder = problem.build_unfolder("fbu")
    initial_map = unfolder.estimator.build_transport_map(unfolder.read(problem.draw_data()))

    biases = []
    for transport_map in initial_map, correct_mean(initial_map, rng):
        draws = draw_weighted_sample(transport_map, 5000, rng)
        totals, weights = draws.truth.sum(1), np.exp(draws.log_weights - draws.log_weights.max())
        biases.append((totals.mean() - np.average(totals, weights=weights)) / totals.std())

    assert abs(biases[0]) > 0.1 and abs(biases[1]) < 0.05


@pytest.mark.parametrize("name", ["falling20", "background12"])
def test_local_moves_match_reference_posterior(force_structure, reject_importance_weights, name):
    force_structure()
    case = load_case(name)

    result = case.build_unfolder("fbu").unfold(case.measured)

    assert result.diagnostics["sampler"] == "local_moves"
    assert_moments_close(result, *load_reference_moments(name, "gamma"))


def test_local_moves_match_analytic_posterior(force_structure, reject_importance_weights):
    """Without migrations, the flat prior gives a gamma distribution of shape ``events + 1``."""
    force_structure()
    events = np.array([0, 0, 1, 1, 2, 3, 5, 9])
    response = hu.Response.from_matrix(0.5 * np.eye(events.size))

    result = hu.Unfolder(response, "fbu", prior="flat").unfold(events)

    assert result.diagnostics["sampler"] == "local_moves"
    assert_moments_close(result, 2 * (events + 1), 2 * np.sqrt(events + 1), 0.04, 0.04)


def test_local_moves_warn_about_correlated_bins(
    force_structure, reject_importance_weights, monkeypatch
):
    force_structure()
    monkeypatch.setattr(importance, "MIN_BOUNDED_YIELD_COUNT", 1000)
    monkeypatch.setattr(local_moves, "MAX_SWEEP_COUNT", 3)
    case = load_case("ill40")

    with pytest.warns(hu.UnfoldingWarning, match="The posterior is approximate"):
        case.build_unfolder("fbu", samples=1000).unfold(case.measured)


def test_local_moves_warn_about_asymmetric_systematic(force_structure, reject_importance_weights):
    force_structure()

    with pytest.warns(hu.UnfoldingWarning, match="a systematic is not Gaussian"):
        unfold_channels(samples=1000)


@pytest.mark.slow
def test_large_posterior_matches_profile_at_high_counts():
    problem = BandedProblem(360, 120, 60)
    systematics = list(problem.generate_systematics(constrain=True))
    unfolder = hu.Unfolder(problem.build_response(), "profile", systematics=systematics)
    expected = unfolder.unfold(problem.draw_data())

    result = unfolder.replace(method="fbu").unfold(problem.draw_data())

    assert result.diagnostics["efficiency"] > 0.9
    assert_moments_close(result, expected.values, expected.errors)
