"""Provenance metadata of outputs: library versions, input checksums and unfolding settings."""

import hashlib
import os
import platform
import sys
from collections.abc import Iterable

from hepunfold.outputs.conversion import to_json_value
from hepunfold.outputs.redaction import redact_paths
from hepunfold.result import Result
from hepunfold.typing import Record

RECORDED_LIBRARIES = "hepunfold", "numpy", "scipy", "uproot", "hist", "iminuit", "tensorflow"


def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the `RECORDED_LIBRARIES` that are imported."""
    return {"python": platform.python_version()} | {
        name: sys.modules[name].__version__ for name in RECORDED_LIBRARIES if name in sys.modules
    }


def compute_checksums(files: Iterable[str]) -> dict[str, str | None]:
    """Return the SHA-256 of each file by its path, or None for a remote file."""
    checksums: dict[str, str | None] = dict.fromkeys(files)
    for file in filter(os.path.isfile, checksums):
        with open(file, "rb") as stream:
            checksums[file] = hashlib.file_digest(stream, "sha256").hexdigest()
    return checksums


def build_result_metadata(result: Result) -> Record:
    """Return the method and settings of `result` and the library versions, as JSON values."""
    settings = redact_paths(result.settings)
    return to_json_value(
        {"method": result.method, "settings": settings, "versions": get_library_versions()}
    )
