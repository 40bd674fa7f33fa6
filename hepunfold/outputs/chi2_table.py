"""The table of the chi-square between a result and each prediction."""

from collections.abc import Mapping

from hepunfold.errors import InputError
from hepunfold.inputs.predictions import PredictionLike
from hepunfold.result import Chi2, Result
from hepunfold.result.chi2 import MIN_PRINTED_P_VALUE
from hepunfold.result.result import compute_result_chi2, convert_prediction
from hepunfold.table import Table

MAX_BIN_COUNT = 2000  # one chi-square then takes about two seconds
HEADERS = "prediction", "chi2 / ndf", "p-value"
EXACT_HEADERS = "chi2 if exact", "p-value if exact"

type Predictions = PredictionLike | Result | Mapping[str, PredictionLike | Result | None] | None


def build_chi2_table(result: Result, predictions: Predictions) -> Table | None:
    """Return the table, or None if there is no prediction or `result` has no uncertainties."""
    by_label = predictions if isinstance(predictions, Mapping) else {"Prediction": predictions}
    given = {str(label): item for label, item in by_label.items() if item is not None}
    if not (given and result.uncertainties) or result.binning.size > MAX_BIN_COUNT:
        return None
    rows, notes, has_uncertainties = [], [], False
    for label, prediction in given.items():
        try:
            chi2, exact_chi2 = _compare_prediction(result, prediction, label)
        except InputError as error:
            notes.append(f"{label} has no chi-square. {error}")
            rows.append([label, *"----"])
            continue
        has_uncertainties |= chi2 is not exact_chi2
        rows.append([label, *_format_cells(chi2), *_format_cells(exact_chi2)])
    if has_uncertainties:
        notes.insert(0, "The columns 'if exact' omit the uncertainties of the prediction.")
    headers = HEADERS + EXACT_HEADERS * has_uncertainties
    columns = {header: [row[index] for row in rows] for index, header in enumerate(headers)}
    return Table("Comparison with predictions", columns, tuple(notes))


def _compare_prediction(
    result: Result, prediction: PredictionLike | Result, label: str
) -> tuple[Chi2, Chi2]:
    """Return the chi-square with and without the uncertainties of `prediction`."""
    converted = convert_prediction(result, prediction, label=label)
    exact_chi2 = compute_result_chi2(result, converted._replace(independent_cov=None, factors={}))
    if isinstance(prediction, Result) and prediction.uncertainties:
        return result.chi2(prediction), exact_chi2
    if converted.errors is None:
        return exact_chi2, exact_chi2
    return compute_result_chi2(result, converted), exact_chi2


def _format_cells(chi2: Chi2) -> tuple[str, str]:
    is_negligible = chi2.p_value < MIN_PRINTED_P_VALUE
    p_text = f"< {MIN_PRINTED_P_VALUE:g}" if is_negligible else f"{chi2.p_value:.2g}"
    return f"{chi2:.1f} / {chi2.ndf:g}", p_text
