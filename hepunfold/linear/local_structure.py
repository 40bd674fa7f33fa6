"""Structures of the truth that are too narrow for the smooth modes of `truth_posterior`.

Each bin with a significant residual is the center of a window of neighbors, with a Gaussian process
of its own. The standard deviation of that process follows the size of the residuals from bin to
bin. The neighbors are the bins that the response mixes, so the windows need no axes, and also suit
a flattened or irregular binning. The cost is linear in the number of significant bins.
"""

import math
from functools import cached_property

import numpy as np

from hepunfold.linalg import safe_divide, to_dense
from hepunfold.linear.process_mixture import AMPLITUDES, compute_mixture_posterior
from hepunfold.matrices import (
    build_matrix,
    compute_column_sums,
    get_values,
    is_sparse,
    replace_values,
    scale_rows,
)
from hepunfold.typing import Array, IndexArray, Matrix

MIN_SIGMAS = 3.5  # noise exceeds this pull in one of 2,000 bins
FALSE_DISCOVERY_RATE = 0.1
MAX_LEVERAGE = 0.75  # a larger one, as at an edge, would magnify the error of the linearization
# A window costs the cube of its size. The limit gives it a radius of 3 bins on three axes.
MAX_WINDOW_SIZE = 110
MAX_DIFFUSION_STEPS, MIN_RELATIVE_WEIGHT = 6, 1e-12  # these limit a window on one axis
CORE_FRACTION = 0.4  # the central part of a window, which its edges do not affect
SMOOTHING_STEPS = 0, 2  # of white noise; they stand for the lengths of the process
# The amplitude is relative to the size that a fit of one bin gives, and has a log-normal prior.
AMPLITUDE_PRIOR = np.exp(-0.5 * np.log(AMPLITUDES) ** 2)


def fit_local_structure(
    design: Matrix, residuals: Array, smooth_factor: Array
) -> tuple[Array, Matrix]:
    """Return the posterior of u in ``residuals = design @ u`` plus unit noise.

    `smooth_factor` [measured bin, mode] factorizes the covariance of the smooth fit that left the
    `residuals`. That fit absorbed a part of each pull and of its noise.

    Returns
    -------
    mean, factor
        F[bin, component], for which F F' is the covariance. Both are zero far from any significant
        residual. The correlations between windows are omitted.
    """
    fit = _LocalFit(design, residuals)
    bin_count, component_count = design.shape[1], 0
    mean, is_fitted = np.zeros(bin_count), np.zeros(bin_count, bool)
    cells = [np.zeros((3, 0))]
    leverages = ((fit.templates @ smooth_factor) ** 2).sum(1).clip(max=MAX_LEVERAGE)
    magnitudes = np.abs(fit.pulls) / np.sqrt(1 - leverages)
    for center in np.argsort(-magnitudes)[: _count_significant_bins(magnitudes)]:
        if is_fitted[center]:
            continue
        window = fit.select_window(center)
        window_mean, window_factor = fit.fit_window(window)
        core = np.flatnonzero(~is_fitted[window[: int(np.ceil(CORE_FRACTION * window.size))]])
        bins = window[core]
        mean[bins], is_fitted[bins] = window_mean[core], True
        factor = np.linalg.qr(window_factor[core].T, "r").T
        rows, columns = np.tril_indices(core.size)
        cells.append(np.array([bins[rows], component_count + columns, factor[rows, columns]]))
        component_count += core.size
    rows, columns, values = np.hstack(cells)
    shape = bin_count, component_count
    return mean, build_matrix(rows.astype(int), columns.astype(int), values, shape)


def _count_significant_bins(magnitudes: Array) -> int:
    """Count the pulls above `MIN_SIGMAS`, or above the threshold of Benjamini and Hochberg.

    The latter is lower if there are many structures, which makes further ones more likely.
    """
    p_values = np.sort([math.erfc(magnitude / math.sqrt(2)) for magnitude in magnitudes.tolist()])
    ranks = np.arange(1, p_values.size + 1)
    discovery_count = ranks[p_values <= FALSE_DISCOVERY_RATE * ranks / ranks.size].max(initial=0)
    return int(max(np.count_nonzero(magnitudes > MIN_SIGMAS), discovery_count))


class _LocalFit:
    """The fit of windows, in units of the error that each bin has if all others are fixed."""

    def __init__(self, design: Matrix, residuals: Array) -> None:
        self.residuals = residuals
        self.errors = safe_divide(1, np.sqrt(compute_column_sums(_square_elements(design))))
        # [bin, measured bin], with rows of unit length.
        self.templates = scale_rows(
            design.T.tocsr() if is_sparse(design) else design.T, self.errors
        )
        self.pulls = self.templates @ residuals

    def select_window(self, center: int) -> IndexArray:
        """Return the bins nearest to `center`, which comes first, in the order of distance."""
        weights = np.zeros(self.pulls.size)
        weights[center] = 1
        for _ in range(MAX_DIFFUSION_STEPS):
            weights = self._diffuse(weights)
            window = np.flatnonzero(weights > MIN_RELATIVE_WEIGHT * weights[center])
            if window.size >= MAX_WINDOW_SIZE:
                break
        weights[center] = np.inf
        return window[np.argsort(-weights[window])[:MAX_WINDOW_SIZE]]

    def fit_window(self, window: IndexArray) -> tuple[Array, Array]:
        """Return the posterior mean of the bins `window`, and a factor of their covariance."""
        templates = self.templates[window]
        measured_bins = np.flatnonzero(compute_column_sums(abs(templates)))
        templates = to_dense(templates[:, measured_bins])
        # The structure of the bins outside the window is noise to this fit.
        prior_variances = self._prior_variances[window]
        outside_variances = self._folded_variances[measured_bins] - prior_variances @ templates**2
        weighted_templates = templates / (1 + np.maximum(outside_variances, 0))

        overlaps = np.abs(templates @ templates.T)
        kernels = np.array([np.linalg.matrix_power(overlaps, count) for count in SMOOTHING_STEPS])
        kernels *= np.sqrt(prior_variances / (kernels**2).sum(-1))[..., None]
        eigenvalues, vectors = np.linalg.eigh(
            kernels.mT @ (weighted_templates @ templates.T) @ kernels
        )
        vectors = kernels @ vectors
        scores = weighted_templates @ self.residuals[measured_bins] @ vectors
        mean, factor = compute_mixture_posterior(eigenvalues, vectors, scores, AMPLITUDE_PRIOR)
        return mean * self.errors[window], factor * self.errors[window, None]

    def _diffuse(self, weights: Array) -> Array:
        """Spread `weights` to the bins that share measured bins with them."""
        magnitudes, transposed_magnitudes = self._magnitudes
        return magnitudes @ (transposed_magnitudes @ weights)

    @cached_property
    def _magnitudes(self) -> tuple[Matrix, Matrix]:
        magnitudes = replace_values(self.templates, np.abs(get_values(self.templates)))
        return magnitudes, magnitudes.T

    @cached_property
    def _prior_variances(self) -> Array:
        """The squared pulls, averaged over neighbors."""
        weight_sums = self._diffuse(np.ones(self.pulls.size))
        return safe_divide(self._diffuse(self.pulls**2), weight_sums)

    @cached_property
    def _folded_variances(self) -> Array:
        return self._prior_variances @ _square_elements(self.templates)


def _square_elements(matrix: Matrix) -> Matrix:
    return replace_values(matrix, get_values(matrix) ** 2)
