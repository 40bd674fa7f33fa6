"""Timers, and the description of a benchmark. Each module's `list_benchmarks` yields those."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]

# A child inherits the peak memory of its parent, so a small launcher process starts the job.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
try:
    subprocess.run(sys.argv[2:], stdout=subprocess.DEVNULL, check=True, timeout=float(sys.argv[1]))
except subprocess.TimeoutExpired:
    pass
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3)
"""


@dataclass
class Timing:
    seconds: float
    peak_megabytes: float | None = None
    timed_out: bool = False
    note: str = ""


@dataclass
class Benchmark:
    """One job.

    `target` is the minimum ratio of the reference's time to hepunfold's. `max_seconds` and
    `max_megabytes` are targets for hepunfold's own time and peak memory.
    """

    name: str
    time_hepunfold: Callable[[], Timing]
    reference_name: str = ""
    time_reference: Callable[[], Timing] | None = None
    target: float | None = None
    max_seconds: float | None = None
    max_megabytes: float | None = None


def describe_size(shape, systematic_count=0):
    text = f"{' x '.join(map(str, shape))} bins"
    return f"{text}, {systematic_count} systematics" if systematic_count else text


def time_calls(function, min_total_seconds=1.0):
    """Call `function` until `min_total_seconds` have passed, and return the shortest wall time."""
    durations = []
    while not durations or sum(durations) < min_total_seconds:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return Timing(min(durations))


def time_in_fork(function, warm_up=None, timeout_seconds=60):
    """Time `function` in a child process without output, which is killed after the timeout."""

    def run_child():
        for file_descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), file_descriptor)
        if warm_up:
            warm_up()
        sender.send(None)
        sender.send(time_calls(function))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=run_child)
    process.start()
    sender.close()  # a crash of the child then raises EOFError in `recv`
    try:
        receiver.recv()
        if receiver.poll(timeout_seconds):
            return receiver.recv()
        return Timing(timeout_seconds, timed_out=True)
    finally:
        process.kill()
        process.join()


def time_process(*arguments, repeat_count=1, timeout_seconds=3600):
    """Return the shortest wall time of ``python arguments...``, with its peak resident memory."""
    launcher = [sys.executable, "-S", "-c", _LAUNCHER, str(timeout_seconds)]
    command = [*launcher, sys.executable, *map(str, arguments)]
    timings = []
    for _ in range(repeat_count):
        with tempfile.TemporaryDirectory() as working_directory:
            output = subprocess.check_output(command, cwd=working_directory)
        seconds, peak_megabytes = map(float, output.split())
        timings.append(Timing(seconds, peak_megabytes, timed_out=seconds >= timeout_seconds))
    return min(timings, key=lambda timing: timing.seconds)


def time_cold_start(function, *arguments, **options):
    """Time a process that imports a module-level `function` and calls it with literal arguments."""
    code = (
        f"import sys; sys.path.insert(0, {str(REPOSITORY)!r}); "
        f"from {function.__module__} import {function.__name__} as job; job(*{arguments!r})"
    )
    return time_process("-c", code, **options)
