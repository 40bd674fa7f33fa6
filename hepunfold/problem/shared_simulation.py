"""The statistics of one simulation that several channels use, such as two run periods.

The methods treat the channels' simulations as independent, which would count its events several
times. Channel c therefore gets the variances of its share w_c of the events, ``variances / w_c``,
with w_c proportional to its luminosity. Their mean, with the weights w_c, has the original ones.
"""

import math
from dataclasses import replace

import numpy as np

from hepunfold.problem.problem import Problem
from hepunfold.problem.variation import Variation
from hepunfold.response import MigrationCounts


def divide_shared_simulations(problem: Problem) -> Problem:
    """Return `problem` with each shared simulation, and its variations, divided among its users."""
    if not problem.response_errors or len(problem.channels) < 2:
        return problem
    fractions = problem.luminosity_fractions
    share_by_index = {
        index: fractions[index] / fractions[group].sum()
        for group in _group_channels(problem)
        if len(group) > 1
        for index in group
    }
    if not share_by_index:
        return problem

    def divide_counts(index: int, counts: MigrationCounts) -> MigrationCounts:
        if index not in share_by_index:
            return counts
        return counts.replace_cells(counts.sumw, counts.sumw2 / share_by_index[index])

    def divide_variation(variation: Variation) -> Variation:
        items = variation.simulations.items()
        return replace(
            variation, simulations={key: divide_counts(key, item) for key, item in items}
        )

    return replace(
        problem,
        channels=tuple(
            replace(channel, simulation=divide_counts(index, channel.simulation))
            for index, channel in enumerate(problem.channels)
        ),
        systematics=tuple(
            replace(item, variations=tuple(map(divide_variation, item.variations)))
            for item in problem.systematics
        ),
    )


def _group_channels(problem: Problem) -> list[list[int]]:
    """Group the indices of the channels whose simulations have the same events, at any scale."""
    groups: list[tuple[float, MigrationCounts, list[int]]] = []
    for index, channel in enumerate(problem.channels):
        counts = channel.simulation
        total, variance = counts.truth.sum(), counts.truth_variances.sum()
        if not (channel.has_signal and total > 0 and variance > 0):
            continue
        relative_error = np.sqrt(variance) / total
        for other_error, other, indices in groups:
            if (
                math.isclose(relative_error, other_error)
                and counts.counts.shape == other.counts.shape
                and other.is_close(counts * (other.truth.sum() / total))
            ):
                indices.append(index)
                break
        else:
            groups.append((relative_error, counts, [index]))
    return [indices for *_, indices in groups]
