"""Maximum-likelihood fits with a learned likelihood ratio.

The covariance is the sum of that of the data and that of the training. With event weights, the
former is the sandwich estimator (Langenbruch, arXiv:1911.01303). Intervals, scans and contours use
the profile likelihood, scaled in each direction to match the total covariance.
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.errors import InputError, check_count, check_level, warn
from hepunfold.likelihood.intervals import find_interval_limit
from hepunfold.likelihood.minuit import find_minos_limits, minimize_in_unit_cube, scan_profile
from hepunfold.linalg import compute_chi2, compute_matrix_power, make_read_only
from hepunfold.progress import report_progress
from hepunfold.ratios.events import EventsLike, read_weights
from hepunfold.ratios.hypothesis_test import (
    Hypothesis,
    HypothesisTest,
    Simulator,
    run_hypothesis_test,
)
from hepunfold.ratios.likelihood import (
    GaussianConstraint,
    ParametricRatioModel,
    UnbinnedLikelihood,
)
from hepunfold.ratios.parameter_spaces import (
    BoundedSpace,
    ByParameter,
    ParameterValues,
    SimplexSpace,
    ValuesByIndex,
)
from hepunfold.statistics import ONE_SIGMA, convert_level_to_sigmas
from hepunfold.table import Table
from hepunfold.typing import Array, FloatArray

if TYPE_CHECKING:
    from iminuit import Minuit

MINOS_RTOL = 1e-3  # of the deviance at a limit; MINOS itself stops within 1%
BOUND_TOLERANCE_SIGMAS = 0.01  # a value this close to a bound is considered to be at the bound
SCAN_SIGMAS, SCAN_POINT_COUNT = 3, 41  # the default range and resolution of a scan
MIN_CONTOUR_POINTS, MAX_CONTOUR_POINTS = 4, 10_000
MAX_CONTOUR_SIGMAS = 1000.0  # ends the search along a direction that a bound blocks
MAX_TOY_COUNT = 10**8


class Fit:
    """The maximum of ``sum_i w_i log r(x_i | parameters)``, found by iminuit.

    Parameters are identified by name or index. Intervals, scans, contours and tests profile all
    parameters that they do not name, so any parameter can be a nuisance parameter.

    Parameters
    ----------
    observed, weight
        The events. With weights, the errors and intervals follow the sandwich formula.
    fixed
        ``{parameter: value}`` for parameters that are not fitted.
    constraints
        ``{parameter: (mean, sigma)}`` from auxiliary measurements.

    Attributes
    ----------
    names, values, errors, cov
        Over all parameters. The errors are the total of the following two.
    data_errors, data_cov
        From the observed events and the constraints.
    estimator_errors, estimator_cov
        From the training: its finite samples and its randomness. All fits of one model share it.
    """

    def __init__(
        self,
        model: ParametricRatioModel,
        observed: EventsLike,
        weight: ArrayLike | None = None,
        fixed: ByParameter[float] | None = None,
        constraints: ByParameter[tuple[float, float]] | None = None,
    ) -> None:
        self._model = model
        self._space = model.space
        self.names = model.space.names
        events = model.features.read_events(observed, "observed")
        weights = _read_effective_weights(weight, len(events))
        functions = model.build_log_ratio_functions(events)
        self._fixed = self._space.read_values(fixed or {})
        self._likelihood = UnbinnedLikelihood(
            self._space, functions[0], weights, _read_constraints(constraints or {}, self._space)
        )
        self.values = make_read_only(self._find_maximum(self._fixed))

        basis = self._space.compute_tangent_basis(self.values, self._fixed)
        if not len(basis):
            raise InputError(f"fixed={fixed!r} leaves no free parameter. Fix fewer parameters.")
        inverse_hessian = self._likelihood.compute_inverse_hessian(self.values, basis)
        sensitivity = inverse_hessian @ basis  # d values / d (sum of the scores)
        self._hessian_cov = data_cov = basis.T @ sensitivity
        if np.ptp(weights):
            influences = functions[0].compute_scores(self.values, basis) @ sensitivity
            data_cov = self._compute_sandwich_cov(self._hessian_cov, influences)
        mean_score_cov = model.compute_mean_score_cov(functions, weights, self.values, basis)
        estimator_cov = weights.sum() ** 2 * sensitivity.T @ mean_score_cov @ sensitivity

        self.data_cov, self.data_errors = _freeze_with_errors(data_cov)
        self.estimator_cov, self.estimator_errors = _freeze_with_errors(estimator_cov)
        self.cov, self.errors = _freeze_with_errors(data_cov + estimator_cov)
        self._warn_if_unreliable()

    def _find_maximum(self, fixed: ValuesByIndex) -> Array:
        """Maximize the likelihood from the best of the model's starting points."""
        cube_maps = (
            self._space.map_to_unit_cube(point, fixed) for point in self._model.starting_points
        )
        feasible_points = (cube_map.to_point(cube_map.start) for cube_map in cube_maps)
        start = min(feasible_points, key=self._likelihood.compute_cost)
        return self._likelihood.minimize_cost(start, fixed)

    def _compute_sandwich_cov(self, hessian_cov: Array, influences: Array) -> Array:
        """Return ``H^-1 (sum_i w_i^2 s_i s_i' + P) H^-1``, with the constraints' precision P."""
        event_cov = (influences.T * self._likelihood.weights**2) @ influences
        constraint_cov = sum(
            np.outer(hessian_cov[index], hessian_cov[index]) / constraint.sigma**2
            for index, constraint in self._likelihood.constraints.items()
        )
        return event_cov + constraint_cov

    def _compute_variance_ratio(self, cov: Array, offsets: Array, indices: list[int]) -> float:
        """Return the ratio of `cov` to the inverse Hessian along `offsets` in some parameters.

        A quadratic deviance that is divided by it equals the chi-square of `offsets` under `cov`.
        """
        block = np.ix_(indices, indices)
        hessian_chi2, _ = compute_chi2(offsets[indices], self._hessian_cov[block])
        chi2, _ = compute_chi2(offsets[indices], cov[block])
        return hessian_chi2 / chi2 if hessian_chi2 > 0 and chi2 > 0 else 1.0

    def _warn_if_unreliable(self) -> None:
        bound_distances = np.minimum(self.values - self._space.low, self._space.high - self.values)
        has_physical_bounds = isinstance(self._space, SimplexSpace)
        for index, name in enumerate(self.names):
            error, estimator_error = self.data_errors[index], self.estimator_errors[index]
            if bound_distances[index] < BOUND_TOLERANCE_SIGMAS * error and not has_physical_bounds:
                warn(
                    f"{name} = {self.values[index]:g} is at the edge of the training range. Unless "
                    "that is a physical limit, train on a wider range."
                )
            if estimator_error > error > 0:
                warn(
                    f"The training error of {name}, {estimator_error:.2g}, exceeds its error "
                    f"from the data, {error:.2g}. Training on more events would reduce the total."
                )

    def _get_bounds(self, index: int) -> tuple[float, float]:
        """Return the range of a free parameter, given the values of the fixed ones."""
        start, to_point = self._space.map_to_unit_cube(self.values, self._fixed, [index])
        return to_point(np.zeros_like(start))[index], to_point(np.ones_like(start))[index]

    def _merge_with_fixed(self, values: ParameterValues) -> ValuesByIndex:
        """Return the fixed values, updated with `values` and validated together."""
        return self._space.read_values(self._fixed | self._space.read_values(values))

    def index(self, parameter: int | str) -> int:
        """Return the index of a parameter in `values`."""
        return self._space.get_index(parameter)

    @report_progress("Finding intervals")
    def interval(self, level: float = ONE_SIGMA) -> tuple[FloatArray, FloatArray]:
        """Return the (lower, upper) limits of each parameter's profile-likelihood interval."""
        check_level(level)
        sigmas = convert_level_to_sigmas(level)
        limits = np.array([self.values, self.values])
        for index in np.flatnonzero(self.errors).tolist():
            limits[:, index] = self._find_interval_limits(index, sigmas)
        return limits[0], limits[1]

    def _find_interval_limits(self, index: int, sigmas: float) -> list[float]:
        """Run MINOS. Brent's method finds a limit that MINOS misses, as it can near a bound."""

        def compute_deviance(value: float) -> float:
            return self.deviance({index: value})

        def is_accurate(limit: float) -> bool:
            return np.isfinite(limit) and abs(compute_deviance(limit) / sigmas**2 - 1) < MINOS_RTOL

        minuit, variance_ratio = self._run_migrad(index)
        low, high = bounds = self._get_bounds(index)
        coordinates = find_minos_limits(minuit, [0], sigmas * np.sqrt(variance_ratio))[:, 0]
        best_value, error = self.values[index], self.errors[index]
        return [
            limit
            if is_accurate(limit)
            else find_interval_limit(compute_deviance, best_value, error, sigmas, bound)
            for limit, bound in zip(low + (high - low) * coordinates, bounds, strict=True)
        ]

    def _run_migrad(self, index: int) -> tuple[Minuit, float]:
        """Return a fit whose first coordinate spans parameter `index`, and its variance ratio."""
        start, to_point = self._space.map_to_unit_cube(self.values, self._fixed, [index])
        minuit = minimize_in_unit_cube(
            lambda coordinates: self._likelihood.compute_cost(to_point(coordinates)), start
        )
        return minuit, self._compute_variance_ratio(self.cov, self.errors, [index])

    def deviance(self, values: ParameterValues) -> float:
        """Return ``-2 log(L / L_max)`` at a point, or profiled at ``{parameter: value}``.

        It is scaled to include the training error and the effect of the weights.
        """
        likelihood, tested_values = self._likelihood, self._space.read_values(values)
        point = likelihood.minimize_cost(self.values, self._merge_with_fixed(tested_values))
        cost_increase = likelihood.compute_cost(point) - likelihood.compute_cost(self.values)
        offsets, indices = point - self.values, list(tested_values)
        return cost_increase / self._compute_variance_ratio(self.cov, offsets, indices)

    @report_progress("Scanning the likelihood")
    def scan(
        self, parameter: int | str = 0, values: ArrayLike | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return values of a parameter, by default within 3 sigma, and the `deviance` at each."""
        index = self.index(parameter)
        if values is None:
            if not self.errors[index]:
                raise InputError(f"{self.names[index]} is fixed, so scan needs explicit values.")
            scan_range = self.values[index] + SCAN_SIGMAS * self.errors[index] * np.array([-1, 1])
            low, high = np.clip(scan_range, *self._get_bounds(index))
            values = np.linspace(low, high, SCAN_POINT_COUNT)
        grid = np.atleast_1d(np.asarray(values, dtype=float))
        deviances = self._scan_with_minuit(index, grid)
        for row in np.flatnonzero(np.isnan(deviances)):
            deviances[row] = self.deviance({index: grid[row]})
        return grid, deviances

    def _scan_with_minuit(self, index: int, grid: Array) -> Array:
        """Return the deviances by ``mnprofile``, with NaN where it fails or does not apply."""
        deviances = np.full(grid.shape, np.nan)
        if not self.errors[index]:
            return deviances
        minuit, variance_ratio = self._run_migrad(index)
        assert minuit.fmin is not None
        # Each minimization starts at the best fit, and may not leave a bound there.
        if minuit.valid and not minuit.fmin.has_parameters_at_limit:
            low, high = self._get_bounds(index)
            is_inside = (low < grid) & (grid < high)
            costs = scan_profile(minuit, 0, (grid[is_inside] - low) / (high - low))
            deviances[is_inside] = (costs - minuit.fmin.fval) / variance_ratio
        return deviances

    @report_progress("Tracing a contour")
    def contour(
        self, first: int | str = 0, second: int | str = 1, level: float = ONE_SIGMA, size: int = 60
    ) -> FloatArray:
        """Return the confidence contour of two parameters, as a closed ``points[size + 1, 2]``."""
        check_level(level)
        check_count("size", size, MIN_CONTOUR_POINTS, MAX_CONTOUR_POINTS)
        indices = [self.index(first), self.index(second)]
        basis = self._space.compute_tangent_basis(self.values, self._fixed)
        if np.linalg.matrix_rank(np.sign(basis[:, indices])) < 2:
            raise InputError(f"{first!r} and {second!r} do not vary independently. Use scan.")
        angles = np.linspace(0, 2 * np.pi, size + 1)
        sigmas = self.errors[indices]
        correlation = self.cov[np.ix_(indices, indices)] / np.outer(sigmas, sigmas)
        ellipse = np.column_stack([np.cos(angles), np.sin(angles)])
        ellipse = ellipse @ compute_matrix_power(correlation, 0.5) * sigmas
        radius = np.sqrt(-2 * np.log1p(-level))  # from the chi-square quantile of two parameters
        return np.array([self._find_contour_point(indices, step, radius) for step in ellipse])

    def _find_contour_point(self, indices: list[int], step: Array, radius: float) -> Array:
        """Follow a one-sigma `step`, and then any bound, to a deviance of ``radius**2``."""

        def get_point(distance: float) -> Array:
            values = self.values[indices] + distance * step
            return self._space.clip_values(values, indices, self._fixed)

        def compute_deviance(distance: float) -> float:
            return self.deviance(dict(zip(indices, get_point(distance), strict=True)))

        return get_point(
            find_interval_limit(compute_deviance, 0.0, 1.0, radius, MAX_CONTOUR_SIGMAS)
        )

    def test(
        self,
        null: ParameterValues,
        alternative: ParameterValues | None = None,
        *,
        toys: int = 1000,
        seed: int = 0,
        simulate: Simulator | None = None,
    ) -> HypothesisTest:
        """Run a likelihood-ratio test with the profiled ``q = 2 log(L_alternative / L_null)``.

        The statistic is scaled as `deviance` is, which it equals for the default alternative.

        Parameters
        ----------
        null, alternative
            A value for every parameter, or ``{parameter: value}`` for some. By default the
            alternative has all parameters free.
        toys, seed
            Toys are drawn at the best fit under the null, with the observed number of events.
        simulate
            ``simulate(values, size, rng)`` returns events. With it the p-value is valid even if
            the learned ratio is inaccurate. Without it, toys are reweighted training events,
            and each has a random training error.
        """
        null_values = self._merge_with_fixed(null)
        alternative_values = self._merge_with_fixed({} if alternative is None else alternative)
        check_count("toys", toys, 1, MAX_TOY_COUNT)
        null_fit, alternative_fit = map(self._find_maximum, (null_values, alternative_values))
        offsets, indices = null_fit - alternative_fit, list(null_values | alternative_values)
        toy_cov = self._hessian_cov + self.estimator_cov
        return run_hypothesis_test(
            self._model,
            self._likelihood,
            null=Hypothesis(null_fit, null_values),
            alternative=Hypothesis(alternative_fit, alternative_values),
            toy_count=toys,
            seed=seed,
            simulate=simulate,
            statistic_divisor=self._compute_variance_ratio(self.cov, offsets, indices),
            toy_divisor=self._compute_variance_ratio(toy_cov, offsets, indices),
        )

    def _build_table(self) -> Table:
        columns = {"parameter": self.names, "value": self.values, "error": self.errors}
        parts = {"from data": self.data_errors, "from training": self.estimator_errors}
        return Table("Fit", columns | parts)

    def __repr__(self) -> str:
        return self._build_table().text()

    def _repr_html_(self) -> str:
        return self._build_table().html()


def _freeze_with_errors(cov: Array) -> tuple[FloatArray, FloatArray]:
    """Return read-only `cov` and the square roots of its diagonal."""
    return make_read_only(cov), make_read_only(np.sqrt(np.diag(cov).clip(0)))


def _read_effective_weights(weight: ArrayLike | None, event_count: int) -> Array:
    """Return the weights of the observed events, scaled to sum to their effective sample size."""
    weights = read_weights(weight, event_count, "observed")
    if not weights.sum() > 0:
        raise InputError(
            f"observed has {event_count} events with a total weight of {weights.sum():g}. It must "
            "not be empty, and the total must be positive."
        )
    scaled_weights = weights / np.abs(weights).max()  # prevents overflow of the squares
    return scaled_weights * scaled_weights.sum() / (scaled_weights @ scaled_weights)


def _read_constraints(
    constraints: ByParameter[tuple[float, float]], space: BoundedSpace
) -> dict[int, GaussianConstraint]:
    for key, pair in constraints.items():
        if np.shape(pair) != (2,) or not np.isfinite(pair).all() or pair[1] <= 0:
            raise InputError(f"constraints[{key!r}] must be (mean, sigma > 0), not {pair!r}.")
    return {space.get_index(key): GaussianConstraint(*pair) for key, pair in constraints.items()}
