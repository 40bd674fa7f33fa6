"""First-order errors against finite differences, and against repeated experiments."""

import numpy as np
import pytest

import hepunfold as hu
from hepunfold.problem import Dataset
from tests.cases.classical import (
    FAKE_MODELS,
    assert_covariances_close,
    build_response,
    draw_cells,
    draw_data,
)

GP_OPTIONS = {"amplitude": 3000.0, "length": 0.5}
# The method, the measured and truth bin counts, and the options.
CASES = [
    ("ibu", (6, 6), {}),
    ("ibu", (8, 5), {"iterations": 40}),
    ("ibu", (7, 7), {"smoothing": True, "prior": "flat"}),
    ("invert", (7, 6), {}),
    ("invert", (6, 6), {"weighted": False}),
    ("invert", (9, 5), {}),
    ("invert", (9, 5), {"weighted": False}),
    ("invert", (4, 6), {"weighted": False}),
    ("bin_by_bin", (10, 5), {}),
    ("svd", (9, 6), {"k": 3}),
    ("svd", (5, 6), {"k": 3}),
    ("tikhonov", (9, 6), {"tau": 0.03, "area": True}),
    ("tikhonov", (6, 6), {"tau": 0.01, "penalty": "size", "bias": np.full(6, 900.0)}),
    ("ids", (6, 6), {"iterations": 2, "lambda_s": 0.0}),
    ("gp", (9, 6), GP_OPTIONS),
    ("gp", (6, 6), GP_OPTIONS | {"relative": False}),
    ("gp", (9, 6), GP_OPTIONS | {"weighted": False}),
]
STEP_SIGMAS = 1e-3


def build_fixed_dataset(values, variances):
    """Return data with a covariance, whose errors are propagated at the observed values."""
    return Dataset(values, variances, np.diag(variances))


def propagate_by_finite_differences(function, counts):
    """Return the covariance of `function` for Poisson `counts`, by central differences."""
    shifts = []
    for index in zip(*np.nonzero(counts), strict=True):
        step = np.zeros_like(counts)
        step[index] = STEP_SIGMAS * np.sqrt(counts[index])
        shifts.append((function(counts + step) - function(counts - step)) / (2 * STEP_SIGMAS))
    return np.transpose(shifts) @ shifts


@pytest.mark.parametrize("fake_model", FAKE_MODELS)
@pytest.mark.parametrize(("method", "bin_counts", "options"), CASES)
def test_response_covariance_matches_finite_differences(method, bin_counts, options, fake_model):
    cells = draw_cells(*bin_counts)
    data, response = draw_data(cells), build_response(cells)
    unfolder = hu.Unfolder(response, method, fake_model=fake_model, **options)

    def unfold_with_cells(varied_cells):
        simulation = build_response(varied_cells).simulation
        problem = unfolder.problem.replace_simulations([simulation])
        # The propagation holds the weights of the corrected data constant.
        error_scale = response.acceptance / simulation.acceptance if fake_model == "share" else 1
        estimator = unfolder.replace(problem=problem, errors=None).estimator
        return estimator.unfold(build_fixed_dataset(data, data * error_scale**2)).values

    expected = propagate_by_finite_differences(unfold_with_cells, cells)
    # With fitted fakes, the propagation neglects the scaling of a prior to the simulated total.
    tolerance = 0.01 if "prior" in options and fake_model == "bin" else 1e-5
    actual = unfolder.unfold(data, cov=np.diag(data)).uncertainties["response"]
    assert_covariances_close(actual, expected, tolerance)


@pytest.mark.parametrize("fake_model", FAKE_MODELS)
@pytest.mark.parametrize(("method", "bin_counts", "options"), CASES)
def test_data_covariance_matches_finite_differences(method, bin_counts, options, fake_model):
    cells = draw_cells(*bin_counts)
    data = draw_data(cells)
    unfolder = hu.Unfolder(build_response(cells), method, fake_model=fake_model, **options)
    estimator = unfolder.replace(errors=None).estimator

    actual = unfolder.unfold(data, cov=np.diag(data)).uncertainties["data"]

    expected = propagate_by_finite_differences(
        lambda varied_data: estimator.unfold(build_fixed_dataset(varied_data, data)).values, data
    )
    if method == "gp":  # the posterior covariance exceeds the covariance of the posterior mean
        assert np.linalg.eigvalsh(actual - expected).min() > -1e-5
    else:
        assert_covariances_close(actual, expected, 1e-5)


@pytest.mark.parametrize("fake_model", FAKE_MODELS)
def test_response_covariance_matches_finite_differences_with_channels(fake_model):
    electron_cells, muon_cells = draw_cells(7, 5), 0.4 * draw_cells(6, 5, fake_ratio=0.3, seed=5)
    data = {"e": draw_data(electron_cells), "mu": 2.5 * draw_data(muon_cells)}
    stacked_cells = np.vstack([electron_cells, muon_cells])

    def unfold_channels(cells, **options):
        responses = map(build_response, np.split(cells, [len(electron_cells)]))
        response_by_channel = dict(zip(data, responses, strict=True))
        unfolder = hu.Unfolder(response_by_channel, "ibu", fake_model=fake_model, **options)
        return unfolder.unfold(data, cov={name: np.diag(counts) for name, counts in data.items()})

    actual = unfold_channels(stacked_cells).uncertainties["response"]

    expected = propagate_by_finite_differences(
        lambda cells: unfold_channels(cells, errors=None).values, stacked_cells
    )
    assert_covariances_close(actual, expected, 0.02 if fake_model == "bin" else 1e-5)


@pytest.mark.parametrize("method", ["ibu", "invert", "bin_by_bin"])
def test_response_covariance_is_zero_for_identity_response(method):
    response = build_response(np.diag([50.0, 20, 7, 0]))
    result = hu.Unfolder(response, method).unfold([30, 25, 9])
    assert not result.uncertainties["response"].any()
    np.testing.assert_allclose(result.cov, np.diag([30, 25, 9]), atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ibu", "invert", "bin_by_bin", "svd", "tikhonov", "wiener_svd"])
def test_errors_match_standard_deviation_of_repeated_experiments(method):
    # These options fix the regularization, which the data would otherwise select.
    options = {"svd": {"k": 4}, "tikhonov": {"tau": 0.01}, "wiener_svd": {"bias": "zero"}}.get(
        method, {}
    )
    options["bias_uncertainty"] = False
    expected_cells, rng = draw_cells(), np.random.default_rng(7)
    expected_data = 3 * draw_data(expected_cells)
    result = hu.Unfolder(build_response(expected_cells), method, **options).unfold(expected_data)

    toy_values = []
    for _ in range(2000):
        response = build_response(rng.poisson(expected_cells).astype(float))
        unfolder = hu.Unfolder(response, method, errors=None, **options)
        toy_values.append(unfolder.unfold(rng.poisson(expected_data)).values)

    np.testing.assert_allclose(np.std(toy_values, 0), result.errors, rtol=0.07)
