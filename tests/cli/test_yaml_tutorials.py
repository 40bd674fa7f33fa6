import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import uproot
from hepdata_validator.full_submission_validator import FullSubmissionValidator

import hepunfold as hu

TUTORIAL_DIRECTORY = Path(__file__).parents[2] / "tutorials"


def assert_valid_submission(directory):
    validator = FullSubmissionValidator()
    assert validator.validate(directory=directory), validator.get_messages()


def compute_normalized_width_density(binning):
    """Return Herwig's true density of the jet width, normalized in each slice of pT."""
    jets = uproot.open(TUTORIAL_DIRECTORY / "data" / "herwig.root")["jets"].arrays(cut="gen_pass")
    is_in_bin = True
    for name in ("pt", "width"):
        lower_edges, upper_edges = binning.bounds(name)
        values = jets[f"gen_{name}"].to_numpy()[:, None]
        is_in_bin &= (lower_edges <= values) & (values < upper_edges)
    counts = is_in_bin.sum(0)
    pt_edges, _ = binning.bounds("pt")
    slice_totals = np.equal.outer(pt_edges, pt_edges) @ counts
    lower_edges, upper_edges = binning.bounds("width")
    return counts / slice_totals / (upper_edges - lower_edges)


@pytest.mark.parametrize("name", ["jet_width", "trexfitter"])
def test_tutorial_configuration_has_at_most_40_lines(name):
    assert len((TUTORIAL_DIRECTORY / f"{name}.yaml").read_text().splitlines()) <= 40


@pytest.mark.slow
def test_jet_width_tutorial_recovers_truth(run_command):
    run_command("run", TUTORIAL_DIRECTORY / "jet_width.yaml", "-o", ".")

    assert_valid_submission("jet_width/hepdata")
    result = hu.load("jet_width/unfolded.root")
    expected = compute_normalized_width_density(result.binning)
    assert np.all(np.abs(result.values - expected) < 2 * result.errors)


@pytest.mark.slow
def test_trexfitter_tutorial_recovers_truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    edges = np.array(runpy.run_path(TUTORIAL_DIRECTORY / "yaml_trexfitter.py")["EDGES"])

    assert_valid_submission("top_pt/hepdata")
    # The tutorial draws 80,000 events from 450 + Exponential(130), and its luminosity is 36.1.
    expected = -80_000 * np.diff(np.exp((450 - edges) / 130)) / np.diff(edges) / 36.1
    assert hu.load("top_pt/unfolded.root").chi2(expected).p_value > 0.01


@pytest.mark.slow
def test_trexfitter_configuration_runs_on_real_file(run_command, find_external_file):
    shutil.copy(TUTORIAL_DIRECTORY / "trexfitter.yaml", ".")
    Path("inputs.root").symlink_to(find_external_file("trexfitter_ttbar_inputs.root"))

    run_command("run", "trexfitter.yaml")

    assert_valid_submission("top_pt/hepdata")
    expected_sources = {"bTagSF_B_eigen0", "PS", "multijet rate", "luminosity"}
    assert expected_sources < set(hu.load("top_pt/unfolded.root").uncertainties)
