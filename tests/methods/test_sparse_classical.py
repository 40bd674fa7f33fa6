"""The classical methods on a sparse response, against the same response as a dense array."""

import pickle
from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import hepunfold as hu
from hepunfold import matrices, sparse_low_rank
from hepunfold.covariance import FactoredCovariance
from hepunfold.methods import classical, goodness_of_fit
from hepunfold.result import get_estimate
from tests.cases.large import BandedProblem
from tests.cases.toy_problems import build_matrix

PROBLEM = BandedProblem(30, 30, 2, fake_fraction=0.1, is_sparse=False)


def force_sparse(monkeypatch):
    monkeypatch.setattr(matrices, "MIN_SPARSE_CELL_COUNT", 0)
    monkeypatch.setattr(matrices, "MAX_SPARSE_FILL_FRACTION", 1)
    monkeypatch.setattr(classical, "MAX_SPARSE_JACOBIAN_FILL", 1)


def assert_results_close(actual, expected, tolerance):
    assert_allclose(actual.values, expected.values, rtol=1e-9)
    assert_allclose(actual.errors, expected.errors, rtol=tolerance)
    scales = np.outer(expected.errors, expected.errors) + 1e-30
    assert list(actual.uncertainties) == list(expected.uncertainties)
    for source, cov in expected.uncertainties.items():
        assert_allclose(actual.uncertainties[source] / scales, cov / scales, atol=tolerance)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("ibu", {}),
        ("ibu", {"fake_model": "bin", "iterations": 9}),
        ("ibu", {"fake_model": "subtract", "prior": "flat"}),
        ("ibu", {"response_errors": "cells", "roounfold_bins": True}),
        ("ibu", {"response_errors": None, "stop": "chi2"}),
        ("ibu", {"smoothing": True}),
        ("bin_by_bin", {}),
        ("bin_by_bin", {"fake_model": "bin"}),
        *((method, {}) for method in ("ids", "invert", "svd", "tikhonov", "gp", "wiener_svd")),
    ],
)
def test_sparse_response_gives_dense_result(monkeypatch, method, options):
    def unfold():
        background = {"top": np.full(30, 50)}
        return PROBLEM.build_unfolder(method, background=background, **options).unfold(data)

    data = PROBLEM.draw_data() + 50
    expected = unfold()
    force_sparse(monkeypatch)
    result = unfold()
    assert_results_close(result, expected, 1e-7)
    assert_allclose(result.smearing, expected.smearing, atol=1e-9)
    assert result.diagnostics["chi2"] == pytest.approx(expected.diagnostics["chi2"], abs=1e-3)


@pytest.mark.parametrize("fake_model", ["share", "bin", "subtract"])
def test_sparse_channels_with_unsimulated_bins_and_covariance(monkeypatch, fake_model):
    counts = PROBLEM.counts.toarray()
    counts[:, 7] = counts[20] = 0
    data = PROBLEM.draw_data()
    data[20] = 0

    def unfold(**options):
        response = hu.Response(counts, truth=1.3 * counts.sum(0), fakes=0.1 * counts.sum(1))
        unfolder = hu.Unfolder({"a": response, "b": response}, "ibu", fake_model=fake_model)
        return unfolder.unfold({"a": data, "b": data}, **options)

    cov = np.diag(np.tile(data, 2)) + 1e-5 * np.outer(np.tile(data, 2), np.tile(data, 2))
    expected = unfold(), unfold(cov=cov)
    force_sparse(monkeypatch)
    assert_results_close(unfold(), expected[0], 1e-7)
    assert_results_close(unfold(cov=cov), expected[1], 1e-7)


def test_sparse_result_supports_batches_history_and_saving(monkeypatch, tmp_path):
    force_sparse(monkeypatch)
    unfolder = PROBLEM.build_unfolder("ibu")
    result = unfolder.unfold(PROBLEM.draw_data())
    assert isinstance(get_estimate(result).covariance_by_source["data"], FactoredCovariance)
    hu.save(result, tmp_path / "result.root")
    for copy in (hu.load(tmp_path / "result.root"), pickle.loads(pickle.dumps(result))):
        assert_results_close(copy, result, 1e-12)
        assert_allclose(copy.density().smearing, result.smearing)
    first_step = unfolder.replace(iterations=1).unfold(PROBLEM.draw_data())
    assert_results_close(result.history[0], first_step, 1e-12)
    batch = unfolder.unfold_many([PROBLEM.draw_data(), PROBLEM.draw_data(1)])
    assert_allclose([batch.values[0], batch.errors[0]], [result.values, result.errors])


@pytest.mark.parametrize(
    ("method", "response_errors"), [("ibu", "full"), ("ibu", "cells"), ("ids", "full")]
)
def test_toys_of_sparse_response_match_analytic_errors(monkeypatch, method, response_errors):
    force_sparse(monkeypatch)
    unfolder = PROBLEM.build_unfolder(method, response_errors=response_errors)
    analytic, toys = (
        unfolder.replace(**options).unfold(PROBLEM.draw_data()).uncertainties["response"]
        for options in ({}, {"errors": "toys", "toys": 100})
    )
    assert np.mean(np.diag(toys) / np.diag(analytic)) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "rtol", "sum_tolerance"), [((14, 14), 1e-6, 1e-3), ((7, 7, 7), 1.5e-4, 1e-2)]
)
def test_omitted_jacobian_elements_change_no_error(monkeypatch, rng, shape, rtol, sum_tolerance):
    matrix = reduce(np.kron, [build_matrix(size, size, 0.45) for size in shape])
    positions = np.indices(shape).sum(0).ravel() / sum(shape)
    simulated = 1e7 * np.exp(-3 * positions)
    counts = rng.poisson(matrix * simulated)
    data = rng.poisson(matrix @ (simulated * (0.1 + 0.02 * positions)))
    expected = hu.Unfolder(hu.Response(counts, truth=simulated), "ibu").unfold(data)
    force_sparse(monkeypatch)
    monkeypatch.setattr(sparse_low_rank, "RTOL_BY_ELEMENT_COUNT", {0: rtol})
    monkeypatch.setattr(sparse_low_rank, "PRODUCT_BLOCK_ROWS", 50)
    result = hu.Unfolder(hu.Response(counts, truth=simulated), "ibu").unfold(data)

    assert_allclose(result.errors, expected.errors, rtol=sum_tolerance / 10)
    total_errors = [item.rebin(data.size).errors for item in (result, expected)]
    assert_allclose(*total_errors, rtol=sum_tolerance)


@pytest.mark.parametrize("method", ["svd", "gp", "invert", "tikhonov", "wiener_svd", "ids"])
def test_dense_method_is_refused_before_it_allocates(monkeypatch, method):
    monkeypatch.setenv("HEPUNFOLD_MEMORY_LIMIT", "3")
    response = hu.Response(100 * sparse.eye_array(10_000, format="csr"))
    with pytest.raises(hu.InputError, match="dense matrices of 10,000 by 10,000 bins"):
        hu.Unfolder(response, method)


@pytest.mark.parametrize("event_count", [5, 10_000])
def test_structured_goodness_of_fit_matches_dense_one(monkeypatch, event_count):
    problem = BandedProblem(60, 24, 50, event_count=event_count, is_sparse=False)

    def compute_test():
        diagnostics = problem.build_unfolder("ibu").unfold(problem.draw_data()).diagnostics
        return [diagnostics[key] for key in ("chi2", "ndf", "p_value")]

    with monkeypatch.context() as patch:
        patch.setattr(goodness_of_fit, "NOISE_SAMPLE_SIZE", 50)
        expected = compute_test()
    force_sparse(monkeypatch)
    monkeypatch.setattr(goodness_of_fit, "MAX_SVD_COLUMN_COUNT", 0)
    assert_allclose(compute_test(), expected, rtol=2e-3)
