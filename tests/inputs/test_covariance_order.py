"""A covariance over several axes is read in the order in which it was flattened."""

import hist
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.inputs.helpers import unfold_exactly


def make_problem(counts):
    axes = [hist.axis.Regular(size, 0, size) for size in counts.shape]
    centers = tuple(np.repeat(np.indices(counts.shape).reshape(counts.ndim, -1) + 0.5, 100, axis=1))
    return hu.Response.empty(axes, axes).fill(centers, centers), hist.Hist(*axes, data=counts)


def write_covariance(path, cov):
    edges = np.arange(len(cov) + 1.0)
    with uproot.recreate(path) as file:
        file["cov"] = cov, edges, edges
    return f"{path}:cov"


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(3, 2), (3, 3), (2, 3, 4)])
def test_order_of_root_covariance_follows_from_its_diagonal(tmp_path, shape, order):
    counts = np.random.default_rng(0).integers(100, 10_000, shape).astype(float)

    def compute_covariance(flat_counts):
        return np.diag(flat_counts) + 0.01**2 * np.outer(flat_counts, flat_counts)

    path = write_covariance(tmp_path / "cov.root", compute_covariance(counts.ravel(order)))
    result = unfold_exactly(*make_problem(counts), cov=path)
    assert_allclose(result.cov, compute_covariance(counts.ravel()))


def test_root_covariance_in_unknown_order_is_refused(tmp_path):
    path = write_covariance(tmp_path / "cov.root", np.diag(100 + np.arange(6.0)))
    with pytest.raises(hu.InputError, match=r"order.*ambiguous"):
        unfold_exactly(*make_problem(np.full((3, 2), 100.0)), cov=path)


def test_array_in_x_fastest_order_is_refused():
    counts = np.array([[10_000.0, 6400], [2500, 900], [400, 100]])
    with pytest.raises(hu.InputError, match="x-fastest"):
        unfold_exactly(*make_problem(counts), cov=np.diag(counts.ravel("F")))
