"""The luminosities of the channels, and the test that they are equal if none are given."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real

import numpy as np

from hepunfold.errors import InputError
from hepunfold.problem.channel import find_channel_index
from hepunfold.problem.dataset import Dataset
from hepunfold.problem.problem import Problem
from hepunfold.problem.template_fit import build_profiled_system, estimate_reference_truth
from hepunfold.typing import Array

# A key names one channel, or the channels of one dataset: in a tuple, or separated by commas.
type LuminositiesLike = Mapping[str, float] | Mapping[tuple[str, ...] | str, float]

# Chance gives one pair of channels this difference once in 150,000 datasets.
MAX_RATE_SIGMAS = 4.5
# No simulated efficiency is more accurate. With it, rates within 3% are never refused.
MIN_RATE_ERROR = 0.005
# Each truth bin may differ from the rough estimate by this fraction. Without any constraint, a
# spectrum with more bins than the data would absorb every difference between the channels.
RELATIVE_TRUTH_ERROR = 1.0
# Total counts that agree with equal rates this well need no fit.
MAX_UNFITTED_SIGMAS = 3


def apply_luminosities(problem: Problem, luminosities: LuminositiesLike) -> Problem:
    """Give each channel its dataset's fraction of the summed ``luminosity`` of `Unfolder`."""
    if not (isinstance(luminosities, Mapping) and problem.channel_names):
        raise InputError(
            f"luminosity={luminosities!r} must map the names of several channels to numbers. To "
            "divide a result by its luminosity, use result.cross_section."
        )
    luminosity_by_index: dict[int, float] = {}
    total = 0.0
    for key, value in luminosities.items():
        if isinstance(value, bool) or not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise InputError(f"The luminosity of {key!r} must be a positive number, not {value!r}.")
        names = _split_key(key, problem.channel_names)
        indices = [find_channel_index(problem.channels, name) for name in names]
        for name, index in zip(names, indices, strict=True):
            if index in luminosity_by_index:
                raise InputError(f"luminosity lists the channel {name!r} twice. Remove one.")
            luminosity_by_index[index] = float(value)
        total += float(value) * any(problem.channels[index].has_signal for index in indices)

    channels = list(problem.channels)
    for index, channel in enumerate(channels):
        if not channel.has_signal:
            continue
        if index not in luminosity_by_index:
            raise InputError(
                f"luminosity has no value for the channel {channel.name!r}. Add it, or list it in "
                "one key with the other channels of its dataset."
            )
        channels[index] = replace(channel, luminosity_fraction=luminosity_by_index[index] / total)
    return replace(problem, channels=tuple(channels), total_luminosity=total)


def _split_key(key: tuple[str, ...] | str, channel_names: tuple[str, ...]) -> list[str]:
    if isinstance(key, tuple):
        return list(key)
    return [key] if key in channel_names else [name.strip() for name in str(key).split(",")]


def check_equal_luminosity(problem: Problem, data: Dataset) -> None:
    """Raise an `InputError` if the channels' signal rates differ, and no luminosity is given.

    A rate is the factor on a channel's signal in a fit of one truth spectrum to all channels. Its
    error includes the statistics of all inputs and the systematics.
    """
    channels = [channel for channel in problem.channels if channel.has_signal]
    if problem.total_luminosity is not None or len(channels) < 2:
        return
    data = data.mean_dataset
    truth = estimate_reference_truth(problem, data)
    bin_masks = np.zeros((len(channels), problem.measured_bin_count))
    for row, channel in zip(bin_masks, channels, strict=True):
        row[channel.bin_slice] = problem.measured_bin_mask[channel.bin_slice]
    signals = bin_masks * problem.fold(truth)
    yields, net_counts = signals.sum(1), bin_masks @ problem.subtract_background(data.values)
    if yields.min() <= 0:  # a channel without net signal has no rate
        return
    variances = bin_masks @ data.variances + (MIN_RATE_ERROR * yields) ** 2
    if np.sum((net_counts - yields) ** 2 / variances) < MAX_UNFITTED_SIGMAS**2:
        return

    rates, cov = _fit_channel_rates(problem, data, truth, signals, (net_counts / yields).max())
    rate_variances = np.diag(cov) + MIN_RATE_ERROR**2
    difference_variances = np.add.outer(rate_variances, rate_variances) - 2 * cov
    sigmas = np.subtract.outer(rates, rates) / np.sqrt(difference_variances)
    high, low = np.unravel_index(sigmas.argmax(), sigmas.shape)
    if sigmas[high, low] > MAX_RATE_SIGMAS:
        high_name, low_name = channels[high].name, channels[low].name
        raise InputError(
            f"The signal rate of the channel {low_name!r} is {rates[low] / rates[high]:.3g} times "
            f"that of {high_name!r}, which is {sigmas[high, low]:.1f} sigma from equal luminosity. "
            f"For separate datasets, pass luminosity={{{low_name!r}: ..., {high_name!r}: ...}}. "
            "For one dataset, check the efficiencies and backgrounds and add their systematics, "
            f"or confirm it with luminosity={{{f'{low_name}, {high_name}'!r}: ...}}."
        )


def _fit_channel_rates(
    problem: Problem, data: Dataset, truth: Array, signals: Array, max_rate: float
) -> tuple[Array, Array]:
    """Return the factor on each of `signals`, and their covariance."""
    system = build_profiled_system(
        problem,
        data,
        truth,
        signals,
        free_templates=problem.free_rate_templates,
        relative_truth_error=RELATIVE_TRUTH_ERROR,
        systematic_scale=max(max_rate, 1),  # either channel may be the one that is shifted
    )
    # The weak constraint keeps the covariance finite if a free template resembles a signal.
    precision = system.templates.T @ system.templates + np.eye(len(signals)) * MIN_RATE_ERROR**2
    cov = np.linalg.inv(precision)
    shifts = cov @ system.templates.T @ system.residuals
    # A mismatch of the shapes, which no luminosity explains, widens the errors (Birge's ratio).
    chi2 = np.sum((system.residuals - system.templates @ shifts) ** 2)
    return 1 + shifts, cov * max(chi2 / max(system.ndf, 1), 1)
