"""The expectation of the data, and their variances at that expectation.

An observed count is a poor estimate of its own variance. As a weight it favors downward
fluctuations, which removes one event from each bin of a least-squares fit, and it gives an empty
bin no variance. The expectation is a folded truth spectrum that describes the data.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hepunfold.linalg import safe_divide
from hepunfold.matrices import clip_negative, compute_row_sums, get_values
from hepunfold.problem import Dataset, Problem
from hepunfold.statistics import MIN_EFFECTIVE_COUNT, compute_event_weights
from hepunfold.typing import Array, BoolArray, Matrix

# The fit is expectation maximization. It continues beyond the conventional number of iterations
# while its chi-square is too large, as for data that are far from the simulation.
MIN_ITERATIONS, MAX_ITERATIONS = 4, 30
MAX_CHI2_SIGMAS = 2
RELATIVE_TOLERANCE = 0.02  # of the expectation; it changes an error by 1%
# Between these pulls, the observed content gradually replaces an expectation that it contradicts.
OUTLIER_PULLS = 3, 5
MIN_EXPECTED_EVENTS = 0.01  # limits the weight of a bin in the far tail of the resolution
# The weights of a fit average over this many bins on each side, or over this fraction of all bins.
MIN_SMOOTHING_RADIUS, SMOOTHING_RADIUS_FRACTION = 4, 0.1
MIN_REFERENCE_RATIO = 0.01  # a bin with a smaller simulation would dominate that average
MAX_SMOOTHING_FACTOR = 5  # the largest increase of a weight

WEIGHT_RTOL = 1e-6  # the rounding of float32 histograms
# In n effective entries, the event weight ``variance / content`` scatters by about 1 / sqrt(n).
COMMON_WEIGHT_SIGMAS, LOCAL_WEIGHT_SIGMAS = 5, 2
WEIGHT_WINDOW_SIZE = 7  # bins
# Above this effective count, an observed variance biases a fit by less than 1%.
MAX_REPLACED_COUNT = 100
# Observed variances remove one event from each bin. They are kept if that is at most this fraction
# of the total's error, and the signal of every bin has the precision of `MAX_REPLACED_COUNT`.
MAX_TOTAL_BIAS_SIGMAS = 0.2


class Expectation(NamedTuple):
    """Estimates for one dataset, or for several along a first axis.

    Attributes
    ----------
    unknowns
        A positive spectrum whose folding describes the data.
    dataset
        The expected data, which exceed the backgrounds, and the variances of the data.
    weighting_variances
        The variances that weight a fit. At a good resolution, the expectation still follows the
        fluctuation of each bin, so they are smoothed as far as the data allow.
    """

    unknowns: Array
    dataset: Dataset
    weighting_variances: Array


def estimate_expectation(
    problem: Problem, observed: Dataset, matrix: Matrix, spectrum: Array
) -> Expectation:
    """Fit the data with the `matrix` of a `LinearSystem`, starting from its `spectrum`.

    The variance of a bin of event counts is its event weight times its expectation. Other bins,
    and datasets with many events in every bin, keep their variances and their contents, which are
    raised to at least one sigma above the backgrounds.
    """
    values = observed.values
    variances = np.broadcast_to(observed.variances, values.shape)
    weights, is_count = np.empty(values.shape), np.empty(values.shape, bool)
    for channel in problem.channels:
        bins = np.s_[..., channel.bin_slice]
        weights[bins], is_count[bins] = estimate_event_weights(values[bins], variances[bins])

    fake_model = problem.fake_model
    subtracted_fakes = fake_model.compute_subtracted_fakes(problem.subtract_background(values))
    offsets = problem.background.values + subtracted_fakes
    is_active = compute_row_sums(abs(matrix)) > 0
    scales = safe_divide(is_active, fake_model.acceptance)  # from matched to observed entries
    unknowns, signal = _fit_unknowns(
        clip_negative(matrix) if get_values(matrix).min() < 0 else matrix,
        np.abs(scales),
        np.abs(spectrum),
        np.maximum(values, 0) * is_active,
        np.maximum(offsets, 0) * is_active,
        weights,
    )

    expected = np.maximum(signal + offsets, MIN_EXPECTED_EVENTS * weights)
    simulated = spectrum @ matrix.T * scales
    simulated = simulated * (signal.sum(-1, keepdims=True) / simulated.sum()) + offsets
    smoothed = np.maximum(
        _smooth_ratio(expected, simulated * is_active), expected / MAX_SMOOTHING_FACTOR
    )
    expected = _replace_outliers(expected, values, np.maximum(values, weights), weights)
    smoothed = _replace_outliers(smoothed, expected, expected, weights)

    is_count &= is_active & (observed.cov is None)
    is_count &= ~_has_precise_variances(values - offsets, variances, is_active)
    min_signal = np.where(is_count, MIN_EXPECTED_EVENTS * weights, np.sqrt(variances) * is_active)
    dataset = Dataset(
        np.maximum(np.where(is_count, expected, values), offsets + min_signal),
        np.where(is_count, weights * expected, variances),
        observed.cov,
    )
    return Expectation(unknowns, dataset, np.where(is_count, weights * smoothed, variances))


def estimate_event_weights(values: Array, variances: Array) -> tuple[Array, BoolArray]:
    """Return the weight of one event in each bin, and the mask of the bins of event counts.

    These are all bins if one distribution of weights explains the variances, and otherwise the
    bins with few effective entries. There are none if a bin has less than one effective entry,
    as after a subtraction, or if all bins have the same absolute or relative error.
    """
    if np.array_equal(values, variances):
        return np.ones(values.shape), np.ones(values.shape, bool)
    is_filled = (values != 0) | (variances != 0)
    counts = safe_divide(values * np.abs(values), variances)
    is_proportional = _is_constant(safe_divide(variances, values), is_filled) & (
        counts.min(-1, keepdims=True) >= 0
    )
    # A content below its error would give an arbitrarily large weight.
    contents = np.where(is_proportional, values, np.maximum(values, np.sqrt(variances)))
    weights = compute_event_weights(contents, variances)
    is_sum_of_weights = ~(
        (is_filled & (counts < MIN_EFFECTIVE_COUNT)).any(-1, keepdims=True)
        | _is_constant(variances, is_filled)
        | _is_constant(counts, is_filled)
    )

    scatter = 1 / np.sqrt(np.maximum(counts, 1))
    totals = np.abs(values).sum(-1, keepdims=True)
    mean_weight = safe_divide(variances.sum(-1, keepdims=True), totals)
    deviations = np.abs(np.log(safe_divide(weights, mean_weight, fill=1)))
    is_common = (deviations <= COMMON_WEIGHT_SIGMAS * scatter).all(-1, keepdims=True)
    is_count = is_proportional | is_sum_of_weights & (is_common | (counts < MAX_REPLACED_COUNT))

    # A bin's own weight is correlated with its content. A running median removes most of that
    # correlation, and preserves a trend or a step.
    padding = [(0, 0)] * (values.ndim - 1) + [(WEIGHT_WINDOW_SIZE // 2,) * 2]
    windows = sliding_window_view(np.pad(weights, padding, "edge"), WEIGHT_WINDOW_SIZE, -1)
    limits = np.exp(LOCAL_WEIGHT_SIGMAS * scatter)
    medians = np.clip(np.median(windows, -1), weights / limits, weights * limits)
    return np.where(is_count, medians, weights), is_count | ~is_filled


def _smooth_ratio(values: Array, reference: Array) -> Array:
    """Return `reference` times the moving geometric mean of ``values / reference``."""
    bin_count = values.shape[-1]
    radius = max(MIN_SMOOTHING_RADIUS, int(SMOOTHING_RADIUS_FRACTION * bin_count))

    def sum_windows(terms: Array) -> Array:
        sums = np.cumulative_sum(terms, axis=-1, include_initial=True)
        indices = np.arange(bin_count)
        return (
            sums[..., np.minimum(indices + radius + 1, bin_count)]
            - sums[..., np.maximum(indices - radius, 0)]
        )

    is_valid = reference > MIN_REFERENCE_RATIO * values
    log_ratios = np.log(safe_divide(values, reference * is_valid, fill=1))
    mean_log_ratios = safe_divide(sum_windows(log_ratios), sum_windows(is_valid))
    return np.where(is_valid, reference * np.exp(mean_log_ratios), values)


def _replace_outliers(expected: Array, values: Array, replacements: Array, weights: Array) -> Array:
    """Move `expected` toward `replacements` in the bins where `values` contradict it."""
    pulls = np.sqrt(_compute_deviances(np.maximum(values, 0), expected) / weights)
    return expected + np.interp(pulls, OUTLIER_PULLS, [0, 1]) * (replacements - expected)


def _has_precise_variances(signal: Array, variances: Array, is_active: BoolArray) -> BoolArray:
    """Return, on a last axis of length 1, whether the observed variances cause no bias."""
    counts = safe_divide(np.maximum(signal, 0) ** 2, variances)[..., is_active]
    max_bin_count = MAX_TOTAL_BIAS_SIGMAS * np.sqrt(counts.sum(-1, keepdims=True))
    return (counts.min(-1, keepdims=True) >= MAX_REPLACED_COUNT) & (
        is_active.sum() <= max_bin_count
    )


def _is_constant(values: Array, mask: BoolArray) -> BoolArray:
    """Return, on a last axis of length 1, whether the `values` in `mask` are equal and positive."""
    largest = values.max(-1, keepdims=True, where=mask, initial=0)
    smallest = values.min(-1, keepdims=True, where=mask, initial=np.inf)
    return smallest > (1 - WEIGHT_RTOL) * largest


def _fit_unknowns(
    matrix: Matrix, scales: Array, spectrum: Array, values: Array, offsets: Array, weights: Array
) -> tuple[Array, Array]:
    """Return x and its signal ``scales * (P x)``, for which ``signal + offsets`` fits `values`.

    Each unknown is at least one measured event, or its share of one for each measured bin.
    """

    def fold(unknowns: Array) -> Array:
        return unknowns @ matrix.T * scales

    def average_over_columns(measured: Array) -> Array:
        return (measured * scales) @ matrix * inverse_efficiency

    efficiency, bin_count = scales @ matrix, np.count_nonzero(scales)
    inverse_efficiency = safe_divide(1, efficiency)
    min_events = min(bin_count / np.count_nonzero(efficiency), 1)
    min_unknowns = min_events * average_over_columns(weights) * inverse_efficiency
    signal_total = (values - offsets).sum(-1, keepdims=True)
    unknowns = spectrum * (efficiency > 0) * safe_divide(signal_total, efficiency @ spectrum)
    unknowns = np.maximum(unknowns, min_unknowns)

    max_chi2 = bin_count + MAX_CHI2_SIGMAS * np.sqrt(2 * bin_count)
    is_running = np.ones(signal_total.shape, bool)
    for iteration in range(MAX_ITERATIONS):
        expected = fold(unknowns) + offsets
        if iteration >= MIN_ITERATIONS:
            dispersions = weights + RELATIVE_TOLERANCE**2 * expected
            chi2 = (_compute_deviances(values, expected) / dispersions).sum(-1, keepdims=True)
            is_running &= chi2 > max_chi2
            if not is_running.any():
                break
        factors = average_over_columns(safe_divide(values, expected))
        unknowns = np.where(is_running, unknowns * factors, unknowns)
    unknowns = np.maximum(unknowns, min_unknowns)
    return unknowns, fold(unknowns)


def _compute_deviances(values: Array, expected: Array) -> Array:
    """Return the Poisson deviance of each bin, in units of the event weight."""
    ratios = safe_divide(values, expected)
    log_ratios = np.log(np.where(ratios > 0, ratios, 1))
    return 2 * np.maximum(values * log_ratios - values + expected, 0)
