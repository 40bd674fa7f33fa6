"""Operations on a `Matrix`, which is a NumPy array or a SciPy CSR array.

Both types share ``@``, ``.T``, ``.shape``, ``.sum(axis)``, indexing, and products with a number.
This module has the rest. It imports SciPy only to create a sparse matrix.

A sparse matrix has sorted columns and no duplicates, and may store zeros. Its arrays are never
modified, because matrices with the same pattern of stored cells share their index arrays.
"""

import copy
import math
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeIs, cast
from weakref import WeakValueDictionary

import numpy as np

from hepunfold.linalg import to_dense
from hepunfold.memory import check_memory
from hepunfold.typing import Array, Matrix, Record

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# A smaller matrix stays dense, as it takes under a megabyte, and importing SciPy takes 0.2 s.
MIN_SPARSE_CELL_COUNT = 100_000
# In a fuller matrix, the indices cost much of the saved memory, and dense products are faster.
MAX_SPARSE_FILL_FRACTION = 0.25
BYTES_PER_BUILT_CELL = 48  # the peak of sorting and adding a list of cells
MIN_CHECKED_MATRIX_BYTES = 2**20  # the check takes a few per cent of the time to build this

_index_array_by_checksum: WeakValueDictionary[int, Array] = WeakValueDictionary()


def is_sparse(matrix: object) -> TypeIs[csr_array]:
    """Return True for any array or matrix of `scipy.sparse`, without importing it."""
    if isinstance(matrix, np.ndarray):
        return False
    return (module := sys.modules.get("scipy.sparse")) is not None and module.issparse(matrix)


def prefers_sparse(shape: Sequence[int], filled_count: int | np.integer = 0) -> bool:
    """Return True if an array of `shape` with `filled_count` nonzero cells is stored sparse."""
    cell_count = math.prod(map(int, shape))
    is_large = cell_count >= MIN_SPARSE_CELL_COUNT
    return is_large and bool(filled_count <= MAX_SPARSE_FILL_FRACTION * cell_count)


def build_matrix(
    rows: Array, columns: Array, values: Array, shape: tuple[int, int], max_dense_cells: int = 0
) -> Matrix:
    """Add each of `values` to its cell, in a matrix of the type that `prefers_sparse` selects.

    A matrix of at most `max_dense_cells` cells is always dense.
    """
    if not prefers_sparse(shape) or math.prod(shape) <= max_dense_cells:
        sums = np.bincount(rows * shape[1] + columns, values, math.prod(shape))
        return sums.astype(float, copy=False).reshape(shape)
    matrix = _build_sparse_matrix(rows, columns, values, shape)
    return matrix if prefers_sparse(shape, matrix.nnz) else to_dense(matrix)


def _build_sparse_matrix(
    rows: Array, columns: Array, values: Array, shape: tuple[int, int]
) -> csr_array:
    from scipy.sparse import coo_array, csr_array

    # The matrices of thousands of variations add up, although each one is small.
    check_memory(
        BYTES_PER_BUILT_CELL * values.size,
        f"A further matrix of {values.size:,} filled cells",
        "Use fewer variations or bins, and pass the variations as paths or from a generator.",
        min_checked_bytes=MIN_CHECKED_MATRIX_BYTES,
    )
    values, columns = values.astype(float), columns.astype(np.int32)
    flat_cells = rows * np.int64(shape[1]) + columns
    if np.all(flat_cells[1:] > flat_cells[:-1]):  # sorted and distinct, which saves half the time
        row_starts = rows.searchsorted(np.arange(shape[0] + 1, dtype=rows.dtype))
        matrix = csr_array((values, columns, row_starts.astype(np.int32)), shape)
    else:
        matrix = coo_array((values, (rows.astype(np.int32), columns)), shape).tocsr()
        # SciPy may keep views of the arrays that had the duplicates.
        matrix.data, matrix.indices = matrix.data.copy(), matrix.indices.copy()
    matrix.indices, matrix.indptr = _share_indices(matrix.indices), _share_indices(matrix.indptr)
    return matrix


def _share_indices(indices: Array) -> Array:
    """Return an equal array that is in use, if any: most variations have the nominal pattern."""
    indices.flags.writeable = False
    shared = _index_array_by_checksum.setdefault(zlib.crc32(indices.data), indices)
    return shared if shared is indices or np.array_equal(shared, indices) else indices


def to_sparse(matrix: Matrix) -> csr_array:
    """Return `matrix` as a CSR array, whatever its size. A sparse one is not copied."""
    return matrix if is_sparse(matrix) else _build_sparse_matrix(*list_cells(matrix), matrix.shape)


def list_cells(matrix: Matrix) -> tuple[Array, Array, Array]:
    """Return the rows, the columns and the values of the stored or nonzero cells, in C order."""
    if is_sparse(matrix):
        rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        return rows, matrix.indices, matrix.data
    rows, columns = np.nonzero(matrix)
    return rows, columns, matrix[rows, columns]


def get_values(matrix: Matrix) -> Array:
    """Return the stored values, for an elementwise operation. A dense matrix is its own values."""
    return matrix.data if is_sparse(matrix) else matrix


def replace_values(matrix: Matrix, values: Array) -> Matrix:
    """Return a matrix with the pattern of `matrix`, and `values` like those of `get_values`."""
    if not is_sparse(matrix):
        return values
    replaced = copy.copy(matrix)  # unlike the constructor, this does not validate the pattern
    replaced.data = values
    return replaced


def broadcast_rows(matrix: Matrix, values: Array) -> Array:
    """Return the value of each cell's row, so that it broadcasts against `get_values`."""
    return np.repeat(values, np.diff(matrix.indptr)) if is_sparse(matrix) else values[..., None]


def broadcast_columns(matrix: Matrix, values: Array) -> Array:
    """Return the value of each cell's column, so that it broadcasts against `get_values`."""
    return values.take(matrix.indices) if is_sparse(matrix) else values[..., None, :]


def scale_rows(matrix: Matrix, factors: Array) -> Matrix:
    """Return ``diag(factors) @ matrix``."""
    return replace_values(matrix, get_values(matrix) * broadcast_rows(matrix, factors))


def scale_columns(matrix: Matrix, factors: Array) -> Matrix:
    """Return ``matrix @ diag(factors)``."""
    return replace_values(matrix, get_values(matrix) * broadcast_columns(matrix, factors))


def clip_negative(matrix: Matrix) -> Matrix:
    """Return `matrix` with 0 in place of its negative elements."""
    return replace_values(matrix, np.maximum(get_values(matrix), 0))


def compute_row_sums(matrix: Matrix) -> Array:
    """Return ``matrix.sum(-1)``, which for a sparse matrix has several times the overhead."""
    return matrix @ np.ones(matrix.shape[1]) if is_sparse(matrix) else matrix.sum(-1)


def compute_column_sums(matrix: Matrix) -> Array:
    """Return ``matrix.sum(-2)``, which for a sparse matrix has several times the overhead."""
    if is_sparse(matrix):
        return np.bincount(matrix.indices, matrix.data, matrix.shape[1]).astype(float, copy=False)
    return matrix.sum(-2)


def multiply_vectors(matrix: Matrix, vectors: Array) -> Array:
    """Return ``matrix @ v`` for each vector v along the last axis of `vectors`."""
    if not is_sparse(matrix):
        return vectors @ matrix.T
    if vectors.ndim == 1:
        return matrix @ vectors
    products = matrix @ vectors.reshape(-1, matrix.shape[1]).T
    return products.T.reshape(*vectors.shape[:-1], matrix.shape[0])


def compute_gram_matrix(matrix: Matrix) -> Array:
    """Return ``matrix.T @ matrix`` as a dense array."""
    return to_dense(matrix.T @ matrix)


def stack_rows(matrices: Sequence[Matrix]) -> Matrix:
    """Concatenate along the rows. The result is sparse if any part is; one part is not copied."""
    if len(matrices) == 1:
        return matrices[0]
    if not any(map(is_sparse, matrices)):
        return np.concatenate(cast(Sequence[Array], matrices), -2)
    from scipy.sparse import vstack

    return vstack(list(map(to_sparse, matrices)), format="csr")


def has_same_pattern(first: Matrix, second: Matrix) -> bool:
    """Return True if the results of `get_values` for two matrices refer to the same cells."""
    if not (is_sparse(first) and is_sparse(second)):
        return is_sparse(first) == is_sparse(second)
    pairs = (first.indptr, second.indptr), (first.indices, second.indices)
    return all(left is right or np.array_equal(left, right) for left, right in pairs)


def align_matrices(matrices: Sequence[Matrix]) -> list[Matrix]:
    """Return equal matrices that have one pattern: the union, or all cells if any is dense."""
    first, *others = matrices
    if all(has_same_pattern(first, other) for other in others):
        return list(matrices)
    if not all(map(is_sparse, matrices)):
        return [to_dense(matrix) for matrix in matrices]
    # Bit k of the sum marks the cells of matrix k, which keep their order in the union.
    sparse_matrices = cast("Sequence[csr_array]", matrices)
    markers: list[Any] = [
        replace_values(matrix, np.full(matrix.nnz, 1 << index, np.uint8))
        for index, matrix in enumerate(sparse_matrices)
    ]
    union = sum(markers[1:], markers[0])
    union.indices = union.indices.copy()  # SciPy allocates for patterns that do not overlap
    aligned = []
    for index, matrix in enumerate(sparse_matrices):
        values = np.zeros(union.nnz)
        values[union.data & (1 << index) != 0] = matrix.data
        aligned.append(replace_values(union, values))
    return aligned


def add_matrices(first: Matrix, second: Matrix) -> Matrix:
    """Return the sum, which unlike ``+`` keeps the stored zeros of both patterns."""
    first, second = align_matrices([first, second])
    return replace_values(first, get_values(first) + get_values(second))


def restrict_matrix(matrix: Matrix, pattern: Matrix) -> Matrix:
    """Return the elements of `matrix` in the cells that `pattern` stores, with that pattern."""
    if has_same_pattern(matrix, pattern):
        return matrix
    if not is_sparse(pattern):
        return to_dense(matrix)
    rows, columns, _ = list_cells(pattern)
    return replace_values(pattern, matrix[rows, columns] if rows.size else np.zeros(0))


def factorize_positive_definite(matrix: Matrix) -> Callable[[Array], Array]:
    """Return a function that solves ``matrix @ x = b`` for a vector b, or for each column."""
    if is_sparse(matrix):
        from scipy.sparse.linalg import splu

        options = {"SymmetricMode": True}
        return splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options).solve
    inverse_factor = np.linalg.inv(np.linalg.cholesky(matrix))
    return lambda vectors: inverse_factor.T @ (inverse_factor @ vectors)


def matrix_to_record(matrix: Matrix) -> Array | Record:
    """Return a dense matrix as it is, and the arrays of a sparse one."""
    if not is_sparse(matrix):
        return matrix
    return {
        "shape": list(matrix.shape),
        "indptr": matrix.indptr,
        "indices": matrix.indices,
        "data": matrix.data,
    }


def matrix_from_record(record: Array | Record) -> Matrix:
    """Rebuild from the output of `matrix_to_record`. Invalid indices raise a `ValueError`."""
    if not isinstance(record, dict):
        return record
    from scipy.sparse import csr_array

    arrays = record["data"], record["indices"], record["indptr"]
    matrix = csr_array(arrays, tuple(record["shape"]))
    matrix.check_format()
    matrix.data = record["data"]  # SciPy copies a view of a larger buffer
    matrix.indices, matrix.indptr = map(_share_indices, (record["indices"], record["indptr"]))
    return matrix
