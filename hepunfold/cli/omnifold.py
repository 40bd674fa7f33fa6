"""Run an analysis with ``method: omnifold``: read the trees, train once, write each spectrum."""

import os
from collections import Counter
from typing import TYPE_CHECKING

import hepunfold as hu
from hepunfold.binning import Binning
from hepunfold.cli.added_uncertainties import add_uncertainties
from hepunfold.cli.builders import build_binning
from hepunfold.cli.dry_run import skip_tree_entries
from hepunfold.cli.omnifold_inputs import (
    build_systematics,
    complete_variation,
    read_measured_events,
    read_simulated_events,
)
from hepunfold.cli.omnifold_schema import METHOD_NAME, ClosureConfig, OmniFoldConfig
from hepunfold.cli.pipeline import (
    Measurement,
    build_placeholder_result,
    build_provenance,
    finalize_result,
)
from hepunfold.cli.writers import (
    check_not_an_input,
    check_output_settings,
    check_outputs,
    write_outputs,
)
from hepunfold.errors import InputError
from hepunfold.events.event_sample import EventSample
from hepunfold.inputs import split_path
from hepunfold.outputs.atomic_write import check_writable
from hepunfold.outputs.event_weights import check_event_weights_path
from hepunfold.outputs.metadata import get_library_versions
from hepunfold.outputs.store import find_replaced_keys
from hepunfold.table import MAX_ROWS
from hepunfold.typing import Array, Record

if TYPE_CHECKING:
    from hepunfold.studies import Study

REWEIGHT_COLUMN = "reweight"


def check_analysis(config: OmniFoldConfig) -> None:
    """Validate the inputs without reading entries of trees, and the outputs."""
    _check_output_paths(config)
    with skip_tree_entries():
        _read_inputs(config)
        for study in config.studies.values():
            _read_study_inputs(study, config)
    for name, binning in _build_binnings(config).items():
        output_config = config.build_output_config(config.spectra[name])
        result = build_placeholder_result(binning, METHOD_NAME, output_config.result)
        check_output_settings(output_config, _build_measurement(result, {}))


def run_analysis(config: OmniFoldConfig) -> tuple[str, list[str], bool]:
    """Return the summary, the paths that were written, and whether a study failed."""
    provenance = build_provenance(config.build_output_config())
    omnifold, data = _read_inputs(config)
    assert data.measured is not None
    unfolded = omnifold.unfold(data.measured, data.weight)
    provenance["versions"] = get_library_versions()  # with those that the training imported
    # The weights are written first, so that an error in a spectrum does not lose the training.
    if config.outputs.unfolded:
        hu.save(unfolded, config.outputs.unfolded, provenance=provenance)
    if config.outputs.weights:
        hu.write_event_weights(unfolded, config.outputs.weights)
    output_paths = list(config.outputs.model_dump(exclude_none=True).values())

    results = {}
    for name, binning in _build_binnings(config).items():
        steps = config.spectra[name].result
        result = add_uncertainties(unfolded.result(binning), steps.uncertainties)
        results[name] = finalize_result(result, steps, provenance)
    studies = {name: _run_study(item, omnifold, config) for name, item in config.studies.items()}
    summaries = [repr(unfolded)]
    for name, result in results.items():
        measurement = _build_measurement(result, studies, provenance)
        paths = write_outputs(config.build_output_config(config.spectra[name]), measurement)
        output_paths += paths
        if name != list(results)[-1]:
            measurement.studies = {}  # the verdicts are printed once
        summaries.append(f"{name}: {measurement.format_summary(MAX_ROWS if paths else None)}")
    has_failed_study = any(study.passed is False for study in studies.values())
    return "\n\n".join(summaries), output_paths, has_failed_study


def _check_output_paths(config: OmniFoldConfig) -> None:
    paths = list(config.outputs.model_dump(exclude_none=True).values())
    for path in paths:
        check_writable(file := split_path(path)[0])
        check_not_an_input(
            file, [input_file for input_file, _ in config.build_output_config().inputs]
        )
    if config.outputs.unfolded:
        find_replaced_keys(config.outputs.unfolded, "Unfolded", ())
    for spectrum in config.spectra.values():
        check_outputs(config.build_output_config(spectrum))
        paths += spectrum.outputs.path_by_kind.values()
    if weights_path := config.outputs.weights:
        check_event_weights_path(weights_path)
        # The tree needs a file of its own.
        paths = [
            file if _is_same_path(file := split_path(path)[0], weights_path) else path
            for path in paths
        ]
    for path, count in Counter(map(os.path.realpath, paths)).items():
        if count > 1:
            raise InputError(f"{count} outputs would be written to {path!r}. Rename all but one.")


def _is_same_path(first: str, second: str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def _read_inputs(config: OmniFoldConfig) -> tuple[hu.OmniFold, EventSample]:
    """Return the model and the data."""
    simulation, names = read_simulated_events(config.response), list(config.response[0].measured)
    assert simulation.measured is not None and simulation.truth is not None
    [options] = config.method.values()
    omnifold = hu.OmniFold(
        simulation.measured,
        simulation.truth,
        simulation.weight,
        background={
            name: read_measured_events(item, names) for name, item in config.background.items()
        },
        observables=simulation.observables,
        systematics=build_systematics(config),
        seed=config.seed,
        **options,
    )
    return omnifold, read_measured_events(config.data, names)


def _build_binnings(config: OmniFoldConfig) -> dict[str, Binning]:
    binnings = {name: build_binning(item.binning) for name, item in config.spectra.items()}
    return {name: binning for name, binning in binnings.items() if binning is not None}


def _read_study_inputs(
    study: ClosureConfig, config: OmniFoldConfig
) -> tuple[EventSample | None, Array | None]:
    """Return the arguments ``sample`` and ``reweight`` of the closure test."""
    samples = complete_variation(study.sample, config.response) if study.sample else config.response
    factors = None
    if study.reweight:
        update = {"observables": {REWEIGHT_COLUMN: study.reweight}}
        events = read_simulated_events([sample.model_copy(update=update) for sample in samples])
        assert isinstance(events.observables, dict)
        factors = events.observables[REWEIGHT_COLUMN]
    return read_simulated_events(samples) if study.sample else None, factors


def _run_study(study: ClosureConfig, omnifold: hu.OmniFold, config: OmniFoldConfig) -> Study:
    sample, factors = _read_study_inputs(study, config)
    bins: dict[tuple[str, ...], Binning] = {}
    for binning in _build_binnings(config).values():
        # Of several binnings of the same observables, the first is tested.
        bins.setdefault(tuple(axis.name for axis in binning.axes), binning)
    return hu.studies.omnifold_closure(
        omnifold, bins, sample=sample, reweight=factors, level=study.level, seed=study.seed
    )


def _build_measurement(
    result: hu.Result, studies: dict[str, Study], provenance: Record | None = None
) -> Measurement:
    return Measurement(None, None, None, {METHOD_NAME: result}, studies, {}, provenance or {})
