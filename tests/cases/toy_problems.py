"""Toy problems and assertions for the tests of bias and coverage under default settings."""

import numpy as np
from scipy.special import ndtr

import hepunfold as hu

MAX_ERROR_RATIO = 1.5
MIN_COVERAGE = 0.58


def build_matrix(truth_count, measured_count, resolution, efficiency=0.8):
    """Return P[measured, truth] for a Gaussian `resolution` in units of truth bins."""
    centres = (np.arange(truth_count * 10) + 0.5) / 10
    edges = np.linspace(0, truth_count, measured_count + 1)
    matrix = np.diff(ndtr((edges[:, None] - centres) / resolution), axis=0)
    matrix = efficiency * matrix.reshape(measured_count, truth_count, 10).mean(axis=2)
    return np.where(matrix > 1e-9, matrix, 0)


def build_excess_problem():
    """Return a matrix, a simulated spectrum, and a truth with a 30% excess in bin 6."""
    index = np.arange(10)
    simulated = 20_000 * np.exp(-index / 4)
    truth = simulated * (1 + 0.3 * np.exp(-0.5 * ((index - 6) / 0.6) ** 2))
    return build_matrix(10, 10, 0.7), simulated, truth


def build_unfolder(response, method, **options):
    """Return an Unfolder with default settings, except for 1000 samples with "fbu"."""
    if method == "fbu":
        options["samples"] = 1000
    return hu.Unfolder(response, method, **options)


def draw_response(rng, matrix, spectrum):
    """Return a Response with Poisson cells and misses for the expected truth `spectrum`."""
    cells = rng.poisson(matrix * spectrum)
    return hu.Response(cells, misses=rng.poisson((1 - matrix.sum(axis=0)) * spectrum))


def draw_events(rng, expected_count, offset, mean, scale=1.0):
    """Return (measured, truth) for an exponential spectrum and a resolution of 8%."""
    truth = offset + rng.exponential(mean, rng.poisson(expected_count))
    return truth * scale * rng.normal(1, 0.08, truth.size), truth


def stack_bins(results):
    """Return the values and the errors of `results`, each with shape (toy, bin)."""
    return np.stack([(result.values, result.errors) for result in results], axis=1)


def stack_sums(results, bins=slice(None)):
    """Return the sum over `bins` and its error, each with shape (toy,)."""
    return np.transpose([(r.values[bins].sum(), r.cov[bins, bins].sum() ** 0.5) for r in results])


def compute_rms(values, axis=None):
    return np.sqrt(np.mean(np.square(values), axis=axis))


def compute_unbiased_covariance(matrix, truth, background=0.0):
    """Return the Cramer-Rao bound on the covariance of an unbiased estimate of `truth`."""
    return np.linalg.inv(matrix.T / (matrix @ truth + background) @ matrix)


def compute_unbiased_errors(matrix, truth, background=0.0):
    return np.sqrt(np.diag(compute_unbiased_covariance(matrix, truth, background)))


def assert_not_inflated(errors, reference):
    """Compare the median of `errors` over toys with `reference`, in the median bin."""
    ratio = np.median(np.median(errors, axis=0) / reference)
    assert ratio <= MAX_ERROR_RATIO, f"median error is {ratio:.2f} times the reference"


def assert_calibrated(values, errors, truth):
    """Require an RMS pull of at most 1.1 plus 3 sigma, with errors that match the deviations."""
    pull_rms = compute_rms((values - truth) / errors)
    limit = 1.1 + 3 / np.sqrt(2 * len(values))
    assert pull_rms <= limit, f"RMS pull {pull_rms:.2f}, limit {limit:.2f}"
    assert_not_inflated(errors, compute_rms(values - truth, axis=0))
