"""The deviance of counts whose expectation is uncertain, and its distribution at low counts."""

from dataclasses import dataclass

import numpy as np

from hepunfold.likelihood.distributions import MIN_POISSON_MEAN, ScaledPoissonLikelihood
from hepunfold.typing import Array

MIN_DISPERSION = 1e-30  # the Poisson limit, without a division by zero
# Above this mean, the mean deviance of a Poisson count is within 0.4% of that of a chi-square.
MAX_SUMMED_MEAN = 50
_COUNTS = np.arange(120.0)  # their Poisson probabilities sum to 1 up to MAX_SUMMED_MEAN
_LOG_FACTORIALS = np.cumsum(np.log(np.maximum(_COUNTS, 1)))
CHI2_CUMULANTS = 1, 2, 8  # of one degree of freedom
MIN_SKEWNESS = 0.01  # a chi-square with this skewness is normal for all practical purposes


@dataclass(frozen=True, eq=False)
class NegativeBinomialLikelihood(ScaledPoissonLikelihood):
    """Scaled Poisson counts of one dataset, whose means have the relative variances `dispersions`.

    It is the likelihood of Barlow and Beeston with one factor for each bin, which is profiled
    analytically. Only the methods that a maximization calls include the dispersions.
    """

    dispersions: Array

    def compute_log_likelihood(self, mean: Array) -> Array:
        """Return ln(L / L_saturated)."""
        counts, dispersions = self.observed, np.maximum(self.dispersions, MIN_DISPERSION)
        differences = np.maximum(mean, MIN_POISSON_MEAN) - counts
        # With log1p, no large terms cancel. The terms below the minimum are linear.
        log_ratios = np.log1p(differences / np.where(counts > 0, counts, np.inf))
        log_ratios += np.minimum(mean / MIN_POISSON_MEAN - 1, 0)
        log_factors = np.log1p(dispersions * differences / (1 + dispersions * counts))
        return log_ratios @ counts - log_factors @ (counts + 1 / dispersions)

    def compute_score(self, mean: Array) -> Array:
        """Return the first derivative of the log likelihood in each bin."""
        return super().compute_score(mean) / self.compute_variance_ratios(mean)

    def compute_information(self, mean: Array) -> Array:
        """Return a non-negative approximation to minus the second derivative in each bin."""
        return super().compute_information(mean) / self.compute_variance_ratios(mean)

    def compute_variance_ratios(self, mean: Array) -> Array:
        """Return the variance of each count over that of a Poisson count."""
        return 1 + self.dispersions * np.maximum(mean, 0)


def compute_deviance_cumulants(poisson_means: Array, basis: Array) -> Array:
    """Return the first three cumulants of a minimized deviance, given the fitted parameters.

    Each term contributes in proportion to one minus its leverage, without the part that is linear
    in the scores of the parameters. For Gaussian terms, the result is that of a chi-square.

    Parameters
    ----------
    poisson_means
        The fitted mean of each term, or infinity for a Gaussian term.
    basis
        Orthonormal columns that span the fitted directions, as [term, direction], in units of
        each term's standard deviation.
    """
    is_summed = poisson_means < MAX_SUMMED_MEAN
    means = np.maximum(poisson_means[is_summed, None], MIN_POISSON_MEAN)
    probabilities = np.exp(_COUNTS * np.log(means) - means - _LOG_FACTORIALS)
    deviances = 2 * (means - _COUNTS + _COUNTS * np.log(np.maximum(_COUNTS, 1) / means))
    scores = (_COUNTS - means) / np.sqrt(means)

    slopes = np.zeros(poisson_means.size)
    slopes[is_summed] = np.vecdot(probabilities, deviances * scores)
    fitted_slopes = (basis @ (slopes @ basis))[is_summed, None]
    mean_deviances = np.vecdot(probabilities, deviances)
    residuals = deviances - mean_deviances[:, None] - fitted_slopes * scores

    cumulants = np.outer(CHI2_CUMULANTS, np.ones(poisson_means.size))
    cumulants[0, is_summed] = mean_deviances
    cumulants[1:, is_summed] = [np.vecdot(probabilities, residuals**power) for power in (2, 3)]
    return cumulants @ np.maximum(1 - (basis**2).sum(1), 0)


def compute_p_value(value: float, cumulants: Array) -> float:
    """Return the probability above `value` of the shifted, scaled chi-square with `cumulants`."""
    from scipy.special import chdtrc

    mean, variance, third_cumulant = cumulants
    variance = max(variance, np.finfo(float).eps)
    ndf = 8 / max(third_cumulant / variance**1.5, MIN_SKEWNESS) ** 2
    return float(chdtrc(ndf, max(ndf + (value - mean) * np.sqrt(2 * ndf / variance), 0)))
