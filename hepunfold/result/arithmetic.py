"""The operators of `Result`, which act bin by bin on results, numbers and arrays."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.binning import Binning
from hepunfold.errors import InputError
from hepunfold.result.contents import ResultContents, describe_density
from hepunfold.result.functions import apply_function, mask_unconstrained_bins
from hepunfold.result.joining import get_part_bins, join_parts
from hepunfold.result.lineage import build_diagonal_matrix
from hepunfold.result.transforms import scale_bins
from hepunfold.typing import Array, Record

UNIT_FIELDS = "is_density", "is_normalized", "luminosity", "normalized_per"


class _Operator(NamedTuple):
    compute: Callable[[Array, Array], Array]
    # Returns the derivatives with respect to both operands. Those of x / x cancel without rounding.
    differentiate: Callable[[Array, Array], tuple[Any, Any]]
    quantity: str


OPERATORS = {
    "+": _Operator(np.add, lambda x, y: (1, 1), "Sum"),
    "-": _Operator(np.subtract, lambda x, y: (1, -1), "Difference"),
    "*": _Operator(np.multiply, lambda x, y: (y, x), "Product"),
    "/": _Operator(np.divide, lambda x, y: (1 / y, -(x / y) / y), "Ratio"),
    "**": _Operator(np.power, lambda x, y: (y * x ** (y - 1), x**y * np.log(x)), "Power"),
}


def apply_operator[Result: ResultContents](
    symbol: str, left: Result | ArrayLike, right: Result | ArrayLike
) -> Result:
    """Return ``left <symbol> right``, or `NotImplemented` for an operand that is not numeric.

    At least one operand is a result. A result with a single bin acts as a number.
    """
    results: list[Any] = [item for item in (left, right) if isinstance(item, ResultContents)]
    largest: Result = max(results, key=lambda result: result.binning.size)
    operands: list[Any] = [_read_operand(item, largest.binning) for item in (left, right)]
    if any(operand is None for operand in operands):
        return NotImplemented
    if largest.parts:
        return _apply_to_parts(symbol, operands, largest)
    if (factors := _get_positive_factors(symbol, *operands)) is not None:
        return replace(largest, _estimate=scale_bins(largest._estimate, factors))

    operator, bin_count = OPERATORS[symbol], largest.binning.size
    indices = [index for index, item in enumerate(operands) if isinstance(item, ResultContents)]

    def substitute_results(spectra: Sequence[Array]) -> list[Array]:
        by_index = dict(zip(indices, spectra, strict=True))
        return [by_index.get(index, operand) for index, operand in enumerate(operands)]

    arrays = substitute_results(
        [mask_unconstrained_bins(result, result._estimate.values) for result in results]
    )
    with np.errstate(all="ignore"):
        values, derivatives = operator.compute(*arrays), operator.differentiate(*arrays)
    diagonals = np.array([np.broadcast_to(derivatives[index], bin_count) for index in indices])
    is_defined = np.isfinite(values) & np.isfinite(diagonals).all(0)
    return apply_function(
        lambda *spectra: operator.compute(*substitute_results(spectra)),
        results,
        [
            build_diagonal_matrix(diagonal) if result.binning.size > 1 else diagonal[None]
            for result, diagonal in zip(results, np.where(is_defined, diagonals, 0.0), strict=True)
        ],
        is_defined,
        largest.binning,
        **_get_units(symbol, left, right, largest),
    )


def _read_operand(operand: object, binning: Binning) -> ResultContents | Array | None:
    """Return a result on `binning` or with one bin, an array over its flat bins, or None."""
    if isinstance(operand, ResultContents):
        if operand.binning.size > 1:
            check_same_bins(binning, operand.binning)
        return operand
    if callable(getattr(operand, "values", None)):
        raise InputError(
            f"A {type(operand).__name__} cannot be an operand of a result. Pass its values, in the "
            "units of the result, as an array."
        )
    if not isinstance(operand, int | float | np.number | np.ndarray | list | tuple):
        return None
    try:
        array = np.asarray(operand, dtype=float)
        if array.shape == (binning.size,):
            return array
        return np.broadcast_to(array, binning.shape).ravel()
    except TypeError, ValueError:
        raise InputError(
            f"An operand of a result must be a number or an array of shape {binning.shape}, not "
            f"{operand!r:.80}."
        ) from None


def _describe_mismatch(first: Binning, second: Binning) -> str:
    """Name the first flat bins that differ, as the summaries of the binnings can be equal."""
    for index in range(min(first.size, second.size)):
        if (left := first.describe(index)) != (right := second.describe(index)):
            return f" (first {left} against {right})"
    return ""


def check_same_bins(first: Binning, second: Binning) -> None:
    """Raise an `InputError` unless the flat bins correspond. An axis with one bin may be absent."""
    if len(first.axes) != len(second.axes):
        first, second = map(_drop_single_bin_axes, (first, second))
    if not first.matches(second):
        mismatch = _describe_mismatch(first, second)
        raise InputError(
            f"The results have different bins: {first}, and {second}{mismatch}. Rebin or project "
            "them first, or use derive_result."
        )
    if first.pair_axes(second.axes) != list(range(len(first.axes))):
        names = ([axis.name for axis in binning.axes] for binning in (first, second))
        raise InputError(
            f"The results have their axes in different orders: {' and '.join(map(str, names))}. "
            "Reorder those of one with project."
        )


def _drop_single_bin_axes(binning: Binning) -> Binning:
    indices = [index for index, size in enumerate(binning.shape) if size > 1]
    return binning.projected(indices)[0] if binning.is_grid else binning


def _apply_to_parts[Result: ResultContents](
    symbol: str, operands: Sequence[Any], joined: Result
) -> Result:
    def select_part(operand: Any, name: str, bins: Array) -> Any:
        if isinstance(operand, np.ndarray):
            return operand[bins]
        if operand.binning.size > 1 and name not in operand.parts:
            raise InputError(f"Only one of the results has the part {name!r}. Use derive_result.")
        return operand.parts.get(name, operand)

    return join_parts(
        {
            name: apply_operator(symbol, *(select_part(item, name, bins) for item in operands))
            for name, bins in get_part_bins(joined).items()
        }
    )


def _get_positive_factors(symbol: str, left: object, right: object) -> Array | None:
    """Return the factors of an operation that only scales each bin, and so keeps all intervals."""
    constant = left if symbol == "*" and isinstance(left, np.ndarray) else right
    if symbol not in ("*", "/") or not isinstance(constant, np.ndarray):
        return None
    if not np.all((constant > 0) & np.isfinite(constant)):
        return None
    return constant if symbol == "*" else 1 / constant


def _get_units(symbol: str, left: object, right: object, largest: ResultContents) -> Record:
    """Return the fields for the units of ``left <symbol> right``."""
    spectra = [
        item
        for item in (left, right)
        if isinstance(item, ResultContents) and item.binning.size == largest.binning.size
    ]
    units = {name: getattr(largest, name) for name in UNIT_FIELDS}
    quantity, is_additive = OPERATORS[symbol].quantity, all(item.is_additive for item in spectra)
    if largest.is_density:
        quantity = describe_density(quantity, largest.binning)
    if symbol in ("+", "-"):
        if is_additive and len(set(map(_describe_units, spectra))) > 1:
            raise InputError(
                f"Results in different units cannot be added or subtracted: "
                f"{' and '.join(map(_describe_units, spectra))}. Transform both alike."
            )
        is_spectrum = symbol == "+" and not any(item.is_normalized for item in spectra)
        if is_spectrum and len({item.quantity for item in spectra}) == 1:
            quantity = largest.quantity
    elif len(spectra) > 1 or symbol == "**" or (symbol == "/" and left is not largest):
        return {"quantity": OPERATORS[symbol].quantity, "is_additive": False}
    elif not (isinstance(left, ResultContents) and isinstance(right, ResultContents)):
        quantity = largest.quantity or quantity
    return units | {"quantity": quantity, "is_additive": is_additive}


def _describe_units(result: ResultContents) -> str:
    quantity = "counts" if result.luminosity is None else "a cross section"
    if result.is_normalized:
        quantity = f"normalized values (per={result.normalized_per or None})"
    return f"a density of {quantity}" if result.is_density else quantity
