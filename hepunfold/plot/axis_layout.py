"""The positions of the bins of any binning along the x axis of a plot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from hepunfold.binning import Binning, Slice
from hepunfold.binning.axis import replace_infinite_edges
from hepunfold.plot.figure import Style
from hepunfold.plot.labels import format_axis_title, format_label, format_tick_labels
from hepunfold.result import Result
from hepunfold.result.titles import format_range
from hepunfold.typing import Array

MAX_PANEL_COUNT = 16  # a 4 by 4 grid; more slices are drawn against the flat bin index
MAX_SLICE_BOUNDARY_COUNT = 39  # more lines between slices would obscure the contents
# On a linear axis, the first bins are unreadable if the last width and edge exceed the first
# width and the first positive edge by these factors.
LOG_SCALE_WIDTH_RATIO = 20
LOG_SCALE_EDGE_RATIO = 50
GAP_INDEX = -1  # the bin index of an interval that belongs to no bin

_FLOW_LABEL_STYLE: Style = {
    "rotation": 90,
    "ha": "center",
    "va": "center",
    "size": "x-small",
    "color": "0.4",
}


@dataclass(frozen=True, eq=False)
class AxisLayout:
    """The x axis of one panel: consecutive intervals, each of which shows one bin or a gap.

    Attributes
    ----------
    edges
        The finite edges of the intervals.
    bin_indices
        The flat bin index of each interval, or `GAP_INDEX`.
    title
        The text inside the panel: the range of its slice, with a line for each axis.
    category_labels
        Tick labels by x position.
    flow_labels
        "underflow" and "overflow" by interval index.
    slice_boundaries
        The x positions between slices that share the panel.
    name
        The channel or the joined result that it belongs to.
    ylabel
        The y title of a joined result, whose units may differ from those of the others.
    """

    edges: Array
    bin_indices: Array
    xlabel: str
    title: str = ""
    category_labels: Mapping[float, str] = field(default_factory=dict)
    flow_labels: Mapping[int, str] = field(default_factory=dict)
    slice_boundaries: tuple[float, ...] = ()
    has_integer_ticks: bool = False
    name: str = ""
    ylabel: str = ""

    @classmethod
    def from_bin_count(cls, bin_count: int, boundaries: Sequence[float]) -> Self:
        """Create the layout of flat bin indices, with lines at `boundaries` if they are few."""
        return cls(
            edges=np.arange(bin_count + 1) - 0.5,
            bin_indices=np.arange(bin_count),
            xlabel="Bin number",
            slice_boundaries=tuple(boundaries)
            if len(boundaries) <= MAX_SLICE_BOUNDARY_COUNT
            else (),
            has_integer_ticks=True,
        )

    def select_values(self, flat_values: Array) -> Array:
        """Return the value of each interval, with NaN for gaps and non-finite values."""
        values = np.asarray(flat_values, dtype=float)[..., self.bin_indices]
        return np.where((self.bin_indices != GAP_INDEX) & np.isfinite(values), values, np.nan)

    def set_x_range(self, axes: Axes) -> None:
        """Set the x scale and limits, shade the flow bins and draw the slice boundaries."""
        self._set_x_scale(axes)
        axes.set_xlim(self.edges[0], self.edges[-1])
        for index in self.flow_labels:
            low, high = self.edges[index : index + 2]
            axes.axvspan(low, high, color="0.96", linewidth=0, zorder=0)
        for boundary in self.slice_boundaries:
            axes.axvline(boundary, color="0.8", linewidth=0.5, zorder=0.5)

    def _set_x_scale(self, axes: Axes) -> None:
        widths, positive_edges = np.diff(self.edges), self.edges[self.edges > 0]
        is_logarithmic = (
            positive_edges.size >= widths.size - 1 > 1
            and widths[-1] > LOG_SCALE_WIDTH_RATIO * widths[0]
            and positive_edges[-1] > LOG_SCALE_EDGE_RATIO * positive_edges[0]
        )
        if is_logarithmic and self.edges[0] > 0:
            axes.set_xscale("log")
        elif is_logarithmic:
            axes.set_xscale("symlog", linthresh=positive_edges[0], linscale=0.3, subs=range(2, 10))

    def label_x_axis(self, axes: Axes) -> None:
        """Set the title and the ticks of the x axis."""
        axes.set_xlabel(self.xlabel, loc="right")
        if labels := self.category_labels:
            axes.set_xticks(list(labels), list(labels.values()), rotation=30, ha="right")
        elif self.has_integer_ticks:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if self.category_labels or self.has_integer_ticks:
            axes.xaxis.set_minor_locator(NullLocator())

    def label_flow_bins(self, axes: Axes) -> None:
        """Write "underflow" and "overflow" in the intervals of the flow bins."""
        for index, label in self.flow_labels.items():
            center = self.edges[index : index + 2].mean()
            axes.text(
                center, 0.65, label, transform=axes.get_xaxis_transform(), **_FLOW_LABEL_STYLE
            )


def build_layouts(binning: Binning, single_panel: bool = False) -> list[AxisLayout]:
    """Return a layout for each slice along the last axis, or one layout for all flat bins."""
    slices = binning.slices()
    if len(slices) > 1 and (single_panel or len(slices) > MAX_PANEL_COUNT):
        return [build_flat_layout(binning)]
    return [_build_slice_layout(binning, bin_slice) for bin_slice in slices]


def build_result_layouts(result: Result, axes_count: int) -> list[AxisLayout]:
    """Return the layouts of the slices of `result`, or of the parts of a joined one."""
    binnings = {name: part.binning for name, part in result.parts.items()}
    # Single numbers, such as moments, are drawn side by side.
    if len(binnings) in (0, result.binning.size):
        return build_layouts(result.binning, single_panel=axes_count == 1)
    return build_named_layouts(binnings, axes_count)


def build_named_layouts(binnings: Mapping[str, Binning], axes_count: int) -> list[AxisLayout]:
    """Return the layouts of the consecutive flat bins of several channels or joined results.

    Each has a panel for each slice, or a single one if the slices are many or if the user passed
    one axes for each. `axes_count` is the number of the user's axes.
    """
    starts = np.cumsum([0, *(binning.size for binning in binnings.values())])
    if len(binnings) > MAX_PANEL_COUNT or axes_count == 1 < len(binnings):
        return [AxisLayout.from_bin_count(int(starts[-1]), (starts[1:-1] - 0.5).tolist())]
    slice_count = sum(len(binning.slices()) for binning in binnings.values())
    is_flat = slice_count > MAX_PANEL_COUNT or axes_count == len(binnings)
    return [
        replace(
            layout,
            bin_indices=layout.bin_indices + start * (layout.bin_indices != GAP_INDEX),
            title="\n".join(filter(None, [format_label(name), layout.title])),
            name=name,
        )
        for (name, binning), start in zip(binnings.items(), starts[:-1], strict=True)
        for layout in build_layouts(binning, single_panel=is_flat)
    ]


def build_flat_layout(binning: Binning) -> AxisLayout:
    """Return the layout in which the x coordinate is the flat bin index."""
    starts = sorted(float(min(bin_slice.bins)) - 0.5 for bin_slice in binning.slices())
    return AxisLayout.from_bin_count(binning.size, starts[1:])


def _build_slice_layout(binning: Binning, bin_slice: Slice) -> AxisLayout:
    axis, slice_bins = binning.axes[-1], np.asarray(bin_slice.bins)
    low, high = (bounds[slice_bins] for bounds in binning.bounds(len(binning.axes) - 1))
    offset = 0.5 if axis.kind == "index" else 0
    x_low, x_high = replace_infinite_edges(np.array([low, high])) - offset
    edges = np.union1d(x_low, x_high)
    bin_indices = np.full(edges.size - 1, GAP_INDEX)
    bin_indices[np.searchsorted(edges, x_low)] = slice_bins

    flow_labels = {}
    if np.isinf(low[0]):
        flow_labels[0] = "underflow"
    if np.isinf(high[-1]):
        flow_labels[bin_indices.size - 1] = "overflow"
    category_labels = {
        float(axis.edges[index : index + 2].mean()): label
        for index, label in enumerate(format_tick_labels(axis.bin_names))
        if axis.edges[index] in x_low and (axis.categories or axis.is_labeled)
    }
    ranges = (format_range(binning, index, *limits) for index, limits in bin_slice.ranges.items())
    return AxisLayout(
        edges,
        bin_indices,
        format_axis_title(axis),
        "\n".join(map(format_label, filter(None, ranges))),
        category_labels,
        flow_labels,
        has_integer_ticks=axis.kind == "index",
    )
