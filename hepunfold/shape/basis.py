"""A Gaussian process on the truth space, as a sum of basis functions with normal coefficients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np

from hepunfold.shape.coordinates import MAX_EXTRAPOLATION, Coordinate
from hepunfold.typing import Array

# The variance of a mode falls with this power of its frequency, which gives a cubic spline.
SPECTRAL_INDEX = 4
MAX_FREQUENCY = 2.2 * np.pi  # for each bin width; above pi, a mode varies within the bins
MARGIN = MAX_EXTRAPOLATION + 1  # the cosines have zero slope this far beyond the range
MAX_COSINES, MAX_MODES = 48, 160  # on one axis, and in total


class ModeKind(IntEnum):
    """The groups of modes that share an amplitude."""

    CONSTANT = 0
    LINEAR = 1
    CURVED = 2


@dataclass(frozen=True, eq=False)
class Basis:
    """Products of one function for each axis: a constant, a line or a cosine.

    An axis without a coordinate has one indicator function for each of its values instead, so
    that its bins are independent.

    Attributes
    ----------
    levels
        For each axis, its sorted values if it has no coordinate.
    indices
        The index of each mode's function on each axis, as [axis, mode].
    kinds, scales
        The `ModeKind` of each mode, and its standard deviation relative to that kind's amplitude.
    frequencies
        The angular frequency of each mode, for one bin width.
    """

    coordinates: Sequence[Coordinate | None]
    levels: Sequence[Array]
    indices: Array
    kinds: Array
    scales: Array
    frequencies: Array

    @classmethod
    def from_coordinates(cls, coordinates: Sequence[Coordinate | None], centers: Array) -> Self:
        """Select the modes of lowest frequency, for bins with `centers[axis, bin]`."""
        levels = [np.unique(values) for values in centers]
        frequencies = [
            _list_frequencies(coordinate) if coordinate else np.zeros(values.size)
            for coordinate, values in zip(coordinates, levels, strict=True)
        ]
        indices = np.indices([values.size for values in frequencies]).reshape(len(levels), -1)
        squares = np.square(list(map(np.take, frequencies, indices, strict=True))).sum(0)
        has_coordinate = np.array([coordinate is not None for coordinate in coordinates])
        is_linear = (indices[has_coordinate] == 1).any(0)
        kinds = np.where(squares > 0, ModeKind.CURVED, is_linear * ModeKind.LINEAR)
        count = max(MAX_MODES, 2 * np.count_nonzero(kinds != ModeKind.CURVED))
        modes = np.argsort(squares, kind="stable")[:count]
        exponent = -(SPECTRAL_INDEX + has_coordinate.sum() - 1) / 4
        scales = np.where(squares > 0, squares, 1)[modes] ** exponent
        return cls(
            coordinates, levels, indices[:, modes], kinds[modes], scales, np.sqrt(squares[modes])
        )

    def evaluate(self, positions: Array) -> Array:
        """Return the scaled modes at `positions[axis, point]`, as [point, mode]."""
        values = self.scales
        for axis, coordinate in enumerate(self.coordinates):
            u, point_indices = np.unique(positions[axis], return_inverse=True)
            if coordinate is None:
                levels = self.levels[axis]
                functions = np.eye(levels.size)[(levels.searchsorted(u, "right") - 1).clip(0)]
            else:
                u = u.clip(-MAX_EXTRAPOLATION, coordinate.length + MAX_EXTRAPOLATION)
                functions = np.cos(np.outer(u + MARGIN, _list_frequencies(coordinate)))
                functions[:, 1] = 2 * u / coordinate.length - 1
            values = values * functions[:, self.indices[axis]][point_indices]
        return values


def _list_frequencies(coordinate: Coordinate) -> Array:
    """Return the angular frequency of each function; 0 for the constant and for the line."""
    step = np.pi / (coordinate.length + 2 * MARGIN)
    return np.append(0, step * np.arange(min(math.ceil(MAX_FREQUENCY / step), MAX_COSINES) + 1))
