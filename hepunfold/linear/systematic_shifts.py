"""Propagation of systematics by the offset method: solve again for each variation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hepunfold.families import combine_shifts
from hepunfold.linear.products import apply_matrix
from hepunfold.linear.system import LinearSystem, Solver
from hepunfold.parallel import map_in_order
from hepunfold.problem import Dataset, Problem, ResolvedSystematic, Variation
from hepunfold.typing import Array, Executor

# The fraction of a variation in a central difference. Both its truncation error and its rounding
# error are then about 1e-8 of the shift.
DIFFERENCE_STEP = 1e-4


def propagate_systematics(
    solve: Solver,
    system: LinearSystem,
    values: Array,
    systematics: Sequence[ResolvedSystematic],
    reference_data: Dataset,
    executor: Executor | None,
    correction: Array | None = None,
) -> dict[str, Array]:
    """Return each systematic's shifts of the nominal `values`, as [variation, ..., truth bin].

    A variation of the data is applied as its difference from `reference_data`. The matrix
    `correction` multiplies each shift, before those of a family are combined.
    """
    variations = [variation for systematic in systematics for variation in systematic.variations]
    response_variations = [variation for variation in variations if variation.simulations]
    data_variations = [variation for variation in variations if not variation.simulations]

    solve_variation = partial(_solve_with_varied_response, solve, system, reference_data)
    solutions = map_in_order(solve_variation, response_variations, executor, "Unfolding variations")
    if data_variations:  # these have the nominal matrix, so they are solved in one batch
        varied_values = [
            _compute_equivalent_values(system, reference_data, variation)
            for variation in data_variations
        ]
        solutions.extend(solve(system.replace_observed_values(np.array(varied_values))))

    shift_by_variation = {
        variation: solution[..., : system.truth_bin_count] - values
        for variation, solution in zip(
            response_variations + data_variations, solutions, strict=True
        )
    }
    if correction is not None:
        shift_by_variation = {
            variation: apply_matrix(correction, shift)
            for variation, shift in shift_by_variation.items()
        }
    return {
        systematic.name: combine_shifts(
            np.array([shift_by_variation[key] for key in systematic.variations]), systematic.combine
        )
        for systematic in systematics
    }


def collect_background_shifts(problem: Problem) -> Array | None:
    """Return rows s whose sum of ``outer(s, s)`` is the covariance of the total background.

    Only the systematics that vary nothing but backgrounds contribute. Without any, return None.
    """
    rows = [
        sum(
            values - problem.backgrounds[name].values
            for name, values in variation.backgrounds.items()
        )
        / np.sqrt(len(systematic.variations))
        for systematic in problem.systematics
        for variation in systematic.variations
        if variation.backgrounds
        and not (variation.simulations or variation.data)
        and np.all(variation.signal_scale == 1)
    ]
    return np.array(rows) if rows else None


def _compute_equivalent_values(
    system: LinearSystem, reference_data: Dataset, variation: Variation
) -> Array:
    """Return the observed values that give the varied signal under the nominal background."""
    problem = system.problem
    signal = system.observed.values + problem.compute_data_shift(variation, reference_data)
    for name, background in problem.backgrounds.items():
        signal -= variation.backgrounds.get(name, background.values)
    return signal / variation.signal_scale + problem.background.values


def _solve_with_varied_response(
    solve: Solver, system: LinearSystem, reference_data: Dataset, variation: Variation
) -> Array:
    values = _compute_equivalent_values(system, reference_data, variation)
    problem = system.problem.apply_variation(Variation(simulations=variation.simulations))
    varied_system = system.replace_observed_values(values).replace_problem(problem)
    if not system.tunfold_conventions:
        return solve(varied_system)

    # A variation may have no fakes where the nominal response has some, and conversely.
    shared_unknowns = slice(min(system.unknown_count, varied_system.unknown_count))
    step = np.zeros(system.matrix.shape)
    step[:, shared_unknowns] = (
        varied_system.matrix[:, shared_unknowns] - system.matrix[:, shared_unknowns]
    )
    step *= DIFFERENCE_STEP * system.unknown_mask
    upper, lower = (solve(system.replace_matrix(system.matrix + sign * step)) for sign in (1, -1))
    varied_data_system = replace(system.replace_observed_values(values), problem=problem)
    return solve(varied_data_system) + (upper - lower) / (2 * DIFFERENCE_STEP)
