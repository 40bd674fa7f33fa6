"""A linear Gaussian model ``y = D a + noise``, with unit noise and a normal prior on a."""

import numpy as np

from hepunfold.shape.basis import ModeKind
from hepunfold.typing import Array

# The prior variances at the start, by `ModeKind`. That of the constants is not estimated.
INITIAL_VARIANCES = np.array([10, 1.0, 1e-2])
MAX_VARIANCES = np.array([10, 100, 10])
ITERATION_COUNT = 6  # fixed, so that the variances are continuous functions of the data
# A kind of modes is switched on between these increases of twice the log marginal likelihood.
MIN_SIGNIFICANCE, FULL_SIGNIFICANCE = 2, 12
STRENGTH_SIGNIFICANCE = 4  # from which a response follows the shape in full
MIN_MODE_COUNT = 1e-6  # avoids 0 / 0 for a kind that the data do not constrain
RIDGE = 1e-13  # relative to the largest element; keeps the matrix regular at any number of events


def compute_gain(design: Array, prior_variances: Array) -> Array:
    """Return K, as [mode, observation], such that the posterior mean of a is ``K y``."""
    if len(design) > prior_variances.size:
        basis, triangle = np.linalg.qr(design)
        return compute_gain(triangle, prior_variances) @ basis.T
    scaled_design = design * prior_variances
    return np.linalg.solve(_add_noise(scaled_design @ design.T), scaled_design).T


def _add_noise(covariance: Array) -> Array:
    size = covariance.shape[-1]
    return covariance + (1 + RIDGE * covariance.max()) * np.eye(size)


def fit_prior_variances(design: Array, observations: Array, kinds: Array) -> tuple[Array, float]:
    """Return the variance of each mode, which depends on its kind, and a strength from 0 to 1.

    The variances maximize the marginal likelihood, by the fixed-point iteration of MacKay (1992).
    They and the strength fall continuously to zero unless they raise it significantly.
    """
    if len(design) > kinds.size:
        basis, design = np.linalg.qr(design)
        observations = observations @ basis
    variances = INITIAL_VARIANCES
    kernels = (design * (kinds == np.arange(len(ModeKind))[:, None, None])) @ design.T
    for _ in range(ITERATION_COUNT):
        precision = np.linalg.inv(_add_noise(np.tensordot(variances, kernels, 1)))
        weighted = precision @ observations
        ratios = (kernels @ weighted @ weighted) / (
            (kernels * precision).sum((1, 2)) + MIN_MODE_COUNT
        )
        variances = (variances * ratios).clip(0, MAX_VARIANCES)
        variances[ModeKind.CONSTANT] = INITIAL_VARIANCES[ModeKind.CONSTANT]

    # -2 ln L with the constants only, with the lines too, and with all modes.
    covariances = _add_noise((variances[:, None, None] * kernels).cumsum(0))
    deviances = np.linalg.solve(covariances, observations) @ observations
    deviances += np.linalg.slogdet(covariances).logabsdet
    significances = deviances[[0, 0, 1]] - deviances[2]
    fractions = np.interp(significances, [MIN_SIGNIFICANCE, FULL_SIGNIFICANCE], [0, 1]) ** 3
    fractions[ModeKind.CONSTANT] = 1
    strength = np.interp(significances.max(), [MIN_SIGNIFICANCE, STRENGTH_SIGNIFICANCE], [0, 1])
    return (fractions * variances)[kinds], float(strength)
