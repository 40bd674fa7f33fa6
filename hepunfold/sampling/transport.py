"""A triangular (Knothe-Rosenblatt) transport map from a standard normal to the posterior.

The map approximates the posterior without training. For transport maps as proposals, see Marzouk,
Moselhy, Parno and Spantini, arXiv:1602.05023. With the mean m and the Cholesky factor L from
expectation propagation, it takes the latent variables u to a point x = m + L z in these steps:

1. Skew the u of the nuisance parameters theta to their whitened variables z, for the tails of the
   Poisson likelihood.
2. Compute theta, and the mean of the yields y given theta.
3. Correct that mean for the nonlinearity of the model in theta.
4. Draw each yield given the preceding ones, within its bounds (`yield_map`).
5. Draw the statistics of the simulation, if the model eliminates them (`statistics_map`). They are
   then no part of theta, L and z in the steps before.

Each draw is weighted by the exact posterior density over the density of the map.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np

from hepunfold.likelihood.distributions import ScaledPoissonLikelihood
from hepunfold.likelihood.elimination import Elimination
from hepunfold.likelihood.gaussian_approximation import GaussianApproximation
from hepunfold.likelihood.log_posterior import BOUND_SIGNS, LogPosterior
from hepunfold.likelihood.priors import MixturePrior
from hepunfold.linalg import safe_divide
from hepunfold.matrices import multiply_vectors
from hepunfold.sampling.expectation_propagation import EPFit
from hepunfold.sampling.gamma_normal import map_to_gamma_normal
from hepunfold.sampling.normal import apply_skew, compute_normal_log_density, map_to_categories
from hepunfold.sampling.poisson_correction import LATENT_GRID, tabulate_corrections
from hepunfold.sampling.sample import PosteriorSample
from hepunfold.sampling.statistics_map import StatisticsMap
from hepunfold.sampling.weights import ParticleResampler
from hepunfold.sampling.yield_map import (
    TRUNCATION_THRESHOLD_SIGMAS,
    BinFlow,
    ConditionalCavities,
    YieldMap,
)
from hepunfold.typing import Array, BoolArray, IndexArray

# Conditions a flow on one Gaussian approximation, or returns None if it has no yield to transform.
# It is called for each chunk of draws, so it caches its result.
type Flow = Callable[[GaussianTransportMap], BinFlow | None]

MAX_SKEW = 0.4  # keeps the derivative of the skew transformation well above zero
MAX_NEGLECTED_SKEW = 0.003  # the sum of the omitted squared skews: about the loss of efficiency
MIN_EXPECTED_COUNT = 0.1  # the third derivative of the log likelihood diverges at zero
SKEW_MARGIN_SIGMAS = 1  # added to the truncation threshold, as the skew moves draws towards a bound


class ProposalDraws(NamedTuple):
    """Draws of a map along the first axis. kappa and g have a single row if all draws share it."""

    theta: Array
    truth: Array
    signal_factors: Array  # kappa
    yield_scale: Array  # g
    log_proposal: Array  # of (theta, y); infinite for a draw that violates a bound
    ancestors: IndexArray


class TransportMap(Protocol):
    """A map from standard normal latent variables, whose last rows belong to the yields."""

    @property
    def latent_size(self) -> int:
        """The number of latent variables."""

    @property
    def posterior(self) -> LogPosterior:
        """The target distribution."""

    @property
    def dominant_component(self) -> GaussianTransportMap:
        """The component with the largest mixture weight, or the map itself."""

    def transform(
        self, latent: Array, flow: Flow | None = None, rng: np.random.Generator | None = None
    ) -> PosteriorSample:
        """Map `latent`, [latent variable, draw], to draws weighted as if it is standard normal.

        `flow` acts on the latent variables of the yields. With `rng`, the draws are resampled
        between the yields, so they no longer correspond to the columns of `latent`.
        """


@dataclass(frozen=True, eq=False)
class GaussianTransportMap:
    """The transport map of one Gaussian approximation. It implements `TransportMap`."""

    posterior: LogPosterior
    fit: EPFit

    @property
    def latent_size(self) -> int:
        """The number of latent variables."""
        parameters = self.posterior.parameters
        return parameters.retained.size + bool(parameters.eliminated_count)

    @property
    def dominant_component(self) -> GaussianTransportMap:
        """The map itself."""
        return self

    @cached_property
    def approximation(self) -> GaussianApproximation:
        """The Gaussian of `fit`."""
        return GaussianApproximation(
            center=self.posterior.evaluate(self.fit.mean[None]),
            covariance_factor=self.fit.cholesky_factor.T,
            jacobian=self.fit.linearized_model.jacobian,
            data_precision=self.fit.data_sites.precision,
        )

    @cached_property
    def elimination(self) -> Elimination:
        """The sites of the measured bins, with any eliminated statistics integrated out."""
        return self.approximation.inverse_hessian.elimination

    @cached_property
    def whitened_jacobian(self) -> Array:
        """``d expected / d z`` in standard units, [measured bin, retained parameter]."""
        return self.fit.linearized_model.jacobian @ self.fit.cholesky_factor

    @cached_property
    def yield_cholesky_factor(self) -> Array:
        """The Cholesky factor of the covariance of y / scale, given theta."""
        yield_slice = self.posterior.parameters.retained.yield_slice
        return self.fit.cholesky_factor[yield_slice, yield_slice]

    @cached_property
    def skew(self) -> Array:
        """Half the third derivative of the log likelihood with respect to each z, or 0 if small."""
        expected = np.maximum(self.fit.compute_expected(), MIN_EXPECTED_COUNT)
        half_third_derivative = self.posterior.likelihood.compute_half_third_derivative(expected)
        if self.posterior.parameters.eliminated_count:
            # Integrating out a log-normal factor leaves this much, if the data cause the fraction
            # f of a bin's variance.
            f = safe_divide(self.elimination.precision_diagonal, self.elimination.precision, 1)
            half_third_derivative *= f * (3 - f**2) / 2
        jacobian = self.whitened_jacobian
        skew = half_third_derivative @ (jacobian * jacobian * jacobian)
        skew[self.posterior.parameters.retained.yield_slice] *= self.posterior.prior.shapes == 1
        smallest_first = np.argsort(np.abs(skew))
        skew[smallest_first[np.cumsum(skew[smallest_first] ** 2) <= MAX_NEGLECTED_SKEW]] = 0
        return np.clip(skew, -MAX_SKEW, MAX_SKEW)

    def transform(
        self, latent: Array, flow: Flow | None = None, rng: np.random.Generator | None = None
    ) -> PosteriorSample:
        """Map `latent`, [latent variable, draw], to draws weighted as if it is standard normal."""
        return self.weight_draws(self.generate_draws(latent, flow, rng))

    def generate_draws(
        self, latent: Array, flow: Flow | None = None, rng: np.random.Generator | None = None
    ) -> ProposalDraws:
        """Map `latent` like `transform`, without evaluating the posterior."""
        nuisance_slice = self.posterior.parameters.retained.nuisance_slice
        theta_latent = latent[nuisance_slice]
        whitened_theta, log_derivatives = apply_skew(theta_latent, self.skew[nuisance_slice])
        log_proposal = compute_normal_log_density(theta_latent) - log_derivatives.sum(0)
        return self.transform_whitened(
            whitened_theta, log_proposal, latent[nuisance_slice.stop :], flow, rng
        )

    def transform_whitened(
        self,
        whitened_theta: Array,
        log_proposal: Array,
        remaining_latent: Array,
        flow: Flow | None = None,
        rng: np.random.Generator | None = None,
    ) -> ProposalDraws:
        """Apply steps 2 to 5 to the z of theta, whose log density is `log_proposal`.

        `remaining_latent` has a row for any eliminated statistics, and then those of the yields.
        """
        model, scale = self.posterior.model, self.posterior.prior.scale
        theta, signal_factors, yield_scale, conditional_mean = self.condition_yields(whitened_theta)
        resampler = None if rng is None else ParticleResampler(len(theta), rng)
        yields = self._yield_map.transform(
            remaining_latent[-scale.size :],
            conditional_mean,
            yield_scale,
            flow(self) if flow else None,
            resampler,
        )
        ancestors = np.arange(len(theta)) if resampler is None else resampler.ancestors
        if resampler is not None:
            theta, log_proposal = theta[ancestors], log_proposal[ancestors]
            if model.has_signal_effects:
                signal_factors, yield_scale = signal_factors[ancestors], yield_scale[ancestors]
        log_det_jacobian = np.log(np.diag(self.fit.cholesky_factor)).sum() + np.log(scale).sum()
        log_proposal = log_proposal + yields.log_proposal - log_det_jacobian
        truth = yields.values * (scale / yield_scale)
        log_proposal[self._clip_to_bounds(truth)] = np.inf

        draws = ProposalDraws(theta, truth, signal_factors, yield_scale, log_proposal, ancestors)
        if model.parameters.eliminated_count:
            log_proposal += self.draw_statistics(draws, remaining_latent[0])
        return draws

    def draw_statistics(self, draws: ProposalDraws, latent: Array) -> Array:
        """Apply step 5 to `draws` in place, and return the log density of the statistics."""
        theta, eliminated = draws.theta, self.posterior.parameters.eliminated_slice
        theta[:, eliminated] = self.fit.mean[eliminated]
        expected = self._compute_central_expected(theta, draws.truth, draws.signal_factors)
        counts = self.posterior.likelihood.standardize(expected)
        theta[:, eliminated], log_density = self._statistics_map.transform(latent, counts)
        return log_density

    def weight_draws(self, draws: ProposalDraws) -> PosteriorSample:
        """Weight each of `draws` by the posterior density over the density of the map."""
        theta, truth, model = draws.theta, draws.truth, self.posterior.model
        expected = model.compute_expected(theta, truth, draws.signal_factors)
        log_weights = self.posterior.compute_log_density(theta, truth * draws.yield_scale, expected)
        log_weights -= draws.log_proposal
        log_weights[np.isnan(log_weights)] = -np.inf
        systematics = theta[:, model.parameters.systematic_slice].copy()
        return PosteriorSample(truth, systematics, log_weights, draws.ancestors)

    def shift_mean(self, step: Array) -> Self:
        """Return the map whose mean is moved by `step`, which spans all parameters."""
        fit, eliminated = self.fit, self.posterior.parameters.eliminated_slice
        offset = fit.linearized_model.offset
        if step[eliminated].size:
            offset = offset + self.elimination.compute_stat_jvp(step[eliminated])
        linearized = fit.linearized_model._replace(offset=offset)
        shifted = replace(self, fit=replace(fit, mean=fit.mean + step, linearized_model=linearized))
        for name in "whitened_jacobian", "_correction_terms":  # costly, and independent of the mean
            if name in vars(self):
                vars(shifted)[name] = vars(self)[name]
        return shifted

    def transform_on_ridge(self, latent: Array) -> PosteriorSample:
        """Transform `latent` with 0 in the rows of the yields and of any eliminated statistics."""
        parameters, latent = self.posterior.parameters, latent.copy()
        latent[-parameters.yield_count - bool(parameters.eliminated_count) :] = 0
        return self.transform(latent)

    def compute_nuisance_log_weights(self, latent: Array) -> Array:
        """Return the weights that theta needs if the errors of the yields are removed otherwise.

        The Gaussian of this map needs none.
        """
        return np.zeros(latent.shape[1])

    def condition_yields(self, whitened_theta: Array) -> tuple[Array, Array, Array, Array]:
        """Apply steps 2 and 3. Any eliminated statistics are at their mean.

        Returns
        -------
        theta, signal_factors, yield_scale, conditional_mean
            The last three are kappa, g and the mean of y / scale. They have a single row if all
            draws share it.
        """
        model, scale = self.posterior.model, self.posterior.prior.scale
        parameters, mean = model.parameters, self.fit.mean
        rows, cholesky_factor = parameters.retained.nuisance_slice, self.fit.cholesky_factor
        theta = np.tile(mean[parameters.nuisance_slice], (whitened_theta.shape[1], 1))
        conditional_mean = mean[None, parameters.yield_slice]
        signal_factors, yield_scale = np.ones((1, model.bin_count)), np.ones((1, scale.size))
        if not len(whitened_theta):
            return theta, signal_factors, yield_scale, conditional_mean

        changes = whitened_theta.T @ cholesky_factor[:, rows].T
        theta[:, rows] += changes[:, rows]
        conditional_mean = conditional_mean + changes[:, rows.stop :]
        if model.has_signal_effects:
            signal_factors = model.compute_signal_factors(theta)
            yield_scale = model.compute_yield_scale(signal_factors)
        if not model.is_linear:
            conditional_truth = conditional_mean * scale / yield_scale
            conditional_mean += yield_scale * self._compute_nonlinear_correction(
                whitened_theta, theta, conditional_truth, signal_factors
            )
        return theta, signal_factors, yield_scale, conditional_mean

    @cached_property
    def _statistics_map(self) -> StatisticsMap:
        """The map of the eliminated statistics."""
        jacobian = self.fit.linearized_model.jacobian
        return StatisticsMap.from_center(self.approximation.center, jacobian)

    def _compute_central_expected(self, theta: Array, truth: Array, signal_factors: Array) -> Array:
        """Return the expected counts for `theta` with the eliminated statistics at their mean."""
        model = self.posterior.model
        expected = multiply_vectors(model.response, truth) * signal_factors
        if model.statistics:
            expected *= self._central_stat_factors
        expected += model.compute_background(theta)
        return expected

    @cached_property
    def _central_stat_factors(self) -> Array:
        model = self.posterior.model
        theta = self.fit.mean[model.parameters.nuisance_slice]
        return model.compute_total_factors(theta, np.ones(model.bin_count))

    def _compute_nonlinear_correction(
        self, whitened_theta: Array, theta: Array, truth: Array, signal_factors: Array
    ) -> Array:
        """Return the change of t / scale that compensates the error of the linearized model.

        At fixed theta the model is linear in t. With the signal factors divided out, one
        Gauss-Newton step therefore suffices, however narrow and curved the likelihood is.
        """
        gain_matrix, linear_changes = self._correction_terms
        residual = self._compute_central_expected(theta, truth, signal_factors)
        residual -= self._expected_at_mean
        residual /= signal_factors
        return whitened_theta.T @ linear_changes - residual @ gain_matrix

    @cached_property
    def _expected_at_mean(self) -> Array:
        return self.posterior.likelihood.unstandardize(self.fit.compute_expected())

    @cached_property
    def _correction_terms(self) -> tuple[Array, Array]:
        """The constants of `_compute_nonlinear_correction`, in the units of the data.

        They are the least-squares change of t / scale for a change of ``R t``, and that change for
        the linear effect of each z of theta.
        """
        model, likelihood = self.posterior.model, self.posterior.likelihood
        retained = model.parameters.retained
        signal_factors = model.compute_signal_factors(self.fit.linearized_model.theta)
        jacobian_wrt_theta = self.whitened_jacobian[:, retained.nuisance_slice]
        jacobian_wrt_yields = self.whitened_jacobian[:, retained.yield_slice]
        standardized_gain = self.yield_cholesky_factor @ (
            self.elimination.apply_precision(jacobian_wrt_yields.T)
        )
        gain_matrix = (likelihood.unstandardize_gradient(standardized_gain) * signal_factors).T
        gain_matrix /= model.compute_yield_scale(signal_factors)
        return (
            gain_matrix,
            likelihood.unstandardize(jacobian_wrt_theta.T) / signal_factors @ gain_matrix,
        )

    @cached_property
    def _cavities(self) -> ConditionalCavities:
        return ConditionalCavities(self.yield_cholesky_factor, self.fit.bound_sites)

    @cached_property
    def _yield_map(self) -> YieldMap:
        posterior = self.posterior
        return YieldMap(
            self._cavities,
            posterior.point_bounds,
            self._is_truncated,
            self.skew[posterior.parameters.retained.yield_slice],
            posterior.prior.shapes,
            self._poisson_corrections,
        )

    @cached_property
    def _poisson_corrections(self) -> dict[int, Array]:
        """The table of `apply_correction` for each yield with a shape below 1, by index."""
        likelihood, shapes = self.posterior.likelihood, self.posterior.prior.shapes
        if not isinstance(likelihood, ScaledPoissonLikelihood) or shapes.min() == 1:
            return {}
        parameters, jacobian = self.posterior.parameters, self.whitened_jacobian
        indices, whitened, log_densities = np.flatnonzero(shapes < 1).tolist(), [], []
        for k in indices:
            mean, cavity_std = (
                self.fit.mean[parameters.yield_slice][k, None],
                self._cavities.stds[k],
            )
            whitened_zero = -mean / self.yield_cholesky_factor[k, k]
            cavity_mean = (self._cavities.compute_mean(k, mean) - whitened_zero) / cavity_std
            values, log_derivatives = map_to_gamma_normal(LATENT_GRID, shapes[k], cavity_mean)
            log_cavity = -((values - cavity_mean) ** 2) / 2
            log_densities.append((shapes[k] - 1) * np.log(values) + log_cavity + log_derivatives)
            whitened.append(whitened_zero + cavity_std * values)
        tables = tabulate_corrections(
            np.array(whitened),
            np.array(log_densities),
            jacobian[:, parameters.retained.yield_slice].T[indices],
            self.fit.compute_expected(),
            np.vecdot(jacobian, jacobian),
            likelihood.observed,
            self.fit.data_sites,
        )
        return dict(zip(indices, tables, strict=True))

    def _clip_to_bounds(self, truth: Array) -> BoolArray:
        """Clip `truth` in place, and return the mask of the draws that violate a bound.

        A truncated yield exceeds its bounds by rounding only, which is no violation. A yield with a
        shape below 1 is not truncated to an upper bound.
        """
        lower, upper = self.posterior.parameters.yield_bounds
        is_outside = (truth < lower) | (truth > upper)
        if is_outside.any():
            np.clip(truth, lower, upper, out=truth)
        return is_outside @ (~self._is_truncated | (self.posterior.prior.shapes < 1))

    @cached_property
    def bound_distances(self) -> Array:
        """The distances of the mean from the bounds in sigmas, [lower or upper, yield]."""
        parameters = self.posterior.parameters
        bounds = self.posterior.point_bounds * self.approximation.center.yield_scale
        stds = np.linalg.norm(self.fit.cholesky_factor[parameters.retained.yield_slice], axis=1)
        return BOUND_SIGNS * (self.fit.mean[parameters.yield_slice] - bounds) / stds

    @cached_property
    def _is_truncated(self) -> BoolArray:
        """The mask of the yields near a bound.

        With asymmetric variations the Gaussian cannot rule out any bound.
        """
        max_distance = TRUNCATION_THRESHOLD_SIGMAS + SKEW_MARGIN_SIGMAS
        is_near_bound = self.bound_distances.min(0) < max_distance
        is_singular = self.posterior.prior.shapes < 1
        return is_near_bound | is_singular | self.posterior.model.is_asymmetric

    @property
    def bound_precision_fraction(self) -> Array:
        """The fraction of each yield's conditional precision that is due to its bound site."""
        return self._cavities.site_precision_fraction


@dataclass(frozen=True, eq=False)
class MixtureTransportMap:
    """The `TransportMap` for a sum of priors, with one component for each.

    An additional first latent variable selects the component, with the probabilities
    `mixture_weights`.
    """

    components: Sequence[GaussianTransportMap]
    mixture_weights: Array

    @property
    def latent_size(self) -> int:
        """The number of latent variables."""
        return 1 + self.components[0].latent_size

    @property
    def dominant_component(self) -> GaussianTransportMap:
        """The component with the largest mixture weight."""
        return self.components[int(self.mixture_weights.argmax())]

    @property
    def posterior(self) -> LogPosterior:
        """The posterior under the sum of the components' priors."""
        priors = [component.posterior.prior for component in self.components]
        prior = MixturePrior.from_components(priors)
        return replace(self.dominant_component.posterior, prior=prior)

    def transform(
        self, latent: Array, flow: Flow | None = None, rng: np.random.Generator | None = None
    ) -> PosteriorSample:
        """Map `latent`, [latent variable, draw], to draws weighted as if it is standard normal."""
        component_indices = map_to_categories(latent[0], self.mixture_weights)
        grouped_sample = PosteriorSample.concatenate(
            [
                self.components[index].transform(latent[1:, component_indices == index], flow, rng)
                for index in np.unique(component_indices).tolist()
            ]
        )
        sample = grouped_sample[np.argsort(np.argsort(component_indices, kind="stable"))]
        return sample.reweight(-np.log(self.mixture_weights[component_indices]))
