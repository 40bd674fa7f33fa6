"""The axes of a flattened binning, from the migrations of a simulated response."""

from functools import reduce

import numpy as np
import pytest
from scipy import sparse

from hepunfold.linear.flattened_axes import infer_grid_shape
from tests.cases.toy_problems import build_matrix


@pytest.mark.parametrize("resolution", [0.2, 0.45, 1.2])
@pytest.mark.parametrize("shape", [(360,), (18, 18), (30, 10), (4, 60), (8, 8, 8), (5, 9, 12)])
def test_shape_of_flattened_response(rng, shape, resolution):
    matrix = reduce(np.kron, [build_matrix(size, size, resolution) for size in shape])
    counts = sparse.csr_array(matrix)
    counts.data = rng.poisson(3000 * counts.data).astype(float)
    assert infer_grid_shape(counts) == shape


def test_wide_noisy_response_has_one_axis(rng):
    assert infer_grid_shape(rng.poisson(100 * build_matrix(240, 480, 20))) == (240,)
