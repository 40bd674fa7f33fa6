"""Responses from probabilities, from RooUnfoldResponse objects and from third-party files."""

from pathlib import Path

import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cases.sample import generate_sample
from tests.response.helpers import assert_counts_close, build_response

ROOUNFOLD_DIRECTORY = Path(__file__).parents[1] / "data" / "roounfold"
MISS, FAKE = 1, 2  # values of the branch "kind" in those files


def test_response_neither_modifies_nor_aliases_its_input():
    histograms = generate_sample().fill_histograms()
    original_migration = histograms["migration"].copy()

    response = build_response(histograms, "truth", "measured")

    assert histograms["migration"] == original_migration
    histograms["migration"].reset()
    assert response == generate_sample().fill_response()


def test_stored_string_is_rejected_as_migration(tmp_path):
    with uproot.recreate(tmp_path / "mc.root") as file:
        file["note"] = "text"
    with pytest.raises(hu.InputError, match="TObjString, not a histogram"):
        hu.Response(f"{tmp_path}/mc.root:note")


def test_from_matrix_reproduces_fold_without_variances():
    filled = generate_sample((2, 2)).fill_response()
    exact = hu.Response.from_matrix(filled.matrix, truth=filled.truth)
    assert_allclose(exact.fold(filled.truth), filled.fold(filled.truth).ravel())
    assert not exact.simulation.has_variances


def test_from_matrix_preserves_column_of_empty_truth_bin():
    assert_allclose(hu.Response.from_matrix([[0.5, 0.25]], truth=[0, 4]).matrix, [[0.5, 0.25]])


@pytest.mark.parametrize(
    ("matrix", "message"), [([[0.9, 0.1], [0.5, 0.5]], "transposed"), ([[9, 1], [1, 9]], "counts")]
)
def test_from_matrix_rejects_column_sums_above_one(matrix, message):
    with pytest.raises(hu.InputError, match=message):
        hu.Response.from_matrix(matrix)


def select_columns(events, side, missing_kind):
    return tuple(
        np.where(events["kind"] == missing_kind, np.nan, column)
        for name, column in events.items()
        if side in name
    )


@pytest.mark.parametrize(
    ("case_name", "flow"), [("overflow_on", False), ("overflow_on", True), ("dim2", False)]
)
def test_roounfold_response_matches_response_filled_from_its_events(case_name, flow):
    paths = sorted(ROOUNFOLD_DIRECTORY.rglob(f"{case_name}.root"))
    event_file = next(file for file in map(uproot.open, paths) if "events" in file)
    events = event_file["events"].arrays(library="np")
    measured, truth = select_columns(events, "reco", MISS), select_columns(events, "truth", FAKE)

    for path in paths:
        response = hu.Response(f"{path}:response", flow=flow)
        expected = hu.Response.empty(response.measured_binning, response.truth_binning)
        assert_counts_close(response, expected.fill(measured, truth, events["weight"]))


@pytest.mark.parametrize(
    "path", sorted(ROOUNFOLD_DIRECTORY.glob("*/*.root")), ids=lambda path: path.stem
)
def test_roounfold_response_supplies_totals_unless_overridden(path):
    stored = uproot.open(path)["response"]
    response = hu.Response(stored)
    assert_allclose(response.truth.values(), stored.member("_tru").values(), atol=1e-9)
    assert_allclose(response.measured.values(), stored.member("_mes").values(), atol=1e-9)
    assert_allclose(hu.Response(stored, truth=2 * response.truth).matrix, response.matrix / 2)


@pytest.mark.parametrize(
    ("file_name", "key"),
    [
        ("alice_jetpt_roounfold_flat_layout.root", "smeared_true"),
        *(("sphenix_photonjet_roounfold3.root", f"response_full_jetR{n}") for n in range(4)),
    ],
)
def test_external_roounfold_response_keeps_stored_contents(find_external_file, file_name, key):
    path = find_external_file(file_name)
    stored, response = uproot.open(path)[key], hu.Response(f"{path}:{key}")
    assert_allclose(response.simulation.counts, stored.member("_res").values())
    assert_allclose(response.truth.values(), stored.member("_tru").values(), rtol=1e-6)
    assert_allclose(response.measured.values(), stored.member("_mes").values(), rtol=3e-3)


def test_trexfitter_fractions_are_accepted(find_external_file):
    prefix = f"{find_external_file('trexfitter_ttbar_inputs.root')}:nominal/"
    response = hu.Response(
        prefix + "leadingTop_pt_migration",
        truth=prefix + "leadingTop_pt_signal_truth",
        efficiency=prefix + "efficiency_selection",
        acceptance=prefix + "acceptance",
    )
    assert_allclose(response.acceptance, uproot.open(prefix + "acceptance").values())


@pytest.mark.parametrize("flow", [False, True])
def test_cms_matrix_with_negative_weights_is_accepted(find_external_file, flow):
    prefix = f"{find_external_file('cms_zpt_negative_weights.root')}:histoPtRec"
    response = hu.Response(prefix + "Gen_0", measured=prefix + "DY_0", flow=flow)
    assert np.sum(response.simulation.counts < 0) > 100
    assert_allclose(response.measured.values(), uproot.open(prefix + "DY_0").values())


def test_transposed_and_normalized_tunfold_matrices_are_rejected(find_external_file):
    prefix = f"{find_external_file('tunfold_toy_inputs.root')}:hist_"
    truth = prefix + "unfoldingGenCoarse_MC"
    with pytest.raises(hu.InputError, match="transposed"):
        hu.Response(prefix + "migrationCoarseFine_MC", truth=truth)
    with pytest.raises(hu.InputError, match="already normalized"):
        hu.Response(prefix + "probabilityCoarseFine_MC", truth=truth, truth_axes=0)
