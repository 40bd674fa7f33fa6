"""Read the events of an OmniFold configuration from trees."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import hepunfold as hu
from hepunfold.cli.builders import inherit_nominal_keys
from hepunfold.cli.dry_run import is_dry_run
from hepunfold.cli.input_schema import TreeInputConfig
from hepunfold.cli.omnifold_schema import (
    MeasuredEventsConfig,
    OmniFoldConfig,
    SimulatedEventsConfig,
    VariedEventsConfig,
)
from hepunfold.cli.systematics import resolve_background_name
from hepunfold.errors import InputError
from hepunfold.events.columns import flatten_events, flatten_pairs, match_objects
from hepunfold.events.event_sample import EventSample
from hepunfold.events.fill_expressions import FillExpressions
from hepunfold.events.trees import Chunk, map_tree_tasks
from hepunfold.families import QUADRATURE
from hepunfold.progress import track_progress
from hepunfold.typing import Array

COLUMN_KEYS = "values", "measured", "truth", "observables"  # expressions by name, in row order
PLACEHOLDER_EVENT_COUNT = 100  # enough to pass the validation of a sample


def read_measured_events(config: MeasuredEventsConfig, names: Sequence[str]) -> EventSample:
    """Return the events that pass the cut. `names` are the measured features."""
    _check_column_names(config.values, names, "values")
    sources = config.model_dump(include={"weight", "cut"})
    sources["values"] = [config.values[name] for name in names]
    expressions = FillExpressions(sources, {"values": len(names)})

    def read_chunk(chunk: Chunk) -> Iterator[Array]:
        values, weight = (
            expressions.evaluate_columns("values", chunk),
            expressions.evaluate_weight(chunk),
        )
        columns, weights, _ = flatten_events(values, weight, None)
        rows = np.array([*columns, weights], float)
        yield rows[:, ~np.isnan(rows).any(0)]

    *columns, weights = _read_rows(config, expressions, read_chunk, len(names))
    return EventSample(dict(zip(names, columns, strict=True)), weight=weights)


def read_simulated_events(configs: Sequence[SimulatedEventsConfig]) -> EventSample:
    """Return the events of all samples that pass the cuts at one level at least."""
    names = [list(getattr(configs[0], key)) for key in COLUMN_KEYS[1:]]
    rows = np.hstack([_read_simulated_rows(config, names) for config in configs])
    columns = iter(rows)
    measured, truth, observables = ({name: next(columns) for name in group} for group in names)
    return EventSample(measured, truth, rows[-1], observables)


def _read_simulated_rows(config: SimulatedEventsConfig, names: Sequence[Sequence[str]]) -> Array:
    """Return a row for each measured feature, truth feature and observable, and the weights."""
    for key, expected_names in zip(COLUMN_KEYS[1:], names, strict=True):
        _check_column_names(getattr(config, key), expected_names, key)
    measured_names, truth_names, observable_names = names
    sources = config.model_dump(include={"weight", "cut", "measured_cut", "truth_cut", "match"})
    sources["measured"] = [config.measured[name] for name in measured_names]
    sources["truth"] = [config.truth[name] for name in truth_names]
    sources["truth"] += [config.observables[name] for name in observable_names]
    counts = {side: len(sources[side]) for side in ("measured", "truth")}
    expressions = FillExpressions(sources, counts)

    def read_chunk(chunk: Chunk) -> Iterator[Array]:
        measured, truth = (expressions.evaluate_columns(side, chunk) for side in counts)
        depths = [column.ndim for column in truth]
        if max(depths) > max(depths[: len(truth_names)]):
            raise InputError("An observable is per object, but the truth features are per event.")
        weight, match = expressions.evaluate_weight(chunk), expressions.evaluate_match(chunk)
        weight = 1.0 if weight is None else weight
        for entries in (
            [flatten_pairs(measured, truth, weight)]
            if match is None
            else match_objects(measured, truth, weight, match)
        ):
            has_measured = ~np.isnan(entries.measured).any(0)
            has_truth = ~np.isnan(entries.truth[: len(truth_names)]).any(0)
            rows = np.array([*entries.measured, *entries.truth, entries.weights], float)
            yield rows[:, has_measured | has_truth]

    return _read_rows(config, expressions, read_chunk, sum(counts.values()))


def _read_rows(
    config: TreeInputConfig,
    expressions: FillExpressions,
    read_chunk: Callable[[Chunk], Iterator[Array]],
    column_count: int,
) -> Array:
    """Return ``rows[column, event]`` and a last row of weights. A dry run gets a placeholder."""
    if not config.files:
        raise InputError("Reading events from trees requires files.")

    def read_task(chunks: Iterator[Chunk]) -> list[Array]:
        return [] if is_dry_run.get() else [rows for chunk in chunks for rows in read_chunk(chunk)]

    branch_names = sorted(expressions.branch_names)
    tasks = map_tree_tasks(read_task, config.files, config.tree, branch_names, None)
    rows = np.hstack([np.empty((column_count + 1, 0)), *itertools.chain.from_iterable(tasks)])
    if is_dry_run.get():
        return np.tile(np.linspace(1, 2, PLACEHOLDER_EVENT_COUNT), (column_count + 1, 1))
    rows[-1] *= config.scale
    return rows


def _check_column_names(expressions: Mapping[str, str], names: Sequence[str], key: str) -> None:
    if set(expressions) != set(names):
        raise InputError(
            f"{key} has the names {list(expressions)}, but the first sample of response requires "
            f"{list(names)}."
        )


def complete_variation[Config: TreeInputConfig](
    samples: Sequence[Config], nominal_samples: Sequence[Config]
) -> list[Config]:
    """Copy the keys and the named expressions that `samples` omit from the nominal samples."""
    if len(samples) == 1 and not samples[0].files:
        samples = [samples[0]] * len(nominal_samples)  # the expressions apply to every sample
    if len(nominal_samples) == 1:
        nominal_samples = [nominal_samples[0]] * len(samples)
    if len(samples) != len(nominal_samples):
        return list(samples)
    completed_samples = []
    for sample, nominal in zip(samples, nominal_samples, strict=True):
        expressions = {}
        for key in type(nominal).model_fields.keys() & COLUMN_KEYS:
            expressions[key] = getattr(nominal, key) | getattr(sample, key)
            _check_column_names(expressions[key], list(getattr(nominal, key)), key)
        completed_samples.append(
            inherit_nominal_keys(sample, nominal).model_copy(update=expressions)
        )
    return completed_samples


def build_systematics(config: OmniFoldConfig) -> Iterator[hu.Systematic]:
    """Read the variations of one systematic at a time."""
    for name, entry in config.systematics.items():
        if entry.combine == QUADRATURE:
            for label, member in entry.members.items():
                inputs = _read_varied_inputs(name, [member], config)
                yield hu.Systematic(
                    f"{name}_{label}", **inputs, scale=entry.scale, group=entry.group or name
                )
            continue
        inputs = _read_varied_inputs(name, list(entry.members.values()) or [entry], config)
        yield hu.Systematic(
            name, **inputs, scale=entry.scale, group=entry.group, combine=entry.combine
        )


def _read_varied_inputs(
    name: str, members: Sequence[VariedEventsConfig], config: OmniFoldConfig
) -> dict[str, Any]:
    """Return the ``response``, ``background`` and ``data`` arguments of a `Systematic`."""
    feature_names = list(config.response[0].measured)

    def read_variations(
        variations: Mapping[str, MeasuredEventsConfig], nominal: MeasuredEventsConfig
    ) -> Iterator[EventSample]:
        for variation in variations.values():
            yield read_measured_events(complete_variation([variation], [nominal])[0], feature_names)

    responses: list[EventSample] = []
    data: list[EventSample] = []
    backgrounds: dict[str, list[EventSample]] = defaultdict(list)
    for member in track_progress(members, f"Reading {name}"):
        for samples in member.response.values():
            responses.append(read_simulated_events(complete_variation(samples, config.response)))
        data += read_variations(member.data, config.data)
        for label, variations in member.background.items():
            label = resolve_background_name(label, list(config.background), name)
            backgrounds[label] += read_variations(variations, config.background[label])
    return {"response": responses or None, "background": backgrounds or None, "data": data or None}
