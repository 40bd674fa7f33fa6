"""The operators and functions of expressions that apply element by element.

Their arguments are flat arrays or scalars of bool, int64, uint64 or float64.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from hepunfold.errors import InputError
from hepunfold.typing import Array

MAX_EXACT_FLOAT = 2.0**53  # above it, float64 does not represent every integer
MAX_ROOT_EXPONENT = 700  # TTreeFormula's exp is constant above it
INTEGER_BIT_COUNT = 64


class RootDeviation(NamedTuple):
    """The arguments for which TTreeFormula returns another value than Python.

    Attributes
    ----------
    description
        Names those arguments in an error message.
    compute_mask
        Returns True for those arguments.
    compute_value
        Returns the value of TTreeFormula for them.
    """

    description: str
    compute_mask: Callable[..., Array]
    compute_value: Callable[..., Array | float] = lambda *_: 0.0


class Function(NamedTuple):
    """An operator or a function, with the arguments for which its value is ambiguous, if any."""

    compute: Callable[..., Array]
    argument_count: int
    deviation: RootDeviation | None = None


def _is_integer(*arrays: Array) -> bool:
    return all(array.dtype.kind in "biu" for array in arrays)


def _wrap_ufunc(ufunc: np.ufunc, deviation: RootDeviation | None = None) -> Function:
    return Function(partial(ufunc, dtype=float), ufunc.nin, deviation)


def _wrap_constant(value: float) -> Function:
    return Function(lambda: np.array(value), 0)


def _apply_unsigned(ufunc: np.ufunc, *arguments: Array) -> Array:
    """Apply `ufunc` modulo 2**64."""
    return ufunc(*(argument.astype(np.uint64) for argument in arguments))


def _convert_wrapped_integers(wrapped: Array, estimate: Array) -> Array:
    """Return results modulo 2**64 as int64 or uint64, or their float `estimate` on overflow."""
    for dtype in (np.int64, np.uint64):
        result = wrapped.astype(dtype)
        if np.all(np.abs(result - estimate) < 2.0**63):  # an overflow differs by 2**64 or more
            return result
    return estimate


def _apply_exactly(ufunc: np.ufunc, *arguments: Array) -> Array:
    """Add, subtract, multiply or negate, without rounding if the arguments are integers."""
    estimate = ufunc(*arguments, dtype=float)
    if not _is_integer(*arguments):
        return estimate
    return _convert_wrapped_integers(_apply_unsigned(ufunc, *arguments), estimate)


def select_values(condition: Array, if_true: Array, if_false: Array) -> Array:
    """Return ``np.where``, without its conversion of int64 and uint64 to float64."""
    estimate = np.where(condition, if_true, if_false)
    if {if_true.dtype.kind, if_false.dtype.kind} != {"i", "u"}:
        return estimate
    wrapped = np.where(condition, if_true.astype(np.uint64), if_false.astype(np.uint64))
    return _convert_wrapped_integers(wrapped, estimate)


def _compute_magnitude(values: Array) -> Array:
    """Return the absolute values, as uint64 for integers."""
    return np.abs(values).astype(np.uint64) if _is_integer(values) else np.abs(values)


def _truncate(values: Array) -> Array:
    """Round toward zero, and convert to int64 if that is exact."""
    if _is_integer(values):
        return values
    return values.astype(np.int64) if np.all(np.abs(values) < MAX_EXACT_FLOAT) else np.trunc(values)


def _compute_cpp_remainder(dividend: Array, divisor: Array) -> Array:
    """Return the remainder of the truncated arguments, which has the sign of `dividend`."""
    magnitudes = (_compute_magnitude(_truncate(values)) for values in (dividend, divisor))
    return _apply_exactly(np.multiply, np.fmod(*magnitudes), np.where(dividend < 0, -1, 1))


def _is_remainder_ambiguous(dividend: Array, divisor: Array) -> Array:
    mask = divisor == 0
    for values in (dividend, divisor):
        if not _is_integer(values):
            mask = mask | (np.mod(values, 1) > 0) | (np.abs(values) >= MAX_EXACT_FLOAT)
    return mask


def _compute_remainder(dividend: Array, divisor: Array) -> Array:
    """Return the remainder of C++ for integer values, and that of Python for other values."""
    remainder = _compute_cpp_remainder(dividend, divisor)
    if not np.any(is_ambiguous := _is_remainder_ambiguous(dividend, divisor)):
        return remainder
    is_rounded = np.abs(dividend) >= MAX_EXACT_FLOAT
    python_remainder = np.where(is_rounded, np.nan, np.mod(dividend, divisor, dtype=float))
    return np.where(is_ambiguous, python_remainder, remainder)


def _floor_divide(dividend: Array, divisor: Array) -> Array:
    if "b" in (dividend.dtype.kind, divisor.dtype.kind):
        raise InputError("// divides a condition, or by one. A comment starts with #.")
    if _is_integer(dividend, divisor) and np.all(divisor > 0) and np.all(dividend >= 0):
        return _apply_unsigned(np.floor_divide, dividend, divisor)
    return np.floor_divide(dividend, divisor, dtype=None if np.all(divisor != 0) else float)


def _apply_bitwise(ufunc: np.ufunc, left: Array, right: Array) -> Array:
    kinds = {left.dtype.kind, right.dtype.kind}
    if kinds != {"b"} and not kinds <= {"i", "u"}:
        raise InputError("& and | need two conditions or two integers. Write && and ||.")
    return _apply_unsigned(ufunc, left, right) if "u" in kinds else ufunc(left, right)


def _check_shift(values: Array, bit_count: Array) -> None:
    if not _is_integer(values, bit_count):
        raise InputError("<< and >> need integers. Convert a float with int(...).")
    if np.any((bit_count < 0) | (bit_count >= INTEGER_BIT_COUNT)):
        raise InputError(f"<< and >> need a bit count from 0 to {INTEGER_BIT_COUNT - 1}.")


def _shift_left(values: Array, bit_count: Array) -> Array:
    _check_shift(values, bit_count)
    factor = _apply_unsigned(np.left_shift, np.array(1), bit_count)
    return _apply_exactly(np.multiply, values, factor)


def _shift_right(values: Array, bit_count: Array) -> Array:
    _check_shift(values, bit_count)
    dtype = np.uint64 if values.dtype.kind == "u" else np.int64
    return values.astype(dtype) >> bit_count.astype(dtype)


def _wrap_bitwise(compute: Callable[..., Array], ufunc: np.ufunc) -> Function:
    """Return a bitwise operator, which TTreeFormula evaluates on unsigned 64-bit integers."""
    compute_unsigned = partial(_apply_unsigned, ufunc)

    def compute_mask(left: Array, right: Array) -> Array:
        if ufunc is not np.left_shift and not (np.any(left < 0) or np.any(right < 0)):
            return np.array(False)
        return compute(left, right) != compute_unsigned(left, right)

    deviation = RootDeviation(
        "a bitwise operation has a negative result or overflows, and ROOT's is unsigned",
        compute_mask,
        compute_unsigned,
    )
    return Function(compute, 2, deviation)


def _invert_condition(condition: Array) -> Array:
    if condition.dtype.kind != "b":
        raise InputError("~ needs a condition. Write ! to test a number for 0.")
    return ~condition


def _round_half_away_from_zero(values: Array) -> Array:
    fraction, whole = np.modf(values, dtype=float)
    return whole + np.trunc(2 * fraction)


def _create_domain_deviation(name: str, compute_mask: Callable[..., Array]) -> RootDeviation:
    return RootDeviation(
        f"the argument of {name} is out of range, where ROOT gives 0", compute_mask
    )


# The functions of <cmath>. TTreeFormula calls them if their name has the prefix std:: or TMath::.
_CMATH_FUNCTIONS = {
    **{
        name: _wrap_ufunc(getattr(np, name))
        for name in (
            *("sqrt", "exp", "log", "log2", "log10", "pow", "floor", "ceil", "hypot", "fabs"),
            *("fmod", "sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
            *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        )
    },
    "abs": Function(_compute_magnitude, 1),
    "round": Function(_round_half_away_from_zero, 1),
    "erf": Function(np.vectorize(math.erf, otypes=[float]), 1),
}
_TMATH_NAMES = (
    *("Abs", "Sqrt", "Exp", "Log", "Log2", "Log10", "Floor", "Ceil", "Hypot", "Erf"),
    *("Sin", "Cos", "Tan", "ASin", "ACos", "ATan", "ATan2"),
    *("SinH", "CosH", "TanH", "ASinH", "ACosH", "ATanH"),
)
# Without a prefix, TTreeFormula replaces an undefined value by a finite one.
_DEVIATION_BY_NAME = {
    "sqrt": RootDeviation(
        "the argument of sqrt is negative, where ROOT takes its absolute value",
        lambda x: x < 0,
        lambda x: np.sqrt(np.abs(x), dtype=float),
    ),
    "exp": RootDeviation(
        f"the argument of exp exceeds {MAX_ROOT_EXPONENT}, where ROOT's value is constant",
        lambda x: x > MAX_ROOT_EXPONENT,
        lambda _: math.exp(MAX_ROOT_EXPONENT),
    ),
    "acosh": _create_domain_deviation("acosh", lambda x: x < 1),
    **{name: _create_domain_deviation(name, lambda x: x <= 0) for name in ("log", "log10")},
    **{
        name: _create_domain_deviation(name, lambda x: np.abs(x) > 1)
        for name in ("asin", "acos", "atanh")
    },
}

FUNCTIONS = {
    **{
        name: function._replace(deviation=_DEVIATION_BY_NAME.get(name))
        for name, function in _CMATH_FUNCTIONS.items()
    },
    "int": Function(_truncate, 1),
    "sq": _wrap_ufunc(np.square),
    "sign": _wrap_ufunc(
        np.sign,
        RootDeviation(
            "the argument of sign is 0, where ROOT gives 1", lambda x: x == 0, lambda _: 1
        ),
    ),
    "minimum": _wrap_ufunc(np.minimum),
    "maximum": _wrap_ufunc(np.maximum),
    **{f"std::{name}": function for name, function in _CMATH_FUNCTIONS.items()},
    "std::min": Function(lambda a, b: select_values(b < a, b, a), 2),
    "std::max": Function(lambda a, b: select_values(a < b, b, a), 2),
    **{f"TMath::{name}": _CMATH_FUNCTIONS[name.lower()] for name in _TMATH_NAMES},
    "TMath::Min": Function(lambda a, b: select_values(a <= b, a, b), 2),
    "TMath::Max": Function(lambda a, b: select_values(a >= b, a, b), 2),
    "TMath::Power": _wrap_ufunc(np.power),
    "TMath::Sq": _wrap_ufunc(np.square),
    "TMath::Sign": _wrap_ufunc(np.copysign),
    "TMath::Nint": _wrap_ufunc(np.rint),
    "TMath::IsNaN": Function(np.isnan, 1),
    "TMath::Finite": Function(np.isfinite, 1),
    "TMath::Pi": _wrap_constant(math.pi),
    "TMath::TwoPi": _wrap_constant(math.tau),
    "TMath::PiOver2": _wrap_constant(math.pi / 2),
    "TMath::PiOver4": _wrap_constant(math.pi / 4),
    "TMath::E": _wrap_constant(math.e),
    "TMath::DegToRad": _wrap_constant(math.pi / 180),
    "TMath::RadToDeg": _wrap_constant(180 / math.pi),
}

OPERATORS = {
    "+": Function(partial(_apply_exactly, np.add), 2),
    "-": Function(partial(_apply_exactly, np.subtract), 2),
    "*": Function(partial(_apply_exactly, np.multiply), 2),
    "/": _wrap_ufunc(
        np.divide, RootDeviation("a divisor is 0, where ROOT gives 0", lambda _, b: b == 0)
    ),
    "//": Function(_floor_divide, 2),
    "%": Function(
        _compute_remainder,
        2,
        RootDeviation(
            "% has a divisor of 0 or a floating-point argument, which ROOT truncates (write "
            "fmod(a, b) or int(a) % b)",
            _is_remainder_ambiguous,
            lambda a, b: np.where(np.abs(b) < 1, np.inf, _compute_cpp_remainder(a, b)),
        ),
    ),
    "**": _wrap_ufunc(np.power),
    "<": Function(np.less, 2),
    "<=": Function(np.less_equal, 2),
    ">": Function(np.greater, 2),
    ">=": Function(np.greater_equal, 2),
    "==": Function(np.equal, 2),
    "!=": Function(np.not_equal, 2),
    "&": _wrap_bitwise(partial(_apply_bitwise, np.bitwise_and), np.bitwise_and),
    "|": _wrap_bitwise(partial(_apply_bitwise, np.bitwise_or), np.bitwise_or),
    "<<": _wrap_bitwise(_shift_left, np.left_shift),
    ">>": _wrap_bitwise(_shift_right, np.right_shift),
    "unary +": Function(lambda values: values, 1),
    "unary -": Function(partial(_apply_exactly, np.negative), 1),
    "unary ~": Function(_invert_condition, 1),
}

CAST_TO_BOOL = Function(
    lambda values: np.abs(values) > 0,
    1,
    RootDeviation("a condition is NaN, which ROOT takes as true", np.isnan, lambda _: True),
)
