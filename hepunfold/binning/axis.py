"""A single axis, and the map from the cells of one axis to those of another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, Self

import boost_histogram as bh
import hist
import numpy as np
from numpy.typing import ArrayLike

from hepunfold.errors import InputError
from hepunfold.linalg import make_read_only
from hepunfold.typing import Array, AxisLike, Record

# Files often store edges as float32, and ROOT computes regular edges from the two limits.
EDGE_RTOL = 4 * float(np.finfo(np.float32).eps)

# Caps on the tolerance of an edge, as fractions of the adjacent bin's width. They keep the edges
# of narrow bins distinct: the first caps the total, the second the rounding due to the limits.
MAX_TOLERANCE_FRACTION = 1 / 10
MAX_LIMIT_ROUNDING_FRACTION = 1 / 1000

# The floor (for edges at zero) and the cap on the distance of duplicate edges in a union of axes,
# as fractions of the narrowest bin's width.
MIN_DUPLICATE_DISTANCE_FRACTION = 1e-9
MAX_DUPLICATE_DISTANCE_FRACTION = 1 / 20

# Bins are numbered from 0 or from 1, with the number at the lower edge or at the center.
BIN_NUMBERING_FIRST_EDGES = (-0.5, 0, 0.5, 1)

type AxisKind = Literal["regular", "variable", "integer", "category", "index"]

# The number of adjacent bins to merge, or the new edges.
type RebinSpec = int | np.integer | AxisLike | Axis


@dataclass(frozen=True, eq=False)
class Axis:
    """An axis of any histogram library, reduced to what unfolding needs.

    An axis of kind ``"index"`` belongs to a plain array: only its length is known. Its edges, like
    those of a category axis, are 0, 1, 2, ...

    A ROOT axis has edges and may also have `bin_labels`, with ``""`` for a bin without a label.
    """

    edges: Array
    kind: AxisKind = "variable"
    name: str = ""
    label: str = ""
    categories: tuple[str | int, ...] = ()
    bin_labels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.edges.flags.writeable:
            object.__setattr__(self, "edges", make_read_only(self.edges))
        if self.bin_labels and len(self.bin_labels) != len(self):  # `replace` changed the bins
            object.__setattr__(self, "bin_labels", ())

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        # Unpickled arrays are writable, so unpickling must call the constructor.
        fields = self.edges, self.kind, self.name, self.label, self.categories, self.bin_labels
        return type(self), fields

    @classmethod
    def from_axis_like(cls, source: AxisLike | Axis) -> Axis:
        """Convert a `hist`, boost-histogram or UHI axis, or a sequence of edges."""
        if isinstance(source, Axis):
            return source
        if isinstance(source, bh.axis.Axis) or hasattr(source, "traits"):
            return cls._from_library_axis(source)
        return cls.from_edges(source)

    @classmethod
    def _from_library_axis(cls, source: Any) -> Self:
        name, label = (str(getattr(source, key, None) or "") for key in ("name", "label"))
        if isinstance(source, bh.axis.Regular) and source.transform is None:
            low, high = source.value(0), source.value(len(source))
            return cls.from_range(len(source), low, high, name, label)
        if isinstance(source, bh.axis.Integer):
            return cls(np.array(source.edges), "integer", name, label)
        if source.traits.discrete:
            return cls(np.arange(len(source) + 1.0), "category", name, label, tuple(source))
        if isinstance(source, bh.axis.Axis):
            return cls(_validate_edges(source.edges), "variable", name, label)
        intervals = list(source)  # the UHI protocol has no edges, only (low, high) for each bin
        edges = [intervals[0][0], *(high for _, high in intervals)]
        return cls(np.array(edges, float), label=label)

    @classmethod
    def from_edges(cls, edges: ArrayLike) -> Self:
        """Create an axis from strictly increasing edges."""
        return cls(_validate_edges(edges))

    @classmethod
    def from_range(
        cls, bin_count: int, low: float, high: float, name: str = "", label: str = ""
    ) -> Self:
        """Create an axis of bins of equal width."""
        return cls(_compute_regular_edges(bin_count, low, high), "regular", name, label)

    @classmethod
    def from_size(cls, bin_count: int) -> Self:
        """Create the axis of a plain array."""
        return cls(_compute_regular_edges(bin_count, 0, bin_count), "index")

    @classmethod
    def from_union(cls, axes: Sequence[Axis]) -> Self:
        """Create the axis with the edges of all `axes`. Edges equal up to rounding count once."""
        edges = np.unique(np.concatenate([axis.edges for axis in axes]))
        min_width = min(np.diff(axis.edges).min() for axis in axes)
        magnitudes = np.minimum(np.abs(edges[1:]), np.abs(edges[:-1]))
        tolerances = np.minimum(
            EDGE_RTOL * magnitudes + MIN_DUPLICATE_DISTANCE_FRACTION * min_width,
            MAX_DUPLICATE_DISTANCE_FRACTION * min_width,
        )
        is_duplicate = np.append(False, np.diff(edges) < tolerances)
        return cls(edges[~is_duplicate])

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __str__(self) -> str:
        if self.kind == "category":
            return f"{len(self)} categories"
        if self.kind == "index":
            return f"{len(self)} bins"
        if self.is_labeled:
            return f"{len(self)} labeled bins"
        return f"{len(self)} bins from {self.edges[0]:g} to {self.edges[-1]:g}"

    @property
    def has_coordinates(self) -> bool:
        """Whether the edges are values of a variable, rather than indices."""
        return self.kind not in ("index", "category")

    @property
    def bin_names(self) -> tuple[str, ...]:
        """The bin labels or the categories, as strings. Empty if the axis has neither."""
        return self.bin_labels or tuple(map(str, self.categories))

    @property
    def is_labeled(self) -> bool:
        """Whether `bin_labels` has a different label for every bin."""
        return len(set(self.bin_labels) - {""}) == len(self) > 0

    @property
    def cell_edges(self) -> Array:
        """The edges including the flow cells, which extend to minus and plus infinity."""
        return np.concatenate([[-np.inf], self.edges, [np.inf]])

    def matches(self, other: Axis) -> bool:
        """Return True if both axes have the same bins, to float32 precision."""
        if self.edges is other.edges and self.bin_names == other.bin_names:
            return True
        cell_map = self.map_cells(other) if len(self) == len(other) else None
        return cell_map is not None and np.array_equal(cell_map, np.arange(len(self) + 2))

    def is_bin_numbering(self, bin_count: int) -> bool:
        """Return True if the axis enumerates `bin_count` bins, from 0 or from 1."""
        return (
            len(self) == bin_count
            and self.edges[0] in BIN_NUMBERING_FIRST_EDGES
            and np.allclose(np.diff(self.edges), 1)
        )

    def map_cells(self, source: Axis) -> Array | None:
        """Return the index of the cell of this axis that contains each cell of `source`.

        On both axes, cell 0 is the underflow and the last cell is the overflow. Returns None if
        `source` lacks an edge, a category or a bin label of this axis.
        """
        if self.kind == source.kind == "category":
            return _map_categories(source.categories, self.categories)
        cell_map = self._map_cells_by_edges(source)
        if not (self.bin_names and source.bin_names):
            return cell_map
        return _map_labels(source.bin_names, self.bin_names, cell_map)

    def _map_cells_by_edges(self, source: Axis) -> Array | None:
        if not (self.has_coordinates and source.has_coordinates):
            return np.arange(len(self) + 2) if len(self) == len(source) else None
        if self.edges is source.edges or np.array_equal(self.edges, source.edges):
            return np.arange(len(self) + 2)

        snapped_edges = _snap_edges(self.edges, source.edges)
        if snapped_edges is None:
            return None
        cell_map = np.searchsorted(snapped_edges, source.cell_edges[:-1], side="right")
        if source.edges[0] == -np.inf:
            cell_map[0] = 0  # an underflow of zero width is part of no bin
        return cell_map

    def rebin(self, spec: RebinSpec) -> Axis:
        """Merge every `spec` adjacent bins if it is an integer; otherwise take its edges."""
        if self.kind == "category":
            raise InputError(f"The axis {self.name!r} has categories, which cannot be rebinned.")
        if not isinstance(spec, int | np.integer):
            edges = Axis.from_axis_like(spec).edges
            return replace(self, edges=edges, kind="variable", bin_labels=())
        if spec < 1 or len(self) % spec:
            raise InputError(f"{self} cannot be merged in groups of {spec}. Pass the new edges.")
        kind: AxisKind = "regular" if self.kind in ("regular", "index") else "variable"
        return replace(self, edges=self.edges[::spec], kind=kind)

    def format_bins(self, start: int, stop: int | None = None) -> str:
        """Return a label for bin `start`, or for the bins from `start` up to but excluding `stop`.

        Bin -1 is the underflow and bin ``len(self)`` the overflow. The label of the entire axis,
        including both, is empty.
        """
        stop = start + 1 if stop is None else stop
        if stop == 0:
            return "underflow"
        if start == len(self):
            return "overflow"
        if start < 0 and stop > len(self):
            return ""
        if self.kind == "category":
            return "+".join(map(str, self.categories[start:stop]))
        if self.bin_labels and start >= 0 and all(self.bin_labels[start:stop]):
            return "+".join(self.bin_labels[start:stop])
        if self.kind == "index" and stop == start + 1:
            return str(start)
        low = -np.inf if start < 0 else self.edges[start]
        high = np.inf if stop > len(self) else self.edges[stop]
        return f"[{low:g}, {high:g})"

    def to_hist(self) -> bh.axis.Axis:
        """Convert to a `hist` axis, which is a category axis if `is_labeled`."""
        name, label = self.name, self.label
        if self.is_labeled:
            return hist.axis.StrCategory(list(self.bin_labels), name=name, label=label)
        if self.kind == "category":
            if isinstance(self.categories[0], str):
                return hist.axis.StrCategory(
                    list(map(str, self.categories)), name=name, label=label
                )
            return hist.axis.IntCategory(list(map(int, self.categories)), name=name, label=label)
        if self.kind == "variable":
            return hist.axis.Variable(self.edges, name=name, label=label)
        low, high = self.edges[[0, -1]]
        if self.kind == "integer":
            return hist.axis.Integer(int(low), int(high), name=name, label=label)
        return hist.axis.Regular(len(self), low, high, name=name, label=label)

    def to_record(self) -> Record:
        """Return the fields to serialize."""
        return {
            "edges": self.edges,
            "kind": self.kind,
            "name": self.name,
            "label": self.label,
            "categories": list(self.categories or self.bin_labels),
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Deserialize the result of `to_record`."""
        is_category, names = record["kind"] == "category", tuple(record["categories"])
        return cls(
            edges=record["edges"],
            kind=record["kind"],
            name=record["name"],
            label=record["label"],
            categories=names if is_category else (),
            bin_labels=() if is_category else names,
        )


def replace_infinite_edges(edges: Array) -> Array:
    """Return `edges` for drawing: an unbounded bin gets the width of its neighbor, or else 1."""
    finite_edges = np.setdiff1d(edges, [-np.inf, np.inf])
    if finite_edges.size > 1:
        extended_edges = np.pad(finite_edges, 1, "reflect", reflect_type="odd")
    else:
        extended_edges = finite_edges.sum() + np.array([-1, 1])
    return np.clip(edges, extended_edges[0], extended_edges[-1])


def _validate_edges(source: ArrayLike) -> Array:
    try:
        edges = np.array(source, dtype=float)
    except TypeError, ValueError:
        raise InputError(f"{source!r} is neither an axis nor a list of edges.") from None
    if edges.ndim != 1 or edges.size < 2 or not np.all(edges[1:] > edges[:-1]):
        raise InputError(f"Bin edges must be two or more increasing numbers, not {edges}.")
    return edges


@lru_cache
def _compute_regular_edges(bin_count: int, low: float, high: float) -> Array:
    """Return one shared array for equal arguments, so that equal axes compare by identity."""
    return make_read_only(_validate_edges(np.linspace(low, high, bin_count + 1)))


def _map_categories(source: Sequence[str | int], target: Sequence[str | int]) -> Array | None:
    """Return the cell of `target` for each cell of `source`; other categories map to overflow."""
    if not set(target) <= set(source):
        return None
    cell_by_category = {category: cell for cell, category in enumerate(target, 1)}
    overflow_cell = len(target) + 1
    cells = [cell_by_category.get(category, overflow_cell) for category in source]
    return np.array([0, *cells, overflow_cell])


def _map_labels(
    source: Sequence[str], target: Sequence[str], edge_map: Array | None
) -> Array | None:
    """Return `edge_map` if no label contradicts it; otherwise map the cells by their labels."""
    source_labels, target_labels = (list(filter(None, labels)) for labels in (source, target))
    target_label_set = set(target_labels)
    if edge_map is not None:
        labels_by_edges = np.array(["", *target, ""])[edge_map[1:-1]]
        if all(
            not label or label == other or not (other or label in target_label_set)
            for label, other in zip(source, labels_by_edges, strict=True)
        ):
            return edge_map
    if len(set(source_labels)) < len(source_labels) or len(target_label_set) < len(target_labels):
        return None
    if len(target_labels) == len(target):
        return _map_categories(source, target)
    # Bins without labels can be identified only if they are the same bins on both axes.
    if edge_map is None or not np.array_equal(edge_map, np.arange(len(target) + 2)):
        return None
    source_keys, target_keys = (
        [label or index for index, label in enumerate(labels)] for labels in (source, target)
    )
    return _map_categories(source_keys, target_keys)


def _snap_edges(edges: Array, reference_edges: Array) -> Array | None:
    """Replace each finite edge by the nearest reference edge; return None if one is too far."""
    is_finite = np.isfinite(edges)
    candidates = reference_edges[np.isfinite(reference_edges)]
    if is_finite.any() and not candidates.size:
        return None
    nearest = np.searchsorted((candidates[1:] + candidates[:-1]) / 2, edges[is_finite])
    distances = np.abs(edges[is_finite] - candidates[nearest])
    if np.any(distances > _compute_edge_tolerances(candidates)[nearest]):
        return None
    snapped_edges = edges.copy()
    snapped_edges[is_finite] = candidates[nearest]
    return snapped_edges


def _compute_edge_tolerances(edges: Array) -> Array:
    """Return the distance from each edge within which another edge is considered equal."""
    gaps = np.diff(edges, prepend=-np.inf, append=np.inf)
    adjacent_widths = np.minimum(gaps[1:], gaps[:-1])
    # An edge near zero that was computed from the limits has the rounding error of the limits.
    limit_rounding = np.minimum(
        EDGE_RTOL * np.abs(edges).max(initial=0), MAX_LIMIT_ROUNDING_FRACTION * adjacent_widths
    )
    return np.minimum(
        EDGE_RTOL * np.abs(edges) + limit_rounding, MAX_TOLERANCE_FRACTION * adjacent_widths
    )
