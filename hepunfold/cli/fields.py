"""The base model and the field types of the configuration schema.

Every scalar is a string before validation, whether it comes from a flag or from YAML.
"""

import glob
import math
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from hepunfold.errors import InputError, check_choice
from hepunfold.inputs import split_path
from hepunfold.inputs.root_files import check_file_exists
from hepunfold.systematics import parse_direction

DIRECTIONS = "up", "down"
NUMBER_PATTERN = r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?"
AXIS_STEERING_PATTERN = r"[^:]+\[[A-Za-z]*\];?"  # such as *[UOB] or pt[B];eta[N]
MAX_EXACT_INTEGER = 2**53  # above it, a float does not identify one integer
OPTION_LITERALS = {
    "none": None,
    "null": None,
    "true": True,
    "yes": True,
    "false": False,
    "no": False,
    "on": True,
    "off": False,
}
INFINITY_PATTERN = r"(?i)[-+]?\.?inf(inity)?"
# From this value on, a relative uncertainty without % is probably a percentage or a factor.
MAX_BARE_FRACTION = 1.0


@dataclass
class ValidationContext:
    """The state that the validators of one configuration share.

    Attributes
    ----------
    raw_config
        The configuration before validation.
    input_directory, output_directory
        The base directories of relative paths.
    inputs
        The (file, key) of each input. Path validators append to it.
    checksums
        The SHA-256 of each input file, once it is computed.
    """

    raw_config: Any
    input_directory: str = ""
    output_directory: str = ""
    inputs: list[tuple[str, str]] = field(default_factory=list)
    checksums: dict[str, str | None] = field(default_factory=dict)


class ConfigKeyError(InputError):
    """An error at `key_path`, which is relative to the mapping that is being validated."""

    def __init__(self, message: str, *key_path: str) -> None:
        super().__init__(message)
        self.key_path = key_path


def check_keys(
    description: str, keys: Collection[str], valid_keys: Collection[str], *parent_path: str
) -> None:
    """Raise a `ConfigKeyError` for the first unknown key, and suggest the nearest valid one."""
    for key in keys:
        try:
            check_choice(description, key, valid_keys)
        except InputError as error:
            raise ConfigKeyError(str(error), *parent_path, key) from None


class ConfigModel(BaseModel):
    """A mapping with fixed keys. A key whose value is null counts as absent."""

    model_config = ConfigDict(defer_build=True, allow_inf_nan=False)
    # A value that is not a mapping is shorthand for {shorthand_key: value}.
    shorthand_key: ClassVar[str | None] = None
    # Keys of the other model of a union, which are suggested for a misspelled key too.
    alternative_keys: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return {cls.shorthand_key: value} if cls.shorthand_key else value
        field_keys = [info.alias or name for name, info in cls.model_fields.items()]
        check_keys("key", value, [*field_keys, *cls.alternative_keys])
        return {key: item for key, item in value.items() if item is not None}


def find_matching_files(pattern: str) -> list[str]:
    """Return the sorted files that match `pattern`, in which only ``*`` is a wildcard."""
    return sorted(glob.glob("*".join(map(glob.escape, pattern.split("*")))))


def split_comma_list(value: Any) -> Any:
    """Split a string at its commas; return any other value unchanged."""
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


def allow_unnamed(default_name: str, is_single_value: Callable[[Any], bool]) -> BeforeValidator:
    """Return a validator that expands a single value to ``{default_name: value}``."""
    return BeforeValidator(lambda value: {default_name: value} if is_single_value(value) else value)


def _resolve_path(path: str, base_directory: str) -> str:
    if not path.strip():
        raise InputError("The path is empty.")
    return path if "://" in path else os.path.join(base_directory, os.path.expanduser(path))


def _resolve_output_path(path: str, info: ValidationInfo) -> str:
    assert isinstance(info.context, ValidationContext)
    return _resolve_path(path, info.context.output_directory)


def resolve_input_path(path: str, info: ValidationInfo) -> str:
    """Resolve `path`, check that it matches a file, and record the files in the context."""
    assert isinstance(info.context, ValidationContext)
    resolved_path = _resolve_path(path, info.context.input_directory)
    file, key = split_path(resolved_path)
    matching_files = [] if os.path.isfile(file) else find_matching_files(file)
    if not matching_files:
        check_file_exists(file)
    info.context.inputs += [(name, key.strip("/")) for name in matching_files or [file]]
    return resolved_path


def _parse_option(value: Any, info: ValidationInfo) -> Any:
    """Infer the type of an option of a method or study, which the schema does not declare.

    A string is a number, a literal, an identifier, an axis steering, a comma-separated list or
    an input path.
    """
    if isinstance(value, list):
        return [_parse_option(item, info) for item in value]
    if isinstance(value, dict):
        return {key: _parse_option(item, info) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if re.fullmatch(NUMBER_PATTERN, value):
        number = int(value) if value.isdigit() else float(value)
        is_integer = abs(number) < MAX_EXACT_INTEGER and number.is_integer()
        return int(number) if is_integer else number
    if re.fullmatch(INFINITY_PATTERN, value):
        return _parse_infinity(value)
    if (fraction := _parse_percentage(value)) is not None:
        return fraction
    if value.isidentifier():
        return OPTION_LITERALS.get(value.lower(), value.lower())
    if re.fullmatch(AXIS_STEERING_PATTERN, value):
        return value
    if "," in value and ":" not in value:
        return _parse_option(split_comma_list(value), info)
    return resolve_input_path(value, info)


def _parse_infinity(value: Any) -> Any:
    """Convert ``inf`` and YAML's ``.inf`` to a float; return any other value unchanged."""
    is_infinite = isinstance(value, str) and re.fullmatch(INFINITY_PATTERN, value)
    return float(value.replace(".", "")) if is_infinite else value


def _reject_nan(edge: float) -> float:
    if math.isnan(edge):
        raise InputError("An edge must be a number or .inf, not nan.")
    return edge


def _parse_percentage(value: str) -> float | None:
    match = re.fullmatch(rf"({NUMBER_PATTERN})\s*%", value)
    return float(match[1]) / 100 if match else None


def parse_fraction(value: Any, max_bare_value: float = MAX_BARE_FRACTION) -> float:
    """Convert a relative uncertainty, ``0.1`` or ``10%``. From `max_bare_value` on, it needs %."""
    if (fraction := _parse_percentage(str(value))) is not None:
        return fraction
    if not re.fullmatch(NUMBER_PATTERN, str(value)):
        raise InputError(f"Expected a fraction or a percentage, as 0.02 or 2%, not {value!r:.80}.")
    if abs(fraction := float(value)) >= max_bare_value:
        raise InputError(
            f"{value} would be a relative uncertainty of {100 * fraction:g}%. "
            f"Write it as a percentage, such as {value}%."
        )
    return fraction


def _parse_output_switch(value: Any) -> Any:
    """Convert ``off`` and its synonyms to None, so that no file gets such a name."""
    literal = OPTION_LITERALS.get(str(value).lower(), value)
    if literal is True:
        raise InputError(f"Expected the path of the output, not {value!r}.")
    return None if literal is False else literal


def _check_expression(source: str) -> str:
    from hepunfold.events.expression_parser import parse_expression  # it imports lark

    parse_expression(source)
    return source


def _parse_axis_key(key: str) -> str | int:
    return int(key) if re.fullmatch(r"-?\d+", key) else key


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def normalize_directions(value: Any) -> dict[str, Any]:
    """Convert one variation, ``[up, down]`` or a mapping of both to a dict that starts with up."""
    if isinstance(value, dict) and any(map(parse_direction, value)):
        keys = list(value)
        value = {parse_direction(key) or key: item for key, item in value.items()}
        if len(value) < len(keys):
            raise InputError(f"The keys {keys} have one direction twice. Remove one.")
        check_keys("key", value, DIRECTIONS)
        if "up" not in value:
            raise InputError("'up' is missing. Write a one-sided variation without 'up' or 'down'.")
        return {direction: value[direction] for direction in DIRECTIONS if direction in value}
    variations = _wrap_in_list(value)
    if not 0 < len(variations) <= len(DIRECTIONS):
        raise InputError(
            f"Expected one variation, or two (up and down), not {len(variations)}. A longer list "
            "of varied inputs needs combine: envelope or replicas."
        )
    return dict(zip(DIRECTIONS, variations, strict=False))


OneOrMany = BeforeValidator(_wrap_in_list)
CommaSeparated = BeforeValidator(split_comma_list)
UpAndDown = BeforeValidator(normalize_directions)

InputPath = Annotated[str, AfterValidator(resolve_input_path)]
OutputPath = Annotated[
    Annotated[str, AfterValidator(_resolve_output_path)] | None,
    BeforeValidator(_parse_output_switch),
]
OptionValue = Annotated[Any, AfterValidator(_parse_option)]
Fraction = Annotated[float, BeforeValidator(lambda value: parse_fraction(value))]
Edge = Annotated[
    float, Field(allow_inf_nan=True), BeforeValidator(_parse_infinity), AfterValidator(_reject_nan)
]
ExpressionString = Annotated[str, AfterValidator(_check_expression)]
ExpressionList = Annotated[list[ExpressionString], OneOrMany]
StringList = Annotated[list[str], OneOrMany]
AxisKeys = Annotated[list[Annotated[str, AfterValidator(_parse_axis_key)]], CommaSeparated]
