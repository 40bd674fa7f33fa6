"""Every use of iminuit: MIGRAD, HESSE, MINOS, scans and contours of functions of one array.

See James and Roos, Computer Physics Communications 10 (1975) 343. Each function imports iminuit
itself, as that import is slow.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

import numpy as np

from hepunfold.typing import Array, BoolArray

if TYPE_CHECKING:
    from iminuit import Minuit

type CostFunction = Callable[[Array], float]

LIMIT_MARGIN = 1e-4  # on a limit, Minuit's parameter transformation has zero slope
INITIAL_STEP = 0.01  # in the unit cube
MIGRAD_TOLERANCE = 0.01  # a tenth of the default, as profiles are differences of minima
HESSE_STEP = 1e-4  # small against the width of the allowed range, which is about 1
# With it, MIGRAD ends within 0.0002 of the minimum of a -2 ln L, and within half that in MINOS.
ANALYTIC_TOLERANCE = 0.1
GRADIENT_TOLERANCE = 1e-3  # MIGRAD then ends within 0.002 standard deviations of the minimum
BOUND_MARGIN_SIGMAS = 1e-6  # exactly on a limit, MINOS reports that side as invalid
MAX_MINOS_CALLS = 500  # a limit usually takes 4, and 200 if it moves many bins to 0
ONE_SIGMA_TOLERANCE = 5e-5  # covers a probability that was rounded to four digits


class DifferentiableCost(Protocol):
    """A -2 ln L with analytic derivatives."""

    def __call__(self, values: Array) -> float:
        """Return the cost."""

    def compute_gradient(self, values: Array) -> Array:
        """Return the gradient of the cost."""

    def compute_hessian(self, values: Array) -> Array:
        """Return a positive definite approximation to the Hessian of the cost."""


def minimize_with_derivatives(
    cost: DifferentiableCost, names: Sequence[str], start: Array, errors: Array, bounds: Array
) -> Minuit:
    """Run MIGRAD within `bounds[lower or upper, parameter]`. The caller must check `valid`."""
    from iminuit import Minuit

    start = np.maximum(start, bounds[0] + BOUND_MARGIN_SIGMAS * errors)
    minuit = Minuit(
        cost, start, grad=cost.compute_gradient, hessian=cost.compute_hessian, name=names
    )
    minuit.errors, minuit.limits, minuit.tol = errors, bounds.T.tolist(), ANALYTIC_TOLERANCE
    with _suppress_messages(minuit):
        return minuit.migrad()


def minimize_with_gradient(
    cost: CostFunction,
    compute_gradient: Callable[[Array], Array],
    start: Mapping[str, float],
    errors: Array,
    bounds: Array,
    is_fixed: BoolArray,
    *,
    runs_hesse: bool,
) -> Minuit:
    """Run MIGRAD within `bounds[lower or upper, parameter]`. The caller must check `valid`."""
    from iminuit import Minuit

    margins = np.where(is_fixed, 0, LIMIT_MARGIN * errors)
    values = np.clip([*start.values()], bounds[0] + margins, bounds[1] - margins)
    minuit = Minuit(cost, values, grad=compute_gradient, name=list(start))
    minuit.errors, minuit.limits, minuit.tol = errors, bounds.T.tolist(), GRADIENT_TOLERANCE
    minuit.fixed, minuit.strategy = is_fixed.tolist(), int(runs_hesse)
    with _suppress_messages(minuit):
        return minuit.migrad().hesse() if runs_hesse else minuit.migrad(iterate=1)


def find_minos_limits(minuit: Minuit, indices: Sequence[int], sigmas: float) -> Array:
    """Return the MINOS intervals as [lower or upper, parameter], with NaN where MINOS fails."""
    if not minuit.valid:
        return np.full((2, len(indices)), np.nan)
    # MINOS starts at the parabolic limit of `errordef`, whatever its argument `cl`.
    errordef = 1 if abs(sigmas - 1) < ONE_SIGMA_TOLERANCE else sigmas**2
    minuit.errordef = errordef
    try:
        with _suppress_messages(minuit):
            minuit.minos(*indices, cl=max(sigmas / errordef**0.5, 1), ncall=MAX_MINOS_CALLS)
        errors = [minuit.merrors[minuit.parameters[index]] for index in indices]
    finally:
        minuit.errordef = 1
    limits = np.transpose([[item.min + item.lower, item.min + item.upper] for item in errors])
    return np.where(
        np.transpose([[item.lower_valid, item.upper_valid] for item in errors]), limits, np.nan
    )


def scan_profile(minuit: Minuit, index: int, values: Array) -> Array:
    """Return the profiled cost at `values` by ``mnprofile``, with NaN where MIGRAD fails."""
    with _suppress_messages(minuit):
        _, costs, is_valid = minuit.mnprofile(index, grid=values, ncall=MAX_MINOS_CALLS)
    return np.where(is_valid, costs, np.nan)


def trace_contour(
    minuit: Minuit, indices: Sequence[int], cov: Array, max_deviance: float, size: int
) -> Array | None:
    """Return `size` points [point, 2] of a contour by ``mncontour``, or None if that fails.

    It searches along rays from the minimum, as its default algorithm fails at a bound and misses
    the deviance by up to 2%. The rays are uniform for the covariance `cov` of the two parameters.
    This overwrites Minuit's, which vanishes at a bound.
    """
    if not minuit.valid:
        return None
    np.asarray(minuit.covariance)[np.ix_(indices, indices)] = cov
    level = -np.expm1(-max_deviance / 2)  # of a chi-square with two degrees of freedom
    with _suppress_messages(minuit):
        try:
            curve = minuit.mncontour(
                *indices, cl=level, size=size, experimental=True, ncall=MAX_MINOS_CALLS
            )
        except ValueError:  # from the root finder, if MIGRAD returned NaN
            return None
    return curve[:-1] if np.isfinite(curve).all() else None


@contextmanager
def _suppress_messages(minuit: Minuit) -> Iterator[None]:
    """Suppress the reports of failures that the caller handles, and overflows at trial points."""
    from iminuit.util import IMinuitWarning

    print_level, minuit.print_level = minuit.print_level, -1
    try:
        with (
            warnings.catch_warnings(action="ignore", category=IMinuitWarning),
            np.errstate(all="ignore"),
        ):
            yield
    finally:
        minuit.print_level = print_level


def minimize_in_unit_cube(cost: CostFunction, start: Array) -> Minuit:
    """Run MIGRAD on a -2 ln L of parameters from 0 to 1. The caller must check `valid`."""
    from iminuit import Minuit

    start = np.clip(start, LIMIT_MARGIN, 1 - LIMIT_MARGIN)
    offset = cost(start)  # Minuit's numerical precision is relative to the size of the cost
    minuit = Minuit(lambda point: cost(point) - offset, start)
    minuit.limits = [(0, 1)] * len(start)
    minuit.errors = [INITIAL_STEP] * len(start)
    minuit.tol = MIGRAD_TOLERANCE
    return minuit.migrad()


def compute_hesse_covariance(cost: CostFunction, size: int) -> Array | None:
    """Run HESSE on a -2 ln L at the origin. Return None if the result is not accurate.

    No limits are set, as their transformation distorts the Hessian near them.
    """
    from iminuit import Minuit

    offset = cost(np.zeros(size))
    minuit = Minuit(lambda point: cost(point) - offset, np.zeros(size))
    minuit.errors = [HESSE_STEP] * size
    return np.array(minuit.covariance) if minuit.hesse().accurate else None
