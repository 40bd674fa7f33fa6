"""Convert the arguments of `fill` to flat columns of entries, with NaN for a missing value."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, cast

import numpy as np

from hepunfold.errors import InputError
from hepunfold.events.jagged import (
    JaggedColumn,
    broadcast_columns,
    check_event_counts,
    get_outer_list_lengths,
)
from hepunfold.events.typing import AxisColumns, ColumnLike, EventColumns
from hepunfold.typing import Array

MATCH_BLOCK_SIZE = 10_000  # events; the temporary arrays of one block fit in the CPU cache


class Entries(NamedTuple):
    """Flat arrays of one length: a column for each axis of each side, and optional weights."""

    measured: list[Array]
    truth: list[Array]
    weights: Array | None


class _Objects(NamedTuple):
    """The objects of one side: flat columns and weights, and the object count of each event."""

    columns: list[Array]
    weights: Array
    counts: Array


def split_by_axis(values: AxisColumns, axis_count: int, side: str) -> list[ColumnLike]:
    """Return one column for each axis of `side`. None is a missing value on every axis."""
    if values is None:
        return [np.nan] * axis_count
    columns: list[ColumnLike] = [values]
    if isinstance(values, tuple) or (axis_count > 1 and isinstance(values, list)):
        columns = [*values]
    if len(columns) != axis_count:
        raise InputError(
            f"The {side} side has {axis_count} axes but got {len(columns)} arrays. "
            "Pass a tuple with one array for each axis."
        )
    return columns


def flatten_pairs(
    measured: Sequence[ColumnLike], truth: Sequence[ColumnLike], weight: ColumnLike | None
) -> Entries:
    """Return the entries of two sides whose elements correspond one to one."""
    sources = [*measured, *truth] if weight is None else [*measured, *truth, weight]
    columns = cast("list[Array]", sources)
    truth_start, truth_stop = len(measured), len(measured) + len(truth)
    if not _are_flat_float_arrays(sources):
        columns = broadcast_columns(
            list(map(JaggedColumn.from_array_like, sources)),
            {"measured values": slice(truth_start), "truth values": slice(truth_start, truth_stop)},
        )
    flat_measured, flat_truth = columns[:truth_start], columns[truth_start:truth_stop]
    weights = None if weight is None else _validate_weights(columns[-1], flat_measured, flat_truth)
    return Entries(flat_measured, flat_truth, weights)


def flatten_events(
    values: Sequence[ColumnLike], weight: ColumnLike | None, event: EventColumns | None
) -> tuple[list[Array], Array, list[Array]]:
    """Return flat columns, weights and the columns that identify the event of each entry.

    The identifiers are those of `event`, or by default the indices in the first dimension.
    """
    value_columns = list(map(JaggedColumn.from_array_like, values))
    weight_column = JaggedColumn.from_array_like(1.0 if weight is None else weight)
    if event is None:
        event_counts = (column.event_count for column in value_columns if not column.is_scalar)
        event = np.arange(max(event_counts, default=1))
    identifiers = event if isinstance(event, tuple) else [event]
    if not identifiers:
        raise InputError("event is an empty tuple. Pass the event numbers, or (run, event).")
    flat_columns = broadcast_columns(
        [*value_columns, weight_column, *map(JaggedColumn.from_array_like, identifiers)],
        {"values": slice(len(values))},
    )
    columns, (weights, *flat_identifiers) = flat_columns[: len(values)], flat_columns[len(values) :]
    return columns, _validate_weights(weights, columns), flat_identifiers


def match_objects(
    measured: Sequence[ColumnLike],
    truth: Sequence[ColumnLike],
    weight: ColumnLike | None,
    match: ColumnLike,
    block_size: int = MATCH_BLOCK_SIZE,
) -> list[Entries]:
    """Pair each measured object with the truth object of its event whose index is in `match`.

    For each block of at most `block_size` events, the result has the `Entries` of the measured
    objects (pairs and fakes), followed by those of the unmatched truth objects (misses).
    """
    measured_columns = list(map(JaggedColumn.from_array_like, measured))
    match_column = JaggedColumn.from_array_like(match)
    truth_columns = list(map(JaggedColumn.from_array_like, truth))
    weight_column = JaggedColumn.from_array_like(1.0 if weight is None else weight)
    depths = [
        max(column.depth for column in columns)
        for columns in (measured_columns, truth_columns, [match_column], [weight_column])
    ]
    if depths != [1, 1, 1, 0]:
        raise InputError(
            "With match=, measured, truth and match must have a list of objects for each event, "
            "and weight must be one number for each event. "
            f"Their numbers of list levels are {depths}."
        )
    check_event_counts([*measured_columns, match_column, *truth_columns])

    truth_objects = _flatten_objects(truth_columns, weight_column)
    measured_objects = _flatten_objects([*measured_columns, match_column], weight_column)
    block_count = match_column.event_count // block_size + 1
    return [
        entries
        for blocks in zip(
            _split_objects(measured_objects, block_count),
            _split_objects(truth_objects, block_count),
            strict=True,
        )
        for entries in _match_block(*blocks)
    ]


def _flatten_objects(columns: list[JaggedColumn], weight_column: JaggedColumn) -> _Objects:
    *flat_columns, weights = broadcast_columns([*columns, weight_column])
    return _Objects(flat_columns, weights, get_outer_list_lengths(columns))


def _split_objects(objects: _Objects, block_count: int) -> list[_Objects]:
    """Split into blocks of consecutive events."""
    blocks, start = [], 0
    for counts in np.array_split(objects.counts, block_count):
        block = slice(start, start + counts.sum())
        columns = [column[block] for column in objects.columns]
        blocks.append(_Objects(columns, objects.weights[block], counts))
        start = block.stop
    return blocks


def _match_block(measured: _Objects, truth: _Objects) -> tuple[Entries, Entries]:
    """Return the pairs and fakes, and the misses. The last measured column holds `match`."""
    *measured_columns, local_indices = measured.columns
    measured_count, truth_count = measured.weights.size, truth.weights.size
    no_match = truth_count  # the index of a NaN that is appended to the truth columns

    # Convert indices within an event to indices within the block.
    event_offsets = np.repeat(np.cumsum(truth.counts) - truth.counts, measured.counts)
    is_in_range = (local_indices >= 0) & (local_indices < np.repeat(truth.counts, measured.counts))
    is_valid = is_in_range & ~_compute_missing_mask(measured_columns)
    truth_indices = np.where(is_valid, event_offsets + local_indices, no_match)
    truth_indices = truth_indices.astype(int, copy=False)

    # A truth object counts once: the first measured object that refers to it is its match.
    measured_indices = np.arange(measured_count)
    first_match_indices = np.full(truth_count + 1, measured_count)
    np.minimum.at(first_match_indices, truth_indices, measured_indices)
    is_first_match = first_match_indices.take(truth_indices) == measured_indices
    truth_indices = np.where(is_first_match, truth_indices, no_match)

    matched_truth = [np.append(column, np.nan).take(truth_indices) for column in truth.columns]
    pairs_and_fakes = flatten_pairs(measured_columns, matched_truth, measured.weights)
    missed_indices = np.flatnonzero(first_match_indices[:-1] == measured_count)
    misses = flatten_pairs(
        [np.full(missed_indices.size, np.nan)] * len(measured_columns),
        [column[missed_indices] for column in truth.columns],
        truth.weights[missed_indices],
    )
    return pairs_and_fakes, misses


def _are_flat_float_arrays(sources: Sequence[ColumnLike]) -> bool:
    """Return True if all are one-dimensional, unmasked float arrays of one length."""
    sizes = set()
    for source in sources:
        if not (type(source) is np.ndarray and source.ndim == 1 and source.dtype.kind == "f"):
            return False
        sizes.add(source.size)
    return len(sizes) == 1


def _compute_missing_mask(columns: list[Array]) -> Array:
    """Return a mask of the entries that are NaN on any axis."""
    return reduce(np.logical_or, map(np.isnan, columns))


def _validate_weights(weights: Array, *sides: list[Array]) -> Array:
    """Require finite weights, except for entries missing on all sides, whose weights become 0."""
    is_finite = np.isfinite(weights)
    if np.count_nonzero(is_finite) == is_finite.size:  # faster than all() on a small array
        return weights
    is_valid = is_finite | reduce(np.logical_and, map(_compute_missing_mask, sides))
    if not is_valid.all():
        raise InputError(
            "An entry has a weight that is missing, NaN or infinite "
            f"({weights[is_valid.argmin()]}). Nothing was filled."
        )
    return np.where(is_finite, weights, 0.0)
