"""The largest measurements, as whole processes that also generate or read their inputs.

A size is (measured bins, truth bins, varied responses). Select rows with ``-k``.
"""

import tempfile
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import hepunfold as hu
from benchmarks import large_commands
from benchmarks.harness import Benchmark, time_calls, time_cold_start
from benchmarks.large_commands import format_size
from benchmarks.rabbit_reference import fit_with_rabbit
from tests.cases.large import BandedProblem, build_channel_inputs, unfold_banded_problem

SMALL_SIZE, MEDIUM_SIZE, LARGE_SIZE = (1000, 400, 500), (3000, 1000, 2000), (20_000, 2000, 4000)
CHANNEL_PROBLEM = BandedProblem(40, 20, 20)
CHANNEL_COUNTS = 5, 50
MAX_VALUE_DIFFERENCE_SIGMAS, MAX_ERROR_DIFFERENCE = 0.1, 0.02


def run_rabbit_job(size, output_path):
    np.save(output_path, fit_with_rabbit(BandedProblem(*size)))


def run_thnsparse_job(path):
    response = hu.Response(f"{path}:migration", truth=f"{path}:truth")
    return hu.Unfolder(response, "ibu").unfold(f"{path}:data").errors


def time_rabbit(size):
    """Time rabbit, and note how far its result is from that of hepunfold for the same model."""
    if not find_spec("rabbit"):
        raise ImportError("rabbit")
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "result.npy")
        timing = time_cold_start(run_rabbit_job, size, str(output_path))
        if timing.timed_out:
            return timing
        expected_values, expected_errors = np.load(output_path)
    # With fixed totals, the statistics of the simulation are rabbit's Barlow-Beeston lite.
    values, errors = unfold_banded_problem("profile", size, response_errors="cells")
    value_difference = np.abs((values - expected_values) / expected_errors).max()
    error_difference = np.abs(errors / expected_errors - 1).max()
    note = f"values within {value_difference:.3f} sigma, errors within {error_difference:.1%}"
    is_close = (
        value_difference < MAX_VALUE_DIFFERENCE_SIGMAS and error_difference < MAX_ERROR_DIFFERENCE
    )
    return replace(timing, note=note if is_close else f"{note}: **disagrees**")


def time_channels(method, channel_count):
    """Time one call, as the imports of a process would hide the growth."""
    responses, systematics, data = build_channel_inputs(CHANNEL_PROBLEM, channel_count)
    return time_calls(
        lambda: hu.Unfolder(responses, method, systematics=systematics).unfold(data).errors, 5
    )


def build_banded_benchmark(method, size, is_sparse, **targets):
    name = f"`{method}`, {format_size(size)}, {'sparse' if is_sparse else 'dense'} arrays"
    repeat_count = 3 if size == SMALL_SIZE else 1
    job = partial(
        time_cold_start, unfold_banded_problem, method, size, is_sparse, repeat_count=repeat_count
    )
    return Benchmark(name, job, **targets)


def list_benchmarks():
    yield build_banded_benchmark(
        "profile",
        SMALL_SIZE,
        is_sparse=True,
        reference_name="rabbit",
        time_reference=partial(time_rabbit, SMALL_SIZE),
        target=50,
        max_megabytes=500,
    )
    yield build_banded_benchmark("profile", SMALL_SIZE, is_sparse=False, max_megabytes=500)
    for method, seconds in ("profile", 20), ("fbu", 60):
        for is_sparse in True, False:
            targets = {"max_seconds": seconds, "max_megabytes": 3000}
            yield build_banded_benchmark(method, MEDIUM_SIZE, is_sparse, **targets)
    yield build_banded_benchmark("profile", LARGE_SIZE, True, max_seconds=300, max_megabytes=8000)
    yield Benchmark(
        "`ibu`, 10000 x 10000, THnSparse",
        partial(time_cold_start, run_thnsparse_job, str(large_commands.THNSPARSE_FILE)),
        max_seconds=60,
        max_megabytes=3000,
    )
    few_count, many_count = CHANNEL_COUNTS
    for method in "profile", "fbu":
        yield Benchmark(
            f"`{method}`, {many_count} channels",
            partial(time_channels, method, many_count),
            f"{few_count} channels",
            partial(time_channels, method, few_count),
            target=1 / 15,
        )
    yield from large_commands.list_benchmarks(SMALL_SIZE, MEDIUM_SIZE)
