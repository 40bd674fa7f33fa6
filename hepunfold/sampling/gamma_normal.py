"""The density ``x^(shape - 1) exp(-(x - mean)^2 / 2)`` on x > 0, for a shape from 1e-4 to 1.

It is a unit normal times the singular factor of a gamma prior. Its moments are integrated
numerically, and its quantiles are interpolated in cached tables. Both use the variable
``ln(x / reference)`` with ``ln reference = asinh(mean / 2)``, whose density peaks near 0 for
any mean.
"""

import math
from functools import cache

import numpy as np
from scipy.special import ndtri

from hepunfold.typing import Array, IndexArray

# The integration nodes are the sinh of a uniform grid, in widths of the peak. The range covers
# the exponential lower tail of the smallest shape.
NODE_RANGE = -14.0, 3.3
MOMENT_NODE_COUNT, QUANTILE_NODE_COUNT = 72, 600

# The axes of a table. A mean beyond -20 or 90 uses the nearest row.
LOG_REFERENCES = np.linspace(-3, 4.5, 101)
LATENT_VALUES = np.linspace(-6, 6, 193)
SHAPE_RATIO = 1.5  # between consecutive tables
MIN_LOG_VALUE = -200.0  # the square of a smaller value could underflow


def compute_gamma_normal_moments(shape: Array, mean: Array) -> tuple[Array, Array]:
    """Return the mean and the variance of x."""
    log_reference = np.arcsinh(mean / 2)
    log_ratios, weights = _build_quadrature(shape[..., None], log_reference, MOMENT_NODE_COUNT)
    values = np.exp(log_reference[..., None] + log_ratios)
    first_moment = np.vecdot(weights, values)
    return first_moment, np.vecdot(weights, (values - first_moment[..., None]) ** 2)


def map_to_gamma_normal(values: Array, shape: float, mean: Array) -> tuple[Array, Array]:
    """Map standard normal `values` to about the same quantiles of x, each for its own `mean`.

    Also returns the log derivative of the map, which is exact whatever the error of the tables.
    """
    log_reference = np.arcsinh(mean / 2)
    rows, row_offsets = locate_in_grid(log_reference, LOG_REFERENCES)
    columns, column_offsets = locate_in_grid(values, LATENT_VALUES)
    row_offsets = np.minimum(np.maximum(row_offsets, 0), 1)
    cells = rows * (LATENT_VALUES.size - 1) + columns

    # Near 0, ln x is proportional to 1 / shape, so two tables are interpolated in that variable.
    table_index = math.floor(-math.log(shape, SHAPE_RATIO))
    table_offset = (SHAPE_RATIO**-table_index / shape - 1) / (SHAPE_RATIO - 1)
    coefficients = (1 - table_offset) * _tabulate_quantiles(table_index).take(cells, axis=0)
    coefficients += table_offset * _tabulate_quantiles(table_index + 1).take(cells, axis=0)

    log_ratios, log_ratio_changes, slopes, slope_changes = coefficients.T
    slopes = slopes + row_offsets * slope_changes
    log_ratios = log_ratios + row_offsets * log_ratio_changes + column_offsets * slopes
    log_values = log_reference + log_ratios
    log_derivatives = log_values + np.log(slopes / (LATENT_VALUES[1] - LATENT_VALUES[0]))
    # Raising a value to the minimum lowers its density, so its derivative rises by that factor.
    excess = np.maximum(MIN_LOG_VALUE - log_values, 0)
    return np.exp(log_values + excess), log_derivatives + (1 - shape) * excess


def locate_in_grid(values: Array, grid: Array) -> tuple[IndexArray, Array]:
    """Return the nearest cell of a uniform `grid`, and the offset into it in cell widths."""
    positions = (values - grid[0]) / (grid[1] - grid[0])
    indices = np.fmin(np.fmax(positions, 0), grid.size - 2).astype(np.intp)
    return indices, positions - indices


def compute_quantiles(points: Array, probabilities: Array) -> Array:
    """Return the quantiles at `LATENT_VALUES` of each row of `probabilities` at sorted `points`."""
    cumulative = probabilities.cumsum(1) - probabilities / 2
    latent = ndtri(cumulative.clip(np.finfo(float).tiny, 1 - np.finfo(float).eps))
    rows = zip(*np.broadcast_arrays(latent, points), strict=True)
    return np.array([np.interp(LATENT_VALUES, *row) for row in rows])


def _build_quadrature(
    shape: Array | float, log_reference: Array, node_count: int
) -> tuple[Array, Array]:
    """Return nodes in ``ln(x / reference)`` and their probabilities, along a new last axis."""
    grid, reference = np.linspace(*NODE_RANGE, node_count), np.exp(log_reference)[..., None]
    log_ratios = np.sinh(grid) / np.hypot(1, reference)
    # With mean = reference - 1 / reference, this form has no cancellation at any mean.
    offsets = np.expm1(log_ratios)
    weights = np.cosh(grid) * np.exp(shape * log_ratios - offsets - (reference * offsets) ** 2 / 2)
    return log_ratios, weights / weights.sum(-1, keepdims=True)


@cache
def _tabulate_quantiles(table_index: int) -> Array:
    """Return the bilinear coefficients of ``ln(x / reference)``, [flat cell, coefficient]."""
    shape = SHAPE_RATIO**-table_index
    quantiles = compute_quantiles(*_build_quadrature(shape, LOG_REFERENCES, QUANTILE_NODE_COUNT))
    starts, slopes = quantiles[:, :-1], np.diff(quantiles)
    coefficients = [starts[:-1], np.diff(starts, axis=0), slopes[:-1], np.diff(slopes, axis=0)]
    return np.stack(coefficients, axis=-1).reshape(-1, len(coefficients))
