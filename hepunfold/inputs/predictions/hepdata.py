"""Read values with their errors, or a covariance, from a data table in HEPData's YAML format."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from hepunfold.errors import InputError
from hepunfold.inputs.predictions.prediction import Table
from hepunfold.inputs.predictions.rows import Coordinate, TableRows, parse_range
from hepunfold.typing import Array, Record

MISSING_VALUES = "", "-", "~", "null"
MAX_LISTED_COLUMNS = 12  # keeps an error message short


class HepdataFile:
    """One data table. Its columns are the dependent variables."""

    def __init__(self, path: str) -> None:
        self._path = path
        with self._convert_errors():
            # Every scalar is a string, as YAML 1.1 would not read 1e-3 as a number.
            loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
            tables = [
                document
                for document in yaml.load_all(Path(path).read_bytes(), loader)
                if isinstance(document, dict) and document.get("dependent_variables")
            ]
        if len(tables) != 1:
            raise InputError(
                f"{path!r} has {len(tables)} HEPData tables with dependent_variables. Pass the "
                "data file of one table, not submission.yaml."
            )
        self._table = tables[0]

    def read_table(self, key: str) -> Table:
        """Return the column that `key` selects: its number from 1, its name or a qualifier."""
        with self._convert_errors():
            entries = self._select_column(key)["values"]
            values = np.array([_parse_number(entry["value"]) for entry in entries])
            coordinates = tuple(
                _parse_coordinate(variable["values"], values.size)
                for variable in self._table["independent_variables"]
            )
            shifts: dict[str, Array] = {}
            for row, entry in enumerate(entries):
                for label, errors in _parse_errors(entry, values[row]):
                    if label not in shifts:
                        shifts[label] = np.zeros((2, values.size))
                    shifts[label][:, row] = errors
        return Table(TableRows(coordinates, np.ones(values.size, dtype=bool)), values, shifts, None)

    def read_covariance(self, key: str) -> Array:
        """Return the matrix of a table with one row for each pair of bins, or one triangle."""
        rows, values, *_ = self.read_table(key)
        assert isinstance(rows, TableRows)
        if len(rows.coordinates) != 2:
            raise InputError(
                f"{self._path!r} has {len(rows.coordinates)} independent variables, but a "
                "covariance has two: the bins of its rows and of its columns."
            )
        if re.search("correl", name := _list_column_names(self._select_column(key))[0], re.I):
            raise InputError(
                f"{self._path!r} holds {name!r}, not a covariance. Multiply the correlations by "
                "the errors of both bins, and pass the array."
            )
        indices = [item.compute_ranks(rows.is_in_range) for item in rows.coordinates]
        size = np.max(indices) + 1
        if values.size not in (size**2, size * (size + 1) // 2):
            raise InputError(
                f"{self._path!r} has {values.size} elements, which are neither a {size} by {size} "
                "matrix nor its triangle."
            )
        cov = np.zeros((size, size))
        cov[*indices[::-1]] = cov[*indices] = np.nan_to_num(values)
        return cov

    def _select_column(self, key: str) -> Record:
        columns = self._table["dependent_variables"]
        if key.isdecimal() and 1 <= int(key) <= len(columns):
            return columns[int(key) - 1]
        matches = [column for column in columns if not key or key in _list_column_names(column)]
        # Columns with equal values differ only in their errors.
        if len({tuple(entry["value"] for entry in item["values"]) for item in matches}) == 1:
            return matches[0]
        descriptions = "; ".join(
            f"{number}: {', '.join(_list_column_names(column))}"
            for number, column in enumerate(columns[:MAX_LISTED_COLUMNS], 1)
        )
        raise InputError(
            f"{self._path!r} has {len(matches)} columns{f' named {key!r}' if key else ''}. Select "
            f"one by its number, name or qualifier, as in {self._path + ':1'!r}. The columns are "
            f"{descriptions}."
        )

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except KeyError as error:
            raise InputError(f"The HEPData table {self._path!r} lacks a key {error}.") from error
        except (
            OSError,
            ValueError,
            TypeError,
            AttributeError,
            RecursionError,
            yaml.YAMLError,
        ) as error:
            raise InputError(f"{self._path!r} is not a valid HEPData table: {error}") from error


def _list_column_names(column: Record) -> list[str]:
    qualifiers = (qualifier["value"] for qualifier in column.get("qualifiers") or ())
    return [column["header"]["name"], *qualifiers]


def _parse_number(cell: str) -> float:
    cell = cell.strip()
    return np.nan if cell in MISSING_VALUES else float(re.sub(r"(?i)\.(?=inf|nan)", "", cell))


def _parse_coordinate(entries: list[Record], row_count: int) -> Coordinate:
    if len(entries) != row_count:
        raise ValueError(f"a variable has {len(entries)} bins for {row_count} values.")
    limits = [
        (_parse_number(entry["low"]), _parse_number(entry["high"]))
        if "low" in entry
        else parse_range(entry["value"])
        for entry in entries
    ]
    has_labels = not any("low" in entry for entry in entries)
    labels = tuple(entry["value"] for entry in entries) if has_labels else ()
    lower, upper = np.sort(limits).T
    return Coordinate(lower, upper, labels)


def _parse_errors(entry: Record, value: float) -> Iterator[tuple[str, tuple[float, float]]]:
    """Yield the label and the signed (up, down) shifts of each error of one value."""

    def parse_shift(cell: Any) -> float:
        factor = abs(value) / 100 if cell.rstrip().endswith("%") else 1
        return float(np.nan_to_num(factor * _parse_number(cell.rstrip("% "))))

    occurrences: Counter[str] = Counter()
    for error in entry.get("errors") or ():
        label = error.get("label", "")
        occurrences[label] += 1
        if occurrences[label] > 1 or (not label and len(entry["errors"]) > 1):
            label = f"{label or 'unlabeled'} {occurrences[label]}"
        if "symerror" in error:
            shift = parse_shift(error["symerror"])
            yield label, (shift, -shift)
        else:
            asymmetric = error["asymerror"]
            yield label, (parse_shift(asymmetric["plus"]), parse_shift(asymmetric["minus"]))
