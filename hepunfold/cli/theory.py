"""Read the predictions of a configuration, and fit its templates."""

from collections.abc import Callable
from typing import Any

import numpy as np

import hepunfold as hu
from hepunfold.binning import Binning
from hepunfold.cli.builders import build_histogram
from hepunfold.cli.input_schema import StoredHistogramConfig
from hepunfold.cli.schema import AnalysisConfig
from hepunfold.cli.theory_schema import (
    NORMALIZATION_PARAMETER,
    FitConfig,
    PredictionConfig,
    SpectrumConfig,
    TheoryConfig,
)
from hepunfold.inputs import read_bins
from hepunfold.inputs.predictions import Prediction
from hepunfold.linalg import safe_divide
from hepunfold.outputs.store import is_saved_object
from hepunfold.problem import Dataset, Problem
from hepunfold.result import Estimate, get_estimate, replace_estimate
from hepunfold.result.predictions import convert_to_contents
from hepunfold.result.result import check_comparable, convert_prediction
from hepunfold.typing import Array

# The default start within the range of the templates. At its center, a coupling that enters
# quadratically has no derivative.
START_FRACTION = 0.55
SOURCE_PREFIX = "prediction: "  # distinguishes its sources from those of the data

# An array holds counts in the flat truth bins, which are still to be transformed like the result.
type ReadPrediction = Array | Prediction | hu.Result


def read_predictions(config: AnalysisConfig, problem: Problem) -> dict[str, ReadPrediction]:
    """Read each prediction, by its label."""
    luminosity = config.result.luminosity.value if config.result.luminosity else 1.0
    return {
        label: _read_prediction(item, problem, luminosity, f"prediction {label}")
        for label, item in config.predictions.items()
    }


def check_prediction_bins(predictions: dict[str, ReadPrediction], placeholder: hu.Result) -> None:
    """Raise an `InputError` if a prediction cannot be assigned to the bins of the final result."""
    for label, prediction in predictions.items():
        if isinstance(prediction, hu.Result):
            check_comparable(f"The prediction {label}", prediction, placeholder)
        elif isinstance(prediction, Prediction):
            row_map = prediction.rows.map_to_bins(placeholder.binning, prediction.name)
            if not row_map.is_covered.any():  # which of the bins are measured is not yet known
                convert_to_contents(prediction, placeholder.binning)


def convert_to_operand(prediction: Prediction | hu.Result, result: hu.Result) -> hu.Result:
    """Return a prediction for `result` as a `Result`, from which other results can be derived.

    Variations of one name and size are then correlated between the measurements.
    """
    converted = convert_prediction(result, prediction)
    if converted.mismatch:
        raise hu.InputError(converted.mismatch)
    covariances = {} if converted.independent_cov is None else {"data": converted.independent_cov}
    # The source without effect lets an exact prediction be combined with an uncertain one.
    shifts = {SOURCE_PREFIX: np.zeros((1, result.binning.size))} | {
        f"{SOURCE_PREFIX}{name} of {len(factor)}": factor * np.sqrt(len(factor))
        for name, factor in converted.factors.items()
    }
    values = np.where(np.isnan(result.values.ravel()), 0, converted.values)
    return replace_estimate(result, Estimate(values, covariances, shifts))


def convert_from_operand(derived: hu.Result) -> Prediction | hu.Result:
    """Return the prediction that was derived from operands, without the data's added sources."""
    estimate = get_estimate(derived)
    sources = [
        name for name in estimate.sources if name == "data" or name.startswith(SOURCE_PREFIX)
    ]
    if not any(estimate.compute_variances(source).any() for source in sources):
        return replace_estimate(derived, Estimate(estimate.values))
    cov = estimate.sum_covariances(sources)
    return hu.read_prediction(derived.values, cov=cov, density=derived.is_density)


def _read_prediction(
    config: PredictionConfig, problem: Problem, luminosity: float, role: str
) -> ReadPrediction:
    if config is None:
        return problem.simulated_truth
    if isinstance(config, TheoryConfig):
        prediction = _read_theory(config)
        if prediction.is_tabulated or config.density is not None:
            return prediction
        return _read_theory(config, density=False, scale=config.scale / luminosity)
    is_saved = isinstance(config, StoredHistogramConfig) and is_saved_object(config.histogram)
    if is_saved and isinstance(saved_object := hu.load(config.histogram), hu.Result):  # type: ignore[union-attr]
        if config.model_fields_set != {"histogram"}:
            raise hu.InputError(f"The {role} is a saved result. Give only its path.")
        return saved_object
    return read_truth_counts(config, problem.truth_binning, role)[0]


def _read_theory(config: TheoryConfig, **overrides: Any) -> Prediction:
    options = config.model_dump(exclude={"histogram"}, exclude_none=True) | overrides
    paths = config.histogram
    return hu.read_prediction(paths if paths[1:] else paths[0], **options)


def read_truth_counts(config: SpectrumConfig, binning: Binning, role: str) -> tuple[Array, Array]:
    """Return the counts in the flat truth bins, and their variances."""
    if not isinstance(config, TheoryConfig):
        return read_bins(build_histogram(config, binning, role), binning, role, "truth")
    prediction = _read_theory(config, **{} if config.envelope else {"envelope": []})
    if prediction.is_density is None and prediction.is_tabulated:
        raise hu.InputError(
            f"The {role} may be divided by its bin widths. Specify density: true or false, and "
            "the luminosity as its scale."
        )
    converted = convert_to_contents(prediction, binning)
    cov = converted.cov
    return converted.values, np.zeros(binning.size) if cov is None else cov.diagonal()


def prepare_fit(config: FitConfig, unfolder: hu.Unfolder) -> Callable[[Dataset], hu.ParameterFit]:
    """Read and validate the templates, and return the function that fits them to a dataset."""
    from hepunfold.parameter_fit.templates import TemplateInterpolation

    binning, names, points = (
        unfolder.problem.truth_binning,
        config.parameters,
        np.array(config.points),
    )
    interpolation = TemplateInterpolation(names, points, config.degree)
    counts, variances = np.stack(
        [
            read_truth_counts(item, binning, f"template {key}")
            for key, item in config.templates.items()
        ],
        axis=1,
    )

    def compute_weights(parameters: dict[str, float]) -> Array:
        weights = interpolation.compute_weights(np.array([parameters[name] for name in names]))
        return (
            weights * parameters[NORMALIZATION_PARAMETER] if config.free_normalization else weights
        )

    def interpolate_counts(**parameters: float) -> Array:
        return (compute_weights(parameters) @ counts).reshape(binning.shape)

    def interpolate_variances(**parameters: float) -> Array:
        return compute_weights(parameters) ** 2 @ variances

    ranges = {name: (min(row), max(row)) for name, row in zip(names, points.T, strict=True)}
    limits, fractions = ranges | config.limits, [1 - START_FRACTION, START_FRACTION]
    start = {name: float(np.clip(ranges[name], *limits[name]) @ fractions) for name in names}
    start |= config.start

    def fit_dataset(data: Dataset) -> hu.ParameterFit:
        initial_values = start
        if config.free_normalization and NORMALIZATION_PARAMETER not in start:
            truth = compute_weights(start | {NORMALIZATION_PARAMETER: 1.0}) @ counts
            initial_values = start | {
                NORMALIZATION_PARAMETER: _estimate_scale(unfolder.problem, data, truth)
            }
        return hu.fit_parameters(
            interpolate_counts,
            initial_values,
            unfolder,
            data,
            limits=limits,
            fixed=config.fixed,
            model_cov=interpolate_variances if config.template_statistics else None,
        )

    return fit_dataset


def _estimate_scale(problem: Problem, data: Dataset, truth: Array) -> float:
    """Return the factor on `truth` for which it folds to the total of the signal."""
    bin_mask = problem.measured_bin_mask
    signal = problem.subtract_background(data.values)[bin_mask].sum()
    min_signal = np.sqrt(data.variances[bin_mask].sum())
    return float(safe_divide(max(signal, min_signal), problem.fold(truth)[bin_mask].sum())) or 1.0
