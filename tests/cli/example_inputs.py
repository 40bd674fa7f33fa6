"""A three-bin unfolding problem for the tests of the commands."""

import hist
import numpy as np

EDGES = np.array([0.0, 1, 2, 4])
MIGRATION = np.array([[700.0, 100, 10], [150, 600, 90], [20, 120, 500]])  # [measured, truth]
TRUTH = np.array([1000.0, 1000, 800])
FAKES = np.array([30.0, 20, 10])
MEASURED = MIGRATION.sum(1) + FAKES
ACCEPTANCE = MIGRATION.sum(1) / MEASURED
PROBABILITIES = MIGRATION / TRUTH
DATA = np.array([950.0, 1000, 700])
DATA_COV = np.diag(DATA) + 300
BACKGROUND = np.array([60.0, 40, 20])


def build_histogram(values, variances=None):
    """Return a histogram with `EDGES` on each axis. The variances default to the values."""
    values = np.asarray(values, dtype=float)
    axes = [hist.axis.Variable(EDGES)] * values.ndim
    histogram = hist.Hist(*axes, storage=hist.storage.Weight())
    histogram[...] = np.stack([values, values if variances is None else variances], axis=-1)
    return histogram
