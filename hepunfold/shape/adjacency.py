"""Test whether consecutive bins of an axis are adjacent, which global bin numbers are not."""

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.shape.resolution import AxisMatrix
from hepunfold.typing import Array

# Two consecutive columns are disjoint if they share this fraction of the entries that the
# resolution model predicts, and the prediction is above both of the following limits.
MAX_DISJOINT_RATIO = 0.15
MIN_SHARED_FRACTION, MIN_SHARED_ENTRIES = 0.01, 15

# A cell is isolated if it exceeds both adjacent rows by this factor and this many entries.
ISOLATION_RATIO, ISOLATION_ENTRIES = 5, 5
MAX_ISOLATED_FRACTION = 0.3  # of the entries outside the largest cell of each column

MAX_MISFIT = 0.3  # the mean total variation distance of the columns from the model
MISFIT_SIGMAS = 1.5  # differences within the statistical errors do not count


def describe_mismatch(matrix: AxisMatrix, expected: Array, consecutive_columns: Array) -> str:
    """Return why `matrix` is not a smeared continuous variable, or ``""`` if it is one.

    Parameters
    ----------
    expected
        The entries under the resolution model, as [row, column], up to a factor for each column.
    consecutive_columns
        The pairs of columns that share an edge, as [lower or upper, pair].
    """
    entries, totals = matrix.entries, matrix.entries.sum(0)
    expected = expected * safe_divide(*matrix.sum_within_sets(np.array([entries, expected])))
    fractions = safe_divide(np.array([entries, expected]), totals)

    shared, expected_shared = fractions[:, :, consecutive_columns].min(2).sum(1)
    is_testable = expected_shared * totals[consecutive_columns].min(0) > MIN_SHARED_ENTRIES
    is_testable &= expected_shared > MIN_SHARED_FRACTION
    if np.any(is_testable & (shared < MAX_DISJOINT_RATIO * expected_shared)):
        return "consecutive bins that are not adjacent"

    minor_entries = np.where(entries < entries.max(0), entries, 0)
    limits = ISOLATION_RATIO * np.maximum(entries[:-2], entries[2:]) + ISOLATION_ENTRIES
    isolated_count = minor_entries[1:-1][minor_entries[1:-1] > limits].sum()
    if isolated_count > MAX_ISOLATED_FRACTION * minor_entries.sum():
        return "consecutive bins that are not adjacent"

    excess = np.abs(entries - expected) - MISFIT_SIGMAS * np.sqrt(expected + 1)
    misfits = safe_divide(excess.clip(0).sum(0), 2 * totals)[totals > 0]
    return "no resolution model that fits" if misfits.mean() > MAX_MISFIT else ""
