"""The classical methods, beside RooUnfold."""

from functools import partial

import hist
import numpy as np

import hepunfold as hu
from benchmarks.harness import Benchmark, time_calls
from benchmarks.roounfold_reference import REFERENCE_NAME, run_script, time_roounfold
from hepunfold import roounfold

WARM_UP_BIN_COUNT = 24  # small, but above the `k` of svd
# The name, method, options, truth bin count and target ratio of each job.
JOBS = [
    ("`ibu` with covariance", "ibu", {"iterations": 4}, 900, 15),
    (
        "`ibu` with simulation statistics",
        "ibu",
        {"iterations": 4, "response_errors": "full"},
        200,
        100,
    ),
    ("`ibu` with 1,000 toys", "ibu", {"iterations": 4, "errors": "toys"}, 200, 500),
    ("`svd`", "svd", {"k": 20}, 200, 10),
    ("`tikhonov` with an L-curve scan", "tikhonov", {"scan": "l_curve"}, 200, 20),
]


def generate_histograms(bin_count, method="ibu", seed=0):
    """Return the (measured, truth, migration, data) histograms of a smeared, falling spectrum."""
    rng = np.random.default_rng(seed)
    # RooUnfold's L-curve needs more measured than truth bins.
    measured_bin_count = bin_count + (max(bin_count // 10, 2) if method == "tikhonov" else 0)
    measured_axis, truth_axis = (
        hist.axis.Regular(size, 0, 1) for size in (measured_bin_count, bin_count)
    )
    distances = np.subtract.outer(measured_axis.centers, truth_axis.centers) * bin_count
    # The constant tail fills every cell, which is the slowest case.
    kernel = np.exp(-0.5 * distances**2) + 0.2 / measured_bin_count
    expected = kernel / kernel.sum(0) * 1e5 * np.exp(-2 * truth_axis.centers)
    counts = rng.poisson(expected).astype(float)
    return (
        hist.Hist(measured_axis, data=counts.sum(1)),
        hist.Hist(truth_axis, data=np.rint(counts.sum(0) * 1.25)),
        hist.Hist(measured_axis, truth_axis, data=counts),
        hist.Hist(measured_axis, data=rng.poisson(counts.sum(1) / 10)),
    )


def build_response(histograms):
    _, truth, migration, _ = histograms
    return hu.Response(migration, truth=truth)


def time_unfolder(method, options, histograms):
    response, data = build_response(histograms), histograms[-1]
    options = {"response_errors": None, "bias_uncertainty": False} | options  # as in RooUnfold
    return time_calls(lambda: hu.Unfolder(response, method, **options).unfold(data).cov)


def time_roounfold_interface(method, options, histograms):
    *response_histograms, data = histograms
    response = roounfold.RooUnfoldResponse(*response_histograms)
    return time_calls(partial(run_script, roounfold, method, response, data, options))


def build_benchmark(name, method, options, bin_count, target, time_hepunfold=time_unfolder):
    histograms = generate_histograms(bin_count, method)
    warm_up_problem = generate_histograms(WARM_UP_BIN_COUNT, method)
    return Benchmark(
        f"{name}, {bin_count:,} bins",
        partial(time_hepunfold, method, options, histograms),
        REFERENCE_NAME,
        partial(time_roounfold, method, options, [histograms], warm_up_problem),
        target,
    )


def build_systematics_benchmark(systematic_count=250, bin_count=200):
    """RooUnfold unfolds each varied response separately, here without errors."""
    problems = [generate_histograms(bin_count, seed=seed) for seed in range(systematic_count + 1)]
    systematics = [
        hu.Systematic(f"s{index}", response=build_response(histograms))
        for index, histograms in enumerate(problems[1:])
    ]
    options = {"iterations": 4, "errors": None}
    return Benchmark(
        f"`ibu` with {systematic_count} varied responses, {bin_count} bins",
        partial(time_unfolder, "ibu", {"systematics": systematics}, problems[0]),
        REFERENCE_NAME,
        partial(time_roounfold, "ibu", options, problems, generate_histograms(WARM_UP_BIN_COUNT)),
        target=2,
    )


def list_benchmarks():
    for job in JOBS:
        yield build_benchmark(*job)
    yield build_systematics_benchmark()
    name = "`RooUnfoldBayes` of `hepunfold.roounfold`"
    yield build_benchmark(name, "ibu", {"iterations": 4}, 900, 15, time_roounfold_interface)
