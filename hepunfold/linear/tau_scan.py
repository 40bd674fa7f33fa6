"""Selection of tau in ``|A x - y|^2 + tau^2 |L x|^2``, for a whitened matrix A and data y.

The generalized singular value decomposition of (A, L) diagonalizes both terms, so the criteria
need no further factorization for each tau. They are Stein's unbiased risk estimate (Stein 1981),
and the L-curve and the mean global correlation as in TUnfold (Schmitt 2012, arXiv:1205.6201).
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hepunfold.errors import check_choice
from hepunfold.linalg import safe_divide
from hepunfold.linear.grid_search import minimize_on_log_grid
from hepunfold.statistics import compute_inflation_factors
from hepunfold.typing import Array, Record

if TYPE_CHECKING:
    from scipy.interpolate import CubicSpline

# The values of the `scan` option, and their descriptions for ``diagnostics["chosen_by"]``.
TAU_RULES = {
    "sure": "the least unbiased risk estimate (SURE)",
    "l_curve": "the corner of the L-curve",
    "global_correlation": "the least mean global correlation",
    "max_global_correlation": "the least maximum global correlation",
}

# Singular values below these thresholds are rounding errors. The first is relative to the largest
# of the stacked matrix [A; L]; the others apply to its two blocks, where the maximum is 1.
STACKED_RANK_RTOL = 1e-13
MIN_DATA_SINGULAR_VALUE = 1e-12
MIN_PENALTY_SINGULAR_VALUE = 1e-7  # sqrt(1 - s^2) has only half the digits of s

GRID_POINT_COUNT = 100  # resolves separate local minima over the typical range of ten decades
MIN_TAU_DIVISOR = 30  # a mode is damped by only 0.1% at its generalized singular value over this

DEFAULT_POINT_COUNT = 30  # locates the corner to under 0.1 sigma in the values of TUnfold's example
MIN_POINT_COUNT = 10  # leaves some intervals between the margins of the spline
MAX_POINT_COUNT = 10_000  # far more than a spline needs, so a larger count is an input mistake
L_CURVE_CHI2_SIGMAS = 3  # at the largest tau, the penalty is about chi2 plus this many sqrt(ndf)
L_CURVE_LOG_STEP = 0.5  # in log10(tau), while the scan extends toward tau = 0
L_CURVE_CONVERGENCE = 0.00432  # log10(1.01): the scan ends within 1% of the point at tau = 0
L_CURVE_MIN_LOG_STEP = 1e-6  # bisecting shorter intervals would make the spline ill-conditioned
L_CURVE_MARGIN = 2  # intervals at each end where the spline's curvature is unreliable
SMALLEST_FLOAT = float(np.finfo(float).tiny)
MINIMUM_DISTANCE_WEIGHT = 0.25  # of an interval's distance from the minimum, in TUnfold's ScanTau


class AreaConstraint(NamedTuple):
    """``efficiency @ x = total``, where `total_wrt_data` is the gradient of the total in y."""

    efficiency: Array
    total: float
    total_wrt_data: Array


class ScanGrid(NamedTuple):
    """The values of tau that a scan evaluates.

    Attributes
    ----------
    point_count
        The number of points of a scan by bisection, including the selected one.
    tau_range
        The limits of the scan, or None to derive them from the problem.
    follows_tunfold
        Use TUnfold's limits, and scan the global correlations by bisection, under the constraint.
    """

    point_count: int = DEFAULT_POINT_COUNT
    tau_range: tuple[float, float] | None = None
    follows_tunfold: bool = False


DEFAULT_GRID = ScanGrid()


def select_tau(
    matrix: Array,
    data: Array,
    penalty: Array,
    rule: str = "sure",
    constraint: AreaConstraint | None = None,
    grid: ScanGrid = DEFAULT_GRID,
) -> tuple[float, Record]:
    """Return the tau that `rule` selects, and the scanned curve as a dict of lists.

    Parameters
    ----------
    matrix, data, penalty
        A, y and L. To regularize toward a bias spectrum x0, pass ``y - A x0``.
    rule
        ``"sure"`` minimizes ``chi2 + 2 tr(dAx/dy) - bins``. ``"global_correlation"`` minimizes
        the mean of ``sqrt(1 - 1 / (C_ii (C^-1)_ii))`` for the covariance C of x, and
        ``"max_global_correlation"`` their maximum. ``"l_curve"``
        maximizes the curvature of log ``|L x|^2`` against log chi2.
    constraint
        It is imposed along the L-curve, and on the global correlations if `grid` follows TUnfold.
    grid
        The points of the scan.
    """
    check_choice("scan", rule, TAU_RULES)
    if not penalty.any():
        return 0.0, {}
    gsvd = _GeneralizedSvd(matrix, data, penalty, constraint)
    if not gsvd.generalized_singular_values.size:
        # The penalty acts only on the null space of A, so the solution does not depend on tau.
        return gsvd.penalty_scale, {}
    if rule == "l_curve":
        return _scan_l_curve(gsvd, grid)
    criterion: Callable[[Array], Array] = gsvd.compute_sure
    if rule != "sure":
        criterion = partial(
            gsvd.compute_global_correlation,
            uses_maximum=rule == "max_global_correlation",
            is_constrained=grid.follows_tunfold and constraint is not None,
        )
    if rule != "sure" and grid.follows_tunfold:
        tau, taus, values = _minimize_by_bisection(
            criterion, _bracket_scan(gsvd, grid, is_two_sided=True), grid
        )
    else:
        limits = grid.tau_range or gsvd.tau_range
        tau, taus, values = minimize_on_log_grid(criterion, *limits, GRID_POINT_COUNT)
    return tau, {"tau": taus.tolist(), rule: values.tolist()}


def compute_risk(filter_factors: Array, amplitudes: Array) -> Array:
    """Return ``chi2 + 2 dof`` when each mode of the whitened data is scaled by a filter factor."""
    return (1 - filter_factors) ** 2 @ amplitudes**2 + 2 * filter_factors.sum(-1)


class _GeneralizedSvd:
    """The problem in the coordinates z, with ``x = basis @ z``, in which both terms are diagonal.

    ``chi2 = |data_singular_values * z - amplitudes|^2 + chi2_offset``, and
    ``|L x| = |penalty_singular_values * z|``.
    """

    def __init__(
        self, matrix: Array, data: Array, penalty: Array, constraint: AreaConstraint | None
    ) -> None:
        # Orthonormalize [A; L], after equilibrating its two blocks and its columns.
        self.penalty_scale = float(np.linalg.norm(matrix) / np.linalg.norm(penalty))
        stacked = np.vstack([matrix, self.penalty_scale * penalty])
        column_scales = safe_divide(1, np.linalg.norm(stacked, axis=0))
        left, singular_values, right = np.linalg.svd(stacked * column_scales, full_matrices=False)
        is_retained = singular_values > STACKED_RANK_RTOL * singular_values[0]
        data_block, penalty_block = np.split(left[:, is_retained], [len(matrix)])

        # The CS decomposition: one rotation orthogonalizes the columns of both blocks.
        data_vectors, cosines, rotation = np.linalg.svd(data_block, full_matrices=False)
        sines = np.linalg.norm(penalty_block @ rotation.T, axis=0)
        cosines[cosines <= MIN_DATA_SINGULAR_VALUE] = 0
        sines[sines <= MIN_PENALTY_SINGULAR_VALUE] = 0
        self.data_singular_values = cosines
        self.penalty_singular_values = sines / self.penalty_scale
        is_regular = (cosines > 0) & (sines > 0)
        # Each mode has the filter factor 1/2 where tau equals its generalized singular value.
        self.generalized_singular_values = (
            cosines[is_regular] / self.penalty_singular_values[is_regular]
        )

        self._column_scales = column_scales[:, None]
        self._right_vectors = right[is_retained].T
        self._stacked_singular_values = singular_values[is_retained]
        self._rotation = rotation.T

        self.amplitudes = data @ data_vectors
        self.chi2_offset = float(((data - data_vectors @ self.amplitudes) ** 2).sum())
        self.measured_bin_count = int(np.count_nonzero(matrix.any(1) | (data != 0)))
        self.constraint = constraint and (constraint.efficiency @ self.basis, constraint.total)
        if constraint:
            # The total depends on the amplitudes, and on one direction orthogonal to all modes.
            projection = constraint.total_wrt_data @ data_vectors
            remainder = np.linalg.norm(constraint.total_wrt_data - data_vectors @ projection)
            self._total_wrt_amplitudes = np.append(projection, remainder)

    @cached_property
    def basis(self) -> Array:
        """The modes, as columns."""
        scaled_vectors = self._right_vectors / self._stacked_singular_values
        return self._column_scales * scaled_vectors @ self._rotation

    @cached_property
    def dual_basis(self) -> Array:
        """The transposed inverse of `basis`."""
        scaled_vectors = self._right_vectors * self._stacked_singular_values
        return safe_divide(scaled_vectors, self._column_scales) @ self._rotation

    @property
    def tau_range(self) -> tuple[float, float]:
        """From a tau without effect to the one that halves the best constrained mode."""
        values = self.generalized_singular_values
        return values.min() / MIN_TAU_DIVISOR, values.max()

    def compute_chi2_and_penalty(self, tau: float) -> tuple[float, float]:
        """Return chi2 and ``|L x|^2`` at the solution for `tau`, under the constraint."""
        inverse_hessian = self._invert_hessian(tau)
        z = inverse_hessian * self.data_singular_values * self.amplitudes
        if self.constraint:
            gradient, total = self.constraint
            constraint_variance = inverse_hessian @ gradient**2
            z = z + inverse_hessian * gradient * (total - gradient @ z) / constraint_variance
        chi2 = ((self.data_singular_values * z - self.amplitudes) ** 2).sum() + self.chi2_offset
        return float(chi2), float(((self.penalty_singular_values * z) ** 2).sum())

    def compute_sure(self, taus: Array) -> Array:
        """Return Stein's unbiased risk estimate for each tau."""
        filter_factors = self._invert_hessian(taus) * self.data_singular_values**2
        risk = compute_risk(filter_factors, self.amplitudes)
        return risk + self.chi2_offset - self.measured_bin_count

    def compute_global_correlation(
        self, taus: Array, uses_maximum: bool, is_constrained: bool
    ) -> Array:
        """Return the mean or the maximum global correlation coefficient of x for each tau."""
        if is_constrained:
            inflation_factors = np.transpose(
                [self._compute_constrained_inflation(tau) for tau in taus]
            )
        else:
            mode_variances = (self._invert_hessian(taus) * self.data_singular_values).T ** 2
            variances = self.basis**2 @ mode_variances
            inflation_factors = variances * (self.dual_basis**2 @ safe_divide(1, mode_variances))
        correlations = np.sqrt(1 - 1 / np.maximum(inflation_factors, 1))
        if uses_maximum:
            return correlations.max(0)
        return correlations.mean(0, where=inflation_factors > 0)

    def _compute_constrained_inflation(self, tau: float) -> Array:
        """Return ``C_ii (C^-1)_ii`` for the covariance C of x under the constraint."""
        assert self.constraint
        gradient, inverse_hessian = self.constraint[0], self._invert_hessian(tau)
        gain = np.diag(np.append(inverse_hessian * self.data_singular_values, 0))[:-1]
        constraint_gain = inverse_hessian * gradient / (inverse_hessian @ gradient**2)
        gain += np.outer(constraint_gain, self._total_wrt_amplitudes - gradient @ gain)
        factor = self.basis @ gain
        return compute_inflation_factors(factor @ factor.T)

    def _invert_hessian(self, taus: Array | float) -> Array:
        penalty_terms = np.multiply.outer(taus, self.penalty_singular_values) ** 2
        return safe_divide(1, self.data_singular_values**2 + penalty_terms)


def _minimize_by_bisection(
    criterion: Callable[[Array], Array], initial_log_taus: list[float], grid: ScanGrid
) -> tuple[float, Array, Array]:
    """Return the tau at the minimum of a spline of `criterion`, and the taus and values scanned."""
    from scipy.interpolate import CubicSpline

    log_taus = np.array(initial_log_taus)
    values = criterion(10**log_taus)
    while log_taus.size < grid.point_count - 1:
        midpoints = (log_taus[1:] + log_taus[:-1]) / 2
        distances = (midpoints - log_taus[values.argmin()]) ** 2 / np.ptp(log_taus)
        index = (
            np.diff(log_taus) + MINIMUM_DISTANCE_WEIGHT * distances / grid.point_count
        ).argmax()
        log_taus = np.insert(log_taus, index + 1, midpoints[index])
        values = np.insert(values, index + 1, criterion(10 ** midpoints[[index]]))
    return 10 ** _find_spline_maximum(CubicSpline(log_taus, -values)), 10**log_taus, values


def _scan_l_curve(gsvd: _GeneralizedSvd, grid: ScanGrid) -> tuple[float, Record]:
    """Return tau at the corner of the L-curve, and the points of the curve."""
    log_taus, points = _refine_l_curve(gsvd, _bracket_scan(gsvd, grid), grid.point_count - 1)
    corner = _find_max_curvature(log_taus, points)
    log_taus = sorted([*log_taus, corner])
    x, y = np.transpose([_evaluate_l_curve(gsvd, log_tau) for log_tau in log_taus]).tolist()
    return float(10**corner), {"tau": (10 ** np.array(log_taus)).tolist(), "x": x, "y": y}


def _evaluate_l_curve(gsvd: _GeneralizedSvd, log_tau: float) -> Array:
    """Return the point (log10 chi2, log10 ``|L x|^2``)."""
    return np.log10(np.maximum(gsvd.compute_chi2_and_penalty(10**log_tau), SMALLEST_FLOAT))


def _bracket_scan(gsvd: _GeneralizedSvd, grid: ScanGrid, is_two_sided: bool = False) -> list[float]:
    """Return ascending, equally spaced values of log10(tau) that enclose the L-curve's corner.

    They extend until the curve no longer exceeds its point at tau = 0, or with `is_two_sided`
    until it no longer differs from it.
    """
    if grid.tau_range:
        return [float(np.log10(tau)) for tau in grid.tau_range]
    min_log_tau, max_log_tau = np.log10(gsvd.tau_range)
    excess_bin_count = gsvd.measured_bin_count - int(np.count_nonzero(gsvd.data_singular_values))
    # Without excess bins, log chi2 diverges at tau = 0, so the scan covers all modes instead.
    if excess_bin_count > 0:
        ndf = excess_bin_count - bool(gsvd.constraint)
        chi2, penalty = gsvd.compute_chi2_and_penalty(0)
        max_chi2 = chi2 + L_CURVE_CHI2_SIGMAS * np.sqrt(ndf + 1)
        squared_tau = max_chi2 / max(penalty, SMALLEST_FLOAT**0.5)
        chi2_log_tau = float(np.log10(squared_tau)) / 2
        if grid.follows_tunfold:
            max_log_tau = chi2_log_tau
            min_log_tau = max_log_tau - L_CURVE_LOG_STEP * (grid.point_count - 2)
        else:
            min_log_tau, max_log_tau = min_log_tau - 1, min(chi2_log_tau, max_log_tau + 1)

    unregularized_point = _evaluate_l_curve(gsvd, -np.inf)
    log_taus = [max_log_tau - L_CURVE_LOG_STEP, max_log_tau]
    while log_taus[0] > min_log_tau:
        offsets = _evaluate_l_curve(gsvd, log_taus[0]) - unregularized_point
        if (np.abs(offsets) if is_two_sided else offsets).max() <= L_CURVE_CONVERGENCE:
            break
        log_taus.insert(0, log_taus[0] - L_CURVE_LOG_STEP)
    return log_taus


def _refine_l_curve(
    gsvd: _GeneralizedSvd, initial_log_taus: list[float], point_count: int
) -> tuple[list[float], list[Array]]:
    """Bisect the longest segment repeatedly; return log10(tau) and the points of the curve."""
    log_taus = list(initial_log_taus)
    points = [_evaluate_l_curve(gsvd, log_tau) for log_tau in log_taus]
    while len(log_taus) < point_count:
        log_steps = np.diff(log_taus)
        lengths = np.linalg.norm(np.diff(points, axis=0), axis=1)
        lengths *= log_steps > L_CURVE_MIN_LOG_STEP
        index = int(lengths.argmax() if lengths.any() else log_steps.argmax())
        midpoint = (log_taus[index] + log_taus[index + 1]) / 2
        log_taus.insert(index + 1, midpoint)
        points.insert(index + 1, _evaluate_l_curve(gsvd, midpoint))
    return log_taus, points


def _find_max_curvature(log_taus: list[float], points: list[Array]) -> float:
    """Return log10(tau) where a cubic spline through `points` has its largest signed curvature."""
    from scipy.interpolate import CubicSpline

    curve, midpoints = CubicSpline(log_taus, points), np.convolve(log_taus, [0.5, 0.5], "valid")
    (dx, dy), (d2x, d2y) = curve(midpoints, 1).T, curve(midpoints, 2).T
    curvature = CubicSpline(midpoints, safe_divide(dx * d2y - dy * d2x, np.hypot(dx, dy) ** 3))
    return _find_spline_maximum(curvature)


def _find_spline_maximum(spline: CubicSpline) -> float:
    """Return the position of the maximum of `spline`, outside the margins at its ends."""
    candidates = np.append(spline.derivative().roots(), spline.x)
    low, high = spline.x[L_CURVE_MARGIN], spline.x[-1 - L_CURVE_MARGIN]
    candidates = candidates[(candidates >= low) & (candidates <= high)]
    return float(candidates[spline(candidates).argmax()])
