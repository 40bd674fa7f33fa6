import hist
import numpy as np
import pytest
from scipy import stats
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

import hepunfold as hu
from tests.cases.ratios import GaussianUnfoldingProblem, compute_rms, compute_statistical_errors

EDGES = np.linspace(-1.5, 1.5, 6)
BACKGROUND_DISTRIBUTION, BACKGROUND_YIELD = stats.norm(1, 0.5), 3000

GAUSSIAN_PROBLEM = GaussianUnfoldingProblem(feature_count=2)
_rng = np.random.default_rng(1)
MEASURED, TRUTH = GAUSSIAN_PROBLEM.draw_simulation(_rng, 30_000)
DATA = GAUSSIAN_PROBLEM.draw_data(_rng, 30_000)
QDA_OPTIONS = {"classifier": QuadraticDiscriminantAnalysis(), "iterations": 3, "bootstraps": 0}


def simulate_detector(rng, truth):
    """Smear `truth`, with an efficiency that rises from 40% to 90%. A miss is NaN."""
    is_detected = rng.random(len(truth)) < 0.65 + 0.25 * np.tanh(truth)
    return np.where(is_detected, rng.normal(truth, 0.4), np.nan)


def compute_expected_background(edges):
    return BACKGROUND_YIELD * np.diff(BACKGROUND_DISTRIBUTION.cdf(edges))


@pytest.fixture(scope="module")
def realistic_unfolding():
    """The model, data and result of a problem with misses, fakes, background and signed weights.

    The data have another fraction of fakes than the simulation, which distorts the signal.
    """
    rng = np.random.default_rng(0)
    truth, fakes = rng.normal(size=40_000), rng.normal(-1, 0.7, 4000)
    measured = np.r_[simulate_detector(rng, truth), fakes]
    truth = np.r_[truth, np.full(len(fakes), np.nan)]
    weight = 1e-20 * rng.choice([1, -1], len(truth), p=[0.95, 0.05])
    signal = simulate_detector(rng, rng.normal(0.2, 0.9, 20_000))
    data = np.r_[
        signal[~np.isnan(signal)],
        rng.normal(-1, 0.7, 1800),
        BACKGROUND_DISTRIBUTION.rvs(BACKGROUND_YIELD, random_state=rng),
    ]
    model = hu.OmniFold(
        {"x": measured},
        {"x": truth},
        weight,
        iterations=3,
        background=BACKGROUND_DISTRIBUTION.rvs(4 * BACKGROUND_YIELD, random_state=rng),
        background_weight=0.25,
        bootstraps=8,
    )
    return model, data, model.unfold(data)


def test_result_matches_finely_binned_ibu(realistic_unfolding):
    model, data, unfolded = realistic_unfolding
    simulated, fine_edges = model.simulated, np.r_[-9, np.linspace(-2.7, 2.7, 28), 9]
    response = hu.Response.empty(fine_edges, fine_edges)
    response.fill(simulated.measured[:, 0], simulated.truth[:, 0], simulated.weight)
    background = compute_expected_background(fine_edges)
    unfolder = hu.Unfolder(response, "ibu", iterations=3, background=background)
    expected = unfolder.unfold(np.histogram(data, fine_edges)).rebin(EDGES)

    result = unfolded.result(hist.axis.Variable(EDGES, name="x"))

    errors = compute_statistical_errors(result)
    assert np.abs((result.values - expected.values) / errors).max() < 1.5
    assert 0.6 < np.mean(errors / compute_statistical_errors(expected)) < 1.5
    resampled_sources = {"data", "response", "background"}
    other_sources = {"smoothing", "ensemble", "regularization"}
    assert set(result.uncertainties) == resampled_sources | other_sources
    np.testing.assert_allclose(sum(result.uncertainties.values()), result.cov)


def test_result_is_histogram_of_weights(realistic_unfolding):
    model, _, unfolded = realistic_unfolding
    expected, _ = np.histogram(model.simulated.truth[:, 0], EDGES, weights=unfolded.weights)
    np.testing.assert_allclose(unfolded.result(EDGES).values, expected, rtol=1e-6)
    negated = unfolded.result(EDGES, lambda truth: -truth[:, 0])
    np.testing.assert_allclose(negated.values, expected[::-1], rtol=1e-6)


def test_reweighted_response_matches_data_minus_background(realistic_unfolding):
    _, data, unfolded = realistic_unfolding
    refolded = unfolded.response(hu.Response.empty(EDGES, EDGES)).measured.values()
    expected = np.histogram(data, EDGES)[0] - compute_expected_background(EDGES)
    np.testing.assert_allclose(refolded, expected, rtol=0.05)


def test_save_and_load_preserve_model_weights_and_covariance(realistic_unfolding, tmp_path):
    model, _, unfolded = realistic_unfolding
    path = tmp_path / "output.root"
    hu.save(model, f"{path}:model")
    hu.save(unfolded, f"{path}:events")
    hu.save(unfolded.result(EDGES), f"{path}:bins")

    loaded = hu.load(f"{path}:events")
    np.testing.assert_array_equal(loaded.weights, unfolded.weights)
    np.testing.assert_array_equal(loaded.result(EDGES).cov, hu.load(f"{path}:bins").cov)
    assert hu.load(f"{path}:bins").diagnostics == unfolded.result(EDGES).diagnostics
    assert loaded.diagnostics == unfolded.diagnostics
    np.testing.assert_equal(hu.load(f"{path}:model").to_record(), model.to_record())


def unfold_modulated_data(size, amplitude, feature_count):
    """Return the results of OmniFold and of finely binned IBU for a sinusoidal modulation.

    The simulation is standard normal. The data are modulated in the first feature, with a period
    of two result bins.
    """
    rng = np.random.default_rng(3)
    truth = rng.normal(size=(size, feature_count))
    candidates = rng.normal(size=(2 * size, feature_count))
    is_accepted = 2 * rng.random(2 * size) < 1 + amplitude * np.sin(2 * np.pi * candidates[:, 0])
    measured, data = rng.normal(truth, 0.15), rng.normal(candidates[is_accepted], 0.15)

    edges, fine_edges = np.linspace(-2, 2, 9), np.r_[-9, np.linspace(-3, 3, 61), 9]
    response = hu.Response.empty(fine_edges, fine_edges).fill(measured[:, 0], truth[:, 0])
    unfolder = hu.Unfolder(response, "ibu", iterations=3)
    ibu_result = unfolder.unfold(np.histogram(data[:, 0], fine_edges)).rebin(edges)
    unfolded = hu.OmniFold(measured, truth, iterations=3, bootstraps=8).unfold(data)
    return unfolded.result(edges, 0), ibu_result


@pytest.mark.parametrize(
    ("size", "amplitude"), [(20_000, 0.08), pytest.param(150_000, 0.03, marks=pytest.mark.slow)]
)
def test_errors_cover_marginally_significant_modulation(size, amplitude):
    result, expected = unfold_modulated_data(size, amplitude, feature_count=1)
    pulls = (result.values - expected.values) / compute_statistical_errors(result)
    assert np.abs(pulls).max() < 1.5


@pytest.mark.slow
def test_result_recovers_significant_modulation():
    result, expected = unfold_modulated_data(50_000, amplitude=0.15, feature_count=3)
    expected_errors = compute_statistical_errors(expected)
    assert compute_rms((result.values - expected.values) / expected_errors) < 0.7
    assert 0.7 < np.mean(compute_statistical_errors(result) / expected_errors) < 1.3


@pytest.fixture(scope="module")
def gaussian_unfolded():
    return hu.OmniFold(MEASURED, TRUTH, **QDA_OPTIONS).unfold(DATA)


def test_sklearn_classifier_matches_exact_iterate(gaussian_unfolded):
    assert GAUSSIAN_PROBLEM.measure_rms_error(TRUTH, gaussian_unfolded.weights) < 0.04
    assert gaussian_unfolded.weights.sum() == pytest.approx(len(DATA))


def test_result_requires_one_axis_for_each_feature_by_default(gaussian_unfolded):
    assert gaussian_unfolded.result([EDGES, EDGES[:3]]).values.shape == (5, 2)
    with pytest.raises(hu.InputError, match="Specify the feature of each axis"):
        gaussian_unfolded.result(EDGES)


def test_bin_with_zero_efficiency_is_unconstrained():
    measured = np.where(TRUTH[:, :1] > 2, np.nan, MEASURED)
    classifier = QuadraticDiscriminantAnalysis()
    model = hu.OmniFold(measured, TRUTH, iterations=1, classifier=classifier, bootstraps=4)

    result = model.unfold(DATA).result([0, 2, 9, 10], features=0)

    # Bin 1 has only misses, and bin 2 has no simulated events.
    assert result.diagnostics["unconstrained"] == [1]
    np.testing.assert_array_equal(result.values[1:], [np.nan, 0])
    np.testing.assert_array_equal(result.errors[1:], [np.inf, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"measured": MEASURED[1:]}, "lengths must be equal"),
        ({"iterations": 0}, "iterations"),
        ({"truth": TRUTH * np.nan}, "has 0 events"),
    ],
)
def test_constructor_rejects_invalid_arguments(arguments, message):
    with pytest.raises(hu.InputError, match=message):
        hu.OmniFold(**({"measured": MEASURED, "truth": TRUTH} | arguments))


def test_unfold_rejects_background_as_large_as_data():
    with pytest.raises(hu.InputError, match="data minus background"):
        hu.OmniFold(MEASURED, TRUTH, background=TRUTH).unfold(DATA)


def test_unfold_rejects_data_outside_support_of_simulation():
    with pytest.raises(hu.InputError, match=r"feature \d is above"):
        hu.OmniFold(MEASURED, TRUTH, **QDA_OPTIONS).unfold(DATA + 5)


def test_to_record_rejects_sklearn_classifier():
    with pytest.raises(hu.InputError, match="pickle"):
        hu.OmniFold(MEASURED, TRUTH, **QDA_OPTIONS).to_record()
