"""The four histograms of a RooUnfoldResponse, and their conversion to `MigrationCounts`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.errors import InputError
from hepunfold.inputs import Histogram, read_histogram
from hepunfold.inputs.histogram import check_grid_size
from hepunfold.inputs.roounfold_response import is_density_enabled, read_roounfold_histograms
from hepunfold.outputs.roounfold_response import count_effective_entries
from hepunfold.response import MigrationCounts
from hepunfold.roounfold.vector_layout import VectorLayout, has_different_labels

# Stored fakes that differ from the derived ones by more than this fraction of the measured
# content are wrong; a smaller difference is the rounding of float32 histograms.
STORED_FAKES_RTOL = 1e-5
# Derived fakes below this fraction of the matched content are the rounding of float64 sums.
DERIVED_FAKES_RTOL = 1e-12


@dataclass(frozen=True, eq=False)
class ResponseHistograms:
    """The contents of a response, which its copies and the algorithms share.

    Attributes
    ----------
    measured, truth, fakes
        The measured spectrum with the fakes, the truth spectrum with the misses, and the fakes.
    migration
        The matched entries, with measured on x and truth on y. A side with several axes is
        flattened to one axis of bin indices.
    entry_counts
        The number of entries of each histogram, by attribute name.
    names_and_titles
        The ROOT name and title of each histogram that the user supplied, by attribute name.
    """

    measured: Histogram
    truth: Histogram
    migration: Histogram
    fakes: Histogram
    entry_counts: dict[str, float]
    names_and_titles: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    _counts_by_flow: dict[bool, MigrationCounts] = field(default_factory=dict, init=False)

    @classmethod
    def from_axes(cls, measured_axes: tuple[Axis, ...], truth_axes: tuple[Axis, ...]) -> Self:
        """Return empty histograms."""
        migration_axes = tuple(
            axes[0] if len(axes) == 1 else Axis.from_size(VectorLayout(axes).size)
            for axes in (measured_axes, truth_axes)
        )
        return cls._from_histograms(
            measured=_create_empty_histogram(measured_axes),
            truth=_create_empty_histogram(truth_axes),
            migration=_create_empty_histogram(migration_axes),
            fakes=_create_empty_histogram(measured_axes),
        )

    @classmethod
    def from_roounfold_response(cls, response: Any) -> Self:
        """Copy the histograms of a C++ RooUnfoldResponse, from uproot or PyROOT."""
        if is_density_enabled(response):
            raise InputError(
                "This RooUnfoldResponse has _density=true, for which RooUnfold reads the data as "
                "densities but returns counts. Use hu.Response, which converts it, with counts."
            )
        histograms = read_roounfold_histograms(response)
        measured, migration = histograms["measured"], histograms["migration"]
        fakes = replace(histograms["fakes"], axes=measured.axes)
        if len(measured.axes) > 1:  # in several dimensions, RooUnfold 3 can store wrong fakes
            derived_fakes = _derive_fakes(measured, migration)
            difference = np.abs(derived_fakes.sumw - fakes.sumw)
            is_wrong = difference > STORED_FAKES_RTOL * np.abs(measured.sumw)
            if VectorLayout(measured.axes).flatten_cells(is_wrong).any():
                fakes = derived_fakes
        return cls._from_histograms(
            measured=measured, truth=histograms["truth"], migration=migration, fakes=fakes
        )

    @classmethod
    def from_totals(cls, measured_source: Any, truth_source: Any, matrix_source: Any) -> Self:
        """Read three histograms and derive the fakes.

        A total that is None or empty is replaced by the projection of the matrix.
        """
        migration = read_histogram(matrix_source, "response matrix")
        if len(migration.axes) != 2:
            raise InputError(
                f"{migration.name} needs two axes, measured on x and truth on y, "
                f"but has {len(migration.axes)}."
            )
        measured = _read_total(measured_source, "measured", migration.axes[0])
        truth = _read_total(truth_source, "truth", migration.axes[1])
        shape = VectorLayout(measured.axes).size, VectorLayout(truth.axes).size
        if shape != VectorLayout(migration.axes).shape:
            raise InputError(
                f"{migration.name} has {Binning(migration.axes)}, but there are {shape[0]} "
                f"measured and {shape[1]} truth bins. Measured belongs on x, and truth on y."
            )
        if not measured.sumw.any():
            measured = _project_migration(migration, measured.axes, summed_axis=1)
        if not truth.sumw.any():
            truth = _project_migration(migration, truth.axes, summed_axis=0)
        fakes = _derive_fakes(measured, migration)
        return cls._from_histograms(
            measured=measured, truth=truth, migration=migration, fakes=fakes
        )

    @classmethod
    def _from_histograms(cls, **histograms: Any) -> Self:
        entry_counts = {key: count_effective_entries(histograms[key]) for key in histograms}
        return cls(**histograms, entry_counts=entry_counts)

    def to_dict(self) -> dict[str, Histogram]:
        """Return the four histograms by attribute name."""
        return {
            "measured": self.measured,
            "truth": self.truth,
            "migration": self.migration,
            "fakes": self.fakes,
        }

    def __add__(self, other: ResponseHistograms) -> ResponseHistograms:
        return replace(
            self,
            measured=_add_histograms(self.measured, other.measured, "measured"),
            truth=_add_histograms(self.truth, other.truth, "truth"),
            migration=_add_histograms(self.migration, other.migration, "migration"),
            fakes=_add_histograms(self.fakes, other.fakes, "fakes"),
            entry_counts={
                key: count + other.entry_counts[key] for key, count in self.entry_counts.items()
            },
        )

    def to_migration_counts(self, flow: bool) -> MigrationCounts:
        """Return the counts over the elements of RooUnfold's vectors, with flow bins if `flow`.

        As in RooUnfold, entries from outside the truth range are neither matched nor fakes.
        """
        if flow not in self._counts_by_flow:
            self._counts_by_flow[flow] = self._build_migration_counts(flow)
        return self._counts_by_flow[flow]

    def _build_migration_counts(self, flow: bool) -> MigrationCounts:
        measured_layout = VectorLayout(self.measured.axes, flow)
        cell_slices = VectorLayout(self.migration.axes, flow).cell_slices
        counts, variances = self.migration.sumw[cell_slices], self.migration.variances[cell_slices]
        truth, truth_variances = VectorLayout(self.truth.axes, flow).flatten_histogram(self.truth)
        fakes, fake_variances = measured_layout.flatten_histogram(self.fakes)
        measured = measured_layout.flatten_cells(self.measured.sumw)
        return MigrationCounts.from_components(
            counts,
            variances,
            misses=truth - counts.sum(axis=0),
            miss_variances=np.maximum(truth_variances - variances.sum(axis=0), 0),
            fakes=fakes,
            fake_variances=fake_variances,
            out_of_range_counts=measured - (counts.sum(axis=1) + fakes),
        )


def _create_empty_histogram(axes: tuple[Axis, ...]) -> Histogram:
    shape = [len(axis) + 2 for axis in axes]
    check_grid_size(shape, "The response")
    return Histogram(axes, np.zeros(shape), np.zeros(shape), "")


def _read_total(source: Any, side: str, matrix_axis: Axis) -> Histogram:
    if source is None:
        return _create_empty_histogram((matrix_axis,))
    total = read_histogram(source, side)
    if len(total.axes) == 1 and has_different_labels(total.axes[0], matrix_axis):
        raise InputError(
            f"{total.name} has the bin labels {list(total.axes[0].bin_names)}, but the response "
            f"matrix has {list(matrix_axis.bin_names)}. Use the same order, or hu.Response, which "
            "matches bins by label."
        )
    return total


def _add_histograms(first: Histogram, second: Histogram, key: str) -> Histogram:
    if first.axes != second.axes and not Binning(first.axes).matches(Binning(second.axes)):
        raise InputError(
            f"The responses cannot be added: their {key} bins differ "
            f"({Binning(first.axes)} and {Binning(second.axes)})."
        )
    sumw, sumw2 = first.sumw + second.sumw, first.variances + second.variances
    return Histogram(first.axes, sumw, sumw2, first.name)


def _project_migration(migration: Histogram, axes: tuple[Axis, ...], summed_axis: int) -> Histogram:
    """Sum the matrix over one side, flow bins included; `axes` are those of the other side."""
    # The flow bins of a flattened side correspond to no single cell, so they are dropped.
    layout = VectorLayout(axes, flow=len(axes) == 1)
    elements = slice(None) if layout.flow else slice(1, -1)
    return layout.build_histogram(
        migration.sumw.sum(summed_axis)[elements], migration.variances.sum(summed_axis)[elements]
    )


def _derive_fakes(measured: Histogram, migration: Histogram) -> Histogram:
    """Return the measured entries that are not in the matrix, even in its flow bins."""
    matched = _project_migration(migration, measured.axes, summed_axis=1)
    fakes = measured.sumw - matched.sumw
    fakes[np.abs(fakes) < DERIVED_FAKES_RTOL * np.abs(matched.sumw)] = 0
    variances = np.maximum(measured.variances - matched.variances, 0) * (fakes != 0)
    return Histogram(measured.axes, fakes, variances, "")
