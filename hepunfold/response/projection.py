"""The projections of a migration matrix, which are compared with the user's totals."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hepunfold.binning import Binning
from hepunfold.inputs import Histogram
from hepunfold.linalg import safe_divide
from hepunfold.matrices import compute_column_sums, compute_row_sums
from hepunfold.response.axis_detection import MatrixLayout
from hepunfold.response.counts import MigrationCounts
from hepunfold.typing import Array, BoolArray

# The float32 totals in real files differ from their float64 matrix by several per mille.
TOTAL_RTOL = 0.01
# One entry has sumw^2 / sumw2 = 1 up to rounding. A smaller value means that weights cancel.
MIN_EFFECTIVE_ENTRIES = 0.999


class TotalForms(NamedTuple):
    """The three arguments of `Response` that can specify the totals of one side."""

    total: str  # all entries
    unmatched: str  # the entries that are not in the matrix
    fraction: str  # the fraction that is matched within range


FORMS_BY_SIDE = {
    "measured": TotalForms("measured", "fakes", "acceptance"),
    "truth": TotalForms("truth", "misses", "efficiency"),
}


@dataclass(frozen=True, eq=False)
class Projection:
    """A migration matrix summed onto the bins of one side.

    Attributes
    ----------
    side
        ``"measured"`` or ``"truth"``.
    matched, matched_variances
        The entries that are within the range of the opposite side.
    flow, flow_variances
        The entries in the flow bins of the opposite side.
    assumed_weight
        The weight of one entry if the matrix lost its squared weights, or else None.
    """

    side: str
    binning: Binning
    matched: Array
    matched_variances: Array
    flow: Array
    flow_variances: Array
    assumed_weight: float | None

    @property
    def forms(self) -> TotalForms:
        """The names of the arguments that specify this side's totals."""
        return FORMS_BY_SIDE[self.side]

    @property
    def has_variances(self) -> bool:
        """Whether the variances of the matrix are known."""
        return self.assumed_weight is None

    @property
    def contents(self) -> Array:
        """All entries of the matrix in each bin."""
        return self.matched + self.flow

    @property
    def errors(self) -> Array:
        """The standard deviations of `contents`, estimated if the variances are unknown."""
        if self.assumed_weight is None:
            return np.sqrt(self.matched_variances + self.flow_variances)
        return np.sqrt((np.abs(self.contents) + self.assumed_weight) * self.assumed_weight)

    @property
    def mean_weights(self) -> Array:
        """The mean weight in each bin; the mean over all bins where weights cancel."""
        matched, variances = self.matched, self.matched_variances
        global_mean = safe_divide(variances.sum(), np.abs(matched).sum())
        is_defined = (matched > 0) & (matched**2 > MIN_EFFECTIVE_ENTRIES * variances)
        return np.where(is_defined, safe_divide(variances, matched), global_mean)

    def read_total(self, histogram: Histogram) -> tuple[Array, Array]:
        """Return the values and the variances of `histogram` in the bins of this side."""
        return histogram.rebin_to(self.binning, self.side)

    def find_excess(self, total: Array, sigmas: float) -> BoolArray:
        """Return True where `contents` exceeds `total` by more than `sigmas` standard errors."""
        return self.contents - total > TOTAL_RTOL * np.abs(self.contents) + sigmas * self.errors


def project_counts(
    counts: MigrationCounts, layout: MatrixLayout, has_variances: bool
) -> tuple[Projection, Projection]:
    """Return the measured and the truth projection of `counts`."""
    assumed_weight = None if has_variances else _estimate_entry_weight(counts.sumw)
    is_unweighted = counts.count_variances is counts.counts
    measured = Projection(
        "measured",
        layout.measured.binning,
        counts.matched_measured,
        counts.matched_measured if is_unweighted else compute_row_sums(counts.count_variances),
        counts.fakes,
        counts.fake_variances,
        assumed_weight,
    )
    truth = Projection(
        "truth",
        layout.truth.binning,
        counts.matched_truth,
        counts.matched_truth if is_unweighted else compute_column_sums(counts.count_variances),
        counts.misses,
        counts.miss_variances,
        assumed_weight,
    )
    return measured, truth


def _estimate_entry_weight(cells: Array) -> float:
    """Return the smallest nonzero magnitude in `cells`, at most 1, as the weight of one entry.

    If weights cancel, the most negative cell is a lower limit.
    """
    flat_cells = cells.ravel()
    smallest_magnitude = np.abs(flat_cells.compress(flat_cells != 0)).min(initial=1)
    return float(max(smallest_magnitude, -flat_cells.min()))
