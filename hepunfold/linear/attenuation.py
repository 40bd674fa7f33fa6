"""The bias of a fit from the statistical noise of its response: errors-in-variables attenuation.

With more measured than truth bins, a fit treats the noise of the response as information on the
truth. To first order in the variances V of the response's cells, its score has the mean ``-A t``::

    A = sum_j w_j (1 - f_j R_j t' / (R_j t)) diag(V_j)

R_j is a row of the response. w_j is the weight of that bin's residual: its inverse variance times
one minus its leverage, which is zero for a square response. The term with f_j arises because the
variance of a bin follows its simulated signal. With the Hessian H, the fit estimates
``(1 - H^-1 A) t``.
"""

import numpy as np

from hepunfold.linalg import safe_divide, to_dense
from hepunfold.linear.least_squares import LinearEstimator
from hepunfold.linear.products import apply_matrix, as_row
from hepunfold.linear.system import LinearSystem
from hepunfold.matrices import is_sparse, multiply_vectors, scale_rows
from hepunfold.typing import Array, Matrix

# The weights are scaled by chi2 over its expectation, so that an exact fit needs no correction.
# A larger ratio than this shows a mismatch of the model, not noise.
MAX_CHI2_RATIO = 1.25
# The correction is omitted if it changes values and errors by less than this, in sigmas. It
# is complete from twice that size.
NEGLIGIBLE_SIGMAS = 0.05
# Along a mode with a larger relative error, as in an ill-conditioned problem, the error covers any
# attenuation. A correction would only amplify the noise, so it fades out around this value.
MAX_RELATIVE_ERROR = 0.35
COVARIANCE_JITTER = 1e-13  # relative: exceeds the rounding error
MIN_REFERENCE_FRACTION = 0.01  # of its scale; keeps the estimate of t in A positive


def compute_attenuation(
    response: Matrix,
    cell_variances: Matrix,
    truth: Array,
    residual_weights: Array,
    covariance_factor: Array,
    scale: Array,
    signal_fractions: Array | float = 1.0,
) -> Array:
    """Return the matrix ``1 - H^-1 A``, or the identity if the difference is negligible.

    It stays invertible where the noise exceeds the information. The arguments other than R and V
    may have a first axis of datasets, unless these are sparse.

    Parameters
    ----------
    response, cell_variances
        R and V, as [measured bin, truth bin].
    truth
        A positive estimate of t.
    residual_weights, signal_fractions
        w, and the fraction f of each bin's variance that is proportional to its simulated signal.
    covariance_factor
        F, for which ``F @ F.T`` is the inverse of H.
    scale
        The size of each truth bin, to which the errors from H are compared.
    """
    # To the fit, a change of a row along itself is a change of the bin's signal, not attenuation.
    identity = np.eye(response.shape[1])
    row_factors = safe_divide(signal_fractions, multiply_vectors(response, truth))
    row_directions = scale_rows(response, row_factors)
    weighted_directions = scale_rows(row_directions, residual_weights)
    weighted_directions = weighted_directions.T if is_sparse(response) else weighted_directions.mT
    cross_term = to_dense(weighted_directions @ cell_variances) * as_row(truth)
    score_matrix = identity * as_row(residual_weights @ cell_variances) - cross_term
    noise_information = score_matrix - cross_term.mT
    row_variances = multiply_vectors(cell_variances, truth**2)
    noise_information += to_dense(weighted_directions @ scale_rows(row_directions, row_variances))

    # Each eigenvalue is the fraction of the information along its mode that is noise.
    noise_fractions, eigenvectors = np.linalg.eigh(
        covariance_factor.mT @ noise_information @ covariance_factor
    )
    modes = covariance_factor @ eigenvectors
    mode_scores = modes.mT @ score_matrix
    bias_sigmas = np.linalg.norm(apply_matrix(mode_scores, truth), axis=-1)
    size = np.maximum(bias_sigmas, noise_fractions[..., -1])
    strength = np.clip(size / NEGLIGIBLE_SIGMAS - 1, 0, 1)

    # A sum of n squared noise terms has the relative error sqrt(2 / n). Less information than that
    # cannot be measured, so that much remains, as in Fuller's modified estimator.
    terms = cell_variances @ modes**2
    terms *= residual_weights[..., None]
    squared_sums = np.einsum("...jk,...jk->...k", terms, terms)
    relative_errors = safe_divide(np.sqrt(2 * squared_sums), terms.sum(-2))
    max_fractions = 1 / (1 + relative_errors)
    mode_errors = np.linalg.norm(safe_divide(modes, scale[..., None]), axis=-2)
    damping = strength[..., None] / (1 + (mode_errors / MAX_RELATIVE_ERROR) ** 6)
    damping *= max_fractions / np.maximum(damping * noise_fractions, max_fractions)
    return identity - (modes * as_row(damping)) @ mode_scores


def compute_correction_matrix(
    system: LinearSystem, estimator: LinearEstimator, solution: Array
) -> Array:
    """Return the matrix that removes the attenuation from the `solution` of `estimator`."""
    matrix, scale = system.matrix, system.expectation.unknowns
    cell_variances = np.zeros_like(matrix)
    cell_variances[:, : system.truth_bin_count] = to_dense(system.problem.matrix_variances)
    cell_variances *= np.outer(system.measured_bin_mask, system.unknown_mask)

    # A Gaussian constraint of the width `scale` removes the modes that the data do not determine.
    relative_factor = safe_divide(estimator.inverse_hessian_factor, scale[..., None])
    relative_cov, identity = relative_factor @ relative_factor.mT, np.eye(system.unknown_count)
    deviations = safe_divide(solution - scale, scale)[..., None]
    # The jitter keeps a huge covariance of deficient rank invertible.
    shrinkage = relative_cov * (1 + COVARIANCE_JITTER * identity) + identity
    truth = scale * (1 + np.linalg.solve(shrinkage, deviations)[..., 0])
    truth = np.maximum(truth, MIN_REFERENCE_FRACTION * scale)

    if system.is_correlated:
        precision = system.postmultiply_whitening(system.whiten(np.eye(len(matrix))).T)
        weights = np.diag(precision) - np.vecdot(precision @ matrix, estimator.gain_matrix.T)
        ndf = len(matrix) - np.trace(estimator.gain_matrix @ matrix)
    else:
        weights = safe_divide(1 - np.vecdot(matrix, estimator.gain_matrix.mT), system.errors**2)
        ndf = np.vecdot(weights, system.errors**2)
    weights = np.maximum(weights, 0)
    # The weights omit the variance from the simulation, which is this multiple of the data's.
    variance_ratio = safe_divide(np.vecdot(weights, truth**2 @ cell_variances.T), ndf)
    chi2 = (system.whiten_vector(system.data - system.fold(solution)) ** 2).sum(-1)
    chi2_ratio = np.minimum(safe_divide(chi2, ndf * (1 + variance_ratio)), MAX_CHI2_RATIO)
    weights, signal_fractions = chi2_ratio[..., None] * weights, _compute_signal_fractions(system)

    # The eigendecompositions cost several fits, so only the datasets that may need them get them.
    cov = scale[..., None] * relative_cov * as_row(scale)
    bound = _bound_correction_size(matrix, cell_variances, truth, weights, cov, signal_fractions)
    is_selected = ~(bound <= NEGLIGIBLE_SIGMAS)
    correction = identity * np.ones((*bound.shape, 1, 1))
    if not is_selected.any():
        return correction

    def select_datasets(array: Array, axis_count: int = 1) -> Array:
        return np.broadcast_to(array, bound.shape + array.shape[-axis_count:])[is_selected]

    variances, eigenvectors = np.linalg.eigh(select_datasets(relative_cov, 2))
    variances = np.maximum(variances, 0)
    modes = select_datasets(scale)[..., None] * eigenvectors
    attenuation = compute_attenuation(
        matrix,
        cell_variances,
        select_datasets(truth),
        select_datasets(weights),
        modes * as_row(np.sqrt(variances / (1 + variances))),
        select_datasets(scale / np.sqrt(1 + variance_ratio)[..., None]),
        select_datasets(signal_fractions),
    )
    correction[is_selected] = np.linalg.inv(attenuation)
    return correction


def _bound_correction_size(
    response: Array,
    cell_variances: Array,
    truth: Array,
    weights: Array,
    cov: Array,
    signal_fractions: Array,
) -> Array:
    """Return an upper bound on the size that `compute_attenuation` finds, if H^-1 <= `cov`.

    The trace of the noise's fraction of the information bounds its largest eigenvalue.
    """
    row_factors = safe_divide(signal_fractions, truth @ response.T)
    row_terms = weights * row_factors * (truth**2 @ cell_variances.T)
    column_terms = weights @ cell_variances
    score = column_terms * truth - row_terms @ response
    row_variances = np.vecdot(response @ cov, response)
    trace = np.vecdot(column_terms, cov.diagonal(0, -2, -1))
    trace += np.vecdot(row_terms * row_factors, row_variances)
    bias_sigmas = np.sqrt(np.abs(np.vecdot(apply_matrix(cov, score), score)))
    return np.asarray(np.maximum(bias_sigmas, 2 * trace))


def _compute_signal_fractions(system: LinearSystem) -> Array:
    """Return the fraction of each bin's variance that is proportional to the folded expectation."""
    folded = system.fold(system.expectation.unknowns)
    expected = system.replace_observed_values(system.expected.values).data
    # The expected data lie between the folded expectation and the observed data.
    model_fractions = np.clip(safe_divide(expected - system.data, folded - system.data), 0, 1)
    data_variances = system.expected.variances * system.problem.fake_model.acceptance
    signal_variances = safe_divide(folded, system.expected.values) * data_variances
    return model_fractions * np.clip(safe_divide(signal_variances, system.errors**2), 0, 1)
