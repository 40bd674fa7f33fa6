"""Read matrices, spectra and covariances from text, CSV, ``.npy`` and ``.npz`` files."""

import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib.npyio import NpzFile

from hepunfold.errors import InputError, check_choice
from hepunfold.typing import Array, Matrix

# None separates the columns at any whitespace.
DELIMITER_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".txt": None, ".dat": None}
ARRAY_SUFFIXES = (*DELIMITER_BY_SUFFIX, ".npy", ".npz")
SPARSE_KEYS = frozenset({"format", "shape", "data"})  # of scipy.sparse.save_npz
MIN_INDEX_LENGTH = 3  # fewer consecutive integers are plausible as the contents of a square matrix

# Such as #DIV/0! and #N/A, which would be skipped as comments.
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#(?:[A-Z/0]+[!?]|N/A)")


def is_array_path(path: str) -> bool:
    """Return True if `path` has the extension of a file of plain arrays."""
    return _get_suffix(path) in ARRAY_SUFFIXES


def list_array_keys(path: str) -> list[str]:
    """Return the names in an ``.npz`` file.

    The one array of any other file, or of ``scipy.sparse.save_npz``, has the key ``""``.
    """
    if _get_suffix(path) != ".npz":
        return [""]
    with _open_numpy_file(path) as file, NpzFile(file) as archive:
        return [""] if SPARSE_KEYS.issubset(archive.files) else list(archive.files)


def read_array(path: str, key: str) -> Matrix:
    """Return the array in a file. `key` is its name in an ``.npz`` file, and otherwise empty."""
    suffix, keys = _get_suffix(path), list_array_keys(path)
    if key and keys == [""]:
        raise InputError(f"{path!r} holds one array, which has no name. Remove ':{key}'.")
    if keys and keys != [""] and not key:
        raise InputError(f"Name an array in the file, as in {path + ':' + keys[0]!r}.")
    check_choice(f"key in {path}:", key, keys)
    if suffix in DELIMITER_BY_SUFFIX:
        return _read_text_array(path, DELIMITER_BY_SUFFIX[suffix])
    with _open_numpy_file(path) as file:
        if suffix == ".npy":
            return np.lib.format.read_array(file)
        if not key:
            return _read_sparse_array(file)
        with NpzFile(file) as archive:
            return archive[key]


def _read_sparse_array(file: BinaryIO) -> Matrix:
    from scipy.sparse import load_npz

    matrix = load_npz(file)
    if hasattr(matrix, "check_format"):  # loading does not check the range of compressed indices
        matrix.check_format()
    return matrix


def _get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


@contextmanager
def _open_numpy_file(path: str) -> Iterator[BinaryIO]:
    """Open a binary file, and convert any error while reading it to an `InputError`."""
    try:
        with open(path, "rb") as file:
            yield file
    except (
        OSError,
        ValueError,
        KeyError,
        NotImplementedError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(
            f"{path!r} cannot be read ({error}). Write arrays of numbers with np.save or np.savez."
        ) from error


def _read_text_array(path: str, delimiter: str | None) -> Array:
    """Return a matrix, or a vector if the file has one row or one column."""
    lines = _read_lines(path)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # for an empty file
            array = np.loadtxt(lines, delimiter=delimiter, quotechar='"', ndmin=1)
    except ValueError as error:
        cause = str(error).partition("; use `usecols`")[0].rstrip(".")
        separator = {",": "commas", "\t": "tabs", None: "whitespace"}[delimiter]
        raise InputError(
            f"{path!r} is not a table of numbers: {cause}. Separate the columns by {separator}, "
            "use decimal points and no thousands separators, fill every cell, remove any index "
            "column, and start header lines with #."
        ) from error
    if not array.size:
        raise InputError(f"{path!r} holds no numbers.")
    if array.ndim == 2:
        _check_no_index(array[0], len(array), f"The first row of {path!r}", "a header")
        _check_no_index(array[:, 0], array.shape[1], f"The first column of {path!r}", "an index")
    return array


def _read_lines(path: str) -> list[str]:
    try:
        lines = Path(path).read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"{path!r} cannot be read: {error}.") from error
    except UnicodeError as error:
        raise InputError(f"{path!r} is not UTF-8 text. Save it with that encoding.") from error
    for number, line in enumerate(lines, 1):
        if "#" in line and (match := _SPREADSHEET_ERROR_PATTERN.search(line)):
            raise InputError(
                f"Line {number} of {path!r} has the spreadsheet error {match[0]}. Correct it."
            )
    return [line.strip(" ") for line in lines]


def _check_no_index(values: Array, other_length: int, name: str, role: str) -> None:
    """Raise an `InputError` if `values` are consecutive bin numbers, as pandas writes them."""
    is_consecutive = values[0] in (0, 1) and np.all(np.diff(values) == 1)
    if is_consecutive and (len(values) >= MIN_INDEX_LENGTH or other_length > len(values)):
        raise InputError(
            f"{name} counts from {values[0]:g} to {values[-1]:g}, like {role} of bin numbers. "
            "Remove it (header=False, index=False in pandas), or use a .npy file if these are "
            "contents."
        )
