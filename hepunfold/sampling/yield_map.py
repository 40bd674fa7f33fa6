"""The part of the transport map that draws the yields one by one, given the nuisance parameters.

The standard normal noise of each yield passes through these steps:

1. A normalizing flow, if there is one, which allows for the bounds of the later yields.
2. A skew, for the tails of the Poisson likelihood.
3. The quantile function of its conditional normal truncated to its bounds, as in the
   Geweke-Hajivassiliou-Keane (GHK) simulator. Under a gamma prior with a shape below 1, the normal
   is multiplied by ``y^(shape - 1)``, and `poisson_correction` replaces the skew.

The variance of the log weights grows with the number of yields near a bound, so the efficiency of
importance sampling falls exponentially. The draws can therefore be resampled between two yields,
which makes the loop a particle filter whose cost is polynomial. Its target after yield k is the
Gaussian approximation with the exact bounds of the yields up to k in place of their sites; the
other sites stand for the later yields (Lindsten, Helske and Vihola, NeurIPS 2018).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from hepunfold.sampling.expectation_propagation import EP_POWER, GaussianFactors
from hepunfold.sampling.gamma_normal import map_to_gamma_normal
from hepunfold.sampling.normal import (
    apply_skew,
    compute_normal_log_density,
    map_to_truncated_normal,
)
from hepunfold.sampling.poisson_correction import apply_correction
from hepunfold.sampling.weights import ParticleResampler
from hepunfold.typing import Array, BoolArray

TRUNCATION_THRESHOLD_SIGMAS = 5.0  # a more distant bound removes less than 3e-7 of a normal
MAX_SELECTED_FRACTION = 0.8  # selecting more of the draws costs more than truncating them all
# A flow anticipates the next bounds, but the running weights do not, so each resampling undoes its
# gain in the last few yields. This many yields between two resamplings keep that loss small.
FLOW_RESAMPLING_INTERVAL = 64
BLOCK_SIZE = 16  # yields whose conditional means share one matrix product


class BinFlow(Protocol):
    """A normalizing flow that is conditioned on one Gaussian approximation.

    It keeps no state between two yields, so the draws can be resampled there.
    """

    @property
    def is_active(self) -> BoolArray:
        """The mask of the yields that the flow transforms."""

    def transform_bin(
        self, index: int, noise: Array, whitened: Array, conditional_mean: Array
    ) -> tuple[Array, Array]:
        """Map the `noise` of yield `index`, and return the values and their log derivatives.

        The rows of `whitened`, [yield, draw], hold the final z of the yields before `index`.
        `conditional_mean` is the mean of y / scale given theta, [draw, yield].
        """


class YieldDraws(NamedTuple):
    """Draws of y / scale, [draw, yield], their z, [yield, draw], and the log density of z."""

    values: Array
    whitened: Array
    log_proposal: Array


@dataclass(frozen=True, eq=False)
class ConditionalCavities:
    """The conditional normal of each yield given the preceding ones, without its bound site."""

    cholesky_factor: Array
    sites: GaussianFactors

    @cached_property
    def site_precision_fraction(self) -> Array:
        """The fraction of each yield's conditional precision that is due to its bound site."""
        return np.minimum(self.sites.precision * np.diag(self.cholesky_factor) ** 2, 1)

    @cached_property
    def stds(self) -> Array:
        """The width of each cavity, in units of z."""
        return 1 / np.sqrt(1 - EP_POWER * self.site_precision_fraction)

    def compute_mean(self, index: int, conditional_mean: Array) -> Array:
        """Return the z at which the cavity of yield `index` peaks."""
        site_gradient = self.sites.linear[index] - self.sites.precision[index] * conditional_mean
        std = self.cholesky_factor[index, index]
        return site_gradient * (-EP_POWER * std * self.stds[index] ** 2)

    def compute_log_integral(
        self, index: int, conditional_mean: Array, cavity_mean: Array
    ) -> Array:
        """Return the log integral of the conditional normal over the site, up to a constant."""
        linear, precision = (
            EP_POWER * self.sites.linear[index],
            EP_POWER * self.sites.precision[index],
        )
        log_site = conditional_mean * (linear - precision / 2 * conditional_mean)
        return cavity_mean**2 * (0.5 / self.stds[index] ** 2) - log_site


@dataclass(frozen=True, eq=False)
class YieldMap:
    """Maps noise to ``y / scale = conditional_mean + L z``, within the bounds.

    Attributes
    ----------
    bounds
        Of t / scale, [lower or upper, yield].
    is_truncated
        The mask of the yields whose bounds are applied.
    poisson_corrections
        The table of `apply_correction` for yields with a shape below 1, by index.
    """

    cavities: ConditionalCavities
    bounds: Array
    is_truncated: BoolArray
    skew: Array
    shapes: Array
    poisson_corrections: dict[int, Array]

    def transform(
        self,
        noise: Array,
        conditional_mean: Array,
        yield_scale: Array,
        flow: BinFlow | None = None,
        resampler: ParticleResampler | None = None,
    ) -> YieldDraws:
        """Map `noise`, [yield, draw].

        `conditional_mean` and `yield_scale`, which is g(theta), are [draw, yield], and have a
        single row if all draws share it. With a `resampler`, each returned draw has the theta of
        its index in `resampler.ancestors`, and its log density includes the resampling.
        """
        factor, draw_count = self.cavities.cholesky_factor, noise.shape[1]
        has_flow = np.zeros(len(noise), bool) if flow is None else flow.is_active
        # Each row is transformed in place, and keeps its own log derivatives, as resampling must
        # reorder only the rows that are complete.
        whitened, row_log_derivatives = apply_skew(noise, self.skew * ~has_flow)
        log_proposal, summed_count = np.zeros(draw_count), 0

        def sum_log_densities(stop: int) -> Array:
            rows = slice(summed_count, stop)
            return compute_normal_log_density(noise[rows]) - row_log_derivatives[rows].sum(0)

        singular_yields: dict[int, Array] = {}
        spare: Array | None = None

        interval = 1 if flow is None else FLOW_RESAMPLING_INTERVAL
        indices = np.flatnonzero(self.is_truncated | has_flow)
        for block_start in range(0, indices.size, BLOCK_SIZE):
            block = indices[block_start : block_start + BLOCK_SIZE].tolist()
            start = block[0]
            block_means = factor[block, :start] @ whitened[:start]
            block_means += conditional_mean.T[block]
            for position, k in enumerate(block):
                if flow is not None and has_flow[k]:
                    means = np.broadcast_to(conditional_mean, noise.T.shape)
                    latent, log_derivatives = flow.transform_bin(k, noise[k], whitened, means)
                    skewed, skew_log_derivatives = apply_skew(latent[None], self.skew[k, None])
                    whitened[k] = skewed[0]
                    row_log_derivatives[k] += log_derivatives + skew_log_derivatives[0]
                    if resampler is not None:
                        resampler.reweight(log_derivatives + (noise[k] ** 2 - latent**2) / 2)
                if self.is_truncated[k]:
                    mean = block_means[position] + factor[k, start:k] @ whitened[start:k]
                    whitened[k], values, log_derivatives = self._apply_bounds(
                        k, whitened[k], mean, yield_scale[:, k], resampler
                    )
                    row_log_derivatives[k] += log_derivatives
                    if values is not None:
                        singular_yields[k] = values

                is_due = k + 1 - summed_count >= interval and indices[-1] - k >= interval / 2
                if resampler is None or not is_due or not resampler.is_degenerate():
                    continue
                log_proposal += sum_log_densities(k + 1)
                parents, log_multiplicities = resampler.resample()
                log_proposal, summed_count = log_proposal[parents] + log_multiplicities, k + 1
                # Two arrays alternate, which saves a copy. Their later rows are still equal.
                spare = whitened.copy() if spare is None else spare
                whitened[: k + 1].take(parents, axis=1, out=spare[: k + 1], mode="clip")
                whitened, spare = spare, whitened
                block_means[position:] = block_means[position:].take(parents, axis=1)
                singular_yields = {j: values[parents] for j, values in singular_yields.items()}
                conditional_mean, yield_scale = (
                    array[parents] if len(array) > 1 else array
                    for array in (conditional_mean, yield_scale)
                )

        yields = whitened.T @ factor.T
        yields += conditional_mean
        # These values can be far smaller than the rounding error of the product.
        for index, values in singular_yields.items():
            yields[:, index] = values
        return YieldDraws(yields, whitened, log_proposal + sum_log_densities(len(noise)))

    def _apply_bounds(
        self,
        index: int,
        latent: Array,
        mean: Array,
        yield_scale: Array,
        resampler: ParticleResampler | None,
    ) -> tuple[Array, Array | None, Array]:
        """Map `latent` to the cavity times the exact bounds or gamma factor of yield `index`.

        `mean` is the conditional mean of y / scale. Returns z, y / scale if the shape is below 1,
        and ``ln(dz / dlatent)``.
        """
        cavities, shape, (lower, upper) = self.cavities, self.shapes[index], self.bounds[:, index]
        cavity_std, cavity_mean = cavities.stds[index], cavities.compute_mean(index, mean)
        width = cavities.cholesky_factor[index, index] * cavity_std  # in units of y / scale
        lower_limit = (lower * yield_scale - mean) / width - cavity_mean / cavity_std
        values, log_correction = None, np.log(cavity_std)
        # The skew and the Poisson correction are left out of `log_mass` and the running weights,
        # as they cancel against the likelihood in the final weights.
        if shape < 1:
            if index in self.poisson_corrections:
                latent, log_slopes = apply_correction(latent, self.poisson_corrections[index])
                log_correction += log_slopes
            distances, log_derivatives = map_to_gamma_normal(latent, shape, -lower_limit)
            standardized, values = lower_limit + distances, width * distances
            if resampler is not None:
                log_mass = log_derivatives + (latent**2 - standardized**2) / 2
                log_mass += (shape - 1) * np.log(distances)
        else:
            upper_limit = None
            if np.isfinite(upper):
                upper_limit = lower_limit + (upper - lower) * yield_scale / width
            standardized, log_mass = _truncate_normal(latent, lower_limit, upper_limit)
            log_derivatives = log_mass + (standardized - latent) * (standardized + latent) / 2

        if resampler is not None:
            resampler.reweight(log_mass + cavities.compute_log_integral(index, mean, cavity_mean))
        return cavity_mean + cavity_std * standardized, values, log_derivatives + log_correction


def _truncate_normal(values: Array, lower: Array, upper: Array | None) -> tuple[Array, Array]:
    """Call `map_to_truncated_normal` only for the `values` that a bound affects."""
    bound_distances = -lower if upper is None else np.minimum(-lower, upper)
    is_affected = bound_distances - np.abs(values) < TRUNCATION_THRESHOLD_SIGMAS
    if np.count_nonzero(is_affected) > MAX_SELECTED_FRACTION * values.size:
        return map_to_truncated_normal(values, lower, upper)
    affected = np.flatnonzero(is_affected)
    truncated, log_mass = values.copy(), np.zeros(values.size)
    truncated[affected], log_mass[affected] = map_to_truncated_normal(
        values[affected], lower[affected], None if upper is None else upper[affected]
    )
    return truncated, log_mass
