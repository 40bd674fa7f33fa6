"""The components of the expected data and their uncertainty, before or after a fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hepunfold.errors import InputError
from hepunfold.likelihood.background_term import BackgroundTerm
from hepunfold.likelihood.systematic_effects import build_systematic_effects
from hepunfold.linalg import factorize_inverse, safe_divide, to_dense
from hepunfold.methods import get_method_class
from hepunfold.methods.classical import Classical
from hepunfold.problem import Dataset, Problem
from hepunfold.problem.families import expand_families
from hepunfold.problem.free_rates import RateParameterization
from hepunfold.problem.template_fit import estimate_reference_truth
from hepunfold.problem.varied_signal import VariedSignal
from hepunfold.result import Result
from hepunfold.statistics import compute_event_weights
from hepunfold.typing import Array

# A simulation whose yield differs from the data's by more than this factor is taken to have an
# arbitrary normalization, which an unfolding allows.
MAX_YIELD_RATIO = 1.5
MIN_SIGNAL_SIGMAS = 5  # a less significant signal in the data does not define a normalization
MAX_JACOBIAN_SIZE = 10_000_000  # the uncertainty of a larger fit would take many seconds
# Relative to the diagonal of the precision, which is singular with more truth than measured bins.
PRECISION_JITTER = 1e-10


@dataclass(frozen=True, eq=False)
class ExpectedData:
    """The expected counts in the flat measured bins of all channels.

    Attributes
    ----------
    signal, fakes, backgrounds
        The matched signal, the fakes, and each background by name.
    errors
        The standard deviation of `total`, or None if it was not computed.
    signal_scale
        The factor that normalized the simulated signal and fakes to the data.
    """

    signal: Array
    fakes: Array
    backgrounds: Mapping[str, Array]
    errors: Array | None
    signal_scale: float = 1.0

    @property
    def total(self) -> Array:
        """The sum of all components."""
        return sum(self.backgrounds.values(), self.signal + self.fakes)


class _Shifts(NamedTuple):
    """Rows [component, measured bin] whose outer products add up to a covariance."""

    fitted: Array
    unfitted: Array


def predict_before_fit(problem: Problem, data: Dataset, normalize: bool | None) -> ExpectedData:
    """Fold the simulated truth, with nominal systematics and rates.

    The uncertainty adds the systematics and the statistics of the simulation in quadrature. With
    `normalize`, the signal is scaled to the net data; with None, only if it is far from them.
    """
    if not problem.has_simulated_truth:
        raise InputError(
            "The response has no simulated truth spectrum, so it predicts no data before the fit. "
            "Pass result, or create the response with truth=."
        )
    scale = _compute_signal_scale(problem, data, normalize)
    truth = scale * problem.simulated_truth
    problem = expand_families(problem, data, truth)
    signal, signal_with_fakes = problem.fold_matched(truth), problem.compute_expected_signal(truth)
    variances = _compute_simulation_variances(problem, truth)
    variances += np.sum(_compute_shifts(problem, data, truth, set()).unfitted ** 2, axis=0)
    backgrounds = {name: background.values for name, background in problem.backgrounds.items()}
    return ExpectedData(signal, signal_with_fakes - signal, backgrounds, np.sqrt(variances), scale)


def predict_after_fit(problem: Problem, data: Dataset, result: Result) -> ExpectedData:
    """Divide ``result.folded`` into the backgrounds at their fitted parameters, and the signal."""
    total = result.folded
    if total.size != problem.measured_bin_count or set(result.rates) != set(problem.free_rates):
        raise InputError(
            f"result has {total.size} measured bins and the free rates {list(result.rates)}, but "
            f"unfolder has {problem.measured_bin_count} and {list(problem.free_rates)}. Pass the "
            "unfolder that produced the result."
        )
    problem = expand_families(problem, data)
    rate_templates = problem.free_rate_templates
    if problem.free_rates:
        rates, rate_errors = np.transpose([result.rates[name] for name in problem.free_rates])
        problem = RateParameterization(problem, rates, rate_errors).scale_backgrounds()
    truth = estimate_reference_truth(problem, data)
    event_weights = compute_event_weights(data.values, data.variances)
    data_variances = event_weights * np.abs(total)

    backgrounds = _compute_pulled_backgrounds(problem, data, truth, result.pulls)
    if not issubclass(get_method_class(result.method), Classical):
        # At the maximum of the likelihood, a statistical fluctuation is its variance times this.
        gradient = safe_divide(data.values - total, data_variances)
        for name, variances in problem.background_variances.items():
            backgrounds[name] = backgrounds[name] + variances * gradient * (backgrounds[name] > 0)

    matched, signal_with_fakes = problem.fold_matched(truth), problem.compute_expected_signal(truth)
    background_sum = sum(backgrounds.values(), np.zeros(total.size))
    has_signal = problem.measured_bin_mask | (signal_with_fakes > 0) | (background_sum == 0)
    remainder = (total - background_sum) * has_signal
    factors = safe_divide(total - remainder, background_sum, 1)
    signal_fractions = safe_divide(matched, signal_with_fakes, 1).clip(0, 1)
    if problem.fake_model.fitted_fakes.size:  # a result does not hold their fitted yield
        signal_fractions = problem.measured_bin_mask
    signal = remainder * signal_fractions

    fitted_names = result.pulls.keys() - set(result.diagnostics.get("unfitted", ()))
    errors = _compute_fit_errors(
        np.vstack([rate_templates, problem.fake_model.fitted_fakes.T]),
        problem,
        truth,
        _compute_shifts(problem, data, truth, fitted_names),
        np.maximum(data_variances, event_weights**2 * (total <= 0))
        if data.cov is None
        else data.cov,
    )
    backgrounds = {name: factors * values for name, values in backgrounds.items()}
    return ExpectedData(signal, remainder - signal, backgrounds, errors)


def _compute_signal_scale(problem: Problem, data: Dataset, normalize: bool | None) -> float:
    bin_mask = problem.measured_bin_mask
    net_yield = problem.subtract_background(data.values)[bin_mask].sum()
    simulated_yield = problem.compute_expected_signal(problem.simulated_truth)[bin_mask].sum()
    scale = max(float(safe_divide(net_yield, simulated_yield, 1)), 0)
    if normalize is None:
        is_significant = net_yield > MIN_SIGNAL_SIGMAS * np.sqrt(data.variances[bin_mask].sum())
        normalize = is_significant and not 1 / MAX_YIELD_RATIO < scale < MAX_YIELD_RATIO
    return scale if normalize else 1.0


def _compute_simulation_variances(problem: Problem, truth: Array) -> Array:
    return problem.background.variances + problem.compute_fold_variances(truth)


def _compute_shifts(
    problem: Problem, data: Dataset, truth: Array, fitted_names: set[str]
) -> _Shifts:
    """Return the changes of the expected counts that the systematics cause."""
    signal, no_rows = VariedSignal(problem, truth), np.zeros((0, problem.measured_bin_count))
    fitted, unfitted = [no_rows], [no_rows]
    for systematic in problem.systematics:
        rows = np.array(
            [signal.compute_residual_shift(side, data) for side in systematic.variations]
        )
        (fitted if systematic.name in fitted_names else unfitted).append(rows / np.sqrt(len(rows)))
    return _Shifts(np.concatenate(fitted), np.concatenate(unfitted))


def _compute_pulled_backgrounds(
    problem: Problem, data: Dataset, truth: Array, pulls: Mapping[str, tuple[float, float]]
) -> dict[str, Array]:
    """Return each background with the likelihood's factors at the fitted nuisance parameters."""
    backgrounds = {name: item.values.astype(float) for name, item in problem.backgrounds.items()}
    theta = np.array([pulls.get(item.name, (0, 1))[0] for item in problem.systematics])
    if not (backgrounds and theta.any()):
        return backgrounds
    all_bins, no_indices = np.ones(problem.measured_bin_count, dtype=bool), np.zeros(0, np.intp)
    effects = build_systematic_effects(problem, data, truth, all_bins).backgrounds
    for name, values in backgrounds.items():
        term = BackgroundTerm(name, *effects[name], no_indices, no_indices, np.zeros(0))
        values[term.bins] = term.compute_expected(theta)
    return backgrounds


def _compute_fit_errors(
    free_templates: Array, problem: Problem, truth: Array, shifts: _Shifts, data_cov: Array
) -> Array | None:
    """Return the standard deviations of the expected counts after a linear fit without a penalty.

    With V the covariance of the data (`data_cov`, or its diagonal), S that of the simulation's
    statistics, ``W = (V + S)^-1`` and J the Jacobian of the truth bins, the `free_templates` and
    the fitted systematics, the parameters have the covariance ``C = (J' W J + constraints)^-1``.
    That of the expected counts is ``V - V P V``, for ``P = W - W J C J' W``. A shift s that is not
    fitted adds the part that the fit does not compensate, ``V P s``.
    """
    free_count = problem.truth_bin_mask.sum() + len(free_templates)
    if problem.measured_bin_count * (free_count + len(shifts.fitted)) > MAX_JACOBIAN_SIZE:
        return None
    matrix = to_dense(problem.matrix[:, problem.truth_bin_mask])
    response = safe_divide(matrix, problem.fake_model.acceptance[:, None])
    jacobian = np.column_stack([response, free_templates.T, shifts.fitted.T])
    simulation_variances = _compute_simulation_variances(problem, truth)
    columns = np.column_stack([jacobian, shifts.unfitted.T])
    if data_cov.ndim == 1:
        weights = 1 / (data_cov + simulation_variances)
        weighted = weights[:, None] * columns
        gains, variances = data_cov[:, None] * weighted, data_cov * weights * simulation_variances
    else:
        weights = np.linalg.pinv(data_cov + np.diag(simulation_variances), hermitian=True)
        weighted = weights @ columns
        gains, variances = data_cov @ weighted, np.vecdot(data_cov, weights) * simulation_variances

    parameter_count = jacobian.shape[1]
    precision, shift_gradients = np.split(jacobian.T @ weighted, [parameter_count], axis=1)
    is_constrained = np.arange(parameter_count) >= free_count
    diagonal = PRECISION_JITTER * np.diag(precision) + is_constrained
    factor = factorize_inverse(precision + np.diag(diagonal))
    fit_gains = gains[:, :parameter_count] @ factor.T
    residual_shifts = gains[:, parameter_count:] - fit_gains @ (factor @ shift_gradients)
    variances = variances + np.sum(fit_gains**2, axis=1) + np.sum(residual_shifts**2, axis=1)
    return np.sqrt(np.maximum(variances, 0))
