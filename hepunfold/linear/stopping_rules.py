"""Convergence criteria that select the number of iterations."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from hepunfold.errors import check_number, warn
from hepunfold.linalg import safe_divide
from hepunfold.linear.system import LinearSystem
from hepunfold.typing import Array


class StoppingRule(NamedTuple):
    """A statistic of the system and of two successive iterates, and its default threshold."""

    compute_statistic: Callable[[LinearSystem, Array, Array], float]
    default_tolerance: float
    description: str


def _compute_chi2_per_bin(system: LinearSystem, residual: Array) -> float:
    return float((system.whiten_vector(residual) ** 2).sum() / np.count_nonzero(system.errors))


def _compute_refolded_chi2(system: LinearSystem, previous: Array, current: Array) -> float:
    return _compute_chi2_per_bin(system, system.data - system.fold(current))


def _compute_step_chi2(system: LinearSystem, previous: Array, current: Array) -> float:
    return _compute_chi2_per_bin(system, system.fold(current - previous))


def _compute_kolmogorov_distance(system: LinearSystem, previous: Array, current: Array) -> float:
    spectra = np.stack([previous, current])[:, : system.truth_bin_count] * system.truth_bin_mask
    cumulative_sums = spectra.cumsum(1)
    previous_cdf, current_cdf = safe_divide(cumulative_sums, cumulative_sums[:, -1:])
    return float(np.abs(previous_cdf - current_cdf).max())


STOPPING_RULES = {
    "chi2": StoppingRule(_compute_refolded_chi2, 1.0, "the refolded chi2 per bin"),
    "change": StoppingRule(_compute_step_chi2, 0.01, "the chi2 per bin between iterations"),
    "ks": StoppingRule(
        _compute_kolmogorov_distance, 0.01, "the Kolmogorov distance between iterations"
    ),
}


def find_stopping_iteration(
    rule: StoppingRule,
    tolerance: float | None,
    system: LinearSystem,
    initial_spectrum: Array,
    iterates: Iterable[Array],
) -> tuple[int, str]:
    """Return the first iteration count at which `rule` is met, and a description of the reason.

    If no iterate meets it, warn and return the last count.
    """
    tolerance = (
        rule.default_tolerance if tolerance is None else check_number("tolerance", tolerance)
    )
    previous = system.scale_to_data(initial_spectrum)
    for count, current in enumerate(iterates, 1):
        statistic = rule.compute_statistic(system, previous, current)
        if statistic <= tolerance:
            return count, f"{rule.description} fell to {statistic:.3g}, within {tolerance:g}"
        previous = current
    reason = (
        f"the limit of {count} iterations: {rule.description} is still {statistic:.3g}, "
        f"above {tolerance:g}"
    )
    warn(f"The iteration stopped at {reason}. Increase iterations or tolerance.")
    return count, reason
