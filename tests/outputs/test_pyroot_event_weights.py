"""Real ROOT computes the published values and errors from the tree of event weights."""

import json

import numpy as np
import pytest

import hepunfold as hu
from tests.cases.omnifold import EDGES, unfold_with_systematics
from tests.outputs.event_weight_reader import assert_reproduces_result

ROOT = pytest.importorskip("ROOT")


def test_root_reproduces_values_and_every_source(tmp_path):
    unfolded, path = unfold_with_systematics(), str(tmp_path / "weights.root")
    hu.write_event_weights(unfolded, path)

    with ROOT.TFile.Open(path) as file:
        histogram = ROOT.TH1D("spectrum", "", len(EDGES) - 1, EDGES)

        def fill_histogram(weight):
            file["events"].Project("spectrum", "y", weight)
            return np.array([histogram.GetBinContent(index) for index in range(1, len(EDGES))])

        sources = json.loads(str(file["sources"]))
        assert_reproduces_result(fill_histogram, sources, unfolded.result(EDGES, "y"))
