"""Matrix inversion."""

import numpy as np
import pytest

import hepunfold as hu


def test_empty_data_bin_enters_solution():
    response = hu.Response.from_matrix([[0.8, 0.2], [0.2, 0.8]])
    np.testing.assert_allclose(hu.Unfolder(response, "invert").unfold([9, 0]).values, [12, -3])


def test_singular_response_raises_input_error():
    with pytest.raises(hu.InputError, match="weighted=False"):
        hu.Unfolder(hu.Response.from_matrix(np.full((2, 2), 0.5)), "invert", errors=None)


def test_unweighted_inverse_gives_minimum_norm_solution():
    unfolder = hu.Unfolder(hu.Response.from_matrix(np.full((2, 2), 0.5)), "invert", weighted=False)
    np.testing.assert_allclose(unfolder.unfold([40, 60]).values, [50, 50])
