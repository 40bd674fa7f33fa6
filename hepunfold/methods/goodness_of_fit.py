"""The goodness of fit, which tests that some truth spectrum describes the data.

The test is the same for every method. It uses the maximum of the likelihood, so neither a prior nor
a regularization can make it fail. Its degrees of freedom are the measured bins minus the rank of
the parameters that are not at a bound, so it also applies to more truth than measured bins.
"""

from dataclasses import dataclass, replace

import numpy as np

from hepunfold.errors import InputError
from hepunfold.likelihood.deviance import (
    MAX_SUMMED_MEAN,
    NegativeBinomialLikelihood,
    compute_deviance_cumulants,
    compute_p_value,
)
from hepunfold.likelihood.distributions import MIN_POISSON_MEAN, GaussianLikelihood, Likelihood
from hepunfold.likelihood.elimination import Elimination, InverseHessian
from hepunfold.likelihood.interior_point import run_interior_point
from hepunfold.likelihood.log_posterior import LogPosterior, ModelEvaluation
from hepunfold.likelihood.model_builder import (
    build_log_posterior,
    check_problem_size,
    needs_structured_model,
)
from hepunfold.likelihood.newton import run_fixed_hessian_newton
from hepunfold.linalg import (
    CHI2_RANK_RTOL,
    decompose_range,
    factorize_inverse,
    safe_divide,
    split_covariance,
    split_rows,
)
from hepunfold.methods.initial_estimate import compute_initial_estimate
from hepunfold.problem import Dataset, Problem
from hepunfold.problem.control_bins import add_control_background
from hepunfold.problem.families import expand_families
from hepunfold.problem.free_rates import RateParameterization
from hepunfold.problem.variation_noise import compute_noise_variances
from hepunfold.statistics import compute_event_weights
from hepunfold.typing import Array, IndexArray

MAX_TRUTH_BINS = 4000  # the fit of more would take longer than a sparse classical unfolding
# Without more measured than truth bins, only the bounds give degrees of freedom. Above this number
# of measured bins, finding them would take much longer than a classical unfolding.
MAX_UNDERDETERMINED_BINS = 1000
SIGNED_DATA_SIGMAS = 5  # data this far below zero show that the spectrum is not a count
# The reference spectrum has Gaussian constraints of this relative width, and this relative minimum.
REFERENCE_WIDTH, MIN_REFERENCE_POINT = 0.5, 0.01
REFERENCE_ITERATIONS = 3  # more would amplify the directions that only noise determines
MAX_REFERENCE_PULL = 3  # a linear step is unreliable beyond
POOLED_EVENT_COUNT = 30  # effective events on either side of a bin that determine its event weight
# Estimating the noise of hundreds of variations takes longer than the fit. The rest are skipped if
# this many with the largest pulls show that all together add under this fraction of the variances.
NOISE_SAMPLE_SIZE, NEGLIGIBLE_NOISE_FRACTION = 40, 0.003
MAX_ACTIVE_SLACK = 1e-9  # in units of a parameter's scale
RANK_RTOL = 1e-10  # of the singular values of the Jacobian, whose columns are normalized
# For more columns, the basis comes from their Gram matrix, which is ten times faster than an SVD.
# Its eigenvalues are the squared singular values, and are lost to rounding below the second number.
MAX_SVD_COLUMN_COUNT, GRAM_RANK_RTOL = 200, 1e-13
MIN_INFORMATIVE_DEVIANCE = 0.5  # rounds to zero degrees of freedom


@dataclass(frozen=True)
class GoodnessOfFit:
    """The minimum deviance, its degrees of freedom, and its p-value, which is NaN without any.

    The deviance is NaN if the fit is too large or fails.
    """

    chi2: float = 0.0
    ndf: int = 0
    p_value: float = np.nan


def is_fit_affordable(problem: Problem) -> bool:
    """Return False if the fit would take far longer than an unfolding, or exceed the memory."""
    truth_count, measured_count = problem.truth_bin_mask.sum(), problem.likelihood_bin_mask.sum()
    if truth_count > MAX_TRUTH_BINS or MAX_UNDERDETERMINED_BINS < measured_count <= truth_count:
        return False
    try:
        check_problem_size(problem)
    except InputError:
        return False
    return True


def compute_goodness_of_fit(problem: Problem, data: Dataset) -> GoodnessOfFit:
    """Fit a non-negative truth spectrum and all systematics to `data`, and test the deviance."""
    if not is_fit_affordable(problem):
        return GoodnessOfFit(chi2=np.nan)
    if problem.free_rates:
        problem = RateParameterization.from_prefit(problem, data).build_problem()
    problem = add_control_background(expand_families(problem, data), data)
    posterior = _build_exact_model_posterior(problem, data)
    if _has_exact_solution(posterior, data):
        return GoodnessOfFit()
    reference, inverse_hessian = _fit_reference(posterior, problem, data)
    posterior = replace(posterior, likelihood=_build_test_likelihood(reference, problem, data))
    converged = np.zeros(1, bool)
    if posterior.model.is_structured:  # with many events, this needs no further Hessian
        points, converged = run_fixed_hessian_newton(posterior, reference.points, inverse_hessian)
    for is_conservative in (False, True):
        if not converged[0]:
            points, converged = run_interior_point(
                posterior, reference.points, is_conservative=is_conservative
            )
    if not np.isfinite(points).all():
        return GoodnessOfFit(chi2=np.nan)
    return _test_deviance(posterior.evaluate(points))


def _build_exact_model_posterior(problem: Problem, data: Dataset) -> LogPosterior:
    """Build the model without parameters for the statistics of the simulation."""
    backgrounds = {
        name: replace(background, variances=0 * background.variances)
        for name, background in problem.backgrounds.items()
    }
    exact_problem = replace(problem, backgrounds=backgrounds, response_errors=None)
    has_signed_data = np.any(data.values < -SIGNED_DATA_SIGMAS * np.sqrt(data.variances))
    lower = np.where(has_signed_data | (problem.simulated_truth < 0), -np.inf, 0)
    bounds = np.array([lower, np.full(lower.size, np.inf)])
    initial_estimate = compute_initial_estimate(problem, data)
    is_structured = needs_structured_model(problem, data)
    return build_log_posterior(
        exact_problem,
        replace(data, cov=None),
        initial_estimate,
        bounds,
        is_structured=is_structured,
    )


def _has_exact_solution(posterior: LogPosterior, data: Dataset) -> bool:
    """Return True if a square response inverts to a positive spectrum, so no fit is needed."""
    if posterior.model.bin_count != posterior.parameters.yield_count:
        return False
    start = posterior.evaluate(posterior.initial_point[None])
    jacobian = start.jacobian[0][:, posterior.parameters.yield_slice]
    residuals = data.values[posterior.model.measured_bin_indices] - start.expected[0]
    try:
        inverse = np.linalg.inv(jacobian)
    except np.linalg.LinAlgError:
        return False
    condition_number = (np.abs(inverse) @ np.abs(jacobian).sum(1)).max()
    return condition_number * RANK_RTOL < 1 and (inverse @ residuals).min() > -1


def _fit_reference(
    posterior: LogPosterior, problem: Problem, data: Dataset
) -> tuple[ModelEvaluation, InverseHessian]:
    """Take one regularized least-squares step from the initial point, and return its Hessian too.

    The variances from the simulation are evaluated there. At the maximum of the likelihood they
    would be too large, as its spectrum oscillates.
    """
    bins, is_yield = posterior.model.measured_bin_indices, posterior.parameters.is_yield
    start = posterior.evaluate(posterior.initial_point[None])
    variances = data.variances[bins] + _compute_model_variances(start, problem)
    variances += posterior.likelihood.event_weights**2
    least_squares = Elimination(start.jacobian[0], 1 / variances)
    precision = least_squares.compute_information()
    diagonal = np.where(is_yield, REFERENCE_WIDTH**-2, 1) + (1 + RANK_RTOL) * np.diag(precision)
    np.fill_diagonal(precision, diagonal)
    # Without the Jacobian, which is the largest array.
    inverse_hessian = InverseHessian(
        factorize_inverse(precision), Elimination(np.zeros(0), np.zeros(0))
    )
    gradient = least_squares.compute_vjp((data.values[bins] - start.expected[0]) / variances)

    # The noise of the response adds false precision, which shrinks the step. Iterations undo that.
    false_precision = _compute_false_precision(start, problem, variances)
    point = posterior.initial_point
    for _ in range(REFERENCE_ITERATIONS if false_precision.any() else 1):
        step = (gradient + false_precision * point) @ inverse_hessian
        point = posterior.initial_point + step
    yields = np.maximum(point, MIN_REFERENCE_POINT)
    theta = point.clip(-MAX_REFERENCE_PULL, MAX_REFERENCE_PULL)
    return posterior.evaluate(np.where(is_yield, yields, theta)[None]), inverse_hessian


def _compute_false_precision(start: ModelEvaluation, problem: Problem, variances: Array) -> Array:
    """Return the expected contribution of the response's noise to each parameter's precision."""
    parameters = start.posterior.parameters
    precision = np.zeros(parameters.size)
    if not problem.has_response_errors:
        return precision
    truth = parameters.expand_to_truth_bins(start.truth[0])
    matrix_variances = problem.matrix_variances[start.posterior.model.measured_bin_indices]
    truth_precision = (1 / variances) @ matrix_variances * truth**2
    bins = parameters.truth_bin_indices
    precision[parameters.index_by_truth_bin[bins]] = truth_precision[bins]
    return precision


def _compute_model_variances(evaluation: ModelEvaluation, problem: Problem) -> Array:
    """Return the variances of the expected counts from the statistics of the simulation.

    Their correlations through the truth totals are omitted, as the fitted truth absorbs those.
    """
    posterior = evaluation.posterior
    truth = posterior.parameters.expand_to_truth_bins(evaluation.truth[0])
    variances = problem.background.variances + problem.compute_fold_variances(truth)
    return variances[posterior.model.measured_bin_indices]


def _compute_variation_variances(
    reference: ModelEvaluation, problem: Problem, data: Dataset
) -> Array:
    """Return the variances of all measured bins from the noise of the pulled variations."""
    parameters = reference.posterior.parameters
    truth = parameters.expand_to_truth_bins(reference.truth[0])
    pulls = reference.theta[0, parameters.systematic_slice]
    # Noise shrinks a fitted pull. The excess deviance is proportional to the product of the fitted
    # and the true pull, and the latter is of order 1.
    factors = np.abs(pulls) * np.maximum(np.abs(pulls), 1)
    variances, order = np.zeros(problem.measured_bin_count), np.argsort(-factors)
    for count, index in enumerate(order):
        if count == NOISE_SAMPLE_SIZE:
            relative_variance = safe_divide(variances, data.variances).mean()
            sampled_sum = factors[order[:count]].sum()
            if relative_variance * factors.sum() <= NEGLIGIBLE_NOISE_FRACTION * sampled_sum:
                break
        variation = problem.systematics[index].variations[0 if pulls[index] > 0 else -1]
        variances += factors[index] * compute_noise_variances(problem, variation, data, truth)
    return variances


def _build_test_likelihood(
    reference: ModelEvaluation, problem: Problem, data: Dataset
) -> Likelihood:
    """Return the distribution of the data, including the statistics of the simulation."""
    bins, expected = reference.posterior.model.measured_bin_indices, reference.expected[0]
    values, variances = data.values[bins], data.variances[bins]
    model_variances = _compute_model_variances(reference, problem)
    model_variances += _compute_variation_variances(reference, problem, data)[bins]
    weights = _pool_event_weights(problem, data, bins)
    # Positive weights give at least one effective event in a filled bin.
    is_count = values * np.abs(values) >= (1 - 1e-6) * variances
    if data.cov is None and is_count.all() and expected.min() > 0:
        return NegativeBinomialLikelihood(values / weights, weights, model_variances / expected**2)

    if data.cov is None:
        # Observed variances are too small where the data fluctuate down.
        sigma = np.sqrt(
            np.maximum(variances, weights * np.maximum(expected, weights)) + model_variances
        )
        return GaussianLikelihood(values / sigma, weights, 1 / sigma)
    model_variances += np.where(variances > 0, 0, weights**2)
    correlation, sigma = split_covariance(data.cov[np.ix_(bins, bins)] + np.diag(model_variances))
    eigenvalues, eigenvectors = decompose_range(correlation, CHI2_RANK_RTOL)
    whitening = (eigenvectors / np.sqrt(eigenvalues)).T / sigma
    return GaussianLikelihood(whitening @ values, weights, whitening)


def _pool_event_weights(problem: Problem, data: Dataset, bins: IndexArray) -> Array:
    """Return the event weight of each of `bins`, averaged over neighbors if it has few events."""
    weights = np.empty(data.values.size)
    for channel in problem.channels:
        values, variances = data.values[channel.bin_slice], data.variances[channel.bin_slice]
        counts = safe_divide(values**2, variances)
        edges = np.cumsum(np.append(0, counts))
        centers, radii = (edges[:-1] + edges[1:]) / 2, np.maximum(POOLED_EVENT_COUNT - counts, 0)
        starts = centers.searchsorted(centers - radii)
        stops = centers.searchsorted(centers + radii, "right")
        sums = np.array([np.abs(values), variances])
        pooled = [sums[:, start:stop].sum(1) for start, stop in zip(starts, stops, strict=True)]
        weights[channel.bin_slice] = compute_event_weights(*np.transpose(pooled))
    return weights[bins]


def _test_deviance(maximum: ModelEvaluation) -> GoodnessOfFit:
    """Compare the deviance at `maximum` with its distribution, given the active bounds."""
    posterior = maximum.posterior
    likelihood, parameters = posterior.likelihood, posterior.parameters
    jacobian = maximum.standardized_jacobian[0]
    poisson_means, row_weights = np.full(len(jacobian), np.inf), np.ones(len(jacobian))
    if isinstance(likelihood, NegativeBinomialLikelihood):
        means = np.maximum(maximum.standardized_expected[0], MIN_POISSON_MEAN)
        variance_ratios = likelihood.compute_variance_ratios(means)
        poisson_means, row_weights = means / variance_ratios, (means * variance_ratios) ** -0.5

    is_free = np.ones(parameters.size, dtype=bool)
    is_free[parameters.yield_slice] = (
        posterior.compute_slack(maximum.points)[0, 0] > MAX_ACTIVE_SLACK
    )
    precisions = parameters.constraint_precisions
    if poisson_means.min() >= MAX_SUMMED_MEAN:
        # Only the rank matters, to which a constrained parameter adds as much as to the terms.
        is_free &= precisions == 0

    # Each constraint on a nuisance parameter is one more Gaussian term.
    precisions = precisions[is_free]
    constrained = np.flatnonzero(precisions)
    poisson_means = np.append(poisson_means, np.full(constrained.size, np.inf))
    terms = np.zeros((poisson_means.size, precisions.size))
    for rows in split_rows(*jacobian.shape):
        terms[: len(jacobian)][rows] = row_weights[rows, None] * jacobian[rows].compress(is_free, 1)
    terms[len(jacobian) + np.arange(constrained.size), constrained] = precisions[constrained] ** 0.5
    basis = _compute_column_basis(terms)

    chi2, ndf = maximum.compute_deviance(), len(basis) - basis.shape[1]
    cumulants = compute_deviance_cumulants(poisson_means, basis)
    if not ndf or max(chi2, cumulants[0]) < MIN_INFORMATIVE_DEVIANCE:
        return GoodnessOfFit()
    return GoodnessOfFit(chi2, ndf, compute_p_value(chi2, cumulants))


def _compute_column_basis(matrix: Array) -> Array:
    """Return orthonormal columns that span those of `matrix`, which is overwritten."""
    matrix *= safe_divide(1, np.sqrt(np.einsum("ij,ij->j", matrix, matrix)))
    if matrix.shape[1] <= MAX_SVD_COLUMN_COUNT:
        vectors, singular_values, _ = np.linalg.svd(matrix, full_matrices=False)
        return vectors[:, singular_values > RANK_RTOL]
    from scipy.linalg import solve_triangular
    from scipy.linalg.lapack import dpstrf

    factor, pivots, rank, _ = dpstrf((matrix.T @ matrix).T, GRAM_RANK_RTOL, overwrite_a=True)
    factor = np.asfortranarray(factor[:rank, :rank])
    for rows in split_rows(*matrix.shape):
        columns = matrix[rows].take(pivots[:rank] - 1, 1)
        matrix[rows, :rank] = solve_triangular(factor, columns.T, "T", check_finite=False).T
    return matrix[:, :rank]
