"""The smearing matrix of a result that is a function of other results."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.result.bin_maps import Normalization
from hepunfold.result.cross_covariance import sum_matrices
from hepunfold.result.estimate import Estimate
from hepunfold.result.lineage import build_diagonal_matrix
from hepunfold.sparse_low_rank import AnyMatrix, build_diagonal_like
from hepunfold.typing import Array

SMEARING_RTOL = 1e-6  # allows for the error of numerical derivatives


def transform_smearing(
    estimates: Sequence[Estimate], derivatives: Sequence[AnyMatrix], values: Array
) -> AnyMatrix | None:
    """Return B with B J = J A, for the smearing A of all `estimates`, or None if there is none.

    It exists for a linear function with the Jacobian J, unless the bias of its `values` depends on
    information that the function discards. So it exists for a join or for the sum of equally
    smeared results, and usually not for merged bins. Each of `derivatives` is a block of J'.
    """
    smearings: list[Any] = [estimate.smearing for estimate in estimates]
    if any(smearing is None for smearing in smearings):
        return None

    def apply_jacobian(spectra: Sequence[Array]) -> Array:
        return np.sum([x @ block for x, block in zip(spectra, derivatives, strict=True)], 0)

    def smear_spectra(spectra: Sequence[Array]) -> list[Array]:
        return [smearing @ x for smearing, x in zip(smearings, spectra, strict=True)]

    spectra = [estimate.values for estimate in estimates]
    scales = np.sum([np.abs(x @ block) for x, block in zip(spectra, derivatives, strict=True)], 0)
    if np.any(np.abs(apply_jacobian(spectra) - values) > SMEARING_RTOL * scales):
        return None

    # The condition is tested on one irregular spectrum, which needs no product of matrices.
    inverse_gram = _invert_gram_matrix(sum_matrices([block.mT @ block for block in derivatives]))
    probes = [x * np.cos(np.arange(x.size) + index) for index, x in enumerate(spectra)]
    coefficients = inverse_gram @ apply_jacobian(probes)
    actual = apply_jacobian(smear_spectra([block @ coefficients for block in derivatives]))
    expected = apply_jacobian(smear_spectra(probes))
    if np.any(np.abs(actual - expected) > SMEARING_RTOL * np.abs(expected).max()):
        return None
    products = [block.mT @ a @ block for a, block in zip(smearings, derivatives, strict=True)]
    return sum_matrices(products) @ inverse_gram


def normalize_smearing(estimate: Estimate, normalization: Normalization) -> AnyMatrix | None:
    """Return the matrix that smears a normalized spectrum and normalizes it again.

    It is linearized at the values of `estimate`, and takes the total of each slice from them.
    """
    if (smearing := estimate.smearing) is None:
        return None
    values, unit_factors = estimate.values, normalization.new_volumes / normalization.volumes
    rows: Any = (smearing * (unit_factors * normalization.integrate_slices(values))).mT
    unit_rows: Any = build_diagonal_like(smearing, unit_factors)
    totals = normalization.integrate_slices(unit_rows) * normalization.apply(values)
    return (normalization.apply_jvp(values, rows) + totals).mT


def _invert_gram_matrix(gram: AnyMatrix) -> AnyMatrix:
    """Return the pseudo-inverse. A sparse matrix is taken to be diagonal."""
    if isinstance(gram, np.ndarray):
        norms = np.sqrt(np.outer(np.diag(gram), np.diag(gram)))
        if np.count_nonzero(gram) > np.count_nonzero(np.diag(gram)):
            return safe_divide(np.linalg.pinv(safe_divide(gram, norms), hermitian=True), norms)
    return build_diagonal_matrix(safe_divide(1, gram @ np.ones(gram.shape[0])))
