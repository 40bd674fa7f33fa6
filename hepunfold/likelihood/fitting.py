"""The maximum-likelihood fit, by Newton's method."""

from dataclasses import replace

import numpy as np

from hepunfold.errors import FitError
from hepunfold.likelihood.distributions import ScaledPoissonLikelihood
from hepunfold.likelihood.fit_result import FitResult
from hepunfold.likelihood.interior_point import run_interior_point
from hepunfold.likelihood.log_posterior import LogPosterior
from hepunfold.likelihood.newton import maximize_log_posterior, run_fixed_hessian_newton
from hepunfold.linalg import safe_divide
from hepunfold.progress import report_progress
from hepunfold.typing import Array

MAX_ATTEMPTS = 3  # from the initial point, from the end of that attempt, and from the start again
# Multiplicative updates bring the start near the data. Each changes a yield by at most this factor.
MAX_START_FACTOR, MAX_START_ITERATIONS = 2, 40
STRUCTURED_START_ITERATIONS = 4  # at least, so that one Hessian suffices for a large fit


@report_progress("Fitting the likelihood")
def fit_dataset(posterior: LogPosterior, data_variances: Array) -> FitResult:
    """Maximize the log posterior of one dataset.

    The first attempt uses a fixed Hessian. Further attempts use the interior-point method,
    conservatively after its first failure.

    Raises
    ------
    FitError
        If no attempt finds a maximum.
    """
    start = initial_point = _find_initial_point(posterior)
    point = _try_fixed_hessian_fit(FitResult(posterior, data_variances, initial_point))
    if point is not None:
        fit = FitResult(posterior, data_variances, point)
        if np.isfinite(fit.evaluation.log_density[0]) and not fit.is_degenerate:
            return fit
        del fit  # frees its Hessian
    for attempt in range(MAX_ATTEMPTS):
        points, converged = run_interior_point(posterior, start[None], is_conservative=attempt > 0)
        fit, start = FitResult(posterior, data_variances, points[0]), initial_point
        if not (np.isfinite(points).all() and np.isfinite(fit.evaluation.log_density[0])):
            continue
        if converged[0]:
            return fit
        if attempt == 0:
            start = fit.interior_point
    raise FitError(
        f"The likelihood fit found no maximum in {MAX_ATTEMPTS} attempts. Check that the response, "
        'backgrounds and systematics can describe the data, or use method="fbu".'
    )


def fit_datasets(posterior: LogPosterior, data_variances: Array) -> Array:
    """Return the maximum of each dataset, as [dataset, parameter], from the fit of their mean."""
    likelihood, dataset_count = posterior.likelihood, len(data_variances)
    mean_likelihood = replace(
        likelihood,
        observed=likelihood.observed.mean(0),
        event_weights=likelihood.event_weights.mean(0),
    )
    mean_fit = fit_dataset(replace(posterior, likelihood=mean_likelihood), data_variances.mean(0))
    if mean_fit.is_degenerate:  # see `_try_fixed_hessian_fit`
        starts = np.tile(mean_fit.interior_point, (dataset_count, 1))
        points, converged = run_interior_point(posterior, starts)
    else:
        starts = np.tile(mean_fit.point, (dataset_count, 1))
        points, converged = maximize_log_posterior(
            posterior, starts, mean_fit.reduced_cov, mean_fit.interior_point
        )
    for index in np.flatnonzero(~converged).tolist():
        points[index] = fit_dataset(posterior[index], data_variances[index]).point
    return points


def _find_initial_point(posterior: LogPosterior) -> Array:
    """Return a point within the bounds, at which the expected counts roughly describe the data.

    The prior's scale can exceed a steep spectrum a thousandfold. With the negative entries of a
    shape-corrected response, an expected count there can be negative.
    """
    point, model = posterior.initial_point, posterior.model
    if not (model.is_structured or isinstance(posterior.likelihood, ScaledPoissonLikelihood)):
        return point
    yields = point[model.parameters.yield_slice]
    min_iterations = STRUCTURED_START_ITERATIONS if model.is_structured else 0
    for iteration in range(MAX_START_ITERATIONS):
        mean = posterior.evaluate(point[None]).standardized_expected[0]
        # One more standard unit on both sides damps the bins that have no significant counts.
        ratios = safe_divide(posterior.likelihood.observed + 1, np.maximum(mean, 0) + 1)
        factors = 1 + (ratios - 1) @ model.migration_fractions
        clipped_factors = factors.clip(1 / MAX_START_FACTOR, MAX_START_FACTOR)
        if iteration >= min_iterations and (mean.min() >= 0 or np.all(factors == clipped_factors)):
            break
        yields *= clipped_factors
    is_interior = posterior.compute_slack(point[None]).min() > 0
    return point if is_interior else posterior.initial_point


def _try_fixed_hessian_fit(start: FitResult) -> Array | None:
    """Return the maximum if the Hessian of `start` converges to it, as it does with many events."""
    # Along a degenerate direction, only the interior-point method ends inside the allowed range.
    if start.is_degenerate:
        return None
    points, converged = run_fixed_hessian_newton(
        start.posterior, start.point[None], start.reduced_cov
    )
    return points[0] if converged[0] else None
