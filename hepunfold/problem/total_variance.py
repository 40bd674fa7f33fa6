"""Keep a correlated covariance from pulling the total down (Peelle's pertinent puzzle).

A normalization term of relative size s that was computed from the data lets a fit scale them down,
which shrinks their misfit: the total falls by the factor ``1 / (1 + s^2 chi2)``. A prior or a
penalty pulls in the same way. The fit therefore uses the covariance conditioned on a weighted total
``a' d``, which is ``C - C a a' C / (a' C a)``, and the removed term is propagated afterwards.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hepunfold.linalg import (
    CHI2_RANK_RTOL,
    compute_matrix_power,
    safe_divide,
    split_covariance,
    to_dense,
)
from hepunfold.problem.dataset import Dataset
from hepunfold.problem.problem import Problem
from hepunfold.problem.template_fit import estimate_reference_truth
from hepunfold.typing import Array, BoolArray, IndexArray

# Nothing is removed unless correlations multiply the variance of the total by this factor, and a
# fit could pull the total by this many sigmas.
MIN_VARIANCE_RATIO, MIN_PULL_SIGMAS = 2, 0.2
# A part of the total's variance remains, so that the covariance is regular. It allows this pull.
REMAINING_PULL_SIGMAS = 0.03
MIN_REMAINING_FRACTION = 1e-5  # far above the eigenvalue at which a covariance counts as singular
# A fit of non-negative bins cannot be held at a total that the uncorrelated errors allow to be 0.
MIN_SIGNAL_SIGMAS = 3
# A bias counts this many times as much as an error. A covariance that was computed from the data
# overstates the precision of the weights that it pulls, which would leave a third of a sigma.
BIAS_WEIGHT = 4
MAX_NNLS_ITERATIONS_PER_COLUMN = 30  # SciPy's default of 3 fails for ill-conditioned responses


class TotalShift(NamedTuple):
    """The term ``outer(values, values)`` that was removed from the covariance of the data.

    `signal_fraction` is the relative change of the total signal that `values` cause.
    """

    values: Array
    signal_fraction: float


def split_total_variance(
    problem: Problem, data: Dataset, bin_mask: BoolArray, *, has_prior: bool
) -> tuple[Dataset, TotalShift | None]:
    """Return `data` with the covariance to fit with, and the term to propagate, if any.

    The fit uses the measured bins `bin_mask`, and has a prior or a penalty if `has_prior`.
    """
    if data.cov is None:
        return data, None
    bins = np.flatnonzero(bin_mask & (np.diag(data.cov) > 0))
    cov, mean_data = data.cov[np.ix_(bins, bins)], data.mean_dataset
    if np.count_nonzero(cov) == bins.size:
        return data, None
    correlation, sigma = split_covariance(cov)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    matrix = safe_divide(to_dense(problem.matrix), problem.acceptance[:, None])[bins]
    signals = matrix * estimate_reference_truth(problem, mean_data)
    if eigenvalues[0] < CHI2_RANK_RTOL * eigenvalues[-1] or signals.sum() <= 0:
        return data, None

    whitening = (eigenvectors / np.sqrt(eigenvalues)).T / sigma
    system = _WeightedSystem(problem, bins, mean_data.values[bins], matrix, signals, cov, whitening)
    chi2 = system.compute_misfit()
    if data.values.ndim > 1:  # each dataset has the fluctuations that their mean lacks
        chi2 += max(bins.size - int(problem.truth_bin_mask.sum()), 1)
    weights = system.select_total_weights(chi2)
    variance = weights @ cov @ weights
    uncorrelated_variance = weights**2 @ system.conditional_variances
    # A prior pulls like one unit of chi2 for each truth bin.
    pull_sigmas = (chi2 + has_prior * problem.truth_bin_mask.sum()) * np.sqrt(variance)
    total = weights @ system.net_values
    if (
        variance < MIN_VARIANCE_RATIO * uncorrelated_variance
        or pull_sigmas < MIN_PULL_SIGMAS
        or total < MIN_SIGNAL_SIGMAS * np.sqrt(uncorrelated_variance)
    ):
        return data, None

    removed_fraction = 1 - max(REMAINING_PULL_SIGMAS / pull_sigmas, MIN_REMAINING_FRACTION)
    shift = data.cov[:, bins] @ weights * np.sqrt(removed_fraction / variance)
    conditioned_data = replace(data, cov=data.cov - np.outer(shift, shift))
    return conditioned_data, TotalShift(shift, float(weights @ shift[bins] / total))


class _WeightedSystem(NamedTuple):
    """The data and the response in the measured `bins` that have a variance.

    `signals` is `matrix` with each column multiplied by a rough estimate of its truth bin.
    """

    problem: Problem
    bins: IndexArray
    values: Array
    matrix: Array
    signals: Array
    cov: Array
    whitening: Array

    @property
    def net_values(self) -> Array:
        """The data minus the backgrounds."""
        return self.values - self.problem.background.values[self.bins]

    @property
    def conditional_variances(self) -> Array:
        """The variance of each bin given the others, which is about its uncorrelated part."""
        return 1 / (self.whitening**2).sum(0)

    def compute_misfit(self) -> float:
        """Return the chi2 of the best non-negative spectrum."""
        from scipy.optimize import nnls

        design = self.whitening @ self.matrix[:, self.problem.truth_bin_mask]
        design = safe_divide(design, np.linalg.norm(design, axis=0))
        max_iterations = MAX_NNLS_ITERATIONS_PER_COLUMN * design.shape[1]
        _, norm = nnls(design, self.whitening @ self.net_values, maxiter=max_iterations)
        # This fit is itself pulled, which divides its chi2 by 1 + s^2 chi2.
        remaining_fraction = 1 - norm**2 / np.sum((self.whitening @ self.values) ** 2)
        return float(norm**2 / max(remaining_fraction, MIN_REMAINING_FRACTION))

    def select_total_weights(self, chi2: float) -> Array:
        """Return the weights a, with ``a' signal = 1``, whose total has the least squared error.

        The plain sum cannot be pulled, but is imprecise if some bins are much noisier than others.
        The weights ``C^-1 signal`` are the most precise, and are pulled most. These and some in
        between are combined, each with the bias that a misfit of `chi2` could give it.
        """
        signal = self.signals.sum(1)
        # The total must not rely on the rough shape, so each truth bin is uncertain by 100%.
        shape_shifts = self.signals - np.outer(signal, self.signals.sum(0) / signal.sum())
        cov = self.cov + shape_shifts @ shape_shifts.T
        variances = self.conditional_variances
        diagonal_weights = np.array([signal, self.values - self.net_values]) / variances
        channel_sums = np.array(
            [
                (channel.bin_slice.start <= self.bins) & (self.bins < channel.bin_slice.stop)
                for channel in self.problem.channels
            ],
            dtype=float,
        )
        candidates = np.vstack(
            [np.ones_like(signal), np.linalg.solve(cov, signal), diagonal_weights, channel_sums]
        )
        squared_errors = candidates @ cov @ candidates.T
        channel_rows = slice(-len(channel_sums), None)
        channel_residuals = channel_sums @ (self.net_values - signal)
        channel_precision = compute_matrix_power(squared_errors[channel_rows, channel_rows], -1)

        # A bias is chi2 times the data's relative error, in units of the candidate's error.
        correlated_biases = np.vecdot(candidates @ self.cov, candidates)
        correlated_biases /= np.sum((self.whitening @ self.values) ** 2)
        squared_biases = np.concatenate(
            [
                [0, chi2**2 * correlated_biases[1]],
                chi2**2 * (diagonal_weights**2 @ variances) / (self.values**2 @ (1 / variances)),
                (channel_residuals @ channel_precision @ channel_residuals) ** 2
                * correlated_biases[channel_rows],
            ]
        )
        correlation, errors = split_covariance(
            squared_errors + np.diag(BIAS_WEIGHT**2 * squared_biases)
        )
        candidates = safe_divide(candidates, errors[:, None])
        weights = compute_matrix_power(correlation, -1) @ (candidates @ signal) @ candidates
        return weights / (weights @ signal)
