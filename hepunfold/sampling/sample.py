"""A weighted sample of the posterior."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hepunfold.statistics import compute_ess, normalize_log_weights
from hepunfold.typing import Array, BoolArray, IndexArray


@dataclass(frozen=True, eq=False)
class PosteriorSample:
    """Draws along the first axis.

    Attributes
    ----------
    truth
        The yield parameters t, [draw, yield parameter].
    systematics
        The nuisance parameters of the systematics, [draw, systematic].
    log_weights
        The log of the unnormalized posterior density over the density of the draws, so that the
        mean weight estimates the evidence. It is zero for draws that count equally.
    ancestors
        A non-negative label that the descendants of one draw share after resampling. Draws with
        different labels count as independent.
    """

    truth: Array
    systematics: Array
    log_weights: Array
    ancestors: IndexArray

    @classmethod
    def concatenate(cls, samples: Sequence[Self]) -> Self:
        """Join the draws of several samples, which have no ancestor in common."""
        offsets = np.cumsum([0, *(sample.ancestors.max(initial=-1) + 1 for sample in samples)])
        return cls(
            np.concatenate([sample.truth for sample in samples]),
            np.concatenate([sample.systematics for sample in samples]),
            np.concatenate([sample.log_weights for sample in samples]),
            np.concatenate([sample.ancestors + offsets[i] for i, sample in enumerate(samples)]),
        )

    def __len__(self) -> int:
        return len(self.log_weights)

    def __getitem__(self, index: IndexArray | BoolArray) -> Self:
        """Copy the draws that `index` selects."""
        return type(self)(
            self.truth[index],
            self.systematics[index],
            self.log_weights[index],
            self.ancestors[index],
        )

    def __setitem__(self, index: IndexArray | BoolArray, sample: Self) -> None:
        """Overwrite the draws that `index` selects."""
        self.truth[index] = sample.truth
        self.systematics[index] = sample.systematics
        self.log_weights[index] = sample.log_weights
        self.ancestors[index] = sample.ancestors

    def reweight(self, log_factors: Array) -> Self:
        """Return the same draws, with their weights multiplied by ``exp(log_factors)``."""
        return replace(self, log_weights=self.log_weights + log_factors)

    def drop_weights(self) -> Self:
        """Return the same draws with equal weights."""
        return replace(self, log_weights=np.zeros(len(self)))

    def stack_parameters(self) -> Array:
        """Return a new array of `truth` and `systematics`, [draw, parameter]."""
        return np.column_stack([self.truth, self.systematics])

    def sum_by_ancestor(self, values: Array, weights: Array) -> Array:
        """Return the weighted sum of `values`, [draw, column], for each ancestor.

        Unlike the terms of single draws, these sums are independent.
        """
        if np.bincount(self.ancestors).max() == 1:
            return weights[:, None] * values
        from scipy.sparse import csr_array  # imported here, as small problems never resample

        _, rows = np.unique(self.ancestors, return_inverse=True)
        return csr_array((weights, (rows, np.arange(len(self))))) @ values

    def compute_ess(self) -> float:
        """Return the effective sample size (ESS), or 0 if every weight is zero.

        It counts the draws of one ancestor as identical, so it is a lower limit after resampling.
        """
        if not np.isfinite(self.log_weights.max()):
            return 0.0
        return compute_ess(np.bincount(self.ancestors, normalize_log_weights(self.log_weights)))

    def compute_efficiency(self) -> float:
        """Return the ESS over the number of draws."""
        return self.compute_ess() / len(self)
