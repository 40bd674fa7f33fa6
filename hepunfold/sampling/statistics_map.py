"""The part of the transport map that draws the eliminated statistics of the simulation.

They come last, given the other nuisance parameters and the yields. Their conditional posterior is
nearly Gaussian, with its mean at one step of Fisher scoring, which the sparse elimination gives at
a cost that is linear in the measured bins. The deviations from that mean do not depend on the other
parameters, so they are drawn once, and one latent variable selects among them. The mean weight over
the deviations then estimates the likelihood with the statistics integrated out.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hepunfold.likelihood.distributions import Likelihood, ScaledPoissonLikelihood
from hepunfold.likelihood.elimination import Elimination, eliminate_statistics
from hepunfold.likelihood.log_posterior import ModelEvaluation
from hepunfold.sampling.normal import LOG_SQRT_TWO_PI, map_to_categories
from hepunfold.typing import Array

# With twice this many deviations, the error of the integral is 4% of the spread of their weights.
DEVIATION_PAIR_COUNT = 256
DEVIATION_SEED = 0  # the map must be a fixed function of its latent variables
MIN_EXPECTED_COUNT = 1e-3  # keeps the Fisher information of an empty bin finite


@dataclass(frozen=True, eq=False)
class StatisticsMap:
    """Maps one standard normal variable to the eliminated parameters. Counts are standardized.

    Attributes
    ----------
    elimination
        With the Fisher information at `reference_counts` as the precision.
    mean
        The conditional mean of the parameters at `reference_counts`.
    curvatures
        A change of a bin's count by d changes its information relatively by ``2 curvatures d``.
    deviations, log_densities
        Draws about the mean, [draw, eliminated parameter], and their log density.
    """

    elimination: Elimination
    reference_counts: Array
    mean: Array
    curvatures: Array
    deviations: Array
    log_densities: Array

    @classmethod
    def from_center(cls, center: ModelEvaluation, jacobian: Array) -> Self:
        """Expand about the one point of `center`, where the model has this `jacobian`."""
        posterior, (theta,), (counts,) = (
            center.posterior,
            center.theta,
            center.standardized_expected,
        )
        likelihood, eliminated = posterior.likelihood, posterior.parameters.eliminated_slice
        variances = _compute_variances(likelihood, counts)
        elimination = eliminate_statistics(center, jacobian, 1 / variances)
        prior_mean = (theta + posterior.compute_constraint_gradient(theta))[eliminated]
        residuals = likelihood.observed - counts
        residuals += elimination.compute_stat_jvp(theta[eliminated] - prior_mean)
        mean = prior_mean + elimination.compute_stat_vjp(elimination.apply_precision(residuals))
        stat_fractions = 1 - elimination.precision_diagonal * variances
        curvatures = stat_fractions / np.maximum(counts, MIN_EXPECTED_COUNT) / 2

        rng = np.random.default_rng(DEVIATION_SEED)
        noise = rng.standard_normal((DEVIATION_PAIR_COUNT, elimination.noise_size))
        deviations = elimination.transform_noise(noise)
        chi2 = np.vecdot(deviations, deviations)
        chi2 += elimination.compute_stat_jvp(deviations) ** 2 @ elimination.precision
        log_densities = (elimination.log_determinant - chi2) / 2 - mean.size * LOG_SQRT_TWO_PI
        deviations, log_densities = np.vstack([deviations, -deviations]), np.tile(log_densities, 2)
        return cls(elimination, counts, mean, curvatures, deviations, log_densities)

    def compute_mean(self, counts: Array) -> Array:
        """Return the conditional mean, given the `counts` with the statistics of the center."""
        changes = counts - self.reference_counts
        # The statistics are factors. The information at the midpoint makes the step nearly the
        # logarithm of the ratio of the counts, where the statistics dominate.
        changes /= np.maximum(1 + self.curvatures * changes, 0.5)
        elimination = self.elimination
        return self.mean - elimination.compute_stat_vjp(elimination.apply_precision(changes))

    def transform(self, latent: Array, counts: Array) -> tuple[Array, Array]:
        """Return the parameters, [draw, eliminated parameter], and their log density."""
        count = len(self.deviations)
        indices = map_to_categories(latent, np.full(count, 1 / count))
        return self.compute_mean(counts) + self.deviations[indices], self.log_densities[indices]


def _compute_variances(likelihood: Likelihood, counts: Array) -> Array:
    if isinstance(likelihood, ScaledPoissonLikelihood):
        return np.maximum(counts, MIN_EXPECTED_COUNT)
    return np.ones_like(counts)
