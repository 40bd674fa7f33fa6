import os
import shlex
import subprocess
import sys
from pathlib import Path

import hist
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cli.example_inputs import (
    DATA,
    DATA_COV,
    EDGES,
    MIGRATION,
    PROBABILITIES,
    TRUTH,
    build_histogram,
)


def test_inspect_quotes_suggested_command_for_shell(run_command):
    file_name = "it's $HOME; [bold] é.root"
    with uproot.recreate(file_name) as file:
        file["a `b`/response"] = build_histogram(MIGRATION)
        file["a `b`/response_up"] = build_histogram(1.1 * MIGRATION)
        file["a `b`/gen"] = build_histogram(TRUTH)
    with uproot.recreate("unfolded.root") as file:  # occupies the default output name
        file["data"] = build_histogram(DATA)

    command = run_command("inspect", file_name, "unfolded.root").splitlines()[-1]

    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": search_path}
    subprocess.run(f"{command} --method invert", shell=True, check=True, env=environment)
    assert_allclose(hu.load("unfolded1.root").values, np.linalg.solve(PROBABILITIES, DATA))


def test_inspect_replaces_control_characters(run_command):
    with uproot.recreate("notes.root") as file:
        file["\x1b[2Jnote"] = "a string"
    output = run_command("inspect", "notes.root")
    assert "?[2Jnote" in output
    assert "\x1b" not in output


def test_inspect_suggests_saved_response(run_command, input_files):
    hu.save(hu.Response(build_histogram(MIGRATION)), "saved.root:dir")
    assert "--response saved.root:dir --data DATA.root:KEY" in run_command("inspect", "saved.root")
    assert "--data data.root:data" in run_command("inspect", "saved.root", "data.root")


def test_inspect_reports_missing_response(run_command, input_files):
    assert "No response was found" in run_command("inspect", "data.root")


def test_inspect_suggests_run_command_for_trees(run_command):
    tree_file = Path(__file__).parents[2] / "tutorials" / "data" / "herwig.root"
    assert "hepunfold run" in run_command("inspect", tree_file)


def test_inspect_rejects_missing_file(run_command):
    assert "no file" in run_command("inspect", "absent.root", exit_status=2)


def simulate_histograms(seed, measured_bin_count=8, truth_bin_count=8, event_count=100_000):
    """Return histograms with a turn-on of the efficiency, a shifted scale, and fakes."""
    rng = np.random.default_rng(seed)
    measured_axis = hist.axis.Regular(measured_bin_count, 0, 10)
    truth_axis = hist.axis.Regular(truth_bin_count, 0, 10)
    truth = rng.gamma(rng.uniform(1.5, 4), 1.5, event_count)
    selected = truth[rng.random(event_count) < rng.uniform(0.3, 0.9) * (1 - 0.5 * np.exp(-truth))]
    measured = rng.normal(selected * rng.uniform(0.85, 1), 0.4)
    fakes = rng.exponential(3, int(rng.uniform(0, 0.2) * selected.size))
    reco = hist.Hist(measured_axis).fill(np.append(measured, fakes))
    return {
        "matrix": hist.Hist(measured_axis, truth_axis).fill(measured, selected),
        "truth": hist.Hist(truth_axis).fill(truth),
        "reco": reco,
        "data": hist.Hist(measured_axis, data=rng.poisson(reco.values() / 4)),
    }


def write_file(path, **objects):
    with uproot.recreate(path) as file:
        file.update(objects)


def get_suggested_flags(output):
    """Return the flags of the suggested command, or None if there is none."""
    command = output.splitlines()[-1]
    if not command.startswith("hepunfold unfold"):
        return None
    arguments = shlex.split(command.replace("--probabilities", "--probabilities yes"))[2:]
    return dict(zip(arguments[::2], arguments[1::2], strict=True))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("bin_counts", "min_command_count"), [((8, 8), 7), ((10, 5), 10)])
def test_inspect_suggests_right_orientation_or_none(
    run_command, is_transposed, bin_counts, min_command_count
):
    expected_flags = {
        "--response": "mc.root:matrix",
        **({"--truth-axes": "0"} if is_transposed else {}),
        "--truth": "mc.root:truth",
        "--measured": "mc.root:reco",
        "--data": "mc.root:data",
        "-o": "unfolded.root",
    }
    suggestions = []
    for seed in range(10):
        histograms = simulate_histograms(seed, *bin_counts)
        if is_transposed:
            histograms["matrix"] = histograms["matrix"].T
        write_file("mc.root", **histograms)
        suggestions.append(get_suggested_flags(run_command("inspect", "mc.root")))
    assert all(flags in (expected_flags, None) for flags in suggestions)
    assert suggestions.count(expected_flags) >= min_command_count


def test_inspect_lists_both_orientations_without_evidence(run_command):
    histograms = simulate_histograms(0)
    write_file("mc.root", matrix=histograms["matrix"].T, data=histograms["data"])
    output = run_command("inspect", "mc.root")
    assert get_suggested_flags(output) is None
    assert "--truth-axes 0" in output


def test_inspect_identifies_unnamed_truth_by_its_bins(run_command):
    histograms = simulate_histograms(0, 10, 5)
    write_file(
        "mc.root",
        massReco=histograms["reco"],
        massDressed=histograms["truth"],
        massMatrix=histograms["matrix"].T,
    )
    flags = get_suggested_flags(run_command("inspect", "mc.root"))
    assert (flags["--truth-axes"], flags["--truth"]) == ("0", "mc.root:massDressed")
    assert flags["--data"] == "mc.root:massReco"


def test_inspect_does_not_take_unnamed_spectrum_for_data(run_command):
    histograms = simulate_histograms(0)
    write_file("mc.root", response=histograms["matrix"], dressed=histograms["truth"])
    output = run_command("inspect", "mc.root")
    assert get_suggested_flags(output) is None
    assert "mc.root:dressed may be --truth or --data" in output


def test_inspect_does_not_take_truth_of_pseudo_data_for_data(run_command):
    histograms = simulate_histograms(0)
    histograms["data_reco"], histograms["data_gen"] = (
        histograms.pop("data"),
        histograms["truth"] / 4,
    )
    write_file("mc.root", **histograms)
    assert get_suggested_flags(run_command("inspect", "mc.root"))["--data"] == "mc.root:data_reco"


def test_inspect_lists_equally_likely_keys(run_command):
    histograms = simulate_histograms(0)
    histograms["data_ee"] = histograms["data_mumu"] = histograms.pop("data")
    write_file("mc.root", **histograms)
    output = run_command("inspect", "mc.root")
    assert get_suggested_flags(output)["--data"] == "DATA.root:KEY"
    assert "mc.root:data_ee or mc.root:data_mumu" in output


@pytest.mark.parametrize(("data_file", "has_matrix"), [("data.root", True), ("run2.root", False)])
def test_inspect_takes_only_data_from_file_with_same_keys(run_command, data_file, has_matrix):
    simulation, observed = simulate_histograms(0), simulate_histograms(1)
    del simulation["data"], observed["data"]
    if not has_matrix:
        observed["matrix"].reset()
        observed["truth"].reset()
    write_file("pythia.root", **simulation)
    write_file(data_file, **observed)
    assert get_suggested_flags(run_command("inspect", data_file, "pythia.root")) == {
        "--response": "pythia.root:matrix",
        "--truth": "pythia.root:truth",
        "--measured": "pythia.root:reco",
        "--data": f"{data_file}:reco",
        "-o": "unfolded.root",
    }


def test_inspect_lists_files_with_same_response_key(run_command):
    write_file("a.root", **simulate_histograms(0))
    write_file("b.root", **simulate_histograms(1))
    output = run_command("inspect", "a.root", "b.root")
    assert get_suggested_flags(output) is None
    assert "b.root:matrix" in output.splitlines()[-1]


@pytest.mark.parametrize("key", ["unfcov_xsec", "matrix"])
@pytest.mark.parametrize("is_correlation", [False, True])
def test_inspect_does_not_take_covariance_for_response(run_command, key, is_correlation):
    variances = np.diag(DATA_COV)
    matrix = DATA_COV / np.sqrt(np.outer(variances, variances)) if is_correlation else DATA_COV
    write_file(
        "release.root", xsec=build_histogram(DATA, variances), **{key: build_histogram(matrix)}
    )
    assert "No response was found" in run_command("inspect", "release.root")


def test_inspect_does_not_take_uncorrelated_histogram_for_response(run_command):
    write_file(
        "maps.root", eta_phi=build_histogram(np.outer(DATA, TRUTH)), data=build_histogram(DATA)
    )
    assert "No response was found" in run_command("inspect", "maps.root")


def test_inspect_suggests_probabilities_flag(run_command):
    write_file("input.root", response=(PROBABILITIES, EDGES, EDGES), data=(DATA, EDGES))
    _, *arguments = shlex.split(run_command("inspect", "input.root").splitlines()[-1])
    run_command(*arguments, "--method", "invert")
    assert_allclose(hu.load("unfolded.root").values, np.linalg.solve(PROBABILITIES, DATA))


def test_inspect_suggests_nothing_for_matrix_normalized_by_measured_bin(run_command):
    matrix = MIGRATION / MIGRATION.sum(1, keepdims=True)
    write_file("input.root", response=(matrix, EDGES, EDGES), data=(DATA, EDGES))
    assert get_suggested_flags(run_command("inspect", "input.root")) is None


def test_inspect_lists_histograms_in_containers(run_command, root_objects):
    rows = [line.split() for line in run_command("inspect", root_objects).splitlines()]
    class_by_key = {row[0]: row[1] for row in rows if len(row) > 1}
    for container in ("TList", "THashList", "TObjArray", "TCanvas"):
        container_key = next(key for key, name in class_by_key.items() if name == container)
        classes = [
            name for key, name in class_by_key.items() if key.startswith(f"{container_key}/")
        ]
        assert any(name.startswith("TH1") for name in classes)
