"""Expand the ranges, such as ``{1..100}``, with which one entry describes many variations."""

import re
from collections.abc import Iterator
from typing import Any

from hepunfold.errors import InputError

MAX_RANGE_LENGTH = 10_000  # rejects a mistyped limit before its variations are created
# {first..last} or {first..last..step}, which include the last number, or {a,b,c}.
_RANGE_PATTERN = re.compile(r"\{(?:(\d+)\.\.(\d+)(?:\.\.([1-9]\d*))?|(\w+(?:, *\w+)+))\}")


def expand_ranges(value: Any) -> dict[str, Any]:
    """Return a copy of the nested `value` for each element of its ranges, by that element.

    Several ranges advance together, and the first one gives the keys. Without any, the result is
    empty.

    Examples
    --------
    >>> expand_ranges({"up": "w[{1..3..2}]", "down": "w_{a,b}"})
    {'1': {'up': 'w[1]', 'down': 'w_a'}, '3': {'up': 'w[3]', 'down': 'w_b'}}
    """
    elements_by_range = {match[0]: _list_elements(match) for match in _find_ranges(value)}
    if not elements_by_range:
        return {}
    labels, *others = elements_by_range.values()
    if any(len(elements) != len(labels) for elements in others):
        raise InputError(f"The ranges {list(elements_by_range)} must have the same length.")

    def substitute_elements(node: Any, index: int) -> Any:
        if isinstance(node, dict):
            return {key: substitute_elements(item, index) for key, item in node.items()}
        if isinstance(node, list):
            return [substitute_elements(item, index) for item in node]
        if not isinstance(node, str):
            return node
        return _RANGE_PATTERN.sub(lambda match: elements_by_range[match[0]][index], node)

    return {label: substitute_elements(value, index) for index, label in enumerate(labels)}


def _find_ranges(node: object) -> Iterator[re.Match[str]]:
    if isinstance(node, str):
        yield from _RANGE_PATTERN.finditer(node)
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _find_ranges(child)


def _list_elements(match: re.Match[str]) -> list[str]:
    first, last, step, listed = match.groups()
    if listed:
        elements = [element.strip() for element in listed.split(",")]
        if len(set(elements)) < len(elements):
            raise InputError(f"The range {match[0]} lists an element twice.")
        return elements
    numbers = range(int(first), int(last) + 1, int(step or 1))
    if not numbers or numbers[MAX_RANGE_LENGTH:]:
        raise InputError(f"The range {match[0]} must have 1 to {MAX_RANGE_LENGTH:,} elements.")
    return [str(number).zfill(len(first)) for number in numbers]
