"""The estimate of a function of several estimates, with linear propagation of every source."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hepunfold.errors import InputError, warn
from hepunfold.result.cross_covariance import (
    check_shared_data,
    merge_dependencies,
    propagate_origins,
    sum_matrices,
)
from hepunfold.result.estimate import Estimate
from hepunfold.result.lineage import transform_dependencies
from hepunfold.result.normalizations import (
    PROPORTIONALITY_RTOL,
    cancel_normalizations,
    find_relative_shifts,
)
from hepunfold.sparse_low_rank import AnyMatrix, to_array
from hepunfold.typing import Array

OPERAND_COUNT_KEY = "operands"  # the diagnostic that marks a derived or joined result


def combine_estimates(
    estimates: Sequence[Estimate], derivatives: Sequence[AnyMatrix], values: Array
) -> Estimate:
    """Return `values` with the sources of all `estimates`. Shifts of one name are added.

    Parameters
    ----------
    derivatives
        For each estimate, those of `values` with respect to it, as [its bin, bin].
    """
    dependencies = merge_dependencies(
        dependency
        for estimate, block in zip(estimates, derivatives, strict=True)
        for dependency in transform_dependencies(estimate.origin_dependencies, _multiply_by(block))
    )
    shifts = [estimate.shared_shifts for estimate in estimates]
    combined = Estimate(
        values,
        propagate_origins(dependencies),
        _add_rows_by_source(shifts, derivatives),
        {OPERAND_COUNT_KEY: len(estimates), **_merge_bootstrap_counts(estimates)},
        dependencies=dependencies,
    )
    return _propagate_normalizations(combined, estimates, derivatives)


def check_estimates(estimates: Sequence[Estimate], combined: Estimate) -> None:
    """Report the correlations between `estimates` that `combined` cannot have."""
    dependencies = combined.dependencies
    if len(dependencies) <= max(len(estimate.origin_dependencies) for estimate in estimates):
        return
    check_shared_data(dependencies)
    added_sources = [
        source for dependency in dependencies for source in dependency.origin.inputs.added_sources
    ]
    if repeated := sorted({name for name in added_sources if added_sources.count(name) > 1}):
        warn(
            f"The sources {repeated} were added to each result as a cov, which has no sign, so "
            "they are treated as independent. Add a shift to correlate them, or use two names."
        )


def expand_directions(rows: Array, row_count: int = 2) -> Array:
    """Return one symmetrized row as (up, down) if `row_count` is 2, and other rows unchanged."""
    return np.concatenate([rows, -rows]) if (len(rows), row_count) == (1, 2) else rows


def _multiply_by(block: AnyMatrix) -> Callable[[Any], Any]:
    return lambda rows: rows @ block


def _add_rows_by_source(
    shifts: Sequence[Mapping[str, Array]], derivatives: Sequence[AnyMatrix]
) -> dict[str, Array]:
    terms_by_source: dict[str, list[Array]] = {}
    for rows_by_source, block in zip(shifts, derivatives, strict=True):
        if not rows_by_source:
            continue
        ends = np.cumsum(list(map(len, rows_by_source.values())))
        products = np.concatenate(list(rows_by_source.values())) @ block
        for source, rows in zip(rows_by_source, np.split(products, ends[:-1]), strict=True):
            terms_by_source.setdefault(source, []).append(rows)
    return {source: _add_rows(source, terms) for source, terms in terms_by_source.items()}


def _add_rows(source: str, terms: Sequence[Array]) -> Array:
    row_count = max(map(len, terms))
    terms = [expand_directions(rows, row_count) for rows in terms]
    if any(len(rows) != row_count for rows in terms):
        raise InputError(
            f"The systematic {source!r} has different numbers of variations in the results, so "
            "they cannot be correlated. Give it the same variations, or a different name in each."
        )
    return to_array(sum_matrices(terms))


def _propagate_normalizations(
    combined: Estimate, estimates: Sequence[Estimate], derivatives: Sequence[AnyMatrix]
) -> Estimate:
    """Cancel the normalizations that the function is invariant under, and mark those it retains."""
    scalings = [item.values @ block for item, block in zip(estimates, derivatives, strict=True)]
    scales = np.abs([combined.values, *scalings]).max(0)
    normalizations, mask_by_source = {}, {}
    for source in combined.shifts:
        indices = [index for index, item in enumerate(estimates) if source in item.shifts]
        if not all(source in estimates[index].normalizations for index in indices):
            continue
        factors = [estimates[index].normalizations[source] for index in indices]
        rows = _add_rows(
            source, list(map(np.outer, factors, [scalings[i] for i in indices], strict=True))
        )
        tolerances = PROPORTIONALITY_RTOL * np.abs(np.concatenate(factors)).max() * scales
        mask_by_source[source] = np.all(np.abs(rows) <= tolerances, axis=0)
        if (relative_shifts := find_relative_shifts(rows, combined.values)) is not None:
            normalizations[source] = relative_shifts
    return cancel_normalizations(replace(combined, normalizations=normalizations), mask_by_source)


def _merge_bootstrap_counts(estimates: Sequence[Estimate]) -> dict[str, Any]:
    """Return the diagnostic ``"replicas"``, with the smallest count behind each source."""
    counts: dict[str, int] = {}
    for estimate in estimates:
        for source, count in estimate.diagnostics.get("replicas", {}).items():
            counts[source] = min(count, counts.get(source, count))
    return {"replicas": counts} if counts else {}
