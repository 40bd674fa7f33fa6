from types import SimpleNamespace

import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu


@pytest.fixture(scope="module")
def inputs_path(find_external_file):
    return find_external_file("tunfold_toy_inputs.root")


@pytest.fixture(scope="module")
def response(inputs_path):
    return hu.Response(
        f"{inputs_path}:hist_migrationCoarseFine_MC",
        truth_axes=0,
        measured_binning=f"{inputs_path}:FineReco",
        truth_binning=f"{inputs_path}:CoarseGen",
    )


def create_node_stub(name, first_bin, bin_count, edges_by_axis=None, **members):
    """Return a stub of uproot's TUnfoldBinning, as the nodes of the real file have one axis."""
    edges_by_axis = edges_by_axis or {}
    vectors = [SimpleNamespace(member={"fElements": edges}.get) for edges in edges_by_axis.values()]
    default_members = {
        "fName": name,
        "fFirstBin": first_bin,
        "fDistributionSize": bin_count,
        "fAxisList": vectors,
        "fAxisLabelList": list(edges_by_axis),
    }
    return SimpleNamespace(classname="TUnfoldBinningV17", member=(default_members | members).get)


def test_unfold_on_tunfold_binnings_matches_tunfold(response, inputs_path, find_external_file):
    with uproot.open(find_external_file("tunfold_toy_results.root")) as file:
        expected = file["tunfold/hist_unfolded_noRegularisation"]
    background = f"{inputs_path}:hist_unfoldingRecoFine_bgr"
    unfolder = hu.Unfolder(
        response, "invert", background=background, response_errors=None, roounfold_bins=True
    )

    result = unfolder.unfold(f"{inputs_path}:hist_unfoldingRecoFine_data")

    assert_allclose(result.values, expected.values(), rtol=1e-8)
    fakes, signal = result.slices().values()
    assert_allclose(fakes.values, expected.values()[:1], rtol=1e-8)
    assert_allclose(signal.errors, expected.errors()[1:], rtol=1e-8)
    assert signal.hist.axes[0].edges[[0, 6, -2, -1]].tolist() == [0, 12.5, 100, np.inf]
    assert_allclose(result.project("P_{T,gen}").values, signal.values)


def test_rebin_to_coarse_tunfold_binning_matches_stored_matrix(response, inputs_path):
    with uproot.open(inputs_path) as file:
        expected = file["hist_migrationCoarseCoarse_MC"].values()
    rebinned = response.rebin(measured=hu.read_binning(f"{inputs_path}:CoarseReco"))
    assert_allclose(rebinned.simulation.counts.T, expected)


def test_read_binning_rejects_histogram(inputs_path):
    with pytest.raises(hu.InputError, match="not a TUnfoldBinning"):
        hu.read_binning(f"{inputs_path}:hist_unfoldingRecoFine_bgr")


def test_read_binning_orders_bins_with_first_axis_fastest():
    sideband = create_node_stub("side", 7, 2, fAxisLabelList=["low", "high"])
    edges_by_axis = {"pt": [0, 1, 2], "eta": [0, 5]}
    signal = create_node_stub(
        "signal", 1, 6, edges_by_axis, fHasUnderflow=0b10, fHasOverflow=0b01, nextNode=sideband
    )

    binning = hu.read_binning(create_node_stub("top", 1, 0, childNode=signal))

    assert binning.bounds("pt")[0][:6].tolist() == [0, 1, 2, 0, 1, 2]
    assert binning.bounds("eta")[1][:6].tolist() == [0, 0, 0, 5, 5, 5]
    assert binning.describe(2) == "signal x overflow x underflow"
    assert binning.describe(7) == "side high"
