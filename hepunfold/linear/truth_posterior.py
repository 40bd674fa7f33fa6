"""The truth spectra that the data allow, as the posterior of a Gaussian process.

The process is the logarithm f of the ratio of the truth to the simulation: a free constant plus
a Matern process, whose amplitude and length are marginalized on a grid. The model is linearized at
the spectrum r of the `Expectation`, as ``t = r (1 + f - f_r)``. The process is expanded in its
smoothest cosine modes (Solin and Sarkka 2020), so the cost is quadratic in the number of bins.
What these leave is fitted by `hepunfold.linear.local_structure`.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hepunfold.binning import Binning
from hepunfold.linalg import safe_divide
from hepunfold.linear.flattened_axes import infer_grid_shape
from hepunfold.linear.local_structure import fit_local_structure
from hepunfold.linear.process_mixture import AMPLITUDES, compute_mixture_posterior
from hepunfold.linear.products import apply_matrix, as_row
from hepunfold.linear.system import LinearSystem
from hepunfold.matrices import scale_columns, scale_rows
from hepunfold.typing import Array, Matrix

MATERN_ORDER = 2.5
# The amplitude is the standard deviation of f. The smallest stands for a simulation with the true
# shape. The prior is log-normal around a typical mismodeling, with a log-uniform part for others.
AMPLITUDE_MEDIAN, AMPLITUDE_LOG_SIGMA = 0.25, 0.7
LOG_UNIFORM_FRACTION = 0.1
# The lengths range from this number of bins to the longest axis.
MIN_LENGTH, LENGTH_COUNT = 0.4, 6
TRUNCATED_MIN_LENGTH, TRUNCATED_LENGTH_COUNT = 1.0, 4  # the smoothest modes resolve no shorter one
# A sum of cosines has no slope at its ends, so each axis has a linear mode too. This is its change
# along the axis, in amplitudes, for the longest length. It is proportional to the length.
SLOPE_SIGMA = 4.0
NORMALIZATION_SIGMA = 3.0  # nearly free
# Up to this many bins, all modes are used. Beyond, ``MODE_COUNT_FACTOR * sqrt(bins)`` are, which
# costs about as much as the propagation of the statistical errors.
MAX_COMPLETE_BIN_COUNT, MODE_COUNT_FACTOR = 150, 3.5
# The smooth modes would follow a narrow peak, and oscillate elsewhere. If any residual exceeds
# the first pull, their fit is repeated with each error raised to the residual over the second.
MIN_OUTLIER_SIGMAS, MAX_INLIER_SIGMAS, REWEIGHTING_STEPS = 4.5, 2, 8
# Any remaining structure is fitted while the residuals exceed the noise by this much.
MAX_RESIDUAL_SIGMAS, MAX_REFINEMENT_STEPS = 3, 30


class TruthPrior(NamedTuple):
    """The prior of the hyperparameters.

    Attributes
    ----------
    null_probability
        The probability that the truth has the simulated shape.
    length_exponent
        Each length has a probability proportional to this power of it. The default favors short
        structures, which a penalty can remove entirely.
    """

    null_probability: float = 0.0
    length_exponent: float = -1.0


class TruthPosterior(NamedTuple):
    """The mean (..., unknown), and F (..., unknown, mode) for each term F F' of the covariance."""

    mean: Array
    smooth_factor: Array
    local_factor: Matrix | None = None


class _Basis(NamedTuple):
    normalizations: Array  # [bin, normalization]
    modes: Array  # [bin, mode]: the cosines, followed by the slopes
    lengths: Array  # [length, 1]
    mode_sigmas: Array  # [length, mode], for an amplitude of 1
    is_complete: bool


def compute_truth_posterior(system: LinearSystem, prior: TruthPrior) -> TruthPosterior:
    """Return the posterior of the unknowns.

    Up to `MAX_COMPLETE_BIN_COUNT` truth bins, `system` may hold many datasets.
    """
    problem, truth_bins = system.problem, np.s_[..., : system.truth_bin_count]
    reference = system.expectation.unknowns
    simulated = np.abs(system.spectrum)
    if not problem.has_simulated_truth:
        simulated[truth_bins] = problem.truth_binning.volumes
        prior = prior._replace(null_probability=0)
    folded_total = (reference * system.efficiency).sum(-1, keepdims=True)
    simulated = simulated * np.abs(folded_total / (simulated @ system.efficiency))
    ratios = safe_divide(reference, simulated)
    reference_log_ratios = np.log(np.where(ratios > 0, ratios, 1))

    basis = _build_basis(_select_binning(system), system.unknown_count)
    functions = reference[..., None] * np.hstack([basis.normalizations, basis.modes])
    origin = reference * (1 - reference_log_ratios)
    # The noise of the simulation is no structure of the truth.
    variances = np.apply_along_axis(problem.compute_fold_variances, -1, reference[truth_bins])
    variances = variances.reshape(*reference.shape[:-1], -1)
    system = replace(system, nominal=system, simulation_variances=variances)
    design = system.whiten(system.matrix @ functions)
    target = system.whiten_vector(system.data - system.fold(origin))
    grid_prior = (
        _build_amplitude_prior(prior.null_probability) * basis.lengths**prior.length_exponent
    )
    weights = np.ones(1) if basis.is_complete else _compute_robust_weights(design, target)
    coefficients, factor = _fit_coefficients(
        weights[:, None] * design, weights * target, basis, grid_prior
    )

    mean = origin + apply_matrix(functions, coefficients)
    if basis.is_complete:
        return TruthPosterior(mean, functions @ factor)

    residuals = target - design @ coefficients
    # The yields of fakes are no neighbors of any bin, and are already free.
    scales = reference * (np.arange(system.unknown_count) < system.truth_bin_count)
    local_design = system.whiten(scale_columns(system.matrix, scales))
    local_mean, local_factor = fit_local_structure(local_design, residuals, design @ factor)
    mean += scales * local_mean
    mean += _fit_residuals(system, reference, residuals - local_design @ local_mean)
    return TruthPosterior(mean, functions @ factor, scale_rows(local_factor, scales))


def _select_binning(system: LinearSystem) -> Binning:
    """Return the truth binning, with any axes that a large flat one has lost."""
    binning = system.problem.truth_binning
    if len(binning.axes) > 1 or binning.size <= MAX_COMPLETE_BIN_COUNT:
        return binning
    shape = infer_grid_shape(system.problem.simulated_matrix)
    return binning if len(shape) == 1 else Binning.of([np.arange(size + 1.0) for size in shape])


def _build_amplitude_prior(null_probability: float) -> Array:
    """Return the prior probability of each of `AMPLITUDES`."""
    log_normal = np.exp(-0.5 * (np.log(AMPLITUDES / AMPLITUDE_MEDIAN) / AMPLITUDE_LOG_SIGMA) ** 2)
    prior = (1 - LOG_UNIFORM_FRACTION) * log_normal / log_normal.sum()
    prior = (1 - null_probability) * (prior + LOG_UNIFORM_FRACTION / AMPLITUDES.size)
    prior[0] += null_probability
    return prior


@lru_cache(maxsize=1)
def _build_basis(binning: Binning, unknown_count: int) -> _Basis:
    """Return products of cosines of the bin indices. Categories and fakes are independent."""
    max_mode_count = MAX_COMPLETE_BIN_COUNT + 1
    if binning.size > MAX_COMPLETE_BIN_COUNT:
        max_mode_count = int(MODE_COUNT_FACTOR * np.sqrt(binning.size))
    modes, squared_frequencies = np.ones((binning.size, 1)), np.zeros(1)
    slopes, axis_sizes = [], []
    for axis_index, axis in enumerate(binning.axes):
        bounds = binning.bounds(axis_index)
        edges = np.unique(bounds)
        size = edges.size - 1
        positions = np.searchsorted(edges, bounds).mean(0) / size
        frequencies = np.pi * np.arange(size) / size * (not axis.categories)
        if size > 1 and not axis.categories:
            slopes.append(SLOPE_SIGMA * (positions - 0.5))
            axis_sizes.append(size)
        sums = np.add.outer(squared_frequencies, frequencies**2)
        smoothest = np.argsort(sums, axis=None, kind="stable")[:max_mode_count]
        columns, orders = np.unravel_index(smoothest, sums.shape)
        norms = np.sqrt(np.where(orders > 0, 2, 1) / size)
        modes = modes[:, columns] * norms * np.cos(np.pi * np.outer(positions, orders))
        squared_frequencies = sums[columns, orders]

    is_complete, max_length = modes.shape[1] < max_mode_count, max(axis_sizes, default=1)
    lengths = np.geomspace(MIN_LENGTH, max_length, LENGTH_COUNT)[:, None]
    if not is_complete:
        lengths = np.geomspace(TRUNCATED_MIN_LENGTH, max_length, TRUNCATED_LENGTH_COUNT)[:, None]
    exponent = MATERN_ORDER + len(axis_sizes) / 2
    densities = (1 + lengths**2 * squared_frequencies / (2 * MATERN_ORDER)) ** -exponent
    densities /= (densities @ (modes**2).mean(0))[:, None]

    fake_rows = [(0, unknown_count - binning.size), (0, 0)]
    fake_yields = np.eye(unknown_count, unknown_count - binning.size, -binning.size)
    normalization_matrix = np.hstack([np.pad(np.ones((binning.size, 1)), fake_rows), fake_yields])
    return _Basis(
        NORMALIZATION_SIGMA * normalization_matrix,
        np.pad(np.column_stack([modes, *slopes]), fake_rows),
        lengths,
        np.hstack([np.sqrt(densities), lengths / max_length * np.ones(len(slopes))]),
        is_complete,
    )


def _compute_robust_weights(design: Array, target: Array) -> Array:
    """Return the factor on each row that keeps narrow structures out of the smooth fit."""
    weights = np.ones(target.size)
    for _ in range(REWEIGHTING_STEPS):
        weighted_design = weights[:, None] * design
        gram = weighted_design.T @ weighted_design + np.eye(design.shape[1])
        coefficients = np.linalg.solve(gram, (weights * target) @ weighted_design)
        pulls = np.abs(target - design @ coefficients)
        if pulls.max() < MIN_OUTLIER_SIGMAS:
            break
        weights = 1 / np.maximum(pulls / MAX_INLIER_SIGMAS, 1)
    return weights


def _fit_coefficients(
    design: Array, target: Array, basis: _Basis, grid_prior: Array
) -> tuple[Array, Array]:
    """Return the posterior mean and a covariance factor of the coefficients.

    The model is ``target = design @ coefficients`` plus unit noise. For each length, one
    eigendecomposition gives the posterior and the marginal likelihood of every amplitude.
    """
    normalization_count = basis.normalizations.shape[1]
    normalization_design = design[..., :normalization_count]
    columns = np.concatenate([design[..., normalization_count:], target[..., None]], -1)
    # The normalizations have a standard normal prior, and are marginalized first.
    normalization_factor = np.linalg.inv(
        np.linalg.cholesky(
            normalization_design.mT @ normalization_design + np.eye(normalization_count)
        )
    ).mT
    normalization_fits = (
        normalization_factor @ normalization_factor.mT @ (normalization_design.mT @ columns)
    )
    columns -= normalization_design @ normalization_fits
    gram = (columns.mT @ columns + normalization_fits.mT @ normalization_fits)[..., None, :, :]

    sigmas = basis.mode_sigmas
    eigenvalues, vectors = np.linalg.eigh(sigmas[..., None] * gram[..., :-1, :-1] * as_row(sigmas))
    vectors *= sigmas[..., None]
    scores = (gram[..., -1:, :-1] @ vectors)[..., 0, :]
    mean, mode_factor = compute_mixture_posterior(eigenvalues, vectors, scores, grid_prior)

    normalization_slopes, normalization_mean = (
        normalization_fits[..., :-1],
        normalization_fits[..., -1],
    )
    normalization_mean = normalization_mean - apply_matrix(normalization_slopes, mean)
    zeros = np.zeros((*mean.shape, normalization_count))
    factor = np.block(
        [[normalization_factor, -normalization_slopes @ mode_factor], [zeros, mode_factor]]
    )
    return np.concatenate([normalization_mean, mean], -1), factor


def _fit_residuals(system: LinearSystem, reference: Array, residuals: Array) -> Array:
    """Return the change of the unknowns that reduces the whitened `residuals` to the noise.

    These are conjugate gradients on the normal equations, stopped by the discrepancy principle.
    """
    bin_count = system.measured_bin_mask.sum()
    max_chi2 = bin_count + MAX_RESIDUAL_SIGMAS * np.sqrt(2 * bin_count)
    change, direction = np.zeros((2, *reference.shape))
    previous_norm = np.zeros(1)
    for _ in range(MAX_REFINEMENT_STEPS):
        is_running = (residuals**2).sum(-1, keepdims=True) > max_chi2
        if not is_running.any():
            break
        gradient = system.back(system.postmultiply_whitening(as_row(residuals))[..., 0, :])
        norm = (reference * gradient**2).sum(-1, keepdims=True)
        direction = reference * gradient + safe_divide(norm, previous_norm) * direction
        folded = system.whiten_vector(system.fold(direction))
        step = is_running * safe_divide(norm, (folded**2).sum(-1, keepdims=True))
        change += step * direction
        residuals, previous_norm = residuals - step * folded, norm
    return change
