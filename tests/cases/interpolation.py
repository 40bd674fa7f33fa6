"""HistFactory's interpolation of a factor (code 4), independent of the package."""

import numpy as np

# The rows give a polynomial's value at 0, and its value and two derivatives at 1 and at -1.
_POWERS = np.arange(7)
_ROWS_AT_ONE = np.array([np.ones(7), _POWERS, _POWERS * (_POWERS - 1)])
_ROWS_AT_MINUS_ONE = _ROWS_AT_ONE * (-1.0) ** (_POWERS + np.arange(3)[:, None])
_SOLUTION = np.linalg.inv([_POWERS == 0, *_ROWS_AT_ONE, *_ROWS_AT_MINUS_ONE])


def interpolate_factor(theta, up, down):
    """Return the factor with the axes of `theta`, followed by any axis of `up` and `down`."""
    conditions = [
        np.ones_like(up),
        *(up * np.log(up) ** order for order in range(3)),
        *(down * (-np.log(down)) ** order for order in range(3)),
    ]
    polynomial = np.power.outer(theta, _POWERS) @ _SOLUTION @ np.array(conditions)
    theta = np.reshape(theta, np.shape(theta) + (1,) * np.ndim(up))
    return np.where(np.abs(theta) < 1, polynomial, np.where(theta > 0, up, down) ** np.abs(theta))
