"""Unregularized unfolding: matrix inversion, or generalized least squares."""

from dataclasses import dataclass, replace

import numpy as np

from hepunfold.errors import InputError, check_choice
from hepunfold.linear.jacobians import Jacobians
from hepunfold.linear.least_squares import (
    LinearEstimator,
    compute_bias_operator,
    compute_pseudo_inverse,
    compute_unweighted_inverse,
    unwhiten_estimator,
)
from hepunfold.linear.system import LinearSystem
from hepunfold.methods.least_squares import LeastSquares
from hepunfold.problem import Dataset
from hepunfold.typing import Array


@dataclass(kw_only=True, eq=False)
class Invert(LeastSquares):
    """Return ``P^-1 data``, or the least-squares solution if there are more measured bins.

    Parameters
    ----------
    weighted
        Weight the measured bins by their errors. False gives RooUnfold's pseudo-inverse, which
        also accepts a singular response and then gives the minimum-norm solution.
    """

    VALUE_MATRIX_COUNT, ERROR_MATRIX_COUNT = 12, 24

    weighted: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("weighted", self.weighted, [True, False])
        self._nominal_inverse = compute_unweighted_inverse(self._nominal_system)
        self._nullity = _compute_nullity(self._nominal_inverse, self._nominal_system)
        self._check_nullity(self._nullity)

    @property
    def is_regularized(self) -> bool:
        """True if the minimum-norm solution sets some combinations of truth bins to zero."""
        return self._nullity > 0

    @property
    def uses_data_weights(self) -> bool:
        """True for an overdetermined system. The solution of a square one is independent of W."""
        return self._is_weighted_fit(self._nominal_system)

    def create_system(self, data: Dataset) -> LinearSystem:
        """Return the system of a fit without a penalty."""
        return replace(super().create_system(data), has_penalty=False)

    def build_estimator(self, system: LinearSystem) -> LinearEstimator:
        """Return the pseudo-inverse, which is also a factor of the inverse Hessian."""
        if self._is_weighted_fit(system):
            inverse = compute_pseudo_inverse(system.whitened_matrix)
            return unwhiten_estimator(LinearEstimator(inverse, inverse), system)
        is_nominal = system.matrix is self._nominal_system.matrix
        inverse = self._nominal_inverse if is_nominal else compute_unweighted_inverse(system)
        return LinearEstimator(inverse, inverse)

    def has_residual(self, system: LinearSystem) -> bool:
        """Return True unless P is square and known to be invertible."""
        return self._is_weighted_fit(system) or not self.weighted

    def compute_weighted_residual(self, system: LinearSystem, solution: Array) -> Array:
        """Return the residual, with unit weights if `weighted` is False."""
        if self.weighted:
            return super().compute_weighted_residual(system, solution)
        return system.data - system.fold(solution)

    def differentiate(self, system: LinearSystem, jacobians: Jacobians) -> Array:
        """Add the term for the rotation of the null space of P (Golub and Pereyra 1973)."""
        solution = super().differentiate(system, jacobians)
        nullity = _compute_nullity(jacobians.wrt_data, system)
        self._check_nullity(nullity)
        if nullity and jacobians.includes_simulation:
            null_space_projector = compute_bias_operator(system, jacobians.wrt_data)
            jacobians.wrt_back.add_term(null_space_projector, solution @ jacobians.wrt_data)
        return solution

    def _is_weighted_fit(self, system: LinearSystem) -> bool:
        return self.weighted and bool(system.measured_bin_mask.sum() > system.unknown_mask.sum())

    def _check_nullity(self, nullity: int) -> None:
        if nullity and self.weighted:
            raise InputError(
                f"The response cannot be inverted: {nullity} combination(s) of truth bins are "
                "unconstrained. Use wider truth bins, a regularized method or a posterior. "
                "weighted=False sets these combinations to zero."
            )


def _compute_nullity(inverse: Array, system: LinearSystem) -> int:
    """Return the dimension of the null space of the nonzero columns of P."""
    rank = np.einsum("...ij,ji", inverse, system.matrix).min()  # the trace of a projector
    return round(system.matrix.any(0).sum() - rank)
