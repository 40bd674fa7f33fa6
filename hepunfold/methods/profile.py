"""The profile likelihood: a Poisson maximum-likelihood fit with nuisance parameters."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Real

import numpy as np

from hepunfold.errors import InputError, check_choice
from hepunfold.likelihood.elimination import eliminate_statistics
from hepunfold.likelihood.fit_result import FitResult
from hepunfold.likelihood.fitting import fit_dataset, fit_datasets
from hepunfold.likelihood.log_posterior import LogPosterior
from hepunfold.likelihood.model_builder import (
    build_log_posterior,
    check_problem_size,
    needs_structured_model,
)
from hepunfold.likelihood.parameter_shifts import ParameterShifts
from hepunfold.likelihood.parameters import NOT_FITTED
from hepunfold.likelihood.priors import build_flat_prior
from hepunfold.likelihood.profile import INTERVAL_BACKENDS, ProfileLikelihood
from hepunfold.likelihood.replicas import propagate_replicas
from hepunfold.likelihood.shifted_profile import ShiftedProfileLikelihood
from hepunfold.likelihood.simulation_bias import correct_simulation_bias
from hepunfold.linear.regularization import build_curvature_matrix, restrict_penalty
from hepunfold.linear.regularization_bias import add_bias_to_fit
from hepunfold.linear.tau_scan import TAU_RULES, select_tau
from hepunfold.methods.base import Method
from hepunfold.methods.initial_estimate import compute_initial_estimate
from hepunfold.methods.offsets import OffsetPropagator
from hepunfold.problem import Dataset, Problem
from hepunfold.problem.free_rates import FreeRate
from hepunfold.result import BatchResult, Estimate
from hepunfold.result.bin_maps import DerivedBins
from hepunfold.result.intervals import Derivation
from hepunfold.typing import Array, IndexArray, Record


@dataclass(kw_only=True, eq=False)
class Profile(Method):
    """Minimize ``-ln Poisson(data | kappa(theta) R t + b(theta)) + |theta|^2 / 2 + tau |q|^2``.

    The truth t is non-negative, and q is the curvature of its density. The covariance is the
    inverse Hessian, and the intervals are profile-likelihood intervals.

    Parameters
    ----------
    tau
        The regularization parameter, 0 by default, or the rule that selects it: ``"sure"``,
        ``"l_curve"`` or ``"global_correlation"``.
    roounfold_bins
        Let the penalty interpolate the truth bins with zero efficiency, as RooUnfold does, and
        make no correction for the statistics of the simulation.
    bias_uncertainty
        With `tau`, add the source ``"regularization"``. By default True without `roounfold_bins`.
    interval_backend
        What computes intervals, scans and contours: ``"minuit"`` or ``"newton"``. By default
        Minuit, up to 64 truth bins.
    """

    tau: float | str | None = 0.0
    roounfold_bins: bool = False
    bias_uncertainty: bool | None = None
    interval_backend: str | None = None

    def __post_init__(self) -> None:
        check_problem_size(self.problem)
        check_choice("bias_uncertainty", self.bias_uncertainty, [False, True, None])
        check_choice("interval_backend", self.interval_backend, [*INTERVAL_BACKENDS, None])
        if isinstance(self.tau, str):
            check_choice("scan for tau", self.tau, TAU_RULES)
        elif self.tau is not None and not (
            isinstance(self.tau, Real) and 0 <= float(self.tau) < np.inf
        ):
            raise InputError(
                f"tau must be a finite number of at least 0, or one of {', '.join(TAU_RULES)}; "
                f"not {self.tau!r}."
            )

    @property
    def corrects_shape_by_default(self) -> bool:
        """True, except under the conventions of RooUnfold."""
        return not self.roounfold_bins

    def unfold(self, data: Dataset) -> Estimate:
        """Fit one dataset."""
        offsets = self._split_inputs(data)
        fit, tau_diagnostics = self._fit_inputs(offsets)
        parameters, evaluation = fit.posterior.parameters, fit.evaluation
        covariance_by_source, shifts = fit.approximation.decompose_by_source(
            self.problem, is_about_mean=False
        )
        offset_shifts = offsets.compute_shifts(fit.approximation)
        errors = np.sqrt(fit.approximation.errors**2 + offset_shifts.variances)
        pulls = np.column_stack([fit.point, errors])[parameters.systematic_slice]
        profile = self._build_profile(fit, offset_shifts if offsets.has_offsets else None)
        estimate = Estimate(
            values=parameters.expand_to_truth_bins(evaluation.truth[0]),
            covariance_by_source=covariance_by_source,
            shifts=shifts,
            diagnostics=_compute_diagnostics(fit)
            | {"interval_backend": profile.backend}
            | tau_diagnostics,
            smearing=_compute_smearing_matrix(fit),
            replicas=propagate_replicas(fit.approximation, data),
            pulls={
                name: (float(value), float(error))
                for name, (value, error) in zip(parameters.systematic_names, pulls, strict=True)
            },
            expected=evaluation.expand_expected(self.problem.background.values),
            compute_interval=profile.compute_interval,
            is_interval_deferred=profile.is_interval_deferred,
            profile=profile,
            interpolates_unconstrained_bins=bool(self._interpolated_bins.size),
        )
        estimate = offsets.extend_estimate(estimate, offset_shifts, parameters)
        derivation = Derivation(
            profile, DerivedBins(estimate.values.size), frozenset(estimate.sources)
        )
        estimate = replace(estimate, derivation=derivation)
        return add_bias_to_fit(estimate, self.problem, data) if self._has_bias_source else estimate

    def unfold_many(self, data: Dataset) -> BatchResult:
        """Fit the datasets together, unless the model or tau depends on the dataset."""
        if isinstance(self.tau, str) or self.problem.fake_model.is_subtracted:
            estimates = list(self._unfold_separately(data))
            values = np.array([estimate.values for estimate in estimates])
            return BatchResult(values, partial(_stack_errors, estimates))
        offsets = self._split_inputs(data)
        posterior, _ = self._build_penalized_likelihood(offsets)
        variances = data.variances[:, posterior.model.measured_bin_indices]
        points = fit_datasets(posterior, variances)
        values = posterior.parameters.expand_to_truth_bins(posterior.evaluate(points).truth)
        if self._has_bias_source:  # it needs the smearing matrix of each fit
            return BatchResult(values, lambda: _stack_errors(self._unfold_separately(data)))
        compute_errors = partial(_compute_batch_errors, posterior, variances, points, offsets)
        return BatchResult(values, compute_errors)

    def maximize_likelihood(self, data: Dataset) -> tuple[FitResult, Record]:
        """Return the fit of one dataset, and the diagnostics of tau."""
        return self._fit_inputs(self._split_inputs(data))

    @property
    def _has_bias_source(self) -> bool:
        is_enabled = (
            not self.roounfold_bins if self.bias_uncertainty is None else self.bias_uncertainty
        )
        return bool(self.tau) and is_enabled

    def _build_profile(self, fit: FitResult, shifts: ParameterShifts | None) -> ProfileLikelihood:
        rates = (item for item in self.problem.systematics if isinstance(item, FreeRate))
        arguments = (
            fit,
            self.interval_backend,
            {rate.name: (rate.center, rate.step) for rate in rates},
        )
        if shifts is None:
            return ProfileLikelihood(*arguments)
        return ShiftedProfileLikelihood(*arguments, shifts=shifts)

    def _unfold_separately(self, data: Dataset) -> Iterator[Estimate]:
        for values, variances in zip(data.values, data.variances, strict=True):
            yield self.unfold(Dataset(values, variances, data.cov))

    def _split_inputs(self, data: Dataset) -> OffsetPropagator:
        has_penalty = bool(self.tau)
        return OffsetPropagator.from_inputs(
            self.problem, data, has_prior=has_penalty, is_regularized=has_penalty
        )

    def _fit_inputs(self, offsets: OffsetPropagator) -> tuple[FitResult, Record]:
        posterior, tau_diagnostics = self._build_penalized_likelihood(offsets)
        variances = offsets.fitted_data.variances[posterior.model.measured_bin_indices]
        return fit_dataset(posterior, variances), tau_diagnostics

    def _build_penalized_likelihood(self, offsets: OffsetPropagator) -> tuple[LogPosterior, Record]:
        """Return the log posterior whose prior is the penalty, and the diagnostics of tau."""
        posterior = self._build_unpenalized_likelihood(offsets.fitted_problem, offsets.fitted_data)
        if not self.tau:
            return posterior, {}
        parameters, prior = posterior.parameters, posterior.prior
        curvatures = restrict_penalty(
            self._curvature_matrix, parameters.index_by_truth_bin != NOT_FITTED
        )
        penalty = np.zeros((len(curvatures), parameters.yield_count))
        penalty[:, parameters.truth_bin_columns] = curvatures

        diagnostics: Record = {"tau": self.tau}
        if isinstance(self.tau, str):
            tau = _select_tau(posterior, penalty, self.tau)
            diagnostics = {"tau": tau, "chosen_by": TAU_RULES[self.tau]}
        whitening = np.sqrt(2 * diagnostics["tau"]) * penalty
        return replace(posterior, prior=replace(prior, whitening=whitening)), diagnostics

    def _build_unpenalized_likelihood(self, problem: Problem, data: Dataset) -> LogPosterior:
        """Return a log posterior with a flat prior, whose scale is common to all datasets."""
        initial_estimate = compute_initial_estimate(problem, data)
        if self.roounfold_bins:
            problem = problem.with_observed_variances()
        posterior = build_log_posterior(
            problem, data, initial_estimate, is_structured=needs_structured_model(problem, data)
        )
        if not self.roounfold_bins:
            posterior = correct_simulation_bias(
                posterior, problem, data, initial_estimate, is_marginalized=False
            )
        model, scale = posterior.model, np.atleast_2d(posterior.prior.scale).mean(0)
        if self._interpolated_bins.size:
            model = model.append_interpolated_bins(self._interpolated_bins)
            scale = np.append(scale, np.full(self._interpolated_bins.size, scale.min()))
        return LogPosterior(model, posterior.likelihood, build_flat_prior(scale, model.parameters))

    @cached_property
    def _curvature_matrix(self) -> Array:
        return build_curvature_matrix(self.problem.truth_binning)

    @cached_property
    def _interpolated_bins(self) -> IndexArray:
        """The truth bins with zero efficiency, if the penalty may and can determine them."""
        no_bins = np.empty(0, np.intp)
        if not (self.tau and self.roounfold_bins):
            return no_bins
        bins = np.flatnonzero(~self.problem.truth_bin_mask & self._curvature_matrix.any(0))
        is_determined = np.linalg.matrix_rank(self._curvature_matrix[:, bins]) == bins.size
        return bins if is_determined else no_bins


def _select_tau(posterior: LogPosterior, penalty: Array, rule: str) -> float:
    """Select tau for the least-squares problem that approximates `posterior` at its start."""
    likelihood, parameters = posterior.likelihood, posterior.parameters.retained
    start = posterior.evaluate(posterior.initial_point[None])
    precision, jacobian = likelihood.compute_initial_sites()[0], start.standardized_jacobian[0]
    initial_point = posterior.parameters.select_retained(posterior.initial_point)
    targets = likelihood.observed - start.standardized_expected[0] + jacobian @ initial_point
    elimination = eliminate_statistics(start, np.column_stack([jacobian, targets]), precision)
    system = elimination.whiten_jacobian()
    design_matrix, targets = system[:, :-1], system[:, -1]

    # Each constraint on theta is one more measurement, with the value 0.
    constraint_rows = np.diag(np.sqrt(parameters.constraint_precisions))[parameters.nuisance_slice]
    point_penalty = np.zeros((len(penalty), parameters.size))
    point_penalty[:, parameters.yield_slice] = penalty * posterior.prior.scale
    tikhonov_tau, _ = select_tau(
        np.concatenate([design_matrix, constraint_rows]),
        np.append(targets, np.zeros(len(constraint_rows))),
        point_penalty,
        rule,
    )
    return tikhonov_tau**2 / 2  # Tikhonov's objective is chi2 + tau^2 |q|^2, and chi2 = -2 ln L


def _compute_diagnostics(fit: FitResult) -> Record:
    parameters = fit.posterior.parameters
    truth_bins = parameters.truth_bin_indices
    indices = parameters.index_by_truth_bin[truth_bins]
    is_degenerate = parameters.expand_retained(fit.bound_precision) > 0
    return {
        "at_bound": truth_bins[fit.is_at_bound[indices]].tolist(),
        "degenerate": truth_bins[is_degenerate[indices]].tolist(),
    }


def _compute_smearing_matrix(fit: FitResult) -> Array | None:
    """Return the smearing matrix over all flat truth bins, or None without a penalty."""
    if fit.posterior.prior.whitening is None:
        return None
    expand_to_truth_bins = fit.posterior.parameters.expand_to_truth_bins
    return expand_to_truth_bins(expand_to_truth_bins(fit.compute_smearing_matrix().T).T)


def _stack_errors(estimates: Iterable[Estimate]) -> Array:
    return np.sqrt([np.diag(estimate.cov) for estimate in estimates])


def _compute_batch_errors(
    posterior: LogPosterior, variances: Array, points: Array, offsets: OffsetPropagator
) -> Array:
    parameters, errors = posterior.parameters, []
    for index, point in enumerate(points):
        approximation = FitResult(posterior[index], variances[index], point).approximation
        shifts = offsets.compute_shifts(approximation)
        point_variances = approximation.errors**2 + shifts.variances
        bin_variances = parameters.expand_to_truth_bins(point_variances[parameters.yield_slice])
        if posterior.model.is_asymmetric:
            bin_variances += (approximation.compute_even_impacts(is_about_mean=False) ** 2).sum(0)
        errors.append(np.sqrt(bin_variances))
    return np.array(errors)
