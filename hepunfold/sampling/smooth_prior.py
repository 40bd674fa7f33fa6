"""The smooth prior: a Gaussian process on the ratio of the yields y to the simulated spectrum.

The ratio is a free constant plus a process whose kernel, length scale and amplitude are
marginalized over a grid (Rasmussen and Williams, *Gaussian Processes for Machine Learning*, 2006,
chapters 4 and 5). The prior is therefore a mixture of Gaussians, each with its own transport map:

1. Approximate the likelihood of the ratio by a Gaussian, from the fit under the wide prior.
2. Retain the grid points with a non-negligible marginal likelihood under that approximation.
3. Run expectation propagation for each, and weight it by a pilot estimate of its evidence.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product

import numpy as np
from scipy.linalg import solve_triangular
from scipy.spatial.distance import cdist

from hepunfold.likelihood.parameters import ParameterKind
from hepunfold.likelihood.priors import Prior, build_flat_prior
from hepunfold.linalg import invert_lower_triangular, safe_divide
from hepunfold.problem import Problem
from hepunfold.sampling.gamma_prior import compute_bin_ranks
from hepunfold.sampling.gaussian_fit import fit_gaussians
from hepunfold.sampling.nuisance_proposal import adapt_nuisance_proposal
from hepunfold.sampling.transport import GaussianTransportMap, MixtureTransportMap
from hepunfold.sampling.weights import compute_log_mean_weight
from hepunfold.statistics import normalize_log_weights
from hepunfold.typing import Array

type Kernel = Callable[[Array], Array]

AMPLITUDES = np.geomspace(0.03, 3, 7)
LENGTH_SCALES = np.geomspace(0.05, 2.5, 8)  # each axis has a length of 1
KERNEL_JITTER = 1e-6  # relative to the variance; keeps the kernel matrix positive definite
MIN_SIMULATION_FRACTION = 1e-20  # of the wide prior's scale; a ratio to less is undefined
MIN_RATIO_PRECISION = 1e-5  # of unconstrained directions; far below that of any prior

MIN_COMPONENT_WEIGHT = 1e-4  # components of lower weight do not affect the moments
# With many bins few components fit in memory, but the data then also favor only a few.
MAX_STORED_VALUES, MIN_COMPONENT_LIMIT = 30_000_000, 8
PILOT_DRAW_COUNT = 100
APPROXIMATE_WEIGHT_FRACTION = 0.1  # guards against a pilot that underestimates a component


def _evaluate_matern_52(distance: Array) -> Array:
    scaled_distance = np.sqrt(5) * distance
    return (1 + scaled_distance + scaled_distance**2 / 3) * np.exp(-scaled_distance)


def _evaluate_squared_exponential(distance: Array) -> Array:
    return np.exp(-(distance**2) / 2)


KERNELS = _evaluate_matern_52, _evaluate_squared_exponential


def build_smooth_transport_map(
    wide_map: GaussianTransportMap,
    scaled_simulation: Array,
    problem: Problem,
    rng: np.random.Generator,
) -> MixtureTransportMap:
    """Build the transport map under the smooth prior from `wide_map`, that under the wide prior.

    `scaled_simulation` has the yield parameters of the simulation, scaled to the data.
    """
    posterior, scale = wide_map.posterior, wide_map.posterior.prior.scale
    is_simulated = scaled_simulation > MIN_SIMULATION_FRACTION * scale
    prior_mean = np.where(is_simulated, scaled_simulation, scale)

    covariances, approximate_weights = _select_prior_covariances(wide_map, prior_mean, problem)
    flat_prior = build_flat_prior(scale, posterior.parameters)
    priors = [_build_gaussian_prior(flat_prior, prior_mean, cov) for cov in covariances]
    fits = fit_gaussians(posterior.model, posterior.likelihood[None], priors)
    gaussian_maps = [
        GaussianTransportMap(replace(posterior, prior=prior), fit)
        for prior, fit in zip(priors, fits, strict=True)
    ]
    components = adapt_nuisance_proposal(gaussian_maps, rng)

    mixture_weights = (1 - APPROXIMATE_WEIGHT_FRACTION) * _estimate_weights(components, rng)
    mixture_weights += APPROXIMATE_WEIGHT_FRACTION * approximate_weights
    return MixtureTransportMap(components, mixture_weights)


def _select_prior_covariances(
    wide_map: GaussianTransportMap, prior_mean: Array, problem: Problem
) -> tuple[Iterator[Array], Array]:
    """Return the covariances of the ratio at the most probable grid points, and their weights."""
    parameters = wide_map.posterior.parameters
    truth_columns = parameters.get_yield_columns(ParameterKind.TRUTH_BIN)
    ranks = compute_bin_ranks(problem)
    positions = safe_divide(ranks, ranks.max(0))  # each axis has a length of 1
    distances = cdist(positions, positions)
    simulation_variances = _compute_relative_simulation_variances(problem)

    @lru_cache(maxsize=1)  # the amplitude varies fastest in the grid
    def compute_correlation(kernel: Kernel, length_scale: float) -> Array:
        return kernel(distances / length_scale)

    def compute_covariance(kernel: Kernel, length_scale: float, amplitude: float) -> Array:
        process_cov = amplitude**2 * compute_correlation(kernel, length_scale)
        noise_cov = np.diag(simulation_variances + KERNEL_JITTER * amplitude**2)
        cov = np.eye(parameters.yield_count)  # fake yields are independent
        cov[truth_columns, truth_columns] = 1 + process_cov + noise_cov
        return cov

    residual, residual_cov = _approximate_ratio_likelihood(wide_map, prior_mean)
    grid = list(product(KERNELS, LENGTH_SCALES, AMPLITUDES))
    log_marginal_likelihoods = [
        _compute_gaussian_log_density(residual, compute_covariance(*grid_point) + residual_cov)
        for grid_point in grid
    ]
    weights = normalize_log_weights(np.array(log_marginal_likelihoods))
    max_count = max(MIN_COMPONENT_LIMIT, MAX_STORED_VALUES // parameters.retained.size**2)
    largest_first = np.argsort(-weights)[:max_count]
    retained = largest_first[weights[largest_first] > MIN_COMPONENT_WEIGHT]
    covariances = (compute_covariance(*grid[index]) for index in retained)
    return covariances, weights[retained] / weights[retained].sum()


def _compute_relative_simulation_variances(problem: Problem) -> Array:
    """Return the relative variance of the simulated spectrum, which is noise on the ratio."""
    variances = sum(np.nan_to_num(counts.truth_variances) for counts in problem.simulations)
    summed_truth = problem.luminosity_fractions.sum() * problem.simulated_truth
    return safe_divide(variances, summed_truth**2)[problem.truth_bin_mask]


def _approximate_ratio_likelihood(
    wide_map: GaussianTransportMap, prior_mean: Array
) -> tuple[Array, Array]:
    """Return the mean and the covariance of ``y / prior_mean - 1`` from the data sites alone."""
    parameters, scale = wide_map.posterior.parameters, wide_map.posterior.prior.scale
    fit, elimination, retained = wide_map.fit, wide_map.elimination, parameters.retained
    nuisances, yields = retained.nuisance_slice, retained.yield_slice

    units = np.append(np.ones(retained.nuisance_count), prior_mean / scale)
    step = np.append(np.zeros(parameters.nuisance_count), units[yields]) - fit.mean
    expected_at_prior_mean = fit.compute_expected() + elimination.compute_jvp(step)
    scores = fit.data_sites.linear - fit.data_sites.precision * expected_at_prior_mean
    precision = elimination.compute_information() * np.outer(units, units)
    linear = elimination.reduce_gradient(elimination.compute_vjp(scores)) * units

    # Marginalize theta by the Schur complement.
    theta_precision = precision[nuisances, nuisances] + np.diag(retained.nuisance_precisions)
    regression = np.linalg.solve(theta_precision, precision[nuisances, yields]).T
    marginal_precision = precision[yields, yields] - regression @ precision[nuisances, yields]
    marginal_linear = linear[yields] - regression @ linear[nuisances]

    eigenvalues, eigenvectors = np.linalg.eigh(marginal_precision)
    cov = eigenvectors / np.maximum(eigenvalues, MIN_RATIO_PRECISION) @ eigenvectors.T
    return cov @ marginal_linear, cov


def _compute_gaussian_log_density(residual: Array, cov: Array) -> float:
    """Return ``ln N(residual | 0, cov)``, up to a constant."""
    cholesky_factor = np.linalg.cholesky(cov)
    whitened = solve_triangular(cholesky_factor, residual, lower=True, check_finite=False)
    return float(-whitened @ whitened / 2 - np.log(np.diag(cholesky_factor)).sum())


def _build_gaussian_prior(flat_prior: Prior, mean: Array, ratio_cov: Array) -> Prior:
    whitening = invert_lower_triangular(np.linalg.cholesky(ratio_cov)) / mean
    log_normalization = float(np.log(np.diag(whitening)).sum())
    return replace(flat_prior, log_normalization=log_normalization, mean=mean, whitening=whitening)


def _estimate_weights(
    components: Sequence[GaussianTransportMap], rng: np.random.Generator
) -> Array:
    """Estimate the posterior probability of each component, with common random numbers."""
    latent = rng.standard_normal((components[0].latent_size, PILOT_DRAW_COUNT))
    log_evidences = [
        compute_log_mean_weight(component.transform(latent).log_weights) for component in components
    ]
    return normalize_log_weights(np.array(log_evidences))
