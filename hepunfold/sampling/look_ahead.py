"""What a bin of the transport map needs to know about the bounds of later bins.

The map draws bin k within its own bounds, but sees those of each later bin j only as a Gaussian
site. With the Cholesky factor L, bin j then has the conditional mean ``mean_j + L[j, :k] z[:k]``
and the conditional width ``|L[j, k:]|``. The *neighbors* of bin k are that bin and the later bins
whose sites depend most on z_k. This module describes them by numbers without a scale, so that one
network serves all problems.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hepunfold.sampling.transport import GaussianTransportMap
from hepunfold.typing import Array, BoolArray, IndexArray

# Trained flows depend on the neighbor count, and on the definition and order of the features.
NEIGHBOR_COUNT = 10
FEATURE_COUNT = 17
MASK_FEATURE, DISTANCE_FEATURE, WIDTH_FEATURE = 0, 1, 2
MAX_DISTANCE_SIGMAS = 20.0  # replaces the distance from an infinite bound
SINGULAR_PRECISION = 0.5  # a gamma shape of 0 counts as a site with this share of the precision

MIN_COUPLING = 0.01  # a bin with a smaller sum of squared couplings loses no measurable efficiency
MAX_NEGLECTED_VARIANCE = 1e-4  # of a neighbor's conditional mean, in its marginal variance


@dataclass(frozen=True, eq=False)
class LookAhead:
    """The neighbors of each bin that a flow can improve. Arrays have one row for each such bin.

    Attributes
    ----------
    is_active
        The mask of these bins, [yield].
    neighbors
        The indices of the yields, [row, neighbor]. The first is the bin itself, which also pads.
    features
        [row, neighbor, feature], and zero for padding. The first three are a mask, the asinh of
        the distance from the nearer bound in marginal widths, and the log of the marginal over the
        conditional width.
    correlations
        Those of the neighbors, given the bin itself and all before it, [row, neighbor, neighbor].
    """

    is_active: BoolArray
    neighbors: IndexArray
    features: Array
    correlations: Array
    _means: Array
    _signed_stds: Array  # negative where the nearer bound is the upper one
    _loadings: list[Array]  # the last columns of L[neighbors, :k] over `_signed_stds`

    @classmethod
    def from_map(cls, transport_map: GaussianTransportMap) -> Self:
        """Select the bins and their neighbors, and compute the features."""
        means = transport_map.fit.mean[transport_map.posterior.parameters.yield_slice]
        lower_distances, upper_distances = transport_map.bound_distances
        signs = np.where(upper_distances < lower_distances, -1, 1)
        stds = np.linalg.norm(transport_map.fit.cholesky_factor[-means.size :], axis=1)
        # Each row is in marginal widths, and points away from its nearer bound.
        factor = transport_map.yield_cholesky_factor / (signs * stds)[:, None]
        site_precisions = np.minimum(transport_map.fit.bound_sites.precision * stds**2, 1)
        shapes = np.broadcast_to(transport_map.posterior.prior.shapes, means.shape)
        site_strengths = site_precisions + SINGULAR_PRECISION * (1 - shapes)

        couplings = np.tril(factor, -1).T ** 2 * site_strengths  # [bin, later bin]
        is_active = couplings.sum(1) + transport_map.skew[-means.size :] ** 2 > MIN_COUPLING
        bins = np.flatnonzero(is_active)
        neighbors, masks = _select_neighbors(bins, couplings[bins])

        widths = np.empty(neighbors.shape)
        correlations, loadings = np.empty((*neighbors.shape, NEIGHBOR_COUNT)), []
        for row, k in enumerate(bins.tolist()):
            rows = factor[neighbors[row]]
            widths[row] = np.linalg.norm(rows[:, k:], axis=1)
            remainders = rows[:, k + 1 :] / widths[row, :, None]
            correlations[row] = remainders @ remainders.T
            is_needed = np.cumsum((rows[:, :k] ** 2).max(0)) > MAX_NEGLECTED_VARIANCE
            loadings.append(rows[:, :k][:, is_needed])

        slopes = factor[neighbors, bins[:, None]]
        distances = np.clip(np.sort(transport_map.bound_distances, 0), 0, MAX_DISTANCE_SIGMAS)
        sites = transport_map.fit.bound_sites
        pulls = ((sites.linear - sites.precision * means) * signs * stds)[neighbors]
        precision_roots = np.sqrt(np.maximum(site_precisions, 0))[neighbors]
        columns = [
            masks,
            np.arcsinh(distances[0])[neighbors],
            -np.log(widths),
            np.broadcast_to(np.arange(NEIGHBOR_COUNT) == 0, neighbors.shape),
            signs[neighbors] < 0,
            2 / (1 + distances[1, neighbors]),
            2 * slopes / widths,
            3 * slopes * precision_roots,
            np.abs(np.diag(factor))[neighbors] / widths,
            2 * precision_roots,
            2 * precision_roots * widths,
            2 * np.sqrt(np.maximum(transport_map.bound_precision_fraction, 0))[neighbors],
            np.arcsinh(pulls),
            np.arcsinh(pulls * widths),
            4 * transport_map.skew[-means.size :][neighbors],
            1 - shapes[neighbors],
            np.log(shapes)[neighbors] / 4,
        ]
        features = np.stack(columns, axis=-1, dtype=np.float32) * (masks > 0)[..., None]
        correlations = correlations.astype(np.float32)
        return cls(is_active, neighbors, features, correlations, means, signs * stds, loadings)

    def get_row(self, index: int) -> int:
        """Return the row of the active bin `index`."""
        return int(np.count_nonzero(self.is_active[:index]))

    def compute_offsets(self, index: int, whitened: Array, conditional_mean: Array) -> Array:
        """Return how far the neighbors of bin `index` have moved away from their nearer bounds.

        Parameters
        ----------
        whitened
            The z of the yields, [yield, draw]. Only the rows before `index` are read.
        conditional_mean
            The mean of y / scale given the nuisance parameters, [draw, yield].

        Returns
        -------
        offsets
            The changes of the conditional means in marginal widths, [neighbor, draw].
        """
        row = self.get_row(index)
        neighbors, loadings = self.neighbors[row], self._loadings[row]
        offsets = conditional_mean.T[neighbors] - self._means[neighbors, None]
        offsets /= self._signed_stds[neighbors, None]
        offsets += loadings @ whitened[index - loadings.shape[1] : index]
        return offsets.astype(np.float32)


def _select_neighbors(bins: IndexArray, couplings: Array) -> tuple[IndexArray, Array]:
    """Return each bin and its most coupled later bins, and a mask that vanishes with the coupling.

    `couplings` are squares, [bin of `bins`, yield].
    """
    padded = np.pad(couplings, [(0, 0), (0, NEIGHBOR_COUNT)])
    later_bins = np.argsort(-padded, axis=1, kind="stable")[:, : NEIGHBOR_COUNT - 1]
    masks = np.tanh(np.sqrt(np.take_along_axis(padded, later_bins, 1).clip(0) / MIN_COUPLING))
    later_bins = np.where(masks > 0, later_bins, bins[:, None])
    return np.column_stack([bins, later_bins]), np.column_stack([np.ones(bins.size), masks])
