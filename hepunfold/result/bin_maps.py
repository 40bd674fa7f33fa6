"""The functions of a spectrum that `Result` applies: sums of scaled bins, and normalizations.

Each acts on the last axis of an array.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.typing import Array, IndexArray

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_DENSE_CELLS = 2000  # up to it, a dense product takes less than the overhead of a sparse one


@dataclass(frozen=True, eq=False)
class Summation:
    """Add each bin, times its positive factor, to its target. The target `size` discards a bin."""

    target_indices: IndexArray
    factors: Array
    size: int

    @classmethod
    def from_factors(cls, factors: Array) -> Self:
        """Return the map that only scales each bin."""
        return cls(np.arange(factors.size), factors, factors.size)

    @classmethod
    def from_selection(cls, bin_indices: IndexArray, bin_count: int) -> Self:
        """Return the map that selects `bin_indices` of `bin_count` bins."""
        target_indices = np.full(bin_count, bin_indices.size)
        target_indices[bin_indices] = np.arange(bin_indices.size)
        return cls(target_indices, np.ones(bin_count), bin_indices.size)

    def apply(self, spectra: Array) -> Array:
        """Return the sums."""
        if spectra.ndim == 1:  # 20 times faster, and Minuit evaluates one spectrum at a time
            return np.bincount(self.target_indices, spectra * self.factors, self.size + 1)[:-1]
        if isinstance(spectra, np.ndarray) and self.factors.size * self.size <= MAX_DENSE_CELLS:
            return spectra @ self._dense_matrix
        return spectra @ self._matrix.T

    def apply_vjp(self, spectra: Array, weights: Array) -> Array:
        """Return ``weights @ jacobian``, which does not depend on `spectra`."""
        is_retained = self.target_indices < self.size
        return weights.take(self.target_indices, -1, mode="clip") * (self.factors * is_retained)

    def transform_maxima(self, maxima: Array) -> Array:
        """Return the maximum of each sum, if the maximum of a bin leaves the others at 0."""
        sums = np.zeros(self.size + 1)
        np.maximum.at(sums, self.target_indices, maxima * self.factors)
        return sums[:-1]

    @cached_property
    def _dense_matrix(self) -> Array:
        return np.equal.outer(self.target_indices, np.arange(self.size)) * self.factors[:, None]

    @cached_property
    def _matrix(self) -> csr_array:
        from scipy.sparse import csr_array

        bin_count = self.target_indices.size
        coordinates = self.target_indices, np.arange(bin_count)
        return csr_array((self.factors, coordinates), shape=(self.size + 1, bin_count))[:-1]


@dataclass(frozen=True, eq=False)
class Normalization:
    """Divide each bin by the total of the bins with the same slice index.

    The input is a density over `volumes` and the output one over `new_volumes`; both are ones
    for counts.
    """

    slice_indices: IndexArray
    volumes: Array
    new_volumes: Array

    def integrate_slices(self, spectra: Array) -> Array:
        """Return the total of each bin's slice."""
        return self._slice_summation.apply(spectra * self.volumes)[..., self.slice_indices]

    def apply(self, spectra: Array) -> Array:
        """Return the normalized spectra, with zeros in an empty slice."""
        return safe_divide(
            spectra * self.volumes / self.new_volumes, self.integrate_slices(spectra)
        )

    def apply_jvp(self, spectrum: Array, changes: Array) -> Array:
        """Apply the quotient rule at `spectrum` to `changes`, without the dense Jacobian."""
        inverse_totals = safe_divide(1, self.integrate_slices(spectrum))
        total_terms = self.integrate_slices(changes) * (self.apply(spectrum) * inverse_totals)
        return changes * (self.volumes / self.new_volumes * inverse_totals) - total_terms

    def apply_vjp(self, spectra: Array, weights: Array) -> Array:
        """Return ``weights @ jacobian`` at `spectra`."""
        sums = self._slice_summation.apply(weights * self.apply(spectra))[..., self.slice_indices]
        numerators = (weights / self.new_volumes - sums) * self.volumes
        return safe_divide(numerators, self.integrate_slices(spectra))

    def transform_maxima(self, maxima: Array) -> Array:
        """Return the value of each bin if it is the only filled bin of its slice."""
        return 1 / self.new_volumes

    @cached_property
    def _slice_summation(self) -> Summation:
        slice_count = int(self.slice_indices.max()) + 1
        return Summation(self.slice_indices, np.ones(self.slice_indices.size), slice_count)


type BinMap = Summation | Normalization


@dataclass(frozen=True, eq=False)
class DerivedBins:
    """The bins of a derived result, as `maps` applied in order to `truth_bin_count` bins."""

    truth_bin_count: int
    maps: tuple[BinMap, ...] = ()

    @property
    def is_linear(self) -> bool:
        """True without a normalization."""
        return all(isinstance(bin_map, Summation) for bin_map in self.maps)

    @cached_property
    def maxima(self) -> Array:
        """The largest value that a non-negative spectrum gives each bin; it may be infinite."""
        maxima = np.full(self.truth_bin_count, np.inf)
        for bin_map in self.maps:
            maxima = bin_map.transform_maxima(maxima)
        return maxima

    def evaluate(self, spectra: Array) -> Array:
        """Return the derived bins of the flat truth `spectra`."""
        for bin_map in self.maps:
            spectra = bin_map.apply(spectra)
        return spectra

    def compute_gradients(self, spectra: Array, bin_indices: IndexArray | int) -> Array:
        """Return the gradient of each of `bin_indices`, at one spectrum or at one for each."""
        inputs = [spectra]
        for bin_map in self.maps[:-1]:
            inputs.append(bin_map.apply(inputs[-1]))
        gradients = np.equal.outer(bin_indices, np.arange(self.maxima.size)).astype(float)
        for bin_map, map_input in zip(self.maps[::-1], inputs[::-1], strict=False):
            gradients = bin_map.apply_vjp(map_input, gradients)
        return gradients
