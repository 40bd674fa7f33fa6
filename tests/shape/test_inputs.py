"""The shape correction on each kind of input, with data that are the reweighted simulation."""

import hist
import numpy as np
import pytest

import hepunfold as hu
from tests.cases.shape import measure_correction
from tests.cases.toy_problems import compute_rms

EDGES = np.linspace(1, 7, 7)


def draw_events(rng, axis_count=1, event_count=200_000):
    """Return measured and true values as [axis, event], and the weights of a steeper spectrum."""
    truth = rng.exponential(3, (axis_count, event_count))
    return rng.normal(truth, 0.35), truth, 4 * np.exp(-0.3 * truth.mean(0) * axis_count**0.5)


def fill_spectrum(bins, values, weights):
    return hu.Spectrum(bins).fill(tuple(values), weight=weights)


def build_coarse_response(measured, truth, edges=EDGES, **axis_options):
    axes = [hist.axis.Variable(edges) for _ in range(2 * len(truth))]
    return hu.Response(hist.Hist(*axes).fill(*measured, *truth))


def assert_corrected(response, data, truth, min_reduction=4, **options):
    before, after, pull, _ = measure_correction(response, data, truth, **options)
    assert before > 0.5, "the test problem has no bias"
    assert after < before / min_reduction
    assert pull < 1


@pytest.mark.parametrize("axis_count", [1, 2, 3])
@pytest.mark.parametrize("is_filled", [True, False])
def test_grids(rng, axis_count, is_filled):
    measured, truth, weights = draw_events(rng, axis_count, 300_000)
    edges = np.linspace(1, 7, 8 - axis_count - (axis_count == 3))
    bins = [edges] * axis_count
    response = build_coarse_response(measured, truth, edges)
    if is_filled:
        response = hu.Response.empty(bins, bins).fill(tuple(measured), tuple(truth))
    data, expected = (fill_spectrum(bins, values, weights) for values in (measured, truth))
    assert_corrected(response, data, expected.values.reshape(response.truth_binning.shape), 2.5)


@pytest.mark.parametrize("kind", ["sliced", "masked", "flow"])
@pytest.mark.parametrize("is_filled", [True, False])
def test_irregular_binnings(rng, kind, is_filled):
    measured, truth, weights = draw_events(rng, 2, 400_000)
    binning = {
        "sliced": hu.Binning.sliced([1, 2, 4, 7], [EDGES, [1, 2, 4, 7], [1, 3, 5, 7]]),
        "masked": hu.Binning.of([EDGES[::2], EDGES]).masked({0: (5, 7), 1: (4, 7)}),
        "flow": hu.Binning.of([[0.5, 1.5, 3, 5], [1, 2, 3, 5]], flow=True),
    }[kind]
    response = hu.Response.empty(binning, binning).fill(tuple(measured), tuple(truth))
    if not is_filled:
        axes = [axis.to_hist() for axis in binning.axes * 2]
        migration = hist.Hist(*axes).fill(*measured, *truth)
        response = hu.Response(migration, measured_binning=binning, truth_binning=binning)
    data, expected = (fill_spectrum(binning, values, weights) for values in (measured, truth))
    assert_corrected(response, data, expected.values.reshape(binning.shape), 2.5)


@pytest.mark.parametrize("fake_model", ["share", "bin", "subtract"])
def test_fakes_and_negative_weights(rng, fake_model):
    measured, truth, weights = draw_events(rng)
    signs = np.where(rng.random(weights.size) < 0.1, -1.0, 1.0)
    # Only with "share" do the fakes follow the signal of each bin.
    is_fake = rng.random(weights.size) < (0.1 if fake_model == "share" else 0.002)
    truth[:, is_fake] = np.nan
    bins = np.linspace(1, 7, 13)
    response = hu.Response.empty(bins, EDGES).fill(measured[0], truth[0], signs)
    data = fill_spectrum(bins, measured, signs * weights)
    expected = fill_spectrum(EDGES, truth, signs * weights).values
    assert_corrected(response, data, expected, 2, fake_model=fake_model)


def test_efficiency_that_varies_within_bins(rng):
    measured, truth, weights = draw_events(rng)
    measured[:, rng.random(weights.size) > 0.2 + 0.1 * truth[0]] = np.nan
    data, expected = (fill_spectrum(EDGES, values, weights) for values in (measured, truth))
    assert_corrected(build_coarse_response(measured, truth), data, expected.values)


def test_measured_axis_in_other_units(rng):
    measured, truth, weights = draw_events(rng)
    channels, channel_edges = 4000 - 500 * measured, np.sort(4000 - 500 * EDGES)
    axes = hist.axis.Variable(channel_edges), hist.axis.Variable(EDGES)
    response = hu.Response(hist.Hist(*axes).fill(channels[0], truth[0]))
    expected = fill_spectrum(EDGES, truth, weights).values
    assert_corrected(response, fill_spectrum(channel_edges, channels, weights), expected)


def test_channels_with_backgrounds_systematics_and_a_free_rate(rng):
    responses, data, expected = {}, {}, 0
    background = np.linspace(3000.5, 1000.5, 12)
    bins = np.linspace(1, 7, 13)
    for year, luminosity in {"2017": 1, "2018": 2}.items():
        measured, truth, weights = draw_events(rng, event_count=luminosity * 150_000)
        responses[year] = hu.Response.empty(bins, EDGES).fill(measured[0], truth[0])
        data[year] = fill_spectrum(bins, measured, weights).values + 1.2 * background
        expected = expected + fill_spectrum(EDGES, truth, weights).values
    responses["sideband"], data["sideband"] = None, [1.2e6 + 0.6]
    options = {
        "background": {
            "2017": {"top": background},
            "2018": {"top": background},
            "sideband": {"top": [1e6 + 0.5]},
        },
        "luminosity": {"2017": 1, "2018": 2},
        "free_rates": ["top"],
        "systematics": [hu.Systematic("luminosity", scale=0.001)],
    }
    assert_corrected(responses, data, expected, 3, **options)


def test_efficiency_variation_is_not_constrained(rng):
    """The correction applies to a varied response in the same proportion."""
    measured, truth, weights = draw_events(rng)
    bins = np.linspace(1, 7, 25)
    response = hu.Response.empty(bins, EDGES).fill(measured[0], truth[0])
    varied = hu.Response(
        0.95 * response.simulation.counts,
        fakes=0.95 * response.simulation.fakes,
        truth=response.truth.values(),
    )
    systematics = [hu.Systematic("efficiency", response=varied, constrain=True)]
    result = hu.Unfolder(response, "profile", systematics=systematics).unfold(
        fill_spectrum(bins, measured, weights)
    )
    assert result.pulls["efficiency"] == pytest.approx((0, 1), abs=0.02)


def test_category_axis_leaves_other_axis_corrected(rng):
    measured, truth, _ = draw_events(rng)
    flavors = rng.integers(2, size=truth.size)
    weights = np.exp(np.where(flavors, -0.3, 0.2) * truth[0])
    axes = hist.axis.IntCategory([0, 1]), hist.axis.Variable(EDGES)
    response = hu.Response(hist.Hist(*axes, *axes).fill(flavors, measured[0], flavors, truth[0]))
    data, expected = (
        hist.Hist(*axes, storage="weight").fill(flavors, values[0], weight=weights)
        for values in (measured, truth)
    )
    assert_corrected(response, data, expected.values())
    assert "not along axis 0: categories" in str(hu.Unfolder(response, "profile").unfold(data))


def test_integer_observable_in_wide_bins(rng):
    truth = rng.negative_binomial(4, 0.2, 300_000)
    measured, weights = (
        rng.binomial(truth, 0.9) + rng.poisson(1.5, truth.size),
        np.exp(-0.05 * truth),
    )
    edges = [0, 4, 8, 12, 17, 23, 30, 45]
    data, expected = (fill_spectrum(edges, [values], weights) for values in (measured, truth))
    assert_corrected(hu.Response.empty(edges, edges).fill(measured, truth), data, expected.values)
    assert_corrected(build_coarse_response([measured], [truth], edges), data, expected.values, 2)


def assert_not_corrected(response, data, reason):
    corrected, uncorrected = (
        hu.Unfolder(response, "profile", shape_correction=value).unfold(data)
        for value in (None, False)
    )
    np.testing.assert_array_equal(corrected.values, uncorrected.values)
    assert "shape" not in corrected.uncertainties
    assert corrected.diagnostics["shape_correction"] == f"not applied: {reason}"


def test_plain_array_is_not_corrected():
    response = hu.Response([[80, 10, 0], [10, 60, 10], [0, 10, 40]])
    assert_not_corrected(response, [9000, 5000, 2000], "no bin edges")


def test_axis_with_very_many_bins_is_not_corrected():
    axis, values = hist.axis.Regular(501, 0, 1), np.linspace(0, 0.9999, 10_000)
    response = hu.Response.empty(axis, axis).fill(values, values)
    unfolder = hu.Unfolder(response, "ibu", errors=None, shape_correction=True)
    assert "than 500 bins" in unfolder.unfold(response.measured).diagnostics["shape_correction"]


@pytest.mark.parametrize(
    "axis",
    [
        hist.axis.Integer(0, 6),
        hist.axis.Regular(6, -0.5, 5.5),
        hist.axis.Regular(6, 0, 6, label="$N_{jets}$"),
    ],
)
def test_multiplicity_is_not_corrected(rng, axis):
    truth = rng.poisson(2, 50_000)
    measured = rng.binomial(truth, 0.9) + rng.poisson(0.1, truth.size)
    data = hist.Hist(axis, storage="weight").fill(measured, weight=0.7**truth)
    reason = "one integer in each bin"
    assert_not_corrected(hu.Response(hist.Hist(axis, axis).fill(measured, truth)), data, reason)
    filled = hu.Response.empty(np.arange(7), np.arange(7)).fill(measured, truth)
    assert_not_corrected(filled, data.values(), "one value in each bin")


@pytest.mark.parametrize("resolutions", [(0.3, 0.3), (0.3, 0.001), (0.001, 0.3)])
def test_global_bin_numbers_are_not_corrected(rng, resolutions):
    truth = rng.uniform(0, 4, (2, 100_000))
    measured = rng.normal(truth, np.array(resolutions)[:, None]).clip(0, 3.999)
    measured_bins, truth_bins = ([4, 1] @ np.floor(values) for values in (measured, truth))
    axis = hist.axis.Regular(16, 0, 16)
    response = hu.Response(hist.Hist(axis, axis).fill(measured_bins, truth_bins))
    data = hist.Hist(axis, storage="weight").fill(measured_bins, weight=np.exp(-0.3 * truth.sum(0)))
    assert_not_corrected(response, data, "consecutive bins that are not adjacent")


def test_correction_vanishes_without_a_significant_slope(rng):
    measured, truth, weights = draw_events(rng)
    unfolder = hu.Unfolder(build_coarse_response(measured, truth), "profile")
    expected = fill_spectrum(EDGES, measured, weights**0.3).values
    shifts = [
        unfolder.unfold(counts).diagnostics["shape_shifts"]
        for counts in rng.poisson(50 * expected / expected.sum(), (20, 6))
    ]
    assert np.median(np.abs(shifts).max(1)) < 1e-4


@pytest.mark.parametrize("seed", range(25))
def test_random_response_closes_and_stays_finite(seed):
    rng = np.random.default_rng(seed)
    edges = np.cumsum(rng.lognormal(0, 0.8, rng.integers(3, 14))) * 10.0 ** rng.integers(-6, 7)
    span = np.ptp(edges)
    truth = edges[0] + span * (
        rng.beta(*rng.uniform(0.5, 4, 2), 10 ** rng.integers(3, 6)) * 1.4 - 0.2
    )
    measured = rng.normal(truth * rng.uniform(0.9, 1.1), span * 10 ** rng.uniform(-3, -1.2))
    response = build_coarse_response([measured], [truth], edges)
    if seed % 2:
        response = hu.Response.empty(edges, edges).fill(measured, truth)
    unfolder = hu.Unfolder(response, "profile", max_unexpected=1)
    closure = unfolder.unfold(response.measured)
    is_measured = np.isfinite(closure.errors) & (closure.errors > 0)
    np.testing.assert_allclose(unfolder.fold(response.truth), response.measured.values(), rtol=1e-6)
    assert np.abs(closure.diagnostics.get("shape_shifts", 0)).max() < 1e-6
    weights = np.exp(rng.normal(0, 2) * (truth - edges[0]) / span)
    result = unfolder.unfold(fill_spectrum(edges, [measured], weights))
    residuals = result.values - fill_spectrum(edges, [truth], weights).values
    assert compute_rms(residuals[is_measured] / result.errors[is_measured]) < 1
