"""The standard normal distribution, and its truncation to intervals that may lie far in a tail.

`scipy.stats.truncnorm` computes the same, but its overhead would dominate the sampler's inner loop.
"""

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri, ndtri_exp

from hepunfold.typing import Array, IndexArray

LOG_SQRT_TWO_PI = 0.5 * np.log(2 * np.pi)
MAX_TAIL_SIGMAS = 40  # the density underflows beyond this, so it can replace an infinite limit
MIN_VARIANCE = 1e-10  # below this, the variance is the rounding error of a difference
MAX_LOG_PROBABILITY = -1e-300  # a probability of exactly 1 has an infinite quantile
# Within these limits, a probability neither underflows nor loses its distance from 1 to rounding.
MIN_DIRECT_PROBABILITY, MAX_DIRECT_PROBABILITY = 1e-290, 1 - 1e-6
SKEW_MEAN_OFFSET = 0.6036  # 1/4 + 1/sqrt(8), which gives the skew term a mean of zero
SKEW_BLOCK_SIZE = 16  # rows for each vectorized operation, so that they stay in the CPU cache


def compute_normal_log_density(points: Array) -> Array:
    """Return the standard normal log density of `points`, [..., dimension, point]."""
    squared_norms = np.einsum("...ij,...ij->...j", points, points)
    return -squared_norms / 2 - points.shape[-2] * LOG_SQRT_TWO_PI


def map_to_categories(values: Array, probabilities: Array) -> IndexArray:
    """Map standard normal `values` to indices that occur with `probabilities`."""
    return np.searchsorted(np.cumsum(probabilities)[:-1], ndtr(values))


def apply_skew(latent: Array, skew: Array) -> tuple[Array, Array]:
    """Transform each row u of `latent` monotonically, with the derivative ``1 + skew u`` near 0.

    The long tail grows quadratically, which makes it exponential. In the short tail the derivative
    returns to 1, because a tail that is too light would give rare, very large weights.

    Returns the transformed values and their log derivatives, both in the shape of `latent`.
    """
    skewed, log_derivatives = latent.copy(), np.zeros(latent.shape)
    skewed_rows = np.flatnonzero(skew)
    for start in range(0, skewed_rows.size, SKEW_BLOCK_SIZE):
        block = skewed_rows[start : start + SKEW_BLOCK_SIZE]
        block_skew = skew[block, None]
        oriented = latent[block] * np.sign(block_skew)  # positive in the long tail
        envelope = np.exp(-0.5 * np.minimum(oriented, 0) ** 2)
        log_derivatives[block] = np.log(1 + np.abs(block_skew) * oriented * envelope)
        skewed[block] += block_skew * (
            0.5 * np.maximum(oriented, 0) ** 2 - envelope + SKEW_MEAN_OFFSET
        )
    return skewed, log_derivatives


def compute_truncated_moments(lower: Array, upper: Array) -> tuple[Array, Array]:
    """Return the mean and the variance of a standard normal truncated to [lower, upper]."""
    sign, lower, upper = _reflect_to_upper_tail(lower, upper)
    upper = np.minimum(upper, np.maximum(lower, 0) + MAX_TAIL_SIGMAS)
    log_mass = _subtract_log_probabilities(log_ndtr(-lower), log_ndtr(-upper))
    lower_density = np.exp(-(lower**2) / 2 - LOG_SQRT_TWO_PI - log_mass)
    upper_density = np.exp(-(upper**2) / 2 - LOG_SQRT_TWO_PI - log_mass)
    mean = lower_density - upper_density
    variance = 1 + (lower - mean) * lower_density - (upper - mean) * upper_density
    return sign * mean, np.clip(variance, MIN_VARIANCE, 1)


def map_to_truncated_normal(
    values: Array, lower: Array, upper: Array | None
) -> tuple[Array, Array]:
    """Map standard normal `values` to the same quantiles of the normal truncated to [lower, upper].

    Also returns the log probability of the interval. ``upper=None`` is a faster ``upper=inf``.
    """
    if upper is None:
        return _map_to_upper_tail(values, lower)
    sign, lower, upper = _reflect_to_upper_tail(lower, upper)
    lower_log_survival, upper_log_survival = log_ndtr(-lower), log_ndtr(-upper)
    log_survival = np.logaddexp(
        lower_log_survival + log_ndtr(-sign * values), upper_log_survival + log_ndtr(sign * values)
    )
    quantiles = -sign * ndtri_exp(np.minimum(log_survival, MAX_LOG_PROBABILITY))
    return quantiles, _subtract_log_probabilities(lower_log_survival, upper_log_survival)


def _map_to_upper_tail(values: Array, lower: Array) -> tuple[Array, Array]:
    """Map to the normal above `lower`. Log probabilities are slower, so only the tails use them."""
    mass = np.maximum(ndtr(-lower), MIN_DIRECT_PROBABILITY)
    survival = mass * ndtr(-values)
    quantiles, log_mass = -ndtri(survival), np.log(mass)
    is_extreme = (survival <= MIN_DIRECT_PROBABILITY) | (survival > MAX_DIRECT_PROBABILITY)
    if (extreme := np.flatnonzero(is_extreme)).size:
        log_mass[extreme] = log_ndtr(-lower[extreme])
        quantiles[extreme] = -ndtri_exp(log_mass[extreme] + log_ndtr(-values[extreme]))
    return quantiles, log_mass


def _reflect_to_upper_tail(lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Reflect intervals with a negative midpoint, so that log survival functions stay precise.

    Returns the sign of the reflection and the new limits.
    """
    is_reflected = -upper > lower
    return (
        np.where(is_reflected, -1, 1),
        np.where(is_reflected, -upper, lower),
        np.where(is_reflected, -lower, upper),
    )


def _subtract_log_probabilities(log_larger: Array, log_smaller: Array) -> Array:
    """Return ``ln(exp(log_larger) - exp(log_smaller))``."""
    return log_larger + np.log(-np.expm1(log_smaller - log_larger))
