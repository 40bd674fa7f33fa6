"""The plot of an unfolded spectrum with predictions and their ratios to it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hepunfold.errors import warn
from hepunfold.inputs.predictions import PredictionLike
from hepunfold.plot.axis_layout import build_result_layouts
from hepunfold.plot.figure import AxesLike, Drawn, list_user_axes
from hepunfold.plot.series import Panel, Series, draw_panels
from hepunfold.result import Result
from hepunfold.result.error_bars import compute_interval_errors, compute_source_errors
from hepunfold.result.result import check_comparable, convert_prediction
from hepunfold.result.titles import format_quantity

# A statistical uncertainty above this fraction of the total is indistinguishable from it.
MAX_STATISTICAL_FRACTION = 0.98
MAX_RATIO_HALF_RANGE = 1.05  # the ratio panel spans at most slightly more than 0 to 2

type Prediction = PredictionLike | Result


def spectrum(
    result: Result,
    predictions: Prediction | Mapping[str, Prediction | None] | None = None,
    *,
    ax: AxesLike | None = None,
    label: str | None = None,
    ylabel: str | None = None,
    log: bool | None = None,
    ratio_label: str | None = "Ratio to data",
) -> Drawn:
    """Draw a result with its uncertainty bands, predictions, and their ratios to the result.

    The band is the one-sigma interval. The error bars are the statistical uncertainty of the data.

    Parameters
    ----------
    result
        Several dimensions are drawn in slices along the last axis, which share their y scale.
        Each part of a joined result has its own panels and scale.
    predictions
        ``{label: prediction}``, or one prediction, as for `Result.chi2`. The uncertainties of a
        file or of `read_prediction` are drawn as a band, and those of a `Result` as error bars.
    ax
        None for a new figure, an empty figure, a single axes, or axes for each slice.
    label
        The legend entry of the result. The default is "Data".
    ylabel
        The title of the y axis. By default, it names the quantity of the result.
    log
        Whether the y scale is logarithmic. By default, it is for a steep spectrum.
    ratio_label
        The y title of the ratio panel; None omits that panel.
    """
    values, bands = result.values.ravel(), _build_uncertainty_bands(result)
    error_bars = bands[-1].errors if bands else None
    points = Series(label or "Data", values, error_bars, "points", "black")
    if not isinstance(predictions, Mapping):
        predictions = {"Prediction": predictions}
    prediction_series = [
        _build_prediction_series(str(name), prediction, result)
        for name, prediction in predictions.items()
        if prediction is not None
    ]
    ratio_panel = None
    if ratio_label and (bands or prediction_series):
        ratios = [series.divide_by(values) for series in (*bands, *prediction_series)]
        ratio_panel = Panel(ratios, ratio_label, 1.0, MAX_RATIO_HALF_RANGE)
    layouts = [
        replace(layout, ylabel=ylabel or format_quantity(part))
        if (part := result.parts.get(layout.name)) is not None
        else layout
        for layout in build_result_layouts(result, len(list_user_axes(ax)))
    ]
    series = [points, *prediction_series, *bands[:1]]
    main_panel = Panel(series, ylabel or format_quantity(result), log=log)
    return draw_panels(layouts, main_panel, ratio_panel, ax)


def _build_uncertainty_bands(result: Result) -> list[Series]:
    """Return the total band, if any, followed by the statistical one if that is narrower."""
    if not result.uncertainties:
        return []
    values = result.values.ravel()
    bands = [Series("Total uncertainty", values, compute_interval_errors(result), "band", "0.85")]
    data_errors = compute_source_errors(result).get("data")
    if data_errors is not None and np.any(
        data_errors < MAX_STATISTICAL_FRACTION * result.errors.ravel()
    ):
        bands.append(Series("Statistical uncertainty", values, data_errors, "band", "0.68"))
    return bands


def _build_prediction_series(
    name: str, prediction: PredictionLike | Result, result: Result
) -> Series:
    if isinstance(prediction, Result):
        check_comparable(f"Prediction {name!r}", prediction, result)
        if not prediction.uncertainties:
            return Series(name, prediction.values.ravel())
        errors = compute_interval_errors(prediction)
        return Series(name, prediction.values.ravel(), errors, "points")
    converted = convert_prediction(result, prediction, label=name)
    if converted.mismatch:
        warn(converted.mismatch)
    return Series(name, converted.values, converted.errors)
