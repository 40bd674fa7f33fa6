"""The result of OmniFold: event weights, which can be histogrammed in any binning."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from hepunfold.binning import Binning, BinningLike
from hepunfold.covariance import FactoredCovariance
from hepunfold.errors import InputError, check_choice
from hepunfold.events.bin_indexer import BinIndexer
from hepunfold.families import ENVELOPE, combine_shifts
from hepunfold.linalg import make_read_only
from hepunfold.ratios.events import EventsLike, FeatureSchema, SimulatedEvents, sum_by_bin
from hepunfold.ratios.folds import FOLD_COUNT
from hepunfold.ratios.omnifold_inputs import EventSystematic
from hepunfold.ratios.omnifold_linearization import Convergence
from hepunfold.ratios.omnifold_variation import TruthEvents, VariedWeights
from hepunfold.response import Response
from hepunfold.result import Estimate, Result
from hepunfold.result.lineage import Dependency, Origin
from hepunfold.statistics import compute_ess
from hepunfold.typing import Array, BoolArray, FloatArray, IndexArray, Record

# The name or index of the feature or observable on each axis, or a function that converts
# events[event, feature] to one column for each axis.
type FeatureSelection = str | int | Sequence[str | int] | Callable[[FloatArray], EventsLike]


@dataclass(frozen=True, eq=False, repr=False)
class Unfolded:
    """The unfolded events.

    Attributes
    ----------
    table, unit
        Their product is ``weights[event, column]``. The columns are the result, the members of
        the ensemble, and the bootstrap replicas.
    sources
        The sample that each replica resampled, or ``"smoothing"`` for the unsmoothed replica.
    convergence
        The number of iterations, whether they converged, and the bias that they left.
    systematics
        The weights under each variation of each systematic.
    """

    simulated: SimulatedEvents
    table: Array
    unit: float
    sources: list[str]
    settings: Record
    convergence: Convergence
    systematics: Sequence[EventSystematic[VariedWeights]] = ()

    @cached_property
    def weights(self) -> FloatArray:
        """The weight of each simulated event, including its input weight, normalized to the data.

        A weighted histogram of the truth is the unfolded spectrum. One of the measured level,
        which includes the fakes, should match the data minus the background.
        """
        return make_read_only(self.unit * self.table[:, 0].astype(float))

    @cached_property
    def truth_events(self) -> TruthEvents:
        """The events of the nominal simulation that have a truth."""
        return TruthEvents.from_simulation(self.simulated)

    @property
    def diagnostics(self) -> Record:
        """The diagnostics that every `result` has, such as ``"iterations"`` and ``"converged"``."""
        return {
            "iterations": self.convergence.iterations,
            "converged": self.convergence.is_converged,
            "bootstraps": len(self.sources),
            "replicas": dict(Counter(source for source in self.sources if source != "smoothing")),
            "ess": self._truth_ess,
        }

    def result(
        self,
        axes: BinningLike,
        features: FeatureSelection | None = None,
    ) -> Result:
        """Histogram the unfolded events, with their covariance.

        Parameters
        ----------
        axes
            An axis, bin edges, a list of them or a `Binning`.
        features
            The name or index of the truth feature on each axis, or the name of one of the
            `observables`. By default, they are matched by the names of the axes, or else in order.
            For a function of the features, pass one that converts ``truth[event, feature]`` to a
            column for each axis.
        """
        binning, simulated = Binning.of(axes), self.simulated
        find_bins = partial(
            find_truth_bins, schema=simulated.truth_features, binning=binning, features=features
        )
        truth_bin_indices = find_bins(self.truth_events)
        # The index binning.size collects the fakes and the events outside the binning.
        bin_indices = np.full(len(self.table), binning.size)
        bin_indices[simulated.has_truth] = truth_bin_indices

        def find_occupied_bins(is_selected: BoolArray) -> BoolArray:
            return np.bincount(bin_indices[is_selected], minlength=binning.size + 1)[:-1] > 0

        has_events = find_occupied_bins(simulated.weight != 0)
        has_matched_events = find_occupied_bins(simulated.is_matched)
        if not has_matched_events.any():
            raise InputError(f"No simulated event that is measured has its truth in {binning}.")
        unconstrained_bins = tuple(np.flatnonzero(has_events & ~has_matched_events).tolist())

        sums = sum_by_bin(bin_indices, self.table, binning.size + 1)[:-1].T
        spectra = self.unit * sums * has_matched_events
        [values], member_spectra, replica_spectra = np.split(spectra, [1, 1 + FOLD_COUNT])
        factors = _compute_factor_by_source(member_spectra, replica_spectra, self.sources)
        if bias := self.convergence.bias:
            is_counted = np.append(has_matched_events, False)[bin_indices]
            factors["regularization"] = bias.compute_factor(
                simulated.truth[is_counted],
                self.weights[is_counted],
                bin_indices[is_counted],
                binning.size,
            )

        def compute_shift(varied: VariedWeights) -> Array:
            indices = find_bins(varied.events) if varied.events else truth_bin_indices
            varied_sums = np.bincount(indices, varied.column, binning.size + 1)[:-1]
            return varied.unit * varied_sums * has_matched_events - values

        shifts = {}
        for item in self.systematics:
            rows = list(map(compute_shift, item.variations))
            if item.combine == ENVELOPE:  # its last member is the nominal input
                rows.append(np.zeros_like(values))
            shifts[item.name] = combine_shifts(np.array(rows), item.combine)
        group_of = {item.name: item.group for item in self.systematics if item.group}
        covariances = {source: factor.T @ factor for source, factor in factors.items()}
        dependencies = (
            (_build_dependency(factors, self.weights[simulated.is_matched]),) if factors else ()
        )
        estimate = Estimate(
            values, covariances, shifts, self.diagnostics, dependencies=dependencies
        )
        return Result(binning, estimate, "omnifold", self.settings, unconstrained_bins, group_of)

    def with_observables(self, observables: EventsLike) -> Unfolded:
        """Return a copy with further `observables`: named columns over the simulated events."""
        if names := [
            item.name
            for item in self.systematics
            if any(varied.events for varied in item.variations)
        ]:
            raise InputError(
                f"The systematics {names} have other events, which would lack these observables. "
                "Pass observables to OmniFold and to each EventSample with a truth."
            )
        return replace(self, simulated=self.simulated.add_observables(observables))

    def response(
        self,
        like: Response,
        measured: FeatureSelection | None = None,
        truth: FeatureSelection | None = None,
    ) -> Response:
        """Fill a response in the binning of `like` with the reweighted simulation.

        Pass it to ``hu.Systematic(name, response=...)`` or ``studies.non_closure(reweighted=...)``.
        `measured` and `truth` select the features of each level, as `features` does in `result`.
        """
        simulated = self.simulated
        measured_columns = _select_columns(
            simulated.measured, simulated.measured_features, {}, measured, like.measured_binning
        )
        truth_columns = _select_columns(
            simulated.truth,
            simulated.truth_features,
            simulated.observables,
            truth,
            like.truth_binning,
        )
        truth_columns = [np.where(simulated.has_truth, column, np.nan) for column in truth_columns]
        response = Response.empty(like.measured_binning, like.truth_binning)
        return response.fill(tuple(measured_columns), tuple(truth_columns), self.weights)

    @property
    def _truth_ess(self) -> float:
        return compute_ess(self.weights[self.simulated.has_truth])

    def __repr__(self) -> str:
        return (
            f"<OmniFold weights of {len(self.table)} events, effectively "
            f"{self._truth_ess:.0f}, with {len(self.sources)} bootstraps>"
        )

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        return {
            "simulated": self.simulated.to_record(),
            "table": self.table,
            "unit": self.unit,
            "sources": self.sources,
            "settings": self.settings,
            "convergence": self.convergence.to_record(),
            "systematics": [item.to_record(VariedWeights.to_record) for item in self.systematics],
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        return cls(
            simulated=SimulatedEvents.from_record(record["simulated"]),
            table=record["table"],
            unit=record["unit"],
            sources=record["sources"],
            settings=record["settings"],
            convergence=Convergence.from_record(record["convergence"]),
            systematics=[
                EventSystematic.from_record(item, VariedWeights.from_record)
                for item in record["systematics"]
            ],
        )


def find_truth_bins(
    events: TruthEvents, schema: FeatureSchema, binning: Binning, features: FeatureSelection | None
) -> IndexArray:
    """Return the flat bin of each of `events`, or ``binning.size`` if it is in none."""
    columns = _select_columns(events.features, schema, events.observables, features, binning)
    return BinIndexer(binning).find_bins(columns)


def compute_replica_shifts(members: Array, replicas: Array) -> Array:
    """Subtract the nominal member of each replica's fold, which has the same training noise."""
    return replicas - members[np.arange(len(replicas)) % FOLD_COUNT]


def _compute_factor_by_source(
    member_spectra: Array, replica_spectra: Array, sources: list[str]
) -> dict[str, Array]:
    """Return F[row, bin] for each source, whose covariance is F'F, or {} without replicas."""
    if not sources:
        return {}
    shifts = compute_replica_shifts(member_spectra, replica_spectra)
    factor_by_source = {
        source: shifts[np.equal(sources, source)] / count**0.5
        for source, count in Counter(sources).items()
    }
    deviations = member_spectra - member_spectra.mean(0)
    return factor_by_source | {"ensemble": deviations / (FOLD_COUNT * (FOLD_COUNT - 1)) ** 0.5}


def _build_dependency(factor_by_source: Mapping[str, Array], weights: Array) -> Dependency:
    """Return the dependency of a spectrum on a standard normal variable for each row of a factor.

    All spectra of one unfolding share these variables, which correlates them. The `weights` of its
    events distinguish them from those of another unfolding.
    """
    derivatives = np.concatenate(list(factor_by_source.values()))
    ends = np.cumsum(list(map(len, factor_by_source.values())))
    selections = map(FactoredCovariance.from_factor, np.split(np.eye(ends[-1]), ends[:-1]))
    covariances = dict(zip(factor_by_source, selections, strict=True))
    return Dependency(Origin(np.resize(weights, ends[-1]).copy(), covariances), derivatives)


def _select_columns(
    events: Array,
    schema: FeatureSchema,
    observables: Mapping[str, Array],
    selection: FeatureSelection | None,
    binning: Binning,
) -> list[Array]:
    """Return the values of `events` along each axis of `binning`."""
    axis_count = len(binning.axes)
    if callable(selection):
        return _compute_derived_columns(events, selection, axis_count)
    columns: dict[str | int, Array] = dict(zip(schema.names, events.T, strict=False))
    columns.update(observables.items())
    if selection is None:
        selection = _infer_selection(
            list(columns), schema.count, [axis.name for axis in binning.axes]
        )
    keys = [selection] if isinstance(selection, str | int | np.integer) else list(selection)
    if len(keys) != axis_count:
        raise InputError(
            f"There are {axis_count} axes for {len(keys)} features. Specify the feature of each "
            f"axis, from {[*(schema.names or range(schema.count)), *observables]}."
        )
    columns.update(enumerate(events.T))
    for key in keys:
        check_choice("feature", key, columns)
    return [columns[key] for key in keys]


def _infer_selection(
    names: Sequence[str | int], feature_count: int, axis_names: list[str]
) -> Sequence[str | int]:
    """Select by axis name if a name matches or the counts differ, and otherwise in order."""
    has_names = bool(names) and all(axis_names)
    has_common_name = bool(set(axis_names) & set(names))
    if has_names and (has_common_name or len(axis_names) != feature_count):
        return axis_names
    return range(feature_count)


def _compute_derived_columns(
    events: Array, function: Callable[[FloatArray], EventsLike], axis_count: int
) -> list[Array]:
    """Apply `function` to the rows that are not NaN. The other rows stay NaN."""
    is_present = ~np.isnan(events[:, 0])
    derived = FeatureSchema(axis_count).read_events(
        function(events[is_present]), "the result of the feature function", allow_nan=True
    )
    if len(derived) != is_present.sum():
        raise InputError(
            f"The feature function returned {len(derived)} rows for {is_present.sum()} events. "
            "It must return one row for each event."
        )
    columns = np.full((axis_count, len(events)), np.nan)
    columns[:, is_present] = derived.T
    return list(columns)
