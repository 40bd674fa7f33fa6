"""The Jacobians of a solution x with respect to the inputs of its `LinearSystem`.

The Jacobian with respect to the matrix P has three axes. It is stored as a short sum of outer
products, so memory grows with the square of the bin count and not with its cube.
"""

from dataclasses import dataclass, field
from functools import partial
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.linear.products import as_row
from hepunfold.sparse_low_rank import AnyMatrix, compute_row_products
from hepunfold.typing import Array

COMPRESSION_RTOL = 1e-13  # smaller components change an error by less than its rounding
MAX_UNCOMPRESSED_TERMS = 6  # up to this count, compression costs more time than it saves
MAX_PENDING_TERMS = 12  # bounds the memory of the terms that are added between compressions


class JacobianTerm(NamedTuple):
    """The outer product ``matrix[..., a, k] * vector[..., l]``."""

    matrix: Any
    vector: Array


class LowRankJacobian:
    """A sum of `JacobianTerm`, which is compressed as it grows.

    The vectors of successive iterations are nearly collinear, so the sum has a low numerical rank.
    """

    def __init__(self) -> None:
        self.terms: list[JacobianTerm] = []
        self._compressed_count = 0

    def add_term(self, matrix: AnyMatrix, vector: Array) -> None:
        """Add the outer product of `matrix` and `vector`."""
        self.terms.append(JacobianTerm(matrix, vector))
        if len(self.terms) > 2 * self._compressed_count + MAX_PENDING_TERMS:
            self.compress()

    def compress(self) -> None:
        """Rewrite the sum in the principal components of its vectors, by a truncated SVD."""
        if len(self.terms) <= max(self._compressed_count, MAX_UNCOMPRESSED_TERMS):
            return
        matrices: Any = [term.matrix for term in self.terms]
        if is_dense := isinstance(matrices[0], np.ndarray):
            matrices = np.stack(np.broadcast_arrays(*matrices), -3)
            term_scales = np.abs(matrices).max((-2, -1))
        else:
            term_scales = np.sqrt([compute_row_products(term, term).max() for term in matrices])
        vectors = np.stack(np.broadcast_arrays(*(term.vector for term in self.terms)), -2)

        # Equilibrate, so that the truncation error is relative to each bin's own magnitude.
        weighted_vectors = vectors * term_scales[..., None]
        bin_scales = np.abs(weighted_vectors).max(-2, keepdims=True)
        left, singular_values, right = np.linalg.svd(
            safe_divide(weighted_vectors, bin_scales), full_matrices=False
        )
        rank = (singular_values >= COMPRESSION_RTOL * singular_values[..., :1]).sum(-1).max()

        loadings = (left * as_row(singular_values))[..., :rank].mT
        coefficients = safe_divide(loadings, as_row(term_scales))
        if is_dense:
            flat_matrices = coefficients @ matrices.reshape(*term_scales.shape, -1)
            stacked = flat_matrices.reshape(*flat_matrices.shape[:-1], *matrices.shape[-2:])
            new_matrices = list(np.moveaxis(stacked, -3, 0))
        else:
            new_matrices = [sum(map(mul, matrices, row, strict=True)) for row in coefficients]
        new_vectors = right * bin_scales
        self.terms = [
            JacobianTerm(matrix, new_vectors[..., index, :])
            for index, matrix in enumerate(new_matrices)
        ]
        self._compressed_count = len(self.terms)


_create_zero = partial(np.zeros, ())


@dataclass(eq=False)
class Jacobians:
    """The partial derivatives of x[a], which `Classical.differentiate` fills in.

    With many datasets, each array may have a first axis for them. For a sparse system, each matrix
    is a `SparseLowRankMatrix`.

    Attributes
    ----------
    includes_simulation
        If False, only `wrt_data` is required.
    wrt_data
        dx[a] / d data[j].
    wrt_spectrum, wrt_efficiency
        dx[a] / d spectrum[i] and dx[a] / d efficiency[i].
    wrt_fold
        Terms (A, b), for which a change dP of the matrix gives ``dx = A @ dP @ b``.
    wrt_back
        Terms (C, e), for which it gives ``dx = C @ dP' @ e``.
    """

    includes_simulation: bool
    wrt_data: Any = field(default_factory=_create_zero)
    wrt_spectrum: Any = field(default_factory=_create_zero)
    wrt_efficiency: Any = field(default_factory=_create_zero)
    wrt_fold: LowRankJacobian = field(default_factory=LowRankJacobian)
    wrt_back: LowRankJacobian = field(default_factory=LowRankJacobian)
