"""The properties that all classical methods share."""

from dataclasses import dataclass

import numpy as np
import pytest

import hepunfold as hu
from hepunfold.methods.classical import Classical
from tests.cases.classical import (
    CLASSICAL_METHODS,
    FAKE_MODELS,
    TRIDIAGONAL_MATRIX,
    TRIDIAGONAL_TRUTH,
    assert_covariances_close,
    build_histogram,
    build_response,
    build_tridiagonal_response,
    compute_truth_weights,
    draw_cells,
    draw_data,
)


@pytest.mark.parametrize("method", CLASSICAL_METHODS)
@pytest.mark.parametrize(("data_scale", "simulation_scale"), [(1e-38, 1e12), (1e12, 1e-38)])
def test_result_scales_with_data_only(method, data_scale, simulation_scale):
    cells = draw_cells()
    response, data = build_response(cells), draw_data(cells)
    if method != "bin_by_bin":  # whose error would be 0 in this bin
        data[-1] = 0  # the weight of an empty bin must also scale
    expected = hu.Unfolder(response, method).unfold(data)

    scaled_data = build_histogram(data * data_scale, data * data_scale**2)
    actual = hu.Unfolder(response * simulation_scale, method).unfold(scaled_data)

    assert np.abs((actual.values / data_scale - expected.values) / expected.errors).max() < 1e-4
    assert_covariances_close(actual.cov / data_scale**2, expected.cov, 1e-4)


@pytest.mark.parametrize(
    ("method", "measured_bin_count", "options"),
    [
        *((method, 6, {}) for method in CLASSICAL_METHODS),
        ("invert", 9, {}),
        ("ibu", 6, {"smoothing": True, "fake_model": "bin"}),
        ("ibu", 6, {"stop": "change"}),
        ("svd", 9, {"k": 3, "fake_model": "bin"}),
        ("tikhonov", 9, {"tau": 0.01, "area": True}),
        ("gp", 9, {"amplitude": 3000, "length": 0.5}),
    ],
)
def test_unfold_many_matches_unfold(method, measured_bin_count, options):
    cells = draw_cells(measured_bin_count)
    unfolder = hu.Unfolder(build_response(cells), method, **options)
    datasets = np.array([draw_data(cells, seed) for seed in range(3)])

    batch = unfolder.unfold_many(datasets)

    results = [unfolder.unfold(data) for data in datasets]
    np.testing.assert_allclose(batch.values, [result.values for result in results], rtol=1e-8)
    np.testing.assert_allclose(batch.errors, [result.errors for result in results], rtol=1e-8)


@pytest.mark.parametrize("fake_model", FAKE_MODELS)
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("ibu", {}),
        ("ibu", {"iterations": 1, "response_errors": "cells"}),
        ("ibu", {"iterations": 30, "prior": "flat"}),
        ("invert", {}),
        ("invert", {"weighted": False}),
        ("bin_by_bin", {}),
        ("svd", {"k": 3}),
        ("tikhonov", {"tau": 0.01, "area": True}),
        ("tikhonov", {"tau": 0.01, "bias": "zero", "response_errors": None}),
    ],
)
def test_vectorized_errors_match_unfold_with_all_sources(method, options, fake_model):
    cells = draw_cells(12)
    unfolder = hu.Unfolder(
        build_response(cells),
        method,
        background=build_histogram(np.full(12, 20.0), np.full(12, 9.0)),
        systematics=[hu.Systematic("model", response=build_response(draw_cells(12, seed=3)))],
        fake_model=fake_model,
        **options,
    )
    datasets = np.array([draw_data(cells, seed) * (1 + seed) for seed in range(6)])
    expected = [unfolder.unfold(data).errors for data in datasets]
    np.testing.assert_allclose(unfolder.unfold_many(datasets).errors, expected, rtol=1e-7)


@pytest.mark.parametrize("fake_model", FAKE_MODELS)
@pytest.mark.parametrize("method", CLASSICAL_METHODS)
def test_simulation_unfolds_to_its_truth(method, fake_model):
    response = build_response(draw_cells(6 if method == "ids" else 12))

    result = hu.Unfolder(response, method, fake_model=fake_model).unfold(response.measured)

    expected = response.simulation.truth
    if method == "gp":  # its prior has mean zero
        expected = result.smearing @ expected
    assert np.all(np.abs(result.values - expected) < 1e-6 * result.errors)
    assert method in ("invert", "bin_by_bin") or result.diagnostics["chosen_by"]


@pytest.mark.parametrize("method", CLASSICAL_METHODS)
def test_empty_truth_bin_is_zero_and_unconstrained_bin_is_nan(method):
    cells = draw_cells(8, 8)
    cells[:, 0] = 0  # no simulated entries
    cells[:-1, 7] = 0  # only misses

    result = hu.Unfolder(build_response(cells), method).unfold(draw_data(cells))

    assert result.values[0] == 0 and result.diagnostics["unsimulated"] == [0]
    assert np.isnan(result.values[7]) and result.diagnostics["unconstrained"] == [7]
    expected = cells[:, :-1].sum(0) * compute_truth_weights(8)
    np.testing.assert_allclose(result.values[1:7], expected[1:7], rtol=0.15)


@pytest.mark.parametrize("method", CLASSICAL_METHODS)
def test_data_bin_with_zero_variance_is_reported(method):
    unfolder, data = hu.Unfolder(build_tridiagonal_response(), method), [30, 20, 4, 0]
    assert unfolder.unfold(data).diagnostics["empty"] == []
    result = unfolder.unfold(data, cov=np.diag(data))
    assert result.diagnostics["empty"] == [3]
    assert "too small" in str(result)


@pytest.mark.parametrize("method", CLASSICAL_METHODS)
def test_swapping_axes_transposes_result(method):
    x_counts, y_counts = draw_cells(4, 4)[:-1, :-1], draw_cells(3, 3)[:-1, :-1]
    counts = np.rint(np.einsum("ac,bd->abcd", x_counts, y_counts) / 1e3)
    data = np.random.default_rng(0).poisson(counts @ [0.5, 0.6, 0.8] @ np.ones(4))
    expected = hu.Unfolder(hu.Response(counts), method).unfold(data)

    transposed = hu.Unfolder(hu.Response(counts.transpose(1, 0, 3, 2)), method).unfold(data.T)

    np.testing.assert_allclose(transposed.values.T, expected.values, rtol=1e-5)
    np.testing.assert_allclose(transposed.errors.T, expected.errors, rtol=1e-5)


@pytest.mark.parametrize("method", CLASSICAL_METHODS)
@pytest.mark.parametrize("bin_count", [1, 2])
def test_rank_one_response_recovers_total(method, bin_count):
    counts = np.full((bin_count, bin_count), 5000 // bin_count)
    response = hu.Response(counts, truth=np.full(bin_count, 10_000))  # the efficiency is 1/2
    options = {"weighted": False} if method == "invert" else {}

    result = hu.Unfolder(response, method, **options).unfold(np.full(bin_count, 4000 // bin_count))

    assert result.values.sum() == pytest.approx(8000, rel=1e-3)
    assert np.sqrt(result.uncertainties["data"].sum()) == pytest.approx(2 * 4000**0.5, rel=1e-3)


@pytest.mark.parametrize("method", CLASSICAL_METHODS)
def test_multinomial_covariance_does_not_inflate_errors(method):
    data = TRIDIAGONAL_MATRIX @ TRIDIAGONAL_TRUTH
    unfolder = hu.Unfolder(build_tridiagonal_response(), method, response_errors=None)

    result = unfolder.unfold(data, cov=np.diag(data) - np.outer(data, data) / data.sum())

    assert np.all(np.abs(result.values - TRIDIAGONAL_TRUTH) < result.errors)
    assert np.all(result.errors < 1.05 * unfolder.unfold(data).errors)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("ibu", {"iterations": 0}, "iterations"),
        ("ibu", {"prior": "wide"}, "flat"),
        ("ibu", {"prior": -np.ones(6)}, "negative"),
        ("ibu", {"prior": np.zeros(6)}, "positive"),
        ("ibu", {"tolerance": 0.1}, "stopping rule"),
        ("ibu", {"errors": "bootstrap"}, "toys"),
        ("ibu", {"executor": 4}, "executor"),
        ("svd", {"k": 7}, "from 1 to 6"),
        ("tikhonov", {"tau": -1}, "tau"),
        ("tikhonov", {"penalty": {"eta": "size"}}, "axis"),
        ("tikhonov", {"penalty": {}}, "no axis"),
        ("gp", {"length": 0}, "length"),
        ("wiener_svd", {"prior": "flat"}, "nonzero truth spectrum"),
        ("wiener_svd", {"bias": np.ones(6)}, "spectrum as prior"),
        ("ibu", {"bias_uncertainty": "all"}, "bias_uncertainty"),
        ("ids", {}, "truth bins"),
        ("bin_by_bin", {}, "truth bins"),
    ],
)
def test_invalid_option_or_binning_raises_input_error(method, options, message):
    cells = draw_cells(7, 6)
    with pytest.raises(hu.InputError, match=message):
        hu.Unfolder(build_response(cells), method, **options).unfold(draw_data(cells))


def test_subclass_with_only_solve_inherits_error_propagation():
    @dataclass(kw_only=True, eq=False)
    class Landweber(Classical):
        steps: int = 10

        def solve(self, system):
            x = 0 * system.spectrum
            for _ in range(self.steps):
                x = x + system.back(system.data - system.fold(x))
            return x

    cells = draw_cells(3, 3)
    inversion = hu.Unfolder(build_response(cells), "invert", bias_uncertainty=False)
    dataset = inversion.read(draw_data(cells))

    estimate = Landweber(
        problem=inversion.problem, seed=0, steps=120, bias_uncertainty=False
    ).unfold(dataset)

    # The Landweber iteration converges to the inverse.
    assert_covariances_close(estimate.cov, inversion.unfold(dataset).cov, 1e-6)
