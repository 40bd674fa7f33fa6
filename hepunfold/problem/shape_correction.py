"""The change of the response that follows from the shape of the truth inside its bins."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hepunfold.matrices import build_matrix
from hepunfold.typing import Array, Matrix


@dataclass(frozen=True, eq=False)
class ShapeCorrection:
    """The first-order expansion of the folded signal about a spectrum t0 that is near the result.

    The effective response is ``P + diag(P t0) relative_matrix``. Being relative, the correction
    applies to varied and resampled simulations too.

    Attributes
    ----------
    reference_truth
        t0, over the flat truth bins.
    relative_matrix
        As [measured bin, truth bin].
    relative_shifts
        The uncertainty ``"shape"``, as independent relative changes of the folded signal
        [component, measured bin].
    bin_shifts
        The relative change of each truth bin that the correction causes, without regularization.
    """

    reference_truth: Array
    relative_matrix: Matrix
    relative_shifts: Array
    bin_shifts: Array

    @classmethod
    def from_uncertainty(cls, reference_truth: Array, relative_shifts: Array) -> Self:
        """Return a correction that leaves the response unchanged."""
        empty, shape = np.empty(0, int), (relative_shifts.shape[1], reference_truth.size)
        zeros = build_matrix(empty, empty, empty, shape)
        return cls(reference_truth, zeros, relative_shifts, np.zeros(reference_truth.size))
