"""`hepunfold.roounfold` with PyROOT, and beside the C++ RooUnfold if its library is installed."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold import roounfold as ru
from tests.roounfold.stored_cases import (
    DATA_DIRECTORY,
    assert_covariance_close,
    assert_values_close,
    create_unfolding,
    load_reference,
)

ROOT = pytest.importorskip("ROOT")
pytestmark = pytest.mark.filterwarnings("ignore::hepunfold.UnfoldingWarning")
HISTOGRAM_KEYS = "measured", "truth", "migration"


def to_array(matrix):
    rows, columns = range(matrix.GetNrows()), range(matrix.GetNcols())
    return np.array([[matrix(row, column) for column in columns] for row in rows])


def get_contents(histogram):
    return [histogram.GetBinContent(cell) for cell in range(histogram.GetNcells())]


def open_case(case):
    """Return the response of a stored case, and its open TFile."""
    file = ROOT.TFile.Open(str(DATA_DIRECTORY / "cases" / f"{case}.root"))
    use_overflow = load_reference(case)["use_overflow"]
    return ru.RooUnfoldResponse(*map(file.Get, HISTOGRAM_KEYS), "name", "title", use_overflow), file


def test_classic_example_recovers_truth(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    variables = runpy.run_path(str(Path(__file__).with_name("classic_example.py")))
    unfolded, truth = variables["unfolded_histogram"], variables["truth_histogram"]
    assert unfolded.ClassName() == "TH1D"
    residuals = np.subtract(get_contents(unfolded), get_contents(truth))
    pulls = [residuals[cell] / unfolded.GetBinError(cell) for cell in range(10, 31)]
    assert np.abs(pulls).max() < 4
    assert unfolded.Integral() == pytest.approx(10000, rel=0.03)
    assert "Chi^2/NDF" in capfd.readouterr().out
    assert (tmp_path / "example.pdf").stat().st_size > 1000


@pytest.mark.parametrize("case", ["data_cov", "dim2", "dim3", "overflow_on", "variable_falling"])
def test_root_inputs_give_root_outputs_that_match_reference(case):
    response, file = open_case(case)
    expected = load_reference(case)["results"]["bayes_4"]
    unfolding = create_unfolding(expected, response, file.Get)
    if case == "data_cov":
        unfolding.SetMeasuredCov(file.Get("data_cov_matrix"))

    vector, matrix = unfolding.Vreco(), unfolding.Ereco()
    assert isinstance(vector, ROOT.TVectorD) and isinstance(matrix, ROOT.TMatrixD)
    assert_values_close(np.array(vector), expected)
    assert_covariance_close(to_array(matrix), expected["cov"], expected["cov_tol"])

    histogram, truth = unfolding.Hreco(), file.Get("truth")
    assert histogram.GetDimension() == truth.GetDimension()
    assert histogram.GetXaxis().GetBinLowEdge(2) == truth.GetXaxis().GetBinLowEdge(2)
    cells = [
        cell
        for cell in range(truth.GetNcells())
        if unfolding.Overflow() or not (truth.IsBinUnderflow(cell) or truth.IsBinOverflow(cell))
    ]
    assert_values_close(np.array([histogram.GetBinContent(cell) for cell in cells]), expected)
    assert_allclose([histogram.GetBinError(cell) for cell in cells], expected["errors"], rtol=1e-8)

    expected_response = load_reference(case)["response"]
    assert_allclose(to_array(response.Mresponse()), expected_response["matrix"], atol=1e-12)
    assert_allclose(response.Vfolded(response.Vtruth()), expected_response["folded_truth"])


def test_integer_edges_and_non_finite_values_are_binned_as_in_root():
    histogram, response = ROOT.TH1D("edges", "", 49, 0, 49), ru.RooUnfoldResponse(49, 0, 49)
    for x in [*range(-1, 51), np.inf, -np.inf, np.nan]:
        histogram.Fill(x)
        response.Miss(x)
    assert get_contents(response.Htruth()) == get_contents(histogram)


@pytest.mark.parametrize("axis_arguments", [(10, 0.0, 1.0), (30, -0.3, 2.7), (7, 0.0, 0.7)])
def test_decimal_edges_are_binned_as_in_root(axis_arguments):
    data = ROOT.TH1D("", "", *axis_arguments)
    response = ru.RooUnfoldResponse(data, data)
    tenths = np.arange(-5, 30)
    for x in [*(tenths / 10).tolist(), *(tenths * 0.1).tolist()]:  # the two round differently
        data.Fill(x)
        response.Fill(x, x)
    assert get_contents(response.Htruth()) == get_contents(data)
    assert response.Htruth().GetEntries() == data.GetEntries()


def test_shared_histogram_receives_entries_and_modifies_response():
    response = ru.RooUnfoldResponse(2, 0, 2)
    truth = response.Htruth()
    response.Fill(0.5, 0.5)
    assert response.Htruth() is truth and get_contents(truth) == [0, 1, 0, 0]
    truth.Scale(4)
    assert response(0, 0) == 0.25


def test_null_pointers_select_default_histograms():
    migration = ROOT.TH2D("", "", 2, 0, 2, 2, 0, 2)
    migration.Fill(0.5, 1.5)
    response = ru.RooUnfoldResponse(ROOT.nullptr, ROOT.nullptr, migration)
    truth = response.Htruth()
    response.Fill(0.5, 0.5, 2.0)
    assert get_contents(truth) == [0, 2, 1, 0]
    assert get_contents(response.ApplyToTruth(ROOT.nullptr)) == [0, 3, 0, 0]


def test_l_curve_is_tgraph():
    response, file = open_case("rectangular")
    unfolding = ru.RooUnfoldTUnfold(response, file.Get("data"), ru.TUnfold.kRegModeCurvature)
    expected = load_reference("rectangular")["results"]["tunfold_curvature_scan"]
    assert unfolding.GetTau() == pytest.approx(expected["tau"], rel=1e-5)
    assert unfolding.GetLCurve().GetN() == len(expected["lcurve"])


def test_coverage_scan_accepts_tvector():
    response, file = open_case("rectangular")
    unfolding = ru.RooUnfoldBayes(response, file.Get("data"))
    unfolding.CalculateBias(20, file.Get("data_truth"))
    coverage = unfolding.ScanCoverage(ROOT.TVectorD(2, np.array([1.0, 20.0])))
    assert coverage[0] < 0.4 and coverage[1] > 0.6


def test_fit_of_folded_tf1_recovers_parameters():
    response, _ = open_case("square")
    axis = response.Htruth().GetXaxis()
    centers = np.array([axis.GetBinCenter(index + 1) for index in range(axis.GetNbins())])
    data = response.ApplyToTruth(response.Htruth())
    for bin_number, value in enumerate(response.Vfolded(900 + 20 * centers), start=1):
        data.SetBinContent(bin_number, value)
    truth_function = ROOT.TF1("line", "pol1", axis.GetXmin(), axis.GetXmax())
    truth_function.SetParameters(500, 1)
    folded_function = response.MakeFoldingFunction(truth_function)
    data.Fit(folded_function, "QN")
    parameters = [folded_function.GetParameter(index) for index in (0, 1)]
    assert parameters == pytest.approx([900, 20], rel=1e-3)


def test_pyroot_module_adds_classes_to_root_namespace():
    try:
        runpy.run_module("hepunfold.roounfold.pyroot")
        assert ROOT.RooUnfoldBayes is ru.RooUnfoldBayes and ROOT.RooUnfold.kCovariance == 2
    finally:
        for name in ru.__all__:
            ROOT.__dict__.pop(name, None)


@pytest.mark.usefixtures("roounfold_library")
@pytest.mark.parametrize("axis_count", [1, 2, 3])
@pytest.mark.parametrize("is_shared", [False, True])
def test_filling_matches_cpp_response(axis_count, is_shared):
    histogram_class = getattr(ROOT, f"TH{axis_count}D")
    with ROOT.TDirectory.TContext(ROOT.nullptr):
        measured = histogram_class("reco", "Reco", *(4, 0, 1) * axis_count)
        truth = histogram_class("gen", "Gen", *(3, 0, 1) * axis_count)
        python_response = ru.RooUnfoldResponse(measured, truth)
        cpp_response = ROOT.RooUnfoldResponse(measured, truth)
    getters = "Hmeasured", "Htruth", "Hresponse", "Hfakes"
    shared_histograms = {name: getattr(python_response, name)() for name in getters if is_shared}
    entries = np.random.default_rng(0).uniform(-0.1, 1.1, (500, 2 * axis_count + 1)).round(2)
    for entry in entries.tolist():
        for response in (python_response, cpp_response):
            response.Fill(*entry)
            response.Miss(*entry[axis_count:])
            response.Fake(*entry[: axis_count + 1])

    for name in getters:
        actual = shared_histograms[name] if is_shared else getattr(python_response, name)()
        expected = getattr(cpp_response, name)()
        assert_allclose(get_contents(actual), get_contents(expected), atol=1e-12)
        assert_allclose(actual.GetSumw2(), expected.GetSumw2(), atol=1e-12)
        for method in ("GetName", "GetTitle", "GetEntries"):
            assert getattr(actual, method)() == getattr(expected, method)()
    assert python_response.FakeEntries() == cpp_response.FakeEntries() == 500


@pytest.mark.usefixtures("roounfold_library")
@pytest.mark.parametrize("algorithm", ["Bayes", "Svd", "TUnfold", "Ids", "Poisson", "Invert"])
def test_names_and_scan_ranges_match_cpp_classes(algorithm):
    response, file = open_case("rectangular")
    cpp_response = ROOT.RooUnfoldResponse(*map(file.Get, HISTOGRAM_KEYS), "name", "title")
    actual = getattr(ru, f"RooUnfold{algorithm}")(response, file.Get("data"))
    expected = getattr(ROOT, f"RooUnfold{algorithm}")(cpp_response, file.Get("data"))
    for attribute in ("Name", "Title", "MinParm", "MaxParm", "StepSizeParm", "DefaultParm"):
        assert getattr(actual, f"Get{attribute}")() == getattr(expected, f"Get{attribute}")()


@pytest.mark.usefixtures("roounfold_library")
@pytest.mark.parametrize("case", ["fakes", "overflow_on", "dim2"])
def test_cpp_response_is_accepted_as_input(case):
    path = str(DATA_DIRECTORY / "cases" / f"{case}.root")
    with ROOT.TFile.Open(path) as file:
        cpp_response = file.Get("response")
        assert hu.Response(cpp_response) == hu.Response(f"{path}:response")
        unfolding = ru.RooUnfoldBayes(cpp_response, file.Get("data"))
        expected = load_reference(case)["results"]["bayes_4_fakes"]
        assert_values_close(np.array(unfolding.Vunfold()), expected)
