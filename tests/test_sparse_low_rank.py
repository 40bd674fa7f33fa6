"""Each operator of a `SparseLowRankMatrix` against the same operator of its dense array."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from hepunfold.sparse_low_rank import SparseLowRankMatrix, compute_row_products, to_array

SIZE = 60
VECTOR = np.linspace(-1, 2, SIZE)


def draw_matrix(rng):
    return SparseLowRankMatrix.from_matrix(
        sparse.random_array((SIZE, SIZE), density=0.05, rng=rng)
    ) + SparseLowRankMatrix.from_product(rng.normal(size=(SIZE, 2)), rng.normal(size=(2, SIZE)))


@pytest.mark.parametrize(
    "operation",
    [
        lambda a, b: a * VECTOR - VECTOR[:, None] * b + 2 * a * VECTOR[None],
        lambda a, b: 0 - a + VECTOR[:, None] + b.mT,
        lambda a, b: a @ b,
        lambda a, b: a @ VECTOR + VECTOR @ b,
        lambda a, b: a[..., 3:20, :] @ b[..., 5:9],
        lambda a, b: a[..., np.array([7, 2, 4])],
        lambda a, b: a[..., :2][..., np.arange(SIZE) % 2],
        compute_row_products,
    ],
)
def test_operators_match_dense_arrays(rng, operation):
    first, second = draw_matrix(rng), draw_matrix(rng)
    expected = operation(first.toarray(), second.toarray())
    assert_allclose(to_array(operation(first, second)), expected, atol=1e-11)


def test_dense_row_and_column_add_rank_instead_of_filling_the_product():
    array = np.eye(SIZE)
    array[0], array[:, 0] = VECTOR, VECTOR
    product = matrix = SparseLowRankMatrix.from_matrix(array)
    for _ in range(5):
        product = product @ matrix + product
    assert product.sparse.nnz < 3 * SIZE
    assert product.left.shape[1] <= 3
    expected = array @ np.linalg.matrix_power(array + np.eye(SIZE), 5)
    assert_allclose(product.toarray(), expected, atol=1e-12 * np.abs(expected).max())
