"""Asimov data, optimized bins and replicas, from YAML and flags."""

import numpy as np
import pytest
import uproot

import hepunfold as hu
from tests.cli.example_inputs import TRUTH

EDGES = np.linspace(0, 1, 21)
TREE_ANALYSIS = """
binning: {bins: 20, range: [0, 1]}
response: {files: events.root, measured: reco, truth: gen}
systematics: {scale: {response: {measured: 1.01 * reco}}}
method: ibu
outputs: result.root
"""


@pytest.fixture
def events(tmp_path):
    rng = np.random.default_rng(0)
    gen = rng.random(5000)
    columns = {"gen": gen, "reco": rng.normal(gen, 0.05), "event": np.arange(gen.size)}
    with uproot.recreate(tmp_path / "events.root") as file:
        file["Events"] = columns
    return columns


@pytest.mark.parametrize("truth_arguments", [[], ["mc.root:gen"]])
def test_asimov_flag_needs_no_data(run_command, input_files, truth_arguments):
    arguments = "--response mc.root:nominal/migration --truth mc.root:gen --method ibu -o out.root"
    assert "Asimov data" in run_command("unfold", *arguments.split(), "--asimov", *truth_arguments)
    np.testing.assert_allclose(hu.load("out.root").values, TRUTH)


def test_limit_flag_merges_truth_bins(run_command, input_files):
    arguments = (
        "--response mc.root:nominal/migration --data data.root:data --method ibu -o out.root"
    )
    run_command("unfold", *arguments.split(), "--min-purity", "90%")
    expected = hu.optimize_binning(hu.Response("mc.root:nominal/migration"), "data.root:data", 0.9)
    assert hu.load("out.root").binning.matches(expected)
    assert expected.size < TRUTH.size
    output = run_command("unfold", *arguments.split(), "--min-purity", "-1", exit_status=2)
    assert "--min-purity" in output


def test_yaml_optimizes_bins_for_scaled_asimov_data(run_command, events, tmp_path):
    keys = "asimov: {scale: 0.5}\noptimize_binning: {max_relative_error: 8%}"
    (tmp_path / "analysis.yaml").write_text(TREE_ANALYSIS + keys)
    run_command("run", "analysis.yaml", "--check")
    run_command("run", "analysis.yaml")
    response = hu.Response.empty(EDGES, EDGES).fill(events["reco"], events["gen"])
    data = hu.Unfolder(response, "ibu").build_asimov_data(0.5 * response.truth.values())
    binning = hu.optimize_binning(response, data, max_relative_error=0.08)
    result = hu.load("result.root")
    np.testing.assert_allclose(result.values, 0.5 * response.rebin(truth=binning).truth.values())
    assert "scale" in result.uncertainties


def test_yaml_fills_the_replicas_of_python(run_command, events, tmp_path):
    keys = "data: {files: events.root, values: reco, replicas: 50, event: event}"
    (tmp_path / "analysis.yaml").write_text(TREE_ANALYSIS + keys)
    run_command("run", "analysis.yaml", "--check")
    run_command("run", "analysis.yaml")
    response = hu.Response.empty(EDGES, EDGES).fill(events["reco"], events["gen"])
    data = hu.Spectrum(EDGES, replicas=50).fill(events["reco"], event=events["event"])
    other = hu.Unfolder(response, "ibu", iterations=5).unfold(data)
    variances = (hu.load("result.root") - other).uncertainties["data"].diagonal()
    assert (variances < 0.05 * other.uncertainties["data"].diagonal()).all()
