"""Validate a configuration, and locate each error at its flag, or at its YAML key and line."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hepunfold.cli.consistency import check_consistency
from hepunfold.cli.fields import ConfigKeyError, ConfigModel, ValidationContext
from hepunfold.cli.flags import convert_flags_to_config, find_flag_for_key_path
from hepunfold.cli.schema import AnalysisConfig
from hepunfold.errors import InputError

if TYPE_CHECKING:
    from hepunfold.cli.omnifold_schema import OmniFoldConfig
    from hepunfold.cli.yaml_loader import KeyPath


def load_flag_config(flag_values: dict[str, Any]) -> AnalysisConfig:
    """Return the validated configuration for the flags of ``hepunfold unfold``."""
    context = ValidationContext(convert_flags_to_config(flag_values))
    return _validate_config(AnalysisConfig, context, find_flag_for_key_path)


def load_yaml_config(
    file: Path, output_directory: str | None = None
) -> AnalysisConfig | OmniFoldConfig:
    """Return the validated configuration in a YAML file.

    Relative paths start at the directory of `file`, or at `output_directory` for outputs.
    """
    from hepunfold.cli.yaml_loader import load_yaml  # `unfold` starts faster without PyYAML

    raw_config, line_by_key_path = load_yaml(file)

    def format_location(key_path: KeyPath) -> str:
        # Skip the keys that the schema adds: union tags and expanded shorthands.
        yaml_path: KeyPath = ()
        for key in key_path:
            if (*yaml_path, key) in line_by_key_path:
                yaml_path = (*yaml_path, key)
        location = f"{file}, line {line_by_key_path[yaml_path]}"
        return f"{location}, {'.'.join(map(str, yaml_path))}" if yaml_path else location

    input_directory = "" if file.parent == Path() else str(file.parent)
    context = ValidationContext(
        raw_config, input_directory, output_directory or input_directory, inputs=[(str(file), "")]
    )
    if _is_omnifold_config(raw_config):
        from hepunfold.cli.omnifold_schema import OmniFoldConfig

        return _validate_config(OmniFoldConfig, context, format_location)
    return _validate_config(_select_schema(raw_config), context, format_location)


def _validate_config[Config: ConfigModel](
    schema: type[Config], context: ValidationContext, format_location: Callable[[KeyPath], str]
) -> Config:
    """Validate ``context.raw_config``, and raise its first error as an `InputError`."""
    try:
        config = schema.model_validate(context.raw_config, context=context)
        if isinstance(config, AnalysisConfig):
            check_consistency(config)
    except ConfigKeyError as error:
        raise InputError(f"{format_location(error.key_path)}: {error}") from None
    except ValidationError as error:
        key_path, message = _describe_error(error.errors()[0])
        raise InputError(f"{format_location(key_path)}: {message}") from None
    return config


def _is_omnifold_config(raw_config: Any) -> bool:
    """Return True if ``method`` names OmniFold, in any of the forms of that key."""
    method = raw_config.get("method") if isinstance(raw_config, dict) else None
    return any(
        str(name).lower() == "omnifold"
        for item in (method if isinstance(method, list) else [method])
        for name in (item if isinstance(item, dict) else [item])
    )


def _select_schema(raw_config: Any) -> type[AnalysisConfig]:
    if not (
        isinstance(raw_config, dict) and raw_config.keys() & {"measurements", "derive", "join"}
    ):
        return AnalysisConfig
    from hepunfold.cli.combination_schema import CombinationConfig  # it imports lark

    return CombinationConfig


def _describe_error(details: ErrorDetails) -> tuple[KeyPath, str]:
    """Return the key path and the message of a pydantic error."""
    key_path = details["loc"]
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, ConfigKeyError):
        return (*key_path, *cause.key_path), str(cause)
    if cause:
        return key_path, str(cause)
    if details["type"] == "missing":
        return key_path, f"{key_path[-1]!r} is missing."
    # For a mapping, pydantic's message would name a Python class.
    requirement = "Input should be a mapping" if "dictionary" in details["msg"] else details["msg"]
    return key_path, f"{requirement}, not {details['input']!r:.80}."
