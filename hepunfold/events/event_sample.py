"""Unbinned events, as the user declares them for OmniFold."""

from collections.abc import Mapping
from dataclasses import dataclass

from numpy.typing import ArrayLike

# An array of shape (events, features) or (events,), a data frame, an array of records (NumPy or
# awkward), or a dict or tuple of columns.
type EventsLike = ArrayLike | Mapping[str, ArrayLike] | tuple[ArrayLike, ...]


@dataclass(frozen=True, eq=False, repr=False)
class EventSample:
    """A variation of an input of `OmniFold`, a named background, or the sample of a closure test.

    In a `Systematic`, an omitted argument keeps its nominal value, event by event. A simulation
    with `truth` is complete instead, and may have other events.

    Parameters
    ----------
    measured, truth, weight, observables
        As for `OmniFold`. Backgrounds and data have only `measured` and `weight`.
    """

    measured: EventsLike | None = None
    truth: EventsLike | None = None
    weight: ArrayLike | None = None
    observables: EventsLike | None = None
