"""The penalty matrix of TUnfoldDensity, with its units and its axis steering."""

import re

import numpy as np

from hepunfold.binning import Binning
from hepunfold.errors import InputError, check_choice
from hepunfold.linear.regularization import (
    build_divided_differences,
    find_adjacent_stencils,
    find_flow_bins,
    get_region_indices,
)
from hepunfold.typing import Array

STEERING_PATTERN = re.compile(r"(.+)\[([uUoObBN]*)\]")


def build_tunfold_penalty(binning: Binning, order: int, density: bool, steering: str) -> Array:
    """Return the differences of `order` along the axes, as [condition, bin].

    With `density` they act on contents per bin volume, in the units of the axes. `steering` has
    letters for each axis. U and O exclude its underflow and overflow. b divides by the distances
    between bin centers, and B by those distances relative to the mean width. N alone skips the
    axis. The mean width includes the flow bins that u, U, o or O name.
    """
    letters_by_axis = _parse_steering(binning, steering)
    widths = np.array([_compute_widths(binning, axis) for axis in range(len(binning.axes))])
    factors = np.ones(binning.size)
    if density:
        # A bin that is in no distribution has no volume, and no penalty.
        is_in_distribution = np.isfinite(widths[_list_numeric_axes(binning)]).any(0)
        factors = is_in_distribution / np.where(np.isfinite(widths), widths, 1).prod(0)
    for axis, letters in enumerate(letters_by_axis):
        for letter, is_flow in zip("UO", find_flow_bins(binning, axis), strict=True):
            if letter in letters:
                factors[is_flow] = 0
    if order == 0:
        return np.diag(factors)[factors != 0]

    blocks = [np.empty((0, binning.size))]
    for axis, letters in enumerate(letters_by_axis):
        if letters == {"N"}:
            continue
        stencils = find_adjacent_stencils(binning, axis, order)
        stencils = stencils[factors[stencils].all(1)]
        if letters & set("bB"):
            low, high = binning.bounds(axis)
            centers = np.where(np.isinf(low), high, low)[stencils]
            centers += np.where(np.isinf(low), -0.5, 0.5)[stencils] * widths[axis, stencils]
            if "B" in letters:
                centers /= _compute_mean_widths(binning, axis, letters)[stencils]
            block = build_divided_differences(stencils, centers, binning.size)
        else:
            positions = np.broadcast_to(np.arange(order + 1.0), stencils.shape)
            block = order * build_divided_differences(stencils, positions, binning.size)
        blocks.append(block * factors)
    return np.vstack(blocks)


def _parse_steering(binning: Binning, steering: object) -> list[set[str]]:
    """Return the letters of each axis in a string such as ``"*[B];pt[UO]"``."""
    letters_by_axis: list[set[str]] = [set() for _ in binning.axes]
    names = [axis.name or axis.label for axis in binning.axes]
    for item in filter(None, str(steering).split(";")):
        match = STEERING_PATTERN.fullmatch(item.strip())
        if match is None:
            raise InputError(
                f'axis_steering must be like "*[UOB]" or "pt[B];eta[N]", with letters from '
                f"uUoObBN, not {steering!r}. For a periodic axis, pass a matrix as penalty."
            )
        check_choice("axis of axis_steering", match[1], ["*", *filter(None, names)])
        for name, letters in zip(names, letters_by_axis, strict=True):
            if match[1] in ("*", name):
                letters.update(match[2])
    return letters_by_axis


def _list_numeric_axes(binning: Binning) -> list[int]:
    """Return the indices of all axes but that of the regions."""
    return list(range(int(get_region_indices(binning).any()), len(binning.axes)))


def _compute_widths(binning: Binning, axis: int) -> Array:
    """Return the widths on `axis`, where a flow bin has the width of its neighbor."""
    low, high = binning.bounds(axis)
    widths = high - low
    pairs = find_adjacent_stencils(binning, axis, order=1)
    for bins, neighbors in (pairs.T, pairs.T[::-1]):
        is_flow = np.isinf(widths[bins])
        widths[bins[is_flow]] = widths[neighbors[is_flow]]
    return widths


def _compute_mean_widths(binning: Binning, axis: int, letters: set[str]) -> Array:
    """Return, for each bin, the mean width on `axis` of the bins of its region."""
    bounds, regions = np.transpose(binning.bounds(axis)), get_region_indices(binning)
    # TUnfold gives the axis of a plain histogram both flow bins, even if they are empty.
    is_plain_axis = binning.is_grid and len(binning.axes) == 1
    mean_widths = np.ones(binning.size)
    for region in np.unique(regions):
        ranges = np.unique(bounds[regions == region], axis=0)
        widths = np.diff(ranges[np.isfinite(ranges).all(1)]).ravel()
        if widths.size:
            flow_widths = [
                widths[side]
                for side, side_letters in ((0, "uU"), (-1, "oO"))
                if letters & set(side_letters) and (is_plain_axis or np.isinf(ranges[side, side]))
            ]
            mean_widths[regions == region] = np.mean([*widths, *flow_widths])
    return mean_widths
