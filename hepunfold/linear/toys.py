"""Monte Carlo error propagation: the sample covariance of unfolded toys."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hepunfold.covariance import Covariance, FactoredCovariance
from hepunfold.linalg import compute_matrix_power, split_covariance, to_dense
from hepunfold.linear.products import append_columns
from hepunfold.linear.system import LinearSystem, Solver
from hepunfold.matrices import is_sparse, scale_columns, scale_rows, stack_rows
from hepunfold.parallel import map_in_order
from hepunfold.problem import Dataset
from hepunfold.response import MigrationCounts
from hepunfold.statistics import draw_weighted_counts
from hepunfold.typing import Array, Executor

TOYS_PER_TASK = 250  # each task has its own seed, so results do not depend on the executor
MAX_BATCH_CELLS = 100_000  # a batch of response toys of this size fits in the CPU cache
# Cells with at most this fraction of their truth bin's variance matter only in sums, which are
# normal by the central limit theorem. A two-point distribution is faster to draw than a Poisson.
MAX_MINOR_VARIANCE_FRACTION = 0.01


class _ToyTask(NamedTuple):
    toy_count: int
    rng: np.random.Generator


def estimate_toy_covariances(
    solve: Solver,
    system: LinearSystem,
    *,
    toy_count: int,
    seed: int,
    executor: Executor | None,
    solves_response_batches: bool,
) -> dict[str, Covariance]:
    """Return the sample covariance of the truth bins from each statistical source."""
    solver_by_source: dict[str, Callable[[_ToyTask], Array]] = {
        "data": partial(_solve_data_toys, solve, system)
    }
    if system.problem.response_errors:
        solver_by_source["response"] = partial(
            _solve_response_toys, solve, system, solves_response_batches
        )
    if system.problem.backgrounds:
        solver_by_source["background"] = partial(_solve_background_toys, solve, system)

    covariance_by_source: dict[str, Covariance] = {}
    for source, solve_toys in solver_by_source.items():
        tasks = [
            _ToyTask(
                min(TOYS_PER_TASK, toy_count - start),
                np.random.default_rng([seed, start, *source.encode()]),
            )
            for start in range(0, toy_count, TOYS_PER_TASK)
        ]
        solutions = np.concatenate(map_in_order(solve_toys, tasks, executor, "Unfolding toys"))
        truth = solutions[:, : system.truth_bin_count]
        factored = FactoredCovariance.from_factor((truth - truth.mean(0)) / np.sqrt(toy_count - 1))
        is_factor_smaller = toy_count < system.truth_bin_count
        covariance_by_source[source] = factored if is_factor_smaller else factored.toarray()
    return covariance_by_source


def draw_toy_values(data: Dataset, toy_count: int, rng: np.random.Generator) -> Array:
    """Draw toys with the mean and the covariance of `data`, as [toy, bin].

    Correlated bins are multivariate normal. Independent bins follow `draw_weighted_counts`.
    """
    if data.cov is None:
        return draw_weighted_counts(data.values, data.variances, rng, toy_count)[0]
    correlation_factor = compute_matrix_power(split_covariance(data.cov)[0], 0.5)
    noise = rng.standard_normal((toy_count, data.values.size)) @ correlation_factor
    return data.values + noise * np.sqrt(data.variances)


def _solve_data_toys(solve: Solver, system: LinearSystem, task: _ToyTask) -> Array:
    toys = draw_toy_values(system.expected, task.toy_count, task.rng)
    return solve(system.replace_observed_values(toys))


def _solve_background_toys(solve: Solver, system: LinearSystem, task: _ToyTask) -> Array:
    background = system.problem.background
    toys, _ = draw_weighted_counts(
        background.values, background.variances, task.rng, task.toy_count
    )
    fluctuations = toys - background.values
    return solve(system.replace_observed_values(system.expected.values - fluctuations))


def _solve_response_toys(
    solve: Solver, system: LinearSystem, solves_batches: bool, task: _ToyTask
) -> Array:
    if system.is_sparse:
        solves_batches = False
    elif any(is_sparse(simulation.counts) for simulation in system.problem.simulations):
        simulations = [simulation.to_dense() for simulation in system.problem.simulations]
        system = replace(system, problem=system.problem.replace_simulations(simulations))
    batch_size = max(MAX_BATCH_CELLS // system.matrix.size, 1)
    generators = [
        _draw_cell_batches(simulation, task, batch_size)
        for simulation in system.problem.simulations
    ]
    solutions = []
    for batch_by_channel in zip(*generators, strict=True):
        toys = [batch_by_channel] if solves_batches else zip(*batch_by_channel, strict=True)
        for sumw_by_channel in toys:
            solution = solve(_build_toy_system(system, sumw_by_channel))
            solutions.append(solution[..., : system.truth_bin_count])
    return np.vstack(solutions)


def _draw_cell_batches(
    simulation: MigrationCounts, task: _ToyTask, batch_size: int
) -> Iterator[Array]:
    """Yield batches of toys of ``simulation.sumw``. Minor cells move by plus or minus one sigma."""
    sumw, sumw2 = simulation.sumw, simulation.sumw2
    is_minor = simulation.find_minor_cells(MAX_MINOR_VARIANCE_FRACTION)
    major_cells = np.nonzero(~is_minor & (sumw2 != 0))
    major_toys, _ = draw_weighted_counts(
        sumw[major_cells], sumw2[major_cells], task.rng, task.toy_count
    )
    minor_errors = np.sqrt(sumw2 * is_minor)
    lower_values, separations = sumw - minor_errors, 2 * minor_errors
    for major_batch in np.split(major_toys, range(batch_size, task.toy_count, batch_size)):
        is_upper = task.rng.integers(2, size=(len(major_batch), *sumw.shape), dtype=bool)
        batch = separations * is_upper
        batch += lower_values
        batch[:, *major_cells] = major_batch
        yield batch


def _build_toy_system(system: LinearSystem, sumw_by_channel: Sequence[Array]) -> LinearSystem:
    """Return the system for one toy of each channel's simulation, or for a batch of them."""
    problem = system.problem
    toy_simulations = tuple(
        simulation.replace_cells(sumw)
        for simulation, sumw in zip(problem.simulations, sumw_by_channel, strict=True)
    )
    if problem.response_errors == "full":
        toy_problem = problem.replace_simulations(toy_simulations)
        return system.replace_problem(toy_problem)

    # With response_errors="cells", the truth totals and the fakes stay nominal.
    probabilities = stack_rows(
        [
            scale_columns(
                toy.counts, channel.compute_count_weights(np.ones(system.truth_bin_count))
            )
            for channel, toy in zip(problem.channels, toy_simulations, strict=True)
        ]
    )
    fakes = to_dense(system.matrix[:, system.truth_bin_count :])
    matrix = append_columns(probabilities, fakes * np.ones((*probabilities.shape[:-1], 1)))
    return system.replace_matrix(
        scale_columns(scale_rows(matrix, system.measured_bin_mask), system.unknown_mask)
    )
