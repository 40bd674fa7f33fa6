"""The units of a result."""

from hepunfold.result.contents import describe_density
from hepunfold.result.result import Result


def is_rescaled(result: Result) -> bool:
    """Return True if `result.values` are in other units than entries."""
    is_divided = result.is_density or result.is_normalized or result.luminosity is not None
    return is_divided or bool(result.quantity)


def describe_quantity(result: Result) -> str:
    """Return the name of the quantity in `result.values`, for an axis label or a header."""
    if result.quantity:
        return result.quantity
    if result.is_normalized:
        return "Normalized density" if result.is_density else "Fraction of entries"
    quantity = "Entries" if result.luminosity is None else "Cross section"
    return describe_density(quantity, result.binning) if result.is_density else quantity
