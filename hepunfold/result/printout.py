"""The tables of a printed result: values, sources of uncertainty with their pulls, and rates."""

from collections.abc import Mapping

import numpy as np

from hepunfold.binning import Binning
from hepunfold.result.estimate import Estimate
from hepunfold.table import Table, format_with_error
from hepunfold.typing import Array

_LABEL_BY_SOURCE = {
    "data": "data statistics",
    "response": "response statistics",
    "background": "background statistics",
    "regularization": "regularization bias",
    "shape": "shape inside bins",
    "unsimulated": "unsimulated bins",
    "non_closure": "non-closure",
    "prior_dependence": "prior dependence",
}
_PULL_NOTE = (
    "Pull and constraint are the fitted shift and its error, in units of the uncertainty before "
    "the fit."
)


def format_bin_columns(binning: Binning, values: Array, errors: Array) -> dict[str, list[str]]:
    """Return the label, value and error of each flat bin, rounded to two digits of the error."""
    value_cells, error_cells = zip(
        *map(format_with_error, values, errors, strict=True), strict=True
    )
    labels = list(map(binning.describe, range(binning.size)))
    return {"bin": labels, "value": list(value_cells), "error": list(error_cells)}


def build_source_tables(estimate: Estimate, group_of: Mapping[str, str]) -> list[Table]:
    """Return the tables of the sources of uncertainty and of the free rates, if there are any."""
    tables = []
    if estimate.sources and estimate.values.any():
        tables.append(_build_uncertainty_table(estimate, group_of))
    if rates := estimate.rates:
        values, errors = zip(*(format_with_error(*rate) for rate in rates.values()), strict=True)
        columns = {"background": list(rates), "fitted / nominal": values, "error": errors}
        tables.append(Table("Free rates", columns))
    return tables


def _build_uncertainty_table(estimate: Estimate, group_of: Mapping[str, str]) -> Table:
    """Tabulate the relative error and the pull of each source, by decreasing median error."""
    is_filled = estimate.values != 0
    percent_errors = {
        source: 100
        * np.sqrt(estimate.compute_variances(source)[is_filled])
        / np.abs(estimate.values[is_filled])
        for source in estimate.sources
    }
    medians = {source: np.median(errors) for source, errors in percent_errors.items()}
    sources = sorted(medians, key=lambda source: -medians[source])
    # An exact response, for example, contributes nothing.
    sources = [name for name in sources if percent_errors[name].any() or name in estimate.shifts]

    columns = {"source": [_LABEL_BY_SOURCE.get(source, source) for source in sources]}
    if group_of:
        columns["group"] = [group_of.get(source, "") for source in sources]
    columns["median [%]"] = [_format_percent(medians[source]) for source in sources]
    columns["maximum [%]"] = [_format_percent(percent_errors[name].max()) for name in sources]
    if not estimate.pulls:
        return Table("Sources of uncertainty", columns)
    cells = [_format_pull(estimate, source) for source in sources]
    columns["pull"], columns["constraint"] = map(list, zip(*cells, strict=True))
    return Table("Sources of uncertainty", columns, (_PULL_NOTE,))


def _format_percent(percent: float) -> str:
    """Format with two significant digits, and at most three decimals."""
    rounded = round(float(f"{percent:.2g}"), 3)
    return format_with_error(rounded, rounded)[1] if rounded >= 0.01 else f"{rounded:g}"


def _format_pull(estimate: Estimate, source: str) -> tuple[str, str]:
    if source in estimate.diagnostics.get("unfitted", ()):
        return "not fitted", ""
    if source not in estimate.pulls:
        return "", ""
    pull, constraint = estimate.pulls[source]
    pull_text, constraint_text = format_with_error(pull, min(constraint, 0.99))
    sign = "+" if float(pull_text) > 0 else ""
    return sign + pull_text, constraint_text if constraint < 0.99 else f"{constraint:.2f}"
