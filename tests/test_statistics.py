import numpy as np
import pytest
from numpy.testing import assert_allclose

from hepunfold import statistics


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_ess_matches_kish_formula_at_any_scale(scale):
    weights = np.array([1.0, 2, 3])
    assert statistics.compute_ess(scale * weights) == pytest.approx(36 / 14)
    log_weights = np.log(weights) + 10 * np.log(scale)
    assert statistics.compute_ess_from_log_weights(log_weights) == pytest.approx(36 / 14)


def test_ess_of_zero_weights_is_zero():
    assert statistics.compute_ess(np.zeros(3)) == 0
    assert statistics.compute_ess_from_log_weights(np.full(3, -np.inf)) == 0


@pytest.mark.parametrize("seed", range(20))
def test_systematic_resampling_rounds_each_expected_count(seed):
    rng = np.random.default_rng(seed)
    weights = rng.exponential(size=30) * (rng.random(30) < 0.7)
    indices = statistics.resample_systematically(weights, 200, rng)
    counts = np.bincount(indices, minlength=30)
    assert np.all(np.abs(counts - 200 * weights / weights.sum()) < 1)


def test_event_weights_are_interpolated_in_empty_and_negative_bins():
    values, variances = np.array([10.0, 0, -1, 20]), np.array([10.0, 0, 9, 80])
    assert_allclose(statistics.compute_event_weights(values, variances), [1, 2, 3, 4])


def test_weighted_count_toys_reproduce_mean_and_variance():
    # Unit weights, weights of 0.5, less than one entry, cancelled twice, negative, constant, empty.
    sumw = np.array([100, 3, 0.2, 0.1, 0, -5, 7, 0])
    sumw2 = np.array([100, 1.5, 0.2, 4, 2, 9, 0, 0])
    toy_count = 100_000
    toys, _ = statistics.draw_weighted_counts(sumw, sumw2, np.random.default_rng(0), toy_count)
    assert np.all(np.abs(toys.mean(0) - sumw) <= 4 * np.sqrt(sumw2 / toy_count))
    assert_allclose(toys.var(0), sumw2, rtol=0.03)
    assert not np.any(toys[:, :3] % [1, 0.5, 1])  # multiples of the event weight
    assert np.mean(toys[:, 3] < 0.1) == pytest.approx(0.5, abs=0.01)  # symmetric
