"""Read histograms, estimates and scatters from the text formats of YODA 1 and YODA 2."""

import gzip
import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from hepunfold.errors import InputError, check_choice
from hepunfold.inputs.predictions.prediction import Table
from hepunfold.inputs.predictions.rows import Coordinate, TableRows
from hepunfold.typing import Array, BoolArray

GZIP_SIGNATURE = b"\x1f\x8b"
MISSING_ERROR = "---"

_BEGIN_PATTERN = re.compile(rb"BEGIN YODA_(\S+?)(?:_V\d+)?[ \t]+([^\r\n]*)")
# The groups are the kind, and either the number of axes or the type of each: D is continuous.
_TYPE_PATTERN = re.compile(r"(?:BINNED)?(HISTO|ESTIMATE|SCATTER)(?:([1-9])D|<([A-Z,]+)>)")
_WEIGHT_PATTERN = re.compile(r"(.*?)\[(.*)\]")
_ROW_PATTERN = re.compile(r"[-+]?(?:\.?\d|nan\s|inf\s)|Underflow\s|Overflow\s")


class YodaFile:
    """The objects of a file, which are parsed on request."""

    def __init__(self, path: str) -> None:
        self._path = path
        try:
            content = Path(path).read_bytes()
            self._content = gzip.decompress(content) if content[:2] == GZIP_SIGNATURE else content
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{path!r} cannot be read: {error}.") from error
        self._header_by_key = {
            match[2].decode(errors="replace").strip(): match
            for match in _BEGIN_PATTERN.finditer(self._content)
        }
        if not self._header_by_key:
            raise InputError(f"{path!r} has no line 'BEGIN YODA_', so it is no YODA text file.")

    def resolve_key(self, key: str) -> str:
        """Return the path of the object that `key` names, with or without its directories.

        Only a complete path selects an object in ``/RAW``, which Rivet has not yet scaled.
        """
        if key in self._header_by_key or (path := f"/{key.lstrip('/')}") in self._header_by_key:
            return key if key in self._header_by_key else path
        public_keys = [
            item for item in self._header_by_key if not re.match(r"/RAW/|/TMP/|.*/_", item)
        ]
        nominal_keys = [item for item in public_keys if not _WEIGHT_PATTERN.fullmatch(item)]
        matches = [item for item in public_keys if item.endswith(path)] if key else nominal_keys
        if len(matches) == 1:
            return matches[0]
        if len(matches) > 1:
            raise InputError(
                f"{self._path!r} has {len(matches)} objects{f' named {key!r}' if key else ''}. "
                f"Name one, as in {f'{self._path}:{matches[0]}'!r}."
            )
        check_choice(f"object in {self._path}:", key, nominal_keys)
        raise AssertionError("unreachable")

    def list_weights(self, key: str) -> list[str]:
        """Return the names of the weight variations of the object `key`."""
        prefix = f"{key}["
        return [item[len(prefix) : -1] for item in self._header_by_key if item.startswith(prefix)]

    def read_table(self, key: str) -> Table:
        """Parse the object with the complete path `key`."""
        header, name = self._header_by_key[key], f"{self._path}:{key}"
        end = self._content.find(b"END YODA_", header.end())
        body = self._content[header.end() : end].decode(errors="replace")
        if end < 0 or "BEGIN YODA_" in body:
            raise InputError(f"{name} has no line 'END YODA_': the file is truncated.")
        type_name = header[1].decode(errors="replace").upper()
        match = _TYPE_PATTERN.fullmatch(type_name)
        if not match or type_name == "SCATTER1D":
            raise InputError(
                f"{name} is a {type_name}, not a binned spectrum. Name a histogram, an estimate "
                "or a scatter with bins."
            )
        axis_types = match[3].split(",") if match[3] else ["D"] * int(match[2])
        try:
            if match[1] == "SCATTER":
                return _parse_scatter(body, len(axis_types) - 1)
            if match[1] == "HISTO" and "Edges(A1)" not in body:
                return _parse_yoda1_histogram(body, len(axis_types))
            return _parse_grid(body, axis_types, is_histogram=match[1] == "HISTO")
        except (ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
            raise InputError(f"{name} is not a valid {type_name}: {error}") from error


def _split_rows(body: str) -> list[list[str]]:
    """Return the cells of each row of numbers, which follow the annotations."""
    lines = map(str.strip, re.split(r"(?m)^---[ \t\r]*$", body, maxsplit=1)[-1].splitlines())
    rows = [line.split() for line in lines if _ROW_PATTERN.match(f"{line} ")]
    if not rows:
        raise ValueError("it has no bins.")
    return rows


def _parse_numbers(rows: Sequence[Sequence[str]], column_count: int) -> Array:
    """Return the first `column_count` columns, as [column, row]. A missing error is 0."""
    if min(map(len, rows)) < column_count:
        raise ValueError(f"a row has fewer than {column_count} columns.")
    cells = [[0 if cell == MISSING_ERROR else cell for cell in row[:column_count]] for row in rows]
    return np.array(cells, dtype=float).T


def _parse_field(body: str, name: str) -> Any:
    """Return the YAML value of the line ``name: value``, with strings as its scalars, or None."""
    match = re.search(rf"(?m)^{re.escape(name)} ?[:=](.*(?:\n[ \t]+.*)*)", body)
    return match and _load_yaml(match[1].strip())


@lru_cache(maxsize=8)  # each weight variation repeats the edges
def _load_yaml(text: str) -> Any:
    return yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))


def _parse_scatter(body: str, axis_count: int) -> Table:
    """Each axis, and then the value, has three columns: the center and its two errors."""
    *axes, (values, down, up) = _parse_numbers(_split_rows(body), 3 * axis_count + 3).reshape(
        axis_count + 1, 3, -1
    )
    coordinates = tuple(Coordinate(x - abs(low), x + abs(high)) for x, low, high in axes)
    shifts: dict[str, Array] = {"": np.array([abs(up), -abs(down)])}
    for row, sources in (_parse_field(body, "ErrorBreakdown") or {}).items():
        for label, errors in (sources or {}).items():
            if label:
                rows = shifts.setdefault(label, np.zeros((2, values.size)))
                rows[:, int(row)] = float(errors["up"]), float(errors["dn"])
    return Table(TableRows(coordinates, np.ones(values.size, dtype=bool)), values, shifts, None)


def _parse_yoda1_histogram(body: str, axis_count: int) -> Table:
    """Each row has the limits on every axis, and then the sums of weights and of their squares."""
    rows = _split_rows(body)
    bins = [row for row in rows if row[0] not in ("Underflow", "Overflow")]
    columns = _parse_numbers(bins, 2 * axis_count + 2)
    flow_limits = {"Underflow": (-np.inf, columns[0].min()), "Overflow": (columns[1].max(), np.inf)}
    for row in rows if axis_count == 1 else ():
        if row[0] in flow_limits:
            columns = np.column_stack([columns, [*flow_limits[row[0]], *map(float, row[2:4])]])
    coordinates = tuple(Coordinate(*limits) for limits in columns[:-2].reshape(axis_count, 2, -1))
    table_rows = TableRows(coordinates, np.arange(columns.shape[1]) < len(bins))
    return Table.from_sums(table_rows, columns[-2], columns[-1], is_density=False)


def _parse_grid(body: str, axis_types: Sequence[str], *, is_histogram: bool) -> Table:
    """Parse a histogram or an estimate of YODA 2."""
    rows, cells = _parse_grid_rows(body, axis_types), _split_rows(body)
    if len(cells) != rows.is_in_range.size:
        raise ValueError(f"it has {len(cells)} rows for {rows.is_in_range.size} bins.")
    labels = [] if is_histogram else _parse_field(body, "ErrorLabels") or []
    if not (is_histogram or labels) and min(map(len, cells)) >= 3:
        labels = [""]
    values, *columns = _parse_numbers(cells, 2 if is_histogram else 1 + 2 * len(labels))
    values[list(map(int, _parse_field(body, "MaskedBins") or []))] = np.nan
    if is_histogram:
        return Table.from_sums(rows, values, columns[0], is_density=False)
    values[~rows.is_in_range & (values == 0)] = np.nan  # divided by an infinite width
    errors = zip(labels, columns[::2], columns[1::2], strict=True)
    return Table(rows, values, {label: np.array([up, down]) for label, down, up in errors}, None)


def _parse_grid_rows(body: str, axis_types: Sequence[str]) -> TableRows:
    """Return the bins with the first axis fastest.

    A continuous axis has an underflow and an overflow, and a discrete one starts with one bin for
    all other values.
    """
    axes = []
    for number, axis_type in enumerate(axis_types, 1):
        if not isinstance(edges := _parse_field(body, f"Edges(A{number})"), list):
            raise ValueError(f"it has no list Edges(A{number}).")
        if axis_type == "D":
            cell_edges = np.array([-np.inf, *edges, np.inf], dtype=float)
            axes.append(Coordinate(cell_edges[:-1], cell_edges[1:]))
        else:
            axes.append(Coordinate.from_labels(["", *edges]))
    shape = [axis.lower.size for axis in axes]
    indices = np.indices(shape).reshape(len(shape), -1, order="F")
    is_in_range: BoolArray = (indices > 0).all(0)
    coordinates = []
    for axis, cells in zip(axes, indices, strict=True):
        is_in_range &= bool(axis.labels) | (cells < axis.lower.size - 1)
        labels = tuple(axis.labels[cell] for cell in cells) if axis.labels else ()
        coordinates.append(Coordinate(axis.lower[cells], axis.upper[cells], labels))
    return TableRows(tuple(coordinates), is_in_range)
