"""Products of Legendre polynomials in the parameters, or in their logarithms."""

import itertools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hepunfold.typing import Array, BoolArray, IndexArray, Record

MAX_DEGREE = 7  # of a term in one parameter
# Terms in several parameters have the highest total degree that needs at most this many of them.
MAX_INTERACTION_COUNT = 35
MIN_INTERACTION_DEGREE, MAX_INTERACTION_DEGREE = 2, 6


@dataclass(frozen=True)
class PolynomialBasis:
    """The terms ``prod_p Legendre(degrees[term, p], u_p)``. The first is the constant 1.

    The coordinate u runs from -1 at `low` to 1 at `high`. It is linear in a parameter, or where
    `is_logarithmic` in its logarithm, in which a scale parameter needs a lower degree.
    """

    low: Array
    high: Array
    is_logarithmic: BoolArray
    degrees: IndexArray

    @classmethod
    def fit(cls, low: Array, high: Array, points: Array, values: Array) -> Self:
        """Choose the coordinates in which ``values[point, function]`` are most nearly linear."""
        degrees = _list_degrees(len(low))
        basis = cls(low, high, np.zeros(len(low), bool), degrees)

        def compute_residual(candidate: Self) -> float:
            terms = candidate.evaluate(points)[:, degrees.sum(1) <= 1]
            return np.sum((values - terms @ np.linalg.lstsq(terms, values)[0]) ** 2)

        for index in np.flatnonzero(low > 0):
            is_logarithmic = basis.is_logarithmic | (np.arange(len(low)) == index)
            basis = min(basis, replace(basis, is_logarithmic=is_logarithmic), key=compute_residual)
        return basis

    def evaluate(self, points: Array) -> Array:
        """Return ``terms[point, term]`` at ``points[point, parameter]``."""
        values = np.vstack([self.low, self.high, points])
        # A value slightly below the training range is valid, and need not be positive.
        np.log(np.maximum(values, self.low / 2), out=values, where=self.is_logarithmic)
        low, high = values[:2]
        coordinates = (2 * values[2:] - low - high) / (high - low)
        polynomials = np.polynomial.legendre.legvander(coordinates, MAX_DEGREE)
        polynomials *= np.sqrt(2 * np.arange(MAX_DEGREE + 1) + 1)  # a mean square of 1
        return polynomials[:, np.arange(len(low)), self.degrees].prod(2)

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        return {
            "low": self.low,
            "high": self.high,
            "is_logarithmic": self.is_logarithmic,
            "degrees": self.degrees,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        return cls(record["low"], record["high"], record["is_logarithmic"], record["degrees"])


def _list_degrees(parameter_count: int) -> IndexArray:
    """Return ``degrees[term, parameter]``."""
    interactions: list[IndexArray] = []
    for degree in range(MIN_INTERACTION_DEGREE, MAX_INTERACTION_DEGREE + 1):
        products = itertools.combinations_with_replacement(range(parameter_count), degree)
        terms = [np.bincount(p, minlength=parameter_count) for p in products if p[0] != p[-1]]
        if interactions and len(interactions) + len(terms) > MAX_INTERACTION_COUNT:
            break
        interactions += terms
    unit_vectors = np.eye(parameter_count, dtype=int)
    powers = [degree * unit_vectors for degree in range(1, MAX_DEGREE + 1)]
    return np.vstack([np.zeros(parameter_count, int), *powers, *interactions])
