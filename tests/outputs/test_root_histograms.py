"""The histograms that a saved file has for ROOT users."""

import hist
import numpy as np
import pytest
import uproot
from numpy.testing import assert_array_equal, assert_equal

import hepunfold as hu


def unfold_with_unmeasured_bin(axis, **options):
    matrix = np.diag([80.0, 0, 80])
    response = hu.Response(matrix, truth=[100] * 3, measured_binning=axis, truth_binning=axis)
    return hu.Unfolder(response, "ibu", **options).unfold([600, 0, 900])


@pytest.mark.parametrize("options", [{}, {"errors": None}])
def test_unmeasured_bin_is_zero(tmp_path, options):
    result = unfold_with_unmeasured_bin([0, 1, 2, 3], **options)
    hu.save(result, tmp_path / "r.root")
    with uproot.open(tmp_path / "r.root") as file:
        assert file["unfolded"].values() == pytest.approx([750, 0, 1125])
        assert "unmeasured" in file["unfolded"].title
        for histogram in file.values(filter_classname="TH[12]D"):
            assert np.isfinite([histogram.values(flow=True), histogram.variances(flow=True)]).all()
    assert_equal(hu.load(tmp_path / "r.root").to_record(), result.to_record())


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        ([100, 200, 400, np.inf], [100, 200, 400, 600]),
        ([-np.inf, 0, 2, np.inf], [-2, 0, 2, 4]),
        ([-np.inf, 5, np.inf], [4, 5, 6]),
        ([5, np.inf], [5, 6]),
        ([-np.inf, np.inf], [-1, 1]),
    ],
)
def test_infinite_edges_are_finite(tmp_path, edges, expected):
    response = hu.Response((100 * np.eye(len(edges) - 1), np.array(edges), np.array(edges)))
    result = hu.Unfolder(response, "ibu").unfold(response.measured)
    hu.save(result, tmp_path / "r.root")
    hu.save(response, f"{tmp_path}/r.root:response")
    with uproot.open(tmp_path / "r.root") as file:
        for key in ("unfolded", "covariance", "response/simulated_truth"):
            assert_array_equal(file[key].axis(-1).edges(), expected)
        assert_array_equal(file["unfolded"].values(), result.values)
        assert "unbounded" in file["unfolded"].title
    assert_array_equal(hu.load(tmp_path / "r.root").binning.axes[0].edges, edges)


def test_titles_and_categories_are_tlatex(tmp_path):
    axis = hist.axis.StrCategory(["ee", r"$e\mu$", "#mu#mu"], label=r"$Z_\mathrm{lead}$ decay")
    hu.save(unfold_with_unmeasured_bin(axis), tmp_path / "r.root")
    with uproot.open(tmp_path / "r.root") as file:
        for root_axis in (*file["unfolded"].axes, *file["covariance"].axes):
            assert root_axis.member("fTitle") == "Z_{lead} decay"
            assert root_axis.labels() == ["ee", "e#mu", "#mu#mu"]
    assert hu.load(tmp_path / "r.root").binning.axes[0].label == axis.label
