"""Write a HEPData submission: the values with their uncertainties, and their matrices."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hepunfold.errors import InputError, check_choice, warn
from hepunfold.latex import convert_tlatex_to_latex
from hepunfold.outputs.atomic_write import atomic_write
from hepunfold.outputs.conversion import (
    ResponsesLike,
    label_responses,
    label_results,
    split_joined_results,
)
from hepunfold.outputs.hepdata_matrices import (
    HepdataMatrix,
    build_response_matrix,
    build_response_tables,
    list_joint_matrices,
    list_result_matrices,
)
from hepunfold.outputs.hepdata_tables import (
    HepdataTable,
    build_values_header,
    build_values_table,
    dump_yaml,
)
from hepunfold.outputs.metadata import build_result_metadata
from hepunfold.progress import report_progress
from hepunfold.response import Response
from hepunfold.result import Result
from hepunfold.result.units import describe_quantity
from hepunfold.typing import FilePath, Record

MANIFEST_FILE = "hepunfold.json"
TABLE_FILE_PATTERN = (
    r"(values|covariance|statistical|smearing|response|efficiency|acceptance)"
    r"_\d+(_\d+)?\.(yaml|npy)"
)
JOINED_LABEL = "Joined"  # of the covariance of a joined result without a label
KEYWORD_NAMES = "cmenergies", "observables", "reactions", "phrases"
DEFAULT_KEYWORDS = {"phrases": ["Unfolded"]}  # HEPData requires keywords for each table
MAX_BIN_COUNT = 2000  # the covariance then takes 32 MB as a binary file
MAX_TABLE_BYTES = 9_000_000  # HEPData's limit is 10 MB per file
MAX_SUBMISSION_BYTES = 50_000_000  # HEPData's limit is 52 MB, which includes the archive's headers
MIN_MATRIX_ROW_BYTES = 40  # two bin numbers and one element, as YAML
MIN_ERROR_BYTES = 40  # one source in one bin, as YAML
MAX_RECOMMENDED_ROW_COUNT = 5000  # HEPData recommends an additional resource for a larger matrix
MAX_OPTIONAL_ROW_COUNT = 40_000  # 200 bins; only the total covariance is a table beyond that
SMALL_MATRIX_BYTES = 5_000_000  # such as a sparse response, which fits beside any covariance
# A table name, which starts with the label of its result, is limited to 64 characters.
MAX_LABEL_LENGTH = 36
TRUNCATED_LABEL_LENGTH = 30

type Keywords = Mapping[str, Sequence[str | float]]


class _Section(NamedTuple):
    """The tables of one result or response, and the number in their file names.

    `values` is a result and its header. Its table is built last, as it depends on the layout.
    """

    label: str
    number: int
    matrices: list[HepdataMatrix]
    tables: dict[str, HepdataTable]
    values: tuple[Result, dict[str, str]] | None = None


class _Layout(NamedTuple):
    """The largest tables of required and of optional matrices, and what is omitted."""

    max_row_count: float
    max_optional_row_count: float
    max_optional_bytes: float = math.inf
    is_grouped: bool = False

    def includes(self, matrix: HepdataMatrix) -> bool:
        return not matrix.is_optional or matrix.array_bytes <= self.max_optional_bytes

    def has_table(self, matrix: HepdataMatrix) -> bool:
        max_count = self.max_optional_row_count if matrix.is_optional else self.max_row_count
        return matrix.element_count <= max_count


@report_progress("Writing HEPData")
def write_hepdata(
    result: Result | Mapping[str, Result],
    directory: FilePath,
    *,
    response: ResponsesLike = None,
    title: str = "",
    quantity: str | None = None,
    units: str = "",
    comment: str = "",
    keywords: Keywords | None = None,
) -> None:
    """Write a HEPData submission at full precision.

    Each result gives tables of its values with every source of uncertainty, of its total and its
    statistical covariance, and of any smearing matrix. A table above HEPData's size limit is split,
    and large matrices are attached as ``.npy`` files. If the upload is still too large, matrices
    other than the total covariance are omitted, and then the systematics are summed by group, with
    a warning. An unmeasured bin is written as a dash. TLatex is converted to LaTeX.
    ``hepunfold.json`` contains the settings and versions.

    Parameters
    ----------
    result
        A result, or ``{table name: result}``. A joined result gives the tables of each part, and
        the covariances of all their bins.
    directory
        The output directory. The tables of an earlier submission in it are replaced, and other
        files are preserved.
    response
        A response, or ``{channel: response}``, to publish with its efficiency and acceptance.
    title
        The first sentence of each table's description.
    quantity, units
        The header of the values of the first result, and of all others in the same units.
    comment
        The comment on the whole submission.
    keywords
        Lists under HEPData's names: ``cmenergies``, ``observables``, ``reactions``, ``phrases``.
    """
    files = build_submission_files(
        label_results(result),
        response=response,
        title=title,
        quantity=quantity,
        units=units,
        comment=comment,
        keywords=keywords,
    )
    write_submission_files(files, directory)


def build_submission_files(
    results: Mapping[str, Result],
    *,
    response: ResponsesLike = None,
    title: str = "",
    quantity: str | None = None,
    units: str = "",
    comment: str = "",
    keywords: Keywords | None = None,
    max_table_bytes: int = MAX_TABLE_BYTES,
    max_submission_bytes: int = MAX_SUBMISSION_BYTES,
) -> dict[str, bytes]:
    """Return the content of each file by its name. `write_hepdata` describes the parameters."""
    keyword_entries = _build_keyword_entries(keywords or DEFAULT_KEYWORDS)
    for result in results.values():
        check_bin_count(result.binning.size)
    title = convert_tlatex_to_latex(title)
    description_prefix = f"{title.rstrip('.')}. " if title else ""
    submission_entry = {
        "comment": convert_tlatex_to_latex(comment) or title or "Unfolded with hepunfold.",
        "additional_resources": [
            {"location": MANIFEST_FILE, "description": "The settings and versions of the unfolding"}
        ],
    }
    metadata = {label: build_result_metadata(result) for label, result in results.items()}

    sections = _list_sections(results, label_responses(response), quantity, units)
    error_count = sum(item.binning.size * len(item.uncertainties) for item in results.values())
    for layout in _list_layouts(sections, error_count, max_submission_bytes):
        files, entries = _build_data_files(sections, layout, max_table_bytes)
        for entry in entries:
            entry["description"] = description_prefix + entry["description"]
            entry["keywords"] = keyword_entries
        files |= {
            "submission.yaml": "---\n".join(map(dump_yaml, [submission_entry, *entries])).encode(),
            MANIFEST_FILE: json.dumps({"files": [*files], "results": metadata}, indent=1).encode(),
        }
        byte_count = sum(map(len, files.values()))
        if byte_count <= max_submission_bytes:
            _warn_about_omissions(sections, layout, max_submission_bytes)
            return files
    raise InputError(
        f"The HEPData submission has {byte_count:,} bytes, which is too large to upload; the limit "
        f"is {max_submission_bytes:,}. Write fewer results, bins or systematics."
    )


def write_submission_files(files: Mapping[str, bytes], directory: FilePath) -> None:
    """Write `files`, and delete the previous tables, as HEPData rejects unlisted files."""
    previous_tables = _iterate_previous_tables(Path(directory).expanduser())
    with atomic_write(directory, obsolete_files=previous_tables) as temporary_directory:
        temporary_directory.mkdir()
        for file_name, content in files.items():
            (temporary_directory / file_name).write_bytes(content)


def _list_sections(
    results: Mapping[str, Result],
    responses: Mapping[str, Response],
    quantity: str | None,
    units: str,
) -> list[_Section]:
    sections: list[_Section] = []
    first_kind = None
    for label, result in results.items():
        prefix = f"{label}, " if len(results) > 1 else ""
        parts = {prefix + name: part for name, part in result.parts.items()}
        for name, part in split_joined_results(parts or {label: result}).items():
            kind = describe_quantity(part)
            first_kind = first_kind or kind
            titles = (quantity, units) if kind == first_kind else (None, "")
            header = build_values_header(part, *titles)
            matrices = [*list_result_matrices(part, header)]
            sections.append(_Section(name, len(sections) + 1, matrices, {}, (part, header)))
        if parts:
            matrices = [*list_joint_matrices(result)]
            sections.append(_Section(label or JOINED_LABEL, len(sections) + 1, matrices, {}))
    for number, (channel, response) in enumerate(responses.items(), 1):
        matrices = [build_response_matrix(response)]
        sections.append(_Section(channel, number, matrices, build_response_tables(response)))
    return sections


def _list_layouts(sections: list[_Section], error_count: int, max_bytes: int) -> list[_Layout]:
    """Return the layouts that may fit in `max_bytes`, the fullest first."""
    compact = _Layout(MAX_RECOMMENDED_ROW_COUNT, MAX_RECOMMENDED_ROW_COUNT)
    minimal = compact._replace(max_optional_bytes=0)
    matrices = [matrix for section in sections for matrix in section.matrices]

    def may_fit(layout: _Layout) -> bool:
        matrix_bytes = sum(
            MIN_MATRIX_ROW_BYTES * matrix.element_count
            if layout.has_table(matrix)
            else matrix.array_bytes
            for matrix in filter(layout.includes, matrices)
        )
        error_bytes = 0 if layout.is_grouped else MIN_ERROR_BYTES * error_count
        return error_bytes + matrix_bytes <= max_bytes

    full = _Layout(math.inf, MAX_OPTIONAL_ROW_COUNT)
    layouts = [
        full,
        compact,
        compact._replace(max_optional_bytes=SMALL_MATRIX_BYTES),
        minimal,
        compact._replace(is_grouped=True),
    ]
    return [*filter(may_fit, layouts), minimal._replace(is_grouped=True)]


def _build_data_files(
    sections: list[_Section], layout: _Layout, max_table_bytes: int
) -> tuple[dict[str, bytes], list[Record]]:
    """Return the files of `sections`, and the entry of each table in ``submission.yaml``.

    A matrix that is too large for a table is a resource of the first table of its section, or of
    the preceding table if there is none.
    """
    files: dict[str, bytes] = {}
    entries: list[Record] = []
    for section in sections:
        tables, resources = dict(section.tables), []
        if section.values:
            tables["values"] = build_values_table(*section.values, layout.is_grouped)
        for matrix in filter(layout.includes, section.matrices):
            if layout.has_table(matrix):
                tables[matrix.kind] = matrix.build_table()
                continue
            location = f"{matrix.kind}_{section.number}.npy"
            files[location], description = matrix.serialize_array()
            resources.append({"location": location, "description": description})
        name_prefix, first_index = _format_name_prefix(section.label, section.number), len(entries)
        for kind, table in tables.items():
            parts = list(table.serialize_parts(max_table_bytes))
            for part_number, content in enumerate(parts, 1):
                name, file_stem = name_prefix + table.name, f"{kind}_{section.number}"
                if len(parts) > 1:
                    name, file_stem = f"{name} {part_number}", f"{file_stem}_{part_number}"
                data_file = f"{file_stem}.yaml"
                files[data_file] = content.encode()
                entries.append(
                    {"name": name, "description": table.description, "data_file": data_file}
                )
        if resources:
            entry = entries[min(first_index, len(entries) - 1)]
            entry["additional_resources"] = entry.get("additional_resources", []) + resources
    return files, entries


def _warn_about_omissions(sections: list[_Section], layout: _Layout, max_bytes: int) -> None:
    matrices = (matrix for section in sections for matrix in section.matrices)
    names = dict.fromkeys(matrix.name.lower() for matrix in matrices if not layout.includes(matrix))
    clauses = [f"it omits: {', '.join(names)}"] if names else []
    if layout.is_grouped:
        clauses.append("the systematics are added in quadrature by group")
    if clauses:
        warn(
            f"The complete HEPData submission would exceed {max_bytes:,} bytes, so "
            f"{'; and '.join(clauses)}. The total covariance is complete, and write_json lists "
            "each signed shift."
        )


def _build_keyword_entries(keywords: Keywords) -> list[dict[str, object]]:
    for name in keywords:
        check_choice("keyword", name, KEYWORD_NAMES)
    return [
        {"name": name, "values": np.ravel(values).tolist()} for name, values in keywords.items()
    ]


def check_bin_count(bin_count: int) -> None:
    """Raise an `InputError` if a result with `bin_count` bins is too large for HEPData."""
    if bin_count > MAX_BIN_COUNT:
        raise InputError(
            f"The covariance of {bin_count:,} bins is too large for HEPData; the limit "
            f"is {MAX_BIN_COUNT:,}. Rebin or project the result, or write its slices()."
        )


def _format_name_prefix(label: str, result_number: int) -> str:
    if len(label) > MAX_LABEL_LENGTH:
        # The number keeps truncated labels unique.
        return f"{label[:TRUNCATED_LABEL_LENGTH]}... {result_number}: "
    return f"{label}: " if label else ""


def _iterate_previous_tables(directory: Path) -> Iterator[Path]:
    """Yield the table files that the manifest in `directory` lists, if it has a valid one."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        for name in json.loads((directory / MANIFEST_FILE).read_bytes())["files"]:
            if re.fullmatch(TABLE_FILE_PATTERN, name):
                yield directory / name
