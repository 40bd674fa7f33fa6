"""Problems with ten truth bins, for the coverage tests and the coverage table."""

import hist
import numpy as np
from scipy.special import ndtr

import hepunfold as hu

BIN_COUNT = 10
POSITIONS = np.linspace(-1, 1, BIN_COUNT)


def build_migration_matrix(resolution, efficiency=0.8, measured_bin_count=BIN_COUNT):
    """Return Gaussian smearing by `resolution` truth bins, with a constant efficiency."""
    edges = np.linspace(0, BIN_COUNT, measured_bin_count + 1)
    matrix = np.diff(ndtr((edges[:, None] - np.arange(BIN_COUNT) - 0.5) / resolution), axis=0)
    return efficiency * matrix / matrix.sum(0)


def build_histogram(values, weight=1.0):
    """Return a histogram whose variances are `weight` times `values`."""
    axes = (hist.axis.Regular(size, 0, 1) for size in np.shape(values))
    histogram = hist.Hist(*axes, storage=hist.storage.Weight())
    histogram.view().value, histogram.view().variance = values, weight * np.asarray(values)
    return histogram


def build_response(matrix, truth, weight=1.0, fakes=None):
    counts = matrix * truth
    misses = build_histogram((truth - counts.sum(0)).clip(0), weight)
    fakes = None if fakes is None else build_histogram(fakes, weight)
    return hu.Response(build_histogram(counts, weight), misses=misses, fakes=fakes)


def build_case(name):
    """Return the response, the other arguments of the unfolder, the truth and Asimov data."""
    truth, matrix = 4000 * np.exp(-POSITIONS), build_migration_matrix(0.45)
    weight, data_weight, fakes, background, options = 1.0, 1.0, None, 0.0, {}
    if name == "large simulation":
        weight = 0.01
    elif name == "weighted events":
        weight, data_weight = 0.5 + 0.3 * POSITIONS, 1.5 - 0.5 * POSITIONS
    elif name == "30% fakes and a background":
        fakes, background = 3 / 7 * matrix @ truth, np.full(BIN_COUNT, 1000.0)
        options["background"] = build_histogram(background, 2.0)
    elif name == "systematics":
        matrix, background = (
            build_migration_matrix(0.45, measured_bin_count=2 * BIN_COUNT),
            np.full(2 * BIN_COUNT, 200.0),
        )
        wider, narrower = (
            build_migration_matrix(resolution, measured_bin_count=2 * BIN_COUNT)
            for resolution in (0.5, 0.4)
        )
        options["background"] = build_histogram(background, 0.1)
        options["systematics"] = [
            hu.Systematic("luminosity", scale=0.02),
            hu.Systematic(
                "efficiency", response=build_response(matrix * (1 + 0.03 * POSITIONS), truth)
            ),
            hu.Systematic(
                "resolution",
                response=(build_response(wider, truth), build_response(narrower, truth)),
            ),
            hu.Systematic("cross section", scale={"background": 0.1}),
        ]
    elif name == "nearly diagonal, fully efficient":
        matrix = build_migration_matrix(0.25, efficiency=1.0)
    elif name == "low counts":
        truth, weight = 6 * np.exp(-1.5 * POSITIONS), 0.01
    elif name == "ill-conditioned":
        matrix, weight = build_migration_matrix(1.5), 0.01
    data = matrix @ truth + background + (0 if fakes is None else fakes)
    return (
        build_response(matrix, truth, weight, fakes),
        options,
        truth,
        build_histogram(data, data_weight),
    )


WELL_CONDITIONED_CASES = (
    "large simulation",
    "simulation as small as the data",
    "weighted events",
    "30% fakes and a background",
    "systematics",
    "nearly diagonal, fully efficient",
)


# The ratio of the truth to the simulation.
DISTORTIONS = {
    "slope": 1 + 0.3 * POSITIONS,
    "wave": 1 + 0.2 * np.sin(2 * np.pi * POSITIONS),
    "bump": 1 + 0.3 * np.exp(-0.5 * ((np.arange(BIN_COUNT) - 6) / 0.6) ** 2),
}
SIMULATION_TO_DATA_RATIO = 10
MIN_SIMULATED_COUNT = 1000  # in the central bins
MAX_EFFICIENCY_SHIFT = 0.05


def build_scaled_case(event_count):
    """Return a case with about `event_count` measured events in each of the central bins.

    An efficiency variation from an independent sample is about as large as the data's errors.
    """
    matrix = build_migration_matrix(0.45)
    truth = event_count / matrix.sum(0) * np.exp(-POSITIONS)
    weight = min(1 / SIMULATION_TO_DATA_RATIO, event_count / MIN_SIMULATED_COUNT)
    shift = min(event_count**-0.5, MAX_EFFICIENCY_SHIFT)
    varied_response = build_response(matrix * (1 + shift * POSITIONS), truth, weight)
    options = {"systematics": [hu.Systematic("efficiency", response=varied_response)]}
    return build_response(matrix, truth, weight), options, truth, build_histogram(matrix @ truth)


def measure_coverage(case, method, toys, executor=None, distortion=None, **overrides):
    """Run the coverage study of a case, which is given by its name or its events per bin."""
    build = build_case if isinstance(case, str) else build_scaled_case
    response, options, truth, data = build(case)
    if distortion:
        truth = truth * DISTORTIONS[distortion]
    options |= {"samples": 1000} if method in ("npu", "fbu") else {}
    unfolder = hu.Unfolder(response, method, **options | overrides)
    return hu.studies.coverage(unfolder, data, truth=truth, toys=toys, executor=executor)
