"""The maximum of the log posterior, and the covariance from the Hessian there."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hepunfold.likelihood.elimination import Elimination, InverseHessian
from hepunfold.likelihood.gaussian_approximation import GaussianApproximation
from hepunfold.likelihood.log_posterior import LogPosterior, ModelEvaluation
from hepunfold.linalg import factorize_inverse
from hepunfold.typing import Array, BoolArray

# The upper limit on the signal in a measured bin is the fitted signal plus this many standard
# deviations, plus this many events, so that the range is not zero in an empty bin.
RANGE_SIGMAS, RANGE_EVENTS = 2, 1.5
RANGE_PRECISION_FACTOR = 2  # a range r corresponds to the precision 2 / r^2
# This fraction of the range precision makes a singular Hessian invertible, and leaves the variance
# along a degenerate direction far above that of the range.
RANGE_JITTER = 1e-3
INTERIOR_SIGMAS = 0.03  # the distance of `interior_point` from a bound, in conditional sigmas


@dataclass(frozen=True, eq=False)
class FitResult:
    """The maximum of the log posterior of one dataset, whose yield parameters are non-negative.

    `hessian`, `bound_precision` and the covariance factors span the retained parameters.

    Attributes
    ----------
    data_variances
        The variances of the data in the measured bins of the model.
    point
        (theta, y / prior.scale) at the maximum.
    """

    posterior: LogPosterior
    data_variances: Array
    point: Array

    @cached_property
    def evaluation(self) -> ModelEvaluation:
        """The model at the maximum."""
        return self.posterior.evaluate(self.point[None])

    @cached_property
    def is_at_bound(self) -> BoolArray:
        """The mask of the parameters that are at their lower bound."""
        return self.point == self.posterior.parameters.lower

    @cached_property
    def approximation(self) -> GaussianApproximation:
        """Laplace's approximation at the maximum, with `bound_precision` added to the Hessian."""
        likelihood, evaluation = self.posterior.likelihood, self.evaluation
        return GaussianApproximation(
            center=evaluation,
            covariance_factor=self.covariance_factor,
            jacobian=evaluation.standardized_jacobian[0],
            data_precision=likelihood.compute_information(evaluation.standardized_expected[0]),
            elimination=self._elimination,
        )

    @cached_property
    def hessian(self) -> Array:
        """The Hessian of minus the log posterior. It is singular along degenerate directions."""
        return self.evaluation.compute_hessian()[0]

    @cached_property
    def bound_precision(self) -> Array:
        """The precision that non-negativity adds to the diagonal of `hessian`.

        As no yield is negative, the data limit each one to a finite range. A parameter whose
        parabolic error exceeds that range gets the precision of the range, so that errors along a
        degenerate direction span it, as the profile-likelihood intervals do.
        """
        range_precision = self._compute_range_precision()
        if np.all(range_precision * _sum_column_squares(self._inverse_hessian_factor) < 1):
            return np.zeros_like(range_precision)
        factor = factorize_inverse(self.hessian + np.diag(RANGE_JITTER * range_precision))
        return np.maximum(range_precision - 1 / _sum_column_squares(factor), 0)

    @property
    def is_degenerate(self) -> bool:
        """True if the allowed range limits the error of any parameter."""
        return bool(self.bound_precision.any())

    @cached_property
    def covariance_factor(self) -> Array:
        """F, for which ``F.T @ F`` is the covariance of the point."""
        if not self.is_degenerate:
            return self._inverse_hessian_factor
        return factorize_inverse(self._precision)

    @cached_property
    def reduced_covariance_factor(self) -> Array:
        """Like `covariance_factor`, with the parameters at their bound fixed."""
        if not self.is_at_bound.any():
            return self.covariance_factor
        is_free = ~self.posterior.parameters.select_retained(self.is_at_bound)
        factor = np.zeros((is_free.sum(), is_free.size))
        factor[:, is_free] = factorize_inverse(self._precision[np.ix_(is_free, is_free)])
        return factor

    @cached_property
    def reduced_cov(self) -> InverseHessian:
        """The covariance of the point, with the parameters at their bound fixed."""
        return InverseHessian(self.reduced_covariance_factor, self._elimination)

    @cached_property
    def interior_point(self) -> Array:
        """A nearby point strictly within the bounds, as the interior-point method needs."""
        # At a bound, the gradient limits the distance too. The 1 limits it to the prior scale.
        parameters, gradient = self.posterior.parameters, self.evaluation.compute_gradient()[0]
        curvatures = parameters.expand_retained(np.diag(self.hessian))
        min_slack = INTERIOR_SIGMAS / np.sqrt(curvatures + gradient**2 + 1)
        return np.where(parameters.is_yield, np.maximum(self.point, min_slack), self.point)

    def compute_smearing_matrix(self) -> Array:
        """Return A, for which ``A @ t`` is the fit of the Asimov data of t."""
        # The identity holds with the information of the expected counts, not the observed ones.
        posterior, evaluation = self.posterior, self.evaluation
        asimov = replace(posterior.likelihood, observed=evaluation.standardized_expected[0])
        factor = replace(self, posterior=replace(posterior, likelihood=asimov)).covariance_factor

        # A = 1 - Cov(t, y) @ prior precision @ dy/dt
        yield_slice, prior = posterior.parameters.retained.yield_slice, posterior.prior
        truth_factor = evaluation.propagate_steps(factor)[:, yield_slice]
        weighted_factor = np.dot(factor[:, yield_slice] * prior.scale, prior.precision)
        bias_matrix = truth_factor.T @ (weighted_factor * evaluation.yield_scale[0])
        return np.eye(len(bias_matrix)) - bias_matrix

    @cached_property
    def _elimination(self) -> Elimination:
        """The elimination at the maximum, without the axis of the points."""
        elimination = self.evaluation.elimination
        if self.posterior.parameters.eliminated_count:
            return elimination
        return Elimination(elimination.jacobian[0], elimination.precision[0])

    @property
    def _precision(self) -> Array:
        return self.hessian + np.diag(self.bound_precision)

    @cached_property
    def _inverse_hessian_factor(self) -> Array:
        return factorize_inverse(self.hessian)

    def _compute_range_precision(self) -> Array:
        """Return the precision of each yield's range, set by the most restrictive measured bin."""
        posterior, evaluation = self.posterior, self.evaluation
        retained, likelihood = posterior.parameters.retained, posterior.likelihood
        # The standard units of independent bins are a factor on each row, which saves a copy.
        if posterior.model.is_structured:
            jacobian = evaluation.standardized_jacobian[0]
            units = likelihood.unstandardize(np.ones(len(jacobian)))
        else:
            jacobian, units = evaluation.jacobian[0], np.ones(posterior.model.bin_count)
        wrt_theta = jacobian[:, retained.nuisance_slice]
        nuisance_variances = np.vecdot(wrt_theta, wrt_theta) + self._elimination.stat_variances
        signal = posterior.model.compute_signal(
            evaluation.theta[0], evaluation.truth[0], evaluation.signal_factors[0]
        )
        max_signal = (
            np.maximum(signal, 0)
            + RANGE_SIGMAS * np.sqrt(self.data_variances + units**2 * nuisance_variances)
            + RANGE_EVENTS * likelihood.event_weights
        )
        inverse_ranges = (jacobian[:, retained.yield_slice] * (units / max_signal)[:, None]).max(0)
        precision = np.zeros(retained.size)
        precision[retained.yield_slice] = RANGE_PRECISION_FACTOR * inverse_ranges**2
        return precision


def _sum_column_squares(matrix: Array) -> Array:
    return np.einsum("ij,ij->j", matrix, matrix)
