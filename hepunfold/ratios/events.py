"""Validation of events and event weights, and their conversion to float64 arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.errors import InputError
from hepunfold.events.event_sample import EventSample, EventsLike
from hepunfold.events.sentinels import (
    create_sentinel_error,
    find_conventional_sentinel,
    find_event_sentinel,
)
from hepunfold.statistics import compute_ess
from hepunfold.typing import Array, BoolArray, Record

MAX_FEATURE_COUNT = 1000  # an array with more columns is usually transposed
MIN_EVENT_COUNT = 20  # leaves five validation events in each fold
SIMULATION_SENTINEL_REMEDY = (
    "Mark a miss or a fake with NaN. If only this feature is undefined, use a value next to its "
    "range, in the data too."
)


class Sample(NamedTuple):
    """Validated ``events[event, feature]`` and ``weights[event]``."""

    events: Array
    weights: Array

    @classmethod
    def concatenate(cls, samples: Sequence[Sample]) -> Self:
        """Return the events of all `samples`."""
        return cls(*map(np.concatenate, zip(*samples, strict=True)))

    def select(self, rows: Array) -> Sample:
        """Return the events with the indices `rows`."""
        return Sample(self.events[rows], self.weights[rows])


@dataclass(frozen=True)
class FeatureSchema:
    """The number and the optional names of the input columns of a model.

    Columns are matched by name if both the schema and the input have names, and by position
    otherwise. The `name` argument of each method identifies the input in error messages.
    """

    count: int
    names: Sequence[str] = ()

    @classmethod
    def from_events(cls, events: EventsLike, name: str) -> Self:
        """Infer the schema from the columns of `events`."""
        feature_names = list(_get_named_columns(events))
        feature_count = len(feature_names) or _convert_to_matrix(events, name).shape[1]
        if not 0 < feature_count <= MAX_FEATURE_COUNT:
            raise InputError(
                f"{name} has {feature_count} features; the limits are 1 and {MAX_FEATURE_COUNT}. "
                "The shape must be (events, features)."
            )
        return cls(feature_count, feature_names)

    def get_label(self, index: int) -> str:
        """Return the name of a feature for use in messages."""
        return self.names[index] if self.names else f"feature {index}"

    def read_events(self, events: EventsLike, name: str, *, allow_nan: bool = False) -> Array:
        """Return `events` as an array of shape (events, features) without infinities."""
        if self.names and (columns := _get_named_columns(events)):
            if missing_names := [feature for feature in self.names if feature not in columns]:
                raise InputError(
                    f"{name} has no column {missing_names[0]!r}. The model needs {self.names}."
                )
            events = tuple(columns[feature] for feature in self.names)
        matrix = _convert_to_matrix(events, name)
        if matrix.shape[1] != self.count:
            raise InputError(
                f"{name} has the shape {matrix.shape}, but the model needs (events, {self.count})."
            )
        is_invalid = np.isinf(matrix) if allow_nan else ~np.isfinite(matrix)
        if is_invalid.any():
            row, column = np.argwhere(is_invalid)[0]
            raise InputError(
                f"Event {row} of {name} has {matrix[row, column]} in {self.get_label(column)}. "
                "Remove such events, or replace the value with a finite one."
            )
        return matrix

    def read_sample(self, events: EventsLike, weight: ArrayLike | None, name: str) -> Sample:
        """Return a training sample, without its events of weight zero."""
        matrix = self.read_events(events, name)
        weights = read_weights(weight, len(matrix), name)
        validate_training_weights(weights, name)
        if weights.all():
            return Sample(matrix, weights)
        return Sample(matrix[weights != 0], weights[weights != 0])

    def check_no_sentinels(self, events: Array, name: str, remedy: str) -> None:
        """Raise an `InputError` if a number such as -9999 marks missing values in `events`."""
        for index, column in enumerate(events.T):
            if (sentinel := find_conventional_sentinel(column)) is not None:
                raise create_sentinel_error(f"{self.get_label(index)} of {name}", sentinel, remedy)
        if (sentinel := find_event_sentinel(events)) is not None:
            raise create_sentinel_error(name, sentinel, remedy)

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        return {"count": self.count, "names": self.names}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        return cls(count=record["count"], names=record["names"])


@dataclass(frozen=True, eq=False)
class SimulatedEvents:
    """Paired ``measured[event, feature]`` and ``truth[event, feature]``, with ``weight[event]``.

    The measured row of a miss and the truth row of a fake are NaN in every feature.
    `observables` are further columns at the truth level, by name, on which nothing is trained.
    """

    measured_features: FeatureSchema
    truth_features: FeatureSchema
    measured: Array
    truth: Array
    weight: Array
    observables: Mapping[str, Array]

    @classmethod
    def from_inputs(
        cls,
        measured: EventsLike,
        truth: EventsLike,
        weight: ArrayLike | None,
        observables: EventsLike | None,
    ) -> Self:
        """Validate and copy the arguments of `OmniFold`."""
        measured_features = FeatureSchema.from_events(measured, "measured")
        truth_features = FeatureSchema.from_events(truth, "truth")
        measured = _read_with_missing_rows(measured, measured_features, "measured")
        truth = _read_with_missing_rows(truth, truth_features, "truth")
        weights = read_weights(weight, len(measured), "the simulation").copy()
        events = cls(measured_features, truth_features, measured, truth, weights, {})
        return events.validate().add_observables(observables)

    def add_observables(self, observables: EventsLike | None) -> Self:
        """Return a copy with the named columns of `observables` too."""
        columns = _read_observables(observables, len(self.truth))
        if names := [
            name for name in (*self.truth_features.names, *self.observables) if name in columns
        ]:
            raise InputError(f"The observables {names} exist already. Rename or remove them.")
        return replace(self, observables={**self.observables, **columns})

    def replace_inputs(self, sample: EventSample) -> Self:
        """Return a copy with the inputs that `sample` specifies. With its truth, it is complete."""
        measured, truth, weights = self.measured, self.truth, self.weight
        observables = self.observables
        if sample.truth is not None:
            if sample.measured is None:
                raise InputError("A sample with truth must have measured too.")
            if sample.weight is None and np.ptp(weights):
                raise InputError(
                    "The nominal simulation is weighted, and a sample with truth does not inherit "
                    "its weights. Pass weight, even if it is 1."
                )
            truth = _read_with_missing_rows(sample.truth, self.truth_features, "truth")
            weights, columns = (
                np.ones(len(truth)),
                _read_observables(sample.observables, len(truth)),
            )
            if missing_names := [name for name in observables if name not in columns]:
                raise InputError(f"A sample with truth must have the observables {missing_names}.")
            observables = {name: columns[name] for name in observables}
        elif sample.observables is not None:
            raise InputError("A sample with observables must have truth too.")
        if sample.measured is not None:
            measured = _read_with_missing_rows(sample.measured, self.measured_features, "measured")
        if sample.weight is not None:
            weights = read_weights(sample.weight, len(truth), "the simulation").copy()
        # Many variations repeat the nominal arrays, whose memory is then shared.
        measured = self.measured if np.array_equal(measured, self.measured, True) else measured
        truth = self.truth if np.array_equal(truth, self.truth, True) else truth
        return replace(
            self, measured=measured, truth=truth, weight=weights, observables=observables
        ).validate()

    def validate(self) -> Self:
        """Return `self`; raise an `InputError` unless both levels are paired and trainable."""
        if len(self.measured) != len(self.truth):
            raise InputError(
                f"measured has {len(self.measured)} events and truth has {len(self.truth)}. The "
                "lengths must be equal: use NaN in measured for a miss, and in truth for a fake."
            )
        validate_training_weights(self.weight[self.is_matched], "the matched simulation")
        validate_training_weights(self.weight[self.has_measured], "the measured simulation")
        return self

    def select(self, rows: Array) -> Self:
        """Return the events that the indices or the mask `rows` select."""
        return replace(
            self,
            measured=self.measured[rows],
            truth=self.truth[rows],
            weight=self.weight[rows],
            observables={name: column[rows] for name, column in self.observables.items()},
        )

    @cached_property
    def has_measured(self) -> BoolArray:
        """The mask of events with measured values."""
        return ~np.isnan(self.measured[:, 0])

    @cached_property
    def has_truth(self) -> BoolArray:
        """The mask of events with truth values."""
        return ~np.isnan(self.truth[:, 0])

    @property
    def is_matched(self) -> BoolArray:
        """The mask of events with measured values, truth values and a nonzero weight."""
        return self.has_measured & self.has_truth & (self.weight != 0)

    @property
    def is_fake(self) -> BoolArray:
        """The mask of events with measured values only."""
        return self.has_measured & ~self.has_truth

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        return {
            "features": [self.measured_features.to_record(), self.truth_features.to_record()],
            "arrays": [self.measured, self.truth, self.weight],
            "observables": dict(self.observables),
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        measured_features, truth_features = map(FeatureSchema.from_record, record["features"])
        measured, truth, weight = record["arrays"]
        observables = record["observables"]
        return cls(measured_features, truth_features, measured, truth, weight, observables)


def effective_sample_size(weights: ArrayLike) -> float:
    """Return ``(sum w)^2 / sum w^2``, the number of unweighted events with the same precision.

    Examples
    --------
    >>> effective_sample_size([1, 1, 2, 0])
    2.6666666666666665
    """
    return compute_ess(_convert_to_floats(weights, "weights"))


def read_weights(weight: ArrayLike | None, event_count: int, name: str) -> Array:
    """Return one finite weight for each event of the sample `name`. None means weights of 1."""
    weights = _convert_to_floats(1.0 if weight is None else weight, f"the weights of {name}")
    if weights.shape not in ((), (event_count,)):
        raise InputError(f"{name} has {event_count} events, but weights of shape {weights.shape}.")
    if not np.isfinite(weights).all():
        raise InputError(f"A weight of {name} is NaN or infinite. Remove that event.")
    return np.broadcast_to(weights, event_count)


def validate_training_weights(weights: Array, name: str) -> None:
    """Raise an `InputError` if the sample `name` has too few events or no positive total."""
    if (event_count := np.count_nonzero(weights)) < MIN_EVENT_COUNT:
        raise InputError(f"{name} has {event_count} events; at least {MIN_EVENT_COUNT} are needed.")
    if weights.sum() <= 0:
        raise InputError(
            f"The weights of {name} sum to {weights.sum():g}; the sum must be positive."
        )


def sum_by_bin(bin_indices: Array, weights: Array, bin_count: int) -> Array:
    """Histogram each column of ``weights[event, column]`` into ``sums[bin, column]``."""
    from scipy.sparse import csc_array

    event_count = len(bin_indices)
    indicator_matrix = csc_array(
        (np.ones(event_count), bin_indices, np.arange(event_count + 1)),
        shape=(bin_count, event_count),
    )
    return indicator_matrix @ weights


def _read_with_missing_rows(events: EventsLike, features: FeatureSchema, name: str) -> Array:
    """Return a copy of `events` in which a row with any NaN is all NaN."""
    matrix = features.read_events(events, name, allow_nan=True)
    matrix = np.where(np.isnan(matrix).any(1, keepdims=True), np.nan, matrix)
    features.check_no_sentinels(matrix, name, SIMULATION_SENTINEL_REMEDY)
    return matrix


def _read_observables(observables: EventsLike | None, event_count: int) -> dict[str, Array]:
    """Return a copy of each named column of `observables`. NaN marks an undefined value."""
    named_columns = _get_named_columns(observables)
    if not (named_columns or observables is None or isinstance(observables, Mapping)):
        raise InputError("observables must have named columns, such as {'mass': array}.")
    columns = {}
    for name, values in named_columns.items():
        column = columns[name] = _convert_to_floats(values, f"the observable {name!r}").copy()
        if column.shape != (event_count,):
            raise InputError(
                f"The observable {name!r} has the shape {column.shape}. It must have one number "
                f"for each of the {event_count} events of truth."
            )
    return columns


def _get_named_columns(events: Any) -> dict[str, ArrayLike]:
    """Return the columns of a mapping, data frame or record array, or {} for other types."""
    if _is_awkward_array(events):
        names = events.fields
    elif isinstance(events, np.ndarray):
        names = events.dtype.names or ()
    else:
        names = events if isinstance(events, Mapping) else getattr(events, "columns", ())
    return {str(name): events[name] for name in names}


def _convert_to_matrix(events: EventsLike, name: str) -> Array:
    events = tuple(_get_named_columns(events).values()) or events
    if isinstance(events, tuple) and events and not np.isscalar(events[0]):
        columns = [_convert_to_floats(column, name) for column in events]
        if len(shapes := {column.shape for column in columns}) > 1 or columns[0].ndim != 1:
            raise InputError(
                f"The columns of {name} have the shapes {sorted(shapes)}. "
                "Each column must have one number for each event."
            )
        return np.column_stack(columns)
    array = _convert_to_floats(events, name)
    if array.ndim not in (1, 2):
        raise InputError(f"{name} has the shape {array.shape}; it must be (events, features).")
    return array[:, None] if array.ndim == 1 else array


def _convert_to_floats(values: Any, name: str) -> Array:
    """Return a float64 array, with NaN for masked and None entries."""
    try:
        if _is_awkward_array(values):
            values = values.to_numpy()
        if np.ma.isMaskedArray(values):
            return np.ma.filled(values.astype(float), np.nan)
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Cannot convert {name} to a rectangular numeric array. Flatten variable-length "
            f"lists, and remove string columns. ({str(error).splitlines()[0]})"
        ) from error


def _is_awkward_array(values: object) -> bool:
    """Check the type by its module name, which avoids importing awkward."""
    return any(base.__module__.startswith("awkward") for base in type(values).__mro__)
