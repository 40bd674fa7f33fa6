"""Systematic uncertainties, as the user declares them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from hepunfold.errors import InputError, check_choice
from hepunfold.events import EventSample
from hepunfold.families import COMBINATIONS, ENVELOPE, REPLICAS
from hepunfold.response import Response
from hepunfold.typing import HistogramLike

type VariedInput = HistogramLike | EventSample  # the latter for OmniFold
# One variation, or an (up, down) pair.
type Variations[Value] = Value | Sequence[Value]
# A value, or a mapping from the names of channels or backgrounds to values.
type ByName[Value] = Value | Mapping[str, Value]
# A fraction, or the signed fractions (up, down).
type Scale = float | Sequence[float]

STATISTICAL_SOURCES = ("data", "response", "background")
REGULARIZATION_SOURCE = "regularization"
SHAPE_SOURCE = "shape"  # a systematic may have this common name, and is then a part of the source
RESERVED_NAMES = (*STATISTICAL_SOURCES, REGULARIZATION_SOURCE)
# The keys of `Result.uncertainties` that exist without systematics.
BUILTIN_SOURCES = (*RESERVED_NAMES, SHAPE_SOURCE)

_ONE_SIGMA = r"(?:_?(?:1|one)?_?sig(?:ma)?)"
# In order of precedence. Only names that are otherwise equal are paired, so "pileup" is not.
DIRECTION_PATTERNS = (
    re.compile(
        r"(?:[_.\- ]+(?:1(?=(?-i:[ud])))?|^1)?(?:(?P<up>up)|(?P<down>down|dwn|dn|dw|do))",
        re.IGNORECASE,
    ),
    # These words also name regions and charges, as in "highPt" and "Wplus". They are directions
    # only as a separate last word, which a year may follow.
    re.compile(
        r"(?:[_.\- ]+|^|(?-i:(?=[A-Z][a-z]|[+-])|(?<=[a-z\d])(?=[A-Z])))"
        r"(?:(?P<up>plus|high|hi|pos|p|\+)|(?P<down>minus|low|lo|neg|m|-))"
        rf"(?:{_ONE_SIGMA}|1)?(?=(?:_?20\d\d\w*)?$)",
        re.IGNORECASE,
    ),
    # Without a word boundary, as in "jesplus".
    re.compile(
        r"(?<=\w\w)(?:(?P<up>plus)|(?P<down>minus))$(?<!_[WH]plus)(?<!_[WH]minus)", re.IGNORECASE
    ),
)


@dataclass(frozen=True, eq=False)
class Systematic:
    """One source of systematic uncertainty.

    The likelihood methods fit it as a standard normal nuisance parameter, or propagate it without
    a fit; see `constrain`. The other methods unfold again with the varied inputs, at fixed
    regularization.

    Parameters
    ----------
    name
        Its key in `Result.uncertainties`. Systematics with one name are fully correlated between
        channels.
    response, background, data
        An ``(up, down)`` pair at one sigma, or one variation, which is symmetrized. With several
        channels, pass a dict by channel; with several backgrounds, a dict by background within
        it. A varied response is a `Response` or a migration histogram. If it has no truth totals
        or no measured totals, it inherits the nominal truth or acceptance. For `OmniFold`, each
        variation is an `EventSample`.
    scale
        A relative normalization uncertainty: a number for the signal, or ``{name: number}``
        where a name is ``"signal"``, a background or a channel. An asymmetric one is a pair of
        signed changes, such as ``(0.1, -0.05)``.
    group
        The name under which `Result.groups` combines it with other systematics.
    constrain
        Whether the likelihood methods let the data pull and constrain it. With None they do
        only if the statistical noise of its variations is negligible, as a fit mistakes noise
        for a measurable shape. Envelopes and replicas are fitted only with True.
    smooth
        Smooth the ratio of each variation to the nominal input, within its statistical noise.
    combine
        ``"envelope"`` or ``"replicas"`` make any number of variations one source; see
        `from_envelope` and `from_replicas`. ``"quadrature"`` keeps each one as an independent
        source, in the group `name`. Without a varied input, it applies to `members`.
    members
        The names of the variations to combine, which a response was filled with or other
        systematics have. ``*`` is a wildcard, and a leading ``!`` excludes the matches. By default
        they consist of `name` and a number, such as ``pdf_12``.

    Notes
    -----
    Without a varied input, `constrain` and `smooth` set the option of another systematic of that
    name, such as a variation that a response was filled with.
    """

    name: str
    _: KW_ONLY
    response: ByName[Variations[Response | VariedInput]] | None = None
    background: ByName[ByName[Variations[VariedInput]]] | None = None
    data: ByName[Variations[VariedInput]] | None = None
    scale: ByName[Scale] | None = None
    group: str | None = None
    constrain: bool | None = None
    smooth: bool = False
    combine: str | None = None
    members: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name in ("", *RESERVED_NAMES):
            raise InputError(
                f"The name of a systematic must be a non-empty string other than "
                f"{RESERVED_NAMES}, not {self.name!r}."
            )
        if not isinstance(self.constrain, bool | np.bool_ | None):
            raise InputError(
                f"constrain of the systematic {self.name!r} must be True, False or None, not "
                f"{self.constrain!r}."
            )
        if not isinstance(self.smooth, bool | np.bool_):
            raise InputError(
                f"smooth of the systematic {self.name!r} must be True or False, not "
                f"{self.smooth!r}."
            )
        self._validate_family()
        has_options = self.constrain is not None or self.smooth or self.combine
        if not (self.has_histograms or self.scale is not None or has_options):
            raise InputError(
                f"The systematic {self.name!r} varies nothing. "
                "Pass response, background, data or scale."
            )

    @classmethod
    def from_envelope(
        cls,
        name: str,
        responses: ByName[Iterable[Response | VariedInput]] | None = None,
        *,
        background: ByName[ByName[Iterable[VariedInput]]] | None = None,
        data: ByName[Iterable[VariedInput]] | None = None,
        group: str | None = None,
        constrain: bool | None = None,
        smooth: bool = False,
    ) -> Self:
        """Create the envelope of alternatives, such as renormalization and factorization scales.

        The error of each truth bin is the largest change that any variation causes in it, and the
        correlations are those of the variations' changes. `responses`, `background` and `data`
        each have one element for each variation, in the same order. The other arguments, and the
        keys for channels and backgrounds, are those of `Systematic`.
        """
        return cls(
            name,
            response=_collect_members(responses, name),
            background=_collect_members(background, name),
            data=_collect_members(data, name),
            group=group,
            constrain=constrain,
            smooth=smooth,
            combine=ENVELOPE,
        )

    @classmethod
    def from_replicas(
        cls,
        name: str,
        responses: ByName[Iterable[Response | VariedInput]] | None = None,
        *,
        background: ByName[ByName[Iterable[VariedInput]]] | None = None,
        data: ByName[Iterable[VariedInput]] | None = None,
        group: str | None = None,
        constrain: bool | None = None,
        smooth: bool = False,
    ) -> Self:
        """Create a source from equally probable draws, such as PDF or bootstrap replicas.

        Its covariance is ``sum((x - mean) (x - mean)') / (N - 1)`` over the spectra x that the N
        replicas give. The arguments are those of `from_envelope`.
        """
        envelope = cls.from_envelope(
            name,
            responses,
            background=background,
            data=data,
            group=group,
            constrain=constrain,
            smooth=smooth,
        )
        return replace(envelope, combine=REPLICAS)

    @property
    def has_histograms(self) -> bool:
        """True if it varies a response, a background or the data, other than by `scale`."""
        return any(item is not None for item in (self.response, self.background, self.data))

    def _validate_family(self) -> None:
        check_choice(
            f"combine of the systematic {self.name!r}:", self.combine, [*COMBINATIONS, None]
        )
        if self.combine and self.scale is not None:
            raise InputError(
                f"The systematic {self.name!r} has combine={self.combine!r}, which does not apply "
                "to scale. Declare the scale as a separate systematic."
            )
        if self.members is None:
            return
        if not self.combine or self.has_histograms:
            raise InputError(
                f"members of the systematic {self.name!r} selects other variations, so it needs "
                "combine, and no response, background or data."
            )
        is_list = isinstance(self.members, Iterable) and not isinstance(self.members, str)
        members = tuple(self.members) if is_list else (self.members,)
        if not (members and all(isinstance(member, str) for member in members)):
            raise InputError(
                f"members of the systematic {self.name!r} must be one or more names, not "
                f"{self.members!r}. Pass varied inputs as response, background or data."
            )
        object.__setattr__(self, "members", members)


def read_scale_changes(name: str, uncertainty: object, *, is_signal: bool) -> tuple[float, float]:
    """Validate one entry of the scale of the systematic `name`, and return (up, down)."""
    # The classical methods divide by the signal's factor, so it must stay positive.
    limit = 1 if is_signal else math.inf
    if isinstance(uncertainty, Real) and abs(float(uncertainty)) < limit:
        return float(uncertainty), -float(uncertainty)
    pair = uncertainty.tolist() if isinstance(uncertainty, np.ndarray) else uncertainty
    if (
        isinstance(pair, tuple | list)
        and len(pair) == 2
        and all(isinstance(item, Real) and -1 <= float(item) < limit for item in pair)
        and min(pair) > -limit
    ):
        return float(pair[0]), float(pair[1])
    raise InputError(
        f"The scale of {name!r} is {uncertainty!r}. Pass a fraction: 0.02 for 2%, or "
        "(0.1, -0.05) for +10% and -5%."
    )


def _collect_members(source: object, name: str) -> Any:
    """Convert each iterable of variations in `source` to a list, so that it can be read again."""
    if source is None:
        return None
    if isinstance(source, Mapping):
        return {key: _collect_members(value, name) for key, value in source.items()}
    if not isinstance(source, Iterable) or isinstance(source, str) or hasattr(source, "axes"):
        raise InputError(
            f"The variations of {name!r} must be a list, not a {type(source).__name__}. The keys "
            "of a dict are channels or backgrounds, and its values are such lists."
        )
    return list(source)


def pair_up[Value](
    variations: Mapping[str, Value], default_name: str = "variation"
) -> dict[str, Value | tuple[Value, Value]]:
    """Combine two variations whose names differ only in their direction as ``(up, down)``.

    The directions are ``up`` and ``down`` (``dn``, ``dw``, ``dwn``, ``do``) anywhere in a name, in
    any case. At the end of a name, or before a year, they are also ``plus`` and ``minus``,
    ``high`` and ``low``, ``hi`` and ``lo``, ``pos`` and ``neg``, ``p`` and ``m``, or ``+`` and
    ``-``. A variation without a counterpart keeps its name.

    Parameters
    ----------
    variations
        The variations by name.
    default_name
        The name of a pair whose names consist only of their directions.

    Raises
    ------
    InputError
        If a direction occurs twice, or a pair has the name of another variation.

    Examples
    --------
    >>> pair_up({"jesUp_2018": 1, "jesDown_2018": 2, "pileup": 3})
    {'jes_2018': (1, 2), 'pileup': 3}
    """
    pair_by_up_name = {up: (stem, down) for stem, up, down in find_direction_pairs(variations)}
    down_names = {down for _, down in pair_by_up_name.values()}
    paired: dict[str, Value | tuple[Value, Value]] = {}
    source_by_stem: dict[str, str] = {}
    for name in sorted(variations.keys() - down_names):
        stem, down_name = pair_by_up_name.get(name, (name, None))
        stem = stem or default_name
        if source_by_stem.setdefault(stem, name) != name:
            raise InputError(
                f"The variations {source_by_stem[stem]!r} and {name!r} would both be the "
                f"systematic {stem!r}. Rename or exclude one."
            )
        value = variations[name]
        paired[stem] = value if down_name is None else (value, variations[down_name])
    return paired


def find_direction_pairs(names: Iterable[str]) -> list[tuple[str, str, str]]:
    """Return the common stem, the up name and the down name of each pair among `names`."""
    unpaired_names, pairs = set(names), []
    for pattern in DIRECTION_PATTERNS:
        candidates: dict[tuple[str, ...], dict[str, str | None]] = defaultdict(dict)
        for name in sorted(unpaired_names):
            for parts, direction in _split_at_directions(name, pattern):
                candidates[parts][name] = direction
        # A name can contain several directions: prefer all of them, then the last one.
        for parts in sorted(candidates, key=lambda parts: (-len(parts), len(parts[-1]))):
            ups, downs = (
                [name for name, found in candidates[parts].items() if found == direction]
                for direction in ("up", "down")
            )
            if not (ups and downs and unpaired_names.issuperset(ups + downs)):
                continue
            if len(ups + downs) > 2:
                raise InputError(
                    f"The variations {ups + downs} have one direction twice. Rename or exclude one."
                )
            pairs.append(("".join(parts).lstrip("_.- "), ups[0], downs[0]))
            unpaired_names -= {*ups, *downs}
    return pairs


def parse_direction(word: str) -> str | None:
    """Return ``"up"`` or ``"down"`` if all of `word` is a direction, and None otherwise."""
    matches = (pattern.fullmatch(word) for pattern in DIRECTION_PATTERNS)
    return next((match.lastgroup for match in matches if match), None)


def _split_at_directions(
    name: str, pattern: re.Pattern[str]
) -> Iterator[tuple[tuple[str, ...], str | None]]:
    """Yield the parts of `name` around each direction, and around all of them if they agree."""
    matches = list(pattern.finditer(name))
    selections = [[match] for match in matches]
    if len(matches) > 1 and len({match.lastgroup for match in matches}) == 1:
        selections.append(matches)
    for selection in selections:
        starts = [0, *(match.end() for match in selection)]
        ends = [*(match.start() for match in selection), len(name)]
        parts = tuple(name[start:end] for start, end in zip(starts, ends, strict=True))
        yield parts, selection[0].lastgroup
