"""Bin-by-bin correction factors from a response without a simulated spectrum."""

import pytest

import hepunfold as hu


def test_migrations_without_simulated_truth_raise_input_error():
    with pytest.raises(hu.InputError, match="truth="):
        hu.Unfolder(hu.Response.from_matrix([[0.8, 0.1], [0.1, 0.8]]), "bin_by_bin")


def test_diagonal_response_divides_by_efficiency():
    unfolder = hu.Unfolder(hu.Response.from_matrix([[0.8, 0], [0, 0.5]]), "bin_by_bin")
    assert unfolder.unfold([8, 10]).values == pytest.approx([10, 20])
