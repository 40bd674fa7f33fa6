"""The schema of a configuration with several measurements, to derive from or to join."""

from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, Tag, model_validator

from hepunfold.cli.consistency import check_consistency
from hepunfold.cli.fields import (
    CommaSeparated,
    ConfigKeyError,
    ConfigModel,
    ExpressionString,
    InputPath,
    check_keys,
)
from hepunfold.cli.schema import AnalysisConfig, PostprocessingConfig
from hepunfold.events.expression_parser import parse_expression

COMBINATION_KEYS = "measurements", "derive", "join"
UNINHERITED_KEYS = *COMBINATION_KEYS, "outputs"
# A measurement that has one of these keys replaces its default, instead of extending it.
REPLACED_KEYS = "binning", "truth_binning", "measured_binning", "method"
LABEL_KEYS = "title", "experiment"  # they apply to the top-level outputs too
UNFOLDER_OUTPUTS = "response", "unfolder", "histfactory", "detector_level", "prefit", "migration"
JOINED_NAME = "joined"


class SavedResultConfig(ConfigModel):
    """A saved `Result`, and its postprocessing."""

    shorthand_key = "load"
    load: InputPath
    result: PostprocessingConfig = Field(default_factory=PostprocessingConfig)


class DerivedConfig(PostprocessingConfig):
    """An expression of the measurements and of earlier derived results, and its postprocessing."""

    shorthand_key = "expression"
    expression: ExpressionString


def _get_measurement_kind(value: Any) -> str:
    return "analysis" if isinstance(value, dict) and "load" not in value else "saved"


MeasurementConfig = Annotated[
    Annotated[AnalysisConfig, Tag("analysis")] | Annotated[SavedResultConfig, Tag("saved")],
    Discriminator(_get_measurement_kind),
]


class CombinationConfig(AnalysisConfig):
    """Named measurements. The keys of an analysis at the top level are their defaults."""

    measurements: dict[str, MeasurementConfig]
    derive: dict[str, DerivedConfig] = Field(default_factory=dict)
    join: Annotated[list[str], CommaSeparated] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, value: Any) -> Any:
        """Move the defaults into each measurement."""
        check_keys("key", value, list(cls.model_fields))
        value = {key: item for key, item in value.items() if item is not None}
        defaults = {key: item for key, item in value.items() if key not in UNINHERITED_KEYS}
        own_keys = {key: value[key] for key in (*UNINHERITED_KEYS, *LABEL_KEYS) if key in value}
        if isinstance(result := value.get("result"), dict):
            # The quantity of the measurements is not that of a derived result.
            keys = ["keywords"] if "derive" in value else ["keywords", "quantity", "units"]
            own_keys["result"] = {key: result[key] for key in keys if key in result}
        if isinstance(measurements := value.get("measurements"), dict):
            own_keys["measurements"] = {
                name: _apply_defaults(item, defaults) for name, item in measurements.items()
            }
        return own_keys

    @property
    def main_name(self) -> str:
        """The name of the result that the outputs show: the joined or the last derived one."""
        return JOINED_NAME if self.join else list(self.derive)[-1]

    @property
    def result_labels(self) -> list[str]:
        """The names of all results, starting with the main one."""
        return list(dict.fromkeys([self.main_name, *self.measurements, *self.derive]))

    @property
    def analyses(self) -> dict[str, AnalysisConfig]:
        """The measurements that are unfolded, and not loaded."""
        items = self.measurements.items()
        return {name: item for name, item in items if isinstance(item, AnalysisConfig)}

    @model_validator(mode="after")
    def _check_channel_keys(self) -> Self:
        """Override the check for a response and data, which only the measurements need."""
        if not (self.derive or self.join):
            raise ConfigKeyError("With measurements, specify 'derive' or 'join'.", "measurements")
        for kind in UNFOLDER_OUTPUTS:
            if kind in self.outputs.path_by_kind:
                message = f"Specify the output {kind!r} in a measurement."
                raise ConfigKeyError(message, "outputs", kind)
        return self

    @model_validator(mode="after")
    def _check_analyses(self) -> Self:
        for name, analysis in self.analyses.items():
            try:
                check_consistency(analysis)
            except ConfigKeyError as error:
                raise ConfigKeyError(str(error), "measurements", name, *error.key_path) from None
        return self

    @model_validator(mode="after")
    def _check_result_names(self) -> Self:
        names: list[str] = []
        for key, entries in (("measurements", self.measurements), ("derive", self.derive)):
            for name, entry in entries.items():
                if name in (*names, JOINED_NAME) or not name or set(name) & set("/:;"):
                    message = f"{name!r} is already used, or has / : or ;. Rename it."
                    raise ConfigKeyError(message, key, name)
                if isinstance(entry, DerivedConfig):
                    variables = parse_expression(entry.expression).branch_names
                    if variables.isdisjoint(names):
                        message = f"The expression uses none of the earlier results {names}."
                        raise ConfigKeyError(message, key, name)
                names.append(name)
        check_keys("result", self.join, names, "join")
        if len(set(self.join)) < len(self.join):
            raise ConfigKeyError("A result is listed twice. Remove one.", "join")
        return self


def _apply_defaults(measurement: Any, defaults: dict[str, Any]) -> Any:
    if _get_measurement_kind(measurement) == "saved":
        measurement = measurement if isinstance(measurement, dict) else {"load": measurement}
        defaults = {"result": defaults.get("result")}
    return _merge_mappings(defaults, measurement)


def _merge_mappings(defaults: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge nested mappings. A null in `overrides` removes a default."""
    merged = dict(defaults)
    for key, value in overrides.items():
        default = defaults.get(key)
        if isinstance(default, dict) and isinstance(value, dict) and key not in REPLACED_KEYS:
            value = _merge_mappings(default, value)
        merged[key] = value
        if value is None and default is not None:
            del merged[key]
    return merged
