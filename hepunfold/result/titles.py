r"""The titles of quantities, bins and sources of uncertainty, as a journal prints them.

A title is plain Unicode text with LaTeX formulas between dollar signs. It is not escaped.
"""

import math
import re

from hepunfold.binning import Axis, Binning
from hepunfold.latex import convert_tlatex_to_latex, split_units
from hepunfold.result.result import Result
from hepunfold.result.units import describe_quantity
from hepunfold.systematics import REGULARIZATION_SOURCE, SHAPE_SOURCE

LABEL_BY_SOURCE = {
    "data": "Data statistics",
    "response": "Simulation statistics",
    "background": "Background statistics",
    REGULARIZATION_SOURCE: "Regularization bias",
    SHAPE_SOURCE: "Shape inside bins",
    "unsimulated": "Unsimulated bins",
    "luminosity": "Luminosity",
    "non_closure": "Non-closure",
    "prior_dependence": "Prior dependence",
}
MAX_DIFFERENTIAL_LENGTH = 80  # in characters; a longer denominator exceeds the height of a panel
# The symbol of "Jet $p_T$" is its formula, but that of "log $x$" or "1 - $T$" is the whole name.
_SYMBOL_PATTERN = r"(?:(?!(?:log|ln|exp|sqrt|abs|sin|cos|tan)h? )[A-Za-z][-A-Za-z]+ )*(\$[^$]+\$)"


def split_axis_label(axis: Axis, default: str = "") -> tuple[str, str]:
    """Return the name and the units of `axis`. The name is `default` if the axis has none."""
    name, units = split_units(axis.label or axis.name or default)
    return convert_tlatex_to_latex(name), convert_tlatex_to_latex(units)


def format_inverse_units(result: Result) -> str:
    """Return the units of a density of entries, or ``""`` unless all its axes have units."""
    if not result.is_density or result.luminosity is not None or result.quantity:
        return ""
    axis_units = [split_axis_label(axis)[1] for axis in _list_differential_axes(result)]
    return _invert_units(axis_units) if all(axis_units) else ""


def format_quantity(result: Result, quantity: str | None = None, units: str = "") -> str:
    r"""Return the title of the values, such as ``d$\sigma$ / d$p_T$ [pb/GeV]``.

    By default, `quantity` is the derivative that a density of labeled axes represents. The default
    `units` are the inverse units of those axes, unless the result is a cross section.
    """
    derivative = "" if quantity else _format_derivative(result)
    if derivative and not units and (result.luminosity is None or result.is_normalized):
        axes = _list_differential_axes(result)
        units = _invert_units([unit for axis in axes if (unit := split_axis_label(axis)[1])])
    quantity = convert_tlatex_to_latex(quantity or derivative or describe_quantity(result))
    if units and units != split_units(quantity)[1]:
        return f"{quantity} [{convert_tlatex_to_latex(units)}]"
    return quantity


def format_ylabel(result: Result, quantity: str | None, units: str) -> str | None:
    """Return `format_quantity`, or None if the parts of a joined result keep their own titles."""
    return format_quantity(result, quantity, units) if quantity or not result.parts else None


def format_edge(edge: float) -> str:
    """Format a bin edge with up to six significant digits, and with a typographic minus sign."""
    text = "∞" if math.isinf(edge) else f"{abs(edge):.6g}"
    return f"\N{MINUS SIGN}{text}" if edge < 0 else text


def format_interval(axis: Axis, low: float, high: float) -> str:
    """Return the range of a bin without the name of `axis`: its categories, or its edges."""
    if label := find_bin_label(axis, low, high):
        return label
    if math.isinf(low):
        return "any" if math.isinf(high) else f"< {format_edge(high)}"
    if math.isinf(high):
        return f"≥ {format_edge(low)}"
    separator = " to " if low < 0 else "\N{EN DASH}"  # a dash would look like a minus sign
    return f"{format_edge(low)}{separator}{format_edge(high)}"


def format_range(binning: Binning, axis_index: int, low: float, high: float) -> str:
    """Return a condition such as ``200 ≤ $p_T$ < 250 GeV``, or ``""`` for the whole axis."""
    axis = binning.axes[axis_index]
    name, units = split_axis_label(axis, f"axis {axis_index}")
    if label := find_bin_label(axis, low, high):
        is_number = axis.kind in ("integer", "index")
        return f"{name} = {label}" if is_number else f"{name}: {label}"
    if math.isinf(low) and math.isinf(high):
        return ""
    if math.isinf(low) or math.isinf(high):
        return f"{name} {format_interval(axis, low, high)} {units}".rstrip()
    return f"{format_edge(low)} ≤ {name} < {format_edge(high)} {units}".rstrip()


def format_bin(binning: Binning, bin_index: int) -> str:
    """Return the conditions of one flat bin on all axes."""
    ranges = (
        format_range(binning, index, *(edges[bin_index] for edges in binning.bounds(index)))
        for index in range(len(binning.axes))
    )
    return ", ".join(filter(None, ranges))


def find_bin_label(axis: Axis, low: float, high: float) -> str:
    """Return the categories or the integer from `low` to `high`; ``""`` on a continuous axis."""
    if axis.kind == "category" or axis.is_labeled:
        start, stop = axis.cell_edges.searchsorted([low, high]) - 1
        return convert_tlatex_to_latex(axis.format_bins(start, stop))
    return format_edge(low) if axis.kind in ("integer", "index") and high - low == 1 else ""


def _list_differential_axes(result: Result) -> list[Axis]:
    """Return the axes whose bin widths divide a density."""
    return [
        axis
        for index, axis in enumerate(result.binning.axes)
        if index not in result.normalized_per and axis.kind != "category"
    ]


def _invert_units(axis_units: list[str]) -> str:
    product = " ".join(axis_units)
    return product and (f"1/{product}" if product.isalpha() else f"1/({product})")


def _format_derivative(result: Result) -> str:
    """Return the derivative that `result` measures, or ``""`` if it is none or lacks labels."""
    axes = _list_differential_axes(result) if result.is_density and not result.quantity else []
    names = [split_axis_label(axis)[0] for axis in axes]
    denominator = " ".join(f"d{_find_symbol(name)}" for name in names)
    if not (names and all(names)) or len(denominator) > MAX_DIFFERENTIAL_LENGTH:
        return ""
    total = "N" if result.luminosity is None else r"\sigma"
    order = f"^{len(names)}" if len(names) > 1 else ""
    return (
        f"(1/${total}$) " if result.is_normalized else ""
    ) + f"d${order}{total}$ / {denominator}"


def _find_symbol(name: str) -> str:
    if match := re.fullmatch(_SYMBOL_PATTERN, name):
        return match[1]
    return f"${name}$" if re.fullmatch("[A-Za-z]", name) else f"({name})"
