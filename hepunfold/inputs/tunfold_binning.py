"""Convert a TUnfoldBinning, the tree of nodes that defines TUnfold's global bin numbers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.binning.binning import NO_BIN
from hepunfold.errors import InputError
from hepunfold.inputs.histogram import check_grid_size
from hepunfold.inputs.root_files import resolve_object
from hepunfold.typing import Array, FilePath, UprootModel


@dataclass
class _Region:
    """The distribution of a node, or one of a node's unconnected bins, which has no axes."""

    name: str
    axis_by_name: dict[str, Axis]
    cell_bins: Array  # the flat bin index of each cell of these axes, flow cells included


def read_binning(source: FilePath | UprootModel) -> Binning:
    """Read a TUnfoldBinning.

    Parameters
    ----------
    source
        ``"file.root:key"``, or the object as read by uproot.

    Returns
    -------
    Binning
        Flat bin n is TUnfold's global bin n + 1. Axes are named by their labels. If several nodes
        have bins, a first axis ``"region"`` has their names as its categories.
    """
    root_node = resolve_object(source)
    if not getattr(root_node, "classname", "").startswith("TUnfoldBinning"):
        raise InputError(f"{source} is not a TUnfoldBinning. Pass one as 'file.root:key'.")
    regions = list(_iterate_regions(root_node, root_node.member("fFirstBin")))
    if not regions:
        raise InputError(f"The TUnfoldBinning {source} has no bins.")

    axes = _build_union_axes(regions)
    check_grid_size([len(regions), *(len(axis) + 2 for axis in axes)], f"The grid of {source}")
    region_grids = [_map_cells_to_region_bins(region, axes) for region in regions]
    if len(regions) == 1 and axes:
        return Binning(tuple(axes), cells=region_grids[0])
    flow_grid = np.full_like(region_grids[0], NO_BIN)
    cells = np.array([flow_grid, *region_grids, flow_grid])
    return Binning((_build_region_axis(regions), *axes), cells=cells)


def _iterate_regions(node: Any, first_global_bin: int) -> Iterator[_Region]:
    """Yield the regions of `node` and its descendants in pre-order, as TUnfold numbers them."""
    name, bin_count = str(node.member("fName")), node.member("fDistributionSize")
    bin_indices = node.member("fFirstBin") - first_global_bin + np.arange(bin_count)
    labels = list(map(str, node.member("fAxisLabelList")))
    axes = [Axis.from_edges(vector.member("fElements")) for vector in node.member("fAxisList")]
    if axes:
        cell_bins = _reshape_to_grid(bin_indices, axes, node)
        yield _Region(name, dict(zip(labels, axes, strict=True)), cell_bins)
    else:
        for offset, bin_index in enumerate(bin_indices):
            bin_label = labels[offset] if offset < len(labels) else offset + 1
            yield _Region(
                name if bin_count == 1 else f"{name} {bin_label}", {}, np.array(bin_index)
            )

    child = node.member("childNode")
    while child is not None:
        yield from _iterate_regions(child, first_global_bin)
        child = child.member("nextNode")


def _reshape_to_grid(bin_indices: Array, axes: list[Axis], node: Any) -> Array:
    """Arrange a node's bins, whose first axis varies fastest, on a grid with all flow cells."""
    # Bit i of each mask is set if axis i has that flow bin.
    has_underflow = (node.member("fHasUnderflow") >> np.arange(len(axes))) & 1
    has_overflow = (node.member("fHasOverflow") >> np.arange(len(axes))) & 1
    shape = np.array([len(axis) for axis in axes]) + has_underflow + has_overflow
    padding = np.column_stack([1 - has_underflow, 1 - has_overflow])
    return np.pad(bin_indices.reshape(shape, order="F"), padding, constant_values=NO_BIN)


def _build_union_axes(regions: list[_Region]) -> list[Axis]:
    """Return one axis for each axis name, with the edges of all regions."""
    axes_by_name: dict[str, list[Axis]] = {}
    for region in regions:
        for name, axis in region.axis_by_name.items():
            axes_by_name.setdefault(name, []).append(axis)
    return [
        replace(Axis.from_union(axes), name=name, label=name) for name, axes in axes_by_name.items()
    ]


def _build_region_axis(regions: list[_Region]) -> Axis:
    names = [region.name for region in regions]
    unique_names = tuple(
        f"{name} {index}" if names.count(name) > 1 else name for index, name in enumerate(names)
    )
    return Axis(np.arange(len(names) + 1.0), "category", "region", categories=unique_names)


def _map_cells_to_region_bins(region: _Region, union_axes: list[Axis]) -> Array:
    """Return the region's bin index for each cell. Its bins span the axes that it does not have."""
    shape = [len(axis) + 2 for axis in union_axes]
    union_cells = np.indices(shape, sparse=True)
    union_names = [axis.name for axis in union_axes]
    region_cells = []
    for name, axis in region.axis_by_name.items():
        axis_index = union_names.index(name)
        cell_map = np.asarray(axis.map_cells(union_axes[axis_index]))
        region_cells.append(cell_map[union_cells[axis_index]])
    return np.broadcast_to(region.cell_bins[tuple(region_cells)], shape).copy()
