"""Suggest an ``unfold`` command for the entries of ROOT files, or list the candidates.

Each orientation of a matrix is an interpretation, which must pass a trial unfolding. A command is
suggested only if the evidence selects one interpretation, and one key for each of its inputs.
"""

import itertools
import os
import shlex
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

import hepunfold as hu
from hepunfold.cli.builders import load_object
from hepunfold.cli.input_selection import (
    VARIATION_TOKENS,
    filter_entries,
    find_backgrounds,
    find_data,
    find_totals,
    has_binning,
)
from hepunfold.cli.inspection import FileEntry
from hepunfold.cli.roles import (
    UNKNOWN_SPECTRUM_ROLE,
    has_response_name,
    is_data_file,
    match_roles,
    tokenize_key,
)
from hepunfold.inputs import read_histogram
from hepunfold.inputs.root_files import cache_open_files
from hepunfold.linalg import safe_divide
from hepunfold.response.normalization import UNIT_SUM_TOLERANCE, NormalizedMatrixError
from hepunfold.typing import Array, HistogramLike

MAX_RESPONSE_CANDIDATES = 8  # bounds the run time, as each costs several trial unfoldings
MAX_LISTED_PATHS = 6  # keeps a note readable; the table above it has all keys
# Totals that are divided by the wrong projection give fractions that are rougher by this factor.
MIN_ROUGHNESS_RATIO = 2
DATA_PLACEHOLDER = "DATA.root:KEY"


@dataclass
class _Interpretation:
    """A response with the inputs that were selected for it."""

    response: hu.Response
    flags: list[tuple[str, ...]]  # a name without the dashes, and its value if it has one
    evidence_count: int = 0  # of the inputs and axis titles that confirm the orientation
    notes: list[str] = field(default_factory=list)
    ambiguities: list[str] = field(default_factory=list)  # each prevents a suggestion


@cache_open_files()
def suggest_command(entries: list[FileEntry]) -> str:
    """Return a message whose last line is a command, if the evidence determines one."""
    candidates = [entry for entry in entries if entry.role in ("response", "unfolder")]
    # An analysis that writes the same keys for data and simulation leaves a matrix in both files.
    candidates = [entry for entry in candidates if not is_data_file(entry.file)] or candidates
    candidates.sort(key=_rank_response)
    errors: list[hu.HepunfoldError] = []
    for candidate in candidates[:MAX_RESPONSE_CANDIDATES]:
        with warnings.catch_warnings(action="ignore"):
            interpretations = _list_interpretations(candidate, entries, errors)
        if interpretations:
            other_candidates = [entry for entry in candidates if entry is not candidate]
            return _format_message(candidate, interpretations, other_candidates)
    if errors:
        return f"No combination of these keys unfolds. The most likely one failed: {errors[0]}"
    if any(entry.role == "events" for entry in entries):
        return "To fill a response from trees, describe it in a YAML file for `hepunfold run`."
    return "No response was found. Inspect this file together with that of the simulation."


def _rank_response(entry: FileEntry) -> tuple[bool, ...]:
    """Return a sort key that prefers self-contained, explicitly named and nominal responses."""
    tokens = set(tokenize_key(entry.key))
    is_variation = bool(tokens & VARIATION_TOKENS)
    is_unnamed = not has_response_name(entry.key)
    return entry.is_histogram, is_unnamed, "nominal" not in tokens, is_variation


def _list_interpretations(
    candidate: FileEntry, entries: list[FileEntry], errors: list[hu.HepunfoldError]
) -> list[_Interpretation]:
    """Return the interpretations with the most evidence. Append each failure to `errors`."""
    interpretations = []
    for is_transposed in (False, True) if candidate.is_histogram else (False,):
        try:
            interpretation = _read_candidate(candidate, is_transposed, entries)
            _add_data(interpretation, candidate, entries)
        except hu.HepunfoldError as error:
            errors.append(error)
        else:
            interpretations.append(interpretation)
    if len(interpretations) < 2:
        return interpretations
    return _select_orientations(candidate, *interpretations)


def _read_candidate(
    candidate: FileEntry, is_transposed: bool, entries: list[FileEntry]
) -> _Interpretation:
    flags: list[tuple[str, ...]] = [(candidate.role, candidate.path)]
    if candidate.is_histogram:
        return _read_matrix(candidate, is_transposed, entries)
    if candidate.role == "unfolder":
        response = load_object(candidate.path, hu.Unfolder).response
        if not isinstance(response, hu.Response):
            raise hu.InputError("An unfolder with several channels requires `hepunfold run`.")
        return _Interpretation(response, flags)
    if candidate.is_saved_object:
        return _Interpretation(load_object(candidate.path, hu.Response), flags)
    return _Interpretation(hu.Response(candidate.path), flags)  # a RooUnfoldResponse has its totals


def _read_matrix(
    candidate: FileEntry, is_transposed: bool, entries: list[FileEntry]
) -> _Interpretation:
    """Read a plain matrix in one orientation, with the most likely total of each side."""
    half = len(candidate.axes) // 2
    truth_axes = list(range(half)) if is_transposed else None
    leading, trailing = hu.Binning(candidate.axes[:half]), hu.Binning(candidate.axes[half:])
    measured_binning, truth_binning = (trailing, leading) if is_transposed else (leading, trailing)
    truth_totals = find_totals(entries, "truth", truth_binning, candidate)
    measured_totals = find_totals(entries, "measured", measured_binning, candidate)
    evidence_count = bool(truth_totals) + bool(measured_totals)
    evidence_count += _count_confirming_titles(measured_binning, truth_binning)
    ambiguities = []
    if not truth_totals:
        unnamed = filter_entries(entries, UNKNOWN_SPECTRUM_ROLE, truth_binning)
        unnamed = [entry for entry in unnamed if entry.file == candidate.file]
        # A spectrum with the bins of the truth side, and not of the other, cannot be the data.
        truth_totals = [
            replace(entry, role="truth")
            for entry in unnamed
            if not has_binning(entry, measured_binning)
        ]
        if unnamed and not truth_totals:
            ambiguities.append(f"{_join_paths(unnamed)} may be --truth or --data")
    for side, ties in ("truth", truth_totals), ("measured", measured_totals):
        if len(ties) > 1:
            ambiguities.append(f"--{side} may be {_join_paths(ties)}")

    totals: dict[str, Any] = {
        entry.role: entry.path for entry in truth_totals[:1] + measured_totals[:1]
    }
    try:
        response = hu.Response(candidate.path, truth_axes=truth_axes, **totals)
    except NormalizedMatrixError:
        interpretation = _read_probabilities(candidate, is_transposed, totals.get("truth"))
    else:
        axis_flags = [("truth-axes", ",".join(map(str, truth_axes)))] if truth_axes else []
        flags: list[tuple[str, ...]]
        flags = [("response", candidate.path), *axis_flags, *totals.items()]
        notes = (
            []
            if truth_totals
            else ["no truth histogram matches, so the efficiency is not corrected"]
        )
        interpretation = _Interpretation(response, flags, notes=notes)
    interpretation.evidence_count = evidence_count
    interpretation.ambiguities += ambiguities
    return interpretation


def _read_probabilities(
    candidate: FileEntry, is_transposed: bool, truth_path: str | None
) -> _Interpretation:
    """Read a normalized matrix. Only P[measured, truth] can be given on the command line."""
    matrix = read_histogram(candidate.path, "response")
    if is_transposed:
        axis_count = len(matrix.axes)
        matrix = matrix.transpose_axes(np.roll(range(axis_count), axis_count // 2).tolist())
    response = hu.Response.from_matrix(cast(HistogramLike, matrix), truth=truth_path)
    truth_flags = [("truth", truth_path)] if truth_path else []
    interpretation = _Interpretation(
        response, [("response", candidate.path), ("probabilities",), *truth_flags]
    )

    def are_normalized(sums: Array) -> bool:
        return np.allclose(sums[sums != 0], 1, rtol=UNIT_SUM_TOLERANCE)

    if is_transposed:
        interpretation.ambiguities.append("--probabilities needs its truth on the last axis")
    elif are_normalized(response.efficiency):
        interpretation.notes.append("each column sums to one, so the efficiency is not corrected")
    elif are_normalized(response.simulation.matrix.sum(1)):
        interpretation.ambiguities.append("it is normalized in each bin of its first axis")
    return interpretation


def _count_confirming_titles(measured: hu.Binning, truth: hu.Binning) -> int:
    """Return the number of axes whose name or title denotes the side that they are on."""
    return sum(
        match_roles(f"{axis.name} {axis.label}") == [side]
        for side, binning in (("measured", measured), ("truth", truth))
        for axis in binning.axes
    )


def _add_data(
    interpretation: _Interpretation, candidate: FileEntry, entries: list[FileEntry]
) -> None:
    """Add the flags of the data and the backgrounds, after a trial unfolding."""
    binning = interpretation.response.measured_binning
    data_entries = find_data(entries, binning, candidate)
    interpretation.evidence_count += bool(data_entries)
    backgrounds = []
    if not data_entries:
        simulated = find_totals(entries, "measured", binning, candidate)
        data_entries = [entry for entry in simulated if entry.role == "measured"]
        if len(data_entries) == 1:
            interpretation.notes.append(
                "no key is named data, so this unfolds a simulated spectrum"
            )
    elif candidate.role == "response":  # a saved unfolder already has its backgrounds
        backgrounds = [entry.path for entry in find_backgrounds(entries, binning, data_entries[0])]
    if len(data_entries) != 1:
        choices = f", which may be {_join_paths(data_entries)}" if data_entries else ""
        interpretation.notes.append(f"replace {DATA_PLACEHOLDER} by the path of the data{choices}")
        interpretation.flags.append(("data", DATA_PLACEHOLDER))
        return

    (entry,) = data_entries
    data: Any = hu.load(entry.path) if entry.is_saved_object else entry.path
    background = {path: path for path in backgrounds}
    hu.Unfolder(interpretation.response, "ibu", background=background, errors=None).unfold(data)
    interpretation.flags += [("data", entry.path), *(("background", path) for path in backgrounds)]


def _select_orientations(
    candidate: FileEntry, default: _Interpretation, transposed: _Interpretation
) -> list[_Interpretation]:
    """Return the orientation that the evidence selects, or both if it selects none."""
    if default.evidence_count != transposed.evidence_count:
        return [max(default, transposed, key=lambda item: item.evidence_count)]
    counts, transposed_counts = (item.response.simulation.counts for item in (default, transposed))
    if counts.shape == transposed_counts.shape and not (counts != transposed_counts).sum():
        return [default]
    smoother, rougher = sorted((default, transposed), key=_compute_roughness)
    # An efficiency can have steps of its own, so the evidence of the truth total is not sufficient.
    if "measured" in default.response.specified_totals and (
        MIN_ROUGHNESS_RATIO * _compute_roughness(smoother) < _compute_roughness(rougher)
    ):
        return [smoother]
    if "resp" in candidate.key.lower() and counts.shape[0] >= counts.shape[1]:
        default.notes.append(
            "only its name suggests that the truth is on the last axis of the matrix"
        )
        return [default]
    return [default, transposed]


def _compute_roughness(interpretation: _Interpretation) -> float:
    """Return the mean absolute second difference of the efficiency and the acceptance.

    Only sides with a total count, as the fraction of any other side is constant.
    """
    response, simulation = interpretation.response, interpretation.response.simulation
    fractions_by_side = {
        "truth": safe_divide(simulation.matched_truth, simulation.truth),
        "measured": safe_divide(simulation.matched_measured, simulation.measured),
    }
    differences = [
        np.abs(np.diff(fractions[fractions > 0], 2))
        for side, fractions in fractions_by_side.items()
        if side in response.specified_totals
    ]
    return sum(float(item.mean()) for item in differences if item.size)


def _format_message(
    candidate: FileEntry, interpretations: list[_Interpretation], other_candidates: list[FileEntry]
) -> str:
    best = interpretations[0]
    ambiguities, notes = list(best.ambiguities), list(best.notes)
    if len(interpretations) > 1:
        leading_axes = ",".join(map(str, range(len(candidate.axes) // 2)))
        ambiguities.append(f"its truth may be last, or first (--truth-axes {leading_axes})")
    if copies := [entry for entry in other_candidates if entry.key == candidate.key]:
        ambiguities.append(f"--response may also be {_join_paths(copies)}")
    if ambiguities:
        lines = [f"No command is suggested. The most likely response is {candidate.path}, but:"]
        return "\n- ".join([*lines, *ambiguities])

    if other_candidates:
        notes.append(f"the response may also be {_join_paths(other_candidates)}")
    output_names = (f"unfolded{number or ''}.root" for number in itertools.count())
    output_name = next(name for name in output_names if not os.path.exists(name))
    arguments = [item for name, *value in best.flags for item in (f"--{name}", *value)]
    command = shlex.join(["hepunfold", "unfold", *arguments, "-o", output_name])
    heading = "\n- ".join(
        ["The roles are inferred from names, bins and contents. Check them.", *notes]
    )
    return f"{heading}\nSuggested command:\n{command}"


def _join_paths(entries: list[FileEntry]) -> str:
    paths = [entry.path for entry in entries[:MAX_LISTED_PATHS]]
    if len(entries) > MAX_LISTED_PATHS:
        paths.append(f"{len(entries) - MAX_LISTED_PATHS} more")
    return " or ".join(paths)
