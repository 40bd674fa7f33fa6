"""A resolution model for one axis, which locates the entries of each cell of a coarse matrix.

The measured value is ``mean(u) + width(u) z``. The mean and the logarithm of the width are cubic
and quadratic in the truth coordinate u, and z is a mixture of a normal and a Student's t variable.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.shape.coordinates import Coordinate
from hepunfold.typing import Array

# The parameters: the polynomials of the mean and the log width, and the logit of the tail fraction.
MEAN, LOG_WIDTH, TAIL = slice(0, 4), slice(4, 7), 7
INITIAL_PARAMETERS = np.array([0, 0, 0, 0, -0.7, 0, 0, -2.5])
# Gaussian constraints, for matrices with too few bins to determine every parameter. They grow by
# ``(CONSTRAINT_LENGTH / number of bins)^2`` with each degree of a polynomial.
CONSTRAINT_PRECISIONS = np.array([3, 3, 3, 3, 0.3, 0.3, 0.3, 0.3])
DEGREES = np.array([0, 1, 2, 3, 0, 1, 2, 0])
CONSTRAINT_LENGTH = 15
MAX_STEPS = np.array([0.5, 0.5, 0.5, 0.5, 0.8, 0.5, 0.5, 2])
MAX_ITERATIONS, STEP_TOLERANCE = 20, 0.03  # in units of MAX_STEPS
POLYNOMIAL_RANGE = 1.3  # the polynomials are constant beyond this multiple of the half range

# The model is approximate, so a column counts as at most this many entries, and a cell is not
# weighted by a probability smaller than this.
MAX_COLUMN_ENTRIES, MIN_PROBABILITY = 3000, 3e-3
MAX_FIT_SIZE, MIN_FIT_COLUMNS = 6000, 8  # rows times points; more columns add time, not precision
SAME_UNITS_OVERLAP = 0.5  # of the measured and the truth range, as intersection over union


@dataclass(frozen=True, eq=False)
class AxisMatrix:
    """A migration matrix that is projected onto one measured axis and one truth axis.

    Attributes
    ----------
    row_limits
        The measured interval of each row, as [lower or upper, row].
    row_sets
        1 where a row is in a set, as [set, row]. Each set of rows partitions the measured axis in
        some slices of the other axes. A plain grid has one set.
    entries
        The effective number of entries, as [row, column].
    points, spacings, densities
        For points within each column's truth interval, as [column, point]: the coordinate u, the
        length of u that the point represents, and the simulated entries there up to a factor.
    """

    row_limits: Array
    row_sets: Array
    entries: Array
    points: Array
    spacings: Array
    densities: Array

    def sum_within_sets(self, values: Array) -> Array:
        """Replace each row of `values[..., row, column]` by the sum over the rows of its set."""
        return self.row_sets.T @ (self.row_sets @ values)

    def select_columns(self, columns: Array) -> AxisMatrix:
        """Return the matrix with only `columns`."""
        return replace(
            self,
            entries=self.entries[:, columns],
            points=self.points[columns],
            spacings=self.spacings[columns],
            densities=self.densities[columns],
        )


@dataclass(frozen=True, eq=False)
class ResolutionModel:
    """The distribution of the measured value, given the truth coordinate u.

    Attributes
    ----------
    offset, slope
        The calibration ``offset + slope * x``, from which `parameters` describe the deviation in
        units of the truth bins' width.
    """

    coordinate: Coordinate
    offset: float
    slope: float
    parameters: Array

    @classmethod
    def fit(cls, matrix: AxisMatrix, coordinate: Coordinate) -> Self:
        """Maximize the multinomial likelihood of the columns, by Fisher scoring."""
        filled_columns = np.flatnonzero(matrix.entries.any(0))
        size = len(matrix.entries) * matrix.points.shape[1]
        count = min(max(MAX_FIT_SIZE // size, MIN_FIT_COLUMNS), filled_columns.size)
        indices = np.linspace(0, filled_columns.size - 1, count).round().astype(int)
        matrix = matrix.select_columns(filled_columns[indices])
        model = cls(coordinate, *_fit_calibration(matrix, coordinate), INITIAL_PARAMETERS)

        totals = matrix.sum_within_sets(matrix.entries)
        fractions = safe_divide(matrix.entries, totals)
        kernel = _Kernel(model, matrix)
        growth = max(CONSTRAINT_LENGTH / coordinate.length, 1) ** 2
        precisions = CONSTRAINT_PRECISIONS * growth**DEGREES
        for _ in range(MAX_ITERATIONS):
            terms = kernel.differentiate(model.parameters)
            sums = matrix.sum_within_sets(terms)
            inverse_sums = safe_divide(1, sums[0])
            probabilities = terms[0] * inverse_sums
            jacobian = ((terms[1:] - probabilities * sums[1:]) * inverse_sums).reshape(TAIL + 1, -1)
            weights = np.minimum(totals, MAX_COLUMN_ENTRIES) / (probabilities + MIN_PROBABILITY)
            weighted_jacobian = jacobian * weights.ravel()
            gradient = weighted_jacobian @ (fractions - probabilities).ravel()
            gradient -= precisions * (model.parameters - INITIAL_PARAMETERS)
            information = weighted_jacobian @ jacobian.T + np.diag(precisions)
            step = np.linalg.solve(information, gradient)
            step_size = np.abs(step / MAX_STEPS).max()
            model = replace(model, parameters=model.parameters + step / max(step_size, 1))
            if step_size < STEP_TOLERANCE:
                break
        return model

    def compute_reach(self, u: Array, sigmas: float) -> Array:
        """Return the bias plus `sigmas` times the resolution at `u`, in bin widths."""
        polynomials = _evaluate_polynomials(u, self.coordinate)
        widths = np.exp(polynomials[..., :3] @ self.parameters[LOG_WIDTH])
        return np.abs(polynomials @ self.parameters[MEAN]) + sigmas * widths

    def compute_probabilities(self, matrix: AxisMatrix) -> Array:
        """Return the probability of each row at each point, as [row, column, point]."""
        kernel = _Kernel(self, matrix)
        normal, student = _compute_cdfs(kernel.standardize(self.parameters)[0])
        cdf = normal + _compute_tail_fraction(self.parameters) * (student - normal)
        return kernel.subtract_limits(cdf)


class _Kernel:
    """The terms of a model that do not depend on its parameters, at the points of one matrix."""

    def __init__(self, model: ResolutionModel, matrix: AxisMatrix) -> None:
        coordinate, u = model.coordinate, matrix.points
        bin_widths = coordinate.to_values(u + 0.5) - coordinate.to_values(u - 0.5)
        edges, self.edge_indices = np.unique(matrix.row_limits, return_inverse=True)
        # Infinite edges become finite, so that their derivatives are 0 and not NaN.
        self.distances = (
            (edges[:, None, None] - model.offset - model.slope * coordinate.to_values(u))
            / (abs(model.slope) * bin_widths)
        ).clip(-1e8, 1e8)
        self.polynomials = _evaluate_polynomials(u, coordinate)
        # Each point represents an interval, which keeps the sum smooth for a narrow resolution.
        self.point_variances = matrix.spacings**2 / 12
        self.densities = matrix.densities

    def standardize(self, parameters: Array) -> tuple[Array, Array, Array]:
        """Return z at [edge, column, point], the total width, and the resolution's variance."""
        variances = np.exp(2 * self.polynomials[..., :3] @ parameters[LOG_WIDTH])
        widths = np.sqrt(variances + self.point_variances)
        return (self.distances - self.polynomials @ parameters[MEAN]) / widths, widths, variances

    def subtract_limits(self, values: Array) -> Array:
        """Convert a first axis of edges to the difference across each row."""
        return values[self.edge_indices[1]] - values[self.edge_indices[0]]

    def differentiate(self, parameters: Array) -> Array:
        """Return the expected entries and their derivatives, as [1 + parameter, row, column]."""
        z, widths, variances = self.standardize(parameters)
        tail_fraction = _compute_tail_fraction(parameters)
        normal, student = _compute_cdfs(z)
        square = z * z
        pdf = (1 - tail_fraction) * 2 * normal * (1 - normal) * (0.79788 + 0.10703 * square)
        pdf += tail_fraction / ((2 + square) * np.sqrt(2 + square))
        tail_term = np.vecdot(student - normal, self.densities) * tail_fraction
        weights = -(self.densities / widths)[..., None] * self.polynomials
        terms = [
            (np.vecdot(normal, self.densities) + tail_term)[..., None],
            np.vecmat(pdf, weights),
            np.vecmat(pdf * z, weights[..., :3] * (variances / widths)[..., None]),
            (1 - tail_fraction) * tail_term[..., None],
        ]
        return self.subtract_limits(np.concatenate(terms, -1)).transpose(2, 0, 1)


def _evaluate_polynomials(u: Array, coordinate: Coordinate) -> Array:
    """Return the Legendre polynomials up to degree 3 over the range, along a new last axis."""
    x = (2 * u / coordinate.length - 1).clip(-POLYNOMIAL_RANGE, POLYNOMIAL_RANGE)
    return np.stack([np.ones_like(x), x, 1.5 * x * x - 0.5, x * (2.5 * x * x - 1.5)], -1)


def _compute_tail_fraction(parameters: Array) -> float:
    return float(1 / (1 + np.exp(-parameters[TAIL])))


def _compute_cdfs(z: Array) -> tuple[Array, Array]:
    """Return the normal CDF to 2e-4 (Page, 1977), without SciPy, and that of Student's t(2)."""
    square = z * z
    normal = 0.5 + 0.5 * np.tanh(z * (0.79788 + 0.035677 * square))
    return normal, 0.5 + 0.5 * z / np.sqrt(2 + square)


def _fit_calibration(matrix: AxisMatrix, coordinate: Coordinate) -> tuple[float, float]:
    """Return the offset and the slope of the columns' mean measured values against the truth."""
    finite_limits = matrix.row_limits[np.isfinite(matrix.row_limits)]
    centers = matrix.row_limits.clip(finite_limits.min(), finite_limits.max()).mean(0)
    means = centers @ matrix.entries / matrix.entries.sum(0)
    u = matrix.points.mean(1)
    x = coordinate.to_values(u)
    weights = np.minimum(matrix.entries.sum(0), MAX_COLUMN_ENTRIES)
    weights /= (coordinate.to_values(u + 0.5) - coordinate.to_values(u - 0.5)) ** 2
    x_mean, measured_mean = np.array([x, means]) @ weights / weights.sum()
    deviations = weights * (x - x_mean)
    slope = float(safe_divide(deviations @ means, deviations @ x)) or 1.0
    # A limited range and wide bins lower the slope, so it is used only between different units.
    ranges = np.array(
        [[finite_limits.min(), finite_limits.max()], coordinate.to_values([0, coordinate.length])]
    )
    overlap = (ranges[:, 1].min() - ranges[:, 0].max()) / np.ptp(ranges)
    if overlap > SAME_UNITS_OVERLAP and slope > 0:
        return 0.0, 1.0
    return measured_mean - slope * x_mean, slope
