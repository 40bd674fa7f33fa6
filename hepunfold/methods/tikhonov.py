"""Least squares with Tikhonov regularization, as in TUnfold (Schmitt 2012, arXiv:1205.6201)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hepunfold.errors import InputError, check_choice, check_count, check_number
from hepunfold.linear.jacobians import Jacobians
from hepunfold.linear.least_squares import (
    LinearEstimator,
    differentiate_scaled_bias,
    solve_penalized,
    unwhiten_estimator,
)
from hepunfold.linear.products import as_row
from hepunfold.linear.regularization import (
    PENALTY_ORDERS,
    build_difference_matrix,
    get_region_indices,
    restrict_penalty,
)
from hepunfold.linear.system import LinearSystem
from hepunfold.linear.systematic_shifts import collect_background_shifts
from hepunfold.linear.tau_scan import (
    DEFAULT_POINT_COUNT,
    MAX_POINT_COUNT,
    MIN_POINT_COUNT,
    TAU_RULES,
    AreaConstraint,
    ScanGrid,
    select_tau,
)
from hepunfold.linear.tunfold_penalty import build_tunfold_penalty
from hepunfold.methods.classical import USER_SELECTION
from hepunfold.methods.least_squares import LeastSquares
from hepunfold.problem import Dataset
from hepunfold.typing import Array, FloatArray, Record


@dataclass(kw_only=True, eq=False)
class Tikhonov(LeastSquares):
    """Minimize ``chi2 + tau^2 |L (x - bias)|^2``.

    Parameters
    ----------
    tau
        The regularization parameter. By default `scan` selects it.
    scan
        ``"sure"``, ``"l_curve"``, ``"global_correlation"`` or ``"max_global_correlation"``.
    scan_points
        TUnfold's number of points: for the L-curve, and with `tunfold_conventions` for the
        global correlations.
    tau_range
        The (lowest, highest) tau of the scan. By default it follows from the problem.
    penalty
        L: ``"size"``, ``"derivative"`` or ``"curvature"`` along every axis;
        ``{axis: kind}``; or a matrix with a column for each flat truth bin.
    penalty_region
        The name of the only region of a TUnfoldBinning that is penalized.
    axis_steering
        Build L as TUnfoldDensity does from this string, such as ``"*[UOB]"``, so that tau has
        TUnfold's scale.
    density
        Penalize the contents per bin width, divided by the distances between bin centers.
    bias
        ``"simulation"`` for the simulated spectrum scaled to the data; a truth spectrum, which is
        not scaled; or None or ``"zero"``.
    area
        Constrain the refolded total to equal that of the data.
    tunfold_conventions
        As in TUnfold: give empty data bins no weight, include the systematics of backgrounds in
        the weights, propagate a varied response to first order, and scan on TUnfold's points.
    """

    tau: float | None = None
    scan: str = "sure"
    scan_points: int = DEFAULT_POINT_COUNT
    tau_range: Sequence[float] | None = None
    penalty: str | Mapping[int | str, str] | FloatArray = "curvature"
    penalty_region: str | None = None
    axis_steering: str | None = None
    density: bool = False
    bias: FloatArray | str | None = "simulation"
    area: bool = False
    tunfold_conventions: bool = False

    def __post_init__(self) -> None:
        check_choice("tunfold_conventions", self.tunfold_conventions, [False, True])
        super().__post_init__()
        self.tau = None if self.tau is None else check_number("tau", self.tau)
        check_choice("scan", self.scan, TAU_RULES)
        check_count("scan_points", self.scan_points, MIN_POINT_COUNT, MAX_POINT_COUNT)
        self._scan_grid = ScanGrid(
            self.scan_points, _read_tau_range(self.tau_range), self.tunfold_conventions
        )
        check_choice("density", self.density, [False, True])
        check_choice("area", self.area, [False, True])
        if not isinstance(self.bias, np.ndarray):
            check_choice("bias (or pass a spectrum)", self.bias, ["simulation", "zero", None])
        self._penalty_matrix = self._select_region(self._build_penalty_matrix())

    @property
    def has_data_dependent_regularization(self) -> bool:
        """True if `tau` is not set."""
        return self.tau is None

    def create_system(self, data: Dataset) -> LinearSystem:
        """Apply `tunfold_conventions`."""
        if not self.tunfold_conventions:
            return super().create_system(data)
        problem = self.problem.without_systematics()
        system = LinearSystem.from_problem(
            problem, data, self.roounfold_bins, tunfold_conventions=True
        )
        return replace(system, background_shifts=collect_background_shifts(self.problem))

    def diagnose_solution(self, system: LinearSystem, solution: Array) -> Record:
        """Return the two terms of the objective."""
        assert self.tau is not None
        residual = system.whiten_vector(system.data - system.fold(solution))
        deviation = (solution - self.build_bias(system))[system.unknown_mask]
        penalty = self.tau * self._select_active_penalty(system) @ deviation
        return {"chi2_data": float(residual @ residual), "chi2_penalty": float(penalty @ penalty)}

    def tune(self, system: LinearSystem) -> tuple[Record, Record]:
        """Select tau."""
        if self.tau is not None:
            return {}, {"tau": self.tau, "chosen_by": USER_SELECTION}
        residual = system.data - system.fold(self.build_bias(system))
        constraint = None
        if self.area:
            efficiency = system.efficiency[system.unknown_mask]
            total_wrt_data = system.whiten_vector(system.covariance.sum(1))
            constraint = AreaConstraint(efficiency, residual.sum(), total_wrt_data)
        tau, curve = select_tau(
            system.whitened_matrix,
            system.whiten_vector(residual),
            self._select_active_penalty(system),
            self.scan,
            constraint,
            self._scan_grid,
        )
        return {"tau": tau}, {"tau": tau, "chosen_by": TAU_RULES[self.scan], "scan": curve}

    def build_bias(self, system: LinearSystem) -> Array:
        """Return the `bias` option over the unknowns."""
        if self._has_simulated_bias:
            return system.scale_to_data(system.spectrum) * system.unknown_mask
        bias = np.zeros(system.unknown_count)
        if isinstance(self.bias, np.ndarray):
            bias[: system.truth_bin_count] = self.bias
        return bias * system.unknown_mask

    def build_estimator(self, system: LinearSystem) -> LinearEstimator:
        """Solve the penalized problem, under the area constraint if `area` is set."""
        assert self.tau is not None
        penalty = self.tau * self._select_active_penalty(system)
        estimator = unwhiten_estimator(solve_penalized(system.whitened_matrix, penalty), system)
        return _apply_area_constraint(estimator, system) if self.area else estimator

    def compute_weighted_residual(self, system: LinearSystem, solution: Array) -> Array:
        """Add the Lagrange multiplier of the area constraint."""
        residual = super().compute_weighted_residual(system, solution)
        if not self.area:
            return residual
        # At the solution, the gradient of the objective is the multiplier times the efficiency.
        assert self.tau is not None
        penalty, is_active = self.tau * self._select_active_penalty(system), system.unknown_mask
        gradient = (solution - self.build_bias(system))[..., is_active] @ penalty.T @ penalty
        gradient -= system.back(residual)[..., is_active]
        efficiency = system.efficiency[is_active]
        lagrange_multiplier = gradient @ efficiency / (efficiency @ efficiency)
        return residual + system.measured_bin_mask * lagrange_multiplier[..., None]

    def differentiate(self, system: LinearSystem, jacobians: Jacobians) -> Array:
        """Add the derivatives of ``bias = T sum(data) / (efficiency @ T)``."""
        solution = super().differentiate(system, jacobians)
        if self._has_simulated_bias:
            differentiate_scaled_bias(system, jacobians, system.spectrum)
        return solution

    @property
    def _has_simulated_bias(self) -> bool:
        return isinstance(self.bias, str) and self.bias == "simulation"

    def _build_penalty_matrix(self) -> Array:
        """Return L over all truth bins."""
        binning, kind_by_axis = self.problem.truth_binning, self.penalty
        if isinstance(kind_by_axis, np.ndarray):
            if self.density or self.axis_steering is not None:
                raise InputError(
                    "A matrix as penalty is used as it is. Omit density and axis_steering."
                )
            return kind_by_axis
        if self.axis_steering is not None:
            check_choice("penalty (with axis_steering)", kind_by_axis, PENALTY_ORDERS)
            order = PENALTY_ORDERS[str(kind_by_axis)]
            return build_tunfold_penalty(binning, order, self.density, self.axis_steering)
        if not isinstance(kind_by_axis, Mapping):
            # The size penalty is the identity, which must not be repeated for each axis.
            axis_count = 1 if kind_by_axis == "size" else len(binning.axes)
            kind_by_axis = dict.fromkeys(range(axis_count), kind_by_axis)
        if not kind_by_axis:
            raise InputError("penalty={} names no axis. For no regularization, pass tau=0.")
        blocks = []
        for axis, kind in kind_by_axis.items():
            check_choice("penalty", kind, PENALTY_ORDERS)
            blocks.append(
                build_difference_matrix(binning, axis, PENALTY_ORDERS[kind], self.density)
            )
        return np.vstack(blocks)

    def _select_region(self, penalty: Array) -> Array:
        """Return the rows of `penalty` that lie within `penalty_region`."""
        if self.penalty_region is None:
            return penalty
        binning = self.problem.truth_binning
        if not get_region_indices(binning).any():
            raise InputError(
                f"penalty_region is {self.penalty_region!r}, but the truth binning does not have "
                "several regions. Omit it."
            )
        names, name = list(map(str, binning.axes[0].categories)), str(self.penalty_region)
        if name not in names:  # the command line converts an option to lowercase
            names = [candidate.lower() for candidate in names]
        check_choice("penalty_region", name, names)
        is_outside = binning.bounds(0)[0] != names.index(name)
        return penalty[~penalty[:, is_outside].any(1)]

    def _select_active_penalty(self, system: LinearSystem) -> Array:
        """Return L over the active unknowns, with zero columns for the yields of fakes."""
        penalty = restrict_penalty(self._penalty_matrix, system.truth_bin_mask)
        fake_yield_count = system.unknown_mask.sum() - penalty.shape[1]
        return np.hstack([penalty, np.zeros((len(penalty), fake_yield_count))])


def _read_tau_range(tau_range: Sequence[float] | None) -> tuple[float, float] | None:
    if tau_range is None:
        return None
    if np.shape(tau_range) == (2,):
        low, high = (check_number("tau_range", limit) for limit in tau_range)
        if 0 < low < high:
            return low, high
    raise InputError(f"tau_range must be (low, high) with 0 < low < high, not {tau_range!r}.")


def _apply_area_constraint(estimator: LinearEstimator, system: LinearSystem) -> LinearEstimator:
    """Condition `estimator` on ``efficiency @ x = sum(data)``, by a rank-one update."""
    gain_matrix, factor = estimator
    constraint_factor = as_row(system.efficiency @ factor)
    constraint_gain = factor @ constraint_factor.mT / (constraint_factor @ constraint_factor.mT)
    violation_wrt_data = as_row(system.measured_bin_mask - system.efficiency @ gain_matrix)
    return LinearEstimator(
        gain_matrix + constraint_gain @ violation_wrt_data,
        factor - constraint_gain @ constraint_factor,
    )
