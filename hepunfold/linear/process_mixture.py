"""The posterior of a Gaussian process whose amplitude and length are marginalized on a grid."""

import numpy as np

from hepunfold.linear.products import as_row
from hepunfold.typing import Array

AMPLITUDES = np.geomspace(1e-4, 30, 32)  # the factors on the prior standard deviations
CHOLESKY_JITTER = 1e-12  # relative: exceeds the rounding error of the covariance


def compute_mixture_posterior(
    eigenvalues: Array, vectors: Array, scores: Array, grid_prior: Array
) -> tuple[Array, Array]:
    """Return the posterior mean of the coefficients, and F for which F F' is their covariance.

    The first three arguments may have a first axis of datasets.

    Parameters
    ----------
    eigenvalues, scores
        The data's precision along each mode, and the gradient of their log likelihood at zero, as
        [length, mode].
    vectors
        The modes, as [length, coefficient, mode]. They are independent in the prior, where they
        have the variance 1 at an amplitude of 1, and in the likelihood.
    grid_prior
        The prior probabilities, which broadcast to [length, amplitude].
    """
    # These arrays have the axes (..., length, amplitude, mode).
    scores = as_row(scores)
    precision_ratios = 1 + AMPLITUDES[:, None] ** 2 * as_row(np.maximum(eigenvalues, 0))
    variances = AMPLITUDES[:, None] ** 2 / precision_ratios
    log_weights = (variances * scores**2 - np.log(precision_ratios)).sum(-1, keepdims=True) / 2
    log_weights += np.log(grid_prior)[..., None]
    weights = np.exp(log_weights - log_weights.max((-3, -2), keepdims=True))
    weights /= weights.sum((-3, -2), keepdims=True)

    means = (variances * scores) @ vectors.mT
    mean = (weights * means).sum((-3, -2))
    deviations = means - mean[..., None, None, :]
    covariances = (vectors * (weights * variances).sum(-2, keepdims=True)) @ vectors.mT
    covariance = (covariances + deviations.mT @ (weights * deviations)).sum(-3)
    return mean, np.linalg.cholesky(covariance * (1 + CHOLESKY_JITTER * np.eye(mean.shape[-1])))
