"""The singular value decomposition of the whitened response, for methods that filter its modes."""

from typing import NamedTuple

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.linear.least_squares import RANK_RTOL, append_fake_yields
from hepunfold.linear.system import LinearSystem
from hepunfold.typing import Array


class SingularModes(NamedTuple):
    """``W P basis = U diag(s) V'``, after the unpenalized spectra and fakes are projected out.

    Attributes
    ----------
    left_vectors, singular_values, right_vectors
        U, s and V. There is one mode for each active truth bin, in descending order of s.
    spectra
        ``basis @ V`` over all unknowns, plus the unpenalized terms that best cancel each mode.
    free_gain_matrix
        The least-squares map from whitened data to the unpenalized terms, over all unknowns.
    """

    left_vectors: Array
    singular_values: Array
    right_vectors: Array
    spectra: Array
    free_gain_matrix: Array


def compute_singular_modes(
    system: LinearSystem, basis: Array, free_spectra: Array
) -> SingularModes:
    """Decompose the response in `basis`, a square matrix whose columns are truth spectra.

    The columns of `free_spectra` and the yields of fakes are fitted without a penalty.
    """
    measured_bin_count, mode_count = system.measured_bin_mask.size, len(basis)
    whitened_matrix = system.whitened_matrix
    basis_response = whitened_matrix[..., :mode_count] @ basis
    free_basis = append_fake_yields(free_spectra, whitened_matrix.shape[-1])
    free_response = whitened_matrix @ free_basis
    column_scales = safe_divide(1, np.linalg.norm(free_response, axis=-2, keepdims=True))
    free_inverse = column_scales.mT * np.linalg.pinv(free_response * column_scales, RANK_RTOL)
    free_projection = free_inverse @ basis_response

    # With fewer measured bins than modes, rows of zeros make the SVD return the null space too.
    padded_response = np.zeros(
        (*basis_response.shape[:-2], max(measured_bin_count, mode_count), mode_count)
    )
    padded_response[..., :measured_bin_count, :] = basis_response - free_response @ free_projection
    left_vectors, singular_values, transposed_right = np.linalg.svd(
        padded_response, full_matrices=False
    )
    right_vectors = transposed_right.mT
    rank_threshold = RANK_RTOL * np.linalg.norm(basis_response, axis=(-2, -1))[..., None]

    spectra = -free_basis @ (free_projection @ right_vectors)
    spectra[..., :mode_count, :] += basis @ right_vectors
    return SingularModes(
        left_vectors[..., :measured_bin_count, :],
        singular_values * (singular_values > rank_threshold),
        right_vectors,
        system.expand_rows(spectra),
        system.expand_rows(free_basis @ free_inverse),
    )
