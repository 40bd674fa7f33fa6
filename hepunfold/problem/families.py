"""Replace the envelopes and the replicas of a problem by systematics with one parameter each."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from hepunfold.families import ENVELOPE, combine_shifts, compute_envelope_factors
from hepunfold.linalg import safe_divide
from hepunfold.problem.dataset import Dataset
from hepunfold.problem.problem import Problem
from hepunfold.problem.template_fit import estimate_reference_truth
from hepunfold.problem.variation import ResolvedSystematic, Variation
from hepunfold.problem.varied_signal import VariedSignal
from hepunfold.typing import Array


def split_families(problem: Problem, systematics: Collection[ResolvedSystematic]) -> Problem:
    """Return the problem in which each member of a family in `systematics` is a systematic."""
    return _replace_families(problem, systematics, lambda systematic: iter(systematic.variations))


def expand_families(problem: Problem, data: Dataset, truth: Array | None = None) -> Problem:
    """Return the problem in which each family is replaced by independent systematics.

    There is one for each member. In the measured bins, their sum in quadrature is the family's
    covariance for the spectrum `truth`, by default an estimate from `data`.
    """
    if not any(systematic.combine for systematic in problem.systematics):
        return problem
    data = data.mean_dataset
    truth = estimate_reference_truth(problem, data) if truth is None else truth
    return _replace_families(
        problem,
        problem.systematics,
        partial(_generate_components, VariedSignal(problem, truth), data),
    )


def _replace_families(
    problem: Problem,
    selected: Collection[ResolvedSystematic],
    generate_variations: Callable[[ResolvedSystematic], Iterator[Variation]],
) -> Problem:
    systematics: list[ResolvedSystematic] = []
    for item in problem.systematics:
        if not (item.combine and item in selected):
            systematics.append(item)
            continue
        systematics += (
            ResolvedSystematic(name, item.group, (variation,), item.constrain)
            for name, variation in zip(item.parameter_names, generate_variations(item), strict=True)
        )
    is_unchanged = len(systematics) == len(problem.systematics)
    return problem if is_unchanged else replace(problem, systematics=tuple(systematics))


def _generate_components(
    signal: VariedSignal, data: Dataset, systematic: ResolvedSystematic
) -> Iterator[Variation]:
    """Yield the members as changes of the measured bins, scaled to add in quadrature."""
    problem, members, nominal_signal = signal.problem, systematic.variations, signal.nominal[0]
    signals = np.array([signal.predict_varied(item)[0] * item.signal_scale for item in members])
    signal_changes = signals - nominal_signal
    data_changes = np.array([problem.compute_data_shift(item, data) for item in members])
    background_changes = {
        name: np.array([item.backgrounds.get(name, background.values) for item in members])
        - background.values
        for name, background in problem.backgrounds.items()
        if any(name in item.backgrounds for item in members)
    }
    # One factor for all inputs keeps the cancellations between them.
    total_changes = sum(background_changes.values(), signal_changes - data_changes)
    for changes in (signal_changes, data_changes, *background_changes.values()):
        if systematic.combine == ENVELOPE:
            changes *= compute_envelope_factors(total_changes)
        else:
            changes[:] = combine_shifts(changes, systematic.combine)
        changes /= np.sqrt(len(members))

    data_channel_indices = {index for item in members for index in item.data}
    for member_index, signal_change in enumerate(signal_changes):
        varied_data = data.values + data_changes[member_index]
        yield Variation(
            backgrounds={
                name: problem.backgrounds[name].values + changes[member_index]
                for name, changes in background_changes.items()
            },
            data={
                index: varied_data[problem.channels[index].bin_slice]
                for index in data_channel_indices
            },
            signal_scale=1 + safe_divide(signal_change, nominal_signal),
        )
