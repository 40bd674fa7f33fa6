"""The positions inside truth bins that a response keeps."""

import pickle

import hist
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose, assert_array_equal

import hepunfold as hu

AXIS = hist.axis.Regular(4, 1, 5)


@pytest.fixture
def events(rng):
    truth = rng.uniform(0, 6, 5000)
    measured = np.where(rng.random(truth.size) < 0.8, rng.normal(truth, 0.3), np.nan)
    return measured, truth, rng.normal(1, 0.5, truth.size)


def assert_sub_bins(response, events, min_cell_count=16):
    """Compare the sub-bins with a histogram of the matched `events` on the same edges."""
    measured, truth, weights = events
    sub_bins = response.simulation.sub_bins
    edges = response.measured_binning.axes[0].edges, sub_bins.axes[0].edges
    assert len(edges[1]) > min_cell_count
    expected = np.histogram2d(measured, truth, edges, weights=weights)[0]
    assert_allclose(sub_bins.sumw[:-1, 1:-1], expected, atol=1e-9)
    assert_allclose(
        sub_bins.sumw.sum(0)[1:-1], np.histogram(truth, edges[1], weights=weights)[0], atol=1e-9
    )


@pytest.mark.parametrize("axis", [AXIS, [1, 1.5, 3, 5], [1, 2, 4, np.inf]])
@pytest.mark.parametrize("flow", [False, True])
def test_filled_response_keeps_sub_bins_through_every_operation(tmp_path, events, axis, flow):
    if flow:
        events = [column[np.abs(events[0] - 3) < 2] for column in events]
    parts = [
        hu.Response.empty(AXIS, axis, flow=flow and "truth").fill(*columns)
        for columns in np.array_split(np.array(events), 2, 1)
    ]
    response = sum(parts, hu.Response.empty(AXIS, axis, flow=flow and "truth")) * 2
    hu.save(pickle.loads(pickle.dumps(response)), tmp_path / "response.root")
    loaded = hu.load(tmp_path / "response.root")
    assert_sub_bins(loaded.rebin(measured=2), [*events[:2], 2 * events[2]])


def test_tree_keeps_sub_bins(tmp_path, events):
    with uproot.recreate(tmp_path / "events.root") as file:
        file["events"] = dict(zip("mtw", events, strict=True))
    response = hu.Response.empty(AXIS, AXIS).fill_from(
        f"{tmp_path}/events.root:events", "m", "t", weight="w"
    )
    assert_sub_bins(response, events)


def test_finer_truth_bins_become_sub_bins(events):
    fine_axis = hist.axis.Regular(16, 1, 5)
    measured, truth, weights = events
    is_measured = np.abs(measured - 3) < 2
    migration = hist.Hist(AXIS, fine_axis, storage="weight").fill(
        measured[is_measured], truth[is_measured], weight=weights[is_measured]
    )
    totals = hist.Hist(fine_axis, storage="weight").fill(truth, weight=weights)
    assert_sub_bins(hu.Response(migration, truth=totals, truth_binning=AXIS), events)
    assert_sub_bins(hu.Response(migration, truth=totals).rebin(truth=4), events)


def test_sum_has_the_coarser_grid_or_none(events):
    filled = hu.Response.empty(AXIS, AXIS).fill(*events)
    migration = hist.Hist(AXIS, hist.axis.Regular(8, 1, 5), storage="weight").fill(
        *events[:2], weight=events[2]
    )
    merged = hu.Response(migration, truth_binning=AXIS)
    assert_sub_bins(filled + merged, [*events[:2], 2 * events[2]], min_cell_count=8)
    assert (filled + hu.Response(migration[:, ::2j])).simulation.sub_bins is None


@pytest.mark.parametrize("seed", range(10))
def test_values_on_edges_fall_in_the_bins_of_boost_histogram(seed):
    rng = np.random.default_rng(seed)
    low = round(rng.normal(0, 3), 1)
    axis = hist.axis.Regular(rng.integers(1, 40), low, low + rng.integers(1, 100) / 10)
    edges = np.concatenate([axis.edges, axis.edges.round(2), [-np.inf, np.inf, 1e308]])
    values = np.concatenate([edges, np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf)])
    response = hu.Response.empty(axis, axis).fill(values, values)
    assert_array_equal(
        response.simulation.counts, hist.Hist(axis, axis).fill(values, values).values()
    )
