"""Broadcast and flatten jagged arrays, with NaN for missing values.

Unlike in awkward's broadcasting, a list that is None in one array does not remove the objects of
the other arrays: it yields NaN for each of them, which makes them misses or fakes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np

from hepunfold.errors import InputError
from hepunfold.events.typing import ColumnLike
from hepunfold.typing import Array

MISSING_LIST_LENGTH = -1  # the length that represents a list that is None
MAX_LISTED_FIELDS = 10  # keeps an error message short


@dataclass(slots=True)
class JaggedColumn:
    """A scalar, a flat array or nested lists, as NumPy arrays.

    Attributes
    ----------
    values
        The flattened numbers. Zero-dimensional for a scalar.
    list_lengths
        For each level of nesting, outermost first, the lengths of its lists.
    """

    values: Array
    list_lengths: tuple[Array, ...] = ()

    @classmethod
    def from_array_like(cls, source: ColumnLike) -> Self:
        """Convert a scalar, a NumPy, masked or awkward array, or nested lists."""
        if (isinstance(source, np.ndarray) and source.ndim < 2) or np.isscalar(source):
            return cls(_convert_to_real_array(source))
        try:
            return cls(*_flatten_with_awkward(source))
        except (TypeError, ValueError) as error:
            raise InputError(f"Values and weights must be arrays of numbers: {error}.") from error

    @property
    def is_scalar(self) -> bool:
        """Whether this is a single number, which applies to every entry."""
        return self.values.ndim == 0

    @property
    def depth(self) -> int:
        """The number of list levels: 0 for one value per event, 1 for one per object."""
        return len(self.list_lengths)

    @property
    def event_count(self) -> int:
        """The length of the first dimension."""
        return len(self.list_lengths[0] if self.list_lengths else self.values)

    def flatten_outer_level(self, target_lengths: Array) -> JaggedColumn:
        """Broadcast to outermost lists of `target_lengths`, and concatenate those lists."""
        if self.is_scalar:
            return self
        if not self.list_lengths:
            return JaggedColumn(np.repeat(self.values, target_lengths))

        outer_lengths, *inner_lengths = self.list_lengths
        is_present = outer_lengths >= 0
        if np.any(is_mismatched := is_present & (outer_lengths != target_lengths)):
            index = is_mismatched.argmax()
            raise InputError(
                f"Event {index} has {outer_lengths[index]} objects in one array and "
                f"{target_lengths[index]} in another. Align the arrays with None for each missing "
                "object, or pass match=."
            )
        if not inner_lengths:
            return JaggedColumn(_pad_missing_lists(self.values, is_present, target_lengths, np.nan))
        next_lengths = _pad_missing_lists(
            inner_lengths[0], is_present, target_lengths, MISSING_LIST_LENGTH
        )
        return JaggedColumn(self.values, (next_lengths, *inner_lengths[1:]))


def broadcast_columns(
    columns: Sequence[JaggedColumn], side_by_name: Mapping[str, slice] | None = None
) -> list[Array]:
    """Return flat arrays of one length, in which per-event values are repeated for each object.

    Parameters
    ----------
    columns
        The columns to broadcast.
    side_by_name
        The slices of `columns` that are the coordinates of an entry, by their name in messages.
        Repeating all columns of one side would count its entries several times, and is an error.
    """
    check_event_counts(columns)
    while any(column.depth for column in columns):
        for name, side in (side_by_name or {}).items():
            _check_side_is_not_repeated(columns[side], name)
        list_lengths = get_outer_list_lengths(columns)
        columns = [column.flatten_outer_level(list_lengths) for column in columns]
    entry_count = next((column.values.size for column in columns if not column.is_scalar), 1)
    return [
        np.broadcast_to(column.values, entry_count) if column.is_scalar else column.values
        for column in columns
    ]


def check_event_counts(columns: Sequence[JaggedColumn]) -> None:
    """Raise an `InputError` unless all columns but the scalars have the same number of events."""
    event_counts = [column.event_count for column in columns if not column.is_scalar]
    if len(set(event_counts)) > 1:
        raise InputError(
            f"The values and weights must have equal lengths, but their lengths are {event_counts}."
        )


def get_outer_list_lengths(columns: Sequence[JaggedColumn]) -> Array:
    """Return the lengths of the outermost lists, with 0 where the list is None in all columns."""
    lengths = (column.list_lengths[0] for column in columns if column.depth)
    return reduce(np.maximum, lengths, np.array(0))


def _check_side_is_not_repeated(side: Sequence[JaggedColumn], name: str) -> None:
    has_array = not all(column.is_scalar for column in side)
    if has_array and not any(column.depth for column in side):
        raise InputError(
            f"The {name} are per event, but other arrays are per object, so each value would be "
            "counted several times. Select one object in each event, for example with ak.firsts."
        )


def _pad_missing_lists(
    content: Array, is_present: Array, target_lengths: Array, fill_value: float
) -> Array:
    """Insert ``target_lengths[i]`` copies of `fill_value` for each list i that is None."""
    element_count = target_lengths.sum()
    if len(content) >= element_count:
        return content
    padded = np.full(element_count, fill_value)
    padded[np.repeat(is_present, target_lengths)] = content
    return padded


def _flatten_with_awkward(source: Any) -> tuple[Array, tuple[Array, ...]]:
    """Return the `values` and `list_lengths` of a `JaggedColumn`."""
    import awkward as ak

    if not isinstance(source, ak.Array | list):
        source = np.asanyarray(source)
        if source.ndim < 2:
            return _convert_to_real_array(source), ()
    array = ak.Array(source)
    if array.fields:
        raise TypeError(
            f"these are records. Choose one of the fields {array.fields[:MAX_LISTED_FIELDS]}"
        )
    list_lengths = []
    while array.ndim > 1:
        list_lengths.append(np.ma.filled(ak.to_numpy(ak.num(array, axis=1)), MISSING_LIST_LENGTH))
        array = ak.flatten(array, axis=1)
    return _convert_to_real_array(ak.to_numpy(array)), tuple(list_lengths)


def _convert_to_real_array(source: object) -> Array:
    """Return an integer or floating-point array, with NaN for None and for masked values."""
    array = np.asanyarray(source)
    if array.dtype.kind not in "fiubO":
        raise InputError(f"Values and weights must be real numbers, not {array.dtype.name}.")
    if isinstance(array, np.ma.MaskedArray):
        return np.ma.filled(array.astype(float), np.nan)
    return array.astype(float) if array.dtype.kind in "bO" else array
