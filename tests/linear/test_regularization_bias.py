"""The source "regularization", on toys whose truth differs from the simulation."""

import pickle
from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cases.toy_problems import (
    MIN_COVERAGE,
    assert_not_inflated,
    build_excess_problem,
    build_matrix,
    compute_rms,
    compute_unbiased_errors,
)

MATRIX, SIMULATED, TRUTH = build_excess_problem()
RESPONSE = hu.Response.from_matrix(MATRIX, truth=SIMULATED)
DATA = np.rint(MATRIX @ TRUTH)
POSITIONS = np.linspace(-1, 1, 10)


def unfold_toys(rng, unfolder, expected, toy_count):
    """Return the values and the errors of Poisson toys, as [toy, flat bin]."""
    batch = unfolder.unfold_many(rng.poisson(expected, (toy_count, expected.size)))
    return batch.values.reshape(toy_count, -1), batch.errors.reshape(toy_count, -1)


def assert_covered(values, errors, matrix, truth):
    assert np.mean(np.abs(values - truth) <= errors) >= MIN_COVERAGE
    deviations = compute_rms(values - truth, axis=0)
    assert_not_inflated(errors, np.maximum(deviations, compute_unbiased_errors(matrix, truth)))


@pytest.mark.parametrize(
    "method",
    [
        "ibu",
        "bin_by_bin",
        *(
            pytest.param(method, marks=pytest.mark.slow)
            for method in ("svd", "tikhonov", "gp", "wiener_svd", "ids")
        ),
    ],
)
def test_regularization_coverage(rng, method):
    """The total error covers a truth that has a 30% excess over the simulation in one bin."""
    values, errors = unfold_toys(rng, hu.Unfolder(RESPONSE, method), MATRIX @ TRUTH, 100)
    assert_covered(values, errors, MATRIX, TRUTH)


@pytest.mark.parametrize("event_count", [1, 100, 1e4, 1e6])
@pytest.mark.parametrize("resolution", [0.3, 0.8, 1.5])
def test_ibu_covers_other_shapes_and_keeps_errors_of_simulated_one(rng, resolution, event_count):
    matrix, simulated = build_matrix(10, 10, resolution), event_count * np.exp(-POSITIONS) / 0.8
    unfolder = hu.Unfolder(hu.Response.from_matrix(matrix, truth=simulated), "ibu")
    is_covered = []
    for ratios in (1 + 0.3 * POSITIONS, 1 + 0.2 * np.sin(4 * POSITIONS), TRUTH / SIMULATED):
        values, errors = unfold_toys(rng, unfolder, matrix @ (simulated * ratios), 50)
        is_covered.append(np.abs(values - simulated * ratios) <= errors)
    assert np.mean(is_covered) >= 0.62

    datasets = rng.poisson(matrix @ simulated, (50, 10))
    statistical_errors = unfolder.replace(bias_uncertainty=False).unfold_many(datasets).errors
    assert (unfolder.unfold_many(datasets).errors / statistical_errors).mean(0).max() <= 1.25


def test_error_covers_steep_truth_without_simulated_spectrum(rng):
    unfolder = hu.Unfolder(hu.Response.from_matrix(MATRIX), "ibu")
    assert_covered(*unfold_toys(rng, unfolder, MATRIX @ TRUTH, 100), MATRIX, TRUTH)


@pytest.mark.parametrize("shape", [(300,), (8, 8), (18, 18)])
def test_error_covers_narrow_peak_among_many_bins(rng, shape):
    matrix = np.ones((1, 1))
    for size in shape:
        matrix = np.kron(matrix, build_matrix(size, size, 0.6))
    indices = np.indices(shape).reshape(len(shape), -1)
    simulated = 2e5 * np.exp(-2 * indices.sum(0) / sum(shape))
    truth = simulated * (1 + 0.3 * np.exp(-((indices - 5) ** 2).sum(0) / 1.5))
    response = hu.Response.from_matrix(matrix.reshape(shape * 2), truth=simulated.reshape(shape))

    values, errors = unfold_toys(rng, hu.Unfolder(response, "ibu"), matrix @ truth, 8)

    assert_covered(values, errors, matrix, truth)
    peak_index = np.argmax(truth / simulated)
    assert np.mean(np.abs(values - truth)[:, peak_index] / errors[:, peak_index]) < 1.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "peak_indices"), [((400,), range(10, 400, 15)), ((16, 16), [100]), ((6, 6, 6), [])]
)
def test_narrow_peaks_of_flattened_binning_inflate_no_other_errors(rng, shape, peak_indices):
    matrix = reduce(np.kron, [build_matrix(size, size, 0.6) for size in shape])
    positions = np.indices(shape).sum(0).ravel() / sum(shape)
    simulated = 1e5 * np.exp(-2 * positions)
    truth, peak_indices = simulated * (1 + 0.2 * positions), list(peak_indices)
    truth[peak_indices] *= np.geomspace(3, 1.05, len(peak_indices))
    unfolder = hu.Unfolder(hu.Response.from_matrix(matrix, truth=simulated), "ibu")

    values, errors = unfold_toys(rng, unfolder, matrix @ truth, 3)

    assert np.abs(((values - truth) / errors).mean(0)).max() < 2.5
    statistical_errors = unfolder.replace(bias_uncertainty=False).unfold(matrix @ truth).errors
    assert_not_inflated(errors, np.maximum(compute_rms(values - truth, 0), statistical_errors))


def test_penalized_profile_covers_truth_with_errors_and_intervals(rng):
    unfolder = hu.Unfolder(RESPONSE, "profile", tau=1e-4)
    datasets = rng.poisson(MATRIX @ TRUTH, (12, 10))
    batch, result = unfolder.unfold_many(datasets), unfolder.unfold(datasets[0])

    assert_covered(batch.values, batch.errors, MATRIX, TRUTH)
    assert_allclose(batch.errors[0], result.errors)
    lower, upper = result.interval()
    assert_allclose((upper - lower) / 2, result.errors, rtol=0.02)
    statistical_errors = unfolder.replace(bias_uncertainty=False).unfold(datasets[0]).errors
    assert np.max(np.abs(result.values - TRUTH) / statistical_errors) > 5


@pytest.mark.parametrize(
    ("method", "options", "has_source"),
    [
        ("invert", {}, False),
        ("profile", {}, False),
        ("ibu", {"bias_uncertainty": False}, False),
        ("ibu", {"roounfold_bins": True}, False),
        ("ibu", {"roounfold_bins": True, "bias_uncertainty": True}, True),
        ("ibu", {"errors": "toys", "toys": 20}, True),
        ("profile", {"tau": 1e-4, "roounfold_bins": True}, False),
    ],
)
def test_options_select_source(method, options, has_source):
    result = hu.Unfolder(RESPONSE, method, **options).unfold(DATA)
    assert ("regularization" in result.uncertainties) == has_source


def test_source_vanishes_without_penalty():
    result = hu.Unfolder(RESPONSE, "tikhonov", tau=0).unfold(DATA)
    assert_allclose(result.uncertainties["regularization"], 0, atol=1e-12)


def test_source_covers_null_space_of_singular_response():
    response = hu.Response.from_matrix(np.full((2, 2), 0.5), truth=[900, 100])
    result = hu.Unfolder(response, "invert", weighted=False).unfold([500, 500])
    assert np.all(np.abs(result.values - [900, 100]) < result.errors)


def test_source_survives_pickling_saving_and_transforms(tmp_path):
    result = hu.Unfolder(RESPONSE, "ibu").unfold(DATA)
    unpickled = pickle.loads(pickle.dumps(result))  # before the source is computed
    hu.save(result, tmp_path / "result.root")
    cov = result.uncertainties["regularization"]
    for copy in (unpickled, hu.load(tmp_path / "result.root"), result.history[-1]):
        assert_allclose(copy.uncertainties["regularization"], cov)
    merged_cov = result.rebin(2).uncertainties["regularization"]
    assert_allclose(merged_cov, cov.reshape(5, 2, 5, 2).sum((1, 3)))
    first_step = hu.Unfolder(RESPONSE, "ibu", iterations=1).unfold(DATA)
    assert_allclose(result.history[0].cov, first_step.cov)


def test_smeared_chi2_omits_source(rng):
    unfolder = hu.Unfolder(RESPONSE, "tikhonov", tau=0.003)
    data = rng.poisson(MATRIX @ TRUTH)
    # The smearing is invertible, so the chi-square equals that of the measured bins.
    expected = ((data - MATRIX @ TRUTH) ** 2 / data).sum()
    assert unfolder.unfold(data).chi2(TRUTH, smear=True) == pytest.approx(expected, rel=1e-4)


def test_systematic_cannot_have_name_of_source():
    with pytest.raises(hu.InputError, match="regularization"):
        hu.Systematic("regularization", scale=0.1)
