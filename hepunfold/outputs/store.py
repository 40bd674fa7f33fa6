"""Save objects to ROOT files and load them, in the format of docs/file-format.md.

A *path* is ``"file.root"`` or ``"file.root:dir"``. A *prefix* is what precedes the key names of a
directory within the file: ``""`` at the top level, otherwise ``"dir/"``.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal, cast

import numpy as np
import uproot

from hepunfold.errors import InputError, check_choice
from hepunfold.inputs.array_files import is_array_path
from hepunfold.inputs.root_files import is_json_path, list_keys, open_root_file, split_path
from hepunfold.memory import check_memory
from hepunfold.outputs.atomic_write import atomic_write
from hepunfold.outputs.metadata import get_library_versions
from hepunfold.outputs.migrations import FORMAT_VERSION, migrate_record
from hepunfold.outputs.redaction import redact_paths
from hepunfold.outputs.root_histograms import build_byte_histogram, build_preview_histograms
from hepunfold.outputs.roounfold_response import (
    RooUnfoldContentsSource,
    check_class_layout,
    convert_to_roounfold,
)
from hepunfold.outputs.serialization import deserialize_record, serialize_record
from hepunfold.progress import report_progress
from hepunfold.typing import FilePath, Record

if TYPE_CHECKING:
    from hepunfold import ratios
    from hepunfold.events import Spectrum
    from hepunfold.parameter_fit import ParameterFit
    from hepunfold.response import Response
    from hepunfold.result import Result
    from hepunfold.unfolder import Unfolder

HEADER_KEY = "hepunfold"
MAX_ARRAY_BYTES = 16 * 2**30  # bounds the memory that loading a file can allocate
CHUNK_BYTES = 2**26  # ROOT limits one object to 1 GB

# The module of each class that can be saved. `load` instantiates no other class.
KINDS = {
    "MixtureRatio": "hepunfold.ratios",
    "OmniFold": "hepunfold.ratios",
    "ParameterFit": "hepunfold.parameter_fit",
    "ParameterizedRatio": "hepunfold.ratios",
    "Ratio": "hepunfold.ratios",
    "Response": "hepunfold.response",
    "Result": "hepunfold.result",
    "Reweighter": "hepunfold.ratios",
    "Spectrum": "hepunfold.events",
    "Unfolded": "hepunfold.ratios",
    "Unfolder": "hepunfold.unfolder",
}

type Savable = (
    ParameterFit
    | Response
    | Result
    | Spectrum
    | Unfolder
    | ratios.MixtureRatio
    | ratios.OmniFold
    | ratios.ParameterizedRatio
    | ratios.Ratio
    | ratios.Reweighter
    | ratios.Unfolded
)


def save(
    obj: Savable | RooUnfoldContentsSource,
    path: FilePath,
    *,
    format: Literal["hepunfold", "roounfold"] = "hepunfold",
    provenance: Mapping[str, object] | None = None,
) -> None:
    """Write a response, a spectrum, a result or a trained model to a ROOT file.

    An object of the same class that was saved at `path` is replaced. All other keys of the file
    are preserved, and a failed write leaves the file unchanged.

    Parameters
    ----------
    obj
        The object to save. A result is also written as the histograms ``unfolded`` and
        ``covariance``.
    path
        ``"file.root"``, or ``"file.root:dir"`` to store several objects in one file.
    format
        ``"roounfold"`` writes a response as a C++ RooUnfoldResponse. `path` is then
        ``"file.root:key"``, and the key defaults to ``response``.
    provenance
        Metadata to record in the header with the library versions, such as settings and input
        checksums: strings and numbers, in lists and dicts. Absolute paths are reduced to file
        names, and URLs lose their credentials.

    Raises
    ------
    InputError
        If `obj` cannot be saved, another key would be overwritten, or the write fails.
    """
    check_choice("format", format, ["hepunfold", "roounfold"])
    if format == "hepunfold":
        save_objects({os.fspath(path): cast(Savable, obj)}, provenance)
    elif provenance:
        raise InputError("A RooUnfoldResponse cannot store provenance. Omit it, or omit format.")
    else:
        _save_roounfold_response(obj, path)


@report_progress("Saving")
def save_objects(
    object_by_path: Mapping[str, Savable],
    provenance: Mapping[str, object] | None = None,
    chunk_bytes: int = CHUNK_BYTES,
    *,
    provenance_by_path: Mapping[str, Record] | None = None,
    is_obsolete: Callable[[Record], bool] | None = None,
) -> None:
    """Save objects to different directories of one file, in a single atomic write.

    `provenance_by_path` extends the provenance of each object. The earlier objects for whose
    header `is_obsolete` returns True are deleted.
    """
    (file,) = {_split_file_and_prefix(path)[0] for path in object_by_path}
    new_entries: dict[str, object] = {}
    replaced_keys = []
    with atomic_write(file) as temporary_path:
        for path, obj in object_by_path.items():
            kind = _get_kind(obj)
            object_provenance = {**(provenance or {}), **(provenance_by_path or {}).get(path, {})}
            entries = _build_entries(obj, kind, object_provenance, chunk_bytes)
            replaced_keys += find_replaced_keys(path, kind, entries)
            prefix = _split_file_and_prefix(path)[1]
            new_entries |= {prefix + name: entry for name, entry in entries.items()}
        if is_obsolete:
            replaced_keys = [*dict.fromkeys(replaced_keys + find_obsolete_keys(file, is_obsolete))]
        if _is_nonempty_file(file) and set(list_keys(file)) - set(replaced_keys):
            shutil.copyfile(file, temporary_path)
            _write_entries(temporary_path, new_entries, replaced_keys)
        else:
            _write_entries(temporary_path, new_entries)


@report_progress("Loading")
def load(path: FilePath) -> Savable:
    """Read an object that `save` wrote. No code from the file is executed.

    Parameters
    ----------
    path
        ``"file.root"`` or ``"file.root:dir"``.

    Raises
    ------
    InputError
        If there is no saved object at `path`, or it is damaged or has a newer format version.
    """
    file, prefix = _split_file_and_prefix(path)
    with open_root_file(file) as root_file:
        header = read_header(root_file, prefix)
        if header is None:
            paths = [f"{file}:{prefix}".rstrip(":/") for prefix in list_saved_prefixes(root_file)]
            raise InputError(
                f"There is no saved hepunfold object in {os.fspath(path)!r}. "
                + (f"Load one of {paths}." if paths else "`hepunfold inspect` lists its keys.")
            )
        chunk_keys = [root_file.key(prefix + name) for name in header["chunks"]]
        byte_count = sum(key.fObjlen for key in chunk_keys)
        _check_array_bytes(byte_count, repr(file))
        check_memory(byte_count, f"Loading {file!r}", "Load it on a machine with more memory.")
        buffer = bytearray()
        for key in chunk_keys:
            buffer.extend(np.asarray(key.get().values(flow=True)).data)
    kind = header["kind"]
    try:
        record = migrate_record(deserialize_record(header, buffer), kind, header["format"])
        return resolve_name(f"{KINDS[kind]}:{kind}").from_record(record)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"The {kind} in {file!r} is damaged ({error}). Copy or write it again."
        ) from error


def is_saved_object(path: str) -> bool:
    """Return True if `path` is a directory that `load` can read, and not the key of a histogram."""
    file, key = split_path(path)
    if is_json_path(file) or is_array_path(file):
        return False
    key = key.strip("/")
    with open_root_file(file, cache=True) as root_file:
        if key and key in root_file and not is_directory_class(root_file.key(key).fClassName):
            return False
        return f"{key}/{HEADER_KEY}" in root_file


def is_directory_class(class_name: str) -> bool:
    """Return True for TDirectory and TDirectoryFile."""
    return class_name.startswith("TDirectory")


def list_saved_prefixes(root_file: uproot.ReadOnlyDirectory) -> list[str]:
    """Return the prefix of each directory that contains a saved object."""
    keys = root_file.keys(cycle=False, filter_classname="TObjString")
    return [key.removesuffix(HEADER_KEY) for key in keys if key.rpartition("/")[2] == HEADER_KEY]


def read_header(root_file: uproot.ReadOnlyDirectory, prefix: str) -> Record | None:
    """Return the header of the object that is saved under `prefix`, or None if there is none."""
    if prefix not in list_saved_prefixes(root_file):
        return None
    header = json.loads(root_file[prefix + HEADER_KEY])
    if header["format"] > FORMAT_VERSION or header["kind"] not in KINDS:
        raise InputError(
            f"{root_file.file.file_path!r} was written by a newer hepunfold, in format "
            f"{header['format']}; this version reads up to format {FORMAT_VERSION}. "
            "Upgrade hepunfold."
        )
    return header


def list_object_keys(header: Record, prefix: str) -> list[str]:
    """Return the keys that belong to the object saved under `prefix`."""
    return [prefix + name for name in (HEADER_KEY, *header["histograms"], *header["chunks"])]


def join_root_path(path: str, subdirectory: str) -> str:
    """Return the path of `subdirectory` within `path`, or `path` if `subdirectory` is empty."""
    file, prefix = _split_file_and_prefix(path)
    joined_path = f"{file}:{prefix}{subdirectory}" if subdirectory else path
    if split_path(joined_path)[0] != file:
        raise InputError(f"{file!r} will contain several objects, so its name must end in .root.")
    return joined_path


def find_replaced_keys(path: FilePath, kind: str, key_names: Iterable[str]) -> list[str]:
    """Return the keys of the earlier object that saving a `kind` at `path` would replace.

    Raises an `InputError` if that object has another kind, or if writing `key_names` would
    overwrite a key that does not belong to it.
    """
    file, prefix = _split_file_and_prefix(path)
    if not _is_nonempty_file(file):
        return []
    try:
        with open_root_file(file) as root_file:
            header = read_header(root_file, prefix)
            class_by_key = root_file.classnames(cycle=False)
    except InputError as error:
        raise InputError(f"Remove {file!r} first, or write to another file. {error}") from error
    remedy = f"Write to another file, or to a new directory: {file + ':name'!r}."
    if header and header["kind"] != kind:
        raise InputError(f"{os.fspath(path)!r} contains a saved {header['kind']}. {remedy}")

    object_keys = list_object_keys(header, prefix) if header else []
    other_keys = {key: name for key, name in class_by_key.items() if key not in object_keys}
    _check_no_conflicting_keys(file, [prefix + name for name in key_names], other_keys, remedy)
    return [key for key in object_keys if key in class_by_key]


def find_obsolete_keys(file: str, is_obsolete: Callable[[Record], bool]) -> list[str]:
    """Return the keys of the objects whose header is obsolete, then the directories left empty."""
    if not _is_nonempty_file(file):
        return []
    obsolete_keys, directories = [], []
    with open_root_file(file) as root_file:
        keys = set(root_file.keys(cycle=False))
        for prefix in list_saved_prefixes(root_file):
            if (header := read_header(root_file, prefix)) and is_obsolete(header):
                obsolete_keys += [key for key in list_object_keys(header, prefix) if key in keys]
                directories += [prefix] if prefix else []
    for prefix in sorted(directories, reverse=True):  # subdirectories first
        if not any(key.startswith(prefix) for key in keys.difference(obsolete_keys)):
            obsolete_keys.append(prefix.removesuffix("/"))
    return obsolete_keys


def _save_roounfold_response(obj: object, path: FilePath) -> None:
    model = convert_to_roounfold(obj).to_model()
    file, prefix = _split_file_and_prefix(path)
    key = prefix.removesuffix("/") or "response"
    with atomic_write(file) as temporary_path:
        replaced_keys = []
        if _is_nonempty_file(file):
            with open_root_file(file) as root_file:
                check_class_layout(root_file.file, file)
                class_by_key = root_file.classnames(cycle=False)
            if class_by_key.get(key) == model.classname:
                replaced_keys = [key]
                del class_by_key[key]
            remedy = f"Write to another file, or to another key: {file + ':name'!r}."
            _check_no_conflicting_keys(file, [key], class_by_key, remedy)
            shutil.copyfile(file, temporary_path)
        _write_entries(temporary_path, {key: model}, replaced_keys)


def _check_no_conflicting_keys(
    file: str, new_keys: Iterable[str], class_by_key: Mapping[str, str], remedy: str
) -> None:
    """Raise an `InputError` if a key has the name of a new key, or of a directory to create."""
    for new_key in new_keys:
        for key, class_name in class_by_key.items():
            is_parent = new_key.startswith(key + "/")
            if key == new_key or (is_parent and not is_directory_class(class_name)):
                raise InputError(f"{file!r} has a key {key!r} that would be overwritten. {remedy}")


def _get_kind(obj: object) -> str:
    """Return the name of the nearest base class of `obj` that is listed in `KINDS`."""
    for base_class in type(obj).__mro__:
        if base_class.__name__ in KINDS:
            return base_class.__name__
    raise InputError(f"A {type(obj).__name__} cannot be saved. Valid: {', '.join(KINDS)}.")


def _build_entries(
    obj: Savable, kind: str, provenance: Mapping[str, object] | None, chunk_bytes: int
) -> dict[str, object]:
    """Return the ROOT objects that store `obj`, by key name: previews, chunks and the header."""
    record_fields, buffer = serialize_record(obj.to_record())
    _check_array_bytes(len(buffer), f"This {kind}")
    chunks = {
        f"{HEADER_KEY}_bytes_{index}": build_byte_histogram(
            memoryview(buffer)[offset : offset + chunk_bytes]
        )
        for index, offset in enumerate(range(0, len(buffer), chunk_bytes))
    }
    previews = build_preview_histograms(obj)
    provenance_fields, _ = serialize_record(
        {"versions": get_library_versions(), **redact_paths(provenance or {})}
    )
    header = {
        "format": FORMAT_VERSION,
        "kind": kind,
        "provenance": provenance_fields["record"],
        "histograms": list(previews),
        "chunks": list(chunks),
        **record_fields,
    }
    return {**previews, **chunks, HEADER_KEY: json.dumps(header)}


def _write_entries(
    file: Path, entries: Mapping[str, object], replaced_keys: Iterable[str] = ()
) -> None:
    """Delete `replaced_keys` from `file` and add `entries`. A missing file is created."""
    open_writable, mode = (uproot.update, "r+b") if file.exists() else (uproot.recreate, "w+b")
    # uproot gets a stream, as it would let fsspec interpret the colons in a file name.
    with (
        file.open(mode) as stream,
        open_writable(stream) as root_file,
        np.errstate(invalid="ignore"),  # uproot sums the NaN of unconstrained bins
    ):
        for key in replaced_keys:
            directory, _, name = key.rpartition("/")  # uproot cannot delete by a nested key
            del (root_file[directory] if directory else root_file)[name]
        original_compression = root_file.compression
        root_file.compression = uproot.ZSTD(1)
        for key, entry in entries.items():
            root_file[key] = entry
        root_file.compression = original_compression


def _split_file_and_prefix(path: FilePath) -> tuple[str, str]:
    file, key = split_path(path)
    if {":", ";"} & set(key):
        raise InputError(f"A directory in a ROOT file cannot have : or ; in its name: {key!r}.")
    return file, "".join(f"{name}/" for name in key.split("/") if name)


def _is_nonempty_file(file: str) -> bool:
    return os.path.isfile(file) and os.path.getsize(file) > 0


def _check_array_bytes(byte_count: int, subject: str) -> None:
    if byte_count > MAX_ARRAY_BYTES:
        raise InputError(
            f"{subject} has {byte_count / 2**30:.0f} GB of arrays, above the limit of "
            f"{MAX_ARRAY_BYTES // 2**30} GB. Use fewer bins, samples or variations."
        )
