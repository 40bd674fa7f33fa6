"""Problems for the profile fit, and reference fits that are independent of the package."""

from functools import reduce

import numpy as np
from iminuit import Minuit
from scipy.special import ndtr, xlogy

import hepunfold as hu
from tests.cases.coverage import BIN_COUNT, build_migration_matrix
from tests.cases.interpolation import interpolate_factor

TRUTH = 800 * np.exp(-np.arange(BIN_COUNT) / 3)
MATRIX = build_migration_matrix(0.5, measured_bin_count=2 * BIN_COUNT)
RELATIVE_SLOPE_SHIFT = 0.08 * np.linspace(-1, 1, 2 * BIN_COUNT)
BACKGROUND = np.linspace(20.5, 5.5, 2 * BIN_COUNT)
EXPECTED_COUNTS = MATRIX @ TRUTH + BACKGROUND
SYSTEMATIC_COUNT = 3  # of `build_unfolder_with_systematics`


def draw_counts(expected, seed=1):
    return np.random.default_rng(seed).poisson(expected).astype(float)


def build_unfolder(matrix, **options):
    return hu.Unfolder(hu.Response.from_matrix(matrix), "profile", **options)


def build_unfolder_with_systematics(background_scale=1.0, **options):
    varied_response = hu.Response.from_matrix(MATRIX * (1 + RELATIVE_SLOPE_SHIFT)[:, None])
    systematics = [
        hu.Systematic("lumi", scale=0.05),
        hu.Systematic("slope", response=varied_response),
        hu.Systematic("rate", scale={"background": 0.2}),
    ]
    background = background_scale * BACKGROUND
    return build_unfolder(MATRIX, background=background, systematics=systematics, **options)


def build_inconsistent_problem(seed):
    """Return an unfolder with two asymmetric systematics, and data far from its model."""
    rng = np.random.default_rng(seed)
    matrix = 0.8 * rng.dirichlet(np.ones(6), 2).T
    systematics = [
        hu.Systematic(name, response=tuple(matrix * rng.uniform(0.85, 1.15, (2, *matrix.shape))))
        for name in ("first", "second")
    ]
    data = np.rint(matrix @ [1e5, 1e5] * rng.uniform(0.1, 3, 6))
    unfolder = hu.Unfolder(hu.Response.from_matrix(matrix), "profile", systematics=systematics)
    return unfolder, data


def maximize_likelihood(unfolder, data):
    """Return the `FitResult` behind ``unfolder.unfold(data)``."""
    return unfolder.estimator.maximize_likelihood(unfolder.read(data))[0]


def build_scalable_problem(shape, event_count, systematic_count=0):
    """Return an unfolder's keyword arguments and data. The simulation has ten times the events."""
    rng = np.random.default_rng(0)
    matrix = reduce(np.kron, map(_build_axis_matrix, shape))
    axis_spectra = [np.exp(-np.linspace(0, 2, bin_count)) for bin_count in shape]
    truth = reduce(np.multiply.outer, axis_spectra).ravel()
    truth *= event_count / truth.sum()
    counts = rng.poisson(10 * matrix * truth)
    misses = rng.poisson(10 * truth * (1 - matrix.sum(0)))
    response = hu.Response(counts.reshape(shape + shape), misses=misses.reshape(shape))

    # Each systematic modulates the efficiency of the measured bins by a sine of amplitude 1%.
    frequencies, phases = np.random.default_rng(1).uniform(0, 8, (2, systematic_count, 1))
    shifts = 0.01 * np.sin(frequencies * np.linspace(-1, 1, truth.size) + phases)
    systematics = []
    for index, shift in enumerate(shifts):
        varied_matrix = (response.matrix * (1 + shift)[:, None]).reshape(shape + shape)
        varied_response = hu.Response.from_matrix(varied_matrix)
        systematics.append(hu.Systematic(f"s{index}", response=varied_response))
    data = rng.poisson(matrix @ truth).reshape(shape)
    return {"response": response, "systematics": systematics}, data


def _build_axis_matrix(bin_count, resolution=0.5, efficiency=0.8):
    edge_offsets = np.arange(bin_count + 1)[:, None] - np.arange(bin_count) - 0.5
    return efficiency * np.diff(ndtr(edge_offsets / resolution), axis=0)


def fit_with_minuit(data, compute_expected, initial_truth, nuisance_count=0):
    """Fit (theta, t) with Minuit alone, with numerical derivatives and limits on t."""

    def compute_deviance(parameters):
        theta, truth = np.split(parameters, [nuisance_count])
        expected = compute_expected(theta, truth)
        deviance = 2 * (expected - data + xlogy(data, data) - xlogy(data, expected)).sum()
        return deviance + theta @ theta

    minuit = Minuit(compute_deviance, np.append(np.zeros(nuisance_count), initial_truth))
    minuit.limits[nuisance_count:], minuit.tol, minuit.strategy = (0, None), 1e-3, 2
    return minuit.migrad()


def compute_factor(theta, uncertainty):
    """Return the factor of ``scale=uncertainty``."""
    return interpolate_factor(theta, 1 + uncertainty, 1 - uncertainty)


def fit_systematics_with_minuit(data):
    """Fit the model of `build_unfolder_with_systematics` with Minuit."""

    def compute_expected(theta, truth):
        signal_factors = compute_factor(theta[0], 0.05) * (1 + RELATIVE_SLOPE_SHIFT) ** theta[1]
        return signal_factors * (MATRIX @ truth) + BACKGROUND * compute_factor(theta[2], 0.2)

    return fit_with_minuit(data, compute_expected, TRUTH, SYSTEMATIC_COUNT)


def fit_with_pyhf(workspace, model, **optimizer_options):
    """Fit a workspace with pyhf's Minuit optimizer, and return the Minuit object."""
    import pyhf

    optimizer = pyhf.optimize.minuit_optimizer(**optimizer_options)
    _, result = optimizer.minimize(
        pyhf.infer.mle.twice_nll,
        workspace.data(model),
        model,
        model.config.suggested_init(),
        model.config.suggested_bounds(),
        return_result_obj=True,
    )
    return result.minuit
