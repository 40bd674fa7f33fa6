import json

import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cases.omnifold import DATA, EDGES, build_omnifold, draw_events, unfold_with_systematics
from tests.outputs.event_weight_reader import assert_reproduces_result
from tests.outputs.saved_examples import SAVED_DIRECTORY


def assert_uproot_reproduces_result(path, branch, result):
    with uproot.open(path) as file:
        assert file["events"].classname == "TTree"
        events, sources = file["events"].arrays(library="np"), json.loads(file["sources"])

    def fill_histogram(weight):
        weights = events[weight].astype(float)
        return np.histogram(events[branch], result.binning.axes[0].edges, weights=weights)[0]

    assert_reproduces_result(fill_histogram, sources, result)
    return events


def test_tree_reproduces_values_and_every_source(tmp_path):
    unfolded, path = unfold_with_systematics(), tmp_path / "weights.root"
    hu.write_event_weights(unfolded, path)
    assert_uproot_reproduces_result(path, "y", unfolded.result(EDGES, "y"))
    events = assert_uproot_reproduces_result(path, "x", unfolded.result(np.linspace(-2, 2, 21)))

    expected_names = (
        "bootstrap_data_0",
        "ensemble_3",
        "offset_down",
        "top_rate_up",
        "pdf_2",
        "fakes",
    )
    assert {f"weight_{name}" for name in expected_names} <= events.keys()
    is_nominal = events["sample"] == 0
    indices = events["event_index"][is_nominal]
    assert_allclose(events["weight"][is_nominal], unfolded.weights[indices], rtol=1e-6)


def test_format_1_file_gives_tree(tmp_path):
    unfolded = hu.load(SAVED_DIRECTORY / "unfolded.root")
    hu.write_event_weights(unfolded, tmp_path / "weights.root")
    assert_uproot_reproduces_result(tmp_path / "weights.root", "truth_0", unfolded.result(EDGES))


def test_writer_replaces_only_event_weights(tmp_path):
    simulation = draw_events(np.random.default_rng(0), 500)
    unfolded = build_omnifold(simulation, iterations=1, bootstraps=0).unfold(DATA[:300])
    for _ in range(2):
        hu.write_event_weights(unfolded, tmp_path / "weights.root")
    assert uproot.open(tmp_path / "weights.root")["events"].keys()[2:] == ["x", "y", "weight"]

    hu.save(unfolded, tmp_path / "saved.root")
    with pytest.raises(hu.InputError, match="would be lost"):
        hu.write_event_weights(unfolded, tmp_path / "saved.root")
    with pytest.raises(hu.InputError, match="Two branches would have the name 'weight'"):
        hu.write_event_weights(
            unfolded.with_observables({"weight": simulation.weight}), tmp_path / "new.root"
        )
