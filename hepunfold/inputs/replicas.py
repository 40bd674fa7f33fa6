"""The bootstrap fluctuations of a spectrum, which correlate it with others of the same events."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from hepunfold.typing import Array, Record


@dataclass(frozen=True, eq=False)
class Replicas:
    """Statistical fluctuations of flat bins.

    Attributes
    ----------
    deviations
        [row, flat bin], with expectation 0. The mean outer product of the rows estimates the
        covariance, and that of the rows of two spectra estimates their cross-covariance.
    stream
        Describes the random numbers. The rows of two objects correspond if it is equal.
    """

    deviations: Array
    stream: str

    def transform(self, apply_jacobian: Callable[[Array], Array]) -> Self:
        """Propagate the rows through a function that applies a Jacobian to the last axis."""
        return replace(self, deviations=apply_jacobian(self.deviations))

    def to_record(self) -> Record:
        """Return the record for a saved file."""
        return {"deviations": self.deviations, "stream": self.stream}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        return cls(record["deviations"], record["stream"])
