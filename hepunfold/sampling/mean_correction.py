"""Move a transport map by the second-order terms that expectation propagation omits.

Expectation propagation linearizes the model at the mean. The products of the nuisance parameters
with the yields then move each parameter by a small fraction of its error. Over hundreds of bins
these errors add up, in the variance of the log weights and in every sum of bins.

The gradient of the log posterior has a mean of zero under the posterior. One Newton step with its
mean over draws of the map therefore removes the error, as in Gaussian variational inference. The
sites replace the likelihood and the bounds here, as they already match the moments of those.
"""

from dataclasses import replace

import numpy as np

from hepunfold.sampling.transport import GaussianTransportMap
from hepunfold.typing import Array

# The linear terms cancel in each pair, so the noise of the step adds only 1% to the variance of the
# log weights that the nonlinearity causes.
DRAW_PAIR_COUNT = 100
# Draws of the yields and statistics are scaled by this, which leaves their second order only. A
# site does not describe the likelihood in the tails of a factor with a large error.
SMALL_SCALE = 0.05
MAX_LOG_ERROR = 0.45  # of a bin's simulation; beyond, the second order overshoots, and is faded out


def correct_mean(
    transport_map: GaussianTransportMap, rng: np.random.Generator
) -> GaussianTransportMap:
    """Return `transport_map` with a better mean, if there is one."""
    posterior = transport_map.posterior
    if posterior.model.is_linear:
        return transport_map
    # The independent parts of a draw contribute separately to the second order.
    log_variances = posterior.model.compute_log_signal_variances()
    bin_weights = 1 / (1 + (log_variances / MAX_LOG_ERROR**2) ** 2)
    points = _draw_points(transport_map, 0, SMALL_SCALE, rng)
    gradient = _compute_gradient_change(transport_map, points, bin_weights) / SMALL_SCALE**2
    if posterior.parameters.retained.nuisance_count:
        points = _draw_points(transport_map, 1, 0, rng)
        gradient += _compute_gradient_change(transport_map, points, 1)
    step = gradient @ transport_map.approximation.inverse_hessian
    return transport_map.shift_mean(step) if np.isfinite(step).all() else transport_map


def _draw_points(
    transport_map: GaussianTransportMap,
    nuisance_scale: float,
    scale: float,
    rng: np.random.Generator,
) -> Array:
    """Draw antithetic points (theta, y / scale) from the map, without its skews and bounds.

    `nuisance_scale` multiplies the noise of the retained nuisance parameters, and `scale` the rest.
    """
    posterior, elimination = transport_map.posterior, transport_map.elimination
    parameters, retained = posterior.parameters, posterior.parameters.retained
    whitened = rng.standard_normal((retained.size, DRAW_PAIR_COUNT))
    whitened = np.hstack([whitened, -whitened])
    whitened *= np.where(retained.is_yield, scale, nuisance_scale)[:, None]
    theta, _, _, means = transport_map.condition_yields(whitened[retained.nuisance_slice])
    yields = means + whitened[retained.yield_slice].T @ transport_map.yield_cholesky_factor.T
    points = np.hstack([theta, yields])
    if parameters.eliminated_count:
        changes = posterior.evaluate(points).standardized_expected
        changes = changes - transport_map.fit.compute_expected()
        noise = rng.standard_normal((DRAW_PAIR_COUNT, elimination.noise_size))
        deviations = scale * elimination.transform_noise(noise)
        points[:, parameters.eliminated_slice] += np.vstack([deviations, -deviations])
        points[:, parameters.eliminated_slice] -= elimination.compute_stat_vjp(
            elimination.apply_precision(changes)
        )
    return points


def _compute_gradient_change(
    transport_map: GaussianTransportMap, points: Array, bin_weights: Array | float
) -> Array:
    """Return the mean gradient over `points` minus that at the mean, for the sites and the prior.

    The sites of the measured bins are raised to the power `bin_weights`.
    """
    posterior, fit = transport_map.posterior, transport_map.fit
    points = np.vstack([fit.mean, points])
    evaluation, parameters = posterior.evaluate(points), posterior.parameters
    scores = fit.data_sites.linear - fit.data_sites.precision * evaluation.standardized_expected
    gradients = evaluation.transform_gradient(
        posterior.model.compute_vjp(
            evaluation.theta,
            evaluation.truth,
            evaluation.signal_factors,
            posterior.likelihood.unstandardize_gradient(scores * bin_weights),
        )
    )
    gradients[:, parameters.nuisance_slice] += posterior.compute_constraint_gradient(
        evaluation.theta
    )
    prior, sites = replace(posterior.prior, user_log_density=None), fit.bound_sites
    gradients[:, parameters.yield_slice] += (
        prior.compute_gradient(evaluation.yields) * prior.scale
        + sites.linear
        - sites.precision * points[:, parameters.yield_slice]
    )
    return gradients[1:].mean(0) - gradients[0]
