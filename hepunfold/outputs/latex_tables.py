"""Write LaTeX tables of a result: its values, and the breakdown of its uncertainty."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hepunfold.binning import Binning
from hepunfold.errors import check_count
from hepunfold.linalg import safe_divide
from hepunfold.outputs.atomic_write import atomic_write
from hepunfold.outputs.conversion import label_results, split_joined_results
from hepunfold.outputs.latex_escape import escape_latex
from hepunfold.outputs.metadata import get_library_versions
from hepunfold.progress import report_progress
from hepunfold.result import Result
from hepunfold.result.error_bars import compute_interval_errors, compute_source_errors
from hepunfold.result.largest_sources import select_largest_groups
from hepunfold.result.titles import (
    LABEL_BY_SOURCE,
    find_bin_label,
    format_edge,
    format_interval,
    format_quantity,
    format_range,
    split_axis_label,
)
from hepunfold.systematics import BUILTIN_SOURCES
from hepunfold.table import format_to_precision
from hepunfold.typing import Array, FilePath, IndexArray

# A table with these limits fits a page of the article class.
MAX_ROW_COUNT, MAX_COLUMN_COUNT, MAX_BREAKDOWN_CHARACTERS = 36, 10, 56
COLUMN_PADDING_CHARACTERS = 2
MAX_SOURCE_COUNT = 100  # no page has room for more rows
MAX_PENDING_TABLE_COUNT = 12  # LaTeX stops with an error if too many floats await a page
MIN_PERCENTAGE = 0.005  # a smaller one would be printed as 0.00
# A row gets one more digit if its statistical or systematic part is below this part of the total.
SMALL_ERROR_FRACTION = 0.1
MIN_ASYMMETRY = 0.1  # of the error; an interval whose sides differ less is printed as that error
MISSING_CELL = "--"
RULE = r"\hline"


@dataclass(frozen=True)
class _Table:
    """A float, whose caption and lines are LaTeX source. `name` is the suffix of its label."""

    name: str
    caption: str
    alignment: str
    lines: list[str]

    def serialize(self, label: str) -> str:
        return "\n".join(
            [
                r"\begin{table}[htbp]",
                r"\centering",
                rf"\caption{{{self.caption}}}",
                rf"\label{{{label}}}",
                r"\medskip\footnotesize\renewcommand{\arraystretch}{1.3}",
                rf"\begin{{tabular}}{{{self.alignment}}}",
                *(RULE * 2, *self.lines, RULE * 2),
                r"\end{tabular}",
                "\\end{table}\n",
            ]
        )


@report_progress("Writing LaTeX")
def write_latex(
    result: Result | Mapping[str, Result],
    path: FilePath,
    *,
    title: str = "",
    quantity: str | None = None,
    units: str = "",
    grouped: bool = True,
    most: int = 25,
) -> None:
    r"""Write a table of the values, and the breakdown of their uncertainty, for ``\input``.

    The file needs no LaTeX package. Values are rounded to two significant digits of their total
    uncertainty. Labels and names are escaped, except for mathematical formulas in LaTeX or TLatex.

    Parameters
    ----------
    result
        A result, or ``{label: result}``. Each part of a joined result has its own tables.
    path
        The output file, which is replaced atomically. The tables of ``jets.tex`` have the labels
        ``tab:jets:values``, ``tab:jets:breakdown``, ``tab:jets:breakdown-2`` and so on.
    title
        The first sentence of each caption.
    quantity, units
        The header of the values. By default it names the derivative that a density represents.
    grouped
        Whether the systematics of a group are added in quadrature in one row.
    most
        The maximum number of rows for systematics. The others are added in quadrature.
    """
    check_count("most", most, 0, MAX_SOURCE_COUNT)
    tables = []
    for label, item in split_joined_results(label_results(result)).items():
        prefix = "".join(f"{escape_latex(text.rstrip('.'))}. " for text in (title, label) if text)
        header = escape_latex(format_quantity(item, quantity, units))
        item_tables = list(_build_value_tables(item, header))
        if item.uncertainties:
            sources = item if grouped else replace(item, group_of={})
            item_tables += _build_breakdown_tables(sources, header, most)
        tables += [replace(table, caption=prefix + table.caption) for table in item_tables]

    stem = re.sub(r"[^A-Za-z0-9]+", "-", Path(path).stem)
    blocks = [f"% Written by hepunfold {get_library_versions()['hepunfold']}.\n"]
    count_by_name = dict.fromkeys((table.name for table in tables), 0)
    for number, table in enumerate(tables, 1):
        count_by_name[table.name] += 1
        suffix = f"-{count_by_name[table.name]}" if count_by_name[table.name] > 1 else ""
        blocks.append(table.serialize(f"tab:{stem}:{table.name}{suffix}"))
        if number % MAX_PENDING_TABLE_COUNT == 0:
            blocks.append("\\clearpage\n")
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("\n".join(blocks), encoding="ascii")


def _build_value_tables(result: Result, header: str) -> Iterator[_Table]:
    """Yield the tables with a row for each bin. A rule separates the slices."""
    binning, axis_count = result.binning, len(result.binning.axes)
    column_names, cells_by_bin, caption = _format_value_cells(result)
    axis_titles = [_format_axis_title(binning, index) for index in range(axis_count)]
    header_lines = [
        _join_cells([*[""] * axis_count, rf"\multicolumn{{{len(column_names)}}}{{c}}{{{header}}}"]),
        _join_cells([*axis_titles, *column_names]),
    ]
    rows = [
        (position == 0, bin_index)
        for bin_slice in binning.slices()
        for position, bin_index in enumerate(bin_slice.bins)
    ]
    for start in range(0, len(rows), MAX_ROW_COUNT):
        lines = list(header_lines)
        for offset, (starts_slice, bin_index) in enumerate(rows[start : start + MAX_ROW_COUNT]):
            ranges = [_format_bin_range(binning, index, bin_index) for index in range(axis_count)]
            if starts_slice or not offset:
                lines.append(RULE)
            else:
                ranges[:-1] = [""] * (axis_count - 1)
            lines.append(_join_cells([*ranges, *cells_by_bin[bin_index]]))
        text = "Unfolded values, continued." if start else f"Unfolded values.{caption}"
        yield _Table("values", text, "c" * axis_count + "r" * len(column_names), lines)


def _format_value_cells(result: Result) -> tuple[list[str], list[list[str]], str]:
    """Return the names of the numeric columns, the cells of each bin, and their description."""
    values = result.values.ravel()
    if not result.uncertainties:
        return ["Value"], [_format_numbers([value], math.nan) for value in values], ""
    errors, errors_by_source = result.errors.ravel(), compute_source_errors(result)
    statistical = errors_by_source.pop("data", 0 * values)
    systematic = np.linalg.norm([0 * values, *errors_by_source.values()], axis=0)
    smaller_errors = np.minimum(statistical, systematic)
    is_small = (smaller_errors > 0) & (smaller_errors < SMALL_ERROR_FRACTION * errors)
    precisions = np.where(is_small, SMALL_ERROR_FRACTION * errors, errors)
    down, up = compute_interval_errors(result)
    is_asymmetric = np.abs(up - down) > MIN_ASYMMETRY * errors
    numbers = np.column_stack([values, statistical, systematic, errors, up, -down])
    rows = []
    for index, bin_numbers in enumerate(numbers):
        if np.isnan(values[index]):
            rows.append([MISSING_CELL] * 4)
            continue
        cells = _format_numbers(bin_numbers, precisions[index])
        value, stat, syst, total, upper, lower = (cell.strip("$") for cell in cells)
        total = rf"\pm {total}"
        if is_asymmetric[index]:
            # Both limits have one sign if the mean of a skewed posterior is outside its interval.
            lower_sign = "+" if down[index] < 0 else "-"
            upper_sign = "-" if up[index] < 0 else "+"
            total = f"{{}}^{{{upper_sign}{upper.lstrip('-')}}}_{{{lower_sign}{lower.lstrip('-')}}}"
        rows.append([f"${value}$", rf"$\pm {stat}$", rf"$\pm {syst}$", f"${total}$"])
    caption = (
        " The statistical uncertainty is that of the data, and the systematic one includes all "
        "other sources."
    ) + (r" An asymmetric total is the 68.3\% interval." if is_asymmetric.any() else "")
    return ["Value", "Stat.", "Syst.", "Total"], rows, caption


def _build_breakdown_tables(result: Result, header: str, max_count: int) -> Iterator[_Table]:
    """Yield the tables with a row for each source, and a column for each bin of a slice."""
    binning, values, errors = result.binning, result.values.ravel(), result.errors.ravel()
    errors_by_name, other_errors = select_largest_groups(result, max_count, BUILTIN_SOURCES)
    rows = [
        (escape_latex(LABEL_BY_SOURCE.get(name, name)), source_errors)
        for name, source_errors in errors_by_name.items()
        if np.any(source_errors > 0)
    ]
    if other_errors:
        rows.append((f"{len(other_errors)} others", np.linalg.norm(other_errors, axis=0)))
    rows.append(("Total", errors + 0 * values))
    is_relative = not np.any(values < 0)  # a fraction of a difference or an asymmetry says nothing
    if is_relative:
        cells = [
            list(map(_format_percentage, safe_divide(100 * row, values, np.nan))) for _, row in rows
        ]
    else:
        cells = [[_format_numbers([error], error)[0] for error in row] for _, row in rows]
    kind = "Relative uncertainties" if is_relative else "Absolute uncertainties"
    for bin_slice in binning.slices():
        ranges = (format_range(binning, axis, *limits) for axis, limits in bin_slice.ranges.items())
        condition = escape_latex(", ".join(filter(None, ranges)))
        caption = (
            f"{kind} of {header}{', in percent' * is_relative}{condition and ', for '}{condition}."
        )
        for bins in _split_columns(binning, bin_slice.bins, cells):
            lines = [
                _join_cells([name, *(row_cells[index] for index in bins)])
                for (name, _), row_cells in zip(rows, cells, strict=True)
            ]
            lines = [*_format_bin_header(binning, bins), RULE, *lines[:-1], RULE, lines[-1]]
            yield _Table("breakdown", caption, "l" + "r" * len(bins), lines)


def _split_columns(binning: Binning, bins: IndexArray, cells: list[list[str]]) -> list[IndexArray]:
    """Split `bins` into equally long parts, each of which fits the width of a page."""
    texts = [row[index].strip("$") for row in cells for index in bins]
    texts += [text for index in bins for text in _list_header_cells(binning, index)]
    width = max(len(text.replace(r"\times", "")) for text in texts) + COLUMN_PADDING_CHARACTERS
    column_count = min(max(MAX_BREAKDOWN_CHARACTERS // width, 1), MAX_COLUMN_COUNT)
    return np.array_split(bins, math.ceil(len(bins) / column_count))


def _list_header_cells(binning: Binning, bin_index: int) -> list[str]:
    """Return the label of a bin on the last axis, or its lower and upper edge."""
    low, high = (edges[bin_index] for edges in binning.bounds(-1))
    label = find_bin_label(binning.axes[-1], low, high)
    return [label, ""] if label else [format_edge(low), format_edge(high)]


def _format_bin_header(binning: Binning, bins: IndexArray) -> list[str]:
    lower, upper = zip(*(_list_header_cells(binning, index) for index in bins), strict=True)
    title = _format_axis_title(binning, len(binning.axes) - 1)
    if not any(upper):
        return [_join_cells([title, *map(escape_latex, lower)])]
    return [
        _join_cells([rf"{title} \hfill from", *map(escape_latex, lower)]),
        _join_cells([r"\hfill to", *map(escape_latex, upper)]),
    ]


def _format_axis_title(binning: Binning, axis_index: int) -> str:
    name, units = split_axis_label(binning.axes[axis_index], "Bin")
    return escape_latex(f"{name} [{units}]" if units else name)


def _format_bin_range(binning: Binning, axis_index: int, bin_index: int) -> str:
    low, high = (edges[bin_index] for edges in binning.bounds(axis_index))
    return escape_latex(format_interval(binning.axes[axis_index], low, high))


def _format_numbers(numbers: list[float] | Array, error: float) -> list[str]:
    """Return formulas of `numbers`, rounded to the second significant digit of `error`."""
    cells = []
    for number, text in zip(numbers, format_to_precision(numbers, error), strict=True):
        mantissa, _, exponent = text.partition("e")
        power = rf"\times 10^{{{int(exponent)}}}" if exponent else ""
        cells.append(f"${mantissa}{power}$" if math.isfinite(number) else MISSING_CELL)
    return cells


def _format_percentage(percentage: float) -> str:
    """Format with two significant digits, and at most two decimals."""
    if not math.isfinite(percentage):
        return MISSING_CELL
    if percentage < MIN_PERCENTAGE:
        return "$<0.01$" if percentage else "$0$"
    return _format_numbers([percentage], max(percentage, 0.1))[0]


def _join_cells(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
