"""Sources that are kept as factors, against the same sources as matrices."""

import json
import pickle

import hist
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose
from scipy import sparse

import hepunfold as hu
from hepunfold.binning import Binning
from hepunfold.covariance import FactoredCovariance
from hepunfold.outputs.tables import write_json
from hepunfold.result import Estimate, Result, get_estimate


def build_result(shape, sources):
    axes = [
        hist.axis.Regular(size, 0, 2, name=name) for size, name in zip(shape, "xy", strict=True)
    ]
    values = np.linspace(200, 100, np.prod(shape))
    estimate = Estimate(values, sources, {"scale": 0.01 * values[None]})
    return Result(Binning.of(axes), estimate, "ibu")


@pytest.mark.parametrize(
    "transform",
    [
        lambda result: result,
        lambda result: result.density().rebin(2, None).cross_section(3, 0.02),
        lambda result: result.normalized().project("y"),
        lambda result: result.normalized(per="x").density(),
        lambda result: list(result.normalized().slices().values())[1],
    ],
)
def test_factors_transform_like_matrices(rng, tmp_path, transform):
    factor = sparse.random_array((40, 24), density=0.2, rng=rng)
    rows, matrix = rng.normal(size=(3, 24)), factor.T @ factor
    sources = {
        "data": FactoredCovariance.from_factor(factor) + FactoredCovariance.from_factor(rows),
        "response": FactoredCovariance.from_matrix(matrix),
    }
    dense_sources = {"data": matrix.toarray() + rows.T @ rows, "response": matrix.toarray()}
    expected = transform(build_result((4, 6), dense_sources))
    result = transform(build_result((4, 6), sources))
    hu.save(result, tmp_path / "result.root")

    for copy in (result, pickle.loads(pickle.dumps(result)), hu.load(tmp_path / "result.root")):
        assert isinstance(get_estimate(copy).covariance_by_source["data"], FactoredCovariance)
        assert_allclose(copy.errors, expected.errors)
        for source, cov in expected.uncertainties.items():
            assert_allclose(copy.uncertainties[source], cov, atol=1e-13 * expected.cov.max())


def test_large_result_needs_no_dense_covariance(tmp_path, monkeypatch):
    monkeypatch.setattr(Estimate, "sum_covariances", None)
    factor = 3 * sparse.eye_array(2500)
    result = build_result((50, 50), {"data": FactoredCovariance.from_factor(factor)})

    assert_allclose(result.errors, np.hypot(3, 0.01 * result.values))
    assert "data statistics" in repr(result.normalized().rebin(2, 2))
    hu.save(result, tmp_path / "result.root")
    write_json(result, tmp_path / "result.json")
    assert "covariance" not in uproot.open(tmp_path / "result.root")
    assert json.loads((tmp_path / "result.json").read_text())["covariance"] is None


def test_dense_covariance_beyond_memory_limit_is_refused(monkeypatch):
    monkeypatch.setenv("HEPUNFOLD_MEMORY_LIMIT", "0.1")
    result = build_result((50, 50), {"data": FactoredCovariance.from_factor(np.ones((1, 2500)))})
    with pytest.raises(hu.InputError, match="covariance of 2,500 bins needs"):
        _ = result.cov
