"""Write a result as a CSV or JSON file, at full precision."""

import csv
import json
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from pydantic_core import to_json

from hepunfold.outputs.atomic_write import atomic_write
from hepunfold.outputs.conversion import (
    UTF8_OPTIONS,
    StudiesLike,
    get_axis_columns,
    label_studies,
    to_json_value,
    validate_result,
)
from hepunfold.outputs.metadata import build_result_metadata
from hepunfold.outputs.root_histograms import has_writable_covariance
from hepunfold.progress import report_progress, track_progress
from hepunfold.result import Result
from hepunfold.result.error_bars import (
    compute_signed_shifts,
    compute_source_errors,
    list_shift_sources,
)
from hepunfold.result.result import get_estimate
from hepunfold.result.units import describe_quantity
from hepunfold.typing import Array, FilePath

FORMULA_PREFIXES = "=", "+", "-", "@"  # a spreadsheet evaluates a cell that starts with one


def write_csv(result: Result, path: FilePath) -> None:
    """Write one row per bin, with its edges, value, error, interval and each source's error.

    Rows are in the order of ``result.values.ravel()``, and an unmeasured bin has empty cells. In
    the first row, the column ``provenance`` contains the settings and versions as JSON.

    Parameters
    ----------
    result
        The result to write.
    path
        The output file, which is replaced atomically.
    """
    binning = validate_result(result).binning
    # Not a dict, as two axes can have the same name.
    columns: list[tuple[str, Sequence[object]]] = [("bin", range(binning.size))]
    for axis_index, axis in enumerate(binning.axes):
        axis_name = axis.name or axis.label or f"axis{axis_index}"
        for key, cells in get_axis_columns(binning, axis_index).items():
            columns.append((axis_name if key == "value" else f"{axis_name}_{key}", cells))
    number_columns = _build_value_columns(result) | {
        f"error_{source}": errors for source, errors in compute_source_errors(result).items()
    }
    header = [*(name for name, _ in columns), *number_columns, "provenance"]
    bin_rows = zip(*(map(_escape_csv_formula, cells) for _, cells in columns), strict=True)
    # Thousands of sources give millions of numbers, so they are converted one row at a time.
    number_rows = track_progress(np.column_stack(list(number_columns.values())), "Writing CSV")
    metadata = json.dumps(build_result_metadata(result), ensure_ascii=False)
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("w", newline="", **UTF8_OPTIONS) as stream,
    ):
        writer = csv.writer(stream)
        writer.writerow(map(_escape_csv_formula, header))
        for index, (bin_cells, numbers) in enumerate(zip(bin_rows, number_rows, strict=True)):
            writer.writerow([*bin_cells, *to_json_value(numbers), None if index else metadata])


@report_progress("Writing JSON")
def write_json(result: Result, path: FilePath, *, studies: StudiesLike = ()) -> None:
    """Write the bins, values, covariance, sources, diagnostics, studies, settings and versions.

    Lists are in the order of ``result.values.ravel()``. NaN and infinity, as in an unmeasured bin,
    are written as null, and so is the covariance of more than 2,000 bins.

    Parameters
    ----------
    result
        The result to write.
    path
        The output file, which is replaced atomically.
    studies
        One or several results of `hepunfold.studies`, in a list or by label.
    """
    binning = validate_result(result).binning
    document = {
        "quantity": describe_quantity(result),
        "shape": binning.shape,
        "axes": [
            {"name": axis.name, "label": axis.label} | get_axis_columns(binning, axis_index)
            for axis_index, axis in enumerate(binning.axes)
        ],
        **_build_value_columns(result),
        "covariance": result.cov if has_writable_covariance(result) else None,
        "uncertainties": compute_source_errors(result),
        "shifts": {
            source: compute_signed_shifts(result, source) for source in list_shift_sources(result)
        },
        "groups": result.group_of,
        "pulls": result.pulls,
        "rates": result.rates,
        "diagnostics": result.diagnostics,
        "studies": {
            label: {
                "verdict": study.verdict,
                "summary": study.summary,
                "table": study.table.columns,
            }
            for label, study in label_studies(studies).items()
        },
    }
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as stream:
        stream.writelines(_serialize_json(document | build_result_metadata(result)))
        stream.write(b"\n")


def _serialize_json(value: object) -> Iterator[bytes]:
    """Yield `value` as JSON, so that only one array at a time becomes Python floats."""
    if not isinstance(value, Mapping):
        # pydantic formats the floats of a covariance ten times faster than the json module.
        yield to_json(to_json_value(value))
        return
    yield b"{"
    for index, (key, item) in enumerate(value.items()):
        yield (b"," if index else b"") + to_json(to_json_value(str(key))) + b":"
        yield from _serialize_json(item)
    yield b"}"


def _build_value_columns(result: Result) -> dict[str, Array]:
    columns = {"value": result.values, "error": result.errors}
    if result.uncertainties and not get_estimate(result).has_deferred_interval:
        columns["lower"], columns["upper"] = result.interval()
    return {name: array.ravel() for name, array in columns.items()}


def _escape_csv_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell
