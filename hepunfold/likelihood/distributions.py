"""The distribution of the data given the expected counts: scaled Poisson or Gaussian.

Both classes hold one dataset, or many along a first axis. They work in standard units, which are
effective events for the scaled Poisson distribution (Bohm and Zech, arXiv:1309.1287) and whitened
counts for the Gaussian. `mean` is always an expectation in standard units.

A site is the Gaussian factor ``exp(linear * mean - precision * mean^2 / 2)`` that approximates
one bin's likelihood in expectation propagation (Minka 2001).
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import solve_triangular

from hepunfold.errors import InputError
from hepunfold.linalg import invert_lower_triangular, safe_divide, split_covariance
from hepunfold.problem import Dataset
from hepunfold.statistics import compute_event_weights, draw_effective_counts
from hepunfold.typing import Array, IndexArray

# Below this expected count the logarithm is continued linearly, so that it is finite at 0.
MIN_POISSON_MEAN = 1e-9
# An empty bin has no logarithm that keeps its mean positive, and would gain unlimited likelihood
# from a negative one. A Gaussian constraint of this precision limits the gain to 0.05.
NEGATIVE_MEAN_PRECISION = 10
# A data correlation matrix with a smaller eigenvalue is singular up to rounding.
MIN_CORRELATION_EIGENVALUE = 1e-10
# Few Gauss-Hermite nodes suffice, as the integrand is nearly Gaussian in ln(mean).
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(9)

type DatasetIndex = Array | int | slice | None


@dataclass(frozen=True, eq=False)
class ScaledPoissonLikelihood:
    """``observed = data / event_weights`` is Poisson distributed."""

    observed: Array
    event_weights: Array

    def __getitem__(self, index: DatasetIndex) -> Self:
        return replace(self, observed=self.observed[index], event_weights=self.event_weights[index])

    def standardize(self, expected: Array) -> Array:
        """Convert counts [..., measured bin] to standard units."""
        return expected / self.event_weights

    def unstandardize(self, mean: Array) -> Array:
        """Convert from standard units to counts."""
        return mean * self.event_weights

    def standardize_jacobian(self, jacobian: Array, *, overwrite: bool = False) -> Array:
        """Convert derivatives of counts [..., measured bin, parameter] to standard units."""
        return np.divide(jacobian, self.event_weights[..., None], jacobian if overwrite else None)

    def unstandardize_gradient(self, gradient: Array) -> Array:
        """Convert a gradient with respect to `mean` to one with respect to the expected counts."""
        return gradient / self.event_weights

    def compute_log_likelihood(self, mean: Array) -> Array:
        """Return ln(L / L_saturated)."""
        # Written in terms of mean / observed, no large terms cancel, even at 1e12 events.
        is_filled = self.observed > 0
        denominator = np.where(is_filled, self.observed, 1)
        ratio = mean / denominator
        penalty = 0
        if mean.min() < MIN_POISSON_MEAN:
            penalty = NEGATIVE_MEAN_PRECISION / 2 * np.vecdot(np.minimum(mean, 0) ** 2, ~is_filled)
            log_ratio = np.log(np.maximum(ratio, MIN_POISSON_MEAN / denominator))
            log_ratio += np.minimum(mean / MIN_POISSON_MEAN - 1, 0)
        else:
            log_ratio = np.log(ratio)
        log_terms = np.vecdot(log_ratio, self.observed)
        return log_terms - np.vecdot(ratio - is_filled, denominator) - penalty

    def compute_score(self, mean: Array) -> Array:
        """Return the first derivative of the log likelihood in each bin."""
        score = self.observed / np.maximum(mean, MIN_POISSON_MEAN) - 1
        return score - self._compute_penalty_precision(mean) * mean

    def compute_information(self, mean: Array) -> Array:
        """Return the observed information: minus the second derivative in each bin."""
        information = self.observed / np.maximum(mean, MIN_POISSON_MEAN) ** 2
        return information + self._compute_penalty_precision(mean)

    def _compute_penalty_precision(self, mean: Array) -> Array | float:
        if mean.min() >= 0:
            return 0.0
        return NEGATIVE_MEAN_PRECISION * ((mean < 0) & (self.observed == 0))

    def compute_half_third_derivative(self, mean: Array) -> Array:
        """Return half the third derivative of the log likelihood in each bin."""
        return self.observed / np.maximum(mean, MIN_POISSON_MEAN) ** 3

    def compute_initial_sites(self) -> tuple[Array, Array]:
        """Return the precision and linear coefficient of Gaussians with variance observed + 1."""
        precision = 1 / (self.observed + 1)
        return precision, precision * self.observed

    def compute_sites(self, cavity_precision: Array, cavity_linear: Array) -> tuple[Array, Array]:
        """Return the precision and linear coefficient of the sites that match the tilted moments.

        By Stein's identity, moment matching is a linear regression of the score on the mean under
        the tilted distribution. Unlike a difference of precisions, that does not cancel.
        """
        mode, offsets, weights = self._build_tilted_quadrature(cavity_precision, cavity_linear)
        mean_offset = np.vecdot(weights, offsets)
        variance_terms = weights * (offsets - mean_offset[..., None]) ** 2
        inverse_ratios = 1 / (1 + offsets)
        regression_slope = np.vecdot(variance_terms, inverse_ratios) / (
            variance_terms.sum(-1) * (1 + mean_offset)
        )
        precision = self.observed * regression_slope / mode**2
        mean_score = self.observed * np.vecdot(weights, inverse_ratios) / mode - 1
        return precision, mean_score + precision * mode * (1 + mean_offset)

    def _build_tilted_quadrature(
        self, cavity_precision: Array, cavity_linear: Array
    ) -> tuple[Array, Array, Array]:
        """Build a Gauss-Hermite rule in ln(mean) for the cavity times the Poisson factor.

        Returns the mode, ``mean / mode - 1`` at each node, and the normalized weights.
        """
        # In ln(mean), the density is mean^exponent exp(-rate mean - precision mean^2 / 2).
        exponent, rate = self.observed + 1, 1 - cavity_linear
        sqrt_discriminant = np.sqrt(rate**2 + 4 * cavity_precision * exponent)
        mode = np.where(
            rate > 0,
            safe_divide(2 * exponent, rate + sqrt_discriminant),
            (sqrt_discriminant - rate) / (2 * cavity_precision),
        )
        relative_precision = cavity_precision * mode**2
        log_ratios = _NODES / np.sqrt(exponent + relative_precision)[..., None]
        offsets = np.expm1(log_ratios)
        log_weights = exponent[..., None] * (log_ratios - offsets) + _NODES**2 / 2
        log_weights -= relative_precision[..., None] * offsets**2 / 2
        weights = _NODE_WEIGHTS * np.exp(log_weights)
        return mode, offsets, weights / weights.sum(-1, keepdims=True)

    def draw_datasets(self, expected: Array, rng: np.random.Generator) -> Self:
        """Return the likelihood of one toy for each row of the `expected` counts."""
        observed = draw_effective_counts(expected, self.event_weights, rng)
        event_weights = np.broadcast_to(self.event_weights, observed.shape)
        return replace(self, observed=observed, event_weights=event_weights)


@dataclass(frozen=True, eq=False)
class GaussianLikelihood:
    """``observed = whitening @ data`` has unit covariance. All datasets share `whitening`.

    For independent bins, `whitening` is the diagonal of that matrix.
    """

    observed: Array
    event_weights: Array
    whitening: Array

    def __getitem__(self, index: DatasetIndex) -> Self:
        return replace(self, observed=self.observed[index], event_weights=self.event_weights[index])

    def standardize(self, expected: Array) -> Array:
        """Convert counts [..., measured bin] to standard units."""
        return expected * self.whitening if self._is_diagonal else expected @ self.whitening.T

    def unstandardize(self, mean: Array) -> Array:
        """Convert from standard units to counts."""
        if self._is_diagonal:
            return mean / self.whitening
        return solve_triangular(self.whitening, mean.T, lower=True).T

    def standardize_jacobian(self, jacobian: Array, *, overwrite: bool = False) -> Array:
        """Convert derivatives of counts [..., measured bin, parameter] to standard units."""
        if self._is_diagonal:
            return np.multiply(jacobian, self.whitening[:, None], jacobian if overwrite else None)
        return self.whitening @ jacobian

    def unstandardize_gradient(self, gradient: Array) -> Array:
        """Convert a gradient with respect to `mean` to one with respect to the expected counts."""
        return gradient * self.whitening if self._is_diagonal else gradient @ self.whitening

    @property
    def _is_diagonal(self) -> bool:
        return self.whitening.ndim == 1

    def compute_log_likelihood(self, mean: Array) -> Array:
        """Return ln(L / L_saturated)."""
        return -0.5 * ((mean - self.observed) ** 2).sum(-1)

    def compute_score(self, mean: Array) -> Array:
        """Return the first derivative of the log likelihood in each bin."""
        return self.observed - mean

    def compute_information(self, mean: Array) -> Array:
        """Return the observed information: minus the second derivative in each bin."""
        return np.ones_like(mean)

    def compute_half_third_derivative(self, mean: Array) -> Array:
        """Return half the third derivative of the log likelihood in each bin."""
        return np.zeros_like(mean)

    def compute_initial_sites(self) -> tuple[Array, Array]:
        """Return the precision and linear coefficient of each bin's exact factor."""
        return np.ones_like(self.observed), self.observed

    def compute_sites(self, cavity_precision: Array, cavity_linear: Array) -> tuple[Array, Array]:
        """Return the exact factors, which do not depend on the cavity."""
        return self.compute_initial_sites()

    def draw_datasets(self, expected: Array, rng: np.random.Generator) -> Self:
        """Return the likelihood of one toy for each row of the `expected` counts."""
        observed = self.standardize(expected) + rng.standard_normal(expected.shape)
        event_weights = np.broadcast_to(self.event_weights, observed.shape)
        return replace(self, observed=observed, event_weights=event_weights)


type Likelihood = ScaledPoissonLikelihood | GaussianLikelihood


def build_likelihood(data: Dataset, bin_indices: IndexArray) -> Likelihood:
    """Return the likelihood of the measured bins `bin_indices` of one dataset or many.

    It is Gaussian if the data have a covariance, a negative bin, or weights that cancel to zero.
    """
    values, variances = data.values[..., bin_indices], data.variances[..., bin_indices]
    event_weights = compute_event_weights(values, variances)
    is_cancelled = (values == 0) & (variances > 0)
    if data.cov is None and values.min() >= 0 and not is_cancelled.any():
        return ScaledPoissonLikelihood(values / event_weights, event_weights)
    whitening = _compute_whitening(data.mean_dataset, bin_indices)
    observed = values * whitening if whitening.ndim == 1 else values @ whitening.T
    return GaussianLikelihood(observed, event_weights, whitening)


def _compute_whitening(data: Dataset, bin_indices: IndexArray) -> Array:
    """Return the inverse Cholesky factor of the covariance of one dataset, or its diagonal."""
    variances = (data.variances if data.cov is None else np.diag(data.cov))[bin_indices]
    # An empty bin is not known exactly, so it gets the variance of one event.
    one_event_variances = compute_event_weights(data.values[bin_indices], variances) ** 2
    added_variances = np.where(variances > 0, 0, one_event_variances)
    if data.cov is None:
        return (variances + added_variances) ** -0.5
    cov = data.cov[np.ix_(bin_indices, bin_indices)] + np.diag(added_variances)
    correlation, sigma = split_covariance(cov)
    min_eigenvalue = np.linalg.eigvalsh(correlation)[0]
    if min_eigenvalue < MIN_CORRELATION_EIGENVALUE:
        raise InputError(
            "The covariance of the data is singular, so it defines no likelihood: its correlation "
            f"matrix has the eigenvalue {min_eigenvalue:.2g} (minimum "
            f"{MIN_CORRELATION_EIGENVALUE:g}). Remove bins that are linear combinations of others. "
            "If cov comes from a bootstrap, use more replicas than bins."
        )
    return invert_lower_triangular(np.linalg.cholesky(correlation)) / sigma
