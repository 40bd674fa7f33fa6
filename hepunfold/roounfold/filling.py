"""Filling of a response by single entries, which are buffered and then binned as arrays."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hepunfold.binning import Axis
from hepunfold.errors import InputError
from hepunfold.inputs import Histogram, read_histogram
from hepunfold.outputs.roounfold_response import get_default_name_and_title
from hepunfold.roounfold.cell_indexer import CellIndexer
from hepunfold.roounfold.converters import HistogramOutput, create_converter
from hepunfold.roounfold.histograms import ResponseHistograms
from hepunfold.typing import Array

BUFFER_SIZE = 8_000  # entries: amortizes NumPy's call overhead, and fits in the CPU cache

# For each filling method, the sides whose coordinates it takes and the histograms that it fills.
SIDES_BY_METHOD = {"Fill": ("measured", "truth"), "Miss": ("truth",), "Fake": ("measured",)}
HISTOGRAMS_BY_METHOD = {
    "Fill": ("measured", "truth", "migration"),
    "Miss": ("truth",),
    "Fake": ("measured", "fakes"),
}
KEYWORD_SUFFIX_BY_SIDE = {"measured": "r", "truth": "t"}


class FillBuffer:
    """The pending entries of one method: `Fill`, `Miss` or `Fake`.

    An entry is the measured coordinates, the truth coordinates and the weight.
    """

    def __init__(self, method: str, axes_by_side: Mapping[str, Sequence[Axis]]) -> None:
        self.method = method
        self.slice_by_side: dict[str, slice] = {}
        self._coordinate_names: list[str] = []
        for side in SIDES_BY_METHOD[method]:
            start, axis_count = len(self._coordinate_names), len(axes_by_side[side])
            self.slice_by_side[side] = slice(start, start + axis_count)
            self._coordinate_names += [
                ("xyz"[index] if index < 3 else f"x{index}") + KEYWORD_SUFFIX_BY_SIDE[side]
                for index in range(axis_count)
            ]
        self._entry_length = len(self._coordinate_names) + 1
        self._values = array("d")
        self.entry_count = 0

    def append(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Store the arguments of one call. If they are invalid, the buffer is unchanged."""
        entry = list(arguments)
        if len(entry) == self._entry_length - 1:
            entry.append(keywords.pop("w", 1.0))
        if keywords or len(entry) != self._entry_length:
            entry = self._bind_arguments(arguments, keywords)
        try:
            self._values.fromlist(entry)
        except TypeError:
            self._values.fromlist([_convert_to_float(value) for value in entry])
        self.entry_count += 1

    def _bind_arguments(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        """Return the entry of a call with keywords such as ``xr``, ``yt`` and ``w``."""
        names = [*self._coordinate_names, "w"]
        keyword_names = names[len(arguments) :]
        values_by_name = {"w": 1.0} | keywords
        if len(arguments) > len(names):
            cause = f"takes at most {len(names)} arguments, but {len(arguments)} were given"
        elif unexpected_names := [name for name in keywords if name not in keyword_names]:
            cause = f"got the unknown or repeated arguments {unexpected_names}"
        elif missing_names := [name for name in keyword_names if name not in values_by_name]:
            cause = f"is missing the arguments {', '.join(map(repr, missing_names))}"
        else:
            return [*arguments, *(values_by_name[name] for name in keyword_names)]
        raise TypeError(f"{self.method}({', '.join(names)}=1) {cause}.")

    def get_last_entry(self) -> list[float]:
        """Return the entry that was appended last."""
        return self._values[-self._entry_length :].tolist()

    def to_columns(self) -> list[Array]:
        """Return an array for each coordinate, followed by the weights."""
        return list(np.array(self._values).reshape(-1, self._entry_length).T)

    def clear(self) -> None:
        """Remove all entries."""
        del self._values[:]
        self.entry_count = 0


class ResponseFiller:
    """The mutable state of a response: its histograms, pending entries and shared histograms.

    RooUnfold's getters return pointers. A shared histogram emulates one: it receives each later
    entry at once, and any change that the user makes to it applies to the response.
    """

    def __init__(self, histograms: ResponseHistograms, use_pyroot: bool) -> None:
        self.use_pyroot = use_pyroot
        self.measured_axes, self.truth_axes = histograms.measured.axes, histograms.truth.axes
        axes_by_side = {"measured": self.measured_axes, "truth": self.truth_axes}
        self._indexers = {
            side: CellIndexer(axes, use_pyroot) for side, axes in axes_by_side.items()
        }
        self._buffers = {method: FillBuffer(method, axes_by_side) for method in SIDES_BY_METHOD}
        # Copies of the response refer to `_histograms`, so only `_increments` changes in place.
        self._histograms = histograms
        self._increments: ResponseHistograms | None = None
        self._shared_histograms: dict[str, Any] = {}

    def fill(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Add the entry of one call of `method`."""
        buffer = self._buffers[method]
        buffer.append(arguments, keywords)
        if self._shared_histograms:
            self._fill_shared_histograms(buffer)
        if buffer.entry_count >= BUFFER_SIZE:
            self._flush_buffer(buffer)

    def add_histograms(self, other: ResponseHistograms) -> None:
        """Add the entries of another response."""
        self._histograms = total = self.collect_histograms() + other
        converter = create_converter(self.use_pyroot)
        for key, histogram in self._shared_histograms.items():
            converter.overwrite_histogram(histogram, total.to_dict()[key], total.entry_counts[key])

    def collect_histograms(self) -> ResponseHistograms:
        """Return the histograms with all pending entries and all changes to shared histograms."""
        for buffer in self._buffers.values():
            if buffer.entry_count:
                self._flush_buffer(buffer)
        if self._increments:
            self._histograms += self._increments
            self._increments = None
        if self._shared_histograms:
            replacements: dict[str, Any] = {
                key: self._read_shared_histogram(key) for key in self._shared_histograms
            }
            self._histograms = replace(self._histograms, **replacements)
        return self._histograms

    def share_histogram(self, key: str) -> HistogramOutput:
        """Return the shared histogram for the attribute `key` of `ResponseHistograms`."""
        if key not in self._shared_histograms:
            histograms = self.collect_histograms()
            name, title = histograms.names_and_titles.get(key, get_default_name_and_title(key))
            source = histograms.to_dict()[key]
            if not self.use_pyroot:  # with labels, a `hist` axis could not be filled by coordinate
                axes = tuple(replace(axis, bin_labels=()) for axis in source.axes)
                source = replace(source, axes=axes)
            self._shared_histograms[key] = create_converter(self.use_pyroot).to_histogram(
                source, name, title, histograms.entry_counts[key]
            )
        return self._shared_histograms[key]

    def _read_shared_histogram(self, key: str) -> Histogram:
        histogram = read_histogram(self._shared_histograms[key], key)
        if self.use_pyroot:
            return histogram
        return replace(histogram, axes=self._histograms.to_dict()[key].axes)

    def _flush_buffer(self, buffer: FillBuffer) -> None:
        *columns, weights = buffer.to_columns()
        if not np.isfinite(weights).all():
            raise InputError(
                f"{buffer.method} was called with the weight {weights[~np.isfinite(weights)][0]}. "
                "A weight must not be NaN or infinite."
            )
        if self._increments is None:
            self._increments = ResponseHistograms.from_axes(self.measured_axes, self.truth_axes)
        cells_by_side = {
            side: self._indexers[side].find_cells(columns[side_slice])
            for side, side_slice in buffer.slice_by_side.items()
        }
        for key in HISTOGRAMS_BY_METHOD[buffer.method]:
            histogram = self._increments.to_dict()[key]
            if key == "migration":
                matrix_bins = [
                    self._indexers[side].get_matrix_bins(cells)
                    for side, cells in cells_by_side.items()
                ]
                cells = np.ravel_multi_index(matrix_bins, histogram.sumw.shape)
            else:
                cells = cells_by_side["truth" if key == "truth" else "measured"]
            assert histogram.sumw2 is not None
            np.add.at(histogram.sumw.reshape(-1), cells, weights)
            np.add.at(histogram.sumw2.reshape(-1), cells, weights**2)
            self._increments.entry_counts[key] += buffer.entry_count
        buffer.clear()

    def _fill_shared_histograms(self, buffer: FillBuffer) -> None:
        entry = buffer.get_last_entry()
        for key in HISTOGRAMS_BY_METHOD[buffer.method]:
            if key not in self._shared_histograms:
                continue
            if key == "migration":
                point = [
                    self._indexers[side].find_matrix_coordinate(entry[side_slice])
                    for side, side_slice in buffer.slice_by_side.items()
                ]
            else:
                point = entry[buffer.slice_by_side["truth" if key == "truth" else "measured"]]
            if self.use_pyroot:
                self._shared_histograms[key].Fill(*point, entry[-1])
            else:
                _fill_hist(self._shared_histograms[key], point, entry[-1])


def _fill_hist(histogram: Any, point: Sequence[float], weight: float) -> None:
    """Fill a `hist.Hist`, whose integer and category axes reject floating-point coordinates."""
    coordinates = [
        _convert_to_discrete(axis, coordinate) if axis.traits.discrete else coordinate
        for axis, coordinate in zip(histogram.axes, point, strict=True)
    ]
    histogram.fill(*coordinates, weight=weight)


def _convert_to_discrete(axis: Any, coordinate: float) -> int | str:
    """Return the value of the bin at `coordinate`, which is a bin index on a category axis."""
    low = int(axis.edges[0])
    position = coordinate - low
    index = math.floor(max(position, -1)) if position < len(axis) else len(axis)  # NaN overflows
    if axis.traits.ordered:
        return low + index
    # The second value sorts after every category, so it goes to the overflow.
    return axis[index] if 0 <= index < len(axis) else max(axis) + type(axis[0])(1)


def _convert_to_float(value: object) -> float:
    """Return the number in a one-element buffer, such as the ctypes variable of a tree branch."""
    try:
        return float(np.asarray(value).item() + 0)  # the addition rejects strings
    except TypeError, ValueError:
        raise InputError(
            "Fill, Miss and Fake take one number for each coordinate, but got a value of type "
            f"{type(value).__name__}. For arrays, use hu.Response.empty(...).fill(...)."
        ) from None
