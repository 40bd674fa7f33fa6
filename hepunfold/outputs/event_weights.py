"""Write OmniFold's events as a TTree, from which a reader can compute any spectrum and its errors.

docs/omnifold.md specifies the branches.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import uproot

from hepunfold.errors import InputError
from hepunfold.families import ENVELOPE, REPLICAS
from hepunfold.inputs.root_files import list_keys, split_path
from hepunfold.outputs.atomic_write import atomic_write
from hepunfold.progress import report_progress
from hepunfold.ratios.folds import FOLD_COUNT
from hepunfold.ratios.omnifold_result import Unfolded, compute_replica_shifts
from hepunfold.ratios.omnifold_variation import TruthEvents, VariedWeights
from hepunfold.systematics import REGULARIZATION_SOURCE
from hepunfold.typing import Array, FilePath, Record

TREE_KEY, SOURCES_KEY = "events", "sources"
BASKET_ENTRY_COUNT = 50_000  # bounds the memory for several hundred branches


class _Source(NamedTuple):
    """A source's branches. Its variance is `factor` times the sum of their squared shifts."""

    branches: list[str]
    factor: float
    is_centered: bool = False
    is_envelope: bool = False
    group: str | None = None


@report_progress("Writing event weights")
def write_event_weights(unfolded: Unfolded, path: FilePath) -> None:
    """Write the truth-level events, with a weight for each replica, member and variation.

    The file has the TTree ``events``, and the JSON string ``sources``, which lists the branches of
    each source of uncertainty. Together they give the values and errors of `Unfolded.result`.

    Parameters
    ----------
    unfolded
        The result of `OmniFold.unfold`.
    path
        A ROOT file. An earlier file of event weights is replaced.

    Raises
    ------
    InputError
        If two branches would have one name, the file has other keys, or the write fails.
    """
    if not isinstance(unfolded, Unfolded):
        raise InputError(f"Pass the result of OmniFold.unfold, not a {type(unfolded).__name__}.")
    columns = _WeightColumns(unfolded)
    schema, observables = unfolded.simulated.truth_features, unfolded.simulated.observables
    feature_names = schema.names or [f"truth_{index}" for index in range(schema.count)]
    value_names = list(map(_convert_to_identifier, [*feature_names, *observables]))
    branches = [
        ("sample", np.int32),
        ("event_index", np.int64),
        *((name, np.float64) for name in value_names),
        *((name, np.float32) for name in columns.names),
    ]
    name, count = Counter(name for name, _ in branches).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"Two branches would have the name {name!r}. Rename a feature, an observable or a "
            "systematic."
        )
    with atomic_write(path) as temporary_path:
        check_event_weights_path(path)
        # uproot gets a stream, as it would let fsspec interpret the colons in a file name.
        with temporary_path.open("w+b") as stream, uproot.recreate(stream) as file:
            file[SOURCES_KEY] = json.dumps(columns.describe_sources(), indent=1)
            tree = file.mktree(TREE_KEY, dict(branches), title="OmniFold event weights")
            for sample_index, events in enumerate(columns.samples):
                values = [*events.features.T, *events.observables.values()]
                for start in range(0, len(events.indices), BASKET_ENTRY_COUNT):
                    rows = slice(start, start + BASKET_ENTRY_COUNT)
                    arrays = [
                        np.full(len(events.indices[rows]), sample_index),
                        events.indices[rows],
                        *(column[rows] for column in values),
                        *columns.compute_weights(events, rows),
                    ]
                    tree.extend(
                        {
                            name: array.astype(dtype)
                            for (name, dtype), array in zip(branches, arrays, strict=True)
                        }
                    )


def check_event_weights_path(path: FilePath) -> None:
    """Raise an `InputError` unless `path` is a new file, or one with only event weights."""
    file, key = split_path(path)
    if key:
        raise InputError(f"Event weights have a file of their own. Remove ':{key}' from the path.")
    is_filled = os.path.isfile(file) and os.path.getsize(file) > 0
    if is_filled and (keys := sorted(set(list_keys(file)) - {TREE_KEY, SOURCES_KEY})):
        raise InputError(
            f"{file!r} has a key {keys[0]!r} that would be lost. Write to another file."
        )


class _WeightColumns:
    """The weight branches: the result, the replicas, the members, the bias modes, the variations.

    Attributes
    ----------
    samples
        The nominal events, and those of each variation that has other events.
    """

    def __init__(self, unfolded: Unfolded) -> None:
        self._unfolded, events = unfolded, unfolded.truth_events
        self._variations: list[VariedWeights] = [
            varied for systematic in unfolded.systematics for varied in systematic.variations
        ]
        self.samples = [events, *(varied.events for varied in self._variations if varied.events)]
        self._bias_modes = np.empty((0, 0))
        if bias := unfolded.convergence.bias:
            weights = unfolded.table[events.indices, 0]
            self._bias_modes = bias.compute_modes(events.features, weights)
        self._sources = dict(self._list_sources())
        self.names = [
            "weight",
            *(name for item in self._sources.values() for name in item.branches),
        ]

    def describe_sources(self) -> Record:
        """Return the contents of the key ``sources``."""
        return {name: source._asdict() for name, source in self._sources.items()}

    def _list_sources(self) -> Iterator[tuple[str, _Source]]:
        unfolded = self._unfolded
        # The replicas of one source are consecutive.
        for name, count in Counter(unfolded.sources).items():
            names = _number_branches(f"bootstrap_{name}", count)
            yield name, _Source(["weight_smoothing"] if name == "smoothing" else names, 1 / count)
        if unfolded.sources:
            factor = 1 / (FOLD_COUNT * (FOLD_COUNT - 1))
            yield "ensemble", _Source(_number_branches("ensemble", FOLD_COUNT), factor, True)
        if mode_count := self._bias_modes.shape[1]:
            names = _number_branches(REGULARIZATION_SOURCE, mode_count)
            yield REGULARIZATION_SOURCE, _Source(names, 1.0)
        for item in unfolded.systematics:
            stem, count = _convert_to_identifier(f"weight_{item.name}"), len(item.variations)
            suffixes = range(count) if item.combine else ["up", "down"]
            names = [f"{stem}_{suffix}" for suffix in suffixes] if count > 1 else [stem]
            is_centered, is_envelope = item.combine == REPLICAS, item.combine == ENVELOPE
            factor = 1 / (count - is_centered)
            yield item.name, _Source(names, factor, is_centered, is_envelope, item.group)

    def compute_weights(self, events: TruthEvents, rows: slice) -> list[Array]:
        """Return each branch for `rows` of one of `samples`. It is zero in the other samples."""
        zeros, nominal_events = np.zeros(len(events.indices[rows])), self.samples[0]
        varied_weights = [
            varied.unit * varied.column[rows].astype(float)
            if (varied.events or nominal_events) is events
            else zeros
            for varied in self._variations
        ]
        if events is not nominal_events:
            return [zeros] * (len(self.names) - len(varied_weights)) + varied_weights
        return self._compute_nominal_weights(rows) + varied_weights

    def _compute_nominal_weights(self, rows: slice) -> list[Array]:
        unfolded, events = self._unfolded, self.samples[0]
        table = unfolded.unit * unfolded.table[events.indices[rows]].T.astype(float)
        [weights], members, replicas = np.split(table, [1, 1 + FOLD_COUNT])
        if not unfolded.sources:
            return [weights]
        columns = [weights, *(weights + compute_replica_shifts(members, replicas)), *members]
        if bias := unfolded.convergence.bias:
            log_biases = bias.basis.evaluate_series(events.features[rows], self._bias_modes)
            columns += list(weights * (1 + log_biases.T))
        return columns


def _number_branches(stem: str, count: int) -> list[str]:
    return [f"weight_{stem}_{index}" for index in range(count)]


def _convert_to_identifier(name: str) -> str:
    """Return a name that TTree::Draw and RDataFrame accept in an expression."""
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
