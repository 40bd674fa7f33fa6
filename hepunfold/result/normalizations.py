"""The exact cancellation of the sources that multiply all bins by one factor, as a luminosity does.

The shift that a method computes for such a source is only nearly proportional to the values: a
posterior has sampling noise, and a regularization need not scale with the data.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hepunfold.result.estimate import Estimate
from hepunfold.typing import Array, BoolArray

PROPORTIONALITY_RTOL = 1e-7  # allows for the error of a numerical derivative


def find_relative_shifts(rows: Array, values: Array) -> Array | None:
    """Return c with ``rows == outer(c, values)``, or None if there is none."""
    index = np.abs(values).argmax()
    if not values[index]:
        return None
    relative_shifts = rows[:, index] / values[index]
    is_proportional = np.allclose(rows, np.outer(relative_shifts, values), PROPORTIONALITY_RTOL, 0)
    return relative_shifts if is_proportional else None


def cancel_normalizations(estimate: Estimate, mask_by_source: Mapping[str, BoolArray]) -> Estimate:
    """Set the shifts of each source to zero in the bins of its mask.

    If it cancels in all bins, any variance that a posterior attributed to it besides its shift has
    another cause, and is added to ``"data"``.
    """
    shifts, covariances = dict(estimate.shifts), dict(estimate.covariance_by_source)
    normalizations = dict(estimate.normalizations)
    for source, is_canceled in mask_by_source.items():
        shifts[source] = np.where(is_canceled, 0, shifts[source])
        if is_canceled.all():
            normalizations[source] = np.zeros(1)
            if source in covariances and "data" in covariances:
                covariances["data"] = covariances["data"] + covariances.pop(source)
    return replace(
        estimate, shifts=shifts, covariance_by_source=covariances, normalizations=normalizations
    )
