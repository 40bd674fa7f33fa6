"""Channels: separate measurements of one truth spectrum."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hepunfold.binning import Binning
from hepunfold.errors import check_choice
from hepunfold.linalg import safe_divide
from hepunfold.response import MigrationCounts
from hepunfold.typing import Array, Matrix


@dataclass(frozen=True, eq=False)
class Channel:
    """One measured histogram and its response.

    Attributes
    ----------
    name
        The key under which the user passed the response; None for a single response.
    binning
        The measured bins.
    simulation
        The simulated counts. They are all zero in a channel without a response.
    bin_slice
        The range of these bins in the concatenated measured bins of all channels.
    luminosity_fraction
        The factor on the truth spectrum that this channel measures: its luminosity over the sum
        of those of all datasets. It is 0 in a channel without a response.
    """

    name: str | None
    binning: Binning
    simulation: MigrationCounts
    bin_slice: slice
    luminosity_fraction: float = 1.0

    @property
    def has_response(self) -> bool:
        """False for a control region whose response was None, or had no measured entries."""
        return self.luminosity_fraction > 0

    @cached_property
    def has_signal(self) -> bool:
        """False for a control region, which has no matched entries."""
        return self.simulation.has_matched_entries

    @property
    def matrix(self) -> Matrix:
        """P[measured, truth], times `luminosity_fraction`."""
        matrix = self.simulation.matrix
        return matrix if self.luminosity_fraction == 1 else self.luminosity_fraction * matrix

    def compute_count_weights(self, truth: Array) -> Array:
        """Return the weights on the simulated truth bins that give this channel's `truth`."""
        return safe_divide(self.luminosity_fraction * truth, self.simulation.truth)


def create_channels(
    names: Sequence[str],
    binnings: Sequence[Binning],
    simulations: Sequence[MigrationCounts],
    luminosity_fractions: Sequence[float],
) -> tuple[Channel, ...]:
    """Create channels whose measured bins are consecutive. A single empty name becomes None."""
    is_unnamed = list(names) == [""]
    channels, start = [], 0
    for name, binning, simulation, fraction in zip(
        names, binnings, simulations, luminosity_fractions, strict=True
    ):
        bin_slice = slice(start, start + binning.size)
        channel_name = None if is_unnamed else name
        channels.append(Channel(channel_name, binning, simulation, bin_slice, fraction))
        start = bin_slice.stop
    return tuple(channels)


def find_channel_index(channels: Sequence[Channel], name: str) -> int:
    """Return the index of the channel `name`; raise an `InputError` if there is none."""
    names = [channel.name for channel in channels if channel.name is not None]
    check_choice("channel", name, names)
    return names.index(name)


def concatenate_channels(arrays: Iterable[Array], axis: int = -1) -> Array:
    """Join one array for each channel along the measured `axis`. A single one is not copied."""
    first, *others = arrays
    return np.concatenate([first, *others], axis) if others else first
