"""The interval limits of a large fit, by an active-set method with the Hessian of the maximum.

A limit at which a bin reaches or leaves zero would cost the interior-point method several new
Hessians. Here, holding bins at zero is a low-rank change of one inverse Hessian C: a step
``C (gradient + multipliers)`` has a multiplier for each of those bins. Secant updates correct C
where few events make the likelihood far from Gaussian.
"""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from hepunfold.likelihood.distributions import ScaledPoissonLikelihood
from hepunfold.likelihood.elimination import InverseHessian
from hepunfold.likelihood.fit_result import FitResult
from hepunfold.likelihood.log_posterior import ModelEvaluation
from hepunfold.likelihood.newton_step import LinearConstraint, NewtonStep, compute_newton_step
from hepunfold.likelihood.secant_updates import SecantUpdates
from hepunfold.linalg import safe_divide, split_rows
from hepunfold.typing import Array, BoolArray, IndexArray

MAX_ITERATIONS, MAX_PIVOTS = 60, 20  # of a limit, and of the choice of its bins at zero
# Each leaves an error of up to 0.0002 sigma. The second is relative to the distance of the limit.
DECREMENT_TOLERANCE, MAX_EXTRAPOLATION = 4e-4, 0.02
# In sigmas. The likelihood of nearly empty bins can be flat, which the decrement does not reveal.
NEAR_BOUND_STEP_TOLERANCE = 5e-4
# Steps are shortened after this many changes of the active set, which ends a cycle.
MAX_UNDAMPED_CHANGES, DAMPING_FACTOR = 3, 0.7
BOUND_MARGIN_SIGMAS = 2  # a bin that is this much farther from zero than the limits cannot reach it
MIN_MEAN_RATIO = 0.3  # a step is halved if it reduces a filled bin's expectation below this
MAX_HALVINGS = 10
MIN_CURVATURE_RATIO = 0.2  # Powell's choice
POINT_ARRAY_COUNT = 4  # a batch of points is sized as if it had this many arrays in one chunk


def find_limit_points(fit: FitResult, constraint: LinearConstraint) -> tuple[Array, BoolArray]:
    """Return the point at the `min_log_density` or the target of each row of `constraint`.

    Returns
    -------
    points, converged
    """
    assert constraint.min_log_density is not None
    sigmas = np.sqrt(2 * (fit.evaluation.log_density[0] - constraint.min_log_density))
    values, errors = fit.evaluation.parameter_values[0], fit.approximation.errors
    is_near_bound = values < (sigmas + BOUND_MARGIN_SIGMAS) * errors
    indices = np.flatnonzero(fit.posterior.parameters.is_yield & is_near_bound)
    cov = fit.approximation.inverse_hessian
    bounds = _Bounds(cov, indices, (indices[:, None] == np.arange(values.size)) * 1.0 @ cov)

    points, converged = np.empty_like(constraint.weights), np.empty(len(constraint.weights), bool)
    row_size = POINT_ARRAY_COUNT * max(values.size, fit.posterior.model.bin_count)
    for batch in split_rows(len(points), row_size):
        points[batch], converged[batch] = _solve_batch(fit, bounds, constraint[batch], sigmas)
    return points, converged


@dataclass(frozen=True, eq=False)
class _Bounds:
    """The parameters `indices` that can reach zero, and their `rows` of the inverse Hessian.

    An active set is a mask over `indices`, of the parameters that are held at zero.
    """

    cov: InverseHessian
    indices: IndexArray
    rows: Array
    _inverse_by_set: dict[bytes, Array] = field(default_factory=dict)

    def compute_multipliers(self, is_active: BoolArray, changes: Array) -> Array:
        """Return the multipliers that change each point's active parameters by `changes`."""
        multipliers = np.zeros_like(changes)
        for row in np.flatnonzero(is_active.any(1)):
            mask, key = is_active[row], is_active[row].tobytes()
            if key not in self._inverse_by_set:
                block = self.rows[np.ix_(mask, self.indices[mask])]
                self._inverse_by_set[key] = np.linalg.inv(block)
            multipliers[row, mask] = self._inverse_by_set[key] @ changes[row, mask]
        return multipliers

    def select_active(
        self, points: Array, gradients: Array, is_active: BoolArray, is_allowed: BoolArray
    ) -> BoolArray:
        """Return the active sets of the quadratic model, by pivoting from `is_active`."""
        self._inverse_by_set.clear()
        free_values = points[:, self.indices] + gradients @ self.rows.T
        is_active, changing = is_active.copy(), np.arange(len(points))
        for _ in range(MAX_PIVOTS):
            multipliers = self.compute_multipliers(is_active[changing], -free_values[changing])
            values = free_values[changing] + multipliers @ self.rows[:, self.indices]
            selected = np.where(is_active[changing], multipliers > 0, values < 0)
            selected &= is_allowed[changing]
            has_changed = (selected != is_active[changing]).any(1)
            is_active[changing] = selected
            if not (changing := changing[has_changed]).size:
                break
        return is_active

    def is_stationary(self, is_active: BoolArray, gradients: Array, scale: float) -> BoolArray:
        """Return True where the step without secant updates is within `scale` tolerances."""
        if not len(gradients):
            return np.zeros(0, dtype=bool)
        (steps,) = self.solve(is_active, [gradients])
        max_steps = NEAR_BOUND_STEP_TOLERANCE * np.sqrt(self.rows[:, self.indices].diagonal())
        is_short = (np.abs(steps[:, self.indices]) <= scale * max_steps).all(1)
        return is_short & (np.vecdot(steps, gradients) < DECREMENT_TOLERANCE * scale**2)

    def solve(self, is_active: BoolArray, gradients: list[Array]) -> list[Array]:
        """Return the Newton steps that leave the active parameters unchanged."""
        shape = len(is_active), self.rows.shape[1]
        steps = [np.broadcast_to(gradient @ self.cov, shape) for gradient in gradients]
        return [
            step - self.compute_multipliers(is_active, step[:, self.indices]) @ self.rows
            for step in steps
        ]


@np.errstate(all="ignore")  # a diverging point may overflow; it is reported as not converged
def _solve_batch(
    fit: FitResult, bounds: _Bounds, constraint: LinearConstraint, sigmas: float
) -> tuple[Array, BoolArray]:
    count, lower = len(constraint.weights), fit.posterior.parameters.lower
    solutions, converged = np.tile(fit.point, (count, 1)), np.zeros(count, dtype=bool)
    # A constraint on one parameter keeps that within its bound by itself.
    is_single = np.count_nonzero(constraint.weights, 1)[:, None] == 1
    is_allowed = ~is_single | (constraint.weights[:, bounds.indices] == 0)
    is_active = fit.is_at_bound[bounds.indices] & is_allowed

    # All points start at the maximum, whose evaluation broadcasts.
    rows, points, evaluation = np.arange(count), solutions.copy(), fit.evaluation
    updates, multipliers, previous = SecantUpdates(), np.full((count, 1), sigmas), None
    change_counts = np.zeros(count)
    for _ in range(MAX_ITERATIONS):
        # 1. The active sets.
        gradients = evaluation.compute_gradient()
        normals = evaluation.transform_gradient(constraint.weights)
        lagrangian_gradients, was_active = gradients + multipliers * normals, is_active
        is_active = bounds.select_active(points, lagrangian_gradients, was_active, is_allowed[rows])
        is_unchanged = (is_active == was_active).all(1)
        is_on_bounds = ~(is_active & (points[:, bounds.indices] > 0)).any(1)
        change_counts[rows] += ~is_unchanged

        solve = partial(bounds.solve, is_active)
        if previous:
            # 2. The convergence test.
            directions = points - fit.point
            directions[:, bounds.indices] *= ~is_active
            limits, residuals, is_near = _extrapolate_to_limits(
                evaluation, constraint, directions, gradients, normals
            )
            tested = np.flatnonzero(is_near & is_unchanged & is_on_bounds)
            done = tested[
                bounds.is_stationary(is_active[tested], residuals[tested], min(sigmas, 1))
            ]
            solutions[rows[done]], converged[rows[done]] = np.maximum(limits[done], lower), True
            is_running = ~converged[rows] & np.isfinite(residuals).all(1)
            if not is_running.any():
                break

            # A step describes the curvature only while the active set stays the same.
            pairs = _append_damped_pair(updates, *previous, lagrangian_gradients).pairs
            pairs = tuple((step * is_unchanged[:, None], change) for step, change in pairs)
            updates, constraint = SecantUpdates(pairs)[is_running], constraint[is_running]
            rows, points, gradients = rows[is_running], points[is_running], gradients[is_running]
            is_active, is_unchanged, is_on_bounds = (
                mask[is_running] for mask in (is_active, is_unchanged, is_on_bounds)
            )
            evaluation = evaluation if is_running.all() else fit.posterior.evaluate(points)
            solve = partial(updates.solve, partial(bounds.solve, is_active))

        # 3. The Newton step, and the step that moves newly active parameters to zero.
        step = compute_newton_step(evaluation, gradients, solve, constraint)
        to_bounds = bounds.compute_multipliers(is_active, -points[:, bounds.indices]) @ bounds.rows
        targets = np.maximum(points + step.direction + to_bounds, lower)
        targets[:, bounds.indices] *= ~is_active
        excess_changes = np.maximum(change_counts[rows] - MAX_UNDAMPED_CHANGES, 0) * ~is_unchanged
        targets += (1 - DAMPING_FACTOR ** excess_changes[:, None]) * (points - targets)
        evaluation = _take_step(fit, points, targets, evaluation.standardized_expected)
        previous = (evaluation.points - points) * is_on_bounds[:, None], step
        points, multipliers = evaluation.points, step.lagrange_multiplier[:, None]
    return solutions, converged


def _extrapolate_to_limits(
    evaluation: ModelEvaluation,
    constraint: LinearConstraint,
    directions: Array,
    gradients: Array,
    normals: Array,
) -> tuple[Array, Array, BoolArray]:
    """Move each point along its direction from the maximum, to the limit of a linear profile.

    Returns
    -------
    limits, lagrangian_gradients, is_near
        The moved points, the gradients before the move, and whether the move is short.
    """
    assert constraint.min_log_density is not None
    distances = np.vecdot(normals, directions)
    multipliers = np.maximum(-np.vecdot(gradients, directions) / distances, 0)
    changes = np.minimum(
        constraint.targets - constraint.evaluate(evaluation),
        (evaluation.log_density - constraint.min_log_density) / multipliers,
    )
    return (
        evaluation.points + (changes / distances)[:, None] * directions,
        gradients + np.nan_to_num(multipliers)[:, None] * normals,
        np.abs(changes) < MAX_EXTRAPOLATION * distances,
    )


def _append_damped_pair(
    updates: SecantUpdates, steps: Array, newton_step: NewtonStep, new_gradients: Array
) -> SecantUpdates:
    """Append `steps`, with at least `MIN_CURVATURE_RATIO` of the curvature that was predicted.

    That is Powell's damping. The profile of an empty bin has no curvature.
    """
    gradients = newton_step.lagrangian_gradient
    predicted = gradients * safe_divide(np.vecdot(steps, gradients), newton_step.decrement)[:, None]
    observed = gradients - new_gradients
    ratios = safe_divide(np.vecdot(steps, observed), np.vecdot(steps, predicted), fill=1)
    weights = (1 - MIN_CURVATURE_RATIO) / (1 - np.minimum(ratios, MIN_CURVATURE_RATIO))
    return updates.append_pair(steps, predicted + weights[:, None] * (observed - predicted))


def _take_step(fit: FitResult, starts: Array, targets: Array, means: Array) -> ModelEvaluation:
    """Evaluate `targets`, but stop short of where the logarithm of an expectation diverges."""
    likelihood = fit.posterior.likelihood
    is_checked = (likelihood.observed > 0) & isinstance(likelihood, ScaledPoissonLikelihood)
    for _ in range(MAX_HALVINGS):
        evaluation = fit.posterior.evaluate(targets)
        is_long = (is_checked & (evaluation.standardized_expected < MIN_MEAN_RATIO * means)).any(1)
        if not is_long.any():
            break
        targets = np.where(is_long[:, None], (starts + targets) / 2, targets)
    return evaluation
