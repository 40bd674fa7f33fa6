"""Wiener-SVD unfolding (Tang, Li, Qian, Wei and Zhang 2017)."""

from dataclasses import dataclass, field

import numpy as np

from hepunfold.errors import InputError, check_choice
from hepunfold.linalg import safe_divide
from hepunfold.linear.jacobians import Jacobians
from hepunfold.linear.least_squares import (
    LinearEstimator,
    differentiate_scaled_bias,
    solve_with_gaussian_prior,
    unwhiten_estimator,
)
from hepunfold.linear.regularization import (
    PENALTY_ORDERS,
    RIDGE,
    build_gradient_matrix,
    build_laplacian,
    find_free_components,
    restrict_penalty,
)
from hepunfold.linear.singular_modes import SingularModes, compute_singular_modes
from hepunfold.linear.system import LinearSystem
from hepunfold.methods.ibu import IterativeBayes
from hepunfold.methods.least_squares import LeastSquares
from hepunfold.typing import Array, FloatArray, Record

MIN_MODE_SIGMAS = 3.5  # noise rarely exceeds this in any of a hundred modes


@dataclass(kw_only=True, eq=False)
class WienerSvd(LeastSquares):
    """Scale each singular mode by ``S / (S + 1)``, for its expected signal-to-noise ratio S.

    With ``W P C^-1 = U diag(d) V'`` and the expected spectrum s, ``S = (d V' C s)^2``. This is the
    posterior mean for the prior covariance ``C^-1 V diag(V' C s)^2 V' C^-T``, which is constant in
    the error propagation and in `Result.smearing`. If the differences in C do not connect all bins,
    a constant in each connected component is fitted without a filter.

    Parameters
    ----------
    penalty
        C: ``"size"`` (the identity), ``"derivative"`` or ``"curvature"``.
    prior
        The expected spectrum, which is scaled to the data. By default the simulated one, or
        the estimate of ``ibu`` if the response has none.
    bias
        The spectrum that the filter shrinks toward. ``"prior"`` makes the expected spectrum unfold
        to itself; ``"zero"`` is the published filter. The estimate of ``ibu`` is never a bias.
    """

    penalty: str = "curvature"
    prior: FloatArray | None = None
    bias: str = "prior"
    # Set by `tune`.
    _prior_factor: Array = field(init=False, repr=False)
    _null_space_component: Array = field(init=False, repr=False)
    _free_spectra: Array = field(init=False, repr=False)

    has_data_dependent_regularization = True
    differentiates_batches = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("penalty", self.penalty, PENALTY_ORDERS)
        if isinstance(self.bias, np.ndarray):
            raise InputError(
                'The bias of wiener_svd is "prior" or "zero". Pass a spectrum as prior.'
            )
        check_choice("bias", self.bias, ["prior", "zero"])
        if self.prior is not None and not (isinstance(self.prior, np.ndarray) and self.prior.any()):
            raise InputError(
                f"The prior of wiener_svd must be a nonzero truth spectrum, not {self.prior!r}."
            )
        self._gradient_matrix = build_gradient_matrix(self.problem.truth_binning)

    def tune(self, system: LinearSystem) -> tuple[Record, Record]:
        """Compute the Wiener filter, and the prior covariance that is equivalent to it."""
        gradient_matrix = restrict_penalty(self._gradient_matrix, system.truth_bin_mask)
        penalty_matrix = self._build_penalty_matrix(gradient_matrix)
        free_spectra = np.zeros((len(penalty_matrix), 0))
        if self.penalty != "size":
            free_spectra = find_free_components(gradient_matrix)
        modes = compute_singular_modes(system, np.linalg.inv(penalty_matrix), free_spectra)
        amplitudes = modes.right_vectors.T @ (penalty_matrix @ self._build_expected_truth(system))
        if self._is_centered:
            amplitudes = self._raise_significant_amplitudes(system, modes, amplitudes)
        components = modes.spectra[: system.truth_bin_count] * amplitudes
        is_constrained = modes.singular_values > 0
        attributes = {
            "_prior_factor": components * is_constrained,
            "_null_space_component": components @ ~is_constrained,
            "_free_spectra": np.zeros((system.truth_bin_count, free_spectra.shape[1])),
        }
        attributes["_free_spectra"][system.truth_bin_mask] = free_spectra
        signal_to_noise = (modes.singular_values * amplitudes) ** 2
        filter_factors = np.append(
            np.ones(free_spectra.shape[1]), signal_to_noise / (signal_to_noise + 1)
        )
        return attributes, {
            "filter": filter_factors[: min(len(system.matrix), amplitudes.size)].tolist(),
            "chosen_by": "the expected signal to noise of each mode",
        }

    def build_bias(self, system: LinearSystem) -> Array:
        """Return the expected spectrum, or only its component in the null space of P."""
        if self._is_centered:
            return system.scale_to_data(_build_unknowns(system, self.prior)) * system.unknown_mask
        bias = np.zeros(system.unknown_count)
        bias[: system.truth_bin_count] = self._null_space_component
        return bias * system.unknown_mask

    def build_estimator(self, system: LinearSystem) -> LinearEstimator:
        """Apply the Wiener filter, in the form of a Gaussian prior."""
        prior_factor = self._prior_factor[system.truth_bin_mask]
        free_spectra = self._free_spectra[system.truth_bin_mask]
        estimator = solve_with_gaussian_prior(system.whitened_matrix, prior_factor, free_spectra)
        return unwhiten_estimator(estimator, system)

    def differentiate(self, system: LinearSystem, jacobians: Jacobians) -> Array:
        """Add the derivatives of the bias."""
        solution = super().differentiate(system, jacobians)
        if self._is_centered:
            differentiate_scaled_bias(system, jacobians, _build_unknowns(system, self.prior))
            if self.prior is not None:  # an explicit prior does not depend on the simulation
                jacobians.wrt_spectrum[:, : system.truth_bin_count] = 0
        return solution

    @property
    def _is_centered(self) -> bool:
        return self.bias == "prior" and (self.prior is not None or self.problem.has_simulated_truth)

    def _raise_significant_amplitudes(
        self, system: LinearSystem, modes: SingularModes, amplitudes: Array
    ) -> Array:
        """Raise each expected amplitude to the data's deviation in that mode, if it is significant.

        Otherwise a mode that the expected spectrum lacks would be removed, however large it is.
        """
        residual = system.data - system.fold(self.build_bias(system))
        pulls = np.abs(system.whiten_vector(residual) @ modes.left_vectors)
        deviations = safe_divide(pulls * (pulls > MIN_MODE_SIGMAS), modes.singular_values)
        return np.maximum(np.abs(amplitudes), deviations)

    def _build_penalty_matrix(self, gradient_matrix: Array) -> Array:
        """Return the square, invertible matrix C over the active truth bins."""
        identity = np.eye(gradient_matrix.shape[1])
        if self.penalty == "derivative":
            return np.linalg.cholesky(gradient_matrix.T @ gradient_matrix + RIDGE**2 * identity).T
        return build_laplacian(gradient_matrix) if self.penalty == "curvature" else identity

    def _build_expected_truth(self, system: LinearSystem) -> Array:
        """Return s over the active truth bins."""
        prior = self.prior
        if prior is None and not self.problem.has_simulated_truth:
            # A flat spectrum would have a signal in the first mode only.
            ibu = IterativeBayes(problem=self.problem, seed=self.seed, errors=None)
            prior = ibu.unfold(system.observed).values
        scaled_unknowns = system.scale_to_data(_build_unknowns(system, prior))
        return scaled_unknowns[: system.truth_bin_count][system.truth_bin_mask]


def _build_unknowns(system: LinearSystem, prior: Array | None) -> Array:
    """Return the simulated unknowns, with the shape of `prior` in the truth bins."""
    if prior is None:
        return system.spectrum
    truth, fake_yields = np.split(system.spectrum, [system.truth_bin_count])
    return np.append(prior * (truth.sum() / prior.sum()), fake_yields)
