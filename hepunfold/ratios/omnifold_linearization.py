"""OmniFold, linearized about its current weights: its convergence and its remaining bias.

Let ``log(true spectrum / reweighted simulation) = c' phi(truth)`` for a basis phi. The moments of
a basis psi(measured) then differ between the data and the reweighted simulation by

    residual = M c + noise,    M = sum of weight * psi phi' over the matched events.

Under a Gaussian process prior, the posterior mean of c is both the bias that
the data reveal and the Newton step that removes it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from hepunfold.linalg import (
    compute_matrix_power,
    decompose_range,
    safe_divide,
    split_covariance,
    symmetrize_matrix,
)
from hepunfold.ratios.events import Sample, SimulatedEvents, sum_by_bin
from hepunfold.ratios.folds import FOLD_COUNT, NOMINAL_MEMBERS
from hepunfold.ratios.omnifold_basis import FeatureBasis
from hepunfold.ratios.omnifold_prior import fit_prior_covariance
from hepunfold.typing import Array, IndexArray, Record

# Each moment has at least the variance of one event, even if the data have none there.
MIN_MOMENT_VARIANCE = 1.0
GRAM_RTOL = 1e-5  # above the rounding of float32; the bases are redundant, so it matters
MAX_LEVERAGE = 0.5  # bounds the leave-one-out correction of an event with an outlying weight
# A step is negligible if its chi-square is below 1, or if it shifts the parameters that the data
# determine by half a standard deviation (RMS). A lower limit would be within the training noise.
MAX_CONVERGED_CHI2, MAX_CONVERGED_CHI2_PER_PARAMETER = 1.0, 0.25
# The limits of a step in the log of a weight. A linearization overestimates an increase.
MIN_NEWTON_STEP, MAX_NEWTON_STEP = -3.0, 1.0
MIN_MODE_VARIANCE = 1e-3  # relative to a Poisson variance, which changes an error by 0.05%


class Linearization(NamedTuple):
    """The linear model at one iteration. The matrices act on the coefficients c.

    Attributes
    ----------
    weights, response
        The weights of the matched events, and M.
    steps
        The estimate of c, of shape (functions, members).
    step_chi2
        The chi-square by which the mean step of the nominal members shifts the measured moments.
    prior_cov, posterior_cov
        The covariance of c before the data, and that which the data leave.
    newton_matrix
        The factor by which a Newton step multiplies c.
    """

    weights: Array
    response: Array
    steps: Array
    step_chi2: float
    prior_cov: Array
    posterior_cov: Array
    newton_matrix: Array

    @property
    def is_converged(self) -> bool:
        """True if the data reveal no significant bias."""
        parameter_count = len(self.newton_matrix) - float(np.trace(self.newton_matrix))
        return self.step_chi2 < max(
            MAX_CONVERGED_CHI2, MAX_CONVERGED_CHI2_PER_PARAMETER * parameter_count
        )


@dataclass(frozen=True)
class RegularizationBias:
    """The second moment ``E[b b']`` of the bias ``b' phi(truth)`` of the log weights."""

    basis: FeatureBasis
    second_moment: Array

    @cached_property
    def _root(self) -> Array:
        """The symmetric square root of `second_moment`, which has no arbitrary signs."""
        return compute_matrix_power(self.second_moment, 0.5)

    def compute_factor(
        self, truth: Array, weights: Array, bin_indices: IndexArray, bin_count: int
    ) -> Array:
        """Return F[function, bin], where F'F is the second moment of a histogram's bias."""
        jacobian = np.zeros((bin_count, self.basis.size))
        for rows, values in self.basis.evaluate_in_chunks(truth):
            jacobian += sum_by_bin(bin_indices[rows], weights[rows, None] * values, bin_count)
        return self._root @ jacobian.T

    def compute_modes(self, truth: Array, weights: Array) -> Array:
        """Return ``b[function, mode]``, largest first, whose outer products sum to `second_moment`.

        The omitted modes add less than `MIN_MODE_VARIANCE` times the sum of the absolute `weights`
        in any bin to its variance, by Bessel's inequality.
        """
        gram = self.basis.compute_gram_matrix(truth, np.abs(weights))
        variances, modes = np.linalg.eigh(self._root @ gram @ self._root)
        return (self._root @ modes[:, variances > MIN_MODE_VARIANCE])[:, ::-1]

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        return {"basis": self.basis.to_record(), "second_moment": self.second_moment}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        return cls(FeatureBasis.from_record(record["basis"]), record["second_moment"])


class Convergence(NamedTuple):
    """The end of the iterations.

    Without replicas there are no uncertainties, and `bias` is None. In files of format 1, it and
    `is_converged` are None.
    """

    iterations: int
    is_converged: bool | None
    bias: RegularizationBias | None

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        bias = self.bias and self.bias.to_record()
        return {"iterations": self.iterations, "is_converged": self.is_converged, "bias": bias}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        bias = record["bias"] and RegularizationBias.from_record(record["bias"])
        return cls(record["iterations"], record["is_converged"], bias)


class _MomentNoise(NamedTuple):
    """The covariance N of the residual, and the terms that leave each event out of N and M.

    An event enters the score ``M' N^-1 residual`` through all three factors, which biases it by a
    standard deviation for a few thousand events. Each event is therefore weighted by the M and N
    of the others, as in jackknife instrumental variables (Angrist, Imbens and Krueger, 1999).

    Attributes
    ----------
    inverse_cov
        The inverse of N.
    residual_correction
        The addition to the residual that leaves each event out of N.
    self_terms
        ``psi' N^-1 psi`` of each matched event, for the N of the others.
    """

    inverse_cov: Array
    residual_correction: Array
    self_terms: Array


class Linearizer:
    """The state that the iterations share: the bases, the data and the Newton steps.

    Weights have the axes [event, member], and are in units of the mean weight of the data.
    """

    def __init__(self, simulated: SimulatedEvents, signal: Sample, prior_weights: Array) -> None:
        is_matched = simulated.is_matched
        self._measured, self._truth = simulated.measured[is_matched], simulated.truth[is_matched]
        self._prior_weights = prior_weights[is_matched]
        self._measured_basis = FeatureBasis.from_events(self._measured)
        self._truth_basis = FeatureBasis.from_events(self._truth)
        self._prior_terms = self._truth_basis.build_prior_terms()
        self._signal = signal
        self._signal_moments = self._measured_basis.compute_moments(*signal)
        self._steps = np.zeros((0, self._truth_basis.size, prior_weights.shape[1]))

    def linearize(self, nu: Array) -> Linearization:
        """Build the linear model about ``nu[matched event, member]``."""
        member_weights = self._prior_weights * nu
        signal_totals = self._signal.weights.sum(0, dtype=float)
        member_weights *= signal_totals / member_weights.sum(0, dtype=float)
        weights = member_weights[:, NOMINAL_MEMBERS].mean(1)
        log_nu = np.log(nu[:, NOMINAL_MEMBERS]).mean(1)
        log_nu -= float(np.average(log_nu, weights=weights.astype(float)))
        noise = self._estimate_noise(weights)

        psi_weights = np.column_stack([weights * log_nu, member_weights])
        phi_weights = np.column_stack([weights, weights**2 * noise.self_terms])
        response = np.zeros((self._measured_basis.size, self._truth_basis.size))
        psi_moments = np.zeros((len(response), psi_weights.shape[1]))
        phi_moments = np.zeros((2, self._truth_basis.size))
        for rows, psi in self._measured_basis.evaluate_in_chunks(self._measured):
            phi = self._truth_basis.evaluate(self._truth[rows])
            response += (weights[rows, None] * psi).T @ phi
            psi_moments += psi.T @ psi_weights[rows]
            phi_moments += phi_weights[rows].T @ phi
        residuals = self._signal_moments - psi_moments[:, 1:] + noise.residual_correction[:, None]

        # The weights are normalized to the data, which subtracts the mean of c' phi. The constant
        # function is the sum of the first feature's splines.
        centering = np.eye(self._truth_basis.size)
        centering[self._prior_terms[0].columns] -= phi_moments[0] / weights.sum(dtype=float)
        response = response @ centering
        weighted_response = response.T @ noise.inverse_cov
        information = symmetrize_matrix(weighted_response @ response)
        scores = weighted_response @ residuals + (phi_moments[1] @ centering)[:, None]

        # The prior describes the whole log ratio, including the part that nu already has.
        total_score = scores[:, NOMINAL_MEMBERS].mean(1) + weighted_response @ psi_moments[:, 0]
        prior_cov = fit_prior_covariance(self._prior_terms, information, total_score)
        prior_cov = centering @ prior_cov @ centering.T
        newton_matrix = np.linalg.inv(np.eye(len(prior_cov)) + prior_cov @ information)
        posterior_cov = symmetrize_matrix(newton_matrix @ prior_cov)
        # The prior applies to the sum of all steps. Otherwise the oscillations of an early, less
        # linear step would remain, because they do not show at the measured level.
        steps = posterior_cov @ scores - newton_matrix @ self._steps.sum(0)
        mean_step = steps[:, NOMINAL_MEMBERS].mean(1)
        step_chi2 = float(mean_step @ information @ mean_step)
        return Linearization(
            weights, response, steps, step_chi2, prior_cov, posterior_cov, newton_matrix
        )

    def _estimate_noise(self, matched_weights: Array) -> _MomentNoise:
        basis = self._measured_basis
        events = np.concatenate([self._measured, self._signal.events])
        weights = np.append(-matched_weights, self._signal.weights[:, NOMINAL_MEMBERS].mean(1))
        inverse_cov = invert_moment_covariance(basis.compute_gram_matrix(events, weights**2))

        whitening = np.linalg.cholesky(symmetrize_matrix(inverse_cov)).astype(np.float32)
        residual_correction, self_terms = np.zeros(basis.size), np.empty_like(weights)
        for rows, psi in basis.evaluate_in_chunks(events):
            squared_norms = np.square(psi @ whitening).sum(1)
            leverages = np.minimum(weights[rows] ** 2 * squared_norms, MAX_LEVERAGE)
            self_terms[rows] = squared_norms / (1 - leverages)
            residual_correction += (weights[rows] * leverages / (1 - leverages)) @ psi
        return _MomentNoise(inverse_cov, residual_correction, self_terms[: len(matched_weights)])

    @property
    def has_stepped(self) -> bool:
        """True after the first call of `take_newton_step`."""
        return bool(self._steps.any())

    def take_newton_step(self, linearization: Linearization, truth: Array) -> Array:
        """Record the step, and return the ``factors[event, member]`` that it applies to nu."""
        self._steps = np.append(self._steps, [linearization.steps], axis=0)
        return np.exp(self._sum_steps(self._steps[-1:], truth))

    def predict_log_factors(self, truth: Array) -> Array:
        """Return the log of the product of all steps' ``factors[event, nominal member]``."""
        return self._sum_steps(self._steps[..., NOMINAL_MEMBERS], truth)

    def _sum_steps(self, steps: Array, truth: Array) -> Array:
        """Evaluate ``steps[step, function, member]`` at `truth`, limit them and add them."""
        sums = np.empty((len(truth), steps.shape[-1]), np.float32)
        for rows, phi in self._truth_basis.evaluate_in_chunks(truth):
            values = phi @ steps.astype(np.float32)
            sums[rows] = values.clip(MIN_NEWTON_STEP, MAX_NEWTON_STEP).sum(0)
        return sums

    def assess_convergence(self, linearization: Linearization, iterations: int) -> Convergence:
        """Return the convergence at the last `linearization`, with the posterior mean of b b'."""
        if linearization.steps.shape[1] == FOLD_COUNT:
            return Convergence(iterations, linearization.is_converged, None)
        iteration_matrix = self._compute_iteration_matrix(linearization)
        bias_matrix = np.linalg.matrix_power(iteration_matrix, iterations)
        if self.has_stepped:
            bias_matrix = linearization.newton_matrix @ bias_matrix
        mean = linearization.steps[:, NOMINAL_MEMBERS].mean(1)
        cov = bias_matrix @ linearization.posterior_cov @ bias_matrix.T
        bias = RegularizationBias(self._truth_basis, np.outer(mean, mean) + cov)
        return Convergence(iterations, linearization.is_converged, bias)

    def _compute_iteration_matrix(self, linearization: Linearization) -> Array:
        """Return the factor ``1 - T`` by which an iteration multiplies c.

        T takes the mean of c' phi at each measured value, and the mean of that at each truth. Its
        eigenvalues are the squared canonical correlations of the two levels.
        """
        measured_gram = self._measured_basis.compute_gram_matrix(
            self._measured, linearization.weights
        )
        truth_gram = self._truth_basis.compute_gram_matrix(self._truth, linearization.weights)
        measured_whitening, truth_whitening = map(compute_whitening, (measured_gram, truth_gram))
        _, correlations, modes = np.linalg.svd(
            measured_whitening @ linearization.response @ truth_whitening.T, full_matrices=False
        )
        modes = modes @ truth_whitening
        # With negative weights, an estimated correlation can exceed 1.
        rates = np.minimum(correlations, 1) ** 2
        return np.eye(len(truth_gram)) - (modes.T * rates) @ modes @ truth_gram


def invert_moment_covariance(cov: Array) -> Array:
    """Return the inverse of the covariance of the measured moments, with a floor on each."""
    min_variances = np.maximum(MIN_MOMENT_VARIANCE, GRAM_RTOL * np.diag(cov))
    return np.linalg.inv(cov + np.diag(min_variances))


def compute_whitening(gram: Array) -> Array:
    """Return W such that ``W gram W'`` is the identity, on the range of `gram`."""
    correlation, norms = split_covariance(gram)
    eigenvalues, eigenvectors = decompose_range(correlation, GRAM_RTOL)
    return safe_divide((eigenvectors / np.sqrt(eigenvalues)).T, norms)
