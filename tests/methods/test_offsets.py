"""Systematics that the likelihood methods propagate without fitting them."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

import hepunfold as hu
from hepunfold.result.error_bars import compute_signed_shifts
from tests.cases.toy_problems import (
    assert_calibrated,
    build_matrix,
    build_unfolder,
    draw_events,
    draw_response,
    stack_bins,
    stack_sums,
)

pytestmark = pytest.mark.filterwarnings("ignore::hepunfold.UnfoldingWarning")

TRUTH = 1e6 * np.exp(-np.arange(4) / 2)
MATRIX = build_matrix(4, 12, 0.4)
MODULATION = 0.004 * np.cos(np.arange(12))  # the data can measure it
DATA = np.rint(MATRIX @ TRUTH)


def build_offset_unfolder(method, constrain=False, **options):
    varied = [MATRIX * (1 + factor * (0.002 + MODULATION))[:, None] for factor in (1, -0.5)]
    systematics = [
        hu.Systematic("shape", response=varied, constrain=constrain),
        hu.Systematic("lumi", scale=0.003),
    ]
    response = hu.Response.from_matrix(MATRIX, truth=TRUTH)
    return hu.Unfolder(response, method, systematics=systematics, **options)


def assert_covariances_close(cov, expected, tolerance):
    errors = np.sqrt(np.diag(expected))
    np.testing.assert_allclose((cov - expected) / np.outer(errors, errors), 0, atol=tolerance)


@pytest.mark.parametrize("method", ["profile", "fbu", pytest.param("npu", marks=pytest.mark.slow)])
def test_unfitted_systematic_matches_offset_method(method):
    expected = build_offset_unfolder("invert").unfold(DATA)
    unfolder = build_offset_unfolder(method)

    result = unfolder.unfold(DATA)

    assert result.diagnostics["unfitted"] == ["shape"]
    assert list(result.pulls) == ["shape", "lumi"] and result.pulls["shape"] == (0, 1)
    np.testing.assert_allclose((result.values - expected.values) / result.errors, 0, atol=0.05)
    assert_covariances_close(result.cov, expected.cov, 0.05)
    assert_covariances_close(sum(result.uncertainties.values()), result.cov, 1e-9)
    assert_covariances_close(result.uncertainties["shape"], expected.uncertainties["shape"], 0.1)
    np.testing.assert_allclose(
        (np.array(result.interval()) - expected.interval()) / result.errors, 0, atol=0.06
    )
    batch = unfolder.unfold_many([DATA, DATA])
    np.testing.assert_allclose(batch.errors, [expected.errors] * 2, rtol=0.04)


def test_fitted_systematic_is_constrained():
    result = build_offset_unfolder("profile", constrain=True).unfold(DATA)
    assert result.pulls["shape"][1] < 0.7 and "unfitted" not in result.diagnostics


def test_signed_shifts_match_unfolding_with_varied_response():
    profile, invert = (
        build_offset_unfolder(method).unfold(DATA) for method in ("profile", "invert")
    )
    np.testing.assert_allclose(
        compute_signed_shifts(profile, "shape"), compute_signed_shifts(invert, "shape"), rtol=0.02
    )


def test_scans_and_contours_follow_the_total_covariance():
    result = build_offset_unfolder("profile").unfold(DATA)

    values, deviances = result.scan(1, points=9)
    pulls = (values - result.values[1]) / result.errors[1]
    np.testing.assert_allclose(deviances, pulls**2, rtol=0.02, atol=1e-3)
    values, deviances = result.scan("shape", points=5, sigmas=2)
    np.testing.assert_allclose([values, deviances], [[-2, -1, 0, 1, 2], [4, 1, 0, 1, 4]], atol=1e-9)

    offsets = np.array(result.contour(0, 1, 0.9)) - result.values[:2]
    chi2 = np.vecdot(offsets @ np.linalg.inv(result.cov[:2, :2]), offsets)
    np.testing.assert_allclose(chi2, -2 * np.log(0.1), rtol=0.02)
    extent = np.abs(result.contour(0, "shape", 0.9) - [result.values[0], 0]).max(0)
    np.testing.assert_allclose(extent**2, -2 * np.log(0.1) * np.array([result.cov[0, 0], 1]), 0.03)


def test_scan_agrees_with_asymmetric_interval():
    systematics = [hu.Systematic("rate", scale={"background": 0.3}, constrain=False)]
    response = hu.Response.from_matrix(np.eye(2))
    unfolder = hu.Unfolder(response, "profile", background=[2.5, 2.5], systematics=systematics)
    result = unfolder.unfold([9, 1])

    lower, upper = result.interval()

    assert lower[1] == 0 and upper[0] - result.values[0] > result.values[0] - lower[0]
    np.testing.assert_allclose(result.scan(0, values=[lower[0], upper[0]])[1], 1, atol=0.01)
    np.testing.assert_allclose(result.scan(1, values=[0, upper[1]])[1], [0, 1], atol=0.01)


def test_log_prob_includes_unfitted_systematic():
    result = build_offset_unfolder("fbu").unfold(DATA)
    spectra = result.samples[:20]
    expected = multivariate_normal(result.values, result.cov).logpdf(spectra)
    np.testing.assert_allclose(result.log_prob(spectra), expected, atol=0.3)


def test_bin_at_its_bound_keeps_background_uncertainty():
    """The data are 5 statistical errors below the background, which is uncertain by 10."""
    systematics = [hu.Systematic("rate", scale={"background": 0.1}, constrain=False)]
    response = hu.Response.from_matrix(np.eye(2), truth=[5000, 500])
    unfolder = hu.Unfolder(response, "fbu", background=[100.5, 10_000.5], systematics=systematics)

    result = unfolder.unfold([5100, 9500])

    assert result.samples.min() >= 0
    assert 500 < result.interval()[1][1] < 1200
    assert np.isfinite(result.log_prob(result.samples[:50])).all()


def test_unfitted_normalization_is_not_damped_by_a_penalty():
    systematics = [hu.Systematic("lumi", scale=0.02, constrain=False)]
    response = hu.Response.from_matrix(MATRIX, truth=TRUTH)
    result = hu.Unfolder(response, "profile", systematics=systematics, tau=1e-5).unfold(DATA)
    errors = np.sqrt(np.diag(result.uncertainties["lumi"]))
    np.testing.assert_allclose(errors, 0.02 * result.values, rtol=0.02)


def test_goodness_of_fit_allows_for_unfitted_systematic():
    data = np.rint(DATA * (1.003 + 1.5 * MODULATION))
    nominal_response = hu.Response.from_matrix(MATRIX, truth=TRUTH)
    assert hu.Unfolder(nominal_response, "profile").unfold(data).diagnostics["p_value"] < 0.1
    assert build_offset_unfolder("profile").unfold(data).diagnostics["p_value"] > 0.8


def test_paper_recipe_rejects_unfitted_systematic():
    with pytest.raises(hu.InputError, match="constrain=False"):
        build_offset_unfolder("npu", recipe="paper")


@pytest.mark.slow
def test_noisy_efficiency_variation(rng):
    """The total has calibrated errors when a 5% efficiency variation has simulation noise."""
    truth, matrix, results = 20_000 * np.exp(-np.arange(10) / 4), build_matrix(10, 30, 0.45), []
    for _ in range(100):
        nominal, varied = (draw_response(rng, scale * matrix, 10 * truth) for scale in (1, 1.05))
        systematics = [hu.Systematic("efficiency", response=varied)]
        data = rng.poisson(matrix @ truth * rng.normal(1, 0.05))
        results.append(build_unfolder(nominal, "fbu", systematics=systematics).unfold(data))
    assert_calibrated(*stack_sums(results), truth.sum())


@pytest.mark.slow
def test_scale_variation_from_independent_events(rng):
    """Bins have calibrated errors when a 2% energy scale comes from an independent sample."""
    edges, results = (np.linspace(100, 400, 61), np.linspace(100, 400, 7)), []
    for _ in range(80):
        nominal, varied = (
            hu.Response.empty(*edges).fill(*draw_events(rng, 300_000, 50, 100, scale))
            for scale in (1, 1.02)
        )
        data = np.histogram(draw_events(rng, 200_000, 50, 100, rng.normal(1, 0.02))[0], edges[0])
        systematics = [hu.Systematic("scale", response=varied)]
        results.append(build_unfolder(nominal, "profile", systematics=systematics).unfold(data))
    assert_calibrated(*stack_bins(results), -200_000 * np.diff(np.exp(-(edges[1] - 50) / 100)))


@pytest.mark.slow
def test_scale_variation_from_nominal_events(rng):
    """The total has calibrated errors when a 2% energy scale is filled from the nominal events."""
    edges, results = (np.linspace(20, 120, 31), np.linspace(20, 120, 11)), []
    for _ in range(100):
        measured, truth = draw_events(rng, 200_000, 0, 30)
        nominal, up, down = (
            hu.Response.empty(*edges).fill(scale * measured, truth) for scale in (1, 1.02, 0.98)
        )
        data = np.histogram(draw_events(rng, 40_000, 0, 30, rng.normal(1, 0.02))[0], edges[0])
        systematics = [hu.Systematic("scale", response=(up, down))]
        results.append(build_unfolder(nominal, "profile", systematics=systematics).unfold(data))
    assert_calibrated(*stack_sums(results), 40_000 * (np.exp(-20 / 30) - np.exp(-120 / 30)))
