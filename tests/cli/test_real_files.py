"""Run the commands on files from public analyses."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.result import get_estimate

FILE_BY_ANALYSIS = {
    "alice": "alice_jetpt_roounfold_flat_layout.root",
    "sphenix": "sphenix_photonjet_roounfold3.root",
    "trexfitter": "trexfitter_ttbar_inputs.root",
    "tunfold": "tunfold_toy_inputs.root",
    "tunfold_results": "tunfold_toy_results.root",
    "cms": "cms_zpt_negative_weights.root",
}
# The flags of the response and of the data. ":key" refers to a key of the analysis's file.
FLAGS_BY_ANALYSIS = {
    "alice": ("--response :smeared_true", "--data :raw"),
    "sphenix": ("--response :response_full_jetR0", "--data :hrecoxj0"),
    "trexfitter": (
        "--response :nominal/leadingTop_pt_migration --truth :nominal/leadingTop_pt_signal_truth "
        "--acceptance :nominal/acceptance",
        "--data :nominal/leadingTop_pt_data --background :nominal/leadingTop_pt_bkg_Multijet",
    ),
    "tunfold": (
        "--response :hist_migrationCoarseFine_MC --truth-axes x",
        "--data :hist_unfoldingRecoFine_data --background :hist_unfoldingRecoFine_bgr",
    ),
    "cms": ("--response :histoPtRecGen_0 --measured :histoPtRecDY_0", "--data :histoPtRecDA_0"),
}


@pytest.fixture
def find_file(find_external_file):
    return lambda analysis: find_external_file(FILE_BY_ANALYSIS[analysis])


@pytest.fixture
def unfold_file(run_command, find_file):
    def run_unfold_command(analysis, *flags):
        file = find_file(analysis)
        arguments = [
            f"{file}{token}" if token.startswith(":") else token
            for token in " ".join(flags).split()
        ]
        run_command("unfold", *arguments, "-o", "out.root")
        return hu.load("out.root")

    return run_unfold_command


@pytest.mark.parametrize("method", ["ibu", pytest.param("npu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("analysis", FLAGS_BY_ANALYSIS)
def test_refolded_result_matches_data_total(unfold_file, find_file, analysis, method):
    response_flags, data_flags = FLAGS_BY_ANALYSIS[analysis]

    result = unfold_file(
        analysis, response_flags, data_flags, f"--method {method} --save-unfolder unfolder.root"
    )

    problem = hu.load("unfolder.root").problem
    assert np.isfinite(result.values[problem.truth_bin_mask]).all()
    assert (result.errors[problem.truth_bin_mask] > 0).any()
    file = str(find_file(analysis))
    assert list(result.settings["provenance"]["inputs"]) == [Path(file).name]
    data_key = data_flags.split()[1]
    data = uproot.open(file + data_key).values()[problem.measured_bin_mask]
    refolded = get_estimate(result).expected[problem.measured_bin_mask]
    assert refolded.sum() == pytest.approx(data.sum(), rel=0.02)
    if method == "npu":
        assert np.nanmin(result.samples) >= 0


@pytest.mark.parametrize("method", ["fbu", pytest.param("npu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("analysis", FLAGS_BY_ANALYSIS)
def test_unfolded_simulation_matches_its_truth(unfold_file, analysis, method):
    response_flags, data_flags = FLAGS_BY_ANALYSIS[analysis]
    unfold_file(analysis, response_flags, data_flags, "--method ibu --save-unfolder unfolder.root")
    response = hu.load("unfolder.root").response
    hu.save(response, "simulation.root")

    result = unfold_file(
        analysis,
        response_flags,
        f"--data simulation.root:simulated_measured --method {method} --samples 2000",
    )

    is_measured = response.efficiency > 0
    pulls = (result.values - response.truth.values())[is_measured] / result.errors[is_measured]
    assert np.abs(pulls).max() < 1


@pytest.mark.parametrize("iterations", [1, 2, 4, 9])
def test_ibu_reproduces_alice_results(unfold_file, find_file, iterations):
    method_flags = f"--method ibu --iterations {iterations} --response-errors none --roounfold-bins"
    result = unfold_file("alice", *FLAGS_BY_ANALYSIS["alice"], method_flags)
    expected = uproot.open(find_file("alice"))[f"Bayesian_Unfoldediter{iterations}"]
    assert_allclose(result.values, expected.values(), rtol=2e-7)
    assert_allclose(result.errors, expected.errors(), rtol=1e-9)


@pytest.mark.parametrize("radius_index", range(4))
def test_ibu_reproduces_sphenix_results(unfold_file, find_file, radius_index):
    result = unfold_file(
        "sphenix",
        f"--response :response_full_jetR{radius_index} --data :hrecoxj{radius_index}",
        "--method ibu --iterations 1 --response-errors none --roounfold-bins",
    )
    expected = uproot.open(find_file("sphenix"))[f"hunfoldxj{radius_index}"]
    assert_allclose(result.values, expected.values(), rtol=1e-9)
    assert_allclose(result.errors, expected.errors(), rtol=1e-9)


def test_invert_reproduces_unregularized_tunfold_result(unfold_file, find_file):
    method_flags = "--method invert --response-errors none --roounfold-bins"
    result = unfold_file("tunfold", *FLAGS_BY_ANALYSIS["tunfold"], method_flags)
    expected = uproot.open(find_file("tunfold_results"))["tunfold/hist_unfolded_noRegularisation"]
    assert_allclose(result.values, expected.values(), rtol=1e-9)
    assert_allclose(result.errors, expected.errors(), rtol=1e-9)


def test_merge_adds_roounfold_responses(run_command, find_file):
    paths = [f"{find_file('sphenix')}:response_full_jetR{index}" for index in range(2)]
    run_command("merge", *paths, "-o", "sum.root")
    expected_truth = sum(uproot.open(path).member("_tru").values() for path in paths)
    assert_allclose(hu.load("sum.root").truth.values(), expected_truth)


def test_tunfold_binning_gives_result_named_axes(unfold_file):
    flags = *FLAGS_BY_ANALYSIS["tunfold"], "--method invert"
    flat_result = unfold_file("tunfold", *flags)
    result = unfold_file(
        "tunfold", *flags, "--truth-binning :CoarseGen --measured-binning :FineReco"
    )
    assert_allclose(np.sort(result.values.ravel()), np.sort(flat_result.values))
    assert any(axis.name for axis in result.binning.axes)


@pytest.mark.parametrize(
    ("analysis", "expected_keys"),
    [
        ("alice", ["smeared_true", "raw"]),
        ("sphenix", ["response_full_jetR0", "hrecoxj0"]),
        ("trexfitter", ["nominal/acceptance", "nominal/leadingTop_pt_bkg_Multijet"]),
        ("tunfold", ["hist_unfoldingRecoCoarse_data", "hist_unfoldingRecoCoarse_bgr"]),
        ("tunfold_results", ["input/hist_unfoldingRecoFine_data"]),
        ("cms", ["histoPtRecGen_0", "histoPtRecDA_0", "histoPtRecDY_0"]),
    ],
)
def test_inspect_suggests_working_command(run_command, find_file, analysis, expected_keys):
    file = find_file(analysis)
    _, *arguments = shlex.split(run_command("inspect", file).splitlines()[-1])
    assert {f"{file}:{key}" for key in expected_keys} <= set(arguments)
    run_command(*arguments, "--method", "ibu")
    assert np.nansum(hu.load("unfolded.root").values) > 0
