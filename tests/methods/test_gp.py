"""Unfolding with a Gaussian process."""

import numpy as np

import hepunfold as hu
from tests.cases.classical import build_response, draw_cells


def test_errors_cover_truth_on_unequal_bins():
    widths = np.array([1, 1, 1, 2, 2, 5, 1, 10, 3, 0.2])
    cells = draw_cells(10, 10, fake_ratio=0) * np.append(widths, 0)
    response = build_response(cells, variances=np.zeros_like(cells))
    truth = 0.1 * response.simulation.truth * np.linspace(0.8, 1.3, 10)
    toys = np.random.default_rng(0).poisson(response.fold(truth), (20, 10))

    batch = hu.Unfolder(response, "gp", bias_uncertainty=False).unfold_many(toys)

    pulls = (batch.values - truth) / batch.errors
    assert np.sqrt((pulls**2).mean()) < 1.3
    error_ratios = batch.errors / hu.Unfolder(response, "invert").unfold_many(toys).errors
    assert error_ratios.max() < 1 and np.median(error_ratios) < 0.5
