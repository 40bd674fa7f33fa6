"""Unfold with free background rates, and check that a classical method drops no control region."""

from dataclasses import replace

import numpy as np

from hepunfold.errors import InputError, warn
from hepunfold.linalg import compute_matrix_power, safe_divide, split_covariance
from hepunfold.methods import get_method_class
from hepunfold.methods.base import Method
from hepunfold.methods.classical import Classical
from hepunfold.problem import Dataset, Problem, ResolvedSystematic, Variation
from hepunfold.problem.free_rates import RateParameterization
from hepunfold.problem.template_fit import estimate_reference_truth
from hepunfold.problem.varied_signal import VariedSignal
from hepunfold.result import Estimate
from hepunfold.typing import Array


def has_unused_control_region(problem: Problem) -> bool:
    """Return True if a classical method could make no use of a channel without signal."""
    return not (problem.free_rates or all(channel.has_signal for channel in problem.channels))


def check_control_regions(problem: Problem, method: str) -> None:
    """Refuse a control region for a classical `method`, and warn about bins that act as one."""
    remedy = 'List its backgrounds in free_rates, or use "npu", "fbu" or "profile".'
    if has_unused_control_region(problem):
        name = next(channel.name for channel in problem.channels if not channel.has_signal)
        raise InputError(
            f"The channel {name!r} is a control region without signal, and {method} fits no "
            f"systematics that it could constrain. {remedy}"
        )
    if problem.free_rates or problem.measured_bin_mask.all():
        return
    inverse_variances = safe_divide(~problem.measured_bin_mask, problem.background.values)
    for systematic in problem.systematics:
        varied = systematic.variations[0].backgrounds.items()
        shift = sum(values - problem.backgrounds[name].values for name, values in varied)
        if np.sum(shift**2 * inverse_variances) > 1:
            warn(
                f"{method} ignores the measured bins without signal, a control region that would "
                f"constrain the systematic {systematic.name!r}. {remedy}"
            )
            return


def train_with_free_rates(method: Method, data: Dataset) -> None:
    """Call `Method.fit` with the parameters that `unfold_with_free_rates` adds."""
    problem = RateParameterization.from_prefit(method.problem, data.mean_dataset).build_problem()
    with method.use_problem(problem) as fitting_method:
        fitting_method.fit(data)


def unfold_with_free_rates(method: Method, data: Dataset) -> tuple[Estimate, Problem]:
    """Return the estimate with its `rates`, and the problem that has a parameter for each rate."""
    parameterization = RateParameterization.from_prefit(method.problem, data)
    if not isinstance(method, Classical):
        return _fit_rates(method, parameterization, data), parameterization.build_problem()

    profile = get_method_class("profile")(problem=method.problem, seed=method.seed)
    rates = _fit_rates(profile, parameterization, data).rates
    parameterization = replace(parameterization, centers=np.array([*rates.values()])[:, 0])
    problem, data = _propagate_rate_fit(parameterization, data)
    estimate = replace(method, problem=problem).unfold(data)
    return replace(estimate, rates=rates), parameterization.build_problem()


def _fit_rates(method: Method, parameterization: RateParameterization, data: Dataset) -> Estimate:
    """Unfold with a likelihood method, and convert the pulls of the rates' parameters."""
    with method.use_problem(parameterization.build_problem()) as fitting_method:
        estimate = fitting_method.unfold(data)
    pulls, samples, rates = dict(estimate.pulls), dict(estimate.nuisance_samples), {}
    for index, source in enumerate(parameterization.source_names):
        theta, error = pulls.pop(source)
        center, step = parameterization.centers[index], parameterization.steps[index]
        rates[method.problem.free_rates[index]] = float(center + step * theta), float(step * error)
        if source in samples:
            samples[source] = center + step * samples[source]
    return replace(estimate, pulls=pulls, rates=rates, nuisance_samples=samples)


def _propagate_rate_fit(
    parameterization: RateParameterization, data: Dataset
) -> tuple[Problem, Dataset]:
    """Return a problem at the fitted rates, whose systematics carry the uncertainty of the fit.

    To first order, a change e of the data minus their expectation changes the rates by G e. So
    each variation also moves the free backgrounds B, by B G e. For statistical fluctuations of
    covariance V, the rates have the covariance S = G V G', and a change dr of them comes with the
    mean fluctuation V G' S^-1 dr of the data. The difference of the two is the rates' source.

    Also return `data` with its replicas e changed to ``e - B G e``.
    """
    nominal, problem = parameterization.nominal_problem, parameterization.scale_backgrounds()
    system, truth = parameterization.build_system(data), estimate_reference_truth(problem, data)
    gain = np.linalg.solve(system.templates.T @ system.templates, system.data_weights)
    shapes = np.array([nominal.backgrounds[name].values for name in nominal.free_rates])

    signal = VariedSignal(problem, truth)

    def shift_backgrounds(variation: Variation, change: Array) -> Variation:
        # Classical methods use only the sum of the backgrounds, so any one can take the change.
        name = nominal.free_rates[0]
        values = variation.backgrounds.get(name, problem.backgrounds[name].values) + change
        return replace(variation, backgrounds={**variation.backgrounds, name: values})

    def refit_rates(variation: Variation) -> Variation:
        rate_shifts = gain @ signal.compute_residual_shift(variation, data)
        return shift_backgrounds(variation, rate_shifts @ shapes)

    systematics = [
        replace(systematic, variations=tuple(map(refit_rates, systematic.variations)))
        for systematic in problem.systematics
    ]
    cov = system.statistical_cov
    cross_cov = gain * cov if cov.ndim == 1 else gain @ cov
    rate_cov = cross_cov @ gain.T
    correlation, errors = split_covariance(rate_cov)
    rate_shifts = compute_matrix_power(correlation, 0.5) * errors
    changes = rate_shifts @ (shapes - np.linalg.solve(rate_cov, cross_cov))
    systematics += [
        ResolvedSystematic(source, None, (shift_backgrounds(Variation(), change),))
        for source, change in zip(parameterization.source_names, changes, strict=True)
    ]
    if data.replicas:
        replicas = data.replicas.transform(lambda rows: rows - rows @ gain.T @ shapes)
        data = replace(data, replicas=replicas)
    return replace(problem, systematics=tuple(systematics)), data
