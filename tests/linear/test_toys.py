"""Toy datasets, and the covariances from toys against first-order propagation."""

import numpy as np
import pytest

import hepunfold as hu
from hepunfold.linear.toys import draw_toy_values
from hepunfold.problem import Dataset
from tests.cases.classical import (
    CLASSICAL_METHODS,
    FAKE_MODELS,
    assert_covariances_close,
    build_histogram,
    build_response,
    draw_cells,
    draw_data,
)


@pytest.mark.parametrize("correlation", [0, 0.7])
def test_toy_values_have_mean_and_covariance_of_dataset(correlation):
    values, sigma = np.array([400.0, 30, -5]), np.array([30.0, 4, 3])
    cov = np.outer(sigma, sigma) * np.where(np.eye(3), 1, correlation)
    dataset = Dataset(values, sigma**2, cov if correlation else None)

    toys = draw_toy_values(dataset, 20_000, np.random.default_rng(0))

    assert np.abs((toys.mean(0) - values) / sigma).max() < 0.035  # 5 sigma
    assert_covariances_close(np.cov(toys, rowvar=False), cov, 0.05)


@pytest.mark.parametrize("response_errors", ["full", "cells"])
@pytest.mark.parametrize("method", CLASSICAL_METHODS)
def test_toy_covariances_match_analytic(method, response_errors):
    cells = draw_cells()
    data = draw_data(cells) + 300
    background = build_histogram(np.full(6, 300.0), np.full(6, 900.0))
    unfolder = hu.Unfolder(
        build_response(cells), method, background=background, response_errors=response_errors
    )

    toy_result = unfolder.replace(errors="toys", toys=800).unfold(data)

    analytic_result = unfolder.unfold(data)
    np.testing.assert_allclose(toy_result.values, analytic_result.values, rtol=1e-12)
    assert list(toy_result.uncertainties) == list(analytic_result.uncertainties)
    for source, expected in analytic_result.uncertainties.items():
        assert_covariances_close(toy_result.uncertainties[source], expected, 0.25)  # 5 sigma


def assert_response_toys_match_analytic(unfolder, data, toy_count, tolerance):
    actual = unfolder.replace(errors="toys", toys=toy_count).unfold(data).uncertainties["response"]
    assert_covariances_close(actual, unfolder.unfold(data).uncertainties["response"], tolerance)


@pytest.mark.parametrize("response_errors", ["full", "cells"])
@pytest.mark.parametrize("fake_model", FAKE_MODELS)
@pytest.mark.parametrize(
    ("method", "options", "channels"),
    [
        ("ibu", {"prior": "flat"}, ["a", "b"]),
        ("ibu", {}, ["a"]),
        ("ids", {}, ["a"]),
        ("invert", {}, ["a", "b"]),
    ],
)
def test_response_toys_match_analytic(method, options, channels, fake_model, response_errors):
    cells_by_channel = {name: 50 * draw_cells(seed=ord(name)) for name in channels}
    responses = {name: build_response(cells) for name, cells in cells_by_channel.items()}
    data = {name: draw_data(cells) for name, cells in cells_by_channel.items()}
    unfolder = hu.Unfolder(
        responses, method, fake_model=fake_model, response_errors=response_errors, **options
    )
    assert_response_toys_match_analytic(unfolder, data, toy_count=500, tolerance=0.3)  # 5 sigma


def test_response_toys_match_analytic_with_two_point_distribution():
    # Most cells have under 1% of their truth bin's variance, so they are not drawn as Poisson.
    cells = np.random.default_rng(0).poisson(20, (151, 4)).astype(float)
    cells[:50, 0] *= 2
    cells[-50:, 2] *= 2
    unfolder = hu.Unfolder(build_response(cells), "ibu")
    assert_response_toys_match_analytic(unfolder, draw_data(cells), toy_count=2000, tolerance=0.1)
