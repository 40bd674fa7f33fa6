"""``hepunfold merge``: add the responses and spectra that batch jobs saved."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import hepunfold as hu
from hepunfold.cli.writers import check_not_an_input
from hepunfold.errors import InputError
from hepunfold.inputs.root_files import open_root_file, split_path
from hepunfold.outputs.atomic_write import check_writable
from hepunfold.outputs.metadata import compute_checksums
from hepunfold.outputs.store import (
    Savable,
    is_saved_object,
    join_root_path,
    list_saved_prefixes,
    read_header,
    save_objects,
)
from hepunfold.progress import track_progress

# With fewer effective entries, equal counts in two of many jobs are a plausible coincidence.
MIN_DISTINCTIVE_ENTRY_COUNT = 100
FINGERPRINT_LENGTH = 16  # hexadecimal digits; a collision among a million jobs has p < 1e-7

_logger = logging.getLogger(__name__)


class _Summand(NamedTuple):
    """An object, and the fingerprints of the samples that it contains, including its own."""

    value: Any
    fingerprints: list[str]


def merge_files(
    input_paths: Sequence[str], output_path: str, allow_identical: bool = False
) -> list[str]:
    """Add the saved objects directory by directory, and return the paths of the sums.

    With `allow_identical`, inputs may have equal contents, but no path may be repeated.
    """
    input_files = [split_path(path)[0] for path in input_paths]
    output_file, key = split_path(output_path)
    output_directory = key.strip("/")
    check_not_an_input(output_file, input_files)
    check_writable(output_file)
    _check_no_repeated_paths(input_paths)
    sum_by_path = {
        join_root_path(output_path, directory.strip("/")): total
        for directory, total in _sum_objects(input_paths, allow_identical).items()
    }
    save_objects(
        {path: total.value for path, total in sum_by_path.items()},
        {"inputs": compute_checksums(input_files)},
        provenance_by_path={
            path: {"samples": total.fingerprints, "merged_into": output_directory}
            for path, total in sum_by_path.items()
        },
        is_obsolete=lambda header: header["provenance"].get("merged_into") == output_directory,
    )
    return list(sum_by_path)


def _check_no_repeated_paths(paths: Sequence[str]) -> None:
    canonical_paths = set()
    for path in paths:
        file, key = split_path(path)
        canonical_path = os.path.realpath(file), key.strip("/")
        if canonical_path in canonical_paths:
            raise InputError(f"{path!r} is listed twice, so it would be counted twice.")
        canonical_paths.add(canonical_path)


def _sum_objects(paths: Sequence[str], allow_identical: bool) -> dict[str, _Summand]:
    """Return the sum for each directory. Only one input is in memory at a time."""
    totals: dict[str, Any] = {}
    path_by_fingerprint: dict[str, dict[str, str]] = defaultdict(dict)  # for each directory
    for path in track_progress(paths, "Adding files"):
        _logger.info("Adding %s", path)
        summands = _load_summands(path)
        if totals and summands.keys() != totals.keys():
            raise InputError(
                f"{path!r} contains {sorted(summands)}, but {paths[0]!r} contains "
                f"{sorted(totals)}. Run that job again, or select one directory of each file, "
                "as in file.root:dir."
            )
        for directory, (value, fingerprints) in summands.items():
            earlier_paths = path_by_fingerprint[directory]
            duplicate = next((item for item in fingerprints if item in earlier_paths), None)
            if duplicate and not allow_identical:
                raise InputError(
                    f"{path!r} and {earlier_paths[duplicate]!r} contain the same sample in "
                    f"{directory!r}, which would be counted twice: one is a copy or a link of the "
                    "other, or a sum that already contains it. Remove one, or pass "
                    "--allow-identical if they are independent."
                )
            earlier_paths.update(dict.fromkeys(fingerprints, path))
            try:
                totals[directory] = totals[directory] + value if directory in totals else value
            except (InputError, TypeError) as error:
                raise InputError(
                    f"{path!r} cannot be added to the preceding inputs. {error}"
                ) from None
    return {
        directory: _Summand(total, list(path_by_fingerprint[directory]))
        for directory, total in totals.items()
    }


def _load_summands(path: str) -> dict[str, _Summand]:
    """Return the objects under `path` by their relative directory, ``"/"`` or ``"/dir/"``."""
    file, key = split_path(path)
    base_prefix = f"{key.strip('/')}/" if key else ""
    with open_root_file(file) as root_file:
        origin = f"{root_file.file.uuid}:"  # a copy of a ROOT file has the UUID of the original
        header_by_prefix = {
            prefix: header
            for prefix in list_saved_prefixes(root_file)
            if prefix.startswith(base_prefix) and (header := read_header(root_file, prefix))
        }
    if not header_by_prefix:
        # The key can name a RooUnfoldResponse. Otherwise `load` reports what is missing.
        value = hu.Response(path) if key and not is_saved_object(path) else hu.load(path)
        return {"/": _Summand(value, _list_fingerprints(value, path, origin + base_prefix))}
    summands = {}
    for prefix, header in header_by_prefix.items():
        value = hu.load(f"{file}:{prefix}")
        fingerprints = _list_fingerprints(value, path, origin + prefix)
        if "merged_into" in header["provenance"]:
            fingerprints += header["provenance"]["samples"]
        summands["/" + prefix.removeprefix(base_prefix)] = _Summand(value, fingerprints)
    return summands


def _list_fingerprints(value: Savable, path: str, origin: str) -> list[str]:
    """Return the hash of the nominal counts, or nothing for an empty object.

    Independent jobs with few entries can have equal counts, so their hash includes `origin`.
    """
    if not isinstance(value, hu.Response | hu.Spectrum):
        raise InputError(
            f"{path!r} contains a {type(value).__name__}, which cannot be added. "
            "Merge the responses and the data, then unfold."
        )
    counts = value.simulation.sumw if isinstance(value, hu.Response) else value.values
    if not counts.any():
        return []
    variances = value.simulation.sumw2 if isinstance(value, hu.Response) else value.variances
    digest = hashlib.sha256(counts.tobytes())
    if np.abs(counts).sum() ** 2 < MIN_DISTINCTIVE_ENTRY_COUNT * variances.sum():
        digest.update(origin.encode())
    return [digest.hexdigest()[:FINGERPRINT_LENGTH]]
