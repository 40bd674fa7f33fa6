import hist
import numpy as np
import pytest
from matplotlib.figure import Figure

import hepunfold as hu
from hepunfold.outputs.chi2_table import build_chi2_table
from hepunfold.result import Estimate

AXIS = hist.axis.Variable([0, 5, 15, 35, 100])
COUNTS = np.array([4000.0, 3000, 2000, 1000])
RESULT = hu.Unfolder(
    hu.Response.empty(AXIS, AXIS).fill(AXIS.centers, AXIS.centers), "invert", response_errors=None
).unfold([4030, 2940, 2020, 1010])
DENSITY = COUNTS / AXIS.widths


def test_chi2_prediction_units(rng):
    """For a normalized density, chi2 converts a histogram of counts."""
    axis, truth = hist.axis.Regular(5, 0, 10), rng.uniform(0, 10, 100_000)
    response = hu.Response.empty(axis, axis).fill(rng.normal(truth, 0.3), truth)
    result = hu.Unfolder(response, "ibu").unfold(rng.poisson(response.measured.values() / 10))
    density = result.normalized().density()
    expected = density.chi2(response.truth.values() / truth.size / axis.widths)
    assert density.chi2(response.truth) == pytest.approx(expected)


@pytest.mark.parametrize("prediction", [7 * COUNTS, COUNTS / 1e4, DENSITY / 1e4])
def test_chi2_of_normalized_density_accepts_counts_fractions_and_density(prediction):
    expected = RESULT.normalized().chi2(COUNTS / 1e4)
    assert RESULT.normalized().density().chi2(prediction) == pytest.approx(expected)


def draw_prediction(result, prediction):
    drawn = hu.plot.spectrum(result, prediction, ax=Figure(), ratio_label=None)
    return drawn.artists["Prediction"][0].get_data().values


@pytest.mark.parametrize("prediction", [COUNTS / 140, DENSITY / 140])
def test_chi2_and_plot_accept_contents_and_densities(prediction):
    result = RESULT.cross_section(140).density()
    assert result.chi2(prediction) == pytest.approx(RESULT.chi2(COUNTS))
    assert draw_prediction(result, prediction) == pytest.approx(DENSITY / 140)


@pytest.mark.parametrize("result", [RESULT.cross_section(140), RESULT.cross_section(140).density()])
def test_chi2_and_plot_convert_counts_that_agree_and_report_other_units(result):
    with pytest.warns(hu.UnfoldingWarning, match="other units"):
        assert result.chi2(COUNTS, COUNTS) == pytest.approx(RESULT.chi2(COUNTS, COUNTS))
    with pytest.warns(hu.UnfoldingWarning, match="other units"):
        assert draw_prediction(result, COUNTS) == pytest.approx(COUNTS / 140 / result.volumes)
    with pytest.raises(hu.InputError, match="not in the units"):
        result.chi2(10 * COUNTS)
    with pytest.warns(hu.UnfoldingWarning, match="not in the units"):
        draw_prediction(result, 10 * COUNTS)


def test_chi2_keeps_wrong_prediction_in_right_units():
    assert RESULT.density().chi2(2 * DENSITY) == pytest.approx(RESULT.chi2(2 * COUNTS))
    assert RESULT.chi2(100 * COUNTS) > 1e6


def test_ambiguous_units_warn_unless_stated():
    estimate = Estimate(COUNTS, {"data": np.diag(COUNTS)})
    density = hu.Result(hu.Binning.of([0, 2, 4, 6, 8]), estimate, "invert").density()
    with pytest.warns(hu.UnfoldingWarning, match="may hold densities"):
        assert density.chi2(COUNTS) == 0
    assert density.chi2(hu.read_prediction(COUNTS, density=False)) == 0
    assert density.chi2(hu.read_prediction(COUNTS, density=True)) == pytest.approx(COUNTS.sum())


def test_prediction_covariance_is_added_in_units_of_prediction():
    cov = np.diag(COUNTS) + np.outer(0.02 * COUNTS, 0.02 * COUNTS)
    residuals = RESULT.values - COUNTS
    expected = residuals @ np.linalg.solve(RESULT.cov + cov, residuals)
    assert RESULT.chi2(COUNTS, cov) == pytest.approx(expected)
    assert RESULT.density().chi2(COUNTS, cov) == pytest.approx(expected)
    density_cov = cov / np.outer(AXIS.widths, AXIS.widths)
    assert RESULT.density().chi2(DENSITY, prediction_cov=density_cov) == pytest.approx(expected)
    normalized = RESULT.normalized().chi2(COUNTS, cov)
    assert normalized == pytest.approx(RESULT.normalized().chi2(COUNTS, COUNTS))
    assert normalized.ndf == 3
    with pytest.raises(hu.InputError, match="4 by 4"):
        RESULT.chi2(COUNTS, np.eye(3))


def test_histogram_variances_are_used_only_by_read_prediction():
    histogram = hist.Hist(AXIS, storage="weight").fill(AXIS.centers, weight=COUNTS)
    assert RESULT.chi2(histogram) == pytest.approx(RESULT.chi2(COUNTS))
    assert RESULT.chi2(hu.read_prediction(histogram)) == pytest.approx(
        RESULT.chi2(COUNTS, COUNTS**2)
    )


def test_chi2_of_two_results_cancels_shared_systematic():
    first = RESULT.add_uncertainty("jes", shift=0.1 * COUNTS)
    estimate = Estimate(COUNTS, {"data": np.diag(COUNTS)}, {"jes": 0.1 * COUNTS[None]})
    second = hu.Result(RESULT.binning, estimate, "invert")
    assert first.chi2(second) == pytest.approx(RESULT.chi2(COUNTS, COUNTS))
    assert RESULT.chi2(second) == pytest.approx(RESULT.chi2(COUNTS, second.cov))


def test_smearing_applies_to_covariance_of_prediction():
    response = hu.Response.from_matrix(0.6 * np.eye(4) + 0.1, truth=COUNTS[::-1])
    result = hu.Unfolder(response, "ibu", bias_uncertainty=False).unfold(response.matrix @ COUNTS)
    smearing, cov = result.smearing, np.diag(9 * COUNTS)
    residuals = result.values - smearing @ (1.05 * COUNTS)
    expected = residuals @ np.linalg.solve(result.cov + smearing @ cov @ smearing.T, residuals)
    assert result.chi2(1.05 * COUNTS, cov, smear=True) == pytest.approx(expected)
    other = hu.Result(result.binning, Estimate(1.05 * COUNTS, {"data": cov}), "invert")
    assert result.chi2(other, smear=True) == pytest.approx(expected)


def test_plot_draws_uncertainty_of_prediction_as_band():
    prediction = hu.read_prediction(COUNTS, envelope=[1.2 * COUNTS, 0.9 * COUNTS])
    drawn = hu.plot.spectrum(RESULT.density(), {"NLO": prediction}, ax=Figure())
    y = drawn.artists["NLO (uncertainty)"][0].get_paths()[0].vertices[:, 1]
    assert (y.min(), y.max()) == pytest.approx((0.9 * DENSITY[-1], 1.2 * DENSITY[0]))


def test_chi2_table_has_row_or_note_for_each_prediction():
    predictions = {"NLO": hu.read_prediction(COUNTS, cov=COUNTS), "LO": 1000 * COUNTS}
    table = build_chi2_table(RESULT.density(), predictions)
    assert table.columns["chi2 / ndf"] == [f"{RESULT.chi2(COUNTS, COUNTS):.1f} / 4", "-"]
    assert table.columns["chi2 if exact"][0] == f"{RESULT.chi2(COUNTS):.1f} / 4"
    assert "not in the units" in table.notes[-1]


def test_result_in_other_units_is_refused():
    with pytest.raises(hu.InputError, match="units"):
        hu.plot.spectrum(RESULT.normalized(), RESULT, ax=Figure())
    with pytest.raises(hu.InputError, match="units"):
        RESULT.normalized().chi2(RESULT)
