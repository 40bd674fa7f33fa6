import numpy as np
import pytest

import hepunfold as hu
from hepunfold import ratios
from tests.cases.ratios import REWEIGHTING_PROBLEMS
from tests.ratios.gaussian_samples import ORIGINAL, PROBLEM, TARGET, TEST_TARGET, to_data_frame


def test_fit_reports_target_beyond_range_of_original():
    truncated = ORIGINAL[ORIGINAL[:, 1] < 1.6]  # 2.3% of the target lies beyond
    with pytest.raises(hu.InputError, match=r"2\.\d% of the weight of the target.*eta is above 1"):
        ratios.Reweighter().fit(to_data_frame(truncated), to_data_frame(TARGET))


def test_fit_reports_empty_region_inside_range_of_original():
    is_outside_disk = np.hypot(*(ORIGINAL - [1, 0]).T) > 0.35  # 6.5% of the target is inside
    with pytest.raises(hu.InputError, match=r"pt is from 0\.[67]\d* to 1\.[23]"):
        ratios.Reweighter().fit(to_data_frame(ORIGINAL[is_outside_disk]), to_data_frame(TARGET))


def test_fit_accepts_small_fraction_out_of_support():
    truncated = ORIGINAL[ORIGINAL[:, 1] < 2.1]  # 0.4% of the target lies beyond
    model = ratios.Reweighter().fit(truncated, TARGET)
    events = TEST_TARGET[TEST_TARGET[:, 1] < 2]
    assert np.std(model.log_ratio(events) - PROBLEM.compute_log_weights(events)) < 0.08


@pytest.mark.parametrize("seed", range(5))
def test_fit_accepts_sparse_tails_of_small_sample(seed):
    problem, rng = REWEIGHTING_PROBLEMS["shifted"], np.random.default_rng(seed)
    original, target = problem.draw_original(rng, 2000), problem.draw_target(rng, 2000)
    model = ratios.Reweighter().fit(original, target)
    assert problem.measure_rms_error(model.predict_weights, rng, 5000) < 0.15
