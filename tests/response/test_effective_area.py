"""A response whose columns sum above 1."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.methods import METHODS

PROBABILITIES = np.array([[0.7, 0.2, 0.0], [0.2, 0.6, 0.2], [0.0, 0.1, 0.6]])
TRUTH = np.array([9000.0, 4000.0, 2000.0])


@pytest.mark.parametrize("area", [4, 3e6])
@pytest.mark.parametrize("method", METHODS)
def test_effective_area_unfolds_to_fluence(method, area):
    response = hu.Response.from_matrix(area * PROBABILITIES, truth=TRUTH, effective_area=True)
    result = hu.Unfolder(response, method).unfold(PROBABILITIES @ TRUTH)
    assert_allclose(area * result.values, TRUTH, rtol=5e-3)
    reference = hu.Unfolder(hu.Response.from_matrix(PROBABILITIES, truth=TRUTH), method)
    assert_allclose(area * result.errors, reference.unfold(PROBABILITIES @ TRUTH).errors, rtol=0.05)


def test_varied_effective_area_is_a_systematic(tmp_path):
    area = 40 * PROBABILITIES
    response = hu.Response.from_matrix(area, effective_area=True)
    systematic = hu.Systematic("area", response=1.01 * area)
    result = hu.Unfolder(response, "invert", systematics=[systematic]).unfold(area @ TRUTH)
    assert_allclose(np.sqrt(np.diag(result.uncertainties["area"])), 0.01 * TRUTH, rtol=0.02)
    hu.save(response, tmp_path / "response.root")
    assert_allclose(hu.load(tmp_path / "response.root").matrix, area)


def test_column_sums_above_one_need_the_option():
    with pytest.raises(hu.InputError, match="effective_area=True"):
        hu.Response.from_matrix(4 * PROBABILITIES)


def test_area_beyond_float64_precision_is_refused():
    with pytest.raises(hu.InputError, match="larger unit"):
        hu.Response.from_matrix(1e14 * PROBABILITIES, effective_area=True)


def test_command_line_takes_effective_area(run_command, read_result):
    area = 40 * PROBABILITIES
    np.savez("arrays.npz", area=area, varied=1.01 * area, data=area @ TRUTH)
    outcome = run_command(
        "unfold --response arrays.npz:area --effective-area --data arrays.npz:data "
        "--systematic area=arrays.npz:varied --method invert -o result.json"
    )
    result = read_result(outcome)
    assert_allclose(result["value"], TRUTH)
    assert np.all(result["error"] > 0.0098 * TRUTH)
