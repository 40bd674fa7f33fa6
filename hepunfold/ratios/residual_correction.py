"""A correction of a classifier's log ratio for narrow structure along single features.

The correction is additive in the features. For one feature after another, the residuals of the
logistic loss are histogrammed in fine bins, and the correction takes one Newton step under a
Gaussian process prior. The variance and length scale of the prior maximize the marginal likelihood
(Rasmussen and Williams, Gaussian Processes for Machine Learning, chapters 2 and 5).

Without it, the networks oversmooth such structure. For a 15% modulation in one of three features
and 50,000 events, OmniFold then differs from finely binned iterative Bayes by 4.8 standard
deviations (RMS), and with it by 0.2.
"""

from statistics import NormalDist

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.ratios.events import sum_by_bin
from hepunfold.ratios.folds import NOMINAL_MEMBERS
from hepunfold.typing import Array

# The bins are uniform in z, the quantile transform of a feature to a standard normal.
BIN_COUNT = 100
BIN_CENTERS = np.linspace(-3, 3, BIN_COUNT)
EDGE_QUANTILES = [NormalDist().cdf(z) for z in (BIN_CENTERS[1:] + BIN_CENTERS[:-1]) / 2]


def _build_rbf_kernel(length_scale: float) -> Array:
    return np.exp(-0.5 * (np.subtract.outer(BIN_CENTERS, BIN_CENTERS) / length_scale) ** 2)


# The grid of hyperparameters. The shortest length scale in z is about one bin.
KERNELS = [_build_rbf_kernel(length_scale) for length_scale in (0.05, 0.1, 0.2, 0.4, 0.8)]
KERNEL_VARIANCES = np.geomspace(1e-3, 1, 30) ** 2
MIN_LOG_BAYES_FACTOR = 1.5  # for significant structure, before the trials factor of the features

# All members share the curvature of the first. The Newton step of a member with more than twice
# that curvature in a bin would increase its residual, and diverge over OmniFold's iterations.
MAX_CURVATURE_RATIO = 1.5
MAX_CORRECTION = 2.0  # of a log ratio; the loss is not quadratic over a larger range

FIXED_PRIOR_STD = 0.1  # of the two terms below, whose variance is not fitted: 10% in the ratio
UNSMOOTHED_LENGTH_SCALE = 0.1  # in z: about two bins

# A quadratic in z is always fitted, which removes training noise from each mean and width.
QUADRATIC_PRIOR_COV = FIXED_PRIOR_STD**2 * (
    1 + np.outer(BIN_CENTERS, BIN_CENTERS) + np.outer(BIN_CENTERS**2, BIN_CENTERS**2) / 4
)
# The replica that measures the smoothing uncertainty also fits insignificant narrow structure.
UNSMOOTHED_PRIOR_COV = FIXED_PRIOR_STD**2 * _build_rbf_kernel(UNSMOOTHED_LENGTH_SCALE)


class ResidualCorrection:
    """The corrections of successive classifiers of the same events.

    The prior variances never decrease between calls of `apply`. Structure that one iteration
    detects is thus also fitted in the next, where its residual is too small to be significant.

    Parameters
    ----------
    events
        Of shape (events, features).
    training_count
        The number of leading events that have weights and define the bins. The others are only
        corrected.
    """

    def __init__(self, events: Array, training_count: int) -> None:
        self._edges = [np.quantile(column, EDGE_QUANTILES) for column in events[:training_count].T]
        self._bin_indices = self._find_bins(events)
        self._bin_corrections: list[Array] = []
        self._kernel_variances = np.zeros((events.shape[1], len(KERNELS)))

    def apply(self, log_ratios: Array, weights: Array, has_unsmoothed_replica: bool) -> Array:
        """Return the corrected ``log_ratios[event, member]``.

        Parameters
        ----------
        weights
            ``weights[event, member, class]`` of the training events. Class 1 is the numerator.
        has_unsmoothed_replica
            If True, the last member also fits structure that is not significant.
        """
        from scipy.special import expit

        training_count, feature_count = len(weights), len(self._bin_indices)
        numerator_weights = weights[..., 1]
        total_weights = weights[..., 0] + numerator_weights
        probabilities = expit(log_ratios[:training_count])
        # The gradient and the negative second derivative of each event's log likelihood.
        residuals = numerator_weights - total_weights * probabilities
        curvatures = total_weights * probabilities * (1 - probabilities)

        corrected, self._bin_corrections = log_ratios.copy(), []
        for bin_indices, variances in zip(self._bin_indices, self._kernel_variances, strict=True):
            pulls, inverse_noise = _standardize_binned_residuals(
                bin_indices[:training_count], residuals, curvatures
            )
            mean_pulls = pulls[:, NOMINAL_MEMBERS].mean(1)
            selected_variances = _select_kernel_variances(mean_pulls, inverse_noise, feature_count)
            np.maximum(variances, selected_variances, out=variances)

            prior_cov = QUADRATIC_PRIOR_COV + np.tensordot(variances, KERNELS, 1)
            bin_corrections = _compute_posterior_mean(prior_cov, pulls, inverse_noise)
            if has_unsmoothed_replica:
                bin_corrections[:, -1:] = _compute_posterior_mean(
                    prior_cov + UNSMOOTHED_PRIOR_COV, pulls[:, -1:], inverse_noise
                )
            bin_corrections = bin_corrections.clip(-MAX_CORRECTION, MAX_CORRECTION)
            self._bin_corrections.append(bin_corrections[:, NOMINAL_MEMBERS])
            event_corrections = bin_corrections.astype(np.float32)[bin_indices]
            corrected += event_corrections
            residuals -= curvatures * event_corrections[:training_count]
        return corrected

    def predict_corrections(self, events: Array) -> Array:
        """Return the last ``corrections[event, nominal member]`` of `apply`, at other `events`."""
        by_feature = zip(self._bin_corrections, self._find_bins(events), strict=True)
        return np.sum([corrections[bin_indices] for corrections, bin_indices in by_feature], 0)

    def _find_bins(self, events: Array) -> list[Array]:
        return list(map(np.searchsorted, self._edges, events.T, strict=True))


def _standardize_binned_residuals(
    bin_indices: Array, residuals: Array, curvatures: Array
) -> tuple[Array, Array]:
    """Return ``pulls[bin, member]`` and ``inverse_noise[bin]``, the latter from the first member.

    For a true correction c, ``pulls = inverse_noise * c`` plus standard normal noise.
    """
    member_curvatures = sum_by_bin(bin_indices, curvatures, BIN_COUNT).clip(0)
    curvature_sums = member_curvatures[:, 0]
    damping = safe_divide(MAX_CURVATURE_RATIO * curvature_sums[:, None], member_curvatures, 1)
    residual_sums = sum_by_bin(bin_indices, residuals, BIN_COUNT) * np.minimum(damping, 1)
    observed_variances = np.bincount(bin_indices, residuals[:, 0].astype(float) ** 2, BIN_COUNT)
    # The observed variance of a bin with few events can be too small by chance.
    dispersion = safe_divide(observed_variances.sum(), curvature_sums.sum())
    sigma = np.sqrt(np.maximum(observed_variances, curvature_sums * dispersion))
    return safe_divide(residual_sums, sigma[:, None]), safe_divide(curvature_sums, sigma)


def _select_kernel_variances(pulls: Array, inverse_noise: Array, trial_count: int) -> Array:
    """Return a variance for each kernel: 0, except for the best kernel if it is significant."""
    log_bayes_factors = np.array(
        [_compute_log_bayes_factors(kernel, pulls, inverse_noise) for kernel in KERNELS]
    )
    max_log_bayes_factor = log_bayes_factors.max()
    if not max_log_bayes_factor > MIN_LOG_BAYES_FACTOR + np.log(trial_count):
        return np.zeros(len(KERNELS))
    return (log_bayes_factors == max_log_bayes_factor) @ KERNEL_VARIANCES


def _compute_log_bayes_factors(kernel: Array, pulls: Array, inverse_noise: Array) -> Array:
    """Return the log marginal likelihood at each of `KERNEL_VARIANCES`, relative to pure noise."""
    eigenvalues, eigenvectors = np.linalg.eigh(kernel * np.outer(inverse_noise, inverse_noise))
    signal_to_noise = np.outer(KERNEL_VARIANCES, np.maximum(eigenvalues, 0))
    chi2_reductions = signal_to_noise / (1 + signal_to_noise) @ (pulls @ eigenvectors) ** 2
    return (chi2_reductions - np.log1p(signal_to_noise).sum(1)) / 2


def _compute_posterior_mean(prior_cov: Array, pulls: Array, inverse_noise: Array) -> Array:
    """Return the Gaussian process estimate of the correction [bin, member]."""
    cross_cov = prior_cov * inverse_noise
    pull_cov = np.eye(BIN_COUNT) + inverse_noise[:, None] * cross_cov
    return cross_cov @ np.linalg.solve(pull_cov, pulls)
