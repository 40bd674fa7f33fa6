"""Determine which axes of a migration histogram are measured and which are truth."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from hepunfold.binning import Axis, Binning, pad_flow_cells
from hepunfold.binning.axis_names import KEYWORDS_BY_SIDE
from hepunfold.errors import InputError
from hepunfold.inputs import Histogram
from hepunfold.inputs.histogram import (
    GridContents,
    check_grid_size,
    check_labels,
    describe_edge_mismatch,
)
from hepunfold.inputs.sparse import AnyHistogram, SparseHistogram
from hepunfold.response.counts import MigrationCounts
from hepunfold.typing import Array, IndexArray

# The names or indices of one or several axes. "x", "y" and "z" are the first three.
type TruthAxes = int | str | Sequence[int | str] | IndexArray
type MemoryOrder = Literal["C", "F"]


@dataclass(frozen=True)
class SideLayout:
    """One side of a migration histogram: its axes, its bins and the bin of each of its cells."""

    axis_indices: Sequence[int]
    binning: Binning
    cell_to_bin: Array

    def find_bins(self, migration: SparseHistogram) -> Array:
        """Return the bin of each filled cell of `migration`."""
        return self.cell_to_bin.ravel().take(migration.ravel_cells(self.axis_indices))


@dataclass(frozen=True)
class MatrixLayout:
    """Both sides of a migration histogram. `is_explicit` is True if the user gave `truth_axes`."""

    measured: SideLayout
    truth: SideLayout
    is_explicit: bool

    def read_counts(self, migration: AnyHistogram) -> MigrationCounts:
        """Sum the cells of `migration` into bins. Cells out of range become misses or fakes."""
        measured, truth = self.measured, self.truth
        shape = measured.binning.size, truth.binning.size
        if isinstance(migration, SparseHistogram):
            rows, columns = measured.find_bins(migration), truth.find_bins(migration)
            sumw, sumw2 = migration.sumw, migration.variances
            return MigrationCounts.from_cell_list(rows, columns, sumw, sumw2, shape)
        ordered = migration.transpose_axes([*measured.axis_indices, *truth.axis_indices])
        return MigrationCounts.from_cells(
            ordered.sumw, ordered.variances, measured.cell_to_bin, truth.cell_to_bin, shape
        )


def create_transposed_error(
    migration: GridContents, evidence: str, truth_indices: Sequence[int]
) -> InputError:
    """Create the error for a matrix whose truth axes appear to be those at `truth_indices`."""
    suggestion = truth_indices[0] if len(truth_indices) == 1 else list(truth_indices)
    return InputError(
        f"{migration.name} looks transposed: {evidence}. Specify the truth axes with "
        f"truth_axes={suggestion} (--truth-axes)."
    )


def detect_layout(
    migration: GridContents,
    truth_axes: TruthAxes | None,
    totals: Mapping[str, Histogram],
    binnings: Mapping[str, Binning],
    flow: bool,
    order: MemoryOrder = "F",
) -> MatrixLayout:
    """Assign the axes of `migration` to the two sides, and map their cells to bins.

    Parameters
    ----------
    totals, binnings
        By side, a histogram of totals and the binning that the user requested. Without the
        latter, the binning follows from the axes and the totals.
    flow
        Whether the flow cells are bins.
    order
        How a side with several dimensions was flattened, if `migration` has one axis for it.
    """
    truth_indices = _find_truth_indices(migration, truth_axes, totals, binnings)
    measured_indices = [index for index in range(len(migration.axes)) if index not in truth_indices]

    def detect_side(side: str, indices: list[int], opposite_indices: list[int]) -> SideLayout:
        axes = [migration.axes[index] for index in indices]
        opposite_axes = [migration.axes[index] for index in opposite_indices]
        check_grid_size([len(axis) + 2 for axis in axes], f"{migration.name}, on one side,")
        binning = binnings.get(side) or _infer_binning(axes, totals.get(side), opposite_axes, flow)
        if (cell_to_bin := binning.locate(axes)) is not None:
            binning.check_axis_names(axes, migration.name)
            return SideLayout(indices, binning, cell_to_bin)
        if _is_flattened(axes, binning.axes):
            return _unflatten_side(indices, binning, order)
        if truth_axes is None and binning.locate(opposite_axes) is not None:
            evidence = f"the {side} bins match its other side"
            raise create_transposed_error(migration, evidence, measured_indices)
        check_labels(binning, axes, migration.name)
        raise InputError(
            f"{migration.name} has {Binning(tuple(axes))} on its {side} side, but {binning} "
            f"are expected{describe_edge_mismatch(binning, axes)}. Use the same edges, or finer "
            "ones that include them."
        )

    return MatrixLayout(
        measured=detect_side("measured", measured_indices, truth_indices),
        truth=detect_side("truth", truth_indices, measured_indices),
        is_explicit=truth_axes is not None,
    )


def _find_truth_indices(
    migration: GridContents,
    truth_axes: TruthAxes | None,
    totals: Mapping[str, Histogram],
    binnings: Mapping[str, Binning],
) -> list[int]:
    """Use `truth_axes`, or else the axis names, or else the dimensions of the totals."""
    axis_count = len(migration.axes)
    if axis_count < 2:
        raise InputError(f"{migration.name} has one axis; it needs measured and truth axes.")
    if truth_axes is not None:
        return _resolve_truth_axes(migration, truth_axes)

    sides = [_classify_axis(axis) for axis in migration.axes]
    if set(sides) == {"measured", "truth"}:
        truth_indices = [index for index, side in enumerate(sides) if side == "truth"]
        if "measured" in sides[truth_indices[0] :]:
            evidence = "its axis names or titles put truth before measured"
            raise create_transposed_error(migration, evidence, truth_indices)
        return truth_indices

    measured_count = _count_measured_axes(migration, totals, binnings)
    leading_sides = set(sides[:measured_count]) - {None}
    trailing_sides = set(sides[measured_count:]) - {None}
    if leading_sides == {"truth"} and trailing_sides == {"measured"}:
        evidence = "its axis titles put truth first"
        raise create_transposed_error(migration, evidence, range(measured_count))
    return list(range(measured_count, axis_count))


def _resolve_truth_axes(migration: GridContents, truth_axes: TruthAxes) -> list[int]:
    """Convert `truth_axes` to indices."""
    keys = np.atleast_1d(np.array(truth_axes, dtype=object))
    indices = [_get_axis_index(migration, key) for key in keys]
    axis_count = len(migration.axes)
    if not 0 < len(set(indices)) == len(indices) < axis_count:
        raise InputError(
            f"truth_axes={truth_axes!r} must name some, not all, of {axis_count} axes."
        )
    return indices


def _get_axis_index(migration: GridContents, key: int | str) -> int:
    letters = list("xyz"[: len(migration.axes)])
    if key in letters and all(axis.name != key for axis in migration.axes):
        return letters.index(str(key))
    return Binning(migration.axes).position(key)


def _classify_axis(axis: Axis) -> str | None:
    """Return the side that the name and label of `axis` indicate, or None if it is ambiguous."""
    tokens = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", f"{axis.name} {axis.label}")
    words = {token.lower().removeprefix("pt").removesuffix("pt") for token in tokens}
    sides = [side for side, keywords in KEYWORDS_BY_SIDE.items() if words & keywords]
    return sides[0] if len(sides) == 1 else None


def _count_measured_axes(
    migration: GridContents, totals: Mapping[str, Histogram], binnings: Mapping[str, Binning]
) -> int:
    """Return the only count that is compatible with the totals or binnings, or else half."""

    def is_compatible(side: str, side_axes: Sequence[Axis]) -> bool:
        if side not in totals:
            return side not in binnings or len(side_axes) == len(binnings[side].axes)
        total = totals[side]
        total_axes = (total.binning or total).axes
        if total.is_array:
            sizes = [Binning(tuple(side_axes), flow).size for flow in (False, True)]
            return math.prod(map(len, total_axes)) in sizes
        return len(side_axes) == len(total_axes)

    axes = migration.axes
    candidates = [
        count
        for count in range(1, len(axes))
        if is_compatible("measured", axes[:count]) and is_compatible("truth", axes[count:])
    ]
    if len(candidates) == 1:
        return candidates[0]
    if len(axes) % 2:
        names = [axis.name or index for index, axis in enumerate(axes)]
        raise InputError(
            f"{migration.name} has the axes {names}. Specify the truth axes with truth_axes, "
            "and remove an unused axis with select={name: sum}."
        )
    return len(axes) // 2


def _infer_binning(
    axes: Sequence[Axis], total: Histogram | None, opposite_axes: Sequence[Axis], flow: bool
) -> Binning:
    """Return the binning of one side. `total` can unflatten it, merge its bins or label it."""
    matrix_binning = Binning(tuple(axes), flow)
    if total is None:
        return matrix_binning
    total_binning = total.binning or Binning(total.axes, flow)
    if _is_flattened(axes, total_binning.axes):
        return total_binning
    if len(axes) != len(total_binning.axes):
        return matrix_binning
    # A total with the bins of the opposite side indicates a transposed matrix, not merged bins.
    if total_binning.size < matrix_binning.size and not total_binning.matches(
        Binning(tuple(opposite_axes), flow)
    ):
        cell_to_bin = total_binning.locate(axes)
        is_in_range = matrix_binning.lookup < matrix_binning.size
        if cell_to_bin is not None and np.all(cell_to_bin[is_in_range] < total_binning.size):
            return total_binning
    return Binning(tuple(map(_merge_axis_metadata, axes, total_binning.axes, strict=True)), flow)


def _merge_axis_metadata(axis: Axis, total_axis: Axis) -> Axis:
    """Supply the edges, name, label and bin labels that `axis` lacks from `total_axis`."""
    if axis.kind == "index" and len(axis) == len(total_axis):
        return total_axis
    if not axis.matches(total_axis):
        return axis
    return replace(
        axis,
        name=axis.name or total_axis.name,
        label=axis.label or total_axis.label,
        bin_labels=() if axis.categories else axis.bin_labels or total_axis.bin_labels,
    )


def _is_flattened(axes: Sequence[Axis], grid_axes: Sequence[Axis]) -> bool:
    return len(axes) == 1 < len(grid_axes) and len(axes[0]) == math.prod(map(len, grid_axes))


def _unflatten_side(indices: list[int], binning: Binning, order: MemoryOrder) -> SideLayout:
    """Map the cells of a single axis to the grid of `binning`."""
    if binning.flow:
        raise InputError(
            "A flattened matrix does not record the flow bin of an entry. Use flow=False."
        )
    in_range_bins = binning.lookup[(slice(1, -1),) * len(binning.axes)]
    cell_to_bin = pad_flow_cells(in_range_bins.ravel(order), binning.size)
    return SideLayout(indices, replace(binning, input_is_fortran_order=order == "F"), cell_to_bin)
