"""A matrix that is the sum of a sparse part and a part of low rank.

The Jacobians of a large unfolding are sparse, except where all bins depend on a few totals: a
normalization, or a yield of fakes. Each such total adds 1 to the rank of the second part.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from threadpoolctl import threadpool_info

from hepunfold.linalg import safe_divide, to_dense
from hepunfold.matrices import is_sparse, scale_columns, scale_rows, stack_rows, to_sparse
from hepunfold.memory import check_memory
from hepunfold.typing import Array, Matrix, Record

if TYPE_CHECKING:
    from scipy.sparse import csr_array

RANK_RTOL = 1e-14  # smaller singular values of a sum of low-rank parts are rounding errors
# An outer product of a column and a row goes to the low-rank part if it fills this fraction of a
# product, and this multiple of what the median one fills.
MIN_DENSE_FILL_FRACTION, MIN_DENSE_FILL_RATIO = 0.02, 10
PRODUCT_BLOCK_ROWS = 512
# Threads pay above this many elements. Each holds an unpruned block, which limits their number.
MIN_THREADED_ELEMENT_COUNT, MAX_THREAD_COUNT = 200_000, 8
# The Jacobians of an iteration decay like a Gaussian with the distance between bins. A product with
# more elements than a key omits those below the value times their row's largest. The error of a bin
# then changes by under 0.01%, and that of a sum of many bins by under 0.1% or 1%.
RTOL_BY_ELEMENT_COUNT = {0: 0.0, 1_000_000: 1e-6, 8_000_000: 1.5e-4}
PRODUCT_BYTES_PER_ELEMENT = 48  # a value and an index, in the product and in three temporaries


@dataclass(frozen=True, eq=False)
class SparseLowRankMatrix:
    """``sparse + left @ right``. It is immutable, and has these operators of a NumPy array.

    - ``*`` with a number, a row or a column;
    - ``+`` and ``-`` with another such matrix, a number or a column;
    - ``@`` with another such matrix or a sparse one, or with an array, which gives an array;
    - slices of the rows, and slices or index arrays of the columns.
    """

    __array_ufunc__: ClassVar[None] = None  # makes NumPy call the reflected operators
    ndim: ClassVar[int] = 2

    sparse: csr_array
    left: Array
    right: Array

    @classmethod
    def from_matrix(cls, matrix: Matrix | Self) -> Self:
        """Return `matrix` as the sparse part."""
        if isinstance(matrix, cls):
            return matrix
        sparse = to_sparse(matrix).tocsr()  # type: ignore[arg-type]
        sparse.sum_duplicates()  # also sorts the columns, which scaled copies then share
        return cls(sparse, np.zeros((sparse.shape[0], 0)), np.zeros((0, sparse.shape[1])))

    @classmethod
    def from_diagonal(cls, diagonal: Array) -> Self:
        """Return the square matrix with `diagonal`."""
        from scipy.sparse import diags_array

        return cls.from_matrix(diags_array(diagonal, format="csr"))

    @classmethod
    def from_product(cls, left: Array, right: Array) -> Self:
        """Return ``left @ right`` as the low-rank part."""
        from scipy.sparse import csr_array

        return cls(csr_array((len(left), right.shape[1])), left, right)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return len(self.left), self.right.shape[1]

    @property
    def T(self) -> Self:
        """The transpose, whose sparse part is a copy."""
        return type(self)(self.sparse.T.tocsr(), self.right.T, self.left.T)

    mT = T

    def toarray(self) -> Array:
        """Return the dense matrix, or raise an `InputError` if it exceeds the memory limit."""
        array = to_dense(self.sparse)
        if self.left.size:
            array += self.left @ self.right
        return array

    def compute_row_products(self, other: Self) -> Array:
        """Return the diagonal of ``self @ other.T``."""
        products = self.sparse.multiply(other.sparse) @ np.ones(self.shape[1])
        products += np.vecdot(self @ other.right.T, other.left)
        return products + np.vecdot(self.left, other.sparse @ self.right.T)

    def __mul__(self, factors: Array | float) -> Self:
        factors = np.asarray(factors)
        if factors.ndim == 2 and len(factors) > 1:
            sparse: Any = scale_rows(self.sparse, factors[:, 0])
            return type(self)(sparse, self.left * factors, self.right)
        factors = np.broadcast_to(factors.ravel(), self.shape[1])
        sparse = scale_columns(self.sparse, factors)
        return type(self)(sparse, self.left, self.right * factors)

    __rmul__ = __mul__

    def __neg__(self) -> Self:
        return self * -1.0

    def __add__(self, other: Self | Array | float) -> Self:
        if not isinstance(other, SparseLowRankMatrix):
            if not np.any(other):
                return self
            column = np.broadcast_to(other, (self.shape[0], 1))
            return self + self.from_product(column, np.ones((1, self.shape[1])))
        left, right = np.hstack([self.left, other.left]), np.vstack([self.right, other.right])
        if self.left.size and other.left.size:
            left, right = _reduce_rank(left, right)
        sparse = self.sparse + other.sparse if other.sparse.nnz else self.sparse
        return type(self)(sparse, left, right)

    __radd__ = __add__

    def __sub__(self, other: Self | Array | float) -> Self:
        return self + -other

    def __rsub__(self, other: Array | float) -> Self:
        return -self + other

    def __matmul__(self, other: Self | Matrix) -> Any:
        if isinstance(other, np.ndarray):
            return self.sparse @ other + self.left @ (self.right @ other)
        return self.multiply_matrix(other)

    def __rmatmul__(self, other: Array) -> Array:
        return other @ self.sparse + other @ self.left @ self.right

    def multiply_matrix(self, other: Self | Matrix, is_exact: bool = True) -> Self:
        """Return ``self @ other``. Unless `is_exact`, a large product omits tiny elements."""
        other = self.from_matrix(other)
        first, second = self.sparse, other.sparse
        product = self.from_product(self.left, self.right @ other)
        product += self.from_product(first @ other.left, other.right)

        fill_counts = np.bincount(first.indices, minlength=first.shape[1]) * np.diff(second.indptr)
        is_dense = fill_counts > max(
            MIN_DENSE_FILL_FRACTION * first.shape[0] * second.shape[1],
            MIN_DENSE_FILL_RATIO * float(np.median(fill_counts)),
        )
        if is_dense.any():
            product += self.from_product(first[:, is_dense].toarray(), second[is_dense].toarray())
            first, second = first[:, ~is_dense], second[~is_dense]
        return type(self)(_multiply_sparse(first, second, is_exact), product.left, product.right)

    def __getitem__(self, key: tuple[Any, ...]) -> Self:
        rows, columns = (slice(None), *key[1:])[-2:] if key[0] is Ellipsis else key
        if isinstance(columns, np.ndarray) and columns.size > self.shape[1]:
            # Repeated columns would fill the sparse part, but add no rank.
            return self.from_product(self.toarray()[rows], np.eye(self.shape[1])[:, columns])
        sparse, left, right = self.sparse, self.left[rows], self.right[:, columns]
        if len(left) < self.shape[0]:
            sparse = sparse[rows]
        if isinstance(columns, np.ndarray) or right.shape[1] < self.shape[1]:
            sparse = sparse[:, columns].sorted_indices()
        return type(self)(sparse, left, right)

    def to_record(self) -> Record:
        """Return the record for a saved file."""
        return {
            "data": self.sparse.data,
            "indices": self.sparse.indices,
            "indptr": self.sparse.indptr,
            "left": self.left,
            "right": self.right,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        from scipy.sparse import csr_array

        left, right = record["left"], record["right"]
        arrays = record["data"], record["indices"], record["indptr"]
        sparse = csr_array(arrays, shape=(len(left), right.shape[1]))
        sparse.check_format()
        return cls(sparse, left, right)


type AnyMatrix = Array | SparseLowRankMatrix


def wrap_sparse(matrix: Matrix | SparseLowRankMatrix) -> AnyMatrix:
    """Return a sparse `matrix` as a `SparseLowRankMatrix`, and any other unchanged."""
    return SparseLowRankMatrix.from_matrix(matrix) if is_sparse(matrix) else matrix


def to_array(matrix: AnyMatrix) -> Array:
    """Return `matrix` as a dense array. An array is not copied."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def compute_row_products(first: Any, second: Any) -> Array:
    """Return the diagonal of ``first @ second.mT``, for two matrices of one type."""
    if isinstance(first, SparseLowRankMatrix):
        return first.compute_row_products(second)
    return np.einsum("...ij,...ij->...i", first, second)


def add_outer_product(matrix: AnyMatrix, column: Array, row: Array) -> AnyMatrix:
    """Return ``matrix + outer(column, row)``. For an array, `column` may be a batch."""
    if isinstance(matrix, SparseLowRankMatrix):
        return matrix + matrix.from_product(column[:, None], row[None])
    return matrix + column[..., None] * row


def build_diagonal_like(matrix: object, diagonal: Array) -> AnyMatrix:
    """Return the square matrix with `diagonal`, which is an array if `matrix` is one."""
    if isinstance(matrix, np.ndarray):
        return np.eye(diagonal.shape[-1]) * diagonal[..., None]
    return SparseLowRankMatrix.from_diagonal(diagonal)


def serialize_matrix(matrix: AnyMatrix | None) -> Array | Record | None:
    """Return the value that stores `matrix` in a record."""
    return matrix.to_record() if isinstance(matrix, SparseLowRankMatrix) else matrix


def deserialize_matrix(value: Any) -> Any:
    """Invert `serialize_matrix`."""
    return SparseLowRankMatrix.from_record(value) if isinstance(value, dict) else value


def _multiply_sparse(first: csr_array, second: csr_array, is_exact: bool) -> csr_array:
    """Multiply blocks of rows, so that the elements to remove are never in memory together."""
    row_count = first.shape[0]

    def multiply_block(start: int) -> csr_array:
        block = first[start : start + PRODUCT_BLOCK_ROWS] @ second
        block_count = row_count / max(block.shape[0], 1)
        element_count = block.nnz * block_count
        rtol = max(value for key, value in RTOL_BY_ELEMENT_COUNT.items() if element_count >= key)
        if rtol and block.nnz and not is_exact:
            magnitudes, counts = np.abs(block.data), np.diff(block.indptr)
            row_maxima = np.maximum.reduceat(magnitudes, block.indptr[:-1][counts > 0])
            block.data[magnitudes < np.repeat(rtol * row_maxima, counts[counts > 0])] = 0
            block.eliminate_zeros()
            block = block.copy()  # releases the memory of the removed elements
        check_memory(
            PRODUCT_BYTES_PER_ELEMENT * block.nnz * block_count,
            f"A Jacobian or covariance of {row_count:,} rows",
            "Use fewer bins or iterations, or errors=None.",
        )
        block.sort_indices()
        return block

    starts = range(0, max(row_count, 1), PRODUCT_BLOCK_ROWS)
    if first.nnz < MIN_THREADED_ELEMENT_COUNT or (thread_count := _count_threads()) == 1:
        return to_sparse(stack_rows(list(map(multiply_block, starts))))
    with ThreadPoolExecutor(min(thread_count, MAX_THREAD_COUNT)) as pool:  # SciPy releases the GIL
        return to_sparse(stack_rows(list(pool.map(multiply_block, starts))))


def _count_threads() -> int:
    """Return the threads that BLAS may use, which follow ``OMP_NUM_THREADS`` and the affinity."""
    counts = (pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
    return max(counts, default=1)


def _reduce_rank(left: Array, right: Array) -> tuple[Array, Array]:
    """Return the factors of ``left @ right`` with the fewest components, by a truncated SVD."""
    # Equilibrate, so that the truncation error is relative to each row's and column's magnitude.
    norms = np.linalg.norm(right, axis=1)
    left, right = left * norms, safe_divide(right, norms[:, None])
    row_scales, column_scales = np.abs(left).max(1, keepdims=True), np.abs(right).max(0)
    left_basis, left_core = np.linalg.qr(safe_divide(left, row_scales))
    right_basis, right_core = np.linalg.qr(safe_divide(right, column_scales).T)
    u, singular_values, vt = np.linalg.svd(left_core @ right_core.T, full_matrices=False)
    is_retained = singular_values > RANK_RTOL * singular_values[0]
    return (
        row_scales * (left_basis @ (u * singular_values)[:, is_retained]),
        vt[is_retained] @ right_basis.T * column_scales,
    )
