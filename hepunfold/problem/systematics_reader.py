"""Read the user's `Systematic` objects: merge those of one name, and combine families."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hepunfold.errors import InputError, check_choice
from hepunfold.families import (
    ENVELOPE,
    MIN_FAMILY_ROW_COUNT,
    QUADRATURE,
    REPLICAS,
    build_member_test,
    check_families_are_declared,
    sort_names,
)
from hepunfold.problem.channel import find_channel_index
from hepunfold.problem.problem import Problem
from hepunfold.problem.variation import ResolvedSystematic, Variation
from hepunfold.problem.variation_builder import VariationBuilder
from hepunfold.progress import track_progress
from hepunfold.response import Response
from hepunfold.systematics import Systematic, pair_up

type _Systematics = Systematic | Iterable[Systematic]
# A mapping is by channel name, and its key None has the systematics of all channels.
type SystematicsLike = _Systematics | Mapping[str, _Systematics] | Mapping[str | None, _Systematics]

# Systematics that are declared one by one are independent, unless their names suggest otherwise.
_REPLICA_NAME_PATTERN = re.compile("pdf|replica|bootstrap", re.IGNORECASE)


def resolve_systematics(
    systematics: SystematicsLike, responses: Sequence[Response], problem: Problem
) -> tuple[ResolvedSystematic, ...]:
    """Resolve the variations that `responses` contain, followed by `systematics`.

    Systematics with the same name are merged. `responses` has one element for each channel.
    `systematics` are read one at a time, so a generator need not hold them all in memory.
    """
    reader = _SystematicsReader(responses, problem)
    for systematic, channel_index in _list_declared_systematics(systematics, problem):
        reader.read_systematic(systematic, channel_index)
    filled_names = reader.read_filled_variations()
    return reader.resolve_systematics(filled_names)


def _list_declared_systematics(
    systematics: SystematicsLike, problem: Problem
) -> Iterator[tuple[Systematic, int | None]]:
    """Yield each systematic, and the index of the channel that it is restricted to, if any."""
    by_channel = systematics.items() if isinstance(systematics, Mapping) else [(None, systematics)]
    for channel_name, entries in by_channel:
        channel_index = None
        if channel_name is not None:
            if not problem.channel_names:
                raise InputError("systematics must be a list: a dict is for several channels.")
            channel_index = find_channel_index(problem.channels, channel_name)
        entries = entries if isinstance(entries, Iterable) else [entries]
        for entry in track_progress(entries, "Reading systematics"):
            if not isinstance(entry, Systematic):
                raise InputError(f"systematics must hold hu.Systematic objects, not {entry!r}.")
            yield entry, channel_index


@dataclass(eq=False)
class _Options:
    """The options of all systematics with one name.

    Attributes
    ----------
    member_tests
        A test for each distinct `members` argument that selects variations by name.
    member_count
        The number of members that were passed as lists of inputs.
    """

    name: str
    group: str | None = None
    constrain: bool | None = None
    smooth: bool = False
    combine: str | None = None
    member_tests: dict[Sequence[str] | None, Callable[[str], bool]] = field(default_factory=dict)
    member_count: int = 0

    def merge_options(self, other: Systematic | _Options) -> None:
        """Add the options that `other` sets; raise an `InputError` if they conflict."""
        self.group, self.smooth = other.group or self.group, bool(self.smooth or other.smooth)
        for key in ("constrain", "combine"):
            old, new = getattr(self, key), getattr(other, key)
            if None not in (old, new) and old != new:
                raise InputError(
                    f"The systematic {self.name!r} has both {key}={old!r} and {key}={new!r}. It "
                    "is one source in all channels, so remove one."
                )
            setattr(self, key, old if new is None else new)

    def build_systematic(self, variations: Sequence[Variation]) -> ResolvedSystematic:
        """Return the systematic with these options."""
        combine = None if self.combine == QUADRATURE else self.combine
        constrain = None if self.constrain is None else bool(self.constrain)
        if combine == REPLICAS and len(variations) < MIN_FAMILY_ROW_COUNT:
            raise InputError(
                f"The systematic {self.name!r} has {len(variations)} replicas, but a sample "
                f"covariance needs at least {MIN_FAMILY_ROW_COUNT}."
            )
        if combine == ENVELOPE and len(variations) == 1:
            combine = None
        elif combine:
            # Finitely many members understate the possible shapes, which a fit would exploit.
            constrain = bool(constrain)
            variations = [*variations, Variation()] if combine == ENVELOPE else variations
        return ResolvedSystematic(
            self.name, self.group, tuple(variations), constrain, combine, self.smooth
        )


@dataclass(eq=False)
class _SystematicsReader:
    """Collects the inputs and the options of each name. A member of a family has its own name."""

    responses: Sequence[Response]
    problem: Problem
    builders: dict[str, VariationBuilder] = field(default_factory=dict)
    options: dict[str, _Options] = field(default_factory=dict)
    families: dict[str, _Options] = field(default_factory=dict)

    def read_systematic(self, systematic: Systematic, channel_index: int | None) -> None:
        """Add `systematic`, which is restricted to one channel unless `channel_index` is None."""
        name = systematic.name
        options = self.options.setdefault(name, _Options(name))
        options.merge_options(systematic)
        if systematic.combine:
            self.families[name] = options
            if systematic.has_histograms:
                self._read_members(systematic, channel_index)
            else:
                patterns = systematic.members
                options.member_tests[patterns] = build_member_test(name, patterns)
            return
        builder = self.builders.get(name) or VariationBuilder(name, self.responses, self.problem)
        builder.read_inputs(systematic, channel_index)
        if builder.has_inputs:
            self.builders[name] = builder

    def read_filled_variations(self) -> list[str]:
        """Add the variations that the responses were filled with, and return their names."""
        names = []
        for channel_index, response in enumerate(self.responses):
            binnings = response.measured_binning, response.truth_binning
            members: dict[str, Response] = {}
            others: dict[str, Response] = {}
            for name, counts in response.variations.items():
                family = self._find_family(name)
                is_combined = family is not None and family.combine != QUADRATURE
                varied = Response.from_simulation(*binnings, counts)
                (members if is_combined else others)[name] = varied
            named_variations = (pair_up(others) | members).items()
            for name, variations in track_progress(named_variations, "Reading variations"):
                self.read_systematic(Systematic(name, response=variations), channel_index)
                names.append(name)
        return names

    def resolve_systematics(self, filled_names: Sequence[str]) -> tuple[ResolvedSystematic, ...]:
        """Return all systematics, starting with those of `filled_names`."""
        names = list(dict.fromkeys([*filled_names, *self.builders]))
        variations = {name: self.builders[name].build_variations() for name in names}
        family_by_name = {name: self._find_family(name) for name in names}
        self._check_names(family_by_name)
        filled = set(filled_names)
        check_families_are_declared(
            name
            for name, family in family_by_name.items()
            if family is None
            and (name in filled or _REPLICA_NAME_PATTERN.search(name))
            and len(variations[name]) == 1
        )

        systematics: dict[str, ResolvedSystematic] = {}
        for name, family in family_by_name.items():
            options = self.options[name]
            if family is None:
                systematics[name] = options.build_systematic(variations[name])
            elif family.combine == QUADRATURE:
                options.group = options.group or family.group or family.name
                options.merge_options(replace(family, group=None))
                systematics[name] = options.build_systematic(variations[name])
            elif family.name not in systematics:
                members = sort_names(key for key in names if family_by_name[key] is family)
                if family.combine == REPLICAS:
                    self._check_replica_inputs(family.name, members)
                systematics[family.name] = family.build_systematic(
                    [variation for member in members for variation in variations[member]]
                )
        return tuple(systematics.values())

    def _read_members(self, systematic: Systematic, channel_index: int | None) -> None:
        """Add element k of each list of inputs as the systematic ``name[k]``."""
        name, family = systematic.name, self.families[systematic.name]
        inputs = {key: getattr(systematic, key) for key in ("response", "background", "data")}
        counts = {*_list_lengths(inputs, name), *filter(None, [family.member_count])}
        if len(counts) != 1 or 0 in counts:
            raise InputError(
                f"The inputs of the systematic {name!r} have {sorted(counts)} variations. Each "
                "needs the same number, at least one, in the same order."
            )
        (family.member_count,) = counts
        for index in track_progress(range(family.member_count), f"Reading {name}"):
            member = Systematic(f"{name}[{index}]", **_select_elements(inputs, index))
            self.read_systematic(member, channel_index)

    def _find_family(self, name: str) -> _Options | None:
        """Return the family that the variation `name` is a member of, if any."""
        families = [
            family
            for family in self.families.values()
            if (family.member_count and name.startswith(f"{family.name}["))
            or any(is_member(name) for is_member in family.member_tests.values())
        ]
        if len(families) > 1:
            raise InputError(
                f"The variation {name!r} is a member of both {families[0].name!r} and "
                f"{families[1].name!r}. Restrict the members of one."
            )
        return families[0] if families else None

    def _check_names(self, family_by_name: Mapping[str, _Options | None]) -> None:
        """Raise an `InputError` if an option applies to nothing, or a name is ambiguous."""
        for name, options in self.options.items():
            if name not in self.families:
                if name not in self.builders and (options.smooth or options.constrain is not None):
                    key = "smooth" if options.smooth else "constrain"
                    description = f"systematic with {key} and no varied input"
                    check_choice(description, name, list(self.builders))
                continue
            if options.member_tests and options.member_count:
                raise InputError(
                    f"The systematic {name!r} has both lists of inputs and members by name, whose "
                    "order cannot be matched. Use one form for all its inputs."
                )
            if options not in family_by_name.values():
                patterns = next(iter(options.member_tests)) or f"{name} and a number"
                raise InputError(
                    f"The systematic {name!r} has combine={options.combine!r}, but no variation "
                    f"matches {patterns!r}. Set members (in YAML, only) to some of: "
                    f"{', '.join(sort_names(self.builders)) or 'none':.300}."
                )
            if family_by_name.get(name, options) is not options:
                raise InputError(f"The systematic {name!r} is given twice. Rename or remove one.")

    def _check_replica_inputs(self, name: str, members: Sequence[str]) -> None:
        """Raise an `InputError` unless all replicas vary the same inputs."""
        builders = (self.builders[member] for member in members)
        inputs = [
            (set(item.simulations), set(item.backgrounds), set(item.data)) for item in builders
        ]
        for member, member_inputs in zip(members, inputs, strict=True):
            if member_inputs != inputs[0]:
                raise InputError(
                    f"The replicas {members[0]!r} and {member!r} of {name!r} vary different "
                    "inputs. Each response, background and channel needs all replicas, or none."
                )


def _list_lengths(inputs: object, name: str) -> Iterator[int]:
    """Yield the length of each list of variations in the nested mappings `inputs`."""
    if isinstance(inputs, Mapping):
        for value in inputs.values():
            yield from _list_lengths(value, name)
    elif isinstance(inputs, list | tuple):
        yield len(inputs)
    elif inputs is not None:
        raise InputError(
            f"With combine, the variations of {name!r} must be a list, not a "
            f"{type(inputs).__name__}."
        )


def _select_elements(inputs: Any, index: int) -> Any:
    """Return the nested mappings `inputs`, with element `index` in place of each list."""
    if isinstance(inputs, Mapping):
        return {key: _select_elements(value, index) for key, value in inputs.items()}
    return None if inputs is None else inputs[index]
