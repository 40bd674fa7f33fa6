"""The stacked comparison with the data, before and after the fit."""

import hist
import numpy as np
import pytest
from matplotlib.figure import Figure

import hepunfold as hu
from hepunfold import plot
from hepunfold.methods.detector_level import predict_after_fit, predict_before_fit
from tests.cases.reports import FINE_PT_AXIS, simulate_response

MATRIX = np.array([[0.5, 0.1], [0.3, 0.3], [0.1, 0.5]])
TRUTH = np.array([4000.0, 2000.0])
BACKGROUNDS = {
    "signal": {"top": np.array([300.5, 200.5, 100.5]), "qcd": np.array([50.5, 100.5, 400.5])},
    "sideband": {"top": np.array([900.5, 500.5]), "qcd": np.array([100.5, 700.5])},
}


def build_unfolder(method="profile", *, constrain=None):
    return hu.Unfolder(
        {"signal": hu.Response.from_matrix(MATRIX, truth=TRUTH), "sideband": None},
        method,
        background=BACKGROUNDS,
        systematics=[hu.Systematic("qcd norm", scale={"qcd": 0.1}, constrain=constrain)],
        free_rates=["top"],
    )


def compute_expected_data(top_rate=1.5, qcd_rate=1.1):
    expected = {
        name: top_rate * item["top"] + qcd_rate * item["qcd"] for name, item in BACKGROUNDS.items()
    }
    expected["signal"] += MATRIX @ TRUTH
    return expected


DATA = {name: values.round() for name, values in compute_expected_data().items()}


def get_band_limits(collection):
    """Return the lower and upper limit of each bin of a band, as [lower or upper, bin]."""
    vertices = collection.get_paths()[0].vertices
    count = (len(vertices) - 3) // 2
    return np.array([vertices[1 : count + 1, 1][::2], vertices[count + 2 : -1, 1][::-2]])


def get_heights(drawn, label, panel_index=0):
    return np.diff(get_band_limits(drawn.artists[label][panel_index]), axis=0)[0]


def test_prefit_stack_is_nominal_simulation():
    drawn = plot.detector_level(build_unfolder(), DATA, ax=Figure())
    assert get_heights(drawn, "Signal") == pytest.approx(MATRIX @ TRUTH)
    assert get_heights(drawn, "top", 1) == pytest.approx(BACKGROUNDS["sideband"]["top"])
    assert get_heights(drawn, "Uncertainty") == pytest.approx(0.2 * BACKGROUNDS["signal"]["qcd"])
    ratios = drawn.artists["Data"][1].lines[0].get_ydata()
    assert ratios == pytest.approx(DATA["signal"] / compute_expected_data(1, 1)["signal"])


@pytest.mark.parametrize("method", ["profile", "fbu", "ibu"])
def test_postfit_stack_has_fitted_rates_and_adds_up_to_folded_result(method):
    unfolder = build_unfolder(method)
    result = unfolder.unfold(DATA).normalized()
    drawn = plot.detector_level(unfolder, DATA, result, ax=Figure())
    for index, bins in enumerate([slice(3), slice(3, 5)]):
        labels = ["top", "qcd", "Signal"][: 3 - index]
        total = sum(get_heights(drawn, label, index) for label in labels)
        assert total == pytest.approx(result.folded[bins])
    top, qcd = BACKGROUNDS["signal"].values()
    assert get_heights(drawn, "top") == pytest.approx(result.rates["top"][0] * top)
    pull = result.pulls.get("qcd norm", (0, 1))[0]
    assert get_heights(drawn, "qcd") == pytest.approx(1.1**pull * qcd, rel=0.002)


def test_postfit_signal_is_folded_result_with_background_statistics():
    background = hist.Hist(FINE_PT_AXIS, storage=hist.storage.Weight())
    background.view().value, background.view().variance = 300, 600
    response = simulate_response(1, measured=FINE_PT_AXIS)
    unfolder = hu.Unfolder(
        response, "profile", background=background, response_errors=None, shape_correction=False
    )
    data = unfolder.read(np.random.default_rng(0).poisson(response.measured.values() / 5 + 300))
    result = unfolder.unfold(data)
    expected = predict_after_fit(unfolder.problem, data, result)
    assert expected.signal == pytest.approx(response.matrix @ result.values, rel=0.01)
    assert expected.signal + expected.fakes == pytest.approx(expected.signal / response.acceptance)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("constrain", [True, False])
def test_postfit_band_is_spread_of_folded_result_around_true_expectation(constrain):
    unfolder, rng = build_unfolder(constrain=constrain), np.random.default_rng(0)
    deviations = []
    for _ in range(300):
        expected = compute_expected_data(qcd_rate=1 + 0.1 * rng.normal())
        toy = {name: rng.poisson(values) for name, values in expected.items()}
        deviations.append(unfolder.unfold(toy).folded - np.concatenate(list(expected.values())))
    errors = predict_after_fit(unfolder.problem, unfolder.read(DATA), unfolder.unfold(DATA)).errors
    assert np.std(deviations, axis=0) / errors == pytest.approx(1, abs=0.12)  # 3 sigma


@pytest.mark.parametrize("has_cov", [False, True])
def test_postfit_band_of_one_truth_bin_is_error_of_total(has_cov):
    unfolder = hu.Unfolder(hu.Response.from_matrix([[0.2], [0.6]]), "profile")
    data = unfolder.read([100, 300], cov=np.diag([100.0, 300.0]) if has_cov else None)
    errors = predict_after_fit(unfolder.problem, data, unfolder.unfold(data)).errors
    assert errors == pytest.approx([5, 15], rel=1e-3)


@pytest.mark.parametrize(
    ("normalize", "data_factor", "expected"),
    [(None, 1.2, 1), (None, 0.2, 0.2), (True, 1.2, 1.2), (False, 0.2, 1)],
)
def test_prefit_signal_is_scaled_only_if_far_from_data(normalize, data_factor, expected):
    response = simulate_response(1)
    unfolder = hu.Unfolder(response, "ibu")
    data = unfolder.read(response.measured * data_factor)
    total = predict_before_fit(unfolder.problem, data, normalize).total
    assert total == pytest.approx(expected * response.measured.values())


def test_prefit_band_of_replicas_is_their_standard_deviation():
    factors = np.random.default_rng(0).normal(1, 0.02, 30)
    members = [hu.Response.from_matrix(factor * MATRIX, truth=TRUTH) for factor in factors]
    systematics = [hu.Systematic.from_replicas("pdf", members)]
    response = hu.Response.from_matrix(MATRIX, truth=TRUTH)
    unfolder = hu.Unfolder(response, "ibu", systematics=systematics)
    errors = predict_before_fit(unfolder.problem, unfolder.read(MATRIX @ TRUTH), False).errors
    assert errors == pytest.approx(factors.std(ddof=1) * MATRIX @ TRUTH)


def test_counts_have_garwood_intervals():
    unfolder = hu.Unfolder(hu.Response.from_matrix([[0.5], [0.5]], truth=[3]), "ibu")
    (bars,) = plot.detector_level(unfolder, [0, 3], ax=Figure()).artists["Data"][0].lines[2]
    limits = np.array(bars.get_segments())[:, :, 1]
    assert limits == pytest.approx(np.array([[0, 1.841], [1.367, 5.918]]), abs=1e-3)


def test_invalid_arguments_raise_input_error():
    unfolder = hu.Unfolder(hu.Response.from_matrix(MATRIX), "ibu")
    with pytest.raises(hu.InputError, match="no simulated truth"):
        plot.detector_level(unfolder, DATA["signal"], ax=Figure())
    with pytest.raises(hu.InputError, match="result has 3 measured bins"):
        plot.detector_level(build_unfolder(), DATA, unfolder.unfold(DATA["signal"]), ax=Figure())
    with pytest.raises(hu.InputError, match="sideband"):
        plot.detector_level(build_unfolder(), DATA, channel="control", ax=Figure())
