"""`save(format="roounfold")`, compared with the files that RooUnfold itself wrote."""

import shutil

import hist
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose, assert_array_equal

import hepunfold as hu
from hepunfold import roounfold as ru
from tests.roounfold.stored_cases import DATA_DIRECTORY, load_reference

RESPONSE = hu.Response([[60, 10], [20, 70]], truth=[100, 160], measured=[75, 95])


@pytest.mark.parametrize("case", ["fakes", "weighted", "variable_falling", "overflow_on", "dim3"])
@pytest.mark.parametrize("is_native", [True, False])
def test_saved_response_has_roounfold_vectors(case, is_native, tmp_path):
    source, path = f"{DATA_DIRECTORY}/cases/{case}.root:response", tmp_path / "response.root"
    reference = load_reference(case)
    native = hu.Response(source, flow=reference["use_overflow"])
    hu.save(native if is_native else ru.RooUnfoldResponse(source), path, format="roounfold")

    stored = ru.RooUnfoldResponse(f"{path}:response")
    assert stored.UseOverflowStatus() == reference["use_overflow"]
    for actual, key in (
        (stored.Mresponse(), "matrix"),
        (stored.Eresponse(), "matrix_errors"),
        (stored.Vtruth(), "truth"),
        (stored.Vmeasured(), "measured"),
    ):
        assert_allclose(actual, reference["response"][key], rtol=1e-12, atol=1e-12)
    read_back = hu.Response(f"{path}:response", flow=reference["use_overflow"])
    assert read_back.same_bins(native)
    assert_allclose(read_back.simulation.sumw, native.simulation.sumw, atol=1e-9)
    assert_allclose(read_back.simulation.sumw2, native.simulation.sumw2, atol=1e-9)


@pytest.mark.parametrize("class_name", ["RooUnfoldResponse", "RooUnfoldResponseT<TH1,TH2>"])
def test_class_layout_matches_roounfold(class_name, tmp_path):
    def read_layout(path):
        with uproot.open(path) as file:
            (streamer,) = file.file.streamers[class_name].values()
        fields = "fName", "fType", "fSize", "fTypeName"
        elements = [
            [*map(element.member, fields), *element.member("fMaxIndex")]
            for element in streamer.elements
        ]
        return streamer.class_version, streamer.member("fCheckSum"), elements

    hu.save(RESPONSE, tmp_path / "response.root", format="roounfold")
    expected = read_layout(DATA_DIRECTORY / "cases" / "square.root")
    assert read_layout(tmp_path / "response.root") == expected


def test_labels_and_infinite_edges_are_stored(tmp_path):
    measured = hist.Hist(hist.axis.StrCategory(["ee", "mumu"]))
    truth = hist.Hist(hist.axis.Variable([0, 1, np.inf], label="$p_T$"))
    hu.save(ru.RooUnfoldResponse(measured, truth), tmp_path / "response.root", format="roounfold")
    with uproot.open(tmp_path / "response.root") as file:
        x_axis, y_axis = file["response"].member("_res").axes
    assert x_axis.labels() == ["ee", "mumu"] and y_axis.member("fTitle") == "$p_T$"
    assert_array_equal(y_axis.edges(), [0, 1, np.inf])


def test_other_keys_are_preserved_and_response_is_replaced(tmp_path):
    path = shutil.copy(DATA_DIRECTORY / "cases" / "square.root", tmp_path)
    with uproot.open(path) as file:
        keys, data = file.keys(), file["data"].values()
    hu.save(RESPONSE, f"{path}:native")
    for key in ("response", "jets/pt", "jets/pt"):
        hu.save(RESPONSE, f"{path}:{key}", format="roounfold")
        assert_allclose(hu.Response(f"{path}:{key}").matrix, RESPONSE.matrix)
    with uproot.open(path) as file:
        assert set(keys) <= set(file.keys()) and file["jets"].keys() == ["pt;1"]
        assert_array_equal(file["data"].values(), data)
    assert hu.load(f"{path}:native") == RESPONSE


@pytest.mark.parametrize(
    ("source", "key", "message"),
    [
        ("cases/square", "data", "'data' that would be overwritten"),
        ("cases/square", "data/response", "'data' that would be overwritten"),
        ("legacy/fakes", "other", "RooUnfold 1 or 2"),
    ],
)
def test_conflict_leaves_file_unchanged(source, key, message, tmp_path):
    original = DATA_DIRECTORY / f"{source}.root"
    path = shutil.copy(original, tmp_path)
    with pytest.raises(hu.InputError, match=message):
        hu.save(RESPONSE, f"{path}:{key}", format="roounfold")
    assert (tmp_path / original.name).read_bytes() == original.read_bytes()


@pytest.mark.parametrize(
    ("binning", "message"),
    [
        (hu.Binning.of([[0, 1, 2]] * 2, flow=True), "flow=False"),
        (hu.Binning.of([[0, 1]] * 4), "at most 3 axes"),
        (hu.Binning.sliced([0, 1, 2], [[0, 2], [0, 1, 2]]), "plain grid"),
    ],
)
def test_unsupported_binning_is_rejected(binning, message, tmp_path):
    point = (np.array([0.5]),) * len(binning.axes)
    response = hu.Response.empty(binning, binning).fill(point, point)
    with pytest.raises(hu.InputError, match=message):
        hu.save(response, tmp_path / "response.root", format="roounfold")
    assert not list(tmp_path.iterdir())


def test_invalid_arguments_are_rejected(tmp_path):
    path, result = tmp_path / "response.root", hu.Unfolder(RESPONSE, "ibu").unfold([70, 90])
    with pytest.raises(hu.InputError, match="not a Result"):
        hu.save(result, path, format="roounfold")
    with pytest.raises(hu.InputError, match="provenance"):
        hu.save(RESPONSE, path, format="roounfold", provenance={"sample": "ttbar"})
    with pytest.raises(hu.InputError, match="format"):
        hu.save(RESPONSE, path, format="tunfold")
