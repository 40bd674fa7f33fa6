"""Fit truth weights with which the folded simulation describes the data."""

from itertools import product

import numpy as np
from numpy.polynomial.legendre import legvander

from hepunfold.linalg import safe_divide, to_dense
from hepunfold.problem import Dataset, Problem
from hepunfold.problem.free_rates import scale_to_fitted_rates
from hepunfold.shape.corrector import ShapeCorrector
from hepunfold.studies.pseudo_data import AsimovDataset, estimate_event_weights
from hepunfold.studies.shapes import TruthWeights, compute_rank_coordinates
from hepunfold.typing import Array

MAX_DEGREE = 6  # a higher degree would fit statistical fluctuations
MAX_TERM_COUNT = 60  # bounds the run time in several dimensions
MAX_LOG_WEIGHT = 100  # prevents overflow in a trial step of the minimizer
# The prior widths of a local deviation from the smooth weights, relative to those.
LOCAL_WIDTHS = np.append(0, np.geomspace(1e-4, 1, 41))
MIN_LOCAL_CHI2_GAIN = 4  # in -2 ln(evidence); fluctuations exceed it in about 1% of datasets
MIN_LOCAL_FACTOR = 0.05  # keeps the weights positive


def fit_truth_weights(problem: Problem, data: Dataset) -> TruthWeights:
    """Fit ``exp(Legendre polynomial)``, times a local factor in each truth bin.

    The degree and the prior width of the local factors are those with the largest evidence.
    """
    problem = scale_to_fitted_rates(problem, data)
    nominal = AsimovDataset.from_simulation(problem, problem, data)
    variances = (
        nominal.data.variances
        + problem.background.variances
        + estimate_event_weights(data) ** 2
        + problem.compute_fold_variances(nominal.truth)
    )
    inverse_sigmas = problem.measured_bin_mask / np.sqrt(variances)
    matrix = to_dense(ShapeCorrector(problem).correct(data).matrix)
    folded_by_truth_bin = safe_divide(matrix * nominal.truth, problem.acceptance[:, None])
    design_matrix = folded_by_truth_bin * inverse_sigmas[:, None]
    target = problem.subtract_background(data.values) * inverse_sigmas

    fits = [_fit_weights(basis, design_matrix, target) for basis in _build_bases(problem)]
    _, weights = min(fits, key=lambda fit: fit[0])
    return TruthWeights(weights)


def _fit_weights(basis: Array, design_matrix: Array, target: Array) -> tuple[float, Array]:
    """Return -2 ln(evidence), and the smooth weights of `basis` times the local factors."""
    smooth_cost, weights = _fit_log_weights(basis, design_matrix, target)
    left, singular_values, right = np.linalg.svd(design_matrix * weights, full_matrices=False)
    projections = (target - design_matrix @ weights) @ left
    variances = 1 + np.outer(LOCAL_WIDTHS, singular_values) ** 2
    costs = (projections**2 * (1 / variances - 1) + np.log(variances)).sum(1)
    costs += MIN_LOCAL_CHI2_GAIN * (LOCAL_WIDTHS > 0)
    index = costs.argmin()

    # The Occam factor of the coefficients.
    jacobian = (basis @ right.T) * singular_values / np.sqrt(variances[index])
    log_determinant = np.linalg.slogdet(np.eye(len(basis)) + jacobian @ jacobian.T)[1]
    gains = LOCAL_WIDTHS[index] ** 2 * singular_values / variances[index]
    local_factors = np.maximum(1 + (gains * projections) @ right, MIN_LOCAL_FACTOR)
    return smooth_cost + costs[index] + log_determinant, weights * local_factors


def _build_bases(problem: Problem) -> list[Array]:
    """Return, for each total degree, the products of Legendre polynomials as [term, truth bin]."""
    polynomials = [legvander(z, MAX_DEGREE).T for z in compute_rank_coordinates(problem).values()]
    bin_count = int(min(problem.truth_bin_mask.sum(), problem.measured_bin_mask.sum()))
    # At most one term for two bins, but always the linear terms.
    max_term_count = min(max(bin_count // 2, 1 + len(polynomials)), MAX_TERM_COUNT)

    def evaluate_term(degrees: tuple[int, ...]) -> Array:
        factors = [polynomials[axis][degree] for axis, degree in enumerate(degrees)]
        return np.prod([np.ones(problem.truth_binning.size), *factors], 0)

    all_terms = list(product(range(MAX_DEGREE + 1), repeat=len(polynomials)))
    bases = []
    for total_degree in range(MAX_DEGREE + 1):
        terms = [degrees for degrees in all_terms if sum(degrees) <= total_degree]
        if len(terms) <= max_term_count:
            bases.append(np.array(list(map(evaluate_term, terms))))
    return bases


def _fit_log_weights(basis: Array, design_matrix: Array, target: Array) -> tuple[float, Array]:
    """Return the chi-square with the prior, and the weights ``exp(c @ basis)`` of the best fit.

    A standard normal prior on each coefficient c regularizes those that the data do not constrain.
    """
    from scipy.optimize import least_squares

    def compute_weights(coefficients: Array) -> Array:
        return np.exp(np.minimum(coefficients @ basis, MAX_LOG_WEIGHT))

    def compute_residuals(coefficients: Array) -> Array:
        return np.append(design_matrix @ compute_weights(coefficients) - target, coefficients)

    def compute_jacobian(coefficients: Array) -> Array:
        data_rows = design_matrix @ (basis * compute_weights(coefficients)).T
        return np.vstack([data_rows, np.eye(len(basis))])

    solution = least_squares(compute_residuals, np.zeros(len(basis)), compute_jacobian, method="lm")
    return 2 * solution.cost, compute_weights(solution.x)
