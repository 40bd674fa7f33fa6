"""Unfolding by singular value decomposition (Hoecker and Kartvelishvili 1996)."""

from dataclasses import dataclass

import numpy as np

from hepunfold.errors import InputError, check_count
from hepunfold.linalg import safe_divide
from hepunfold.linear.jacobians import Jacobians
from hepunfold.linear.least_squares import (
    RANK_RTOL,
    LinearEstimator,
    append_fake_yields,
    differentiate_reference_spectrum,
)
from hepunfold.linear.products import as_row
from hepunfold.linear.regularization import (
    build_gradient_matrix,
    build_laplacian,
    find_free_components,
    restrict_penalty,
)
from hepunfold.linear.singular_modes import SingularModes, compute_singular_modes
from hepunfold.linear.system import LinearSystem
from hepunfold.linear.tau_scan import TAU_RULES, compute_risk
from hepunfold.methods.classical import USER_SELECTION
from hepunfold.methods.least_squares import LeastSquares
from hepunfold.typing import Array, Record

MIN_SELECTED_K = 2  # k = 1 would halve the normalization, which is the first mode


@dataclass(kw_only=True, eq=False)
class Svd(LeastSquares):
    """Minimize ``chi2 + s_k^2 |C w|^2`` for the ratio ``w = x / T`` to the simulated spectrum.

    C holds second differences. With ``W P T C^-1 = U diag(s) V'`` and s in descending order, the
    estimate is ``T C^-1 V diag(s / (s^2 + s_k^2)) U' W data``.

    If C does not connect all bins, the normalization of each connected component is fitted without
    a penalty. These normalizations together count as the first mode.

    Parameters
    ----------
    k
        The index, from 1, of the singular value that is the regularization parameter. By default
        the index from 2 that minimizes Stein's unbiased risk estimate.
    """

    k: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k is not None:
            check_count("k", self.k, 1, self.problem.truth_binning.size)
        self._gradient_matrix = build_gradient_matrix(self.problem.truth_binning)
        self._check_components_are_determined()

    @property
    def has_data_dependent_regularization(self) -> bool:
        """True if `k` is not set."""
        return self.k is None

    def tune(self, system: LinearSystem) -> tuple[Record, Record]:
        """Select k."""
        mode_count = min(len(system.matrix), int(system.truth_bin_mask.sum()))
        if self.k is not None:
            if self.k > max(mode_count, MIN_SELECTED_K):
                raise InputError(
                    f"k is {self.k}, but the problem has {mode_count} singular values."
                )
            return {}, {"k": self.k, "chosen_by": USER_SELECTION}

        modes = self._decompose_response(system)
        component_count = self._get_penalty(system)[1].shape[1]
        mode_count -= component_count
        singular_values = modes.singular_values[:mode_count]
        amplitudes = (system.whiten_vector(system.data) @ modes.left_vectors)[:mode_count]
        candidates = singular_values[singular_values > 0][
            MIN_SELECTED_K - self._get_first_k(system) :
        ]
        filter_factors = singular_values**2 / (singular_values**2 + candidates[:, None] ** 2)
        risks = compute_risk(filter_factors, amplitudes)
        # Without a candidate, s_k is zero and the solution is not regularized.
        k = MIN_SELECTED_K + (int(risks.argmin()) if risks.size else 0)
        return {"k": k}, {
            "k": k,
            "chosen_by": TAU_RULES["sure"],
            "singular_values": singular_values.tolist(),
            "amplitudes": np.abs(amplitudes).tolist(),
        }

    def build_estimator(self, system: LinearSystem) -> LinearEstimator:
        """Scale each mode by ``s / (s^2 + s_k^2)``."""
        modes = self._decompose_response(system)
        singular_values = modes.singular_values
        damping = safe_divide(
            1, np.hypot(singular_values, self._select_mode_k(singular_values, system))
        )
        factor = modes.spectra * as_row(damping)
        whitened_gain = (factor * as_row(singular_values * damping)) @ modes.left_vectors.mT
        gain_matrix = system.postmultiply_whitening(whitened_gain + modes.free_gain_matrix)
        if modes.free_gain_matrix.any():
            factor = np.concatenate([factor, modes.free_gain_matrix], -1)
        return LinearEstimator(gain_matrix, factor)

    def differentiate(self, system: LinearSystem, jacobians: Jacobians) -> Array:
        """Add the dependence of the reference spectrum T and of s_k on the simulation."""
        solution = super().differentiate(system, jacobians)
        if not jacobians.includes_simulation:
            return solution

        modes = self._decompose_response(system)
        inverse_hessian, weighted_residual = jacobians.wrt_back.terms[0]
        penalty_shift = inverse_hessian @ system.back(weighted_residual)[..., None]
        s_k = self._select_mode_k(modes.singular_values, system)[..., None]
        wrt_s_k = safe_divide(-2 * penalty_shift, s_k)

        # ds_k = u' W (dP v + P v dT / T), for the left vector u and the spectrum v of mode k.
        weighted_u = system.postmultiply_whitening(
            self._select_mode_k(modes.left_vectors, system).mT
        )
        v = self._select_mode_k(modes.spectra, system).mT
        s_k_wrt_spectrum = system.back(weighted_u) * safe_divide(v, system.spectrum)
        jacobians.wrt_spectrum = differentiate_reference_spectrum(system, jacobians, solution)
        jacobians.wrt_spectrum += wrt_s_k * s_k_wrt_spectrum
        jacobians.wrt_fold.add_term(wrt_s_k * weighted_u, v[..., 0, :])
        return solution

    def _check_components_are_determined(self) -> None:
        system = self._nominal_system
        components = self._get_penalty(system)[1]
        if not (component_count := components.shape[1]):
            return
        description = f"The penalty of svd splits the truth bins into {component_count} components"
        if self.k == 1:
            raise InputError(
                f"{description}, whose normalizations have no singular value. "
                f"Pass k={MIN_SELECTED_K} or more, not k=1."
            )
        truth = system.spectrum[: system.truth_bin_count][system.truth_bin_mask]
        spectra = truth[:, None] * components
        spectra = safe_divide(spectra, np.abs(spectra).sum(0))
        folded = system.active_matrix @ append_fake_yields(spectra, int(system.unknown_mask.sum()))
        if np.linalg.matrix_rank(folded, rtol=RANK_RTOL) < folded.shape[1]:
            raise InputError(
                f"{description}, and the measured bins do not determine the normalization of "
                'each. Merge truth bins, or use "tikhonov" with penalty="size".'
            )

    def _get_penalty(self, system: LinearSystem) -> tuple[Array, Array]:
        """Return the inverse of C and its free components, over the active truth bins."""
        cache = self._nominal_system.decomposition_cache  # shared by all datasets and variations
        key = "svd penalty", system.truth_bin_mask.tobytes()
        if key not in cache:
            gradient_matrix = restrict_penalty(self._gradient_matrix, system.truth_bin_mask)
            inverse = np.linalg.inv(build_laplacian(gradient_matrix))
            cache[key] = inverse, find_free_components(gradient_matrix)
        inverse, components = cache[key]
        return inverse, components

    def _get_first_k(self, system: LinearSystem) -> int:
        """Return the k of the largest singular value. Free components precede it."""
        return 2 if self._get_penalty(system)[1].size else 1

    def _decompose_response(self, system: LinearSystem) -> SingularModes:
        if "svd" not in system.decomposition_cache:
            inverse_penalty, components = self._get_penalty(system)
            truth = system.spectrum[: system.truth_bin_count][system.truth_bin_mask, None]
            modes = compute_singular_modes(system, truth * inverse_penalty, truth * components)
            system.decomposition_cache["svd"] = modes
        return system.decomposition_cache["svd"]

    def _select_mode_k(self, array: Array, system: LinearSystem) -> Array:
        """Return mode k on a last axis of length 1, or zeros if there are fewer modes."""
        assert self.k is not None
        index = max(self.k - self._get_first_k(system), 0)
        return array[..., index : index + 1].sum(-1, keepdims=True)
