"""The public `fit_parameters`: build the likelihood of an unfolder, and fit a model with it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hepunfold.covariance import to_matrix
from hepunfold.errors import InputError, warn
from hepunfold.families import combine_shifts
from hepunfold.inputs.predictions import to_prediction
from hepunfold.likelihood.model_builder import build_log_posterior, needs_structured_model
from hepunfold.likelihood.parameters import SOURCE_BY_KIND
from hepunfold.linalg import (
    MATRIX_POWER_RANK_RTOL,
    factorize_semidefinite,
    safe_divide,
    split_covariance,
)
from hepunfold.matrices import multiply_vectors
from hepunfold.methods.initial_estimate import compute_initial_estimate
from hepunfold.methods.offsets import PRIOR_PULL
from hepunfold.parameter_fit.minimum import Minimum
from hepunfold.parameter_fit.result import ParameterFit
from hepunfold.parameter_fit.truth_model import Limits, ModelFunction, TruthModel
from hepunfold.problem import Dataset, Problem, ResolvedSystematic
from hepunfold.problem.dataset_reader import check_data_are_modeled
from hepunfold.problem.free_rates import FreeRate, RateParameterization
from hepunfold.problem.shape_correction import ShapeCorrection
from hepunfold.problem.total_variance import split_total_variance
from hepunfold.problem.variation_noise import select_fitted_systematics
from hepunfold.problem.varied_signal import VariedSignal
from hepunfold.progress import report_progress
from hepunfold.result import Chi2
from hepunfold.result.predictions import convert_to_contents
from hepunfold.shape.inference import CorrectionMode
from hepunfold.statistics import compute_event_weights
from hepunfold.typing import Array, DataLike, HistogramLike
from hepunfold.unfolder import DEFAULT_MAX_UNEXPECTED, Unfolder

MODEL_SOURCE = "model"
MAX_EXPECTATION_RATIO = 2  # of a bin's expectation to its data, in a normalization uncertainty


@report_progress("Fitting the parameters")
def fit_parameters(
    model: ModelFunction,
    start: Mapping[str, float],
    unfolder: Unfolder,
    data: DataLike | Dataset,
    *,
    cov: DataLike | None = None,
    limits: Limits | None = None,
    fixed: str | Iterable[str] = (),
    model_cov: HistogramLike | Callable[..., HistogramLike] | None = None,
) -> ParameterFit:
    """Fit a model of the truth spectrum to the data by forward folding, with iminuit.

    The likelihood is that of ``method="profile"``, with ``model(**parameters)`` in place of the
    free truth bins. Nothing is unfolded, so neither the method nor its regularization matters.

    Parameters
    ----------
    model
        A smooth function of the parameters, by keyword. It returns the expected truth counts, as
        an array or as a histogram on the truth bins or on finer ones.
    start
        The initial value of each parameter.
    unfolder
        Gives the responses, backgrounds, free rates and systematics. The shape inside the truth
        bins is corrected unless it has ``shape_correction=False`` or ``roounfold_bins=True``.
    data, cov
        As for `Unfolder.unfold`.
    limits
        ``{name: (lower, upper)}``, with None for no limit.
    fixed
        The names of the parameters that keep their initial values.
    model_cov
        The covariance or the variances of the model's truth bins, or a function of the parameters
        that returns them. They are propagated as the source ``"model"``.

    Raises
    ------
    FitError
        If there is no valid minimum, or the data do not determine a parameter.

    Examples
    --------
    >>> import hepunfold as hu
    >>> unfolder = hu.Unfolder(hu.Response.from_matrix([[0.6, 0.2], [0.2, 0.6]]), "ibu")
    >>> fit = fit_parameters(lambda count: [count, count], {"count": 100}, unfolder, [790, 810])
    >>> round(fit.values["count"]), round(fit.errors["count"])
    (1000, 25)
    """
    if not isinstance(unfolder, Unfolder):
        raise InputError(f"unfolder must be a hu.Unfolder, not a {type(unfolder).__name__}.")
    dataset, problem = unfolder.read(data, cov), unfolder.problem
    max_unexpected = unfolder.options.get("max_unexpected", DEFAULT_MAX_UNEXPECTED)
    check_data_are_modeled(dataset, problem, max_unexpected)
    truth_model = TruthModel.from_arguments(
        model, start, limits or {}, fixed, problem.truth_binning, problem.truth_bin_mask
    )
    fit = _fit_dataset(_select_likelihood_unfolder(unfolder), dataset, truth_model)
    minimum = fit.minimum.correct_simulation_skew()
    if limited_names := _list_limited_parameters(minimum):
        warn(f"The fit ends within an error of the limits of {limited_names}. Use fit.interval().")
    if callable(model_cov):
        model_cov = model_cov(**truth_model.name_values(minimum.values))
    return _build_result(fit._replace(minimum=minimum), model_cov)


class _Fit(NamedTuple):
    """A minimum, with the problem that has all systematics and a parameter for each free rate."""

    problem: Problem
    data: Dataset
    minimum: Minimum
    unfitted_systematics: list[ResolvedSystematic]

    @property
    def rates(self) -> Array:
        """The value and the error of each free rate, as [rate, 2]."""
        pulls = self.minimum.systematic_pulls
        items = (item for item in self.problem.systematics if isinstance(item, FreeRate))
        rates = [
            item.step * np.array(pulls[item.name]) + np.array([item.center, 0]) for item in items
        ]
        return np.reshape(rates, (-1, 2))

    @property
    def truth(self) -> Array:
        """The fitted model, with 0 in the truth bins that do not contribute to the data."""
        model = self.minimum.cost.model
        return np.where(model.bin_mask, model.compute_spectrum(self.minimum.values), 0)

    @property
    def expected(self) -> Array:
        """The expected counts in all measured bins."""
        expected = self.problem.background.values.copy()
        expected[self.problem.likelihood_bin_mask] = self.minimum.evaluation.expected
        return expected


def _select_likelihood_unfolder(unfolder: Unfolder) -> Unfolder:
    """Return an unfolder whose `get_problem` has the effective response, unless that is off."""
    if unfolder.options.get("shape_correction") is False or unfolder.options.get("roounfold_bins"):
        return unfolder.replace(shape_correction=False) if unfolder.shape_correction else unfolder
    is_effective = unfolder.estimator.SHAPE_CORRECTION_MODE is CorrectionMode.EFFECTIVE
    if unfolder.shape_correction and is_effective:
        return unfolder
    return unfolder.replace(method="profile", shape_correction=True)


def _fit_dataset(unfolder: Unfolder, data: Dataset, model: TruthModel) -> _Fit:
    """Fit once, and again if the likelihood depends on the fitted spectrum or rates."""
    problem = unfolder.get_problem(data)
    ones = np.ones(len(problem.free_rates))
    fit = _fit_once(RateParameterization(problem, ones, ones), data, model)
    rescaled_data = _rescale_normalization_error(fit)
    if rescaled_data is data and not (problem.free_rates or problem.shape):
        return fit
    if problem.shape:
        problem = replace(problem, shape=_infer_model_shape(unfolder, fit) or problem.shape)
    rates, errors = fit.rates.T
    # A positive center keeps the background's systematics and statistics defined.
    parameterization = RateParameterization(problem, np.maximum(rates, errors), errors)
    return _fit_once(parameterization, rescaled_data, replace(model, start=fit.minimum.values))


def _infer_model_shape(unfolder: Unfolder, fit: _Fit) -> ShapeCorrection | None:
    """Return the correction for the expected data of the fitted model.

    They lack the noise and the systematic distortions of the data, which would inflate the
    uncertainty of the correction.
    """
    values = fit.problem.compute_expected_signal(fit.truth) + fit.problem.background.values
    event_weights = compute_event_weights(fit.data.values, fit.data.variances)
    return unfolder.get_problem(Dataset(values, np.abs(values) * event_weights)).shape


def _fit_once(parameterization: RateParameterization, data: Dataset, model: TruthModel) -> _Fit:
    problem = parameterization.build_problem()
    # The truth bins cannot absorb the noise of a variation, as with a strong regularization.
    fitted_problem = select_fitted_systematics(problem, data, is_regularized=True)
    posterior = build_log_posterior(
        fitted_problem,
        data,
        compute_initial_estimate(problem, data),
        is_structured=needs_structured_model(problem, data),
    )
    fitted_names = {item.name for item in fitted_problem.systematics}
    unfitted = [item for item in problem.systematics if item.name not in fitted_names]
    return _Fit(problem, data, Minimum.from_start(posterior, model), unfitted)


def _rescale_normalization_error(fit: _Fit) -> Dataset:
    """Return the data with the normalization term of their covariance at the expected shape.

    A term that is proportional to the data pulls the total down: see `total_variance`.
    """
    data, bin_mask, expected = fit.data, fit.problem.likelihood_bin_mask, fit.expected
    conditioned, total_shift = split_total_variance(fit.problem, data, bin_mask, has_prior=True)
    if total_shift is None:
        return data
    expected *= safe_divide(data.values[bin_mask].sum(), expected[bin_mask].sum(), 1)
    ratios = safe_divide(expected, data.values, 1).clip(0, MAX_EXPECTATION_RATIO)
    shift = total_shift.values * np.where(bin_mask, ratios, 1)
    return replace(data, cov=conditioned.cov + np.outer(shift, shift))


def _list_limited_parameters(minimum: Minimum) -> list[str]:
    model, is_free = minimum.cost.model, ~minimum.cost.model.is_fixed
    distances = np.abs(model.bounds - minimum.values).min(0)[is_free]
    return np.array(model.names)[is_free][distances < np.sqrt(np.diag(minimum.cov))].tolist()


def _build_result(fit: _Fit, model_cov: HistogramLike | None) -> ParameterFit:
    """Divide the covariance into its sources, and add those that were not fitted."""
    problem, minimum = fit.problem, fit.minimum
    model, parameters = minimum.cost.model, minimum.cost.posterior.parameters
    source_by_parameter = {
        name: item.name for item in problem.systematics for name in item.parameter_names
    }
    factors: dict[str, list[Array]] = {}
    for index, impact in enumerate(minimum.compute_impacts()):
        if parameters.nuisance_precisions[index]:
            source = SOURCE_BY_KIND.get(parameters.kinds[index])
            source = source or source_by_parameter[parameters.names[index]]
            factors.setdefault(source, []).append(impact)
    covariances = {source: np.transpose(rows) @ rows for source, rows in factors.items()}
    covariances = {"data": minimum.cov - sum(covariances.values())} | covariances

    truth = fit.truth
    signal = VariedSignal(problem, truth, problem.subtract_background(fit.data.values))
    residual_factors, offsets = [np.zeros((0, minimum.evaluation.mean.size))], {}
    for item in fit.unfitted_systematics:
        shifts = np.array(
            [signal.compute_residual_shift(side, fit.data) for side in item.variations]
        )
        shifts, scale = shifts[:, problem.likelihood_bin_mask], len(shifts) ** -0.5
        offsets[item.name] = scale * combine_shifts(
            minimum.propagate_residuals(shifts), item.combine
        )
        residual_factors.append(scale * combine_shifts(shifts, item.combine))
    if model_cov is not None:
        if MODEL_SOURCE in source_by_parameter.values():
            raise InputError(f"model_cov adds the source {MODEL_SOURCE!r}. Rename that systematic.")
        residual_factors.append(_fold_model_covariance(minimum, truth, model_cov))
        offsets[MODEL_SOURCE] = minimum.propagate_residuals(residual_factors[-1])
    covariances |= {source: rows.T @ rows for source, rows in offsets.items()}

    selection = np.eye(len(model.names))[~model.is_fixed]
    pulls = minimum.systematic_pulls | {item.name: PRIOR_PULL for item in fit.unfitted_systematics}
    rate_items = [item for item in problem.systematics if isinstance(item, FreeRate)]
    for item in rate_items:
        del pulls[item.name]
    return ParameterFit(
        values=model.name_values(minimum.values),
        uncertainties={key: selection.T @ cov @ selection for key, cov in covariances.items()},
        chi2=Chi2(minimum.compute_deviance(np.concatenate(residual_factors)), minimum.ndf),
        pulls=pulls,
        rates={
            next(iter(item.variations[0].backgrounds)): (value, error)
            for item, (value, error) in zip(rate_items, fit.rates.tolist(), strict=True)
        },
        truth=model.compute_spectrum(minimum.values).reshape(model.binning.shape),
        folded=fit.expected,
        unfitted=tuple(offsets),
        is_shape_corrected=problem.shape is not None,
        _minimum=minimum,
    )


def _fold_model_covariance(minimum: Minimum, truth: Array, model_cov: HistogramLike) -> Array:
    """Return F[component, measured bin], for which F'F is the covariance of the folded model."""
    model, evaluation, folding = (
        minimum.cost.model,
        minimum.evaluation,
        minimum.cost.posterior.model,
    )
    cov = convert_to_contents(to_prediction(truth, model_cov), model.binning).cov
    assert cov is not None
    correlation, errors = split_covariance(to_matrix(cov)[np.ix_(model.bin_mask, model.bin_mask)])
    factor = factorize_semidefinite(correlation, MATRIX_POWER_RANK_RTOL) * errors
    factor = np.pad(factor, [(0, 0), (0, evaluation.yields.size - errors.size)])
    return multiply_vectors(folding.response, factor) * evaluation.signal_factors
