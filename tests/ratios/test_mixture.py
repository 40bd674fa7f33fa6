import numpy as np
import pytest
from scipy import optimize, stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import hepunfold as hu
from hepunfold import ratios
from tests.cases.ratios import MixtureProblem, compute_rms

PROBLEM = MixtureProblem(
    components=[[stats.norm(mean)] for mean in (-2, 0, 2)],
    fractions=np.array([0.1, 0.3, 0.6]),
    reference_fractions=np.ones(3) / 3,
)
NAMES = "signal", "middle", "right"
OBSERVED = PROBLEM.draw_observed(np.random.default_rng(1), 1000)


def compute_exact_cost(fractions):
    return -2 * np.log(PROBLEM.compute_densities(OBSERVED) @ fractions).sum()


def compute_exact_profile_cost(signal_fraction):
    def compute_cost(middle_coordinate):
        backgrounds = (1 - signal_fraction) * np.array([middle_coordinate, 1 - middle_coordinate])
        return compute_exact_cost([signal_fraction, *backgrounds])

    return optimize.minimize_scalar(compute_cost, bounds=(0, 1)).fun


@pytest.fixture(scope="module")
def model():
    samples = PROBLEM.draw_training_samples(np.random.default_rng(2), 30_000)
    return ratios.MixtureRatio(steps=1000).fit(dict(zip(NAMES, samples, strict=True)))


@pytest.fixture(scope="module")
def fit(model):
    return model.mle(OBSERVED)


def test_log_ratio_matches_exact_ratio(model):
    arguments = OBSERVED, PROBLEM.fractions, PROBLEM.reference_fractions
    expected = PROBLEM.compute_exact_log_ratio(OBSERVED)
    assert compute_rms(model.log_ratio(*arguments) - expected) < 0.03
    assert 0 < compute_rms(model.log_ratio_error(*arguments)) < 0.05


def test_mle_matches_exact_likelihood(fit):
    expected_values, expected_errors = PROBLEM.fit_exact_likelihood(OBSERVED)
    assert fit.names == NAMES
    assert np.abs((fit.values[:2] - expected_values) / expected_errors).max() < 0.4
    np.testing.assert_allclose(fit.data_errors[:2], expected_errors, rtol=0.04)


def test_mle_keeps_sum_of_fractions_at_one(fit):
    assert fit.values.sum() == pytest.approx(1)
    np.testing.assert_allclose(fit.cov.sum(0), 0, atol=1e-12)


def test_two_sigma_interval_ends_at_deviance_four(fit):
    lower, upper = fit.interval(0.9545)
    np.testing.assert_allclose(upper - lower, 4 * fit.errors, rtol=0.02)
    for index, name in enumerate(NAMES):
        _, deviances = fit.scan(name, [lower[index], upper[index]])
        np.testing.assert_allclose(deviances, 4, atol=0.05)


def test_contour_lies_at_chi2_quantile(fit):
    for signal, right in fit.contour("signal", "right", size=8):
        assert fit.deviance({"signal": signal, "right": right}) == pytest.approx(2.296, abs=0.05)


def test_deviance_matches_exact_profile(fit):
    exact_signal = PROBLEM.fit_exact_likelihood(OBSERVED)[0][0]
    minimum_cost = compute_exact_profile_cost(exact_signal)
    expected = compute_exact_profile_cost(exact_signal + 0.03) - minimum_cost
    assert fit.deviance({"signal": fit.values[0] + 0.03}) == pytest.approx(expected, rel=0.07)


def test_fixed_parameter_gives_conditional_errors(model, fit):
    fixed_fit = model.mle(OBSERVED, fixed={"middle": 0.3})
    assert fixed_fit.values[1] == 0.3
    assert fixed_fit.errors[1] == 0
    conditional_variance = fit.cov[0, 0] - fit.cov[0, 1] ** 2 / fit.cov[1, 1]
    assert fixed_fit.errors[0] ** 2 == pytest.approx(conditional_variance, rel=0.15)


def test_constraint_of_equal_precision_halves_variance(model, fit):
    error = fit.data_errors[1]
    constrained_fit = model.mle(OBSERVED, constraints={"middle": (fit.values[1], error)})
    assert constrained_fit.data_errors[1] == pytest.approx(error / np.sqrt(2), rel=0.01)


def test_values_intervals_and_scans_stop_at_bounds(model):
    rng = np.random.default_rng(3)
    np.testing.assert_allclose(model.mle(rng.normal(-2.3, 0.9, 500)).values, [1, 0, 0], atol=1e-4)

    fit = model.mle(rng.normal(2.3, 0.9, 500))
    lower, upper = fit.interval()
    np.testing.assert_allclose(fit.values, [0, 0, 1], atol=1e-4)
    np.testing.assert_allclose([*lower[:2], upper[2]], [0, 0, 1], atol=1e-4)
    assert 0 < upper[1] < 0.01
    assert fit.scan("right")[0].max() == 1


def test_contour_follows_bound(model):
    rng = np.random.default_rng(3)
    fit = model.mle(rng.normal(rng.choice([0.2, 2], 500), 0.9))
    contour = fit.contour("signal", "right", size=12)
    assert fit.values[0] == pytest.approx(0, abs=1e-4)
    assert contour[:, 0].min() == 0
    assert np.ptp(contour[contour[:, 0] == 0, 1]) > 2 * fit.interval()[1][2] - 2 * fit.values[2]


def test_errors_are_invariant_to_scale_of_weights(model, fit):
    np.testing.assert_allclose(model.mle(OBSERVED, 1e-38).errors, fit.errors, rtol=1e-3)


def test_errors_of_weighted_events_match_toy_standard_deviation(model):
    rng, fits = np.random.default_rng(3), []
    for _ in range(150):
        # Prescale the events below -1 by a factor of 5, and compensate with their weights.
        events = PROBLEM.draw_observed(rng, 2000)
        events = events[(events > -1) | (rng.random(2000) < 0.2)]
        fits.append(model.mle(events, np.where(events > -1, 1, 5)))

    toy_std = np.std([fit.values for fit in fits], 0)
    np.testing.assert_allclose(np.mean([fit.data_errors for fit in fits], 0), toy_std, rtol=0.18)
    lower, upper = fits[0].interval()
    np.testing.assert_allclose(upper - lower, 2 * fits[0].errors, rtol=0.05)


def test_toy_statistics_follow_chi2_for_interior_null(fit):
    result = fit.test({"signal": fit.values[0] + fit.errors[0]}, toys=300)
    assert stats.kstest(result.toys, stats.chi2(1).cdf).pvalue > 0.01
    assert result.p_value == pytest.approx(stats.chi2.sf(result.statistic, 1), abs=0.08)


def test_half_of_toy_statistics_are_zero_for_null_at_bound(fit):
    result = fit.test({"signal": 0}, toys=100)
    assert result.p_value == 1 / 101
    assert 0.35 < np.mean(result.toys < 1e-3) < 0.8


def test_statistic_of_simple_hypotheses_matches_exact_likelihood(fit):
    result = fit.test([0.2, 0.3, 0.5], PROBLEM.fractions, toys=10)
    expected = compute_exact_cost([0.2, 0.3, 0.5]) - compute_exact_cost(PROBLEM.fractions)
    assert result.statistic == pytest.approx(expected, rel=0.1)


def test_sklearn_classifier_with_signed_weights_matches_exact_likelihood():
    rng = np.random.default_rng(3)
    samples = PROBLEM.draw_training_samples(rng, 10_000)
    weights = [rng.choice([1, 1, 1, 1, -1], 10_000), None, None]

    fit = ratios.MixtureRatio(LinearDiscriminantAnalysis()).fit(samples, weights).mle(OBSERVED)

    expected_values, expected_errors = PROBLEM.fit_exact_likelihood(OBSERVED)
    assert np.abs((fit.values[:2] - expected_values) / expected_errors).max() < 0.7
    assert 0.5 < fit.test({0: 0.1}, toys=60).toys.mean() < 1.6


@pytest.mark.slow
def test_estimator_errors_match_standard_deviation_between_training_samples():
    rng, model = np.random.default_rng(2), ratios.MixtureRatio()
    with pytest.warns(hu.UnfoldingWarning, match="training error"):
        fits = [model.fit(PROBLEM.draw_training_samples(rng, 200)).mle(OBSERVED) for _ in range(30)]
    mean_errors = np.mean([fit.estimator_errors for fit in fits], 0)
    np.testing.assert_allclose(mean_errors, np.std([fit.values for fit in fits], 0), rtol=0.3)


def test_saved_model_reproduces_fit_and_toys(model, fit, tmp_path):
    hu.save(model, tmp_path / "model.root")
    loaded_fit = hu.load(tmp_path / "model.root").mle(OBSERVED)
    np.testing.assert_allclose(loaded_fit.cov, fit.cov, rtol=1e-4)
    expected_toys = fit.test({0: 0.1}, toys=2).toys
    np.testing.assert_allclose(loaded_fit.test({0: 0.1}, toys=2).toys, expected_toys, atol=1e-4)


@pytest.mark.parametrize(
    ("fractions", "message"), [([0.5, 0.6, 0], "sum to 1.1"), ([0.5, 0.5], "one value for each")]
)
def test_log_ratio_rejects_invalid_fractions(model, fractions, message):
    with pytest.raises(hu.InputError, match=message):
        model.log_ratio(OBSERVED, fractions, [1, 0, 0])


@pytest.mark.parametrize(
    ("observed", "options", "message"),
    [
        (OBSERVED, {"fixed": {"signl": 0}}, "Did you mean 'signal'"),
        (OBSERVED, {"fixed": {0: 0.1, 1: 0.2}}, "no free parameter"),
        (OBSERVED, {"constraints": {0: (0.1, 0)}}, "sigma > 0"),
        ([], {}, "empty"),
    ],
)
def test_mle_rejects_invalid_arguments(model, observed, options, message):
    with pytest.raises(hu.InputError, match=message):
        model.mle(observed, **options)


def test_contour_rejects_dependent_parameters(model):
    with pytest.raises(hu.InputError, match="independently"):
        model.mle(OBSERVED, fixed={1: 0.3}).contour(0, 2)


def test_fit_rejects_single_component():
    with pytest.raises(hu.InputError, match="2 to 50 samples"):
        ratios.MixtureRatio().fit([OBSERVED])


def test_log_ratio_raises_before_fit():
    with pytest.raises(hu.HepunfoldError, match="Call fit first"):
        ratios.MixtureRatio().log_ratio(OBSERVED, [0.5, 0.5], [1, 0])


def test_intervals_and_scans_come_from_minuit(fit, monkeypatch):
    def raise_error(*arguments):
        raise NotImplementedError

    monkeypatch.setattr("hepunfold.ratios.fit.find_interval_limit", raise_error)
    lower, upper = fit.interval()
    monkeypatch.setattr(type(fit), "deviance", raise_error)

    np.testing.assert_allclose(fit.scan(0, [lower[0], upper[0]])[1], 1, atol=2e-3)
