"""Interval limits, scans and contours by iminuit's MINOS, ``mnprofile`` and ``mncontour``.

MIGRAD starts at the maximum that Newton's method found. A parameter at its limit has zero slope
in Minuit's internal coordinates, so MIGRAD can stop too early and still report a valid minimum. A
profile is then too high, and an interval too narrow. Newton's method therefore solves the same
problem, and its solution replaces one of Minuit's that is invalid or has a lower likelihood.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from hepunfold.errors import InputError
from hepunfold.likelihood.fit_result import FitResult
from hepunfold.likelihood.minuit import (
    find_minos_limits,
    minimize_with_derivatives,
    scan_profile,
    trace_contour,
)
from hepunfold.likelihood.minuit_cost import BinnedCost, DerivedBinCost, LinearCost
from hepunfold.likelihood.newton_profile import NewtonProfile, check_deviance_gain
from hepunfold.likelihood.parameters import ParameterSet
from hepunfold.linalg import split_covariance
from hepunfold.progress import track_progress
from hepunfold.result.bin_maps import DerivedBins
from hepunfold.typing import Array, IndexArray

if TYPE_CHECKING:
    from iminuit import Minuit

# MINOS takes a time proportional to the fourth power of the number of bins: about a second here.
MAX_DEFAULT_BIN_COUNT = 64
# The elements of the Jacobian and the Hessian, to which the time of each call is proportional.
MAX_DEFAULT_MODEL_SIZE = 2_000_000
MAX_YIELD_COUNT = 500  # MINOS then takes seconds for each parameter
MAX_CONDITION_NUMBER = 1e6  # Minuit adds to the diagonal of a matrix with a larger one
# Minuit's transformation of a limit loses small values, so below this the unit is one event.
MIN_EVENT_WEIGHT = 1e-9
# Minuit has a parameter for each systematic if it then has at most this many in all.
MAX_PARAMETERS_WITH_SYSTEMATICS = 100
# Relative to a limit's distance from the best fit. MINOS stops within 1% of its target deviance, so
# it can miss the first tolerance if the profile is far from parabolic, but not the second.
LIMIT_RTOL, MINOS_RESOLUTION = 1e-3, 0.02
DEVIANCE_TOLERANCE = 1e-3  # absolute and relative, for a point of a scan
MIN_CONTOUR_SIZE = 24  # a smaller contour consists of some points of one of this size
RADIUS_RTOL, AREA_RTOL = 5e-3, 0.05  # of a contour; the area also depends on the choice of points

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class MinuitProfile(NewtonProfile):
    """The profiles of a fit. An index is that of a parameter in (theta, t).

    Attributes
    ----------
    coordinates
        The (origin, unit) of each systematic that Minuit shows as ``origin + unit * theta``.
    """

    coordinates: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def minuit(self) -> Minuit:
        """The fitted object, which the user may modify."""
        return self._public_fit[0]

    def find_limits(self, indices: IndexArray, sigmas: float) -> Array:
        """Return the limits of the parameters `indices`, as [lower or upper, parameter]."""
        newton_limits = super().find_limits(indices, sigmas)
        minuit, cost, columns = self._get_minuit(indices)
        with cost.start_from_best_fit():
            limits = find_minos_limits(minuit, columns, sigmas)
        limits = (limits - cost.origins[columns]) / cost.units[columns]
        bounds = self.fit.posterior.parameters.lower[indices], np.full(indices.size, np.inf)
        values = self.fit.evaluation.parameter_values[0, indices]
        return _select_limits(limits, newton_limits, values, np.array(bounds))

    def find_derived_limits(self, bins: DerivedBins, sigmas: float) -> Array:
        """Return the limits of `bins`, as [lower or upper, derived bin]."""
        newton_limits = super().find_derived_limits(bins, sigmas)
        parameters, cost = self.fit.posterior.parameters, self._build_cost()
        values, bounds = (
            bins.evaluate(self.best_spectrum),
            np.array([np.zeros_like(bins.maxima), bins.maxima]),
        )
        truth_bin_matrix = np.equal.outer(parameters.index_by_truth_bin, cost.indices) / cost.units
        names, start, errors, parameter_bounds = self._describe_parameters(cost)

        limits = newton_limits.copy()
        bin_indices = np.flatnonzero(newton_limits[0] < newton_limits[1]).tolist()
        for index in track_progress(bin_indices, "Bins"):
            distances = np.abs(newton_limits[:, index] - values[index]) / sigmas
            error = distances[distances > 0].min()
            with cost.start_from_best_fit():
                minuit = minimize_with_derivatives(
                    DerivedBinCost(cost, truth_bin_matrix, bins, index, error),
                    _make_unique([*names, "derived_bin"]),
                    np.append(start, values[index] / error),
                    np.append(errors, 1),
                    np.column_stack([parameter_bounds, [-np.inf, np.inf]]),
                )
                limits[:, [index]] = error * find_minos_limits(minuit, [len(names)], sigmas)
        return _select_limits(limits, newton_limits, values, bounds)

    def compute_deviances(self, index: int, values: Array) -> Array:
        """Return the profiled deviance at `values` of the parameter `index`."""
        newton_deviances = super().compute_deviances(index, values)
        minuit, cost, (column,) = self._get_minuit(np.array([index]))
        with cost.start_from_best_fit():
            costs = scan_profile(minuit, column, cost.origins[column] + cost.units[column] * values)
        deviances = costs + 2 * self.fit.evaluation.log_density
        check_deviance_gain(-np.nan_to_num(deviances).min())
        is_valid = deviances < newton_deviances + DEVIANCE_TOLERANCE * (1 + newton_deviances)
        _log_replacements("mnprofile", np.sum(~is_valid), is_valid.size)
        return np.maximum(np.where(is_valid, deviances, newton_deviances), 0)

    def find_contour(self, indices: IndexArray, max_deviance: float, size: int) -> Array:
        """Return `size` points [point, 2] of a contour of two parameters, counterclockwise."""
        traced_size = max(size, MIN_CONTOUR_SIZE)
        selection = np.arange(size) * traced_size // size
        newton_curve = super().find_contour(indices, max_deviance, traced_size)
        cost = self._build_cost(indices)
        minuit, columns = self._run_migrad(cost), _find_columns(cost, indices)
        origins, units = cost.origins[columns], cost.units[columns]
        cov = self.compute_covariance(indices) * np.outer(units, units)
        with cost.start_from_best_fit():
            curve = trace_contour(minuit, columns, cov, max_deviance, traced_size)
        if curve is not None:
            curve = (curve[:: 1 if _compute_area(curve) > 0 else -1] - origins) / units
        if curve is None or not _encloses_curve(curve, newton_curve):
            _log_replacements("mncontour", size, size)
            curve = newton_curve
        return curve[selection]

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @cached_property
    def _public_fit(self) -> tuple[Minuit, BinnedCost, tuple[Any, ...]]:
        cost = self._build_cost()
        minuit = self._run_migrad(cost)
        return minuit, cost, _get_settings(minuit)

    def _get_minuit(self, indices: IndexArray) -> tuple[Minuit, BinnedCost, list[int]]:
        """Return a fitted object with the parameters `indices`, its cost, and their indices there.

        It is `minuit`, unless that lacks one of the parameters or the user has modified it.
        """
        minuit, cost, settings = self._public_fit
        if _get_settings(minuit) != settings or not np.isin(indices, cost.indices).all():
            cost = self._build_cost(indices)
            minuit = self._run_migrad(cost)
        return minuit, cost, _find_columns(cost, indices)

    def _build_cost(self, required_indices: Sequence[int] | IndexArray = ()) -> BinnedCost:
        parameters = self.fit.posterior.parameters
        if parameters.yield_count > MAX_YIELD_COUNT:
            raise InputError(
                f"Minuit is limited to {MAX_YIELD_COUNT} truth bins, and this fit has "
                f"{parameters.yield_count}. Intervals, scans and contours work with "
                'interval_backend="newton".'
            )
        indices = _select_parameters(parameters, required_indices)
        coordinates = [self.coordinates.get(parameters.names[index], (0, 1)) for index in indices]
        origins, units = np.array(coordinates, dtype=float).T
        event_weight = np.median(self.fit.posterior.likelihood.event_weights)
        yield_unit = 1 / event_weight if event_weight < MIN_EVENT_WEIGHT else 1
        origins[: parameters.yield_count], units[: parameters.yield_count] = 0, yield_unit
        is_linear = not parameters.nuisance_count and self.fit.posterior.prior.whitening is None
        return (LinearCost if is_linear else BinnedCost)(self.fit, indices, origins, units)

    def _describe_parameters(self, cost: BinnedCost) -> tuple[list[str], Array, Array, Array]:
        """Return the names, the best values, the errors and the bounds of Minuit's parameters."""
        parameters, indices = self.fit.posterior.parameters, cost.indices
        return (
            _make_unique([parameters.names[index] for index in indices]),
            cost.origins + cost.units * self.fit.evaluation.parameter_values[0, indices],
            cost.units * self.fit.approximation.errors[indices],
            np.array([parameters.lower[indices], parameters.upper[indices]]),
        )

    def _run_migrad(self, cost: BinnedCost) -> Minuit:
        with cost.start_from_best_fit():
            minuit = minimize_with_derivatives(cost, *self._describe_parameters(cost))
        assert minuit.fval is not None
        check_deviance_gain(-2 * self.fit.evaluation.log_density[0] - minuit.fval)
        return minuit


def is_suited_to_minuit(fit: FitResult) -> bool:
    """Return True if `fit` is small enough for Minuit, and well enough conditioned."""
    parameters = fit.posterior.parameters
    row_count = fit.posterior.model.bin_count + parameters.retained.size
    is_model_large = row_count * parameters.retained.size > MAX_DEFAULT_MODEL_SIZE
    if is_model_large or parameters.truth_bin_indices.size > MAX_DEFAULT_BIN_COUNT:
        return False
    cov = NewtonProfile(fit).compute_covariance(_select_parameters(parameters))
    eigenvalues = np.linalg.eigvalsh(split_covariance(cov)[0])
    return bool(eigenvalues[-1] < MAX_CONDITION_NUMBER * eigenvalues[0])


def _select_parameters(
    parameters: ParameterSet, required_indices: Sequence[int] | IndexArray = ()
) -> IndexArray:
    """Return the indices of the yields, followed by free rates and, if few, the systematics."""
    is_included = parameters.constraint_precisions == 0
    if len(parameters.systematic_names) + parameters.yield_count <= MAX_PARAMETERS_WITH_SYSTEMATICS:
        is_included[parameters.systematic_slice] = True
    is_included[list(required_indices)] = True
    return np.roll(np.flatnonzero(is_included), parameters.yield_count)


def _find_columns(cost: BinnedCost, indices: IndexArray) -> list[int]:
    """Return the index among Minuit's parameters of each of the parameters `indices`."""
    return np.equal.outer(indices, cost.indices).argmax(1).tolist()


def _get_settings(minuit: Minuit) -> tuple[Any, ...]:
    """Return the state of `minuit` on which a profile depends."""
    return (
        minuit.fmin,
        [(item.value, item.is_fixed, item.lower_limit, item.upper_limit) for item in minuit.params],
        minuit.errordef,
        minuit.tol,
        minuit.strategy.strategy,
        minuit.precision,
    )


def _make_unique(names: Sequence[str]) -> list[str]:
    """Append underscores to a name that occurred before, such as a systematic ``"truth_0"``."""
    unique_names: list[str] = []
    for name in names:
        unique_name = name
        while unique_name in unique_names:
            unique_name += "_"
        unique_names.append(unique_name)
    return unique_names


def _select_limits(
    minos_limits: Array, newton_limits: Array, values: Array, bounds: Array
) -> Array:
    """Return `minos_limits`, with `newton_limits` where those are invalid, narrow or imprecise.

    A limit far beyond Newton's means that MINOS found a higher profile likelihood there.
    """
    signs = np.array([[-1], [1]])
    distances, excess = signs * (newton_limits - values), signs * (minos_limits - newton_limits)
    is_valid = (np.abs(excess) <= LIMIT_RTOL * distances) | (excess > MINOS_RESOLUTION * distances)
    is_at_bound = newton_limits == bounds  # Minuit's transformation only approaches a bound
    _log_replacements("MINOS", np.sum(~is_valid & ~is_at_bound), is_valid.size)
    return np.clip(np.where(is_valid & ~is_at_bound, minos_limits, newton_limits), *bounds)


def _compute_area(curve: Array) -> float:
    """Return the area of a polygon, which is negative if it is clockwise."""
    (x, y), (next_x, next_y) = (curve - curve[0]).T, (np.roll(curve, -1, 0) - curve[0]).T
    return float(x @ next_y - y @ next_x) / 2


def _encloses_curve(curve: Array, inner_curve: Array) -> bool:
    """Return True if no point of `curve` is inside `inner_curve`, and its area is no smaller.

    Both are counterclockwise polygons, and `inner_curve` is convex.
    """
    center = inner_curve.mean(0)
    normals = (np.roll(inner_curve, -1, 0) - inner_curve)[:, ::-1] * [1, -1]
    edge_distances = np.vecdot(normals, inner_curve - center)
    is_edge = edge_distances > 1e-3 * edge_distances.max()  # points coincide in a corner
    radii = ((curve - center) @ normals[is_edge].T / edge_distances[is_edge]).max(1, initial=0)
    min_area = (1 - AREA_RTOL) * _compute_area(inner_curve)
    return bool(radii.min() > 1 - RADIUS_RTOL) and _compute_area(curve) > min_area


def _log_replacements(algorithm: str, count: int, total_count: int) -> None:
    if count:
        _logger.info(
            "Newton's method gave %d of %d points, at which %s failed",
            count,
            total_count,
            algorithm,
        )
