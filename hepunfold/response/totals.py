"""Combine a migration histogram with its totals, in any of their forms."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hepunfold.binning import Binning
from hepunfold.errors import InputError, warn
from hepunfold.inputs import Histogram
from hepunfold.inputs.densities import check_not_density
from hepunfold.inputs.sparse import AnyHistogram, SparseHistogram
from hepunfold.inputs.variances import has_poisson_variances
from hepunfold.linalg import safe_divide
from hepunfold.matrices import compute_column_sums
from hepunfold.response.axis_detection import MatrixLayout
from hepunfold.response.counts import MigrationCounts
from hepunfold.response.normalization import check_not_normalized
from hepunfold.response.projection import Projection, project_counts
from hepunfold.response.sub_bins import SubBinCounts
from hepunfold.response.tefficiency import infer_total
from hepunfold.response.validation import (
    UnmatchedCounts,
    check_orientation,
    check_unmatched_counts,
)
from hepunfold.typing import Array

SUBTRACTION_RTOL = 1e-13  # a smaller difference between a total and the matrix is rounding
# The shape correction has arrays over all cells of the truth grid, which a THnSparse may not fill.
MAX_SUB_BIN_COUNT = 100_000


def build_counts(
    migration: AnyHistogram, layout: MatrixLayout, totals: Mapping[str, Histogram]
) -> MigrationCounts:
    """Return the counts of `migration`, with the misses and fakes that `totals` imply.

    The keys of `totals` are arguments of `Response`, such as ``"truth"`` or ``"fakes"``.
    """
    counts = layout.read_counts(migration)
    if not counts.has_matched_entries:
        raise InputError(f"{migration.name} has no entries within its axes' range.")
    measured, truth = project_counts(counts, layout, migration.has_variances)
    _check_no_densities(totals, measured, truth)
    check_orientation(migration, layout, measured, truth, totals)
    check_not_normalized(migration, measured, truth, totals)
    if not np.array_equal(
        migration.sumw, np.rint(migration.variances)
    ):  # unweighted entries are counts
        check_not_density(migration)

    fakes, fake_variances = _read_unmatched(measured, totals) or (None, None)
    misses, miss_variances = _read_unmatched(truth, totals) or (None, None)
    if totals.keys() & truth.forms == {"efficiency"}:
        _warn_if_zero_efficiency(truth, totals["efficiency"])
    counts = counts.replace_components(
        misses=misses, miss_variances=miss_variances, fakes=fakes, fake_variances=fake_variances
    )
    has_two_kinds_of_fakes = fakes is not None and bool(measured.flow.any())
    sub_bins = _read_sub_bins(migration, layout, totals, has_two_kinds_of_fakes)
    return replace(counts, sub_bins=sub_bins) if sub_bins else counts


def _read_sub_bins(
    migration: AnyHistogram,
    layout: MatrixLayout,
    totals: Mapping[str, Histogram],
    has_two_kinds_of_fakes: bool,
) -> SubBinCounts | None:
    """Return the counts in the truth cells of `migration`, if the truth bins alone hold less.

    That is so for finer cells, and for flow cells that are only a part of the fakes.
    """
    measured, binning = layout.measured, layout.truth.binning
    axes = [migration.axes[index] for index in layout.truth.axis_indices]
    cell_count = math.prod(map(len, axes))
    if not (binning.size < cell_count or has_two_kinds_of_fakes) or cell_count > MAX_SUB_BIN_COUNT:
        return None
    if not all(axis.has_coordinates for axis in binning.axes):
        return None
    if len(axes) != len(binning.axes) or binning.locate(axes) is None:
        return None  # an axis of bin numbers
    axis_indices = [layout.truth.axis_indices[index] for index in binning.pair_axes(axes)]
    grid = Binning(tuple(migration.axes[index] for index in axis_indices), flow=True)
    row_count = measured.binning.size + 1
    if isinstance(migration, SparseHistogram):
        cells = measured.find_bins(migration), migration.ravel_cells(axis_indices)
        sub_bins = SubBinCounts.from_cell_list(grid.axes, *cells, migration.sumw, row_count)
    else:
        ordered = migration.transpose_axes([*measured.axis_indices, *axis_indices])
        cell_counts = SubBinCounts(grid.axes, ordered.sumw.reshape(-1, grid.size))
        sub_bins = cell_counts.merge_rows(measured.cell_to_bin.ravel(), row_count)
    for form in totals.keys() & {"truth", "misses"}:
        if totals[form].map_cells_to_bins(grid) is not None:
            values = totals[form].rebin_to(grid, "truth")[0]
            listed = compute_column_sums(sub_bins.sumw) if form == "truth" else 0
            return sub_bins.add_misses(values - listed)
    return sub_bins


def _check_no_densities(totals: Mapping[str, Histogram], *projections: Projection) -> None:
    for projection in projections:
        for form in totals.keys() & {projection.forms.total, projection.forms.unmatched}:
            check_not_density(totals[form], projection.binning)


def _read_unmatched(
    projection: Projection, totals: Mapping[str, Histogram]
) -> UnmatchedCounts | None:
    """Return the unmatched counts from the first form in `totals`, or None if it has none."""
    unmatched_by_form = {
        form: _convert_to_unmatched(projection, form, totals[form])
        for form in projection.forms
        if form in totals
    }
    if not unmatched_by_form:
        return None
    check_unmatched_counts(projection, unmatched_by_form)
    return next(iter(unmatched_by_form.values()))


def _convert_to_unmatched(
    projection: Projection, form: str, histogram: Histogram
) -> UnmatchedCounts:
    """Convert one form of totals to all entries that are not matched within range."""
    if histogram.denominator is not None and form != projection.forms.fraction:
        raise InputError(
            f"{histogram.name} is a TEfficiency. Pass it as {projection.forms.fraction}."
        )
    if (inferred_total := infer_total(projection, histogram)) is not None:
        form, histogram = projection.forms.total, inferred_total
    values, variances = projection.read_total(histogram)
    has_variances = _has_reliable_variances(projection, histogram, values, variances)
    if form == projection.forms.total:
        unmatched = values - projection.matched
        unmatched[np.abs(unmatched) < SUBTRACTION_RTOL * np.abs(values)] = 0
        unmatched_variances = variances - projection.matched_variances
        has_variances = has_variances and projection.has_variances
    elif form == projection.forms.unmatched:
        unmatched = values + projection.flow
        unmatched_variances = variances + projection.flow_variances
    else:
        _check_fractions(projection, histogram, values)
        total = safe_divide(projection.matched, values)
        unmatched = np.where(values == 0, projection.flow, total - projection.matched)
        has_variances = False
    if not has_variances:
        outside_matrix = np.abs(unmatched - projection.flow)
        unmatched_variances = projection.flow_variances + outside_matrix * projection.mean_weights
    return UnmatchedCounts(unmatched, np.maximum(unmatched_variances, 0))


def _has_reliable_variances(
    projection: Projection, histogram: Histogram, values: Array, variances: Array
) -> bool:
    """Return True if the `variances` of `histogram` are its sums of squared weights."""
    if histogram.sumw2 is None or not histogram.has_variances:
        return False
    if has_poisson_variances(values, variances) and np.any(values != np.rint(values)):
        # These are expected counts if the matrix is too. Otherwise the weights were lost.
        return has_poisson_variances(projection.matched, projection.matched_variances)
    return True


def _check_fractions(projection: Projection, histogram: Histogram, fractions: Array) -> None:
    forms = projection.forms
    if histogram.is_finer_than(projection.binning):
        raise InputError(
            f"{histogram.name} is a fraction, so its finer bins cannot be merged. "
            f"Pass {forms.total} or {forms.unmatched} instead."
        )
    is_inconsistent = (fractions == 0) & (projection.matched != 0)
    if is_inconsistent.any():
        raise InputError(
            f"{histogram.name} is 0 in bin {projection.binning.describe(is_inconsistent.argmax())}"
            ", where the matrix has entries. Check that both come from the same simulation."
        )


def _warn_if_zero_efficiency(truth: Projection, efficiency: Histogram) -> None:
    if infer_total(truth, efficiency) is not None:
        return
    values, _ = truth.read_total(efficiency)
    is_undetermined = (values == 0) & (truth.flow == 0)
    if is_undetermined.any():
        warn(
            f"{efficiency.name} is 0 in bin {truth.binning.describe(is_undetermined.argmax())}, "
            "which is treated as empty. If the simulation fills it, pass truth or misses instead."
        )
