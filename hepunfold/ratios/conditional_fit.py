"""The convex fit of ``log r = sum_jb F_j(x) W_jb P_b(theta)`` for given functions F and P.

The likelihood is conditional on x: within a group of training events, each event is classified
by its value of theta. It needs neither the reference nor the normalization of r. A Gaussian prior
lets the coefficients decrease geometrically with their degree, at rates that maximize the marginal
likelihood (MacKay, Neural Computation 4 (1992) 415).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hepunfold.typing import Array, IndexArray

GROUP_SIZE = 64  # the fit loses about 1 / GROUP_SIZE of the information
CHUNK_GROUP_COUNT = 64  # the probabilities of this many groups fit in the processor's cache
MAX_HESSIAN_CHUNKS = 25  # 100,000 events determine the Hessian precisely enough
MIN_NORMALIZER = 0.1  # relative to the largest term; negative weights can cancel the others

MAX_NEWTON_STEPS = 12  # including those that are halved
CONVERGED_CHI2 = 1.0  # of a Newton step; the step under the prior removes what is left
HESSIAN_RTOL = 1e-3  # above the rounding errors of a singular Hessian in float32
WEAK_PRECISION = 1.0  # keeps coefficients finite that a grid of theta does not determine

# The hyperprior of the log variances. At its mean, each degree is 0.3 times the previous one.
LOG_AMPLITUDE_STD = 10.0
LOG_DECAY_MEAN, LOG_DECAY_STD = -2.4, 2.0
MAX_ABS_LOG_VARIANCE = 40.0  # prevents overflow in the line search


class Derivatives(NamedTuple):
    """The negative log likelihood, and its derivatives by the flattened coefficients."""

    loss: float
    gradient: Array
    hessian: Array


@dataclass(frozen=True)
class ConditionalLikelihood:
    """Shuffled ``factors[event, j]``, ``terms[event, b]`` and ``weights[event]``.

    The weights sum to their effective sample size. Factor 0 is the constant 1.

    Each value of theta counts with the weight of its event, except for that event itself. There it
    has ``matched_weights[event]``, the mean of w^2 divided by that of w at this theta. Otherwise
    weights that depend on x would bias the fit by the order of 1 / `GROUP_SIZE`.
    """

    factors: Array
    terms: Array
    weights: Array
    matched_weights: Array

    def _iterate_chunks(self) -> Iterator[list[Array]]:
        """Yield the arrays as float32, with the axes [group, event, column]."""
        group_count = len(self.weights) // GROUP_SIZE
        arrays = [
            array[: group_count * GROUP_SIZE].reshape(group_count, GROUP_SIZE, -1)
            for array in (self.factors, self.terms, self.weights, self.matched_weights)
        ]
        for start in range(0, group_count, CHUNK_GROUP_COUNT):
            yield [array[start : start + CHUNK_GROUP_COUNT].astype(np.float32) for array in arrays]

    def compute_loss(self) -> float:
        """Return the loss if W is the identity matrix."""
        return sum(_classify_groups(*chunk)[0] for chunk in self._iterate_chunks())

    def compute_derivatives(self, coefficients: Array) -> Derivatives:
        """Return the loss and its derivatives at ``coefficients[j, b]``."""
        loss, gradient = 0.0, np.zeros(coefficients.shape)
        hessian, hessian_weight = np.zeros((coefficients.size, coefficients.size)), 0.0
        for index, (factors, terms, weights, matched_weights) in enumerate(self._iterate_chunks()):
            basis = terms @ coefficients.T.astype(np.float32)
            chunk_loss, probabilities = _classify_groups(factors, basis, weights, matched_weights)
            mean_terms = probabilities @ terms
            loss += chunk_loss
            gradient += _sum_outer_products(weights * factors, mean_terms - terms)
            if index < MAX_HESSIAN_CHUNKS:
                hessian += _compute_hessian(factors, terms, weights, probabilities, mean_terms)
                hessian_weight += weights.sum()
        return Derivatives(loss, gradient.ravel(), hessian * self.weights.sum() / hessian_weight)


def _classify_groups(
    factors: Array, basis: Array, weights: Array, matched_weights: Array
) -> tuple[float, Array]:
    """Return the loss, and ``probabilities[group, event, theta]`` of each value of theta."""
    scores = factors @ basis.mT
    scores -= scores.max(2, keepdims=True)
    odds = np.exp(scores) * np.where(np.eye(GROUP_SIZE, dtype=bool), matched_weights, weights.mT)
    normalizers = odds.sum(2, keepdims=True)
    if weights.min() < 0:
        normalizers = np.maximum(normalizers, MIN_NORMALIZER * np.abs(odds).max(2, keepdims=True))
    losses = np.log(normalizers[..., 0]) - np.diagonal(scores, axis1=1, axis2=2)
    return float(np.sum(weights[..., 0] * losses, dtype=float)), odds / normalizers


def _sum_outer_products(first: Array, second: Array) -> Array:
    return np.tensordot(first, second, ((0, 1), (0, 1)))


def _multiply_columns(first: Array, second: Array) -> Array:
    return (first[..., None] * second[..., None, :]).reshape(*first.shape[:2], -1)


def _compute_hessian(
    factors: Array, terms: Array, weights: Array, probabilities: Array, mean_terms: Array
) -> Array:
    """Return the sum over events of ``w F F' (x) Cov(P)``, with the Kronecker product (x)."""
    factor_count, term_count = factors.shape[2], terms.shape[2]
    factor_moments = probabilities.mT @ _multiply_columns(weights * factors, factors)
    moments = _sum_outer_products(_multiply_columns(factor_moments, terms), terms)
    moments = moments.reshape(factor_count, factor_count, term_count, term_count).swapaxes(1, 2)
    means = _multiply_columns(factors, mean_terms)
    return moments.reshape(means.shape[2], -1) - _sum_outer_products(weights * means, means)


def maximize_likelihood(
    likelihood: ConditionalLikelihood, start: Array
) -> tuple[Array, Derivatives] | None:
    """Run Newton's method from ``start[j, b]``. Return None if it does not converge.

    The derivatives include a weak Gaussian prior.
    """
    best_cost, step, coefficients = np.inf, np.zeros(start.shape), start
    for _ in range(MAX_NEWTON_STEPS):
        candidate = coefficients - step
        loss, gradient, hessian = likelihood.compute_derivatives(candidate)
        cost = loss + WEAK_PRECISION * np.sum(candidate**2) / 2
        if not cost < best_cost:
            step = step / 2
            continue
        best_cost, coefficients = cost, candidate
        gradient += WEAK_PRECISION * candidate.ravel()
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        if eigenvalues[0] < -HESSIAN_RTOL * eigenvalues[-1]:  # possible with negative weights
            return None
        hessian = eigenvectors * (eigenvalues.clip(0) + WEAK_PRECISION) @ eigenvectors.T
        step = np.linalg.solve(hessian, gradient).reshape(start.shape)
        if gradient @ step.ravel() < CONVERGED_CHI2:
            return coefficients - step, Derivatives(loss, gradient, hessian)
    return None


def shrink_coefficients(
    coefficients: Array, hessian: Array, degrees: IndexArray
) -> tuple[Array, Array]:
    """Return the posterior mean of ``coefficients[j, b]``, and their prior precisions.

    Each factor has an amplitude and a rate of decrease for each parameter, whose degrees are
    ``degrees[b, parameter]``. Factor 0 normalizes the others, and has no prior.
    """
    from scipy.optimize import minimize

    term_count, parameter_count = degrees.shape
    design = np.column_stack([np.ones(term_count), degrees > 0, degrees])
    counts = [1 + parameter_count, parameter_count]
    hyperprior_mean = np.repeat([0, LOG_DECAY_MEAN], counts)
    hyperprior_std = np.repeat([LOG_AMPLITUDE_STD, LOG_DECAY_STD], counts)
    estimate = coefficients.ravel()

    def compute_posterior(pulls: Array) -> tuple[Array, Array, Array]:
        """Return the prior precisions, and the posterior mean and covariance."""
        hyperparameters = hyperprior_mean + hyperprior_std * pulls.reshape(-1, design.shape[1])
        log_variances = np.clip(hyperparameters @ design.T, -MAX_ABS_LOG_VARIANCE, None)
        precisions = np.append(np.zeros(term_count), np.exp(-log_variances))
        cov = np.linalg.inv(hessian + np.diag(precisions))
        return precisions, cov @ hessian @ estimate, cov

    def compute_cost(pulls: Array) -> tuple[float, Array]:
        """Return -2 log of the marginal likelihood and the hyperprior, and the gradient."""
        precisions, mean, cov = compute_posterior(pulls)
        shift = mean - estimate
        chi2 = shift @ hessian @ shift + precisions @ mean**2 + pulls @ pulls
        log_determinant = np.linalg.slogdet(cov)[1] + np.log(precisions[term_count:]).sum()
        slopes = (1 - precisions * (mean**2 + np.diag(cov))).reshape(-1, term_count)[1:]
        return chi2 - log_determinant, (slopes @ design * hyperprior_std).ravel() + 2 * pulls

    start = np.zeros((len(coefficients) - 1) * design.shape[1])
    bounds = [(-3, 3)] * len(start)
    pulls = minimize(compute_cost, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    precisions, mean, _ = compute_posterior(pulls)
    return mean.reshape(coefficients.shape), precisions.reshape(coefficients.shape)
