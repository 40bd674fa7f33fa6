"""NPU and FBU beside NumPyro's NUTS, sbi's neural posterior estimation and an earlier FBU."""

import subprocess
import sys
import tempfile
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks.harness import (
    REPOSITORY,
    Benchmark,
    Timing,
    time_calls,
    time_cold_start,
    time_process,
)
from tests.cases.posterior import load_case

TARGET_ESS = 1000
BOOTSTRAP_COUNT = 1000
SBI_TIMEOUT_SECONDS = 180  # over ten times the cold start of NPU, which is the target
NARROW_ESS = 10_000
MAX_COLD_START_RATIO = 1.5  # to the imports
IMPORT_CODE = (
    "import os; os.environ['TF_CPP_MIN_LOG_LEVEL'] = '3'; "
    "import setuptools, tensorflow, tensorflow_probability"
)
BASELINE_COMMIT = "0f06d58"  # its sampler has neither the pretrained flow nor the particle filter
BASELINE_CODE = """
import time, numpy as np, hepunfold as hu, scipy.special
case = np.load("case.npz")
unfolder = hu.Unfolder(hu.Response.from_matrix(case["matrix"], truth=case["simulated"]), "fbu")
start = time.perf_counter()
unfolder.unfold(case["measured"])
print(time.perf_counter() - start)
"""
# The name, description and target ratio of each problem.
NUTS_CASES = [
    ("falling20", "20 bins", 30),
    ("ill40", "40 ill-conditioned bins", 30),
    ("grid100", "10 x 10 bins", 30),
    ("sharp40_nuisances100", "40 bins, 100 systematics", 10),
]


def run_npu(case_name):
    case = load_case(case_name)
    case.build_unfolder("npu").unfold(case.measured)


def run_sbi(case_name):
    """Train the default NPE on 20,000 pairs from a uniform prior, and draw 10,000 samples."""
    import torch
    from sbi.inference import NPE
    from sbi.utils import BoxUniform

    torch.manual_seed(0)
    case = load_case(case_name)
    upper = torch.tensor(2 * case.simulated + 30, dtype=torch.float32)
    prior = BoxUniform(0 * upper, upper)
    truth = prior.sample((20_000,))
    counts = torch.poisson(truth @ torch.tensor(case.matrix.T, dtype=torch.float32))
    inference = NPE(prior, show_progress_bars=False)
    inference.append_simulations(truth, counts).train()
    measured = torch.tensor(case.measured, dtype=torch.float32)
    inference.build_posterior().sample((10_000,), x=measured)


def time_sbi(case_name):
    import_module("sbi")  # raises ImportError here, not in the child process
    return time_cold_start(run_sbi, case_name, timeout_seconds=SBI_TIMEOUT_SECONDS)


def time_sampler(method, case_name, target_ess=TARGET_ESS):
    """Return the time for `target_ess` effective samples, under the flat prior of NUTS."""
    case = load_case(case_name)
    unfolder = case.build_unfolder(method, prior="flat")
    result = unfolder.unfold(case.measured)
    # Resampling repeats draws, which can reduce the ESS below that of the weights.
    multiplicities = np.unique(result.samples[:, 0], return_counts=True)[1]
    resampled_ess = len(result.samples) ** 2 / (multiplicities @ multiplicities)
    seconds = time_calls(partial(unfolder.unfold, case.measured)).seconds
    return Timing(seconds * target_ess / min(result.diagnostics["ess"], resampled_ess))


def time_default_npu(case_name):
    """Return the time of `unfold` with the default options, after the imports and compilation."""
    run_npu("degenerate")
    return time_calls(partial(run_npu, case_name))


def time_baseline_fbu(case_name):
    """Return the time of `unfold` with the default options, at `BASELINE_COMMIT`."""
    case = load_case(case_name)
    with tempfile.TemporaryDirectory() as directory:
        command = ["git", "archive", BASELINE_COMMIT, "hepunfold"]
        archive = subprocess.check_output(command, cwd=REPOSITORY)
        subprocess.run(["tar", "x"], input=archive, cwd=directory, check=True)
        arrays = {name: getattr(case, name) for name in ("matrix", "simulated", "measured")}
        np.savez(Path(directory, "case.npz"), **arrays)
        output = subprocess.check_output([sys.executable, "-c", BASELINE_CODE], cwd=directory)
    return Timing(float(output))


@cache
def time_nuts(case_name, target_ess=TARGET_ESS):
    """Return the time for `target_ess` effective samples."""
    from benchmarks.nuts import compile_sampler, time_effective_sample

    case = load_case(case_name)
    return Timing(target_ess * time_effective_sample(compile_sampler(case), case.measured))


def time_npu_bootstraps(case_name):
    case = load_case(case_name)
    counts = np.random.default_rng(0).poisson(case.measured, (BOOTSTRAP_COUNT, case.measured.size))
    unfolder = case.build_unfolder("npu", prior="flat", samples=TARGET_ESS)
    unfolder.unfold_many(counts[:2])
    return time_calls(lambda: unfolder.unfold_many(counts).errors)


def list_benchmarks():
    yield Benchmark(
        "`npu` from a cold start, 10 bins",
        partial(time_cold_start, run_npu, "gauss10"),
        "sbi, without the likelihood",
        partial(time_sbi, "gauss10"),
        target=10,
    )
    yield Benchmark(
        "`npu` from a cold start, 40 ill-conditioned bins",
        partial(time_cold_start, run_npu, "ill40", repeat_count=3),
        "importing TensorFlow and TFP",
        partial(time_process, "-c", IMPORT_CODE, repeat_count=3),
        target=1 / MAX_COLD_START_RATIO,
    )
    for bin_count in (100, 200):
        case_name = f"narrow{bin_count}"
        yield Benchmark(
            f"`npu` with default options, {bin_count} narrow bins",
            partial(time_default_npu, case_name),
            f"`fbu` at {BASELINE_COMMIT}",
            partial(time_baseline_fbu, case_name),
            target=4,
        )
        yield Benchmark(
            f"`npu`, 10,000 effective samples, {bin_count} narrow bins",
            partial(time_sampler, "npu", case_name, NARROW_ESS),
            "NUTS",
            partial(time_nuts, case_name, NARROW_ESS),
            target=30,
        )
    for case_name, description, target in NUTS_CASES:
        yield Benchmark(
            f"`fbu`, 1,000 effective samples, {description}",
            partial(time_sampler, "fbu", case_name),
            "NUTS",
            partial(time_nuts, case_name),
            target,
        )
    yield Benchmark(
        "`npu`, 1,000 bootstraps, 20 bins",
        partial(time_npu_bootstraps, "falling20"),
        "NUTS, 1,000 times one dataset",
        lambda: Timing(BOOTSTRAP_COUNT * time_nuts("falling20").seconds),
        target=10,
    )
