"""Per-axis steps of projecting and slicing a binning."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hepunfold.binning.axis import Axis
from hepunfold.typing import Array


def find_cells(axes: Sequence[Axis], lower_edges: Array) -> tuple[Array, ...]:
    """Return the grid index of the first cell of each bin, given ``lower_edges[axis, bin]``."""
    return tuple(
        np.searchsorted(axis.edges, edges, "right")
        for axis, edges in zip(axes, lower_edges, strict=True)
    )


def build_common_axis(axis: Axis, lower_edges: Array, upper_edges: Array) -> Axis:
    """Return `axis` with those of the bins' edges that lie strictly inside none of the bins."""
    if axis.categories:
        return axis
    edges = np.union1d(lower_edges, upper_edges)
    started_count = np.searchsorted(np.sort(lower_edges), edges)
    ended_count = np.searchsorted(np.sort(upper_edges), edges, "right")
    return replace(axis, edges=edges[started_count == ended_count], kind="variable")


def format_range(axis: Axis, axis_index: int, low: float, high: float) -> str:
    """Return a label such as ``"0 ≤ pt < 50"``, which is empty if both limits are infinite."""
    name = axis.name or axis.label or f"axis {axis_index}"
    if np.isinf(low):
        return "" if np.isinf(high) else f"{name} < {high:.7g}"
    if np.isinf(high):
        return f"{name} ≥ {low:.7g}"
    if axis.categories:
        return f"{name} = {axis.categories[int(low)]}"
    if axis.is_labeled:
        start, stop = np.searchsorted(axis.edges, [low, high])
        return f"{name} = {axis.format_bins(start, stop)}"
    if axis.kind in ("integer", "index") and high - low == 1:
        return f"{name} = {low:.0f}"
    return f"{low:.7g} ≤ {name} < {high:.7g}"
