"""Matrix products that broadcast over datasets, and skip the zero blocks of banded matrices.

For arrays, `multiply_matrices` is a blocked product on BLAS. That is faster than a sparse product
from a band of a few percent of the columns, which the Jacobians of an iteration soon reach.
"""

from typing import Any

import numpy as np

from hepunfold.matrices import is_sparse, multiply_vectors, to_sparse
from hepunfold.sparse_low_rank import SparseLowRankMatrix
from hepunfold.typing import Array, IndexArray, Matrix

BLOCK_SIZE = 128  # rows or columns; smaller blocks follow a band closely, but slow BLAS down
MIN_BLOCK_COUNT = 2  # a dimension of up to this many blocks has no zero block worth skipping
MAX_WORK_FRACTION = 0.5  # above this fraction of the dense operations, one BLAS call is faster


def as_row(vectors: Array) -> Array:
    """Reshape vectors to (..., 1, n), so that each scales the columns of its dataset's matrix."""
    return vectors[..., None, :]


def apply_matrix(matrix: Matrix | SparseLowRankMatrix, vectors: Array) -> Array:
    """Multiply vectors along the last axis by one shared matrix, or by one matrix each."""
    if isinstance(matrix, SparseLowRankMatrix):
        return (matrix @ vectors.T).T
    if matrix.ndim == 2:
        return multiply_vectors(matrix, vectors)
    return (matrix @ vectors[..., None])[..., 0]


def append_columns(matrix: Matrix, columns: Array) -> Matrix:
    """Return `matrix`, in its own type, followed by the dense `columns`."""
    if not is_sparse(matrix):
        return np.append(matrix, columns, -1)
    from scipy.sparse import hstack

    return hstack([matrix, to_sparse(columns)], format="csr") if columns.size else matrix


def multiply_matrices(left: Any, right: Any) -> Any:
    """Return ``left @ right``. For large matrices, only the overlap of their bands is computed."""
    if isinstance(left, SparseLowRankMatrix) and not isinstance(right, np.ndarray):
        return left.multiply_matrix(right, is_exact=False)
    if not (isinstance(left, np.ndarray) and isinstance(right, np.ndarray)):
        return left @ right
    is_batched = left.ndim != 2 or right.ndim != 2
    if is_batched or min(len(left), *right.shape) <= MIN_BLOCK_COUNT * BLOCK_SIZE:
        return left @ right
    left_starts, left_stops = _find_band_limits(left)
    right_starts, right_stops = _find_band_limits(right.T)
    starts = np.maximum.outer(left_starts, right_starts)
    stops = np.minimum.outer(left_stops, right_stops)
    if np.maximum(stops - starts, 0).mean() > MAX_WORK_FRACTION * len(right):
        return left @ right

    product = np.zeros((len(left), right.shape[1]))
    for i, k in np.argwhere(stops > starts).tolist():
        overlap = slice(starts[i, k], stops[i, k])
        rows, columns = (slice(index * BLOCK_SIZE, (index + 1) * BLOCK_SIZE) for index in (i, k))
        np.matmul(left[rows, overlap], right[overlap, columns], out=product[rows, columns])
    return product


def _find_band_limits(matrix: Array) -> tuple[IndexArray, IndexArray]:
    """Return the start and the stop of the nonzero columns, for each block of rows."""
    blocks = np.split(matrix, range(BLOCK_SIZE, len(matrix), BLOCK_SIZE))
    is_nonzero = np.array([(block != 0).any(0) for block in blocks])
    stops = matrix.shape[1] - is_nonzero[:, ::-1].argmax(1)
    return is_nonzero.argmax(1), stops * is_nonzero.any(1)
