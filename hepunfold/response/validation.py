"""Check that a migration matrix is consistent with its totals."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hepunfold.binning import Binning
from hepunfold.errors import InputError
from hepunfold.inputs import Histogram
from hepunfold.inputs.histogram import GridContents
from hepunfold.linalg import safe_divide
from hepunfold.response.axis_detection import MatrixLayout, create_transposed_error
from hepunfold.response.projection import FORMS_BY_SIDE, TOTAL_RTOL, Projection
from hepunfold.typing import Array

# Negative weights can make a total smaller than the matrix, by up to this many standard errors.
MAX_EXCESS_SIGMAS = 5
# A smaller excess indicates a transposed matrix, if it vanishes when the sides are swapped. These
# are in standard errors of the matrix and of the unmatched entries.
TRANSPOSED_MATRIX_SIGMAS = 1
TRANSPOSED_UNMATCHED_SIGMAS = 3
# Unmatched entries that equal the flow bins up to float32 rounding are a copy of them, unless
# there are so few (three or less) that they can coincide by chance.
DUPLICATE_RTOL = 1e-6
MIN_DUPLICATE_ENTRIES = 3.5


class UnmatchedCounts(NamedTuple):
    """The misses or the fakes, including the entries in the flow bins of the matrix."""

    values: Array
    variances: Array


def check_orientation(
    migration: GridContents,
    layout: MatrixLayout,
    measured: Projection,
    truth: Projection,
    totals: Mapping[str, Histogram],
) -> None:
    """Raise an `InputError` if `totals`, keyed by form, match only the transposed matrix."""
    is_truth_side_confirmed = layout.is_explicit or bool(totals.keys() & FORMS_BY_SIDE["truth"])
    truth_indices = layout.measured.axis_indices
    for projection, opposite in (truth, measured), (measured, truth):
        side = projection.side
        for form in projection.forms:
            if form in totals and _has_opposite_bins(
                totals[form], projection, opposite, is_truth_side_confirmed
            ):
                evidence = f"the {form} histogram has the bins of its {opposite.side} side"
                raise create_transposed_error(migration, evidence, truth_indices)
        if side in totals and _has_opposite_contents(totals[side], projection, opposite):
            evidence = f"it holds more than the {side} histogram, but its transpose does not"
            raise create_transposed_error(migration, evidence, truth_indices)


def _has_opposite_bins(
    total: Histogram, projection: Projection, opposite: Projection, is_truth_side_confirmed: bool
) -> bool:
    """Return True if the bins of `total` belong to `opposite` rather than to `projection`."""
    if total.map_cells_to_bins(opposite.binning) is None:
        return False
    if total.map_cells_to_bins(projection.binning) is None:
        return True
    if projection.side == "truth" or is_truth_side_confirmed:
        return False
    # A measured total that is finer than the matrix, and exactly as fine as its truth side.
    total_size = Binning(total.axes, projection.binning.flow).size
    return projection.binning.size < opposite.binning.size == total_size


def _has_opposite_contents(total: Histogram, projection: Projection, opposite: Projection) -> bool:
    """Return True if `projection` exceeds `total` and `opposite` does not."""
    if total.map_cells_to_bins(opposite.binning) is None:
        return False
    values, variances = projection.read_total(total)
    opposite_values, _ = total.rebin_to(opposite.binning, projection.side)
    if projection.has_variances:
        unmatched_errors = np.sqrt(np.fmax(variances - projection.errors**2, 0))
        values = values + TRANSPOSED_UNMATCHED_SIGMAS * unmatched_errors
    return bool(
        projection.find_excess(values, TRANSPOSED_MATRIX_SIGMAS).any()
        and not opposite.find_excess(opposite_values, sigmas=0).any()
    )


def check_unmatched_counts(
    projection: Projection, unmatched_by_form: Mapping[str, UnmatchedCounts]
) -> None:
    """Check the unmatched counts from the first form against the matrix and the other forms."""
    first_form, *other_forms = unmatched_by_form
    _check_no_excess(projection, first_form, unmatched_by_form[first_form])
    # With a second form, the comparison below detects double counting.
    if first_form == projection.forms.unmatched and not other_forms:
        _check_flow_not_repeated(projection, unmatched_by_form[first_form].values)
    for form in other_forms:
        _check_forms_agree(projection, unmatched_by_form, first_form, form)


def _check_no_excess(projection: Projection, form: str, unmatched: UnmatchedCounts) -> None:
    total = projection.matched + unmatched.values
    unmatched_errors = np.sqrt(unmatched.variances) if projection.has_variances else 0
    max_total = total + MAX_EXCESS_SIGMAS * unmatched_errors
    has_excess = projection.find_excess(max_total, MAX_EXCESS_SIGMAS)
    if has_excess.any():
        index = int(has_excess.argmax())
        raise InputError(
            f"The matrix holds {projection.contents[index]:g} in {projection.side} bin "
            f"{projection.binning.describe(index)}, but the {form} histogram allows only "
            f"{total[index]:g}. Check that both come from the same events, with the same weights, "
            "and that a fraction is not in per cent."
        )


def _check_flow_not_repeated(projection: Projection, unmatched: Array) -> None:
    flow, form = projection.flow, projection.forms.unmatched
    flow_entry_count = np.fmax(safe_divide(flow**2, projection.flow_variances), flow != 0).sum()
    is_doubled = np.allclose(unmatched, 2 * flow, rtol=DUPLICATE_RTOL, atol=0)
    if is_doubled and flow_entry_count > MIN_DUPLICATE_ENTRIES:
        raise InputError(
            f"The {form} would be counted twice: the matrix's flow bins hold them too. Omit {form}."
        )


def _check_forms_agree(
    projection: Projection,
    unmatched_by_form: Mapping[str, UnmatchedCounts],
    first_form: str,
    second_form: str,
) -> None:
    matched = projection.matched
    first, second = (unmatched_by_form[form].values for form in (first_form, second_form))
    # A fraction does not determine the total of a bin without matched entries.
    is_determined = (matched != 0) | (second_form == projection.forms.unmatched)
    tolerance = TOTAL_RTOL * np.maximum(np.abs(matched + first), np.abs(matched))
    is_inconsistent = is_determined & (np.abs(second - first) > tolerance)
    if is_inconsistent.any():
        index = int(is_inconsistent.argmax())
        raise InputError(
            f"The {first_form} and the {second_form} disagree in bin "
            f"{projection.binning.describe(index)}: they give totals of "
            f"{matched[index] + first[index]:g} and {matched[index] + second[index]:g}. Pass only "
            f"one; {projection.forms.unmatched} must not repeat entries that are in the matrix's "
            "flow bins."
        )
