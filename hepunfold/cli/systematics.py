"""Build the systematics of a channel, and expand the ``*`` wildcards in their paths."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

import hepunfold as hu
from hepunfold.binning import Binning
from hepunfold.cli.builders import (
    build_histogram,
    build_varied_response,
    inherit_nominal_keys,
    resolve_selection,
    scale_histogram,
)
from hepunfold.cli.family_filling import fill_varied_histograms, fill_varied_responses
from hepunfold.cli.fields import find_matching_files
from hepunfold.cli.input_schema import (
    HistogramConfig,
    InputConfig,
    SampleConfig,
    StoredHistogramConfig,
)
from hepunfold.cli.schema import ChannelConfig
from hepunfold.cli.systematic_schema import SystematicConfig, VariedInputsConfig
from hepunfold.errors import InputError, check_choice
from hepunfold.families import (
    ENVELOPE,
    MIN_FAMILY_ROW_COUNT,
    QUADRATURE,
    REPLICAS,
    build_member_test,
    check_families_are_declared,
)
from hepunfold.inputs.root_files import list_keys, split_path
from hepunfold.progress import track_progress
from hepunfold.systematics import pair_up
from hepunfold.typing import HistogramLike


class _Target(NamedTuple):
    """The input that a variation replaces."""

    kind: Literal["response", "data", "background"]
    background_name: str = ""


# For each target, one variation or the up and down variations. Each is a `HistogramConfig`, or
# a `ResponseConfig` (a list of samples) if the target is the response.
type _VariationsByTarget = dict[_Target, list[Any]]


def build_systematics(
    channel: ChannelConfig, nominal_response: hu.Response, shared: Mapping[str, SystematicConfig]
) -> list[hu.Systematic]:
    """Return the systematics on the category axes of the inputs, then those that are listed.

    `shared` has the entries of the top level, which may say how this channel's variations combine.
    """
    member_tests = [
        (config.combine, build_member_test(label, config.member_patterns))
        for label, config in (*shared.items(), *channel.systematics.items())
        if config.combine and not config.has_histograms
    ]

    def find_combination(name: str) -> str | None:
        return next((combine for combine, is_member in member_tests if is_member(name)), None)

    systematics = list(_read_category_systematics(channel, find_combination))
    for label, config in channel.systematics.items():
        if not config.has_histograms:
            systematics.append(declare_systematic(label, config))
            continue
        variations_by_name = _expand_variations(label, config, channel)
        is_expanded = list(variations_by_name) != [label] or _has_wildcard(label, config, channel)
        if not config.combine:
            one_sided_names = (
                name
                for name, variations in variations_by_name.items()
                if max(map(len, variations.values())) == 1 and not find_combination(name)
            )
            check_families_are_declared(one_sided_names, label)
        group = config.group or (label if is_expanded else None)
        options: dict[str, Any] = {
            "scale": config.scale,
            "constrain": config.constrain,
            "smooth": config.smooth,
        }
        inputs_by_name = _build_varied_inputs(label, variations_by_name, channel, nominal_response)
        systematics += (
            hu.Systematic(name, **inputs, **options, group=group)
            for name, inputs in inputs_by_name.items()
        )
        if config.combine:
            options["scale"] = None if config.combine == QUADRATURE else config.scale
            options |= {"combine": config.combine, "members": list(inputs_by_name)}
            systematics.append(hu.Systematic(label, **options, group=config.group))
    return systematics


def declare_systematic(label: str, config: SystematicConfig) -> hu.Systematic:
    """Return an entry without varied histograms: a scale, or the options of other variations."""
    if not config.combine:
        _refuse_selection_keys(label, config)
    return hu.Systematic(
        label,
        scale=config.scale,
        group=config.group,
        constrain=config.constrain,
        smooth=config.smooth,
        combine=config.combine,
        members=config.member_patterns,
    )


def _refuse_selection_keys(label: str, config: SystematicConfig) -> None:
    if keys := sorted(config.model_fields_set & {"only", "exclude"}):
        raise InputError(f"The systematic {label!r} has no * in its paths. Remove {keys}.")


def _has_wildcard(label: str, config: SystematicConfig, channel: ChannelConfig) -> bool:
    return any(
        _find_wildcard_path(configs[0])
        for member in (config, *config.members.values())
        for configs in _collect_variations(label, member, channel).values()
    )


def _expand_variations(
    label: str, config: SystematicConfig, channel: ChannelConfig
) -> dict[str, _VariationsByTarget]:
    """Return the variations of an entry, of each of its members, or of each match, by name."""
    has_wildcard = _has_wildcard(label, config, channel)
    if not has_wildcard:
        _refuse_selection_keys(label, config)
    members = {f"{label}_{key}": member for key, member in config.members.items()}
    variations_by_name = {}
    for name, member in (members or {label: config}).items():
        if not (variations := _collect_variations(label, member, channel)):
            raise InputError(f"The member {name!r} varies no response, background or data.")
        if not (has_wildcard and any(_find_wildcard_path(item[0]) for item in variations.values())):
            variations_by_name[name] = variations
            continue
        for match, matched in _expand_wildcards(name, config, variations, channel).items():
            # The members of two families can have the same match, such as a number.
            has_prefix = members or (config.combine in (ENVELOPE, REPLICAS) and name not in match)
            variations_by_name[f"{name}_{match}" if has_prefix else match] = matched
    return variations_by_name


def _read_category_systematics(
    channel: ChannelConfig, find_combination: Callable[[str], str | None]
) -> Iterator[hu.Systematic]:
    """Yield the systematics on the `variations` axis of the data and of each background."""
    for background_name, config in [(None, channel.data), *channel.background.items()]:
        if not isinstance(config, StoredHistogramConfig) or not config.variations:
            continue
        selection = resolve_selection(config, config.histogram)
        histograms = hu.select_variations(config.histogram, config.variations, **selection)
        scaled_histograms = {
            label: scale_histogram(histogram, config.scale, "variation")
            for label, histogram in histograms.items()
        }
        members = {
            name: scaled_histograms.pop(name)
            for name in histograms
            if find_combination(name) in (ENVELOPE, REPLICAS)
        }
        paired = pair_up(scaled_histograms)
        check_families_are_declared(
            name for name in paired if name in histograms and not find_combination(name)
        )
        for name, variations in (paired | members).items():
            if background_name:
                yield hu.Systematic(name, background={background_name: variations})
            else:
                yield hu.Systematic(name, data=variations)


def resolve_background_name(name: str, background_names: list[str], systematic_name: str) -> str:
    """Return the background that a systematic varies. An empty `name` selects the only one."""
    if not name and len(background_names) != 1:
        raise InputError(
            f"Specify which of the backgrounds {background_names} {systematic_name!r} varies."
        )
    name = name or background_names[0]
    check_choice("background", name, background_names)
    return name


def _collect_variations(
    label: str, config: VariedInputsConfig, channel: ChannelConfig
) -> _VariationsByTarget:
    by_target: dict[_Target, dict[str, Any]] = {
        _Target("response"): config.response,
        _Target("data"): config.data,
    }
    for name, by_direction in config.background.items():
        background_name = resolve_background_name(name, list(channel.background), label)
        by_target[_Target("background", background_name)] = by_direction
    return {
        target: list(by_direction.values())
        for target, by_direction in by_target.items()
        if by_direction
    }


def _build_varied_inputs(
    label: str,
    variations_by_name: Mapping[str, _VariationsByTarget],
    channel: ChannelConfig,
    nominal: hu.Response,
) -> dict[str, dict[str, Any]]:
    """Return the ``response``, ``data`` and ``background`` arguments of each `Systematic`."""
    entries_by_target: dict[_Target, list[tuple[str, Any]]] = defaultdict(list)
    for name, variations in variations_by_name.items():
        for target, configs in variations.items():
            entries_by_target[target] += [(name, config) for config in configs]

    inputs_by_name: dict[str, dict[str, Any]] = {name: {} for name in variations_by_name}
    for (kind, background_name), entries in entries_by_target.items():
        if kind == "response":
            assert channel.response  # a control region has no such variation
            values: list[Any] = _build_responses(label, entries, channel.response, nominal)
        else:
            nominal_config = channel.data if kind == "data" else channel.background[background_name]
            assert nominal_config  # the schema requires the data
            values = _build_histograms(label, entries, nominal_config, nominal.measured_binning)
        for (name, _), value in zip(entries, values, strict=True):
            inputs = inputs_by_name[name]
            if kind == "background":
                inputs = inputs.setdefault(kind, {})
            inputs.setdefault(background_name or kind, []).append(value)
    return inputs_by_name


def _build_responses(
    label: str,
    entries: Sequence[tuple[str, list[SampleConfig]]],
    nominal_samples: Sequence[SampleConfig],
    nominal: hu.Response,
) -> list[hu.Response]:
    variations = [samples for _, samples in entries]
    is_family = len(variations) >= MIN_FAMILY_ROW_COUNT
    if is_family and (responses := fill_varied_responses(variations, nominal_samples, nominal)):
        return responses
    return [
        build_varied_response(samples, nominal_samples, nominal)
        for samples in track_progress(variations, f"Reading {label}")
    ]


def _build_histograms(
    label: str,
    entries: Sequence[tuple[str, HistogramConfig]],
    nominal: HistogramConfig,
    binning: Binning,
) -> list[HistogramLike]:
    variations = [config for _, config in entries]
    is_family = len(variations) >= MIN_FAMILY_ROW_COUNT
    if is_family and (histograms := fill_varied_histograms(variations, nominal, binning)):
        return histograms
    return [
        build_histogram(inherit_nominal_keys(config, nominal), binning, f"variation {name!r}")
        for name, config in track_progress(entries, f"Reading {label}")
    ]


def _expand_wildcards(
    label: str, config: SystematicConfig, variations: _VariationsByTarget, channel: ChannelConfig
) -> dict[str, _VariationsByTarget]:
    """Return the variations of each systematic that the wildcards match.

    A target that has no match for a systematic stays nominal in it.
    """
    matches_by_target = {}
    for target, configs in variations.items():
        pattern = _find_wildcard_path(configs[0])
        if not pattern:
            raise InputError(
                f"The systematic {label!r} has a * in some paths, but not in its {target.kind}. "
                "Split it into two systematics."
            )
        matches_by_target[target] = _select_matches(pattern, config, channel)

    all_matches = {
        match: match for matches in matches_by_target.values() for match in sorted(matches)
    }
    # With separate up and down patterns, one match provides both directions. Otherwise matches
    # such as "jesUp" and "jesDown" are paired by their names.
    is_two_sided = any(len(configs) == 2 for configs in variations.values())
    variations_by_name = {}
    is_paired = not (is_two_sided or config.combine in (ENVELOPE, REPLICAS))
    matches_by_name = pair_up(all_matches, default_name=label) if is_paired else all_matches
    for name, match_or_pair in matches_by_name.items():
        matches = match_or_pair if isinstance(match_or_pair, tuple) else (match_or_pair,)
        variations_by_name[name] = {
            target: [_substitute_wildcard(item, match) for match in matches for item in configs]
            for target, configs in variations.items()
            if matches_by_target[target].intersection(matches)
        }
    return variations_by_name


def _select_matches(pattern: str, config: SystematicConfig, channel: ChannelConfig) -> set[str]:
    """Return the wildcard matches that pass `only` and `exclude`, and are not nominal inputs."""
    samples, data = channel.response or [], [channel.data] if channel.data else []
    nominal_paths = {
        os.path.normpath(path)
        for nominal_input in (*samples, *data, *channel.background.values())
        for path in nominal_input.histogram_paths.values()
    }
    matches = {
        match
        for match in _find_wildcard_matches(pattern)
        if os.path.normpath(pattern.replace("*", match)) not in nominal_paths
        and any(fnmatchcase(match, included) for included in config.only)
        and not any(fnmatchcase(match, excluded) for excluded in config.exclude)
    }
    if not matches:
        raise InputError(f"{pattern!r} matches no variation. `hepunfold inspect` lists the keys.")
    return matches


def _find_wildcard_matches(pattern: str) -> set[str]:
    """Return each string that, substituted for every ``*`` in `pattern`, gives an existing path."""
    file_pattern, key_pattern = split_path(pattern)
    paths = [
        f"{file}:{key}"
        for file in find_matching_files(file_pattern) or [file_pattern]
        for key in (list_keys(file) if key_pattern else [""])
    ]
    head, *segments = map(re.escape, f"{file_pattern}:{key_pattern.strip('/')}".split("*"))
    regex = re.compile(head + "(?P<wildcard>[^/]+)" + "(?P=wildcard)".join(segments))
    return {match["wildcard"] for path in paths if (match := regex.fullmatch(path))}


def _find_wildcard_path(variation: InputConfig | list[InputConfig]) -> str | None:
    """Return the first path with a ``*`` in a histogram, or in the first sample of a response."""
    config = variation[0] if isinstance(variation, list) else variation
    return next((path for path in config.histogram_paths.values() if "*" in path), None)


def _substitute_wildcard(variation: InputConfig | list[InputConfig], match: str) -> Any:
    if isinstance(variation, list):
        return [_substitute_wildcard(sample, match) for sample in variation]
    paths = {key: path.replace("*", match) for key, path in variation.histogram_paths.items()}
    return variation.model_copy(update=paths)
