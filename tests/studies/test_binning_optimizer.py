"""`optimize_binning`, and Asimov data."""

from itertools import combinations

import hist
import numpy as np
import pytest

import hepunfold as hu


def create_edges(bin_count):
    return np.linspace(0, 1, bin_count + 1)


def draw_events(event_count, axis_count, seed, slope=0.25):
    rng = np.random.default_rng(seed)
    truth = rng.exponential(slope, (axis_count, event_count))
    measured = truth + 0.05 * (0.3 + truth) * rng.normal(size=truth.shape)
    measured[0, rng.random(event_count) < 0.2] = np.nan
    return tuple(measured), tuple(truth)


def create_inputs(measured_bins, truth_bins, event_count=10_000, flow=False):
    response = hu.Response.empty(measured_bins, truth_bins, flow=flow)
    axis_count = len(response.truth_binning.axes)
    response.fill(*draw_events(100_000, axis_count, seed=0))
    measured, _ = draw_events(event_count, axis_count, seed=1, slope=0.27)
    return response, hu.Spectrum(response.measured_binning).fill(measured)


def compute_relative_errors(response, data, **options):
    result = hu.Unfolder(response, "invert", bias_uncertainty=False, **options).unfold(data)
    return result.errors / result.values


SLICED = hu.Binning.sliced(create_edges(2), [create_edges(20), create_edges(30)])


@pytest.mark.parametrize(
    ("measured_bins", "truth_bins", "min_bin_count"),
    [
        (create_edges(60), create_edges(60), 10),
        (create_edges(60), create_edges(30), 10),
        (create_edges(20), create_edges(60), 8),
        ([create_edges(8)] * 2, [create_edges(8)] * 2, 16),
        (SLICED, SLICED, 10),
    ],
)
def test_merged_bins_meet_both_limits(measured_bins, truth_bins, min_bin_count):
    response, data = create_inputs(measured_bins, truth_bins)
    binning = hu.optimize_binning(response, data, min_purity=0.6)
    assert min_bin_count <= binning.size < response.truth_binning.size
    for merged in (response.rebin(truth=binning), response.rebin(binning, binning)):
        assert merged.purity.min() >= 0.6
        assert compute_relative_errors(merged, data).max() <= 0.1
        assert merged.simulation.truth.sum() == response.simulation.truth.sum()


def test_bin_count_equals_that_of_an_exhaustive_search():
    response, data = create_inputs(create_edges(8), create_edges(8))
    edges = create_edges(8)
    candidates = (
        [0, *inner, 1] for count in range(8) for inner in combinations(edges[1:-1], count)
    )
    counts = [
        len(item) - 1 for item in candidates if response.rebin(item, item).purity.min() >= 0.8
    ]
    assert hu.optimize_binning(response, data, 0.8, 10).size == max(counts) < 8


def test_diagonal_response_gives_the_poisson_limit_with_backgrounds_and_channels():
    response, counts = hu.Response(1e9 * np.eye(12)), np.full(12, 51.0)
    assert hu.optimize_binning(response, counts).size == 6
    # A background as large as the signal, with its own Poisson error, triples the variance.
    assert hu.optimize_binning(response, 2 * counts, background=counts).size == 2
    unfolder = hu.Unfolder({"a": response, "b": response}, "ibu", luminosity={"a": 1, "b": 1})
    assert hu.optimize_binning(unfolder, {"a": counts, "b": counts}).size == 12


@pytest.mark.parametrize("flow", [True, "truth"])
def test_flow_bins_stay_separate(flow):
    response, data = create_inputs(create_edges(60), create_edges(30), flow=flow)
    binning = hu.optimize_binning(response, data)
    assert binning.flow
    assert binning.axes[0].edges[[0, -1]].tolist() == [0, 1]
    assert binning.size >= 10


def test_categories_stay_separate_and_one_that_fails_gives_a_warning():
    axes = [hist.axis.StrCategory(["ee", "mumu"]), hist.axis.Regular(4, 0, 4)]
    binning = hu.Binning.of(axes)
    simulation = hu.Response(1e9 * np.eye(8)).simulation
    response = hu.Response.from_simulation(binning, binning, simulation)
    with pytest.warns(hu.UnfoldingWarning, match="1 of 3 merged bins miss.*mumu"):
        merged = hu.optimize_binning(response, [[60] * 4, [5] * 4])
    assert binning.merged_into(merged).tolist() == [0, 0, 1, 1, 2, 2, 2, 2]


def test_masked_cells_stay_masked():
    grid = hu.Binning.of([create_edges(6)] * 2)
    masked = grid.masked({0: (0.5, 1), 1: (0.5, 1)})
    response, data = create_inputs(masked, masked)
    merged = response.rebin(truth=hu.optimize_binning(response, data))
    assert merged.simulation.truth.sum() == response.simulation.truth.sum()
    assert compute_relative_errors(merged, data).max() <= 0.1


def test_matrix_without_edges_requires_zero_purity():
    response = hu.Response(1e9 * np.repeat(np.eye(6), 2, axis=0))
    with pytest.raises(hu.InputError, match="Pass min_purity=0"):
        hu.optimize_binning(response, np.full(12, 26))
    assert hu.optimize_binning(response, np.full(12, 26), min_purity=0).size == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_purity": 50}, "min_purity must be a fraction"),
        ({"max_relative_error": 0}, "max_relative_error must be a number"),
        ({"max_relative_error": 0.01}, "1 of 1 merged bins miss"),
    ],
)
def test_invalid_and_unreachable_limits_are_errors(options, message):
    with pytest.raises(hu.InputError, match=message):
        hu.optimize_binning(hu.Response(1e6 * np.eye(2)), [100, 100], **options)


@pytest.mark.parametrize("method", ["invert", "profile"])
def test_asimov_errors_are_the_poisson_errors_of_signal_and_background(method):
    truth, background = np.array([800.0, 200.0]), np.array([100, 300])
    response = hu.Response.from_matrix(0.5 * np.eye(2), truth=truth)
    unfolder = hu.Unfolder(response, method, background=background)
    for factor, data in [
        (1, unfolder.build_asimov_data()),
        (4, unfolder.build_asimov_data(4 * truth)),
    ]:
        result = unfolder.unfold(data)
        np.testing.assert_allclose(result.values, factor * truth, rtol=1e-4)
        expected_variances = (0.5 * factor * truth + background) / 0.5**2
        np.testing.assert_allclose(
            result.uncertainties["data"].diagonal(), expected_variances, rtol=1e-2
        )
        assert "Asimov data" in repr(result)


def test_asimov_data_require_a_truth_and_no_variation_of_the_data():
    response = hu.Response.from_matrix(np.eye(2))
    with pytest.raises(hu.InputError, match="require truth"):
        hu.Unfolder(response, "invert").build_asimov_data()
    unfolder = hu.Unfolder(response, "invert", systematics=[hu.Systematic("a", data=[5, 6])])
    with pytest.raises(hu.InputError, match="varies the observed data"):
        unfolder.build_asimov_data([5, 5])
