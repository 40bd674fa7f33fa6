"""Fit a Gaussian to the posterior by expectation propagation (EP), for many datasets at once.

EP (Minka, arXiv:1301.2294) replaces each non-Gaussian factor of the posterior by a Gaussian *site*.
Here these factors are the likelihood of each measured bin and the bounds of each yield parameter,
which include the factor ``y^(shape - 1)`` of a gamma prior.
A sweep updates all sites in parallel:

1. Linearize the model at the current estimate.
2. Multiply the prior by the sites, which gives the Gaussian approximation.
3. Divide each site out of its marginal, which gives the *cavity* distribution.
4. Match the moments of the cavity times the exact factor, which gives the new site.
5. Damp the update.

The statistics of the simulation that a structured model eliminates are integrated out in step 2, so
no matrix has a row for them. Such a model fits one dataset at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hepunfold.errors import FitError
from hepunfold.likelihood.distributions import Likelihood
from hepunfold.likelihood.elimination import Elimination, eliminate_statistics
from hepunfold.likelihood.log_posterior import LogPosterior
from hepunfold.likelihood.model import Model
from hepunfold.likelihood.parameters import ParameterSet
from hepunfold.likelihood.priors import Prior
from hepunfold.linalg import SUBNORMAL_GUARD, invert_lower_triangular
from hepunfold.sampling.gamma_normal import compute_gamma_normal_moments
from hepunfold.sampling.normal import compute_truncated_moments
from hepunfold.typing import Array

MAX_SWEEPS = 40  # an unconverged fit is still a valid proposal, as importance weights correct it
CONVERGENCE_TOLERANCE = 0.01  # change of the means and standard deviations, in standard deviations
DAMPING_FACTOR = 0.7  # the fraction of an update that is applied; full parallel updates oscillate
# A sweep of a structured model takes seconds. Its change is the largest of thousands, and its first
# sweeps apply the whole update of the linearization and of the sites with this many events.
STRUCTURED_TOLERANCE, UNDAMPED_SWEEP_COUNT, MIN_UNDAMPED_EVENTS = 0.05, 2, 30
# The fraction of a site that is divided out. The remainder keeps the cavity proper in directions
# that only this site constrains.
EP_POWER = 1 - 1e-4
MIN_SITE_PRECISION_FRACTION = 1e-12  # of the cavity's precision; a weaker bound site is dropped
DIAGONAL_JITTER = 1e-14  # relative; keeps the precision positive definite under rounding


class GaussianFactors(NamedTuple):
    """Factors ``exp(linear * s - precision * s^2 / 2)`` of scalars s along the last axis."""

    precision: Array
    linear: Array


class LinearizedModel(NamedTuple):
    """The model linearized at `theta`: ``expected = offset + jacobian @ x``, in standard units.

    x has the retained parameters. In an `EPFit`, `offset` includes the mean of the others.
    """

    theta: Array
    offset: Array
    jacobian: Array


@dataclass(frozen=True, eq=False)
class EPState:
    """The mean of the point x = (theta, y / prior.scale), and the sites.

    Attributes
    ----------
    data_sites
        One for each measured bin, on its expectation in standard units.
    bound_sites
        One for each yield parameter.
    """

    mean: Array
    data_sites: GaussianFactors
    bound_sites: GaussianFactors


@dataclass(frozen=True, eq=False)
class EPFit(EPState):
    """A Gaussian approximation of the point x.

    Attributes
    ----------
    cholesky_factor
        The lower Cholesky factor of the covariance of the retained parameters.
    final_change
        The largest change of a moment in the last sweep, in standard deviations.
    """

    parameters: ParameterSet
    cholesky_factor: Array
    linearized_model: LinearizedModel
    final_change: float

    def compute_expected(self) -> Array:
        """Return the linearized expectation at the mean, in standard units."""
        _, offset, jacobian = self.linearized_model
        return offset + jacobian @ self.parameters.select_retained(self.mean)

    def compute_moments_without_wide_prior(self) -> tuple[Array, Array]:
        """Return the mean and the standard deviation of each y / scale without its prior factor.

        That factor is the parameter's bounds times the wide prior ``exp(-y / scale)``.
        """
        rows = self.cholesky_factor[self.parameters.retained.yield_slice]
        means = self.mean[self.parameters.yield_slice]
        cavity = _compute_cavity(means, np.vecdot(rows, rows), self.bound_sites)
        return (cavity.linear + 1) / cavity.precision, cavity.precision**-0.5


def run_expectation_propagation(
    model: Model,
    likelihood: Likelihood,
    priors: Sequence[Prior],
    initial_states: Sequence[EPState] | None = None,
) -> list[EPFit]:
    """Fit one Gaussian for each prior. A user-defined term of a prior is ignored.

    The first axis of `likelihood` has one dataset for each prior, or a single one for all.
    `initial_states` are in the units of the `scale` of `priors`.
    """
    parameters, yield_slice = model.parameters, model.parameters.yield_slice
    scale = np.array([prior.scale for prior in priors])
    bounds = parameters.yield_bounds[:, None] / scale
    shapes = np.array([prior.shapes for prior in priors])
    prior_precision, yield_linear = _compute_prior_terms(priors, scale)
    background_coefficients = np.zeros((len(priors), model.bin_count))
    for index, prior in enumerate(priors):
        if prior.background_coefficients is not None:
            background_coefficients[index] = prior.background_coefficients

    theta, scaled_yields = np.zeros((len(priors), parameters.nuisance_count)), np.clip(1, *bounds)
    data_sites = GaussianFactors(*likelihood.compute_initial_sites())
    initial_precision = np.minimum(1, bounds[1] - bounds[0]) ** -2
    bound_sites = GaussianFactors(initial_precision, initial_precision * scaled_yields)
    if initial_states is not None:
        initial_means = np.array([state.mean for state in initial_states])
        theta = initial_means[:, parameters.nuisance_slice]
        scaled_yields = np.clip(initial_means[:, yield_slice], *bounds)
        sites = [(state.data_sites, state.bound_sites) for state in initial_states]
        data_sites, bound_sites = (
            GaussianFactors(*np.stack(kind, axis=1)) for kind in zip(*sites, strict=True)
        )
    previous_moments = np.full((2, len(priors), parameters.retained.size), np.inf)
    tolerance = STRUCTURED_TOLERANCE if model.is_structured else CONVERGENCE_TOLERANCE

    for sweep in range(MAX_SWEEPS):
        if sweep == 0 or parameters.nuisance_count:  # without theta, the model is linear
            linearized = _linearize_model(model, likelihood, theta, scaled_yields, scale)
            yield_scale = model.compute_yield_scale(model.compute_signal_factors(theta))
            nuisance_linear = np.zeros_like(theta)
            nuisance_linear += model.compute_background_vjp(theta, background_coefficients)
            prior_terms = prior_precision, np.hstack([nuisance_linear, yield_linear])
        if parameters.eliminated_count:
            posterior = LogPosterior(model, likelihood, priors[0])
            evaluation = posterior.evaluate(np.hstack([theta, scaled_yields]))
            elimination = eliminate_statistics(
                evaluation, linearized.jacobian, data_sites.precision
            )
            stat_changes = elimination.compute_stat_jvp(theta[:, parameters.eliminated_slice])
            offset = linearized.offset - stat_changes
        else:
            elimination = Elimination(linearized.jacobian, data_sites.precision)
            offset = linearized.offset
        mean, cholesky_factor = _multiply_factors(
            prior_terms, data_sites, bound_sites, elimination, offset, parameters
        )
        expected = offset + elimination.compute_jvp(mean)
        variance = np.vecdot(cholesky_factor, cholesky_factor)
        moments = np.array([parameters.select_retained(mean), np.sqrt(variance)])
        changes = np.abs((moments - previous_moments) / moments[1]).max((0, 2))
        if changes.max() < tolerance or sweep == MAX_SWEEPS - 1:
            break
        previous_moments = moments

        is_undamped = model.is_structured and sweep < UNDAMPED_SWEEP_COUNT
        fraction = 1 if is_undamped else DAMPING_FACTOR
        site_fractions = np.where(
            likelihood.observed < MIN_UNDAMPED_EVENTS, DAMPING_FACTOR, fraction
        )
        new_sites = _match_data_sites(
            data_sites, likelihood, elimination, expected, cholesky_factor
        )
        data_sites = GaussianFactors(
            *(
                _damp_update(*pair, site_fractions)
                for pair in zip(data_sites, new_sites, strict=True)
            )
        )
        bound_sites = _update_bound_sites(
            bound_sites,
            bounds * yield_scale,
            shapes,
            mean[:, yield_slice],
            variance[:, parameters.retained.yield_slice],
        )
        theta = _damp_update(theta, mean[:, parameters.nuisance_slice], fraction)
        scaled_yields = _damp_update(
            scaled_yields, np.clip(mean[:, yield_slice], *bounds), fraction
        )

    if parameters.eliminated_count:
        offset += elimination.compute_stat_jvp(mean[:, parameters.eliminated_slice])
        linearized = linearized._replace(offset=offset)
    data_site_arrays = [np.broadcast_to(array, linearized.offset.shape) for array in data_sites]
    return [
        EPFit(
            mean[index],
            GaussianFactors(*(array[index] for array in data_site_arrays)),
            GaussianFactors(*(array[index] for array in bound_sites)),
            parameters,
            cholesky_factor[index],
            LinearizedModel(*(array[index] for array in linearized)),
            float(changes[index]),
        )
        for index in range(len(priors))
    ]


def _compute_prior_terms(priors: Sequence[Prior], scale: Array) -> tuple[Array | float, Array]:
    """Return the priors' precision matrices and linear coefficients of y / scale."""
    yield_linear = np.array([prior.linear_coefficients for prior in priors]) * scale
    scaled_precision: Array | float = 0.0
    if priors[0].whitening is not None:
        precision = np.array([prior.precision for prior in priors])
        yield_linear += np.matvec(precision, np.array([prior.mean for prior in priors])) * scale
        scaled_precision = precision * scale[:, None, :] * scale[:, :, None]
    return scaled_precision, yield_linear


def _linearize_model(
    model: Model, likelihood: Likelihood, theta: Array, scaled_yields: Array, scale: Array
) -> LinearizedModel:
    expected, jacobian, _ = model.linearize(theta, scaled_yields * scale)
    jacobian[..., model.parameters.retained.yield_slice] *= scale[:, None, :]
    jacobian = likelihood.standardize_jacobian(jacobian, overwrite=True)
    point = model.parameters.select_retained(np.hstack([theta, scaled_yields]))
    offset = likelihood.standardize(expected) - np.matvec(jacobian, point)
    return LinearizedModel(theta, offset, jacobian)


def _multiply_factors(
    prior_terms: tuple[Array | float, Array],
    data_sites: GaussianFactors,
    bound_sites: GaussianFactors,
    elimination: Elimination,
    offset: Array,
    parameters: ParameterSet,
) -> tuple[Array, Array]:
    """Return the mean and the covariance's Cholesky factor of the prior times all sites."""
    prior_precision, prior_linear = prior_terms
    retained = parameters.retained
    yield_slice, diagonal = retained.yield_slice, np.arange(retained.size)

    precision = elimination.compute_information().reshape(-1, retained.size, retained.size)
    precision_diagonal = precision[:, diagonal, diagonal] + retained.constraint_precisions
    precision_diagonal[:, yield_slice] += bound_sites.precision
    precision[:, diagonal, diagonal] = precision_diagonal * (1 + DIAGONAL_JITTER)
    precision[:, yield_slice, yield_slice] += prior_precision

    linear = elimination.compute_vjp(data_sites.linear - data_sites.precision * offset)
    linear += prior_linear
    linear[:, parameters.yield_slice] += bound_sites.linear

    factor = _factorize_inverse(precision)
    mean = elimination.solve(linear, lambda rows: np.matvec(factor, np.vecmat(rows, factor)))
    return mean, factor


def _factorize_inverse(precision: Array) -> Array:
    """Return the lower Cholesky factors of the inverses of `precision`, [dataset, row, column].

    Factorizing in reversed order gives them by one triangular inversion.
    """
    try:
        reversed_factors = np.linalg.cholesky(precision[:, ::-1, ::-1] + SUBNORMAL_GUARD)
    except np.linalg.LinAlgError:
        raise FitError(
            "The precision matrix of the posterior is singular in double precision. Check the "
            "errors of the data, and merge degenerate bins."
        ) from None
    return np.array([invert_lower_triangular(factor).T[::-1, ::-1] for factor in reversed_factors])


def _compute_cavity(mean: Array, variance: Array, sites: GaussianFactors) -> GaussianFactors:
    """Divide each site out of the marginal with this `mean` and `variance`."""
    precision = np.maximum(1 / variance - EP_POWER * sites.precision, (1 - EP_POWER) / variance)
    linear = precision * mean + EP_POWER * (sites.precision * mean - sites.linear)
    return GaussianFactors(precision, linear)


def _match_data_sites(
    sites: GaussianFactors,
    likelihood: Likelihood,
    elimination: Elimination,
    expected_mean: Array,
    cholesky_factor: Array,
) -> GaussianFactors:
    """Match the moments of each measured bin's cavity times its likelihood."""
    # An elimination of statistics has no axis of datasets.
    factor_shape = elimination.jacobian.shape[:-2] + cholesky_factor.shape[-2:]
    variance = elimination.compute_expected_variances(cholesky_factor.reshape(factor_shape).mT)
    # No parameter changes a control bin with a fixed background, so its site is arbitrary.
    cavity = _compute_cavity(expected_mean, np.where(variance > 0, variance, 1), sites)
    return GaussianFactors(*likelihood.compute_sites(cavity.precision, cavity.linear))


def _update_bound_sites(
    sites: GaussianFactors, bounds: Array, shapes: Array, mean: Array, variance: Array
) -> GaussianFactors:
    """Match the moments of each yield's cavity, within its `bounds` or times ``y^(shape - 1)``."""
    cavity = _compute_cavity(mean, variance, sites)
    cavity_mean, cavity_std = cavity.linear / cavity.precision, cavity.precision**-0.5
    tilted_mean, tilted_variance = compute_truncated_moments(*(bounds - cavity_mean) / cavity_std)
    if (is_singular := shapes < 1).any():
        significances = (cavity_mean / cavity_std)[is_singular]
        gamma_mean, gamma_variance = compute_gamma_normal_moments(
            shapes[is_singular], significances
        )
        tilted_mean[is_singular] = gamma_mean - significances
        # The factor is not log-concave. A site of negative precision could make the fit improper.
        tilted_variance[is_singular] = np.minimum(gamma_variance, 1)
    precision = cavity.precision * (1 / tilted_variance - 1)
    linear = precision * cavity_mean + tilted_mean / (tilted_variance * cavity_std)
    # Damping never removes the site of a distant bound, whose remainder would bias the errors.
    is_active = is_singular | (precision > MIN_SITE_PRECISION_FRACTION * cavity.precision)
    return GaussianFactors(
        _damp_update(sites.precision, precision) * is_active,
        _damp_update(sites.linear, linear) * is_active,
    )


def _damp_update(
    previous: Array, updated: Array, fraction: Array | float = DAMPING_FACTOR
) -> Array:
    return previous + fraction * (updated - previous)
