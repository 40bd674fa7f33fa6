"""The mode of the posterior, and its marginal density of truth spectra by Laplace's method."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hepunfold.likelihood.elimination import Elimination
from hepunfold.likelihood.gaussian_approximation import GaussianApproximation
from hepunfold.likelihood.interior_point import run_interior_point
from hepunfold.likelihood.log_posterior import LogPosterior, ModelEvaluation
from hepunfold.likelihood.newton import maximize_log_posterior
from hepunfold.likelihood.parameters import ParameterKind
from hepunfold.linalg import compute_matrix_power, safe_divide, split_covariance
from hepunfold.sampling.normal import LOG_SQRT_TWO_PI
from hepunfold.typing import Array

MIN_RELATIVE_VARIANCE = 1e-12  # smaller eigenvalues of the samples' covariance are rounding errors
NEWTON_STEP_COUNT = 12  # from the Gaussian conditional mean, which is close to the maximum


def find_mode(
    posterior: LogPosterior, approximation: GaussianApproximation, truth_samples: Array
) -> ModelEvaluation:
    """Maximize the density of (theta, y), starting at the mean of `truth_samples`.

    The factors ``y^(shape - 1)`` of a gamma prior are omitted, as they are infinite at 0 for any
    data. If the solver does not converge, this returns its last iterate.
    """
    center = approximation.center
    yield_scale = center.yield_scale[0]
    start = np.append(center.theta, truth_samples.mean(0) * yield_scale / posterior.prior.scale)
    # The solvers apply the bounds to y, whereas they hold for t.
    objective = posterior.replace_yield_bounds(posterior.parameters.yield_bounds * yield_scale)
    objective = replace(objective, prior=replace(objective.prior, gamma_shapes=None))
    if posterior.prior.user_log_density is None:
        point_cov = approximation.inverse_hessian
        points, _ = maximize_log_posterior(objective, start[None], point_cov, start)
    else:
        hessian = _estimate_user_prior_hessian(approximation, truth_samples)
        objective = replace(objective, prior=replace(objective.prior, user_prior_hessian=hessian))
        points, _ = run_interior_point(objective, start[None])
    return posterior.evaluate(points)


def _estimate_user_prior_hessian(
    approximation: GaussianApproximation, truth_samples: Array
) -> Array:
    """Return the excess of the samples' precision over that of `approximation`, where positive.

    The approximation ignores a user-defined prior, so the excess is due to that prior.
    """
    yield_slice = approximation.center.posterior.parameters.retained.yield_slice
    correlation, stds = split_covariance(approximation.cov[yield_slice, yield_slice])
    whitening = compute_matrix_power(correlation, -0.5) / stds
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(whitening @ truth_samples.T)))
    precisions = safe_divide(1, variances * (variances > MIN_RELATIVE_VARIANCE))
    hessian_factor = np.sqrt(np.maximum(precisions - 1, 0))[:, None] * (axes.T @ whitening)
    return hessian_factor.T @ hessian_factor


@dataclass(frozen=True, eq=False)
class MarginalDensity:
    """The normalized posterior density of the truth bins.

    Nuisance parameters and fake yields are integrated out by Laplace's method (Tierney and Kadane,
    J. Am. Stat. Assoc. 81 (1986) 82), with the Hessian of `approximation`.
    """

    posterior: LogPosterior
    approximation: GaussianApproximation
    log_evidence: float

    def compute_log_prob(self, spectra: Array) -> Array:
        """Return the log density of `spectra`, [spectrum, flat truth bin]."""
        parameters = self.posterior.parameters
        truth_slice = parameters.get_slice(ParameterKind.TRUTH_BIN)
        marginalized = np.flatnonzero(parameters.retained.kinds != ParameterKind.TRUTH_BIN)
        truth = spectra[:, parameters.truth_bin_indices]
        lower, upper = parameters.lower[truth_slice], parameters.upper[truth_slice]
        is_in_bounds = np.all((truth >= lower) & (truth <= upper), axis=1)

        # Start at the Gaussian conditional mean of the marginalized parameters.
        mean = self.approximation.center.parameter_values[0]
        correlation, stds = split_covariance(self.approximation.cov)
        precision = np.linalg.inv(correlation) / np.outer(stds, stds)
        conditional_cov = np.linalg.inv(precision[np.ix_(marginalized, marginalized)])
        values = np.tile(mean, (len(truth), 1))
        placeholder_truth = np.maximum(mean[truth_slice], 0)
        values[:, truth_slice] = np.where(is_in_bounds[:, None], truth, placeholder_truth)
        steps, elimination = parameters.select_retained(values - mean), self._elimination
        steps[:, marginalized] -= steps @ precision[:, marginalized] @ conditional_cov
        spectra_truth, values = values[:, truth_slice], mean + elimination.expand_step(steps)
        values[:, truth_slice] = spectra_truth  # exactly, as a gamma density is steep near 0

        def solve_retained(gradients: Array) -> Array:
            steps = np.zeros_like(gradients)
            steps[:, marginalized] = gradients[:, marginalized] @ conditional_cov
            return steps

        max_log_joint = self._maximize_log_joint(values, solve_retained)
        log_volume = np.linalg.slogdet(2 * np.pi * conditional_cov)[1] / 2
        log_volume += (
            parameters.eliminated_count * LOG_SQRT_TWO_PI - elimination.log_determinant / 2
        )
        return np.where(is_in_bounds, max_log_joint + log_volume - self.log_evidence, -np.inf)

    @cached_property
    def _elimination(self) -> Elimination:
        """That of `approximation`, for (theta, t) in place of the point."""
        center, likelihood = self.approximation.center, self.posterior.likelihood
        jacobian = self.posterior.model.compute_jacobian(center.theta[0], center.truth[0])
        elimination = self.approximation.inverse_hessian.elimination
        return replace(elimination, jacobian=likelihood.standardize_jacobian(jacobian))

    def _maximize_log_joint(self, values: Array, solve_retained: Callable[[Array], Array]) -> Array:
        """Take Newton steps in all but the truth bins, halving those that do not improve."""
        has_free_parameters = np.any(self.posterior.parameters.kinds != ParameterKind.TRUTH_BIN)
        log_joint, step_sizes = self._compute_log_joint(values), np.ones((len(values), 1))
        for _ in range(NEWTON_STEP_COUNT if has_free_parameters else 0):
            steps = self._elimination.solve(self._approximate_gradient(values), solve_retained)
            trial_values = values + step_sizes * steps
            trial_log_joint = self._compute_log_joint(trial_values)
            is_improved = trial_log_joint > log_joint
            values = np.where(is_improved[:, None], trial_values, values)
            log_joint = np.where(is_improved, trial_log_joint, log_joint)
            step_sizes[~is_improved] /= 2
        return log_joint

    def _compute_log_joint(self, values: Array) -> Array:
        """Return the unnormalized log density of (theta, t), with the Jacobian of t -> y."""
        model, parameters = self.posterior.model, self.posterior.parameters
        theta = values[:, parameters.nuisance_slice]
        truth = np.maximum(values[:, parameters.yield_slice], 0)
        signal_factors = model.compute_signal_factors(theta)
        yield_scale = model.compute_yield_scale(signal_factors)
        expected = model.compute_expected(theta, truth, signal_factors)
        log_density = self.posterior.compute_log_density(theta, yield_scale * truth, expected)
        return log_density + np.log(yield_scale).sum(1)

    def _approximate_gradient(self, values: Array) -> Array:
        """Return the gradient of the log likelihood and the constraints, without the prior of y."""
        model, likelihood = self.posterior.model, self.posterior.likelihood
        parameters = model.parameters
        theta, truth = values[:, parameters.nuisance_slice], values[:, parameters.yield_slice]
        signal_factors = model.compute_signal_factors(theta)
        expected = model.compute_expected(theta, truth, signal_factors)
        score = likelihood.compute_score(likelihood.standardize(expected))
        gradient = model.compute_vjp(
            theta, truth, signal_factors, likelihood.unstandardize_gradient(score)
        )
        gradient[:, parameters.nuisance_slice] += self.posterior.compute_constraint_gradient(theta)
        return gradient
