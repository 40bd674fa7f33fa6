"""The mapping between histograms and RooUnfold's flat vectors."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.errors import InputError, warn
from hepunfold.inputs import Histogram, read_histogram
from hepunfold.typing import Array


@dataclass(frozen=True, eq=False)
class VectorLayout:
    """The elements of a vector over `axes`: x varies fastest, and flow bins count if `flow`.

    A cell array has one dimension for each axis and always includes the flow bins.
    """

    axes: tuple[Axis, ...]
    flow: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of elements along each axis."""
        return tuple(len(axis) + 2 * self.flow for axis in self.axes)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def cell_slices(self) -> tuple[slice, ...]:
        """The index that selects the elements from a cell array."""
        return (slice(None) if self.flow else slice(1, -1),) * len(self.axes)

    def to_binning(self) -> Binning:
        """Return the native binning with the same flat order, which has the axes reversed."""
        return Binning(self.axes[::-1], self.flow)

    def to_index_binning(self) -> Binning:
        """Return the native binning with one axis of element indices."""
        return Binning((Axis.from_size(self.size),))

    def flatten_cells(self, cells: Array) -> Array:
        """Return the vector of a cell array."""
        return cells[self.cell_slices].flatten(order="F")

    def flatten_histogram(self, histogram: Histogram) -> tuple[Array, Array]:
        """Return the vectors of the values and the variances of a histogram on these axes."""
        return self.flatten_cells(histogram.sumw), self.flatten_cells(histogram.variances)

    def build_histogram(self, values: Array, variances: Array) -> Histogram:
        """Return the histogram of two vectors: the inverse of `flatten_histogram`."""
        sumw, sumw2 = np.zeros((2, *(len(axis) + 2 for axis in self.axes)))
        sumw[self.cell_slices] = values.reshape(self.shape, order="F")
        sumw2[self.cell_slices] = variances.reshape(self.shape, order="F")
        return Histogram(self.axes, sumw, sumw2, "")

    def read_vectors(
        self, source: Any, role: str, side: str, expected: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the values and variances of a histogram, or of a vector in this layout.

        Parameters
        ----------
        source
            A histogram with the same or finer bins, an array or a TVector.
        role, side
            The names of the input and of the response's side in messages.
        expected
            The simulated vector. `source` must have each flow bin in which this is not zero.
        """
        is_tvector = hasattr(source, "GetNoElements")
        histogram = read_histogram(np.array(source, dtype=float) if is_tvector else source, role)
        if histogram.is_array and tuple(map(len, histogram.axes)) == (self.size,):
            return VectorLayout(histogram.axes).flatten_histogram(histogram)
        if self.flow and expected is not None:
            self._check_flow_bins(histogram, expected)
        if self._has_same_axes(histogram):
            return self.flatten_histogram(histogram)

        source_layout, binning = (
            VectorLayout(histogram.axes, self.flow),
            Binning(self.axes, self.flow),
        )
        has_same_shape = source_layout.shape in (self.shape, (self.size,))
        has_labels = all(any(a.bin_names for a in axes) for axes in (histogram.axes, self.axes))
        if has_same_shape and not has_labels and histogram.map_cells_to_bins(binning) is None:
            warn(
                f"{histogram.name} has {Binning(histogram.axes)}, but the {side} side has "
                f"{binning}. As in RooUnfold, the bins are matched by their numbers."
            )
            return source_layout.flatten_histogram(histogram)
        values, variances = histogram.rebin_to(binning, side)
        return values.reshape(self.shape).ravel("F"), variances.reshape(self.shape).ravel("F")

    def _check_flow_bins(self, histogram: Histogram, expected: Array) -> None:
        if not histogram.missing_flow_bins:
            return
        lacks_underflow, lacks_overflow = histogram.missing_flow_bins[0]
        if (lacks_underflow and expected[0]) or (lacks_overflow and expected[-1]):
            raise InputError(
                f"{histogram.name} has no flow bins, but with UseOverflow the response expects "
                f"entries there. Pass one with flow bins, or a vector of {self.size} values."
            )

    def _has_same_axes(self, histogram: Histogram) -> bool:
        return len(histogram.axes) == len(self.axes) and all(
            np.array_equal(source_axis.edges, axis.edges)
            and source_axis.name in (axis.name, "")
            and not has_different_labels(source_axis, axis)
            for source_axis, axis in zip(histogram.axes, self.axes, strict=True)
        )


def has_different_labels(first: Axis, second: Axis) -> bool:
    """Return True if both axes have bin labels or categories, and they differ."""
    return bool(first.bin_names and second.bin_names) and first.bin_names != second.bin_names


def extend_axis(axis: Axis) -> Axis:
    """Add a bin at each end, as wide as its neighbor; use bin indices if there is no such bin."""
    if axis.bin_names or not np.isfinite(axis.edges).all():
        return Axis.from_size(len(axis) + 2)
    return replace(axis, edges=np.pad(axis.edges, 1, "reflect", reflect_type="odd"))
