"""Checks on histograms that do not store their squared weights."""

from dataclasses import replace

import boost_histogram as bh
import numpy as np

from hepunfold.errors import InputError, warn
from hepunfold.inputs.histogram import GridContents
from hepunfold.typing import Array

MISSING_SUMW2_MESSAGE = (
    "was weighted or scaled without storing the squared weights, so its errors are unknown. "
    "Fill it with storage=hist.storage.Weight(), or call Sumw2() in ROOT"
)

POISSON_VARIANCE_RTOL = 1e-6  # the rounding of float32 contents
MAX_EXACT_INTEGER = 2**53  # every larger float64 is an integer, whatever the weights were
# n counts are all multiples of k by chance with probability k^-n. At or below 10 to this power,
# the common divisor k is taken to be a weight.
MAX_LOG10_DIVISOR_PROBABILITY = -2
# The same for a histogram that is not known to be weighted. Round numbers also have a divisor, so
# the quotients must exceed the second limit.
MAX_LOG10_UNMARKED_DIVISOR_PROBABILITY = -4
MAX_ROUND_QUOTIENT = 100
UNIT_SUM_TOLERANCE = 1e-3  # of fractions that were printed with few digits
# Below this fraction of the maximum, a bin counts as empty: analytic tails never reach zero.
MIN_FILLED_BIN_FRACTION = 1e-4


def has_poisson_variances(values: Array, variances: Array) -> bool:
    """Return True if the variances equal the absolute contents."""
    magnitudes = np.abs(values)  # this is several times faster than np.allclose
    return bool(np.all(np.abs(variances - magnitudes) <= POISSON_VARIANCE_RTOL * magnitudes))


def mark_lost_variances[Contents: GridContents](histogram: Contents, source: object) -> Contents:
    """Set the variances to NaN if `histogram` has none, and its contents cannot be counts.

    ROOT, UHI JSON and `np.histogram` do not record that weights were used. A `hist` in memory
    does, and a plain array may hold expected counts, so such a `source` is left unchanged.
    """
    if histogram.sumw2 is not None or histogram.is_array or isinstance(source, bh.Histogram):
        return histogram
    if histogram.has_variances and not _has_integer_weights(histogram.sumw):
        return histogram
    return replace(histogram, sumw2=np.full_like(histogram.sumw, np.nan))


def _has_integer_weights(values: Array) -> bool:
    """Return True if integer `values` are negative, or are improbable multiples of one weight."""
    distinct_values = np.unique(values[values != 0])
    if not distinct_values.size:
        return False
    if distinct_values[0] < 0 or distinct_values[-1] >= MAX_EXACT_INTEGER:
        return True
    divisor = np.gcd.reduce(distinct_values.astype(np.int64))
    log10_probability = -distinct_values.size * np.log10(divisor)
    return bool(
        log10_probability < MAX_LOG10_UNMARKED_DIVISOR_PROBABILITY
        and distinct_values[-1] > MAX_ROUND_QUOTIENT * divisor
    )


def check_unweighted_counts(values: Array, name: str, remedy: str = "") -> None:
    """Warn if contents without variances can be unweighted counts; otherwise raise `InputError`.

    Unweighted `hist` histograms also lose their variances when they are added. `remedy` is appended
    to the last sentence of the error message.
    """
    if not _is_consistent_with_counts(values[values != 0]):
        raise InputError(f"{name} {MISSING_SUMW2_MESSAGE}{remedy}.")
    warn(
        f"{name} has no variances, and its integer contents are taken as unweighted counts. "
        "If it has weights, fill it with storage=hist.storage.Weight()."
    )


def _is_consistent_with_counts(nonzero_values: Array) -> bool:
    is_integer = nonzero_values == np.rint(nonzero_values)
    if not np.all(is_integer & (nonzero_values > 0) & (nonzero_values < MAX_EXACT_INTEGER)):
        return False
    common_divisor = max(np.gcd.reduce(nonzero_values.astype(np.int64)), 1)
    log10_probability = -nonzero_values.size * np.log10(common_divisor)
    return bool(log10_probability > MAX_LOG10_DIVISOR_PROBABILITY)


def detect_fractional_counts(values: Array, variances: Array, name: str) -> bool:
    """Warn and return True if filled bins have Poisson variances but average under one entry.

    Such contents cannot be counts, so the caller treats them as having no statistical error.
    """
    filled_bin_count = np.count_nonzero(values > MIN_FILLED_BIN_FRACTION * values.max(initial=0))
    if not (0 < values.sum() < filled_bin_count and has_poisson_variances(values, variances)):
        return False
    warn(
        f"{name} holds fractions of an entry and no squared weights, so its statistical "
        "errors are unknown and left out. Pass a histogram that stores squared weights."
    )
    return True


def check_exceeds_one_event(values: Array, variances: Array, name: str) -> None:
    """Raise an `InputError` for fractions without squared weights that sum to at most 1."""
    total = values.sum()
    if not 0 < total < 1 + UNIT_SUM_TOLERANCE or np.array_equal(values, np.rint(values)):
        return
    if np.isnan(variances).any() or has_poisson_variances(values, variances):
        raise InputError(
            f"{name} sums to {total:.3g} and has no squared weights, so it is normalized or "
            "scaled, and not a number of events. Pass the counts, or their variances too."
        )
