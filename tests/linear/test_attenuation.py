"""The correction for the bias from a noisy simulation, in all methods that have it."""

import numpy as np
import pytest

import hepunfold as hu
from tests.cases.toy_problems import (
    assert_calibrated,
    build_matrix,
    build_unfolder,
    compute_rms,
    draw_response,
    stack_bins,
    stack_sums,
)

pytestmark = pytest.mark.filterwarnings("ignore::hepunfold.UnfoldingWarning")

STRENGTHS = np.array([0.4, 1.6])


def build_templates(amplitude):
    modulation = amplitude * np.cos(np.linspace(0, 2 * np.pi, 160))
    return 2500 * np.column_stack([np.ones(160), 1 + modulation])


def unfold_template_toys(rng, method, templates, toy_count):
    """Return the values, the errors and the truth, with a new simulation for each toy."""
    results = []
    for _ in range(toy_count):
        unfolder = build_unfolder(hu.Response(rng.poisson(templates)), method)
        results.append(unfolder.unfold(rng.poisson(templates @ STRENGTHS)))
    return *stack_bins(results), templates.sum(axis=0) * STRENGTHS


@pytest.mark.parametrize(
    "method",
    [
        "invert",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("profile", "fbu")),
    ],
)
def test_near_degenerate_response(rng, method):
    """The fit covers two similar templates simulated with as many events as the data."""
    values, errors, truth = unfold_template_toys(rng, method, build_templates(0.06), 100)
    mean_pull = np.mean((values - truth) / errors, axis=0)[1]
    assert abs(mean_pull) <= 0.5, f"mean pull {mean_pull:+.2f}"
    assert_calibrated(values, errors, truth)


@pytest.mark.parametrize("method", ["profile", "invert"])
def test_identical_templates_give_finite_errors_that_cover(rng, method):
    """Only noise distinguishes the templates. Without a correction, the pulls are 4 to 6."""
    values, errors, truth = unfold_template_toys(rng, method, build_templates(0), 15)
    assert compute_rms((values - truth) / errors) < 2
    assert np.all(errors < 2 * truth.sum())


@pytest.mark.slow
def test_total_is_unbiased_with_few_simulated_events_in_each_bin(rng):
    """Each of 100 measured bins has 8 simulated events."""
    truth, matrix = np.full(5, 2e4), build_matrix(5, 100, 0.4)
    results = [
        build_unfolder(draw_response(rng, matrix, truth / 100), "profile").unfold(
            rng.poisson(matrix @ truth)
        )
        for _ in range(30)
    ]
    totals, errors = stack_sums(results)
    assert abs(np.mean((totals - truth.sum()) / errors)) < 0.6


@pytest.mark.parametrize("method", ["profile", "invert"])
def test_folded_simulation_unfolds_exactly(rng, method):
    response = hu.Response(rng.poisson(build_templates(0.06)))
    truth = response.truth.values() * STRENGTHS
    result = build_unfolder(response, method).unfold(response.fold(truth))
    assert np.all(np.abs(result.values - truth) < 0.01 * result.errors)


@pytest.mark.parametrize("method", ["profile", "invert", "tikhonov"])
@pytest.mark.parametrize("resolution", [0.5, 1.5])
def test_correction_is_small_without_degenerate_templates(rng, method, resolution):
    """With ``roounfold_bins=True`` there is no correction. Resolution 1.5 is ill-conditioned."""
    simulated, matrix = 5e4 * np.exp(-np.arange(20) / 8), build_matrix(20, 40, resolution)
    data = rng.poisson(matrix @ (simulated * (1 + 0.3 * np.sin(np.arange(20) / 2))))
    options = {"tau": 1e-3, "bias_uncertainty": False} if method == "tikhonov" else {}
    unfolder = build_unfolder(draw_response(rng, matrix, simulated), method, **options)
    result, expected = unfolder.unfold(data), unfolder.replace(roounfold_bins=True).unfold(data)
    assert compute_rms((result.values - expected.values) / expected.errors) < 0.2
    assert np.median(result.errors / expected.errors) == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("method", ["profile", "invert"])
def test_unfold_many_applies_correction(rng, method):
    templates = build_templates(0.06)
    unfolder = build_unfolder(hu.Response(rng.poisson(templates)), method)
    datasets = rng.poisson(templates @ STRENGTHS, (3, len(templates)))
    values, errors = stack_bins(map(unfolder.unfold, datasets))
    batch = unfolder.unfold_many(datasets)
    assert np.abs((batch.values - values) / errors).max() < 0.5
    assert batch.errors == pytest.approx(errors, rel=0.1)


@pytest.mark.parametrize("method", ["profile", "invert"])
def test_correction_applies_to_data_with_covariance(rng, method):
    templates = build_templates(0.06)
    unfolder = build_unfolder(hu.Response(rng.poisson(templates)), method)
    data = rng.poisson(templates @ STRENGTHS)
    expected, result = unfolder.unfold(data), unfolder.unfold(data, cov=np.diag(data))
    assert np.abs((result.values - expected.values) / expected.errors).max() < 0.2
    assert result.errors == pytest.approx(expected.errors, rel=0.05)
