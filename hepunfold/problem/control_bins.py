"""What the simulated signal contributes to the fitted bins in which it has no matched entries."""

from dataclasses import replace

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.problem.background import Background
from hepunfold.problem.dataset import Dataset
from hepunfold.problem.problem import Problem

BACKGROUND_NAME = "unmatched simulation"


def add_control_background(problem: Problem, data: Dataset) -> Problem:
    """Return the problem with one more background, in the likelihood's bins without signal.

    It holds the fakes that the fake model cannot predict there, scaled like the signal of `data`.
    Its variance includes one simulated event, as a bin may have no matched entries by chance.
    """
    has_signal, fake_model = problem.measured_bin_mask, problem.fake_model
    is_control_bin = problem.likelihood_bin_mask & ~has_signal
    if not is_control_bin.any() or BACKGROUND_NAME in problem.backgrounds:
        return problem
    net_data = problem.subtract_background(data.mean_dataset.values) * has_signal
    simulated = problem.simulated_measured * has_signal
    values, variances = np.zeros((2, problem.measured_bin_count))
    for channel in problem.channels:
        simulation, bins = channel.simulation, channel.bin_slice
        signal_bins = bins if channel.has_signal else slice(None)
        scale = safe_divide(net_data[signal_bins].sum(), simulated[signal_bins].sum()).clip(0)
        values[bins] = scale * np.maximum(simulation.fakes, 0)
        if problem.response_errors:
            event_weight = safe_divide(simulation.count_variances.sum(), simulation.counts.sum())
            fake_variances = 0 if fake_model.is_subtracted else simulation.fake_variances
            variances[bins] = scale**2 * (event_weight**2 + fake_variances)
    background = Background(
        values * (is_control_bin & ~fake_model.predicted_bin_mask), variances * is_control_bin
    )
    if not (background.values.any() or background.variances.any()):
        return problem
    return replace(problem, backgrounds={**problem.backgrounds, BACKGROUND_NAME: background})
