"""The expected variances of a background that has few simulated entries in a bin.

The sum of squared weights of such a bin is too small where it fluctuates down, and zero where it is
empty. It is replaced by the mean over a window of neighboring bins. The window grows until it holds
enough entries, unless the entries show that the background is not uniform in it.
"""

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.typing import Array

MAX_SPARSE_ENTRIES = 10  # with more effective entries, a bin's own error is accurate to 15%
WINDOW_ENTRIES = 20  # a window stops growing at this number of effective entries
# The deviance, 3.3 sigma, above which a window is not uniform. At a lower value, empty bins in a
# uniform background would too often keep their zero variance.
MAX_UNIFORM_DEVIANCE = 11
MIN_VARIANCE_FRACTION = 0.5  # of a bin's own variance, in case it is a peak of very few entries


def estimate_expected_variances(values: Array, variances: Array) -> Array:
    """Return the expected `variances` of a histogram of sums of weights, with any axes."""
    is_sparse = values**2 < MAX_SPARSE_ENTRIES * variances
    if not is_sparse.any():
        return variances
    is_growing = is_sparse | ((values == 0) & (variances == 0))
    terms = np.array([np.ones_like(values), np.abs(values), variances])
    inner_windows, estimate, previous_estimate = [terms], variances, variances

    for radius in 2 ** np.arange(max(values.shape).bit_length() + 1):
        bin_counts, sumw, sumw2 = window = _sum_windows(terms, radius)
        deviance = np.max([_compute_deviance(inner, window) for inner in inner_windows], 0)
        # The last window that passed can already extend over the edge that this one detected.
        estimate = np.where(
            is_growing & (deviance > MAX_UNIFORM_DEVIANCE), previous_estimate, estimate
        )
        is_growing &= deviance <= MAX_UNIFORM_DEVIANCE
        previous_estimate, estimate = estimate, np.where(is_growing, sumw2 / bin_counts, estimate)
        is_growing &= sumw**2 <= WINDOW_ENTRIES * sumw2
        if not is_growing.any():
            break
        inner_windows.append(window)
    return np.maximum(estimate, MIN_VARIANCE_FRACTION * variances)


def _sum_windows(terms: Array, radius: int) -> Array:
    """Sum each of `terms[term, ...]` over the bins within `radius` along every axis."""
    for axis, bin_count in enumerate(terms.shape[1:], start=1):
        # A convolution, unlike a difference of cumulative sums, keeps empty windows exactly zero.
        reach = min(radius, bin_count - 1)
        terms = np.apply_along_axis(np.convolve, axis, terms, np.ones(2 * reach + 1))
        terms = terms.take(reach + np.arange(bin_count), axis)
    return terms


def _compute_deviance(inner: Array, window: Array) -> Array:
    """Test that a window has the same density inside and outside of an `inner` window."""
    bin_counts, sumw, sumw2 = window
    deviance = np.zeros_like(sumw)
    for part in inner, window - inner:
        ratios = safe_divide(part[1] * bin_counts, sumw * part[0])
        deviance += 2 * part[1] * np.log(np.where(ratios > 0, ratios, 1))
    return deviance * safe_divide(sumw, sumw2)
