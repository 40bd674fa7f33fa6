"""The comparison of several methods on the same data."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from hepunfold.errors import InputError, check_open_interval
from hepunfold.methods.free_rates import has_unused_control_region
from hepunfold.parallel import map_in_order
from hepunfold.problem import Dataset
from hepunfold.progress import report_progress
from hepunfold.result import Result
from hepunfold.result.units import is_rescaled
from hepunfold.statistics import convert_level_to_sigmas
from hepunfold.studies.deviations import apply_error_floor, compute_pulls, find_largest_pull
from hepunfold.studies.study import Study, build_bin_table, defer_plot
from hepunfold.studies.unfolder_variants import enable_errors, remove_executor
from hepunfold.typing import DataLike, Executor, HistogramLike
from hepunfold.unfolder import Unfolder

DEFAULT_METHODS = "ibu", "fbu"
CONTROL_REGION_METHODS = "profile", "fbu"  # the default where a classical method would refuse

# The name of a method, options for `Unfolder.replace`, an unfolder, or its result.
type MethodSpec = str | Mapping[str, Any] | Unfolder | Result


@report_progress("Study compare")
def compare(
    unfolder: Unfolder,
    data: DataLike,
    *,
    cov: HistogramLike | None = None,
    methods: str | Sequence[str] | Mapping[str, MethodSpec] | None = None,
    level: float = 0.01,
    executor: Executor | None = None,
) -> Study:
    """Unfold the same data with other methods, and compare their results with the nominal one.

    The results share their data, so their errors are not added: each difference is divided by
    the larger of the two total errors. The test fails if the p-value of the largest difference,
    with the Bonferroni correction for the number of bins and methods, is below `level`.

    Parameters
    ----------
    methods
        Names, or ``{label: method}`` where each is a name, an `Unfolder`, a `Result`, or options
        such as ``{"method": "ibu", "iterations": 8}``. The default is ``"ibu"`` and ``"fbu"``.

    Returns
    -------
    Study
        With ``results`` by label, and the ``largest`` difference in units of the errors.
    """
    check_open_interval("level", level, 0, 1)
    unfolder = enable_errors(unfolder)
    problem, dataset = unfolder.problem, unfolder.read(data, cov)
    if not isinstance(methods, Mapping):
        defaults = CONTROL_REGION_METHODS if has_unused_control_region(problem) else DEFAULT_METHODS
        names = np.ravel(defaults if methods is None else methods).tolist()
        methods = {name: name for name in names if str(name).lower() != unfolder.method}
    if not methods:
        raise InputError(f"methods must name at least one method other than {unfolder.method}.")
    tasks = {str(label): _resolve_method(unfolder, method) for label, method in methods.items()}
    results = map_in_order(
        partial(_get_or_unfold_result, dataset), list(tasks.values()), executor, "Comparing methods"
    )
    results_by_label = dict(zip(tasks, results, strict=True))
    nominal = unfolder.unfold(dataset)
    nominal_label = f"{unfolder.method} (nominal)" if unfolder.method in tasks else unfolder.method

    nominal_errors = apply_error_floor(nominal.errors.ravel(), problem, dataset)
    columns = {nominal_label: nominal.values.ravel(), "error": nominal.errors.ravel()}
    pulls = {}
    for label, result in results_by_label.items():
        errors = np.maximum(nominal_errors, result.errors.ravel())
        pulls[label] = compute_pulls((result.values - nominal.values).ravel(), errors)
        columns |= {label: result.values.ravel(), f"{label} pull": pulls[label].round(2)}
    max_pull, location = find_largest_pull(pulls, problem.truth_binning)
    comparison_count = max(np.isfinite(list(pulls.values())).sum(), 1)
    pull_limit = convert_level_to_sigmas(1 - level / comparison_count)
    return Study(
        bool(max_pull <= pull_limit),
        f"The largest difference from {nominal_label} is {max_pull:.2f} errors ({location}); "
        f"{pull_limit:.1f} is allowed.",
        {"results": {nominal_label: nominal, **results_by_label}, "largest": max_pull},
        build_bin_table("Comparison of methods", problem.truth_binning, columns),
        defer_plot("draw_comparison", nominal, nominal_label, results_by_label),
    )


def _resolve_method(unfolder: Unfolder, method: MethodSpec) -> Unfolder | Result:
    if isinstance(method, Result):
        _validate_result(method, unfolder)
        return method
    if not isinstance(method, Unfolder):
        options = method if isinstance(method, Mapping) else {"method": method}
        method = unfolder.replace(**options)
    if method.problem.matrix.shape != unfolder.problem.matrix.shape:
        raise InputError(f"{method} must have the bins of {unfolder}.")
    return remove_executor(enable_errors(method))


def _validate_result(result: Result, unfolder: Unfolder) -> None:
    if not result.uncertainties:
        raise InputError(
            f"The {result.method} result in methods needs its errors. Give its unfolder instead."
        )
    if is_rescaled(result) or not result.binning.matches(unfolder.problem.truth_binning):
        raise InputError(
            f"The {result.method} result in methods must be in entries, as unfold returns it, "
            "and on the same bins."
        )


def _get_or_unfold_result(data: Dataset, task: Unfolder | Result) -> Result:
    return task if isinstance(task, Result) else task.unfold(data)
