"""The totals of a response in each of their forms, and their validation against the matrix."""

from itertools import product

import hist
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cases.sample import generate_sample
from tests.response.helpers import assert_counts_close, assert_sums_close, build_response

WEIGHT_SCALES = [1e-38, 1e-9, 1e-4, 1e-3, 1, 1e12]
DIMENSIONS = [(1, 1), (2, 2), (1, 2), (3, 1), (4, 4)]
ALL_FORMS = ("truth", "misses", "efficiency", "measured", "fakes", "acceptance")
SYMMETRIC_COUNTS = np.array([[800, 200], [200, 800]])


def fill_all_forms(sample, flow=False):
    response = sample.fill_response(flow)
    fractions = {"efficiency": response.efficiency, "acceptance": response.acceptance}
    return sample.fill_histograms() | fractions


def convert_to_arrays(histograms):
    return {name: histogram.values() for name, histogram in histograms.items()}


@pytest.mark.parametrize("flow", [False, True])
@pytest.mark.parametrize(
    ("forms", "dimensions"),
    [
        *product([("truth", "measured"), ("misses", "fakes"), ALL_FORMS], DIMENSIONS),
        # A fraction does not determine a bin without matched entries, which more axes produce.
        *product([("efficiency", "acceptance")], DIMENSIONS[:3]),
    ],
)
def test_totals_in_any_form_match_filled_response(forms, dimensions, flow):
    sample = generate_sample(dimensions, event_count=3000)
    response = build_response(fill_all_forms(sample, flow), *forms, flow=flow)
    assert_counts_close(response, sample.fill_response(flow))


def test_flow_cells_become_misses_and_fakes_unless_flow_is_set():
    axis = hist.axis.Regular(1, 0, 1)
    migration = hist.Hist(axis, axis)
    migration.view(flow=True)[:] = [[1, 2, 4], [8, 16, 32], [64, 128, 256]]

    simulation = hu.Response(migration, misses=[1000], fakes=[2000]).simulation

    assert simulation.sumw.tolist() == [[16, 2040], [1130, 0]]
    assert hu.Response(migration, flow=True).truth.values(flow=True).tolist() == [73, 146, 292]


def test_flow_adds_no_bins_to_plain_arrays():
    response = hu.Response(SYMMETRIC_COUNTS, truth=[1000, 1600], flow=True)
    assert response.matrix == pytest.approx(SYMMETRIC_COUNTS / [1000, 1600])


@pytest.mark.parametrize("weight_scale", WEIGHT_SCALES)
@pytest.mark.parametrize(
    "sample_options",
    [
        {"event_count": 12},
        {"event_count": 40, "weight_mean_std": (1, 1.5)},
        {"event_count": 300, "weight_mean_std": (1, 3), "bin_counts": (5, 5)},
        {"event_count": 300, "weight_mean_std": (1, 0.3), "efficiency": 1, "bin_counts": (4, 4)},
        {"event_count": 20000, "efficiency": 0.002, "bin_counts": (4, 4)},
    ],
)
def test_validation_accepts_consistent_totals(sample_options, weight_scale):
    for seed in range(8):
        sample = generate_sample(**sample_options, seed=seed)
        sample.weights *= weight_scale
        histograms, expected = sample.fill_histograms(), sample.fill_response()

        for forms in [("truth", "measured"), ("misses", "fakes"), ("truth", "misses", "fakes")]:
            assert_counts_close(build_response(histograms, *forms), expected)
        assert_allclose(build_response(histograms).simulation.counts, expected.simulation.counts)
        if (sample.weights > 0).all():
            arrays = convert_to_arrays(histograms)
            simulation = build_response(arrays, "truth", "measured").simulation
            assert_sums_close(simulation.sumw, expected.simulation.sumw)
            assert_allclose(build_response(arrays, "truth").matrix, expected.matrix)


@pytest.mark.parametrize("weight_scale", WEIGHT_SCALES)
@pytest.mark.parametrize("use_arrays", [False, True])
def test_validation_rejects_inconsistent_totals(weight_scale, use_arrays):
    sample = generate_sample(event_count=100_000, bin_counts=(8, 8), efficiency=0.97)
    sample.measured = 0.7 * sample.measured
    sample.weights *= weight_scale
    histograms = sample.fill_histograms()
    histograms["transposed"] = histograms["migration"].project(1, 0)
    if use_arrays:
        histograms = convert_to_arrays(histograms)
    migration, transposed = histograms["migration"], histograms["transposed"]
    truth, measured = histograms["truth"], histograms["measured"]

    with pytest.raises(hu.InputError, match=r"transposed.*truth_axes=0"):
        hu.Response(transposed, truth=truth, measured=measured)
    assert hu.Response(transposed, truth=truth, truth_axes=0) == hu.Response(migration, truth=truth)
    with pytest.raises(hu.InputError, match="allows only"):
        hu.Response(migration, truth=truth * 0.5)
    with pytest.raises(hu.InputError, match="disagree"):
        hu.Response(migration, measured=measured, fakes=histograms["fakes"] * 3)


@pytest.mark.parametrize("form", ["fakes", "misses"])
def test_unmatched_counts_equal_to_flow_cells_are_rejected(form):
    migration = generate_sample().fill_histograms()["migration"]
    flow_counts = getattr(hu.Response(migration).simulation, form)
    with pytest.raises(hu.InputError, match=f"{form} would be counted twice"):
        hu.Response(migration, **{form: flow_counts})


def test_fakes_that_include_flow_cells_disagree_with_measured():
    histograms = generate_sample().fill_histograms()
    fakes = histograms["fakes"].values() + build_response(histograms).simulation.fakes
    with pytest.raises(hu.InputError, match="must not repeat"):
        build_response(histograms, "measured", fakes=fakes)


def test_efficiency_above_one_is_accepted_within_rounding():
    response = hu.Response(SYMMETRIC_COUNTS, efficiency=[1.002, 0.5])
    assert_allclose(response.efficiency, [1.002, 0.5])


@pytest.mark.parametrize(
    ("efficiency", "message"),
    [([80, 50], "per cent"), ([0, 0.5], "is 0 in bin 0"), ([-1, 1], "allows")],
)
def test_invalid_efficiency_is_rejected(efficiency, message):
    with pytest.raises(hu.InputError, match=message):
        hu.Response(SYMMETRIC_COUNTS, efficiency=efficiency)


def test_efficiency_on_finer_bins_is_rejected():
    migration = SYMMETRIC_COUNTS, np.arange(3.0), np.arange(3.0)
    with pytest.raises(hu.InputError, match="fraction"):
        hu.Response(migration, efficiency=(np.full(4, 0.4), np.arange(5) / 2))


def test_fractions_preserve_variances_of_weighted_sample():
    sample = generate_sample(event_count=50_000, weight_mean_std=(1e-3, 0.3e-3))
    response = build_response(fill_all_forms(sample), "efficiency", "acceptance")
    assert_allclose(response.simulation.sumw2, sample.fill_response().simulation.sumw2, rtol=0.05)
