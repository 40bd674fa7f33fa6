"""Copies of an unfolder with other errors, systematics or regularization."""

from dataclasses import replace
from typing import Any

from hepunfold.errors import InputError, check_seed
from hepunfold.methods.classical import Classical
from hepunfold.problem import Background, Dataset, Problem
from hepunfold.typing import Array
from hepunfold.unfolder import Unfolder

_REGULARIZATION_OPTIONS = "iterations", "k", "tau", "amplitude", "length"


def resolve_seed(seed: int | None, unfolder: Unfolder) -> int:
    """Return the validated `seed` of a study, or that of the unfolder if it is None."""
    return unfolder.seed if seed is None else check_seed(seed)


def enable_errors(unfolder: Unfolder) -> Unfolder:
    """Validate the first argument of a study, and return it with its errors enabled."""
    if not isinstance(unfolder, Unfolder):
        raise InputError(f"unfolder must be an Unfolder, not a {type(unfolder).__name__}.")
    return unfolder if unfolder.options.get("errors", True) else unfolder.replace(errors="analytic")


def disable_errors(unfolder: Unfolder) -> Unfolder:
    """Remove the errors and the systematics, unless the method's values depend on them."""
    if not isinstance(unfolder.estimator, Classical):
        return unfolder
    return unfolder.replace(problem=unfolder.problem.without_systematics(), errors=None)


def remove_bias_uncertainty(unfolder: Unfolder) -> Unfolder:
    """Remove the source ``"regularization"``, for a study that measures the bias itself."""
    if "bias_uncertainty" not in unfolder.estimator.get_option_names():
        return unfolder
    return unfolder.replace(bias_uncertainty=False)


def remove_background_errors(problem: Problem) -> Problem:
    """Set the variances of all backgrounds to zero."""
    backgrounds = {
        name: Background(background.values, 0 * background.values)
        for name, background in problem.backgrounds.items()
    }
    return replace(problem, backgrounds=backgrounds)


def remove_systematics(unfolder: Unfolder, response_errors: str | None) -> Unfolder:
    """Remove the systematics and the errors of the backgrounds, and set `response_errors`."""
    problem = remove_background_errors(unfolder.problem).without_systematics()
    return unfolder.replace(problem=problem, response_errors=response_errors)


def remove_data_variations(unfolder: Unfolder) -> Unfolder:
    """Remove the systematics that vary the data, which do not apply to pseudo-data."""
    systematics = tuple(
        systematic
        for systematic in unfolder.problem.systematics
        if not any(variation.data for variation in systematic.variations)
    )
    if len(systematics) == len(unfolder.problem.systematics):
        return unfolder
    return unfolder.replace(problem=replace(unfolder.problem, systematics=systematics))


def remove_executor(unfolder: Unfolder) -> Unfolder:
    """Remove the unfolder's executor, which cannot be pickled for a worker."""
    return unfolder.replace(executor=None) if unfolder.options.get("executor") else unfolder


def list_regularization_options(unfolder: Unfolder) -> list[str]:
    """Return the names of the method's regularization parameters."""
    option_names = unfolder.estimator.get_option_names()
    return [name for name in option_names if name in _REGULARIZATION_OPTIONS]


def set_regularization(unfolder: Unfolder, parameters: dict[str, float]) -> Unfolder:
    """Set regularization parameters, and disable any stopping rule."""
    options: dict[str, Any] = dict(parameters)
    if unfolder.options.get("stop"):
        options |= {"stop": None, "tolerance": None}
    return unfolder.replace(**options) if options else unfolder


def freeze_regularization(unfolder: Unfolder, data: Dataset) -> Unfolder:
    """Fix the regularization that `data` select. Asimov data would select a stronger one."""
    estimator, option_names = unfolder.estimator, list_regularization_options(unfolder)
    if isinstance(estimator, Classical):
        is_data_dependent = estimator.has_data_dependent_regularization
    else:
        is_data_dependent = isinstance(unfolder.options.get("tau"), str)
    if not (option_names and is_data_dependent):
        return unfolder
    diagnostics = disable_errors(unfolder).unfold(data).diagnostics
    parameters = {name: diagnostics[name] for name in option_names if name in diagnostics}
    return set_regularization(unfolder, parameters)


def unfold_values(unfolder: Unfolder, data: Dataset) -> Array:
    """Return the flat unfolded values of one dataset, without computing their errors."""
    batch = Dataset(data.values[None], data.variances[None], data.cov)
    return unfolder.unfold_many(batch).values.ravel()
