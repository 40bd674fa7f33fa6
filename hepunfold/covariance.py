"""A covariance that is kept as factors, and becomes a matrix only on request."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import iadd
from typing import Any, ClassVar, Self

import numpy as np

from hepunfold.linalg import compute_matrix_power, split_covariance, symmetrize_matrix
from hepunfold.memory import FLOAT_BYTES, check_memory
from hepunfold.sparse_low_rank import (
    AnyMatrix,
    SparseLowRankMatrix,
    compute_row_products,
    deserialize_matrix,
    serialize_matrix,
    to_array,
    wrap_sparse,
)
from hepunfold.typing import Array, Matrix, Record

MATRIX_COPY_COUNT = 3  # a sum, its next term and the symmetrized sum are in memory together


@dataclass(frozen=True, eq=False)
class FactoredCovariance:
    """The symmetric part of the sum of ``left @ right.mT`` over `terms`.

    Attributes
    ----------
    terms
        Pairs (left, right) of one type, as [bin, component]. They are the same object for a
        factor in the usual sense. Arrays may have a first axis of datasets.
    """

    __array_ufunc__: ClassVar[None] = None  # makes NumPy call `__radd__`

    terms: tuple[tuple[AnyMatrix, AnyMatrix], ...]

    @classmethod
    def from_factor(cls, factor: Matrix | SparseLowRankMatrix) -> Self:
        """Return ``F' F`` for F[component, bin], which is dense or sparse."""
        columns = wrap_sparse(factor).mT
        return cls(((columns, columns),))

    @classmethod
    def from_matrix(cls, matrix: Matrix | SparseLowRankMatrix) -> Self:
        """Return the symmetric part of a sparse `matrix`."""
        identity = SparseLowRankMatrix.from_diagonal(np.ones(matrix.shape[0]))
        return cls(((identity, SparseLowRankMatrix.from_matrix(matrix)),))

    def diagonal(self) -> Array:
        """Return the variances."""
        return self._variances.copy()

    @cached_property
    def _variances(self) -> Array:
        return reduce(np.add, (compute_row_products(*term) for term in self.terms))

    def toarray(self) -> Array:
        """Return the matrix, or raise an `InputError` if it exceeds the memory limit."""
        check_covariance_memory(self.terms[0][0].shape[-2])
        products = (to_array(left @ right.mT) for left, right in self.terms)
        return symmetrize_matrix(reduce(iadd, products))

    def __add__(self, other: Self | Array) -> Any:
        if isinstance(other, FactoredCovariance):
            return type(self)(self.terms + other.terms)
        return self.toarray() + other

    __radd__ = __add__

    def to_record(self) -> Record:
        """Return the record for a saved file."""
        terms = [(left, None if right is left else right) for left, right in self.terms]
        return {"terms": [list(map(serialize_matrix, term)) for term in terms]}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        terms = (map(deserialize_matrix, term) for term in record["terms"])
        return cls(tuple((left, left if right is None else right) for left, right in terms))


type Covariance = Array | FactoredCovariance


def serialize_covariances(covariances: Mapping[str, Covariance]) -> Record:
    """Return the record of covariances by name."""
    return {
        name: cov.to_record() if isinstance(cov, FactoredCovariance) else cov
        for name, cov in covariances.items()
    }


def deserialize_covariances(record: Record) -> dict[str, Covariance]:
    """Invert `serialize_covariances`."""
    return {
        name: FactoredCovariance.from_record(cov) if isinstance(cov, dict) else cov
        for name, cov in record.items()
    }


def to_matrix(cov: Covariance) -> Array:
    """Return `cov` as a dense array. An array is not copied."""
    return cov.toarray() if isinstance(cov, FactoredCovariance) else cov


def compute_covariance_root(cov: Covariance) -> Array:
    """Return the F with ``F' F = cov`` that is the symmetric root of its correlations."""
    correlation, sigma = split_covariance(to_matrix(cov))
    return compute_matrix_power(correlation, 0.5) * sigma


def get_variances(cov: Covariance) -> Array:
    """Return the diagonal of `cov`, which may have a first axis of datasets."""
    return cov.diagonal() if isinstance(cov, FactoredCovariance) else cov.diagonal(0, -2, -1)


def transform_covariance(cov: Covariance, apply_jacobian: Callable[[Any], Any]) -> Covariance:
    """Return ``J cov J'``, for a function that applies J to the last axis of its argument.

    For sparse factors, the function must keep to the operators of `SparseLowRankMatrix`.
    """
    if not isinstance(cov, FactoredCovariance):
        return apply_jacobian(apply_jacobian(cov).mT).mT
    terms = []
    for left, right in cov.terms:
        new_left = apply_jacobian(left.mT).mT
        terms.append((new_left, new_left if right is left else apply_jacobian(right.mT).mT))
    return FactoredCovariance(tuple(terms))


def check_covariance_memory(bin_count: int) -> None:
    """Raise an `InputError` if the memory does not suffice to sum dense covariances."""
    check_memory(
        MATRIX_COPY_COUNT * FLOAT_BYTES * bin_count**2,
        f"The covariance of {bin_count:,} bins",
        "Use errors, which needs no matrix, or first rebin, project or slice the result.",
    )
