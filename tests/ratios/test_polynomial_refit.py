"""The refit of a Gaussian's width, from the exact factor and an inaccurate function of theta."""

import numpy as np
import pytest

from hepunfold.ratios.events import Sample
from hepunfold.ratios.polynomial_refit import PolynomialRefit

EVENT_COUNT = 100_000
WIDTHS = np.array([[0.7], [1.0], [1.4]])


def predict_factors(x):
    return np.hstack([np.ones_like(x), x**2])[None]


def predict_inaccurate_basis(width):
    distorted = width + 0.05 * np.sin(10 * width)
    return np.hstack([-np.log(distorted), -0.5 / distorted**2]).T[None]


def draw_unweighted(rng):
    width = rng.uniform(0.6, 1.6, (EVENT_COUNT, 1))
    return Sample(rng.normal(0, width), np.ones(EVENT_COUNT)), width


def draw_with_signed_weights(rng):
    sample, width = draw_unweighted(rng)
    return sample._replace(weights=rng.choice([1.0] * 9 + [-1.0], EVENT_COUNT)), width


def draw_with_importance_weights(rng):
    width = rng.uniform(0.6, 1.6, (EVENT_COUNT, 1))
    x = rng.normal(0, 2, (EVENT_COUNT, 1))
    return Sample(x, (np.exp(x**2 / 8 - (x / width) ** 2 / 2) / width)[:, 0]), width


def draw_on_grid(rng):
    width = rng.choice(np.linspace(0.6, 1.6, 5), (EVENT_COUNT, 1))
    return Sample(rng.normal(0, width), np.ones(EVENT_COUNT)), width


@pytest.mark.parametrize(
    "draw", [draw_unweighted, draw_with_signed_weights, draw_with_importance_weights, draw_on_grid]
)
def test_refit_recovers_natural_parameter(draw, rng):
    refit, _ = PolynomialRefit.fit(predict_factors, predict_inaccurate_basis, *draw(rng))
    factors = refit.project_factors(predict_factors(np.array([[0.0], [1.0]])))[0]
    slopes = (factors[1] - factors[0]) @ refit.evaluate_basis(WIDTHS)
    # The statistical error is up to 2.5%, and that of the initial basis up to 30%.
    np.testing.assert_allclose(np.diff(slopes), np.diff(-0.5 / WIDTHS[:, 0] ** 2), rtol=0.08)

    leverages = [refit.compute_leverages(width, np.eye(1))[0] for width in WIDTHS]
    assert 1 < EVENT_COUNT * min(leverages) < EVENT_COUNT * max(leverages) < 20


def test_refit_is_rejected_for_oscillating_dependence(rng):
    theta = rng.uniform(-15, 15, (5000, 1))
    sample = Sample(rng.normal(np.sin(theta)), np.ones(len(theta)))
    refit = PolynomialRefit.fit(
        lambda x: np.hstack([np.ones_like(x), x])[None],
        lambda theta: np.hstack([-(np.sin(theta) ** 2) / 2, np.sin(theta)]).T[None],
        sample,
        theta,
    )
    assert refit is None
