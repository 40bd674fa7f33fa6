"""Redraw the statistical noise of the variations in a toy."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.problem import Dataset, Problem, Variation
from hepunfold.problem.noise_fraction import (
    Sums,
    estimate_response_noise,
    has_inherited_truth,
    read_sample_variances,
)
from hepunfold.problem.variation_noise import VariedHistogram, list_varied_histograms
from hepunfold.response import MigrationCounts
from hepunfold.statistics import draw_weighted_counts


@dataclass(frozen=True, eq=False)
class VariationSampler:
    """The inputs of one variation, each with its noise fraction."""

    variation: Variation
    noise_fraction_by_channel: Mapping[int, float]
    histograms: tuple[VariedHistogram, ...]

    @classmethod
    def from_variation(cls, variation: Variation, problem: Problem, data: Dataset) -> Self:
        """Estimate how much of its noise each input of `variation` shares with the nominal one."""
        fractions = {
            index: estimate_response_noise(
                problem.channels[index].simulation, varied, problem.channels[index].binning.shape
            )
            for index, varied in variation.simulations.items()
        }
        return cls(variation, fractions, tuple(list_varied_histograms(problem, variation, data)))

    def draw_variation(
        self,
        correlated: Variation,
        problem: Problem,
        expected_data: Dataset,
        sources: Collection[str],
        rng: np.random.Generator,
    ) -> Variation:
        """Draw the variation of one toy.

        Parameters
        ----------
        correlated
            The variation, with the same relative fluctuations as the toy's nominal inputs.
        problem, expected_data
            The nominal inputs without fluctuations.
        sources
            The kinds of input that fluctuate.
        """
        simulations = dict(correlated.simulations)
        for index, fraction in self.noise_fraction_by_channel.items():
            if fraction and "response" in sources:
                varied = self.variation.simulations[index]
                simulations[index] = _draw_simulation(varied, simulations[index], fraction, rng)

        data, data_variances = dict(correlated.data), dict(correlated.data_variances)
        backgrounds = {name: values.copy() for name, values in correlated.backgrounds.items()}
        background_variances = {
            name: values.copy() for name, values in correlated.background_variances.items()
        }
        for name, index, reference, mean, fraction in self.histograms:
            bins = problem.channels[index].bin_slice
            if fraction and name is not None and "background" in sources:
                toy = Sums(backgrounds[name][bins], background_variances[name][bins])
                toy.values[:], toy.variances[:] = _mix_noise(mean, toy, fraction, rng)
            elif fraction and name is None and "data" in sources:
                size_ratios = safe_divide(expected_data.values[bins], reference.values, fill=1)
                scaled_mean = Sums(mean.values * size_ratios, mean.variances * abs(size_ratios))
                toy = Sums(data[index], data_variances[index])
                data[index], data_variances[index] = _mix_noise(scaled_mean, toy, fraction, rng)
        return replace(
            correlated,
            simulations=simulations,
            backgrounds=backgrounds,
            background_variances=background_variances,
            data=data,
            data_variances=data_variances,
        )


def _draw_simulation(
    varied: MigrationCounts,
    correlated: MigrationCounts,
    noise_fraction: float,
    rng: np.random.Generator,
) -> MigrationCounts:
    mean = Sums(varied.sumw, read_sample_variances(varied.sumw, varied.sumw2))
    variances = np.where(mean.variances > 0, np.nan_to_num(correlated.sumw2), 0)
    toy = varied.replace_cells(
        *_mix_noise(mean, Sums(correlated.sumw, variances), noise_fraction, rng)
    )
    if has_inherited_truth(varied):
        return toy.replace_components(misses=correlated.truth - toy.matched_truth)
    return toy


def _mix_noise(
    mean: Sums, correlated: Sums, noise_fraction: float, rng: np.random.Generator
) -> Sums:
    """Draw about `mean`, with the correlation ``rho = 1 - noise_fraction`` to the nominal toy.

    The result is rho times `correlated`, plus an independent scaled Poisson draw that completes
    the mean and the variance. Unlike added normal noise, that keeps small counts non-negative.
    """
    correlation = 1 - noise_fraction
    values, variances = draw_weighted_counts(
        noise_fraction * mean.values, (1 - correlation**2) * mean.variances, rng
    )
    return Sums(
        correlation * correlated.values + values, correlation**2 * correlated.variances + variances
    )
