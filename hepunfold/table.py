"""A table that renders as plain text and as HTML."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from html import escape
from numbers import Integral, Real
from typing import Any

MAX_ROWS = 40  # about one terminal screen
SIGNIFICANT_DIGITS = 3  # of a number without an error
FIXED_POINT_EXPONENTS = range(-5, 9)  # numbers of other magnitudes are in scientific notation


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Columns of equal length keyed by their headers, with a title above and notes below.

    The `subtables` follow the rows, before the notes.
    """

    title: str
    columns: Mapping[str, Any]
    notes: tuple[str, ...] = ()
    subtables: tuple[Table, ...] = ()

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def round_cells(self) -> Table:
        """Return the table with its floats as text of `SIGNIFICANT_DIGITS`, or as integers.

        >>> columns = {"a": [20034.7, 0.012345, 0.7], "b": [-0.5, 1.25, 0.0]}
        >>> Table("", columns).round_cells().columns
        {'a': ['20035', '0.0123', '0.700'], 'b': ['-0.50', '1.25', '0.00']}
        """
        columns = {name: _round_column(cells) for name, cells in self.columns.items()}
        return replace(self, columns=columns)

    def _format_rows(self, max_rows: int | None) -> tuple[list[list[str]], list[str]]:
        """Return the header and the first `max_rows` rows as strings, and any omission note."""
        columns = [
            [name, *map(format_cell, cells[:max_rows])] for name, cells in self.columns.items()
        ]
        omitted_count = len(self) - len(columns[0]) + 1 if columns else 0
        omission = [f"... and {omitted_count} more rows"] if omitted_count else []
        return [list(row) for row in zip(*columns, strict=True)], omission

    def text(self, max_rows: int | None = MAX_ROWS) -> str:
        """Format the first `max_rows` rows, or all, in plain text."""
        rows, omission = self._format_rows(max_rows)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:], strict=True)]
            ).rstrip()
            for first, *rest in rows
        ]
        blocks = [
            "\n".join(filter(None, [self.title, *lines, *omission])),
            *(table.text(max_rows) for table in self.subtables),
            "\n".join(self.notes),
        ]
        return ("\n\n" if self.subtables else "\n").join(filter(None, blocks))

    def html(self, max_rows: int | None = MAX_ROWS) -> str:
        """Format the first `max_rows` rows, or all, in HTML with every string escaped."""
        rows, omission = self._format_rows(max_rows)

        def format_row(row: list[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row)}</tr>"

        head = "".join(format_row(row, "th") for row in rows[:1])
        body = "\n".join(format_row(row, "td") for row in rows[1:])
        return (
            # The classes keep a notebook from reading dollar signs in labels as formulas.
            '<div class="tex2jax_ignore mathjax_ignore">'
            + (self.title and f"<p><b>{escape(self.title)}</b></p>")
            + (head and f"<table><thead>{head}</thead><tbody>\n{body}\n</tbody></table>")
            + "".join(f"<p>{note}</p>" for note in omission)
            + "".join(table.html(max_rows) for table in self.subtables)
            + "".join(f"<p>{escape(note)}</p>" for note in self.notes)
            + "</div>"
        )

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return self.html()


def format_cell(value: Any) -> str:
    """Format a float with six significant digits, and NaN or None as a dash."""
    if isinstance(value, Real) and not isinstance(value, Integral):
        return "-" if value != value else f"{float(value) + 0.0:.6g}"
    return "-" if value is None else str(value)


def _round_column(cells: Iterable[Any]) -> list[Any]:
    """Format the finite floats. If they are already rounded, they keep their common decimals."""

    def is_float(cell: Any) -> bool:
        return isinstance(cell, Real) and not isinstance(cell, Integral) and math.isfinite(cell)

    cells = list(cells)
    numbers = [float(cell) for cell in cells if is_float(cell)]
    max_decimals = SIGNIFICANT_DIGITS - len(str(int(max(map(abs, numbers), default=0))).lstrip("0"))
    exact_decimals = (
        count
        for count in range(max_decimals + 1)
        if all(round(number, count) == number for number in numbers)
    )
    decimals = next(exact_decimals, None)

    def format_number(number: float) -> str:
        if decimals is not None:
            return f"{number:z.{decimals}f}"
        is_long = 10 ** (SIGNIFICANT_DIGITS - 1) <= abs(number) < 10**FIXED_POINT_EXPONENTS.stop
        if is_long or not number:
            return f"{number:z.0f}"
        return f"{number:#.{SIGNIFICANT_DIGITS}g}".removesuffix(".")

    return [format_number(float(cell)) if is_float(cell) else cell for cell in cells]


def format_with_error(value: float, error: float) -> tuple[str, str]:
    """Format `error` with two significant digits, and `value` to the same decimal place.

    Examples
    --------
    >>> format_with_error(20034.7, 171.2), format_with_error(0.123456, 0.00996)
    (('20030', '170'), ('0.123', '0.010'))
    >>> format_with_error(3.14159e-38, 2.7e-40)
    ('3.142e-38', '0.027e-38')
    """
    value_text, error_text = format_to_precision([value, error], error)
    return value_text, error_text


def format_to_precision(numbers: Iterable[float], error: float) -> list[str]:
    """Round `numbers` to the second significant digit of `error`, with a common power of ten."""
    numbers = list(map(float, numbers))
    if not (all(map(math.isfinite, numbers)) and 0 < error < math.inf):
        return list(map(format_cell, numbers))
    decimals = 1 - _compute_exponent(float(f"{error:.2g}"))
    exponent = _compute_exponent(max(*map(abs, numbers), error))
    if exponent in FIXED_POINT_EXPONENTS:
        exponent = 0
    suffix, shown_decimals = f"e{exponent}" if exponent else "", max(decimals + exponent, 0)
    mantissas = (round(number, decimals) / 10.0**exponent for number in numbers)
    return [f"{mantissa:z.{shown_decimals}f}{suffix}" for mantissa in mantissas]


def _compute_exponent(number: float) -> int:
    return math.floor(math.log10(number))
