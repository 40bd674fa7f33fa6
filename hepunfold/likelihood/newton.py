"""Newton's method with a fixed Hessian (the chord method), for many points at once.

Near a Gaussian maximum one inverse Hessian is accurate enough for all points, so an iteration costs
a few matrix products. Points that do not converge fall back on the interior-point method.
"""

from functools import partial

import numpy as np

from hepunfold.likelihood.elimination import InverseHessian
from hepunfold.likelihood.interior_point import run_interior_point
from hepunfold.likelihood.log_posterior import LogPosterior
from hepunfold.likelihood.newton_step import (
    PROFILE_CHANGE_TOLERANCE,
    LinearConstraint,
    compute_newton_step,
)
from hepunfold.likelihood.parameters import ParameterSet
from hepunfold.likelihood.secant_updates import SecantUpdates
from hepunfold.linalg import split_rows
from hepunfold.typing import Array, BoolArray

MAX_ITERATIONS = 40  # slower convergence than this is cheaper with a Hessian for each point
WARMUP_ITERATIONS = 4  # after these, a point whose decrement does not fall is diverging
# The squared Newton decrement at convergence: 1e-6 sigma for a maximum, 1e-4 sigma on a profile.
DECREMENT_TOLERANCE = 1e-12
CONSTRAINED_DECREMENT_TOLERANCE = 1e-8
POINT_ARRAY_COUNT = 4  # a batch of points is sized as if it had this many arrays in one chunk
INNER_ITERATIONS = 2  # steps of the yields alone after each full step, in the second attempt


def maximize_log_posterior(
    posterior: LogPosterior,
    starts: Array,
    cov: InverseHessian,
    interior_point: Array,
    constraint: LinearConstraint | None = None,
) -> tuple[Array, BoolArray]:
    """Find the maximum from each of `starts`, trying the solvers in order of increasing cost.

    Parameters
    ----------
    starts
        The initial points of the fixed-Hessian iteration, as [point, parameter].
    cov
        The fixed inverse Hessian.
    interior_point
        A point strictly within the bounds, from which the interior-point method starts.

    Returns
    -------
    points, converged
    """
    points, converged = np.empty_like(starts), np.empty(len(starts), dtype=bool)
    row_size = POINT_ARRAY_COUNT * max(starts.shape[1], posterior.model.bin_count)
    for batch in split_rows(len(starts), row_size):
        points[batch], converged[batch] = _maximize_batch(
            posterior[batch], starts[batch], cov, interior_point, constraint and constraint[batch]
        )
    return points, converged


def _maximize_batch(
    posterior: LogPosterior,
    starts: Array,
    cov: InverseHessian,
    interior_point: Array,
    constraint: LinearConstraint | None,
) -> tuple[Array, BoolArray]:
    points, converged = run_fixed_hessian_newton(posterior, starts, cov, constraint)
    failed = np.flatnonzero(~converged)
    if failed.size and posterior.parameters.nuisance_count:
        points[failed], converged[failed] = run_fixed_hessian_newton(
            posterior[failed],
            starts[failed],
            cov,
            constraint and constraint[failed],
            inner_iteration_count=INNER_ITERATIONS,
        )
    for is_conservative in (False, True):
        if (failed := np.flatnonzero(~converged)).size:
            points[failed], converged[failed] = run_interior_point(
                posterior[failed],
                np.tile(interior_point, (failed.size, 1)),
                constraint and constraint[failed],
                is_conservative=is_conservative,
            )
    return points, converged


@np.errstate(all="ignore")  # a diverging point may overflow; it is reported as not converged
def run_fixed_hessian_newton(
    posterior: LogPosterior,
    starts: Array,
    cov: InverseHessian,
    constraint: LinearConstraint | None = None,
    *,
    inner_iteration_count: int = 0,
) -> tuple[Array, BoolArray]:
    """Take Newton steps with the inverse Hessian `cov`. A point that leaves the bounds fails.

    Parameters
    ----------
    cov
        A parameter with zero variance stays at its lower bound.
    inner_iteration_count
        The number of steps at fixed retained theta after each full step. They keep the iteration
        stable where large systematics make the degenerate directions nonlinear.

    Returns
    -------
    points, converged
    """
    parameters = posterior.parameters
    tolerance = CONSTRAINED_DECREMENT_TOLERANCE if constraint else DECREMENT_TOLERANCE
    is_fixed = parameters.expand_retained(~cov.factor.any(0), False)
    apply_inverse_hessian = partial(_multiply_by_matrix, cov)
    if inner_iteration_count:
        conditional_cov = _compute_conditional_covariance(cov.matrix, parameters.retained)

    points, converged = starts.copy(), np.zeros(len(starts), dtype=bool)
    active, updates = np.arange(len(starts)), SecantUpdates()
    # With secant updates, the decrement need not fall in every iteration.
    uses_updates = posterior.model.is_structured and not inner_iteration_count
    decrements = np.full((WARMUP_ITERATIONS if uses_updates else 1, len(starts)), np.inf)
    previous: tuple[Array, Array, Array] | None = None
    for iteration in range(MAX_ITERATIONS):
        active_posterior, active_constraint = posterior[active], constraint and constraint[active]
        evaluation = active_posterior.evaluate(points[active])
        gradient, solve = evaluation.compute_gradient(), apply_inverse_hessian
        if previous:
            direction, lagrangian_gradient, multiplier = previous
            decrease = lagrangian_gradient - gradient
            if active_constraint:
                decrease -= multiplier[:, None] * evaluation.transform_gradient(
                    active_constraint.weights
                )
            updates = updates.append_pair(direction, decrease)
            solve = partial(updates.solve, apply_inverse_hessian)
        step = compute_newton_step(evaluation, gradient, solve, active_constraint)
        points[active] += step.direction

        for _ in range(inner_iteration_count):
            evaluation = active_posterior.evaluate(points[active])
            gradient = evaluation.compute_gradient()
            if active_constraint:
                constraint_gradient = evaluation.transform_gradient(active_constraint.weights)
                gradient += step.lagrange_multiplier[:, None] * constraint_gradient
            points[active] += cov.elimination.solve(gradient, lambda rows: rows @ conditional_cov)

        # The Karush-Kuhn-Tucker conditions.
        is_feasible = (posterior.compute_slack(points[active]) >= 0).all((1, 2))
        is_dual_feasible = (step.lagrangian_gradient[:, is_fixed] <= 0).all(1)
        is_stationary = (step.decrement < tolerance) & (
            np.abs(step.profile_change) < PROFILE_CHANGE_TOLERANCE
        )
        converged[active] = is_stationary & is_feasible & is_dual_feasible

        max_decrement = decrements.max(0) if iteration >= WARMUP_ITERATIONS else np.inf
        is_active = is_feasible & ~is_stationary & (step.decrement < max_decrement)
        active = active[is_active]
        if not active.size:
            break
        decrements = np.concatenate([decrements[1:], step.decrement[None]])[:, is_active]
        if uses_updates:
            updates = updates[is_active]
            previous = (
                step.direction[is_active],
                step.lagrangian_gradient[is_active],
                step.lagrange_multiplier[is_active],
            )
    return points, converged


def _multiply_by_matrix(matrix: InverseHessian, arrays: list[Array]) -> list[Array]:
    return [array @ matrix for array in arrays]


def _compute_conditional_covariance(cov: Array, parameters: ParameterSet) -> Array:
    """Return the covariance at fixed theta, whose block of the yields is a Schur complement."""
    nuisances, yields = parameters.nuisance_slice, parameters.yield_slice
    regression = np.linalg.solve(cov[nuisances, nuisances], cov[nuisances, yields])
    conditional_cov = np.zeros_like(cov)
    conditional_cov[yields, yields] = cov[yields, yields] - cov[yields, nuisances] @ regression
    return conditional_cov
