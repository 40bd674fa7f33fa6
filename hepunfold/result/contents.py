"""The fields of a `Result`. The functions that combine results need no more than these."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from hepunfold.binning import Binning
from hepunfold.result.combination import OPERAND_COUNT_KEY
from hepunfold.result.estimate import Estimate
from hepunfold.result.mappings import FrozenMapping
from hepunfold.typing import Array


@dataclass(frozen=True, eq=False, repr=False)
class ResultContents:
    """An estimate with its bins and units. `Result` describes the attributes."""

    binning: Binning
    _estimate: Estimate
    method: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    unconstrained: tuple[int, ...] = ()
    group_of: Mapping[str, str] = field(default_factory=dict)
    is_density: bool = False
    is_normalized: bool = False
    luminosity: float | None = None
    normalized_per: tuple[int, ...] = ()
    quantity: str = ""
    is_additive: bool = True
    parts: Mapping[str, Self] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("settings", "group_of", "parts"):
            if not isinstance(mapping := getattr(self, name), FrozenMapping):
                object.__setattr__(self, name, FrozenMapping(mapping))

    @property
    def _flat_samples(self) -> Array | None:
        # The draws of an unsimulated bin are stored symmetric about 0, to match its covariance.
        estimate = self._estimate
        is_symmetric = (
            "unsimulated" in estimate.sources and OPERAND_COUNT_KEY not in estimate.diagnostics
        )
        if estimate.samples is None or not is_symmetric:
            return estimate.samples
        return estimate.samples.clip(0)


def describe_density(quantity: str, binning: Binning) -> str:
    """Return the name of `quantity` after its division by the volumes of the bins."""
    return f"{quantity} / bin {'width' if len(binning.axes) == 1 else 'size'}"
