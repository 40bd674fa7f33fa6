"""The Minuit backend: that iminuit computes the results, and that it agrees with Newton's."""

import logging

import numpy as np
import pytest
from iminuit import Minuit
from numpy.testing import assert_allclose, assert_array_equal

import hepunfold as hu
from hepunfold.likelihood import minuit_profile, model_builder
from tests.cases.coverage import build_migration_matrix, build_response
from tests.cases.profile import (
    BACKGROUND,
    EXPECTED_COUNTS,
    MATRIX,
    TRUTH,
    build_scalable_problem,
    build_unfolder,
    build_unfolder_with_systematics,
    draw_counts,
    maximize_likelihood,
)

DATA = draw_counts(EXPECTED_COUNTS)
SMALL_MATRIX = np.array([[0.7, 0.2, 0], [0.2, 0.6, 0.2], [0, 0.1, 0.6], [0, 0, 0.1]])
SMALL_DATA = np.array([120.0, 90, 31, 6])
LUMINOSITY = hu.Systematic("lumi", scale=0.05)


def build_simulated_unfolder(**options):
    """Return a small unfolder with simulation statistics and a background."""
    response = build_response(SMALL_MATRIX, np.array([150, 90, 40]), 0.2)
    return hu.Unfolder(response, "profile", background={"top": [9, 7, 5, 3]}, **options)


def build_channel_problem():
    response = hu.Response.from_matrix(SMALL_MATRIX)
    background = {"signal": {"top": [9, 7, 5, 3]}, "sideband": {"top": [40, 60]}}
    unfolder = hu.Unfolder(
        {"signal": response, "sideband": None}, "profile", background=background, free_rates=["top"]
    )
    return unfolder, {"signal": SMALL_DATA, "sideband": [55, 70]}


def build_sparse_problem():
    matrix, truth = build_migration_matrix(0.6), 30 * np.exp(-np.arange(10) / 2.5)
    return build_unfolder(matrix), draw_counts(matrix @ truth, seed=3)


PROBLEMS = {
    "simulation statistics": lambda: (build_simulated_unfolder(), SMALL_DATA),
    "penalty": lambda: (build_simulated_unfolder(tau=1e-3, systematics=[LUMINOSITY]), SMALL_DATA),
    "propagated": lambda: (
        build_simulated_unfolder(systematics=[hu.Systematic("lumi", scale=0.1, constrain=False)]),
        SMALL_DATA,
    ),
    "free rate": build_channel_problem,
    "bounds": build_sparse_problem,
}


@pytest.fixture
def replacement_log(caplog):
    """Record the messages about points that Newton's method gave in place of Minuit."""
    caplog.set_level(logging.INFO, minuit_profile.__name__)
    return lambda: [
        text for name, _, text in caplog.record_tuples if name == minuit_profile.__name__
    ]


@pytest.mark.parametrize(
    ("method", "compute"),
    [
        ("migrad", lambda result: result.minuit),
        ("minos", lambda result: result.interval()),
        ("minos", lambda result: result.rebin(3).interval()),
        ("minos", lambda result: result.normalized().interval()),
        ("mnprofile", lambda result: result.scan(0)),
        ("mncontour", lambda result: result.contour(0, 1)),
    ],
)
def test_result_needs_minuit(monkeypatch, method, compute):
    def raise_error(*arguments, **options):
        raise NotImplementedError(method)

    result = build_simulated_unfolder().unfold(10 * SMALL_DATA)
    monkeypatch.setattr(Minuit, method, raise_error)

    with pytest.raises(NotImplementedError, match=method):
        compute(result)


def test_interval_is_that_of_the_minuit_object():
    result = build_unfolder_with_systematics().unfold(DATA)
    limits, minuit = result.interval(), result.minuit

    names = [f"truth_{index}" for index in range(TRUTH.size)]
    assert minuit.parameters == (*names, "lumi", "slope", "rate")
    assert minuit.valid
    assert minuit.accurate
    assert minuit.fval == pytest.approx(result.diagnostics["chi2"], abs=1e-4)
    assert_allclose(minuit.values[names], result.values, rtol=1e-5)
    assert_allclose(minuit.errors[names], result.errors, rtol=1e-3)
    assert (minuit.values["rate"], minuit.errors["rate"]) == pytest.approx(
        result.pulls["rate"], abs=1e-3
    )
    errors = [minuit.merrors[name] for name in names]
    assert_array_equal(limits, np.transpose([[e.min + e.lower, e.min + e.upper] for e in errors]))


def test_modifying_minuit_does_not_change_the_result():
    unfolder = build_simulated_unfolder(systematics=[hu.Systematic("lumi", scale=0.3)])
    result = unfolder.unfold(SMALL_DATA)

    refitted = result.minuit.fixto("lumi", 1).migrad().hesse()

    assert refitted.values["truth_0"] == pytest.approx(result.values[0] / 1.3, rel=1e-3)
    assert refitted.errors["truth_0"] < result.errors[0] / 2
    assert_array_equal(result.interval(), unfolder.unfold(SMALL_DATA).interval())


def test_minuit_shows_a_free_rate_as_its_factor():
    unfolder, data = build_channel_problem()
    result = unfolder.unfold(data)
    name = result.minuit.parameters[-1]

    assert "top" in name
    fitted = result.minuit.values[name], result.minuit.errors[name]
    assert fitted == pytest.approx(result.rates["top"], rel=1e-3)


@pytest.mark.parametrize("name", PROBLEMS)
def test_backends_agree(name, replacement_log):
    unfolder, data = PROBLEMS[name]()
    result, reference = (
        unfolder.unfold(data),
        unfolder.replace(interval_backend="newton").unfold(data),
    )

    assert result.diagnostics["interval_backend"] == "minuit"
    assert reference.diagnostics["interval_backend"] == "newton"
    assert_allclose(result.interval(0.9), reference.interval(0.9), atol=3e-3 * result.errors.max())
    assert_allclose(result.scan(1, points=5), reference.scan(1, points=5), atol=2e-3)
    assert name == "bounds" or not replacement_log()


def test_eliminated_statistics_are_profiled_in_the_cost(monkeypatch, replacement_log):
    monkeypatch.setattr(model_builder, "MAX_DENSE_STAT_COUNT", -1)
    unfolder = build_simulated_unfolder(systematics=[LUMINOSITY])
    result = unfolder.unfold(SMALL_DATA)

    reference = unfolder.replace(interval_backend="newton").unfold(SMALL_DATA)
    assert maximize_likelihood(unfolder, SMALL_DATA).posterior.parameters.eliminated_count
    assert_allclose(result.interval(), reference.interval(), rtol=2e-4)
    assert_allclose(result.minuit.errors[:3], result.errors, rtol=1e-3)
    assert not replacement_log()


def test_contour_follows_a_bound(replacement_log):
    matrix, data = np.array([[0.8, 0.2], [0.2, 0.8]]), np.array([20.0, 3.0])
    result = build_unfolder(matrix).unfold(data)

    curve = result.contour(0, 1, 0.9, points=30)

    expected = np.vstack([result.values, curve]) @ matrix.T
    costs = 2 * (expected - data * np.log(expected)).sum(1)
    is_on_bound = curve[:, 1] == 0
    assert result.diagnostics["at_bound"] == [1]
    assert 0 < is_on_bound.sum() < 20
    assert_allclose((costs[1:] - costs[0])[~is_on_bound], -2 * np.log(0.1), atol=0.01)
    assert not replacement_log()


def test_systematics_beyond_the_limit_are_profiled_in_the_cost(monkeypatch, replacement_log):
    unfolder = build_simulated_unfolder(systematics=[LUMINOSITY])
    reference = unfolder.replace(interval_backend="newton").unfold(SMALL_DATA)
    monkeypatch.setattr(minuit_profile, "MAX_PARAMETERS_WITH_SYSTEMATICS", 3)
    result = unfolder.unfold(SMALL_DATA)

    assert "lumi" not in result.minuit.parameters
    assert_allclose(result.interval(), reference.interval(), rtol=1e-4)
    assert_allclose(result.scan("lumi", points=3), reference.scan("lumi", points=3), atol=2e-3)
    assert not replacement_log()


def test_newton_replaces_a_narrow_minos_interval(monkeypatch, replacement_log):
    unfolder = build_unfolder(SMALL_MATRIX)
    expected_limits = unfolder.unfold(SMALL_DATA).interval()
    find_limits = minuit_profile.find_minos_limits
    monkeypatch.setattr(
        minuit_profile,
        "find_minos_limits",
        lambda minuit, indices, _: find_limits(minuit, indices, 0.9),
    )

    assert_allclose(unfolder.unfold(SMALL_DATA).interval(), expected_limits, rtol=1e-4)
    assert "6 of 6" in replacement_log()[0]


@pytest.mark.parametrize(
    ("shape", "backend"), [((50,), "minuit"), ((8, 8), "minuit"), ((65,), "newton")]
)
def test_default_backend_depends_on_the_size(shape, backend):
    inputs, data = build_scalable_problem(shape, 1e5)

    assert (
        hu.Unfolder(method="profile", **inputs).unfold(data).diagnostics["interval_backend"]
        == backend
    )


def test_newton_serves_a_fit_too_ill_conditioned_for_minuit():
    unfolder = build_unfolder(MATRIX, background=1e6 * BACKGROUND, systematics=[LUMINOSITY])

    assert unfolder.unfold(1e6 * EXPECTED_COUNTS).diagnostics["interval_backend"] == "newton"


def test_newton_serves_sums_of_bins_near_zero():
    unfolder, data = build_sparse_problem()

    assert unfolder.unfold(data).rebin(2).diagnostics["interval_backend"] == "newton"
    assert unfolder.unfold(data).density().diagnostics["interval_backend"] == "minuit"


def test_invalid_requests_raise(monkeypatch):
    with pytest.raises(hu.InputError, match="interval_backend"):
        build_unfolder(MATRIX, interval_backend="minos")
    result = build_unfolder(SMALL_MATRIX).unfold(SMALL_DATA)
    assert not hasattr(result.rebin(3), "minuit")
    monkeypatch.setattr(minuit_profile, "MAX_YIELD_COUNT", 2)
    with pytest.raises(hu.InputError, match="limited to 2 truth bins"):
        result.interval()
