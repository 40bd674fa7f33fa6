"""Systematic uncertainties, resolved to varied arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from hepunfold.response import MigrationCounts
from hepunfold.typing import Array, Record


@dataclass(frozen=True, eq=False)
class Variation:
    """The inputs that change when a systematic is shifted by one sigma in one direction.

    Attributes
    ----------
    simulations
        The varied counts, by channel index.
    backgrounds
        The varied values over all measured bins, by background name.
    data
        The varied data over the bins of a channel, by channel index.
    signal_scale
        The factor on the folded signal in each measured bin.
    symmetrized_channels
        The indices of the channels whose `data` holds the opposite variation, so that its
        difference from the nominal data changes sign.
    background_variances, data_variances
        The variances of `backgrounds` and `data`. A rescaled nominal background has no entry.
    unsmoothed_noise
        For a smoothed variation, the variance of the original one's effect in each measured bin.
        It is not saved, as smoothing depends on the data.
    """

    simulations: Mapping[int, MigrationCounts] = field(default_factory=dict)
    backgrounds: Mapping[str, Array] = field(default_factory=dict)
    data: Mapping[int, Array] = field(default_factory=dict)
    signal_scale: Array | float = 1.0
    symmetrized_channels: tuple[int, ...] = ()
    background_variances: Mapping[str, Array] = field(default_factory=dict)
    data_variances: Mapping[int, Array] = field(default_factory=dict)
    unsmoothed_noise: Array | None = None

    def to_record(self) -> Record:
        """Return the record for a saved file."""
        return {
            "channels": {
                str(index): simulation.to_record() for index, simulation in self.simulations.items()
            },
            "backgrounds": dict(self.backgrounds),
            "data": {str(index): values for index, values in self.data.items()},
            "signal_scale": self.signal_scale,
            "mirrored": list(self.symmetrized_channels),
            "background_variances": dict(self.background_variances),
            "data_variances": {str(index): values for index, values in self.data_variances.items()},
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Rebuild from the output of `to_record`."""
        return cls(
            simulations={
                int(index): MigrationCounts.from_record(simulation)
                for index, simulation in record["channels"].items()
            },
            backgrounds=record["backgrounds"],
            data={int(index): values for index, values in record["data"].items()},
            signal_scale=record["signal_scale"],
            symmetrized_channels=tuple(record["mirrored"]),
            background_variances=record["background_variances"],
            data_variances={
                int(index): values for index, values in record["data_variances"].items()
            },
        )


@dataclass(frozen=True, eq=False)
class ResolvedSystematic:
    """A systematic with its ``(up, down)`` variations, or with one whose effect is symmetrized.

    Attributes
    ----------
    combine
        ``"envelope"`` or ``"replicas"`` if the variations are the members of such a family; see
        `hepunfold.families`.
    smooth
        True if the variations are still to be smoothed.
    """

    name: str
    group: str | None
    variations: tuple[Variation, ...]
    constrain: bool | None = None
    combine: str | None = None
    smooth: bool = False

    @property
    def parameter_names(self) -> list[str]:
        """The names of its nuisance parameters: one for each member of a family, or else `name`."""
        if not self.combine:
            return [self.name]
        return [f"{self.name}[{index}]" for index in range(len(self.variations))]

    def to_record(self) -> Record:
        """Return the record for a saved file."""
        variations = [variation.to_record() for variation in self.variations]
        return {
            "name": self.name,
            "group": self.group,
            "sides": variations,
            "constrain": self.constrain,
            "combine": self.combine,
            "smooth": self.smooth,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Rebuild from the output of `to_record`."""
        variations = tuple(map(Variation.from_record, record["sides"]))
        options = record["constrain"], record["combine"], record["smooth"]
        return cls(record["name"], record["group"], variations, *options)
