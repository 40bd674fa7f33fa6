"""The accuracy of the default options on problems with exact solutions.

The recorded properties are the figures in docs/ratios.md and docs/omnifold.md.
"""

import itertools

import numpy as np
import pytest
from scipy import optimize, stats

import hepunfold as hu
from hepunfold import ratios
from tests.cases.ratios import (
    MIXTURE_PROBLEMS,
    REWEIGHTING_PROBLEMS,
    GaussianUnfoldingProblem,
    compute_exact_log_ratio,
    compute_latent_variables,
    compute_rms,
    compute_statistical_errors,
    simulate_events,
)

pytestmark = pytest.mark.slow

FURTHER_SEEDS = 11, 12
SEEDS = [10, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in FURTHER_SEEDS)]
ONE_SIGMA_CHI2_2D = 2.296


def assert_coverage_matches(is_covered, is_exactly_covered, toy_count, record_property):
    """Compare with the exact likelihood's coverage, within the binomial error of `toy_count`."""
    coverage, exact_coverage = np.mean(is_covered, 0), np.mean(is_exactly_covered, 0)
    record_property("coverage", f"{coverage} (exact: {exact_coverage})")
    assert np.abs(coverage - exact_coverage).max() < np.sqrt(0.68 * 0.32 / toy_count)


@pytest.mark.parametrize(
    ("name", "size", "seed", "max_error"),
    [
        ("shifted", 50_000, 10, 0.03),
        ("reshaped", 50_000, 10, 0.065),
        *(
            pytest.param(name, 50_000, seed, max_error, marks=pytest.mark.exhaustive)
            for name, max_error in [("shifted", 0.03), ("reshaped", 0.065)]
            for seed in FURTHER_SEEDS
        ),
        ("heavy tails", 50_000, 10, 0.065),
        ("integers", 50_000, 10, 0.065),
        ("30 features", 50_000, 10, 0.1),
        ("shifted", 2000, 10, 0.15),
        ("reshaped", 2000, 10, 0.25),
        pytest.param("reshaped", 2_000_000, 10, 0.02, marks=pytest.mark.exhaustive),
    ],
)
def test_reweighter_matches_exact_weights(name, size, seed, max_error, record_property):
    problem, rng = REWEIGHTING_PROBLEMS[name], np.random.default_rng(seed)
    original, target = problem.draw_original(rng, size), problem.draw_target(rng, size)
    model = ratios.Reweighter(seed=seed).fit(original, target)
    rms_error = problem.measure_rms_error(model.predict_weights, rng)
    record_property("rms_error", str(rms_error))
    assert rms_error < max_error


@pytest.mark.parametrize("seed", SEEDS)
def test_two_parameter_fit_matches_exact_likelihood(seed, record_property):
    rng, true_theta = np.random.default_rng(seed), np.array([1, -1])
    theta = rng.uniform(-3, 3, (500_000, 2))
    x, reference = simulate_events(rng, len(theta), *theta.T), simulate_events(rng, len(theta))
    model = ratios.ParameterizedRatio(seed=seed).fit(x, theta, reference)

    events = np.r_[simulate_events(rng, 50_000, *true_theta), simulate_events(rng, 50_000)]
    exact_log_ratios = compute_exact_log_ratio(events, *true_theta)
    rms_error = compute_rms(model.log_ratio(events, true_theta) - exact_log_ratios)
    exact_errors = np.array([1, 3]) / np.sqrt(500)
    shifts, is_covered, is_exactly_covered = [], [], []
    for _ in range(100):
        observed = simulate_events(rng, 500, *true_theta)
        fit, exact_values = model.mle(observed), compute_latent_variables(observed)[:2].mean(1)
        shifts.append((fit.values - exact_values) / exact_errors)
        is_covered.append(fit.deviance(true_theta) < ONE_SIGMA_CHI2_2D)
        exact_deviance = np.sum(((exact_values - true_theta) / exact_errors) ** 2)
        is_exactly_covered.append(exact_deviance < ONE_SIGMA_CHI2_2D)

    rms_shifts = [compute_rms(column) for column in np.transpose(shifts)]
    record_property("rms_error_and_shifts", str((rms_error, rms_shifts)))
    assert rms_error < 0.055
    assert max(rms_shifts) < 0.3
    assert_coverage_matches(is_covered, is_exactly_covered, 100, record_property)


def test_scale_parameters_match_exact_likelihood_over_training_range(record_property):
    """Fit a Gaussian's width and an exponential's rate. Shifts are in sigma of 500 events."""
    rng = np.random.default_rng(10)
    theta = rng.uniform(0.6, 1.6, (500_000, 2))
    x = np.column_stack([rng.normal(0, theta[:, 0]), rng.exponential(1 / theta[:, 1])])
    model = ratios.ParameterizedRatio(steps=3000).fit(x, theta, reference=x)

    quantiles = stats.qmc.Sobol(2, seed=rng).random(2048)
    shifts, error_ratios = [], []
    for width, rate in itertools.product([0.7, 0.9, 1.1, 1.3, 1.5], repeat=2):
        normal = stats.norm.ppf(quantiles[:, 0], scale=width)
        exponential = stats.expon.ppf(quantiles[:, 1], scale=1 / rate)
        fit = model.mle((normal, exponential))
        exact_values = np.array([compute_rms(normal), 1 / exponential.mean()])
        errors_of_one_event = exact_values / np.sqrt([2, 1])
        shifts.append((fit.values - exact_values) * np.sqrt(500) / errors_of_one_event)
        error_ratios.append(fit.data_errors * np.sqrt(len(quantiles)) / errors_of_one_event)

    max_shift, max_deviation = np.abs(shifts).max(), np.abs(np.subtract(error_ratios, 1)).max()
    record_property("max_shift_and_error_deviation", str((max_shift, max_deviation)))
    assert max_shift < 0.3
    assert max_deviation < 0.08


@pytest.mark.exhaustive
def test_peak_position_fit_matches_exact_likelihood_over_twenty_widths(record_property):
    rng = np.random.default_rng(10)

    def simulate_peak_on_background(positions):
        background = rng.uniform(-15, 15, len(positions))
        return np.where(rng.random(len(positions)) < 0.3, rng.normal(positions), background)

    def fit_exact_likelihood(observed, true_position, step=0.01):
        def compute_nll(position):
            return -np.log(0.3 * stats.norm.pdf(observed, position) + 0.7 / 30).sum()

        bounds = true_position - 1, true_position + 1
        value = optimize.minimize_scalar(compute_nll, bounds=bounds).x
        [second_difference] = np.diff([compute_nll(value + k * step) for k in (-1, 0, 1)], 2)
        return value, step / np.sqrt(second_difference)

    theta = rng.uniform(-10, 10, 100_000)
    x = simulate_peak_on_background(theta)
    model = ratios.ParameterizedRatio().fit(x, theta, reference=x)
    error_ratios, shifts = [], []
    for true_position in np.linspace(-8, 8, 30):
        observed = simulate_peak_on_background(np.full(300, true_position))
        fit = model.mle(observed)
        exact_value, exact_error = fit_exact_likelihood(observed, true_position)
        error_ratios.append(fit.data_errors[0] / exact_error)
        shifts.append((fit.values[0] - exact_value) / exact_error)

    record_property("error_ratio_and_shift", str((np.mean(error_ratios), compute_rms(shifts))))
    assert abs(np.mean(error_ratios) - 1) < 0.1
    assert compute_rms(shifts) < 0.4


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", MIXTURE_PROBLEMS)
def test_mixture_fit_matches_exact_likelihood(name, seed, record_property):
    problem, rng = MIXTURE_PROBLEMS[name], np.random.default_rng(seed)
    model = ratios.MixtureRatio(seed=seed).fit(problem.draw_training_samples(rng, 100_000))
    true_fractions = problem.fractions[:-1]
    shifts, is_covered, is_exactly_covered = [], [], []
    # The coverage tolerance is that of 200 toys. More toys make their noise subdominant.
    for _ in range(600):
        observed = problem.draw_observed(rng, 5000)
        fit = model.mle(observed)
        exact_values, exact_errors = problem.fit_exact_likelihood(observed)
        shifts.append((fit.values[:-1] - exact_values) / problem.expected_errors)
        is_covered.append(abs(fit.values[:-1] - true_fractions) < fit.data_errors[:-1])
        is_exactly_covered.append(abs(exact_values - true_fractions) < exact_errors)

    events = problem.draw_observed(rng, 50_000)
    log_ratios = model.log_ratio(events, problem.fractions, problem.reference_fractions)
    rms_error = compute_rms(log_ratios - problem.compute_exact_log_ratio(events))
    rms_shifts = [compute_rms(column) for column in np.transpose(shifts)]
    record_property("rms_error_and_shifts", str((rms_error, rms_shifts)))
    assert max(rms_shifts) < 0.25
    assert_coverage_matches(is_covered, is_exactly_covered, 200, record_property)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("feature_count", "max_error"), [(1, 0.015), (5, 0.045)])
def test_omnifold_weights_match_exact_iterate(feature_count, max_error, seed, record_property):
    problem, rng = GaussianUnfoldingProblem(feature_count), np.random.default_rng(seed)
    measured, truth = problem.draw_simulation(rng, 100_000)
    data = problem.draw_data(rng, 100_000)
    # The weights do not depend on the bootstrap replicas.
    unfolded = hu.OmniFold(measured, truth, iterations=3, bootstraps=0, seed=seed).unfold(data)
    rms_error = problem.measure_rms_error(truth, unfolded.weights)
    record_property("rms_error", str(rms_error))
    assert rms_error < max_error


@pytest.mark.exhaustive
def test_omnifold_errors_match_standard_deviation_of_repeated_experiments(record_property):
    problem, rng = GaussianUnfoldingProblem(feature_count=1), np.random.default_rng(10)
    results = []
    for seed in range(40):
        bootstraps = 24 if seed < 4 else 0
        model = hu.OmniFold(*problem.draw_simulation(rng, 5000), bootstraps=bootstraps, seed=seed)
        results.append(model.unfold(problem.draw_data(rng, 5000)).result(np.linspace(-2, 2.4, 9)))

    observed_variances = np.var([result.values for result in results], 0, ddof=1)
    total_variances = np.mean([np.diag(result.cov) for result in results[:4]], 0)
    statistical_variances = np.mean([compute_statistical_errors(r) ** 2 for r in results[:4]], 0)
    # The truth is smooth, so there is no bias for the smoothing uncertainty to cover.
    smoothing_variances = np.mean(
        [np.diag(result.uncertainties["smoothing"]) for result in results[:4]], 0
    )
    ratio_without_smoothing, ratio_to_total = (
        np.sqrt(np.mean(observed_variances / variances))
        for variances in (statistical_variances - smoothing_variances, total_variances)
    )
    record_property("std_over_error", str((ratio_without_smoothing, ratio_to_total)))
    assert 0.88 < ratio_without_smoothing < 1.12
