"""The configuration schema of binnings, histograms and responses."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from hepunfold.cli.fields import (
    AxisKeys,
    CommaSeparated,
    ConfigModel,
    Edge,
    ExpressionList,
    ExpressionString,
    InputPath,
    OneOrMany,
)
from hepunfold.cli.ranges import expand_ranges
from hepunfold.errors import InputError
from hepunfold.systematics import parse_direction

MAX_AXIS_BIN_COUNT = 100_000  # rejects a mistyped count before its edges are allocated
TOTAL_KEYS = "truth", "misses", "efficiency", "measured", "fakes", "acceptance"

# For each category axis: a label, a list of labels to sum, or a factor for each label.
type CategorySelection = dict[str, str | list[str] | dict[str, float]]
# Each region has a (low, high) range by axis name.
Regions = Annotated[list[dict[str, tuple[Edge, Edge]]], OneOrMany]


class AxisConfig(ConfigModel):
    """Bin edges, uniform bins in a range, or the edges in each bin of the preceding axis."""

    shorthand_key = "edges"
    edges: Annotated[list[Edge], CommaSeparated] | None = None
    bins: Annotated[int, Field(gt=0, le=MAX_AXIS_BIN_COUNT)] | None = None
    range: tuple[float, float] | None = None
    slices: list[list[Edge]] | None = None
    label: str = ""

    @model_validator(mode="after")
    def _check_exclusive_keys(self) -> Self:
        keys = self.model_fields_set - {"label"}
        if keys not in ({"edges"}, {"bins", "range"}, {"slices"}):
            raise InputError(
                f"An axis requires edges, or bins and range, or slices, not {sorted(keys)}."
            )
        return self


class BinningConfig(ConfigModel):
    """Axes by name or the path of a TUnfoldBinning, with regions to mask or to merge."""

    axes: dict[str, AxisConfig] = Field(default_factory=dict)
    tunfold: InputPath | None = None
    mask: Regions = Field(default_factory=list)
    merge: Regions = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, value: Any) -> Any:
        """Override the check for unknown keys: every key that is not reserved names an axis."""
        if isinstance(value, str) and ":" in value:
            return {"tunfold": value}
        if not isinstance(value, dict) or value.keys() & {"edges", "bins"}:
            return {"axes": {"": value}}
        reserved_items = {key: value[key] for key in ("tunfold", "mask", "merge") if key in value}
        axes = {name: axis for name, axis in value.items() if name not in reserved_items}
        return reserved_items | {"axes": axes}

    @model_validator(mode="after")
    def _check_axes(self) -> Self:
        if bool(self.axes) == bool(self.tunfold):
            raise InputError("A binning requires either axes by name or a TUnfoldBinning.")
        has_slices = [bool(axis.slices) for axis in self.axes.values()]
        if any(has_slices) and has_slices != [False, True]:
            raise InputError("Only the second of two axes can have slices.")
        return self


class InputConfig(ConfigModel):
    """The base of the configurations of a histogram or of one response sample."""

    scale: float = 1.0

    @property
    def histogram_paths(self) -> dict[str, str]:
        """The paths of the stored histograms by key, with the main histogram first."""
        return {}


class StoredHistogramConfig(InputConfig):
    """A histogram in a file, or a saved Spectrum."""

    shorthand_key = "histogram"
    histogram: InputPath
    select: CategorySelection = Field(default_factory=dict)
    variations: str | None = None

    @property
    def histogram_paths(self) -> dict[str, str]:
        """The path of the histogram, by its key."""
        return {"histogram": self.histogram}


class StoredResponseConfig(InputConfig):
    """A migration matrix with its totals, a RooUnfoldResponse or a saved Response."""

    shorthand_key = "migration"
    migration: InputPath
    truth: InputPath | None = None
    misses: InputPath | None = None
    efficiency: InputPath | None = None
    measured: InputPath | None = None
    fakes: InputPath | None = None
    acceptance: InputPath | None = None
    probabilities: bool = False
    effective_area: bool = False
    truth_axes: AxisKeys | None = None
    flow: bool | Literal["truth"] = False
    select: CategorySelection = Field(default_factory=dict)
    variations: str | None = None

    @property
    def histogram_paths(self) -> dict[str, str]:
        """The paths of the migration matrix and of the specified totals, by key."""
        return self.model_dump(include={"migration", *TOTAL_KEYS}, exclude_none=True)


class TreeInputConfig(InputConfig):
    """The keys that all inputs from trees share."""

    files: Annotated[list[InputPath], OneOrMany] = Field(default_factory=list)
    tree: str | None = None
    weight: ExpressionString | None = None
    cut: ExpressionString | None = None


class TreeHistogramConfig(TreeInputConfig):
    """A histogram to fill from trees."""

    alternative_keys = ("histogram",)
    values: ExpressionList | None = None
    event: ExpressionList | None = None
    replicas: Annotated[int, Field(ge=0)] | None = None


class ResponseExpressions(ConfigModel):
    """The branch expressions of `Response.fill_from`."""

    measured: ExpressionList | None = None
    truth: ExpressionList | None = None
    weight: ExpressionString | None = None
    cut: ExpressionString | None = None
    measured_cut: ExpressionString | None = None
    truth_cut: ExpressionString | None = None
    match: ExpressionString | None = None


def _expand_variations(value: Any) -> Any:
    """Replace each variation with a range by ``<name>_<element>`` for each element."""
    if not isinstance(value, dict):
        return value
    variations: dict[str, Any] = {}
    for name, expressions in value.items():
        members = {f"{name}_{key}": item for key, item in expand_ranges(expressions).items()}
        if duplicates := sorted(members.keys() & value.keys()):
            raise InputError(f"The range of {name!r} also gives {duplicates}. Rename them.")
        variations |= members or {name: expressions}
    return variations


class TreeResponseConfig(TreeInputConfig, ResponseExpressions):
    """A response to fill from trees."""

    alternative_keys = ("migration",)
    flow: bool | Literal["truth"] = False
    variations: Annotated[dict[str, ResponseExpressions], BeforeValidator(_expand_variations)] = (
        Field(default_factory=dict)
    )


def _build_discriminator(stored_key: str) -> Discriminator:
    """Tag a mapping without `stored_key` as ``"tree"``, and any other value as ``"stored"``."""
    return Discriminator(
        lambda value: "tree" if isinstance(value, dict) and stored_key not in value else "stored"
    )


HistogramConfig = Annotated[
    Annotated[StoredHistogramConfig, Tag("stored")] | Annotated[TreeHistogramConfig, Tag("tree")],
    _build_discriminator("histogram"),
]
SampleConfig = Annotated[
    Annotated[StoredResponseConfig, Tag("stored")] | Annotated[TreeResponseConfig, Tag("tree")],
    _build_discriminator("migration"),
]
# A response is the sum of its simulated samples.
ResponseConfig = Annotated[list[SampleConfig], OneOrMany, Field(min_length=1)]


def is_single_histogram(value: object) -> bool:
    """Return True if `value` describes one histogram, and not a mapping of them by name."""
    histogram_keys = {"histogram", "files", "values", "weight", "cut", "up", "down"}
    return not isinstance(value, dict) or bool(value.keys() & histogram_keys)


def is_single_variation(value: object) -> bool:
    """Return True if `value` describes the variations of one histogram, and not of several."""
    is_pair = isinstance(value, dict) and set(map(parse_direction, value)) == {"up", "down"}
    return is_pair or is_single_histogram(value)
