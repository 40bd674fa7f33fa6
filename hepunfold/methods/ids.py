"""Iterative, dynamically stabilized unfolding (Malaescu 2009).

The Jacobians come from `hepunfold.linear.complex_step`, so every comparison uses real parts.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hepunfold.errors import InputError, check_number
from hepunfold.linear.system import LinearSystem
from hepunfold.methods.iterative import Iterative
from hepunfold.typing import Array

FLUCTUATION_PASS_COUNT = 2  # as in RooUnfold; the second pass tests the first one's estimate


@dataclass(kw_only=True, eq=False)
class Ids(Iterative):
    """Unfold only the significant differences from the simulation, then reweight it and repeat.

    A difference D is weighted by ``f = 1 - exp(-(D / (lambda sigma))^2)``, which is 1 for
    lambda = 0. The measured bins must equal the truth bins.

    Parameters
    ----------
    lambda_l, lambda_u, lambda_m, lambda_s
        The lambda of the first unfolding, of the later ones, of the reweighting, and of the
        subtraction of fluctuations.
    """

    DEFAULT_ITERATIONS = 1
    ERROR_MATRIX_COUNT = 48  # the complex steps double the size

    lambda_l: float = 0.0
    lambda_u: float = 0.5
    lambda_m: float = 0.5
    lambda_s: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("lambda_l", "lambda_u", "lambda_m", "lambda_s"):
            check_number(name, getattr(self, name))
        truth_binning, channels = self.problem.truth_binning, self.problem.channels
        measured_binning = channels[0].binning
        matches_by_index = self.roounfold_bins and measured_binning.size == truth_binning.size
        if len(channels) > 1 or not (matches_by_index or measured_binning.matches(truth_binning)):
            raise InputError(
                f"ids requires one channel whose measured bins equal the truth bins "
                f"({truth_binning}), not {len(channels)} channel(s) with {measured_binning}. "
                "Rebin the response, or use another method."
            )

    def iterate(self, system: LinearSystem) -> Iterator[Array]:
        """Yield the unknowns after each iteration."""
        steps = _IdsSteps(system)
        fluctuations = np.zeros(system.unknown_count)
        unfolded = steps.unfold_data(np.ones(system.unknown_count), fluctuations, self.lambda_l)
        while True:
            fluctuations = steps.estimate_fluctuations(unfolded, fluctuations, self.lambda_s)
            truth_weights = steps.compute_truth_weights(unfolded, fluctuations, self.lambda_m)
            unfolded = steps.unfold_data(truth_weights, fluctuations, self.lambda_u)
            yield steps.correct_efficiency(unfolded)


class _IdsSteps:
    """The steps of one iteration. They act on matched entries, before the efficiency correction."""

    def __init__(self, system: LinearSystem) -> None:
        self.system = system
        folded = system.fold(system.spectrum)
        measured = folded + system.problem.out_of_range_counts
        matched_fraction = _divide_complex(folded, measured) * (measured.real > 0)
        errors = np.where(system.errors > 0, system.errors, 1)  # as RooUnfold, in an empty bin
        self.data = self._pad_to_unknowns(system.data * matched_fraction)
        self.errors = self._pad_to_unknowns(errors * matched_fraction)
        self.matched_truth = system.spectrum * system.back(np.ones(system.truth_bin_count))

    def unfold_data(self, truth_weights: Array, fluctuations: Array, threshold: float) -> Array:
        """Unfold the significant part of the data's difference from the reweighted simulation."""
        system = self.system
        folded = self._pad_to_unknowns(system.fold(system.spectrum * truth_weights))
        signal = self.data - fluctuations
        normalization = _compute_normalization(signal, folded)
        difference = signal - normalization * folded
        is_valid = (folded.real != 0) & (signal.real > 0)
        significant = self._compute_significance(difference, threshold) * is_valid * difference
        relative_difference = _divide_complex(significant, folded)[..., : system.truth_bin_count]
        migrated = system.spectrum * system.back(relative_difference)
        reweighted = truth_weights * (normalization * self.matched_truth + migrated)
        return reweighted + fluctuations + difference - significant

    def estimate_fluctuations(
        self, unfolded: Array, fluctuations: Array, threshold: float
    ) -> Array:
        """Return the part of the difference from the simulation that is not significant."""
        normalization = _compute_normalization(unfolded - fluctuations, self.matched_truth)
        difference = unfolded - normalization * self.matched_truth
        significance = self._compute_significance(difference, threshold)
        is_valid = self.matched_truth.real != 0
        for _ in range(FLUCTUATION_PASS_COUNT):
            is_valid = is_valid & (unfolded.real > fluctuations.real)
            fluctuations = difference * (1 - is_valid * significance)
        return fluctuations

    def compute_truth_weights(
        self, unfolded: Array, fluctuations: Array, threshold: float
    ) -> Array:
        """Return the weights that move the simulation to `unfolded` where that is significant."""
        signal = unfolded - fluctuations
        expected = _compute_normalization(signal, self.matched_truth) * self.matched_truth
        is_valid = (signal.real > 0) & (self.matched_truth.real != 0)
        significance = self._compute_significance(signal - expected, threshold)
        return 1 + is_valid * significance * (_divide_complex(signal, expected) - 1)

    def correct_efficiency(self, unfolded: Array) -> Array:
        """Convert matched entries to truth entries."""
        truth = _divide_complex(unfolded * self.system.spectrum, self.matched_truth)
        return truth * (self.matched_truth.real > 0)

    def _compute_significance(self, difference: Array, threshold: float) -> Array:
        """Return the regularization function f, for lambda = `threshold`."""
        if threshold == 0:
            return np.ones(difference.shape)
        pulls = _divide_complex(difference, threshold * self.errors)
        return 1 - np.exp(-(pulls**2)) * (self.errors.real != 0)

    def _pad_to_unknowns(self, measured: Array) -> Array:
        """Append an empty measured bin for the yield of fakes, if that is fitted."""
        fake_yield_count = self.system.unknown_count - self.system.truth_bin_count
        return np.concatenate([measured, np.zeros((*measured.shape[:-1], fake_yield_count))], -1)


def _divide_complex(numerator: Array, denominator: Array) -> Array:
    """Divide elementwise, and return 0 where the real part of `denominator` is zero."""
    is_nonzero = denominator.real != 0
    return numerator * is_nonzero / np.where(is_nonzero, denominator, 1)


def _compute_normalization(values: Array, reference: Array) -> Array:
    """Return the ratio of the totals, over the bins where `values` is not negative."""
    is_included = values.real >= 0
    return _divide_complex(
        (values * is_included).sum(-1, keepdims=True),
        (reference * is_included).sum(-1, keepdims=True),
    )
