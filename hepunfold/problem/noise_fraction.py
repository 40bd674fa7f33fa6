"""Estimate the statistical noise in the difference between a varied and a nominal input.

The inputs do not say how many events they share. The *noise fraction* is the variance of their
difference over what it would be for independent samples: 1 for those, 0 for a rescaling, and in
between if some events migrate or get random weights.

A contrast is a combination of differences in units of its error for independent samples. Its
expected square is the noise fraction plus a real effect, so each family of contrasts gives an
upper bound. Each family cancels another kind of real effect, and the lowest bound is taken.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from hepunfold.inputs.variances import has_poisson_variances
from hepunfold.linalg import arrays_are_close, safe_divide
from hepunfold.matrices import (
    align_matrices,
    broadcast_columns,
    compute_column_sums,
    get_values,
    list_cells,
    replace_values,
    restrict_matrix,
    scale_columns,
)
from hepunfold.response import MigrationCounts
from hepunfold.typing import Array, Matrix

MAX_DIFFERENCE_ORDER = 3  # cancels a ratio that is locally quadratic
# Overlapping differences of order k have the degrees of freedom of their number over 1 + k times
# this. The sums of their squared correlations are 1.5, 1.94 and 2.31.
OVERLAP_PER_ORDER = 0.45
# The probability that one family of contrasts takes independent samples for correlated ones.
INDEPENDENCE_P_VALUE = 0.005
BOUND_P_VALUE = 0.16  # the estimate is an upper limit at one sigma
# Equal truth totals prove shared events. Families with this many degrees of freedom then bound the
# noise without excluding independence first; smaller ones would too often be low by chance.
MIN_SHARED_NDF = 4
MIN_LOG_COUNT = 5  # effective entries, from which the logarithm of a cell is nearly normal
# A prediction without variances may derive from the nominal input, or be independent of its noise.
# With fewer bins than this the contrasts cannot tell, and the noise can constrain little.
MIN_PREDICTION_BINS = 8
CORNER_SIGNS = np.array([1.0, -1, -1, 1])
MAX_CACHED_FOLDS = 4  # of a nominal simulation: two spectra, with fixed and fluctuating totals


class Sums(NamedTuple):
    """Sums of weights, and their variances."""

    values: Array
    variances: Array


class _Contrasts(NamedTuple):
    """Squared contrasts, NaN where undefined, and how many make one degree of freedom."""

    squares: Array
    overlap: float = 1.0


def read_sample_variances(values: Array, variances: Array) -> Array:
    """Return the variances of a varied input: zero if its contents are a prediction.

    Fractional contents that equal their variances are no counts. Unknown variances are Poisson.
    """
    variances = _fill_unknown_variances(values, variances)
    return np.zeros_like(variances) if _is_prediction([values], [variances]) else variances


def _fill_unknown_variances(values: Array, variances: Array) -> Array:
    is_unknown = np.isnan(variances)
    return np.where(is_unknown, np.abs(values), variances) if is_unknown.any() else variances


def _is_prediction(values: Sequence[Array], variances: Sequence[Array]) -> bool:
    """Return True if the cells with a variance, in several arrays, are fractional and Poisson."""
    is_fractional = False
    for sums in map(Sums, values, variances, strict=True):
        if not (is_filled := sums.variances > 0).all():
            sums = Sums(sums.values[is_filled], sums.variances[is_filled])
        if sums.variances is not sums.values and not has_poisson_variances(*sums):
            return False
        is_fractional = is_fractional or bool(np.any(sums.values != np.rint(sums.values)))
    return is_fractional


def estimate_histogram_noise(nominal: Sums, varied: Sums, shape: tuple[int, ...]) -> float:
    """Return the noise fraction of two flat histograms with the bins `shape`."""
    if _is_exact(nominal, varied):
        return 0.0
    row_bound = _find_lowest_bound(_list_ratio_differences(nominal, varied, shape))
    count_bound = _bound_by_effective_counts(*map(_compute_effective_counts, (nominal, varied)))
    return min(row_bound, count_bound)


def estimate_response_noise(
    nominal: MigrationCounts,
    varied: MigrationCounts,
    shape: tuple[int, ...],
    *,
    uses_cells: bool = True,
) -> float:
    """Return the noise fraction of two simulations with the measured bins `shape`.

    Without `uses_cells`, it compares only the folded spectra, which gives a cheap upper bound.
    """
    nominal_sample, varied_sample = _read_samples(nominal, varied)
    is_truth_fixed = has_inherited_truth(varied)
    nominal_rows = nominal_sample.fold(nominal.truth, is_truth_fixed)
    varied_rows = varied_sample.fold(nominal.truth, is_truth_fixed)
    if _is_exact(nominal_rows, varied_rows):
        return 0.0
    families = list(_list_ratio_differences(nominal_rows, varied_rows, shape))
    if uses_cells:
        families.append(_compute_interactions(nominal_sample, varied_sample))
    shares_events = not is_truth_fixed and arrays_are_close(nominal.truth, varied.truth)
    bound = _find_lowest_bound(families, shares_events)
    if not (uses_cells and varied_sample.has_variances):  # a prediction has no effective entries
        return bound
    samples = nominal_sample, varied_sample
    matched_counts = align_matrices([sample.effective_counts for sample in samples])
    effective_counts = (
        np.append(get_values(matched), _compute_effective_counts(sample.fakes))
        for matched, sample in zip(matched_counts, samples, strict=True)
    )
    return min(bound, _bound_by_effective_counts(*effective_counts))


def has_inherited_truth(varied: MigrationCounts) -> bool:
    """Return True if the misses of a sampled matrix were computed from the nominal truth."""
    has_exact_misses = varied.misses.any() and not varied.miss_variances.any()
    return bool(has_exact_misses and get_values(varied.count_variances).any())


def fold_simulations(
    nominal: MigrationCounts, varied: MigrationCounts, truth: Array
) -> tuple[Sums, Sums]:
    """Fold `truth` with each simulation, fakes included, and propagate its cells' variances."""
    is_truth_fixed = has_inherited_truth(varied)
    nominal_sample, varied_sample = _read_samples(nominal, varied)
    return nominal_sample.fold(truth, is_truth_fixed), varied_sample.fold(truth, is_truth_fixed)


class _Sample:
    """A simulation with usable variances, and the arrays that several comparisons need."""

    def __init__(self, simulation: MigrationCounts, *, may_be_prediction: bool) -> None:
        values = simulation.sums.arrays
        variances = list(
            map(_fill_unknown_variances, values, simulation.squared_sums.arrays, strict=True)
        )
        self.has_variances = not (may_be_prediction and _is_prediction(values, variances))
        if not self.has_variances:
            variances = [np.zeros(item.shape) for item in variances]
        self.truth, self.counts = simulation.truth, simulation.counts
        self.count_variances = replace_values(self.counts, variances[0])
        self.miss_variances = variances[1]
        self.fakes = Sums(simulation.fakes, variances[2])
        self._sums_by_input: dict[tuple[bytes, bool], Sums] = {}

    def fold(self, truth: Array, is_truth_fixed: bool) -> Sums:
        """Return the folded `truth`, with the variances at fixed or at fluctuating truth totals."""
        key = truth.tobytes(), is_truth_fixed
        if key not in self._sums_by_input:
            if len(self._sums_by_input) >= MAX_CACHED_FOLDS:
                self._sums_by_input.clear()
            self._sums_by_input[key] = self._compute_fold(truth, is_truth_fixed)
        return self._sums_by_input[key]

    def _compute_fold(self, truth: Array, is_truth_fixed: bool) -> Sums:
        weights = safe_divide(truth, self.truth)
        fake_weight = safe_divide(truth.sum(), self.truth.sum())
        values = self.counts @ weights + self.fakes.values * fake_weight
        if not self.has_variances:
            return Sums(values, np.zeros(values.size))
        variances = self.count_variances if is_truth_fixed else self._multinomial_variances
        folded_variances = variances @ weights**2 + self.fakes.variances * fake_weight**2
        return Sums(values, np.maximum(folded_variances, 0))

    @cached_property
    def _multinomial_variances(self) -> Matrix:
        """The variances of `counts`, given that a cell is part of the total that divides it."""
        variances = get_values(self.count_variances)
        probabilities = get_values(scale_columns(self.counts, safe_divide(1, self.truth)))
        totals = compute_column_sums(self.count_variances) + self.miss_variances
        terms = probabilities * broadcast_columns(self.counts, totals) - 2 * variances
        return replace_values(self.counts, variances + probabilities * terms)

    @cached_property
    def effective_counts(self) -> Matrix:
        """The effective entries of the matched cells."""
        cells = Sums(get_values(self.counts), get_values(self.count_variances))
        return replace_values(self.counts, _compute_effective_counts(cells))

    def read_measured_cells(self, pattern: Matrix) -> Sums:
        """Return the matched cells that `pattern` stores, and then the fakes, in flat arrays."""
        values, variances = (
            np.append(get_values(restrict_matrix(matrix, pattern)), fakes)
            for matrix, fakes in zip((self.counts, self.count_variances), self.fakes, strict=True)
        )
        return Sums(values, variances)

    @cached_property
    def log_cells(self) -> Sums:
        """The result of `_compute_logarithms` for the measured cells."""
        return _compute_logarithms(self.read_measured_cells(self.counts))

    @cached_property
    def block_corners(self) -> Array:
        """The indices in `log_cells` of the defined blocks of 2 by 2 cells, as [corner, block].

        The fakes are the last column.
        """
        row_count, column_count = self.counts.shape
        rows, columns, _ = list_cells(
            replace_values(self.counts, np.ones_like(get_values(self.counts)))
        )
        rows = np.append(rows, np.arange(row_count))
        columns = np.append(columns, np.full(row_count, column_count))
        stride = column_count + 2  # an unused column keeps a block from wrapping around
        indices = np.flatnonzero(np.isfinite(self.log_cells.values))
        keys = (rows * stride + columns)[indices]
        order = np.argsort(keys, kind="stable")
        keys, indices = keys[order], indices[order]
        corner_keys = np.add.outer([0, 1, stride, stride + 1], keys)
        positions = np.searchsorted(keys, corner_keys).clip(max=max(keys.size - 1, 0))
        return indices[positions[:, (keys[positions] == corner_keys).all(0)]]


# A nominal simulation is compared with each of thousands of variations.
_sample_by_nominal: WeakKeyDictionary[MigrationCounts, _Sample] = WeakKeyDictionary()
# The latest variation, which is used several times in a row.
_sample_by_varied: WeakKeyDictionary[MigrationCounts, _Sample] = WeakKeyDictionary()


def _read_samples(nominal: MigrationCounts, varied: MigrationCounts) -> tuple[_Sample, _Sample]:
    if nominal not in _sample_by_nominal:
        _sample_by_nominal[nominal] = _Sample(nominal, may_be_prediction=False)
    if (varied_sample := _sample_by_varied.get(varied)) is None:
        _sample_by_varied.clear()
        varied_sample = _sample_by_varied[varied] = _Sample(varied, may_be_prediction=True)
    return _sample_by_nominal[nominal], varied_sample


def _is_exact(nominal: Sums, varied: Sums) -> bool:
    is_prediction = not varied.variances.any()
    return is_prediction and int(np.count_nonzero(nominal.variances)) < MIN_PREDICTION_BINS


def _list_ratio_differences(
    nominal: Sums, varied: Sums, shape: tuple[int, ...]
) -> Iterator[_Contrasts]:
    """Yield the relative change and its differences along each axis, which cancel polynomials."""
    sizes = np.abs(nominal.values) + np.abs(varied.values)
    changes = safe_divide(varied.values - nominal.values, sizes, np.nan).reshape(shape)
    variances = safe_divide(nominal.variances + varied.variances, sizes**2).reshape(shape)
    yield _Contrasts(safe_divide(changes**2, variances, np.nan))
    for axis, bin_count in enumerate(shape):
        differences, axis_variances = changes.swapaxes(0, axis), variances.swapaxes(0, axis)
        for order in range(1, min(MAX_DIFFERENCE_ORDER, bin_count - 1) + 1):
            differences = differences[1:] - differences[:-1]
            difference_variances = sum(
                math.comb(order, index) ** 2 * axis_variances[index : index + bin_count - order]
                for index in range(order + 1)
            )
            squares = safe_divide(differences**2, difference_variances, np.nan)
            yield _Contrasts(squares, 1 + OVERLAP_PER_ORDER * order)


def _compute_logarithms(cells: Sums) -> Sums:
    """Return the logarithms and their variances; NaN where they are not nearly normal."""
    is_normal = (cells.values > 0) & (cells.values**2 >= MIN_LOG_COUNT * cells.variances)
    values = np.where(is_normal, cells.values, np.nan)
    return Sums(np.log(values), cells.variances / values**2)


def _compute_interactions(nominal: _Sample, varied: _Sample) -> _Contrasts:
    """Return mixed differences of the cells' log ratio, which cancel row and column factors."""
    corners, nominal_logs = nominal.block_corners, nominal.log_cells
    varied_logs = _compute_logarithms(varied.read_measured_cells(nominal.counts))
    differences = CORNER_SIGNS @ (varied_logs.values - nominal_logs.values).take(corners)
    variances = (nominal_logs.variances + varied_logs.variances).take(corners).sum(0)
    return _Contrasts(safe_divide(differences**2, variances, np.nan), (1 + OVERLAP_PER_ORDER) ** 2)


def _compute_effective_counts(sums: Sums) -> Array:
    return safe_divide(sums.values**2, sums.variances)


def _bound_by_effective_counts(nominal_counts: Array, varied_counts: Array) -> float:
    """Compare the effective entries ``sumw^2 / sumw2``, which cancels any smooth reweighting.

    Weights with the relative variance v within a bin lower them by the fraction v, and cause the
    noise fraction v / 2.
    """
    totals = nominal_counts + varied_counts
    changes = np.abs(varied_counts - nominal_counts)[totals > 0]
    bound = _find_lowest_bound([_Contrasts(changes**2 / totals[totals > 0])])
    return bound + float(safe_divide(changes.sum(), totals.sum()))


def _find_lowest_bound(families: Iterable[_Contrasts], shares_events: bool = False) -> float:
    """Return the lowest upper limit of the families that exclude independence, or else 1."""
    bound = 1.0
    for family in families:
        squares = family.squares[np.isfinite(family.squares)]
        if not squares.size:
            continue
        half_ndf = max(squares.size / family.overlap, 1) / 2
        quantiles = _compute_quantiles(half_ndf)
        mean = float(squares.sum()) / squares.size
        if mean < quantiles[0] or (shares_events and 2 * half_ndf >= MIN_SHARED_NDF):
            bound = min(bound, mean / quantiles[1])
    return bound


@lru_cache(maxsize=1024)
def _compute_quantiles(half_ndf: float) -> list[float]:
    """Return the quantiles of chi2 / ndf for the test of independence and for the upper limit."""
    from scipy.special import gammaincinv

    return (gammaincinv(half_ndf, [INDEPENDENCE_P_VALUE, BOUND_P_VALUE]) / half_ndf).tolist()
