"""Weighted samples and weighted counts: effective sizes, resampling and toys; correlations."""

from statistics import NormalDist

import numpy as np

from hepunfold.linalg import safe_divide, split_covariance
from hepunfold.typing import Array

ONE_SIGMA = 0.6827  # the probability within one standard deviation of a normal distribution

# A content that cancels to zero counts as this many standard deviations, so its weight is finite.
MIN_CONTENT_SIGMAS = 1e-3
# A single entry gives sumw^2 / sumw2 = 1, up to the rounding of float32 histograms.
MIN_EFFECTIVE_COUNT = 0.99
# Below one effective entry, a weight above this multiple of the mean indicates cancellation.
MAX_WEIGHT_RATIO = 2
# Above this mean, counts are not exact in float64, and their distribution is normal.
MAX_POISSON_MEAN = 1e15


def convert_level_to_sigmas(level: float) -> float:
    """Return z such that a standard normal variable lies in [-z, z] with probability `level`."""
    return NormalDist().inv_cdf(0.5 + level / 2)


def compute_ess(weights: Array) -> float:
    """Return Kish's effective sample size ``(sum w)^2 / sum w^2``, or 0 if all weights are 0."""
    if not weights.any():
        return 0.0
    scaled_weights = weights / np.abs(weights).max()  # prevents overflow of the squares
    return float(scaled_weights.sum() ** 2 / np.square(scaled_weights).sum())


def normalize_log_weights(log_weights: Array) -> Array:
    """Return weights that sum to 1, given their logarithms."""
    from scipy.special import softmax

    return softmax(log_weights)


def compute_ess_from_log_weights(log_weights: Array) -> float:
    """Return `compute_ess` of ``exp(log_weights)``, or 0 if their maximum is not finite."""
    if not np.isfinite(log_weights.max()):
        return 0.0
    return compute_ess(normalize_log_weights(log_weights))


def resample_systematically(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Return `count` sorted indices by systematic resampling (Kitagawa 1996).

    Index i occurs ``count * w_i / sum(w)`` times, rounded up or down.
    """
    cumulative_weights = np.cumsum(weights)
    quantiles = (np.arange(count) + rng.random()) / count
    return np.searchsorted(cumulative_weights[:-1], quantiles * cumulative_weights[-1])


def compute_event_weights(values: Array, variances: Array) -> Array:
    """Return the weight ``variance / content`` of one event in each bin of the last axis.

    In a bin without a positive content and variance, the weight is interpolated linearly
    between the nearest bins that have both.
    """
    contents = np.maximum(np.abs(values), MIN_CONTENT_SIGMAS * np.sqrt(variances))
    weights = np.atleast_2d(safe_divide(variances, contents))
    bin_indices = np.arange(weights.shape[1])
    for row, row_values in zip(weights, np.atleast_2d(values), strict=True):
        is_defined = (row > 0) & (row_values > 0)
        if not is_defined.any():
            row[:] = row.max() or 1
        elif not is_defined.all():
            row[:] = np.interp(bin_indices, bin_indices[is_defined], row[is_defined])
    return weights.reshape(values.shape)


def draw_effective_counts(
    expected: Array,
    event_weights: Array,
    rng: np.random.Generator,
    shape: tuple[int, ...] | None = None,
) -> Array:
    """Draw ``n ~ Poisson(expected / event_weights)``, with a mean of at least 0.

    ``n * event_weights`` has the scaled Poisson distribution (Bohm and Zech, arXiv:1309.1287).
    """
    return rng.poisson(np.maximum(safe_divide(expected, event_weights), 0), shape).astype(float)


def draw_weighted_counts(
    sumw: Array, sumw2: Array, rng: np.random.Generator, toy_count: int | None = None
) -> tuple[Array, Array]:
    """Draw toys of sums of weights, with mean `sumw` and variance `sumw2`.

    A bin is scaled Poisson, or normal where weights of both signs cancel. A bin whose `sumw2`
    is zero or NaN is constant.

    Returns
    -------
    sumw, sumw2
        The toys, with a first axis of length `toy_count` if that is given.
    """
    shape = sumw.shape if toy_count is None else (toy_count, *sumw.shape)
    variances = np.nan_to_num(sumw2)
    event_weights = safe_divide(variances, sumw)
    effective_counts = safe_divide(sumw, event_weights)
    mean_weight = safe_divide(variances.sum(), np.abs(sumw).sum())
    is_cancelled = (effective_counts <= MIN_EFFECTIVE_COUNT) & (
        event_weights > MAX_WEIGHT_RATIO * mean_weight
    )
    is_poisson = (event_weights > 0) & ~is_cancelled & (effective_counts < MAX_POISSON_MEAN)

    toy_sumw = event_weights * draw_effective_counts(sumw * is_poisson, event_weights, rng, shape)
    toy_sumw2 = np.where(is_poisson, toy_sumw * event_weights, sumw2)
    is_normal = ~is_poisson
    noise = rng.standard_normal(toy_sumw[..., is_normal].shape)
    toy_sumw[..., is_normal] = sumw[is_normal] + noise * np.sqrt(variances[is_normal])
    return toy_sumw, toy_sumw2


def compute_inflation_factors(cov: Array) -> Array:
    """Return ``C_ii (C^-1)_ii``, which is ``1 / (1 - rho^2)`` for the global correlation rho.

    It is 0 for a bin without variance, and about 1e15 for a bin that the others determine.
    """
    correlation, sigma = split_covariance(cov)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    min_eigenvalue = np.finfo(float).eps * max(eigenvalues.max(), 1)
    return (sigma > 0) * (eigenvectors**2 @ (1 / np.maximum(eigenvalues, min_eigenvalue)))
