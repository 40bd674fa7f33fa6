"""The profile fit with all its MINOS intervals, beside pyhf with Minuit on the same model."""

from functools import partial

import hepunfold as hu
from benchmarks.harness import Benchmark, describe_size, time_calls, time_in_fork
from tests.cases.profile import build_scalable_problem, fit_with_pyhf

# The shape, the number of events and of systematics, and `response_errors`. With the statistics of
# the simulation, pyhf is slower by a larger factor than hepunfold.
PROBLEMS = [
    ((20,), 1e5, 0, None),
    ((40,), 1e5, 0, None),
    ((20,), 100, 0, None),
    ((20,), 1e5, 3, "full"),
    ((10,), 1e5, 250, None),
]


def time_profile(unfolder, data):
    assert unfolder.unfold(data).diagnostics["interval_backend"] == "minuit"
    return time_calls(lambda: unfolder.unfold(data).interval())


def time_pyhf(unfolder, data):
    import pyhf

    workspace = pyhf.Workspace(hu.histfactory_workspace(unfolder, data))
    model = workspace.model()

    def fit_with_minos():
        signal_strengths = [name for name in model.config.par_names if name.startswith("mu_")]
        fit_with_pyhf(workspace, model).minos(*signal_strengths)

    return time_in_fork(fit_with_minos, timeout_seconds=30)


def list_benchmarks():
    for shape, event_count, systematic_count, response_errors in PROBLEMS:
        inputs, data = build_scalable_problem(shape, event_count, systematic_count)
        unfolder = hu.Unfolder(method="profile", response_errors=response_errors, **inputs)
        description = f"{describe_size(shape, systematic_count)}, {event_count:,.0f} events"
        if response_errors:
            description += ", simulation statistics"
        yield Benchmark(
            f"`profile` with MINOS, {description}",
            partial(time_profile, unfolder, data),
            "pyhf with MINOS",
            partial(time_pyhf, unfolder, data),
            target=30,
        )
