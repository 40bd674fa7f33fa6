"""Build the HEPData tables of a result, and serialize them as YAML.

Rows are formatted directly, because PyYAML takes many seconds for a large covariance matrix.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import yaml

from hepunfold.binning import Binning
from hepunfold.latex import convert_tlatex_to_latex, split_units
from hepunfold.outputs.conversion import get_axis_columns, to_json_value
from hepunfold.progress import track_progress
from hepunfold.result import Result
from hepunfold.result.error_bars import (
    compute_interval_errors,
    compute_signed_shifts,
    has_asymmetric_intervals,
    list_shift_sources,
)
from hepunfold.result.largest_sources import select_largest_groups
from hepunfold.result.titles import format_inverse_units
from hepunfold.result.units import describe_quantity
from hepunfold.systematics import BUILTIN_SOURCES, STATISTICAL_SOURCES
from hepunfold.typing import Array

# HEPData marks a missing value with a dash.
YAML_BY_NONFINITE_REPR = {"nan": "'-'", "inf": ".inf", "-inf": "-.inf"}
MAX_GROUP_COUNT = 50  # 2,000 bins then take about 7 MB, which fits beside their covariance
ROW_TEMPLATE = "  - {}\n"
NUMBER_PATTERN = r"[+-]?\d+(?:\.\d*)?(?:[eE][+-]?\d+)?"


class Variable(NamedTuple):
    """A column of a table: its ``header`` and ``qualifiers``, and the YAML of each row."""

    metadata: dict[str, Any]
    rows: list[str]


@dataclass
class HepdataTable:
    """A table of a submission, before it is split into files."""

    name: str
    description: str
    independent_variables: list[Variable]
    dependent_variables: list[Variable]

    def serialize_parts(self, max_bytes: int) -> Iterator[str]:
        """Yield the table as YAML documents, each with at most `max_bytes` of rows."""
        variables_by_key = {
            "independent_variables": self.independent_variables,
            "dependent_variables": self.dependent_variables,
        }
        columns = [rows for _, rows in (*self.independent_variables, *self.dependent_variables)]
        max_row_bytes = sum(
            len(ROW_TEMPLATE.format(max(rows, key=len)).encode()) for rows in columns
        )
        rows_per_part = max(max_bytes // max_row_bytes, 1)
        for start in range(0, len(columns[0]), rows_per_part):
            lines = []
            for key, variables in variables_by_key.items():
                lines.append(f"{key}:\n")
                for metadata, rows in variables:
                    lines += [dump_yaml([metadata]), "  values:\n"]
                    lines += map(ROW_TEMPLATE.format, rows[start : start + rows_per_part])
            yield "".join(lines)


def build_header(name: str, units: str = "") -> dict[str, str]:
    """Return the header of a variable, in LaTeX. `units` default to a bracketed suffix of `name`.

    >>> build_header("Jet p_{T} [GeV]")
    {'name': 'Jet $p_{T}$', 'units': 'GeV'}
    """
    stem, suffix = split_units(name)
    if not units or units == suffix:
        name, units = stem, suffix
    header = {"name": convert_tlatex_to_latex(name)}
    return header | ({"units": convert_tlatex_to_latex(units)} if units else {})


def build_values_header(result: Result, quantity: str | None, units: str) -> dict[str, str]:
    """Return the header of the values. A density of entries has the inverse units of its axes."""
    if not (quantity or units):
        units = format_inverse_units(result)
    return build_header(quantity or describe_quantity(result), units)


def build_values_table(result: Result, header: dict[str, str], is_grouped: bool) -> HepdataTable:
    """Return the values with each source's error, and with the interval if it is asymmetric.

    If `is_grouped`, the systematics are summed by group, and only the largest groups are listed.
    """
    method_qualifier = {"name": "Unfolding", "value": result.method}
    description = _describe_values(result, header["name"], is_grouped)
    if is_grouped:
        source_errors = [
            _format_symmetric_errors(name, errors)
            for name, errors in _compute_group_errors(result).items()
        ]
    else:
        sources = track_progress(result.uncertainties, "Formatting uncertainties")
        shift_sources = set(list_shift_sources(result))
        source_errors = [
            _format_source_errors(result, source, source in shift_sources) for source in sources
        ]
    dependent_variables = [
        Variable(
            {"header": header, "qualifiers": [method_qualifier]},
            _format_value_rows(result, source_errors),
        )
    ]
    if result.uncertainties and has_asymmetric_intervals(result):
        description += " The second column has the total uncertainty as a 68.27% interval."
        total_errors = [
            f"{{label: total, {_format_asymmetric_error(upper_error, -lower_error)}}}"
            if abs(lower_error) + abs(upper_error) > 0  # HEPData rejects NaN and two zeros
            else ""
            for lower_error, upper_error in compute_interval_errors(result).T.tolist()
        ]
        qualifiers = [method_qualifier, {"name": "Uncertainty", "value": "68.27% interval"}]
        dependent_variables.append(
            Variable(
                {"header": header, "qualifiers": qualifiers},
                _format_value_rows(result, [total_errors]),
            )
        )
    axis_variables = build_axis_variables(result.binning)
    return HepdataTable("Unfolded values", description, axis_variables, dependent_variables)


def build_number_variable(header: dict[str, str], values: Array) -> Variable:
    """Return a column of `values` without errors, in row-major order."""
    rows = [f"value: {_format_float(value)}" for value in values.ravel().tolist()]
    return Variable({"header": header}, rows)


def dump_yaml(value: object, **options: Any) -> str:
    """Serialize `value` with PyYAML, preserving the order of its keys."""
    return yaml.safe_dump(to_json_value(value), sort_keys=False, **options)


def _describe_values(result: Result, quantity: str, is_grouped: bool) -> str:
    sentences = [f"{quantity}, unfolded with the method {result.method}."]
    if result.normalized_per:
        axes = (result.binning.axes[index] for index in result.normalized_per)
        axis_names = " and ".join(
            convert_tlatex_to_latex(axis.label or axis.name or "the outer axis") for axis in axes
        )
        sentences.append(f"Each slice of {axis_names} is normalized separately.")
    if result.uncertainties:
        sentences.append(
            "The statistical uncertainties are correlated between bins: see the covariance."
        )
    if is_grouped:
        sentences.append("The systematic uncertainties are added in quadrature in groups.")
    elif list_shift_sources(result):
        sentences.append("Plus and minus are the changes when a source moves up and down.")
    return " ".join(sentences)


def build_axis_variables(binning: Binning) -> list[Variable]:
    """Return a column for each axis, with the edges or the category of every flat bin."""
    variables = []
    for axis_index, axis in enumerate(binning.axes):
        columns = get_axis_columns(binning, axis_index)
        if "value" in columns:
            rows = list(map(_format_category, columns["value"]))
        else:
            rows = _format_bin_rows(list(zip(columns["low"], columns["high"], strict=True)))
        header = build_header(axis.label or axis.name or f"Axis {axis_index}")
        variables.append(Variable({"header": header}, rows))
    return variables


def _format_value_rows(result: Result, errors_by_source: list[list[str]]) -> list[str]:
    """Return the YAML of each value, followed by its entry of each list in `errors_by_source`."""
    # HEPData rejects a value whose errors are all zero, so such a value gets no errors.
    has_error = (np.isfinite(result.errors) & (result.errors > 0)).ravel()
    rows = []
    for index, value in enumerate(result.values.ravel().tolist()):
        row = f"value: {_format_float(value)}"
        if has_error[index] and any(errors[index] for errors in errors_by_source):
            row += "\n    errors:"
            row += "".join(f"\n    - {errors[index]}" for errors in errors_by_source)
        rows.append(row)
    return rows


def _compute_group_errors(result: Result) -> dict[str, Array]:
    """Return the errors of the built-in sources, of the largest groups, and of all the others."""
    builtin_sources = [source for source in result.uncertainties if source in BUILTIN_SOURCES]
    errors_by_name, other_errors = select_largest_groups(result, MAX_GROUP_COUNT, builtin_sources)
    if other_errors:
        errors_by_name[f"{len(other_errors)} others"] = np.linalg.norm(other_errors, axis=0)
    return errors_by_name


def _format_source_errors(result: Result, source: str, is_signed: bool) -> list[str]:
    """Return the YAML of the error from `source` in each bin."""
    shifts = compute_signed_shifts(result, source)
    if not is_signed:
        return _format_symmetric_errors(source, shifts[0])
    label = _format_source_label(source)
    errors = map(_format_asymmetric_error, *shifts.tolist(), strict=True)
    return [f"{{label: {label}, {error}}}" for error in errors]


def _format_symmetric_errors(source: str, errors: Array) -> list[str]:
    label = _format_source_label(source)
    return [f"{{label: {label}, symerror: {_format_float(error)}}}" for error in errors.tolist()]


def _format_source_label(source: str) -> str:
    return _quote_string(f"stat,{source}" if source in STATISTICAL_SOURCES else f"sys,{source}")


def _format_asymmetric_error(plus: float, minus: float) -> str:
    return f"asymerror: {{plus: {_format_float(plus)}, minus: {_format_float(minus)}}}"


def _format_category(label: str) -> str:
    # HEPData rejects a label such as "1-2" as a malformed range, so it becomes "1 to 2".
    valid_label = re.sub(rf"^({NUMBER_PATTERN})\s*-\s*({NUMBER_PATTERN})$", r"\1 to \2", label)
    return f"value: {_quote_string(convert_tlatex_to_latex(valid_label))}"


def _format_bin_rows(bins: list[tuple[float, float]]) -> list[str]:
    """Return the YAML of each (low, high).

    HEPData allows one underflow bin and one overflow bin in a variable. Where slices have different
    ones, these are written as inequalities.
    """
    underflow_edges = {high for low, high in bins if math.isinf(low) and math.isfinite(high)}
    overflow_edges = {low for low, high in bins if math.isinf(high) and math.isfinite(low)}
    rows = []
    for low, high in bins:
        if math.isinf(low) and math.isinf(high):
            rows.append("value: any")
        elif math.isinf(low) and len(underflow_edges) > 1:
            rows.append(f"value: '< {high!r}'")
        elif math.isinf(high) and len(overflow_edges) > 1:
            rows.append(f"value: '>= {low!r}'")
        else:
            rows.append(f"{{low: {_format_float(low)}, high: {_format_float(high)}}}")
    return rows


def _format_float(value: float) -> str:
    """Return the shortest YAML 1.1 float that round-trips. Its mantissa requires a dot."""
    digits = repr(value)
    if "." in digits:
        return digits
    return YAML_BY_NONFINITE_REPR.get(digits) or digits.replace("e", ".0e")


def _quote_string(string: str) -> str:
    return dump_yaml(string, default_style='"', width=math.inf).strip()
