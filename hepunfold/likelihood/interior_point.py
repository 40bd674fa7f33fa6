"""A primal-dual interior-point method that maximizes the log posterior within its bounds.

It follows the maxima of ``log_density + mu sum(ln slack)`` as the barrier parameter mu decreases
(Nocedal and Wright, Numerical Optimization, 2nd edition, chapter 19). An iteration

1. solves the primal-dual Newton system, in which the barrier Hessian is ``dual / slack``;
2. shortens the step by the fraction-to-the-boundary rule, and by a line search if needed;
3. updates the dual variables;
4. reduces mu if the point is close to the central path.

Along an exactly degenerate direction, the central path ends in the interior of the allowed range.
A structured model has one point in each batch, and keeps its Hessian for as long as that is valid.
Slacks and dual variables have the axes [point, lower or upper bound, yield parameter].
"""

from functools import partial

import numpy as np

from hepunfold.likelihood.line_search import backtrack_line_search
from hepunfold.likelihood.log_posterior import BOUND_SIGNS, LogPosterior, ModelEvaluation
from hepunfold.likelihood.newton_step import (
    PROFILE_CHANGE_TOLERANCE,
    LinearConstraint,
    NewtonStep,
)
from hepunfold.likelihood.newton_system import NewtonStepper
from hepunfold.typing import Array, BoolArray

MAX_BATCH_ELEMENTS = 2_000_000  # limits a stack of Hessians or Jacobians to 16 MB
MAX_ITERATIONS, CONSERVATIVE_MAX_ITERATIONS = 100, 1000
MAX_UNSEARCHED_HESSIANS = 25  # most points converge with fewer, without the cost of a line search

# The barrier parameter. A point on a profile starts near its solution, and needs less accuracy.
INITIAL_BARRIER, FINAL_BARRIER = 0.1, 1e-15
CONSTRAINED_INITIAL_BARRIER, CONSTRAINED_FINAL_BARRIER = 1e-3, 1e-7
BARRIER_REDUCTION, CONSERVATIVE_BARRIER_REDUCTION = 100, 10
FINAL_BARRIER_MARGIN = 2  # the final value depends on the dual variables, so it varies slightly
MIN_RELATIVE_SLACK = 1e-12  # keeps the slack above the rounding error of a nonzero bound
# A point is near the central path if its step is below 0.1 sigma and barely moves along a profile.
CENTRAL_PATH_DECREMENT, CENTRAL_PATH_PROFILE_CHANGE = 0.01, 0.1

FRACTION_TO_BOUNDARY = 0.995  # a step removes at most this fraction of any slack
MAX_DUAL_REDUCTION = 200  # the same rule for the dual variables: 1 / (1 - 0.995)
MIN_ACTIVE_DUAL = 1e-6  # a smaller dual variable is due to the barrier, not to an active bound
# The linearized model does not describe a larger step of the logarithm of a factor.
MAX_LOG_FACTOR_STEP = 0.5

DECREMENT_TOLERANCE = 1e-8  # the squared Newton decrement of a step of 1e-4 sigma
MAX_RELATIVE_SLACK_STEP = 0.2  # a slack that changes faster is still approaching its bound
# Rounding can prevent that accuracy, so looser tolerances apply after this iteration.
RELAXATION_ITERATION, RELAXED_DECREMENT_TOLERANCE, RELAXED_PROFILE_TOLERANCE = 60, 1e-5, 1e-3


def run_interior_point(
    posterior: LogPosterior,
    starts: Array,
    constraint: LinearConstraint | None = None,
    *,
    is_conservative: bool = False,
) -> tuple[Array, BoolArray]:
    """Find the maximum from each of `starts`, with a separate Hessian for each point.

    Parameters
    ----------
    starts
        Points strictly within the bounds, as [point, parameter].
    is_conservative
        Use a line search in every iteration, reduce the barrier slowly and allow more iterations.

    Returns
    -------
    points, converged
    """
    point_count, parameter_count = starts.shape
    row_count = max(parameter_count, posterior.model.measured_bin_indices.size)
    batch_count = point_count * parameter_count * row_count // MAX_BATCH_ELEMENTS + 1
    if posterior.model.is_structured:
        batch_count = point_count
    points, converged = np.empty_like(starts), np.empty(point_count, dtype=bool)
    for batch in np.array_split(np.arange(point_count), min(batch_count, point_count)):
        points[batch], converged[batch] = _solve_batch(
            posterior[batch], starts[batch], constraint and constraint[batch], is_conservative
        )
    return points, converged


@np.errstate(all="ignore")  # a diverging point may overflow; it is reported as not converged
def _solve_batch(
    posterior: LogPosterior,
    starts: Array,
    constraint: LinearConstraint | None,
    is_conservative: bool,
) -> tuple[Array, BoolArray]:
    yield_slice, is_constrained = posterior.parameters.yield_slice, constraint is not None
    max_iterations = CONSERVATIVE_MAX_ITERATIONS if is_conservative else MAX_ITERATIONS
    barrier_reduction = CONSERVATIVE_BARRIER_REDUCTION if is_conservative else BARRIER_REDUCTION
    # A user's prior may be zero within the bounds, which only a line search detects.
    always_search = is_conservative or posterior.prior.user_log_density is not None

    points, converged = starts.copy(), np.zeros(len(starts), dtype=bool)
    active = np.arange(len(starts))
    barrier = np.full(len(starts), CONSTRAINED_INITIAL_BARRIER if constraint else INITIAL_BARRIER)
    dual_variables = barrier[:, None, None] / posterior.compute_slack(starts)
    stepper = NewtonStepper()
    for iteration in range(max_iterations):
        active_constraint = constraint and constraint[active]
        evaluation = posterior[active].evaluate(points[active])
        slack = posterior.compute_slack(evaluation.points)

        # 1. The Newton system of the barrier problem.
        uses_line_search = always_search or stepper.hessian_count >= MAX_UNSEARCHED_HESSIANS
        step = stepper.compute_step(
            evaluation,
            barrier[:, None] * (BOUND_SIGNS / slack).sum(1),
            (dual_variables / slack).sum(1),
            active_constraint,
            may_reuse=not uses_line_search,
        )

        # 2. The primal step.
        slack_step = BOUND_SIGNS * step.direction[:, None, yield_slice]
        step_size = np.minimum(
            _compute_max_step_size(slack, slack_step), _limit_factor_steps(posterior, step)
        )
        if uses_line_search:
            compute_merit = partial(_compute_merit, barrier, active_constraint, step)
            points[active], line_search_failed = backtrack_line_search(
                evaluation, step, step_size, stepper.system, compute_merit
            )
        else:
            points[active] += step_size[:, None] * step.direction
            line_search_failed = np.zeros(active.size, dtype=bool)

        # 3. The dual step.
        dual_variables = _update_dual_variables(dual_variables, slack, slack_step, barrier)

        # Converged points are moved exactly onto their active bounds.
        min_barrier = _compute_min_barrier(posterior, dual_variables, is_constrained)
        is_stationary = _is_stationary(step, slack, slack_step, iteration, is_constrained)
        is_barrier_final = barrier <= FINAL_BARRIER_MARGIN * min_barrier
        converged[active] = is_converged = is_stationary & is_barrier_final
        if not is_constrained:
            is_bound_active = _is_bound_active(
                stepper.system.yield_curvatures, dual_variables, slack
            )
            rows, sides, columns = np.nonzero(is_bound_active & is_converged[:, None, None])
            points[:, yield_slice][active[rows], columns] = posterior.point_bounds[sides, columns]

        # 4. The barrier parameter.
        reduced_barrier = np.maximum(barrier / barrier_reduction, min_barrier)
        barrier = np.where(_is_near_central_path(step, barrier), reduced_barrier, barrier)

        is_running = ~is_converged & ~line_search_failed & np.isfinite(step.decrement)
        active, barrier = active[is_running], barrier[is_running]
        dual_variables = dual_variables[is_running]
        if not active.size:
            break
    return points, converged


def _compute_max_step_size(slack: Array, slack_step: Array) -> Array:
    """Apply the fraction-to-the-boundary rule to a full step."""
    max_slack_reduction = (-slack_step / slack).max((1, 2))
    return FRACTION_TO_BOUNDARY / np.maximum(max_slack_reduction, FRACTION_TO_BOUNDARY)


def _limit_factor_steps(posterior: LogPosterior, step: NewtonStep) -> Array:
    """Return the step size, at most 1, that `MAX_LOG_FACTOR_STEP` allows."""
    theta_steps = np.abs(step.direction[:, posterior.parameters.nuisance_slice])
    log_steps = theta_steps * posterior.model.log_factor_slopes
    return MAX_LOG_FACTOR_STEP / log_steps.max(1, initial=MAX_LOG_FACTOR_STEP)


def _compute_merit(
    barrier: Array,
    constraint: LinearConstraint | None,
    step: NewtonStep,
    evaluation: ModelEvaluation,
) -> Array:
    """Return the Lagrangian plus the logarithmic barrier."""
    posterior, lagrangian = evaluation.posterior, evaluation.log_density
    if constraint:
        lagrangian = lagrangian + step.lagrange_multiplier * constraint.evaluate(evaluation)
    slack = posterior.compute_slack(evaluation.points)[:, np.isfinite(posterior.point_bounds)]
    return lagrangian + (barrier[:, None] * np.log(slack)).sum(1)


def _update_dual_variables(
    dual_variables: Array, slack: Array, slack_step: Array, barrier: Array
) -> Array:
    """Take a Newton step on the complementarity condition ``dual * slack = barrier``."""
    updated = (barrier[:, None, None] - dual_variables * slack_step) / slack
    return np.maximum(updated, dual_variables / MAX_DUAL_REDUCTION)


def _compute_min_barrier(
    posterior: LogPosterior, dual_variables: Array, is_constrained: bool
) -> Array:
    """Return the final barrier parameter, at which no slack is lost to rounding."""
    finite_bounds = np.nan_to_num(posterior.point_bounds, posinf=0)
    rounding_limit = MIN_RELATIVE_SLACK * (dual_variables * finite_bounds).max((1, 2))
    return np.maximum(
        CONSTRAINED_FINAL_BARRIER if is_constrained else FINAL_BARRIER, rounding_limit
    )


def _is_stationary(
    step: NewtonStep, slack: Array, slack_step: Array, iteration: int, is_constrained: bool
) -> BoolArray:
    """Return True for each point that solves the barrier problem within the tolerances."""
    profile_change = np.abs(step.profile_change)
    if iteration > RELAXATION_ITERATION:
        return (step.decrement < RELAXED_DECREMENT_TOLERANCE) & (
            profile_change < RELAXED_PROFILE_TOLERANCE
        )
    if is_constrained:
        is_step_small = profile_change < PROFILE_CHANGE_TOLERANCE
    else:
        is_step_small = (np.abs(slack_step) < MAX_RELATIVE_SLACK_STEP * slack).all((1, 2))
    return (step.decrement < DECREMENT_TOLERANCE) & is_step_small


def _is_near_central_path(step: NewtonStep, barrier: Array) -> BoolArray:
    return (step.decrement < np.maximum(barrier, CENTRAL_PATH_DECREMENT)) & (
        np.abs(step.profile_change) < CENTRAL_PATH_PROFILE_CHANGE
    )


def _is_bound_active(hessian_diagonal: Array, dual_variables: Array, slack: Array) -> BoolArray:
    """Return True where the barrier Hessian dominates and the dual variable is not negligible."""
    is_barrier_dominant = hessian_diagonal[:, None] < dual_variables / slack
    return is_barrier_dominant & (dual_variables > MIN_ACTIVE_DUAL)
