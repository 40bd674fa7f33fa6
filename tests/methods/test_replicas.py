"""The propagation of bootstrap replicas through the methods."""

import numpy as np
import pytest

import hepunfold as hu
from hepunfold.methods import METHODS
from hepunfold.result import get_estimate

EDGES = np.linspace(0, 1, 5)
FINE_EDGES = np.linspace(0, 1, 9)


def draw_events(event_count, rng):
    """Return measured and true values of two correlated observables, [observable, event]."""
    truth = np.clip(rng.beta(2, 3, event_count) + rng.normal(0, 0.05, (2, event_count)), 0, 0.999)
    measured = truth + rng.normal(0, 0.05, truth.shape)
    measured[:, rng.random(event_count) < 0.2] = np.nan
    return measured, truth


def fill_data(values, edges=FINE_EDGES, replicas=200):
    return hu.Spectrum(edges, replicas=replicas).fill(values, event=np.arange(len(values)))


@pytest.fixture(scope="module")
def response():
    measured, truth = draw_events(100_000, np.random.default_rng(0))
    truth[0, :5000] = np.nan  # fakes
    return hu.Response.empty(EDGES, EDGES).fill(measured[0], truth[0])


@pytest.fixture(scope="module")
def data():
    return fill_data(draw_events(20_000, np.random.default_rng(1))[0][0])


def get_deviations(result):
    """Return the first-order change of the result in each of the 200 replicas."""
    rows = get_estimate(result).replicas.deviations
    return rows.reshape(16, 200, -1).sum(0) / 4


# npu shares this step with fbu. The source "data" of gp also has the covariance of its prior.
@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"npu", "gp"}))
def test_replicas_have_the_covariance_of_the_data(response, data, method):
    result = hu.Unfolder(response, method).unfold(data)
    rows = get_estimate(result).replicas.deviations
    cov = result.uncertainties["data"]
    scale = np.sqrt(np.outer(cov.diagonal(), cov.diagonal()))
    np.testing.assert_allclose(rows.T @ rows / len(rows) / scale, cov / scale, atol=0.1)


@pytest.mark.parametrize("method", ["ibu", "profile"])
def test_replicas_follow_separate_unfoldings_with_a_free_rate(response, data, method):
    control = hu.Spectrum([0, 1], replicas=200).fill(np.full(500, 0.5), event=-1 - np.arange(500))
    background = {
        "signal": {"top": np.array([900, 900, 900, 50])},
        "control": {"top": np.histogram(np.full(500, 0.5), [0, 1])},
    }
    unfolder = hu.Unfolder(
        {"signal": response, "control": None},
        method,
        background=background,
        free_rates="top",
        shape_correction=False,
    )
    result = unfolder.unfold({"signal": data, "control": control})
    counts = {"signal": data.replicas[:6].reshape(6, 4, 2).sum(2), "control": control.replicas[:6]}
    pulls = (unfolder.unfold_many(counts).values - result.values) / result.errors
    np.testing.assert_allclose(get_deviations(result)[:6] / result.errors, pulls, atol=0.05)


def test_replicas_cover_a_channel_and_a_covariance_without_replicas(response, data):
    unfolder = hu.Unfolder({"a": response, "b": response}, "invert")
    counts = np.random.default_rng(3).poisson(data.values.reshape(4, 2).sum(1))
    for cov in (None, {"a": data.cov + 1e-4 * np.outer(data.values, data.values)}):
        dataset = unfolder.read({"a": data, "b": counts}, cov)
        rows = dataset.replicas.deviations / np.sqrt(dataset.variances)
        cov = np.diag(dataset.variances) if cov is None else dataset.cov
        correlation = cov / np.sqrt(np.outer(dataset.variances, dataset.variances))
        np.testing.assert_allclose(rows.T @ rows / len(rows), correlation, atol=0.1)
    with pytest.raises(hu.InputError, match="Fill them with the same replicas"):
        unfolder.read({"a": data, "b": fill_data(np.linspace(0, 0.99, 20_000), replicas=10)})


@pytest.mark.parametrize("method", ["ibu", "profile", "fbu"])
def test_ratio_of_a_subset_to_all_events_has_binomial_errors(method):
    rng = np.random.default_rng(4)
    values = rng.random(10_000)
    subset = fill_data(np.where(rng.random(values.size) < 0.9, values, np.nan), EDGES)
    total = fill_data(values, EDGES)
    unfolder = hu.Unfolder(hu.Response.empty(EDGES, EDGES).fill(values, values), method)
    ratio = unfolder.unfold(subset) / unfolder.unfold(total)
    fraction = subset.values / total.values
    expected_errors = np.sqrt(fraction * (1 - fraction) / total.values)
    np.testing.assert_allclose(ratio.uncertainties["data"].diagonal() ** 0.5, expected_errors, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ibu", pytest.param("profile", marks=pytest.mark.exhaustive)])
def test_difference_of_two_observables_has_pulls_of_unit_width(method):
    rng = np.random.default_rng(2)
    unfolders = [
        hu.Unfolder(
            hu.Response.empty(EDGES, EDGES).fill(measured, truth),
            method,
            response_errors=None,
            shape_correction=False,
        )
        for measured, truth in zip(*draw_events(200_000, rng), strict=True)
    ]
    values, errors, independent_errors = [], [], []
    for _ in range(200):
        measured, _ = draw_events(rng.poisson(3000), rng)
        first, second = (
            unfolder.unfold(fill_data(column, EDGES, replicas=50))
            for unfolder, column in zip(unfolders, measured, strict=True)
        )
        difference = first - second
        values.append(difference.values)
        errors.append(difference.uncertainties["data"].diagonal() ** 0.5)
        independent_errors.append(np.hypot(first.errors, second.errors))
    residuals = values - np.mean(values, axis=0)
    assert np.std(residuals / errors) == pytest.approx(1, abs=0.1)
    assert np.std(residuals / independent_errors) < 0.8
