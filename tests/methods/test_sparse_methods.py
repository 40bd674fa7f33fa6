import pytest
from numpy.testing import assert_allclose

from hepunfold.methods import METHODS
from tests.cases.large import BandedProblem
from tests.cases.storage import compute_with_both_storages


@pytest.mark.parametrize("has_edges", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"npu"}))
def test_method_gives_the_same_result_with_sparse_storage(method, has_edges):
    measured_count = 8 if method in ("bin_by_bin", "ids") else 16
    case = BandedProblem(measured_count, 8, 3, fake_fraction=0.05, has_edges=has_edges)
    dense, stored = compute_with_both_storages(
        lambda: case.build_unfolder(method).unfold(case.draw_data())
    )
    # A sparse fit eliminates the parameters of the simulation statistics, and fbu has random noise.
    tolerance = {"profile": 1e-3, "fbu": 0.05}.get(method, 1e-4)
    assert_allclose((stored.values - dense.values) / dense.errors, 0, atol=tolerance)
    assert_allclose(stored.errors, dense.errors, rtol=tolerance)
