"""The native unfolding behind a `RooUnfold` object."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hepunfold.binning import Binning
from hepunfold.problem import Dataset
from hepunfold.response import MigrationCounts, Response
from hepunfold.result import Estimate, Result, get_estimate
from hepunfold.roounfold.config import DATA_ERRORS_ONLY, SIMULATION_ERRORS_ONLY, UnfoldingConfig
from hepunfold.roounfold.toys import (
    BiasStudy,
    add_background_variances,
    build_asimov_dataset,
    draw_toy_datasets,
    unfold_toys,
)
from hepunfold.typing import Array
from hepunfold.unfolder import Unfolder


@dataclass(eq=False)
class Solver:
    """Unfolds one set of inputs with fixed settings, and computes each result on first use.

    Attributes
    ----------
    simulation
        The counts of the response after the algorithm's modifications.
    method, options
        The arguments of `Unfolder`.
    is_classical, requires_data_errors, corrects_out_of_range
        The class attributes of the algorithm.
    """

    config: UnfoldingConfig
    simulation: MigrationCounts
    truth_binning: Binning
    method: str
    options: Mapping[str, Any]
    is_classical: bool
    requires_data_errors: bool
    corrects_out_of_range: bool
    _result: Result | None = field(default=None, init=False)
    _estimate: Estimate | None = field(default=None, init=False)
    _estimate_without_errors: Estimate | None = field(default=None, init=False)
    _toy_estimate: Estimate | None = field(default=None, init=False)

    def build_unfolder(self, **extra_options: Any) -> Unfolder:
        """Return the native unfolder, with `extra_options` in addition to `options`."""
        measured_binning = self.config.get_response().measured_layout.to_index_binning()
        response = Response.from_simulation(measured_binning, self.truth_binning, self.simulation)
        options = {**self.options, **extra_options}
        # Like RooUnfold, accept data in measured bins that the simulation does not populate.
        return Unfolder(
            response, self.method, max_unexpected=1.0, shape_correction=False, **options
        )

    def get_result(self) -> Result:
        """Return the native result, with its diagnostics."""
        if self._result is None:
            self._result = self.build_unfolder().unfold(self._build_dataset())
        return self._result

    def get_estimate(self, with_errors: bool) -> Estimate:
        """Return a cached estimate that suffices, or compute the cheapest one that does."""
        if self._result is not None or not self.is_classical:
            return get_estimate(self.get_result())
        if self._estimate is None and with_errors:
            self._estimate = self._compute_estimate()
        if self._estimate is not None:
            return self._estimate
        if self._estimate_without_errors is None:
            self._estimate_without_errors = self._compute_estimate(errors=None)
        return self._estimate_without_errors

    def get_toy_estimate(self) -> Estimate:
        """Return an estimate whose covariance is that of toys."""
        if self._toy_estimate is None:
            self._toy_estimate = self._compute_toy_estimate()
        return self._toy_estimate

    def run_bias_study(self, truth: Array, toy_count: int) -> BiasStudy:
        """Unfold toys of the folded `truth`."""
        toys = unfold_toys(self.build_unfolder(), self._build_toy_mean(truth), toy_count)
        return BiasStudy(truth, toys)

    def draw_toy_config(self, rng: np.random.Generator) -> UnfoldingConfig:
        """Return the inputs with fluctuations in the sources that `IncludeSystematics` selects."""
        config = self.config
        if config.systematics != SIMULATION_ERRORS_ONLY:
            toy = draw_toy_datasets(self._build_toy_mean(config.truth), 1, rng)
            config = replace(
                config, data_values=toy.values[0], data_variances=toy.variances[0], data_cov=toy.cov
            )
        if config.systematics != DATA_ERRORS_ONLY:
            simulation = config.get_simulation()
            config = replace(config, simulation=simulation.draw_toy(rng))
        return config

    def _build_dataset(self) -> Dataset:
        return self.config.build_dataset(self.requires_data_errors)

    def _compute_estimate(self, **extra_options: object) -> Estimate:
        """Call the estimator directly, which skips the diagnostics of `get_result`."""
        return self.build_unfolder(**extra_options).estimator.unfold(self._build_dataset())

    def _compute_toy_estimate(self) -> Estimate:
        toy_mean, toy_count = self._build_toy_mean(self.config.truth), self.config.toy_count
        if self.is_classical:
            return get_estimate(self.build_unfolder(errors="toys", toys=toy_count).unfold(toy_mean))
        toys = unfold_toys(self.build_unfolder(), toy_mean, toy_count)
        toy_cov = np.atleast_2d(np.cov(toys.values, rowvar=False))
        estimate = get_estimate(self.get_result())
        covariance_by_source = {**estimate.covariance_by_source, "data": toy_cov}
        return replace(estimate, covariance_by_source=covariance_by_source)

    def _build_toy_mean(self, truth: Array | None) -> Dataset:
        """Return the mean of the toys: the folded `truth`, or the data if that is None."""
        if truth is None:
            data = self._build_dataset()
        else:
            data = build_asimov_dataset(self.simulation, truth, self.corrects_out_of_range)
        return add_background_variances(data, self.config.background)
