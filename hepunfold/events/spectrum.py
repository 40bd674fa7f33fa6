"""The accumulator for data in which one event has several entries."""

import copy
from collections.abc import Iterable
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Self

import hist
import numpy as np

from hepunfold.binning import Axis, Binning, pad_flow_cells
from hepunfold.errors import InputError, check_count
from hepunfold.events.bin_indexer import BinIndexer
from hepunfold.events.columns import flatten_events, split_by_axis
from hepunfold.events.event_keys import compute_event_keys
from hepunfold.events.replica_sums import MAX_REPLICA_COUNT, ReplicaSums
from hepunfold.events.typing import (
    AxisColumns,
    AxisExpressions,
    ColumnLike,
    EventColumns,
    TreeFiles,
)
from hepunfold.inputs import BinningSource, Histogram, convert_to_binning
from hepunfold.inputs.histogram import check_grid_size
from hepunfold.linalg import arrays_are_close, make_read_only, to_dense
from hepunfold.matrices import (
    add_matrices,
    align_matrices,
    build_matrix,
    get_values,
    list_cells,
    matrix_from_record,
    matrix_to_record,
)
from hepunfold.typing import Array, Executor, Matrix, Record

if TYPE_CHECKING:  # only fill_from needs the expression interpreter
    from hepunfold.events.fill_expressions import FillExpressions
    from hepunfold.events.trees import Chunk


class Spectrum:
    """A histogram that also accumulates the covariance between its bins.

    Events are independent, but the jets of one event are not. With v the vector of an event's
    weights in each bin, the values are the sum of v over events and the covariance is the sum of
    v v'. `Unfolder.unfold` uses both. Spectra can be added, so a spectrum is a coffea accumulator.

    Parameters
    ----------
    axes
        An axis, edges, a list of them or a `Binning`.
    flow
        Treat the underflow and overflow as bins, for a response that does so.
    replicas
        The number of bootstrap replicas, in which each event has Poisson weights that depend only
        on its event number. Results from such spectra know their mutual statistical correlation.

    Examples
    --------
    >>> spectrum = Spectrum([0, 1, 2]).fill([[0.5, 1.5], [1.5]])
    >>> spectrum.cov.tolist()
    [[1.0, 1.0], [1.0, 2.0]]
    """

    def __init__(self, axes: BinningSource, *, flow: bool = False, replicas: int = 0) -> None:
        check_count("replicas", replicas, 0, MAX_REPLICA_COUNT)
        self.binning = convert_to_binning(axes, flow)
        check_grid_size([self.binning.size], "The spectrum")
        self._values = np.zeros(self.binning.size)
        no_cells = np.zeros(0, int)
        self._cov = build_matrix(no_cells, no_cells, no_cells, (self.binning.size,) * 2)
        self._replica_sums = (
            ReplicaSums.create_empty(self.binning.size, int(replicas)) if replicas else None
        )

    def fill(
        self,
        values: AxisColumns,
        weight: ColumnLike | None = None,
        *,
        event: EventColumns | None = None,
    ) -> Self:
        """Add events, in place. All entries of an event must be in the same call.

        Parameters
        ----------
        values
            A NumPy or awkward array, or a tuple with one for each axis. The first dimension
            indexes events. NaN, masked and None entries are skipped.
        weight
            One weight for each entry or event.
        event
            The event number of each event or entry, or a tuple such as ``(run, event)``. Entries
            with equal numbers are one event. A spectrum with replicas requires it.
        """
        from scipy.sparse import csr_array

        self._check_event_argument(event)
        bin_count = self.binning.size
        columns, weights, identifiers = flatten_events(
            split_by_axis(values, len(self.binning.axes), "measured"), weight, event
        )
        bin_indices = BinIndexer(self.binning).find_bins(columns)
        is_binned = bin_indices < bin_count
        bin_indices, weights = bin_indices[is_binned], weights[is_binned].astype(float)
        identifiers = [column[is_binned] for column in identifiers]
        needs_keys = self._replica_sums or len(identifiers) > 1
        keys = event_indices = compute_event_keys(identifiers) if needs_keys else identifiers[0]
        if event is not None:
            keys, event_indices = np.unique(keys, return_inverse=True, equal_nan=False)

        # Row e is the vector v of event e: the constructor sums duplicate (event, bin) pairs.
        shape = event_indices.max(initial=0) + 1, bin_count
        event_vectors = csr_array((weights, (event_indices, bin_indices)), shape=shape)
        if self._replica_sums and keys.size:
            self._replica_sums.fill(event_vectors, keys, len(identifiers))
        products = (event_vectors.T @ event_vectors).tocoo()
        cov_increment = build_matrix(products.row, products.col, products.data, products.shape)
        self._cov = add_matrices(self._cov, cov_increment)
        self._values += np.bincount(bin_indices, weights, bin_count)
        return self

    def fill_from(
        self,
        files: TreeFiles,
        values: AxisExpressions,
        *,
        weight: str | float | None = None,
        cut: str | float | None = None,
        event: AxisExpressions | None = None,
        tree: str | None = None,
        executor: Executor | None = None,
    ) -> Self:
        """Add the events of TTrees or RNTuples, in place and in bounded memory.

        Parameters
        ----------
        files
            ``"file.root:tree"``, a glob pattern, or a list of them.
        values, weight
            Expressions of branches for the arguments of `fill`; a list for several axes.
        cut
            A condition. Entries for which it is false are skipped.
        event
            The expression of the event number, or a list such as ``["run", "event"]``.
        tree
            The name of the tree in files that are given without one and have several.
        executor
            Any `concurrent.futures` executor. The sums do not depend on it.
        """
        from hepunfold.events.fill_expressions import FillExpressions
        from hepunfold.events.trees import map_tree_tasks

        self._check_event_argument(event)
        expressions = FillExpressions(
            {"values": values, "weight": weight, "cut": cut, "event": event},
            {"values": len(self.binning.axes)},
        )
        fill_chunks = partial(_fill_from_chunks, self.binning, self.replica_count, expressions)
        branch_names = sorted(expressions.branch_names)
        # Sum into a new object, so that an error leaves this spectrum unchanged.
        total = sum(map_tree_tasks(fill_chunks, files, tree, branch_names, executor), self)
        self._values, self._cov, self._replica_sums = total._values, total._cov, total._replica_sums
        return self

    def _check_event_argument(self, event: object) -> None:
        if self._replica_sums and event is None:
            raise InputError(
                f"A spectrum with replicas={self.replica_count} requires event: the event numbers, "
                "or the run and event numbers, which determine the weights of the replicas."
            )

    @property
    def values(self) -> Array:
        """The sum of weights in each bin."""
        return make_read_only(self._values.reshape(self.binning.shape).copy())

    @property
    def cov(self) -> Array:
        """The covariance over ``values.ravel()``."""
        return make_read_only(to_dense(self._cov.copy()))

    @property
    def variances(self) -> Array:
        """The diagonal of `cov`, in the shape of `values`."""
        return make_read_only(self._cov.diagonal().reshape(self.binning.shape).copy())

    @property
    def replica_count(self) -> int:
        """The number of bootstrap replicas."""
        return self._replica_sums.replica_count if self._replica_sums else 0

    @property
    def replicas(self) -> Array:
        """The values of each bootstrap replica, of shape (replicas, *bins)."""
        replicas = np.tile(self._values, (self.replica_count, 1))
        if self._replica_sums:
            replicas += self._replica_sums.deviations.sum(1).T
        return make_read_only(replicas.reshape(self.replica_count, *self.binning.shape))

    @property
    def hist(self) -> hist.Hist:
        """The values and variances, without the correlations."""
        return self.binning.to_hist(self._values, self._cov.diagonal())

    def to_histogram(self, name: str) -> Histogram:
        """Convert to the internal histogram, which error messages refer to as `name`."""
        rows, columns, _ = list_cells(self._cov)
        if self._replica_sums:
            self._replica_sums.check_unique_events(self._cov.sum(), name)
        return Histogram(
            axes=(Axis.from_size(self.binning.size),),
            sumw=pad_flow_cells(self._values, 0.0),
            sumw2=pad_flow_cells(self._cov.diagonal(), 0.0),
            name=name,
            binning=self.binning,
            cov=to_dense(self._cov) if (rows != columns).any() else None,
            replicas=self._replica_sums.to_replicas() if self._replica_sums else None,
        )

    def _replace_contents(self, values: Array, cov: Matrix, sums: ReplicaSums | None) -> Self:
        spectrum = copy.copy(self)
        spectrum._values, spectrum._cov, spectrum._replica_sums = values, cov, sums
        return spectrum

    def __add__(self, other: Spectrum | int) -> Self:
        if isinstance(other, int) and other == 0:  # the start value of sum()
            return self * 1
        if not isinstance(other, Spectrum):
            return NotImplemented
        if not self.binning.matches(other.binning):
            raise InputError(f"Spectra with different bins cannot be added: {self} and {other}.")
        self.binning.check_axis_names(other.binning.axes, "The added spectrum")
        if self.replica_count != other.replica_count:
            raise InputError(
                f"Spectra with replicas={self.replica_count} and replicas={other.replica_count} "
                "cannot be added. Fill both with the same number."
            )
        sums, other_sums = self._replica_sums, other._replica_sums
        return self._replace_contents(
            self._values + other._values,
            add_matrices(self._cov, other._cov),
            sums + other_sums if sums and other_sums else None,
        )

    __radd__ = __add__

    def __mul__(self, factor: float) -> Self:
        if not isinstance(factor, Real):
            return NotImplemented
        scale, sums = float(factor), self._replica_sums
        return self._replace_contents(
            self._values * scale, self._cov * scale**2, sums * scale if sums else None
        )

    __rmul__ = __mul__
    __array_ufunc__ = None  # makes a NumPy scalar on the left defer to __rmul__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spectrum):
            return NotImplemented
        return (
            self.binning.matches(other.binning)
            and arrays_are_close(self._values, other._values)
            and arrays_are_close(*map(get_values, align_matrices([self._cov, other._cov])))
            and self.replica_count == other.replica_count
            and (not self.replica_count or arrays_are_close(self.replicas, other.replicas))
        )

    def __repr__(self) -> str:
        replicas = f", replicas={self.replica_count}" if self.replica_count else ""
        return f"Spectrum({self.binning}{replicas})"

    def to_record(self) -> Record:
        """Return the fields to serialize."""
        return {
            "binning": self.binning.to_record(),
            "values": self._values,
            "cov": matrix_to_record(self._cov),
            **({"replicas": self._replica_sums.to_record()} if self._replica_sums else {}),
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Deserialize the result of `to_record`."""
        spectrum = cls(Binning.from_record(record["binning"]))
        spectrum._values = np.array(record["values"])
        spectrum._cov = matrix_from_record(record["cov"])
        if "replicas" in record:
            spectrum._replica_sums = ReplicaSums.from_record(record["replicas"])
        return spectrum


def _fill_from_chunks(
    binning: Binning, replica_count: int, expressions: FillExpressions, chunks: Iterable[Chunk]
) -> Spectrum:
    spectrum = Spectrum(binning, replicas=replica_count)
    for chunk in chunks:
        weight, event = expressions.evaluate_weight(chunk), expressions.evaluate_event(chunk)
        spectrum.fill(expressions.evaluate_columns("values", chunk), weight, event=event)
    return spectrum
