"""Hash event numbers to 64-bit keys, which seed the random numbers of each event.

Saved spectra depend on these functions, so their values must never change.
"""

from collections.abc import Sequence

import numpy as np

from hepunfold.errors import InputError
from hepunfold.typing import Array

# The constants of the SplitMix64 generator (Steele, Lea and Flood, 2014).
STATE_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def compute_event_keys(identifiers: Sequence[Array]) -> Array:
    """Return a key for each entry, given columns such as its run and its event number."""
    keys = np.zeros(len(identifiers[0]), np.uint64)
    for column in identifiers:
        keys += _convert_to_uint64(column) + STATE_INCREMENT
        _mix_bits(keys)
    return keys


def draw_random_words(keys: Array, word_count: int) -> Array:
    """Return the first `word_count` outputs of SplitMix64 for each seed, as [key, word]."""
    words = keys[:, None] + np.arange(1, word_count + 1, dtype=np.uint64) * STATE_INCREMENT
    _mix_bits(words)
    return words


def _mix_bits(words: Array) -> None:
    """Apply the output function of SplitMix64, which is a bijection, in place."""
    words ^= words >> 30
    words *= MULTIPLIERS[0]
    words ^= words >> 27
    words *= MULTIPLIERS[1]
    words ^= words >> 31


def _convert_to_uint64(column: Array) -> Array:
    """Convert event numbers, so that equal numbers of any dtype have equal bits."""
    if column.dtype.kind == "f":
        max_exact = 2 ** (np.finfo(column.dtype).nmant + 1)
        is_exact = (np.abs(column) < max_exact) & (column == np.rint(column))
        if not is_exact.all():
            raise InputError(
                f"event must hold integers, but has the {column.dtype.name} value "
                f"{column[is_exact.argmin()]}, which is missing, fractional or too large to be "
                "exact. Pass an integer array. Nothing was filled."
            )
        column = column.astype(np.int64)
    return column.astype(np.uint64)
