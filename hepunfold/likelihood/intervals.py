"""The limit of a profile-likelihood interval from function values alone, by Brent's method.

The ratio fits use it where MINOS fails, and along the rays of a contour, whose deviance has a
different scale in each direction.
"""

from collections.abc import Callable

import numpy as np

INITIAL_STEP_FACTOR = 1.2  # the first step brackets the limit if the profile is about parabolic
LIMIT_TOLERANCE = 1e-4  # in units of the parameter's error


def find_interval_limit(
    compute_deviance: Callable[[float], float],
    best_value: float,
    error: float,
    sigmas: float,
    bound: float,
) -> float:
    """Return the value between `best_value` and `bound` at which the deviance is ``sigmas**2``.

    Steps of doubling length bracket the root. Returns `bound` if the deviance stays lower up to
    it.
    """
    from scipy.optimize import brentq

    def compute_excess_sigmas(value: float) -> float:
        # The square root is nearly linear in the value, so Brent's method needs few evaluations.
        return np.sqrt(max(compute_deviance(value), 0)) - sigmas

    inner_value, step = best_value, INITIAL_STEP_FACTOR * sigmas * error
    while inner_value != bound:
        outer_value = np.clip(bound, inner_value - step, inner_value + step)
        if compute_excess_sigmas(outer_value) > 0:
            tolerance = LIMIT_TOLERANCE * error
            return brentq(compute_excess_sigmas, inner_value, outer_value, xtol=tolerance)
        inner_value, step = outer_value, 2 * step
    return bound
