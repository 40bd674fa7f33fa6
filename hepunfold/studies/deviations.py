"""Measures of the deviation of a result from a reference, in units of its errors."""

from collections.abc import Mapping

import numpy as np

from hepunfold.binning import Binning
from hepunfold.linalg import safe_divide, split_covariance
from hepunfold.matrices import clip_negative
from hepunfold.problem import Dataset, Problem
from hepunfold.result import Chi2
from hepunfold.studies.pseudo_data import estimate_event_weights
from hepunfold.typing import Array

# Regularization leaves directions with almost no variance, where first-order errors are invalid.
# This fraction of each bin's variance is therefore added to the diagonal.
RIDGE = 1e-3


def compute_ridge_chi2(residual: Array, cov: Array) -> Chi2:
    """Return ``r' (C + RIDGE diag C)^-1 r``, with its expectation as the degrees of freedom."""
    correlation, sigma = split_covariance(cov)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    eigenvalues = eigenvalues.clip(0)
    projections = safe_divide(residual, sigma) @ eigenvectors
    precisions = 1 / (eigenvalues + RIDGE)
    return Chi2(projections**2 @ precisions, float(eigenvalues @ precisions))


def compute_data_chi2(problem: Problem, data: Dataset, expected: Dataset) -> float:
    """Return Pearson's chi-square over the measured bins with signal, without correlations."""
    terms = safe_divide((data.values - expected.values) ** 2, expected.variances)
    return terms[problem.measured_bin_mask].sum()


def compute_pulls(differences: Array, errors: Array) -> Array:
    """Return ``differences / errors``, or NaN where an error is zero or not finite."""
    return safe_divide(differences, np.where(np.isfinite(errors), errors, 0), np.nan)


def find_largest_pull(pulls_by_label: Mapping[str, Array], binning: Binning) -> tuple[float, str]:
    """Return the largest absolute pull, and a string with its label and bin."""
    magnitudes = np.abs(np.nan_to_num(list(pulls_by_label.values())))
    label_index, bin_index = np.unravel_index(magnitudes.argmax(), magnitudes.shape)
    label = list(pulls_by_label)[label_index]
    return float(magnitudes.max()), f"{label}, bin {binning.describe(int(bin_index))}"


def apply_error_floor(errors: Array, problem: Problem, data: Dataset) -> Array:
    """Raise the errors of flat truth bins to at least the yield of one measured event.

    Otherwise any difference would be significant in a bin without data. A bin whose simulated
    truth is not positive is NaN.
    """
    matrix = clip_negative(problem.matrix)
    one_event_yields = safe_divide(estimate_event_weights(data) @ matrix, matrix.sum(0) ** 2)
    return np.where(problem.simulated_truth > 0, np.maximum(errors, one_event_yields), np.nan)
