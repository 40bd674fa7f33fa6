"""A profile likelihood that is widened by the uncertainties that were not fitted.

Along any direction, the distance to a limit of the fit and the shifts are added in quadrature.
That is exact for a Gaussian likelihood, and keeps the asymmetry of any other.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hepunfold.likelihood.newton_profile import NewtonProfile, build_contour_normals
from hepunfold.likelihood.parameter_shifts import ParameterShifts
from hepunfold.likelihood.profile import ProfileLikelihood
from hepunfold.linalg import safe_divide
from hepunfold.result.bin_maps import DerivedBins
from hepunfold.result.intervals import widen_limits
from hepunfold.typing import Array, IndexArray

MAX_SCAN_ITERATIONS = 20  # one suffices for a parabola; at a bound, each halves the error
SCAN_RTOL = 1e-4  # of a scanned value's distance from the best fit
MIN_VERTEX_COUNT = 100  # of a fitted contour, so that a vertex is within 0.05% of each extremum


@dataclass(frozen=True, eq=False, kw_only=True)
class ShiftedProfileLikelihood(ProfileLikelihood):
    """The parameters are (theta, t), followed by the unfitted systematics, except families."""

    shifts: ParameterShifts

    @cached_property
    def _unfitted_names(self) -> list[str]:
        indices = self.shifts.index_by_source.items()
        return [source for source, index in indices if source != "data" and isinstance(index, int)]

    @cached_property
    def _shift_factor(self) -> Array:
        """`shifts.factor`, with a column for each systematic that was not fitted."""
        factor = self.shifts.factor
        return np.hstack([factor, np.eye(len(factor), len(self._unfitted_names))])

    def _get_systematic_indices(self) -> dict[str, int]:
        indices = enumerate(self._unfitted_names, self.shifts.parameter_count)
        return super()._get_systematic_indices() | {name: index for index, name in indices}

    def _find_limits(self, solver: NewtonProfile, indices: IndexArray, sigmas: float) -> Array:
        if indices[0] >= self.shifts.parameter_count:  # one systematic, for a scan
            return np.array([[-sigmas], [sigmas]])
        limits = solver.find_limits(indices, sigmas)
        values = self.fit.evaluation.parameter_values[0, indices]
        limits = widen_limits(limits, values, sigmas * np.sqrt(self.shifts.variances[indices]))
        return np.maximum(limits, self.fit.posterior.parameters.lower[indices])

    def _find_derived_limits(self, bins: DerivedBins, sigmas: float) -> Array:
        spectrum = self._solver.best_spectrum
        gradients = self._solver.differentiate_bins(bins, spectrum, np.arange(bins.maxima.size))
        errors = np.linalg.norm(gradients @ self.shifts.factor.T, axis=1)
        limits = super()._find_derived_limits(bins, sigmas)
        return widen_limits(limits, bins.evaluate(spectrum), sigmas * errors).clip(0, bins.maxima)

    def _compute_deviances(self, index: int, values: Array) -> Array:
        """Find the points of the fitted profile whose widened distances are those of `values`."""
        if index >= self.shifts.parameter_count:
            return values**2
        best_value = self.fit.evaluation.parameter_values[0, index]
        shift_variance, error = self.shifts.variances[index], self.fit.approximation.errors[index]
        distances = values - best_value

        def compute_ratios(solver: NewtonProfile, fitted_distances: Array) -> tuple[Array, Array]:
            deviances = solver.compute_deviances(index, best_value + fitted_distances)
            widened_distances = np.sqrt(fitted_distances**2 + deviances * shift_variance)
            return deviances, safe_divide(np.abs(distances), widened_distances, fill=1)

        # Newton's method locates the points with either backend, as it is faster.
        fitted_distances = distances * error / np.sqrt(error**2 + shift_variance)
        for _ in range(MAX_SCAN_ITERATIONS):
            deviances, ratios = compute_ratios(NewtonProfile(self.fit), fitted_distances)
            if np.all(
                np.abs(ratios - 1) * np.abs(distances) <= SCAN_RTOL * (error + abs(distances))
            ):
                break
            fitted_distances = fitted_distances * ratios
        if self.backend != "newton":
            deviances, ratios = compute_ratios(self._solver, fitted_distances)
        return deviances * ratios**2

    def _find_contour(self, indices: IndexArray, max_deviance: float, size: int) -> Array:
        """Widen the extremum of the fitted contour in each of `size` directions."""
        is_fitted = indices < self.shifts.parameter_count
        fitted_indices, factor = indices[is_fitted], self._shift_factor[:, indices]
        center, lower_bounds, cov = np.zeros(2), np.full(2, -np.inf), factor.T @ factor
        center[is_fitted] = self.fit.evaluation.parameter_values[0, fitted_indices]
        lower_bounds[is_fitted] = self.fit.posterior.parameters.lower[fitted_indices]
        cov[np.ix_(is_fitted, is_fitted)] += self._solver.compute_covariance(fitted_indices)

        # With fewer than two fitted parameters, the contour is an interval or a point.
        vertices = np.tile(center, (2, 1))
        if is_fitted.all():
            vertices = super()._find_contour(indices, max_deviance, max(size, MIN_VERTEX_COUNT))
        elif is_fitted.any():
            vertices[:, is_fitted] = self._solver.find_limits(fitted_indices, np.sqrt(max_deviance))
        normals = build_contour_normals(cov, size)
        steps = (vertices - center)[(normals @ (vertices - center).T).argmax(1)]

        # The extremum is the gradient of the widened distance with respect to the normal.
        distances, shifts = np.vecdot(normals, steps)[:, None], normals @ factor.T
        widened_distances = np.sqrt(distances**2 + max_deviance * (shifts**2).sum(1, keepdims=True))
        gradients = distances * steps + max_deviance * shifts @ factor
        return np.maximum(center + safe_divide(gradients, widened_distances), lower_bounds)
