"""Detect a number that marks missing values, such as -9999, where NaN is required."""

import re

import numpy as np

from hepunfold.errors import InputError
from hepunfold.typing import Array

# Among fewer distinct values, a repeated extreme can be a category of a discrete variable.
MIN_CONTINUOUS_VALUE_COUNT = 20
MIN_UNAMBIGUOUS_SENTINEL = 999  # a magnitude that is no category of a discrete variable
MIN_SENTINEL_RATIO = 2  # between a sentinel and the nearest measurement, if their signs agree
MIN_EXPECTED_COUNT = 15  # such a Poisson count is zero with a probability of 3e-7

_CONVENTIONAL_SENTINEL_PATTERN = re.compile(r"9{2,}(\.9+)?")


def find_conventional_sentinel(column: Array) -> float | None:
    """Return a repeated and isolated extreme of `column` such as -99, -999.9 or 9999, if any."""
    for extreme in _list_extremes(column):
        if not _CONVENTIONAL_SENTINEL_PATTERN.fullmatch(f"{abs(extreme):.7g}"):
            continue
        others = _remove_value(column, extreme)
        is_repeated = np.count_nonzero(column == extreme) > 1
        is_isolated = np.all(MIN_SENTINEL_RATIO * others / extreme < 1)
        is_unambiguous = abs(extreme) >= MIN_UNAMBIGUOUS_SENTINEL or _is_continuous(others)
        if is_repeated and is_isolated and is_unambiguous:
            return extreme
    return None


def find_event_sentinel(events: Array) -> float | None:
    """Return an outlying number, such as -1 or -1e4, that fills whole rows of `events`, if any.

    `events` has the shape (events, features). The number is an extreme of a continuous feature,
    and is either its only negative value or farther from the other values than their range.
    """
    is_constant_row = (events == events[:, :1]).all(1)
    for extreme in _list_extremes(events[is_constant_row, 0]):
        is_marked = is_constant_row & (events[:, 0] == extreme)
        if np.count_nonzero(is_marked) < 2:
            continue
        for column in events[~is_marked].T:
            others = column[~np.isnan(column)]
            if not _is_continuous(others):
                continue
            low, high = others.min(), others.max()
            if extreme < 0 <= low or max(low - extreme, extreme - high) > high - low:
                return extreme
    return None


def find_unobserved_value(simulated: Array, weights: Array, observed: Array) -> float | None:
    """Return a value of a continuous feature that `simulated` repeats and `observed` lacks."""
    values, indices, counts = np.unique(simulated, return_inverse=True, return_counts=True)
    index = counts.argmax()
    expected_count = observed.size * weights[indices == index].sum() / weights.sum()
    is_expected = min(counts[index], expected_count) > MIN_EXPECTED_COUNT
    if is_expected and _is_continuous(values) and values[index] not in observed:
        return float(values[index])
    return None


def create_sentinel_error(name: str, sentinel: float, remedy: str) -> InputError:
    """Create the error for the input `name`, which contains `sentinel`."""
    return InputError(
        f"{name} has the sentinel {sentinel:g}, which would be taken for a measurement. {remedy}"
    )


def _list_extremes(column: Array) -> list[float]:
    """Return the minimum and the maximum, ignoring NaN."""
    if not column.size:
        return []
    return [float(np.fmin.reduce(column)), float(np.fmax.reduce(column))]


def _remove_value(column: Array, value: float) -> Array:
    return column[(column != value) & ~np.isnan(column)]


def _is_continuous(values: Array) -> bool:
    return np.unique(values).size >= MIN_CONTINUOUS_VALUE_COUNT
