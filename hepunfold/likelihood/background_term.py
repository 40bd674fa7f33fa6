"""One background's contribution to the expected counts, as a function of theta."""

from dataclasses import dataclass

import numpy as np

from hepunfold.likelihood.interpolation import NuisanceEffect
from hepunfold.typing import Array, IndexArray


@dataclass(frozen=True, eq=False)
class BackgroundTerm:
    """``exp(log_effect) * (nominal + additive_effect + stat_errors * theta[stat_indices])``.

    The factor multiplies the statistical fluctuations too, so that a fit cannot reduce their cost
    by pulling a normalization. Every method takes any leading axes of theta.

    Attributes
    ----------
    name
        The name of the background, or None for the subtracted fakes.
    bins
        The range of the likelihood's measured bins outside of which it is zero. The other
        attributes span this range, so a background of one channel costs only that channel's bins.
    nominal
        The expected counts.
    log_effect
        The logarithm of the product of its factors.
    additive_effect
        The variations that no moderate factor describes, such as those of an empty bin.
    stat_bins, stat_indices, stat_errors
        For each bin with a statistical uncertainty: its index in `nominal`, the index of its
        parameter in theta, and the change for one unit of that parameter.
    """

    name: str | None
    bins: slice
    nominal: Array
    log_effect: NuisanceEffect
    additive_effect: NuisanceEffect
    stat_bins: IndexArray
    stat_indices: IndexArray
    stat_errors: Array

    @property
    def is_constant(self) -> bool:
        """True if no parameter changes this background."""
        return (
            self.log_effect.is_empty and self.additive_effect.is_empty and not self.stat_bins.size
        )

    def compute_expected(self, theta: Array) -> Array:
        """Return the expected counts in `bins`. They broadcast against the axes of `theta`."""
        return self._compute_factors(theta) * self._compute_unscaled(theta)

    def add_vjp(self, theta: Array, weights: Array, product: Array) -> None:
        """Add ``weights[..., measured bin] @ jacobian`` to `product[..., nuisance parameter]`."""
        weights = weights[..., self.bins] * self._compute_factors(theta)
        product[..., self.stat_indices] += weights[..., self.stat_bins] * self.stat_errors
        if not self.additive_effect.is_empty:
            self.additive_effect.add_vjp(theta, weights, product)
        if not self.log_effect.is_empty:
            self.log_effect.add_vjp(theta, weights * self._compute_unscaled(theta), product)

    def add_systematic_jacobian(self, theta: Array, jacobian: Array) -> None:
        """Add the derivatives for the systematics to `jacobian[..., measured bin, parameter]`."""
        factors, jacobian = self._compute_factors(theta), jacobian[..., self.bins, :]
        if not self.additive_effect.is_empty:
            self.additive_effect.add_jacobian(theta, factors, jacobian)
        if not self.log_effect.is_empty:
            self.log_effect.add_jacobian(theta, factors * self._compute_unscaled(theta), jacobian)

    def compute_stat_slopes(self, theta: Array) -> Array:
        """Return the derivative of each of `stat_bins` with respect to its parameter."""
        return self._compute_factors(theta)[..., self.stat_bins] * self.stat_errors

    def _compute_factors(self, theta: Array) -> Array:
        if self.log_effect.is_empty:
            return np.ones_like(self.nominal)
        return self.log_effect.compute_factors(theta)

    def _compute_unscaled(self, theta: Array) -> Array:
        unscaled = self.nominal
        if self.stat_bins.size:
            unscaled = unscaled + np.zeros((*theta.shape[:-1], 1))
            unscaled[..., self.stat_bins] += theta[..., self.stat_indices] * self.stat_errors
        if not self.additive_effect.is_empty:
            unscaled = unscaled + self.additive_effect.evaluate(theta)
        return unscaled
