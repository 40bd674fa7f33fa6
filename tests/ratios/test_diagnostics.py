import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import hepunfold as hu
from hepunfold import ratios
from tests.ratios.gaussian_samples import PROBLEM, TEST_ORIGINAL, TEST_TARGET


def test_calibration_curve_detects_scaled_log_ratios(reweighter):
    numerator, denominator = reweighter.log_ratio(TEST_TARGET), reweighter.log_ratio(TEST_ORIGINAL)
    curves = {
        "accurate": ratios.calibration_curve(numerator, denominator),
        "scaled": ratios.calibration_curve(1.3 * numerator, 1.3 * denominator),
    }
    assert curves["accurate"].p_value > 0.01
    assert curves["scaled"].p_value < 1e-6

    points = hu.plot.ratios.calibration(curves, ax=Figure()).artists["accurate"][0].lines[0]
    np.testing.assert_array_equal(points.get_ydata(), curves["accurate"].observed)


def test_adversary_roc_has_area_of_one_half_after_reweighting(reweighter):
    weights = reweighter.predict_weights(TEST_ORIGINAL)
    roc = ratios.adversary_roc(TEST_ORIGINAL, TEST_TARGET, weights)
    assert abs(roc.auc - 0.5) < 3 * roc.error < 0.02


def test_adversary_roc_has_optimal_area_without_weights():
    roc = ratios.adversary_roc(TEST_ORIGINAL, TEST_TARGET)

    exact_scores = [PROBLEM.compute_log_weights(x) for x in (TEST_TARGET, TEST_ORIGINAL)]
    pair_count = len(TEST_TARGET) * len(TEST_ORIGINAL)
    optimal_auc = stats.mannwhitneyu(*exact_scores).statistic / pair_count
    assert roc.auc == pytest.approx(optimal_auc, abs=0.015)
    line = hu.plot.ratios.roc({"unweighted": roc}, ax=Figure()).artists["unweighted"][0]
    np.testing.assert_array_equal(line.get_ydata(), roc.target)


def test_fit_is_independent_of_reference():
    rng = np.random.default_rng(1)
    theta, observed = rng.uniform(-1, 1, 30_000), rng.normal(0.2, 1, 100)
    model = ratios.ParameterizedRatio(make_pipeline(PolynomialFeatures(), LogisticRegression()))
    fits = {}
    for mean in (0, 0.5):
        fit = model.fit(rng.normal(theta), theta, rng.normal(mean, 1.2, 30_000)).mle(observed)
        assert fit.values[0] == pytest.approx(observed.mean(), abs=0.04)
        assert fit.errors[0] == pytest.approx(0.1, rel=0.1)
        fits[f"reference {mean}"] = fit

    scans = ratios.reference_independence(fits)

    assert scans.largest_shift < 0.5
    line = hu.plot.ratios.references(scans, ax=Figure()).artists["reference 0"][0]
    assert line.get_ydata().min() == pytest.approx(0, abs=0.01)
