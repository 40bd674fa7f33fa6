"""Select bins by a range or a category on one axis."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.binning.axis import EDGE_RTOL, Axis
from hepunfold.errors import InputError, check_choice
from hepunfold.typing import Array

# (low, high), or one category of a category axis.
type AxisRange = Sequence[float] | str | int

# A range on each of some axes, by name or index, or a boolean array over the bins.
type RegionLike = (
    Mapping[str, AxisRange] | Mapping[int, AxisRange] | Mapping[str | int, AxisRange] | ArrayLike
)


def compute_range_mask(
    axis: Axis, axis_key: int | str, bounds: tuple[Array, Array], axis_range: Any
) -> Array:
    """Return a mask of the bins whose `bounds` on `axis` lie within `axis_range`.

    `axis_range` is validated here. Error messages refer to the axis as `axis_key`.
    """
    lower_edges, upper_edges = bounds
    if axis.categories:
        check_choice(f"category of {axis_key!r}", axis_range, axis.categories)
        return lower_edges == axis.categories.index(axis_range)
    try:
        low, high = map(float, axis_range)
    except TypeError, ValueError:
        raise InputError(
            f"The range of {axis_key!r} must be (low, high), not {axis_range!r}."
        ) from None
    low, high = _snap_limit(low, axis.edges), _snap_limit(high, axis.edges)
    return (lower_edges >= low) & (upper_edges <= high)


def _snap_limit(limit: float, edges: Array) -> float:
    """Return the edge that equals `limit` up to rounding, or `limit` if it is outside the axis."""
    if np.isinf(limit):
        return limit
    nearest_edge = edges[np.abs(edges - limit).argmin()]
    if abs(nearest_edge - limit) <= EDGE_RTOL * max(abs(limit), np.diff(edges).min()):
        return float(nearest_edge)
    if edges[0] < limit < edges[-1]:
        raise InputError(
            f"The range limit {limit:g} lies inside a bin. The nearest edge is {nearest_edge:g}."
        )
    return limit
