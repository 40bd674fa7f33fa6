"""A RooUnfoldResponse in PyROOT's files, with and without the C++ library."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold import roounfold as ru
from tests.roounfold.stored_cases import DATA_DIRECTORY, assert_values_close, load_reference

ROOT = pytest.importorskip("ROOT")
pytestmark = pytest.mark.filterwarnings("ignore::hepunfold.UnfoldingWarning")
CPP_CASES = "fakes", "weighted", "variable_falling", "overflow_on", "dim2", "dim3"

# It imports ROOT last, and opens a file of RooUnfold 2 first: neither may affect what it writes.
WRITER_SCRIPT = """
import sys
import hepunfold.roounfold
import ROOT
data_directory, path, *cases = sys.argv[1:]
legacy_file = ROOT.TFile(f"{data_directory}/legacy/fakes.root")
assert type(legacy_file.Get("response")) is hepunfold.roounfold.RooUnfoldResponse
with ROOT.TFile(path, "RECREATE") as output_file:
    for case in cases:
        with ROOT.TFile(f"{data_directory}/cases/{case}.root") as file:
            output_file.WriteObject(file.Get("response"), case)
"""


@pytest.fixture
def response():
    response = ru.RooUnfoldResponse(2, 0, 2, "stored", "A title")
    for center in (0.5, 1.5):
        response.Fill(center, center)
        response.Miss(center)
    return response


@pytest.fixture(scope="module")
def written_path(tmp_path_factory):
    """Return a file with each of `CPP_CASES`, from a process that cannot load libRooUnfold."""
    path = tmp_path_factory.mktemp("written") / "responses.root"
    environment = {key: value for key, value in os.environ.items() if key != "LD_LIBRARY_PATH"}
    command = sys.executable, "-c", WRITER_SCRIPT, DATA_DIRECTORY, path, *CPP_CASES
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stderr) == (0, "")
    return path


@pytest.mark.parametrize(
    ("write", "key"),
    [
        (lambda directory, response: response.Write(), "stored"),
        (lambda directory, response: response.Write("key", ROOT.TObject.kOverwrite), "key"),
        (lambda directory, response: directory.WriteTObject(response), "stored"),
        (lambda directory, response: directory.WriteObject(response, "key"), "key"),
        (lambda directory, response: ROOT.gDirectory.WriteObject(response, "key"), "key"),
    ],
)
def test_response_is_written_as_one_key(response, write, key, tmp_path):
    path = tmp_path / "response.root"
    with ROOT.TFile(str(path), "RECREATE") as file:
        directory = file.mkdir("jets")
        directory.cd()
        assert write(directory, response) > 0
        assert ROOT.gDirectory.GetName() == "jets"
        assert file.Get(f"jets/{key}").GetTitle() == "A title"
    with uproot.open(path) as file:
        assert file["jets"].classnames() == {f"{key};1": "RooUnfoldResponse"}
    assert_allclose(hu.Response(f"{path}:jets/{key}").matrix, 0.5 * np.eye(2))


def test_cycles_and_overwriting_follow_root(response):
    histogram = response.Htruth()
    with ROOT.TMemFile("cycles", "RECREATE") as file:
        for option in (0, 0, ROOT.TObject.kOverwrite, ROOT.TObject.kWriteDelete):
            response.Miss(0.5)
            response.Write("response", option)
            histogram.Write("histogram", option)
        keys = [(key.GetName(), key.GetCycle()) for key in file.GetListOfKeys()]
        assert [cycle for name, cycle in keys if name == "response"] == [
            cycle for name, cycle in keys if name == "histogram"
        ]
        for suffix in ("", ";1"):
            expected = file.Get(f"histogram{suffix}").Integral()
            assert file.Get(f"response{suffix}").Htruth().Integral() == expected


def test_updated_file_keeps_its_objects(response, tmp_path):
    path = shutil.copy(DATA_DIRECTORY / "cases" / "overflow_on.root", tmp_path)
    with ROOT.TFile(path, "UPDATE") as file:
        response.Write()
    with ROOT.TFile(path) as file:
        assert file["events"].GetEntries() > 0
        assert file["response"].UseOverflowStatus() and not file["stored"].UseOverflowStatus()


def create_labeled_histogram(contents_by_label):
    histogram = ROOT.TH1D("", "", len(contents_by_label), 10, 40)
    for bin_number, (label, content) in enumerate(contents_by_label.items(), start=1):
        if label:
            histogram.GetXaxis().SetBinLabel(bin_number, label)
        histogram.SetBinContent(bin_number, content)
    return histogram


@pytest.mark.parametrize("labels", [("ee", "emu", "mumu"), ("ee", "", "mumu")])
def test_bin_labels_are_stored_and_matched(labels, tmp_path):
    contents, path = dict(zip(labels, (1, 2, 3), strict=True)), str(tmp_path / "response.root")
    template = create_labeled_histogram(contents)
    response = ru.RooUnfoldResponse(template, template)
    with ROOT.TFile(path, "RECREATE"):
        response.Write()
    data = create_labeled_histogram(dict(reversed(contents.items())))
    with ROOT.TFile(path) as file:
        stored_responses = ru.RooUnfoldResponse(f"{path}:response"), file.Get("response")
    for stored in stored_responses:
        stored.Htruth()
        for center in (15, 25, 35):
            stored.Fill(center, center)
        unfolded = ru.RooUnfoldInvert(stored, data).Hunfold()
        actual = {unfolded.GetXaxis().GetBinLabel(i): unfolded.GetBinContent(i) for i in (1, 2, 3)}
        assert actual == pytest.approx(contents)


def test_write_needs_writable_file(response, tmp_path):
    path = shutil.copy(DATA_DIRECTORY / "cases" / "square.root", tmp_path)
    with ROOT.TFile(path), pytest.raises(hu.InputError, match="writable file"):
        response.Write()
    with ROOT.TDirectory.TContext(ROOT.gROOT), pytest.raises(hu.InputError, match="writable file"):
        response.Write()


@pytest.mark.parametrize(
    "read",
    [
        lambda file: file.Get("response"),
        lambda file: file.Get("response;1"),
        lambda file: file["response"],
        lambda file: file.response,
        lambda file: file.GetKey("response").ReadObj(),
        lambda file: ROOT.gDirectory.Get("response"),
    ],
)
def test_stored_response_is_usable(read):
    with ROOT.TFile(str(DATA_DIRECTORY / "cases" / "fakes.root")) as file:
        response = read(file)
        unfolding = ru.RooUnfoldBayes(response, file.Get("data"), 4, False, True)
        assert not file.Get("missing") and not file.Get("missing/response")
        assert not hasattr(file, "missing")
    assert response.Htruth().InheritsFrom("TH1")
    expected = load_reference("fakes")["results"]["bayes_4_fakes"]
    assert_values_close(np.array(unfolding.Vunfold()), expected)


@pytest.mark.parametrize("case", CPP_CASES)
def test_response_written_without_library_is_read_back(case, written_path):
    expected = hu.Response(f"{DATA_DIRECTORY}/cases/{case}.root:response")
    assert hu.Response(f"{written_path}:{case}") == expected


@pytest.mark.usefixtures("roounfold_library")
@pytest.mark.parametrize("case", CPP_CASES)
@pytest.mark.parametrize("route", ["pyroot", "save"])
def test_cpp_library_unfolds_written_response(case, route, written_path, tmp_path, record_property):
    source_path = DATA_DIRECTORY / "cases" / f"{case}.root"
    if route == "save":
        written_path = tmp_path / "saved.root"
        native = hu.Response(f"{source_path}:response", flow=load_reference(case)["use_overflow"])
        hu.save(native, f"{written_path}:{case}", format="roounfold")
    with ROOT.TFile(str(source_path)) as source_file, ROOT.TFile(str(written_path)) as file:
        results = []
        for cpp_response in (file.Get(case), source_file.Get("response")):
            assert isinstance(cpp_response, ROOT.RooUnfoldResponse)
            unfolding = ROOT.RooUnfoldBayes(cpp_response, source_file.Get("data"), 4, False, True)
            unfolding.SetVerbose(0)
            results.append([np.array(unfolding.Vunfold()), np.array(unfolding.EunfoldV())])
    actual, expected = np.array(results)
    record_property("max_relative_difference", np.abs(actual / expected - 1).max())
    assert expected.all()
    assert_allclose(actual, expected, rtol=1e-12)
