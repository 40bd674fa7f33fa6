"""Toy datasets, and the bias and coverage that their unfolded values imply."""

from dataclasses import dataclass

import numpy as np

from hepunfold.errors import check_choice, check_count
from hepunfold.linalg import safe_divide
from hepunfold.linear.toys import draw_toy_values
from hepunfold.problem import Dataset
from hepunfold.response import MigrationCounts
from hepunfold.result import BatchResult
from hepunfold.roounfold.constants import RooUnfolding
from hepunfold.typing import Array
from hepunfold.unfolder import Unfolder

MIN_TOY_COUNT = 2  # the minimum for a sample variance
MAX_TOY_COUNT = 1_000_000  # all toys are in memory at once


def check_toy_count(toy_count: int) -> None:
    """Raise an `InputError` unless `toy_count` is a valid number of toys."""
    check_count("The number of toys", toy_count, MIN_TOY_COUNT, MAX_TOY_COUNT)


def build_asimov_dataset(
    simulation: MigrationCounts, truth: Array, include_out_of_range: bool
) -> Dataset:
    """Return the folded `truth` with Poisson variances, plus the fakes scaled to its total.

    With `include_out_of_range`, entries from outside the truth range are added like fakes.
    """
    folded = simulation.matrix @ truth
    unmatched = simulation.fakes + (simulation.out_of_range_counts if include_out_of_range else 0)
    expected = folded + unmatched * folded.sum() / simulation.matched_measured.sum()
    return Dataset(expected, np.abs(expected))


def add_background_variances(data: Dataset, background: Array | None) -> Dataset:
    """Add the Poisson variances of a `background` that was subtracted from `data`."""
    if background is None:
        return data
    cov = None if data.cov is None else data.cov + np.diag(background)
    return Dataset(data.values, data.variances + background, cov)


def draw_toy_datasets(mean_dataset: Dataset, toy_count: int, rng: np.random.Generator) -> Dataset:
    """Draw toys of `mean_dataset`, with the values and the variances as [toy, bin]."""
    values = draw_toy_values(mean_dataset, toy_count, rng)
    variances = np.tile(mean_dataset.variances, (toy_count, 1))
    if mean_dataset.cov is None:  # as in real data, a toy's variances scale with its counts
        variances = variances * np.abs(safe_divide(values, mean_dataset.values, 1))
    return Dataset(values, variances, mean_dataset.cov)


def unfold_toys(unfolder: Unfolder, mean_dataset: Dataset, toy_count: int) -> BatchResult:
    """Draw toys of `mean_dataset` with the seed of `unfolder`, and unfold them."""
    check_toy_count(toy_count)
    rng = np.random.default_rng(unfolder.seed)
    return unfolder.estimator.unfold_many(draw_toy_datasets(mean_dataset, toy_count, rng))


def select_bin_or_mean(vectors: list[Array], bin_index: int) -> Array:
    """Return the element `bin_index` of each vector, or its mean if `bin_index` is negative."""
    return np.array([vector.mean() if bin_index < 0 else vector[bin_index] for vector in vectors])


@dataclass(frozen=True, eq=False)
class BiasStudy:
    """The unfolded toys of a known truth spectrum."""

    truth: Array
    toys: BatchResult

    @property
    def residuals(self) -> Array:
        """The unfolded values minus the truth, [toy, bin]."""
        return self.toys.values - self.truth

    @property
    def bias(self) -> Array:
        """The mean residual of each bin."""
        return self.residuals.mean(axis=0)

    @property
    def pulls(self) -> Array:
        """The residuals divided by their errors, [toy, bin]."""
        return safe_divide(self.residuals, self.toys.errors)

    def compute_bias_errors(self, kind: int) -> Array:
        """Return the residuals' standard deviation, standard error or RMS, as `kind` selects."""
        check_choice("kind of bias error", kind, range(RooUnfolding.kBiasRMS + 1))
        residuals = self.residuals
        if kind == RooUnfolding.kBiasRMS:
            return np.sqrt(np.mean(residuals**2, axis=0))
        std = residuals.std(axis=0, ddof=1)
        return std if kind == RooUnfolding.kBiasSD else std / np.sqrt(len(residuals))

    def compute_coverage(self, errors: Array, sigmas: float) -> Array:
        """Return ``Phi(bias / error + sigmas) - Phi(bias / error - sigmas)`` for each bin.

        A biased bin with an error of zero has a coverage of zero.
        """
        from scipy.special import ndtr

        bias = self.bias
        standardized_bias = safe_divide(bias, errors)
        coverage = ndtr(standardized_bias + sigmas) - ndtr(standardized_bias - sigmas)
        return coverage * ((errors > 0) | (bias == 0))
