"""Interpolation between the variations of a nuisance parameter.

Both forms are those of HistFactory (Cranmer et al., CERN-OPEN-2012-016): a polynomial of degree six
between the down and up variations at theta = -1 and 1. An additive change continues linearly
outside them (pyhf's code 4p), and a factor exponentially (code 4).
"""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import numpy as np
from numpy.polynomial import polynomial

from hepunfold.linalg import split_rows
from hepunfold.memory import FLOAT_BYTES, check_memory
from hepunfold.typing import Array, IndexArray

# Smaller even coefficients are rounding errors of symmetric variations. The absolute tolerance
# applies to logarithms only, as an additive change has no natural unit.
SYMMETRY_RTOL, LOG_SYMMETRY_ATOL = 1e-9, 1e-14
MAX_LOG_FACTOR = 100  # prevents an overflow at the trial points of a solver

# The logarithm of code 4 is code 4p of the logarithms, plus a small correction. Expanding that in
# a few polynomials turns the product over all systematics into one matrix product.
CORRECTION_TERM_COUNT = 6
# The correction is of second order. If ``|even| (|odd| + |even|)`` is below this in every bin, it
# changes no factor by more than 1e-6, and is omitted: it takes most of the memory of an effect.
MIN_CORRECTED_PRODUCT = 1e-6
# Code 4 differs by a larger factor only for extreme variations, where it can become negative.
MAX_CORRECTION_FACTOR = 1.5
_CORRECTION_NODES = np.linspace(-0.95, 0.95, 20)
_SMOOTH_ABS_POLYNOMIAL = np.array([0, 0, 15, 0, -10, 0, 3]) / 8
MIN_LOOPED_SIZE = 100  # from this many values, a loop over the powers is faster than `accumulate`


def compute_smooth_abs(theta: Array) -> Array:
    """Return ``abs(theta)``, made twice differentiable by a polynomial between -1 and 1."""
    return _compute_basis(theta, 1)[..., 0, :]


@dataclass(frozen=True, eq=False)
class NuisanceEffect:
    """A change of each measured bin, or of its logarithm.

    It is ``theta @ odd + smooth_abs(theta) @ even``, plus any corrections. A parameter without
    such a term needs no row.

    Attributes
    ----------
    odd_indices, odd_coefficients
        The indices in theta, and ``(up - down) / 2`` as [row, measured bin].
    even_indices, nonlinear_coefficients
        The indices in theta of the asymmetric parameters, and [term, row, measured bin]. The first
        term is ``(up + down) / 2``. Any others are the coefficients of the corrections
        ``theta^term (1 - theta^2)^3`` between -1 and 1.
    """

    odd_indices: IndexArray
    odd_coefficients: Array
    even_indices: IndexArray
    nonlinear_coefficients: Array

    def append_symmetric_rows(self, indices: IndexArray, coefficients: Array) -> Self:
        """Return a copy that is also linear in ``theta[indices]``, which follow `odd_indices`."""
        if not indices.size:
            return self
        all_indices = np.append(self.odd_indices, indices)
        rows = [*self.odd_coefficients, *coefficients]
        all_indices, odd_coefficients = _stack_rows(all_indices, rows, coefficients.shape[1])
        return replace(self, odd_indices=all_indices, odd_coefficients=odd_coefficients)

    @property
    def is_empty(self) -> bool:
        """True if no parameter has this effect."""
        return not self.odd_indices.size

    @property
    def is_asymmetric(self) -> bool:
        """True if any down variation is not the negative of its up variation."""
        return bool(self.even_indices.size)

    @property
    def even_coefficients(self) -> Array:
        """``(up + down) / 2``, as [row of `even_indices`, measured bin]."""
        return self.nonlinear_coefficients[0]

    def get_coefficients(self, index: int) -> tuple[Array, Array]:
        """Return the odd and the even coefficients of ``theta[index]`` in each measured bin."""
        return (
            self.odd_coefficients[self.odd_indices == index].sum(0),
            self.even_coefficients[self.even_indices == index].sum(0),
        )

    def evaluate(self, theta: Array) -> Array:
        """Return the change of each measured bin."""
        change = theta[..., self._odd_selector] @ self.odd_coefficients
        if self.is_asymmetric:
            coefficients = self.nonlinear_coefficients
            basis = _compute_basis(theta[..., self.even_indices], len(coefficients))
            basis = basis.reshape(*theta.shape[:-1], len(coefficients) * self.even_indices.size)
            change += basis @ coefficients.reshape(-1, change.shape[-1])
        return change

    def compute_factors(self, theta: Array) -> Array:
        """Return the exponential of `evaluate`."""
        return exponentiate_in_place(self.evaluate(theta))

    def add_jacobian(self, theta: Array, weights: Array, jacobian: Array) -> None:
        """Add the derivative of `evaluate`, times `weights[..., measured bin]`, to `jacobian`.

        Its axes are [..., measured bin, nuisance parameter].
        """
        for bins in split_rows(weights.shape[-1], 2 * self.odd_indices.size):
            derivatives = weights[..., bins, None] * self.odd_coefficients[:, bins].T
            jacobian[..., bins, self._odd_selector] += derivatives
        if self.is_asymmetric:
            coefficients = self.nonlinear_coefficients
            slopes = _differentiate_basis(theta[..., self.even_indices], len(coefficients))
            derivatives = np.einsum("...ms,msj->...sj", slopes, coefficients)
            derivatives *= weights[..., None, :]
            jacobian[..., _convert_to_selector(self.even_indices)] += derivatives.mT

    def add_vjp(self, theta: Array, weights: Array, product: Array) -> None:
        """Add the vector-Jacobian product ``weights @ jacobian`` to `product[..., parameter]`."""
        product[..., self._odd_selector] += weights @ self.odd_coefficients.T
        if self.is_asymmetric:
            coefficients = self.nonlinear_coefficients
            slopes = _differentiate_basis(theta[..., self.even_indices], len(coefficients))
            sums = weights @ coefficients.reshape(-1, weights.shape[-1]).T
            sums = sums.reshape(*weights.shape[:-1], *coefficients.shape[:2])
            product[..., self.even_indices] += (slopes * sums).sum(-2)

    @cached_property
    def _odd_selector(self) -> IndexArray | slice:
        return _convert_to_selector(self.odd_indices)


class EffectBuilder:
    """Collects the variations of a `NuisanceEffect`, in the order of their indices in theta."""

    def __init__(self, bin_count: int, *, is_logarithm: bool) -> None:
        self._bin_count, self._is_logarithm = bin_count, is_logarithm
        self._odd_by_index: dict[int, Array] = {}
        self._even_by_index: dict[int, Array] = {}

    def add_variations(self, index: int, up: Array, down: Array) -> None:
        """Add the changes of each measured bin at ``theta[index]`` = 1 and -1."""
        odd, even = (up - down) / 2, (up + down) / 2
        tolerance = SYMMETRY_RTOL * np.abs(odd) + LOG_SYMMETRY_ATOL * self._is_logarithm
        even[np.abs(even) < tolerance] = 0
        if is_asymmetric := even.any():
            self._even_by_index[index] = even
        if is_asymmetric or odd.any():
            self._odd_by_index[index] = odd

    def build_effect(self) -> NuisanceEffect:
        """Return the effect that interpolates the variations."""
        pairs = [(self._odd_by_index[index], even) for index, even in self._even_by_index.items()]
        has_corrections = self._is_logarithm and any(
            np.max(np.abs(even) * (np.abs(odd) + np.abs(even))) > MIN_CORRECTED_PRODUCT
            for odd, even in pairs
        )
        shape = 1 + CORRECTION_TERM_COUNT * has_corrections, len(pairs), self._bin_count
        check_memory(
            FLOAT_BYTES * math.prod(shape),
            f"The interpolation of {len(pairs):,} asymmetric systematics in {shape[2]:,} bins",
            "Pass only one variation of the systematics that are nearly symmetric.",
        )
        nonlinear_coefficients = np.empty(shape)
        for rows in split_rows(len(pairs), 4 * _CORRECTION_NODES.size * self._bin_count):
            odd, even = np.array(pairs[rows]).swapaxes(0, 1)
            nonlinear_coefficients[0, rows] = even
            if has_corrections:
                nonlinear_coefficients[1:, rows] = _fit_corrections(odd, even)
        odd_indices = np.array(list(self._odd_by_index), np.intp)
        return NuisanceEffect(
            *_stack_rows(odd_indices, list(self._odd_by_index.values()), self._bin_count),
            np.array(list(self._even_by_index), np.intp),
            nonlinear_coefficients,
        )


def _stack_rows(indices: IndexArray, rows: list[Array], bin_count: int) -> tuple[IndexArray, Array]:
    """Return `indices` and their rows as one array.

    Rows of zeros close the gaps if that at most doubles their number, as slices are much faster.
    """
    if not rows or indices[-1] - indices[0] >= 2 * indices.size:
        return indices, np.reshape(rows, (-1, bin_count))
    stacked = np.zeros((indices[-1] - indices[0] + 1, bin_count))
    for index, row in zip(indices - indices[0], rows, strict=True):
        stacked[index] = row
    return np.arange(indices[0], indices[-1] + 1), stacked


def exponentiate_in_place(log_factors: Array) -> Array:
    """Overwrite `log_factors` with their exponentials, within `MAX_LOG_FACTOR`, and return them."""
    log_factors.clip(-MAX_LOG_FACTOR, MAX_LOG_FACTOR, out=log_factors)
    return np.exp(log_factors, out=log_factors)


def _convert_to_selector(indices: IndexArray) -> IndexArray | slice:
    """Return increasing `indices` as a slice if they are consecutive, which avoids a copy."""
    if indices.size and indices[-1] - indices[0] + 1 == indices.size:
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return indices


def interpolate_factors(odd: Array, even: Array, theta: Array) -> Array:
    """Return HistFactory's factor (code 4) at each `theta` between -1 and 1, along a first axis.

    The factors at theta = 1 and -1 are ``exp(even + odd)`` and ``exp(even - odd)``.
    """
    targets = [np.ones_like(odd)]
    for sign in (1, -1):
        targets += [(odd + sign * even) ** order * np.exp(even + sign * odd) for order in range(3)]
    return np.tensordot(polynomial.polyvander(theta, 6) @ _invert_conditions(), targets, 1)


@cache
def _invert_conditions() -> Array:
    """Return the matrix that converts the targets of `interpolate_factors` to a polynomial.

    They are the value 1 at 0, and the value and two derivatives of the exponentials at 1 and -1.
    """
    identity = np.eye(7)
    conditions = [
        polynomial.polyval(sign, polynomial.polyder(identity, order))
        for sign in (1, -1)
        for order in range(3)
    ]
    return np.linalg.inv([identity[0], *conditions])


def _fit_corrections(odd: Array, even: Array) -> Array:
    """Return the corrections that turn code 4p of the logarithms into the logarithm of code 4."""
    theta, is_asymmetric = _CORRECTION_NODES, even != 0
    corrections = np.zeros((CORRECTION_TERM_COUNT, *even.shape))
    odd, even = odd[is_asymmetric], even[is_asymmetric]
    ratios = interpolate_factors(odd, even, theta)
    ratios /= np.exp(np.outer(theta, odd) + np.outer(compute_smooth_abs(theta), even))
    is_moderate = (ratios < MAX_CORRECTION_FACTOR) & (ratios > 1 / MAX_CORRECTION_FACTOR)
    log_ratios = np.log(np.where(is_moderate.all(0), ratios, 1))
    corrections[:, is_asymmetric] = _invert_correction_basis() @ log_ratios
    return corrections


@cache
def _invert_correction_basis() -> Array:
    """Return the pseudo-inverse of the correction polynomials at `_CORRECTION_NODES`."""
    _, *basis = _compute_basis(_CORRECTION_NODES, 1 + CORRECTION_TERM_COUNT)
    return np.linalg.pinv(np.transpose(basis))


@cache
def _build_basis_polynomials() -> Array:
    """Return the polynomials of `_compute_basis` between -1 and 1, as [term, power]."""
    polynomials = np.zeros((1 + CORRECTION_TERM_COUNT, 7 + CORRECTION_TERM_COUNT))
    polynomials[0, :7] = _SMOOTH_ABS_POLYNOMIAL
    for term in range(1, len(polynomials)):
        polynomials[term, term : term + 7] = polynomial.polypow([1, 0, -1], 3)
    return polynomials


def _compute_basis(theta: Array, term_count: int) -> Array:
    """Return `compute_smooth_abs` and the correction polynomials, as [..., term, parameter]."""
    polynomials = _build_basis_polynomials()[:term_count, : 6 + term_count]
    basis = _evaluate_polynomials(polynomials, theta)
    basis[..., 0, :] += np.maximum(np.abs(theta) - 1, 0)
    return basis


def _differentiate_basis(theta: Array, term_count: int) -> Array:
    """Return the derivatives of `_compute_basis`, which are constant beyond -1 and 1."""
    polynomials = _build_basis_polynomials()[:term_count, 1 : 6 + term_count]
    return _evaluate_polynomials(polynomials * np.arange(1, 6 + term_count), theta)


def _evaluate_polynomials(polynomials: Array, theta: Array) -> Array:
    """Evaluate `polynomials[term, power]` at `theta`, limited to the range from -1 to 1."""
    clipped = np.minimum(np.maximum(theta, -1), 1).ravel()
    powers = np.empty((polynomials.shape[1], clipped.size))
    powers[0], powers[1:] = 1, clipped
    if clipped.size < MIN_LOOPED_SIZE:
        np.multiply.accumulate(powers, out=powers)
    else:
        for power in range(2, len(powers)):
            powers[power] *= powers[power - 1]
    values = (polynomials @ powers).reshape(len(polynomials), -1, theta.shape[-1])
    return values.swapaxes(0, 1).reshape(*theta.shape[:-1], len(polynomials), theta.shape[-1])
