"""Detect a normalized migration matrix, which has lost its number of events.

The detection is heuristic, because counts that are weighted to a cross section can have any size.
"""

from collections.abc import Mapping

import numpy as np

from hepunfold.errors import InputError
from hepunfold.inputs import Histogram
from hepunfold.inputs.histogram import GridContents
from hepunfold.linalg import safe_divide
from hepunfold.response.projection import TOTAL_RTOL, Projection
from hepunfold.typing import Array

# The largest sum of probabilities, allowing for the rounding of a float32 matrix and its totals.
MAX_PROBABILITY_SUM = 1 + 2 * TOTAL_RTOL
PERCENTAGE_SUM = 100  # of a row or column of a matrix in percent
UNIT_SUM_TOLERANCE = 1e-4  # of a normalized matrix that was stored with few digits
INTEGER_RTOL = 1e-12  # contents that equal integer variances this closely are event counts
MIN_SAME_UNIT_RATIO = 0.2  # a matrix with this fraction of a total is in the units of that total
# Efficiencies peak above this value and have a median near their peak, unlike a falling spectrum.
MIN_PEAK_EFFICIENCY = 0.05
MIN_MEDIAN_TO_PEAK_RATIO = 0.3
MAX_MEAN_WEIGHT_RATIO = 10  # between a matrix and a total that were filled with the same weights
# Above this overall efficiency, counts are plausible, so the evidence against them must be stronger
# by the given ratio of standard deviations.
MIN_PLAUSIBLE_EFFICIENCY = 0.02
MIN_SCATTER_RATIO = 3


class NormalizedMatrixError(InputError):
    """A matrix that was given as counts holds probabilities."""


def check_not_normalized(
    migration: GridContents,
    measured: Projection,
    truth: Projection,
    totals: Mapping[str, Histogram],
) -> None:
    """Raise `NormalizedMatrixError` for probabilities. `totals` is keyed by form."""
    evidence = _find_evidence(migration, measured, truth, totals)
    if evidence and not _has_event_counts(migration):
        raise NormalizedMatrixError(
            f"{migration.name} is already normalized: {evidence}. Pass the simulated counts, or "
            "use Response.from_matrix (--probabilities) for P[measured, truth]."
        )


def _find_evidence(
    migration: GridContents,
    measured: Projection,
    truth: Projection,
    totals: Mapping[str, Histogram],
) -> str | None:
    """Return a description of the evidence that `migration` is normalized, if there is any."""
    has_total = False
    for projection in measured, truth:
        if projection.side in totals:
            has_total = True
            total, _ = projection.read_total(totals[projection.side])
            matched_fraction = safe_divide(projection.matched.sum(), total.sum())
            if MIN_SAME_UNIT_RATIO < matched_fraction < MAX_PROBABILITY_SUM:
                return None

    marginals = measured.matched, measured.contents, truth.matched, truth.contents
    if min(sums.max() for sums in marginals) > PERCENTAGE_SUM * (1 + UNIT_SUM_TOLERANCE):
        return None  # too large even for percentages; the usual case, so it is tested first
    nonzero_marginals = [sums[sums != 0] for sums in marginals]
    if any(
        sums.size > 1 and (_are_all_close(sums, 1) or _are_all_close(sums, PERCENTAGE_SUM))
        for sums in nonzero_marginals
    ):
        return "each of its rows or columns sums to one, or to 100"
    if has_total and any(_are_all_close(sums.sum(), 1) for sums in nonzero_marginals):
        return "it sums to one, unlike its totals"

    column_sums = truth.matched
    if not MIN_PEAK_EFFICIENCY < column_sums.max() < 1 + UNIT_SUM_TOLERANCE:
        return None
    if "truth" in totals and _is_divided_by_truth(truth, totals["truth"]):
        return (
            "its columns sum like efficiencies, and do not follow the truth histogram (if they "
            "are weighted counts, keep their squared weights or pass measured too)"
        )
    is_flat = np.median(column_sums) > MIN_MEDIAN_TO_PEAK_RATIO * column_sums.max()
    if is_flat and not totals and not truth.has_variances:
        return (
            "its columns sum like efficiencies (if they are weighted counts, keep their squared "
            "weights or pass truth too)"
        )
    return None


def _is_divided_by_truth(projection: Projection, truth_histogram: Histogram) -> bool:
    """Return True for N / T, and False for weighted counts N with a very small efficiency.

    The column sums of N follow the truth spectrum T, and those of N / T do not.
    """
    matched = projection.matched
    truth, truth_variances = projection.read_total(truth_histogram)
    matrix_weight = safe_divide(projection.matched_variances.sum(), matched.sum())
    weight_ratio = safe_divide(matrix_weight, truth_variances.sum() / truth.sum())
    is_weighted = projection.has_variances and abs(matrix_weight - 1) > UNIT_SUM_TOLERANCE
    if is_weighted and 1 / MAX_MEAN_WEIGHT_RATIO < weight_ratio < MAX_MEAN_WEIGHT_RATIO:
        return False

    is_filled = (matched > 0) & (truth > 0)
    if not is_filled.any():
        return False
    column_scatter = np.log(matched[is_filled]).std()
    efficiency_scatter = np.log(matched[is_filled] / truth[is_filled]).std()
    if matched.sum() > MIN_PLAUSIBLE_EFFICIENCY * truth.sum():
        return bool(is_filled.sum() > 2 and MIN_SCATTER_RATIO * column_scatter < efficiency_scatter)
    return bool(column_scatter <= efficiency_scatter + UNIT_SUM_TOLERANCE)


def _are_all_close(sums: Array, target: float) -> bool:
    return bool(np.all(np.abs(sums / target - 1) < UNIT_SUM_TOLERANCE))


def _has_event_counts(migration: GridContents) -> bool:
    return np.allclose(migration.sumw, np.rint(migration.variances), rtol=INTEGER_RTOL, atol=0)
