"""The base class of the linear methods, which minimize a chi-square plus a quadratic penalty."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from hepunfold.errors import InputError
from hepunfold.linear.attenuation import compute_correction_matrix
from hepunfold.linear.jacobians import Jacobians
from hepunfold.linear.least_squares import LinearEstimator
from hepunfold.linear.products import apply_matrix, as_row
from hepunfold.linear.system import LinearSystem
from hepunfold.methods.classical import Classical
from hepunfold.typing import Array


@dataclass(kw_only=True, eq=False)
class LeastSquares(Classical):
    """A method that minimizes ``|W (data - P x)|^2 + |L (x - bias)|^2``.

    A subclass implements `build_estimator`, from which the values and the Jacobians follow.
    """

    is_linear = True

    def __post_init__(self) -> None:
        super().__post_init__()
        system = self._nominal_system
        measured_bin_count = system.measured_bin_mask.sum()
        fake_yield_count = system.unknown_mask[system.truth_bin_count :].sum()
        if measured_bin_count <= fake_yield_count:
            raise InputError(
                f'fake_model="bin" cannot separate the signal from the fakes with '
                f"{measured_bin_count} measured bin(s) and {fake_yield_count} yield(s) of fakes. "
                'Use more measured bins, or fake_model="share".'
            )

    @property
    def uses_data_weights(self) -> bool:
        """True, as the estimator depends on W."""
        return True

    @property
    def differentiates_batches(self) -> bool:
        """True, as the Jacobians broadcast over datasets."""
        return True

    @abstractmethod
    def build_estimator(self, system: LinearSystem) -> LinearEstimator:
        """Return the estimator on the corrected data, with a row for each unknown."""

    def build_bias(self, system: LinearSystem) -> Array:
        """Return the unknowns at which the penalty is zero."""
        return np.zeros(system.unknown_count)

    def compute_weighted_residual(self, system: LinearSystem, solution: Array) -> Array:
        """Return ``W'W (data - P x)``."""
        whitened_residual = system.whiten_vector(system.data - system.fold(solution))
        return system.postmultiply_whitening(as_row(whitened_residual))[..., 0, :]

    def has_residual(self, system: LinearSystem) -> bool:
        """Return True unless the folded solution equals the data for every dataset."""
        return True

    def solve(self, system: LinearSystem) -> Array:
        """Return ``bias + D (data - P bias)``, with the gain matrix D."""
        return self._apply_gain(self.build_estimator(system).gain_matrix, system)

    def differentiate(self, system: LinearSystem, jacobians: Jacobians) -> Array:
        """Use ``dx = D (d data - dP x) + H^-1 dP' W'W (data - P x)``, with the Hessian H."""
        gain_matrix, factor = self.build_estimator(system)
        solution = self._apply_gain(gain_matrix, system)
        jacobians.wrt_data = gain_matrix
        if jacobians.includes_simulation:
            jacobians.wrt_fold.add_term(-gain_matrix, solution)
            if self.has_residual(system):
                weighted_residual = self.compute_weighted_residual(system, solution)
                jacobians.wrt_back.add_term(factor @ factor.mT, weighted_residual)
        return solution

    def compute_correction(self, system: LinearSystem, solution: Array) -> Array | None:
        """Return the correction for attenuation, if a noisy response is overdetermined."""
        if not self._is_attenuated(system):
            return None
        return compute_correction_matrix(system, self.build_estimator(system), solution)

    def _solve_corrected(self, system: LinearSystem) -> Array:
        if not self._is_attenuated(system):
            return self.solve(system)
        estimator = self.build_estimator(system)  # once, as it dominates the cost
        solution = self._apply_gain(estimator.gain_matrix, system)
        return apply_matrix(compute_correction_matrix(system, estimator, solution), solution)

    def _is_attenuated(self, system: LinearSystem) -> bool:
        is_overdetermined = system.measured_bin_mask.sum() > system.unknown_mask.sum()
        is_noisy = system.problem.has_response_errors and not system.uses_observed_variances
        return bool(is_overdetermined and is_noisy and self.uses_data_weights)

    def _apply_gain(self, gain_matrix: Array, system: LinearSystem) -> Array:
        bias = self.build_bias(system)
        return bias + apply_matrix(gain_matrix, system.data - system.fold(bias))
