"""The profile-likelihood intervals of a derived result, and their widening by further sources."""

from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from hepunfold.result.bin_maps import BinMap, DerivedBins
from hepunfold.typing import Array


class SupportsDerivedIntervals(Protocol):
    """A likelihood that can profile functions of its flat truth bins."""

    @property
    def derived_backend(self) -> str:
        """The name of the backend that profiles them."""

    def compute_interval(self, level: float, bins: DerivedBins) -> tuple[Array, Array]:
        """Return the lower and upper limits of `bins`."""

    def is_interval_deferred(self, bins: DerivedBins) -> bool:
        """Return True if only an explicit request should compute those limits."""


@dataclass(frozen=True, eq=False)
class Derivation:
    """The bins of a result as functions of the truth bins of a profile fit.

    Attributes
    ----------
    profiled_sources
        The sources of uncertainty that the intervals of `profile` include.
    relative_sources
        The further sources that multiply the values, such as the luminosity of a cross section.
    """

    profile: SupportsDerivedIntervals
    bins: DerivedBins
    profiled_sources: frozenset[str]
    relative_sources: frozenset[str] = frozenset()

    def append_map(self, bin_map: BinMap) -> Self:
        """Return the derivation of the result of `bin_map`."""
        return replace(self, bins=replace(self.bins, maps=(*self.bins.maps, bin_map)))


def widen_limits(limits: Array | tuple[Array, Array], values: Array, widths: Array) -> Array:
    """Add `widths` in quadrature to the distances of the lower and upper limits from `values`."""
    return values + [[-1], [1]] * np.hypot(np.subtract(limits, values), widths)
