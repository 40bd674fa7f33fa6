"""Convert the terms of a model to HistFactory samples, for one measured bin at a time.

A ``normsys`` is one factor for all bins of a channel, so each measured bin is a channel.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from hepunfold.likelihood.background_term import BackgroundTerm
from hepunfold.likelihood.model import Model
from hepunfold.typing import Array, Record

FAKES_SAMPLE_NAME = "subtracted_fakes"
RESIDUAL_SUFFIX = "_residual"
RESIDUAL_RTOL = 1e-12  # a smaller remainder of a background with a free rate is a rounding error


class FreeRateExport(NamedTuple):
    """The name of a free rate's ``normfactor``, whose value is ``center + step * theta``."""

    name: str
    center: float
    step: float


class Variations(NamedTuple):
    """The names of parameters, and their `values[up or down, parameter, measured bin]`."""

    names: Sequence[str]
    values: Array

    def concatenate(self, other: Variations) -> Variations:
        """Return the variations of the parameters of both."""
        values = np.concatenate([self.values, other.values], axis=1)
        return Variations([*self.names, *other.names], values)


@dataclass(frozen=True, eq=False)
class Sample:
    """``normfactor * factors * (counts + additions)`` in every measured bin of the model."""

    name: str
    counts: Array
    factors: Variations
    additions: Variations | None = None
    normfactor_name: str | None = None

    @classmethod
    def from_background(
        cls, background: BackgroundTerm, model: Model, name_by_index: Mapping[int, str]
    ) -> Self:
        """Convert a background, with the nuisance parameters in `name_by_index`."""
        names, indices = list(name_by_index.values()), list(name_by_index)
        theta, errors = _build_unit_variations(model), background.stat_errors
        additions = background.additive_effect.evaluate(theta)
        additions[:, background.stat_indices, background.stat_bins] = errors, -errors
        log_factors = background.log_effect.evaluate(theta[:, indices])
        return cls(
            _get_sample_name(background),
            expand_bins(background.nominal, background, model),
            Variations(names, np.exp(expand_bins(log_factors, background, model))),
            Variations(names, expand_bins(additions[:, indices], background, model)),
        )

    def append_variations(self, other: Sample) -> Self:
        """Return a copy that also has the parameters of `other`."""
        assert self.additions and other.additions
        return replace(
            self,
            factors=self.factors.concatenate(other.factors),
            additions=self.additions.concatenate(other.additions),
        )

    def split_free_rate(self, changes: Array, rate: FreeRateExport) -> tuple[Sample, Sample]:
        """Return the part that a rate multiplies and the rest, given its `changes` for theta = 1.

        The rest has the additive variations, which the model does not scale with the rate.
        """
        template = changes / rate.step
        residual = self.counts - rate.center * template
        residual[np.abs(residual) < RESIDUAL_RTOL * (np.abs(self.counts) + np.abs(template))] = 0
        return (
            Sample(self.name, template, self.factors, normfactor_name=rate.name),
            replace(self, name=self.name + RESIDUAL_SUFFIX, counts=residual),
        )

    def build_record(self, index: int, event_weight: float) -> Record | None:
        """Return the sample of one measured bin in effective entries, or None if it is zero."""
        count = float(self.counts[index]) / event_weight
        modifiers: list[Record] = [
            {
                "name": name,
                "type": "histosys",
                "data": {
                    "hi_data": [count + up / event_weight],
                    "lo_data": [count + down / event_weight],
                },
            }
            for name, up, down in _list_variations(self.additions, index, neutral_value=0)
        ]
        if not (count or modifiers):
            return None
        if self.normfactor_name:
            modifiers.append({"name": self.normfactor_name, "type": "normfactor", "data": None})
        modifiers += [
            {"name": name, "type": "normsys", "data": {"hi": up, "lo": down}}
            for name, up, down in _list_variations(self.factors, index, neutral_value=1)
        ]
        return {"name": self.name, "data": [count], "modifiers": modifiers}


def compute_signal_variations(model: Model, name_by_index: Mapping[int, str]) -> Variations:
    """Return the factors at one sigma of the nuisance parameters in `name_by_index`."""
    theta = _build_unit_variations(model)[:, list(name_by_index)]
    factors = model.compute_total_factors(theta, model.compute_signal_factors(theta))
    return Variations(list(name_by_index.values()), factors)


def expand_bins(values: Array, background: BackgroundTerm, model: Model) -> Array:
    """Convert a last axis of the bins of `background` to all bins of `model`, with zeros."""
    expanded = np.zeros((*values.shape[:-1], model.bin_count))
    expanded[..., background.bins] = values
    return expanded


def _build_unit_variations(model: Model) -> Array:
    """Return theta as [up or down, varied parameter, parameter]."""
    return np.multiply.outer([1, -1], np.eye(model.parameters.nuisance_count))


def _list_variations(
    variations: Variations | None, index: int, neutral_value: float
) -> Iterator[tuple[str, float, float]]:
    """Yield the name, the up and the down value of each parameter that changes the bin `index`."""
    if variations:
        for name, up, down in zip(
            variations.names, *variations.values[..., index].tolist(), strict=True
        ):
            if up != neutral_value or down != neutral_value:
                yield name, up, down


def _get_sample_name(background: BackgroundTerm) -> str:
    name = background.name
    if name is None:
        return FAKES_SAMPLE_NAME
    if name.startswith("truth_") or name.endswith(RESIDUAL_SUFFIX) or name == FAKES_SAMPLE_NAME:
        return f"background_{name}_sample"
    return name
