"""The configuration schema of predictions and of a parameter fit."""

import os
import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    model_validator,
)

from hepunfold.cli.fields import (
    NUMBER_PATTERN,
    CommaSeparated,
    ConfigKeyError,
    ConfigModel,
    Edge,
    InputPath,
    OneOrMany,
    StringList,
    ValidationContext,
    allow_unnamed,
    check_keys,
    resolve_input_path,
    split_comma_list,
)
from hepunfold.cli.input_schema import StoredHistogramConfig, TreeHistogramConfig
from hepunfold.errors import InputError
from hepunfold.inputs import split_path
from hepunfold.inputs.root_files import is_prediction_path

NORMALIZATION_PARAMETER = "normalization"
MAX_DEGREE = 8


def _resolve_member(member: str, info: ValidationInfo) -> str:
    """Resolve a path. Any other string is a pattern of the weight names in a YODA file."""
    assert isinstance(info.context, ValidationContext)
    file = split_path(member)[0]
    is_path = file != member or os.path.isfile(os.path.join(info.context.input_directory, file))
    return resolve_input_path(member, info) if is_path or is_prediction_path(file) else member


Members = Annotated[
    dict[str, Annotated[list[Annotated[str, AfterValidator(_resolve_member)]], OneOrMany]],
    allow_unnamed("", lambda value: not isinstance(value, dict)),
]


class TheoryConfig(ConfigModel):
    """A prediction with the options of `read_prediction`. Several paths are slices."""

    shorthand_key = "histogram"
    histogram: Annotated[list[InputPath], OneOrMany, Field(min_length=1)]
    cov: InputPath | None = None
    density: bool | None = None
    scale: Annotated[float, Field(gt=0)] = 1.0
    envelope: Members | None = None
    replicas: Members | None = None
    hessian: Members | None = None
    hessian_pairs: Members | None = None
    uncorrelated: StringList | None = None


def _select_prediction_kind(value: Any) -> str:
    if isinstance(value, dict) and "histogram" not in value:
        return "tree"
    keys, path = (value.keys(), value["histogram"]) if isinstance(value, dict) else ((), value)
    has_theory_keys = set(keys) - StoredHistogramConfig.model_fields.keys()
    is_theory = isinstance(path, list) or is_prediction_path(split_path(str(path))[0])
    return "theory" if is_theory or has_theory_keys else "stored"


SpectrumConfig = Annotated[
    Annotated[StoredHistogramConfig, Tag("stored")]
    | Annotated[TreeHistogramConfig, Tag("tree")]
    | Annotated[TheoryConfig, Tag("theory")],
    Discriminator(_select_prediction_kind),
]
# None selects the simulated truth spectrum.
PredictionConfig = Annotated[
    SpectrumConfig | None,
    BeforeValidator(lambda value: None if str(value).lower() == "simulation" else value),
]


class FitConfig(ConfigModel):
    """Templates of the truth counts, keyed by the values of `parameters`, and their fit."""

    parameters: Annotated[list[str], CommaSeparated, Field(min_length=1)]
    templates: Annotated[dict[str, SpectrumConfig], Field(min_length=2)]
    degree: Annotated[int, Field(ge=1, le=MAX_DEGREE)] | None = None
    free_normalization: bool = False
    template_statistics: bool = False
    start: dict[str, float] = Field(default_factory=dict)
    limits: dict[str, tuple[Edge, Edge]] = Field(default_factory=dict)
    fixed: Annotated[list[str], CommaSeparated] = Field(default_factory=list)

    @property
    def points(self) -> list[list[float]]:
        """The values of the parameters for each template."""
        return [list(map(float, split_comma_list(key))) for key in self.templates]

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        names = self.parameters + [NORMALIZATION_PARAMETER] * self.free_normalization
        if len(set(names)) < len(names):
            raise InputError(f"The parameters {names} need different names.")
        for key in "start", "limits", "fixed":
            check_keys("parameter", getattr(self, key), names, key)
        for name in self.fixed:
            if name not in self.start:
                raise ConfigKeyError(
                    f"Give the fixed parameter {name!r} a value in start.", "fixed"
                )
        for key in self.templates:
            if not re.fullmatch(r"\s*,\s*".join([NUMBER_PATTERN] * len(self.parameters)), key):
                message = f"The key {key!r} must be a number for each of {self.parameters}."
                raise ConfigKeyError(message, "templates", key)
        return self
