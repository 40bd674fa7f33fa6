"""Minimization over one positive parameter: a logarithmic grid, refined by Brent's method."""

from collections.abc import Callable

import numpy as np

from hepunfold.typing import Array

LOG_TOLERANCE = 1e-6  # the relative precision of the minimizer, far below its statistical error


def minimize_on_log_grid(
    objective: Callable[[Array], Array], low: float, high: float, point_count: int
) -> tuple[float, Array, Array]:
    """Return the minimizer of `objective` from `low` to `high`, the grid, and the values on it.

    `objective` must be smooth, and accept a scalar or an array of points.
    """
    from scipy.optimize import fminbound

    log_step = np.log(high / low) / (point_count - 1)
    grid = low * np.exp(log_step * np.arange(point_count))
    values = objective(grid)
    best_index = values.argmin()
    # Offsets from the best grid point make the result independent of the parameter's units.
    log_offset = fminbound(
        lambda log_offset: objective(grid[best_index] * np.exp(log_offset)),
        -log_step * (best_index > 0),
        log_step * (best_index < point_count - 1),
        xtol=LOG_TOLERANCE,
    )
    return float(grid[best_index] * np.exp(log_offset)), grid, values
