"""The unbinned likelihood of observed events under a learned parametric ratio."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hepunfold.errors import FitError
from hepunfold.likelihood.minuit import compute_hesse_covariance, minimize_in_unit_cube
from hepunfold.ratios.events import FeatureSchema, Sample
from hepunfold.ratios.parameter_spaces import BoundedSpace, ValuesByIndex
from hepunfold.ratios.training_error import TrainingStatistics, compute_score_cov
from hepunfold.typing import Array

MAX_REFERENCE_EVENTS = 100_000  # limits the size of a saved model
FINITE_DIFFERENCE_STEP = 1e-7  # relative to the range of a parameter


class GaussianConstraint(NamedTuple):
    """An auxiliary measurement of one parameter."""

    mean: float
    sigma: float


class LogRatioFunction(NamedTuple):
    """The log ratios of fixed events, as a function of the parameters.

    Attributes
    ----------
    event_terms
        The precomputed quantities that do not depend on the parameters, one row for each event.
    formula
        ``formula(event_terms, point)`` returns the log ratio of each event.
    """

    event_terms: Array
    formula: Callable[[Array, Array], Array]

    def evaluate(self, point: Array) -> Array:
        """Return the log ratio of each event at the parameter values `point`."""
        return self.formula(self.event_terms, point)

    def compute_scores(self, point: Array, basis: Array) -> Array:
        """Return the derivatives [event, direction] along the rows of `basis`."""
        steps = FINITE_DIFFERENCE_STEP * basis
        differences = [self.evaluate(point + step) - self.evaluate(point - step) for step in steps]
        event_count = len(self.event_terms)
        return np.reshape(differences, (-1, event_count)).T / (2 * FINITE_DIFFERENCE_STEP)


@dataclass(frozen=True)
class ParametricRatioModel:
    """The interface between a trained estimator and `Fit`.

    Attributes
    ----------
    build_log_ratio_functions
        Converts events to the function of the ensemble's mean, followed by that of each member.
    starting_points
        Of shape (points, parameters). A fit starts from the one with the highest likelihood.
    reference_sample
        Events from the denominator of the ratios, which are resampled to generate toys.
    training_statistics
        Gives the error from the finite training samples.
    member_variance_factor
        The variance of the ensemble's mean, divided by the variance among its members.
    """

    features: FeatureSchema
    space: BoundedSpace
    build_log_ratio_functions: Callable[[Array], list[LogRatioFunction]]
    starting_points: Array
    reference_sample: Sample
    training_statistics: TrainingStatistics
    member_variance_factor: float

    def compute_mean_score_cov(
        self, functions: Sequence[LogRatioFunction], weights: Array, point: Array, basis: Array
    ) -> Array:
        """Return the covariance between trainings of the mean score along the rows of `basis`.

        The `functions` are from `build_log_ratio_functions`, for events whose `weights` give them
        the distribution at `point`.
        """
        probabilities = weights / weights.sum()
        scores, *member_scores = (function.compute_scores(point, basis) for function in functions)
        score_cov = compute_score_cov(scores, probabilities)
        cov = self.training_statistics.compute_mean_score_cov(point, basis, score_cov)
        if not member_scores:
            return cov
        member_means = probabilities @ np.array(member_scores)
        return cov + self.member_variance_factor * np.cov(member_means, rowvar=False)


def draw_reference_samples(samples: Sequence[Sample], seed: int) -> list[Sample]:
    """Return subsamples with `MAX_REFERENCE_EVENTS` events in all, each of total weight 1."""
    rng = np.random.default_rng(seed)
    subsamples = []
    for events, weights in samples:
        rows = rng.permutation(len(events))[: MAX_REFERENCE_EVENTS // len(samples)]
        subsamples.append(Sample(events[rows], weights[rows] / weights[rows].sum()))
    return subsamples


@dataclass(frozen=True)
class UnbinnedLikelihood:
    """``log L = sum_i w_i log r(x_i | point)``, plus Gaussian constraints by parameter index."""

    space: BoundedSpace
    log_ratio: LogRatioFunction
    weights: Array
    constraints: Mapping[int, GaussianConstraint]

    def compute_cost(self, point: Array) -> float:
        """Return -2 log L, up to a constant."""
        constraint_chi2 = sum(
            ((point[index] - mean) / sigma) ** 2
            for index, (mean, sigma) in self.constraints.items()
        )
        return float(constraint_chi2 - 2 * self.weights @ self.log_ratio.evaluate(point))

    def minimize_cost(self, start: Array, fixed: ValuesByIndex) -> Array:
        """Return the point of maximum likelihood among those with the `fixed` values."""
        cube_map = self.space.map_to_unit_cube(start, fixed)
        if not len(cube_map.start):
            return cube_map.to_point(cube_map.start)

        def compute_cube_cost(coordinates: Array) -> float:
            return self.compute_cost(cube_map.to_point(coordinates))

        minuit = minimize_in_unit_cube(compute_cube_cost, cube_map.start)
        if not minuit.valid:  # near a bound, Minuit's transform can make the cost concave
            from scipy.optimize import minimize

            bounds = [(0, 1)] * len(cube_map.start)
            restart = minimize(compute_cube_cost, np.array(minuit.values), bounds=bounds).x
            minuit = minimize_in_unit_cube(compute_cube_cost, restart)
        point = cube_map.to_point(np.array(minuit.values))
        if not minuit.valid:
            raise FitError(
                f"Minuit found no minimum near {point}. The parameters {self.space.names} may be "
                "degenerate: fix or constrain some of them."
            )
        return point

    def compute_inverse_hessian(self, point: Array, basis: Array) -> Array:
        """Return the inverse Hessian of -log L in the coordinates along the rows of `basis`.

        The bounds are ignored, because Minuit's transform of them distorts nearby errors.
        """
        inverse_hessian = compute_hesse_covariance(
            lambda offsets: self.compute_cost(point + offsets @ basis), len(basis)
        )
        if inverse_hessian is None:
            raise FitError(
                f"The Hessian of the likelihood is not positive definite at {point}. "
                f"Fix or constrain some of {self.space.names}, or train on a wider range."
            )
        return inverse_hessian
