"""Select the totals, data and backgrounds that belong to a response, among the entries of files."""

import math
import os
from collections.abc import Iterable

from hepunfold.binning import Axis, Binning
from hepunfold.cli.inspection import FileEntry
from hepunfold.cli.roles import UNKNOWN_SPECTRUM_ROLE, is_data_file, tokenize_key

VARIATION_TOKENS = {"up", "down", "dn", "half"}  # these mark a key as not nominal
# The roles that can provide the total of each side, in order of preference.
TOTAL_ROLES_BY_SIDE = {
    "truth": ("truth", "misses", "efficiency"),
    "measured": ("measured", "fakes", "acceptance"),
}


def find_totals(
    entries: list[FileEntry], side: str, binning: Binning, response: FileEntry
) -> list[FileEntry]:
    """Return the most likely totals of one `side`. More than one is a tie."""
    simulated = [
        entry for entry in entries if entry.file == response.file or not is_data_file(entry.file)
    ]
    for role in TOTAL_ROLES_BY_SIDE[side]:
        matches = filter_entries(simulated, role, binning)
        same_file_matches = [entry for entry in matches if entry.file == response.file]
        if matches:
            return _select_most_related(same_file_matches or matches, response)
    return []


def find_data(entries: list[FileEntry], binning: Binning, response: FileEntry) -> list[FileEntry]:
    """Return the most likely data. More than one entry is a tie.

    A spectrum without a telling name is the data only in a file that holds no simulation. In the
    file of the response it may equally be the truth.
    """
    simulation_files = {entry.file for entry in entries if entry.role in ("response", "truth")}
    other_entries = [
        entry for entry in entries if entry.file not in simulation_files or is_data_file(entry.file)
    ]
    other_entries = [entry for entry in other_entries if entry.file != response.file]
    for candidates, role in (
        (other_entries, "data"),
        (entries, "data"),
        (other_entries, "measured"),
        (other_entries, UNKNOWN_SPECTRUM_ROLE),
    ):
        if matches := filter_entries(candidates, role, binning):
            return _select_most_related(matches, response)
    return []


def find_backgrounds(
    entries: list[FileEntry], binning: Binning, data: FileEntry
) -> list[FileEntry]:
    """Return the nominal backgrounds in the directory of `data`."""
    return [
        entry
        for entry in filter_entries(entries, "background", binning)
        if os.path.dirname(entry.key) == os.path.dirname(data.key)
        and not VARIATION_TOKENS.intersection(tokenize_key(entry.key))
    ]


def filter_entries(entries: Iterable[FileEntry], role: str, binning: Binning) -> list[FileEntry]:
    """Return the entries with `role` and `binning`."""
    return [entry for entry in entries if entry.role == role and has_binning(entry, binning)]


def has_binning(entry: FileEntry, binning: Binning) -> bool:
    """Return True if `entry` has exactly the bins of `binning`, or unflattened ones."""
    if len(binning.axes) == 1 < len(entry.axes):
        return math.prod(map(len, entry.axes)) == binning.size
    return len(entry.axes) == len(binning.axes) and all(
        map(Axis.matches, entry.axes, binning.axes, strict=True)
    )


def _select_most_related(entries: list[FileEntry], response: FileEntry) -> list[FileEntry]:
    """Prefer the variation of `response`, then more tokens of its key, then fewer other tokens."""
    response_tokens = set(tokenize_key(response.key))

    def compute_distance(entry: FileEntry) -> tuple[bool, int, int]:
        tokens = set(tokenize_key(entry.key))
        is_other_variation = tokens & VARIATION_TOKENS != response_tokens & VARIATION_TOKENS
        return is_other_variation, -len(tokens & response_tokens), len(tokens - response_tokens)

    min_distance = min(map(compute_distance, entries))
    return [entry for entry in entries if compute_distance(entry) == min_distance]
