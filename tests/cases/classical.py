"""Small unfolding problems for the classical methods.

A `cells` array has the shape (measured + 1, truth + 1). Its last row holds the misses, and its
last column the fakes.
"""

import numpy as np

import hepunfold as hu
from hepunfold.response import MigrationCounts

CLASSICAL_METHODS = ["ibu", "invert", "bin_by_bin", "svd", "tikhonov", "ids", "gp", "wiener_svd"]
FAKE_MODELS = ["share", "subtract", "bin"]

RESOLUTION = 0.6  # in truth bins
DATA_SCALE = 0.3  # the size of the data relative to the simulation

TRIDIAGONAL_MATRIX = np.array(
    [[0.7, 0.1, 0, 0], [0.1, 0.6, 0.1, 0], [0, 0.1, 0.6, 0.1], [0, 0, 0.1, 0.7]]
)
TRIDIAGONAL_TRUTH = np.array([4000.0, 3000, 2000, 1000])


def draw_cells(measured_bin_count=6, truth_bin_count=6, fake_ratio=0.15, seed=0):
    """Draw the cells of an exponential spectrum with a Gaussian resolution."""
    measured_centers = (np.arange(measured_bin_count) + 0.5) / measured_bin_count
    truth_centers = (np.arange(truth_bin_count) + 0.5) / truth_bin_count
    distances = np.subtract.outer(measured_centers, truth_centers) * truth_bin_count
    kernel = np.exp(-0.5 * (distances / RESOLUTION) ** 2)
    truth, efficiency = 20_000 * np.exp(-2 * truth_centers), 0.6 + 0.3 * truth_centers
    matched = kernel / kernel.sum(0) * truth * efficiency
    expected = np.zeros((measured_bin_count + 1, truth_bin_count + 1))
    expected[:-1, :-1] = matched
    expected[-1, :-1] = truth - matched.sum(0)
    expected[:-1, -1] = fake_ratio * matched.sum(1) * (2 - 2 * measured_centers)
    return np.random.default_rng(seed).poisson(expected).astype(float)


def build_response(cells, variances=None):
    """Build a response on uniform bins from 0 to 1, by default with Poisson variances."""
    binnings = [hu.Binning.of(np.linspace(0, 1, edge_count)) for edge_count in cells.shape]
    simulation = MigrationCounts.from_padded(cells, cells if variances is None else variances)
    return hu.Response.from_simulation(*binnings, simulation)


def build_tridiagonal_response():
    """Build the response of `TRIDIAGONAL_MATRIX`, simulated with ten times its truth."""
    return hu.Response(10 * TRIDIAGONAL_MATRIX * TRIDIAGONAL_TRUTH, truth=10 * TRIDIAGONAL_TRUTH)


def compute_truth_weights(truth_bin_count):
    """Return the ratio of the truth of `draw_data` to the simulated truth."""
    return DATA_SCALE * np.linspace(0.8, 1.3, truth_bin_count)


def draw_data(cells, seed=1):
    """Draw data whose truth spectrum has another slope than the simulation."""
    column_weights = np.append(compute_truth_weights(cells.shape[1] - 1), DATA_SCALE)
    return np.random.default_rng(seed).poisson(cells[:-1] @ column_weights).astype(float)


def build_histogram(values, variances):
    return hu.Binning.of(np.linspace(0, 1, len(values) + 1)).to_hist(values, variances)


def assert_covariances_close(actual, expected, tolerance):
    """Compare each element in units of the product of the two expected standard deviations."""
    sigma = np.sqrt(np.diag(expected))
    assert (np.abs(actual - expected) / np.outer(sigma, sigma)).max() < tolerance
