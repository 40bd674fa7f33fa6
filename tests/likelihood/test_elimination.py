"""A structured model gives the numbers of the dense one, without its dense statistics."""

from dataclasses import replace

import numpy as np
import pytest

import hepunfold as hu
from hepunfold import linalg, matrices
from hepunfold.likelihood import model_builder
from hepunfold.likelihood.elimination import eliminate_statistics
from hepunfold.likelihood.log_posterior import ModelEvaluation
from tests.cases.coverage import build_histogram
from tests.cases.large import BandedProblem
from tests.cases.profile import maximize_likelihood
from tests.cases.toy_problems import build_matrix

pytestmark = pytest.mark.filterwarnings("ignore::hepunfold.UnfoldingWarning")

TRUTH = np.array([900.0, 700, 500, 300, 200])
BIN_COUNT = 12
MATRIX = build_matrix(TRUTH.size, BIN_COUNT, 0.5)


def build_response(rng, efficiency):
    """Return a response with fakes, whose weights differ from cell to cell."""
    weights = rng.uniform(0.2, 0.6, (BIN_COUNT + 1, TRUTH.size))
    probabilities = np.vstack([efficiency * MATRIX, 1 - efficiency * MATRIX.sum(0)])
    counts = rng.poisson(probabilities * TRUTH / weights) * weights
    variances = counts * weights
    return hu.Response(
        build_histogram(counts[:-1], weights[:-1]),
        truth=build_histogram(counts.sum(0), variances.sum(0) / counts.sum(0)),
        fakes=build_histogram(0.5 * rng.poisson(12, BIN_COUNT), 0.5),
    )


def build_inputs(truth=TRUTH, **options):
    """Return an unfolder of two channels with backgrounds and systematics, and its data."""
    rng, efficiencies = np.random.default_rng(5), {"ee": 0.5, "mm": 0.3}
    tilt = 1 + 0.1 * np.linspace(-1, 1, BIN_COUNT)
    backgrounds = {
        name: {
            "top": build_histogram(2.0 * rng.poisson(6, BIN_COUNT), 2),
            name: build_histogram(0.5 * rng.poisson(10, BIN_COUNT), 0.5),
        }
        for name in efficiencies
    }
    responses = {name: build_response(rng, value) for name, value in efficiencies.items()}
    varied = linalg.to_dense(responses["mm"].simulation.counts) * tilt[:, None]
    systematics = [
        hu.Systematic("luminosity", scale=0.03),
        hu.Systematic("rate", scale={"top": 0.2, "ee": 0.1}),
        hu.Systematic(
            "scale", response={"mm": (varied, varied / tilt[:, None] ** 1.5)}, constrain=True
        ),
    ]
    data = {name: rng.poisson(value * MATRIX @ truth + 23) for name, value in efficiencies.items()}
    unfolder = hu.Unfolder(
        responses,
        "profile",
        background=backgrounds,
        systematics=systematics,
        shape_correction=False,
        **options,
    )
    return unfolder, data


@pytest.fixture
def force_structure(monkeypatch):
    """Return a function that makes every model structured, every matrix sparse and chunks small."""

    def apply_patches():
        monkeypatch.setattr(model_builder, "MAX_DENSE_STAT_COUNT", -1)
        monkeypatch.setattr(matrices, "MIN_SPARSE_CELL_COUNT", 0)
        monkeypatch.setattr(matrices, "MAX_SPARSE_FILL_FRACTION", 1)
        monkeypatch.setattr(linalg, "MAX_CHUNK_ELEMENTS", 100)

    return apply_patches


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fake_model": "bin"},
        {"fake_model": "subtract"},
        {"response_errors": "cells"},
        {"response_errors": None},
        {"free_rates": ["mm"]},
        {"truth": TRUTH * [1, 1, 0, 1, 0]},
    ],
    ids=str,
)
def test_structured_fit_equals_dense_fit(force_structure, options):
    unfolder, data = build_inputs(**options)
    expected = unfolder.unfold(data)

    force_structure()
    unfolder, data = build_inputs(**options)
    result = unfolder.unfold(data)

    assert np.abs((result.values - expected.values) / expected.errors).max() < 5e-3
    assert result.diagnostics["at_bound"] == expected.diagnostics["at_bound"]
    assert list(result.uncertainties) == list(expected.uncertainties)
    for source, cov in expected.uncertainties.items():
        differences = result.uncertainties[source] - cov
        assert np.abs(differences / np.outer(expected.errors, expected.errors)).max() < 2e-3
    for name, pull in expected.pulls.items():
        assert result.pulls[name] == pytest.approx(pull, abs=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("truth", [TRUTH, TRUTH * [1, 1, 0, 1, 0]], ids=["positive", "at bound"])
def test_structured_intervals_equal_dense_intervals(force_structure, truth):
    unfolder, data = build_inputs(truth, interval_backend="newton")
    expected = unfolder.unfold(data)
    expected_limits = np.array(expected.interval())

    force_structure()
    limits = np.array(build_inputs(truth, interval_backend="newton")[0].unfold(data).interval())

    assert np.abs((limits - expected_limits) / expected.errors).max() < 5e-3


def test_structured_fit_of_negative_bins_equals_dense_fit(force_structure):
    unfolder, data = build_inputs()
    variances = np.concatenate(list(data.values())) + 5.0
    dataset = replace(unfolder.read(data), variances=variances)
    dataset = replace(dataset, values=np.append(dataset.values[:-1], -1))
    expected = unfolder.unfold(dataset)

    force_structure()
    result = build_inputs()[0].unfold(dataset)

    assert np.abs((result.values - expected.values) / expected.errors).max() < 5e-3
    np.testing.assert_allclose(result.errors, expected.errors, rtol=2e-3)


def test_structured_penalized_fit_is_close_to_dense_fit(force_structure):
    """The penalty of a structured model also smooths the noise of the simulated efficiency."""
    unfolder, data = build_inputs(tau="sure", bias_uncertainty=False)
    expected = unfolder.unfold(data)

    force_structure()
    result = build_inputs(tau="sure", bias_uncertainty=False)[0].unfold(data)

    assert np.abs((result.values - expected.values) / expected.errors).max() < 0.2
    np.testing.assert_allclose(result.errors, expected.errors, rtol=0.1)


def test_elimination_matches_dense_linear_algebra(force_structure, rng):
    force_structure()
    fit = maximize_likelihood(*build_inputs(fake_model="subtract"))
    posterior, evaluation = fit.posterior, fit.evaluation
    parameters, eliminated = posterior.parameters, posterior.parameters.eliminated_slice
    steps = 1e-5 * np.eye(parameters.size)
    upper, lower = (posterior.evaluate(fit.point + sign * steps) for sign in (1, -1))
    jacobian = (upper.standardized_expected - lower.standardized_expected).T / 2e-5
    precision = rng.uniform(0, 0.1, len(jacobian)) * (rng.random(len(jacobian)) < 0.8)
    hessian = jacobian.T * precision @ jacobian + np.diag(parameters.constraint_precisions)
    cov, gradients = np.linalg.inv(hessian), rng.normal(size=(3, parameters.size))
    retained = parameters.select_retained(np.arange(parameters.size))

    elimination = eliminate_statistics(evaluation, evaluation.standardized_jacobian, precision)

    def assert_close(actual, expected):
        np.testing.assert_allclose(actual, expected, atol=1e-6 * np.abs(expected).max())

    schur_complement = elimination.compute_information()
    schur_complement += np.diag(parameters.retained.constraint_precisions)
    factor = linalg.factorize_inverse(schur_complement)
    assert_close(factor.T @ factor, cov[np.ix_(retained, retained)])
    assert_close(
        elimination.solve(gradients, lambda rows: rows @ factor.T @ factor), gradients @ cov
    )
    assert_close(elimination.compute_jvp(gradients), gradients @ jacobian.T)
    assert_close(elimination.compute_vjp(precision), precision @ jacobian)
    assert_close(
        elimination.compute_expected_variances(factor), np.diag(jacobian @ cov @ jacobian.T)
    )
    assert_close(elimination.stat_variances, (jacobian[:, eliminated] ** 2).sum(1))
    bin_precision = elimination.apply_precision(np.eye(precision.size))
    assert_close(elimination.precision_diagonal, np.diag(bin_precision))
    stat_hessian = hessian[eliminated, eliminated]
    assert_close(elimination.log_determinant, np.linalg.slogdet(stat_hessian)[1])
    noise_factor = elimination.transform_noise(np.eye(elimination.noise_size))
    assert_close(noise_factor.T @ noise_factor, np.linalg.inv(stat_hessian))


def test_structured_batch_equals_separate_fits(force_structure, rng):
    force_structure()
    unfolder, data = build_inputs(response_errors=None)
    toys = {name: rng.poisson(values, (2, BIN_COUNT)) for name, values in data.items()}

    batch = unfolder.unfold_many(toys)

    expected = unfolder.unfold({name: values[1] for name, values in toys.items()})
    assert np.abs((batch.values[1] - expected.values) / expected.errors).max() < 0.02
    np.testing.assert_allclose(batch.errors[1], expected.errors, rtol=0.01)


@pytest.mark.parametrize(("event_count", "max_hessian_count"), [(10_000, 2), (20, 10)])
def test_large_fit_needs_few_hessians(monkeypatch, event_count, max_hessian_count):
    """At low counts, the rate of a background makes the Gauss-Newton steps oscillate."""
    problem = BandedProblem(320, 60, event_count=event_count, fake_fraction=0.1)
    rng = np.random.default_rng(1)
    unfolder = hu.Unfolder(
        problem.build_response(),
        "profile",
        background=build_histogram(0.5 * rng.poisson(10, 320), 0.5),
        systematics=[hu.Systematic("rate", scale={"background": 0.2})],
    )
    hessian_sizes, compute_hessian = [], ModelEvaluation.compute_hessian

    def record_hessian(evaluation):
        hessian = compute_hessian(evaluation)
        hessian_sizes.append(hessian.shape[-1])
        return hessian

    monkeypatch.setattr(ModelEvaluation, "compute_hessian", record_hessian)
    fit = maximize_likelihood(unfolder, problem.draw_data() + rng.poisson(5, 320))

    assert len(hessian_sizes) <= max_hessian_count
    assert max(hessian_sizes) == 60 + 1
    gradient = fit.evaluation.compute_gradient()
    assert np.vecdot(gradient @ fit.reduced_cov, gradient) < 1e-7


@pytest.mark.slow
def test_sparse_fit_with_many_systematics_equals_dense_fit(monkeypatch):
    """The correction for a small simulation drops minor elements, and minor systematics."""
    problem = BandedProblem(700, 150, 150, simulation_factor=0.01)
    systematics = list(problem.generate_systematics(constrain=True))
    unfolder = hu.Unfolder(problem.build_response(), "profile", systematics=systematics)
    result = unfolder.unfold(problem.draw_data())
    response = maximize_likelihood(unfolder, problem.draw_data()).posterior.model.response

    monkeypatch.setattr("hepunfold.methods.profile.needs_structured_model", lambda *_: False)
    expected = unfolder.unfold(problem.draw_data())

    assert matrices.is_sparse(response) and response.nnz > problem.counts.nnz
    assert np.abs((result.values - expected.values) / expected.errors).max() < 0.01
    np.testing.assert_allclose(result.errors, expected.errors, rtol=0.002)
