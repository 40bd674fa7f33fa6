"""Correct draws of the transport map by Metropolis-within-Gibbs sweeps, in place of weights.

Each bin with few events adds a little to the variance of the log weights, about ``0.2 / events``.
With hundreds of such bins no draw has a usable weight, although the error of the map in any one bin
stays that of a small problem. A few sweeps over the yields with few events remove most of that
error. Each draw starts its own chain, so the results are independent. The systematics keep the
values that the map gave them, and eliminated statistics are drawn anew every second sweep.

A yield changes only the measured bins of its column of the response, so a sweep costs the filled
cells of these columns, and its acceptance rate does not depend on the number of bins. The proposal
is the conditional density of the yield, with a widened Gaussian in place of the likelihood.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from hepunfold.errors import warn
from hepunfold.likelihood.distributions import MIN_POISSON_MEAN, ScaledPoissonLikelihood
from hepunfold.linalg import to_dense
from hepunfold.matrices import multiply_vectors
from hepunfold.sampling.chunks import split_count, transform_in_threads
from hepunfold.sampling.expectation_propagation import GaussianFactors
from hepunfold.sampling.gamma_normal import map_to_gamma_normal
from hepunfold.sampling.normal import map_to_truncated_normal
from hepunfold.sampling.sample import PosteriorSample
from hepunfold.sampling.transport import GaussianTransportMap, ProposalDraws, TransportMap
from hepunfold.typing import Array, IndexArray

# Further above 0, given the other yields, the widths of the map are within about 2%.
MAX_MOVED_SIGMAS = 4
MIN_CELL_FRACTION = 1e-4  # of its column; smaller cells would make a sweep slow and change nothing
# A sweep reduces an error by about the inverse of the variance inflation of the yield, which is its
# variance over that with all other yields fixed.
SWEEPS_PER_INFLATION, MIN_SWEEP_COUNT, MAX_SWEEP_COUNT = 1.5, 3, 12
PROPOSAL_PRECISION_FACTOR = 0.6  # the wider proposal covers the upper tail of a Poisson likelihood
# Empty bins have no curvature. This much, relative to the squared slope, leaves an exponential.
MIN_RELATIVE_PRECISION = 0.01
CHUNK_SIZE = 1000  # draws; amortizes the Python overhead of each Metropolis step
PILOT_PAIR_COUNT, PILOT_SEED = 500, 0
MAX_NUISANCE_WIDTH_ERROR = 0.02  # beyond the noise; the tolerance of a posterior's width is 7%
NOISE_SIGMAS = 3.5  # rarely exceeded by the largest of thousands of systematics


class _Column(NamedTuple):
    """One yield t and its measured bins, whose counts are in effective events."""

    yield_index: int
    rows: IndexArray
    response: Array
    observed: Array
    sites: GaussianFactors
    reference: float  # the value of t at which the proposal has the slope of the sites


@dataclass(frozen=True, eq=False)
class LocalMoves:
    """Draws from `transport_map`, and applies a Markov kernel that leaves the posterior invariant.

    Attributes
    ----------
    columns
        Those of the yields that the sweeps move.
    variance_inflation
        The largest one of a yield that is moved or near a bound.
    """

    transport_map: GaussianTransportMap
    columns: list[_Column]
    variance_inflation: float

    @classmethod
    def from_map(cls, transport_map: TransportMap) -> Self | None:
        """Select the yields to move, or return None unless the model is structured.

        Also returns None unless the prior is a product over the yields.
        """
        posterior = transport_map.dominant_component.posterior
        if not posterior.model.is_structured:
            return None
        if not isinstance(transport_map, GaussianTransportMap) or posterior.prior.user_log_density:
            return None
        fit, likelihood, scale = transport_map.fit, posterior.likelihood, posterior.prior.scale
        jacobian = fit.linearized_model.jacobian[:, posterior.parameters.retained.yield_slice]
        precisions = fit.data_sites.precision, transport_map.elimination.precision_diagonal
        information, marginal_information = np.array(precisions) @ jacobian**2
        means = fit.mean[posterior.parameters.yield_slice]
        is_moved = means**2 * marginal_information < MAX_MOVED_SIGMAS**2
        is_moved &= isinstance(likelihood, ScaledPoissonLikelihood)

        factor = transport_map.yield_cholesky_factor
        inflations = np.vecdot(factor, factor) * (information + fit.bound_sites.precision)
        is_bounded = transport_map.bound_distances.min(0) < MAX_MOVED_SIGMAS

        indices, columns = np.flatnonzero(is_moved), []
        responses = to_dense(posterior.model.response[:, indices]).T / likelihood.event_weights
        for index, response in zip(indices.tolist(), responses, strict=True):
            rows = np.flatnonzero(np.abs(response) > MIN_CELL_FRACTION * np.abs(response).sum())
            sites = GaussianFactors(*(array[rows] for array in fit.data_sites))
            observed, reference = likelihood.observed[rows], means[index] * scale[index]
            columns.append(_Column(index, rows, response[rows], observed, sites, reference))
        return cls(transport_map, columns, inflations[is_moved | is_bounded].max(initial=1))

    @property
    def is_mixing(self) -> bool:
        """True if `MAX_SWEEP_COUNT` sweeps remove most of the error of the map."""
        return SWEEPS_PER_INFLATION * self.variance_inflation <= MAX_SWEEP_COUNT

    @cached_property
    def nuisance_width_error(self) -> float:
        """The largest significant relative error of the width that the draws give a systematic.

        It is the regression of the even part of the log weights on the squared systematic. With the
        yields on the ridge, the bins with few events add no noise to it.
        """
        transport_map, rng = self.transport_map, np.random.default_rng(PILOT_SEED)
        if not transport_map.posterior.parameters.systematic_names:
            return 0.0
        latent = rng.standard_normal((transport_map.latent_size, PILOT_PAIR_COUNT))
        latent = np.hstack([latent, -latent])
        draws = transport_map.transform_on_ridge(latent)
        log_weights = draws.log_weights - transport_map.compute_nuisance_log_weights(latent)
        even_parts = log_weights.reshape(2, -1).mean(0)
        if not np.isfinite(even_parts).all():
            return np.inf
        squares = np.subtract(*np.split(draws.systematics, 2)) ** 2
        terms = (even_parts - even_parts.mean())[:, None] * (squares / squares.mean(0) - 1) / 2
        noise = NOISE_SIGMAS * terms.std(0) / np.sqrt(PILOT_PAIR_COUNT)
        return float(np.max(np.abs(terms.mean(0)) - noise, initial=0))

    @property
    def is_accurate(self) -> bool:
        """True if the sweeps mix, and the systematics need no correction. It takes a pilot."""
        return self.is_mixing and self.nuisance_width_error < MAX_NUISANCE_WIDTH_ERROR

    def warn_unless_accurate(self) -> None:
        """Warn that the draws may keep the error of the map."""
        if self.is_accurate:
            return
        if self.is_mixing:
            cause = (
                "the posterior of a systematic is not Gaussian (its width is off by at least "
                f"{self.nuisance_width_error:.0%}). Symmetrize the most asymmetric systematics"
            )
        else:
            cause = (
                "truth bins near a bound are strongly correlated (variance inflation "
                f"{self.variance_inflation:.3g}, limit {MAX_SWEEP_COUNT / SWEEPS_PER_INFLATION:g})."
                " Merge these bins"
            )
        warn(
            "The posterior is approximate, and may be off by a fraction of its errors: the problem "
            f"is too large for the exact samplers, and {cause}."
        )

    def generate_chunks(
        self, draw_count: int, rng: np.random.Generator
    ) -> Iterator[PosteriorSample]:
        """Yield `draw_count` independent draws in all."""
        sizes = split_count(draw_count, CHUNK_SIZE)
        return transform_in_threads(
            self.transport_map, self._transform, sizes, rng, is_thread_safe=True
        )

    def _transform(self, latent: Array, rng: np.random.Generator) -> PosteriorSample:
        """Return a draw for each column of `latent`. Only the systematics can have weights."""
        transport_map = self.transport_map
        model, draws = transport_map.posterior.model, transport_map.generate_draws(latent)
        sweep_count = math.ceil(SWEEPS_PER_INFLATION * self.variance_inflation)
        sweep_count = min(max(sweep_count, MIN_SWEEP_COUNT), MAX_SWEEP_COUNT)
        for sweep in range(sweep_count if self.columns else 0):
            if sweep % 2 and model.parameters.eliminated_count:
                transport_map.draw_statistics(draws, rng.standard_normal(len(draws.theta)))
            self._run_sweep(draws, rng)
        systematics = draws.theta[:, model.parameters.systematic_slice].copy()
        log_weights = transport_map.compute_nuisance_log_weights(latent)
        return PosteriorSample(draws.truth, systematics, log_weights, draws.ancestors)

    def _run_sweep(self, draws: ProposalDraws, rng: np.random.Generator) -> None:
        """Take one Metropolis step in each moved yield of `draws`, in place."""
        posterior = self.transport_map.posterior
        factors = posterior.model.compute_total_factors(draws.theta, draws.signal_factors)
        expected = multiply_vectors(posterior.model.response, draws.truth) * factors
        expected += posterior.model.compute_background(draws.theta)
        arrays = draws.truth, posterior.likelihood.standardize(expected), factors, draws.yield_scale
        state = [np.ascontiguousarray(array.T) for array in arrays]
        for column in self.columns:
            self._move_yield(column, state, rng)
        draws.truth[:] = state[0].T

    def _move_yield(self, column: _Column, state: list[Array], rng: np.random.Generator) -> None:
        """Take one Metropolis step, which updates the first two arrays of `state` in place.

        They are t, the standardized counts, the factors on the signal and g, with a column for
        each draw.
        """
        truth, means, factors, yield_scale = state
        posterior, k, sites = self.transport_map.posterior, column.yield_index, column.sites
        slopes, old_means = column.response[:, None] * factors[column.rows], means[column.rows]
        prior_slope = posterior.prior.linear_coefficients[k] * yield_scale[k]
        linear_slope = prior_slope - slopes.sum(0)

        site_precision = sites.precision @ slopes**2
        gradient = prior_slope + sites.linear @ slopes - sites.precision @ (slopes * old_means)
        gradient -= site_precision * (column.reference - truth[k])
        precision = PROPOSAL_PRECISION_FACTOR * site_precision
        precision += MIN_RELATIVE_PRECISION * linear_slope**2
        center, bounds = column.reference + gradient / precision, posterior.parameters.yield_bounds
        proposed = _draw_proposal(
            center, precision**-0.5, posterior.prior.shapes[k], bounds[:, k], rng
        )

        steps = proposed - truth[k]
        changes = slopes * steps
        ratios = np.maximum(old_means + changes, MIN_POISSON_MEAN)
        ratios /= np.maximum(old_means, MIN_POISSON_MEAN)
        log_ratio = column.observed @ np.log(ratios) + linear_slope * steps
        log_ratio += precision * steps * ((proposed + truth[k]) / 2 - center)
        is_accepted = log_ratio > -rng.standard_exponential(steps.size)
        is_accepted &= proposed <= bounds[1, k]
        truth[k] = np.where(is_accepted, proposed, truth[k])
        means[column.rows] = old_means + changes * is_accepted


def _draw_proposal(
    center: Array, std: Array, shape: float, bounds: Array, rng: np.random.Generator
) -> Array:
    """Draw from a normal within `bounds`, or from a normal times ``t^(shape - 1)``."""
    noise = rng.standard_normal(center.size)
    if shape < 1:
        return std * map_to_gamma_normal(noise, shape, center / std)[0]
    lower, upper = (bounds[:, None] - center) / std
    values, _ = map_to_truncated_normal(noise, lower, upper if np.isfinite(bounds[1]) else None)
    return np.clip(center + std * values, *bounds)
