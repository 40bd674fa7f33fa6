"""Entries that the cells of a ROOT histogram lack: those in its buffer, and those that it lost."""

from dataclasses import replace

import numpy as np

from hepunfold.errors import InputError
from hepunfold.inputs.histogram import Histogram
from hepunfold.typing import Array

MAX_FLOAT32_COUNT = 2**24  # adding 1 to this float32 leaves it unchanged
FLOAT32_SUM_RTOL = 1e-6  # the rounding of float32 cells that were added


def add_buffer_entries(histogram: Histogram, buffer: Array, is_extendable: bool) -> Histogram:
    """Fill the entries of ``TH1::fBuffer``: their count, then (weight, x, ...) for each.

    A negative count means that the cells already hold the entries.
    """
    if not buffer.size or buffer[0] <= 0:
        return histogram
    record_size = len(histogram.axes) + 1
    weights, *coordinates = buffer[1 : 1 + int(buffer[0]) * record_size].reshape(-1, record_size).T
    pairs = list(zip(histogram.axes, coordinates, strict=True))
    if is_extendable and any(np.any((x < a.edges[0]) | (x >= a.edges[-1])) for a, x in pairs):
        raise create_undefined_axis_error(histogram.name)
    cells = tuple(np.searchsorted(axis.edges, values, "right") for axis, values in pairs)
    sumw, sumw2 = histogram.sumw.astype(float), histogram.variances.astype(float)
    np.add.at(sumw, cells, weights)
    np.add.at(sumw2, cells, weights**2)
    is_unweighted = histogram.sumw2 is None and np.all(weights == 1)
    return replace(histogram, sumw=sumw, sumw2=None if is_unweighted else sumw2)


def create_undefined_axis_error(name: str) -> InputError:
    """Create the error for a histogram whose axis limits depend on its buffered entries."""
    return InputError(
        f"{name} has axis limits that ROOT chooses only when it empties the fill buffer. "
        "Set the limits, or call BufferEmpty(1) before Write."
    )


def check_not_saturated(
    sumw: Array, sumw2: Array | None, dtype: np.dtype, entry_count: float, name: str
) -> None:
    """Raise an `InputError` if a cell of type `dtype` has stopped counting or has wrapped around.

    A cell at the limit is accepted if `entry_count` or `sumw2` shows that no entry is missing.
    """
    is_integer = dtype.kind == "i"
    if not is_integer and dtype.itemsize > np.dtype(np.float32).itemsize:
        return
    limit = np.iinfo(dtype).max if is_integer else MAX_FLOAT32_COUNT
    magnitudes = np.abs(sumw)
    is_at_limit = magnitudes >= limit if is_integer else magnitudes == limit
    if sumw2 is not None:
        is_saturated = np.any(sumw2[is_at_limit] != limit)
    else:
        missing_count = entry_count - sumw.sum()
        if is_integer:  # TH1 stops at the limit, and THn wraps around
            has_lost_entries = missing_count > 0 and missing_count % (2 * (limit + 1)) == 0
        else:  # a sum of saturated histograms is above the limit
            is_above_limit = magnitudes.max(initial=0) > limit
            has_lost_entries = is_above_limit and missing_count > FLOAT32_SUM_RTOL * entry_count
        is_saturated = has_lost_entries or (is_at_limit.any() and missing_count != 0)
    if is_saturated:
        raise InputError(
            f"{name} is saturated: its {dtype.name} cells count only to {limit:,}, so entries were "
            "lost. Fill a histogram of doubles, such as a TH1D or TH2D."
        )
