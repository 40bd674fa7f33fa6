"""Reduce many sources of uncertainty to the largest groups and the sum of the others."""

from collections.abc import Collection

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.result.error_bars import compute_source_errors
from hepunfold.result.result import Result
from hepunfold.typing import Array


def select_largest_groups(
    result: Result, max_count: int, required: Collection[str] = ()
) -> tuple[dict[str, Array], list[Array]]:
    """Return the errors of the `max_count` largest groups by name, and those of the others.

    An ungrouped source is its own group. Groups are ranked by their summed fraction of the
    variance, and those without any error are dropped. The `required` ones are selected in addition.
    """
    total_errors = result.errors.ravel()
    errors_by_group = compute_source_errors(result, grouped=True)
    selected = {name: errors_by_group.pop(name) for name in required if name in errors_by_group}
    ranked_names = sorted(
        (name for name, errors in errors_by_group.items() if np.any(errors > 0)),
        key=lambda name: -np.nansum(safe_divide(errors_by_group[name], total_errors) ** 2),
    )
    selected |= {name: errors_by_group[name] for name in ranked_names[:max_count]}
    return selected, [errors_by_group[name] for name in ranked_names[max_count:]]
