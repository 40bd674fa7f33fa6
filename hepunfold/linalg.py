"""Array helpers and dense linear algebra on covariance matrices."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from hepunfold.memory import FLOAT_BYTES, check_memory
from hepunfold.typing import Array, Matrix

# Eigenvalues below these fractions of the largest one are rounding errors. A chi-square counts
# each eigenvalue as a degree of freedom, so its threshold has the larger margin.
CHI2_RANK_RTOL = 1e-12
MATRIX_POWER_RANK_RTOL = 1e-14
# The rounding of a sum, relative to the sum itself and to the largest sum of its array.
SUM_RTOL = 1e-12
SUM_ATOL_FRACTION = 1e-14
MAX_CHUNK_ELEMENTS = 2**24  # limits a temporary array to 134 MB
# From this size, more threads gain more than the idle threads of another BLAS cost.
MIN_THREADED_ROW_COUNT = 1000
# Relative to the diagonal and per row. The first is the rounding error of a Gram matrix; the others
# apply to a difference of Gram matrices, if that is not positive definite with less.
CHOLESKY_JITTERS = 1e-15, 1e-13, 1e-11
MIN_PRECISION = 1e-100  # keeps the variance finite where a parameter has no information
# The inverse of a banded matrix decays to subnormal numbers, which make it and its products five
# times slower. Adding this to every element of the matrix stops the decay.
SUBNORMAL_GUARD = 1e-110


def safe_divide(numerator: ArrayLike, denominator: ArrayLike, fill: float = 0.0) -> Array:
    """Divide elementwise, and return `fill` where `denominator` is zero."""
    if np.count_nonzero(denominator) == np.size(denominator):
        return np.divide(numerator, denominator, dtype=float)
    quotient = np.full(np.broadcast(numerator, denominator).shape, fill, dtype=float)
    return np.divide(numerator, denominator, out=quotient, where=np.not_equal(denominator, 0))


def to_dense(matrix: Matrix) -> Array:
    """Return `matrix` as a NumPy array, if that fits in memory. A dense one is not copied."""
    if isinstance(matrix, np.ndarray):
        return matrix
    row_count, column_count = matrix.shape
    check_memory(
        FLOAT_BYTES * row_count * column_count,
        f"A dense matrix of {row_count:,} by {column_count:,} bins",
        "Use fewer bins, or a method that keeps the response sparse: ibu, profile or fbu.",
    )
    return matrix.toarray()


def make_read_only(array: ArrayLike) -> Array:
    """Return a read-only view of `array`."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def arrays_are_close(first: Array, second: Array) -> bool:
    """Return True if two arrays of sums differ only by the order of their additions."""
    atol = SUM_ATOL_FRACTION * np.abs(np.nan_to_num(first)).max(initial=0)
    return np.allclose(first, second, rtol=SUM_RTOL, atol=atol, equal_nan=True)


def symmetrize_matrix(matrix: Array) -> Array:
    """Return ``(M + M') / 2`` over the last two axes."""
    return (matrix + matrix.mT) / 2


def split_covariance(cov: Array) -> tuple[Array, Array]:
    """Return the correlation matrix and the standard deviations of `cov`."""
    sigma = np.sqrt(np.maximum(np.diag(cov), 0))
    return safe_divide(safe_divide(cov, sigma), sigma[:, None]), sigma


def compute_chi2(residual: Array, cov: Array) -> tuple[float, int]:
    """Return ``r' C^+ r`` and the rank of C.

    The rank is that of the correlation matrix, so it does not depend on the units of the bins.
    """
    correlation, sigma = split_covariance(cov)
    eigenvalues, eigenvectors = decompose_range(correlation, CHI2_RANK_RTOL)
    projections = safe_divide(residual, sigma) @ eigenvectors
    return float(projections**2 @ (1 / eigenvalues)), eigenvalues.size


def compute_matrix_power(cov: Array, power: float) -> Array:
    """Raise `cov` to `power` on its range, so that ``power=-1`` gives the pseudo-inverse."""
    eigenvalues, eigenvectors = decompose_range(cov, MATRIX_POWER_RANK_RTOL)
    return (eigenvectors * eigenvalues**power) @ eigenvectors.T


def decompose_range(matrix: Array, rtol: float) -> tuple[Array, Array]:
    """Return the eigenvalues above `rtol` times the largest one, and their eigenvectors."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    is_retained = eigenvalues > rtol * eigenvalues.max(initial=0)
    return eigenvalues[is_retained], eigenvectors[:, is_retained]


def invert_lower_triangular(matrix: Array) -> Array:
    """Invert a lower triangular matrix, such as a Cholesky factor, with LAPACK's ``dtrtri``."""
    from scipy.linalg.lapack import dtrtri

    with limit_blas_threads(len(matrix)):
        return dtrtri(matrix, lower=True)[0]


def factorize_inverse(precision: Array) -> Array:
    """Return the lower triangular F for which ``F.T @ F`` is the inverse of `precision`.

    A matrix that is singular up to rounding gets a large, finite inverse.
    """
    from scipy.linalg.lapack import dpotrf, dtrtri

    if not precision.size:
        return precision
    with limit_blas_threads(len(precision)):
        for jitter in CHOLESKY_JITTERS:
            # LAPACK works in place on the transpose, which is in Fortran order.
            matrix = precision + SUBNORMAL_GUARD
            diagonal = np.diag(precision) * (1 + jitter * len(precision))
            np.fill_diagonal(matrix, np.maximum(diagonal, MIN_PRECISION))
            factor, failed_row = dpotrf(matrix.T, lower=True, overwrite_a=True)
            if not failed_row:
                return dtrtri(factor, lower=True, overwrite_c=True)[0]
    raise np.linalg.LinAlgError(f"The matrix is not positive definite at row {failed_row}.")


def factorize_semidefinite(matrix: Array, tolerance: float) -> Array:
    """Return F[rank, column] with ``F.T @ F`` equal to `matrix`, by a pivoted Cholesky method.

    No diagonal element of the difference exceeds `tolerance`.
    """
    from scipy.linalg.lapack import dpstrf

    if np.diag(matrix).max(initial=0) <= tolerance:
        return matrix[:0]
    with limit_blas_threads(len(matrix)):
        factor, pivots, rank, _ = dpstrf(matrix, tol=tolerance)
    return np.triu(factor[:rank])[:, np.argsort(pivots)]


def split_rows(row_count: int, row_size: int) -> list[slice]:
    """Return ranges of rows that have at most `MAX_CHUNK_ELEMENTS` elements, or one row."""
    chunk_size = max(MAX_CHUNK_ELEMENTS // max(row_size, 1), 1)
    return [slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)]


class GramAccumulator:
    """Sums ``rows.mT @ rows`` over blocks of rows. Small blocks are joined, which is faster."""

    def __init__(self, column_count: int) -> None:
        self._column_count = column_count
        self._blocks: list[Array] = []
        self._total: Array | None = None

    def add_rows(self, rows: Array) -> None:
        """Add the block `rows[..., row, column]`."""
        if sum(block.size for block in self._blocks) + rows.size > MAX_CHUNK_ELEMENTS:
            self._add_blocks()
        self._blocks.append(rows)

    def compute_total(self) -> Array:
        """Return the sum, as [..., column, column]."""
        self._add_blocks()
        return np.zeros((self._column_count,) * 2) if self._total is None else self._total

    def _add_blocks(self) -> None:
        if not self._blocks:
            return
        rows = np.concatenate(self._blocks, -2) if len(self._blocks) > 1 else self._blocks[0]
        self._blocks = []
        if self._total is None:
            self._total = rows.mT @ rows
        else:
            self._total += rows.mT @ rows


def limit_blas_threads(row_count: int = 0) -> AbstractContextManager[object]:
    """Run BLAS on one thread within a ``with`` block, unless the matrix has a large `row_count`.

    The wheels of SciPy and NumPy each have their own OpenBLAS. Idle threads of either busy-wait,
    which makes alternating multithreaded calls several times slower.
    """
    if row_count >= MIN_THREADED_ROW_COUNT:
        return nullcontext()
    return _create_threadpool_controller().limit(limits=1, user_api="blas")


def count_blas_threads() -> int:
    """Return the number of threads that BLAS may use, which ``OMP_NUM_THREADS`` limits."""
    libraries = _create_threadpool_controller().select(user_api="blas").info()
    return min((library["num_threads"] for library in libraries), default=1)


@cache
def _create_threadpool_controller() -> ThreadpoolController:
    """Find the loaded BLAS libraries once, as the search takes milliseconds."""
    import scipy.linalg  # noqa: F401 (loads SciPy's BLAS before the search)

    return ThreadpoolController()
