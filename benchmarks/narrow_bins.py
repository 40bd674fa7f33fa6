"""NPU and FBU where most bins are near their bound, under the default options."""

from functools import partial

from benchmarks.harness import Benchmark, time_calls, time_cold_start
from benchmarks.posterior import BASELINE_COMMIT, NARROW_ESS, time_baseline_fbu
from tests.cases.posterior import assert_moments_close, load_case, load_reference_moments

MAX_SECONDS = 60
DESCRIPTION_BY_CASE = {
    "narrow400": "400 narrow bins",
    "line192": "1,024 x 192 bins on one axis",
    "grid192": "1,024 x 192 bins on two axes",
}


def run_case(method, case_name):
    """Unfold, and check the result against the reference."""
    case = load_case(case_name)
    result = case.build_unfolder(method).unfold(case.measured)
    assert result.diagnostics["ess"] > 0.99 * NARROW_ESS
    assert_moments_close(result, *load_reference_moments(case_name, "gamma"))


def list_benchmarks():
    for bin_count in (100, 200):
        case_name = f"narrow{bin_count}"
        yield Benchmark(
            f"`fbu` with default options, {bin_count} narrow bins",
            partial(time_calls, partial(run_case, "fbu", case_name), min_total_seconds=4),
            f"`fbu` at {BASELINE_COMMIT}",
            partial(time_baseline_fbu, case_name),
            target=4,
        )
    for case_name, description in DESCRIPTION_BY_CASE.items():
        for method in ("npu", "fbu"):
            yield Benchmark(
                f"`{method}` from a cold start, {description}",
                partial(time_cold_start, run_case, method, case_name),
                max_seconds=MAX_SECONDS,
            )
