"""The cost of derived and joined results, beside that of the two unfoldings."""

import operator
from functools import partial

import numpy as np

import hepunfold as hu
from benchmarks.harness import Benchmark, describe_size, time_calls
from tests.cases.large import BandedProblem

SYSTEMATIC_COUNT = 20
JOBS = [("ibu", 20), ("fbu", 20), ("fbu", 100), ("ibu", 10_000)]
OPERATIONS = {
    "a / b": operator.truediv,
    "join_results": lambda a, b: hu.join_results({"a": a, "b": b}),
    "derive_result": partial(hu.derive_result, np.arctan2),
}


def unfold_pair(method, bin_count):
    problems = (BandedProblem(bin_count, bin_count, SYSTEMATIC_COUNT, seed=seed) for seed in (0, 1))
    results = [item.build_unfolder(method).unfold(item.draw_data()) for item in problems]
    return [result for result in results if result.errors.size]  # evaluates the lazy errors


def time_operation(operation, method, bin_count):
    results = unfold_pair(method, bin_count)
    return time_calls(lambda: operation(*results).errors)


def list_benchmarks():
    for method, bin_count in JOBS:
        for name, operation in OPERATIONS.items():
            yield Benchmark(
                f"`{name}`, `{method}`, {describe_size([bin_count], SYSTEMATIC_COUNT)}",
                partial(time_operation, operation, method, bin_count),
                "both unfoldings",
                partial(time_calls, partial(unfold_pair, method, bin_count)),
            )
