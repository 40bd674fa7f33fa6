"""Eliminate the statistics of the simulation from a Newton system, by their sparsity.

Let J and S be the Jacobians of the expected counts for the retained and for the eliminated
parameters, and p the precision of each measured bin. The eliminated parameters have unit
constraints, so the Schur complement of their block of the Hessian is ``J' K J``, with::

    K = (diag(1 / p) + S S')^-1

That is the precision of the data when the statistics of the simulation are added to their
covariance. In the terms of `simulation_statistics`, and in the units of the data, one channel has
``S S' = diag(d) - U U' + V V'`` with sparse U and V, of one column for each truth total. Applying
the Woodbury identity to U and then to V leaves two dense matrices of truth by truth bins for each
channel, and none of measured by measured bins. All arrays are in the likelihood's standard units.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from hepunfold.likelihood.distributions import Likelihood
from hepunfold.likelihood.model import Model
from hepunfold.likelihood.parameters import ParameterKind, ParameterSet
from hepunfold.likelihood.simulation_statistics import ChannelStatistics, SignalStatistics
from hepunfold.linalg import (
    MATRIX_POWER_RANK_RTOL,
    GramAccumulator,
    factorize_inverse,
    factorize_semidefinite,
    split_covariance,
    split_rows,
    to_dense,
)
from hepunfold.matrices import multiply_vectors, scale_rows
from hepunfold.typing import Array, IndexArray, Matrix


class _Posterior(Protocol):
    @property
    def model(self) -> Model: ...

    @property
    def likelihood(self) -> Likelihood: ...


class Evaluation(Protocol):
    """The attributes of a `ModelEvaluation` that the elimination reads."""

    @property
    def posterior(self) -> _Posterior:
        """The model and the likelihood."""

    @property
    def theta(self) -> Array:
        """The nuisance parameters, as [point, parameter]."""

    @property
    def truth(self) -> Array:
        """The yield parameters, as [point, parameter]."""


@dataclass(frozen=True, eq=False)
class Elimination:
    """The data's part of a Newton system. This base class eliminates no parameter.

    Attributes
    ----------
    jacobian
        J, as [..., measured bin, retained parameter].
    precision
        p, as [..., measured bin].
    """

    jacobian: Array
    precision: Array

    @property
    def precision_diagonal(self) -> Array:
        """The diagonal of K."""
        return self.precision

    @property
    def log_determinant(self) -> float:
        """``ln det(1 + S' diag(p) S)``, of the Hessian of the eliminated parameters."""
        return 0.0

    @property
    def noise_size(self) -> int:
        """The number of normal variables that `transform_noise` maps to one draw."""
        return 0

    @property
    def stat_variances(self) -> Array | float:
        """The diagonal of ``S S'``."""
        return 0.0

    def compute_information(self) -> Array:
        """Return ``J' K J``."""
        return _accumulate_weighted_rows(self.jacobian, self.precision).compute_total()

    def whiten_jacobian(self) -> Array:
        """Return A[row, retained parameter], for which ``A' A = J' K J``."""
        return self.jacobian * np.sqrt(self.precision)[..., None]

    def apply_precision(self, residuals: Array) -> Array:
        """Return ``residuals @ K``."""
        return residuals * self.precision

    def reduce_gradient(self, gradients: Array) -> Array:
        """Convert gradients for all parameters to the right-hand sides of the reduced system."""
        return gradients

    def expand_step(self, steps: Array, gradients: Array | None = None) -> Array:
        """Return `steps` of the retained parameters, with the Newton steps of the others.

        Without `gradients`, these are their conditional means, given `steps`.
        """
        return steps

    def solve(self, gradients: Array, solve_reduced: Callable[[Array], Array]) -> Array:
        """Return the Newton steps of all parameters, given a solver of the reduced system."""
        return self.expand_step(solve_reduced(self.reduce_gradient(gradients)), gradients)

    def compute_jvp(self, steps: Array) -> Array:
        """Return the change of the expected counts for `steps` of all parameters."""
        return np.matvec(self.jacobian, steps)

    def compute_vjp(self, weights: Array) -> Array:
        """Return the product of `weights` with the Jacobian for all parameters."""
        return np.vecmat(weights, self.jacobian)

    def compute_stat_jvp(self, steps: Array) -> Array:
        """Return ``steps @ S'``."""
        return np.zeros((*steps.shape[:-1], self.precision.shape[-1]))

    def compute_stat_vjp(self, weights: Array) -> Array:
        """Return ``weights @ S``."""
        return weights[..., :0]

    def transform_noise(self, normals: Array) -> Array:
        """Map standard `normals[..., noise_size]` to draws of the eliminated parameters.

        The draws are relative to the conditional means that `expand_step` returns.
        """
        return normals

    def compute_expected_variances(self, covariance_factor: Array) -> Array:
        """Return the variance of each bin's expectation, given F of the retained covariance F'F."""
        changes = self.jacobian @ covariance_factor.mT
        return np.vecdot(changes, changes)


@dataclass(frozen=True, eq=False)
class _ChannelUpdate:
    """The Woodbury terms of one channel: ``K = k + k (A' A - B' B) k``, with diagonal k.

    ``A = direct_factor @ U'`` and ``B = total_factor @ (V' + coupling' @ A)``, for the inverse
    Cholesky factors of ``1 - U' k U`` and of ``1 + V' k V + coupling' @ coupling``.
    """

    bins: slice
    direct: Matrix  # U
    total: Matrix  # V
    direct_factor: Array
    total_factor: Array
    coupling: Array  # A k V

    @classmethod
    def from_statistics(cls, statistics: ChannelStatistics, signal: Array, weights: Array) -> Self:
        """Factorize for the `signal` and the diagonal `weights` k of all measured bins."""
        signal, weights = signal[statistics.bins], weights[statistics.bins]
        direct, total = (scale_rows(term, signal) for term in statistics.covariance_terms)
        weighted_direct = scale_rows(direct, weights).T
        direct_information = to_dense(weighted_direct @ direct)
        direct_factor = factorize_inverse(np.eye(direct.shape[1]) - direct_information)
        coupling = direct_factor @ to_dense(weighted_direct @ total)
        total_information = to_dense(scale_rows(total, weights).T @ total) + coupling.T @ coupling
        total_factor = factorize_inverse(np.eye(total.shape[1]) + total_information)
        return cls(statistics.bins, direct, total, direct_factor, total_factor, coupling)

    def project(self, direct_sums: Array, total_sums: Array) -> tuple[Array, Array]:
        """Return ``v @ A'`` and ``v @ B'``, given ``v @ U`` and ``v @ V``."""
        positive = direct_sums @ self.direct_factor.T
        return positive, (total_sums + positive @ self.coupling) @ self.total_factor.T

    def apply(self, vectors: Array) -> Array:
        """Return ``vectors @ (A' A - B' B)``."""
        sums = (multiply_vectors(matrix, vectors) for matrix in self._transposes)
        positive, negative = self.project(*sums)
        negative = negative @ self.total_factor
        positive = (positive - negative @ self.coupling.T) @ self.direct_factor
        return multiply_vectors(self.direct, positive) - multiply_vectors(self.total, negative)

    def compute_diagonal(self) -> Array:
        """Return the diagonal of ``A' A - B' B``."""
        diagonal = np.empty(self.direct.shape[0])
        for rows in split_rows(*self.direct.shape):
            positive, negative = self.project(self.direct[rows], to_dense(self.total[rows]))
            diagonal[rows] = np.vecdot(positive, positive) - np.vecdot(negative, negative)
        return diagonal

    @cached_property
    def _transposes(self) -> tuple[Matrix, Matrix]:
        return self.direct.T, self.total.T


@dataclass(frozen=True, eq=False)
class StatisticsElimination(Elimination):
    """The elimination at one point. Its arrays have no leading axes, but arguments may have one.

    Attributes
    ----------
    statistics, signal
        The factors on the folded signal, and that signal.
    background_bins, background_slopes
        The measured bin that each of the other eliminated parameters changes, and the derivative.
    """

    parameters: ParameterSet
    statistics: SignalStatistics
    signal: Array
    background_bins: IndexArray
    background_slopes: Array

    @cached_property
    def precision_diagonal(self) -> Array:
        """The diagonal of K."""
        return self._weights + self._weights**2 * self._update_diagonal

    @cached_property
    def log_determinant(self) -> float:
        """``ln det(1 + S' diag(p) S)``, of the Hessian of the eliminated parameters."""
        diagonals = [self._data_fractions**0.5]
        for update in self._updates:
            diagonals += [np.diag(update.direct_factor), np.diag(update.total_factor)]
        return float(-2 * np.log(np.concatenate(diagonals)).sum())

    @property
    def noise_size(self) -> int:
        """The number of normal variables that `transform_noise` maps to one draw."""
        return self.parameters.eliminated_count + self.precision.size

    @cached_property
    def stat_variances(self) -> Array:
        """The diagonal of ``S S'``."""
        return self._background_variances + self.signal**2 * self.statistics.compute_variances()

    def compute_information(self) -> Array:
        """Return ``J' K J``."""
        added = _accumulate_weighted_rows(self.jacobian, self._weights)
        subtracted = GramAccumulator(self.jacobian.shape[1])
        for update in self._updates:
            weights, jacobian = self._weights[update.bins], self.jacobian[update.bins]
            sums = (
                scale_rows(item, weights).T @ jacobian for item in (update.direct, update.total)
            )
            positive, negative = update.project(*(item.T for item in sums))
            added.add_rows(positive.T)
            subtracted.add_rows(negative.T)
        information = added.compute_total()
        information -= subtracted.compute_total()
        return information

    def whiten_jacobian(self) -> Array:
        """Return A[row, retained parameter], for which ``A' A = J' K J``."""
        normalized, norms = split_covariance(self.compute_information())
        return factorize_semidefinite(normalized, MATRIX_POWER_RANK_RTOL) * norms

    def apply_precision(self, residuals: Array) -> Array:
        """Return ``residuals @ K``."""
        return self._add_updates(residuals) * self._weights

    def reduce_gradient(self, gradients: Array) -> Array:
        """Convert gradients for all parameters to the right-hand sides of the reduced system."""
        changes = self.compute_stat_jvp(gradients[..., self.parameters.eliminated_slice])
        return (
            self.parameters.select_retained(gradients)
            - self.apply_precision(changes) @ self.jacobian
        )

    def expand_step(self, steps: Array, gradients: Array | None = None) -> Array:
        """Return `steps` of the retained parameters, with the Newton steps of the others.

        Without `gradients`, these are their conditional means, given `steps`.
        """
        changes = steps @ self.jacobian.T
        if gradients is None:
            stat_steps = -self.compute_stat_vjp(self.apply_precision(changes))
        else:
            stat_gradients = gradients[..., self.parameters.eliminated_slice]
            stat_steps = self._solve_statistics(stat_gradients, changes)
        return self.parameters.expand_retained(steps, stat_steps)

    def compute_jvp(self, steps: Array) -> Array:
        """Return the change of the expected counts for `steps` of all parameters."""
        stat_changes = self.compute_stat_jvp(steps[..., self.parameters.eliminated_slice])
        return self.parameters.select_retained(steps) @ self.jacobian.T + stat_changes

    def compute_vjp(self, weights: Array) -> Array:
        """Return the product of `weights` with the Jacobian for all parameters."""
        wrt_statistics = self.compute_stat_vjp(weights)
        return self.parameters.expand_retained(weights @ self.jacobian, wrt_statistics)

    def transform_noise(self, normals: Array) -> Array:
        """Map standard `normals[..., noise_size]` to draws of the eliminated parameters.

        The draws are relative to the conditional means that `expand_step` returns.
        """
        # The covariance of these gradients is the Hessian, so that of the steps is its inverse.
        gradients, scores = np.split(normals, [self.parameters.eliminated_count], -1)
        scores = scores * np.sqrt(self.precision)
        return self._solve_statistics(gradients + self.compute_stat_vjp(scores))

    def compute_expected_variances(self, covariance_factor: Array) -> Array:
        """Return the variance of each bin's expectation, given F of the retained covariance F'F."""
        variances = -self._update_diagonal
        for rows in split_rows(len(covariance_factor), self.precision.size):
            changes = self._add_updates(covariance_factor[rows] @ self.jacobian.T)
            variances += np.einsum("ij,ij->j", changes, changes)
        return self._data_fractions * (self._direct_variances + self._data_fractions * variances)

    def _solve_statistics(self, gradients: Array, changes: Array | float = 0.0) -> Array:
        """Return the steps of the eliminated parameters, given other `changes` of the counts."""
        weights = self.apply_precision(self.compute_stat_jvp(gradients) + changes)
        return gradients - self.compute_stat_vjp(weights)

    def compute_stat_jvp(self, steps: Array) -> Array:
        """Return ``steps @ S'``."""
        background_start = steps.shape[-1] - self.background_bins.size
        changes = self.statistics.evaluate(steps[..., :background_start]) * self.signal
        background_changes = steps[..., background_start:] * self.background_slopes
        # A bin can have two parameters: that of its subtracted fakes and that of its backgrounds.
        fakes = self.parameters.get_slice(ParameterKind.FAKE_STAT)
        for columns in slice(fakes.stop - fakes.start), slice(fakes.stop - fakes.start, None):
            changes[..., self.background_bins[columns]] += background_changes[..., columns]
        return changes

    def compute_stat_vjp(self, weights: Array) -> Array:
        """Return ``weights @ S``."""
        wrt_backgrounds = weights[..., self.background_bins] * self.background_slopes
        wrt_signal = self.statistics.compute_vjp(weights * self.signal)
        return np.concatenate([wrt_signal, wrt_backgrounds], -1)

    def _add_updates(self, residuals: Array) -> Array:
        """Return ``residuals @ K / k``, which is also defined where k is 0."""
        updated, weighted = residuals.copy(), residuals * self._weights
        for update in self._updates:
            updated[..., update.bins] += update.apply(weighted[..., update.bins])
        return updated

    @cached_property
    def _background_variances(self) -> Array:
        return np.bincount(self.background_bins, self.background_slopes**2, self.signal.size)

    @cached_property
    def _direct_variances(self) -> Array:
        """D."""
        variances = self._background_variances.astype(float)
        for channel in self.statistics.channels:
            variances[channel.bins] += (self.signal[channel.bins] * channel.errors) ** 2
        return variances

    @cached_property
    def _data_fractions(self) -> Array:
        """The fraction of ``1 / p + d`` that is the variance of the data."""
        return 1 / (1 + self.precision * self._direct_variances)

    @cached_property
    def _weights(self) -> Array:
        """``k = 1 / (1 / p + d)``."""
        return self.precision * self._data_fractions

    @cached_property
    def _updates(self) -> list[_ChannelUpdate]:
        return [
            _ChannelUpdate.from_statistics(channel, self.signal, self._weights)
            for channel in self.statistics.channels
            if channel.correlations.shape[1]
        ]

    @cached_property
    def _update_diagonal(self) -> Array:
        diagonal = np.zeros(self.signal.size)
        for update in self._updates:
            diagonal[update.bins] = update.compute_diagonal()
        return diagonal


def eliminate_statistics(evaluation: Evaluation, jacobian: Array, precision: Array) -> Elimination:
    """Return the elimination at `evaluation`, which has a single point if it eliminates anything.

    Parameters
    ----------
    jacobian, precision
        J and p, with or without the axis of the points. p may be 0.
    """
    model, likelihood = evaluation.posterior.model, evaluation.posterior.likelihood
    if not model.parameters.eliminated_count:
        return Elimination(jacobian, precision)
    (theta,), (truth,) = evaluation.theta, evaluation.truth
    inverse_units = likelihood.standardize(np.ones(model.bin_count)).ravel()
    _, bins, slopes = model.compute_background_stat_slopes(theta)
    return StatisticsElimination(
        jacobian.reshape(jacobian.shape[-2:]),
        precision.ravel(),
        model.parameters,
        model.statistics or SignalStatistics((), model.bin_count),
        model.compute_signal(theta, truth) * inverse_units,
        bins,
        slopes * inverse_units[bins],
    )


@dataclass(frozen=True, eq=False)
class InverseHessian:
    """The inverse Hessian of all parameters at one point, for ``gradients @ inverse_hessian``.

    Attributes
    ----------
    factor
        F, for which ``F.T @ F`` is the block of the retained parameters. A parameter whose column
        is zero is fixed.
    """

    factor: Array
    elimination: Elimination

    __array_ufunc__ = None  # NumPy then calls `__rmatmul__`

    @cached_property
    def matrix(self) -> Array:
        """The block of the retained parameters."""
        return self.factor.T @ self.factor

    def __rmatmul__(self, gradients: Array) -> Array:
        return self.elimination.solve(gradients, self._solve_reduced)

    def _solve_reduced(self, gradients: Array) -> Array:
        if gradients.size == gradients.shape[-1]:  # one point does not amortize `matrix`
            return gradients @ self.factor.T @ self.factor
        return gradients @ self.matrix


def _accumulate_weighted_rows(jacobian: Array, weights: Array) -> GramAccumulator:
    """Start a sum with ``J' diag(weights) J``, without a weighted copy of a large J."""
    accumulator = GramAccumulator(jacobian.shape[-1])
    for rows in split_rows(*jacobian.shape[-2:]):
        accumulator.add_rows(jacobian[..., rows, :] * np.sqrt(weights[..., rows, None]))
    return accumulator
