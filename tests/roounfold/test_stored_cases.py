"""Agreement of `hepunfold.roounfold` with the results stored from RooUnfold 3.1."""

from functools import cache

import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold import roounfold as ru
from tests.roounfold.stored_cases import (
    CASE_PATHS,
    DATA_DIRECTORY,
    assert_covariance_close,
    assert_values_close,
    create_unfolding,
    list_defined_results,
    load_reference,
)

pytestmark = pytest.mark.filterwarnings("ignore::hepunfold.UnfoldingWarning")
RESULT_KEYS = [(path, key) for path in CASE_PATHS for key in list_defined_results(path)]


@cache
def load_objects(case_path):
    with uproot.open(DATA_DIRECTORY / f"{case_path}.root") as directory:
        return {key: directory[key] for key in directory.keys(cycle=False) if key != "events"}


def load_unfolding(case_path, result_key):
    """Return the configured algorithm and its stored result."""
    expected, objects = load_reference(case_path)["results"][result_key], load_objects(case_path)
    unfolding = create_unfolding(expected, objects["response"], objects.get)
    if "data_cov_matrix" in objects:
        unfolding.SetMeasuredCov(objects["data_cov_matrix"])
    return unfolding, expected


def assert_response_matches_reference(response, case_path):
    folded_data_truth = response.ApplyToTruth(load_objects(case_path)["data_truth"])
    actual_by_name = {
        "measured": response.Vmeasured(),
        "truth": response.Vtruth(),
        "fakes": response.Vfakes(),
        "counts": response.Mresponse(False),
        "matrix": response.Mresponse(),
        "matrix_errors": response.Eresponse(),
        "efficiency": response.Vefficiency(),
        "folded_truth": response.Vfolded(response.Vtruth()),
        "folded_data_truth": folded_data_truth.values(flow=response.UseOverflowStatus()).ravel("F"),
    }
    expected = load_reference(case_path)["response"]
    for name, actual in actual_by_name.items():
        scale = np.abs(expected[name]).max() or np.abs(expected["measured"]).max()
        assert_allclose(actual, expected[name], rtol=1e-12, atol=1e-12 * scale, err_msg=name)


@pytest.mark.parametrize(("case_path", "result_key"), RESULT_KEYS)
def test_result_matches_reference(case_path, result_key):
    unfolding, expected = load_unfolding(case_path, result_key)
    assert_values_close(unfolding.Vunfold(), expected)
    if "cov" in expected:
        assert_covariance_close(unfolding.Eunfold(), expected["cov"], expected["cov_tol"])
    for name, error_treatment in (("chi2_diag", ru.kErrors), ("chi2_cov", ru.kCovariance)):
        if expected.get(name) is not None:
            chi2 = unfolding.Chi2(load_objects(case_path)["data_truth"], error_treatment)
            assert chi2 == pytest.approx(expected[name], rel=max(1e3 * expected["cov_tol"], 1e-3))
    if "lcurve" in expected:
        assert unfolding.GetTau() == pytest.approx(expected["tau"], rel=1e-5)
        assert_allclose(unfolding.GetLCurve(), np.array(expected["lcurve"]).T[1:], atol=1e-5)
    if "hyper" in expected:
        diagnostics = unfolding.result.diagnostics
        hyperparameters = 2 * np.log(diagnostics["amplitude"]), diagnostics["length"]
        assert hyperparameters == pytest.approx(expected["hyper"], rel=1e-3)
    if "cov_response" in expected:
        unfolding.IncludeSystematics(2)
        assert_covariance_close(unfolding.Eunfold(), expected["cov_response"], expected["cov_tol"])
        unfolding.IncludeSystematics()
        total_cov = np.add(expected["cov"], expected["cov_response"])
        assert_covariance_close(unfolding.Eunfold(), total_cov, expected["cov_tol"])


@pytest.mark.parametrize("case_path", CASE_PATHS)
def test_response_from_uproot_matches_reference(case_path):
    response = ru.RooUnfoldResponse(load_objects(case_path)["response"])
    assert_response_matches_reference(response, case_path)


@pytest.mark.parametrize("case_path", [path for path in CASE_PATHS if path.startswith("cases")])
def test_response_from_three_histograms_matches_reference(case_path):
    histograms = [load_objects(case_path)[key] for key in ("measured", "truth", "migration")]
    use_overflow = load_reference(case_path)["use_overflow"]
    response = ru.RooUnfoldResponse(*histograms, "name", "title", use_overflow)
    assert_response_matches_reference(response, case_path)


@pytest.mark.parametrize("case_path", ["cases/overflow_on", "cases/dim2"])
def test_filled_response_matches_reference(case_path):
    objects = load_objects(case_path)
    with uproot.open(DATA_DIRECTORY / f"{case_path}.root") as directory:
        columns = directory["events"].arrays(library="np")
    measured_points, truth_points = (
        np.transpose([columns[name] for name in sorted(columns) if name.startswith(prefix)])
        for prefix in ("reco", "truth")
    )
    response = ru.RooUnfoldResponse(objects["measured"], objects["truth"])
    response.UseOverflow(load_reference(case_path)["use_overflow"])

    events = zip(measured_points, truth_points, columns["weight"], columns["kind"], strict=True)
    for measured, truth, weight, kind in events:
        if kind == 0:
            response.Fill(*measured, *truth, weight)
        elif kind == 1:
            response.Miss(*truth, weight)
        else:
            response.Fake(*measured, weight)

    assert_response_matches_reference(response, case_path)
    for key, actual in (("migration", response.Hresponse()), ("measured", response.Hmeasured())):
        assert_allclose(actual.values(flow=True), objects[key].values(flow=True), rtol=1e-12)
        assert_allclose(actual.variances(flow=True), objects[key].variances(flow=True), rtol=1e-12)
    assert hu.Response(response) == hu.Response(objects["response"])


def test_print_table_matches_reference(capsys):
    unfolding, _ = load_unfolding("cases/square", "bayes_4")
    unfolding.PrintTable(load_objects("cases/square")["data_truth"])
    assert capsys.readouterr().out == load_reference("square")["print_table_bayes_4"]


@pytest.mark.parametrize("case", ["square", "prior", "rectangular", "variable_falling", "weighted"])
@pytest.mark.parametrize("iterations", [1, 4, 50])
def test_full_response_errors_match_reference_with_fixed_prior(case, iterations):
    objects = load_objects(f"cases/{case}")
    simulation = ru.RooUnfoldResponse(objects["response"]).simulation
    binnings = [hu.Binning.of(objects[side].axes[0].edges()) for side in ("measured", "truth")]
    response = hu.Response.from_simulation(*binnings, simulation)
    unfolder = hu.Unfolder(
        response, "ibu", iterations=iterations, prior=simulation.truth, roounfold_bins=True
    )
    errors = np.sqrt(np.diag(unfolder.unfold(objects["data"]).uncertainties["response"]))
    expected = load_reference(case)["results"][f"bayes_{iterations}"]
    assert_allclose(errors, expected["errors_response_multinomial"], rtol=1e-7)
