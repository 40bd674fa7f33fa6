"""Smooth noisy values over the bins of any binning, as strongly as their noise allows."""

from functools import cache, lru_cache

import numpy as np

from hepunfold.binning import Binning
from hepunfold.typing import Array

# The search for the strength has a grid with this factor, which is then halved several times. The
# final factor, 2.7, changes the smoothing length by 30%.
LOG_STRENGTH_STEP, REFINEMENT_COUNT = 4, 2
MAX_CACHED_PENALTIES = 4  # those of one response, which all its variations share
MIN_RELATIVE_STRENGTH = 0.01  # times a low weight: the values are then nearly unchanged
MAX_RELATIVE_STRENGTH = 1e12  # times the lowest weight: beyond, the Cholesky factorization fails


def smooth_values(values: Array, weights: Array, binning: Binning, *, is_absolute: bool) -> Array:
    """Return the f that minimizes ``sum(weights (values - f)^2) + strength f' K f``.

    K penalizes the second differences along each axis, and weakly the first ones. The strength
    maximizes the marginal likelihood (Whittaker-Henderson smoothing). The weighted mean is
    preserved, and a bin with zero weight keeps its value.

    Parameters
    ----------
    is_absolute
        The weights are inverse variances. Otherwise their common factor is estimated too.
    """
    from scipy.linalg import cho_solve_banded, cholesky_banded

    if not (is_used := weights > 0).any():
        return values
    bands, rank = _build_penalty(binning, is_used.tobytes())
    if not rank or np.ptp(values[is_used]) == 0:
        return values
    weights, mean = weights[is_used], np.average(values[is_used], weights=weights[is_used])
    targets = values[is_used] - mean

    @cache
    def fit_values(log_strength: float) -> tuple[float, Array]:
        """Return -2 ln of the marginal likelihood, and the smoothed targets."""
        precision = np.exp(log_strength) * bands
        precision[0] += weights
        factor = cholesky_banded(precision, overwrite_ab=True, lower=True, check_finite=False)
        fitted = cho_solve_banded((factor, True), weights * targets, check_finite=False)
        chi2 = weights @ (targets * (targets - fitted))
        deviance = chi2 if is_absolute else rank * np.log(max(chi2, np.finfo(float).tiny))
        return deviance + 2 * np.log(factor[0]).sum() - rank * log_strength, fitted

    # Above the second limit, the result is a constant.
    max_strength = min(
        MAX_RELATIVE_STRENGTH * weights.min(), weights.sum() * max(binning.lookup.shape) ** 3
    )
    min_strength = min(MIN_RELATIVE_STRENGTH * np.quantile(weights, 0.1), max_strength)
    low, high = np.log([min_strength, max_strength])
    trials = np.append(np.arange(low, high, LOG_STRENGTH_STEP), high)
    for level in range(1, REFINEMENT_COUNT + 2):
        best = min(trials, key=lambda log_strength: fit_values(log_strength)[0])
        trials = np.clip(best + np.array([0, -1, 1]) * LOG_STRENGTH_STEP / 2**level, low, high)
    smoothed = values.copy()
    smoothed[is_used] = mean + fit_values(best)[1]
    return smoothed


@lru_cache(maxsize=MAX_CACHED_PENALTIES)
def _build_penalty(binning: Binning, used_mask_bytes: bytes) -> tuple[Array, int]:
    """Return the lower bands of K over the used bins, and its rank.

    It joins no categories, and skips no unused bin.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    bins = np.flatnonzero(np.frombuffer(used_mask_bytes, bool))
    bin_count = bins.size
    index_by_bin = np.full(binning.size + 1, -1)
    index_by_bin[bins] = np.arange(bin_count)
    penalty = csr_array((bin_count, bin_count))
    for axis_index, axis in enumerate(binning.axes):
        if axis.kind == "category":
            continue
        lower, upper = index_by_bin[binning.find_neighbors(axis_index)[:, bins]]
        center = index_by_bin[bins]
        # A slope over the whole axis costs about as much as a curvature of the same amplitude.
        for indices, coefficients in (
            ([lower, center, upper], np.array([1.0, -2, 1])),
            ([center, upper], np.array([1.0, -1]) / len(axis)),
        ):
            stencils = np.transpose(indices)
            stencils = stencils[(stencils >= 0).all(1)]
            rows = np.repeat(np.arange(len(stencils)), coefficients.size)
            differences = csr_array(
                (np.tile(coefficients, len(stencils)), (rows, stencils.ravel())),
                (len(stencils), bin_count),
            )
            penalty += differences.T @ differences
    rows, columns = (cells := penalty.tocoo()).coords
    is_lower = rows >= columns
    bands = np.zeros((np.max(rows - columns, initial=0) + 1, bin_count))
    bands[(rows - columns)[is_lower], columns[is_lower]] = cells.data[is_lower]
    return bands, bin_count - connected_components(penalty, directed=False, return_labels=False)
