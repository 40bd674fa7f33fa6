"""The public `Response`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal, Self, cast

import hist
import numpy as np

from hepunfold.binning import Binning, RebinSpec
from hepunfold.errors import InputError
from hepunfold.events import AxisColumns, AxisExpressions, ColumnLike, ExpressionSource, TreeFiles
from hepunfold.inputs import BinningSource, convert_to_binning, read_bins
from hepunfold.inputs.categories import CategoryChoice
from hepunfold.inputs.histogram import check_grid_size
from hepunfold.linalg import make_read_only, safe_divide, to_dense
from hepunfold.matrices import compute_column_sums, to_sparse
from hepunfold.response.accumulator import CountsByVariation, ResponseAccumulator, add_by_variation
from hepunfold.response.axis_detection import TruthAxes
from hepunfold.response.contents import ResponseContents
from hepunfold.response.counts import MigrationCounts
from hepunfold.response.metrics import compute_purity, compute_stability
from hepunfold.response.normalization import MAX_PROBABILITY_SUM
from hepunfold.response.reader import ResponseReader, has_flow_bins, read_probability_matrix
from hepunfold.table import Table
from hepunfold.typing import Executor, FloatArray, HistogramLike, Record

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# The new bins of one side: for its only axis, for each axis by position or by name, or a Binning.
type SideRebinSpec = RebinSpec | Sequence[RebinSpec | None] | Mapping[str, RebinSpec] | Binning

TABLE_DECIMALS = 4


class Response:
    """The simulated mapping from truth entries to measured entries.

    Parameters
    ----------
    migration
        The matched entries: a histogram with the measured axes first, a `scipy.sparse` array, or
        a RooUnfoldResponse.
    truth, misses, efficiency
        The truth totals, in any of three forms: all truth entries, those that `migration` does
        not hold even in its flow bins, or the fraction that is measured within range.
    measured, fakes, acceptance
        The measured totals, in the same three forms.
    truth_axes
        The names or indices of the truth axes, if they are not the last axes.
    flow
        Treat the flow bins as ordinary bins; with ``"truth"``, only those of the truth axes, as
        TUnfold does. Otherwise matched entries outside the measured range
        are misses, and those outside the truth range are fakes.
    measured_binning, truth_binning
        The bins of a side, as a `Binning`, axes or ``"file.root:key"`` of a TUnfoldBinning. The
        histograms are then on a finer grid, or on the bin numbers of an irregular binning.
    select
        The choices for the category axes of all these histograms, as in `hepunfold.select`.
        ``{name: sum}`` also removes a numeric axis, such as an unused one of a THnSparse.
    variations
        The category axis whose labels, except ``"nominal"``, are systematic variations.

    Examples
    --------
    >>> response = Response([[60, 10], [20, 70]], truth=[100, 160])
    >>> response.efficiency
    array([0.8, 0.5])
    """

    __array_ufunc__ = None  # a NumPy scalar on the left of * defers to __rmul__

    def __init__(
        self,
        migration: HistogramLike | ResponseContents,
        *,
        truth: HistogramLike | None = None,
        measured: HistogramLike | None = None,
        misses: HistogramLike | None = None,
        fakes: HistogramLike | None = None,
        efficiency: HistogramLike | None = None,
        acceptance: HistogramLike | None = None,
        truth_axes: TruthAxes | None = None,
        flow: bool | Literal["truth"] = False,
        measured_binning: BinningSource | None = None,
        truth_binning: BinningSource | None = None,
        select: Mapping[str, CategoryChoice] | None = None,
        variations: str | None = None,
    ) -> None:
        if not isinstance(migration, ResponseContents):
            totals = {"truth": truth, "misses": misses, "efficiency": efficiency}
            totals |= {"measured": measured, "fakes": fakes, "acceptance": acceptance}
            binnings = {
                side: convert_to_binning(source, has_flow_bins(flow, side))
                for side, source in (("measured", measured_binning), ("truth", truth_binning))
                if source is not None
            }
            reader = ResponseReader(truth_axes, flow, binnings, select or {}, variations)
            migration = reader.read(migration, totals)
        self._contents = migration

    @classmethod
    def from_simulation(
        cls,
        measured: Binning,
        truth: Binning,
        simulation: MigrationCounts,
        variations: Mapping[str, MigrationCounts] | None = None,
    ) -> Self:
        """Create a response from nominal and varied counts that are already on flat bins."""
        counts: CountsByVariation = {None: simulation}
        counts.update((variations or {}).items())
        return cls(ResponseContents(ResponseAccumulator(measured, truth, counts)))

    @classmethod
    def from_matrix(
        cls,
        probabilities: HistogramLike,
        *,
        truth: HistogramLike | None = None,
        effective_area: bool = False,
    ) -> Self:
        """Create a response without statistical uncertainty.

        Parameters
        ----------
        probabilities
            P[measured, truth], including the efficiency, so that each column sums to at most 1.
        truth
            The simulated truth spectrum, which priors and regularization refer to.
        effective_area
            Allow column sums above 1: the matrix holds the expected counts for each unit of the
            truth, such as an effective area for a fluence.
        """
        return cls(read_probability_matrix(probabilities, truth, effective_area))

    @classmethod
    def empty(
        cls,
        measured_axes: BinningSource,
        truth_axes: BinningSource,
        *,
        flow: bool | Literal["truth"] = False,
    ) -> Self:
        """Create a response to `fill`. A side is an axis, edges, a list of them or a `Binning`."""
        binnings = (
            convert_to_binning(measured_axes, has_flow_bins(flow, "measured")),
            convert_to_binning(truth_axes, has_flow_bins(flow, "truth")),
        )
        for binning in binnings:
            check_grid_size([len(axis) + 2 for axis in binning.axes], "One side of the response")
        return cls(ResponseContents(ResponseAccumulator(*binnings, {})))

    def like(self, migration: HistogramLike, **totals: HistogramLike | None) -> Response:
        """Read another matrix and its totals, with the bins and the axis order of this response.

        If this response came from `from_matrix`, a matrix without totals holds probabilities.
        """
        if self._contents.is_probability_matrix and not totals:
            truth = self.truth if self.has_simulated_truth else None
            is_effective_area = bool(self.efficiency.max() > MAX_PROBABILITY_SUM)
            return Response.from_matrix(migration, truth=truth, effective_area=is_effective_area)
        binnings = {"measured": self.measured_binning, "truth": self.truth_binning}
        reader = ResponseReader(
            self._contents.truth_axes, binnings=binnings, summed_axes=self._contents.summed_axes
        )
        return Response(reader.read(migration, totals))

    def fill(
        self,
        measured: AxisColumns,
        truth: AxisColumns,
        weight: ColumnLike | None = None,
        *,
        match: ColumnLike | None = None,
        variation: str | None = None,
    ) -> Self:
        """Add entries, in place.

        Parameters
        ----------
        measured, truth
            A NumPy or awkward array, or a tuple with one for each axis. NaN, masked or None on
            the measured side is a miss; on the truth side, a fake.
        weight
            One weight for each entry or event. Weights may be negative.
        match
            For each measured object, its index among the event's truth objects, or -1. Truth
            objects that no index refers to are misses. If several measured objects refer to one,
            all but the first are fakes. Without `match`, the sides are paired elementwise.
        variation
            Fill this systematic variation, such as ``"jesUp"``, instead of the nominal response.
        """
        self._contents.accumulator.fill(measured, truth, weight, match, variation)
        return self

    def fill_from(
        self,
        files: TreeFiles,
        measured: AxisExpressions,
        truth: AxisExpressions,
        *,
        weight: str | float | None = None,
        cut: str | float | None = None,
        measured_cut: str | float | None = None,
        truth_cut: str | float | None = None,
        match: str | None = None,
        variations: Mapping[str, Mapping[str, ExpressionSource]] | None = None,
        tree: str | None = None,
        executor: Executor | None = None,
    ) -> Self:
        """Add the events of TTrees or RNTuples, in place and in bounded memory.

        Parameters
        ----------
        files
            ``"file.root:tree"``, a glob pattern, or a list of them.
        measured, truth, weight, match
            Expressions of branches for the arguments of `fill`; a list for several axes.
        cut, measured_cut, truth_cut
            An entry that fails the cut is discarded, a miss or a fake, respectively.
        variations
            For each systematic variation, the arguments among the seven above that it replaces.
        tree
            The name of the tree, for files that have several and are given without one.
        executor
            Any `concurrent.futures` executor. The result does not depend on it.
        """
        from hepunfold.response.tree_filling import count_tree_entries

        sources: dict[str, ExpressionSource] = {"measured": measured, "truth": truth}
        sources |= {"weight": weight, "match": match}
        sources |= {"cut": cut, "measured_cut": measured_cut, "truth_cut": truth_cut}
        binnings = self.measured_binning, self.truth_binning
        self._contents.accumulator.add_counts(
            count_tree_entries(*binnings, sources, variations or {}, files, tree, executor)
        )
        return self

    @property
    def measured_binning(self) -> Binning:
        """The measured bins."""
        return self._contents.accumulator.measured_binning

    @property
    def truth_binning(self) -> Binning:
        """The truth bins."""
        return self._contents.accumulator.truth_binning

    @property
    def simulation(self) -> MigrationCounts:
        """The nominal counts, over flat bins."""
        return self._contents.accumulator.get_nominal_counts()

    @property
    def variations(self) -> Mapping[str, MigrationCounts]:
        """The counts of each systematic variation, by name."""
        return MappingProxyType(
            {name: counts for name, counts in self._counts.items() if name is not None}
        )

    @property
    def specified_totals(self) -> tuple[str, ...]:
        """The sides, ``"measured"`` or ``"truth"``, whose unmatched entries are known."""
        return self._contents.specified_totals

    @property
    def has_simulated_truth(self) -> bool:
        """False if the response came from `from_matrix` without a truth spectrum."""
        return self._contents.has_simulated_truth

    @property
    def matrix(self) -> FloatArray:
        """P[measured, truth] = N / T over flat bins in C order, including the efficiency."""
        return make_read_only(to_dense(self.simulation.matrix))

    @property
    def sparse_matrix(self) -> csr_array:
        """A copy of `matrix` as a `scipy.sparse` array, which needs no memory for empty cells."""
        return to_sparse(self.simulation.matrix).copy()

    @property
    def truth(self) -> hist.Hist:
        """The simulated truth spectrum, including the misses."""
        simulation = self.simulation
        return self.truth_binning.to_hist(simulation.truth, simulation.truth_variances)

    @property
    def measured(self) -> hist.Hist:
        """The simulated measured spectrum, including the fakes."""
        simulation = self.simulation
        return self.measured_binning.to_hist(simulation.measured, simulation.measured_variances)

    @property
    def efficiency(self) -> FloatArray:
        """The fraction of each truth bin that is measured in any bin."""
        return compute_column_sums(self.simulation.matrix).reshape(self.truth_binning.shape)

    @property
    def acceptance(self) -> FloatArray:
        """The fraction of each measured bin that is not fake."""
        return self.simulation.acceptance.reshape(self.measured_binning.shape)

    @property
    def purity(self) -> FloatArray:
        """N_ii / m_i: the fraction of a bin's measured entries that were generated in it.

        Like `stability`, it has the truth shape, and is NaN for a truth bin that is not a union
        of measured bins.
        """
        purity = compute_purity(self.simulation, self.measured_binning, self.truth_binning)
        return purity.reshape(self.truth_binning.shape)

    @property
    def stability(self) -> FloatArray:
        """N_ii / sum_j N_ji: the fraction of a truth bin's matched entries measured in that bin."""
        stability = compute_stability(self.simulation, self.measured_binning, self.truth_binning)
        return stability.reshape(self.truth_binning.shape)

    def fold(self, truth: HistogramLike, *, fakes: bool = False) -> FloatArray:
        """Return ``P t`` in the measured shape; with `fakes`, divided by the acceptance."""
        spectrum, _ = read_bins(truth, self.truth_binning, "spectrum", "truth")
        folded = self.simulation.matrix @ spectrum
        if fakes:
            folded = safe_divide(folded, self.simulation.acceptance)
        return folded.reshape(self.measured_binning.shape)

    def rebin(
        self, measured: SideRebinSpec | None = None, truth: SideRebinSpec | None = None
    ) -> Response:
        """Merge bins. Entries outside a narrower range become misses or fakes.

        Parameters
        ----------
        measured, truth
            For one axis a factor, edges or an axis; for several a tuple of those or a dict by
            name; or a `Binning`.
        """
        measured_binning = _rebin_side(self.measured_binning, measured)
        truth_binning = _rebin_side(self.truth_binning, truth)
        measured_bins = self.measured_binning.merged_into(measured_binning)
        truth_bins = self.truth_binning.merged_into(truth_binning)
        shape = measured_binning.size, truth_binning.size
        counts_by_variation = dict(self._counts)
        if None in counts_by_variation and truth_binning.size < self.truth_binning.size:
            counts_by_variation[None] = self.simulation.assign_sub_bins(self.truth_binning)
        rebinned_counts = {
            name: counts.rebin(measured_bins, truth_bins, shape)
            for name, counts in counts_by_variation.items()
        }
        accumulator = ResponseAccumulator(measured_binning, truth_binning, rebinned_counts)
        return type(self)(replace(self._contents, accumulator=accumulator))

    def same_bins(self, other: Response) -> bool:
        """Return True if `other` has the same measured bins and the same truth bins."""
        has_same_truth = self.truth_binning.matches(other.truth_binning)
        return has_same_truth and self.measured_binning.matches(other.measured_binning)

    @property
    def _counts(self) -> CountsByVariation:
        return self._contents.accumulator.flush()

    def _copy_contents(self, counts: CountsByVariation) -> ResponseContents:
        """Return the contents of this response, with other `counts` on the same bins."""
        accumulator = ResponseAccumulator(self.measured_binning, self.truth_binning, counts)
        return replace(self._contents, accumulator=accumulator)

    def __copy__(self) -> Self:
        return type(self)(self._copy_contents(self._counts))

    def __add__(self, other: Response | Literal[0]) -> Self:
        if isinstance(other, int) and other == 0:  # the start value of sum()
            return self.__copy__()
        if not isinstance(other, Response):
            return NotImplemented
        if not self.same_bins(other):
            raise InputError(f"Responses with different bins cannot be added: {self} and {other}.")
        self.measured_binning.check_axis_names(other.measured_binning.axes, "The added response")
        self.truth_binning.check_axis_names(other.truth_binning.axes, "The added response")
        unpaired_names = sorted(self.variations.keys() ^ other.variations.keys())
        if unpaired_names and not (self.simulation.is_empty or other.simulation.is_empty):
            raise InputError(
                f"Only one of two added responses has the variations {unpaired_names}. Fill them "
                "in both, with the nominal entries where a sample is not affected."
            )
        contents = replace(
            self._copy_contents(add_by_variation(self._counts, other._counts)),
            specified_totals=tuple(sorted({*self.specified_totals, *other.specified_totals})),
            has_simulated_truth=self.has_simulated_truth and other.has_simulated_truth,
        )
        return type(self)(contents)

    __radd__ = __add__

    def __mul__(self, factor: float) -> Self:
        if not isinstance(factor, Real):
            return NotImplemented
        if not math.isfinite(factor):
            raise InputError(f"A response cannot be scaled by {factor}.")
        scaled_counts = {name: counts * float(factor) for name, counts in self._counts.items()}
        return type(self)(self._copy_contents(scaled_counts))

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Response):
            return NotImplemented
        variations, other_variations = self.variations, other.variations
        return (
            self.same_bins(other)
            and variations.keys() == other_variations.keys()
            and self.simulation.is_close(other.simulation)
            and all(counts.is_close(other_variations[name]) for name, counts in variations.items())
        )

    def to_table(self) -> Table:
        """Tabulate the entries, efficiency, purity and stability of each truth bin."""
        binning, simulation = self.truth_binning, self.simulation
        columns = {
            "truth bin": [binning.describe(index) for index in range(binning.size)],
            **({"entries": simulation.truth} if self.has_simulated_truth else {}),
            "efficiency": self.efficiency.ravel().round(TABLE_DECIMALS),
            "purity": self.purity.ravel().round(TABLE_DECIMALS),
            "stability": self.stability.ravel().round(TABLE_DECIMALS),
        }
        notes = []
        if simulation.fakes.any():
            notes.append(f"fakes: {simulation.fakes.sum() / simulation.measured.sum():.2%}")
        if self.variations:
            notes.append(f"variations: {len(self.variations)}")
        return Table(repr(self), columns, tuple(notes))

    def __repr__(self) -> str:
        return f"Response(measured: {self.measured_binning}; truth: {self.truth_binning})"

    def _repr_html_(self) -> str:
        return self.to_table().html()

    def to_record(self) -> Record:
        """Return the record for a saved file."""
        return {
            "measured": self.measured_binning.to_record(),
            "truth": self.truth_binning.to_record(),
            "simulation": self.simulation.to_record(),
            "variations": {name: counts.to_record() for name, counts in self.variations.items()},
            "given": list(self.specified_totals),
            "has_spectrum": self.has_simulated_truth,
            "truth_axes": np.asarray(self._contents.truth_axes, dtype=object).tolist(),
            **({"summed_axes": list(axes)} if (axes := self._contents.summed_axes) else {}),
            "of_probabilities": self._contents.is_probability_matrix,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Rebuild from the output of `to_record`."""
        counts: CountsByVariation = {None: MigrationCounts.from_record(record["simulation"])}
        for name, variation in record["variations"].items():
            counts[name] = MigrationCounts.from_record(variation)
        accumulator = ResponseAccumulator(
            Binning.from_record(record["measured"]), Binning.from_record(record["truth"]), counts
        )
        contents = ResponseContents(
            accumulator,
            specified_totals=tuple(record["given"]),
            has_simulated_truth=record["has_spectrum"],
            truth_axes=record.get("truth_axes"),
            summed_axes=tuple(record.get("summed_axes", ())),
            is_probability_matrix=record.get("of_probabilities", False),
        )
        return cls(contents)


def _rebin_side(binning: Binning, bins: SideRebinSpec | None) -> Binning:
    if isinstance(bins, Mapping):
        return binning.rebinned(**bins)
    if len(binning.axes) > 1 and isinstance(bins, tuple | list):
        return binning.rebinned(*bins)
    return binning.rebinned(cast(RebinSpec | Binning | None, bins))
