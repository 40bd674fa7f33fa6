"""Gaussian mixtures, fitted by weighted expectation maximization (EM) under adaptive tempering.

This is mixture population Monte Carlo (Cappé, Douc, Guillin, Marin and Robert, arXiv:0710.4242),
with a tempered target. Each stage has these steps:

1. Draw points from the mixture, and compute their importance weights.
2. Raise the inverse temperature as far as the effective sample size (ESS) allows.
3. Fit a new mixture to the weighted points by EM, and add defensive components.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logsumexp, softmax

from hepunfold.errors import FitError
from hepunfold.sampling.normal import compute_normal_log_density, map_to_categories
from hepunfold.sampling.weights import increase_inverse_temperature, resample_indices
from hepunfold.statistics import compute_ess, normalize_log_weights, resample_systematically
from hepunfold.typing import Array, BoolArray, IndexArray

POINT_COUNT = 3000  # in each stage
MAX_STAGES = 100
MIN_STAGE_EFFICIENCY = 0.35  # the ESS fraction that an increase of the inverse temperature leaves
INITIAL_SCALE = 2.0  # in units of the prior's width, so that modes in its tails are found

MAX_COMPONENTS = 32
MIN_POINTS_PER_DIMENSION = 10  # effective points for each component, to estimate its covariance
MIN_POINT_WEIGHT = 1e-7  # points of lower weight cost time and do not change the fit
EM_ITERATIONS = 6  # a proposal need not be converged
MIN_LOG_RESPONSIBILITY = -50  # keeps every component's weight above zero
# Added to each covariance to keep it positive definite: relative to that of all points; absolute.
COVARIANCE_RTOL, COVARIANCE_ATOL = 1e-8, 1e-18

# Each fitted component gives a slightly and a much wider one, which bounds the importance weights
# where the points were sparse (defensive importance sampling).
DEFENSIVE_SCALES, DEFENSIVE_WEIGHTS = (1.15, 3), (0.85, 0.15)
UNIFORM_WEIGHT_FRACTION = 0.2  # divided equally among the components, so that minor modes are drawn


@dataclass(frozen=True, eq=False)
class GaussianMixture:
    """A mixture with its components along the first axis. Points are [dimension, point]."""

    weights: Array
    means: Array
    cholesky_factors: Array

    @classmethod
    def from_gaussian(cls, mean: Array, cholesky_factor: Array) -> Self:
        """Return the mixture with a single component."""
        return cls(np.ones(1), mean[None], cholesky_factor[None])

    def transform(self, selector: Array, noise: Array) -> Array:
        """Map standard normal values to points: `selector` chooses the component of each."""
        component_indices = map_to_categories(selector, self.weights)
        points = self.means[component_indices].T
        for index in np.unique(component_indices):
            is_selected = component_indices == index
            points[:, is_selected] += self.cholesky_factors[index] @ noise[:, is_selected]
        return points

    def compute_log_density(self, points: Array) -> Array:
        """Return the log density at each point."""
        return logsumexp(self._compute_log_joint(points), axis=0)

    def compute_responsibilities(self, points: Array) -> Array:
        """Return the probability of each component given a point, [component, point]."""
        return softmax(self._compute_log_joint(points), axis=0)

    def _compute_log_joint(self, points: Array) -> Array:
        whitened = np.linalg.inv(self.cholesky_factors) @ (points - self.means[..., None])
        log_normalizations = np.log(self.weights) - np.linalg.slogdet(self.cholesky_factors)[1]
        log_joint = compute_normal_log_density(whitened) + log_normalizations[:, None]
        return np.maximum(log_joint, log_joint.max(0) + MIN_LOG_RESPONSIBILITY)


def fit_annealed_mixture(
    compute_log_target: Callable[[Array], Array], dimension: int, rng: np.random.Generator
) -> tuple[GaussianMixture, Array, Array]:
    """Fit a proposal to a target with a standard normal prior, by tempering from a wider normal.

    Returns
    -------
    mixture
        The proposal.
    points, log_target
        Equally weighted draws from the target, and its unnormalized log density at them.
    """
    mixture = GaussianMixture.from_gaussian(np.zeros(dimension), INITIAL_SCALE * np.eye(dimension))
    beta = 0.0
    for _ in range(MAX_STAGES):
        noise = rng.standard_normal((1 + dimension, POINT_COUNT))
        points = mixture.transform(noise[0], noise[1:])
        log_target = compute_log_target(points)
        is_finite = np.isfinite(log_target)
        points, log_target = points[:, is_finite], log_target[is_finite]

        # The tempered target is initial * (target / initial) ** beta.
        log_initial = compute_normal_log_density(points / INITIAL_SCALE)
        log_ratio = log_target - log_initial
        log_weights = log_initial + beta * log_ratio - mixture.compute_log_density(points)
        indices = resample_indices(log_weights, POINT_COUNT, rng)
        next_beta, beta_increment = increase_inverse_temperature(
            beta, log_ratio[indices], MIN_STAGE_EFFICIENCY
        )
        fitted_mixture = fit_mixture(points, log_weights + beta_increment * log_ratio, rng)
        mixture = _add_defensive_components(fitted_mixture)
        if beta == 1:
            return mixture, points[:, indices], log_target[indices]
        beta = next_beta
    raise FitError(
        f"The posterior of the systematics was not reached in {MAX_STAGES} tempering stages "
        f"(inverse temperature {beta:.3g}). Check that the response, backgrounds and systematics "
        "can describe the data."
    )


def fit_mixture(points: Array, log_weights: Array, rng: np.random.Generator) -> GaussianMixture:
    """Fit a mixture to weighted points by EM, with as many components as their ESS supports."""
    dimension, weights = len(points), normalize_log_weights(log_weights)
    is_retained = weights > MIN_POINT_WEIGHT
    points, weights = points[:, is_retained], weights[is_retained]
    supported_count = compute_ess(weights) / (MIN_POINTS_PER_DIMENSION * dimension)
    component_count = int(np.clip(supported_count, 1, MAX_COMPONENTS))
    regularizer = COVARIANCE_RTOL * np.atleast_2d(np.cov(points, aweights=weights, ddof=0))
    regularizer += COVARIANCE_ATOL * np.eye(dimension)

    candidates = np.unique(resample_systematically(weights, POINT_COUNT, rng))
    memberships = _initialize_clusters(points, candidates, component_count)
    mixture = _maximize_likelihood(points, memberships * weights, regularizer)
    for _ in range(EM_ITERATIONS - 1):
        responsibilities = mixture.compute_responsibilities(points)
        mixture = _maximize_likelihood(points, responsibilities * weights, regularizer)
    return mixture


def _initialize_clusters(points: Array, candidates: IndexArray, cluster_count: int) -> BoolArray:
    """Assign each point to its nearest center, and return the mask [cluster, point].

    The centers are a farthest-first traversal of `candidates`, so minor modes get a center too.
    """
    squared_distances: list[Array] = []
    center_index = candidates[0]
    for _ in range(min(cluster_count, candidates.size)):
        squared_distances.append(((points - points[:, center_index, None]) ** 2).sum(0))
        center_index = candidates[np.min(squared_distances, 0)[candidates].argmax()]
    return np.argmin(squared_distances, 0) == np.arange(len(squared_distances))[:, None]


def _maximize_likelihood(
    points: Array, joint_weights: Array, regularizer: Array
) -> GaussianMixture:
    """Run the M step, given responsibilities times point weights, [component, point]."""
    mixture_weights = joint_weights.sum(1)
    point_weights = joint_weights / mixture_weights[:, None]
    means = point_weights @ points.T
    residuals = points - means[..., None]
    covariances = (residuals * point_weights[:, None]) @ residuals.mT
    # The covariance of a component with few effective points is shrunk towards the pooled one.
    inverse_ess = np.vecdot(point_weights, point_weights)[:, None, None]
    covariances += np.tensordot(mixture_weights, covariances, 1) * inverse_ess**2
    return GaussianMixture(mixture_weights, means, np.linalg.cholesky(covariances + regularizer))


def _add_defensive_components(mixture: GaussianMixture) -> GaussianMixture:
    uniform_weight = UNIFORM_WEIGHT_FRACTION / mixture.weights.size
    flattened_weights = (1 - UNIFORM_WEIGHT_FRACTION) * mixture.weights + uniform_weight
    weights = np.outer(DEFENSIVE_WEIGHTS, flattened_weights).ravel()
    return GaussianMixture(
        weights / weights.sum(),
        np.tile(mixture.means, (len(DEFENSIVE_SCALES), 1)),
        np.concatenate([scale * mixture.cholesky_factors for scale in DEFENSIVE_SCALES]),
    )
