"""A correlated covariance must not pull the total down (Peelle's puzzle)."""

import numpy as np
import pytest

import hepunfold as hu
from tests.cases.toy_problems import assert_not_inflated, build_matrix, build_unfolder, stack_sums

pytestmark = pytest.mark.filterwarnings("ignore::hepunfold.UnfoldingWarning")

METHODS = ["profile", "fbu", "invert", "tikhonov", "svd", "gp", "wiener_svd"]
TRUTH = 5000 * np.exp(-np.arange(10) / 4)
MATRIX = build_matrix(10, 30, 0.5) * np.linspace(0.3, 1, 10)
RESPONSE = hu.Response.from_matrix(MATRIX, truth=TRUTH)
EXPECTED = MATRIX @ TRUTH
MISFIT = EXPECTED * (1 + 0.1 * np.cos(2 * np.arange(30)))


def build_covariance(counts, normalization):
    return np.diag(counts) + np.outer(normalization * counts, normalization * counts)


def assert_total(result, expected_error):
    (total,), (error,) = stack_sums([result])
    assert total == pytest.approx(TRUTH.sum(), abs=0.25 * expected_error)
    assert error == pytest.approx(expected_error, rel=0.1)


def test_correlated_covariance_total():
    """With efficiency 1 and a 20% normalisation term in `cov`, the total matches the data's."""
    matrix = 0.5 * np.eye(12) + 0.25 * (np.eye(12, k=1) + np.eye(12, k=-1))
    data = np.tile([0.05, 1.0, 1.0], 4)
    covariance = 0.05**2 * np.eye(12) + 0.2**2 * np.outer(data, data)
    unfolder = build_unfolder(hu.Response.from_matrix(matrix / matrix.sum(axis=0)), "fbu")
    (total,), (error,) = stack_sums([unfolder.unfold(data, cov=covariance)])
    assert abs(total - data.sum()) <= 3 * error, (
        f"total {total:.2f} +- {error:.2f}, data total {data.sum():.2f}"
    )
    assert_not_inflated([error], covariance.sum() ** 0.5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("source", [MISFIT, EXPECTED], ids=["data", "expectation"])
def test_normalization_term_keeps_total(method, source):
    result = build_unfolder(RESPONSE, method).unfold(MISFIT, cov=build_covariance(source, 0.2))
    assert_total(result, 0.2 * TRUTH.sum())
    assert "unfitted" not in result.diagnostics


@pytest.mark.parametrize("method", METHODS)
def test_normalization_term_with_background(method):
    background = np.full(30, 200.5)
    data = MISFIT + background
    unfolder = build_unfolder(RESPONSE, method, background=background)
    result = unfolder.unfold(data, cov=build_covariance(data, 0.1))
    assert_total(result, 0.1 * np.linalg.lstsq(MATRIX, data)[0].sum())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("normalization", [0.02, 0.2])
def test_channels_are_weighted_by_their_normalization_terms(method, normalization):
    cov = np.kron(np.diag([1, 0]), build_covariance(MISFIT, 0.2))
    cov += np.kron(np.diag([0, 1]), build_covariance(MISFIT, normalization))
    unfolder = build_unfolder({"a": RESPONSE, "b": RESPONSE}, method)
    result = unfolder.unfold({"a": MISFIT, "b": MISFIT}, cov=cov)
    statistical_variance = 1.3 / EXPECTED.sum()  # 1.3 for the unequal efficiencies
    precision = sum(1 / (size**2 + statistical_variance) for size in (0.2, normalization))
    assert_total(result, TRUTH.sum() / np.sqrt(precision))


def test_two_measurements_combine_to_a_value_between_them():
    data = np.array([1.5, 1.0])
    cov = np.diag((0.1 * data) ** 2) + 0.2**2 * np.outer(data, data)
    response = hu.Response.from_matrix([[1.0]])
    unfolder = hu.Unfolder({"a": response, "b": response}, "profile")
    result = unfolder.unfold({"a": data[:1], "b": data[1:]}, cov=cov)
    assert 1.1 < result.values[0] < 1.26  # generalized least squares gives 0.88


@pytest.mark.parametrize("method", ["profile", "fbu", "invert"])
def test_batch_keeps_each_total(rng, method):
    cov = build_covariance(EXPECTED, 0.1)
    datasets = rng.multivariate_normal(EXPECTED, cov, 10)
    unfolder = build_unfolder(RESPONSE, method)
    batch = unfolder.unfold_many(hu.problem.Dataset(datasets, np.tile(np.diag(cov), (10, 1)), cov))
    scales = datasets.sum(1) / EXPECTED.sum()
    np.testing.assert_allclose(batch.values.sum(1), scales * TRUTH.sum(), rtol=0.015)
    np.testing.assert_allclose(batch.errors[:, 0] / TRUTH[0], 0.107, rtol=0.1)


def solve_generalized_least_squares(cov):
    weighted_matrix = np.linalg.solve(cov, MATRIX)
    return np.linalg.solve(weighted_matrix.T @ MATRIX, weighted_matrix.T @ MISFIT)


@pytest.mark.parametrize("convention", ["roounfold_bins", "tunfold_conventions"])
def test_conventions_of_other_programs_use_covariance_as_given(convention):
    cov = build_covariance(MISFIT, 0.2)
    result = hu.Unfolder(RESPONSE, "tikhonov", tau=0, **{convention: True}).unfold(MISFIT, cov=cov)
    np.testing.assert_allclose(result.values, solve_generalized_least_squares(cov), rtol=1e-6)


@pytest.mark.parametrize("method", ["profile", "invert"])
@pytest.mark.parametrize("neighbor_correlation", [0, 0.2, -0.3])
def test_ordinary_covariance_gives_generalized_least_squares(method, neighbor_correlation):
    correlation = np.eye(30) + neighbor_correlation * (np.eye(30, k=1) + np.eye(30, k=-1))
    cov = correlation * np.sqrt(np.outer(MISFIT, MISFIT))
    result = hu.Unfolder(RESPONSE, method).unfold(MISFIT, cov=cov)
    np.testing.assert_allclose(result.values, solve_generalized_least_squares(cov), rtol=1e-6)
