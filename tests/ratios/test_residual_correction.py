import numpy as np

from hepunfold.ratios.folds import FOLD_COUNT
from hepunfold.ratios.residual_correction import ResidualCorrection
from tests.cases.ratios import compute_rms

SAMPLE_SIZE = 50_000


def correct_zero_log_ratios(amplitude):
    """Return the exact log ratio of a modulated numerator, and the correction of a flat one.

    The correction has a column for each nominal member, and one for the unsmoothed replica.
    """
    events = np.random.default_rng(0).normal(size=(2 * SAMPLE_SIZE, 1))
    exact_ratios = 1 + amplitude * np.sin(2 * np.pi * events)
    weights = np.zeros((len(events), FOLD_COUNT + 1, 2))
    weights[:SAMPLE_SIZE, :, 0] = 1
    weights[SAMPLE_SIZE:, :, 1] = exact_ratios[SAMPLE_SIZE:]
    weights /= weights.sum(0)
    corrections = ResidualCorrection(events, len(events)).apply(
        np.zeros(weights.shape[:2]), weights, has_unsmoothed_replica=True
    )
    return np.log(exact_ratios[:, 0]), corrections


def test_correction_recovers_significant_modulation():
    expected, corrections = correct_zero_log_ratios(amplitude=0.15)
    assert compute_rms(corrections[:, 0] - expected) < 0.3 * compute_rms(expected)


def test_only_unsmoothed_replica_fits_noise():
    _, corrections = correct_zero_log_ratios(amplitude=0)
    assert compute_rms(corrections[:, 0]) < 0.01
    assert compute_rms(corrections[:, -1]) > 0.02


def test_correction_converges_for_replica_with_larger_weights():
    """In one tail, the replica has five times the curvature of the nominal members."""
    events = np.random.default_rng(0).normal(size=(5000, 1))
    exact_log_ratios = 0.05 * np.tanh(events)
    weights = np.ones((len(events), FOLD_COUNT + 1, 2))
    weights[events[:, 0] > 2, -1] = 5
    weights[..., 1] *= np.exp(exact_log_ratios)
    correction, log_ratios = ResidualCorrection(events, len(events)), np.zeros(weights.shape[:2])
    for _ in range(20):
        log_ratios = correction.apply(log_ratios, weights, has_unsmoothed_replica=True)
    assert np.abs(log_ratios - exact_log_ratios).max() < 0.01
