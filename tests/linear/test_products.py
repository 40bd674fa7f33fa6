"""The blocked matrix product."""

import numpy as np
import pytest

from hepunfold.linear.products import multiply_matrices


def draw_banded_matrix(shape, bandwidth, rng):
    return np.triu(np.tril(rng.normal(size=shape), bandwidth), -bandwidth)


@pytest.mark.parametrize("dimensions", [(300, 300, 300), (700, 260, 400)])
@pytest.mark.parametrize("bandwidths", [(0, 3), (5, 1000), (1000, 40), (1000, 1000)])
def test_banded_product_matches_dense_product(dimensions, bandwidths):
    rng = np.random.default_rng(0)
    left = draw_banded_matrix(dimensions[:2], bandwidths[0], rng)
    right = draw_banded_matrix(dimensions[1:], bandwidths[1], rng)
    np.testing.assert_allclose(multiply_matrices(left, right), left @ right, atol=1e-11)
