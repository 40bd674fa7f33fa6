"""The simulated counts of one response, over flat bins."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.binning import Binning, rebin_matrices
from hepunfold.errors import InputError
from hepunfold.linalg import arrays_are_close, make_read_only, safe_divide
from hepunfold.matrices import (
    align_matrices,
    broadcast_columns,
    compute_column_sums,
    compute_row_sums,
    get_values,
    is_sparse,
    list_cells,
    prefers_sparse,
    replace_values,
    restrict_matrix,
    scale_columns,
)
from hepunfold.response.cell_sums import CellSums
from hepunfold.response.sub_bins import SubBinCounts
from hepunfold.statistics import draw_weighted_counts
from hepunfold.typing import Array, BoolArray, Matrix, Record

# A variation that changes the matched total by a larger factor is a sample of another size.
MAX_EFFICIENCY_RATIO = 2


@dataclass(frozen=True, eq=False)
class MigrationCounts:
    """The matched counts, misses and fakes of a simulation, each with its variances.

    Read the components through the properties, and set them with `from_components` or
    `replace_components`. The matched cells are sparse if they are many and mostly empty.

    Attributes
    ----------
    sums, squared_sums
        The sums of weights and of squared weights in all statistically independent cells. Their
        matched cells have one pattern, and are one object for unweighted entries. Dense `sums` may
        have a first axis of toys, which the properties then have too.
    out_of_range_counts
        For each measured bin, the entries that are neither matched nor fakes. RooUnfold treats
        entries from outside the truth range in this way: they contribute to `measured` only.
    sub_bins
        The distribution of the entries inside the truth bins and beyond them, if it is known.
    """

    sums: CellSums
    squared_sums: CellSums
    out_of_range_counts: Array | float = 0.0
    sub_bins: SubBinCounts | None = None

    @classmethod
    def from_components(
        cls,
        counts: Matrix,
        count_variances: Matrix | float,
        *,
        misses: ArrayLike = 0.0,
        miss_variances: ArrayLike = 0.0,
        fakes: ArrayLike = 0.0,
        fake_variances: ArrayLike = 0.0,
        out_of_range_counts: Array | float = 0.0,
    ) -> Self:
        """Combine matched `counts` ``[measured, truth]`` with the misses and the fakes."""
        if np.ndim(count_variances):
            counts, count_variances = align_matrices([counts, count_variances])
        measured_bin_count, truth_bin_count = counts.shape

        def build_sums(matched: ArrayLike, misses: ArrayLike, fakes: ArrayLike) -> CellSums:
            return CellSums(
                replace_values(counts, np.full(get_values(counts).shape, matched, float)),
                np.full(truth_bin_count, misses, float),
                np.full(measured_bin_count, fakes, float),
            )

        return cls(
            build_sums(get_values(counts), misses, fakes),
            build_sums(get_values(count_variances), miss_variances, fake_variances),
            out_of_range_counts,
        )

    @classmethod
    def from_padded(cls, sumw: Array, sumw2: Array) -> Self:
        """Split ``[measured + 1, truth + 1]``, whose last row and column are misses and fakes."""
        return cls(CellSums.from_padded(sumw), CellSums.from_padded(sumw2))

    @classmethod
    def from_cells(
        cls,
        sumw: Array,
        sumw2: Array,
        measured_bins: Array,
        truth_bins: Array,
        shape: tuple[int, int],
    ) -> Self:
        """Add each cell ``[j, i]`` of a grid to the bin ``[measured_bins[j], truth_bins[i]]``.

        `shape` is the number of measured and of truth bins. A bin index equal to that number
        means out of range: a miss on the measured side, a fake on the truth side. Cells that are
        out of range on both sides are discarded.
        """
        if prefers_sparse(shape):
            is_filled = (sumw != 0) | (sumw2 > 0)
            if prefers_sparse(is_filled.shape, np.count_nonzero(is_filled)):
                rows, columns = np.divmod(np.flatnonzero(is_filled), truth_bins.size)
                bins = measured_bins.take(rows), truth_bins.take(columns)
                return cls.from_cell_list(*bins, sumw[is_filled], sumw2[is_filled], shape)
        padded_shape = shape[0] + 1, shape[1] + 1
        sumw, sumw2 = rebin_matrices([sumw, sumw2], measured_bins, truth_bins, padded_shape)
        return cls.from_padded(sumw, sumw2)

    @classmethod
    def from_cell_list(
        cls, rows: Array, columns: Array, sumw: Array, sumw2: Array, shape: tuple[int, int]
    ) -> Self:
        """Add each element to the bin ``[rows[k], columns[k]]``, as in `from_cells`."""
        sums = CellSums.from_cell_list(rows, columns, sumw, shape)
        if sumw2 is sumw or np.array_equal(sumw, sumw2):
            return cls(sums, sums)
        return cls(sums, CellSums.from_cell_list(rows, columns, sumw2, shape))

    @classmethod
    def create_empty(cls, shape: tuple[int, int]) -> Self:
        """Create counts of zero, for `shape` measured and truth bins."""
        indices, sums = np.zeros(0, int), np.zeros(0)
        return cls.from_cell_list(indices, indices, sums, sums, shape)

    @property
    def sumw(self) -> Array:
        """A copy of the sums of weights of all stored cells, for an elementwise operation.

        It is like the argument of `from_padded` for dense counts, and flat for sparse ones.
        """
        return self.sums.to_array()

    @property
    def sumw2(self) -> Array:
        """The variances of `sumw`."""
        return self.squared_sums.to_array()

    @property
    def counts(self) -> Matrix:
        """The matched entries N[measured, truth]."""
        return self.sums.matched

    @property
    def count_variances(self) -> Matrix:
        """The variances of `counts`."""
        return self.squared_sums.matched

    @property
    def misses(self) -> Array:
        """The entries of each truth bin that are in no measured bin."""
        return self.sums.misses

    @property
    def miss_variances(self) -> Array:
        """The variances of `misses`."""
        return self.squared_sums.misses

    @property
    def fakes(self) -> Array:
        """The entries of each measured bin that are in no truth bin."""
        return self.sums.fakes

    @property
    def fake_variances(self) -> Array:
        """The variances of `fakes`."""
        return self.squared_sums.fakes

    @cached_property
    def truth(self) -> Array:
        """The truth spectrum T, including the misses."""
        return make_read_only(self.matched_truth + self.misses)

    @property
    def truth_variances(self) -> Array:
        """The variances of `truth`."""
        return compute_column_sums(self.count_variances) + self.miss_variances

    @cached_property
    def measured(self) -> Array:
        """The measured spectrum m, including the fakes."""
        return make_read_only(self.matched_measured + self.fakes + self.out_of_range_counts)

    @property
    def measured_variances(self) -> Array:
        """The variances of `measured`."""
        return compute_row_sums(self.count_variances) + self.fake_variances

    @cached_property
    def matched_truth(self) -> Array:
        """The truth spectrum without the misses."""
        return make_read_only(compute_column_sums(self.counts))

    @cached_property
    def matched_measured(self) -> Array:
        """The measured spectrum without the fakes."""
        return make_read_only(compute_row_sums(self.counts))

    @cached_property
    def matrix(self) -> Matrix:
        """P[measured, truth] = N / T, which is 0 in an empty truth bin."""
        counts = self.counts
        probabilities = safe_divide(get_values(counts), broadcast_columns(counts, self.truth))
        return replace_values(counts, make_read_only(probabilities))

    @cached_property
    def acceptance(self) -> Array:
        """The fraction of each measured bin that is not fake; 0 in an empty bin."""
        return make_read_only(safe_divide(self.measured - self.fakes, self.measured))

    @property
    def is_empty(self) -> bool:
        """Whether every cell is zero."""
        return not any(values.any() for values in self.sums.arrays)

    @property
    def has_matched_entries(self) -> bool:
        """Whether any element of `counts` is nonzero."""
        return bool(get_values(self.counts).any())

    @property
    def has_variances(self) -> bool:
        """Whether any cell has a statistical uncertainty."""
        return any(values.any() for values in self.squared_sums.arrays)

    @property
    def has_unknown_variances(self) -> bool:
        """Whether any variance is NaN, because a histogram lost its squared weights."""
        return any(np.isnan(values).any() for values in self.squared_sums.arrays)

    def to_dense(self) -> MigrationCounts:
        """Return the same counts with dense matched cells and dense sub-bins."""
        sub_bins = self.sub_bins and self.sub_bins.to_dense()
        if not is_sparse(self.counts) and sub_bins is self.sub_bins:
            return self
        sums, squared_sums = self.sums.to_dense(), self.squared_sums.to_dense()
        return MigrationCounts(sums, squared_sums, self.out_of_range_counts, sub_bins)

    def align_with(self, other: MigrationCounts) -> tuple[MigrationCounts, MigrationCounts]:
        """Return both counts with one pattern, so that their `sumw` refer to the same cells."""
        first, second = align_matrices([self.counts, other.counts])
        return self._replace_pattern(first), other._replace_pattern(second)

    def restrict_to(self, other: MigrationCounts) -> MigrationCounts:
        """Return these counts in only the cells that `other` stores, with its pattern."""
        return self._replace_pattern(restrict_matrix(self.counts, other.counts))

    def _replace_pattern(self, counts: Matrix) -> MigrationCounts:
        """Return a copy with `counts`, which are the present ones in another pattern."""
        if counts is self.counts:
            return self
        is_unweighted = self.count_variances is self.counts
        variances = counts if is_unweighted else restrict_matrix(self.count_variances, counts)
        return replace(
            self,
            sums=replace(self.sums, matched=counts),
            squared_sums=replace(self.squared_sums, matched=variances),
        )

    def __add__(self, other: MigrationCounts) -> MigrationCounts:
        first, second = self.align_with(other)
        sums, squared_sums = (
            left.replace_arrays(*map(np.add, left.arrays, right.arrays, strict=True))
            for left, right in (
                (first.sums, second.sums),
                (first.squared_sums, second.squared_sums),
            )
        )
        if is_sparse(sums.matched) and not prefers_sparse(sums.matched.shape, sums.matched.nnz):
            sums, squared_sums = sums.to_dense(), squared_sums.to_dense()
        elif first.count_variances is first.counts and second.count_variances is second.counts:
            squared_sums = replace(squared_sums, matched=sums.matched)
        out_of_range_counts = self.out_of_range_counts + other.out_of_range_counts
        return MigrationCounts(sums, squared_sums, out_of_range_counts, self._add_sub_bins(other))

    def _add_sub_bins(self, other: MigrationCounts) -> SubBinCounts | None:
        if self.sub_bins and other.sub_bins:
            return self.sub_bins + other.sub_bins
        return other.sub_bins if self.is_empty else self.sub_bins if other.is_empty else None

    def __mul__(self, factor: float) -> MigrationCounts:
        return replace(
            self.reweight(np.full(self.misses.shape[-1], factor), factor),
            out_of_range_counts=self.out_of_range_counts * factor,
            sub_bins=self.sub_bins and replace(self.sub_bins, sumw=self.sub_bins.sumw * factor),
        )

    def is_close(self, other: MigrationCounts) -> bool:
        """Return True if all sums are equal up to the rounding of their additions."""
        first, second = self.align_with(other)
        # Unknown variances are NaN in all dense cells, but only in the stored sparse ones.
        first_sumw2, second_sumw2 = (
            np.where(np.isnan(item.sumw2) & (item.sumw == 0), 0, item.sumw2)
            for item in (first, second)
        )
        return (
            arrays_are_close(first.sumw, second.sumw)
            and arrays_are_close(first_sumw2, second_sumw2)
            and arrays_are_close(
                np.asarray(self.out_of_range_counts), np.asarray(other.out_of_range_counts)
            )
        )

    def replace_components(
        self,
        *,
        counts: Matrix | None = None,
        misses: ArrayLike | None = None,
        miss_variances: ArrayLike | None = None,
        fakes: ArrayLike | None = None,
        fake_variances: ArrayLike | None = None,
        out_of_range_counts: Array | float | None = None,
    ) -> MigrationCounts:
        """Return a copy in which each component that is not None is replaced."""

        def select_vector(new: ArrayLike | None, old: Array) -> Array:
            return old if new is None else np.full(old.shape, new, float)

        matched, variances = self.counts, self.count_variances
        if counts is not None:
            matched, variances = align_matrices([counts, variances])
        replaced = MigrationCounts(
            CellSums(matched, select_vector(misses, self.misses), select_vector(fakes, self.fakes)),
            CellSums(
                variances,
                select_vector(miss_variances, self.miss_variances),
                select_vector(fake_variances, self.fake_variances),
            ),
            self.out_of_range_counts if out_of_range_counts is None else out_of_range_counts,
            self.sub_bins,
        )
        if counts is None and "matched_truth" in vars(self):  # keep the cached sums
            vars(replaced)["matched_truth"] = self.matched_truth
        return replaced

    def replace_cells(self, sumw: Array, sumw2: Array | None = None) -> MigrationCounts:
        """Return a copy with the results of an elementwise operation on `sumw` and `sumw2`."""
        squared_sums = self.squared_sums if sumw2 is None else self.sums.split_array(sumw2)
        return replace(self, sums=self.sums.split_array(sumw), squared_sums=squared_sums)

    def remove_variances(self) -> MigrationCounts:
        """Return a copy without statistical uncertainties."""
        return replace(self, squared_sums=self.sums.create_zeros())

    def list_cells(self) -> tuple[Array, Array, Array, Array]:
        """Return the stored cells, as the first four arguments of `from_cell_list`."""
        sumw, sumw2 = self.sumw, self.sumw2
        if not is_sparse(self.counts):
            rows, columns = np.nonzero((sumw != 0) | (sumw2 != 0))
            return rows, columns, sumw[rows, columns], sumw2[rows, columns]
        rows, columns, _ = list_cells(self.counts)
        row_count, column_count = self.counts.shape
        rows = np.concatenate([rows, np.full(column_count, row_count), np.arange(row_count)])
        columns = np.concatenate(
            [columns, np.arange(column_count), np.full(row_count, column_count)]
        )
        return rows, columns, sumw, sumw2

    def assign_sub_bins(self, truth_binning: Binning) -> MigrationCounts:
        """Return counts with sub-bins. Without any, the bins of a grid become the sub-bins."""
        axes = truth_binning.axes
        if self.sub_bins or not (
            truth_binning.is_grid and all(axis.has_coordinates for axis in axes)
        ):
            return self
        cell_bins = truth_binning.lookup.ravel()
        cell_by_bin = np.flatnonzero(cell_bins < truth_binning.size)
        rows, columns, sumw, _ = self.list_cells()
        has_truth = columns < truth_binning.size
        cells = rows[has_truth], cell_by_bin[columns[has_truth]]
        sub_bins = SubBinCounts.from_cell_list(axes, *cells, sumw[has_truth], self.fakes.size + 1)
        return replace(self, sub_bins=sub_bins)

    def rebin(
        self, measured_bins: Array, truth_bins: Array, shape: tuple[int, int]
    ) -> MigrationCounts:
        """Merge bins, given the new index of each bin and the new `shape`, as in `from_cells`."""
        rows, columns = np.append(measured_bins, shape[0]), np.append(truth_bins, shape[1])
        old_rows, old_columns, sumw, sumw2 = self.list_cells()
        merged = self.from_cell_list(rows[old_rows], columns[old_columns], sumw, sumw2, shape)
        out_of_range_counts = np.bincount(
            measured_bins,
            np.broadcast_to(self.out_of_range_counts, measured_bins.size),
            minlength=shape[0] + 1,
        )
        sub_bins = self.sub_bins and self.sub_bins.merge_rows(rows, shape[0] + 1)
        return replace(merged, out_of_range_counts=out_of_range_counts[:-1], sub_bins=sub_bins)

    def reweight(self, truth_weights: Array, fake_weights: Array | float = 1.0) -> MigrationCounts:
        """Multiply the event weights by a factor for each truth bin, and for the fakes."""
        sums, squared_sums = (
            CellSums(
                scale_columns(cells.matched, truth_weights**power),
                cells.misses * truth_weights**power,
                cells.fakes * fake_weights**power,
            )
            for power, cells in ((1, self.sums), (2, self.squared_sums))
        )
        return replace(self, sums=sums, squared_sums=squared_sums)

    def draw_toy(self, rng: np.random.Generator) -> MigrationCounts:
        """Draw every cell independently, with its mean and variance."""
        return self.replace_cells(*draw_weighted_counts(self.sumw, self.sumw2, rng))

    def find_minor_cells(self, max_variance_fraction: float) -> BoolArray:
        """Return a mask like `sumw` of the cells with a small part of their truth bin's variance.

        Fakes are never minor, because each one affects its measured bin alone.
        """
        limits = max_variance_fraction * self.truth_variances
        variances = self.squared_sums
        is_minor = variances.replace_arrays(
            get_values(variances.matched) <= broadcast_columns(variances.matched, limits),
            variances.misses <= limits,
            np.zeros(variances.fakes.shape),
        )
        return is_minor.to_array() != 0

    def inherit_nominal_totals(
        self,
        nominal: MigrationCounts,
        nominal_totals: Collection[str],
        varied_totals: Collection[str],
        name: str,
    ) -> MigrationCounts:
        """Give this variation the nominal truth spectrum and acceptance, where it has none.

        Parameters
        ----------
        nominal
            The nominal counts.
        nominal_totals, varied_totals
            The sides, ``"measured"`` or ``"truth"``, whose totals the user specified for each.
            If neither has a measured total, each keeps the fakes from its flow bins.
        name
            The name of the variation in error messages.
        """
        misses = fakes = None
        if "truth" not in varied_totals:
            count_ratio = float(safe_divide(self.matched_truth.sum(), nominal.matched_truth.sum()))
            if not 1 / MAX_EFFICIENCY_RATIO <= count_ratio <= MAX_EFFICIENCY_RATIO:
                raise InputError(
                    f"{name} holds {count_ratio:.3g} times the nominal entries, so the nominal "
                    "truth does not apply to it. Give it its own truth, or use "
                    "Response.from_matrix if it holds probabilities."
                )
            misses = nominal.truth - self.matched_truth
        if "measured" in nominal_totals and "measured" not in varied_totals:
            matched_ratio = safe_divide(compute_row_sums(self.counts), nominal.matched_measured, 1)
            fakes = nominal.fakes * matched_ratio
        # The shape correction of the nominal counts applies, so the sub-bins are not needed.
        inherited = self.replace_components(misses=misses, fakes=fakes)
        return replace(inherited, sub_bins=None) if self.sub_bins else inherited

    def to_record(self) -> Record:
        """Return the record for a saved file."""
        return {
            "sumw": self.sums.to_record(),
            "sumw2": self.squared_sums.to_record(),
            "uncorrected": self.out_of_range_counts,
            "sub_bins": self.sub_bins and self.sub_bins.to_record(),
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Rebuild from the output of `to_record`."""
        sub_bins = record["sub_bins"] and SubBinCounts.from_record(record["sub_bins"])
        sums, squared_sums = (CellSums.from_record(record[key]) for key in ("sumw", "sumw2"))
        return cls(sums, squared_sums, record["uncorrected"], sub_bins)
