"""The analytic derivatives of the log posterior, against central differences."""

import numpy as np
import pytest

import hepunfold as hu
from tests.cases.coverage import build_case
from tests.cases.profile import maximize_likelihood

STEP = 1e-5


@pytest.fixture(scope="module")
def posterior():
    response, options, _, data = build_case("systematics")
    unfolder = hu.Unfolder(response, "profile", tau=1e-12, **options)
    return maximize_likelihood(unfolder, data).posterior


@pytest.fixture(scope="module")
def point(posterior):
    """A point with nuisance parameters both inside and outside of -1 to 1."""
    parameters = posterior.parameters
    point = np.random.default_rng(0).normal(size=parameters.size)
    point[parameters.yield_slice] = 1.1
    point[parameters.names.index("cross section")] = -2.5
    return point


def evaluate_neighbors(posterior, point):
    """Return the evaluations one step above and one step below `point` in each parameter."""
    steps = STEP * np.eye(point.size)
    return posterior.evaluate(point + steps), posterior.evaluate(point - steps)


def test_gradient_matches_central_differences(posterior, point):
    above, below = evaluate_neighbors(posterior, point)
    expected_gradient = (above.log_density - below.log_density) / (2 * STEP)

    gradient = posterior.evaluate(point[None]).compute_gradient()[0]

    np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-5, atol=1e-5)


def test_jacobian_matches_central_differences(posterior, point):
    above, below = evaluate_neighbors(posterior, point)
    expected_jacobian = (above.expected - below.expected).T / (2 * STEP)

    jacobian = posterior.evaluate(point[None]).jacobian[0]

    np.testing.assert_allclose(jacobian, expected_jacobian, rtol=1e-5, atol=1e-5)


def test_propagated_steps_match_central_differences(posterior, point):
    above, below = evaluate_neighbors(posterior, point)
    expected_changes = (above.parameter_values - below.parameter_values) / (2 * STEP)

    changes = posterior.evaluate(point[None]).propagate_steps(np.eye(point.size))

    np.testing.assert_allclose(changes, expected_changes, rtol=1e-5, atol=1e-5)
