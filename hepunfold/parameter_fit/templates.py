"""A model of the truth spectrum that interpolates templates at several values of its parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from hepunfold.errors import InputError
from hepunfold.typing import Array

DEFAULT_DEGREES = 2, 1  # the first that the templates determine; 2 is exact for a coupling


@dataclass(frozen=True, eq=False)
class TemplateInterpolation:
    """The weight of each template, as a function of the parameters `names`.

    Attributes
    ----------
    points
        The parameters of the templates, as [template, parameter].
    degree
        The total degree of a polynomial that is fitted in each bin by least squares. If None, one
        parameter has a cubic spline through all templates.
    """

    names: Sequence[str]
    points: Array
    degree: int | None = None

    def __post_init__(self) -> None:
        if len(np.unique(self.points, axis=0)) < len(self.points):
            raise InputError(f"Two templates have the same values of {list(self.names)}.")
        for name, extent in zip(self.names, np.ptp(self.points, axis=0), strict=True):
            if not extent:
                raise InputError(f"The templates need at least two values of {name!r}.")
        self.compute_weights(self.points[0])  # validates the degree

    def compute_weights(self, point: Array) -> Array:
        """Return the factor on each template at `point`."""
        return self._weight_function(point)

    @cached_property
    def _weight_function(self) -> Callable[[Array], Array]:
        if self.degree is None and len(self.names) == 1:
            from scipy.interpolate import CubicSpline

            order = np.argsort(self.points[:, 0])
            spline = CubicSpline(self.points[order, 0], np.eye(order.size)[order])
            return lambda point: spline(point[0])
        for degree in DEFAULT_DEGREES if self.degree is None else [self.degree]:
            powers = product(range(degree + 1), repeat=len(self.names))
            exponents = np.array([item for item in powers if sum(item) <= degree])
            design = self._evaluate_monomials(self.points, exponents)
            if np.linalg.matrix_rank(design) == len(exponents):
                return self._build_polynomial(exponents, np.linalg.pinv(design))
        raise InputError(
            f"{len(self.points)} templates do not determine the {len(exponents)} coefficients of a "
            f"polynomial of degree {degree} in {list(self.names)}. Add templates, or lower degree."
        )

    def _build_polynomial(self, exponents: Array, inverse: Array) -> Callable[[Array], Array]:
        return lambda point: self._evaluate_monomials(point, exponents) @ inverse

    def _evaluate_monomials(self, points: Array, exponents: Array) -> Array:
        standardized = (points - self.points.mean(0)) / np.ptp(self.points, axis=0)
        return np.prod(standardized[..., None, :] ** exponents, axis=-1)
