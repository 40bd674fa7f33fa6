"""The forward model ``expected = kappa(theta) * (R t) + b(theta)``, and its derivatives.

kappa is a product of log-normal factors, and b is a sum of backgrounds with factors of their own.
Every method takes any leading axes; the last axis runs over parameters or bins.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from hepunfold.likelihood.background_term import BackgroundTerm
from hepunfold.likelihood.interpolation import NuisanceEffect, exponentiate_in_place
from hepunfold.likelihood.parameters import ParameterKind, ParameterSet
from hepunfold.likelihood.simulation_statistics import SignalStatistics
from hepunfold.linalg import safe_divide, split_rows
from hepunfold.matrices import (
    clip_negative,
    compute_column_sums,
    is_sparse,
    list_cells,
    multiply_vectors,
    scale_columns,
)
from hepunfold.typing import Array, BoolArray, IndexArray, Matrix

# A systematic whose even effect is this many times its odd effect has a saddle point at theta = 0.
SADDLE_EFFECT_RATIO = 20


class Linearization(NamedTuple):
    """The first-order expansion of the model in the retained parameters of (theta, y)."""

    expected: Array
    jacobian: Array  # of `expected`, as [..., measured bin, parameter]
    truth_jacobian_wrt_theta: Array  # at fixed y, as [..., yield parameter, nuisance parameter]


@dataclass(frozen=True, eq=False)
class Model:
    """The expected counts in the measured bins of the likelihood, given (theta, t).

    Attributes
    ----------
    parameters
        The description of (theta, t).
    measured_bin_indices
        The problem's flat measured bins that are in the likelihood.
    response
        R[measured bin, yield parameter], divided by the acceptance of the fake model. Only that of
        a structured model may be sparse.
    signal_effect
        ln kappa, the logarithm of the factor on the folded signal.
    backgrounds
        The backgrounds, followed by any subtracted fakes.
    statistics
        In a structured model, the logarithm of one more factor on the folded signal, from the
        statistics of the simulation. It is not part of kappa or g, so t does not depend on the
        eliminated parameters. Other models have these statistics in `signal_effect`.
    """

    parameters: ParameterSet
    measured_bin_indices: IndexArray
    response: Matrix
    signal_effect: NuisanceEffect
    backgrounds: tuple[BackgroundTerm, ...]
    statistics: SignalStatistics | None = None

    def replace_yield_bounds(self, bounds: Array) -> Self:
        """Return a copy whose bounds on t are `bounds[lower or upper, yield parameter]`."""
        return replace(self, parameters=self.parameters.replace_yield_bounds(bounds))

    def append_interpolated_bins(self, truth_bins: IndexArray) -> Self:
        """Return a copy with parameters for `truth_bins`, on which no measured bin depends."""
        return replace(
            self,
            parameters=self.parameters.append_interpolated_bins(truth_bins),
            response=append_columns(self.response, np.zeros((self.bin_count, truth_bins.size))),
        )

    def scale_stat_errors(self, factors: Array) -> Self:
        """Multiply the statistical error of each bin's ln(signal) by `factors`."""
        if self.statistics:
            return replace(self, statistics=self.statistics.scale_bins(factors))
        coefficients = self.signal_effect.odd_coefficients.copy()
        coefficients[self._is_stat_row] *= factors
        effect = replace(self.signal_effect, odd_coefficients=coefficients)
        return replace(self, signal_effect=effect)

    @property
    def bin_count(self) -> int:
        """The number of measured bins."""
        return self.measured_bin_indices.size

    @property
    def is_structured(self) -> bool:
        """True if the statistics are eliminated, and the response may be sparse."""
        return self.parameters.eliminates_statistics

    @property
    def has_signal_effects(self) -> bool:
        """True if kappa depends on theta."""
        return not self.signal_effect.is_empty

    @cached_property
    def effects(self) -> list[NuisanceEffect]:
        """The logarithmic and additive effects on the signal and on all backgrounds."""
        return [
            self.signal_effect,
            *(background.log_effect for background in self.backgrounds),
            *(background.additive_effect for background in self.backgrounds),
        ]

    @cached_property
    def is_asymmetric(self) -> bool:
        """True if any systematic has asymmetric variations."""
        return any(effect.is_asymmetric for effect in self.effects)

    @cached_property
    def is_linear(self) -> bool:
        """True if the expected counts are linear in (theta, t)."""
        has_factors = any(not background.log_effect.is_empty for background in self.backgrounds)
        return not (self.has_signal_effects or self.statistics or has_factors or self.is_asymmetric)

    @cached_property
    def log_factor_slopes(self) -> Array:
        """The largest derivative of the logarithm of any factor, for each nuisance parameter."""
        slopes = np.zeros(self.parameters.nuisance_count)
        if self.statistics:
            slopes[self._stat_slice] = self.statistics.compute_max_slopes()
        for effect in self.signal_effect, *(term.log_effect for term in self.backgrounds):
            sizes = np.zeros_like(slopes)
            odd = effect.odd_coefficients  # its absolute value would be a large temporary array
            sizes[effect.odd_indices] = np.maximum(odd.max(1), -odd.min(1))
            sizes[effect.even_indices] += np.abs(effect.even_coefficients).max(1)
            slopes = np.maximum(slopes, sizes)
        return slopes

    @cached_property
    def has_saddle(self) -> BoolArray:
        """True for the nuisance parameters whose up and down variations are nearly equal."""
        has_saddle = np.zeros(self.parameters.nuisance_count, dtype=bool)
        for effect in self.effects:
            odd_rows = effect.odd_indices.searchsorted(effect.even_indices)
            odd_size = np.abs(effect.odd_coefficients[odd_rows]).sum(1)
            even_size = np.abs(effect.even_coefficients).sum(1)
            has_saddle[effect.even_indices] |= even_size > SADDLE_EFFECT_RATIO * odd_size
        return has_saddle

    @cached_property
    def variable_backgrounds(self) -> list[BackgroundTerm]:
        """The backgrounds that depend on theta."""
        return [background for background in self.backgrounds if not background.is_constant]

    @cached_property
    def _constant_background(self) -> Array:
        total = np.zeros(self.bin_count)
        for background in self.backgrounds:
            if background.is_constant:
                total[background.bins] += background.nominal
        return total

    @cached_property
    def migration_fractions(self) -> Matrix:
        """The positive part of R, with each column normalized to a sum of 1."""
        positive = clip_negative(self.response)
        return scale_columns(positive, safe_divide(1, compute_column_sums(positive)))

    @cached_property
    def _transposed_response(self) -> Matrix:
        return self.response.T

    @cached_property
    def _transposed_fractions(self) -> Matrix:
        return self.migration_fractions.T

    @cached_property
    def _interpolated_columns(self) -> slice:
        return self.parameters.get_yield_columns(ParameterKind.INTERPOLATED_BIN)

    @cached_property
    def _stat_slice(self) -> slice:
        return self.parameters.get_slice(ParameterKind.SIGNAL_STAT)

    @cached_property
    def _is_stat_row(self) -> BoolArray:
        return self.signal_effect.odd_indices >= self._stat_slice.start

    def compute_signal_factors(self, theta: Array) -> Array:
        """Return kappa, the factor on the folded signal in each measured bin."""
        if self.signal_effect.is_empty:
            return np.ones((*theta.shape[:-1], self.bin_count))
        return self.signal_effect.compute_factors(theta)

    def compute_total_factors(self, theta: Array, signal_factors: Array) -> Array:
        """Return `signal_factors` times the factor from any `statistics`."""
        if not self.statistics:
            return signal_factors
        log_factors = self.statistics.evaluate(theta[..., self._stat_slice])
        return signal_factors * exponentiate_in_place(log_factors)

    def compute_yield_scale(self, signal_factors: Array) -> Array:
        """Return ``g_k = sum_j kappa_j R_jk / sum_j R_jk``, or 1 for an interpolated bin."""
        yield_scale = multiply_vectors(self._transposed_fractions, signal_factors)
        yield_scale[..., self._interpolated_columns] = 1
        return yield_scale

    def compute_background(self, theta: Array) -> Array:
        """Return b, which broadcasts against the leading axes of `theta`."""
        if not self.variable_backgrounds:
            return self._constant_background
        total = self._constant_background + np.zeros((*theta.shape[:-1], 1))
        for background in self.variable_backgrounds:
            total[..., background.bins] += background.compute_expected(theta)
        return total

    def compute_signal(
        self, theta: Array, truth: Array, signal_factors: Array | None = None
    ) -> Array:
        """Return the folded signal. Pass `signal_factors` if they are already computed."""
        signal = multiply_vectors(self.response, truth)
        if not (self.has_signal_effects or self.statistics):
            return signal
        if signal_factors is None:
            signal_factors = self.compute_signal_factors(theta)
        return signal * self.compute_total_factors(theta, signal_factors)

    def compute_expected(
        self, theta: Array, truth: Array, signal_factors: Array | None = None
    ) -> Array:
        """Return the expected counts. Pass `signal_factors` if they are already computed."""
        return self.compute_signal(theta, truth, signal_factors) + self.compute_background(theta)

    def compute_log_signal_variances(self) -> Array:
        """Return the variance of each bin's ln(signal) from the statistics of the simulation."""
        if self.statistics:
            return self.statistics.compute_variances()
        return (self.signal_effect.odd_coefficients[self._is_stat_row] ** 2).sum(0)

    def compute_background_stat_slopes(self, theta: Array) -> tuple[IndexArray, IndexArray, Array]:
        """Return the derivatives for the statistics of the backgrounds and subtracted fakes.

        Returns
        -------
        indices, bins, slopes
            For each such parameter: its index in theta, the one measured bin that it changes, and
            the derivative, along the last axis.
        """
        rows = self.parameters.get_slice(ParameterKind.FAKE_STAT, ParameterKind.BACKGROUND_STAT)
        indices = np.arange(rows.start, rows.stop)
        bins, slopes = np.zeros_like(indices), np.zeros((*theta.shape[:-1], indices.size))
        for background in self.variable_backgrounds:
            columns = background.stat_indices - rows.start
            bins[columns] = background.bins.start + background.stat_bins
            slopes[..., columns] += background.compute_stat_slopes(theta)
        return indices, bins, slopes

    def compute_systematic_effects(self, truth: Array) -> tuple[Array, Array, Array]:
        """Return three changes of the expected counts, each as [systematic, measured bin].

        They are the odd and the even change, and the odd change times the largest logarithm of
        its factors, which is the size of the second-order terms.
        """
        count = len(self.parameters.systematic_names)
        odd, second_order = np.zeros((2, count, self.bin_count))
        for effect, bins, counts in self._list_effects(truth):
            row_count = effect.odd_indices.searchsorted(count)
            rows, values = effect.odd_indices[:row_count], effect.odd_coefficients[:row_count]
            changes = values if counts is None else values * counts
            odd[rows, bins] += changes
            if counts is not None:
                second_order[rows, bins] += changes * np.abs(values).max(1, keepdims=True)
        return odd, self.compute_even_effects(truth), second_order

    def compute_even_effects(self, truth: Array) -> Array:
        """Return the even change of the expected counts, as [systematic, measured bin]."""
        even = np.zeros((len(self.parameters.systematic_names), self.bin_count))
        for effect, bins, counts in self._list_effects(truth):
            values = effect.even_coefficients
            even[effect.even_indices, bins] += values if counts is None else values * counts
        return even

    def _list_effects(self, truth: Array) -> list[tuple[NuisanceEffect, slice, Array | None]]:
        """Return each effect, its bins, and the counts that it multiplies unless it is additive."""
        return [
            (self.signal_effect, slice(None), self.response @ truth),
            *((term.log_effect, term.bins, term.nominal) for term in self.backgrounds),
            *((term.additive_effect, term.bins, None) for term in self.backgrounds),
        ]

    def compute_signal_factor_vjp(
        self, theta: Array, signal_factors: Array, weights: Array
    ) -> Array:
        """Return ``weights @ d kappa / d theta``."""
        product = _create_product(theta, weights)
        self.signal_effect.add_vjp(theta, weights * signal_factors, product)
        return product

    def compute_background_vjp(self, theta: Array, weights: Array) -> Array:
        """Return ``weights @ d b / d theta``."""
        product = _create_product(theta, weights)
        for background in self.variable_backgrounds:
            background.add_vjp(theta, weights, product)
        return product

    def compute_vjp(
        self, theta: Array, truth: Array, signal_factors: Array, weights: Array
    ) -> Array:
        """Return the product of `weights` with the Jacobian for all parameters, without it."""
        wrt_theta = self.compute_background_vjp(theta, weights)
        weights = weights * self.compute_total_factors(theta, signal_factors)
        if self.has_signal_effects or self.statistics:
            wrt_log_signal = weights * multiply_vectors(self.response, truth)
            self.signal_effect.add_vjp(theta, wrt_log_signal, wrt_theta)
            if self.statistics:
                wrt_theta[..., self._stat_slice] = self.statistics.compute_vjp(wrt_log_signal)
        wrt_truth = multiply_vectors(self._transposed_response, weights)
        return np.concatenate([wrt_theta, wrt_truth], axis=-1)

    def compute_jacobian(self, theta: Array, truth: Array) -> Array:
        """Return ``d expected / d (theta, t)``, as [..., measured bin, retained parameter]."""
        factors = self.compute_total_factors(theta, self.compute_signal_factors(theta))
        jacobian = np.zeros((*factors.shape, self.parameters.retained.size))
        signal = factors * multiply_vectors(self.response, truth)
        self.signal_effect.add_jacobian(theta, signal, jacobian)
        self._complete_jacobian(theta, factors, jacobian)
        return jacobian

    def linearize(self, theta: Array, yields: Array) -> Linearization:
        """Expand the model to first order in (theta, y)."""
        retained = self.parameters.retained
        signal_factors = self.compute_signal_factors(theta)
        yield_scale = self.compute_yield_scale(signal_factors)
        truth = yields / yield_scale
        factors = self.compute_total_factors(theta, signal_factors)
        folded = multiply_vectors(self.response, truth)

        # The columns of theta first hold d kappa / d theta, as a large model has no memory for
        # another array of this size. The chain rule for t = y / g(theta) needs that derivative.
        jacobian = np.zeros((*factors.shape, retained.size))
        wrt_theta = jacobian[..., retained.nuisance_slice]
        self.signal_effect.add_jacobian(theta, signal_factors, wrt_theta)
        truth_jacobian_wrt_theta = np.empty((*truth.shape, retained.nuisance_count))
        for columns in split_rows(retained.nuisance_count, 2 * factors.size):
            block = wrt_theta[..., columns].mT
            wrt_truth = multiply_vectors(self._transposed_fractions, block)
            wrt_truth *= -(truth / yield_scale)[..., None, :]
            truth_jacobian_wrt_theta[..., columns] = wrt_truth.mT
            block *= (folded / signal_factors)[..., None, :]
            block += multiply_vectors(self.response, wrt_truth)
            block *= factors[..., None, :]

        self._complete_jacobian(theta, factors, jacobian)
        jacobian[..., retained.yield_slice] /= yield_scale[..., None, :]
        expected = factors * folded + self.compute_background(theta)
        return Linearization(expected, jacobian, truth_jacobian_wrt_theta)

    def _complete_jacobian(self, theta: Array, factors: Array, jacobian: Array) -> None:
        """Add the derivatives of the backgrounds, and those with respect to t, to `jacobian`."""
        for background in self.variable_backgrounds:
            background.add_systematic_jacobian(theta, jacobian)
        if self.variable_backgrounds and not self.is_structured:
            indices, bins, slopes = self.compute_background_stat_slopes(theta)
            jacobian[..., bins, indices] += slopes
        wrt_truth = jacobian[..., self.parameters.retained.yield_slice]
        if is_sparse(self.response):
            rows, columns, values = list_cells(self.response)
            wrt_truth[..., rows, columns] = factors[..., rows] * values
        else:
            np.multiply(factors[..., None], self.response, out=wrt_truth)


def append_columns(response: Matrix, columns: Array) -> Matrix:
    """Return `response` followed by dense `columns`, with the type of `response`."""
    if not is_sparse(response):
        return np.column_stack([response, columns])
    from scipy import sparse

    return sparse.hstack([response, sparse.csr_array(columns)], format="csr")


def _create_product(theta: Array, weights: Array) -> Array:
    """Return zeros with the shape of the product of `weights` with a Jacobian for `theta`."""
    if theta.shape[:-1] == weights.shape[:-1]:
        return np.zeros(theta.shape)
    return np.zeros(np.broadcast_shapes(theta.shape, (*weights.shape[:-1], 1)))
