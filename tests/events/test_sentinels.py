"""A number that marks a missing value is never taken for a measurement."""

import numpy as np
import pytest

import hepunfold as hu

EVENT_COUNT = 2000


def simulate_events(feature_count=1):
    """Return positive measured and truth events, and a mask of 20% of them."""
    rng = np.random.default_rng(0)
    truth = 5 + rng.exponential(3, (EVENT_COUNT, feature_count))
    return truth * rng.normal(1, 0.1, truth.shape), truth, rng.random((EVENT_COUNT, 1)) < 0.2


@pytest.mark.parametrize("sentinel", [-9999, -999, -999.9, -99, -10, -1, -1e30, 1000, 9999])
@pytest.mark.parametrize("feature_count", [1, 3])
@pytest.mark.parametrize("side", ["measured", "truth"])
def test_omnifold_refuses_sentinel(side, feature_count, sentinel):
    measured, truth, is_missing = simulate_events(feature_count)
    events = {"measured": measured, "truth": truth}
    events[side] = np.where(is_missing, sentinel, events[side]).astype(np.float32)
    with pytest.raises(hu.InputError, match=f"{side} has the sentinel"):
        hu.OmniFold(**events)


def test_omnifold_refuses_sentinel_in_one_feature():
    measured, truth, is_missing = simulate_events(2)
    columns = {"pt": measured[:, 0], "mass": np.where(is_missing[:, 0], -999, measured[:, 1])}
    with pytest.raises(hu.InputError, match="mass of measured has the sentinel -999"):
        hu.OmniFold(columns, truth)


def test_omnifold_refuses_sentinel_in_data():
    measured, truth, is_missing = simulate_events()
    with pytest.raises(hu.InputError, match="data has the sentinel -9999"):
        hu.OmniFold(measured, truth).unfold(np.where(is_missing, -9999, measured))


@pytest.mark.parametrize("offset", [0, -8])
def test_omnifold_refuses_repeated_value_that_data_lack(offset):
    measured, truth, is_missing = simulate_events()
    omnifold = hu.OmniFold(np.where(is_missing, 0, measured + offset), truth)
    with pytest.raises(hu.InputError, match="sentinel 0"):
        omnifold.unfold(measured + offset)


def test_omnifold_accepts_discrete_and_clipped_features():
    measured, _, is_marked = simulate_events()
    pt, is_marked = measured[:, 0], is_marked[:, 0]
    columns = {
        "charge": np.where(is_marked, -1, 1),
        "pdg_id": np.where(is_marked, -211, 13),
        "mass": np.where(is_marked, 0, pt),
        "clipped": np.minimum(10 * pt, 99),
    }
    for events in (columns, *columns.values()):
        assert hu.OmniFold(events, events).simulated.is_matched.all()


@pytest.mark.parametrize("sentinel", [-9999, -99, 999])
@pytest.mark.parametrize(
    ("edges", "flow"), [([5, 8, 20], True), ([-np.inf, 8, np.inf], False)], ids=["flow", "inf"]
)
def test_fill_refuses_sentinel_in_unbounded_bin(edges, flow, sentinel):
    measured, truth, is_missing = (array[:, 0] for array in simulate_events())
    response = hu.Response.empty(edges, edges, flow=flow)
    with pytest.raises(hu.InputError, match=f"measured has the sentinel {sentinel}"):
        response.fill(np.where(is_missing, sentinel, measured), truth)


@pytest.mark.parametrize("edges", [[5, 8, 20], [5, 8, np.inf]])
def test_sentinel_out_of_range_is_a_miss(edges):
    measured, truth, is_missing = (array[:, 0] for array in simulate_events())
    actual, expected = (
        hu.Response.empty(edges, edges).fill(np.where(is_missing, marker, measured), truth)
        for marker in (-9999, np.nan)
    )
    assert actual == expected
