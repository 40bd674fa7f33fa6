"""The uncertainties that a likelihood method propagates by the offset method, without a fit.

These are the systematics that the data must not constrain, and the part of a correlated covariance
that would pull the total down.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from hepunfold.families import ENVELOPE, combine_shifts
from hepunfold.likelihood.gaussian_approximation import GaussianApproximation
from hepunfold.likelihood.model import Model
from hepunfold.likelihood.model_builder import build_log_posterior
from hepunfold.likelihood.parameter_shifts import ParameterShifts
from hepunfold.likelihood.parameters import ParameterSet
from hepunfold.linalg import split_rows
from hepunfold.methods.initial_estimate import compute_initial_estimate
from hepunfold.problem import Dataset, Problem, ResolvedSystematic
from hepunfold.problem.families import split_families
from hepunfold.problem.total_variance import TotalShift, split_total_variance
from hepunfold.problem.variation_noise import select_fitted_systematics
from hepunfold.result import Estimate
from hepunfold.typing import Array

PRIOR_PULL = 0.0, 1.0  # the value and the error of a nuisance parameter that is not fitted
BATCH_ARRAY_COUNT = 4  # a batch of variations is sized as if it had this many arrays in one chunk


@dataclass(frozen=True, eq=False)
class OffsetPropagator:
    """Divides the inputs of one dataset or many into those to fit, and the offsets to propagate.

    Attributes
    ----------
    problem
        The problem with all systematics.
    fitted_problem, fitted_data
        The inputs of the fit.
    total_shift
        The term that the covariance of `fitted_data` lacks, if any.
    """

    problem: Problem
    fitted_problem: Problem
    fitted_data: Dataset
    total_shift: TotalShift | None

    @classmethod
    def from_inputs(
        cls, problem: Problem, data: Dataset, *, has_prior: bool, is_regularized: bool
    ) -> Self:
        """Divide the inputs. See `split_total_variance` and `select_fitted_systematics`."""
        fitted_problem = select_fitted_systematics(
            problem, data, has_prior=has_prior, is_regularized=is_regularized
        )
        return cls(
            problem,
            fitted_problem,
            *split_total_variance(problem, data, problem.likelihood_bin_mask, has_prior=has_prior),
        )

    @property
    def has_offsets(self) -> bool:
        """False if the fit includes every uncertainty."""
        return bool(self._unfitted_systematics or self.total_shift)

    def compute_shifts(self, approximation: GaussianApproximation) -> ParameterShifts:
        """Return the change of the fitted (theta, t) for each offset."""
        center = approximation.center
        rows_by_source = self._propagate_systematics(approximation)
        if self.total_shift:
            model, fraction = center.posterior.model, self.total_shift.signal_fraction
            truth_change = fraction * center.truth
            scaled_expected = model.compute_expected(center.theta, center.truth + truth_change)
            data_shift = self.total_shift.values[model.measured_bin_indices]
            residuals = data_shift - (scaled_expected - center.expected)
            rows = approximation.propagate_data_shifts(
                center.posterior.likelihood.standardize(residuals)
            )
            rows[:, model.parameters.yield_slice] += truth_change
            rows_by_source["data"] = rows
        return ParameterShifts(rows_by_source, center.posterior.parameters.size)

    def extend_estimate(
        self, estimate: Estimate, shifts: ParameterShifts, parameters: ParameterSet
    ) -> Estimate:
        """Add `shifts` to the sources, and list the systematics that were not fitted."""
        estimate = _merge_fitted_families(estimate, self.fitted_problem)
        truth_shifts = {
            source: parameters.expand_to_truth_bins(rows[:, parameters.yield_slice])
            for source, rows in shifts.rows_by_source.items()
        }
        if (rows := truth_shifts.pop("data", None)) is not None:
            covariances = dict(estimate.covariance_by_source)
            covariances["data"] = covariances["data"] + rows.T @ rows
            estimate = replace(estimate, covariance_by_source=covariances)
        if not truth_shifts:
            return estimate
        # A union keeps the order of its first operand, which is that of the declarations.
        names = [systematic.name for systematic in self.problem.systematics]
        all_shifts = {**estimate.shifts, **truth_shifts}
        return replace(
            estimate,
            shifts={name: all_shifts[name] for name in names} | all_shifts,
            pulls={
                name: estimate.pulls.get(name, PRIOR_PULL)
                for item in self.problem.systematics
                for name in ([item.name] if item.name in truth_shifts else item.parameter_names)
            },
            diagnostics={**estimate.diagnostics, "unfitted": list(truth_shifts)},
        )

    def collect_nuisance_samples(
        self, parameters: ParameterSet, fitted: Array, shifts: ParameterShifts, normals: Array
    ) -> dict[str, Array]:
        """Return the draws of each systematic's parameter, or of a family's parameters.

        `fitted` is [draw, fitted parameter], and `normals` has the draws of z of `shifts`.
        """
        column_by_name = {name: index for index, name in enumerate(parameters.systematic_names)}
        samples = {}
        for item in self.problem.systematics:
            if item.name in shifts.index_by_source:
                samples[item.name] = normals[:, shifts.index_by_source[item.name]].copy()
            else:
                columns = [column_by_name[name] for name in item.parameter_names]
                samples[item.name] = fitted.take(columns if item.combine else columns[0], axis=1)
        return samples

    @cached_property
    def _unfitted_systematics(self) -> list[ResolvedSystematic]:
        fitted_names = {systematic.name for systematic in self.fitted_problem.systematics}
        return [item for item in self.problem.systematics if item.name not in fitted_names]

    @cached_property
    def _full_model_by_structure(self) -> dict[bool, Model]:
        return {}

    def _get_full_model(self, is_structured: bool) -> Model:
        """Return the model with a parameter for every systematic, which is built once."""
        models, data = self._full_model_by_structure, self.fitted_data
        if is_structured not in models:
            problem = split_families(self.problem, self._unfitted_systematics)
            initial_estimate = compute_initial_estimate(problem, data)
            posterior = build_log_posterior(
                problem, data, initial_estimate, is_structured=is_structured
            )
            models[is_structured] = posterior.model
        return models[is_structured]

    def _propagate_systematics(self, approximation: GaussianApproximation) -> dict[str, Array]:
        """Return the rows of each systematic that is not fitted, one for each variation."""
        systematics, center = self._unfitted_systematics, approximation.center
        if not systematics:
            return {}
        parameters = center.posterior.parameters
        model = self._get_full_model(center.posterior.model.is_structured)
        names = model.parameters.names[model.parameters.nuisance_slice]
        fitted_values = dict(zip(parameters.names, center.parameter_values[0], strict=True))
        fitted_theta = np.array([fitted_values.get(name, 0.0) for name in names])

        index_by_name = {name: index for index, name in enumerate(names)}
        row_counts = [len(systematic.variations) for systematic in systematics]
        # A member of a family has its own parameter, and only the up direction.
        steps = [
            (index_by_name[name], offset)
            for item in systematics
            for name in item.parameter_names
            for offset in (1.0, -1.0)[: 1 if item.combine else len(item.variations)]
        ]
        indices, offsets = map(np.array, zip(*steps, strict=True))
        rows = np.empty((indices.size, parameters.size))
        row_size = BATCH_ARRAY_COUNT * max(model.parameters.size, model.bin_count)
        for batch in split_rows(indices.size, row_size):
            theta = np.tile(fitted_theta, (1 + indices[batch].size, 1))
            theta[np.arange(1, len(theta)), indices[batch]] = offsets[batch]
            rows[batch] = _propagate_variations(model, theta, approximation)
        blocks = np.split(rows, np.cumsum(row_counts)[:-1])
        return {
            item.name: combine_shifts(block, item.combine)
            for item, block in zip(systematics, blocks, strict=True)
        }


def _merge_fitted_families(estimate: Estimate, fitted_problem: Problem) -> Estimate:
    """Replace the sources of the members of each fitted family by one source."""
    if not any(item.combine for item in fitted_problem.systematics):
        return estimate
    shifts = {}
    for item in fitted_problem.systematics:
        members = [estimate.shifts[name] for name in item.parameter_names]
        if not item.combine:
            shifts[item.name] = members[0]
            continue
        # The members are linear, so their even parts come from the interpolation alone.
        odd = [rows[0] if len(rows) == 1 else (rows[0] - rows[1]) / 2 for rows in members]
        shifts[item.name] = np.array(odd) * np.sqrt(len(members))
        if item.combine == ENVELOPE:
            shifts[item.name][-1] = 0
    return replace(estimate, shifts=shifts)


def _propagate_variations(
    model: Model, theta: Array, approximation: GaussianApproximation
) -> Array:
    """Return the change of the fitted parameters from the first row of `theta` to each other one.

    It divides t by its change of efficiency, and propagates the remaining change linearly. A
    normalization is then exact, and is not damped by a prior or a penalty, which act on y.
    """
    center, signal_factors = approximation.center, model.compute_signal_factors(theta)
    parameters, yield_scales = (
        center.posterior.parameters,
        model.compute_yield_scale(signal_factors),
    )
    # Interpolated bins come last, and only the fitted model has them.
    modeled = slice(model.parameters.yield_count)
    factors = np.ones((len(theta), parameters.yield_count))
    factors[:, modeled] = yield_scales[0] / yield_scales
    truth = center.truth * factors
    expected = model.compute_expected(theta, truth[:, modeled], signal_factors)

    data_shifts = center.posterior.likelihood.standardize(expected[0] - expected[1:])
    rows = approximation.propagate_data_shifts(data_shifts)
    rows[:, parameters.yield_slice] *= factors[1:]
    rows[:, parameters.yield_slice] += truth[1:] - truth[0]
    return rows
