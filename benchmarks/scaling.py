"""Each method on small and large problems, and whole commands. The manual omits these rows."""

import tempfile
from functools import partial
from pathlib import Path

import uproot

import hepunfold as hu
from benchmarks.classical import build_benchmark, generate_histograms, time_roounfold_interface
from benchmarks.harness import REPOSITORY, Benchmark, describe_size, time_calls, time_process
from benchmarks.roounfold_reference import CLASS_BY_METHOD
from tests.cases.profile import build_scalable_problem

CLASSICAL_BIN_COUNTS = 5, 40, 200
# The method, its options, the shape, the event count and the number of systematics.
LARGE_JOBS = [
    ("ibu", {}, (2000,), 1e9, 0),
    ("ibu", {}, (20, 20), 1e7, 250),
    ("invert", {}, (10, 10, 10), 1e9, 0),
    ("wiener_svd", {}, (20, 20), 1e7, 0),
    ("profile", {}, (20, 20), 1e7, 250),
    ("profile", {}, (10, 10, 10), 1e9, 0),
    ("fbu", {}, (20, 20), 1e7, 250),
    ("fbu", {}, (10, 10, 10), 1e9, 0),
    ("fbu", {"prior": "smooth"}, (40,), 1e5, 0),
    ("npu", {}, (20, 20), 1e7, 0),
]


def time_default_errors(method, options, *size):
    inputs, data = build_scalable_problem(*size)
    return time_calls(lambda: hu.Unfolder(method=method, **inputs, **options).unfold(data).cov)


def time_unfold_command(bin_count):
    _, truth, migration, data = generate_histograms(bin_count)
    histograms = {"response": migration, "truth": truth, "data": data}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "inputs.root"
        with uproot.recreate(path) as file:
            file.update(histograms)
        flags = [f"--{key}={path}:{key}" for key in histograms]
        arguments = "unfold", *flags, "--method=ibu", "--output=result.root"
        return time_process("-m", "hepunfold", *arguments, repeat_count=3)


def list_benchmarks():
    for bin_count in CLASSICAL_BIN_COUNTS:
        for method, class_name in CLASS_BY_METHOD.items():
            yield build_benchmark(f"`{method}`", method, {}, bin_count, 1)
            yield build_benchmark(
                f"`{class_name}`", method, {}, bin_count, 1, time_roounfold_interface
            )
    for method, options, shape, event_count, systematic_count in LARGE_JOBS:
        name = ", ".join([f"`{method}`", *options.values(), describe_size(shape, systematic_count)])
        size = shape, event_count, systematic_count
        yield Benchmark(name, partial(time_default_errors, method, options, *size))
    yield Benchmark(
        "`import hepunfold`",
        partial(time_process, "-c", "import hepunfold", repeat_count=5),
        "`import uproot, hist`",
        partial(time_process, "-c", "import uproot, hist", repeat_count=5),
        target=1 / 1.3,
    )
    for bin_count in (20, 2000):
        name = f"`hepunfold unfold --method ibu`, {bin_count:,} bins"
        yield Benchmark(name, partial(time_unfold_command, bin_count))
    run_command = partial(time_process, "-m", "hepunfold")
    yield Benchmark("`hepunfold demo`", partial(run_command, "demo"))
    tutorial = REPOSITORY / "tutorials" / "jet_width.yaml"
    yield Benchmark(
        "`hepunfold run jet_width.yaml`", partial(run_command, "run", tutorial, "-o", ".")
    )
