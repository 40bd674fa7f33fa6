"""Errors in each flat bin of a result, as tables and figures show them."""

import numpy as np

from hepunfold.families import compute_family_limits, is_envelope, is_family
from hepunfold.result.result import Result, get_estimate
from hepunfold.typing import Array


def has_asymmetric_intervals(result: Result) -> bool:
    """Return True if the intervals come from samples or a profile likelihood, not from `errors`."""
    estimate = get_estimate(result)
    has_profile_intervals = bool(estimate.compute_interval) and not estimate.has_deferred_interval
    return has_profile_intervals or estimate.samples is not None


def compute_interval_errors(result: Result) -> Array:
    """Return the distances to the lower and upper one-sigma limits, of shape (2, bins).

    They are the symmetric errors if nobody has requested the intervals of a large fit.
    """
    if get_estimate(result).has_deferred_interval:
        return np.tile(result.errors.ravel(), (2, 1))
    lower, upper = result.interval()
    return np.array([result.values - lower, upper - result.values]).reshape(2, -1)


def compute_source_errors(result: Result, grouped: bool = False) -> dict[str, Array]:
    """Return the standard deviations of each source, or group; NaN in unconstrained bins."""
    estimate = get_estimate(result)
    zeros = 0 * result.values.ravel()  # NaN in unconstrained bins
    variances: dict[str, Array] = {}
    for source in estimate.sources:
        key = result.group_of.get(source, source) if grouped else source
        variances[key] = variances.get(key, zeros) + estimate.compute_variances(source)
    return {key: np.sqrt(variance) for key, variance in variances.items()}


def list_shift_sources(result: Result) -> list[str]:
    """Return the sources that have signed shifts: all with `shifts` but the sets of replicas."""
    shifts = get_estimate(result).shifts.items()
    return [source for source, rows in shifts if is_envelope(rows) or not is_family(rows)]


def compute_signed_shifts(result: Result, source: str) -> Array:
    """Return the change of each bin when `source` goes up and down, of shape (2, bins).

    The incoherent remainder of the source is added in quadrature to both rows. For an envelope or
    replicas, the rows are those of `compute_family_limits`.
    """
    estimate = get_estimate(result)
    shifts = estimate.shifts.get(source, np.zeros((1, result.binning.size)))
    if is_family(shifts):
        shifts = compute_family_limits(shifts)
    elif len(shifts) == 1:
        shifts = np.array([shifts[0], -shifts[0]])
    if source not in estimate.covariance_by_source:
        return shifts
    variances = np.maximum(estimate.covariance_by_source[source].diagonal(), 0)
    return np.copysign(np.sqrt(shifts**2 + variances), shifts)
