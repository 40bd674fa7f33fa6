"""The Newton steps of the interior-point method, and their linear system for a batch of points."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.linalg import lu_factor, lu_solve

from hepunfold.likelihood.log_posterior import ModelEvaluation
from hepunfold.likelihood.newton_step import LinearConstraint, NewtonStep, compute_newton_step
from hepunfold.likelihood.secant_updates import SecantUpdates
from hepunfold.linalg import limit_blas_threads
from hepunfold.typing import Array

HESSIAN_JITTER = 1e-14  # relative, on the diagonal, so that a singular Hessian can be factorized
# The Hessian of an earlier point remains valid while it predicts the curvature along the step to
# this fraction. A step then removes most of the remaining distance to the maximum.
MAX_CURVATURE_ERROR = 0.2
PROBE_STEP_FRACTION = 1e-3  # of a step: the curvature is measured by a finite difference


@dataclass(frozen=True, eq=False)
class NewtonSystem:
    """The Hessian of `evaluation`, plus that of the barrier.

    Attributes
    ----------
    hessian
        As [point, retained parameter, retained parameter].
    barrier_hessian
        The diagonal, as [point, yield parameter].
    """

    evaluation: ModelEvaluation
    hessian: Array
    barrier_hessian: Array

    @property
    def yield_curvatures(self) -> Array:
        """The diagonal of `hessian` for the yield parameters."""
        yield_slice = self.evaluation.posterior.parameters.retained.yield_slice
        return self.hessian.diagonal(axis1=1, axis2=2)[:, yield_slice]

    def solve(self, gradients: list[Array]) -> list[Array]:
        """Return the steps for all `gradients`, each [point, parameter], with one factorization."""
        elimination = self.evaluation.elimination
        reduced = np.stack([elimination.reduce_gradient(item) for item in gradients], axis=-1)
        if self.evaluation.posterior.model.is_structured:
            with limit_blas_threads(len(self.hessian[0])):
                steps = lu_solve(self._lu_factors, reduced[0], check_finite=False)[None]
        else:
            steps = np.linalg.solve(self._build_matrix(), reduced)
        return list(map(elimination.expand_step, steps.transpose(2, 0, 1), gradients, strict=True))

    def fit_residuals(self, residuals: Array) -> Array:
        """Return the least-squares steps that change the standardized counts by `residuals`."""
        elimination = self.evaluation.elimination
        if self.evaluation.posterior.model.is_structured:
            return self.solve([elimination.compute_vjp(residuals * elimination.precision)])[0]
        return np.vecdot(self._gain_matrix, residuals[:, None])

    def is_valid_at(self, evaluation: ModelEvaluation, direction: Array, decrement: Array) -> bool:
        """Return True if the step that this system gave at `evaluation` is nearly Newton's."""
        posterior, elimination = evaluation.posterior, self.evaluation.elimination
        probe = posterior.evaluate(evaluation.points + PROBE_STEP_FRACTION * direction)
        mean = evaluation.standardized_expected
        changes = (probe.standardized_expected - mean) / PROBE_STEP_FRACTION
        curvature = np.vecdot(changes**2, posterior.likelihood.compute_information(mean))
        predicted = np.vecdot(elimination.compute_jvp(direction) ** 2, elimination.precision)
        return bool(np.all(np.abs(curvature - predicted) < MAX_CURVATURE_ERROR * decrement))

    def _build_matrix(self) -> Array:
        matrix, diagonal = self.hessian.copy(), np.arange(self.hessian.shape[1])
        yields = diagonal[self.evaluation.posterior.parameters.retained.yield_slice]
        matrix[:, diagonal, diagonal] *= 1 + HESSIAN_JITTER
        matrix[:, yields, yields] += self.barrier_hessian
        return matrix

    @cached_property
    def _lu_factors(self) -> tuple[Array, Array]:
        """The factors for a single point, which a structured model has."""
        return lu_factor(self._build_matrix()[0].T, overwrite_a=True, check_finite=False)

    @cached_property
    def _gain_matrix(self) -> Array:
        """The steps for each unit residual. NumPy cannot keep the factors of a batch."""
        elimination = self.evaluation.elimination
        weighted_jacobian = elimination.jacobian * elimination.precision[..., None]
        return np.linalg.solve(self._build_matrix(), weighted_jacobian.mT)


class NewtonStepper:
    """Computes the steps of successive iterations.

    A structured model has a single point, and an expensive Hessian. That is kept for as long as it
    is valid, and is corrected by the steps since then.
    """

    def __init__(self) -> None:
        self.hessian_count = 0
        self._system: NewtonSystem | None = None
        self._updates = SecantUpdates()
        self._points = self._gradient = np.zeros(0)

    @property
    def system(self) -> NewtonSystem:
        """The system of the latest step."""
        assert self._system
        return self._system

    def compute_step(
        self,
        evaluation: ModelEvaluation,
        barrier_gradient: Array,
        barrier_hessian: Array,
        constraint: LinearConstraint | None,
        *,
        may_reuse: bool,
    ) -> NewtonStep:
        """Return the step for the log posterior plus a barrier, given as [point, yield]."""
        posterior, gradient = evaluation.posterior, evaluation.compute_gradient()
        may_reuse = may_reuse and posterior.model.is_structured and self._system is not None
        if may_reuse:
            steps = evaluation.points - self._points
            self._updates = self._updates.append_pair(steps, self._gradient - gradient)
        self._points, self._gradient = evaluation.points, gradient.copy()
        gradient[:, posterior.parameters.yield_slice] += barrier_gradient

        if may_reuse:
            self._system = replace(self.system, barrier_hessian=barrier_hessian)
            step = self._compute_corrected_step(evaluation, gradient, constraint)
            if self.system.is_valid_at(evaluation, step.direction, step.decrement):
                return step
        self._system, self._updates = None, SecantUpdates()  # frees the previous Hessian first
        self._system = NewtonSystem(evaluation, evaluation.compute_hessian(), barrier_hessian)
        self.hessian_count += 1
        return compute_newton_step(evaluation, gradient, self.system.solve, constraint)

    def _compute_corrected_step(
        self, evaluation: ModelEvaluation, gradient: Array, constraint: LinearConstraint | None
    ) -> NewtonStep:
        """Return the step with secant updates, or without them if it would cross a bound.

        The updates omit the parameters at an active bound, whose slack is far below earlier steps.
        """
        system, posterior = self.system, evaluation.posterior
        padding = [(0, 0), (posterior.parameters.nuisance_count, 0)]
        is_free = ~np.pad(system.barrier_hessian > system.yield_curvatures, padding)
        updates = self._updates.restrict_pairs(is_free, np.pad(system.barrier_hessian, padding))
        solve = partial(updates.solve, system.solve)
        step = compute_newton_step(evaluation, gradient, solve, constraint)
        if posterior.compute_slack(evaluation.points + step.direction).min() > 0:
            return step
        self._updates = SecantUpdates()
        return compute_newton_step(evaluation, gradient, system.solve, constraint)
