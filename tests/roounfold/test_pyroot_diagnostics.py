"""Toys, scans, the SVD's decomposition and the table, beside ROOT's and RooUnfold's classes."""

import io
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hepunfold import roounfold as ru
from tests.roounfold.stored_cases import DATA_DIRECTORY

ROOT = pytest.importorskip("ROOT")
pytestmark = pytest.mark.filterwarnings("ignore::hepunfold.UnfoldingWarning")
requires_library = pytest.mark.usefixtures("roounfold_library")


def get_contents(histogram):
    return np.array([histogram.GetBinContent(cell) for cell in range(histogram.GetNcells())])


def open_case(case):
    return ROOT.TFile.Open(str(DATA_DIRECTORY / "cases" / f"{case}.root"))


def create_bayes(module, file, data_key="data", iterations=4):
    unfolding = module.RooUnfoldBayes(file["response"], file[data_key], iterations, False, False)
    unfolding.SetVerbose(0)
    return unfolding


def run_toys(unfolding, toy_count):
    values, errors = ROOT.std.vector["TVectorD"](), ROOT.std.vector["TVectorD"]()
    chi2 = ROOT.std.vector["double"]()
    unfolding.RunToys(toy_count, values, errors, chi2)
    assert len(chi2) == toy_count
    return [np.array([np.array(vector) for vector in vectors]) for vectors in (values, errors)]


@pytest.mark.filterwarnings("ignore:Sum of squares of weights:RuntimeWarning")
def test_svd_amplitudes_match_tsvdunfold():
    file = open_case("square")
    actual = ru.RooUnfoldSvd(file["response"], file["data"], 5).Impl()
    histograms = list(map(file.Get, ("data", "measured", "truth", "migration")))
    with ROOT.TDirectory.TContext(ROOT.nullptr):  # the file must not own TSVDUnfold's histograms
        expected = ROOT.TSVDUnfold(*histograms)
        expected.Unfold(5)
    assert_allclose(get_contents(actual.GetD()), get_contents(expected.GetD()), rtol=1e-4)


def test_outputs_are_root_objects():
    file = open_case("square")
    unfolding, values, errors = create_bayes(ru, file), ROOT.TVectorD(), ROOT.TVectorD()
    assert unfolding.RunToy(values, errors) > 0
    assert np.abs((np.array(values) - unfolding.Vunfold()) / errors).max() < 5
    assert run_toys(unfolding, 2)[0].shape == (2, len(values))
    assert ru.RooUnfoldErrors(3, unfolding, file["data_truth"]).Chi2().GetEntries() == 3
    profile = ru.RooUnfoldParms(unfolding).GetRMSError()
    assert isinstance(profile, ROOT.TProfile)
    assert profile.GetBinContent(profile.FindBin(4)) == pytest.approx(np.mean(unfolding.EunfoldV()))


@requires_library
def test_singular_values_match_cpp():
    file = open_case("rectangular")
    actual, expected = (
        module.RooUnfoldSvd(file["response"], file["data"], 4) for module in (ru, ROOT)
    )
    expected.Vunfold()
    assert_allclose(actual.Impl().GetSV(), expected.Impl().GetSV(), rtol=1e-6)


@requires_library
def test_toys_match_cpp():
    file = open_case("square")
    # RooUnfold draws its toys around the simulation, so that is the data here.
    (values, errors), (expected_values, expected_errors) = (
        run_toys(create_bayes(module, file, "measured"), 400) for module in (ru, ROOT)
    )
    spread = expected_values.std(axis=0)
    assert np.abs((values.mean(axis=0) - expected_values.mean(axis=0)) / spread).max() < 0.3
    assert_allclose(values.std(axis=0), spread, rtol=0.2)
    assert_allclose(errors.mean(axis=0), expected_errors.mean(axis=0), rtol=1e-3)


@requires_library
def test_errors_class_matches_cpp():
    file = open_case("square")
    unfoldings = {module: create_bayes(module, file, "measured") for module in (ru, ROOT)}
    actual, expected = (module.RooUnfoldErrors(400, unfoldings[module]) for module in unfoldings)
    for getter, rtol in (("UnfoldingError", 1e-9), ("RMSResiduals", 0.2)):
        assert_allclose(
            *(get_contents(getattr(study, getter)()) for study in (actual, expected)), rtol=rtol
        )


@requires_library
def test_parms_class_matches_cpp():
    file = open_case("square")
    contents = []
    for module in (ru, ROOT):
        unfolding = create_bayes(module, file)
        scan = module.RooUnfoldParms(unfolding, ru.kErrors, file["data_truth"])
        if module is ROOT:
            ROOT.SetOwnership(scan, False)  # the file deletes its profiles
        scan.SetMinParm(1)
        scan.SetMaxParm(5)
        scan.SetStepSizeParm(1)
        getters = scan.GetRMSError, scan.GetChi2, scan.GetMeanResiduals, scan.GetRMSResiduals
        contents.append(np.array([get_contents(getter()) for getter in getters]))
    actual, expected = contents
    assert_allclose(actual[:3], expected[:3], rtol=1e-8, atol=1e-8)
    assert_allclose(actual[3, 1:-2], expected[3, 2:-1], rtol=1e-8)  # RooUnfold's are one bin late


@requires_library
def test_convert_th1_matches_cpp():
    file = open_case("variable_falling")
    vectors = file["response"].Vtruth(), file["response"].Etruth()
    for arguments in (vectors[:1], vectors):
        actual, expected = (
            module.RooUnfolding.convertTH1(*arguments, file["truth"]) for module in (ru, ROOT)
        )
        assert actual.GetName() == expected.GetName()
        for method in ("GetBinContent", "GetBinError", "GetBinLowEdge"):
            for index in range(1, expected.GetNbinsX() + 1):
                expected_value = getattr(expected, method)(index)
                assert getattr(actual, method)(index) == pytest.approx(expected_value)


@requires_library
@pytest.mark.parametrize(
    ("case", "err"),
    [
        *product(["square", "weighted"], [ru.kNoError, ru.kErrors, ru.kCovariance]),
        ("classic40", ru.kErrors),  # it has empty bins, and a covariance too singular to invert
    ],
)
def test_table_chi2_matches_cpp(case, err):
    file, stream, cpp_stream = open_case(case), io.StringIO(), ROOT.std.ostringstream()
    create_bayes(ru, file).PrintTable(stream, file["data_truth"], err)
    cpp_unfolding = create_bayes(ROOT, file)
    cpp_unfolding.PrintTable(cpp_stream, file["data_truth"], err)
    assert stream.getvalue().splitlines()[-1] == str(cpp_stream.str()).splitlines()[-1]
