"""Propagate the bootstrap replicas of the data through a fit or a posterior, to first order."""

from functools import partial

import numpy as np

from hepunfold.inputs.replicas import Replicas
from hepunfold.likelihood.gaussian_approximation import STEP_ARRAY_COUNT, GaussianApproximation
from hepunfold.linalg import split_rows
from hepunfold.problem import Dataset
from hepunfold.typing import Array


def propagate_replicas(approximation: GaussianApproximation, data: Dataset) -> Replicas | None:
    """Return the replicas of the flat truth bins, with all nuisance parameters fitted again."""
    return data.replicas and data.replicas.transform(partial(_propagate_rows, approximation))


def _propagate_rows(approximation: GaussianApproximation, data_shifts: Array) -> Array:
    posterior = approximation.center.posterior
    parameters, measured_bins = posterior.parameters, posterior.model.measured_bin_indices
    yield_shifts = np.empty((len(data_shifts), parameters.yield_count))
    for rows in split_rows(len(data_shifts), STEP_ARRAY_COUNT * parameters.size):
        standardized = posterior.likelihood.standardize(data_shifts[rows][:, measured_bins])
        shifts = approximation.propagate_data_shifts(standardized)
        yield_shifts[rows] = shifts[:, parameters.yield_slice]
    return parameters.expand_to_truth_bins(yield_shifts)
