"""The binned likelihood as a cost function for Minuit, with its gradient and Hessian.

Minuit's time grows with the cube of the number of its parameters. The nuisance parameters that it
is not given, such as those of the simulation's statistics, are profiled inside the cost function.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from hepunfold.likelihood.fit_result import FitResult
from hepunfold.likelihood.log_posterior import LogPosterior, ModelEvaluation
from hepunfold.linalg import to_dense
from hepunfold.result.bin_maps import DerivedBins
from hepunfold.typing import Array, IndexArray

# The predicted decrease of the deviance at which the profiling ends. It is subtracted, and is
# accurate to a few percent, so the remaining error is below MIGRAD's tolerance.
DECREASE_TOLERANCE = 1e-4
MAX_ITERATIONS, MAX_HALVINGS = 50, 20  # of the profiling, and of each of its steps
MIN_CONVERGENCE_FACTOR = 10  # if the predicted decrease falls by less, the Hessian is recomputed
MAX_START_DEVIANCE = 1000  # a point this far above the minimum is no start for the next one
# The width of the constraint that ties a parameter to a derived bin, relative to the bin's error.
# It widens an interval by half its square.
DERIVED_BIN_WIDTH = 0.02


class BinnedCost:
    """-2 ln(L / L_saturated), with the constraints and any penalty, as a function of one array.

    Parameters
    ----------
    indices
        The indices in (theta, t) of Minuit's parameters. They include all yield parameters.
    origins, units
        Each of Minuit's parameters is ``origin + unit * value``, for its value in (theta, t).
    """

    def __init__(self, fit: FitResult, indices: IndexArray, origins: Array, units: Array) -> None:
        self._fit, self.indices, self.origins, self.units = fit, indices, origins, units
        self._best_values = fit.evaluation.parameter_values[0]
        self._best_curvature = _Curvature(fit.evaluation, fit.bound_precision, indices)
        self._best_hessian = self._best_curvature.hessian / np.outer(units, units)
        self._has_fixed_hessian = False
        self._start = self._best_values, self._best_curvature
        self._last_profile: tuple[bytes, _Point, float, Array | None] | None = None

    @contextmanager
    def start_from_best_fit(self) -> Iterator[None]:
        """Forget earlier calls, and return the Hessian of the best fit within a ``with`` block.

        Each minimization of a profile asks for the Hessian, but starts from the best fit's.
        """
        self._start, self._last_profile = (self._best_values, self._best_curvature), None
        self._has_fixed_hessian = True
        try:
            yield
        finally:
            self._has_fixed_hessian = False

    def __call__(self, values: Array) -> float:
        """Return the cost."""
        return self._get_profile(values)[1]

    def compute_gradient(self, values: Array) -> Array:
        """Return the gradient of the cost."""
        point, _, gradient = self._get_profile(values)
        return (point.gradient[self.indices] if gradient is None else gradient) / self.units

    def compute_hessian(self, values: Array) -> Array:
        """Return a positive definite approximation to the Hessian of the cost."""
        if self._has_fixed_hessian:
            return self._best_hessian
        point = self._get_profile(values)[0]
        return self._compute_curvature(point.values).hessian / np.outer(self.units, self.units)

    def _get_profile(self, values: Array) -> tuple[_Point, float, Array | None]:
        """Return `_profile`, cached as Minuit asks for each point up to four times in a row."""
        values = np.asarray(values, dtype=float)
        key, last = values.tobytes(), self._last_profile
        if last is None or last[0] != key:
            last = self._last_profile = key, *self._profile((values - self.origins) / self.units)
        return last[1:]

    def _profile(self, fixed_values: Array) -> tuple[_Point, float, Array | None]:
        """Minimize over the profiled parameters by Newton's method with a line search.

        Returns the last point, and the deviance and its gradient after one more, predicted step.
        The gradient is None if no parameter is profiled.
        """
        (start, curvature), posterior = self._start, self._fit.posterior
        is_profiled = self.indices.size < start.size
        step = curvature.follow_profile(fixed_values - start[self.indices]) if is_profiled else 0
        values = start + step
        values[self.indices] = fixed_values
        if not is_profiled:
            point = _Point(posterior, values)
            return point, point.deviance, None

        point, previous_decrease = _Point(posterior, values), np.inf
        for _ in range(MAX_ITERATIONS):
            step, decrease, gradient = curvature.compute_step(point.gradient)
            if not DECREASE_TOLERANCE < decrease < np.inf:
                break
            if decrease > previous_decrease / MIN_CONVERGENCE_FACTOR:
                curvature = self._compute_curvature(point.values)
                step, decrease, gradient = curvature.compute_step(point.gradient)
            trials = (_Point(posterior, point.values + step / 2**n) for n in range(MAX_HALVINGS))
            lower_point = next((item for item in trials if item.deviance < point.deviance), None)
            if lower_point is None:
                break
            point, previous_decrease = lower_point, decrease

        if not decrease <= DECREASE_TOLERANCE:
            return point, point.deviance, gradient
        if point.deviance + 2 * self._fit.evaluation.log_density[0] < MAX_START_DEVIANCE:
            self._start = point.values + step, curvature
        return point, point.deviance - decrease, gradient

    def _compute_curvature(self, values: Array) -> _Curvature:
        posterior = self._fit.posterior
        evaluation = posterior.evaluate(_Point(posterior, values).scaled_point)
        return _Curvature(evaluation, self._fit.bound_precision, self.indices)


class _Curvature:
    """The Hessian H of the deviance at one point, with all parameters but `kept_indices` profiled.

    Steps and gradients are over all of (theta, t). The matrices span the retained parameters.

    Attributes
    ----------
    hessian
        Of the profile, which is the Schur complement of the block of the profiled parameters.
    """

    def __init__(
        self, evaluation: ModelEvaluation, bound_precision: Array, kept_indices: IndexArray
    ) -> None:
        self._parameters = parameters = evaluation.posterior.parameters
        self._elimination = evaluation.elimination
        hessian = evaluation.compute_hessian()[0] + np.diag(bound_precision)
        # Steps of (theta, t) become those of the points by the inverse of this triangular matrix.
        jacobian = evaluation.propagate_steps(np.eye(len(hessian)))
        self._to_point = -jacobian / jacobian.diagonal()
        np.fill_diagonal(self._to_point, 1 / jacobian.diagonal())
        hessian = 2 * self._to_point @ hessian @ self._to_point.T

        retained_indices = parameters.select_retained(np.arange(parameters.size))
        kept = self._kept = retained_indices.searchsorted(kept_indices)
        profiled = self._profiled = np.delete(np.arange(len(hessian)), kept)
        self._profiled_inverse = np.linalg.inv(hessian[profiled][:, profiled])
        cross_hessian = hessian[profiled][:, kept]
        self._regression = -self._profiled_inverse @ cross_hessian  # d profiled / d kept
        self.hessian = hessian[kept][:, kept] + cross_hessian.T @ self._regression

    def follow_profile(self, kept_step: Array) -> Array:
        """Return the step along the profile that changes the kept parameters by `kept_step`."""
        step = np.empty(len(self._to_point))
        step[self._kept], step[self._profiled] = kept_step, self._regression @ kept_step
        return self._expand_step(step, None)

    def compute_step(self, gradient: Array) -> tuple[Array, float, Array]:
        """Return the Newton step to the profile, its decrease, and the gradient of the profile."""
        parameters, reduced = self._parameters, gradient
        if parameters.eliminated_count:
            reduced = parameters.select_retained(gradient)
            eliminated_part = gradient - parameters.expand_retained(reduced)
            reduced = reduced + self._to_point @ self._elimination.reduce_gradient(eliminated_part)
        step = np.zeros(reduced.size)
        step[self._profiled] = -self._profiled_inverse @ reduced[self._profiled]
        step = self._expand_step(step, -gradient / 2)
        profile_gradient = reduced[self._kept] + reduced[self._profiled] @ self._regression
        return step, float(-step @ gradient / 2), profile_gradient

    def _expand_step(self, step: Array, log_density_gradient: Array | None) -> Array:
        """Add the steps of the eliminated parameters to one of the retained ones."""
        parameters = self._parameters
        if not parameters.eliminated_count:
            return step
        point_step = self._elimination.expand_step(step @ self._to_point, log_density_gradient)
        return parameters.expand_retained(step, point_step[parameters.eliminated_slice])


class _Point:
    """The deviance at one (theta, t). `LogPosterior.evaluate` takes (theta, y) instead."""

    def __init__(self, posterior: LogPosterior, values: Array) -> None:
        model, parameters = posterior.model, posterior.parameters
        self._posterior, self.values = posterior, values
        self._theta = values[None, parameters.nuisance_slice]
        self._truth = values[None, parameters.yield_slice]
        self._factors = model.compute_signal_factors(self._theta)
        self._yield_scale = model.compute_yield_scale(self._factors)
        self._yields = self._truth * self._yield_scale
        self._expected = model.compute_expected(self._theta, self._truth, self._factors)
        log_density = posterior.compute_log_density(self._theta, self._yields, self._expected)
        self.deviance = -2 * log_density.item()

    @property
    def scaled_point(self) -> Array:
        """The point of `LogPosterior.evaluate`."""
        return np.hstack([self._theta, self._yields / self._posterior.prior.scale])

    @cached_property
    def gradient(self) -> Array:
        """The gradient of the deviance with respect to (theta, t)."""
        posterior, theta, truth, factors = self._posterior, self._theta, self._truth, self._factors
        model, likelihood, parameters = posterior.model, posterior.likelihood, posterior.parameters
        score = likelihood.compute_score(likelihood.standardize(self._expected))
        wrt_expected = likelihood.unstandardize_gradient(score)
        gradient = model.compute_vjp(theta, truth, factors, wrt_expected)
        gradient[:, parameters.nuisance_slice] += posterior.compute_constraint_gradient(theta)
        if posterior.prior.whitening is not None:  # the penalty is a function of y = g(theta) t
            wrt_yields = posterior.prior.compute_gradient(self._yields)
            wrt_factors = (wrt_yields * truth) @ model.migration_fractions.T
            wrt_theta = model.compute_signal_factor_vjp(theta, factors, wrt_factors)
            gradient += np.hstack([wrt_theta, wrt_yields * self._yield_scale])
        return -2 * gradient[0]


class LinearCost(BinnedCost):
    """The cost of a fit without nuisance parameters or a penalty, in a third of the time."""

    def __init__(self, fit: FitResult, indices: IndexArray, origins: Array, units: Array) -> None:
        super().__init__(fit, indices, origins, units)
        model, self._likelihood = fit.posterior.model, fit.posterior.likelihood
        self._matrix = self._likelihood.standardize_jacobian(to_dense(model.response)) / units
        self._background = self._likelihood.standardize(model.compute_background(np.empty(0)))

    def __call__(self, values: Array) -> float:
        """Return the cost."""
        mean = self._matrix.dot(values) + self._background
        return -2 * float(self._likelihood.compute_log_likelihood(mean))

    def compute_gradient(self, values: Array) -> Array:
        """Return the gradient of the cost."""
        mean = self._matrix.dot(values) + self._background
        return -2 * self._likelihood.compute_score(mean).dot(self._matrix)


class DerivedBinCost:
    """`cost` with one more parameter, which a narrow Gaussian constraint ties to a derived bin.

    The profile in that parameter is the profile of the bin. Unlike a change of variables, this
    leaves the bounds of the truth bins as limits of Minuit's parameters.

    Parameters
    ----------
    truth_bin_matrix
        Converts the parameters of `cost` to flat truth bins, as [truth bin, parameter].
    error
        The error of the bin `bin_index` of `bins`, and the unit of the new parameter.
    """

    def __init__(
        self,
        cost: BinnedCost,
        truth_bin_matrix: Array,
        bins: DerivedBins,
        bin_index: int,
        error: float,
    ) -> None:
        self._cost, self._truth_bin_matrix = cost, truth_bin_matrix
        self._bins, self._bin_index, self._error = bins, bin_index, error

    def __call__(self, values: Array) -> float:
        """Return the cost."""
        return self._cost(values[:-1]) + self._compute_residual(values) ** 2

    def compute_gradient(self, values: Array) -> Array:
        """Return the gradient of the cost."""
        constraint_term = 2 * self._compute_residual(values) * self._differentiate_residual(values)
        return np.append(self._cost.compute_gradient(values[:-1]), 0) + constraint_term

    def compute_hessian(self, values: Array) -> Array:
        """Return a positive definite approximation to the Hessian of the cost."""
        slopes = self._differentiate_residual(values)
        hessian = 2 * np.outer(slopes, slopes)
        hessian[:-1, :-1] += self._cost.compute_hessian(values[:-1])
        return hessian

    def _compute_residual(self, values: Array) -> float:
        derived = self._bins.evaluate(self._truth_bin_matrix @ values[:-1])[self._bin_index]
        return (derived / self._error - values[-1]) / DERIVED_BIN_WIDTH

    def _differentiate_residual(self, values: Array) -> Array:
        spectrum = self._truth_bin_matrix @ values[:-1]
        gradient = self._bins.compute_gradients(spectrum, self._bin_index)
        return np.append(gradient @ self._truth_bin_matrix / self._error, -1) / DERIVED_BIN_WIDTH
