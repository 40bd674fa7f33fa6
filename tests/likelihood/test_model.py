"""The factors of systematics and of the simulation's statistics multiply."""

import numpy as np
import pytest

import hepunfold as hu
from tests.cases.coverage import build_histogram
from tests.cases.interpolation import interpolate_factor
from tests.cases.profile import maximize_likelihood
from tests.cases.toy_problems import (
    assert_not_inflated,
    build_matrix,
    build_unfolder,
    draw_response,
)

pytestmark = pytest.mark.filterwarnings("ignore::hepunfold.UnfoldingWarning")

TRUTH, TOP, FAKE = np.array([400.0, 200, 100]), np.array([30.5, 20, 0]), np.array([5.5, 0.01, 9])


def build_model(systematics):
    """Return the model of a response with the efficiency 0.5 and no migrations."""
    unfolder = hu.Unfolder(
        hu.Response.from_matrix(np.eye(3) / 2),
        "profile",
        background={"top": TOP, "fake": FAKE},
        systematics=systematics,
    )
    return maximize_likelihood(unfolder, np.rint(TRUTH / 2 + TOP + FAKE)).posterior.model


def test_luminosity_is_not_pulled(rng):
    """A signal normalization that the data cannot measure keeps its prior of 0 +- 1."""
    truth, matrix = np.full(10, 10_000.0), build_matrix(10, 150, 0.3)
    systematics = [hu.Systematic("luminosity", scale=0.05)]
    unfolder = build_unfolder(draw_response(rng, matrix, truth), "profile", systematics=systematics)
    result = unfolder.unfold(rng.poisson(matrix @ truth))
    pull, constraint = result.pulls["luminosity"]
    ratio = result.values.sum() / truth.sum()
    assert abs(pull) <= 0.3, f"pull {pull:+.2f}, total / truth {ratio:.3f}"
    assert abs(ratio - 1) <= 0.03, f"total / truth {ratio:.3f}"
    assert abs(constraint - 1) <= 0.1, f"constraint {constraint:.2f}"
    assert_not_inflated([result.cov.sum() ** 0.5], 0.05 * truth.sum())


@pytest.mark.parametrize("method", ["profile", "fbu"])
@pytest.mark.parametrize("uncertainty", [0.02, 0.3])
def test_luminosity_is_not_pulled_with_simulated_background(rng, method, uncertainty):
    truth, matrix = np.full(5, 10_000.0), build_matrix(5, 60, 0.3)
    unfolder = build_unfolder(
        draw_response(rng, matrix, truth),
        method,
        background=build_histogram(2.0 * rng.poisson(100, 60), 2),
        systematics=[hu.Systematic("luminosity", scale=uncertainty)],
    )
    result = unfolder.unfold(rng.poisson(matrix @ truth + 200))
    assert result.pulls["luminosity"] == pytest.approx((0, 1), abs=0.12)


@pytest.mark.parametrize("method", ["profile", "fbu"])
@pytest.mark.parametrize("scale", [{"top": 0.2}, {"top": 0.4}, {"top": 0.1, "signal": 0.1}])
def test_unmeasurable_background_rate_is_not_pulled(rng, method, scale):
    truth, matrix = np.linspace(5000, 1000, 40), build_matrix(40, 40, 0.4)
    background = matrix @ truth / (10 * max(scale.values()))
    unfolder = hu.Unfolder(
        hu.Response.from_matrix(matrix, truth=truth),
        method,
        background={"top": background},
        systematics=[hu.Systematic("rate", scale=scale)],
    )
    result = unfolder.unfold(rng.poisson(matrix @ truth + background))
    assert result.pulls["rate"] == pytest.approx((0, 1), abs=0.12)


def test_factors_multiply_within_sample_and_samples_add(rng):
    model = build_model(
        [
            hu.Systematic("lumi", scale={"signal": 0.1, "top": 0.1}),
            hu.Systematic("efficiency", response=(0.6 * np.eye(3), 0.45 * np.eye(3))),
            hu.Systematic("rate", scale={"top": 0.4, "fake": 0.2}),
        ]
    )
    theta = np.vstack([rng.normal(size=(20, 3)), np.eye(3), -np.eye(3)])
    lumi, efficiency, top, fake = (
        interpolate_factor(theta[:, index], up, down)[:, None]
        for index, up, down in [(0, 1.1, 0.9), (1, 1.2, 0.9), (2, 1.4, 0.6), (2, 1.2, 0.8)]
    )
    expected = lumi * efficiency * TRUTH / 2 + lumi * top * TOP + fake * FAKE
    np.testing.assert_allclose(model.compute_expected(theta, TRUTH), expected, rtol=1e-6)


def test_background_variation_of_empty_bin_is_added():
    top, fake = np.array([33.5, 18, 4]), np.array([5.5, 2, 9])
    model = build_model([hu.Systematic("shape", background={"top": top, "fake": fake})])
    np.testing.assert_allclose(model.compute_background(np.ones(1)), top + fake)
    assert np.all(model.compute_background(np.full(1, 3.0)) < 4 * (top + fake))


def test_variation_that_empties_bin_keeps_positive_moderate_factor():
    model = build_model([hu.Systematic("cut", response=np.diag([0.5, 0.4, 0]))])
    factors = model.compute_signal_factors(np.array([[1.0], [-1.0]]))
    np.testing.assert_allclose(factors, [[1, 0.8, 0.1], [1, 1.25, 2]])


def test_gradient_of_background_terms_matches_central_differences(rng):
    model = build_model(
        [
            hu.Systematic("shape", background={"top": (TOP + 4, TOP * 0.9)}),
            hu.Systematic("rate", scale={"top": 0.4, "fake": 0.2}),
        ]
    )
    theta, steps, weights = np.array([0.4, -0.7]), 1e-6 * np.eye(2), rng.normal(size=3)
    changes = model.compute_background(theta + steps) - model.compute_background(theta - steps)
    expected = changes.T / 2e-6
    assert model.compute_jacobian(theta, TRUTH)[:, :2] == pytest.approx(expected, rel=1e-6)
    product = model.compute_vjp(theta, TRUTH, np.ones(3), weights)
    assert product[:2] == pytest.approx(weights @ expected, rel=1e-6)
