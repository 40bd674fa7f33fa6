"""Penalized least squares: minimize ``|W (data - P x)|^2 + |L x|^2``.

The solution is the pseudo-inverse of the augmented matrix [W P; L]. The normal equations would
square its condition number.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.linear.jacobians import Jacobians
from hepunfold.linear.products import as_row, multiply_matrices
from hepunfold.linear.system import LinearSystem
from hepunfold.typing import Array

RANK_RTOL = 1e-13  # singular values below this fraction of the largest are rounding errors


class LinearEstimator(NamedTuple):
    """The solution of a least-squares problem, with a row for each unknown.

    Attributes
    ----------
    gain_matrix
        D, for which ``x = D @ data``.
    inverse_hessian_factor
        F, for which ``F @ F'`` is the inverse of ``P'W'WP + L'L``.
    """

    gain_matrix: Array
    inverse_hessian_factor: Array


def solve_penalized(whitened_matrix: Array, penalty: Array) -> LinearEstimator:
    """Return the estimator on whitened data for the penalty ``|penalty @ x|^2``.

    Unknowns beyond the columns of `penalty`, which are yields of fakes, are not penalized. The
    factor has a column for each measured bin, followed by one for each row of `penalty`.
    """
    *batch_shape, measured_bin_count, unknown_count = whitened_matrix.shape
    padded_penalty = np.zeros((*batch_shape, penalty.shape[-2], unknown_count))
    padded_penalty[..., : penalty.shape[-1]] = penalty
    factor = compute_pseudo_inverse(np.concatenate([whitened_matrix, padded_penalty], -2))
    return LinearEstimator(factor[..., :measured_bin_count], factor)


def solve_with_gaussian_prior(
    whitened_matrix: Array, prior_factor: Array, free_spectra: Array | None = None
) -> LinearEstimator:
    """Return the posterior mean on whitened data, for a prior of mean 0 on the truth bins.

    The prior covariance ``prior_factor @ prior_factor'`` may be singular. The columns of
    `free_spectra` have a flat prior.
    """
    mode_count = prior_factor.shape[1]
    spectra = prior_factor if free_spectra is None else np.hstack([prior_factor, free_spectra])
    basis = append_fake_yields(spectra, whitened_matrix.shape[-1])
    gain_matrix, factor = solve_penalized(whitened_matrix @ basis, np.eye(mode_count))
    return LinearEstimator(basis @ gain_matrix, basis @ factor)


def append_fake_yields(spectra: Array, unknown_count: int) -> Array:
    """Extend the columns of `spectra` to all unknowns, and add a unit column for each yield."""
    bin_count, spectrum_count = spectra.shape
    fake_count = unknown_count - bin_count
    basis = np.zeros((unknown_count, spectrum_count + fake_count))
    basis[:bin_count, :spectrum_count] = spectra
    basis[bin_count:, spectrum_count:] = np.eye(fake_count)
    return basis


def unwhiten_estimator(estimator: LinearEstimator, system: LinearSystem) -> LinearEstimator:
    """Convert an estimator of the active unknowns on ``W data`` to one of all on `data`."""
    return LinearEstimator(
        system.expand_rows(system.postmultiply_whitening(estimator.gain_matrix)),
        system.expand_rows(estimator.inverse_hessian_factor),
    )


def compute_pseudo_inverse(matrix: Array) -> Array:
    """Return the Moore-Penrose inverse: by LU or QR for full column rank, otherwise by SVD."""
    row_count, column_count = matrix.shape[-2:]
    if row_count >= column_count:
        column_norms = np.linalg.norm(matrix, axis=-2, keepdims=True)
        equilibrated = safe_divide(matrix, column_norms)
        with suppress(np.linalg.LinAlgError):
            if row_count == column_count:
                inverse = np.linalg.inv(equilibrated)
            else:
                q, r = np.linalg.qr(equilibrated)
                inverse = np.linalg.inv(r) @ q.mT
            condition_estimate = np.abs(inverse).max() * column_count
            if condition_estimate * RANK_RTOL < 1:
                return inverse / column_norms.mT
    return np.linalg.pinv(matrix, RANK_RTOL)


def compute_unweighted_inverse(system: LinearSystem) -> Array:
    """Return the pseudo-inverse of P, with a row for each unknown."""
    return system.expand_rows(compute_pseudo_inverse(system.active_matrix))


def compute_bias_operator(system: LinearSystem, gain_matrix: Array) -> Array:
    """Return ``1 - D P``. Without a penalty, this is the projector on the null space of P."""
    return np.diag(system.unknown_mask) - multiply_matrices(gain_matrix, system.matrix)


def differentiate_scaled_bias(system: LinearSystem, jacobians: Jacobians, spectrum: Array) -> None:
    """Add the derivatives of ``bias = T sum(data) / (efficiency @ T)``, for T = `spectrum`.

    `jacobians` must hold the result of `LeastSquares.differentiate`.
    """
    wrt_bias = compute_bias_operator(system, jacobians.wrt_data)
    folded_total = system.efficiency @ spectrum
    wrt_data_total = wrt_bias @ spectrum[:, None] / folded_total
    scale = safe_divide(system.data.sum(-1), folded_total)[..., None, None]
    jacobians.wrt_data = jacobians.wrt_data + wrt_data_total
    jacobians.wrt_spectrum = scale * (wrt_bias - wrt_data_total * system.efficiency)
    jacobians.wrt_efficiency = -scale * wrt_data_total * spectrum


def differentiate_reference_spectrum(
    system: LinearSystem, jacobians: Jacobians, solution: Array
) -> Array:
    """Return dx / d spectrum for a penalty on ``x / spectrum``.

    `jacobians` must hold the result of `LeastSquares.differentiate`.
    """
    inverse_hessian, weighted_residual = jacobians.wrt_back.terms[0]
    wrt_log_spectrum = compute_bias_operator(system, jacobians.wrt_data) * as_row(solution)
    wrt_log_spectrum = wrt_log_spectrum + inverse_hessian * as_row(system.back(weighted_residual))
    return safe_divide(wrt_log_spectrum, system.spectrum)
