"""The configuration schema of a systematic."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from hepunfold.cli.fields import (
    ConfigModel,
    StringList,
    UpAndDown,
    allow_unnamed,
    normalize_directions,
    parse_fraction,
    split_comma_list,
)
from hepunfold.cli.input_schema import HistogramConfig, ResponseConfig, is_single_variation
from hepunfold.cli.ranges import expand_ranges
from hepunfold.errors import InputError
from hepunfold.families import ENVELOPE, REPLICAS
from hepunfold.systematics import parse_direction

INPUT_KEYS = "response", "background", "data"


def _parse_scale(value: Any) -> float | tuple[float, ...]:
    """Convert a fraction, or the signed fractions of both directions."""
    changes = tuple(map(parse_fraction, normalize_directions(split_comma_list(value)).values()))
    return changes[0] if len(changes) == 1 else changes


def _is_single_scale(value: object) -> bool:
    return not isinstance(value, dict) or set(map(parse_direction, value)) == {"up", "down"}


HistogramVariations = Annotated[dict[str, HistogramConfig], UpAndDown]
Scale = Annotated[float | tuple[float, float], BeforeValidator(_parse_scale)]
ScaleByTarget = Annotated[dict[str, Scale], allow_unnamed("signal", _is_single_scale)]


class VariedInputsConfig(ConfigModel):
    """One variation, or the up and down variations, of each input."""

    shorthand_key = "response"
    response: Annotated[dict[str, ResponseConfig], UpAndDown] = Field(default_factory=dict)
    background: Annotated[
        dict[str, HistogramVariations], allow_unnamed("", is_single_variation)
    ] = Field(default_factory=dict)
    data: HistogramVariations = Field(default_factory=dict)


class SystematicConfig(VariedInputsConfig):
    """One systematic, or a variation for each of its `members` and each match of a wildcard."""

    scale: ScaleByTarget | None = None
    group: str | None = None
    constrain: bool | None = None
    smooth: bool = False
    combine: Literal["envelope", "replicas", "quadrature"] | None = None
    members: dict[str, VariedInputsConfig] = Field(default_factory=dict)
    only: StringList = Field(default_factory=lambda: ["*"])
    exclude: StringList = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _expand_members(cls, value: Any) -> Any:
        """Convert the ranges in the inputs, or the lists of an envelope or replicas, to members."""
        entry = value if isinstance(value, dict) else {"response": value}
        inputs = {key: entry[key] for key in INPUT_KEYS if entry.get(key) is not None}
        if inputs and "members" in entry:
            raise InputError(f"With members, specify {list(inputs)} in each member.")
        members: dict[str, Any] = {}
        for label, member in _split_lists(inputs, entry.get("combine")):
            expanded = expand_ranges(member) or {"": member}
            members |= {f"{label}_{key}".strip("_"): item for key, item in expanded.items()}
        if list(members) == [""]:
            return value
        return {key: item for key, item in entry.items() if key not in inputs} | {
            "members": members
        }

    @property
    def has_histograms(self) -> bool:
        """True if it has varied inputs, other than a scale."""
        return bool(self.response or self.background or self.data or self.members)

    @property
    def member_patterns(self) -> list[str] | None:
        """`only` and `exclude`, as the ``members`` of a `Systematic`."""
        included = self.only if "only" in self.model_fields_set else []
        return [*included, *(f"!{pattern}" for pattern in self.exclude)] or None


def _split_lists(inputs: dict[str, Any], combine: object) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield a label and the inputs of each listed member. Without any, yield `inputs` once."""
    backgrounds = inputs.get("background")
    is_named = not is_single_variation(backgrounds)
    candidates = [*inputs.values(), *(backgrounds.values() if backgrounds and is_named else ())]
    lengths = {len(item) for item in candidates if isinstance(item, list)}
    if combine not in (ENVELOPE, REPLICAS) or lengths <= {1}:
        yield "", inputs
        return
    values = [item for item in candidates if not (is_named and item is backgrounds)]
    if len(lengths) > 1 or not all(isinstance(item, list) for item in values):
        raise InputError(f"With combine: {combine}, all inputs must be lists of the same length.")
    for index in range(lengths.pop()):
        yield (
            str(index),
            {
                key: {name: items[index] for name, items in value.items()}
                if isinstance(value, dict)
                else value[index]
                for key, value in inputs.items()
            },
        )
