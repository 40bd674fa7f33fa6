"""Pseudo-data for another truth, with the size and the event weights of reference data."""

from dataclasses import dataclass, replace

import numpy as np

from hepunfold.errors import InputError
from hepunfold.linalg import safe_divide
from hepunfold.linear.toys import draw_toy_values
from hepunfold.problem import Dataset, Problem
from hepunfold.problem.free_rates import scale_to_fitted_rates
from hepunfold.shape.corrector import ShapeCorrector
from hepunfold.statistics import compute_event_weights, draw_effective_counts
from hepunfold.studies.shapes import (
    ShapeLike,
    compute_truth_weights,
    is_simulation,
    replace_responses,
)
from hepunfold.typing import Array, DataLike, HistogramLike
from hepunfold.unfolder import Unfolder


@dataclass(frozen=True, eq=False)
class AsimovDataset:
    """A truth spectrum and its expected data, without statistical fluctuations."""

    truth: Array
    data: Dataset

    @classmethod
    def from_shape(
        cls, shape: ShapeLike, problem: Problem, reference_data: Dataset
    ) -> AsimovDataset:
        """Fold `shape`, smooth inside its bins, or with its own response if it is a simulation."""
        if is_simulation(shape):
            return cls.from_simulation(replace_responses(problem, shape), problem, reference_data)
        truth = problem.simulated_truth * compute_truth_weights(shape, problem)
        # The size of the dataset determines how finely the shape is interpolated.
        truth = cls._from_truth(truth, problem, problem, reference_data).truth
        sample = interpolate_truth(problem, truth, reference_data)
        return cls._from_truth(truth, sample, problem, reference_data)

    @classmethod
    def from_simulation(
        cls, sample: Problem, problem: Problem, reference_data: Dataset
    ) -> AsimovDataset:
        """Fold the simulated truth of `sample` with the response of `sample`."""
        return cls._from_truth(sample.simulated_truth, sample, problem, reference_data)

    @classmethod
    def _from_truth(
        cls, truth: Array, sample: Problem, problem: Problem, reference_data: Dataset
    ) -> AsimovDataset:
        """Scale `truth` to the signal yield of `reference_data`, and fold it with `sample`."""
        problem = scale_to_fitted_rates(problem, reference_data)
        bin_mask, background = problem.measured_bin_mask, problem.background.values
        signal_yield = problem.subtract_background(reference_data.values)[bin_mask].sum()
        if not signal_yield > 0:
            raise InputError(
                "The data do not exceed the background, so there is no signal to study: "
                f"data - background = {signal_yield:g}."
            )
        truth = truth * (signal_yield / sample.fold(truth)[bin_mask].sum())
        signal = sample.compute_expected_signal(truth) * (problem.simulated_measured != 0)
        return cls(truth, build_expected_dataset((signal + background).clip(0), reference_data))


def interpolate_truth(problem: Problem, truth: Array, reference_data: Dataset) -> Problem:
    """Return the problem whose response is that of a `truth` that is smooth inside its bins."""
    problem = ShapeCorrector(problem).correct_for_truth(
        truth, estimate_event_weights(reference_data)
    )
    if problem.shape is None:
        return problem
    exact_shape = replace(problem.shape, relative_shifts=problem.shape.relative_shifts[:0])
    return replace(problem, shape=exact_shape)


def estimate_event_weights(data: Dataset) -> Array:
    """Return the weight of a future event in each bin of `data`.

    Bins whose weights cancel do not determine it, and are interpolated like empty bins.
    """
    is_retained = ~_has_cancelled_weights(data)
    if not data.values[is_retained].any():
        return np.full(
            data.values.size, safe_divide(data.variances.sum(), np.abs(data.values).sum(), 1)
        )
    return compute_event_weights(data.values * is_retained, data.variances * is_retained)


def _has_cancelled_weights(data: Dataset) -> Array:
    """Return True in each bin with less than one effective event and a nonzero variance."""
    return data.values < np.sqrt(data.variances)


def build_expected_dataset(values: Array, reference_data: Dataset) -> Dataset:
    """Return a dataset of `values` with the event weights and correlations of `reference_data`."""
    min_variances = reference_data.variances * _has_cancelled_weights(reference_data)
    variances = np.maximum(np.abs(values) * estimate_event_weights(reference_data), min_variances)
    if reference_data.cov is None:
        return Dataset(values, variances)
    sigma_ratios = np.sqrt(safe_divide(variances, reference_data.variances))
    cov = reference_data.cov * np.outer(sigma_ratios, sigma_ratios)
    np.fill_diagonal(cov, variances)
    return Dataset(values, variances, cov)


def draw_dataset(expected: Dataset, rng: np.random.Generator) -> Dataset:
    """Draw a dataset with the mean `expected`: normal if correlated, else scaled Poisson."""
    if expected.cov is not None:
        return replace(expected, values=draw_toy_values(expected, 1, rng)[0])
    event_weights = compute_event_weights(expected.values, expected.variances)
    counts = draw_effective_counts(expected.values, event_weights, rng)
    return Dataset(counts * event_weights, counts * event_weights**2)


def read_or_simulate_data(
    unfolder: Unfolder, data: DataLike | None, cov: HistogramLike | None
) -> Dataset:
    """Read `data`. If it is None, draw a dataset from the simulated measured spectrum."""
    problem = unfolder.problem
    if data is not None:
        return unfolder.read(data, cov)
    if not problem.has_simulated_truth:
        raise InputError("This response has no simulated spectrum, so the study needs the data.")
    simulated = Dataset(problem.simulated_measured, problem.simulated_measured_variances)
    event_weights = estimate_event_weights(simulated) if simulated.variances.sum() > 0 else 1
    values = problem.fold(problem.simulated_truth).clip(0) + problem.background.values
    expected = Dataset(values, np.abs(values) * event_weights)
    return draw_dataset(expected, np.random.default_rng([unfolder.seed, 1]))
