"""The log posterior of (theta, y), which the samplers draw from and the profile fit maximizes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from hepunfold.likelihood.distributions import DatasetIndex, Likelihood
from hepunfold.likelihood.elimination import Elimination, eliminate_statistics
from hepunfold.likelihood.model import Model
from hepunfold.likelihood.parameters import ParameterSet
from hepunfold.likelihood.priors import Prior
from hepunfold.matrices import multiply_vectors
from hepunfold.typing import Array

# The derivative of the slack with respect to its parameter, at the lower and the upper bound.
BOUND_SIGNS = np.array([[1.0], [-1.0]])


@dataclass(frozen=True, eq=False)
class LogPosterior:
    """``ln(L / L_saturated) + ln p(theta) + ln p(y)``, with Gaussian constraints p(theta).

    It is a function of the dimensionless points ``(theta, y / prior.scale)``. With y = g(theta) t
    in place of t, the degenerate direction between a normalization and the spectrum is a straight
    line, and a penalty does not pull a normalization so as to shrink the spectrum.

    Attributes
    ----------
    likelihood
        Of one dataset, or of one dataset for each point.
    prior
        Its `scale` may have the datasets' leading axis. Select one dataset before evaluating it.
    """

    model: Model
    likelihood: Likelihood
    prior: Prior

    def __getitem__(self, index: DatasetIndex) -> Self:
        """Select datasets. A single dataset applies to all points, and is returned unchanged."""
        if self.likelihood.observed.ndim == 1:
            return self
        prior = self.prior
        if prior.scale.ndim > 1:
            prior = replace(prior, scale=prior.scale[index])
        return replace(self, likelihood=self.likelihood[index], prior=prior)

    def replace_yield_bounds(self, bounds: Array) -> Self:
        """Return a copy with the bounds `bounds[lower or upper, yield parameter]`."""
        return replace(self, model=self.model.replace_yield_bounds(bounds))

    @cached_property
    def parameters(self) -> ParameterSet:
        """The parameters of the model."""
        return self.model.parameters

    @property
    def initial_point(self) -> Array:
        """The point theta = 0, y = prior.scale."""
        return self.parameters.is_yield.astype(float)

    @cached_property
    def point_bounds(self) -> Array:
        """The bounds in the units of the points, as [lower or upper, yield parameter]."""
        return self.parameters.yield_bounds / self.prior.scale

    def compute_slack(self, points: Array) -> Array:
        """Return the distances to the bounds, as [point, lower or upper, yield parameter]."""
        return BOUND_SIGNS * (points[:, None, self.parameters.yield_slice] - self.point_bounds)

    def compute_log_density(self, theta: Array, yields: Array, expected: Array) -> Array:
        """Return the log posterior within the bounds, given the `expected` counts there."""
        precisions = self.parameters.nuisance_precisions
        log_constraint = theta**2 @ precisions / -2
        if (coefficients := self.prior.background_coefficients) is not None:
            changes = self.model.compute_background(theta) - self._nominal_background
            log_constraint += changes @ coefficients
        mean = self.likelihood.standardize(expected)
        log_likelihood = self.likelihood.compute_log_likelihood(mean)
        return log_likelihood + self.prior.compute_log_density(yields) + log_constraint

    def compute_constraint_gradient(self, theta: Array) -> Array:
        """Return the gradient of the terms that depend on theta alone."""
        gradient = -self.parameters.nuisance_precisions * theta
        if (coefficients := self.prior.background_coefficients) is not None:
            gradient += self.model.compute_background_vjp(theta, coefficients)
        return gradient

    @cached_property
    def _nominal_background(self) -> Array:
        return self.model.compute_background(np.zeros(self.parameters.nuisance_count))

    def evaluate(self, points: Array) -> ModelEvaluation:
        """Evaluate the model at `points[point, parameter]`."""
        theta = points[:, self.parameters.nuisance_slice]
        yields = points[:, self.parameters.yield_slice] * self.prior.scale
        signal_factors = self.model.compute_signal_factors(theta)
        if self.model.has_signal_effects:
            yield_scale = self.model.compute_yield_scale(signal_factors)
        else:
            yield_scale = np.ones_like(yields)
        truth = yields / yield_scale
        expected = self.model.compute_expected(theta, truth, signal_factors)
        return ModelEvaluation(
            self, points, theta, yields, truth, signal_factors, yield_scale, expected
        )


@dataclass(frozen=True, eq=False)
class ModelEvaluation:
    """The model and the derivatives of the log posterior at points along a first axis.

    Points and gradients span all parameters. Matrices span the retained ones, and a model that
    eliminates any computes them for a single point only.
    """

    posterior: LogPosterior
    points: Array
    theta: Array
    yields: Array
    truth: Array
    signal_factors: Array
    yield_scale: Array
    expected: Array

    @property
    def parameter_values(self) -> Array:
        """(theta, t) at each point."""
        return np.concatenate([self.theta, self.truth], axis=1)

    @cached_property
    def standardized_expected(self) -> Array:
        """The expected counts in the standard units of the likelihood."""
        return self.posterior.likelihood.standardize(self.expected)

    @cached_property
    def log_density(self) -> Array:
        """The log posterior at each point."""
        return self.posterior.compute_log_density(self.theta, self.yields, self.expected)

    @cached_property
    def _linearization(self) -> tuple[Array, Array]:
        """The standardized Jacobian in the units of the points, and dt / d theta at fixed y."""
        jacobian, truth_jacobian_wrt_theta = self._linearize()
        standardized = self.posterior.likelihood.standardize_jacobian(jacobian, overwrite=True)
        return standardized, truth_jacobian_wrt_theta

    def _linearize(self) -> tuple[Array, Array]:
        posterior = self.posterior
        _, jacobian, truth_jacobian_wrt_theta = posterior.model.linearize(self.theta, self.yields)
        jacobian[..., posterior.parameters.retained.yield_slice] *= posterior.prior.scale
        return jacobian, truth_jacobian_wrt_theta

    @cached_property
    def jacobian(self) -> Array:
        """``d expected / d point``, as [point, measured bin, retained parameter]."""
        return self._linearize()[0]

    @property
    def standardized_jacobian(self) -> Array:
        """Like `jacobian`, in the standard units of the likelihood."""
        return self._linearization[0]

    @cached_property
    def elimination(self) -> Elimination:
        """The data's part of the Newton system, with the observed information."""
        information = self.posterior.likelihood.compute_information(self.standardized_expected)
        return eliminate_statistics(self, self.standardized_jacobian, information)

    def compute_gradient(self) -> Array:
        """Return the gradient of `log_density` with respect to the points."""
        posterior = self.posterior
        likelihood, prior = posterior.likelihood, posterior.prior
        score = likelihood.compute_score(self.standardized_expected)
        likelihood_gradient = posterior.model.compute_vjp(
            self.theta, self.truth, self.signal_factors, likelihood.unstandardize_gradient(score)
        )
        constraint_gradient = posterior.compute_constraint_gradient(self.theta)
        prior_gradient = prior.compute_gradient(self.yields) * prior.scale
        return self.transform_gradient(likelihood_gradient) + np.concatenate(
            [constraint_gradient, prior_gradient], axis=1
        )

    def compute_hessian(self) -> Array:
        """Return the Gauss-Newton Hessian of ``-log_density``, as [point, parameter, parameter].

        Any eliminated parameters are profiled.
        """
        prior, retained = self.posterior.prior, self.posterior.parameters.retained
        hessian = self.elimination.compute_information().reshape(-1, retained.size, retained.size)
        diagonal = np.arange(retained.size)
        hessian[:, diagonal, diagonal] += retained.constraint_precisions
        if np.ndim(prior_hessian := prior.compute_hessian(self.yields)):
            yield_slice = retained.yield_slice
            hessian[:, yield_slice, yield_slice] += prior_hessian * np.outer(
                prior.scale, prior.scale
            )
        return hessian

    def transform_gradient(self, gradient: Array) -> Array:
        """Convert gradients with respect to (theta, t) to gradients with respect to the points."""
        model, parameters = self.posterior.model, self.posterior.parameters
        wrt_theta = gradient[:, parameters.nuisance_slice]
        wrt_yields = gradient[:, parameters.yield_slice] / self.yield_scale
        if model.has_signal_effects:
            wrt_factors = multiply_vectors(model.migration_fractions, wrt_yields * self.truth)
            wrt_theta = wrt_theta - model.compute_signal_factor_vjp(
                self.theta, self.signal_factors, wrt_factors
            )
        return np.concatenate([wrt_theta, wrt_yields * self.posterior.prior.scale], axis=1)

    def propagate_steps(self, steps: Array) -> Array:
        """Return the change of (theta, t) for each row of small `steps` from the first point.

        Both span the retained parameters.
        """
        retained, truth_jacobian_wrt_theta = (
            self.posterior.parameters.retained,
            self._linearization[1][0],
        )
        changes = steps.copy()
        changes[:, retained.yield_slice] *= self.posterior.prior.scale / self.yield_scale[0]
        changes[:, retained.yield_slice] += (
            steps[:, retained.nuisance_slice] @ truth_jacobian_wrt_theta.T
        )
        return changes

    def compute_deviance(self) -> float:
        """Return -2 ln(L / L_saturated) at the first point, with the constraints on theta."""
        log_likelihood = self.posterior.likelihood.compute_log_likelihood(
            self.standardized_expected
        )[0]
        constraint_chi2 = self.theta[0] ** 2 @ self.posterior.parameters.nuisance_precisions
        return max(float(constraint_chi2 - 2 * log_likelihood), 0.0)

    def expand_expected(self, background: Array) -> Array:
        """Return the first point's expected counts, with `background` in the bins not modeled."""
        expected = background.copy()
        expected[self.posterior.model.measured_bin_indices] = self.expected[0]
        return expected
