"""The components of `MigrationCounts`."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from hepunfold.response import MigrationCounts

SIMULATION = MigrationCounts.from_components(
    np.array([[60.0, 10], [20, 70], [0, 5]]),
    [[6, 1], [2, 7], [0, 3]],
    misses=[20, 15],
    miss_variances=[4, 5],
    fakes=[30, 10, 5],
    fake_variances=[8, 9, 0.01],
)


def test_totals_sum_their_components():
    assert_array_equal(SIMULATION.truth, [100, 100])
    assert_array_equal(SIMULATION.truth_variances, [12, 16])
    assert_array_equal(SIMULATION.matched_truth, [80, 85])
    assert_array_equal(SIMULATION.measured, [100, 100, 10])
    assert_allclose(SIMULATION.measured_variances, [15, 18, 3.01])
    assert_array_equal(SIMULATION.matched_measured, [70, 90, 5])


def test_replace_components_changes_only_the_copy():
    replaced = SIMULATION.replace_components(misses=0, fake_variances=[1, 2, 3])
    assert_array_equal(replaced.truth, [80, 85])
    assert_array_equal(replaced.fake_variances, [1, 2, 3])
    assert_array_equal(replaced.fakes, SIMULATION.fakes)
    assert_array_equal(replaced.miss_variances, [4, 5])
    assert_array_equal(SIMULATION.misses, [20, 15])


def test_properties_broadcast_over_toys():
    toys = [SIMULATION.draw_toy(np.random.default_rng(seed)) for seed in range(4)]
    stacked = SIMULATION.replace_cells(np.stack([toy.sumw for toy in toys]))
    assert_allclose(stacked.matrix, [toy.matrix for toy in toys])
    assert_allclose(stacked.acceptance, [toy.acceptance for toy in toys])


def test_reweight_preserves_matrix_and_scales_variances():
    reweighted = SIMULATION.reweight(np.array([2.0, 3.0]), fake_weights=0.5)
    assert_allclose(reweighted.matrix, SIMULATION.matrix)
    assert_allclose(reweighted.truth_variances, [4 * 12, 9 * 16])
    assert_allclose(reweighted.fakes, [15, 5, 2.5])


def test_fakes_are_never_minor_cells():
    is_minor = SIMULATION.replace_cells(SIMULATION.find_minor_cells(0.1))
    assert is_minor.counts.tolist() == [[False, True], [False, False], [True, False]]
    assert not is_minor.fakes.any()


def test_rebin_moves_dropped_bins_to_misses():
    simulation = SIMULATION.replace_components(out_of_range_counts=np.array([1.0, 2, 4]))
    rebinned = simulation.rebin(np.array([0, 0, 1]), np.array([0, 1]), shape=(1, 2))
    assert_array_equal(rebinned.counts, [[80, 80]])
    assert_array_equal(rebinned.misses, [20, 20])
    assert_array_equal(rebinned.measured, [203])
