"""A finite basis of functions of the features, in which OmniFold is linearized."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from hepunfold.linalg import symmetrize_matrix
from hepunfold.typing import Array, Record

# The knots are uniform in z, the quantile transform of a feature to a standard normal. Beyond
# each outer knot lie this many events, so that the moments of the basis are nearly normal.
TAIL_EVENT_COUNT = 5
MAX_KNOT_COUNT, MIN_KNOT_COUNT = 41, 3  # of one feature
TOTAL_KNOT_COUNT = 150  # of all features; the time grows with its square
MAX_PAIRED_FEATURES = 16  # more features have too many products
CENTER_COUNT = 40
RADIAL_LENGTH_SCALE = 0.5  # in z, times the square root of the number of features
MATERN_LENGTH_SCALES = 0.3, 0.6  # in z; the quadratics describe broader structure
CHUNK_SIZE = 2048  # events; an evaluated basis fits in the cache, and float32 suffices for its sums


class PriorTerm(NamedTuple):
    """The alternative prior covariances, at unit amplitude, of the coefficients `columns`."""

    columns: slice
    kernels: list[Array]


@dataclass(frozen=True)
class FeatureBasis:
    """Linear B-splines of each feature, products ``z_i z_j``, and Gaussian radial functions of z.

    Attributes
    ----------
    knots
        For each feature, the two rows x and z of its knots.
    centers
        ``z[center, feature]`` of the radial functions. One feature needs none.
    """

    knots: list[Array]
    centers: Array

    @classmethod
    def from_events(cls, events: Array) -> Self:
        """Put the knots at quantiles of ``events[event, feature]``, and the centers at events."""
        from scipy.special import ndtr, ndtri

        event_count, feature_count = events.shape
        knot_count = np.clip(TOTAL_KNOT_COUNT // feature_count, MIN_KNOT_COUNT, MAX_KNOT_COUNT)
        knot_count = min(knot_count, int(np.sqrt(event_count)))
        scores = ndtri(TAIL_EVENT_COUNT / event_count) * np.linspace(1, -1, knot_count)
        knots = []
        for quantiles in np.quantile(events, ndtr(scores), axis=0, method="nearest").T:
            # The quantiles of a discrete feature repeat.
            positions, indices, counts = np.unique(
                quantiles, return_inverse=True, return_counts=True
            )
            knots.append(np.array([positions, np.bincount(indices, scores) / counts]))
        center_count = min(CENTER_COUNT, knot_count**2) if feature_count > 1 else 0
        center_events = events[np.linspace(0, event_count - 1, center_count).astype(int)]
        return cls(knots, _compute_scores(center_events, knots))

    @cached_property
    def _pairs(self) -> tuple[Array, ...]:
        """The indices i and j of the products."""
        feature_count = len(self.knots)
        return np.triu_indices(feature_count if feature_count <= MAX_PAIRED_FEATURES else 0, 1)

    @cached_property
    def _slices(self) -> list[slice]:
        """The columns of each feature's splines, of the products and of the radial functions."""
        sizes = [*(knots.shape[1] for knots in self.knots), len(self._pairs[0]), len(self.centers)]
        stops = np.cumsum(sizes).tolist()
        return [slice(stop - size, stop) for size, stop in zip(sizes, stops, strict=True)]

    @property
    def size(self) -> int:
        """The number of functions."""
        return self._slices[-1].stop

    def compute_moments(self, events: Array, weights: Array) -> Array:
        """Return ``sums[function, column]`` over `events`, for ``weights[event, column]``."""
        moments = np.zeros((self.size, weights.shape[1]))
        for rows, values in self.evaluate_in_chunks(events):
            moments += values.T @ weights[rows]
        return moments

    def compute_gram_matrix(self, events: Array, weights: Array) -> Array:
        """Return the weighted sum over `events` of the product of each pair of functions."""
        gram = np.zeros((self.size, self.size))
        for rows, values in self.evaluate_in_chunks(events):
            gram += (weights[rows, None] * values).T @ values
        return symmetrize_matrix(gram)

    def evaluate_series(self, events: Array, coefficients: Array) -> Array:
        """Return ``sums[event, ...]`` of the functions times ``coefficients[function, ...]``."""
        chunks = self.evaluate_in_chunks(events)
        return np.concatenate([values @ coefficients for _, values in chunks])

    def evaluate_in_chunks(self, events: Array) -> Iterator[tuple[slice, Array]]:
        """Yield consecutive rows of `events`, and ``values[event, function]`` for them."""
        for start in range(0, len(events), CHUNK_SIZE):
            rows = slice(start, start + CHUNK_SIZE)
            yield rows, self.evaluate(events[rows])

    def evaluate(self, events: Array) -> Array:
        """Return ``values[event, function]``. The functions are constant beyond the knots."""
        *spline_slices, product_slice, radial_slice = self._slices
        values, rows = np.zeros((len(events), self.size), np.float32), np.arange(len(events))
        for column, (positions, _), columns in zip(
            events.T, self.knots, spline_slices, strict=True
        ):
            indices = np.interp(column, positions, np.arange(columns.start, columns.stop))
            lower_indices = indices.astype(np.intp)
            fractions = indices - lower_indices
            values[rows, np.ceil(indices).astype(np.intp)] = fractions
            values[rows, lower_indices] = 1 - fractions
        if len(self.centers):
            z, (first, second) = _compute_scores(events, self.knots), self._pairs
            values[:, product_slice] = z[:, first] * z[:, second]
            values[:, radial_slice] = self._evaluate_radial_functions(z)
        return values

    def _evaluate_radial_functions(self, z: Array) -> Array:
        from scipy.spatial.distance import cdist

        squared_length = RADIAL_LENGTH_SCALE**2 * len(self.knots)
        return np.exp(cdist(z, self.centers, "sqeuclidean") / (-2 * squared_length))

    def build_prior_terms(self) -> list[PriorTerm]:
        """Return the independent terms of a Gaussian process in this basis.

        Each feature has a quadratic in z, which changes its mean and width, and a Matern 5/2
        process. The products and the radial functions have independent coefficients.
        """
        *spline_slices, product_slice, radial_slice = self._slices
        quadratic_terms, matern_terms, joint_terms = [], [], []
        for (_, z), columns in zip(self.knots, spline_slices, strict=True):
            polynomials = np.array([z, (z**2 - 1) / 2])
            quadratic_terms.append(PriorTerm(columns, [polynomials.T @ polynomials]))
            distances = np.sqrt(5) * np.abs(np.subtract.outer(z, z))
            scaled_distances = [distances / length for length in MATERN_LENGTH_SCALES]
            kernels = [(1 + r + r**2 / 3) * np.exp(-r) for r in scaled_distances]
            matern_terms.append(PriorTerm(columns, kernels))
        if pair_count := len(self._pairs[0]):
            joint_terms.append(PriorTerm(product_slice, [np.eye(pair_count) / pair_count]))
        if center_count := len(self.centers):
            variance = np.sum(self._evaluate_radial_functions(self.centers) ** 2) / center_count
            joint_terms.append(PriorTerm(radial_slice, [np.eye(center_count) / variance]))
        return [*quadratic_terms, *joint_terms, *matern_terms]

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        return {"knots": self.knots, "centers": self.centers}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        return cls(record["knots"], record["centers"])


def _compute_scores(events: Array, knots: list[Array]) -> Array:
    """Return ``z[event, feature]``."""
    return np.column_stack([np.interp(x, *rows) for x, rows in zip(events.T, knots, strict=True)])
