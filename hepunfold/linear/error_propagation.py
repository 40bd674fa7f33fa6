"""First-order error propagation, ``cov(x) = J V J'``, for the statistical sources.

The sources are the data, the backgrounds and the simulation. The simulation's independent
variables are the matched counts N[j, i], the misses and the fakes of each channel. The solution x
depends on them through the matrix ``P = N / T``, the truth totals T and the correction for fakes.
"""

from collections.abc import Iterator
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from hepunfold.covariance import Covariance, FactoredCovariance, get_variances, transform_covariance
from hepunfold.linalg import safe_divide, symmetrize_matrix, to_dense
from hepunfold.linear.jacobians import Jacobians, JacobianTerm
from hepunfold.linear.products import append_columns, apply_matrix, as_row, multiply_matrices
from hepunfold.linear.system import LinearSystem
from hepunfold.matrices import compute_column_sums, scale_columns, scale_rows, to_sparse
from hepunfold.problem import Channel
from hepunfold.sparse_low_rank import (
    AnyMatrix,
    add_outer_product,
    build_diagonal_like,
    compute_row_products,
)
from hepunfold.typing import Array, Matrix

MIN_SMEARING_OFFSET = 1e-14  # a smaller offset is the rounding error of a homogeneous estimator
# A cross term costs a matrix product, so it is skipped below this fraction of the variances.
MIN_CROSS_TERM_FRACTION = 1e-12
# A variance below this fraction of its terms is the rounding error of an exact cancellation,
# as for a diagonal response with full efficiency.
CANCELLATION_RTOL = 1e-13


def propagate_statistical_errors(
    system: LinearSystem, jacobians: Jacobians
) -> dict[str, Covariance]:
    """Return the covariance of the unknowns from each statistical source."""
    problem, expected = system.problem, system.expected
    wrt_observed = system.chain_data_jacobian(jacobians.wrt_data)
    if expected.cov is None:
        data_covariance = _propagate_variances(wrt_observed, expected.variances)
    else:
        cross_covariance = multiply_matrices(wrt_observed, expected.cov)
        data_covariance = symmetrize_matrix(multiply_matrices(cross_covariance, wrt_observed.T))

    covariance_by_source = {"data": data_covariance}
    if jacobians.includes_simulation:
        jacobians.wrt_fold.compress()
        jacobians.wrt_back.compress()
        propagate_channel = partial(_propagate_channel, system, jacobians)
        covariances = map(propagate_channel, range(len(problem.channels)))
        covariance_by_source["response"] = reduce(add, covariances)
    elif problem.response_errors:
        covariance_by_source["response"] = _propagate_variances(wrt_observed[..., :0], np.zeros(0))
    if problem.backgrounds:
        variances = problem.background.variances
        covariance_by_source["background"] = _propagate_variances(wrt_observed, variances)
    return covariance_by_source


def compute_smearing_matrix(
    system: LinearSystem, jacobians: Jacobians, solution: Array
) -> AnyMatrix:
    """Return the matrix that maps a true spectrum to its expected estimate."""
    smearing = multiply_matrices(jacobians.wrt_data, system.matrix)
    if system.is_sparse:
        # A bias is a small difference, so the diagonal takes up what a large product omits.
        omitted = jacobians.wrt_data @ system.fold(solution) - smearing @ solution
        smearing += build_diagonal_like(smearing, safe_divide(omitted, solution))
    # A fixed bias spectrum adds a constant. It is attributed in proportion to the folded total.
    linear_term = apply_matrix(jacobians.wrt_data, system.data)
    offset = safe_divide(solution - linear_term, system.data.sum(-1, keepdims=True))
    if np.abs(offset).max() > MIN_SMEARING_OFFSET:
        smearing = add_outer_product(smearing, offset, system.efficiency)
    return smearing


def _propagate_channel(
    system: LinearSystem, jacobians: Jacobians, channel_index: int
) -> Covariance:
    """Return the covariance of x from the simulation of one channel.

    The Jacobian dx[a] / dN[j, i] is a sum of row terms ``A[a, j] b[i]`` and of column terms
    ``C[a, i] e[j]``.
    """
    channel = system.problem.channels[channel_index]
    totals, count_variances, miss_variances = _collect_channel_counts(system, channel_index)
    # dP / dN at constant T.
    count_scales = safe_divide(system.unknown_mask * _get_column_scales(system, channel), totals)

    batch_ones = np.ones((*system.data.shape[:-1], 1))  # gives each vector an axis of datasets
    row_terms = [
        JacobianTerm(matrix[..., channel.bin_slice], vector * count_scales * batch_ones)
        for matrix, vector in jacobians.wrt_fold.terms
    ]
    column_terms = [
        JacobianTerm(matrix * count_scales, vector[..., channel.bin_slice] * batch_ones)
        for matrix, vector in jacobians.wrt_back.terms
    ]
    wrt_column_sums = jacobians.wrt_efficiency * count_scales

    miss_and_fake_covariances = []
    if system.problem.response_errors == "full":
        wrt_totals = _differentiate_totals(
            system, jacobians.wrt_spectrum, channel_index, row_terms, column_terms, wrt_column_sums
        )
        wrt_column_sums = wrt_column_sums + wrt_totals
        miss_and_fake_covariances.append(_propagate_variances(wrt_totals, miss_variances))
        if correction_jacobians := _differentiate_fake_correction(system, jacobians, channel):
            wrt_row_sums, wrt_fakes = correction_jacobians
            row_terms.append(JacobianTerm(wrt_row_sums, batch_ones * np.ones(totals.size)))
            fake_variances = channel.simulation.fake_variances
            miss_and_fake_covariances.append(_propagate_variances(wrt_fakes, fake_variances))
    if wrt_column_sums.ndim > 1:
        column_terms.append(JacobianTerm(wrt_column_sums, np.ones(channel.binning.size)))

    count_covariance = _propagate_count_variances(row_terms, column_terms, count_variances)
    return sum(miss_and_fake_covariances, count_covariance)


def _get_column_scales(system: LinearSystem, channel: Channel) -> Array:
    """Return f in ``P = f N / T``: the luminosity fraction, or 1 for a column of fakes."""
    is_truth_bin = np.arange(system.unknown_count) < system.truth_bin_count
    return np.where(is_truth_bin, channel.luminosity_fraction, 1)


def _collect_channel_counts(
    system: LinearSystem, channel_index: int
) -> tuple[Array, Matrix, Array]:
    """Return a channel's totals T, and the variances of N and of the misses, over all unknowns."""
    channel = system.problem.channels[channel_index]
    simulation, truth_bins = channel.simulation, slice(system.truth_bin_count)
    totals = np.zeros(system.unknown_count)
    totals[truth_bins] = simulation.truth
    fake_variances = np.zeros((channel.binning.size, system.unknown_count - system.truth_bin_count))
    if system.has_fitted_fakes and system.problem.response_errors == "full":
        totals[system.truth_bin_count + channel_index] = simulation.fakes.sum()
        fake_variances[:, channel_index] = simulation.fake_variances
    convert = to_sparse if system.is_sparse else to_dense
    count_variances = append_columns(convert(simulation.count_variances), fake_variances)

    # Entries in excluded measured bins are equivalent to misses.
    is_excluded = ~system.measured_bin_mask[channel.bin_slice]
    miss_variances = is_excluded @ count_variances
    miss_variances[truth_bins] += simulation.miss_variances
    return totals, scale_rows(count_variances, ~is_excluded), miss_variances


def _differentiate_totals(
    system: LinearSystem,
    wrt_spectrum: Any,
    channel_index: int,
    row_terms: list[JacobianTerm],
    column_terms: list[JacobianTerm],
    wrt_column_sums: Any,
) -> Any:
    """Return dx / dT at constant N, given the terms of dx / dN at constant T.

    T enters the simulated spectrum, and P gives ``dx/dT[i] = -N[:, i] / T[i] @ dx/dN[:, i]``.
    """
    problem, unknown_count = system.problem, system.unknown_count
    channel = problem.channels[channel_index]
    inverse_scales = safe_divide(1, _get_column_scales(system, channel))
    matrix = scale_columns(system.matrix[channel.bin_slice], inverse_scales)
    spectrum_wrt_totals = np.full(unknown_count, 1 / problem.luminosity_fractions.sum())
    spectrum_wrt_totals[system.truth_bin_count :] = problem.channel_scales[channel_index]

    wrt_totals = wrt_spectrum * spectrum_wrt_totals - wrt_column_sums * compute_column_sums(matrix)
    for term in row_terms:
        wrt_totals = wrt_totals - multiply_matrices(term.matrix, matrix) * as_row(term.vector)
    for term in column_terms:
        wrt_totals -= term.matrix * as_row(term.vector @ matrix)
    return wrt_totals


def _differentiate_fake_correction(
    system: LinearSystem, jacobians: Jacobians, channel: Channel
) -> tuple[AnyMatrix, AnyMatrix] | None:
    """Return dx / d(row sums of N) and dx / d(fakes) through the corrected data, if nonzero."""
    return system.problem.fake_model.chain_simulation_jacobians(
        jacobians.wrt_data * system.measured_bin_mask, system.net_data, channel
    )


def _propagate_count_variances(
    row_terms: list[JacobianTerm], column_terms: list[JacobianTerm], variances: Matrix
) -> Covariance:
    """Return ``sum_ji G[a, j, i] G[b, j, i] variances[j, i]``, where G is the sum of all terms.

    G is never formed: each pair of terms is contracted by matrix products. A pair of different
    terms is computed once and doubled, and the final symmetrization supplies its transpose.
    """
    row_variances = [_compute_term_variances(term, variances) for term in row_terms]
    column_variances = [_compute_term_variances(term, variances.T) for term in column_terms]
    variance_scale = sum(row_variances + column_variances)
    row_fractions, column_fractions = (
        [np.sqrt(safe_divide(variance, variance_scale).max()) for variance in term_variances]
        for term_variances in (row_variances, column_variances)
    )

    def generate_products() -> Iterator[Covariance]:
        for index, row_term in enumerate(row_terms):
            right_factor = _contract_with_last_term(row_terms[: index + 1], variances)
            for column_term, column_fraction in zip(column_terms, column_fractions, strict=True):
                if row_fractions[index] * column_fraction > MIN_CROSS_TERM_FRACTION:
                    scaled_matrix = column_term.matrix * as_row(row_term.vector)
                    cross_term = multiply_matrices(scaled_matrix, variances.T)
                    cross_term *= as_row(2 * column_term.vector)
                    right_factor += cross_term
            yield _multiply_factors(row_term.matrix, right_factor)
        for index, column_term in enumerate(column_terms):
            right_factor = _contract_with_last_term(column_terms[: index + 1], variances.T)
            yield _multiply_factors(column_term.matrix, right_factor)

    covariance = reduce(add, generate_products())
    is_nonzero = get_variances(covariance) > CANCELLATION_RTOL * variance_scale
    if not is_nonzero.all():
        covariance = transform_covariance(covariance, lambda rows: rows * as_row(is_nonzero))
    return symmetrize_matrix(covariance) if isinstance(covariance, np.ndarray) else covariance


def _contract_with_last_term(terms: list[JacobianTerm], variances: Matrix) -> Any:
    """Return R for which ``terms[-1].matrix @ R'`` sums the pairs that contain the last term."""
    *previous_terms, last_term = terms
    right_factor = last_term.matrix * as_row(last_term.vector**2 @ variances.T)
    for term in previous_terms:
        right_factor += term.matrix * as_row(2 * last_term.vector * term.vector @ variances.T)
    return right_factor


def _compute_term_variances(term: JacobianTerm, variances: Matrix) -> Array:
    """Return the variances of x that `term` would give on its own."""
    weights = term.vector**2 @ variances.T
    return compute_row_products(term.matrix * as_row(weights), term.matrix)


def _propagate_variances(jacobian: AnyMatrix, variances: Array) -> Covariance:
    """Return ``J diag(variances) J'``."""
    factor = jacobian * as_row(np.sqrt(np.maximum(variances, 0)))
    return _multiply_factors(factor, factor)


def _multiply_factors(left: AnyMatrix, right: AnyMatrix) -> Covariance:
    """Return ``left @ right.mT``. Sparse factors are kept, as their product is much fuller."""
    if isinstance(left, np.ndarray):
        return multiply_matrices(left, right.mT)
    return FactoredCovariance(((left, right),))
