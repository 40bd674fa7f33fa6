"""Asymmetric scales, smoothing, pruning, and the samples of nuisance parameters."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.problem.bin_smoothing import smooth_values
from hepunfold.result.error_bars import compute_signed_shifts
from tests.cases.large import BandedProblem

MATRIX = np.array([[0.6, 0.1], [0.15, 0.7]])
TRUTH, BACKGROUND = np.array([40_000.0, 20_000]), np.array([3000.5, 2000.5])
DATA = MATRIX @ TRUTH + BACKGROUND
RESPONSE = hu.Response.from_matrix(MATRIX, truth=TRUTH)


def unfold(method, *systematics, **options):
    background = {"top": BACKGROUND}
    unfolder = hu.Unfolder(
        RESPONSE, method, background=background, systematics=systematics, **options
    )
    return unfolder.unfold(DATA)


@pytest.mark.parametrize("method", ["invert", "profile"])
def test_asymmetric_scale_gives_both_shifts(method):
    result = unfold(
        method,
        hu.Systematic("lumi", scale=(0.1, -0.05), constrain=False),
        hu.Systematic("rate", scale={"top": [0.5, -0.2]}, constrain=False),
        hu.Systematic("both", response=1.02 * MATRIX, scale=(0.01, -0.03), constrain=False),
    )
    lumi_shifts, rate_shifts, both = (
        compute_signed_shifts(result, name) for name in ("lumi", "rate", "both")
    )
    assert_allclose(lumi_shifts, np.outer([1 / 1.1 - 1, 1 / 0.95 - 1], TRUTH), 1e-4)
    assert_allclose(rate_shifts, np.outer([-0.5, 0.2], np.linalg.solve(MATRIX, BACKGROUND)), 1e-4)
    assert_allclose(both, np.outer(1 / np.array([1.02 * 1.01, 0.98 * 0.97]) - 1, TRUTH), 1e-4)


@pytest.mark.parametrize(("method", "tolerance"), [("profile", 0.002), ("fbu", 0.006)])
def test_fitted_asymmetric_scale_gives_asymmetric_interval(method, tolerance):
    interval = unfold(method, hu.Systematic("lumi", scale=(0.2, -0.1))).interval()
    assert_allclose(interval, np.outer([1 / 1.2, 1 / 0.9], TRUTH), tolerance)


@pytest.mark.parametrize("scale", [(10, -5), (0.1, -1), (0.1,), (0.1, np.nan), {"top": (1, -2)}])
def test_invalid_scale_raises(scale):
    with pytest.raises(hu.InputError, match="Pass a fraction"):
        unfold("invert", hu.Systematic("lumi", scale=scale))


@pytest.mark.parametrize("constrain", [pytest.param(True, marks=pytest.mark.slow), False])
def test_nuisance_samples_explain_truth_samples(constrain, tmp_path):
    factors = 1 + 0.02 * np.random.default_rng(0).normal(size=(5, 1, 1))
    result = unfold(
        "fbu",
        hu.Systematic.from_replicas("pdf", MATRIX * factors, constrain=constrain),
        hu.Systematic("lumi", scale=0.03, constrain=constrain),
        samples=4000,
    )
    theta = result.nuisance_samples
    assert theta["lumi"].shape == (4000,) and theta["pdf"].shape == (4000, 5)
    # The product of the factors on the signal and the truth has only a statistical error.
    log_factors = 0.03 * theta["lumi"] + theta["pdf"] @ (factors - factors.mean()).ravel() / 2
    folded = result.samples * np.exp(log_factors)[:, None]
    assert_allclose(folded.std(0), unfold("invert").errors, rtol=0.1)
    hu.save(result.normalized(), tmp_path / "result.root")
    assert_allclose(hu.load(tmp_path / "result.root").nuisance_samples["pdf"], theta["pdf"])
    assert not hasattr(unfold("profile"), "nuisance_samples")


def test_nuisance_samples_include_free_rate():
    background = {"signal": {"top": BACKGROUND}, "sideband": {"top": [100.5]}}
    responses = {"signal": RESPONSE, "sideband": None}
    unfolder = hu.Unfolder(responses, "fbu", background=background, free_rates=["top"])
    result = unfolder.unfold({"signal": DATA, "sideband": [150]})
    rates = result.nuisance_samples["top"]
    assert_allclose([rates.mean(), rates.std(ddof=1)], result.rates["top"])


@pytest.mark.parametrize("method", ["ibu", "profile"])
def test_pruning_removes_only_small_systematics(method):
    # The statistical errors are 0.6% and 0.7%.
    factors = 1.03 + 1e-4 * np.random.default_rng(0).normal(size=(20, 1, 1))
    retained = [hu.Systematic("large", scale=0.001), hu.Systematic("down", scale=(0, -0.001))]
    pruned = [
        hu.Systematic("small", scale=0.0003),
        hu.Systematic("rate", scale={"top": 0.003}),
        hu.Systematic.from_replicas("pdf", MATRIX * factors),
    ]
    result = unfold(method, *retained, *pruned, prune_threshold=0.1)
    assert result.diagnostics["pruned"] == ["small", "rate", "pdf"]
    assert_allclose(result.cov, unfold(method, *retained).cov, rtol=1e-4)
    assert "small" in unfold(method, *pruned).uncertainties


def test_pruning_keeps_effect_that_adds_up_over_measured_bins():
    response = hu.Response.from_matrix(np.full((100, 1), 0.01))
    systematics = [hu.Systematic("lumi", scale=0.005)]  # 0.05 sigma in each measured bin
    unfolder = hu.Unfolder(response, "invert", systematics=systematics, prune_threshold=0.1)
    assert unfolder.unfold(np.full(100, 100)).diagnostics["pruned"] == []


@pytest.mark.parametrize(("method", "expected"), [("ibu", []), ("profile", ["model"])])
def test_pruning_keeps_variation_of_prior(method, expected):
    counts = MATRIX * TRUTH * [1.5, 1]
    systematic = hu.Systematic("model", response=hu.Response(counts, truth=TRUTH * [1.5, 1]))
    assert unfold(method, systematic, prune_threshold=0.1).diagnostics["pruned"] == expected


@pytest.mark.parametrize("is_absolute", [True, False])
@pytest.mark.parametrize(
    "binning",
    [
        hu.Binning.of(np.arange(61)),
        hu.Binning.of([np.arange(9), np.arange(8)]),
        hu.Binning.sliced([0, 1, 2], [np.arange(31), np.arange(0, 31, 2)]),
    ],
)
def test_smoothing_reduces_noise_and_keeps_mean(binning, is_absolute):
    rng = np.random.default_rng(0)
    coordinates = binning.bounds(len(binning.axes) - 1)[0]
    expected = 1 + 0.1 * np.sin(3 * coordinates / coordinates.max())
    errors = np.linspace(0.02, 0.04, binning.size)
    noisy = rng.normal(expected, errors, (10, binning.size))
    smoothed = np.array(
        [smooth_values(row, errors**-2, binning, is_absolute=is_absolute) for row in noisy]
    )
    assert np.std(smoothed - expected) < 0.5 * np.std(noisy - expected)
    assert_allclose(smoothed @ errors**-2, noisy @ errors**-2)


@pytest.mark.parametrize("method", ["ibu", "profile"])
def test_smoothed_response_gives_shift_of_exact_variation(method):
    problem = BandedProblem(60, 30, simulation_factor=0.3, fake_fraction=0.1)
    factors = np.linspace(0.95, 1.05, 30)
    independent = replace(problem, seed=1)
    rng = np.random.default_rng(0)
    counts = rng.poisson(problem.matrix.toarray() * problem.simulated_truth * factors)
    misses = rng.poisson((1 - problem.matrix.sum(0) * factors) * problem.simulated_truth)
    varied = hu.Response(counts, misses=misses, fakes=independent.build_response().simulation.fakes)
    systematics = [
        hu.Systematic("noisy", response=varied),
        hu.Systematic("smooth", response=varied, smooth=True),
    ]
    result = hu.Unfolder(problem.build_response(), method, systematics=systematics).unfold(
        problem.draw_data()
    )
    noisy, smooth = (
        compute_signed_shifts(result, name)[0] / result.values - (1 / factors - 1) * 0.8 / 0.88
        for name in ("noisy", "smooth")
    )
    assert np.std(smooth) < 0.4 * np.std(noisy)
    assert result.diagnostics.get("unfitted", ["noisy", "smooth"]) == ["noisy", "smooth"]


def test_smoothed_histograms_keep_significant_peak():
    rng, means = np.random.default_rng(0), np.full(40, 10_000)
    nominal, varied, data, varied_data = rng.poisson([means, means, 9 * means, 9 * means])
    peaked = varied + 5000 * (np.arange(40) == 20)
    systematics = [
        hu.Systematic("noise", background=varied, smooth=True),
        hu.Systematic("peak", background=peaked, smooth=True),
        hu.Systematic("data noise", data=varied_data, smooth=True),
    ]
    response = hu.Response.from_matrix(np.eye(40))
    unfolder = hu.Unfolder(response, "invert", background=nominal, systematics=systematics)
    result = unfolder.unfold(data)
    noise, peak, data_noise = (compute_signed_shifts(result, item.name)[0] for item in systematics)
    assert max(noise.std(), data_noise.std() / 3) < 0.5 * np.std(varied - nominal)
    assert_allclose(peak[20], -5000, rtol=0.15)


def test_smoothing_keeps_variation_without_noise():
    problem = BandedProblem(40, 20, 1)  # a rapidly oscillating efficiency of the nominal events
    results = [
        hu.Unfolder(
            problem.build_response(), "ibu", systematics=problem.generate_systematics(smooth=smooth)
        ).unfold(problem.draw_data())
        for smooth in (False, True)
    ]
    assert_allclose(results[1].errors, results[0].errors, rtol=0.05)


@pytest.mark.parametrize("scale", [(0.06, -0.02), (0.1, 0.0)])
def test_profile_shifts_follow_asymmetric_normalization(scale):
    response = hu.Response.from_matrix(np.eye(2), truth=[1e6, 1e6])
    unfolder = hu.Unfolder(response, "profile", systematics=[hu.Systematic("norm", scale=scale)])

    result = unfolder.unfold([1e6, 1e6])

    shifts = np.array([result.shifts["norm"][0], result.down_shifts["norm"][0]])
    # The fit is linearized in the logarithm of the factor.
    np.testing.assert_allclose(shifts / 1e6, -np.log1p(scale), atol=0.001)


def test_smoothing_warns_if_it_removes_a_variation_of_the_nominal_events():
    rng, edges = np.random.default_rng(0), np.linspace(0, 1, 21)
    truth = rng.uniform(0, 1, 20_000)
    measured = rng.normal(truth, 0.02)
    nominal, varied = (
        hu.Response.empty(edges, edges).fill(values, truth)
        for values in (measured, rng.normal(measured, 0.01))
    )
    systematics = [hu.Systematic("smearing", response=varied, smooth=True)]

    with pytest.warns(hu.UnfoldingWarning, match="Smoothing leaves only .* 'smearing'"):
        hu.Unfolder(nominal, "ibu", systematics=systematics).unfold(nominal.measured)
