"""A Gaussian-mixture proposal for constrained systematics with a non-Gaussian posterior.

An asymmetric systematic that the data constrain can fit them at two values, and several can fit
along a likelihood *ridge*: a curved, nearly degenerate direction. Importance weights and SMC do not
recover a mode that the Gaussian transport map never proposes, and their diagnostics do not reveal
the loss. With the Gaussian map alone, a jet spectrum with asymmetric scale and resolution
variations has errors of up to 0.3 sigma in its means and 35% in its widths; with this proposal,
0.06 sigma and 3%.

1. Select the systematics in which the model is significantly nonlinear.
2. Fit a mixture to their approximate marginal posterior (`mixture`).
3. Draw them from the mixture, and project the other constrained nuisance parameters onto the ridge
   of the likelihood. The Gaussian transport map then draws the yields.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hepunfold.errors import FitError
from hepunfold.sampling.importance import draw_weighted_sample
from hepunfold.sampling.mean_correction import correct_mean
from hepunfold.sampling.mixture import GaussianMixture, fit_annealed_mixture
from hepunfold.sampling.normal import apply_skew, compute_normal_log_density
from hepunfold.sampling.transport import Flow, GaussianTransportMap, ProposalDraws
from hepunfold.sampling.weights import compute_log_mean_weight
from hepunfold.typing import Array, BoolArray, IndexArray

MAX_MIXTURE_DIMENSION = 8  # in more dimensions, a mixture cannot cover a curved ridge
NONLINEARITY_THRESHOLD = 0.5  # in sigmas of the data; importance weights correct less than this
# The even effects of the systematics outside the mixture are negligible below either limit.
MAX_OMITTED_EVEN_SIGMAS, MAX_OMITTED_EVEN_TO_ODD_RATIO = 1.0, 0.15
MAX_UNIMODAL_EVEN_SIGMAS = 0.25  # a smaller even effect cannot create a separate mode
PILOT_DRAW_COUNT = 1000
MIN_PILOT_EFFICIENCY = 0.75  # above this, fitting the mixture takes longer than it saves

MAX_CONSTRAINED_WIDTH = 0.7  # posterior over prior width of a direction that counts as constrained
MAX_PROJECTION_STEPS = 60
PROJECTION_TOLERANCE = 0.5  # in posterior sigmas; importance weights correct the remainder
# If the norm of a step exceeds MAX_CONTRACTION times that of the previous one, the draw's step size
# is multiplied by STEP_SIZE_FACTOR.
MAX_CONTRACTION, STEP_SIZE_FACTOR, MIN_STEP_SIZE = 0.9, 0.7, 0.2
FAILURE_RATE_DRAW_COUNT = 500
MAX_FAILURE_RATE = 0.1  # unprojected draws have negligible weights, so their region is missed

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class MixtureNuisanceMap(GaussianTransportMap):
    """A transport map that draws the systematics `nonlinear_indices` from `mixture`.

    An additional first latent variable selects the component of the mixture.
    """

    nonlinear_indices: IndexArray
    mixture: GaussianMixture

    @property
    def latent_size(self) -> int:
        """The number of latent variables."""
        return 1 + super().latent_size

    def generate_draws(
        self, latent: Array, flow: Flow | None = None, rng: np.random.Generator | None = None
    ) -> ProposalDraws:
        """Map `latent` like `transform`, without evaluating the posterior."""
        basis, triangular_factor = self._nonlinear_subspace
        selector, (theta_latent, remaining_latent) = latent[0], np.split(latent[1:], [len(basis)])
        skew = self.skew[: len(basis)] * ~basis.any(1)
        whitened, log_derivatives = apply_skew(theta_latent, skew)
        noise = basis.T @ whitened
        nonlinear_theta = self.mixture.transform(selector, noise)

        # Within the subspace, the density of the mixture replaces that of the standard normal.
        log_proposal = compute_normal_log_density(theta_latent)
        log_proposal -= log_derivatives.sum(0)
        log_proposal -= compute_normal_log_density(noise)
        log_proposal += self.mixture.compute_log_density(nonlinear_theta)
        log_proposal += np.linalg.slogdet(triangular_factor)[1]
        whitened, _ = self._condition_on(nonlinear_theta, whitened)
        return self.transform_whitened(whitened, log_proposal, remaining_latent, flow, rng)

    def compute_nuisance_log_weights(self, latent: Array) -> Array:
        """Return the weights of the draws of `latent`, with their yields on the ridge."""
        return self.transform_on_ridge(latent).log_weights

    def compute_log_marginal(self, nonlinear_theta: Array) -> Array:
        """Approximate the unnormalized marginal log posterior by its value on the ridge."""
        origin = np.zeros((super().latent_size, nonlinear_theta.shape[1]))
        theta_origin, remaining_origin = np.split(origin, [len(self._nonlinear_subspace[0])])
        whitened, _ = self._condition_on(nonlinear_theta, theta_origin)
        draws = self.transform_whitened(whitened, origin[0], remaining_origin)
        return self.weight_draws(draws).log_weights

    def estimate_failure_rate(self, rng: np.random.Generator) -> float:
        """Return the fraction of draws whose projection onto the ridge does not converge."""
        latent = rng.standard_normal((self.latent_size, FAILURE_RATE_DRAW_COUNT))
        basis, _ = self._nonlinear_subspace
        theta_latent = latent[1 : 1 + len(basis)]
        nonlinear_theta = self.mixture.transform(latent[0], basis.T @ theta_latent)
        _, has_failed = self._condition_on(nonlinear_theta, theta_latent)
        return float(has_failed.mean())

    @cached_property
    def _nonlinear_subspace(self) -> tuple[Array, Array]:
        """An orthonormal B and a triangular T: the systematics are their mean plus ``T B' z``.

        Here and below, z is that of the retained nuisance parameters.
        """
        columns = self.posterior.parameters.retained.nuisance_slice
        rows = self.fit.cholesky_factor[self.nonlinear_indices, columns]
        basis, upper_factor = np.linalg.qr(rows.T)
        return basis, upper_factor.T

    @cached_property
    def _constrained_basis(self) -> Array:
        """The orthonormal directions, in the z of theta, of the other constrained parameters."""
        nuisance_slice = self.posterior.parameters.retained.nuisance_slice
        basis, _ = self._nonlinear_subspace
        complement = np.linalg.qr(basis, "complete").Q[:, basis.shape[1] :]
        nuisance_factor = self.fit.cholesky_factor[nuisance_slice, nuisance_slice]
        _, widths, directions = np.linalg.svd(nuisance_factor @ complement, full_matrices=False)
        return complement @ directions[widths < MAX_CONSTRAINED_WIDTH].T

    def _condition_on(self, nonlinear_theta: Array, whitened: Array) -> tuple[Array, BoolArray]:
        """Return a copy of z with the systematics at `nonlinear_theta`, projected onto the ridge.

        The projection shifts the constrained directions by a function of the other directions, so
        it preserves volume. Also returns the mask of the draws for which it failed.
        """
        basis, triangular_factor = self._nonlinear_subspace
        residual = nonlinear_theta - self.fit.mean[self.nonlinear_indices, None]
        coordinates = np.linalg.solve(triangular_factor, residual)
        whitened = whitened + basis @ (coordinates - basis.T @ whitened)

        constrained_basis = self._constrained_basis
        if not constrained_basis.size:
            return whitened, np.zeros(whitened.shape[1], dtype=bool)
        shifts = self._find_ridge_shifts(
            whitened - constrained_basis @ (constrained_basis.T @ whitened)
        )
        theta_shifts = np.nan_to_num(shifts[:, : constrained_basis.shape[1]], posinf=0, neginf=0)
        whitened += constrained_basis @ theta_shifts.T
        return whitened, np.isnan(shifts.sum(1))

    def _find_ridge_shifts(self, whitened_theta: Array) -> Array:
        """Compensate the error of the linearized model by a damped fixed-point iteration.

        Returns the shifts of z, [draw, constrained directions and then yields], or NaN for a draw
        that does not converge.
        """
        fit, parameters = self.fit, self.posterior.parameters
        retained, stat_means = parameters.retained, fit.mean[parameters.eliminated_slice]
        nuisance_slice, yield_slice = retained.nuisance_slice, retained.yield_slice

        def restrict_columns(matrix: Array) -> Array:
            constrained_columns = matrix[:, nuisance_slice] @ self._constrained_basis
            return np.column_stack([constrained_columns, matrix[:, yield_slice]])

        point_jacobian = restrict_columns(fit.cholesky_factor)
        expected_jacobian = restrict_columns(self.whitened_jacobian)
        initial_points = whitened_theta.T @ fit.cholesky_factor[:, nuisance_slice].T
        initial_points += parameters.select_retained(fit.mean)
        initial_expected = whitened_theta.T @ self.whitened_jacobian[:, nuisance_slice].T
        initial_expected += fit.compute_expected()

        draw_count = len(initial_points)
        shifts = np.zeros((draw_count, point_jacobian.shape[1]))
        active, step_sizes = np.arange(draw_count), np.ones((draw_count, 1))
        previous_norms = np.full(draw_count, np.inf)
        with np.errstate(all="ignore"):  # a diverging draw is reported as failed
            for _ in range(MAX_PROJECTION_STEPS):
                active_shifts = shifts[active]
                points = initial_points[active] + active_shifts @ point_jacobian.T
                points = parameters.expand_retained(points, stat_means)
                linearized_expected = initial_expected[active] + active_shifts @ expected_jacobian.T
                error = self.posterior.evaluate(points).standardized_expected - linearized_expected
                steps = -self.elimination.apply_precision(error) @ expected_jacobian - active_shifts

                # The Jacobian is that of the EP fit, so full steps can overshoot.
                norms = np.linalg.norm(steps, axis=1)
                step_sizes[active[norms > MAX_CONTRACTION * previous_norms]] *= STEP_SIZE_FACTOR
                shifts[active] += np.maximum(step_sizes[active], MIN_STEP_SIZE) * steps
                is_unconverged = norms > PROJECTION_TOLERANCE
                active, previous_norms = active[is_unconverged], norms[is_unconverged]
                if not active.size:
                    break
        shifts[active] = np.nan
        return shifts


def adapt_nuisance_proposal(
    transport_maps: Sequence[GaussianTransportMap], rng: np.random.Generator
) -> Sequence[GaussianTransportMap]:
    """Give maps of one likelihood a common mixture proposal, if the first of them needs one."""
    first_map = transport_maps[0]
    indices = find_nonlinear_systematics(first_map, rng)
    if not indices.size:
        if first_map.posterior.model.is_structured:
            return [correct_mean(transport_map, rng) for transport_map in transport_maps]
        return transport_maps

    _logger.info("Fitting a mixture proposal to the constrained systematics")
    prior_proposal = GaussianMixture.from_gaussian(np.zeros(indices.size), np.eye(indices.size))
    mixture_map = MixtureNuisanceMap(first_map.posterior, first_map.fit, indices, prior_proposal)
    if indices.size <= MAX_MIXTURE_DIMENSION:
        mixture_map = replace(mixture_map, mixture=_fit_marginal_proposal(mixture_map, rng))
    if (failure_rate := mixture_map.estimate_failure_rate(rng)) > MAX_FAILURE_RATE:
        raise FitError(
            f"The posterior cannot be sampled: the projection of the constrained nuisance "
            f"parameters failed for {failure_rate:.0%} of draws (maximum {MAX_FAILURE_RATE:.0%}), "
            f"with {indices.size} nonlinear systematics. Use no more measured bins than truth bins."
        )
    return [
        replace(mixture_map, posterior=transport_map.posterior, fit=transport_map.fit)
        for transport_map in transport_maps
    ]


def find_nonlinear_systematics(
    transport_map: GaussianTransportMap, rng: np.random.Generator
) -> IndexArray:
    """Return the indices of the systematics to draw from a mixture.

    These are none, the most constrained ones, or all if too many are strongly asymmetric.
    """
    model, likelihood = transport_map.posterior.model, transport_map.posterior.likelihood
    all_indices, no_indices = np.arange(len(model.parameters.systematic_names)), np.arange(0)
    if not all_indices.size:
        return no_indices
    truth = transport_map.approximation.center.truth[0]
    effects = model.compute_systematic_effects(truth)
    odd_effects, even_effects, second_order_effects = map(likelihood.standardize, effects)

    odd_sigmas = _compute_significances(transport_map, odd_effects, all_indices)
    even_sigmas = _compute_significances(transport_map, even_effects, all_indices)
    total_sigmas = odd_sigmas + even_sigmas
    selected_count = min(MAX_MIXTURE_DIMENSION, np.sum(total_sigmas > NONLINEARITY_THRESHOLD))
    selected = np.sort(np.argsort(-total_sigmas)[:selected_count])
    omitted_odd = np.linalg.norm(np.delete(odd_sigmas, selected))
    omitted_even = np.linalg.norm(np.delete(even_sigmas, selected))
    if omitted_even > max(MAX_OMITTED_EVEN_SIGMAS, MAX_OMITTED_EVEN_TO_ODD_RATIO * omitted_odd):
        return all_indices

    # A symmetric effect is nonlinear too: it multiplies the change of t that compensates it.
    product_sigmas = _compute_significances(transport_map, 2 * second_order_effects, selected)
    selected_even_sigmas = _compute_significances(transport_map, even_effects, selected)
    if not np.any(selected_even_sigmas + product_sigmas > NONLINEARITY_THRESHOLD):
        return no_indices

    # Products only curve a single mode, so the efficiency of a pilot sample shows their effect.
    if np.all(selected_even_sigmas < MAX_UNIMODAL_EVEN_SIGMAS):
        if model.is_structured:  # the many bins lower the efficiency, whatever the systematics do
            latent = rng.standard_normal((transport_map.latent_size, PILOT_DRAW_COUNT))
            pilot_sample = transport_map.transform_on_ridge(latent)
        else:
            pilot_sample = draw_weighted_sample(transport_map, PILOT_DRAW_COUNT, rng)
        if pilot_sample.compute_efficiency() > MIN_PILOT_EFFICIENCY:
            return no_indices
    return selected


def _compute_significances(
    transport_map: GaussianTransportMap, effects: Array, fixed_indices: IndexArray
) -> Array:
    """Return sqrt(chi2) of each ``effects[fixed_indices]``, with all other parameters profiled."""
    fit, fixed_effects = transport_map.fit, effects[fixed_indices]
    if not fixed_effects.any():
        return np.zeros(fixed_indices.size)
    weighted_effects = transport_map.elimination.apply_precision(fixed_effects)
    if fixed_indices[-1] < fixed_indices.size:  # the first parameters depend on the first z only
        gradients = weighted_effects @ transport_map.whitened_jacobian[:, fixed_indices.size :]
    else:
        fixed_basis = np.linalg.qr(fit.cholesky_factor[fixed_indices].T).Q
        gradients = weighted_effects @ transport_map.whitened_jacobian
        gradients -= gradients @ fixed_basis @ fixed_basis.T
    absorbed_chi2 = np.vecdot(gradients, gradients)
    return np.sqrt(np.maximum(np.vecdot(weighted_effects, fixed_effects) - absorbed_chi2, 0))


def _fit_marginal_proposal(
    initial_map: MixtureNuisanceMap, rng: np.random.Generator
) -> GaussianMixture:
    """Return the more efficient of an annealed mixture and the marginal of the EP fit."""
    indices, fit = initial_map.nonlinear_indices, initial_map.fit
    mixture, points, log_target = fit_annealed_mixture(
        initial_map.compute_log_marginal, indices.size, rng
    )
    rows = fit.cholesky_factor[indices]
    gaussian = GaussianMixture.from_gaussian(fit.mean[indices], np.linalg.cholesky(rows @ rows.T))

    # Over draws from the target, the mean weight is proportional to 1 / efficiency.
    def compute_log_inefficiency(proposal: GaussianMixture) -> float:
        return compute_log_mean_weight(log_target - proposal.compute_log_density(points))

    return min(mixture, gaussian, key=compute_log_inefficiency)
