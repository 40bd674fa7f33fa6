"""Add the uncertainties that were not fitted to a posterior, which makes it a cut posterior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hepunfold.likelihood.gaussian_approximation import GaussianApproximation
from hepunfold.likelihood.parameter_shifts import ParameterShifts
from hepunfold.likelihood.parameters import NOT_FITTED, ParameterSet
from hepunfold.linalg import (
    compute_matrix_power,
    invert_lower_triangular,
    safe_divide,
    split_covariance,
)
from hepunfold.sampling.sample import PosteriorSample
from hepunfold.typing import Array

# Without its bounds, a bin has the width of the prior's scale, or this many times its error with
# all other bins fixed. The latter damps the shift of a weak bin by only 1%.
MIN_UNBOUNDED_WIDTH_SIGMAS = 10
MIN_UNBOUNDED_PRECISION = 1e-6  # in units of the prior's scale, for a bin without information
# Each sweep removes most of what remains beyond the bounds, and the rest is clipped.
MAX_PROJECTION_SWEEPS = 10
PROJECTION_BLOCK_SIZE = 128  # columns; amortizes one pass over all samples
DENSITY_NODE_PAIRS = 8  # a single node is exact for a Gaussian; the others sample its bounds
DENSITY_SEED = 0  # the density must be a fixed function


def remove_bounds(approximation: GaussianApproximation) -> GaussianApproximation:
    """Return `approximation` without the precision that the bounds add, to propagate shifts with.

    A bin that the data press against a bound responds to no small shift, but does to a large one.
    """
    posterior, elimination = (
        approximation.center.posterior,
        approximation.inverse_hessian.elimination,
    )
    parameters, prior = posterior.parameters.retained, posterior.prior
    precision = elimination.compute_information()
    widened = np.clip(
        np.diag(precision) / MIN_UNBOUNDED_WIDTH_SIGMAS**2, MIN_UNBOUNDED_PRECISION, 1
    )
    precision += np.diag(np.where(parameters.is_yield, widened, parameters.constraint_precisions))
    yield_slice = parameters.yield_slice
    precision[yield_slice, yield_slice] += prior.precision * np.outer(prior.scale, prior.scale)
    factor = invert_lower_triangular(np.linalg.cholesky(precision))
    return replace(approximation, covariance_factor=factor, elimination=elimination)


def shift_sample(
    sample: PosteriorSample,
    shifts: ParameterShifts,
    approximation: GaussianApproximation,
    rng: np.random.Generator,
) -> tuple[PosteriorSample, Array]:
    """Add an independent draw of `shifts` to each draw of `sample`, and keep it in its bounds.

    Also return the normal numbers z of `shifts`, as [draw, row of its factor].
    """
    parameters = approximation.center.posterior.parameters
    yield_slice, retained_yields = parameters.yield_slice, parameters.retained.yield_slice
    normals = rng.standard_normal((len(sample), len(shifts.factor)))
    normals -= normals.mean(0)  # adds no noise to the mean
    normals /= np.sqrt(np.einsum("ij,ij->j", normals, normals) / (len(sample) - 1))
    truth = _project_into_bounds(
        sample.truth + normals @ shifts.factor[:, yield_slice],
        parameters.yield_bounds,
        approximation.cov[retained_yields, retained_yields],
    )
    systematics = sample.systematics + normals @ shifts.factor[:, : sample.systematics.shape[1]]
    return replace(sample, truth=truth, systematics=systematics), normals


def _project_into_bounds(samples: Array, bounds: Array, cov: Array) -> Array:
    """Move each row of `samples` inside `bounds[lower or upper]`, along the columns of `cov`.

    Clipping alone would change the sums that are known much better than their bins.
    """
    regressions = safe_divide(cov, np.diag(cov)[:, None])
    for _ in range(MAX_PROJECTION_SWEEPS):
        columns = np.flatnonzero((samples.min(0) < bounds[0]) | (samples.max(0) > bounds[1]))
        # Within a block only its own columns are updated, and one product then updates the others.
        for start in range(0, columns.size, PROJECTION_BLOCK_SIZE):
            block = columns[start : start + PROJECTION_BLOCK_SIZE]
            values, corrections = samples.T[block], np.zeros((block.size, len(samples)))
            for index, column in enumerate(block):
                value = values[index] + regressions[block[:index], column] @ corrections[:index]
                corrections[index] = np.clip(value, *bounds[:, column]) - value
            samples += corrections.T @ regressions[block]
    return np.clip(samples, *bounds)


@dataclass(frozen=True, eq=False)
class ShiftedDensity:
    """The convolution of a density with normal shifts, by importance sampling.

    Attributes
    ----------
    compute_fitted_log_prob
        The log density before the shifts, of spectra [spectrum, flat truth bin].
    mean, cov
        Its moments. The proposal is the distribution of z given a spectrum, were it Gaussian.
    factor
        The shifts, [z, flat truth bin].
    bounds
        [lower or upper, flat truth bin].
    """

    compute_fitted_log_prob: Callable[[Array], Array]
    mean: Array
    cov: Array
    factor: Array
    bounds: Array

    @classmethod
    def from_sample(
        cls,
        compute_fitted_log_prob: Callable[[Array], Array],
        fitted_truth: Array,
        shifts: ParameterShifts,
        parameters: ParameterSet,
    ) -> Self:
        """Take the moments from `fitted_truth`, the draws of the yields before the shifts."""
        spectra = parameters.expand_to_truth_bins(fitted_truth)
        bounds = parameters.expand_to_truth_bins(parameters.yield_bounds)
        bounds[:, parameters.index_by_truth_bin == NOT_FITTED] = [[-np.inf], [np.inf]]
        factor = parameters.expand_to_truth_bins(shifts.factor[:, parameters.yield_slice])
        cov = np.atleast_2d(np.cov(spectra.T))
        return cls(compute_fitted_log_prob, spectra.mean(0), cov, factor, bounds)

    def compute_log_prob(self, spectra: Array) -> Array:
        """Return the log density of `spectra`, [spectrum, flat truth bin]."""
        spectra = np.nan_to_num(spectra)  # bins that cannot be measured
        correlation, stds = split_covariance(self.cov)
        gain = safe_divide(
            safe_divide(self.factor, stds) @ compute_matrix_power(correlation, -1), stds
        )
        precision = np.eye(len(gain)) + gain @ self.factor.T
        cholesky_factor = np.linalg.cholesky(precision)
        centers = (spectra - self.mean) @ np.linalg.solve(precision, gain).T

        nodes = np.random.default_rng(DENSITY_SEED).standard_normal((DENSITY_NODE_PAIRS, len(gain)))
        log_weights = []
        for node in np.concatenate([nodes, -nodes]):
            normals = centers + np.linalg.solve(cholesky_factor.T, node)
            log_prob = self.compute_fitted_log_prob(spectra - normals @ self.factor)
            log_weights.append(log_prob + (node @ node - (normals**2).sum(1)) / 2)
        log_normalization = np.log(len(log_weights)) + np.log(np.diag(cholesky_factor)).sum()
        is_in_bounds = np.all(spectra == np.clip(spectra, *self.bounds), axis=1)
        return np.where(is_in_bounds, np.logaddexp.reduce(log_weights) - log_normalization, -np.inf)
