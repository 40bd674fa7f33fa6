"""The shifts of the fitted parameters from the uncertainties that were not fitted."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hepunfold.families import is_family
from hepunfold.typing import Array


@dataclass(frozen=True, eq=False)
class ParameterShifts:
    """The result is the fitted (theta, t) plus ``z @ factor``, for unconstrained normal z.

    Attributes
    ----------
    rows_by_source
        For each systematic, the rows (up, down), one row that is symmetrized, or those of a
        family's members. The last source may be ``"data"``.
    parameter_count
        The length of a row.
    """

    rows_by_source: Mapping[str, Array]
    parameter_count: int

    @cached_property
    def index_by_source(self) -> dict[str, int | slice]:
        """The elements of z that are each source's nuisance parameters; a slice for a family."""
        items = self.rows_by_source.items()
        names = [source for source, rows in items if not is_family(rows)]
        indices: dict[str, int | slice] = {name: index for index, name in enumerate(names)}
        start = len(names)
        for source, rows in items:
            if is_family(rows):
                indices[source] = slice(start, start + len(rows))
                start += len(rows)
        return indices

    @cached_property
    def factor(self) -> Array:
        """F, for which ``F.T @ F`` is the sum of each source's mean outer product of rows.

        It has the odd part of every source, then the members of families, and the even parts.
        """
        all_rows = self.rows_by_source.values()
        odd = [
            rows[0] if len(rows) == 1 else (rows[0] - rows[1]) / 2
            for rows in all_rows
            if not is_family(rows)
        ]
        members = [row / len(rows) ** 0.5 for rows in all_rows if is_family(rows) for row in rows]
        even = [rows.mean(0) for rows in all_rows if len(rows) == 2]
        return np.reshape(odd + members + even, (-1, self.parameter_count))

    @cached_property
    def variances(self) -> Array:
        """The added variance of each parameter."""
        return (self.factor**2).sum(0)
