"""Random objects are read as ROOT reads them, both from memory and from a file."""

from array import array

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.inputs import read_histogram
from tests.inputs.helpers import unfold_exactly

ROOT = pytest.importorskip("ROOT")


@pytest.fixture
def list_sources(tmp_path):
    """Return a function that writes an object, and returns its path and the object itself."""

    def write_object(root_object):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.root"
        with ROOT.TFile(str(path), "RECREATE") as file:
            file.WriteTObject(root_object, "object")
        return f"{path}:object", root_object

    return write_object


def create_histogram(class_name, *axis_arguments):
    histogram = getattr(ROOT, class_name)("histogram", "", *axis_arguments)
    histogram.SetDirectory(ROOT.nullptr)
    return histogram


def create_thn(class_name, bin_counts):
    limits = (array("d", [limit] * len(bin_counts)) for limit in (0, 1))
    return getattr(ROOT, class_name)("thn", "", len(bin_counts), array("i", bin_counts), *limits)


@pytest.mark.parametrize("seed", range(30))
def test_buffered_histogram_equals_root(list_sources, seed):
    rng = np.random.default_rng(seed)
    axis_count, cell_type = seed % 3 + 1, "DFISC"[seed % 5]
    bin_counts = rng.integers(1, 6, axis_count).tolist()
    arguments = [value for size in bin_counts for value in (size, 0, 1)]
    histogram = create_histogram(f"TH{axis_count}{cell_type}", *arguments)
    histogram.SetBuffer(100)
    for index in range(rng.integers(1, 60 if cell_type == "C" else 140)):
        weight = float(rng.integers(1, 3)) if seed % 2 else 1.0
        histogram.Fill(*rng.uniform(-0.2, 1.2, axis_count), weight)
        if index == seed:  # this fills the cells, and keeps the buffer
            histogram.GetBinContent(1)
    copies = [read_histogram(source, "data") for source in list_sources(histogram)]
    cells = range(histogram.GetNcells())
    for copy in copies:
        assert_allclose(copy.sumw.ravel("F"), [histogram.GetBinContent(cell) for cell in cells])
        errors = [histogram.GetBinError(cell) for cell in cells]
        assert_allclose(copy.variances.ravel("F"), np.square(errors))


@pytest.mark.parametrize("class_name", ["THnD", "THnF", "THnSparseD", "THnSparseF", "THnSparseI"])
@pytest.mark.parametrize("weight", [1, 2])
def test_thn_equals_numpy(list_sources, class_name, weight):
    bin_counts, points = [3, 6, 2, 14], np.random.default_rng(0).uniform(-0.1, 1.1, (3000, 4))
    histogram = create_thn(class_name, bin_counts)
    if weight != 1:
        histogram.Sumw2()
    for point in points:
        histogram.Fill(array("d", point), weight)
    edges = [[-np.inf, *np.linspace(0, 1, size + 1), np.inf] for size in bin_counts]
    counts, _ = np.histogramdd(points, edges)
    for source in list_sources(histogram):
        copy = read_histogram(source, "data")
        assert_allclose([copy.sumw, copy.variances], [weight * counts, weight**2 * counts])


@pytest.mark.parametrize("element_type", ["double", "float"])
@pytest.mark.parametrize("class_name", ["TMatrixT", "TMatrixTSym", "TMatrixTSparse"])
def test_matrix_equals_its_elements(list_sources, class_name, element_type):
    rng = np.random.default_rng(0)
    values = rng.integers(1, 9, (5, 5)) * (rng.random((5, 5)) < 0.3)
    values = (values + values.T * ("Sym" in class_name)).astype(element_type[0])
    if class_name == "TMatrixTSym":
        matrix = ROOT.TMatrixTSym[element_type](5, values)
    else:
        matrix = getattr(ROOT, class_name)[element_type](ROOT.TMatrixT[element_type](5, 5, values))
    for source in list_sources(matrix):
        assert_allclose(read_histogram(source, "matrix").sumw[1:-1, 1:-1], values)


def test_saturated_histograms_are_refused(list_sources):
    histograms = []
    for class_name, limit in {
        "TH1C": 127,
        "TH1S": 32_767,
        "TH1I": 2**31 - 1,
        "TH1F": 2**24,
    }.items():
        histograms.append(create_histogram(class_name, 2, 0, 1))
        histograms[-1].SetBinContent(1, limit - 1)
        for _ in range(5):
            histograms[-1].Fill(0.1)
    for class_name in ("THnC", "THnSparseC"):
        histograms.append(create_thn(class_name, [2]))
        for _ in range(300):
            histograms[-1].Fill(array("d", [0.1]))
    for histogram in histograms:
        for source in list_sources(histogram):
            with pytest.raises(hu.InputError, match="saturated"):
                read_histogram(source, "data")


def test_histograms_filled_by_label_have_no_spare_bins(list_sources):
    migration, data = create_histogram("TH2D", 2, 0, 2, 2, 0, 2), create_histogram("TH1D", 8, 0, 8)
    for label in ("ee", "mumu", "emu"):
        migration.Fill(label, label, 1000.0)
    for label, weight in {"emu": 300.0, "ee": 100.0, "mumu": 200.0}.items():
        data.Fill(label, weight)
    for matrix, spectrum in zip(list_sources(migration), list_sources(data), strict=True):
        result = unfold_exactly(hu.Response(matrix), spectrum)
        assert_allclose(result.values, [100, 200, 300])
        assert list(result.hist.axes[0]) == ["ee", "mumu", "emu"]


@pytest.mark.parametrize("passes_flow", [False, True])
def test_tefficiency_gives_its_total(list_sources, passes_flow):
    rng = np.random.default_rng(0)
    migration = create_histogram("TH2D", 3, 0, 1, 3, 0, 1)
    efficiency = ROOT.TEfficiency("efficiency", "", 6, 0, 1)
    efficiency.SetDirectory(ROOT.nullptr)
    truth = rng.random(1000)
    for measured, generated in zip(rng.normal(truth, 0.1), truth, strict=True):
        if is_selected := bool(rng.random() < 0.8):
            migration.Fill(measured, generated)
        efficiency.Fill(is_selected and bool(passes_flow or 0 <= measured < 1), generated)
    for source in list_sources(efficiency):
        response = hu.Response(migration, efficiency=source)
        assert_allclose(response.truth.values(), np.histogram(truth, 3, (0, 1))[0])


def test_fine_thnsparse_is_merged(list_sources):
    histogram = create_thn("THnSparseD", [1000] * 4)
    points = np.random.default_rng(0).random((200, 4))
    for point in points:
        histogram.Fill(array("d", point))
    edges = [[0, 0.5, 1], [0, 0.2, 0.9]]
    expected = hu.Response.empty(edges, edges).fill(tuple(points.T[:2]), tuple(points.T[2:]))
    for source in list_sources(histogram):
        assert hu.Response(source, measured_binning=edges, truth_binning=edges) == expected
