"""Families of variations that are one source of uncertainty: envelopes and replicas.

The covariance of a source is the mean outer product of its rows of shifts. A family has one row for
each member, so it has more rows than an (up, down) pair. The last member of an envelope is the
nominal input, whose row is zero.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np

from hepunfold.errors import InputError
from hepunfold.linalg import safe_divide
from hepunfold.typing import Array

ENVELOPE, REPLICAS, QUADRATURE = COMBINATIONS = "envelope", "replicas", "quadrature"
MIN_FAMILY_ROW_COUNT = 3  # fewer rows are the directions of one parameter
# From this size, a sum in quadrature of replicas is three times too large.
MIN_NUMBERED_FAMILY_SIZE = 10

_NUMBER_PATTERN = re.compile(r"(\d+)")
_SEPARATORS = "_.-=:/[]() "


def combine_shifts(shifts: Array, combine: str | None) -> Array:
    """Return rows whose mean outer product is the covariance of `shifts`, [variation, ...].

    For N replicas, the rows ``sqrt(N / (N - 1)) (shift - mean)`` give the sample covariance. The
    members of an envelope are multiplied by `compute_envelope_factors`, so that the error is the
    largest deviation and the correlations are those of the members. Other shifts are unchanged.
    """
    if combine == REPLICAS:
        return (shifts - shifts.mean(0)) * np.sqrt(len(shifts) / (len(shifts) - 1))
    if combine != ENVELOPE:
        return shifts
    rows = shifts.copy()
    rows[-1] = 0  # removes the rounding errors of the nominal member
    return rows * compute_envelope_factors(rows)


def compute_envelope_factors(shifts: Array) -> Array:
    """Return the largest magnitude of `shifts` over their root mean square, along axis 0."""
    return safe_divide(np.abs(shifts).max(0), np.sqrt(np.mean(shifts**2, 0)), fill=1)


def is_family(rows: Array) -> bool:
    """Return True if the `rows` of a source are the members of a family, and not directions."""
    return len(rows) >= MIN_FAMILY_ROW_COUNT


def is_envelope(rows: Array) -> bool:
    """Return True if the `rows` of a source are the members of an envelope."""
    return is_family(rows) and not rows[-1].any()


def compute_family_limits(rows: Array) -> Array:
    """Return the upper and the lower deviation of each bin, for the `rows` of a family.

    They are the extremes of an envelope, and plus and minus the standard deviation of replicas.
    """
    if is_envelope(rows):
        return np.array([rows.max(0), rows.min(0)]) / compute_envelope_factors(rows)
    return np.outer([1, -1], np.sqrt(np.mean(rows**2, 0)))


def build_member_test(family_name: str, patterns: Sequence[str] | None) -> Callable[[str], bool]:
    """Return a function that tests whether a variation belongs to a family.

    Its name must match one of `patterns`, and none of those that start with ``!``. Without any of
    the former, it must consist of `family_name` and a number.
    """
    excluded = [pattern[1:] for pattern in patterns or () if pattern.startswith("!")]
    included = [pattern for pattern in patterns or () if not pattern.startswith("!")]
    is_excluded, is_included = _compile_patterns(excluded), _compile_patterns(included)

    def is_member(name: str) -> bool:
        is_selected = is_included(name) if included else family_name in _list_stems(name)
        return is_selected and not is_excluded(name)

    return is_member


def check_families_are_declared(names: Iterable[str], entry_name: str | None = None) -> None:
    """Raise an `InputError` if many of the one-sided variations `names` differ only in a number.

    `entry_name` is the entry of a configuration whose pattern or range gave the names, if any.
    """
    names_by_stem = defaultdict(list)
    for name in names:
        for stem in _list_stems(name):
            names_by_stem[stem].append(name)
    for stem, members in names_by_stem.items():
        if len(members) < MIN_NUMBERED_FAMILY_SIZE:
            continue
        first, *_, last = sort_names(members)
        if entry_name and not stem:
            remedy = f"Add `combine: replicas` to the systematic {entry_name!r}"
        else:
            name, selection = (stem, "") if stem else ("name", ', members="[0-9]*"')
            remedy = (
                f'Add Systematic({name!r}, combine="replicas"{selection}) to systematics, or in '
                f"YAML `{name}: {{combine: replicas}}`"
            )
        raise InputError(
            f"The {len(members)} variations {first!r} to {last!r} are a numbered family, which "
            f"must say how it combines. {remedy}. Use replicas for Monte Carlo or bootstrap "
            "replicas, envelope for alternatives such as scale variations, and quadrature for "
            "independent sources such as Hessian eigenvectors."
        )


def sort_names(names: Iterable[str]) -> list[str]:
    """Sort `names`, comparing the numbers in them by value."""

    def build_key(name: str) -> list[str | int]:
        return [int(part) if part.isdecimal() else part for part in _NUMBER_PATTERN.split(name)]

    return sorted(names, key=build_key)


def _compile_patterns(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Return a test for any of `patterns`, which is fast for thousands of literal names."""
    literals, wildcards = set(patterns), [item for item in patterns if set(item) & set("*?[")]
    return lambda name: name in literals or any(fnmatchcase(name, item) for item in wildcards)


def _list_stems(name: str) -> set[str]:
    """Return `name` without each one of its numbers and the separators before that number."""
    return {
        (name[: match.start()].rstrip(_SEPARATORS) + name[match.end() :].lstrip("])")).strip(
            _SEPARATORS
        )
        for match in _NUMBER_PATTERN.finditer(name)
    }
