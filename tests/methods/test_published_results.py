"""Comparisons with results of RooUnfold and TUnfold that were published with their inputs."""

import numpy as np
import pytest
import uproot

import hepunfold as hu
from hepunfold import roounfold as ru

TUNFOLD_MEASURED_BIN_COUNT = 36
ROOUNFOLD_OPTIONS = {"roounfold_bins": True, "response_errors": None}


def assert_matches_histogram(values, errors, histogram, rtol):
    """Compare values and errors. The histogram must be zero in bins whose value is NaN."""
    is_constrained = np.isfinite(values)
    assert not histogram.values()[~is_constrained].any()
    for actual, expected in ((values, histogram.values()), (errors, histogram.errors())):
        np.testing.assert_allclose(
            actual[is_constrained], expected[is_constrained], rtol, atol=1e-13 * expected.max()
        )


def test_ibu_history_matches_alice_results(find_external_file):
    path = find_external_file("alice_jetpt_roounfold_flat_layout.root")
    response = hu.Response(f"{path}:smeared_true")
    unfolder = hu.Unfolder(response, "ibu", iterations=9, **ROOUNFOLD_OPTIONS)

    history = unfolder.unfold(f"{path}:raw").history

    assert len(history) == 9
    with uproot.open(path) as file:
        for iteration_count, result in enumerate(history, 1):
            expected = file[f"Bayesian_Unfoldediter{iteration_count}"]
            assert_matches_histogram(result.values, result.errors, expected, rtol=2e-7)


@pytest.mark.parametrize("radius_index", range(4))
def test_first_ibu_iteration_matches_sphenix_results(find_external_file, radius_index):
    path = find_external_file("sphenix_photonjet_roounfold3.root")
    response, data = f"{path}:response_full_jetR{radius_index}", f"{path}:hrecoxj{radius_index}"
    with uproot.open(path) as file:
        expected = file[f"hunfoldxj{radius_index}"]

    unfolder = hu.Unfolder(hu.Response(response), "ibu", iterations=1, **ROOUNFOLD_OPTIONS)
    result = unfolder.unfold(data)
    bayes = ru.RooUnfoldBayes(response, data, 1, handleFakes=True)

    assert_matches_histogram(result.values, result.errors, expected, rtol=1e-6)
    assert_matches_histogram(bayes.Vunfold(), bayes.EunfoldV(), expected, rtol=1e-12)


@pytest.fixture
def tunfold_inputs(find_external_file):
    return find_external_file("tunfold_toy_inputs.root")


@pytest.fixture
def tunfold_results(find_external_file):
    with uproot.open(find_external_file("tunfold_toy_results.root")) as file:
        yield file["tunfold"]


def unfold_tunfold_example(path, method, **options):
    response = hu.Response(f"{path}:hist_migrationCoarseFine_MC", truth_axes=0)
    background = f"{path}:hist_unfoldingRecoFine_bgr"
    if method == "tikhonov":
        options |= {
            "penalty": "size",
            "bias": response.simulation.truth,
            "tunfold_conventions": True,
        }
    else:
        options["roounfold_bins"] = True
    unfolder = hu.Unfolder(response, method, background=background, response_errors=None, **options)
    return unfolder.unfold(f"{path}:hist_unfoldingRecoFine_data")


def test_invert_matches_unregularized_tunfold(tunfold_inputs, tunfold_results):
    result = unfold_tunfold_example(tunfold_inputs, "invert")
    expected = tunfold_results["hist_unfolded_noRegularisation"]
    assert_matches_histogram(result.values, result.errors, expected, rtol=1e-10)


@pytest.mark.parametrize(("scan", "key_suffix"), [("sure", "SURE"), ("l_curve", "LCurve")])
def test_tikhonov_matches_tunfold(tunfold_inputs, tunfold_results, scan, key_suffix):
    result = unfold_tunfold_example(tunfold_inputs, "tikhonov", scan=scan)
    expected = tunfold_results[f"hist_unfolded_Tikhonov{key_suffix}"]
    assert np.abs((result.values - expected.values()) / expected.errors()).max() < 0.1
    np.testing.assert_allclose(result.errors, expected.errors(), rtol=0.06)


def test_sure_minimum_matches_tunfold(tunfold_inputs, tunfold_results):
    log_taus, risks = tunfold_results["graph_logTauSURE_TikhonovSURE"].values()
    diagnostics = unfold_tunfold_example(tunfold_inputs, "tikhonov", scan="sure").diagnostics
    assert np.log10(diagnostics["tau"]) == pytest.approx(log_taus[risks.argmin()], abs=0.01)
    # TUnfold does not subtract the number of bins.
    min_risk = min(diagnostics["scan"]["sure"]) + TUNFOLD_MEASURED_BIN_COUNT
    assert min_risk == pytest.approx(risks.min(), abs=0.01)


def test_l_curve_matches_tunfold(tunfold_inputs, tunfold_results):
    x, y = tunfold_results["graph_LCurve_TikhonovLCurve"].values()
    curve = unfold_tunfold_example(tunfold_inputs, "tikhonov", scan="l_curve").diagnostics["scan"]
    np.testing.assert_allclose(np.interp(curve["x"], x, y), curve["y"], atol=2e-3)
