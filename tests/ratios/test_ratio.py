import subprocess
import sys

import numpy as np
import pytest
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import hepunfold as hu
from hepunfold import ratios
from tests.cases.ratios import compute_rms
from tests.ratios.gaussian_samples import (
    ORIGINAL,
    PROBLEM,
    TARGET,
    TEST_TARGET,
    measure_pt_rms_error,
    measure_rms_error,
)


def test_log_ratio_matches_exact_ratio_within_ensemble_error(reweighter):
    rms_error = measure_rms_error(reweighter)
    assert rms_error < 0.05
    assert 0.2 < compute_rms(reweighter.log_ratio_error(TEST_TARGET)) / rms_error < 3


def test_predict_weights_preserves_total_and_includes_original_weight(reweighter):
    weights = reweighter.predict_weights(ORIGINAL)
    assert weights.sum() == pytest.approx(len(ORIGINAL))
    np.testing.assert_allclose(reweighter.predict_weights(ORIGINAL, -2.0), -2 * weights)


def test_effective_fraction_matches_exact_value(reweighter):
    expected = np.exp(-0.25) * 0.8 * np.sqrt(2 - 0.64)  # 1 / E[r^2] of the two normal features
    assert reweighter.effective_fraction == pytest.approx(expected, abs=0.03)


def test_fit_is_reproducible_for_equal_seeds(reweighter):
    log_ratios = ratios.Ratio().fit(TARGET, ORIGINAL).log_ratio(TEST_TARGET)
    np.testing.assert_array_equal(log_ratios, reweighter.log_ratio(TEST_TARGET))


def test_fit_is_invariant_to_units_of_features_and_weights(reweighter):
    units = np.array([1e-38, 1e12])
    model = ratios.Ratio().fit(TARGET * units, ORIGINAL * units, 1e-38, 1e12)
    expected = reweighter.log_ratio(TEST_TARGET)
    np.testing.assert_allclose(model.log_ratio(TEST_TARGET * units), expected, atol=0.02)


def test_predict_weights_is_finite_outside_training_range(reweighter):
    assert np.isfinite(reweighter.predict_weights([[1e300, -1e300], [-1e30, 0]])).all()


def test_networks_subtract_negative_weights():
    added, subtracted = np.random.default_rng(1).normal([1, 0], 0.5, (2, 2000, 2))
    numerator = np.concatenate([TARGET, added, subtracted])
    weights = np.repeat([1, -1], [12_000, 2000])
    assert measure_rms_error(ratios.Ratio().fit(numerator, ORIGINAL, weights)) < 0.06


def test_sklearn_classifier_subtracts_negative_weights():
    numerator, weights = np.r_[TARGET, TARGET[:2500]], np.repeat([1, -1], [10_000, 2500])
    assert measure_rms_error(ratios.Ratio(GaussianNB()).fit(numerator, ORIGINAL, weights)) < 0.06


@pytest.mark.parametrize("calibration", [None, "smooth"])
def test_sklearn_classifier_is_unbiased_for_unequal_sample_sizes(calibration):
    denominator = PROBLEM.draw_original(np.random.default_rng(1), 40_000)
    model = ratios.Ratio(GaussianNB(), calibration=calibration).fit(TARGET, denominator)
    assert measure_rms_error(model) < 0.04


def test_networks_are_unbiased_for_unequal_sample_sizes():
    denominator = PROBLEM.draw_original(np.random.default_rng(1), 50_000)
    assert measure_rms_error(ratios.Ratio().fit(TARGET[:1000], denominator)) < 5 / np.sqrt(1000)


@pytest.mark.parametrize(("slope", "intercept"), [(2, 0), (0, 0.1)], ids=["collinear", "constant"])
def test_fit_ignores_redundant_feature(slope, intercept):
    original, target, test_target = (
        np.c_[events[:, 0], slope * events[:, 0] + intercept]
        for events in (ORIGINAL, TARGET, TEST_TARGET)
    )
    assert measure_pt_rms_error(ratios.Ratio().fit(target, original), test_target) < 0.05


@pytest.mark.parametrize(
    ("classifier", "max_error"),
    [
        pytest.param(make_pipeline(StandardScaler(), LogisticRegression()), 0.04, id="pipeline"),
        pytest.param(LinearSVC(), 0.06, id="no predict_proba"),
        pytest.param(LinearDiscriminantAnalysis(), 0.04, id="no sample_weight"),
    ],
)
def test_sklearn_classifier_matches_exact_ratio(classifier, max_error):
    model = ratios.Ratio(classifier).fit(TARGET[:5000, 0], ORIGINAL[:, 0])
    assert measure_pt_rms_error(model, TEST_TARGET[:, :1]) < max_error


@pytest.mark.parametrize(
    ("calibration", "min_error", "max_error"),
    [(None, 0.9, 1.3), ("auto", 0, 0.06), ("histogram", 0, 0.13), ("isotonic", 0, 0.13)],
)
def test_calibration_corrects_overconfident_classifier(calibration, min_error, max_error):
    # Naive Bayes treats three copies of a feature as independent, which triples its log odds.
    original, target, test_target = (
        np.tile(events[:, :1], 3) for events in (ORIGINAL, TARGET, TEST_TARGET)
    )
    model = ratios.Ratio(GaussianNB(), calibration=calibration).fit(target, original)
    assert min_error < measure_pt_rms_error(model, test_target) < max_error
    assert np.abs(model.log_ratio([[-1e9] * 3, [1e9] * 3])).max() < 15


def test_auto_calibration_does_not_change_accurate_classifier():
    calibrated = ratios.Ratio(GaussianNB(), calibration="auto").fit(TARGET, ORIGINAL)
    uncalibrated = ratios.Ratio(GaussianNB(), calibration=None).fit(TARGET, ORIGINAL)
    np.testing.assert_array_equal(
        calibrated.log_ratio(TEST_TARGET), uncalibrated.log_ratio(TEST_TARGET)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": "isotone"}, "Did you mean 'isotonic'"),
        ({"classifier": "forest"}, "scikit-learn classifier"),
        ({"uncovered": 5}, "uncovered must be a fraction from 0 to 1, not 5"),
    ],
)
def test_invalid_option_raises_input_error(options, message):
    with pytest.raises(hu.InputError, match=message):
        ratios.Ratio(**options)


def test_log_ratio_raises_before_fit():
    with pytest.raises(hu.HepunfoldError, match="Call fit first"):
        ratios.Ratio().log_ratio(ORIGINAL)


def test_saved_model_predicts_without_importing_tensorflow(reweighter, tmp_path):
    path = str(tmp_path / "model.root")
    hu.save(reweighter, path)
    expected = reweighter.predict_weights(ORIGINAL)
    np.testing.assert_array_equal(hu.load(path).predict_weights(ORIGINAL), expected)
    script = (
        "import sys, hepunfold as hu; hu.OmniFold; hu.load(sys.argv[1]).log_ratio([[0, 1]]); "
        "assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_save_rejects_sklearn_classifier(tmp_path):
    model = ratios.Ratio(GaussianNB()).fit(TARGET, ORIGINAL)
    with pytest.raises(hu.InputError, match=r"GaussianNB cannot be saved.*pickle"):
        hu.save(model, tmp_path / "model.root")


def test_reweighted_response_matches_target_and_gives_model_uncertainty(reweighter):
    edges, truth = np.linspace(-2, 2, 5), ORIGINAL[:, 0]
    measured = np.random.default_rng(1).normal(truth, 0.4)
    nominal = hu.Response.empty(edges, edges).fill(measured, truth)

    varied = reweighter.response(nominal, ORIGINAL, measured, truth)

    expected = len(ORIGINAL) * np.diff(stats.norm.cdf(edges, 0.5))
    np.testing.assert_allclose(varied.truth.values(), expected, rtol=0.08)
    unfolder = hu.Unfolder(nominal, "ibu", systematics=[hu.Systematic("model", response=varied)])
    assert np.diag(unfolder.unfold(varied.measured).uncertainties["model"]).min() > 0
    study = hu.studies.non_closure(unfolder, varied.measured, reweighted=varied)
    assert 0 < np.abs(study.relative).max() < 0.3
