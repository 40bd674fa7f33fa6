"""Validate the arguments that the writers share, and convert values for JSON and YAML."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from hepunfold.binning import Binning
from hepunfold.errors import InputError
from hepunfold.response import Response
from hepunfold.result import Result

if TYPE_CHECKING:
    from hepunfold.studies import Study

type ResponsesLike = Response | Mapping[str, Response | None] | None
type StudiesLike = Study | Iterable[Study] | Mapping[str, Study]

# A title in a ROOT file may contain bytes that are not UTF-8. They are written as "?".
UTF8_OPTIONS: dict[str, Any] = {"encoding": "utf-8", "errors": "replace"}


def validate_result(result: object) -> Result:
    """Return `result`; raise an `InputError` unless it is a `Result`."""
    if not isinstance(result, Result):
        raise InputError(
            f"result must be a Result, as returned by unfold, not a {type(result).__name__}."
        )
    return result


def label_results(results: Result | Mapping[str, Result]) -> dict[str, Result]:
    """Validate `results` and return them by label. A single result has the label ``""``."""
    if isinstance(results, Mapping) and results:
        return {str(label): validate_result(result) for label, result in results.items()}
    return {"": validate_result(results)}


def split_joined_results(results: Mapping[str, Result]) -> dict[str, Result]:
    """Return `results` with each joined one replaced by its parts, under unique labels."""
    split_results: dict[str, Result] = {}
    for label, result in results.items():
        prefix = f"{label}, " if len(results) > 1 else ""
        parts = {prefix + name: part for name, part in result.parts.items()}
        split_results |= split_joined_results(parts) if parts else {label: result}
    return split_results


def label_responses(responses: ResponsesLike) -> dict[str, Response]:
    """Validate `responses` and return them by channel, without the control regions' None."""
    by_channel = responses if isinstance(responses, Mapping) else {"": responses}
    for response in by_channel.values():
        if not isinstance(response, Response | None):
            raise InputError(f"response must be a Response, not a {type(response).__name__}.")
    return {str(name): response for name, response in by_channel.items() if response is not None}


def label_studies(studies: StudiesLike) -> dict[str, Study]:
    """Return `studies` by label. The default label is the title, numbered if it is a duplicate."""
    if isinstance(studies, Mapping):
        return {str(label): study for label, study in studies.items()}
    study_by_label: dict[str, Study] = {}
    for number, study in enumerate(studies if isinstance(studies, Iterable) else [studies], 1):
        label = f"{study.title} ({number})" if study.title in study_by_label else study.title
        study_by_label[label] = study
    return study_by_label


def to_json_value(value: object) -> Any:
    """Convert `value` recursively to strict JSON: valid Unicode, and None for NaN and infinity."""
    if isinstance(value, Mapping):
        return {to_json_value(str(key)): to_json_value(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        is_finite = np.isfinite(value)
        return (value if is_finite.all() else np.where(is_finite, value, np.array(None))).tolist()
    if isinstance(value, np.ndarray | np.generic):
        return to_json_value(value.tolist())
    if isinstance(value, list | tuple | range):
        return list(map(to_json_value, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | None) else str(value).encode(**UTF8_OPTIONS).decode()


def get_axis_columns(binning: Binning, axis_index: int) -> dict[str, list[Any]]:
    """Return the coordinates of every flat bin on one axis.

    The columns are the edges ``low`` and ``high``, or ``value`` for a category axis. An axis with
    bin labels has ``value``, and also the edges unless they only number its bins.
    """
    axis = binning.axes[axis_index]
    lower_edges, upper_edges = binning.bounds(axis_index)
    edge_columns = {"low": lower_edges.tolist(), "high": upper_edges.tolist()}
    if axis.kind != "category" and not axis.is_labeled:
        return edge_columns
    # A merged bin spans several categories.
    index_ranges = np.searchsorted(axis.cell_edges, [lower_edges, upper_edges]).T - 1
    labels = [", ".join(map(axis.format_bins, range(start, stop))) for start, stop in index_ranges]
    return {"value": labels} | ({} if axis.is_bin_numbering(len(axis)) else edge_columns)
