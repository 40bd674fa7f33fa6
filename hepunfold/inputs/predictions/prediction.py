"""A theory prediction as it was read, before it is converted to the bins and units of a result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from hepunfold.covariance import Covariance
from hepunfold.inputs.predictions.rows import Rows
from hepunfold.typing import Array

# A "pair" is the up and the down variation of one source.
type Combination = Literal["pair", "envelope", "replicas", "hessian", "hessian_pairs"]


class VariationGroup(NamedTuple):
    """Varied predictions, as [member, row], and how they combine to one uncertainty."""

    combination: Combination
    members: Array


class Table(NamedTuple):
    """One histogram or table of a file.

    Attributes
    ----------
    values
        The value of each row, or NaN if it has none.
    shifts_by_label
        The signed change from each source of uncertainty, as [up or down, row].
    is_density
        None if the file does not say whether the values are divided by the bin volumes.
    """

    rows: Rows
    values: Array
    shifts_by_label: Mapping[str, Array]
    is_density: bool | None

    @classmethod
    def from_sums(cls, rows: Rows, sumw: Array, sumw2: Array, is_density: bool | None) -> Table:
        """Return the table of a histogram, with its statistical errors."""
        errors = np.sqrt(np.abs(sumw2))
        return cls(rows, sumw, {"stat": np.array([errors, -errors])}, is_density)


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """A prediction with its uncertainties, which `read_prediction` returns.

    `Result.chi2`, `plot.spectrum` and `write_report` convert it to the bins and units of a result.

    Attributes
    ----------
    name
        The subject of error messages.
    rows, values
        The bins of the source, and the value in each, or NaN.
    covariances
        The covariance of the rows apart from `variations`: none, one, or those of the downward
        and of the upward errors.
    variations
        The groups of varied predictions, by name.
    is_density
        Whether the values are divided by the bin volumes, or None if that is unknown.
    is_tabulated
        True for a HEPData table or a YODA object, which often holds densities.
    """

    name: str
    rows: Rows
    values: Array
    covariances: tuple[Covariance, ...] = ()
    variations: Mapping[str, VariationGroup] = field(default_factory=dict)
    is_density: bool | None = None
    is_tabulated: bool = False

    def __repr__(self) -> str:
        variations = "".join(
            f", {name!r}: {group.combination} of {len(group.members)}"
            for name, group in self.variations.items()
        )
        return f"<{self.name}: {self.rows.is_in_range.sum()} bins{variations}>"
