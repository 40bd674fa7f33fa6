"""Serialize a response as the C++ class RooUnfoldResponse of RooUnfold 3, for uproot to write."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import uproot
from uproot import serialization
from uproot.writing.identify import to_TAxis, to_TH1x, to_TH2x, to_TH3x, to_THashList, to_TObjString

from hepunfold.binning import Axis, Binning
from hepunfold.errors import InputError, warn
from hepunfold.inputs import Histogram
from hepunfold.linalg import to_dense
from hepunfold.response import Response
from hepunfold.typing import Array

CLASS_NAME = "RooUnfoldResponse"
BASE_CLASS_NAME = "RooUnfoldResponseT<TH1,TH2>"
MAX_AXIS_COUNT = 3  # TH3

# The version and the checksum by which ROOT identifies the layout of each class.
_SCHEMA_BY_CLASS = {
    CLASS_NAME: (1, 0x6427776E),
    BASE_CLASS_NAME: (2, 0x3CE53559),
    "TNamed": (1, 0xDFB74A3C),
}
# The pointer members in the order of serialization: the role, the name and the C++ type.
_HISTOGRAM_MEMBERS = (
    ("measured", "_mes", "TH1*"),
    ("fakes", "_fak", "TH1*"),
    ("truth", "_tru", "TH1*"),
    ("migration", "_res", "TH2*"),
)
# For each number of axes, uproot's constructor and the number of moments that it requires.
_BUILDER_BY_AXIS_COUNT = {1: (to_TH1x, 4), 2: (to_TH2x, 7), 3: (to_TH3x, 11)}


@dataclass(frozen=True, eq=False)
class RooUnfoldContents:
    """The data members of a RooUnfoldResponse.

    Attributes
    ----------
    histograms
        The ``measured``, ``fakes``, ``truth`` and ``migration`` histograms, by role.
    use_overflow
        The setting of ``UseOverflow``.
    name, title
        Those of the response. An empty name is replaced by the name of the key.
    entry_counts, names_and_titles
        Those of the histograms, by role. They default to the effective entries and the role.
    """

    histograms: Mapping[str, Histogram]
    use_overflow: bool
    name: str = ""
    title: str = "Response"
    entry_counts: Mapping[str, float] = field(default_factory=dict)
    names_and_titles: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    @classmethod
    def from_response(cls, response: Response) -> Self:
        """Convert the nominal counts of a native response to RooUnfold's order, x fastest."""
        measured, truth = response.measured_binning, response.truth_binning
        _check_binnings(measured, truth)
        if response.variations:
            warn(
                f"A {CLASS_NAME} stores only the nominal counts, not the variations "
                f"{list(response.variations)}. The default format stores both."
            )
        matrix_axes = tuple(
            side.axes[0] if len(side.axes) == 1 else Axis.from_size(side.size)
            for side in (measured, truth)
        )
        order = np.ix_(
            *(np.arange(side.size).reshape(side.shape).ravel("F") for side in (measured, truth))
        )
        counts = response.simulation
        histograms = {
            "measured": _build_histogram(measured, counts.measured, counts.measured_variances),
            "fakes": _build_histogram(measured, counts.fakes, counts.fake_variances),
            "truth": _build_histogram(truth, counts.truth, counts.truth_variances),
            "migration": _build_histogram(
                Binning(matrix_axes, truth.flow),
                to_dense(counts.counts)[order],
                to_dense(counts.count_variances)[order],
            ),
        }
        return cls(histograms, truth.flow)

    def to_model(self) -> uproot.Model:
        """Return an object that can be assigned to a key of a writable uproot directory."""
        return _ResponseModel(self)


@runtime_checkable
class RooUnfoldContentsSource(Protocol):
    """The `RooUnfoldResponse` of `hepunfold.roounfold`, which this layer cannot import."""

    def to_contents(self) -> RooUnfoldContents:
        """Return the data members of the equivalent C++ object."""
        ...


class _ResponseModel(uproot.Model):
    """The attributes that uproot needs to write an object of a class that it does not know."""

    classname = CLASS_NAME

    def __init__(self, contents: RooUnfoldContents) -> None:
        self.contents, self.fTitle = contents, contents.title
        self.histograms = [_build_root_histogram(contents, role) for role, *_ in _HISTOGRAM_MEMBERS]
        streamers = [raw for model in self.histograms for raw in model.class_rawstreamers]
        self.class_rawstreamers = tuple(dict.fromkeys(streamers + _build_streamers()))

    def to_writable(self) -> Self:
        """Return this object."""
        return self

    def serialize(self, name: str | None = None) -> bytes:
        """Return the uncompressed payload of the key `name`."""
        members = [
            _serialize_tnamed(self.contents.name or name or "", self.contents.title),
            *map(serialization.serialize_object_any, self.histograms),
            struct.pack(">i?", self.contents.use_overflow, False),  # _overflow and _density
        ]
        base = _add_header(b"".join(members), _SCHEMA_BY_CLASS[BASE_CLASS_NAME][0])
        return _add_header(base, _SCHEMA_BY_CLASS[CLASS_NAME][0])


def convert_to_roounfold(response: object) -> RooUnfoldContents:
    """Return the contents of a native response or of a `hepunfold.roounfold` one."""
    if isinstance(response, Response):
        return RooUnfoldContents.from_response(response)
    if isinstance(response, RooUnfoldContentsSource):
        return response.to_contents()
    raise InputError(
        f'format="roounfold" stores a Response, not a {type(response).__name__}. Omit format.'
    )


def count_effective_entries(histogram: Histogram) -> float:
    """Return ``sumw^2 / sumw2`` over all cells, or ``|sumw|`` if there are no variances."""
    total, variance = float(histogram.sumw.sum()), float(histogram.variances.sum())
    return total**2 / variance if variance > 0 else abs(total)


def get_default_name_and_title(role: str) -> tuple[str, str]:
    """Return the name and the title that RooUnfold gives to a histogram that it creates."""
    name = "response" if role == "migration" else role
    return name, name.capitalize()


def check_class_layout(root_file: uproot.ReadOnlyFile, file_name: str) -> None:
    """Raise an `InputError` if the file describes RooUnfold 2's class, which has our version."""
    if CLASS_NAME in root_file.streamers and BASE_CLASS_NAME not in root_file.streamers:
        raise InputError(
            f"{file_name!r} has a {CLASS_NAME} of RooUnfold 1 or 2, and one file cannot also have "
            "the class of RooUnfold 3. Write to another file."
        )


def _check_binnings(measured: Binning, truth: Binning) -> None:
    for side, binning in (("measured", measured), ("truth", truth)):
        if not binning.is_grid:
            raise InputError(
                f"A {CLASS_NAME} needs a plain grid, but the {side} side has masked, merged or "
                f"sliced bins ({binning}). Use the default format."
            )
    is_one_dimensional = len(measured.axes) == len(truth.axes) == 1
    if measured.flow != truth.flow or (truth.flow and not is_one_dimensional):
        raise InputError(
            f"A {CLASS_NAME} uses flow bins only on both sides of a one-dimensional response, but "
            f"the measured side has {len(measured.axes)} axes with flow={measured.flow} and the "
            f"truth side {len(truth.axes)} with flow={truth.flow}. Use flow=False."
        )


def _build_histogram(binning: Binning, values: Array, variances: Array) -> Histogram:
    sumw, sumw2 = (np.append(array, 0.0)[binning.lookup] for array in (values, variances))
    return Histogram(binning.axes, sumw, sumw2, "")


def _build_root_histogram(contents: RooUnfoldContents, role: str) -> Any:
    histogram = contents.histograms[role]
    if len(histogram.axes) > MAX_AXIS_COUNT:
        raise InputError(
            f"A {CLASS_NAME} has at most {MAX_AXIS_COUNT} axes on a side, but the {role} side has "
            f"{len(histogram.axes)}. Use the default format of hu.save."
        )
    name, title = contents.names_and_titles.get(role, get_default_name_and_title(role))
    # RooUnfold ignores fakes that have no entries, even if their contents were set.
    entry_count = contents.entry_counts.get(role) or count_effective_entries(histogram)
    build, moment_count = _BUILDER_BY_AXIS_COUNT[len(histogram.axes)]
    # ROOT stores big-endian cells with x varying fastest, and recomputes moments that are 0.
    sumw, sumw2 = (
        cells.ravel("F").astype(">f8") for cells in (histogram.sumw, histogram.variances)
    )
    axes = map(_build_root_axis, histogram.axes, "xyz", strict=False)
    return build(name, title, sumw, entry_count, *[0.0] * moment_count, sumw2, *axes)


def _build_root_axis(axis: Axis, letter: str) -> object:
    edges = axis.edges.astype(">f8") if axis.kind == "variable" else None
    labels = _build_bin_labels(axis.bin_names) if axis.bin_names else None
    low, high = axis.edges[[0, -1]]
    return to_TAxis(f"{letter}axis", axis.label, len(axis), low, high, edges, fLabels=labels)


def _build_bin_labels(bin_names: tuple[str, ...]) -> object:
    """Return a THashList of the labels that are not empty. A label's unique ID is its bin."""
    labels = []
    for bin_number, bin_name in enumerate(bin_names, start=1):
        if bin_name:
            labels.append(to_TObjString(bin_name))
            labels[-1].bases[0].members["@fUniqueID"] = bin_number
    return to_THashList(labels)


def _build_streamers() -> list[tuple[None, bytes, str, int]]:
    """Return the TStreamerInfo of both classes, which readers without RooUnfold need."""
    # The numbers are ROOT's code for the type, and the size in memory.
    base_class_elements = [
        _serialize_base_element("TNamed", 67),
        *(
            _serialize_member_element("TStreamerObjectPointer", name, type_name, 64, 8)
            for _, name, type_name in _HISTOGRAM_MEMBERS
        ),
        _serialize_member_element("TStreamerBasicType", "_overflow", "int", 3, 4),
        _serialize_member_element("TStreamerBasicType", "_density", "bool", 18, 1),
    ]
    return [
        _build_streamer(BASE_CLASS_NAME, base_class_elements),
        _build_streamer(CLASS_NAME, [_serialize_base_element(BASE_CLASS_NAME, 0)]),
    ]


def _build_streamer(class_name: str, elements: list[bytes]) -> tuple[None, bytes, str, int]:
    version, checksum = _SCHEMA_BY_CLASS[class_name]
    array_header = _serialize_tobject() + struct.pack(">Bii", 0, len(elements), 0)
    array = _serialize_pointer("TObjArray", 3, array_header + b"".join(elements))
    body = _serialize_tnamed(class_name, "") + struct.pack(">Ii", checksum, version) + array
    # The last byte is the empty option of this entry in the file's TList.
    return None, _serialize_pointer("TStreamerInfo", 9, body) + b"\0", class_name, version


def _serialize_base_element(class_name: str, type_code: int) -> bytes:
    version, checksum = _SCHEMA_BY_CLASS[class_name]
    element = _serialize_element(class_name, "BASE", type_code, 0, checksum)
    return _serialize_pointer("TStreamerBase", 3, element + struct.pack(">i", version))


def _serialize_member_element(
    element_class: str, name: str, type_name: str, type_code: int, size: int
) -> bytes:
    return _serialize_pointer(
        element_class, 2, _serialize_element(name, type_name, type_code, size)
    )


def _serialize_element(
    name: str, type_name: str, type_code: int, size: int, checksum: int = 0
) -> bytes:
    """Return a TStreamerElement. That of a base class has its checksum in ``fMaxIndex[1]``."""
    fields = struct.pack(">4i5I", type_code, size, 0, 0, 0, checksum, 0, 0, 0)
    return _add_header(_serialize_tnamed(name, "") + fields + serialization.string(type_name), 4)


def _serialize_pointer(class_name: str, version: int, body: bytes) -> bytes:
    """Return an object with the class tag that precedes the target of a pointer."""
    tag = struct.pack(">I", uproot.const.kNewClassTag) + class_name.encode() + b"\0"
    tagged = tag + _add_header(body, version)
    return struct.pack(">I", len(tagged) | uproot.const.kByteCountMask) + tagged


def _serialize_tnamed(name: str, title: str) -> bytes:
    strings = serialization.string(name) + serialization.string(title)
    return _add_header(_serialize_tobject() + strings, _SCHEMA_BY_CLASS["TNamed"][0])


def _serialize_tobject() -> bytes:
    return struct.pack(">hII", 1, 0, uproot.const.kIsOnHeap | uproot.const.kNotDeleted)


def _add_header(body: bytes, version: int) -> bytes:
    return serialization.numbytes_version(len(body), version) + body
