"""Operations on log importance weights that the samplers share."""

import warnings

import numpy as np
from scipy.special import logsumexp

from hepunfold.errors import FitError
from hepunfold.statistics import (
    compute_ess_from_log_weights,
    normalize_log_weights,
    resample_systematically,
)
from hepunfold.typing import Array, IndexArray

MIN_LOG_WEIGHT = -1e300  # replaces -inf, whose differences would be NaN
MIN_NONZERO_WEIGHT_COUNT = 10  # fewer draws cannot represent a distribution
EXPONENT_BACKTRACKING_FACTOR = 0.8  # finds the largest admissible exponent to within 20%
MIN_PARETO_WEIGHT_COUNT = 50  # the tail that is fitted is a fifth of so few weights
MIN_PARTICLE_EFFICIENCY = 0.7  # resampling more often gains less ESS than it costs time


class ParticleResampler:
    """The running weights and the genealogy of the draws of a particle filter.

    Attributes
    ----------
    ancestors
        The initial draw from which each draw descends, in increasing order.
    """

    def __init__(self, draw_count: int, rng: np.random.Generator) -> None:
        self.ancestors = np.arange(draw_count)
        self._log_weights, self._rng = np.zeros(draw_count), rng

    def reweight(self, log_factors: Array) -> None:
        """Multiply the weights by ``exp(log_factors)``. A NaN counts as a weight of zero."""
        self._log_weights = np.fmax(self._log_weights + log_factors, MIN_LOG_WEIGHT)

    def is_degenerate(self) -> bool:
        """Return True if the weights are uneven enough to resample."""
        weights = np.exp(self._log_weights - self._log_weights.max())
        return bool(weights.sum() ** 2 < MIN_PARTICLE_EFFICIENCY * weights.size * weights @ weights)

    def resample(self) -> tuple[IndexArray, Array]:
        """Return the parent of each new draw, and the log of its expected number of copies.

        Dividing by that number keeps the final weights exact, whatever the running weights are.
        """
        log_multiplicities = self._log_weights - self._log_weights.max()
        log_multiplicities -= compute_log_mean_weight(log_multiplicities)
        parents = resample_indices(log_multiplicities, self.ancestors.size, self._rng)
        self.ancestors = self.ancestors[parents]
        self._log_weights = np.zeros(parents.size)
        return parents, log_multiplicities[parents]


def compute_log_mean_weight(log_weights: Array) -> float:
    """Return the log of the mean weight, which estimates the log evidence."""
    return float(logsumexp(log_weights) - np.log(log_weights.size))


def estimate_pareto_k(log_weights: Array) -> float:
    """Return the shape of a generalized Pareto fit to the largest weights (arXiv:1507.02646).

    The weights have a finite variance below 0.5, and estimates are unreliable above 0.7. It is 0
    if the largest weights are equal, and infinite if too few are nonzero.
    """
    from arviz_stats.base import array_stats  # imported here, as it imports scipy.stats

    weights = np.exp(log_weights[np.isfinite(log_weights)] - log_weights.max())
    if np.count_nonzero(weights) < MIN_PARETO_WEIGHT_COUNT:
        return np.inf
    with warnings.catch_warnings(action="ignore"):  # about short and constant tails
        pareto_k = float(array_stats.pareto_khat(weights[None, weights > 0], r_eff=1, tail="right"))
    return 0.0 if np.isnan(pareto_k) else pareto_k


def resample_indices(log_weights: Array, count: int, rng: np.random.Generator) -> IndexArray:
    """Return `count` sorted indices by systematic resampling."""
    return resample_systematically(normalize_log_weights(log_weights), count, rng)


def find_tempering_exponent(
    log_weights: Array, min_efficiency: float, max_exponent: float = 1.0
) -> float:
    """Backtrack from `max_exponent` until ``weights ** exponent`` reach `min_efficiency`.

    The efficiency is the ESS over the number of nonzero weights.
    """
    nonzero_count = np.isfinite(log_weights).sum()
    if nonzero_count < MIN_NONZERO_WEIGHT_COUNT:
        raise FitError(
            f"The prior is zero almost everywhere that the data allow: {nonzero_count} of "
            f"{log_weights.size} draws have a nonzero density. Pass simple limits as bounds, and "
            "make the log density of prior finite elsewhere."
        )
    exponent = max_exponent
    while compute_ess_from_log_weights(exponent * log_weights) < min_efficiency * nonzero_count:
        exponent *= EXPONENT_BACKTRACKING_FACTOR
    return exponent


def increase_inverse_temperature(
    beta: float, log_weights: Array, min_efficiency: float
) -> tuple[float, float]:
    """Return the next `beta` of adaptive tempering, at most 1, and its increment."""
    increment = find_tempering_exponent(log_weights, min_efficiency, 1 - beta)
    return (1.0 if increment == 1 - beta else beta + increment), increment
