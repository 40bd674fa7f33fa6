"""A backtracking line search with the Armijo condition and second-order corrections.

See Nocedal and Wright, Numerical Optimization, 2nd edition, sections 3.1 and 15.6. With many events
the data constrain the expected counts strongly, and systematics make these nonlinear in the
parameters, so an uncorrected step would have to be very short. Each trial point is therefore
corrected by Gauss-Newton steps towards the expected counts that the linearized model predicts.
"""

from collections.abc import Callable

import numpy as np

from hepunfold.likelihood.log_posterior import ModelEvaluation
from hepunfold.likelihood.newton_step import NewtonStep
from hepunfold.likelihood.newton_system import NewtonSystem
from hepunfold.typing import Array, BoolArray

ARMIJO_FRACTION = 0.2  # of the increase of the merit function that its slope predicts
MIN_PREDICTED_INCREASE = 1e-9  # a smaller increase is hidden by rounding, so the step is accepted
MIN_STEP_FRACTION = 1e-7  # a search that needs less than this of the initial step has failed
MAX_HALVINGS = 25  # enough to pass MIN_STEP_FRACTION
CORRECTION_COUNT = 3  # Gauss-Newton steps for each trial point


def backtrack_line_search(
    start: ModelEvaluation,
    step: NewtonStep,
    step_size: Array,
    system: NewtonSystem,
    compute_merit: Callable[[ModelEvaluation], Array],
) -> tuple[Array, BoolArray]:
    """Halve each point's `step_size` until the merit function increases sufficiently.

    Returns
    -------
    points
        The accepted points, or the initial ones where the search failed.
    failed
        True where the step size fell below `MIN_STEP_FRACTION` of its initial value.
    """
    posterior = start.posterior
    start_mean, start_merit = start.standardized_expected, compute_merit(start)
    mean_step = start.elimination.compute_jvp(step.direction)

    min_step_size = MIN_STEP_FRACTION * step_size
    for _ in range(MAX_HALVINGS):
        trial = posterior.evaluate(start.points + step_size[:, None] * step.direction)
        if posterior.parameters.nuisance_count:
            predicted_mean = start_mean + step_size[:, None] * mean_step
            trial = _apply_second_order_corrections(trial, predicted_mean, system)
        predicted_increase = step_size * step.decrement
        is_sufficient = compute_merit(trial) - start_merit >= ARMIJO_FRACTION * predicted_increase
        is_rejected = ~is_sufficient & (predicted_increase > MIN_PREDICTED_INCREASE)
        if not is_rejected.any():
            break
        step_size = np.where(is_rejected, step_size / 2, step_size)
    failed = step_size < min_step_size
    return np.where(failed[:, None], start.points, trial.points), failed


def _apply_second_order_corrections(
    trial: ModelEvaluation, predicted_mean: Array, system: NewtonSystem
) -> ModelEvaluation:
    """Move each trial point towards `predicted_mean`, unless that leaves the bounds."""
    posterior = trial.posterior
    for _ in range(CORRECTION_COUNT):
        residual = predicted_mean - trial.standardized_expected
        corrected_points = trial.points + system.fit_residuals(residual)
        is_interior = posterior.compute_slack(corrected_points).min((1, 2)) > 0
        trial = posterior.evaluate(np.where(is_interior[:, None], corrected_points, trial.points))
    return trial
