"""Interval limits, scans and contours by constrained Newton steps, for many points at once.

A limit is the extremum of a quantity over the points whose deviance -2 ln(L / L_max) is at most
z^2. It costs about one fit (Venzon and Moolgavkar; see `newton_step`).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from hepunfold.errors import FitError
from hepunfold.likelihood.active_set import find_limit_points
from hepunfold.likelihood.fit_result import FitResult
from hepunfold.likelihood.log_posterior import ModelEvaluation
from hepunfold.likelihood.newton import maximize_log_posterior
from hepunfold.likelihood.newton_step import LinearConstraint
from hepunfold.linalg import compute_matrix_power, split_covariance
from hepunfold.progress import track_progress
from hepunfold.result.bin_maps import DerivedBins
from hepunfold.typing import Array, IndexArray

# In sigmas. The interior-point method cannot reach a bound, so it aims at this distance from it.
BOUND_TOLERANCE = 1e-6
CORRELATION_JITTER = 1e-12  # makes the correlation of a degenerate pair invertible
SADDLE_OFFSET = 0.3  # Newton steps would not leave a saddle point at theta = 0, so they start here
# Both are far above the convergence tolerances of the fits, and far below a visible effect.
MAX_DEVIANCE_GAIN = 0.01  # of a constrained fit over the best fit
SIDE_TOLERANCE = 1e-3  # in sigmas, of a limit beyond the best fit

# With fewer parameters, a limit that needs Hessians of its own takes about a millisecond.
MIN_ACTIVE_SET_PARAMETER_COUNT = 65
MAX_BATCH_BIN_COUNT = 250  # limits the memory, as each limit has a few rows of all parameters

# The limit of a fraction converges quadratically. It is final once it moves by less than this
# fraction of its distance from the best fit, which leaves an error of about the square.
LINEARIZATION_RTOL, MAX_LINEARIZATIONS = 3e-3, 30
ROUNDING_RTOL = 1e-11  # a smaller relative change of a derived bin is a rounding error


@dataclass(frozen=True, eq=False)
class NewtonProfile:
    """The profiles of a fit. An index is that of a parameter in (theta, t)."""

    fit: FitResult

    @property
    def best_spectrum(self) -> Array:
        """The flat truth bins at the maximum."""
        return self.fit.posterior.parameters.expand_to_truth_bins(self.fit.evaluation.truth[0])

    def find_limits(self, indices: IndexArray, sigmas: float) -> Array:
        """Return the limits of the parameters `indices`, as [lower or upper, parameter]."""
        return _solve_in_batches(partial(self._find_parameter_limits, sigmas), indices)

    def find_derived_limits(self, bins: DerivedBins, sigmas: float) -> Array:
        """Return the limits of `bins`, as [lower or upper, derived bin]."""
        find_limits = partial(self._find_bin_limits, bins, sigmas)
        return _solve_in_batches(find_limits, np.arange(bins.maxima.size))

    def _find_parameter_limits(self, sigmas: float, indices: IndexArray) -> Array:
        weights = _build_unit_weights(indices, self.fit.approximation.errors)
        extrema = self._find_extrema(np.concatenate([-weights, weights]), sigmas**2)
        return extrema.reshape(2, indices.size, -1)[:, np.arange(indices.size), indices]

    def _find_bin_limits(self, bins: DerivedBins, sigmas: float, bin_indices: IndexArray) -> Array:
        """Return the limits of some derived bins.

        A fraction is linearized again at each extremum, which is Dinkelbach's method (Management
        Science 13, 1967).
        """
        parameters, best_spectrum = self.fit.posterior.parameters, self.best_spectrum
        signs = np.repeat([-1, 1], bin_indices.size)
        bin_indices = np.tile(bin_indices, 2)
        values = bins.evaluate(best_spectrum)[bin_indices]
        bounds = np.where(signs > 0, bins.maxima[bin_indices], 0)

        limits, active = values.copy(), np.arange(values.size)
        spectra = np.tile(best_spectrum, (values.size, 1))
        for _ in range(MAX_LINEARIZATIONS):
            weights = signs[active, None] * self.differentiate_bins(
                bins, spectra, bin_indices[active]
            )
            errors = self.compute_errors(weights)
            can_move = (errors > ROUNDING_RTOL * limits[active]) & (
                np.abs(limits - bounds)[active] > BOUND_TOLERANCE * errors
            )
            if not (active := active[can_move]).size:
                break
            extrema = self._find_extrema(weights[can_move] / errors[can_move, None], sigmas**2)
            spectra = parameters.expand_to_truth_bins(extrema[:, parameters.yield_slice])
            candidates = bins.evaluate(spectra)[np.arange(active.size), bin_indices[active]]
            gains = np.maximum(signs[active] * (candidates - limits[active]), 0)
            limits[active] += signs[active] * gains
            is_moving = gains > LINEARIZATION_RTOL * np.abs(limits - values)[active]
            active, spectra = active[is_moving], spectra[is_moving]
            if bins.is_linear or not active.size:
                break
        else:
            raise _create_convergence_error(f"{active.size} limits of normalized bins")
        return limits.reshape(2, -1)

    def compute_deviances(self, index: int, values: Array) -> Array:
        """Return the profiled deviance at `values` of the parameter `index`."""
        errors, lower_bounds = self.fit.approximation.errors, self.fit.posterior.parameters.lower
        constraint = LinearConstraint(
            weights=_build_unit_weights(np.full(values.size, index), errors),
            targets=np.maximum(
                values / errors[index], lower_bounds[index] / errors[index] + BOUND_TOLERANCE
            ),
        )
        log_densities = self._solve_constrained(constraint).log_density
        return np.maximum(2 * (self.fit.evaluation.log_density - log_densities), 0)

    def find_contour(self, indices: IndexArray, max_deviance: float, size: int) -> Array:
        """Return `size` points [point, 2] of a contour of two parameters, counterclockwise."""
        weights = np.zeros((size, self.fit.posterior.parameters.size))
        weights[:, indices] = build_contour_normals(self.compute_covariance(indices), size)
        return self._find_extrema(weights, max_deviance)[:, indices]

    def differentiate_bins(
        self, bins: DerivedBins, spectra: Array, bin_indices: IndexArray
    ) -> Array:
        """Return `DerivedBins.compute_gradients` with respect to (theta, t)."""
        parameters = self.fit.posterior.parameters
        truth_bins = parameters.truth_bin_indices
        gradients = bins.compute_gradients(spectra, bin_indices)[:, truth_bins]
        gradients[np.abs(gradients) < ROUNDING_RTOL * np.abs(gradients).max(1, keepdims=True)] = 0
        weights = np.zeros((bin_indices.size, parameters.size))
        weights[:, parameters.index_by_truth_bin[truth_bins]] = gradients
        return weights

    def compute_errors(self, weights: Array) -> Array:
        """Return the parabolic error of each ``weights @ (theta, t)``."""
        weights = self.fit.posterior.parameters.select_retained(weights)
        return np.sqrt(np.maximum(np.vecdot(weights @ self.fit.approximation.cov, weights), 0))

    def compute_covariance(self, indices: IndexArray) -> Array:
        """Return the covariance of the parameters `indices`."""
        parameters = self.fit.posterior.parameters
        rows = parameters.select_retained(np.arange(parameters.size)).searchsorted(indices)
        return self.fit.approximation.cov[np.ix_(rows, rows)]

    def _find_extrema(self, weights: Array, max_deviance: float) -> Array:
        """Return the (theta, t) that maximize each ``weights @ (theta, t)`` within a deviance."""
        best_fit, errors = self.fit.evaluation, self.fit.approximation.errors
        is_yield = self.fit.posterior.parameters.is_yield
        # A sum of yields with negative weights cannot exceed 0, which it reaches at their bounds.
        is_bounded = (weights[:, is_yield] <= 0).all(1) & ~weights[:, ~is_yield].any(1)
        targets = np.where(is_bounded, BOUND_TOLERANCE * (weights * errors).sum(1), np.inf)
        constraint = LinearConstraint(weights, targets, best_fit.log_density[0] - max_deviance / 2)

        extrema = np.repeat(best_fit.parameter_values, len(weights), axis=0)
        if (is_below_target := constraint.evaluate(best_fit) < targets).any():
            solution = self._solve_constrained(constraint[is_below_target])
            extrema[is_below_target] = solution.parameter_values
        if np.any(np.vecdot(extrema - best_fit.parameter_values, weights) < -SIDE_TOLERANCE):
            raise _create_multiple_maxima_error("a limit is on the wrong side of the best fit")
        is_sum_zero = np.vecdot(extrema, weights) > 2 * targets
        is_zero = is_yield & (extrema < 2 * BOUND_TOLERANCE * errors)
        return np.where(is_zero | is_sum_zero[:, None] & (weights < 0), 0, extrema)

    def _solve_constrained(self, constraint: LinearConstraint) -> ModelEvaluation:
        """Maximize the log posterior under each row of `constraint`."""
        fit, offset = self.fit, np.zeros(self.fit.point.size)
        offset[fit.posterior.parameters.nuisance_slice] = (
            SADDLE_OFFSET * fit.posterior.model.has_saddle
        )
        points = np.tile(fit.point + offset, (len(constraint.targets), 1))
        converged = np.zeros(len(points), dtype=bool)
        is_large = fit.point.size >= MIN_ACTIVE_SET_PARAMETER_COUNT
        if is_large and constraint.min_log_density is not None and not offset.any():
            limit_points, converged = find_limit_points(fit, constraint)
            points[converged] = limit_points[converged]
        if (remaining := np.flatnonzero(~converged)).size:
            points[remaining], converged[remaining] = maximize_log_posterior(
                fit.posterior,
                points[remaining],
                fit.reduced_cov,
                fit.interior_point + offset,
                constraint[remaining],
            )
        if not converged.all():
            raise _create_convergence_error(
                f"{np.sum(~converged)} of {converged.size} constrained fits"
            )
        solution = fit.posterior.evaluate(points)
        check_deviance_gain(2 * (solution.log_density - fit.evaluation.log_density).max())
        return solution


def build_contour_normals(cov: Array, size: int) -> Array:
    """Return `size` directions [direction, 2] of unit variance, uniform after whitening."""
    correlation, errors = split_covariance(cov)
    whitening = compute_matrix_power(correlation + CORRELATION_JITTER * np.eye(2), -0.5)
    angles = np.linspace(0, 2 * np.pi, size, endpoint=False)
    return np.column_stack([np.cos(angles), np.sin(angles)]) @ whitening / errors


def check_deviance_gain(gain: float) -> None:
    """Raise a `FitError` if another point has a deviance `gain` below that of the best fit."""
    if gain > MAX_DEVIANCE_GAIN:
        raise _create_multiple_maxima_error(
            f"another point has a deviance {gain:.3g} below that of the best fit"
        )


def _create_multiple_maxima_error(evidence: str) -> FitError:
    return FitError(
        f"The likelihood could not be profiled: {evidence}, so the likelihood has several maxima. "
        "Check the chi2 and the pulls: the model probably does not describe the data."
    )


def _create_convergence_error(subject: str) -> FitError:
    return FitError(
        f"The likelihood could not be profiled: {subject} did not converge. Use a lower level or "
        'a narrower scan, or method="fbu".'
    )


def _solve_in_batches(find_limits: Callable[[IndexArray], Array], indices: IndexArray) -> Array:
    batches = np.array_split(indices, math.ceil(indices.size / MAX_BATCH_BIN_COUNT))
    return np.hstack([find_limits(batch) for batch in track_progress(batches, "Batches of bins")])


def _build_unit_weights(indices: IndexArray, errors: Array) -> Array:
    """Return constraint weights that select each of `indices` in units of its error."""
    return (indices[:, None] == np.arange(errors.size)) / errors
