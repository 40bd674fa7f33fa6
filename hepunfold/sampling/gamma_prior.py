"""The default prior: independent gamma distributions, under which sums of bins are unbiased.

Under the wide or the flat prior, a bin that the data cannot tell from zero has a posterior mean of
about one event, or one sigma of the noise, and these offsets add up. A gamma prior of shape a gives
only a times that offset, and its tail still follows a signal.

The shape and the scale of each weak bin are chosen so that a truth equal to the bin's *level* has
no bias. The levels start at the scaled simulation, and are adapted to the data (empirical Bayes).
An iteration has these steps:

1. Scale the simulation to the posterior means in the neighborhood of each bin. This is the
   maximization step of expectation maximization for a local normalization.
2. Add any significant excess of the data in a neighborhood, or in a single bin.
3. Compute the shapes and the scales, and run expectation propagation.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hepunfold.likelihood.distributions import Likelihood, ScaledPoissonLikelihood
from hepunfold.likelihood.elimination import Elimination, eliminate_statistics
from hepunfold.likelihood.parameters import ParameterKind, ParameterSet
from hepunfold.likelihood.prior_builder import build_gamma_prior
from hepunfold.likelihood.priors import Prior
from hepunfold.linalg import safe_divide
from hepunfold.problem import Problem
from hepunfold.sampling.expectation_propagation import (
    DIAGONAL_JITTER,
    EPFit,
)
from hepunfold.sampling.gaussian_fit import fit_gaussians
from hepunfold.sampling.transport import GaussianTransportMap
from hepunfold.typing import Array, BoolArray

# After the minimum, the levels change by much less than the errors, unless a systematic moves.
MIN_ITERATIONS, MAX_ITERATIONS = 3, 8
SYSTEMATIC_TOLERANCE = 0.2  # in posterior standard deviations
MAX_WEAK_SIGMAS = 8  # a bin that is further above its noise keeps the wide prior

# The level at which the shape reaches 1, in events and in sigmas of the noise. With more events, an
# empty bin would not cover an expectation of one event; with fewer, errors of sums are too small.
THRESHOLD_EVENTS, POISSON_THRESHOLD_SIGMAS = 1.2, 1.1
# Under Gaussian noise, a scale of 4 sigma gives no bias with the shape level / (1.7 sigma).
GAUSSIAN_THRESHOLD_SIGMAS, GAUSSIAN_SCALE_SIGMAS = 1.7, 4.0
SHARED_SHAPE = 0.5  # Jeffreys' prior of a Poisson mean, for the sum of the bins with a level of 0
MIN_UPPER_BOUND_SCALES = 3  # a closer upper bound would reject many draws of a shape below 1
# Below this shape, up to this fraction of it follows the events. An event then adds about 1/2.
MAX_MOVED_SHAPE, EVENT_WEIGHT = 0.18, 0.7

NEIGHBORHOOD_SIZE = 5  # the sum of the kernel's weights, in bins
SIMULATION_WEIGHT = 1.0  # the prior of a local normalization, in bins that agree with it
MIN_SIMULATION_RATIO = 0.4  # below this normalization, the data have rejected the simulation
# The posterior means alone then give the level. This much of their sum, in thresholds, is due to
# positivity.
GAUSSIAN_OFFSET, POISSON_OFFSET = 0.6, 0.15

EXCESS_SIGMAS = 2.5  # noise exceeds this in 0.6% of the bins
OUTLIER_RATIO = 3  # a bin whose lower limit is this multiple of the level is treated on its own
MIN_EXCESS_VARIANCE = 0.05  # in events; two close events are then significant, and one is not
MIN_VARIANCE = 1e-12  # in events; keeps the information of an empty measured bin finite


def build_gamma_maps(
    wide_maps: Sequence[GaussianTransportMap],
    scaled_simulation: Array,
    likelihood: Likelihood,
    problem: Problem,
) -> list[GaussianTransportMap]:
    """Build the transport maps under the gamma prior from those under the wide prior.

    `scaled_simulation` and `likelihood` have a first axis with one dataset for each map.
    """
    maps = list(wide_maps)
    adapters = [_PriorAdapter(*pair) for pair in zip(maps, scaled_simulation, strict=True)]
    indices = np.flatnonzero([adapter.is_weak.any() for adapter in adapters])
    if not indices.size:
        return maps

    model = maps[0].posterior.model
    rows = model.parameters.systematic_slice
    kernel, fits = _build_kernel(problem, model.parameters), [maps[index].fit for index in indices]
    for iteration in range(1, MAX_ITERATIONS + 1):
        priors = [
            adapters[index].update_prior(fit, kernel)
            for index, fit in zip(indices, fits, strict=True)
        ]
        previous_fits, fits = fits, fit_gaussians(model, likelihood[indices], priors, fits)
        changes = (
            (fit.mean - previous.mean)[rows] / np.linalg.norm(fit.cholesky_factor[rows], axis=1)
            for fit, previous in zip(fits, previous_fits, strict=True)
        )
        if iteration >= MIN_ITERATIONS and np.all(np.abs(list(changes)) < SYSTEMATIC_TOLERANCE):
            break
    for index, prior, fit in zip(indices, priors, fits, strict=True):
        maps[index] = GaussianTransportMap(replace(maps[index].posterior, prior=prior), fit)
    return maps


def compute_bin_ranks(problem: Problem) -> Array:
    """Return the index of each fitted truth bin along each axis, as [bin, axis]."""
    binning = problem.truth_binning
    lower_edges = [binning.bounds(axis)[0] for axis in range(len(binning.axes))]
    ranks = np.column_stack([np.unique(edges, return_inverse=True)[1] for edges in lower_edges])
    return ranks[problem.truth_bin_mask]


def _build_kernel(problem: Problem, parameters: ParameterSet) -> Array:
    """Return Gaussian weights in the bin indices between the yields, with 1 on the diagonal."""
    ranks = compute_bin_ranks(problem)
    axis_count = max(int(np.count_nonzero(np.ptp(ranks, axis=0))), 1)
    width = NEIGHBORHOOD_SIZE ** (1 / axis_count) / np.sqrt(2 * np.pi)
    squared_distances = sum((column[:, None] - column) ** 2 for column in ranks.T)
    kernel = np.eye(parameters.yield_count)
    columns = parameters.get_yield_columns(ParameterKind.TRUTH_BIN)
    kernel[columns, columns] = np.exp(-squared_distances / (2 * width**2))
    return kernel


class _PriorAdapter:
    """The state of the iteration for one dataset.

    Yields are in units of the wide prior's scale, and measured bins in standard units.
    """

    def __init__(self, wide_map: GaussianTransportMap, scaled_simulation: Array) -> None:
        self._posterior, self._wide_fit = wide_map.posterior, wide_map.fit
        parameters, jacobian = self._posterior.parameters, wide_map.fit.linearized_model.jacobian
        retained = parameters.retained
        self._is_poisson = isinstance(self._posterior.likelihood, ScaledPoissonLikelihood)
        self._response, self._wide_map = jacobian[:, retained.yield_slice], wide_map
        self._nuisance_variances = jacobian[:, retained.nuisance_slice] ** 2 @ safe_divide(
            1, retained.nuisance_precisions
        )
        if parameters.eliminated_count:
            self._nuisance_variances += wide_map.elimination.stat_variances
        self._one_event = self._is_poisson * safe_divide(1, self._response.clip(0).sum(0))

        self._simulation = scaled_simulation / self._posterior.prior.scale
        self._levels = self._thresholds = np.ones(parameters.yield_count)
        noise = self._compute_noise(wide_map.fit.compute_expected())
        max_means = MAX_WEAK_SIGMAS * np.hypot(noise, self._one_event)
        is_truth_bin = parameters.kinds[parameters.yield_slice] == ParameterKind.TRUTH_BIN
        self.is_weak = is_truth_bin & (wide_map.fit.mean[parameters.yield_slice] < max_means)

    def update_prior(self, fit: EPFit, kernel: Array) -> Prior:
        """Return the next prior, given the `fit` under the previous one."""
        means = np.maximum(fit.mean[self._posterior.parameters.yield_slice], 0)
        estimates, errors, lower_limits = self._estimate_single_bins(fit)
        self._levels = self._normalize_simulation(fit, lower_limits, kernel)

        is_outlier = lower_limits > OUTLIER_RATIO * self._levels
        is_pooled = self.is_weak & ~is_outlier
        expected = fit.compute_expected() + self._response @ ((self._levels - means) * is_pooled)
        excess = self._find_excess(expected, is_pooled, kernel)
        self._simulation, self._levels = self._simulation + excess, self._levels + excess

        # The level of an outlier rises continuously from its lower limit to its estimate.
        outlier_levels = np.minimum(
            OUTLIER_RATIO * (lower_limits - (OUTLIER_RATIO - 1) * self._levels), estimates
        )
        levels = np.maximum(self._levels, np.maximum(lower_limits, outlier_levels))
        signal = self._response @ np.where(is_pooled, levels, means)
        expected = fit.compute_expected() + signal - self._response @ means
        return self._build_prior(levels, errors, expected, signal)

    def _estimate_single_bins(self, fit: EPFit) -> tuple[Array, Array, Array]:
        """Return the estimate of each yield from the data alone, its error and its lower limit.

        They come from the wide prior's fit, because a fit with small shapes may settle on one of
        several bins that could explain an event. They follow the systematics of `fit`, because the
        wide prior lets the signal take the place of a background.
        """
        wide_fit, parameters = self._wide_fit, self._posterior.parameters
        estimates, errors = wide_fit.compute_moments_without_wide_prior()
        expected, systematics = wide_fit.compute_expected(), parameters.systematic_slice
        theta_changes = (fit.mean - wide_fit.mean)[systematics]
        changes = wide_fit.linearized_model.jacobian[:, systematics] @ theta_changes
        weights = self._response.T / self._compute_variances(expected, MIN_EXCESS_VARIANCE)
        constant = 1 / self._posterior.prior.scale
        estimates -= constant * safe_divide(
            weights @ changes, weights @ (self._response @ constant)
        )
        estimates = estimates.clip(0)

        # The error of a Poisson count shrinks with its mean: it is constant in the square root.
        signal = self._response @ wide_fit.mean[parameters.yield_slice]
        fractions = self._compute_poisson_fractions(expected, signal)
        margins = safe_divide(EXCESS_SIGMAS * errors, estimates, np.inf).clip(max=2)
        return estimates, errors, estimates * (1 - margins + fractions * margins**2 / 4).clip(0)

    def _compute_variances(self, expected: Array, min_variance: float) -> Array:
        """Return the variance of the data in each measured bin."""
        return expected.clip(0) + min_variance if self._is_poisson else np.ones_like(expected)

    def _compute_noise(self, expected: Array) -> Array:
        """Return the error of each yield if all other yields were known."""
        variances = self._compute_variances(expected, MIN_VARIANCE) + self._nuisance_variances
        return (1 / variances @ self._response**2) ** -0.5

    def _compute_poisson_fractions(self, expected: Array, signal: Array) -> Array:
        """Return the fraction of each yield's squared noise that is due to counts of `signal`."""
        information = 1 / self._compute_variances(signal, MIN_VARIANCE) @ self._response**2
        return self._is_poisson * np.minimum(self._compute_noise(expected) ** -2 / information, 1)

    def _normalize_simulation(self, fit: EPFit, lower_limits: Array, kernel: Array) -> Array:
        """Scale the simulation to the posterior means of each neighborhood, without outliers."""
        means = np.maximum(fit.mean[self._posterior.parameters.yield_slice], 0)
        is_outlier = lower_limits > OUTLIER_RATIO * self._levels
        weights = ~is_outlier / np.maximum(self._levels, self._thresholds)
        observed, simulated = np.array([means, self._simulation]) * weights @ kernel
        ratios = (observed + SIMULATION_WEIGHT) / (simulated + SIMULATION_WEIGHT)
        if fit is self._wide_fit:  # its means are too high in the weakest bins
            ratios = np.minimum(ratios, 1)

        event_fractions = (THRESHOLD_EVENTS * self._one_event / self._thresholds) ** 2
        offsets = np.interp(event_fractions, [0, 1], [GAUSSIAN_OFFSET, POISSON_OFFSET])
        free_ratios = safe_divide(np.maximum(observed - offsets, 0), simulated)
        return self._simulation * np.where(ratios < MIN_SIMULATION_RATIO, free_ratios, ratios)

    def _find_excess(self, expected: Array, is_pooled: BoolArray, kernel: Array) -> Array:
        """Fit a constant signal to the residuals in each neighborhood, and keep significant ones.

        The nuisance parameters and the yields outside `is_pooled` are profiled.
        """
        posterior, retained = self._posterior, self._posterior.parameters.retained
        jacobian = self._wide_fit.linearized_model.jacobian
        precision = 1 / self._compute_variances(expected, MIN_EXCESS_VARIANCE)
        if posterior.parameters.eliminated_count:
            center = self._wide_map.approximation.center
            elimination = eliminate_statistics(center, jacobian, precision)
        else:
            elimination = Elimination(jacobian, precision)
        templates = (self._response / posterior.prior.scale).T[is_pooled]
        smoothed = kernel[np.ix_(is_pooled, is_pooled)] @ templates

        # A precision of at least 1 is that of the wide prior, and keeps free rates regular.
        is_profiled = np.append(np.ones(retained.nuisance_count, dtype=bool), ~is_pooled)
        profiled = jacobian[:, is_profiled]
        precisions = np.maximum(retained.constraint_precisions[is_profiled], 1)
        hessian = replace(elimination, jacobian=profiled).compute_information()
        hessian += np.diag(precisions + DIAGONAL_JITTER * np.diag(hessian))
        steps = np.linalg.solve(hessian, (elimination.apply_precision(smoothed) @ profiled).T)
        projected = elimination.apply_precision(smoothed - (profiled @ steps).T)

        scores = projected @ (posterior.likelihood.observed - expected)
        is_significant = scores > EXCESS_SIGMAS * np.sqrt(np.abs(np.vecdot(projected, smoothed)))
        signals = np.zeros(is_pooled.size)
        signals[is_pooled] = is_significant * safe_divide(scores, projected @ templates.sum(0))
        return signals.clip(0) / posterior.prior.scale

    def _compute_event_factors(self, shapes: Array, expected: Array) -> Array:
        """Return factors with a mean of 1 that move small `shapes` to the bins with events.

        Expectation propagation fails at an event that only bins with tiny shapes can explain.
        """
        ratios = self._posterior.likelihood.observed / np.maximum(expected, MIN_VARIANCE)
        weights = EVENT_WEIGHT * np.maximum(1 - shapes / MAX_MOVED_SHAPE, 0)
        return 1 + weights * ((ratios - 1) @ self._posterior.model.migration_fractions)

    def _build_prior(self, levels: Array, errors: Array, expected: Array, signal: Array) -> Prior:
        """Choose shapes and scales for which a truth equal to `levels` has no bias."""
        posterior, noise = self._posterior, self._compute_noise(expected)
        fractions = self._compute_poisson_fractions(expected, signal)
        sigmas = np.interp(fractions, [0, 1], [GAUSSIAN_THRESHOLD_SIGMAS, POISSON_THRESHOLD_SIGMAS])
        self._thresholds = np.hypot(THRESHOLD_EVENTS * self._one_event, sigmas * noise)

        # The factor exp(-y / scale) lowers a bin by variance / scale. That must cancel only the
        # offsets from the skew of a Poisson likelihood and from positivity. A bin that its
        # neighbors can replace has a large error, and needs its level as the prior mean.
        isolation = np.minimum(noise / errors, 1) ** 2
        factors = 1 + (GAUSSIAN_SCALE_SIGMAS / GAUSSIAN_THRESHOLD_SIGMAS - 1) * isolation
        factors *= np.maximum(levels / (GAUSSIAN_THRESHOLD_SIGMAS * errors), 1) ** 2
        factors = 1 / np.maximum(fractions, 1 / factors)
        scales = np.maximum(levels, self._thresholds) * factors

        is_singular = self.is_weak & (levels < self._thresholds)
        shared_shapes = is_singular * SHARED_SHAPE / (max(is_singular.sum(), 1) * factors)
        shapes = levels / self._thresholds + shared_shapes
        if self._is_poisson:
            expected = expected + self._response @ (shared_shapes * self._thresholds)
            shapes *= self._compute_event_factors(shapes, expected)
        shapes = np.minimum(shapes, 1)

        lower, upper = posterior.point_bounds
        is_bounded = (lower > 0) | (upper < MIN_UPPER_BOUND_SCALES * scales)
        scales = np.where(is_bounded, np.maximum(shapes * scales, lower), scales)
        return build_gamma_prior(
            posterior.prior.scale,
            np.where(self.is_weak & ~is_bounded, shapes, 1),
            np.where(self.is_weak, scales, 1),
            posterior.model,
            posterior.likelihood,
        )
