"""Read a response from histograms, from a RooUnfoldResponse or from probabilities."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, cast

import numpy as np

from hepunfold.binning import Binning
from hepunfold.errors import InputError, check_choice
from hepunfold.inputs import Histogram, read_histogram, resolve_object
from hepunfold.inputs.categories import (
    CategoryChoice,
    VariationSource,
    is_sum_choice,
    select_categories,
    select_counts,
)
from hepunfold.inputs.converters import read_filled_cells
from hepunfold.inputs.histogram import GridContents
from hepunfold.inputs.root_objects import is_root_matrix
from hepunfold.inputs.roounfold_response import is_roounfold_response, read_roounfold_histograms
from hepunfold.inputs.sparse import AnyHistogram
from hepunfold.matrices import scale_columns
from hepunfold.response.accumulator import CountsByVariation, ResponseAccumulator
from hepunfold.response.axis_detection import MatrixLayout, MemoryOrder, TruthAxes, detect_layout
from hepunfold.response.contents import ResponseContents
from hepunfold.response.counts import MigrationCounts
from hepunfold.response.normalization import MAX_PROBABILITY_SUM
from hepunfold.response.projection import FORMS_BY_SIDE, TOTAL_RTOL
from hepunfold.response.totals import build_counts
from hepunfold.typing import HistogramLike

# The content of an empty truth bin relative to the largest one. It preserves that column of P.
EMPTY_BIN_FRACTION = 1e-30
# RooUnfold 3 can store wrong fakes in several dimensions, so they are checked more strictly there.
MULTIDIMENSIONAL_FAKES_RTOL = 1e-5
# The truth is stored as matched entries plus misses, whose sum loses this factor in precision.
MAX_COLUMN_SUM = 1e8


@dataclass(frozen=True)
class ResponseReader:
    """The options of `Response` that are not histograms.

    `binnings` is keyed by side. `summed_axes` are removed from the histograms that have them.
    """

    truth_axes: TruthAxes | None = None
    flow: bool | Literal["truth"] = False
    binnings: Mapping[str, Binning] = field(default_factory=dict)
    select: Mapping[str, CategoryChoice] = field(default_factory=dict)
    variation_axis: str | None = None
    summed_axes: Collection[str] = ()

    def read(
        self, source: HistogramLike, total_sources: Mapping[str, HistogramLike | None]
    ) -> ResponseContents:
        """Read a migration matrix and its totals, which are keyed by the `Response` argument."""
        totals = {
            form: read_histogram(total, form)
            for form, total in total_sources.items()
            if total is not None
        }
        resolved, role = resolve_object(source), "migration matrix"
        if isinstance(source, str | os.PathLike):
            role += f" {os.fspath(source)}"
        stored_totals: dict[str, Histogram] = {}
        if self.variation_axis:
            variations = VariationSource(resolved, role, self.variation_axis, self.select)
            migration, choices = variations.nominal, variations.other_choices
        else:
            migration, stored_totals = _read_migration(resolved, role)
            names = [axis.name for axis in migration.axes if axis.name in self.summed_axes]
            choices = {**dict.fromkeys(names, sum), **self.select}
        user_sides = _list_sides(totals)
        for side in _list_sides(stored_totals):
            if side not in user_sides:
                form = _get_first_form(side, stored_totals)
                totals[form] = stored_totals[form]

        self._check_truth_axes_are_names(migration)
        nominal_migration = select_counts(migration, choices, source)
        nominal_totals = {
            form: select_categories(total, self._get_choices(total))
            for form, total in totals.items()
        }
        _check_no_unselected_categories(nominal_migration, nominal_totals)
        # The totals of a RooUnfoldResponse define the axes even if the user replaces them.
        layout = self._detect_layout(nominal_migration, stored_totals or nominal_totals)

        nominal = build_counts(nominal_migration, layout, nominal_totals)
        counts: CountsByVariation = {None: nominal}
        if self.variation_axis:
            counts |= self._read_variations(
                variations, totals, self.variation_axis, layout, nominal
            )
        accumulator = ResponseAccumulator(layout.measured.binning, layout.truth.binning, counts)
        return ResponseContents(
            accumulator,
            _list_sides(totals),
            truth_axes=self.truth_axes,
            summed_axes=tuple(
                axis.name
                for axis in migration.axes
                if axis.kind != "category" and is_sum_choice(choices.get(axis.name))
            ),
        )

    @property
    def _nominal_choices(self) -> dict[str, CategoryChoice]:
        if self.variation_axis:
            return {self.variation_axis: "nominal", **self.select}
        return {**dict.fromkeys(self.summed_axes, sum), **self.select}

    def _get_choices(self, total: Histogram) -> dict[str, CategoryChoice]:
        """Return the choices for the axes of `total`, which may lack some category axes."""
        choices = self._nominal_choices
        return {axis.name: choices[axis.name] for axis in total.axes if axis.name in choices}

    def _check_truth_axes_are_names(self, migration: GridContents) -> None:
        if self.truth_axes is None or not self._nominal_choices:
            return
        names = {axis.name for axis in migration.axes}
        if not set(np.ravel(self.truth_axes)) <= names:
            raise InputError(
                f"With select or variations, truth_axes={self.truth_axes!r} is ambiguous. Pass "
                f"truth_axes as names from {sorted(filter(None, names))}."
            )

    def _detect_layout(
        self, migration: GridContents, totals: Mapping[str, Histogram]
    ) -> MatrixLayout:
        total_by_side = {
            side: totals[_get_first_form(side, totals)] for side in _list_sides(totals)
        }
        # Plain arrays have no flow bins: their first and last elements are ordinary bins.
        are_arrays = all(histogram.is_array for histogram in (migration, *total_by_side.values()))
        flow = has_flow_bins(self.flow, "measured") and not are_arrays
        layout = detect_layout(migration, self.truth_axes, total_by_side, self.binnings, flow)
        if self.flow != "truth" or are_arrays:
            return layout
        binnings = {**self.binnings, "truth": Binning.of(layout.truth.binning, flow=True)}
        return detect_layout(migration, self.truth_axes, total_by_side, binnings, flow)

    def _read_variations(
        self,
        variations: VariationSource,
        totals: Mapping[str, Histogram],
        axis_name: str,
        layout: MatrixLayout,
        nominal: MigrationCounts,
    ) -> CountsByVariation:
        """Read the counts for each label of the category axis `axis_name`."""
        totals_by_label: dict[str, dict[str, Histogram]] = defaultdict(dict)
        for form, total in totals.items():
            if axis_name in (choices := self._get_choices(total)):
                source = VariationSource(total, form, axis_name, choices)
                for label, varied_total in source.generate_variations():
                    totals_by_label[label][form] = cast(Histogram, varied_total)
        counts: CountsByVariation = {}
        for label, varied_migration in variations.generate_variations():
            name, varied_totals = f"The variation {label!r}", totals_by_label[label]
            varied = build_counts(replace(varied_migration, name=name), layout, varied_totals)
            counts[label] = varied.inherit_nominal_totals(
                nominal, _list_sides(totals), _list_sides(varied_totals), name
            )
        return counts


def has_flow_bins(flow: bool | Literal["truth"], side: str) -> bool:
    """Return True if the argument `flow` makes the flow bins of `side` ordinary bins."""
    check_choice("flow", flow or False, [False, True, "truth"])
    return side == "truth" if flow == "truth" else bool(flow)


def read_probability_matrix(
    probabilities: HistogramLike, truth: HistogramLike | None, is_effective_area: bool
) -> ResponseContents:
    """Convert P[measured, truth] to counts without statistical uncertainties."""
    resolved = resolve_object(probabilities)
    role = f"matrix {os.fspath(probabilities)}" if resolved is not probabilities else "matrix"  # type: ignore[arg-type]
    matrix = read_filled_cells(resolved, role)
    totals = {} if truth is None else {"truth": read_histogram(truth, "truth")}
    _check_no_unselected_categories(matrix, totals)
    # The columns of an array follow truth.ravel(), like those of `Response.matrix`.
    order: MemoryOrder = "C" if matrix.is_array and not is_root_matrix(resolved) else "F"
    layout = detect_layout(matrix, None, totals, binnings={}, flow=False, order=order)
    binned = layout.read_counts(matrix)
    _check_column_sums(binned, is_effective_area)

    efficiency = binned.matched_truth
    spectrum = np.ones(efficiency.size)
    if totals:
        spectrum, _ = totals["truth"].rebin_to(layout.truth.binning, "truth")
    if spectrum.min() < 0 or not spectrum.any():
        raise InputError("The truth spectrum of an exact matrix must be filled and not negative.")
    is_empty = (spectrum == 0) & (efficiency > 0)
    spectrum = np.where(is_empty, EMPTY_BIN_FRACTION * spectrum.max(), spectrum)
    counts = MigrationCounts.from_components(
        scale_columns(binned.counts, spectrum), 0.0, misses=(1 - efficiency) * spectrum
    )
    return ResponseContents(
        ResponseAccumulator(layout.measured.binning, layout.truth.binning, {None: counts}),
        specified_totals=("truth",),
        has_simulated_truth=truth is not None,
        is_probability_matrix=True,
    )


def _check_column_sums(probabilities: MigrationCounts, is_effective_area: bool) -> None:
    column_sums = probabilities.matched_truth
    if not probabilities.has_matched_entries:  # a control region
        return
    if 0 < column_sums.max() <= (MAX_COLUMN_SUM if is_effective_area else MAX_PROBABILITY_SUM):
        return
    problem = f"Column {column_sums.argmax()} of the matrix sums to {column_sums.max():g}"
    if is_effective_area:
        raise InputError(
            f"{problem}, but it must be above 0 and at most {MAX_COLUMN_SUM:g}. Express the matrix "
            "in a larger unit, and divide the result by the same factor."
        )
    if 0 < probabilities.matched_measured.max() <= MAX_PROBABILITY_SUM:
        remedy = "It looks transposed: pass P[measured, truth]."
    else:
        remedy = "For counts, use Response(...)."
    raise InputError(
        f"{problem}, which is not a probability. {remedy} For a response function on another "
        "scale, such as an effective area, pass effective_area=True (--effective-area)."
    )


def _read_migration(
    resolved: HistogramLike, role: str
) -> tuple[AnyHistogram, dict[str, Histogram]]:
    """Return the migration histogram, and the totals by form if it is a RooUnfoldResponse."""
    if is_roounfold_response(resolved):
        histograms = read_roounfold_histograms(resolved)
        return histograms["migration"], _select_roounfold_totals(histograms)
    return read_filled_cells(resolved, role), {}


def _select_roounfold_totals(histograms: Mapping[str, Histogram]) -> dict[str, Histogram]:
    """Return the truth, and the fakes if they agree with the measured total, or else that total.

    The fakes are preferred because they do not have the rounding error of a float32 total.
    """
    migration, measured, fakes = (histograms[key] for key in ("migration", "measured", "fakes"))
    in_range = (slice(1, -1),) * len(measured.axes)
    measured_values = measured.sumw[in_range].ravel(order="F")
    fake_values = fakes.sumw[in_range].ravel(order="F")
    row_sums = migration.sumw[1:-1].sum(1)
    rtol = TOTAL_RTOL if len(measured.axes) == 1 else MULTIDIMENSIONAL_FAKES_RTOL
    if np.allclose(row_sums + fake_values, measured_values, rtol=rtol, atol=0):
        return {"fakes": replace(fakes, axes=measured.axes), "truth": histograms["truth"]}
    return {"measured": measured, "truth": histograms["truth"]}


def _list_sides(forms: Collection[str]) -> tuple[str, ...]:
    """Return the sides whose totals are among `forms`."""
    return tuple(
        side
        for side, side_forms in FORMS_BY_SIDE.items()
        if any(form in forms for form in side_forms)
    )


def _get_first_form(side: str, forms: Collection[str]) -> str:
    return next(form for form in FORMS_BY_SIDE[side] if form in forms)


def _check_no_unselected_categories(
    migration: GridContents, totals: Mapping[str, Histogram]
) -> None:
    """Allow a category axis only if it is unfolded: another axis of `migration` has its labels."""
    for histogram in (migration, *totals.values()):
        unfolded_axes = [
            axis
            for axis in histogram.axes
            for migration_axis in migration.axes
            if migration_axis is not axis and set(axis.bin_names) & set(migration_axis.bin_names)
        ]
        histogram.check_no_category_axes(unfolded_axes)
