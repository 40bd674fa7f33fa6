"""A refit of the dependence of a factorized model on theta, with polynomials.

The networks learn the functions of x well. Their functions of theta keep the noise of the
optimizer, and flatten toward the ends of the range. A fit depends on their derivatives: for a
Gaussian's width and an exponential's rate, its errors are then wrong by 10 to 40%.

The refit keeps the leading principal components F_j(x) of the learned log ratio, and fits

    log r(x | theta) = a(x) + sum_jb F_j(x) W_jb P_b(theta)

by Newton's method. It is used unless the networks describe the training events better, as they
do for a narrow peak that moves over many widths.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hepunfold.linalg import compute_matrix_power
from hepunfold.ratios.conditional_fit import (
    GROUP_SIZE,
    WEAK_PRECISION,
    ConditionalLikelihood,
    maximize_likelihood,
    shrink_coefficients,
)
from hepunfold.ratios.events import Sample
from hepunfold.ratios.likelihood import FINITE_DIFFERENCE_STEP
from hepunfold.ratios.polynomial_basis import PolynomialBasis
from hepunfold.statistics import compute_ess
from hepunfold.typing import Array, Record

CHUNK_SIZE = 256 * GROUP_SIZE  # limits the memory of factors[member, event, k]
PROJECTION_POINT_COUNT = 2000  # values of theta that determine the principal components
MAX_COEFFICIENT_COUNT = 400  # the cost of the Hessian is quadratic in it
# A component whose variance times the number of events is below this is mostly training noise.
MIN_COMPONENT_CHI2 = 50
# The networks lower the loss on their own training events by up to this much by fitting noise.
MAX_LOSS_INCREASE = 100
MIN_MATCHED_WEIGHT = 0.01  # their weighted mean is 1, but a polynomial fit can be negative
AFFINE_FIT_RTOL = 1e-5  # well above the rounding errors of the float32 factors
LEAST_SQUARES_RTOL = 1e-3  # drops the terms that a grid of theta does not determine


@dataclass(frozen=True)
class PolynomialRefit:
    """A replacement for the factors and the basis of a factorized model.

    Attributes
    ----------
    projection, shift
        The new factors are ``factors @ projection + shift``, for each member: 1, the F_j and a.
    coefficients
        Of shape (new factors, terms of `basis`).
    leverage_matrices
        ``P' leverage_matrices[j] P`` is the variance of the fitted mean of F_j at a value of theta,
        in units of the variance of one event.
    """

    projection: Array
    shift: Array
    basis: PolynomialBasis
    coefficients: Array
    leverage_matrices: Array

    @classmethod
    def fit(
        cls,
        predict_factors: Callable[[Array], Array],
        predict_basis: Callable[[Array], Array],
        sample: Sample,
        theta: Array,
    ) -> tuple[Self, Array] | None:
        """Return the refit on a shuffled `sample`, and the mean factors [event, j] without a(x).

        Returns None if polynomials do not describe the sample.
        The functions return the networks' ``f[member, event, k]`` and ``g[member, k, point]``.
        """
        size = compute_ess(sample.weights)
        weights = sample.weights * size / sample.weights.sum()
        points, first_factors = (
            theta[:PROJECTION_POINT_COUNT],
            predict_factors(sample.events[:CHUNK_SIZE]),
        )
        projection, shift, functions = _find_principal_components(
            first_factors, predict_basis(points), size
        )
        basis = PolynomialBasis.fit(theta.min(0), theta.max(0), points, functions[:, 1:])
        factor_count = min(functions.shape[1], MAX_COEFFICIENT_COUNT // len(basis.degrees))
        # With fewer components than parameters, a fit could not determine all of them.
        if factor_count <= theta.shape[1] or len(theta) < GROUP_SIZE:
            return None
        projection, shift = projection[..., :factor_count], shift[..., :factor_count]

        chunks = [slice(start, start + CHUNK_SIZE) for start in range(0, len(theta), CHUNK_SIZE)]
        terms = np.concatenate([basis.evaluate(theta[rows]) for rows in chunks])
        gram = (terms.T * weights) @ terms + WEAK_PRECISION * np.eye(terms.shape[1])
        mean_weights = terms @ np.linalg.solve(gram, weights**2 @ terms)
        matched_weights = np.maximum(mean_weights, MIN_MATCHED_WEIGHT)

        network_loss, factor_chunks = 0.0, []
        for rows in chunks:
            member_factors = predict_factors(sample.events[rows])
            network_loss += ConditionalLikelihood(
                np.hstack(list(member_factors)) / len(member_factors),
                np.vstack(list(predict_basis(theta[rows]))).T,
                weights[rows],
                matched_weights[rows],
            ).compute_loss()
            factor_chunks.append((member_factors @ projection + shift).mean(0))
        factors = np.concatenate(factor_chunks)

        # The conditional likelihood does not depend on the constant term, which is part of a(x).
        start_terms = terms[:PROJECTION_POINT_COUNT]
        start_coefficients = np.linalg.lstsq(
            start_terms, functions[:, :factor_count], LEAST_SQUARES_RTOL
        )[0]
        likelihood = ConditionalLikelihood(factors, terms[:, 1:], weights, matched_weights)
        maximum = maximize_likelihood(likelihood, start_coefficients[1:].T)
        if maximum is None or maximum[1].loss > network_loss + MAX_LOSS_INCREASE:
            return None
        slopes, precisions = shrink_coefficients(maximum[0], maximum[1].hessian, basis.degrees[1:])
        coefficients = np.pad(slopes, [(0, 1), (1, 0)])
        coefficients[-1, 0] = 1  # of a(x)

        # a(x) is the least-squares fit to the networks' log r of the events at their true theta.
        network_scores = np.vecdot(first_factors, predict_basis(theta[:CHUNK_SIZE]).mT)
        scores = np.vecdot(first_factors @ projection + shift, terms[:CHUNK_SIZE, 1:] @ slopes.T)
        kernel, bias = _fit_affine_maps(first_factors, network_scores - scores)
        refit = cls(
            projection=np.concatenate([projection, kernel], 2),
            shift=np.concatenate([shift, bias], 2),
            basis=basis,
            coefficients=coefficients,
            leverage_matrices=_compute_leverage_matrices(factors, terms, weights, gram, precisions),
        )
        return refit, factors

    def subtract_fitted_polynomial(self, points: Array, values: Array) -> tuple[Self, Array]:
        """Subtract a polynomial fit of `values` from log r. Also return the residuals."""
        terms = self.basis.evaluate(points)
        polynomial = np.linalg.lstsq(terms, values, LEAST_SQUARES_RTOL)[0]
        coefficients = np.vstack([self.coefficients[0] - polynomial, self.coefficients[1:]])
        return replace(self, coefficients=coefficients), values - terms @ polynomial

    def project_factors(self, factors: Array) -> Array:
        """Convert the networks' ``factors[member, event, k]`` to those of the refit."""
        return factors @ self.projection + self.shift

    def evaluate_basis(self, theta: Array) -> Array:
        """Return ``g[factor, point]`` at ``theta[point, parameter]``."""
        return self.coefficients @ self.basis.evaluate(theta).T

    def compute_leverages(self, point: Array, directions: Array) -> Array:
        """Return the variance of the fitted mean of the score along each row of `directions`.

        It is in units of the variance of one event's score, which is a combination of the F_j.
        """
        terms = self.basis.evaluate(point[None])[0]
        basis = self.evaluate_basis(
            np.vstack([point, point + FINITE_DIFFERENCE_STEP * directions])
        )[1:-1]
        squared_slopes = (basis[:, 1:] - basis[:, :1]) ** 2 + np.finfo(float).tiny
        return self.leverage_matrices @ terms @ terms @ squared_slopes / squared_slopes.sum(0)

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        return {
            "projection": self.projection,
            "shift": self.shift,
            "basis": self.basis.to_record(),
            "coefficients": self.coefficients,
            "leverage_matrices": self.leverage_matrices,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        return cls(
            projection=record["projection"],
            shift=record["shift"],
            basis=PolynomialBasis.from_record(record["basis"]),
            coefficients=record["coefficients"],
            leverage_matrices=record["leverage_matrices"],
        )


def _find_principal_components(
    factors: Array, basis: Array, sample_size: float
) -> tuple[Array, Array, Array]:
    """Decompose the ensemble's mean of ``factors[member, event, k] @ basis[member, k, point]``.

    Returns
    -------
    projection, shift
        As in `PolynomialRefit`, without a(x). Each F_j has the mean 0 and the variance 1.
    functions
        Of shape (points, factors): the networks' coefficients of 1 and of each F_j.
    """
    member_count, _, point_count = basis.shape
    mean_factors = factors.mean(1, keepdims=True, dtype=float)
    centered_basis = basis - basis.mean(2, keepdims=True, dtype=float)
    factor_cov = np.cov(np.hstack(list(factors)), rowvar=False)
    interaction = compute_matrix_power(factor_cov, 0.5) @ np.vstack(list(centered_basis))
    _, singular_values, vectors = np.linalg.svd(interaction / member_count, full_matrices=False)
    is_significant = sample_size * singular_values**2 / point_count > MIN_COMPONENT_CHI2
    singular_values, vectors = singular_values[is_significant], vectors[is_significant].T

    projection = np.pad(centered_basis @ vectors / singular_values, [(0, 0), (0, 0), (1, 0)])
    shift = -mean_factors @ projection
    shift[..., 0] = 1
    offsets = (mean_factors @ centered_basis).mean(0)[0]
    return projection, shift, np.column_stack([offsets, vectors * singular_values])


def _fit_affine_maps(factors: Array, targets: Array) -> tuple[Array, Array]:
    """Fit ``targets[member, event]`` on each member's factors, and return the kernel and bias."""
    means = factors.mean(1, keepdims=True, dtype=float)
    mean_targets = targets.mean(1)[:, None, None]
    kernel = np.linalg.pinv(factors - means, AFFINE_FIT_RTOL) @ (targets[..., None] - mean_targets)
    return kernel, mean_targets - means @ kernel


def _compute_leverage_matrices(
    factors: Array, terms: Array, weights: Array, gram: Array, precisions: Array
) -> Array:
    """Return the sandwich covariance of a regression of each F_j on `terms`, under the prior.

    It is in units of the variance of the residuals.
    """
    squared_weight_gram = (terms.T * weights**2) @ terms
    matrices = []
    for values, prior_precisions in zip(factors.T[1:], precisions[1:], strict=True):
        squared_residuals = (values - terms @ np.linalg.solve(gram, weights * values @ terms)) ** 2
        # The two variances differ if the weights depend on x. Both weights have the same sum.
        variance = np.average(squared_residuals, weights=weights)
        variance_ratio = np.average(squared_residuals, weights=weights**2) / variance
        prior = np.diag(np.append(0, prior_precisions / variance))
        inverse = np.linalg.inv(gram + prior)
        matrices.append(inverse @ (variance_ratio * squared_weight_gram + prior) @ inverse)
    return np.array(matrices)
