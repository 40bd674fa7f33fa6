"""The allowed values of fit parameters, and their maps from the unit cube that Minuit searches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.errors import InputError, check_choice
from hepunfold.linalg import safe_divide
from hepunfold.typing import Array

# A mapping whose keys are the names or the indices of some parameters.
type ByParameter[Value] = Mapping[str, Value] | Mapping[int, Value] | Mapping[int | str, Value]
# One value for every parameter, or a mapping with the values of some.
type ParameterValues = ArrayLike | ByParameter[float]
type ValuesByIndex = dict[int, float]

# Random training values do not reach the ends of their intended range, so values may exceed the
# observed range by this fraction of its width.
RANGE_TOLERANCE = 0.05
FRACTION_SUM_TOLERANCE = 1e-6  # allows for fractions that were rounded


class UnitCubeMap(NamedTuple):
    """A parametrization of the free parameters by coordinates from 0 to 1.

    Attributes
    ----------
    start
        The coordinates of the starting point.
    to_point
        Converts coordinates to the values of all parameters, free and fixed.
    """

    start: Array
    to_point: Callable[[Array], Array]


@dataclass(frozen=True)
class BoundedSpace:
    """Parameters with independent ranges from `low` to `high`."""

    names: tuple[str, ...]
    low: Array
    high: Array

    def get_index(self, parameter: int | str) -> int:
        """Return the index of a parameter that is given by name or index."""
        check_choice("parameter", parameter, [*self.names, *range(len(self.names))])
        return self.names.index(parameter) if isinstance(parameter, str) else int(parameter)

    def read_values(self, values: ParameterValues) -> ValuesByIndex:
        """Validate the values of some or all parameters."""
        if not isinstance(values, Mapping):
            if np.size(values) != len(self.names):
                raise self._build_value_count_error(values)
            values = dict(enumerate(np.ravel(values)))
        values_by_index = {self.get_index(key): float(value) for key, value in values.items()}
        for index, value in values_by_index.items():
            self.validate_range(index, np.array([value]))
        return values_by_index

    def read_point(self, values: ParameterValues) -> Array:
        """Validate the values of all parameters, and return them in order."""
        values_by_index = self.read_values(values)
        if len(values_by_index) < len(self.names):
            raise self._build_value_count_error(values)
        return np.array([values_by_index[index] for index in range(len(self.names))])

    def _build_value_count_error(self, values: ParameterValues) -> InputError:
        return InputError(f"Expected one value for each of {self.names}, not {values!r}.")

    def validate_range(self, index: int, values: Array) -> None:
        """Raise an `InputError` if any of a parameter's `values` is outside its training range."""
        low, high = self.low[index], self.high[index]
        margin = RANGE_TOLERANCE * (high - low)
        is_valid = (values >= low - margin) & (values <= high + margin)
        if not is_valid.all():
            raise InputError(
                f"{self.names[index]} is {values[~is_valid][0]:g}, but the model was trained from "
                f"{low:g} to {high:g}. Train it on a wider range."
            )

    def map_to_unit_cube(
        self, start: Array, fixed: ValuesByIndex, leading_indices: Sequence[int] = ()
    ) -> UnitCubeMap:
        """Scale each free parameter to its range. The coordinates begin with `leading_indices`."""
        free_indices = _get_free_indices(start, fixed, leading_indices)
        template = _apply_fixed_values(start, fixed)
        low, width = self.low[free_indices], (self.high - self.low)[free_indices]

        def to_point(coordinates: Array) -> Array:
            point = template.copy()
            point[free_indices] = low + coordinates * width
            return point

        return UnitCubeMap((start[free_indices] - low) / width, to_point)

    def compute_tangent_basis(self, point: Array, fixed: ValuesByIndex) -> Array:
        """Return ``basis[direction, parameter]``, which spans the allowed changes of `point`."""
        return np.diag(self.high - self.low)[_get_free_indices(point, fixed)]

    def clip_values(self, values: Array, indices: list[int], fixed: ValuesByIndex) -> Array:
        """Return the `values` of the free parameters `indices`, moved into their allowed range."""
        return np.clip(values, self.low[indices], self.high[indices])


class SimplexSpace(BoundedSpace):
    """Fractions that sum to 1."""

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__(names, low=np.zeros(len(names)), high=np.ones(len(names)))

    def read_values(self, values: ParameterValues) -> ValuesByIndex:
        """Validate some fractions, which must not exceed 1 in total, or all, which sum to 1."""
        fractions = super().read_values(values)
        total, is_complete = sum(fractions.values()), len(fractions) == len(self.names)
        if total > 1 + FRACTION_SUM_TOLERANCE or (
            is_complete and total < 1 - FRACTION_SUM_TOLERANCE
        ):
            raise InputError(
                f"The fractions {values!r} sum to {total:g}. The sum of all fractions must be 1."
            )
        return fractions

    def validate_range(self, index: int, values: Array) -> None:
        """Raise an `InputError` if any of `values` is outside the range from 0 to 1."""
        is_valid = (values >= 0) & (values <= 1)
        if not is_valid.all():
            raise InputError(
                f"The fraction of {self.names[index]} must be from 0 to 1, "
                f"not {values[~is_valid][0]:g}."
            )

    def map_to_unit_cube(
        self, start: Array, fixed: ValuesByIndex, leading_indices: Sequence[int] = ()
    ) -> UnitCubeMap:
        """Use the stick-breaking transform: a coordinate is a fraction of the remaining total.

        The last free fraction is the remainder, and has no coordinate.
        """
        free_indices = _get_free_indices(start, fixed, leading_indices)
        template = _apply_fixed_values(start, fixed)
        free_total = max(0.0, 1 - sum(fixed.values()))

        def to_point(coordinates: Array) -> Array:
            point, remainder = template.copy(), free_total
            for index, coordinate in zip(free_indices, [*coordinates, 1.0], strict=False):
                point[index] = remainder * coordinate
                remainder *= 1 - coordinate
            return point

        if not free_total:  # the fixed fractions force all others to zero
            return UnitCubeMap(np.empty(0), to_point)
        remainders = np.cumsum(start[free_indices][::-1])[::-1]
        return UnitCubeMap(safe_divide(start[free_indices], remainders, fill=0.5)[:-1], to_point)

    def compute_tangent_basis(self, point: Array, fixed: ValuesByIndex) -> Array:
        """Return directions that each increase one free fraction and decrease the largest."""
        unit_vectors = super().compute_tangent_basis(point, fixed)
        return unit_vectors[:-1] - unit_vectors[-1:]

    def clip_values(self, values: Array, indices: list[int], fixed: ValuesByIndex) -> Array:
        """Also scale the fractions down until their sum with the `fixed` ones is at most 1."""
        values, free_total = np.maximum(values, 0), 1 - sum(fixed.values())
        return values / values.sum() * free_total if values.sum() > free_total else values


def _get_free_indices(
    point: Array, fixed: ValuesByIndex, leading_indices: Sequence[int] = ()
) -> list[int]:
    """Return `leading_indices`, then the other free parameters by increasing value."""
    excluded = {*fixed, *leading_indices}
    return [*leading_indices, *(i for i in np.argsort(point).tolist() if i not in excluded)]


def _apply_fixed_values(point: Array, fixed: ValuesByIndex) -> Array:
    return np.array([fixed.get(index, value) for index, value in enumerate(point)], dtype=float)
