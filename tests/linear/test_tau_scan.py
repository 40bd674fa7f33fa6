"""The rules that select tau, against their definitions."""

import numpy as np
import pytest

import hepunfold as hu
from hepunfold.linear.tau_scan import select_tau
from tests.cases.classical import (
    DATA_SCALE,
    build_response,
    compute_truth_weights,
    draw_cells,
    draw_data,
)


def test_sure_matches_closed_form_for_identity_matrices():
    # With the filter factor f, the risk (1 - f)^2 |y|^2 + 2 n f is minimal at f = 1 - n / |y|^2.
    data = np.array([2.0, -1.0, 3.0, 1.5])
    tau, _ = select_tau(np.eye(4), data, np.eye(4), "sure")
    assert 1 / (1 + tau**2) == pytest.approx(1 - 4 / (data @ data), rel=1e-6)


def test_global_correlation_matches_closed_form_for_two_bins():
    # The bins are uncorrelated where both modes have the same error s / (s^2 + tau^2).
    matrix = np.array([[0.8, 0.2], [0.2, 0.8]])  # its singular values are 1 and 0.6
    tau, curve = select_tau(matrix, np.ones(2), np.eye(2), "global_correlation")
    assert tau**2 == pytest.approx(1 * 0.6, rel=1e-5)
    assert curve["global_correlation"][0] == pytest.approx((1 - 0.36) / (1 + 0.36), rel=0.01)


@pytest.mark.parametrize("scan", ["sure", "global_correlation"])
def test_scan_minimizes_criterion_computed_from_results(scan):
    cells = draw_cells(20, 12, fake_ratio=0)
    response, data = build_response(cells), draw_data(cells)
    options = {"bias": None, "response_errors": None, "roounfold_bins": True}  # observed variances
    unfolder = hu.Unfolder(response, "tikhonov", scan=scan, **options)

    def compute_criterion(tau):
        result = unfolder.replace(tau=tau).unfold(data)
        if scan == "sure":
            chi2 = ((response.fold(result.values) - data) ** 2 / data).sum()
            return chi2 + 2 * np.trace(result.smearing) - data.size
        return np.sqrt(1 - 1 / (np.diag(result.cov) * np.diag(np.linalg.inv(result.cov)))).mean()

    diagnostics = unfolder.unfold(data).diagnostics

    taus, curve = diagnostics["scan"]["tau"][::10], diagnostics["scan"][scan][::10]
    np.testing.assert_allclose(curve, list(map(compute_criterion, taus)), rtol=1e-6)
    best_tau = diagnostics["tau"]
    neighbor_values = compute_criterion(best_tau * 1.01), compute_criterion(best_tau / 1.01)
    assert compute_criterion(best_tau) < min(*curve, *neighbor_values)


@pytest.mark.parametrize("scan", ["sure", "global_correlation", "l_curve"])
@pytest.mark.parametrize("measured_bin_count", [8, 12, 20])
@pytest.mark.parametrize("is_asimov", [False, True])
def test_selected_tau_gives_result_compatible_with_truth(scan, measured_bin_count, is_asimov):
    cells = draw_cells(measured_bin_count, 12)
    response = build_response(cells)
    data = DATA_SCALE * response.simulation.measured if is_asimov else draw_data(cells)
    truth = response.simulation.truth * (DATA_SCALE if is_asimov else compute_truth_weights(12))

    result = hu.Unfolder(response, "tikhonov", scan=scan).unfold(data)

    assert np.all(np.abs(result.values - truth) < 4 * result.errors + 0.1 * truth)
