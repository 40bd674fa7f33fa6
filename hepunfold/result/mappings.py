"""Read-only mappings that, unlike `types.MappingProxyType`, can be pickled."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np


class LazyMapping[Argument, Value](Mapping[str, Value]):
    """Map each key to ``compute_value(arguments[key])``, which is evaluated on every access.

    Nothing is cached, as hundreds of covariance matrices would exhaust the memory.
    """

    def __init__(
        self, compute_value: Callable[[Argument], Value], arguments: Mapping[str, Argument]
    ) -> None:
        self._compute_value = compute_value
        self._arguments = arguments

    def __getitem__(self, key: str) -> Value:
        return self._compute_value(self._arguments[key])

    def __contains__(self, key: object) -> bool:
        return key in self._arguments

    def __iter__(self) -> Iterator[str]:
        return iter(self._arguments)

    def __len__(self) -> int:
        return len(self._arguments)

    def __repr__(self) -> str:
        return f"<arrays of {', '.join(self)}>"


class LazyValue:
    """An entry of a `FrozenMapping` that is computed on access. Pickling stores the value."""

    def __init__(self, compute_value: Callable[[], object]) -> None:
        self.compute_value = compute_value

    def __reduce__(self) -> tuple[Callable[[object], object], tuple[object]]:
        return _resolve_entry, (self.compute_value(),)


class FrozenMapping[Value](LazyMapping[Value, Value]):
    """A snapshot of a mapping. Values are copied on access, so nested lists cannot change it."""

    def __init__(self, items: Mapping[str, Value]) -> None:
        super().__init__(_resolve_entry, _copy_containers(dict(items)))

    def __or__(self, other: Mapping[str, Value]) -> dict[str, Value]:
        return {**self, **other}

    def __repr__(self) -> str:
        return repr(dict(self))


def chain_mappings[Value](
    first: Mapping[str, Value], second: Mapping[str, Value]
) -> Mapping[str, Value]:
    """Return ``{**first, **second}``, without evaluating the entries of a `LazyMapping`."""
    owners = dict.fromkeys(first, first) | dict.fromkeys(second, second)
    return LazyMapping(partial(_get_from_owner, owners), {key: key for key in owners})


def _get_from_owner[Value](owners: Mapping[str, Mapping[str, Value]], key: str) -> Value:
    return owners[key][key]


def _resolve_entry(entry: Any) -> Any:
    return _copy_containers(entry.compute_value() if isinstance(entry, LazyValue) else entry)


def _copy_containers(value: Any) -> Any:
    """Copy nested dicts, lists and arrays, but not the other objects in them."""
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy_containers, value))
    return value.copy() if isinstance(value, np.ndarray) else value
