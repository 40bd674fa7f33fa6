import awkward as ak
import numpy as np
import pandas as pd
import pytest

import hepunfold as hu
from hepunfold import ratios
from tests.ratios.gaussian_samples import ORIGINAL, TARGET, TEST_TARGET, to_data_frame

EVENTS = TEST_TARGET[:50]
REORDERED_COLUMNS = {"eta": EVENTS[:, 1], "unused": EVENTS[:, 0] ** 2, "pt": EVENTS[:, 0]}


@pytest.mark.parametrize(
    "events",
    [
        pytest.param(pd.DataFrame(REORDERED_COLUMNS), id="data frame"),
        pytest.param(ak.zip(REORDERED_COLUMNS), id="awkward records"),
        pytest.param(REORDERED_COLUMNS, id="dict"),
        pytest.param(to_data_frame(EVENTS).to_records(), id="record array"),
        pytest.param(ak.Array(EVENTS), id="awkward matrix"),
        pytest.param(tuple(EVENTS.T), id="tuple of columns"),
        pytest.param(EVENTS.tolist(), id="list of rows"),
    ],
)
def test_log_ratio_is_independent_of_input_type(reweighter, events):
    np.testing.assert_array_equal(reweighter.log_ratio(events), reweighter.log_ratio(EVENTS))


def test_log_ratio_accepts_empty_input(reweighter):
    assert reweighter.log_ratio(EVENTS[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("numerator", "denominator", "message"),
    [
        (TARGET, ORIGINAL[:, 0], r"needs \(events, 2\)"),
        (to_data_frame(TARGET), {"pt": ORIGINAL[:, 0]}, "no column 'eta'"),
        (TARGET.T, ORIGINAL.T, r"must be \(events, features\)"),
        (np.r_[TARGET, [[0, np.nan]]], ORIGINAL, "Event 10000.*feature 1"),
        (np.ma.masked_less(TARGET, 0), ORIGINAL, "has nan"),
        (ak.Array([[1.0], [1, 2]]), ORIGINAL, "Flatten"),
        (TARGET[:5], ORIGINAL, "at least 20"),
    ],
)
def test_invalid_events_raise_input_error(numerator, denominator, message):
    with pytest.raises(hu.InputError, match=message):
        ratios.Ratio().fit(numerator, denominator)


@pytest.mark.parametrize(
    ("weight", "message"), [(-1, "must be positive"), ([1, 2], "weights of shape")]
)
def test_invalid_weights_raise_input_error(weight, message):
    with pytest.raises(hu.InputError, match=message):
        ratios.Ratio().fit(TARGET, ORIGINAL, weight)


def test_effective_sample_size_handles_tiny_signed_weights():
    assert ratios.effective_sample_size(1e-200 * np.array([2, 2, -1])) == pytest.approx(1)
