"""The minimum of a parameter fit, and the linear response of the parameters to its inputs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
from scipy.optimize import least_squares

from hepunfold.errors import FitError, InputError
from hepunfold.likelihood.elimination import InverseHessian
from hepunfold.likelihood.log_posterior import LogPosterior
from hepunfold.likelihood.minuit import find_minos_limits, minimize_with_gradient
from hepunfold.likelihood.parameters import ParameterKind
from hepunfold.linalg import safe_divide, symmetrize_matrix
from hepunfold.linear.attenuation import MAX_CHI2_RATIO
from hepunfold.matrices import multiply_vectors, scale_rows
from hepunfold.parameter_fit.cost import Evaluation, ProfiledCost
from hepunfold.parameter_fit.truth_model import TruthModel
from hepunfold.statistics import compute_inflation_factors
from hepunfold.typing import Array, IndexArray

if TYPE_CHECKING:
    from iminuit import Minuit

INITIAL_RELATIVE_STEP = 1e-4  # of a parameter, or absolute at 0, while its error is unknown
# The step of a derivative is this fraction of the statistical error, which exceeds the noise of a
# model that is integrated numerically. It is between these multiples of the initial step.
STEP_SIGMAS, STEP_RATIO_RANGE = 0.02, (1e-8, 100)
MAX_INITIAL_ERROR_RATIO = 1e4  # to the initial step, which limits the first steps of Minuit
# With a larger ratio of its variance to that at fixed other parameters, one is not determined.
MAX_VARIANCE_INFLATION = 1e9
# The step of the Hessian, in errors. It is at most this multiple of the step of the derivative,
# as the expected information vanishes where a parameter enters quadratically.
HESSIAN_SIGMAS, MAX_HESSIAN_STEP_RATIO = 0.2, 100
MAX_START_CHI2_PER_BIN = 30  # above it, the parameters are first fitted at nominal systematics
LEAST_SQUARES_RTOL = 1e-4  # of the chi-square of that first fit
MAX_ATTEMPTS = 3  # each starts where the previous one ended, with the errors there
MAX_SCALE_GROWTH = 100  # between attempts
MAX_REMAINING_DECREASE = 1e-4  # of the cost: a distance of 0.01 standard deviations
AT_LIMIT_SIGMAS = 0.05  # this close to a limit, the gradient need not vanish
MIN_SKEW_SIGMAS = 0.02  # a smaller bias of every parameter is not worth a second fit


@dataclass(frozen=True, eq=False)
class Minimum:
    """A valid minimum. Vectors and matrices other than `values` span the free parameters."""

    cost: ProfiledCost
    values: Array
    evaluation: Evaluation

    @classmethod
    def from_start(cls, posterior: LogPosterior, model: TruthModel) -> Self:
        """Run MIGRAD from `model.start`; raise a `FitError` if it finds no minimum."""
        cost, values = _create_cost(posterior, model, model.start), model.start
        if cost.evaluate_start(values).cost > MAX_START_CHI2_PER_BIN * posterior.model.bin_count:
            # Far from the data, the nuisance parameters would move by hundreds of sigmas.
            nominal_values = _fit_least_squares(cost)
            nominal_cost = _create_cost(posterior, model, nominal_values, is_strict=False)
            if nominal_cost(nominal_values) < cost(values):
                cost, values = nominal_cost, nominal_values
        for attempt in range(1, MAX_ATTEMPTS + 1):
            values, is_valid = _run_migrad(cost, values)
            if (evaluation := cost.find_minimum(values)) is None:
                break
            minimum = cls(cost, values, evaluation)
            if evaluation.cost < MAX_START_CHI2_PER_BIN * posterior.model.bin_count or is_valid:
                minimum._check_not_degenerate()
            if is_valid and (minimum._is_stationary or attempt == MAX_ATTEMPTS):
                return minimum
            errors = np.sqrt(np.diag(minimum.fisher_cov))
            cost.scales[~model.is_fixed] = np.minimum(
                errors, MAX_SCALE_GROWTH * cost.scales[~model.is_fixed]
            )
        raise FitError(
            f"The fit from start={model.name_values(model.start)} found no minimum; it ended at "
            f"{model.name_values(values)}. Check that the model is smooth and returns counts, "
            "start closer to the data, or pass limits."
        )

    @cached_property
    def minuit(self) -> Minuit:
        """A `Minuit` at the minimum, in the units of the model's parameters."""
        cost, model = self.cost, self.cost.model
        start = model.name_values(self.values)
        arguments = start, self._errors, model.bounds, model.is_fixed
        return minimize_with_gradient(cost, cost.compute_gradient, *arguments, runs_hesse=True)

    def find_limits(self, sigmas: float) -> Array:
        """Return the limits from MINOS as [lower or upper, parameter], with NaN where it fails."""
        minuit = _minimize_standardized(self.cost, self.values, self._errors, runs_hesse=True)
        offsets, indices = np.zeros((2, self.values.size)), self._free_indices
        offsets[:, indices] = find_minos_limits(minuit, indices.tolist(), sigmas)
        return self.values + self._errors * offsets

    @property
    def bounds(self) -> Array:
        """The limits of the parameters, as [lower or upper, parameter]."""
        return self.cost.model.bounds

    @property
    def _free_indices(self) -> IndexArray:
        return np.flatnonzero(~self.cost.model.is_fixed)

    @property
    def _errors(self) -> Array:
        """The errors of all parameters, with 1 for a fixed one."""
        errors = np.ones(self.values.size)
        errors[self._free_indices] = np.sqrt(np.diag(self.cov))
        return errors

    @property
    def _is_stationary(self) -> bool:
        """True if a Newton step would gain little; MIGRAD has only estimated that step."""
        indices, errors = self._free_indices, np.sqrt(np.diag(self.fisher_cov))
        gradient = self.cost.compute_gradient(self.values)[indices]
        distances = np.abs(np.where(gradient > 0, *self.bounds[:, indices]) - self.values[indices])
        if np.any(distances < AT_LIMIT_SIGMAS * errors):
            return True
        return bool(gradient @ self.fisher_cov @ gradient / 4 < MAX_REMAINING_DECREASE)

    @property
    def free_count(self) -> int:
        """The number of free parameters of the model."""
        return int(np.sum(~self.cost.model.is_fixed))

    @property
    def ndf(self) -> int:
        """The number of measured bins minus that of the parameters without a constraint."""
        posterior, evaluation = self.cost.posterior, self.evaluation
        constrained_count = np.count_nonzero(posterior.parameters.nuisance_precisions)
        unconstrained_count = evaluation.inner_values.size - constrained_count + self.free_count
        return int(posterior.model.bin_count - unconstrained_count)

    @cached_property
    def _inverse_information(self) -> InverseHessian:
        derivatives = self.cost.model.compute_derivatives(self.values, self.cost.steps)
        return self.evaluation.compute_inverse_information(np.nan_to_num(derivatives))

    @cached_property
    def _fisher_rows(self) -> Array:
        """The covariance of the model's parameters with the retained ones and with themselves."""
        return self._inverse_information.matrix[-self.free_count :]

    @property
    def fisher_cov(self) -> Array:
        """The covariance from the expected information."""
        return self._fisher_rows[:, -self.free_count :]

    @cached_property
    def cov(self) -> Array:
        """The inverse Hessian of the cost, or `fisher_cov` at a limit or without a curvature.

        It is a difference of gradients. HESSE takes steps so small that it would amplify the
        rounding errors of a model, and it depends on the units of the parameters.
        """
        indices, values = self._free_indices, self.values
        errors = np.sqrt(np.diag(self.fisher_cov))
        # Conditional errors keep the steps inside a narrow valley.
        steps = HESSIAN_SIGMAS * errors / np.sqrt(compute_inflation_factors(self.fisher_cov))
        steps = np.minimum(steps, MAX_HESSIAN_STEP_RATIO * self.cost.steps[indices])
        if np.any(np.abs(self.bounds - values).min(0)[indices] < steps):
            return self.fisher_cov
        rows = []
        for offset, step in zip(np.eye(values.size)[indices] * steps[:, None], steps, strict=True):
            high, low = (self.cost.compute_gradient(values + sign * offset) for sign in (1, -1))
            rows.append((high - low)[indices] / (4 * step))
        information = symmetrize_matrix(np.array(rows) * np.outer(errors, errors))
        if np.linalg.eigvalsh(information)[0] <= 0:
            return self.fisher_cov
        return np.linalg.inv(information) * np.outer(errors, errors)

    @cached_property
    def _scaled_rows(self) -> Array:
        """`_fisher_rows`, with each parameter rescaled to its error in `cov`."""
        return np.sqrt(np.diag(self.cov) / np.diag(self.fisher_cov))[:, None] * self._fisher_rows

    @property
    def systematic_pulls(self) -> dict[str, tuple[float, float]]:
        """The value and the error of the parameter of each fitted systematic."""
        names = self.cost.posterior.parameters.systematic_names
        errors = np.sqrt(np.diag(self._inverse_information.matrix)).tolist()
        theta = self.evaluation.theta.tolist()
        return {name: (theta[index], errors[index]) for index, name in enumerate(names)}

    def compute_impacts(self) -> Array:
        """Return the shift from each constraint, as [nuisance parameter, free parameter]."""
        parameters = self.cost.posterior.parameters
        rows = self._inverse_information.elimination.expand_step(self._scaled_rows)
        return (rows[:, parameters.nuisance_slice] * np.sqrt(parameters.nuisance_precisions)).T

    def propagate_residuals(self, shifts: Array) -> Array:
        """Return the change of the parameters for `shifts[row, bin]` of data minus expectation."""
        return self._apply_gain(self._scaled_rows, shifts)

    def _apply_gain(self, covariance_rows: Array, shifts: Array) -> Array:
        elimination = self._inverse_information.elimination
        gain = elimination.apply_precision(covariance_rows @ elimination.jacobian.T)
        return self.cost.posterior.likelihood.standardize(shifts) @ gain.T

    def compute_deviance(self, shifts: Array) -> float:
        """Return the cost after profiling, to first order, a unit normal factor on each shift."""
        likelihood, inverse = self.cost.posterior.likelihood, self._inverse_information
        rows = likelihood.standardize(shifts)
        weighted = inverse.elimination.apply_precision(rows)
        absorbed = weighted @ inverse.elimination.jacobian @ inverse.factor.T
        information = np.eye(len(rows)) + weighted @ rows.T - absorbed @ absorbed.T
        gradient = rows @ likelihood.compute_score(self.evaluation.mean)
        return max(self.evaluation.cost - gradient @ np.linalg.solve(information, gradient), 0.0)

    def correct_simulation_skew(self) -> Minimum:
        """Fit again without the bias from the statistics of the simulation.

        A log-normal factor has the wrong skew for a count, which lowers the fitted signal by half
        a simulated event in each bin whose factor the data constrain. As in `simulation_bias`, the
        correction is proportional to the chi-square, so the folded model needs none.
        """
        posterior, evaluation = self.cost.posterior, self.evaluation
        model, likelihood = posterior.model, posterior.likelihood
        if self.ndf <= 0 or not model.parameters.get_names(ParameterKind.SIGNAL_STAT):
            return self
        log_variances = model.compute_log_signal_variances()
        signal = model.compute_signal(evaluation.theta, evaluation.yields)
        signal_variances = log_variances * signal**2
        variances = signal_variances + likelihood.event_weights * evaluation.expected.clip(0)
        ratio = min(evaluation.cost / model.bin_count, MAX_CHI2_RATIO)
        log_factors = -ratio * safe_divide(signal_variances, variances) * log_variances / 2
        shifts = self._apply_gain(self._fisher_rows, signal * log_factors)
        if np.all(np.abs(shifts) < MIN_SKEW_SIGMAS * np.sqrt(np.diag(self.fisher_cov))):
            return self
        corrected = replace(model, response=scale_rows(model.response, np.exp(log_factors)))
        return self.from_start(
            replace(posterior, model=corrected), replace(self.cost.model, start=self.values)
        )

    def _check_not_degenerate(self) -> None:
        inverse, model = self._inverse_information, self.cost.model
        information = np.diag(inverse.elimination.compute_information())
        is_degenerate = np.diag(inverse.matrix) * information > MAX_VARIANCE_INFLATION
        free_names = np.array(model.names)[~model.is_fixed]
        if names := free_names[is_degenerate[-self.free_count :]].tolist():
            raise FitError(
                f"The data do not determine {names}: other parameters, free rates or fitted fakes "
                "have the same effect. Fix one of them, or use more measured bins."
            )


def _fit_least_squares(cost: ProfiledCost) -> Array:
    """Fit at nominal systematics with a trust region, which converges from a distant start."""
    model, likelihood = cost.model, cost.posterior.likelihood
    is_free, weights = ~model.is_fixed, np.sqrt(likelihood.compute_initial_sites()[0])

    def insert_values(free_values: Array) -> Array:
        values = model.start.copy()
        values[is_free] = free_values
        return values

    def compute_residuals(free_values: Array) -> Array:
        evaluation = cost.evaluate_start(insert_values(free_values))
        return weights * (evaluation.mean - likelihood.observed)

    def compute_jacobian(free_values: Array) -> Array:
        changes = _fold_derivatives(cost.posterior, model, insert_values(free_values), cost.steps)
        return np.nan_to_num(weights * changes, posinf=0, neginf=0).T

    with np.errstate(all="ignore"):
        solution = least_squares(
            compute_residuals,
            model.start[is_free],
            compute_jacobian,
            model.bounds[:, is_free],
            x_scale="jac",
            ftol=LEAST_SQUARES_RTOL,
            xtol=None,
            gtol=None,
        )
    return insert_values(solution.x)


def _fold_derivatives(
    posterior: LogPosterior, model: TruthModel, values: Array, steps: Array
) -> Array:
    """Return those of the nominal expectation in standard units, as [free parameter, bin]."""
    derivatives = model.compute_derivatives(values, steps)
    padding = posterior.parameters.yield_count - derivatives.shape[1]
    directions = np.pad(derivatives, [(0, 0), (0, padding)])
    return posterior.likelihood.standardize(multiply_vectors(posterior.model.response, directions))


def _run_migrad(cost: ProfiledCost, start: Array) -> tuple[Array, bool]:
    """Return the parameters at which MIGRAD ends, and whether it has converged."""
    minuit = _minimize_standardized(cost, start, cost.scales, runs_hesse=False)
    return (start + cost.scales * np.array(minuit.values)).clip(*cost.model.bounds), minuit.valid


def _minimize_standardized(
    cost: ProfiledCost, center: Array, scales: Array, *, runs_hesse: bool
) -> Minuit:
    """Minimize over ``(values - center) / scales``, as Minuit has absolute smallest steps."""
    model = cost.model

    def convert_offsets(offsets: Array) -> Array:
        return (center + scales * offsets).clip(*model.bounds)

    return minimize_with_gradient(
        lambda offsets: cost(convert_offsets(offsets)),
        lambda offsets: scales * cost.compute_gradient(convert_offsets(offsets)),
        dict.fromkeys(model.names, 0.0),
        np.ones(center.size),
        (model.bounds - center) / scales,
        model.is_fixed,
        runs_hesse=runs_hesse,
    )


def _create_cost(
    posterior: LogPosterior, model: TruthModel, values: Array, *, is_strict: bool = True
) -> ProfiledCost:
    """Return the cost, with steps and scales from the statistical errors at `values`.

    These are the errors with all other parameters fixed. If `is_strict`, they must be finite.
    """
    is_free, likelihood = ~model.is_fixed, posterior.likelihood
    steps = INITIAL_RELATIVE_STEP * np.where(values == 0, 1, np.abs(values))
    scales = np.minimum(MAX_INITIAL_ERROR_RATIO * steps, np.ptp(model.bounds, axis=0) / 10)
    changes = _fold_derivatives(posterior, model, values, steps)
    information = changes**2 @ likelihood.compute_initial_sites()[0]
    is_valid = (information > 0) & np.isfinite(information)
    if is_valid.all():
        errors = information**-0.5
        scales[is_free] = np.minimum(scales[is_free], errors)
        steps[is_free] = np.clip(STEP_SIGMAS * errors, *np.outer(STEP_RATIO_RANGE, steps[is_free]))
    elif is_strict:
        name = np.array(model.names)[is_free][is_valid.argmin()]
        raise InputError(
            f"The derivative of the folded model by {str(name)!r} is zero or not finite at "
            f"{model.name_values(values)}. Start at another value, or fix the parameter."
        )
    return ProfiledCost(posterior, model, steps, scales)
