"""``hepunfold inspect``: list the keys of a ROOT file, and infer the role of each."""

import math
from dataclasses import dataclass

import uproot

from hepunfold.binning import Axis
from hepunfold.binning.cells import strip_flow_cells
from hepunfold.cli.roles import has_response_name, infer_role, is_covariance, is_data_file
from hepunfold.errors import InputError
from hepunfold.inputs import read_histogram
from hepunfold.inputs.converters import read_filled_cells
from hepunfold.inputs.root_containers import list_class_names, read_object
from hepunfold.inputs.root_files import cache_open_files, list_keys, open_root_file, split_path
from hepunfold.inputs.roounfold_response import is_roounfold_response, read_roounfold_histograms
from hepunfold.inputs.sparse import AnyHistogram, SparseHistogram
from hepunfold.outputs.store import (
    HEADER_KEY,
    is_directory_class,
    list_object_keys,
    list_saved_prefixes,
    read_header,
)
from hepunfold.progress import track_progress
from hepunfold.table import Table
from hepunfold.typing import Array

ROLE_BY_SAVED_KIND = {"Result": "unfolded", "Spectrum": "data"}
ROLE_BY_CLASS_PREFIX = {
    "TTree": "events",
    "ROOT::RNTuple": "events",
    "TUnfoldBinning": "binning",
    "TMatrix": "covariance",
}
PLAIN_HISTOGRAM_PREFIXES = "TH1", "TH2", "TH3", "THn"
HISTOGRAM_CLASS_PREFIXES = *PLAIN_HISTOGRAM_PREFIXES, "TEfficiency", "RooUnfoldResponse"
MAX_COVARIANCE_CELLS = 2000**2  # a larger matrix is not made dense to test for a covariance


@dataclass
class FileEntry:
    """A key of a ROOT file, or a saved object, whose `class_name` is ``"saved <kind>"``."""

    file: str
    key: str
    class_name: str
    role: str = ""
    axes: tuple[Axis, ...] = ()
    total: float | None = None
    spectrum_variances: Array | None = None  # to recognize its covariance

    @property
    def path(self) -> str:
        """The argument that refers to this entry on the command line."""
        return f"{self.file}:{self.key}" if self.key else self.file

    @property
    def is_saved_object(self) -> bool:
        """True if `hepunfold.load` reads this entry."""
        return self.class_name.startswith("saved")

    @property
    def is_histogram(self) -> bool:
        """True for a plain ROOT histogram, such as a TH2D or a THnSparse."""
        return self.class_name.startswith(PLAIN_HISTOGRAM_PREFIXES)


@cache_open_files()
def list_entries(path: str) -> list[FileEntry]:
    """Return the saved objects and the other keys under ``file.root`` or ``file.root:dir``."""
    file, directory = split_path(path)
    base_prefix = f"{directory.strip('/')}/".lstrip("/")
    keys = [key for key in list_keys(file) if f"{key}/".startswith(base_prefix)]
    if not keys:
        raise InputError(f"There are no keys in {path!r}. Check the path.")
    entries = []
    saved_object_keys = set()
    with open_root_file(file) as root_file:
        for prefix in list_saved_prefixes(root_file):
            header = read_header(root_file, prefix)
            if header and prefix + HEADER_KEY in keys:
                kind = header["kind"]
                role = ROLE_BY_SAVED_KIND.get(kind, kind.lower())
                entries.append(FileEntry(file, prefix.removesuffix("/"), f"saved {kind}", role))
                saved_object_keys.update(list_object_keys(header, prefix))
        class_by_key = list_class_names(root_file)
        for key in track_progress(keys, "Reading objects"):
            if key not in saved_object_keys and not is_directory_class(class_by_key[key]):
                entries.append(_read_entry(root_file, file, key, class_by_key[key]))
    _mark_covariances(entries)
    return entries


def _read_entry(
    root_file: uproot.ReadOnlyDirectory, file: str, key: str, class_name: str
) -> FileEntry:
    if not class_name.startswith(HISTOGRAM_CLASS_PREFIXES):
        roles = (
            role for prefix, role in ROLE_BY_CLASS_PREFIX.items() if class_name.startswith(prefix)
        )
        return FileEntry(file, key, class_name, next(roles, ""))
    histogram: AnyHistogram
    try:
        root_object = read_object(root_file, key)
        if is_roounfold_response(root_object):
            histogram = read_roounfold_histograms(root_object)["migration"]
        else:
            histogram = read_filled_cells(root_object, "key")
    except Exception:  # one unreadable object must not abort the listing
        return FileEntry(file, key, class_name, "unusable")
    if is_roounfold_response(root_object):
        role = "response" if histogram.sumw.any() else "empty"
    else:
        role = "efficiency" if class_name == "TEfficiency" else infer_role(key, histogram)
    if role == "measured" and is_data_file(file):
        role = "data"
    if isinstance(histogram, SparseHistogram):
        total = float(histogram.strip_flow_cells().sumw.sum())
        return FileEntry(file, key, class_name, role, histogram.axes, total)
    total = float(strip_flow_cells(histogram.sumw).sum())
    variances = None if role == "response" else strip_flow_cells(histogram.variances)
    return FileEntry(file, key, class_name, role, histogram.axes, total, variances)


def _mark_covariances(entries: list[FileEntry]) -> None:
    """Change the role of each presumed response whose contents are those of a covariance."""
    variances = [entry.spectrum_variances for entry in entries]
    spectrum_variances = [item for item in variances if item is not None]
    for entry in entries:
        if entry.role == "response" and entry.is_histogram and not has_response_name(entry.key):
            if math.prod(map(len, entry.axes)) > MAX_COVARIANCE_CELLS:
                continue
            matrix = strip_flow_cells(read_histogram(entry.path, "key").sumw)
            if is_covariance(matrix, spectrum_variances):
                entry.role = "covariance"


def format_entries(entries: list[FileEntry]) -> str:
    """Format `entries` as a plain-text table."""
    files = list(dict.fromkeys(entry.file for entry in entries))
    columns = {
        "key": [entry.path if len(files) > 1 else entry.key or "(top)" for entry in entries],
        "class": [entry.class_name for entry in entries],
        "bins": [" x ".join(str(len(axis)) for axis in entry.axes) for entry in entries],
        "sum": ["" if entry.total is None else f"{entry.total:.6g}" for entry in entries],
        "likely role": [entry.role for entry in entries],
    }
    return Table(", ".join(files), columns).text(max_rows=None)
