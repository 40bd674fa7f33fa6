"""A linear least-squares fit of normalizations, with the truth and the systematics profiled.

A small problem needs no SciPy and no nonlinear fit, so it can validate the inputs of every method.
"""

from typing import NamedTuple

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.matrices import (
    clip_negative,
    compute_column_sums,
    factorize_positive_definite,
    is_sparse,
    scale_columns,
    scale_rows,
)
from hepunfold.memory import FLOAT_BYTES, check_memory
from hepunfold.problem.control_bins import add_control_background
from hepunfold.problem.dataset import Dataset
from hepunfold.problem.problem import Problem
from hepunfold.problem.varied_signal import VariedSignal
from hepunfold.statistics import compute_event_weights
from hepunfold.typing import Array, BoolArray, Matrix

REFERENCE_ITERATIONS = 10  # of expectation maximization; the reference need not be precise
RANK_RTOL = 1e-10  # smaller singular values of the normalized columns are rounding errors
# A ridge keeps degenerate normal equations solvable, and iterative refinement removes its bias.
RELATIVE_RIDGE, REFINEMENT_COUNT = 1e-12, 3


class ProfiledSystem(NamedTuple):
    """The equations ``templates @ shifts = residuals``, whitened, after profiling.

    Attributes
    ----------
    templates, residuals
        [equation, template] and [equation]. The shifts are the normalizations minus 1.
    template_norms
        The norm of each whitened template before profiling.
    data_weights
        [template, measured bin]: the derivative of ``templates.T @ residuals`` by the data.
    statistical_cov
        The covariance of the measured bins without systematics; its diagonal if it is diagonal.
    ndf
        The degrees of freedom after the shifts are fitted.
    """

    templates: Array
    residuals: Array
    template_norms: Array
    data_weights: Array
    statistical_cov: Array
    ndf: int


def estimate_reference_truth(problem: Problem, data: Dataset) -> Array:
    """Return a rough, non-negative spectrum that folds to the net data."""
    signal = np.maximum(problem.subtract_background(data.values) * problem.acceptance, 0)
    matrix = clip_negative(problem.simulated_matrix)
    transposed, efficiency = matrix.T, compute_column_sums(matrix)
    truth = np.maximum(problem.simulated_truth, 0)
    for _ in range(REFERENCE_ITERATIONS):
        truth = truth * safe_divide(transposed @ safe_divide(signal, matrix @ truth), efficiency)
    return truth


def compute_statistical_variances(problem: Problem, data: Dataset, truth: Array) -> Array:
    """Return the variances of the data, the backgrounds and the folded `truth`, summed."""
    event_weights = compute_event_weights(data.values, data.variances)
    variances = np.where(data.variances > 0, data.variances, event_weights**2)
    if data.cov is None:  # observed variances are too small where the data fluctuate down
        expected = problem.fold(truth) + problem.background.values
        variances = np.maximum(variances, expected * event_weights)
    return variances + problem.background.variances + problem.compute_fold_variances(truth)


def build_profiled_system(
    problem: Problem,
    data: Dataset,
    truth: Array,
    templates: Array,
    *,
    free_templates: Array | None = None,
    relative_truth_error: float = np.inf,
    systematic_scale: float = 1.0,
) -> ProfiledSystem:
    """Linearize the model at `truth`, and profile everything but the `templates`' normalizations.

    Parameters
    ----------
    templates, free_templates
        Parts of the expected counts, [template, measured bin]. The latter are profiled.
    relative_truth_error
        The constraint on each bin of `truth`; by default none.
    systematic_scale
        The factor on `truth` at which the systematics are evaluated.
    """
    problem = add_control_background(problem, data)
    variations = [(item, side) for item in problem.systematics for side in item.variations]
    check_memory(
        FLOAT_BYTES * len(variations) * (2 * problem.measured_bin_count + 3 * len(variations)),
        f"The fit of normalizations with {len(variations):,} variations",
        "Use fewer systematics, or pass luminosity and no free_rates.",
    )
    free_columns = [*problem.fake_model.fitted_fakes.T]
    if free_templates is not None:
        free_columns += [*free_templates]
    signal = VariedSignal(problem, systematic_scale * truth)
    columns = np.array(
        [
            signal.compute_residual_shift(variation, data) / np.sqrt(len(systematic.variations))
            for systematic, variation in variations
        ]
        + free_columns
    ).reshape(-1, problem.measured_bin_count)
    truth_columns = scale_rows(problem.matrix, safe_divide(1, problem.acceptance))
    if is_truth_constrained := np.isfinite(relative_truth_error):
        truth_columns = scale_columns(truth_columns, relative_truth_error * truth)
    is_constrained = np.append(
        np.full(truth.size, is_truth_constrained), np.arange(len(columns)) < len(variations)
    )

    bin_mask = problem.likelihood_bin_mask
    statistical_cov = compute_statistical_variances(problem, data, truth)
    whitening = bin_mask / np.sqrt(statistical_cov)
    if data.cov is not None:
        correlation = data.cov * np.outer(whitening, whitening)
        np.fill_diagonal(correlation, 1)
        statistical_cov = data.cov + np.diag(statistical_cov - np.diag(data.cov))
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        # A combination with zero variance, such as a fixed total, gets the weight of one bin.
        eigenvalues[eigenvalues < RANK_RTOL * eigenvalues.max()] = 1
        whitening = (eigenvectors / np.sqrt(eigenvalues)).T * whitening

    def whiten(matrix: Matrix) -> Matrix:
        return scale_rows(matrix, whitening) if data.cov is None else whitening @ matrix

    residuals = problem.subtract_background(data.values) - problem.fold(truth, data.values)
    targets = whiten(np.vstack([templates, residuals]).T)
    truth_columns, columns = whiten(truth_columns), whiten(columns.T)
    profile = _profile_sparse if is_sparse(truth_columns) else _profile_dense
    profiled, rank = profile(truth_columns, columns, is_constrained, targets)
    weights = profiled[: bin_mask.size, :-1].T
    return ProfiledSystem(
        templates=profiled[:, :-1],
        residuals=profiled[:, -1],
        template_norms=np.linalg.norm(targets[:, :-1], axis=0),
        data_weights=weights * whitening if data.cov is None else weights @ whitening,
        statistical_cov=statistical_cov,
        ndf=int(bin_mask.sum() + is_constrained.sum() - rank - len(templates)),
    )


def _profile_dense(
    truth_columns: Matrix, columns: Array, is_constrained: BoolArray, targets: Array
) -> tuple[Array, int]:
    """Return the residuals of least-squares fits of all columns to each target, and the rank.

    Each constrained coefficient adds one equation, with the value 0, after the measured bins.
    """
    constraints = np.eye(is_constrained.size)[is_constrained]
    design = np.vstack([np.hstack([truth_columns, columns]), constraints])
    design = safe_divide(design, np.linalg.norm(design, axis=0))
    targets = np.pad(targets, [(0, len(constraints)), (0, 0)])
    coefficients, _, rank, _ = np.linalg.lstsq(design, targets, RANK_RTOL)
    return targets - design @ coefficients, int(rank)


def _profile_sparse(
    truth_columns: Matrix, columns: Array, is_constrained: BoolArray, targets: Array
) -> tuple[Array, int]:
    """Return the result of `_profile_dense` from the normal equations, in two blocks.

    The rank assumes that the nonzero columns are independent.
    """
    from scipy.sparse import diags_array

    size = truth_columns.shape[1]
    truth_block, dense_block = truth_columns.T @ truth_columns, columns.T @ columns
    diagonal = np.append(truth_block.diagonal(), dense_block.diagonal()) + is_constrained
    ridge = is_constrained + np.where(diagonal > 0, RELATIVE_RIDGE * diagonal, 1)
    solve_truth = factorize_positive_definite(truth_block + diags_array(ridge[:size]))
    coupling = truth_columns.T @ columns
    truth_gains = solve_truth(coupling)
    schur_complement = dense_block + np.diag(ridge[size:]) - coupling.T @ truth_gains

    coefficients, residuals = np.zeros((is_constrained.size, targets.shape[1])), targets
    for _ in range(REFINEMENT_COUNT):
        gradient = np.vstack([truth_columns.T @ residuals, columns.T @ residuals])
        gradient[is_constrained] -= coefficients[is_constrained]
        step = np.linalg.solve(schur_complement, gradient[size:] - truth_gains.T @ gradient[:size])
        coefficients += np.vstack([solve_truth(gradient[:size]) - truth_gains @ step, step])
        residuals = targets - truth_columns @ coefficients[:size] - columns @ coefficients[size:]
    equation_count = np.count_nonzero(targets.any(1) | (abs(truth_columns).sum(1) > 0))
    rank = min(np.count_nonzero(diagonal), equation_count + is_constrained.sum())
    return np.vstack([residuals, -coefficients[is_constrained]]), int(rank)
