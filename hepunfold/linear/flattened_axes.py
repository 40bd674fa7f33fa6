"""Recover the axes of a truth binning that was flattened before it was passed."""

import numpy as np

from hepunfold.linalg import safe_divide, to_dense
from hepunfold.typing import Matrix

SAMPLE_SIZE = 37  # truth bins; a prime count rarely selects one position along an axis only
# Along a slower axis, neighbors share at least this fraction of their measured entries, and this
# multiple of what the least connected bins between them share.
MIN_OVERLAP, MIN_OVERLAP_RATIO = 0.01, 3


def infer_grid_shape(matrix: Matrix) -> tuple[int, ...]:
    """Return the shape, in C order, of the grid on which the columns of P migrate to neighbors.

    The stride of an axis is a distance between flat bins at which their overlap rises again. An
    axis without migrations is not found.

    Examples
    --------
    >>> migration = np.eye(6) + 0.2 * (np.eye(6, k=1) + np.eye(6, k=-1))
    >>> infer_grid_shape(np.kron(migration[:4, :4], migration))
    (4, 6)
    """
    bin_count, magnitudes = matrix.shape[1], abs(matrix)
    sample = np.linspace(0, bin_count // 2, SAMPLE_SIZE, dtype=int)
    products = to_dense(magnitudes[:, sample].T @ magnitudes)
    distances = np.arange(bin_count - sample[-1])
    products = np.take_along_axis(products, sample[:, None] + distances, 1)
    overlaps = safe_divide(products, products[:, :1]).mean(0)

    strides = [1]
    for distance in np.flatnonzero(overlaps > MIN_OVERLAP)[1:].tolist():
        if bin_count % distance or distance % strides[-1]:
            continue
        neighbors = overlaps.take(distance + np.outer([-1, 1], strides), mode="clip")
        threshold = max(
            neighbors.max(), MIN_OVERLAP_RATIO * overlaps[: distance : strides[-1]].min()
        )
        if overlaps[distance] > threshold:
            strides.append(distance)
    sizes = np.floor_divide([*strides[1:], bin_count], strides)
    return tuple(sizes[::-1].tolist())
