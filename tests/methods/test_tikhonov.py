"""The penalty and bias options of Tikhonov regularization."""

import hist
import numpy as np

import hepunfold as hu
from hepunfold.response import MigrationCounts
from tests.cases.classical import (
    build_response,
    draw_cells,
)


def test_density_penalty_preserves_linear_density():
    edges = np.array([0, 1, 2, 4, 8, 9, 16.0])
    truth = np.diff(edges) * (500 - 20 * (edges[1:] + edges[:-1]) / 2)
    binning, cells = hu.Binning.of(edges), draw_cells()
    response = hu.Response.from_simulation(
        binning, binning, MigrationCounts.from_padded(cells, cells)
    )
    data = response.fold(truth, fakes=True)
    unfolder = hu.Unfolder(response, "tikhonov", tau=10, bias=None, density=True)

    np.testing.assert_allclose(unfolder.unfold(data).values, truth)
    assert np.abs(unfolder.replace(density=False).unfold(data).values / truth - 1).max() > 0.3


def test_penalty_applies_only_along_named_axis():
    axes = hist.axis.Regular(3, 0, 1, name="pt"), hist.axis.Regular(4, 0, 1, name="y")
    binning, cells = hu.Binning.of(axes), np.diag([100.0] * 12 + [0])
    response = hu.Response.from_simulation(
        binning, binning, MigrationCounts.from_padded(cells, cells)
    )
    data = np.random.default_rng(0).poisson(100, (3, 4))

    unfolder = hu.Unfolder(response, "tikhonov", tau=1e4, penalty={"y": "derivative"})
    result = unfolder.replace(roounfold_bins=True).unfold(data)

    # A constant that is fitted with the weights 1 / data is the harmonic mean.
    harmonic_means = 1 / (1 / data).mean(1, keepdims=True)
    np.testing.assert_allclose(result.values, harmonic_means * np.ones(4), rtol=1e-6)


def test_smearing_matrix_includes_fixed_bias():
    response, truth = build_response(draw_cells()), np.linspace(3000, 500, 6)
    unfolder = hu.Unfolder(response, "tikhonov", tau=0.05, penalty="size", bias=np.full(6, 900))
    result = unfolder.unfold(response.fold(truth, fakes=True))
    np.testing.assert_allclose(result.smearing @ truth, result.values)
