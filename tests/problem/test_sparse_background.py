"""Backgrounds with few simulated entries in a bin."""

import hist
import numpy as np
import pytest
from scipy.special import ndtr

import hepunfold as hu
from hepunfold.problem.sparse_background import estimate_expected_variances
from tests.cases.coverage import build_histogram
from tests.cases.toy_problems import (
    assert_not_inflated,
    build_matrix,
    build_unfolder,
    compute_rms,
    stack_bins,
)

pytestmark = pytest.mark.filterwarnings("ignore::hepunfold.UnfoldingWarning")

TRUTH, MATRIX = np.full(10, 100.0), build_matrix(10, 10, 0.3)
RESPONSE = hu.Response.from_matrix(MATRIX, truth=TRUTH)


@pytest.mark.parametrize(
    "method",
    ["invert", pytest.param("fbu", marks=pytest.mark.slow)],
)
def test_sparse_background_simulation(rng, method):
    """Pulls beyond 3 are rare when the background has 2 simulated entries per bin."""
    results = []
    for _ in range(100):
        background = hist.Hist.new.Reg(10, 0, 10).Weight()
        background.fill(rng.uniform(0, 10, rng.poisson(20)), weight=25)
        unfolder = build_unfolder(RESPONSE, method, background=background)
        results.append(unfolder.unfold(rng.poisson(MATRIX @ TRUTH + 50)))
    values, errors = stack_bins(results)
    outlier_fraction = np.mean(~(np.abs(values - TRUTH) <= 3 * errors))
    assert outlier_fraction <= 0.025, f"|pull| > 3 in {outlier_fraction:.1%} of bins"
    assert_not_inflated(errors, compute_rms(values - TRUTH, axis=0))


@pytest.mark.parametrize(
    "means",
    [
        np.full(40, 0.3),
        np.full(40, 2.0),
        np.full(40, 5.0),
        np.full((8, 6), 1.0),
        20 * np.exp(-np.arange(20) / 5),
    ],
    ids=["0.3", "2", "5", "2D", "falling"],
)
def test_expected_variances_give_calibrated_pulls(rng, means):
    counts = rng.poisson(means, (100, *means.shape)).astype(float)
    variances = np.array([estimate_expected_variances(toy, toy) for toy in counts])
    assert np.mean((counts - means) ** 2 > 9 * variances) < 0.02
    assert variances.sum() / counts.sum() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("width", [0.01, 1, 2])
def test_variances_stay_zero_far_from_well_simulated_peak(rng, width):
    means = 1e4 * np.diff(ndtr((np.arange(41) - 8.5) / width))
    counts = rng.poisson(means, (50, means.size)).astype(float)
    variances = np.array([estimate_expected_variances(toy, toy) for toy in counts])
    assert variances[:, means < 1e-4].mean() < 0.01
    np.testing.assert_array_equal(variances[counts >= 10], counts[counts >= 10])


@pytest.mark.parametrize(
    ("method", "options", "is_observed"),
    [
        ("invert", {}, False),
        ("profile", {}, False),
        ("invert", {"roounfold_bins": True}, True),
        ("profile", {"roounfold_bins": True}, True),
        ("tikhonov", {"tau": 0.0, "tunfold_conventions": True}, True),
    ],
)
def test_conventions_keep_observed_variances(method, options, is_observed):
    values = 25.0 * np.array([2, 3, 0, 2, 1, 3])
    response = hu.Response.from_matrix(np.eye(6), truth=np.full(6, 500))
    unfolder = hu.Unfolder(response, method, background=build_histogram(values, 25), **options)
    variances = np.diag(unfolder.unfold(np.full(6, 550)).uncertainties["background"])
    expected = 25 * values if is_observed else np.full(6, 25 * values.mean())
    assert variances == pytest.approx(expected, abs=1e-3)


def test_empty_data_bin_does_not_pull_background_below_zero():
    background = build_histogram(25.0 * np.array([2, 3, 1, 0]), 25)
    systematics = [hu.Systematic("rate", scale={"background": 0.3})]
    response = hu.Response.from_matrix(np.eye(4))
    unfolder = hu.Unfolder(response, "profile", background=background, systematics=systematics)
    result = unfolder.unfold([550, 400, 300, 0])
    assert result.pulls["rate"] == pytest.approx((0, 1), abs=0.05)
    assert result.values[3] < result.errors[3]
