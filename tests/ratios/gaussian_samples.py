"""A two-dimensional reweighting problem: the target has a shifted pt and a narrower eta."""

import numpy as np
import pandas as pd
from scipy import stats

from tests.cases.ratios import ReweightingProblem, compute_rms

PROBLEM = ReweightingProblem.from_marginals(
    (stats.norm(), stats.norm(0.5)), (stats.norm(), stats.norm(0, 0.8))
)
_rng = np.random.default_rng(0)
ORIGINAL = PROBLEM.draw_original(_rng, 10_000)
TARGET = PROBLEM.draw_target(_rng, 10_000)
TEST_TARGET = PROBLEM.draw_target(_rng, 10_000)
TEST_ORIGINAL = PROBLEM.draw_original(_rng, 10_000)


def to_data_frame(events):
    return pd.DataFrame(events, columns=["pt", "eta"])


def measure_rms_error(model):
    return compute_rms(model.log_ratio(TEST_TARGET) - PROBLEM.compute_log_weights(TEST_TARGET))


def measure_pt_rms_error(model, events):
    """Return the RMS error of a model of pt alone, which is the first column of `events`."""
    return compute_rms(model.log_ratio(events) - (events[:, 0] / 2 - 1 / 8))
