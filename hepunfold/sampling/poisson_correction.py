"""Correct the transport map for the Poisson likelihood, in yields with a gamma shape below 1.

The Gaussian site of a measured bin with a few events has a much lighter upper tail than its
likelihood. A gamma prior does not suppress that tail, so rare draws would get very large weights.
The latent variable of each such yield therefore first passes through a piecewise linear map:

1. Move the yield through a grid of its latent variable, with the preceding parameters at their
   means.
2. Compute the ratio of each measured bin's likelihood to its site, averaged over the other
   parameters.
3. Tabulate the quantiles of the standard normal times the product of these ratios.
"""

import numpy as np
from scipy.special import logsumexp, softmax

from hepunfold.sampling.expectation_propagation import GaussianFactors
from hepunfold.sampling.gamma_normal import LATENT_VALUES, compute_quantiles, locate_in_grid
from hepunfold.typing import Array

LATENT_GRID = np.linspace(-7, 9, 81)
MIN_SHIFT_SIGMAS = 1.0  # a site is accurate for a measured bin whose expectation moves less
MIN_RESIDUAL_FRACTION = 1e-3  # of a variance; keeps the average over other parameters defined
# The ratio holds only at the means of the preceding parameters, so it is bounded on both sides:
# by a constant from below, and from above by a normal with this precision and log normalization.
MIN_RATIO = 0.7
MIN_TAIL_PRECISION, MAX_LOG_DENSITY = 0.3, 1.0


def tabulate_corrections(
    whitened: Array,
    log_densities: Array,
    jacobian: Array,
    expected: Array,
    variances: Array,
    observed: Array,
    sites: GaussianFactors,
) -> Array:
    """Return the corrected latent variables at `LATENT_VALUES`, [yield, latent value].

    Parameters
    ----------
    whitened
        The z of each yield at `LATENT_GRID`, [yield, latent value].
    log_densities
        The unnormalized log density of the latent variable there, under the sites.
    jacobian
        ``d expected / d z``, [yield, measured bin].
    expected, variances
        The mean and the variance of each measured bin's expectation, in effective events.
    """
    max_shifts = np.abs(jacobian) * np.abs(whitened).max(1, keepdims=True)
    is_affected = (observed > 0) & (max_shifts > MIN_SHIFT_SIGMAS * np.sqrt(observed))
    yields, bins = np.nonzero(is_affected)
    slopes = jacobian[is_affected]
    residual_variances = np.maximum(
        variances[bins] - slopes**2, MIN_RESIDUAL_FRACTION * variances[bins]
    )
    log_normal = -(LATENT_GRID**2) / 2
    log_ratios = log_densities - log_normal
    bin_log_ratios = _compute_log_mean_ratio(
        expected[bins] + slopes * whitened[yields].T,
        residual_variances,
        observed[bins],
        GaussianFactors(sites.precision[bins], sites.linear[bins]),
    )
    np.add.at(log_ratios, yields, bin_log_ratios.T)

    log_ratios -= logsumexp(log_ratios, axis=1, b=softmax(log_normal), keepdims=True)
    log_density = np.minimum(
        log_normal + np.maximum(log_ratios, np.log(MIN_RATIO)),
        MIN_TAIL_PRECISION * log_normal + MAX_LOG_DENSITY,
    )
    log_density[:, [0, -1]] = -np.inf  # the quantiles then increase strictly
    return compute_quantiles(LATENT_GRID, softmax(log_density, axis=1))


def apply_correction(latent: Array, table: Array) -> tuple[Array, Array]:
    """Map `latent` by one row of `tabulate_corrections`. Also returns the log derivatives."""
    cells, offsets = locate_in_grid(latent, LATENT_VALUES)
    slopes = np.diff(table)
    log_derivatives = np.log(slopes / np.diff(LATENT_VALUES))
    return table[cells] + offsets * slopes[cells], log_derivatives[cells]


def _compute_log_mean_ratio(
    mean: Array, variance: Array, observed: Array, sites: GaussianFactors
) -> Array:
    """Return the log of the Poisson factor over its site, averaged over a normal expectation mu.

    The integral is by Laplace's method in ln mu, up to a term that does not depend on `mean`.
    """
    precision = np.maximum(1 / variance - sites.precision, MIN_RESIDUAL_FRACTION / variance)
    linear, exponent = mean / variance - 1 - sites.linear, observed + 1
    # The positive root of precision mu^2 - linear mu = exponent, without cancellation.
    reference = np.exp(np.arcsinh(linear / (2 * np.sqrt(precision * exponent))))
    mode = reference * np.sqrt(exponent / precision)
    log_site = sites.linear * mode - sites.precision * mode**2 / 2
    log_peak = exponent * np.log(mode) - mode - log_site - (mode - mean) ** 2 / (2 * variance)
    return log_peak - np.log1p(reference**2) / 2
