"""The source of uncertainty ``"regularization"``: the bias that a regularized estimate keeps."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter

import numpy as np

from hepunfold.covariance import Covariance, FactoredCovariance
from hepunfold.linalg import to_dense
from hepunfold.linear.products import multiply_matrices
from hepunfold.linear.system import LinearSystem
from hepunfold.linear.truth_posterior import TruthPrior, compute_truth_posterior
from hepunfold.problem import Dataset, Problem
from hepunfold.result.estimate import Estimate, IntervalFunction
from hepunfold.result.mappings import LazyMapping, chain_mappings
from hepunfold.sparse_low_rank import AnyMatrix, SparseLowRankMatrix
from hepunfold.statistics import convert_level_to_sigmas
from hepunfold.systematics import REGULARIZATION_SOURCE
from hepunfold.typing import Array

# Added in quadrature, a known bias b covers only half of the datasets once it dominates the error.
# This multiple of b restores 68%, also where the posterior underestimates a narrow structure.
COVERAGE_FACTOR = 1.25


@dataclass(frozen=True, eq=False)
class RegularizationBias:
    """The mean of ``(A t - t)(A t - t)'`` over the truth spectra t that the data allow.

    Attributes
    ----------
    smearing
        A, of shape (..., truth bins, unknowns). Columns for the yields of fakes may be omitted.
    """

    system: LinearSystem
    smearing: AnyMatrix
    prior: TruthPrior

    @cached_property
    def covariance(self) -> FactoredCovariance:
        """The covariance of the source, for each dataset."""
        mean, smooth_factor, local_factor = compute_truth_posterior(self.system, self.prior)
        covariance = self._propagate_spectra(np.concatenate([mean[..., None], smooth_factor], -1))
        if local_factor is None or not local_factor.shape[1]:
            return covariance
        if isinstance(self.smearing, np.ndarray):
            return covariance + self._propagate_spectra(to_dense(local_factor))
        return covariance + self._propagate_spectra(SparseLowRankMatrix.from_matrix(local_factor))

    def _propagate_spectra(self, spectra: AnyMatrix) -> FactoredCovariance:
        """Return the sum of the outer products of the biases of `spectra` (..., unknown, mode)."""
        truth_bin_count, column_count = self.smearing.shape[-2:]
        smeared = multiply_matrices(self.smearing, spectra[..., :column_count, :])
        biases = COVERAGE_FACTOR * (smeared - spectra[..., :truth_bin_count, :])
        return FactoredCovariance(((biases, biases),))

    def append_to(self, covariance_by_source: Mapping[str, Covariance]) -> Mapping[str, Covariance]:
        """Return the sources followed by this one, which is computed on first access."""
        lazy_source = LazyMapping(attrgetter("covariance"), {REGULARIZATION_SOURCE: self})
        return chain_mappings(covariance_by_source, lazy_source)


def add_bias_to_fit(estimate: Estimate, problem: Problem, data: Dataset) -> Estimate:
    """Add the source to a penalized likelihood fit, and widen its intervals by it."""
    assert estimate.smearing is not None and estimate.expected is not None
    assert estimate.compute_interval is not None
    # What the nuisance parameters explain is no structure of the truth.
    nominal_expected = problem.fold(estimate.values, data.values) + problem.background.values
    corrected_values = data.values - (estimate.expected - nominal_expected)
    system = LinearSystem.from_problem(problem.without_systematics(), data, keeps_sparse=True)
    system = system.replace_observed_values(corrected_values)
    bias = RegularizationBias(system, estimate.smearing, TruthPrior())
    return replace(
        estimate,
        covariance_by_source=bias.append_to(estimate.covariance_by_source),
        compute_interval=partial(_widen_interval, estimate.compute_interval, estimate.values, bias),
    )


def _widen_interval(
    compute_interval: IntervalFunction, values: Array, bias: RegularizationBias, level: float
) -> tuple[Array, Array]:
    """Add the bias to each limit in quadrature. The lower limit is not negative."""
    errors = convert_level_to_sigmas(level) * np.sqrt(bias.covariance.diagonal())
    lower, upper = compute_interval(level)
    lower = np.maximum(values - np.hypot(values - lower, errors), 0)
    return lower, values + np.hypot(upper - values, errors)
