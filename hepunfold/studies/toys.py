"""Pseudo-experiments that resample the data, the simulation and the nuisance parameters."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from hepunfold.errors import HepunfoldError, InputError, check_count
from hepunfold.families import REPLICAS
from hepunfold.inputs import read_bins
from hepunfold.likelihood.model import Model
from hepunfold.likelihood.model_builder import (
    build_log_posterior,
    build_model,
    convert_truth_to_yield_parameters,
)
from hepunfold.linalg import safe_divide
from hepunfold.methods.initial_estimate import compute_initial_estimate
from hepunfold.parallel import map_in_order
from hepunfold.problem import Background, Dataset, Problem, Variation
from hepunfold.problem.free_rates import scale_to_fitted_rates
from hepunfold.problem.variation_smoothing import smooth_systematics
from hepunfold.result import Result
from hepunfold.statistics import draw_weighted_counts
from hepunfold.studies.pseudo_data import (
    AsimovDataset,
    build_expected_dataset,
    draw_dataset,
    interpolate_truth,
    read_or_simulate_data,
)
from hepunfold.studies.shapes import TruthWeights
from hepunfold.studies.unfolder_variants import (
    enable_errors,
    remove_background_errors,
    remove_executor,
)
from hepunfold.studies.variation_toys import VariationSampler
from hepunfold.typing import Array, DataLike, Executor, HistogramLike
from hepunfold.unfolder import Unfolder

SOURCES = "data", "response", "background", "systematics"
MIN_TOY_COUNT = 10  # with fewer, the errors of coverages and pull widths are undefined in practice
MAX_TOY_COUNT = 1_000_000  # hours of computation
MAX_FAILURE_FRACTION = 0.5  # above it, the cause is the input and not a fluctuation
TOY_SEED_LIMIT = 2**62  # fits in a signed 64-bit integer

type ToyFunction = Callable[[np.random.Generator], Array]


@dataclass(frozen=True, eq=False)
class ToyGenerator:
    """Generate the inputs of repeated analyses of one true spectrum.

    The data of a toy follow the forward model at random nuisance parameters. Its simulation and
    backgrounds fluctuate about the nominal ones, and so do their variations. The inputs of the
    analysis then differ from the true ones by their stated uncertainties.

    Attributes
    ----------
    reference_data
        The toys have the event weights or correlations of this dataset.
    nominal_expected
        The expectation in all measured bins at the nominal nuisance parameters.
    """

    problem: Problem
    truth: Array
    reference_data: Dataset
    nominal_expected: Array
    model: Model

    @classmethod
    def from_truth(cls, problem: Problem, truth: Array, reference_data: Dataset) -> Self:
        """Build the forward model of a flat truth spectrum that is smooth inside its bins."""
        true_problem = interpolate_truth(problem, truth, reference_data)
        expected = true_problem.compute_expected_signal(truth) + problem.background.values
        asimov_data = build_expected_dataset(expected, reference_data)
        true_problem = _rescale_data_variations(true_problem, reference_data, asimov_data)
        true_problem = smooth_systematics(true_problem, asimov_data, truth)
        # The statistics of the simulation are resampled directly, not as nuisance parameters.
        exact_problem = replace(remove_background_errors(true_problem), response_errors=None)
        model = build_model(exact_problem, asimov_data, truth)
        return cls(problem, truth, reference_data, expected, model)

    def build_asimov_inputs(self) -> tuple[Problem, Dataset]:
        """Return the inputs of an analysis without fluctuations."""
        data = build_expected_dataset(self.nominal_expected.clip(0), self.reference_data)
        return _rescale_data_variations(self.problem, self.reference_data, data), data

    def draw_inputs(
        self, rng: np.random.Generator, sources: Collection[str] = SOURCES
    ) -> tuple[Problem, Dataset]:
        """Return the inputs of an analysis in which `sources` fluctuate."""
        theta = rng.standard_normal(self.model.parameters.nuisance_count)
        expected_data = self._compute_expected_dataset(theta * ("systematics" in sources))
        data = draw_dataset(expected_data, rng) if "data" in sources else expected_data
        simulations, backgrounds = self.problem.simulations, self.problem.backgrounds
        if "response" in sources:
            simulations = tuple(simulation.draw_toy(rng) for simulation in simulations)
        if "background" in sources:
            backgrounds = {
                name: Background(
                    *draw_weighted_counts(background.values, background.variances, rng)
                )
                for name, background in backgrounds.items()
            }
        problem = self.problem.replace_simulations(simulations, backgrounds)
        problem = _rescale_data_variations(problem, self.reference_data, data)
        systematics = tuple(
            replace(
                systematic,
                variations=tuple(
                    sampler.draw_variation(variation, self.problem, expected_data, sources, rng)
                    for sampler, variation in zip(samplers, systematic.variations, strict=True)
                ),
            )
            for systematic, samplers in zip(problem.systematics, self._samplers, strict=True)
        )
        return replace(problem, systematics=systematics), data

    def unfold_toy(
        self, unfolder: Unfolder, rng: np.random.Generator, sources: Collection[str] = SOURCES
    ) -> Result:
        """Draw one toy and unfold it."""
        problem, data = self.draw_inputs(rng, sources)
        if not data.values.any():
            raise InputError("The toy has no events. Pass a truth with more events.")
        options: dict[str, Any] = {"seed": int(rng.integers(TOY_SEED_LIMIT))}
        if "interval_backend" in unfolder.estimator.get_option_names():
            # It gives the same intervals as MINOS, in a tenth of the time or less.
            options["interval_backend"] = unfolder.options.get("interval_backend") or "newton"
        return unfolder.replace(problem=problem, **options).unfold(data)

    @cached_property
    def _samplers(self) -> list[list[VariationSampler]]:
        """The sampler of each variation of each systematic."""
        return [
            [
                # The scatter of replicas is the uncertainty, so further noise would count it twice.
                VariationSampler(variation, {}, ())
                if systematic.combine == REPLICAS
                else VariationSampler.from_variation(variation, self.problem, self.reference_data)
                for variation in systematic.variations
            ]
            for systematic in self.problem.systematics
        ]

    def _compute_expected_dataset(self, theta: Array) -> Dataset:
        yields = convert_truth_to_yield_parameters(self.problem, self.truth, self.nominal_expected)
        expected = self.nominal_expected.copy()
        expected[self.model.measured_bin_indices] = self.model.compute_expected(theta, yields)
        return build_expected_dataset(expected.clip(0), self.reference_data)


def prepare_toys(
    unfolder: Unfolder,
    data: DataLike | None,
    cov: HistogramLike | None,
    truth: HistogramLike | None,
) -> tuple[Unfolder, ToyGenerator]:
    """Validate the arguments of a study with toys, and prepare the method once for all toys."""
    unfolder = remove_executor(enable_errors(unfolder))
    reference_data = _resolve_reference_data(unfolder, data, cov, has_truth=truth is not None)
    problem = unfolder.problem
    if data is not None:
        problem = scale_to_fitted_rates(problem, reference_data)
    true_spectrum = _resolve_truth(problem, truth, reference_data)
    generator = ToyGenerator.from_truth(problem, true_spectrum, reference_data)
    problem, asimov_data = generator.build_asimov_inputs()
    # A resampled simulation may be empty in a bin that has data.
    unfolder = unfolder.replace(problem=problem, max_unexpected=1)
    return prepare_method(unfolder, asimov_data), generator


def prepare_method(unfolder: Unfolder, data: Dataset) -> Unfolder:
    """Prepare `unfolder` in place for many toys like `data`, and return it."""
    from hepunfold.methods.npu import NeuralPosterior  # imported here, as it imports SciPy

    if isinstance(unfolder.estimator, NeuralPosterior) and unfolder.estimator.recipe == "guided":
        unfolder.estimator.enable_batch_mode()  # its flow is pretrained
        return unfolder
    return unfolder.fit(data)


def run_toys(
    function: ToyFunction, toy_count: int, seed: int, executor: Executor | None
) -> tuple[Array, list[str]]:
    """Return the outputs of the toys that succeeded, and the error messages of the others."""
    check_count("toys", toy_count, MIN_TOY_COUNT, MAX_TOY_COUNT)
    outcomes = map_in_order(
        partial(_try_toy, function, seed), range(toy_count), executor, "Unfolding toys"
    )
    errors = [outcome for outcome in outcomes if isinstance(outcome, HepunfoldError)]
    if len(errors) > MAX_FAILURE_FRACTION * toy_count:
        raise errors[0]
    outputs = [outcome for outcome in outcomes if not isinstance(outcome, HepunfoldError)]
    return np.array(outputs), list(map(str, errors))


def format_failures(messages: list[str]) -> list[str]:
    """Return a table note with the number of failed toys, or no note if there are none."""
    if not messages:
        return []
    return [f"{len(messages)} toys could not be unfolded. The first error: {messages[0]}"]


def _try_toy(function: ToyFunction, seed: int, toy_index: int) -> Array | HepunfoldError:
    try:
        return function(np.random.default_rng([seed, toy_index]))
    except HepunfoldError as error:
        return error


def _resolve_reference_data(
    unfolder: Unfolder, data: DataLike | None, cov: HistogramLike | None, has_truth: bool
) -> Dataset:
    problem = unfolder.problem
    if data is not None:
        return unfolder.read(data, cov)
    variations = [
        variation for systematic in problem.systematics for variation in systematic.variations
    ]
    if cov is not None or any(variation.data for variation in variations):
        raise InputError("cov and variations of the data refer to the data, but data is None.")
    if has_truth:  # unit weights
        return Dataset(*np.ones((2, problem.measured_bin_count)))
    return read_or_simulate_data(unfolder, None, None)


def _resolve_truth(problem: Problem, truth: HistogramLike | None, reference_data: Dataset) -> Array:
    """Return the flat `truth`, or else the simulated or initial estimate scaled to the data."""
    if truth is not None:
        spectrum = read_bins(truth, problem.truth_binning, "truth", "truth")[0]
        if spectrum.min() < 0 or not spectrum[problem.truth_bin_mask].any():
            raise InputError(
                "truth must not be negative, nor empty in all bins with nonzero efficiency. "
                f"It ranges from {spectrum.min():g} to {spectrum.max():g}."
            )
        return spectrum
    if problem.has_simulated_truth:
        positive_bins = TruthWeights(problem.simulated_truth > 0)
        return AsimovDataset.from_shape(positive_bins, problem, reference_data).truth
    initial_estimate = compute_initial_estimate(problem, reference_data)
    posterior = build_log_posterior(problem, reference_data, initial_estimate)
    return posterior.parameters.expand_to_truth_bins(posterior.prior.scale)


def _rescale_data_variations(problem: Problem, old_data: Dataset, new_data: Dataset) -> Problem:
    """Transfer the variations of `old_data` to `new_data`, as relative changes."""

    def rescale_variation(variation: Variation) -> Variation:
        data, variances = {}, dict(variation.data_variances)
        for channel_index, varied_values in variation.data.items():
            bins = problem.channels[channel_index].bin_slice
            ratios = safe_divide(varied_values, old_data.values[bins], fill=1)
            data[channel_index] = new_data.values[bins] * ratios
            if channel_index in variances:
                size_ratios = safe_divide(
                    new_data.variances[bins], old_data.variances[bins], fill=1
                )
                variances[channel_index] = variances[channel_index] * size_ratios
        return replace(variation, data=data, data_variances=variances)

    systematics = tuple(
        replace(systematic, variations=tuple(map(rescale_variation, systematic.variations)))
        for systematic in problem.systematics
    )
    return replace(problem, systematics=systematics)
