"""Classification of the positional arguments that PyROOT scripts pass to overloaded methods."""

from collections.abc import Sequence
from typing import Any

from hepunfold.inputs.root_objects import is_null_pointer


def is_null(argument: object) -> bool:
    """Return True for None, ``ROOT.nullptr`` and a null pointer of any class."""
    return argument is None or type(argument).__name__ == "nullptr_t" or is_null_pointer(argument)


def is_object_path(argument: object) -> bool:
    """Return True for a string ``"file.root:key"``, as opposed to a name or a title."""
    return isinstance(argument, str) and ".root:" in argument


def split_strings(arguments: Sequence[object]) -> tuple[list[Any], list[str]]:
    """Return the non-string arguments, with None for null pointers, and the strings.

    The strings of a constructor are the name and the title, at any position.
    """
    values, strings = [], []
    for argument in arguments:
        if isinstance(argument, str) or type(argument).__name__ == "TString":
            strings.append(str(argument))
        else:
            values.append(None if is_null(argument) else argument)
    return values, strings
