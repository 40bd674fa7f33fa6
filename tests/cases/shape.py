"""Problems whose data differ from the simulation inside the truth bins."""

from collections.abc import Callable
from dataclasses import dataclass, field

import hist
import numpy as np
from scipy import stats

import hepunfold as hu
from tests.cases.toy_problems import compute_rms

SIMULATION_TO_DATA_RATIO = 1000


@dataclass
class ShapeProblem:
    """Densities of the true variable, and a resolution with the distribution `resolution_cdf`."""

    edges: np.ndarray
    support: np.ndarray
    resolution: Callable
    simulated_density: Callable
    true_density: Callable
    event_count: float
    resolution_cdf: Callable = field(default=stats.norm.cdf)


def subdivide_edges(edges, factor):
    bin_count = len(edges) - 1
    return np.interp(np.arange(bin_count * factor + 1) / factor, np.arange(bin_count + 1), edges)


def build_flow_histogram(values_with_flow, *edges):
    histogram = hist.Hist(*map(hist.axis.Variable, edges), storage="weight")
    histogram.view(flow=True).value = histogram.view(flow=True).variance = values_with_flow
    return histogram


def build_inputs(problem, measured_factor=1, truth_factor=1):
    """Return the response, the noise-free data and the true counts in `problem.edges`.

    The measured bins are `measured_factor` times finer than the reported bins. The migration
    matrix has truth bins that are `truth_factor` times finer, and flow bins on both axes.
    """
    migration, data, truth, measured_edges, truth_edges = compute_expectations(
        problem, measured_factor, truth_factor
    )
    response = hu.Response(
        build_flow_histogram(migration, measured_edges, truth_edges), truth_binning=problem.edges
    )
    return response, build_flow_histogram(data, measured_edges), truth


def build_product_inputs(problems, measured_factor, event_count):
    """Return the same for two independent observables, with a simulation of whole entries."""
    migrations, data, truths, measured_edges, truth_edges = zip(
        *(compute_expectations(problem, measured_factor, 1) for problem in problems), strict=True
    )
    scale = event_count / (problems[0].event_count * problems[1].event_count)
    migration = np.einsum("ik,jl", *migrations) * scale / SIMULATION_TO_DATA_RATIO
    response = hu.Response(build_flow_histogram(migration.round(), *measured_edges, *truth_edges))
    data = build_flow_histogram(scale * np.outer(*data), *measured_edges)
    return response, data, scale * np.outer(*truths)


def compute_expectations(problem, measured_factor, truth_factor):
    """Return the migration matrix and the data with flow bins, the truth, and both edges."""
    measured_edges = subdivide_edges(problem.edges, measured_factor)
    truth_edges = subdivide_edges(problem.edges, truth_factor)
    grid = np.unique(np.r_[problem.support, truth_edges])
    centers, widths = (grid[1:] + grid[:-1]) / 2, np.diff(grid)
    residuals = np.r_[-np.inf, measured_edges, np.inf][:, None] - centers
    kernel = np.diff(problem.resolution_cdf(residuals / problem.resolution(centers)), axis=0)
    is_in_range = (centers > problem.edges[0]) & (centers < problem.edges[-1])

    def compute_counts(density, total):
        counts = density(centers) * widths
        return counts * total / counts[is_in_range].sum()

    true_counts = compute_counts(problem.true_density, problem.event_count)
    simulated_total = SIMULATION_TO_DATA_RATIO * problem.event_count
    simulated_counts = compute_counts(problem.simulated_density, simulated_total)
    membership = np.digitize(centers, truth_edges)[:, None] == np.arange(len(truth_edges) + 1)
    migration = (kernel * simulated_counts) @ membership
    truth = np.histogram(centers, problem.edges, weights=true_counts)[0]
    return migration, kernel @ true_counts, truth, measured_edges, truth_edges


def compute_jet_resolution(pt):
    return pt * np.sqrt(0.05**2 + 1 / pt)


JET_BINS = np.geomspace(100, 1000, 11), np.geomspace(40, 1800, 4001)
PEAK_BINS = np.linspace(-3, 3, 11), np.linspace(-6, 6, 4001)
BOUNDED_BINS = np.linspace(0, 10, 11), np.linspace(0, 10, 4001)
PROBLEMS = {
    "jet_pt": ShapeProblem(
        *JET_BINS, compute_jet_resolution, lambda x: x**-5.0, lambda x: x**-5.5, 3e6
    ),
    "jet_pt_tail": ShapeProblem(
        *JET_BINS,
        compute_jet_resolution,
        lambda x: x**-5.0,
        lambda x: x**-4.5 * np.exp(-x / 900),
        1e6,
        lambda z: 0.85 * stats.norm.cdf(z) + 0.15 * stats.norm.cdf((z + 1) / 2.2),
    ),
    "peak": ShapeProblem(
        *PEAK_BINS, lambda x: 0.35, stats.norm(0, 1.2).pdf, stats.norm(0.2, 1).pdf, 1e6
    ),
    "peak_tail": ShapeProblem(
        *PEAK_BINS,
        lambda x: 0.2,
        stats.norm(0, 1.2).pdf,
        stats.norm(0.2, 1).pdf,
        1e6,
        stats.t(3).cdf,
    ),
    "two_peaks": ShapeProblem(
        np.linspace(-7, 7, 11),
        np.linspace(-7, 7, 4001),
        lambda x: 0.35,
        lambda x: 0.3 * stats.norm.pdf(x, -1.8, 0.8) + 0.7 * stats.norm.pdf(x, 1.8, 1.2) + 1e-3,
        lambda x: 0.3 * stats.norm.pdf(x, -2, 1) + 0.7 * stats.norm.pdf(x, 2, 1) + 1e-3,
        1e5,
    ),
    "flat_simulation": ShapeProblem(
        *BOUNDED_BINS, lambda x: 0.4, np.ones_like, lambda x: np.exp(-x / 2.5), 1e6
    ),
    "bump": ShapeProblem(
        *BOUNDED_BINS,
        lambda x: 0.4,
        lambda x: np.exp(-x / 3),
        lambda x: np.exp(-x / 3) * (1 + 0.3 * np.exp(-0.5 * ((x - 4.3) / 0.5) ** 2)),
        1e6,
    ),
}


def build_threshold_density(power, length):
    return lambda x: np.clip(x - 1.3, 1e-9, None) ** power * np.exp(-x / length)


def build_endpoint_density(power):
    return lambda x: np.clip(9.41 - x, 1e-9, None) ** power


def build_exponential_density(length):
    return lambda x: np.exp(-x / length)


WIDE_SUPPORT = np.linspace(0, 14, 4001)
EXPONENTIALS = build_exponential_density(3), build_exponential_density(2)
FURTHER_PROBLEMS = {
    "threshold": ShapeProblem(
        np.linspace(0, 10, 13),
        WIDE_SUPPORT,
        lambda x: 0.3,
        build_threshold_density(1.5, 1.5),
        build_threshold_density(1.2, 1.7),
        1e6,
    ),
    "endpoint": ShapeProblem(
        np.linspace(0, 10, 9),
        np.linspace(0, 9.4, 4001),
        lambda x: 0.5,
        build_endpoint_density(2),
        build_endpoint_density(2.4),
        1e6,
    ),
    "unequal_widths": ShapeProblem(
        np.array([20.0, 30, 40, 50, 70, 100, 150, 250, 500]),
        np.geomspace(8, 900, 4001),
        lambda x: 0.1 * x + 1,
        lambda x: x**-3.0,
        lambda x: x**-3.0 / (1 + x / 200),
        1e6,
    ),
    "narrow_resolution": ShapeProblem(
        np.linspace(1, 9, 9), WIDE_SUPPORT, lambda x: 0.05, *EXPONENTIALS, 1e7
    ),
    "wide_resolution": ShapeProblem(
        np.linspace(1, 9, 9), WIDE_SUPPORT - 2, lambda x: 0.9, *EXPONENTIALS, 1e7
    ),
    "shifted_scale": ShapeProblem(
        *JET_BINS,
        lambda x: 0.1 * x,
        lambda x: x**-4.0,
        lambda x: x**-4.5,
        1e6,
        stats.norm(-1.2).cdf,
    ),
    "energy_loss": ShapeProblem(
        np.linspace(2, 10, 11),
        WIDE_SUPPORT,
        lambda x: 0.4,
        *EXPONENTIALS,
        1e6,
        lambda z: stats.exponnorm.sf(-z, 3),
    ),
    "three_bins": ShapeProblem(
        np.array([0, 1, 2.5, 6]), WIDE_SUPPORT, lambda x: 0.3, *EXPONENTIALS, 1e6
    ),
    "sixty_bins": ShapeProblem(
        np.linspace(1, 9, 61),
        WIDE_SUPPORT,
        lambda x: 0.05,
        EXPONENTIALS[0],
        lambda x: np.exp(-x / 1.5) * (1 + 0.3 * np.sin(2 * x)),
        1e8,
    ),
    "steep_ratio": ShapeProblem(
        *BOUNDED_BINS, lambda x: 0.3, np.ones_like, build_exponential_density(0.85), 1e7
    ),
}


def measure_correction(response, data, truth, method="profile", **options):
    """Return the RMS bias without and with the correction, the RMS pull, and the error ratio.

    The biases are in units of the uncorrected errors, and the ratio is the median over the bins.
    """
    uncorrected, corrected = (
        hu.Unfolder(response, method, shape_correction=is_corrected, **options).unfold(data)
        for is_corrected in (False, True)
    )
    return (
        compute_rms((uncorrected.values - truth) / uncorrected.errors),
        compute_rms((corrected.values - truth) / uncorrected.errors),
        compute_rms((corrected.values - truth) / corrected.errors),
        np.median(corrected.errors / uncorrected.errors),
    )
