"""Resolve ``"file:key"`` paths to objects in ROOT, UHI JSON and array files."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hist

from hepunfold.errors import HepunfoldError, InputError, check_choice
from hepunfold.inputs.array_files import is_array_path, list_array_keys, read_array
from hepunfold.inputs.histogram import check_grid_size
from hepunfold.inputs.read_errors import MAX_CAUSE_LENGTH, convert_read_error
from hepunfold.inputs.root_objects import is_uproot_model
from hepunfold.typing import FilePath

if TYPE_CHECKING:
    import uproot  # imported on first use, as it doubles the import time of this package

MAX_CACHED_FILES = 32  # far below the usual limit of 256 or 1024 file descriptors
# Enough for the directories in use, whose keys uproot would otherwise read at every lookup.
UPROOT_OBJECT_CACHE_SIZE = 4

_FILE_AND_KEY_PATTERN = re.compile(
    r"(.*\.(?:root(?:\.\d+)?|json|npz|ya?ml|yoda(?:\.gz)?)):(.*)", re.IGNORECASE | re.DOTALL
)

_open_file_cache: ContextVar[dict[str, uproot.ReadOnlyDirectory] | None] = ContextVar(
    "open_file_cache", default=None
)


def split_path(path: FilePath) -> tuple[str, str]:
    """Split ``"file.root:dir/key"`` into the file path and the key, which may be empty.

    Examples
    --------
    >>> split_path("root://server:1094//data.root:jets/pt")
    ('root://server:1094//data.root', 'jets/pt')
    """
    full_path = os.fspath(path)
    if match := _FILE_AND_KEY_PATTERN.fullmatch(full_path):
        return os.path.expanduser(match[1]), match[2].strip()
    # With any other extension, the last colon is a separator only if a file precedes it.
    file_path, _, key = full_path.rpartition(":")
    return (file_path, key) if os.path.isfile(file_path) else (os.path.expanduser(full_path), "")


def is_url(path: str) -> bool:
    """Return True if `path` has a scheme, such as ``root://``."""
    return "://" in path


def is_json_path(path: str) -> bool:
    """Return True if `path` has the extension of a JSON file."""
    return path.lower().endswith(".json")


def is_prediction_path(path: str) -> bool:
    """Return True if `path` has the extension of a HEPData table or of a YODA file."""
    return path.lower().endswith((".yaml", ".yml", ".yoda", ".yoda.gz"))


def check_file_exists(path: str) -> None:
    """Raise an `InputError` if `path` is no local file and no URL of a ROOT file."""
    if is_url(path) and (is_json_path(path) or is_array_path(path) or is_prediction_path(path)):
        raise InputError(f"Only ROOT files are read from a URL. Download {Path(path).name!r}.")
    if not is_url(path) and not os.path.isfile(path):
        raise InputError(f"There is no file {path!r}. Check the path.")


@contextmanager
def cache_open_files() -> Iterator[None]:
    """Open each file only once within a ``with`` block, which may read hundreds of its objects."""
    file_by_path: dict[str, uproot.ReadOnlyDirectory] = {}
    token = _open_file_cache.set(file_by_path)
    try:
        yield
    finally:
        _open_file_cache.reset(token)
        for file in file_by_path.values():
            file.close()


@contextmanager
def open_root_file(path: str, *, cache: bool = False) -> Iterator[uproot.ReadOnlyDirectory]:
    """Open a ROOT file for reading, and convert any error while reading it to an `InputError`.

    With `cache`, the file stays open until the end of the enclosing `cache_open_files` block.
    Do not cache a file to read its trees: their memory-mapped pages would accumulate.
    """
    check_file_exists(path)
    if is_prediction_path(path):
        raise InputError(f"{path!r} is no ROOT file. HEPData and YODA files give only predictions.")
    file_by_path = _open_file_cache.get() if cache else None
    try:
        if file_by_path is not None and path in file_by_path:
            yield file_by_path[path]
        elif file_by_path is not None and len(file_by_path) < MAX_CACHED_FILES:
            file_by_path[path] = _open_and_validate_file(path)
            yield file_by_path[path]
        else:
            with _open_and_validate_file(path) as file:
                yield file
    except HepunfoldError, MemoryError:
        raise
    except Exception as error:  # uproot raises many types of exception for a corrupt file
        raise convert_read_error(path, error) from error


def _open_and_validate_file(path: str) -> uproot.ReadOnlyDirectory:
    import uproot

    # fsspec would interpret brackets and double colons in a local path.
    handler = None if is_url(path) else uproot.MemmapSource
    with ExitStack() as close_on_error:
        file = close_on_error.enter_context(
            uproot.open({path: None}, handler=handler, object_cache=UPROOT_OBJECT_CACHE_SIZE)
        )
        actual_size, expected_size = file.file.source.num_bytes, file.file.fEND
        if actual_size < expected_size:
            raise InputError(
                f"{path!r} is truncated: it has {actual_size} of {expected_size} bytes. "
                "Copy or write it again."
            )
        if not file.fSeekKeys:
            raise InputError(f"{path!r} was never closed. Write it again, or let ROOT recover it.")
        close_on_error.pop_all()
    return file


def list_keys(path: str) -> list[str]:
    """Return the keys in all directories of a file, and the paths into its containers."""
    if is_json_path(path):
        return list(_read_json_histograms(path))
    if is_array_path(path):
        check_file_exists(path)
        return list_array_keys(path)
    from hepunfold.inputs.root_containers import list_class_names

    with open_root_file(path, cache=True) as file:
        return list(list_class_names(file))


def resolve_object(source: object) -> Any:
    """Read the object at ``"file.root:dir/key"``; return a `source` that is no path unchanged.

    ``"file.json"`` and ``"file.json:name"`` refer to a histogram in the UHI JSON format, which can
    have any number of named and category axes. A text, CSV or NumPy file gives an array.
    """
    # uproot's TObjString is a subclass of str.
    if not isinstance(source, str | os.PathLike) or is_uproot_model(source):
        return source
    path, key = split_path(source)
    if is_array_path(path):
        check_file_exists(path)
        return read_array(path, key)
    if is_json_path(path):
        if key in (histogram_by_key := _read_json_histograms(path)):
            return histogram_by_key[key]
    else:
        from hepunfold.inputs.root_containers import read_object

        with open_root_file(path, cache=True) as file:
            if (root_object := read_object(file, key)) is not None:
                return root_object

    keys = list_keys(path)
    if not keys:
        raise InputError(f"{path!r} has no keys: it is empty or was never closed. Write it again.")
    if not key:
        raise InputError(f"Name an object in the file, as in {path + ':' + keys[0]!r}.")
    check_choice(f"key in {path}:", key, keys)
    raise InputError(f"{path} has no {key!r}.")


def _count_json_bins(axis: dict[str, Any]) -> int:
    if "edges" in axis:
        return len(axis["edges"]) - 1
    return len(axis["categories"]) if "categories" in axis else axis.get("bins", 2)


def _read_json_histograms(path: str) -> dict[str, hist.Hist]:
    """Return the histograms by key. A file that holds just one histogram has the key ``""``."""
    from uhi.io import from_sparse
    from uhi.io.json import object_hook

    check_file_exists(path)
    try:
        document = json.loads(Path(path).read_bytes(), object_hook=object_hook)
        serialized_by_key = {"": document} if "uhi_schema" in document else document
        for key, serialized in serialized_by_key.items():
            check_grid_size(list(map(_count_json_bins, serialized["axes"])), f"{path}:{key}")
        return {key: hist.Hist(from_sparse(item)) for key, item in serialized_by_key.items()}
    except HepunfoldError:
        raise
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path!r} holds no histograms in UHI's JSON form ({repr(error)[:MAX_CAUSE_LENGTH]}). "
            "Write it with json.dump(histogram, file, default=uhi.io.json.default)."
        ) from error
