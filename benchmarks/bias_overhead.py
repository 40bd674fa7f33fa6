"""The cost of the shape correction and of the sources that cover a bias, beside omitting them."""

from functools import partial

import hist
import numpy as np

import hepunfold as hu
from benchmarks.harness import Benchmark, describe_size, time_calls

EVENT_COUNT = 2_000_000
MAX_CORRECTION_COST, MAX_SOURCE_COST = 2, 3
JOBS = [
    ("profile", (10,)),
    ("profile", (100,)),
    ("profile", (10, 10)),
    ("fbu", (10,)),
    ("fbu", (10, 10)),
]
IBU_SHAPES = [(200,), (30, 30)]


def generate_events(shape, slope, is_regular=True):
    """Return the axes, and the measured and true values as [axis, event]."""
    rng = np.random.default_rng(slope)
    truth = rng.exponential(1 / slope, (len(shape), EVENT_COUNT))
    axes = [hist.axis.Regular(size, 0.05, 1.05) for size in shape]
    if not is_regular:
        axes = [hist.axis.Variable(axis.edges) for axis in axes]
    return axes, rng.normal(truth, 0.4 / np.array(shape)[:, None]), truth


def fill_response(axes, measured, truth):
    return hu.Response.empty(axes, axes).fill(tuple(measured), tuple(truth)).simulation


def fill_histogram(axes, measured, truth):
    return hist.Hist(*axes, *axes, storage="weight").fill(*measured, *truth)


def time_unfolding(shape, method, **options):
    response = hu.Response(fill_histogram(*generate_events(shape, 2)))
    axes, measured, _ = generate_events(shape, 3)
    data = hist.Hist(*axes).fill(*measured)
    return time_calls(lambda: hu.Unfolder(response, method, **options).unfold(data).errors)


def list_benchmarks():
    for method, shape in JOBS:
        yield Benchmark(
            f"`{method}`, {describe_size(shape)}",
            partial(time_unfolding, shape, method),
            "`shape_correction=False`",
            partial(time_unfolding, shape, method, shape_correction=False),
            1 / MAX_CORRECTION_COST,
        )
    for shape in IBU_SHAPES:
        yield Benchmark(
            f"`ibu`, {describe_size(shape)}",
            partial(time_unfolding, shape, "ibu"),
            "`bias_uncertainty=False`",
            partial(time_unfolding, shape, "ibu", bias_uncertainty=False),
            1 / MAX_SOURCE_COST,
        )
    for shape, is_regular in ((20,), True), ((20,), False), ((8, 8), True):
        events = generate_events(shape, 2, is_regular)
        yield Benchmark(
            f"`Response.fill`, {describe_size(shape)}{'' if is_regular else ', variable'}",
            partial(time_calls, partial(fill_response, *events)),
            "boost-histogram",
            partial(time_calls, partial(fill_histogram, *events)),
            1 / MAX_CORRECTION_COST,
        )
