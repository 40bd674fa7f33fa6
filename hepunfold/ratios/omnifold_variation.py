"""The unfolded weights under one variation, and the truth-level events that they belong to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from hepunfold.ratios.events import SimulatedEvents
from hepunfold.typing import Array, IndexArray, Record


@dataclass(frozen=True, eq=False)
class TruthEvents:
    """The events of a simulation that have a truth, and their `indices` in that simulation."""

    features: Array
    observables: Mapping[str, Array]
    indices: IndexArray

    @classmethod
    def from_simulation(cls, simulated: SimulatedEvents) -> Self:
        """Remove the measured level and the fakes."""
        indices = np.flatnonzero(simulated.has_truth)
        observables = {name: column[indices] for name, column in simulated.observables.items()}
        return cls(simulated.truth[indices], observables, indices)

    def has_same_values(self, other: TruthEvents) -> bool:
        """Return True if `other` has the same features and observables, in the same order."""
        return np.array_equal(self.features, other.features) and all(
            np.array_equal(column, other.observables[name], equal_nan=True)
            for name, column in self.observables.items()
        )

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        observables = dict(self.observables)
        return {"features": self.features, "observables": observables, "indices": self.indices}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        return cls(record["features"], record["observables"], record["indices"])


@dataclass(frozen=True, eq=False)
class VariedWeights:
    """The result of one variation.

    Attributes
    ----------
    column, unit
        Their product is the weight of each of `events`.
    events
        The events of another sample, or None for those of the nominal simulation.
    """

    column: Array
    unit: float
    events: TruthEvents | None

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        events = self.events and self.events.to_record()
        return {"column": self.column, "unit": self.unit, "events": events}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        events = record["events"] and TruthEvents.from_record(record["events"])
        return cls(record["column"], record["unit"], events)
