"""The exceptions and the warning that hepunfold raises, and the validators of options."""

import difflib
import math
import warnings
from collections.abc import Collection
from numbers import Integral, Real

from hepunfold.progress import pause_progress

MAX_LISTED_CHOICES = 40  # keeps the message within one terminal screen
MAX_SEED = 2**63 - 1  # the largest signed 64-bit integer


class HepunfoldError(Exception):
    """Base class of every error that hepunfold raises deliberately."""


class InputError(HepunfoldError, ValueError):
    """An input cannot be used. The message names the cause and the remedy."""


class FitError(HepunfoldError, RuntimeError):
    """A fit or a sampler did not converge to a valid result."""


class UnfoldingWarning(UserWarning):
    """The result is valid, but an input is unusual and should be checked."""


def warn(message: str) -> None:
    """Issue an `UnfoldingWarning`."""
    with pause_progress():
        warnings.warn(message, UnfoldingWarning, stacklevel=3)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise an `InputError` that lists the valid choices, unless `value` is one of them."""
    if hasattr(value, "__len__") and not isinstance(value, str):
        value = type(value).__name__
    elif value in choices:
        return
    names = [str(choice) for choice in choices]
    nearest = difflib.get_close_matches(str(value), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listed = ", ".join(names[:MAX_LISTED_CHOICES]) + (
        ", ..." if len(names) > MAX_LISTED_CHOICES else ""
    )
    raise InputError(f"Unknown {name} {value!r}.{hint} Valid: {listed or 'none'}.")


def check_count(name: str, value: object, low: int, high: int) -> None:
    """Raise an `InputError` unless `value` is an integer from `low` to `high`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or not low <= int(value) <= high:
        raise InputError(f"{name} must be an integer from {low} to {high:,}, not {value!r}.")


def check_number(name: str, value: object) -> float:
    """Return `value` as a float; raise an `InputError` unless it is finite and non-negative."""
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a number of at least 0, not {value!r}.")
    return float(value)


def check_level(level: float) -> None:
    """Raise an `InputError` unless the confidence or credibility `level` is a probability."""
    if not 0 < level < 1:
        raise InputError(f"level must be a probability between 0 and 1, not {level}.")


def check_open_interval(name: str, value: object, low: float, high: float) -> None:
    """Raise an `InputError` unless `value` is a number strictly between `low` and `high`."""
    if not (isinstance(value, Real) and low < float(value) < high):
        raise InputError(f"{name} must be a number between {low} and {high}, not {value!r}.")


def check_seed(seed: int) -> int:
    """Return `seed` as an int; raise an `InputError` unless it is a valid seed."""
    check_count("seed", seed, 0, MAX_SEED)
    return int(seed)
