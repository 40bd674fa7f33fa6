"""Print the accuracy tables of the posterior: `python -m benchmarks.posterior_accuracy`."""

import numpy as np
from scipy.stats import gmean

from hepunfold.methods.npu_flow import build_flow
from hepunfold.sampling.importance import draw_weighted_sample
from tests.cases.posterior import (
    GENERATED_CASES,
    STORED_CASES,
    build_grid_case,
    build_narrow_case,
    compare_smooth_prior_with_ibu,
    load_case,
    load_reference_moments,
)

SEED_COUNT = 10
HEADER = "| problem | transport map | with the flow | worst mean, in widths | worst width |"
EFFICIENCY_HEADER = "| problem | transport map | pretrained flow | after `fit` | target |"
EFFICIENCY_DRAW_COUNT = 8192
# The name of each problem, and the efficiency that the pretrained flow must reach.
EFFICIENCY_TARGETS = {"ill40": 0.75, "narrow100": 0.25, "narrow200": 0.1}
MAX_EFFICIENCY_LOSS = 0.02  # against the transport map, on any problem


def unfold_with_each_seed(case, method):
    unfolder = case.build_unfolder(method)
    return [unfolder.replace(seed=seed).unfold(case.measured) for seed in range(SEED_COUNT)]


def format_row(case_name):
    case = load_case(case_name)
    expected_mean, expected_std = load_reference_moments(case_name, "gamma")
    fbu_results, npu_results = (unfold_with_each_seed(case, method) for method in ("fbu", "npu"))
    fbu_efficiency, npu_efficiency = (
        np.median([result.diagnostics["efficiency"] for result in results])
        for results in (fbu_results, npu_results)
    )
    results = fbu_results + npu_results
    mean_error = max(
        np.abs((result.values - expected_mean) / expected_std).max() for result in results
    )
    width_error = max(np.abs(result.errors / expected_std - 1).max() for result in results)
    return (
        f"| `{case_name}` | {fbu_efficiency:.3f} | {npu_efficiency:.3f} "
        f"| {mean_error:.3f} | {width_error:.1%} |"
    )


def list_efficiency_cases():
    """Yield the description, the problem and any target. The flow was trained on none."""
    for name, target in EFFICIENCY_TARGETS.items():
        yield f"`{name}`", load_case(name), target
    yield "60 bins, resolution of 4 bins", build_narrow_case(60, resolution=4), 0
    yield "100 narrow bins, 0.2 to 30 events each", build_narrow_case(100, peak_count=30), 0
    yield "14 x 14 bins, resolution of 1.2 bins", build_grid_case([14, 14], [14, 14], 1.2, 1e6), 0


def format_efficiency_row(description, case, target):
    """Compare the importance weights of the three proposals, without resampling."""
    transport_map = case.build_transport_map("gamma")
    tuned_parameters = case.build_unfolder("npu").fit(case.measured).estimator.get_state()["flow"]
    flows = None, build_flow(None, transport_map), build_flow(tuned_parameters, transport_map)
    efficiencies = [
        draw_weighted_sample(
            transport_map, EFFICIENCY_DRAW_COUNT, np.random.default_rng(0), flow
        ).compute_efficiency()
        for flow in flows
    ]
    is_met = efficiencies[1] >= max(target, efficiencies[0] - MAX_EFFICIENCY_LOSS)
    cells = [description, *(f"{value:.3f}" for value in efficiencies), f"{target or ''}"]
    return f"| {' | '.join(cells)}{'' if is_met else ' **missed**'} |"


if __name__ == "__main__":
    print(EFFICIENCY_HEADER, "| --- " * 5 + "|", sep="\n")
    for efficiency_case in list_efficiency_cases():
        print(format_efficiency_row(*efficiency_case), flush=True)
    print()
    print(HEADER, "| --- " * 5 + "|", sep="\n")
    for name in [*STORED_CASES, *GENERATED_CASES]:
        print(format_row(name), flush=True)
    error_ratios, coverages = compare_smooth_prior_with_ibu(200)
    print("smooth / IBU:", error_ratios.round(2), f"geometric mean {gmean(error_ratios):.2f}")
    print("coverage:", coverages.round(2))
