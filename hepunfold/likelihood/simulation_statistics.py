"""Nuisance parameters for the statistical uncertainty of the simulated response.

The variances of the independent simulated counts are propagated linearly to the logarithm of the
folded signal. Unlike one parameter for each bin (Barlow-Beeston), this keeps the correlations
through the truth totals. In one channel::

    ln(signal) = errors * u + W v,    Cov(u) = Cov(v) = 1,    Cov(u, v) = X

u is the fluctuation of the cells of each measured bin, and v that of each truth total. W and X have
the filled cells of the response. A small model has one standard normal parameter for each principal
component of this covariance. A structured model keeps the sparse form, whose parameters are u and
the part r of v that is independent of it: ``v = u @ X + r @ L``, with ``L'L = 1 - X'X``.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from hepunfold.linalg import factorize_semidefinite, safe_divide, to_dense
from hepunfold.matrices import (
    build_matrix,
    compute_column_sums,
    compute_gram_matrix,
    compute_row_sums,
    get_values,
    list_cells,
    multiply_vectors,
    replace_values,
    scale_rows,
)
from hepunfold.problem import Channel, Problem
from hepunfold.typing import Array, BoolArray, Matrix

# In units of the uncorrelated variances, smaller eigenvalues are rounding errors that remain
# where the fluctuation of a cell cancels against that of its truth total.
MIN_EIGENVALUE = 1e-10
CANCELLATION_RTOL = 1e-9  # a smaller sum of two terms is a rounding error


@dataclass(frozen=True, eq=False)
class ChannelStatistics:
    """The covariance of ln(signal) in one channel.

    Attributes
    ----------
    bins
        The range of the channel in the measured bins.
    errors
        The change of ln(signal) for one unit of u.
    wrt_totals, correlations
        W and X, as [measured bin, truth total], with one pattern of stored cells.
    """

    bins: slice
    errors: Array
    wrt_totals: Matrix
    correlations: Matrix

    @cached_property
    def residual_factor(self) -> Array:
        """L, as [parameter r, truth total]."""
        gram_matrix = compute_gram_matrix(self.correlations)
        return factorize_semidefinite(np.eye(len(gram_matrix)) - gram_matrix, MIN_EIGENVALUE)

    @property
    def parameter_count(self) -> int:
        """The length of (u, r)."""
        return self.errors.size + len(self.residual_factor)

    def compute_variances(self) -> Array:
        """Return the variance of ln(signal) in each bin."""
        cross_terms = self._sum_products(self.wrt_totals, self.correlations)
        return np.maximum(self._compute_uncorrelated_variances() + 2 * self.errors * cross_terms, 0)

    def scale_bins(self, factors: Array) -> Self:
        """Return a copy in which ln(signal) of each bin is multiplied by `factors`."""
        wrt_totals = scale_rows(self.wrt_totals, factors)
        scaled = replace(self, errors=self.errors * factors, wrt_totals=wrt_totals)
        if "residual_factor" in vars(self):  # it depends on `correlations` only
            vars(scaled)["residual_factor"] = self.residual_factor
        return scaled

    @cached_property
    def covariance_terms(self) -> tuple[Matrix, Matrix]:
        """Sparse U and V, for which the covariance is ``diag(errors^2) - U U' + V V'``.

        V has no columns for the truth totals of a multinomial distribution, in which it cancels.
        """
        negative = scale_rows(self.correlations, self.errors)
        values = get_values(self.wrt_totals) + get_values(negative)
        is_significant = np.abs(values) > CANCELLATION_RTOL * np.abs(get_values(negative))
        has_effect = compute_column_sums(replace_values(negative, is_significant * 1.0)) > 0
        positive = replace_values(negative, values)[:, has_effect]
        return negative, positive if has_effect.any() else to_dense(positive)

    def compute_principal_components(self) -> Array:
        """Return a dense F[component, measured bin], for which ``F.T @ F`` is the covariance."""
        wrt_totals = to_dense(self.wrt_totals)
        cross_cov = self.errors[:, None] * to_dense(self.correlations) @ wrt_totals.T
        cov = np.diag(self.errors**2) + wrt_totals @ wrt_totals.T + cross_cov + cross_cov.T
        sigma = np.sqrt(self._compute_uncorrelated_variances())
        eigenvalues, eigenvectors = np.linalg.eigh(safe_divide(cov, np.outer(sigma, sigma)))
        is_retained = eigenvalues > MIN_EIGENVALUE
        return (eigenvectors[:, is_retained] * np.sqrt(eigenvalues[is_retained])).T * sigma

    def evaluate(self, parameters: Array) -> Array:
        """Return the change of ln(signal) for `parameters` (u, r) along the last axis."""
        direct, residual = parameters[..., : self.errors.size], parameters[..., self.errors.size :]
        totals = multiply_vectors(self._transposes[1], direct) + residual @ self.residual_factor
        return direct * self.errors + multiply_vectors(self.wrt_totals, totals)

    def compute_vjp(self, weights: Array) -> Array:
        """Return ``weights @ d ln(signal) / d (u, r)``."""
        wrt_totals = multiply_vectors(self._transposes[0], weights)
        wrt_direct = weights * self.errors + multiply_vectors(self.correlations, wrt_totals)
        return np.concatenate([wrt_direct, wrt_totals @ self.residual_factor.T], -1)

    @cached_property
    def _transposes(self) -> tuple[Matrix, Matrix]:
        """W' and X'. Transposing a sparse matrix takes longer than one product with it."""
        return self.wrt_totals.T, self.correlations.T

    def _compute_uncorrelated_variances(self) -> Array:
        return self.errors**2 + self._sum_products(self.wrt_totals, self.wrt_totals)

    @staticmethod
    def _sum_products(first: Matrix, second: Matrix) -> Array:
        return compute_row_sums(replace_values(first, get_values(first) * get_values(second)))


@dataclass(frozen=True, eq=False)
class SignalStatistics:
    """The statistics of all channels, as a function of their concatenated parameters (u, r).

    Every method takes any leading axes.
    """

    channels: tuple[ChannelStatistics, ...]
    bin_count: int

    @property
    def parameter_count(self) -> int:
        """The number of parameters of all channels."""
        return sum(channel.parameter_count for channel in self.channels)

    def evaluate(self, parameters: Array) -> Array:
        """Return the change of ln(signal) in each measured bin."""
        changes = np.zeros((*parameters.shape[:-1], self.bin_count))
        for channel, indices in zip(self.channels, self._parameter_slices, strict=True):
            changes[..., channel.bins] = channel.evaluate(parameters[..., indices])
        return changes

    def compute_vjp(self, weights: Array) -> Array:
        """Return ``weights @ d ln(signal) / d parameters``."""
        products = (channel.compute_vjp(weights[..., channel.bins]) for channel in self.channels)
        return np.concatenate([weights[..., :0], *products], -1)

    def compute_variances(self) -> Array:
        """Return the variance of ln(signal) in each measured bin."""
        variances = np.zeros(self.bin_count)
        for channel in self.channels:
            variances[channel.bins] = channel.compute_variances()
        return variances

    def compute_max_slopes(self) -> Array:
        """Return the approximate largest derivative of ln(signal) for each parameter."""
        slopes = np.zeros(self.parameter_count)
        for channel, indices in zip(self.channels, self._parameter_slices, strict=True):
            slopes[indices][: channel.errors.size] = channel.errors
        return slopes

    def scale_bins(self, factors: Array) -> Self:
        """Return a copy in which ln(signal) of each bin is multiplied by `factors`."""
        channels = tuple(channel.scale_bins(factors[channel.bins]) for channel in self.channels)
        return replace(self, channels=channels)

    @cached_property
    def _parameter_slices(self) -> list[slice]:
        edges = np.cumsum([0, *(channel.parameter_count for channel in self.channels)]).tolist()
        return [slice(start, stop) for start, stop in pairwise(edges)]


def build_signal_statistics(
    problem: Problem, net_data: Array, reference_truth: Array
) -> SignalStatistics:
    """Return the sparse form of the statistics, over the measured bins of the likelihood."""
    bin_mask = problem.likelihood_bin_mask
    channels = _propagate_channels(problem, net_data, reference_truth, bin_mask)
    return SignalStatistics(tuple(channels), int(bin_mask.sum()))


def build_signal_stat_matrix(problem: Problem, net_data: Array, reference_truth: Array) -> Array:
    """Return F[parameter, measured bin], so that ``F.T @ F`` is the covariance of ln(signal)."""
    blocks = [np.zeros((0, problem.measured_bin_count))]
    all_bins = np.ones(problem.measured_bin_count, dtype=bool)
    for channel in _propagate_channels(problem, net_data, reference_truth, all_bins):
        components = channel.compute_principal_components()
        blocks.append(np.zeros((len(components), problem.measured_bin_count)))
        blocks[-1][:, channel.bins] = components
    return np.concatenate(blocks)


def _propagate_channels(
    problem: Problem, net_data: Array, reference_truth: Array, bin_mask: BoolArray
) -> Iterator[ChannelStatistics]:
    """Yield the statistics of each channel that has any, over the measured bins of `bin_mask`."""
    fake_yields, stop = problem.fake_model.compute_fitted_yields(net_data), 0
    for channel, fake_yield in zip(problem.channels, fake_yields, strict=True):
        is_included = bin_mask[channel.bin_slice]
        start, stop = stop, stop + int(is_included.sum())
        if problem.response_errors and channel.simulation.has_variances and stop > start:
            terms = _propagate_cell_variances(
                problem, channel, reference_truth, fake_yield, is_included
            )
            statistics = ChannelStatistics(slice(start, stop), *terms)
            # Limit each bin's error to that of one event. Weights that cancel give larger relative
            # errors, which exp() would turn into absurd widths.
            yield statistics.scale_bins(np.maximum(statistics.compute_variances(), 1) ** -0.5)


def _propagate_cell_variances(
    problem: Problem,
    channel: Channel,
    reference_truth: Array,
    fake_yield: float,
    bin_mask: BoolArray,
) -> tuple[Array, Matrix, Matrix]:
    """Return the errors, W and X of `channel`, in its measured bins of `bin_mask`."""
    # The fakes are one more column. Its yield is zero unless the fakes are fitted.
    simulation, bin_count = channel.simulation, bin_mask.size
    rows, columns, cells, cell_variances = _list_cells_with_fakes(channel)
    is_fake = columns == reference_truth.size
    totals = np.append(simulation.truth, simulation.fakes.sum())
    total_errors = np.sqrt(np.append(simulation.truth_variances, simulation.fake_variances.sum()))
    column_weights = safe_divide(
        np.append(channel.luminosity_fraction * reference_truth, fake_yield), totals
    )
    signal = np.bincount(rows, cells * column_weights[columns], bin_count)
    signal = np.where(simulation.matched_measured > 0, signal, 0)

    # A cell changes the signal of its measured bin directly, and all bins through its total.
    wrt_cells = safe_divide(column_weights[columns], signal[rows])
    wrt_totals = -wrt_cells * cells * safe_divide(total_errors, totals)[columns]
    if problem.response_errors == "cells":
        wrt_cells, wrt_totals = wrt_cells * ~is_fake, 0 * wrt_totals
    else:  # the signal is divided by the acceptance, which depends on the same cells
        wrt_matched, wrt_fakes = problem.fake_model.differentiate_log_acceptance(channel)
        wrt_cells -= np.where(is_fake, wrt_fakes[rows], wrt_matched[rows]) * (signal[rows] != 0)
    errors = np.sqrt(np.bincount(rows, cell_variances * wrt_cells**2, bin_count))
    correlations = safe_divide(cell_variances * wrt_cells, errors[rows] * total_errors[columns])

    # A total that changes no included bin needs no column.
    is_stored = bin_mask[rows]
    has_effect = np.bincount(columns, is_stored & (wrt_totals != 0), totals.size) > 0
    is_stored &= has_effect[columns]
    indices = (
        np.cumsum(bin_mask)[rows[is_stored]] - 1,
        np.cumsum(has_effect)[columns[is_stored]] - 1,
    )
    shape = int(bin_mask.sum()), int(has_effect.sum())
    return (
        errors[bin_mask],
        build_matrix(*indices, wrt_totals[is_stored], shape),
        build_matrix(*indices, correlations[is_stored], shape),
    )


def _list_cells_with_fakes(channel: Channel) -> tuple[Array, Array, Array, Array]:
    """Return the row, column, count and variance of each cell. The fakes are the last column."""
    simulation = channel.simulation
    counts, variances = get_values(simulation.counts), get_values(simulation.count_variances)
    is_filled = (counts != 0) | (variances != 0)
    rows, columns, is_listed = list_cells(replace_values(simulation.counts, is_filled))
    bin_count, truth_count = simulation.counts.shape
    return (
        np.append(rows[is_listed], np.arange(bin_count)),
        np.append(columns[is_listed], np.full(bin_count, truth_count)),
        np.append(counts[is_filled], simulation.fakes),
        np.append(variances[is_filled], simulation.fake_variances),
    )
