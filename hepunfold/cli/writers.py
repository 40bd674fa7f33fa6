"""Validate the output paths of an analysis, and write its outputs."""

import json
import logging
import os
import posixpath
import re
import tempfile
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import permutations
from pathlib import Path

import hepunfold as hu
from hepunfold.cli.figures import FIGURE_KINDS, write_analysis_figure
from hepunfold.cli.flags import FIGURE_SUFFIXES
from hepunfold.cli.pipeline import Measurement
from hepunfold.cli.schema import AnalysisConfig
from hepunfold.errors import InputError, check_choice
from hepunfold.inputs import split_path
from hepunfold.outputs.atomic_write import atomic_write, check_writable
from hepunfold.outputs.conversion import to_json_value
from hepunfold.outputs.store import (
    HEADER_KEY,
    Savable,
    find_obsolete_keys,
    find_replaced_keys,
    join_root_path,
    save_objects,
)
from hepunfold.progress import report_progress
from hepunfold.typing import Record

# The outputs that `hepunfold.save` writes, and their classes.
SAVED_CLASS_BY_OUTPUT = {"result": "Result", "response": "Response", "unfolder": "Unfolder"}
RESULT_KEYS = "unfolded", "covariance"

_logger = logging.getLogger(__name__)


def check_outputs(config: AnalysisConfig) -> None:
    """Raise an `InputError` if an output is not writable, or would overwrite other data."""
    path_by_kind = config.outputs.path_by_kind
    for first_kind, second_kind in permutations(path_by_kind, 2):
        if _are_overlapping(config, first_kind, second_kind):
            raise InputError(
                f"The {first_kind} output {path_by_kind[first_kind]!r} and the {second_kind} "
                f"output {path_by_kind[second_kind]!r} would both be written to the same path. "
                "Rename one."
            )
    input_files = [file for file, _ in config.inputs]
    for kind, path in path_by_kind.items():
        check_writable(_get_output_file(kind, path), is_directory=kind == "hepdata")
        if kind in FIGURE_KINDS:
            check_choice("figure format", Path(path).suffix.lower(), FIGURE_SUFFIXES)
        if kind in SAVED_CLASS_BY_OUTPUT:
            _check_root_output(config, kind, path)
        elif kind == "hepdata":
            for file in Path(path).glob("*"):
                if _is_submission_file(file.name):
                    check_not_an_input(str(file), input_files)
        else:
            check_not_an_input(path, input_files)


def check_output_settings(config: AnalysisConfig, placeholder: Measurement) -> None:
    """Write the outputs that interpret labels and keywords to a temporary directory."""
    with tempfile.TemporaryDirectory() as directory:
        for kind, path in config.outputs.path_by_kind.items():
            if kind in ("hepdata", "latex", "plot", "report"):
                _write_output(kind, f"{directory}/{kind}{Path(path).suffix}", config, placeholder)


def _check_root_output(config: AnalysisConfig, kind: str, path: str) -> None:
    """Accept an output in an input file only as a directory that replaces no input."""
    file = split_path(path)[0]
    key_names = RESULT_KEYS if kind == "result" else ()
    replaced_keys = set()
    for object_path in _list_object_paths(config, kind, path):
        directory = _get_directory(object_path)
        inputs = [input_file for input_file, key in config.inputs if directory in ("", key)]
        check_not_an_input(file, inputs)
        replaced_keys.update(
            find_replaced_keys(object_path, SAVED_CLASS_BY_OUTPUT[kind], key_names)
        )
    replaced_keys.update(find_obsolete_keys(file, partial(_is_from_earlier_run, kind, path)))
    inputs = [input_file for input_file, key in config.inputs if key.split(";")[0] in replaced_keys]
    check_not_an_input(file, inputs)


def _are_overlapping(config: AnalysisConfig, kind: str, other_kind: str) -> bool:
    """Return True if the output `other_kind` is at, or below, a path that `kind` writes."""
    path, other_path = (config.outputs.path_by_kind[key] for key in (kind, other_kind))
    file = Path(_get_output_file(kind, path)).resolve()
    other_file = Path(_get_output_file(other_kind, other_path)).resolve()
    if file in other_file.parents:
        return kind != "hepdata" or _is_submission_file(other_file.relative_to(file).parts[0])
    if file != other_file and not _is_same_file(str(file), str(other_file)):
        return False
    if not {kind, other_kind} <= SAVED_CLASS_BY_OUTPUT.keys():
        return True
    directories = {_get_directory(item) for item in _list_object_paths(config, kind, path)}
    key_names = [HEADER_KEY, *(RESULT_KEYS if kind == "result" else ())]
    keys = {posixpath.join(directory, name) for directory in directories for name in key_names}
    other_directories = map(_get_directory, _list_object_paths(config, other_kind, other_path))
    return not (directories | keys).isdisjoint(other_directories)


def _is_from_earlier_run(kind: str, path: str, header: Record) -> bool:
    """Return True if a run whose output `kind` had the directory of `path` wrote `header`."""
    match header["provenance"]:
        case {"configuration": {"outputs": dict(path_by_kind)}}:
            earlier_path = path_by_kind.get(kind)
        case {"configuration": {"outputs": str(result_path)}}:
            earlier_path = result_path
        case _:
            return False
    return (
        header["kind"] == SAVED_CLASS_BY_OUTPUT[kind]
        and isinstance(earlier_path, str)
        and _get_directory(earlier_path) == _get_directory(path)
    )


def _get_output_file(kind: str, path: str) -> str:
    return split_path(path)[0] if kind in SAVED_CLASS_BY_OUTPUT else path


def _get_directory(path: str) -> str:
    """Return the directory within the file of ``file.root:dir``, without redundant slashes."""
    return "/".join(filter(None, split_path(path)[1].split("/")))


def _is_submission_file(name: str) -> bool:
    from hepunfold.outputs.hepdata import MANIFEST_FILE, TABLE_FILE_PATTERN

    is_table = re.fullmatch(TABLE_FILE_PATTERN, name) is not None
    return is_table or name in ("submission.yaml", MANIFEST_FILE)


def _is_same_file(first: str, second: str) -> bool:
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)


def check_not_an_input(output_file: str, input_files: Iterable[str]) -> None:
    """Raise an `InputError` if `output_file` is one of `input_files`, or a link to one."""
    if any(_is_same_file(output_file, file) for file in input_files):
        raise InputError(f"The output {output_file!r} is one of the inputs. Write to another file.")


def write_outputs(config: AnalysisConfig, measurement: Measurement) -> list[str]:
    """Write each configured output, and return their paths."""
    path_by_kind = config.outputs.path_by_kind
    for kind, path in path_by_kind.items():
        _logger.info("Writing %s", path)
        with report_progress(f"Output {kind}"):
            _write_output(kind, path, config, measurement)
    return list(path_by_kind.values())


def _write_output(kind: str, path: str, config: AnalysisConfig, measurement: Measurement) -> None:
    result, response = measurement.main_result, measurement.response
    studies = list(measurement.studies.values())
    quantity, units = config.result.quantity, config.result.units

    def save_all(objects: Iterable[Savable | None]) -> None:
        items = zip(_list_object_paths(config, kind, path), objects, strict=True)
        # A control region has None for its response.
        object_by_path = {item_path: item for item_path, item in items if item is not None}
        is_obsolete = partial(_is_from_earlier_run, kind, path)
        save_objects(object_by_path, measurement.provenance, is_obsolete=is_obsolete)

    match kind:
        case "result":
            save_all((measurement.results | measurement.other_results).values())
        case "response":
            by_channel: Mapping[str, Savable | None] = (
                response if isinstance(response, dict) else {"": response}
            )
            save_all(map(by_channel.get, config.channel_by_name))
        case "unfolder":
            save_all([measurement.unfolder])
        case "report":
            hu.write_report(
                measurement.results if len(measurement.results) > 1 else result,
                path,
                studies=studies,
                response=response,
                unfolder=measurement.unfolder,
                data=measurement.data,
                predictions=measurement.predictions,
                fit=measurement.fit,
                title=config.title or "Unfolding report",
                experiment=config.experiment,
                quantity=quantity,
                units=units,
            )
        case "hepdata":
            hu.write_hepdata(
                measurement.published_results or result,
                path,
                title=config.title,
                response=response,
                quantity=quantity,
                units=units,
                keywords=config.result.keywords,
            )
        case "histfactory":
            assert measurement.unfolder and measurement.data  # the schema requires them
            hu.write_histfactory(measurement.unfolder, measurement.data, path)
        case "latex":
            published = measurement.published_results or result
            hu.write_latex(published, path, title=config.title, quantity=quantity, units=units)
        case _ if kind in FIGURE_KINDS:
            write_analysis_figure(kind, path, config, measurement)
        case "fit":
            assert measurement.fit  # the schema requires it
            _write_fit(measurement.fit, path, measurement.provenance)
        case "csv":
            hu.write_csv(result, path)
        case "json":
            hu.write_json(result, path, studies=studies)
        case _:
            raise NotImplementedError(f"There is no writer for the output {kind!r}.")


def _write_fit(fit: hu.ParameterFit, path: str, provenance: Record) -> None:
    totals = {"errors": fit.errors, "cov": fit.cov, "p_value": fit.chi2.p_value}
    document = {"values": fit.values} | totals | fit.to_record() | {"provenance": provenance}
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(to_json_value(document), indent=1), "utf-8")


def _list_object_paths(config: AnalysisConfig, kind: str, path: str) -> list[str]:
    """Return the path of each object: additional methods and channels get subdirectories."""
    if kind == "result":
        subdirectories = ["", *config.result_labels[1:]]
    elif kind == "response":
        subdirectories = list(config.channel_by_name)
    else:
        return [path]
    return [join_root_path(path, name) for name in subdirectories]
