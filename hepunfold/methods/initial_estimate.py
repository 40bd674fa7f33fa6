"""The rough unfolding from which the likelihood methods build their model and prior."""

from dataclasses import replace

import numpy as np

from hepunfold.methods.ibu import IterativeBayes
from hepunfold.problem import Dataset, Problem
from hepunfold.typing import Array

IBU_ITERATIONS = 4  # the conventional number, which gives a smooth and non-negative spectrum


def compute_initial_estimate(problem: Problem, data: Dataset) -> Array:
    """Unfold the positive part of the net data by IBU, for one dataset or many."""
    signal = np.maximum(problem.subtract_background(data.values) * problem.measured_bin_mask, 0)
    shape = (*signal.shape[:-1], problem.truth_binning.size)
    if not signal.any():
        return np.zeros(shape)
    signal_problem = replace(
        problem, backgrounds={}, systematics=(), response_errors=None, shape=None
    )
    ibu = IterativeBayes(problem=signal_problem, seed=0, iterations=IBU_ITERATIONS, errors=None)
    signal = np.atleast_2d(signal)
    return ibu.unfold_many(Dataset(signal, variances=signal)).values.reshape(shape)
