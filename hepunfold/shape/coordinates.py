"""A smooth coordinate along a truth axis, in which the bins have about unit width."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.binning import Axis
from hepunfold.typing import Array

# The spectrum is extrapolated this many bin widths beyond the range, and is constant further out.
MAX_EXTRAPOLATION = 4.0
INFINITE_INTERVAL_WIDTH = 2.0  # assigned to a flow bin, in bin widths
KNOTS_PER_BIN = 4  # of the piecewise linear map, which is then accurate to 0.2% of a bin
DISTANT_COORDINATE = 1e9  # the map is linear between the extrapolation's limit and this
MAX_MEAN_WIDTH = 3  # of the bins, in u
# On the relative change of the fitted width over the range. The first avoids 0 / 0.
MIN_GROWTH, MAX_SHRINKAGE = 1e-9, -0.5

# The names and labels of counted observables: n_jets, Njet, nch, N_{tracks}, multiplicity.
COUNT_NAME_PATTERN = re.compile(
    r"multiplicit|number of|(?<![a-z])(mult|count)(?![a-z])|(?<![a-z])(n|num)"
    r"[\W_]*(rm|mathrm|text)?[\W_]*(b?[\W_]?jet|ch|tr[ak]|lep|part|const|vtx|vert|pv|hit|pho|mu|el|sub)",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class Coordinate:
    """The map ``u(x) = integral dx / (a + b x)``, where ``a + b x`` approximates the bin widths.

    It is linear for equal widths and logarithmic for geometric edges. The bin index itself would
    have a kink at each change of the width. The finite edges range from u = 0 to `length`.
    """

    x_knots: Array
    u_knots: Array
    length: float

    @classmethod
    def from_axis(cls, axis: Axis) -> Self:
        """Fit the widths of the finite bins of `axis`."""
        edges = axis.edges[np.isfinite(axis.edges)]
        rate = _fit_growth_rate(edges)
        log_edges = np.log1p(rate * (edges - edges[0]))
        # The unit is near the narrow widths, as narrow bins are chosen where the shape varies.
        inverse_widths = 1 / np.diff(log_edges)
        unit = inverse_widths.sum() / (inverse_widths @ inverse_widths)
        length = min(log_edges[-1] / unit, MAX_MEAN_WIDTH * (edges.size - 1))

        margin = MAX_EXTRAPOLATION + 1
        u = np.linspace(-margin, length + margin, round(KNOTS_PER_BIN * (length + 2 * margin)))
        x = edges[0] + np.expm1(u * log_edges[-1] / length) / rate
        distant_x = x[[0, -1]] + DISTANT_COORDINATE * KNOTS_PER_BIN * (x[[0, -1]] - x[[1, -2]])
        return cls(
            np.concatenate([distant_x[:1], x, distant_x[1:]]),
            np.concatenate([u[:1] - DISTANT_COORDINATE, u, u[-1:] + DISTANT_COORDINATE]),
            float(length),
        )

    def to_values(self, u: ArrayLike) -> Array:
        """Return x(u)."""
        return np.interp(np.asarray(u), self.u_knots, self.x_knots)

    def convert_intervals(self, lower: Array, upper: Array) -> Array:
        """Return the limits in u, as [lower or upper, interval]. An infinite one becomes finite."""
        start, stop = np.interp([lower, upper], self.x_knots, self.u_knots)
        start = np.where(
            np.isinf(lower), np.minimum(stop, self.length) - INFINITE_INTERVAL_WIDTH, start
        )
        return np.array([start, np.where(np.isinf(upper), start + INFINITE_INTERVAL_WIDTH, stop)])


def _fit_growth_rate(edges: Array) -> float:
    """Return r, such that the widths are about proportional to ``1 + r (x - edges[0])``."""
    widths, span = np.diff(edges), edges[-1] - edges[0]
    if widths.size < 2:
        return MIN_GROWTH / span
    fractions = (edges[:-1] + widths / 2 - edges[0]) / span
    design = np.column_stack([1 - fractions, fractions]) / widths[:, None]
    first, last = np.linalg.solve(design.T @ design, design.sum(0)).clip(MIN_GROWTH * span)
    # A spectrum is smooth in x or in ln(x), so the map must not be singular near the range.
    max_growth = span / (edges[0] if edges[0] > 0 else 2 * widths[0])
    growth = np.clip(last / first - 1, MAX_SHRINKAGE, max_growth)
    return float(growth if abs(growth) > MIN_GROWTH else MIN_GROWTH) / span


def is_integer_axis(axis: Axis) -> bool:
    """Return True if the kind, the edges or the name of `axis` indicate an integer observable."""
    edges = axis.edges[np.isfinite(axis.edges)]
    is_named_count = bool(COUNT_NAME_PATTERN.search(f"{axis.name} {axis.label}"))
    has_integer_widths = not np.any(np.diff(edges) % 1)
    return axis.kind == "integer" or (
        has_integer_widths and (edges[0] % 1 == 0.5 or is_named_count)
    )


def describe_missing_interior(axis: Axis) -> str:
    """Return why the bins of `axis` have no interior, or ``""`` if they have one."""
    widths = np.diff(axis.edges[np.isfinite(axis.edges)])
    if axis.kind == "category" or axis.is_labeled:
        return "categories"
    if axis.kind == "index" or not widths.size:
        return "no bin edges"
    return "one integer in each bin" if np.all(widths == 1) and is_integer_axis(axis) else ""
