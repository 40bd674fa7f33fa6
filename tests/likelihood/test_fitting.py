"""The solvers, and the fit that combines them."""

from dataclasses import replace

import numpy as np
import pytest

import hepunfold as hu
from hepunfold.likelihood.fitting import fit_dataset
from hepunfold.likelihood.interior_point import run_interior_point
from hepunfold.likelihood.newton import INNER_ITERATIONS, run_fixed_hessian_newton
from hepunfold.likelihood.newton_step import LinearConstraint
from tests.cases.profile import (
    EXPECTED_COUNTS,
    build_inconsistent_problem,
    build_scalable_problem,
    build_unfolder_with_systematics,
    draw_counts,
    maximize_likelihood,
)


@pytest.fixture(scope="module")
def fit():
    return maximize_likelihood(build_unfolder_with_systematics(), draw_counts(EXPECTED_COUNTS))


def test_fixed_hessian_newton_matches_interior_point_with_many_systematics():
    arguments, data = build_scalable_problem((12,), 1e6, systematic_count=250)
    fit = maximize_likelihood(hu.Unfolder(method="profile", **arguments), data)
    posterior, errors = fit.posterior, fit.approximation.errors
    unit_weights = np.diag(1 / errors)[posterior.parameters.yield_slice]
    weights = np.concatenate([-unit_weights, unit_weights])
    one_sigma_limits = LinearConstraint(
        weights, np.full(len(weights), np.inf), fit.evaluation.log_density[0] - 0.5
    )
    starts = np.tile(fit.point, (len(weights), 1))
    reference_points, reference_converged = run_interior_point(posterior, starts, one_sigma_limits)

    points, converged = run_fixed_hessian_newton(
        posterior, starts, fit.reduced_cov, one_sigma_limits, inner_iteration_count=INNER_ITERATIONS
    )

    assert converged.all()
    assert reference_converged.all()
    limits = one_sigma_limits.evaluate(posterior.evaluate(points))
    reference_limits = one_sigma_limits.evaluate(posterior.evaluate(reference_points))
    assert np.abs(limits - reference_limits).max() < 2e-3


@pytest.mark.parametrize("is_conservative", [False, True])
def test_interior_point_converges_to_maximum(fit, is_conservative):
    posterior = fit.posterior

    points, converged = run_interior_point(
        posterior, posterior.initial_point[None], is_conservative=is_conservative
    )

    assert converged.all()
    np.testing.assert_allclose(posterior.evaluate(points).truth, fit.evaluation.truth, rtol=1e-5)


def test_fit_retries_after_interior_point_failure():
    fit = maximize_likelihood(*build_inconsistent_problem(seed=56))

    _, converged = run_interior_point(fit.posterior, fit.posterior.initial_point[None])
    assert not converged[0], "the first attempt converged, so the fit was not retried"
    whitened_gradient = fit.reduced_covariance_factor @ fit.evaluation.compute_gradient()[0]
    assert np.linalg.norm(whitened_gradient) < 0.02


@pytest.mark.parametrize(
    "prior_fields",
    [
        pytest.param({"linear_coefficients": np.full(10, np.nan)}, id="Newton steps fail"),
        pytest.param({"log_normalization": np.nan}, id="undefined maximum"),
    ],
)
def test_undefined_log_posterior_raises_fit_error(fit, prior_fields):
    posterior = replace(fit.posterior, prior=replace(fit.posterior.prior, **prior_fields))

    with pytest.raises(hu.FitError, match="no maximum in 3 attempts"):
        fit_dataset(posterior, fit.data_variances)
