"""ROOT objects as inputs, both from PyROOT and as uproot reads them from a file."""

from itertools import chain

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.inputs import read_histogram

ROOT = pytest.importorskip("ROOT")
# With the flow bins, 6 and 14 use all values of their bit fields in a THnSparse coordinate.
BIN_COUNTS = [3, 6, 2, 14]


def generate_events(axis_count, is_weighted, event_count=3000):
    rng = np.random.default_rng(0)
    points = rng.uniform(-0.1, 1.1, (event_count, axis_count))
    weights = rng.choice([-0.5, 1, 2.5], event_count) if is_weighted else np.ones(event_count)
    return points, weights


def assert_read_contents_match(root_histogram, points, weights, tmp_path):
    """Read `root_histogram` directly and from a file, and compare with NumPy's histogram."""
    edges = [[-9, *np.linspace(0, 1, count + 1), 9] for count in BIN_COUNTS[: points.shape[1]]]
    with ROOT.TFile.Open(str(tmp_path / "objects.root"), "RECREATE") as file:
        file.WriteTObject(root_histogram, "histogram")
    for source in (root_histogram, f"{tmp_path}/objects.root:histogram"):
        histogram = read_histogram(source, "test")
        assert_allclose(histogram.sumw, np.histogramdd(points, edges, weights=weights)[0])
        assert_allclose(histogram.variances, np.histogramdd(points, edges, weights=weights**2)[0])
        for axis, edges_with_flow in zip(histogram.axes, edges, strict=True):
            assert_allclose(axis.edges, edges_with_flow[1:-1])


@pytest.mark.parametrize("axis_count", [1, 2, 3])
@pytest.mark.parametrize(
    ("type_code", "is_weighted"),
    [("D", True), ("D", False), ("F", True), ("I", False), ("S", False), ("L", False)],
)
def test_th1_to_th3_are_read(axis_count, type_code, is_weighted, tmp_path):
    axis_arguments = [
        (count, np.linspace(0, 1, count + 1)) if is_weighted else (count, 0, 1)
        for count in BIN_COUNTS[:axis_count]
    ]
    class_name = f"TH{axis_count}{type_code}"
    histogram = getattr(ROOT, class_name)(f"{class_name}{is_weighted}", "", *chain(*axis_arguments))
    points, weights = generate_events(axis_count, is_weighted)
    for point, weight in zip(points.tolist(), weights.tolist(), strict=True):
        histogram.Fill(*point, weight)
    assert_read_contents_match(histogram, points, weights, tmp_path)


def test_th1c_is_read(tmp_path):
    histogram = ROOT.TH1C("bytes", "", 3, 0, 1)
    points, weights = generate_events(1, is_weighted=False, event_count=100)
    for x in points[:, 0].tolist():
        histogram.Fill(x)
    assert_read_contents_match(histogram, points, weights, tmp_path)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("class_name", ["THnD", "THnF", "THnSparseD", "THnSparseF"])
def test_thn_is_read(class_name, is_weighted, tmp_path):
    chunk_size = [100] if "Sparse" in class_name else []
    axis_arguments = 4, np.int32(BIN_COUNTS), np.zeros(4), np.ones(4)
    histogram = getattr(ROOT, class_name)("thn", "", *axis_arguments, *chunk_size)
    if is_weighted:
        histogram.Sumw2()
    points, weights = generate_events(4, is_weighted)
    for point, weight in zip(points, weights.tolist(), strict=True):
        histogram.Fill(point, weight)
    assert_read_contents_match(histogram, points, weights, tmp_path)
    expected_counts = np.histogramdd(points, BIN_COUNTS, [(0, 1)] * 4, weights=weights)[0]
    assert_allclose(hu.Response(histogram).simulation.counts, expected_counts.reshape(18, 28))


@pytest.mark.parametrize("class_name", ["TMatrixD", "TMatrixDSym", "TMatrixF"])
def test_unfold_accepts_tefficiency_and_tmatrix_covariance(class_name):
    migration = ROOT.TH2F(f"migration_{class_name}", "", 2, 0, 2, 2, 0, 2)
    for (row, column), count in np.ndenumerate([[80, 30], [20, 70]]):
        migration.SetBinContent(row + 1, column + 1, int(count))
    data = ROOT.TH1I(f"data_{class_name}", "", 2, 0, 2)
    efficiency = ROOT.TEfficiency("efficiency", "", 2, 0, 2)
    for bin_number, count in enumerate([600, 900], start=1):
        data.SetBinContent(bin_number, count)
        efficiency.SetTotalEvents(bin_number, 200 * bin_number)
        efficiency.SetPassedEvents(bin_number, 100)
    cov = np.array([[600.0, 100], [100, 900]])
    shape = [2] if "Sym" in class_name else [2, 2]
    elements = cov.ravel().astype(np.float32 if class_name == "TMatrixF" else float)

    unfolder = hu.Unfolder(hu.Response(migration, efficiency=efficiency), "invert")
    result = unfolder.unfold(data, cov=getattr(ROOT, class_name)(*shape, elements))

    inverse = np.linalg.inv([[0.4, 0.075], [0.1, 0.175]])
    assert_allclose(result.values, inverse @ [600, 900])
    assert_allclose(result.uncertainties["data"], inverse @ cov @ inverse.T)


def test_profile_graph_and_null_pointer_raise_input_error():
    file = ROOT.TMemFile("empty", "RECREATE")
    for source in (ROOT.TProfile("profile", "", 2, 0, 1), ROOT.TGraph(2), file.Get("missing")):
        with pytest.raises(hu.InputError, match="The data"):
            read_histogram(source, "data")
