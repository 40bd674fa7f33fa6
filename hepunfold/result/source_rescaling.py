"""Rescale the sources of a Gaussian approximation to the covariance of posterior samples.

The sources add up to the Gaussian's covariance C, and the samples have the covariance S. Any
linear map M with M C M' = S makes the mapped sources add up to S.

With many events, the systematic variances can exceed that of the data a thousandfold, so even a
small fraction of them would dominate the source "data" if M mixed the two. M is therefore
triangular in a whitened basis that is ordered from the directions which the nuisance parameters
dominate to those which the data dominate.
"""

from dataclasses import replace

import numpy as np

from hepunfold.covariance import to_matrix, transform_covariance
from hepunfold.linalg import (
    MATRIX_POWER_RANK_RTOL,
    compute_matrix_power,
    decompose_range,
    safe_divide,
    split_covariance,
    symmetrize_matrix,
)
from hepunfold.result.estimate import Estimate
from hepunfold.result.lineage import Dependency, Origin, transform_dependencies
from hepunfold.typing import Array

MIN_DATA_FRACTION = 0.5  # the data dominate a direction if they cause this much of its variance
# A variance ratio is significant at this multiple of the largest one that sampling noise gives.
NOISE_MARGIN = 1.3
# Below this further factor, a wider nuisance direction is attributed to a rescaled coherent shift.
NUISANCE_DIRECTION_MARGIN = 3


def rescale_sources_to_samples(
    estimate: Estimate, samples: Array, *, separate_excess: bool = True
) -> Estimate:
    """Return `estimate` with `samples`, their mean, and sources that add up to their covariance.

    Parameters
    ----------
    estimate
        The Gaussian approximation, with a source ``"data"``.
    samples
        Equally weighted draws, of shape (samples, bins).
    separate_excess
        Attribute variance that significantly exceeds the Gaussian's to the nuisance parameters,
        instead of rescaling all sources. It comes from products of systematics or further modes.
    """
    whitening, inverse_whitening, data_fractions = _compute_whitening(estimate)
    mean = samples.mean(0)
    residuals = samples - mean
    whitened_cov = whitening @ (residuals.T @ residuals) @ whitening.T / (len(samples) - 1)

    nuisance_direction_count = int(np.searchsorted(data_fractions, MIN_DATA_FRACTION))
    factor, directions, variance_ratios = _factorize_covariance(
        whitened_cov, nuisance_direction_count
    )

    is_excess = np.zeros(len(factor), dtype=bool)
    if separate_excess and estimate.shifts:
        ess = estimate.diagnostics.get("ess", len(samples))
        is_excess = variance_ratios > _compute_noise_thresholds(data_fractions, ess)
    excess_ratios = variance_ratios[is_excess]
    excess_columns = factor @ directions[:, is_excess]
    factor -= excess_columns * (1 - excess_ratios**-0.5) @ directions[:, is_excess].T

    rescaling = inverse_whitening @ factor @ whitening
    rescaled = replace(
        estimate,
        values=mean,
        samples=samples,
        covariance_by_source={
            source: transform_covariance(cov, lambda rows: rows @ rescaling.T)
            for source, cov in estimate.covariance_by_source.items()
        },
        shifts={source: rows @ rescaling.T for source, rows in estimate.shifts.items()},
        dependencies=transform_dependencies(estimate.dependencies, lambda rows: rows @ rescaling.T),
    )
    if not is_excess.any():
        return rescaled
    excess_factor = inverse_whitening @ excess_columns * np.sqrt(1 - 1 / excess_ratios)
    return _distribute_excess_variance(rescaled, excess_factor)


def _compute_whitening(estimate: Estimate) -> tuple[Array, Array, Array]:
    """Return W, its pseudo-inverse and f, such that W C W' = 1 and W C_data W' = diag(f).

    The fractions f are in ascending order.
    """
    correlation, sigma = split_covariance(estimate.cov)
    eigenvalues, eigenvectors = decompose_range(correlation, MATRIX_POWER_RANK_RTOL)
    widths = np.sqrt(eigenvalues)
    whitening = safe_divide((eigenvectors / widths).T, sigma)
    inverse_whitening = sigma[:, None] * eigenvectors * widths
    data_cov = to_matrix(estimate.covariance_by_source["data"])
    data_fractions, rotation = np.linalg.eigh(whitening @ data_cov @ whitening.T)
    return rotation.T @ whitening, inverse_whitening @ rotation, data_fractions


def _factorize_covariance(cov: Array, nuisance_direction_count: int) -> tuple[Array, Array, Array]:
    """Return F with F F' = `cov`: triangular in the nuisance block, symmetric in the data block.

    Also return orthonormal directions D, and the factor by which F scales the variance along
    each. The columns of F D are independent components of `cov`.
    """
    # The QR decomposition of the square root gives a Cholesky factor even if `cov` is singular.
    factor = np.linalg.qr(compute_matrix_power(cov, 0.5)).R.T
    factor *= np.where(np.diag(factor) < 0, -1, 1)
    data_block = np.s_[nuisance_direction_count:, nuisance_direction_count:]
    eigenvalues, eigenvectors = np.linalg.eigh(factor[data_block] @ factor[data_block].T)
    factor[data_block] = eigenvectors * np.sqrt(eigenvalues.clip(0)) @ eigenvectors.T

    directions = np.eye(len(factor))
    directions[data_block] = eigenvectors
    variance_ratios = np.append(np.diag(factor)[:nuisance_direction_count] ** 2, eigenvalues)
    return factor, directions, variance_ratios


def _compute_noise_thresholds(data_fractions: Array, ess: float) -> Array:
    """Return, for each direction, the largest variance ratio that is not significant."""
    # The upper edge of the Marchenko-Pastur distribution of a sample covariance's eigenvalues.
    largest_noise_ratio = (1 + np.sqrt(data_fractions.size / ess)) ** 2
    margins = np.where(data_fractions < MIN_DATA_FRACTION, NUISANCE_DIRECTION_MARGIN, 1)
    return NOISE_MARGIN * largest_noise_ratio * margins


def _distribute_excess_variance(estimate: Estimate, excess_factor: Array) -> Estimate:
    """Add ``E E'`` to the sources other than "data", for E = `excess_factor`.

    Each column of E is divided among them in proportion to their variances in its bins.
    """
    sources = [
        source
        for source in estimate.sources
        if source != "data" and estimate.compute_variances(source).any()
    ] or ["data"]
    total_variances = estimate.variances
    variance_fractions = safe_divide(
        [estimate.compute_variances(source) for source in sources], total_variances
    )
    overlaps = variance_fractions @ safe_divide(excess_factor**2, total_variances[:, None])
    weights_by_source = safe_divide(overlaps, overlaps.sum(0), fill=1 / len(sources))

    covariance_by_source, excess_by_source = dict(estimate.covariance_by_source), {}
    for source, weights in zip(sources, weights_by_source, strict=True):
        excess_cov = symmetrize_matrix((excess_factor * weights) @ excess_factor.T)
        covariance_by_source[source] = covariance_by_source.get(source, 0) + excess_cov
        excess_by_source[source] = excess_cov
    if dependencies := estimate.dependencies:
        dependencies += (Dependency.from_origin(Origin(estimate.values, excess_by_source)),)
    return replace(estimate, dependencies=dependencies, covariance_by_source=covariance_by_source)
