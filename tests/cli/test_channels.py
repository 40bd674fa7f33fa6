"""Control regions, free rates and luminosities from YAML and flags."""

from pathlib import Path

import hist
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cli.example_inputs import BACKGROUND, PROBABILITIES, TRUTH, build_histogram

CONFIG = """\
channels:
  ee2017: &first_year
    response: {migration: mc.root:nominal/migration, truth: mc.root:gen}
    data: years.root:first
    background: {top: mc.root:nominal/bkg}
  mumu2017: *first_year
  2018:
    response: {migration: mc.root:nominal/migration, truth: mc.root:gen}
    data: years.root:second
  sideband:
    data: years.root:sideband
    background: {top: years.root:top}
    systematics: {shape: {background: years.root:top_up}}
free_rates: [top]
method: [profile, ibu]
outputs: {result: out.root, response: response.root, unfolder: unfolder.root}
"""
LUMINOSITY = "luminosity:\n  ee2017, mumu2017: 25\n  2018: 75\nresult: {luminosity: 100}\n"


@pytest.fixture(autouse=True)
def year_files(input_files, tmp_path):
    """Data with 40 times the simulated truth in total, and 1.5 times the background."""
    axis, signal = hist.axis.Regular(2, 50, 70), 40 * PROBABILITIES @ TRUTH
    with uproot.recreate(tmp_path / "years.root") as file:
        file["first"] = build_histogram(0.25 * signal + 1.5 * BACKGROUND)
        file["second"] = build_histogram(0.75 * signal)
        for key, factor in {"sideband": 1.5, "top": 1, "top_up": 1.01}.items():
            file[key] = hist.Hist(axis, data=factor * np.array([4000, 2000]))


@pytest.mark.slow
def test_run_with_control_region_and_luminosities(run_command):
    Path("a.yaml").write_text(CONFIG + LUMINOSITY)
    run_command("run", "a.yaml", "--check")
    assert "Free rates" in run_command("run", "a.yaml")
    for result in (hu.load("out.root"), hu.load("out.root:ibu")):
        assert_allclose(result.values, 0.4 * TRUTH, rtol=1e-3)
        assert result.rates["top"][0] == pytest.approx(1.5, rel=1e-3)
    assert hu.load("unfolder.root").problem.total_luminosity == 100
    assert isinstance(hu.load("response.root:2018"), hu.Response)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (CONFIG, "sigma from equal luminosity"),
        (CONFIG + "luminosity: 100", "under 'result'"),
        (CONFIG + LUMINOSITY.replace("mumu2017", "mumu17"), "mumu2017"),
        (CONFIG.replace("[top]", "[tip]"), "Unknown background 'tip'"),
        (CONFIG.replace("{background: years", "{response: years"), "has no response for 'shape'"),
        (CONFIG.replace("    background: {top: years.root:top}\n", ""), "'response' is missing"),
    ],
    ids=["equal", "number", "channel", "background", "variation", "response"],
)
def test_invalid_channels(run_command, config, message):
    Path("a.yaml").write_text(config)
    assert message in run_command("run", "a.yaml", exit_status=2)


def test_free_rates_flag(run_command):
    with uproot.recreate("fine.root") as file:
        file["data"] = build_histogram(PROBABILITIES @ TRUTH + 2 * BACKGROUND)
    arguments = "--response mc.root:nominal/migration --truth mc.root:gen --truth-binning 0,4"
    arguments += " --data fine.root:data --background top=mc.root:nominal/bkg --method profile"
    run_command("unfold", *arguments.split(), "--free-rates", "top", "-o", "out.root")
    assert hu.load("out.root").rates["top"][0] == pytest.approx(2, rel=1e-3)
