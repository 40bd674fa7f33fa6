"""Record in an estimate what its correlation with other unfoldings depends on."""

from dataclasses import replace

import numpy as np

from hepunfold.problem import Dataset, Problem, ResolvedSystematic
from hepunfold.problem.free_rates import FreeRate
from hepunfold.result import Estimate
from hepunfold.result.lineage import InputSummary, compute_digest
from hepunfold.typing import Array


def add_input_summary(
    estimate: Estimate, nominal_problem: Problem, problem: Problem, data: Dataset
) -> Estimate:
    """Add the digests of the inputs, and mark the systematics that are pure normalizations.

    `problem` is `nominal_problem` with its shape correction and the parameters of its free rates.
    """
    response_digest = compute_digest(
        *(simulation.truth for simulation in nominal_problem.simulations),
        *(simulation.matched_measured for simulation in nominal_problem.simulations),
    )
    inputs = InputSummary(
        tuple(compute_digest(data.values[channel.bin_slice]) for channel in problem.channels),
        {
            "response": response_digest,
            "background": compute_digest(response_digest, nominal_problem.background.values),
        },
        tuple(item.name for item in problem.systematics if isinstance(item, FreeRate)),
    )
    normalizations = {
        systematic.name: relative_shifts
        for systematic in problem.systematics
        if systematic.name in estimate.shifts
        and (relative_shifts := _find_relative_shifts(systematic, problem)) is not None
    }
    return replace(estimate, inputs=inputs, normalizations=normalizations)


def _find_relative_shifts(systematic: ResolvedSystematic, problem: Problem) -> Array | None:
    """Return the relative change of the truth for each variation, if all only scale the signal."""
    relative_shifts = []
    for variation in systematic.variations:
        if variation.simulations or variation.backgrounds or variation.data:
            return None
        scales = np.broadcast_to(variation.signal_scale, problem.measured_bin_count)
        if np.ptp(scales := scales[problem.measured_bin_mask]):
            return None
        relative_shifts.append(1 / scales[0] - 1)
    return np.array(relative_shifts)
