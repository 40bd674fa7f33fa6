"""The parameters of the likelihood: their names, kinds, bounds, constraints and indices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from functools import cached_property
from typing import Self

import numpy as np

from hepunfold.systematics import SHAPE_SOURCE
from hepunfold.typing import Array, BoolArray, IndexArray

NOT_FITTED = -1  # the parameter index of a truth bin that has no parameter


class ParameterKind(IntEnum):
    """What a parameter describes. A `ParameterSet` stores the kinds in this order."""

    SYSTEMATIC = auto()
    SHAPE = auto()  # the shape inside truth bins that the correction leaves
    SIGNAL_STAT = auto()  # simulation statistics of the folded signal
    FAKE_STAT = auto()  # simulation statistics of subtracted fakes
    BACKGROUND_STAT = auto()  # simulation statistics of the backgrounds
    TRUTH_BIN = auto()
    FAKE_YIELD = auto()  # the number of fakes in one channel, with fake_model="bin"
    INTERPOLATED_BIN = auto()  # a truth bin with zero efficiency, determined by the penalty


# The source of uncertainty that reports each kind of unnamed nuisance parameter.
SOURCE_BY_KIND = {
    ParameterKind.SHAPE: SHAPE_SOURCE,
    ParameterKind.SIGNAL_STAT: "response",
    ParameterKind.FAKE_STAT: "response",
    ParameterKind.BACKGROUND_STAT: "background",
}
STAT_KINDS = ParameterKind.SIGNAL_STAT, ParameterKind.FAKE_STAT, ParameterKind.BACKGROUND_STAT
NUISANCE_KINDS = ParameterKind.SYSTEMATIC, *SOURCE_BY_KIND
YIELD_KINDS = ParameterKind.TRUTH_BIN, ParameterKind.FAKE_YIELD, ParameterKind.INTERPOLATED_BIN


@dataclass(frozen=True, eq=False)
class ParameterSet:
    """The vector (theta, t): the nuisance parameters, followed by the yield parameters.

    Attributes
    ----------
    names, kinds
        The name and the `ParameterKind` of each parameter.
    lower, upper
        The bounds of each parameter. They are infinite for nuisance parameters.
    constraint_precisions
        The inverse variance of each parameter's Gaussian constraint, or 0 if it is free.
    index_by_truth_bin
        The parameter index of each flat truth bin, or `NOT_FITTED`.
    eliminates_statistics
        If True, Jacobians, Hessians and covariance matrices omit the parameters of `STAT_KINDS`,
        and span the `retained` parameters. See `hepunfold.likelihood.elimination`.
    """

    names: tuple[str, ...]
    kinds: IndexArray
    lower: Array
    upper: Array
    constraint_precisions: Array
    index_by_truth_bin: IndexArray
    eliminates_statistics: bool = False

    @classmethod
    def from_counts(
        cls,
        systematic_names: Sequence[str],
        stat_count_by_kind: Mapping[ParameterKind, int],
        truth_bin_mask: BoolArray,
        fake_yield_count: int = 0,
    ) -> Self:
        """Create standard normal nuisance parameters and free, non-negative yield parameters."""
        stat_kinds = [
            kind for kind, count in sorted(stat_count_by_kind.items()) for _ in range(count)
        ]
        truth_bins = np.flatnonzero(truth_bin_mask).tolist()
        names = (
            *systematic_names,
            *(f"{SOURCE_BY_KIND[kind]}_stat_{index}" for index, kind in enumerate(stat_kinds)),
            *(f"truth_{truth_bin}" for truth_bin in truth_bins),
            *(f"fakes_{index}" for index in range(fake_yield_count)),
        )
        kinds = np.array(
            [ParameterKind.SYSTEMATIC] * len(systematic_names)
            + stat_kinds
            + [ParameterKind.TRUTH_BIN] * len(truth_bins)
            + [ParameterKind.FAKE_YIELD] * fake_yield_count,
            dtype=np.intp,
        )
        is_nuisance = kinds <= max(NUISANCE_KINDS)
        index_by_truth_bin = np.full(truth_bin_mask.size, NOT_FITTED)
        index_by_truth_bin[truth_bins] = np.flatnonzero(kinds == ParameterKind.TRUTH_BIN)
        return cls(
            names=names,
            kinds=kinds,
            lower=np.where(is_nuisance, -np.inf, 0),
            upper=np.full(kinds.size, np.inf),
            constraint_precisions=is_nuisance.astype(float),
            index_by_truth_bin=index_by_truth_bin,
        )

    def remove_constraints(self, is_free: Sequence[bool]) -> Self:
        """Return a copy without constraints on the systematics for which `is_free` is True."""
        precisions = self.constraint_precisions.copy()
        precisions[self.systematic_slice][np.array(is_free, dtype=bool)] = 0
        return replace(self, constraint_precisions=precisions)

    def append_interpolated_bins(self, truth_bins: IndexArray) -> Self:
        """Return a copy with a free, non-negative parameter for each of `truth_bins`."""
        count = truth_bins.size
        index_by_truth_bin = self.index_by_truth_bin.copy()
        index_by_truth_bin[truth_bins] = self.size + np.arange(count)
        return replace(
            self,
            names=(*self.names, *(f"truth_{truth_bin}" for truth_bin in truth_bins)),
            kinds=np.append(self.kinds, np.full(count, ParameterKind.INTERPOLATED_BIN)),
            lower=np.append(self.lower, np.zeros(count)),
            upper=np.append(self.upper, np.full(count, np.inf)),
            constraint_precisions=np.append(self.constraint_precisions, np.zeros(count)),
            index_by_truth_bin=index_by_truth_bin,
        )

    def replace_yield_bounds(self, bounds: Array) -> Self:
        """Return a copy with other `yield_bounds`."""
        lower, upper = self.lower.copy(), self.upper.copy()
        lower[self.yield_slice], upper[self.yield_slice] = bounds
        return replace(self, lower=lower, upper=upper)

    def get_slice(self, *kinds: ParameterKind) -> slice:
        """Return the indices of the parameters of `kinds`, which must be consecutive kinds."""
        return slice(*self.kinds.searchsorted([min(kinds), max(kinds) + 1]).tolist())

    def get_names(self, *kinds: ParameterKind) -> tuple[str, ...]:
        """Return the names of the parameters of `kinds`, which must be consecutive kinds."""
        return self.names[self.get_slice(*kinds)]

    def get_yield_columns(self, kind: ParameterKind) -> slice:
        """Return the indices of the parameters of `kind` within the yield parameters."""
        indices = self.get_slice(kind)
        return slice(indices.start - self.nuisance_count, indices.stop - self.nuisance_count)

    @property
    def size(self) -> int:
        """The number of parameters."""
        return len(self.names)

    @cached_property
    def nuisance_slice(self) -> slice:
        """The indices of theta."""
        return self.get_slice(*NUISANCE_KINDS)

    @cached_property
    def yield_slice(self) -> slice:
        """The indices of t."""
        return self.get_slice(*YIELD_KINDS)

    @cached_property
    def systematic_slice(self) -> slice:
        """The indices of the systematics, both in (theta, t) and in theta."""
        return self.get_slice(ParameterKind.SYSTEMATIC)

    @cached_property
    def eliminated_slice(self) -> slice:
        """The indices of the parameters that are not `retained`, which are the last of theta."""
        if self.eliminates_statistics:
            return self.get_slice(*STAT_KINDS)
        return slice(self.nuisance_count, self.nuisance_count)

    @cached_property
    def eliminated_count(self) -> int:
        """The number of parameters that are not `retained`."""
        return self.eliminated_slice.stop - self.eliminated_slice.start

    @property
    def retained(self) -> ParameterSet:
        """The parameters that dense matrices span: all of them, unless some are eliminated."""
        return self._retained_subset if self.eliminated_count else self

    @cached_property
    def _retained_subset(self) -> ParameterSet:
        eliminated, indices = self.eliminated_slice, self.index_by_truth_bin
        arrays = self.kinds, self.lower, self.upper, self.constraint_precisions
        kinds, lower, upper, precisions = map(self.select_retained, arrays)
        names = self.names[: eliminated.start] + self.names[eliminated.stop :]
        indices = np.where(indices == NOT_FITTED, NOT_FITTED, indices - self.eliminated_count)
        return ParameterSet(names, kinds, lower, upper, precisions, indices)

    def select_retained(self, values: Array) -> Array:
        """Convert a last axis of all parameters to the `retained` ones. It may return `values`."""
        if not self.eliminated_count:
            return values
        eliminated = self.eliminated_slice
        return np.concatenate([values[..., : eliminated.start], values[..., eliminated.stop :]], -1)

    def expand_retained(self, values: Array, eliminated_values: Array | float = 0) -> Array:
        """Convert a last axis of `retained` parameters to all of them. It may return `values`."""
        if not self.eliminated_count:
            return values
        start = self.eliminated_slice.start
        inserted = np.broadcast_to(eliminated_values, (*values.shape[:-1], self.eliminated_count))
        return np.concatenate([values[..., :start], inserted, values[..., start:]], -1)

    @cached_property
    def nuisance_count(self) -> int:
        """The length of theta."""
        return len(self.names[self.nuisance_slice])

    @property
    def yield_count(self) -> int:
        """The length of t."""
        return self.size - self.nuisance_count

    @property
    def systematic_names(self) -> tuple[str, ...]:
        """The names of the systematics."""
        return self.names[self.systematic_slice]

    @cached_property
    def is_yield(self) -> BoolArray:
        """The mask of the yield parameters."""
        return self.kinds >= min(YIELD_KINDS)

    @cached_property
    def nuisance_precisions(self) -> Array:
        """The constraint precisions of theta."""
        return self.constraint_precisions[self.nuisance_slice]

    @cached_property
    def yield_bounds(self) -> Array:
        """The bounds of t, as [lower or upper, yield parameter]."""
        return np.array([self.lower[self.yield_slice], self.upper[self.yield_slice]])

    @cached_property
    def truth_bin_indices(self) -> IndexArray:
        """The flat indices of the truth bins that have a parameter."""
        return np.flatnonzero(self.index_by_truth_bin != NOT_FITTED)

    @cached_property
    def truth_bin_columns(self) -> IndexArray:
        """The index within the yield parameters of each of `truth_bin_indices`."""
        return self.index_by_truth_bin[self.truth_bin_indices] - self.nuisance_count

    def expand_to_truth_bins(self, values: Array) -> Array:
        """Convert a last axis of yield parameters to flat truth bins, with 0 where not fitted."""
        expanded = np.zeros((*values.shape[:-1], self.index_by_truth_bin.size), values.dtype)
        expanded[..., self.truth_bin_indices] = values[..., self.truth_bin_columns]
        return expanded
