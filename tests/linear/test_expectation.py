"""The variances of the classical methods, which are those of the expected data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cases.classical import FAKE_MODELS, build_histogram
from tests.cases.toy_problems import (
    assert_not_inflated,
    build_matrix,
    compute_rms,
    compute_unbiased_errors,
)

FALLING_TRUTH = 27 * np.exp(-np.arange(10) / 3)
SQUARE_MATRIX, TALL_MATRIX = build_matrix(10, 10, 0.45), build_matrix(10, 100, 0.45)
FLAT_TRUTH = np.full(10, 250.0)


def build_unfolder(matrix, truth, method, **options):
    return hu.Unfolder(hu.Response.from_matrix(matrix, truth=truth), method, **options)


@pytest.mark.parametrize("method", ["ibu", "invert"])
def test_low_count_outliers(rng, method):
    """Pulls beyond 3 are rare with 27 to 1.3 expected events per bin."""
    unfolder = build_unfolder(SQUARE_MATRIX, FALLING_TRUTH, method)
    batch = unfolder.unfold_many(rng.poisson(SQUARE_MATRIX @ FALLING_TRUTH, (400, 10)))
    assert np.mean(~(np.abs(batch.values - FALLING_TRUTH) <= 3 * batch.errors)) <= 0.02
    assert_not_inflated(batch.errors, compute_unbiased_errors(SQUARE_MATRIX, FALLING_TRUTH))


@pytest.mark.parametrize(
    "method",
    ["invert", "tikhonov", "svd", pytest.param("gp", marks=pytest.mark.slow), "wiener_svd"],
)
def test_least_squares_total(rng, method):
    """The total is unbiased with 20 entries per measured bin."""
    unfolder = build_unfolder(TALL_MATRIX, FLAT_TRUTH, method)
    values = unfolder.unfold_many(rng.poisson(TALL_MATRIX @ FLAT_TRUTH, (60, 100))).values
    assert values.mean(0).sum() == pytest.approx(FLAT_TRUTH.sum(), rel=0.015)


@pytest.mark.parametrize("method", ["svd", "tikhonov", "wiener_svd"])
@pytest.mark.parametrize("event_count", [3, 20])
def test_total_is_unbiased_at_good_resolution(rng, method, event_count):
    matrix, truth = build_matrix(30, 30, 0.4), event_count * np.geomspace(2, 0.7, 30)
    datasets = rng.poisson(matrix @ truth, (20, 30))
    totals = build_unfolder(matrix, truth, method).unfold_many(datasets).values.sum(1)
    expected_totals = datasets.sum(1) * truth.sum() / (matrix @ truth).sum()
    assert abs(np.mean(totals - expected_totals)) < 0.3 * expected_totals.std()


@pytest.mark.parametrize("mean_weights", [np.full(100, 0.5), np.geomspace(0.2, 2, 100)])
def test_total_of_weighted_events_is_unbiased(rng, mean_weights):
    counts = rng.poisson(TALL_MATRIX @ FLAT_TRUTH / mean_weights, (100, 100))
    is_event = np.arange(counts.max()) < counts[..., None]
    weights = rng.exponential(size=is_event.shape) * mean_weights[:, None] * is_event

    batch = build_unfolder(TALL_MATRIX, FLAT_TRUTH, "invert").unfold_many(
        weights.sum(-1), variances=(weights**2).sum(-1)
    )

    assert batch.values.mean(0).sum() == pytest.approx(FLAT_TRUTH.sum(), rel=0.015)
    assert compute_rms((batch.values - FLAT_TRUTH) / batch.errors) == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("fake_model", FAKE_MODELS)
def test_total_is_unbiased_with_background_and_fakes(rng, fake_model):
    fakes, background = 12 * np.exp(-np.arange(100) / 15), np.full(100, 5.5)
    response = hu.Response(
        1e4 * TALL_MATRIX * FLAT_TRUTH, truth=1e4 * FLAT_TRUTH, fakes=1e4 * fakes
    )
    unfolder = hu.Unfolder(response, "invert", background=background, fake_model=fake_model)
    datasets = rng.poisson(TALL_MATRIX @ FLAT_TRUTH + fakes + background, (300, 100))
    total = unfolder.unfold_many(datasets).values.mean(0).sum()
    assert total == pytest.approx(FLAT_TRUTH.sum(), rel=0.015)


@pytest.mark.parametrize(
    "truth",
    [3000 * np.exp(-np.arange(10)) + 3, np.where(np.arange(10) == 4, 5000.0, 5)],
    ids=["steep", "line"],
)
def test_variances_follow_data_far_from_simulation(rng, truth):
    unfolder = build_unfolder(SQUARE_MATRIX, FLAT_TRUTH, "invert")
    errors = unfolder.unfold_many(rng.poisson(SQUARE_MATRIX @ truth, (200, 10))).errors
    assert_allclose(np.median(errors, 0), compute_unbiased_errors(SQUARE_MATRIX, truth), rtol=0.2)


@pytest.mark.parametrize("method", ["ibu", "invert", "bin_by_bin"])
def test_toys_and_batches_give_empty_bins_the_same_error(method):
    unfolder = build_unfolder(SQUARE_MATRIX, FALLING_TRUTH, method)
    data = np.array([20, 17, 9, 9, 5, 3, 4, 0, 0, 0])
    errors = unfolder.unfold(data).errors
    assert errors.min() > 0.9
    assert_allclose(unfolder.unfold_many([data, 40 * data + 200]).errors[0], errors)
    assert_allclose(unfolder.replace(errors="toys").unfold(data).errors, errors, rtol=0.2)


DATA = np.array([40.0, 31, 12, 15, 9, 3, 6, 2, 4, 3])


@pytest.mark.parametrize(
    ("values", "variances", "has_cov"),
    [
        (DATA, DATA, True),
        (DATA, np.full(10, 1.5), False),
        (DATA, (0.3 * DATA) ** 2, False),
        (DATA - 4, DATA + 50, False),
        (100 * DATA, 100 * DATA + DATA**2 * 25, False),
    ],
    ids=["cov", "constant", "relative", "subtracted", "with systematic"],
)
def test_variances_of_the_user_are_kept(values, variances, has_cov):
    response = hu.Response.from_matrix(SQUARE_MATRIX, truth=FALLING_TRUTH)
    cov = np.diag(variances) if has_cov else None
    result = hu.Unfolder(response, "invert").unfold(build_histogram(values, variances), cov=cov)
    inverse = np.linalg.inv(SQUARE_MATRIX)
    assert_allclose(result.errors**2, inverse**2 @ variances)


@pytest.mark.parametrize("option", ["roounfold_bins", "tunfold_conventions"])
def test_conventions_of_peers_keep_observed_variances_and_omit_bias(option):
    options = {"tau": 0.1, "penalty": "size", "bias": "zero", option: True}
    result = build_unfolder(SQUARE_MATRIX, FALLING_TRUTH, "tikhonov", **options).unfold(DATA)
    weighted = SQUARE_MATRIX.T / DATA
    gain_matrix = np.linalg.solve(weighted @ SQUARE_MATRIX + 0.01 * np.eye(10), weighted)
    assert_allclose(result.values, gain_matrix @ DATA)
    assert_allclose(result.errors**2, gain_matrix**2 @ DATA)
