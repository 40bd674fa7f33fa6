"""The running-median smoother "353QH twice" (Tukey; Friedman 1974), as in ROOT's ``TH1::Smooth``.

It applies running medians of 3, 5 and 3 bins, quadratic interpolation of plateaus (Q) and a
Hanning filter (H), and then adds the smoothed residuals ("twice"). Comparisons use real parts
only, so that `complex_step` can differentiate it.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hepunfold.typing import Array

MIN_BIN_COUNT = 3  # the narrowest window


def smooth_spectrum(values: Array) -> Array:
    """Smooth along the last axis. A non-negative spectrum stays non-negative."""
    if values.shape[-1] < MIN_BIN_COUNT:
        return values
    first_pass = _apply_353qh(values)
    smoothed = first_pass + _apply_353qh(values - first_pass)
    is_non_negative = (values.real >= 0).all(-1, keepdims=True)
    return np.where(is_non_negative & (smoothed.real < 0), 0, smoothed)


def _apply_353qh(values: Array) -> Array:
    medians = _compute_running_median(values, 3)
    for end, first, second in ((0, 1, 2), (-1, -2, -3)):  # Tukey's end-point rule
        extrapolated = 3 * medians[..., first] - 2 * medians[..., second]
        candidates = np.stack([medians[..., end], medians[..., first], extrapolated], -1)
        medians[..., end] = _compute_median(candidates)
    medians = _compute_running_median(_compute_running_median(medians, 5), 3)
    return _apply_hanning_filter(_interpolate_plateaus(medians))


def _compute_median(windows: Array) -> Array:
    order = np.argsort(windows.real, -1, kind="stable")
    return np.take_along_axis(windows, order[..., windows.shape[-1] // 2, None], -1)[..., 0]


def _compute_running_median(values: Array, width: int) -> Array:
    """Use windows of `width` bins, and narrower ones near the ends. The end bins are unchanged."""
    medians = values.copy()
    for window_size in range(3, min(width, values.shape[-1]) + 1, 2):
        margin = window_size // 2
        medians[..., margin:-margin] = _compute_median(sliding_window_view(values, window_size, -1))
    return medians


def _interpolate_plateaus(values: Array) -> Array:
    """Replace each local extremum of three equal bins by a parabola."""
    real = values.real
    centers = real[..., 2:-2]
    left_steps, right_steps = real[..., :-4] - centers, real[..., 4:] - centers
    is_plateau = (real[..., 1:-3] == centers) & (real[..., 3:-1] == centers)
    is_extremum = np.sign(left_steps) * np.sign(right_steps) > 0
    plateaus = np.nonzero(is_plateau & is_extremum)

    # Positive offsets point toward the smaller of the plateau's two steps.
    direction = np.where(np.abs(right_steps[plateaus]) > np.abs(left_steps[plateaus]), -1, 1)
    center, neighbor, small_step, large_step = (
        (*plateaus[:-1], plateaus[-1] + 2 + offset * direction) for offset in (0, 1, 2, -2)
    )
    interpolated = values.copy()
    interpolated[center] = 4 * values[center] / 3 - values[large_step] / 2 + values[small_step] / 6
    interpolated[neighbor] = values[center] + (values[small_step] - values[large_step]) / 2
    return interpolated


def _apply_hanning_filter(values: Array) -> Array:
    interior = (values[..., :-2] + 2 * values[..., 1:-1] + values[..., 2:]) / 4
    return np.concatenate([values[..., :1], interior, values[..., -1:]], -1)
