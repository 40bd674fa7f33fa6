"""The method "profile": values, covariance, regularization and batches.

Its intervals, scans and contours are tested in tests/likelihood/test_profile.py.
"""

import hist
import numpy as np
import pytest
from scipy.optimize import minimize

import hepunfold as hu
from tests.cases.coverage import build_histogram, build_migration_matrix, build_response
from tests.cases.profile import (
    BACKGROUND,
    EXPECTED_COUNTS,
    MATRIX,
    SYSTEMATIC_COUNT,
    TRUTH,
    build_unfolder,
    build_unfolder_with_systematics,
    draw_counts,
    fit_systematics_with_minuit,
)

DATA = draw_counts(EXPECTED_COUNTS)


def test_square_problem_matches_matrix_inversion():
    matrix = build_migration_matrix(0.4)
    data, inverse = draw_counts(matrix @ TRUTH), np.linalg.inv(matrix)

    result = build_unfolder(matrix).unfold(data)

    np.testing.assert_allclose(result.values, inverse @ data, rtol=1e-8)
    np.testing.assert_allclose(result.cov, inverse * data @ inverse.T, rtol=1e-6, atol=1e-8)


def test_fit_with_systematics_matches_minuit():
    minuit = fit_systematics_with_minuit(DATA)
    theta, truth = np.split(np.array(minuit.values), [SYSTEMATIC_COUNT])
    theta_errors, truth_errors = np.split(np.array(minuit.errors), [SYSTEMATIC_COUNT])

    result = build_unfolder_with_systematics().unfold(DATA)

    assert np.abs((result.values - truth) / truth_errors).max() < 0.005
    np.testing.assert_allclose(result.errors, truth_errors, rtol=0.01)
    np.testing.assert_allclose(list(result.pulls.values()), np.c_[theta, theta_errors], atol=0.01)
    assert result.diagnostics["chi2"] == pytest.approx(minuit.fval, abs=1e-4)
    assert result.diagnostics["ndf"] == 10


def test_source_covariances_sum_to_total_and_isolate_luminosity():
    result = build_unfolder_with_systematics().unfold(DATA)

    np.testing.assert_allclose(sum(result.uncertainties.values()), result.cov, atol=1e-9)
    assert all(np.linalg.eigvalsh(cov)[0] > -1e-9 for cov in result.uncertainties.values())
    luminosity_errors = np.sqrt(np.diag(result.uncertainties["lumi"]))
    np.testing.assert_allclose(luminosity_errors, 0.05 * result.values, rtol=0.01)


def test_gaussian_data_match_generalized_least_squares():
    data_cov = np.diag(DATA) + np.outer(0.03 * DATA, 0.03 * DATA)
    expected_cov = np.linalg.inv(MATRIX.T @ np.linalg.solve(data_cov, MATRIX))
    expected_values = expected_cov @ MATRIX.T @ np.linalg.solve(data_cov, DATA)

    result = build_unfolder(MATRIX).unfold(DATA, cov=data_cov)

    np.testing.assert_allclose(result.values, expected_values, rtol=1e-7)
    np.testing.assert_allclose(result.cov, expected_cov, rtol=1e-6)
    np.testing.assert_allclose(result.interval()[1] - expected_values, result.errors, rtol=1e-4)


@pytest.mark.parametrize("event_weight", [1e-38, 1e12])
@pytest.mark.parametrize("tau", [0, "sure"])
def test_results_are_proportional_to_event_weight(event_weight, tau):
    def unfold_weighted(weight):
        response = build_response(MATRIX, weight * TRUTH, weight)
        background = build_histogram(weight * BACKGROUND, weight)
        unfolder = hu.Unfolder(response, "profile", background=background, tau=tau)
        result = unfolder.unfold(build_histogram(weight * DATA, weight))
        return np.array([result.values, result.errors, *result.interval()]) / weight

    np.testing.assert_allclose(unfold_weighted(event_weight), unfold_weighted(1.0), rtol=1e-4)


def test_penalty_is_curvature_of_density_along_each_axis():
    edges_by_axis = np.array([0, 1, 3, 4, 8.0]), np.array([0, 2, 3, 5.0])
    volumes, tau = np.outer(*map(np.diff, edges_by_axis)), 0.02
    data = draw_counts(40 * volumes)
    simulated_truth = hist.Hist(*map(hist.axis.Variable, edges_by_axis))
    simulated_truth.view()[...] = volumes

    def compute_cost(flat_truth):
        truth, penalty = flat_truth.reshape(volumes.shape), 0
        densities = truth / volumes
        for density_rows, edges in zip([densities.T, densities], edges_by_axis, strict=True):
            distances = np.diff(edges[1:] + edges[:-1]) / 2
            slopes = np.diff(density_rows) / distances
            penalty += ((np.diff(slopes) / (distances[1:] + distances[:-1])) ** 2).sum()
        return (truth - data * np.log(truth)).sum() + tau * penalty

    response = hu.Response.from_matrix(np.eye(volumes.size), truth=simulated_truth)
    result = hu.Unfolder(response, "profile", tau=tau).unfold(data.ravel())

    expected_values = minimize(compute_cost, data.ravel(), jac="3-point", tol=1e-9).x
    np.testing.assert_allclose(result.values.ravel(), expected_values, rtol=1e-4)
    assert np.abs(result.values - data).max() > 2


def test_smearing_matrix_maps_truth_to_asimov_estimate():
    result = build_unfolder(MATRIX, tau=1e-2).unfold(MATRIX @ TRUTH)

    np.testing.assert_allclose(result.values, result.smearing @ TRUTH, rtol=1e-6)
    assert np.abs(result.values - TRUTH).max() > 10


@pytest.mark.parametrize("rule", ["sure", "l_curve", "global_correlation"])
def test_selected_tau_matches_tikhonov(rule):
    matrix = build_migration_matrix(1.2, measured_bin_count=20)
    data = draw_counts(matrix @ (500 + 2000 * np.sin(np.linspace(0, 3, 10))))
    tikhonov = hu.Unfolder(hu.Response.from_matrix(matrix), "tikhonov", scan=rule).unfold(data)

    result = build_unfolder(matrix, tau=rule).unfold(data)

    # chi2 + tau^2 |L t|^2 is twice the objective, and q is half of L t in bins of unit width.
    tau = result.diagnostics["tau"]
    assert tau == pytest.approx(2 * tikhonov.diagnostics["tau"] ** 2, rel=0.02)
    np.testing.assert_allclose(build_unfolder(matrix, tau=tau).unfold(data).values, result.values)


def test_regularization_does_not_pull_luminosity():
    result = build_unfolder_with_systematics(tau=1e-2).unfold(DATA)

    assert result.pulls["lumi"] == pytest.approx((0, 1), abs=0.01)


def test_zero_efficiency_bin_is_interpolated_only_with_roounfold_bins():
    matrix, truth = MATRIX.copy(), np.linspace(900, 450, 10)
    matrix[:, 4] = 0
    unfolder = hu.Unfolder(hu.Response.from_matrix(matrix, truth=truth), "profile", tau=1e-3)

    result = unfolder.unfold(matrix @ truth)
    interpolated_result = unfolder.replace(roounfold_bins=True).unfold(matrix @ truth)

    assert result.diagnostics["unconstrained"] == [4]
    np.testing.assert_allclose(np.delete(result.values, 4), np.delete(truth, 4))
    np.testing.assert_allclose(interpolated_result.values, truth)


@pytest.mark.parametrize("luminosity", [0.02, 1])
@pytest.mark.parametrize("options", [{}, {"tau": 1e-3}, {"tau": "sure"}])
def test_unfold_many_matches_unfold(luminosity, options):
    unfolder = build_unfolder(MATRIX, systematics=[hu.Systematic("lumi", scale=0.05)], **options)
    datasets = draw_counts(np.tile(luminosity * MATRIX @ TRUTH, (6, 1)))
    results = [unfolder.unfold(data) for data in datasets]

    batch = unfolder.unfold_many(datasets)

    differences = batch.values - [result.values for result in results]
    assert np.abs(differences / batch.errors).max() < 1e-4
    np.testing.assert_allclose(batch.errors, [result.errors for result in results], rtol=1e-4)


@pytest.mark.parametrize("tau", [-1, np.nan, np.inf, "best", [1, 2]])
def test_invalid_tau_raises_input_error(tau):
    with pytest.raises(hu.InputError, match="tau"):
        build_unfolder(MATRIX, tau=tau)


def test_trexfitter_systematics_are_close_to_ibu(find_external_file):
    path = find_external_file("trexfitter_ttbar_inputs.root")

    def build_key(directory, name):
        return f"{path}:{directory}/leadingTop_pt_{name}"

    def read_response(directory, **options):
        truth = build_key(directory, "signal_truth")
        return hu.Response(build_key(directory, "migration"), truth=truth, **options)

    btag_directories = "bTagSF_B_eigen0_1up", "bTagSF_B_eigen0_1down"
    systematics = [
        hu.Systematic(
            "bTag",
            response=tuple(map(read_response, btag_directories)),
            background=tuple(build_key(name, "bkg_Multijet") for name in btag_directories),
        ),
        hu.Systematic(
            "PS", response=read_response("PS"), background=build_key("PS", "bkg_Multijet")
        ),
    ]
    response = read_response("nominal", acceptance=f"{path}:nominal/acceptance")
    background = build_key("nominal", "bkg_Multijet")

    def unfold_data(method, **options):
        unfolder = hu.Unfolder(
            response, method, background=background, systematics=systematics, **options
        )
        return unfolder.unfold(build_key("nominal", "data"))

    def compute_errors(result, source):
        return np.sqrt(np.diag(result.uncertainties[source]))

    ibu_result, unregularized_result = unfold_data("ibu"), unfold_data("profile")
    for result in unfold_data("fbu"), unfold_data("profile", tau="sure"):
        for source in "bTag", "PS":
            error_ratios = compute_errors(result, source) / compute_errors(ibu_result, source)
            assert 0.67 < np.median(error_ratios) < 1.5

    # The unregularized fit amplifies the noise of the PS sample, except in the outermost bins.
    differences = np.abs(unregularized_result.values - ibu_result.values)
    assert np.all(differences < unregularized_result.errors)
    for source in "bTag", "PS":
        assert compute_errors(unregularized_result, source)[[0, -1]] == pytest.approx(
            compute_errors(ibu_result, source)[[0, -1]], rel=0.1
        )
