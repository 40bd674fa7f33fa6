"""The validation of data, and the binning of their covariance."""

import hist
import numpy as np
import pytest

import hepunfold as hu
from tests.problem.helpers import COUNTS, DATA


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros(2), "empty"),
        ([1, np.nan], "nan in bin 1"),
        ([900, 1100, 500], "3 bins"),
        (hist.new.Reg(2, 0, 2).Double().fill([0, 1], weight=[2.5, 3.5]), "squared weights"),
    ],
)
def test_invalid_data_are_rejected(data, message):
    with pytest.raises(hu.InputError, match=message):
        hu.Unfolder(hu.Response(COUNTS), "ibu").unfold(data)


def test_data_below_one_event_are_rejected():
    with pytest.raises(hu.InputError, match=r"sums to 0\.002"):
        hu.Unfolder(hu.Response(COUNTS), "ibu").unfold(DATA * 1e-6)


def test_ragged_batch_is_rejected():
    with pytest.raises(hu.InputError, match="one array"):
        hu.Unfolder(hu.Response(COUNTS), "ibu").unfold_many([[1, 2], [3]])


@pytest.mark.parametrize("first_edge", [0, 0.5])
def test_data_with_more_global_bins_are_rejected(first_edge):
    edges = first_edge + np.arange(5)
    response = hu.Response((COUNTS, edges[:3], edges[:3]))
    with pytest.raises(hu.InputError, match="4 bins"):
        hu.Unfolder(response, "ibu").unfold((np.tile(DATA, 2), edges))


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_flat_data_are_rejected_for_unflattened_response(is_reloaded, tmp_path):
    totals = np.arange(100, 700, 100).reshape(2, 3)
    flat_totals = totals.ravel("F")
    response = hu.Response(np.diag(flat_totals), truth=totals, measured=totals)
    if is_reloaded:
        hu.save(response, tmp_path / "response.root")
        response = hu.load(tmp_path / "response.root")
    unfolder = hu.Unfolder(response, "invert")

    assert unfolder.unfold(totals).values == pytest.approx(totals)
    with pytest.raises(hu.InputError, match=r"is flat.*order='F'"):
        unfolder.unfold(flat_totals)


@pytest.mark.parametrize("data_form", ["transposed", "finer"])
def test_covariance_is_rebinned_like_data(data_form):
    x_axis, y_axis = hist.axis.Regular(2, 0, 1, name="x"), hist.axis.Regular(3, 0, 1, name="y")
    grids = np.meshgrid(x_axis.centers, y_axis.centers, indexing="ij")
    centers = tuple(grid.ravel() for grid in grids)
    identity = hu.Response.empty([x_axis, y_axis], [x_axis, y_axis]).fill(centers, centers)
    counts = np.arange(100.0, 700, 100).reshape(2, 3)
    if data_form == "transposed":
        data = hist.Hist(y_axis, x_axis, data=counts.T)
    else:
        data = hist.Hist(x_axis, hist.axis.Regular(6, 0, 1, name="y"), data=counts.repeat(2, 1) / 2)
    cov = np.diag(data.values().ravel())

    result = hu.Unfolder(identity, "invert").unfold(data, cov=cov)
    assert result.errors == pytest.approx(np.sqrt(counts))

    two_channel_unfolder = hu.Unfolder({"a": identity, "b": identity}, "invert")
    for two_channel_cov in (np.kron(np.eye(2), cov), {"a": cov, "b": cov}):
        result = two_channel_unfolder.unfold({"a": data, "b": data}, cov=two_channel_cov)
        assert result.errors == pytest.approx(np.sqrt(counts / 2))
