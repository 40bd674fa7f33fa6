"""Run the measurements of one configuration, then derive results from them and join them."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import hepunfold as hu
from hepunfold.cli.added_uncertainties import add_uncertainties
from hepunfold.cli.builders import load_object
from hepunfold.cli.combination_schema import JOINED_NAME, CombinationConfig, SavedResultConfig
from hepunfold.cli.pipeline import (
    Measurement,
    build_placeholder_measurement,
    build_provenance,
    finalize_result,
    run_analysis,
)
from hepunfold.cli.result_expressions import evaluate_results
from hepunfold.cli.schema import AnalysisConfig
from hepunfold.cli.theory import convert_from_operand, convert_to_operand
from hepunfold.cli.writers import check_outputs
from hepunfold.errors import InputError, warn
from hepunfold.events.expression_parser import parse_expression
from hepunfold.outputs.metadata import get_library_versions
from hepunfold.progress import report_progress
from hepunfold.result.functions import UndefinedResultError
from hepunfold.typing import Record

# Each configuration with the objects from which its outputs are written. The main one is last.
type Outcomes = list[tuple[AnalysisConfig, Measurement]]


def _check_all_outputs(config: CombinationConfig) -> None:
    """Raise an `InputError` if an output is not writable, or would overwrite other data."""
    configs = {**config.analyses, "the top level": config}
    for item in configs.values():
        check_outputs(item)
    paths = {
        name: {Path(path).resolve() for path in item.outputs.path_by_kind.values()}
        for name, item in configs.items()
    }
    for first, second in combinations(paths, 2):
        for path in paths[first] & paths[second]:
            raise InputError(
                f"Both {first} and {second} have the output {path.name!r}. Rename one."
            )


def run_combination(config: AnalysisConfig, is_check: bool) -> Outcomes:
    """Run or load each measurement, and evaluate ``derive`` and ``join``.

    With `is_check`, placeholders replace the unfoldings.
    """
    assert isinstance(config, CombinationConfig)
    _check_all_outputs(config)
    run_measurement = build_placeholder_measurement if is_check else run_analysis
    provenance = {} if is_check else build_provenance(config)
    results, measurements = {}, {}
    for name, item in config.measurements.items():
        if isinstance(item, SavedResultConfig):
            loaded = add_uncertainties(load_object(item.load, hu.Result), item.result.uncertainties)
            results[name] = finalize_result(loaded, item.result, provenance)
            continue
        with report_progress(f"Measurement {name}"):
            measurements[name] = run_measurement(item)
        results[name] = measurements[name].main_result
    provenance["versions"] = get_library_versions()  # with those that the methods imported
    results = _combine_results(config, results, provenance, is_check)

    predictions = {}
    for label in _list_common_predictions(config, measurements):
        try:
            by_name = {
                name: convert_to_operand(item.predictions[label], item.main_result)
                for name, item in measurements.items()
            }
            derived = _combine_results(config, by_name, None)[config.main_name]
            predictions[label] = convert_from_operand(derived)
        except InputError as error:
            warn(f"The prediction {label!r} is omitted. {error}")
    # A single result needs no label in HEPData.
    published_names = [] if config.join or len(config.derive) == 1 else list(config.derive)
    combined = Measurement(
        None,
        None,
        None,
        {config.main_name: results[config.main_name]},
        {
            f"{name}: {key}": study
            for name, measurement in measurements.items()
            for key, study in measurement.studies.items()
        },
        predictions,
        provenance,
        other_results={name: results[name] for name in config.result_labels[1:]},
        published_results={name: results[name] for name in published_names},
    )
    return [
        *((config.analyses[name], item) for name, item in measurements.items()),
        (config, combined),
    ]


def _combine_results(
    config: CombinationConfig,
    measured: Mapping[str, hu.Result],
    provenance: Record | None,
    is_check: bool = False,
) -> dict[str, hu.Result]:
    """Return `measured` with the derived results and the joined one.

    Predictions have no `provenance`, and do not get the added uncertainties.
    """
    results, is_prediction, provenance = dict(measured), provenance is None, provenance or {}
    for name, derived in config.derive.items():
        try:
            result = _evaluate_expression(derived.expression, results, is_check)
            if not is_prediction:
                result = add_uncertainties(result, derived.uncertainties)
            result = finalize_result(result, derived, provenance)
        except InputError as error:
            raise InputError(f"derive.{name}: {error}") from None
        if derived.quantity or derived.units:
            units = f" [{derived.units}]" if derived.units else ""
            result = replace(result, quantity=(derived.quantity or name) + units)
        results[name] = result
    if config.join:
        joined = hu.join_results({name: results[name] for name in config.join})
        results[JOINED_NAME] = replace(
            joined, settings={**joined.settings, "provenance": provenance}
        )
    return results


def _evaluate_expression(
    source: str, results: Mapping[str, hu.Result], is_check: bool
) -> hu.Result:
    try:
        return evaluate_results(source, results)
    except UndefinedResultError:
        if not is_check:
            raise
    # The values of placeholders are arbitrary, so a function such as log(a - b) may fail for them.
    return next(results[name] for name in results if name in parse_expression(source).branch_names)


def _list_common_predictions(
    config: CombinationConfig, measurements: Mapping[str, Measurement]
) -> list[str]:
    """Return the labels of the predictions that every measurement has. A saved one has none."""
    if len(measurements) < len(config.measurements):
        return []
    first, *others = (measurement.predictions for measurement in measurements.values())
    return [label for label in first if all(label in other for other in others)]
