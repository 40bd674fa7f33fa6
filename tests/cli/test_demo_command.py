import runpy
from importlib.resources import files
from pathlib import Path

import pytest
import uproot
from numpy.testing import assert_allclose, assert_array_equal

import hepunfold as hu

DEMO_FILE = files("hepunfold.cli") / "jet_width.root"
GENERATOR_SCRIPT = Path(__file__).parents[2] / "tutorials" / "data" / "make_demo_histograms.py"


def test_demo_file_matches_tutorial_events():
    expected_histograms = runpy.run_path(GENERATOR_SCRIPT)["fill_histograms"]()
    with uproot.open(DEMO_FILE) as file:
        for key, expected in expected_histograms.items():
            assert_array_equal(file[key].values(flow=True), expected.values(flow=True))


@pytest.mark.slow
def test_demo_recovers_truth_and_writes_figures(run_command):
    output = run_command("demo")

    result = hu.load("hepunfold-demo/unfolded.root")
    assert_allclose(result.values, uproot.open(DEMO_FILE)["herwig/truth"].values(), rtol=0.07)
    assert f"{result.mode[0]:.0f}" in output
    for name in ("spectrum", "corner"):
        assert Path(f"hepunfold-demo/{name}.png").read_bytes().startswith(b"\x89PNG")
