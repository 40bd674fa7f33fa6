"""`ibu` with default errors on about 10,000 bins a side, as whole processes."""

from functools import partial, reduce

import numpy as np
from scipy import sparse

import hepunfold as hu
from benchmarks.harness import Benchmark, describe_size, time_cold_start
from tests.cases.large import BandedProblem

# The shape of the bins, and the number of varied responses.
JOBS = [((10_000,), 0), ((10_000,), 500), ((100, 100), 0), ((100, 100), 200), ((22, 22, 21), 0)]
EVENT_COUNT, SIMULATION_FACTOR, BACKGROUND_COUNT = 30_000, 10, 100  # events in the first bin


def run_job(shape, systematic_count):
    """Unfold a falling spectrum with a resolution of 0.45 bins on each axis, and print it."""
    rng = np.random.default_rng(0)
    # A flat matrix and flat vectors have the first axis fastest.
    factors = [BandedProblem(size, size, efficiency=0.93).matrix for size in reversed(shape)]
    matrix = reduce(partial(sparse.kron, format="csr"), factors)
    positions = (np.indices(shape).T.reshape(-1, len(shape)) / shape).mean(1)
    spectrum = EVENT_COUNT * np.exp(-3 * positions)
    counts, simulated = matrix.copy(), SIMULATION_FACTOR * spectrum
    counts.data = rng.poisson(matrix.data * simulated[matrix.indices]).astype(float)
    counts.eliminate_zeros()
    truth = counts.sum(0) + rng.poisson((1 - matrix.sum(0)) * simulated)
    data = rng.poisson(matrix @ (spectrum * (1 + 0.1 * np.sin(7 * positions))) + BACKGROUND_COUNT)

    def generate_systematics():
        for index in range(systematic_count):
            varied = counts.copy()
            varied.data *= 1 + 0.002 * np.cos(index * positions[counts.indices])
            yield hu.Systematic(f"variation_{index}", response=varied)

    binning = hu.Binning.of([np.arange(size + 1.0) for size in shape])
    response = hu.Response(
        counts,
        truth=truth.reshape(shape, order="F"),
        measured_binning=binning,
        truth_binning=binning,
    )
    background = np.full(shape, BACKGROUND_COUNT)
    unfolder = hu.Unfolder(
        response, "ibu", background=background, systematics=generate_systematics()
    )
    return repr(unfolder.unfold(data.reshape(shape, order="F")))


def list_benchmarks():
    for shape, systematic_count in JOBS:
        yield Benchmark(
            f"`ibu`, {describe_size(shape, systematic_count)}",
            partial(time_cold_start, run_job, shape, systematic_count),
            max_seconds=60,
            max_megabytes=3000,
        )
