"""Check the keys of a configuration against each other, before any input is read."""

import inspect
import re
from collections.abc import Collection, Mapping
from numbers import Real

from hepunfold.cli.fields import ConfigKeyError, check_keys, split_comma_list
from hepunfold.cli.schema import AnalysisConfig
from hepunfold.cli.systematic_schema import SystematicConfig
from hepunfold.errors import InputError, check_choice, check_count, check_open_interval
from hepunfold.methods import METHODS
from hepunfold.systematics import find_direction_pairs

ENERGY_RANGE_PATTERN = r"\d+\.?\d*-\d+\.?\d*"


def check_consistency(config: AnalysisConfig) -> None:
    """Raise a `ConfigKeyError`, with a key path from the top level, for the first error."""
    channels = config.channel_by_name
    all_backgrounds = [name for channel in channels.values() for name in channel.background]
    scale_targets = dict.fromkeys(["signal", *all_backgrounds, *config.channels])
    _check_systematics(config.systematics, scale_targets, "systematics")
    for name, channel in config.channels.items():
        _check_systematics(channel.systematics, scale_targets, "channels", name, "systematics")
    for name in config.free_rates:
        check_keys("background", [name], all_backgrounds, "free_rates")
    for key in config.luminosity.keys() - config.channels.keys():
        check_keys("channel", split_comma_list(key), config.channels, "luminosity", key)
    for name, channel in config.channels.items():
        for label, systematic in channel.systematics.items():
            members = systematic, *systematic.members.values()
            if any(member.response for member in members) and not channel.response:
                message = f"The channel {name!r} has no response for {label!r} to vary."
                raise ConfigKeyError(message, "channels", name, "systematics", label, "response")
    for name, channel in channels.items():
        samples = channel.response or []
        if any(sample in samples[:index] for index, sample in enumerate(samples)):
            message = "A sample is listed twice, so it would be counted twice. Remove one."
            raise ConfigKeyError(message, *(("channels", name) if name else ()), "response")
    if config.result.keywords:
        _check_keywords(config.result.keywords)
    main_options = next(iter(config.unfolder_options_by_label.values()))
    for name, options in config.studies.items():
        if options.get("uncertainty") and main_options.get("errors", "analytic") is None:
            message = "A study cannot add an uncertainty to a result with errors: none. Remove one."
            raise ConfigKeyError(message, "studies", name, "uncertainty")
        for key, value in options.items():
            try:
                _check_study_option(name, key, value)
            except InputError as error:
                raise ConfigKeyError(str(error), "studies", name, key) from None


def _check_keywords(keywords: Mapping[str, list[float | str]]) -> None:
    from hepunfold.outputs.hepdata import KEYWORD_NAMES

    check_keys("keyword", keywords, KEYWORD_NAMES, "result", "keywords")
    energies = keywords.get("cmenergies", [])
    is_range = len(energies) == 1 and re.fullmatch(ENERGY_RANGE_PATTERN, str(energies[0]))
    if not is_range and any(isinstance(energy, str) for energy in energies):
        message = f"HEPData requires numbers in GeV, or one range as 1.7-4.7, not {energies}."
        raise ConfigKeyError(message, "result", "keywords", "cmenergies")


def _check_systematics(
    systematics: Mapping[str, SystematicConfig], scale_targets: Collection[str], *key_path: str
) -> None:
    for name, systematic in systematics.items():
        targets = systematic.scale or {}
        check_keys("target of scale", targets, scale_targets, *key_path, name, "scale")
    one_sided_names = [
        name for name, systematic in systematics.items() if _is_one_sided(systematic)
    ]
    for _, up, down in find_direction_pairs(one_sided_names):
        raise ConfigKeyError(
            f"{up!r} and {down!r} would be two independent systematics. If they are the directions "
            "of one, give both under one name, up first. Otherwise rename one.",
            *key_path,
            down,
        )


def _is_one_sided(systematic: SystematicConfig) -> bool:
    background_counts = map(len, systematic.background.values())
    return max(len(systematic.response), len(systematic.data), *background_counts) == 1


def _check_study_option(study: str, key: str, value: object) -> None:
    """Check what does not depend on the unfolder. A study runs only after the unfolding."""
    from hepunfold.studies import STUDIES
    from hepunfold.studies.toys import MAX_TOY_COUNT, MIN_TOY_COUNT

    if key == "uncertainty":
        if value not in (True, False, None):
            raise InputError(f"uncertainty must be true or false, not {value!r}.")
    elif key in ("level", "size"):
        check_open_interval(key, value, 0, 1)
    elif key == "toys":
        check_count(key, value, MIN_TOY_COUNT, MAX_TOY_COUNT)
    elif key == "methods" and isinstance(value, str | list):
        for method in [value] if isinstance(value, str) else value:
            check_choice("method", method, METHODS)
    else:
        default = inspect.signature(STUDIES[study]).parameters[key].default
        if isinstance(default, Real) and (isinstance(value, bool) or not isinstance(value, Real)):
            raise InputError(f"{key} must be a number, not {value!r}.")
