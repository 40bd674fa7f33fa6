"""The profile likelihood-ratio test, with a p-value from a parametric bootstrap."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from hepunfold.errors import InputError
from hepunfold.linalg import compute_matrix_power
from hepunfold.progress import track_progress
from hepunfold.ratios.events import EventsLike, Sample
from hepunfold.ratios.likelihood import (
    GaussianConstraint,
    LogRatioFunction,
    ParametricRatioModel,
    UnbinnedLikelihood,
)
from hepunfold.ratios.parameter_spaces import ValuesByIndex
from hepunfold.ratios.ratio import Ratio
from hepunfold.ratios.training_error import compute_score_cov
from hepunfold.statistics import compute_ess
from hepunfold.typing import Array, FloatArray

# simulate(values, size, rng) returns `size` events at the parameter values `values`.
type Simulator = Callable[[FloatArray, int, np.random.Generator], EventsLike]

# Statistics within Minuit's precision are ties. At a bound, many toys have the statistic 0.
TIE_TOLERANCE = 1e-3
MIN_REFERENCE_ESS = 300  # with fewer effective events, the toys repeat the same few events


@dataclass(frozen=True)
class HypothesisTest:
    """The result of `Fit.test`.

    Attributes
    ----------
    statistic
        The observed test statistic, which is large if the null hypothesis is disfavored.
    p_value
        ``(1 + toys with at least that statistic) / (1 + toys)``, which is never 0. If no toy
        reaches the statistic, it is only an upper bound, and `significance` a lower bound.
    toys
        The test statistic of each toy.
    """

    statistic: float
    p_value: float
    toys: FloatArray = field(repr=False)

    @property
    def significance(self) -> float:
        """The one-sided p-value in standard deviations."""
        return -NormalDist().inv_cdf(self.p_value) if self.p_value < 1 else -np.inf


class Hypothesis(NamedTuple):
    """The parameter values that a hypothesis fixes, and its best fit to the observed events."""

    best_fit: Array
    fixed: ValuesByIndex


def run_hypothesis_test(
    model: ParametricRatioModel,
    observed: UnbinnedLikelihood,
    *,
    null: Hypothesis,
    alternative: Hypothesis,
    toy_count: int,
    seed: int,
    simulate: Simulator | None,
    statistic_divisor: float,
    toy_divisor: float,
) -> HypothesisTest:
    """Compare the `observed` test statistic with those of toys at the best fit of `null`.

    The divisors are the variance of the fit, and that of a fit to a toy, relative to the inverse
    Hessian. They differ if the observed weights depend on the features, as those of toys do not.
    """
    rng = np.random.default_rng(seed)
    event_count = len(observed.weights)
    if simulate:
        toys = _simulate_toys(model, simulate, null.best_fit, event_count, rng)
    else:
        toys = _resample_toys(model, null.best_fit, event_count, rng)

    def compute_statistic(likelihood: UnbinnedLikelihood) -> float:
        null_cost, alternative_cost = (
            likelihood.compute_cost(likelihood.minimize_cost(best_fit, fixed))
            for best_fit, fixed in (null, alternative)
        )
        return null_cost - alternative_cost

    toy_statistics = np.empty(toy_count)
    for toy_index in track_progress(range(toy_count), "Fitting toys"):
        # Each toy also repeats the auxiliary measurements.
        constraints = {
            index: GaussianConstraint(rng.normal(null.best_fit[index], sigma), sigma)
            for index, (_, sigma) in observed.constraints.items()
        }
        toy_likelihood = replace(observed, log_ratio=next(toys), constraints=constraints)
        toy_statistics[toy_index] = compute_statistic(toy_likelihood) / toy_divisor
    statistic = compute_statistic(observed) / statistic_divisor
    exceedance_count = int(np.sum(toy_statistics >= statistic - TIE_TOLERANCE))
    return HypothesisTest(statistic, (1 + exceedance_count) / (1 + toy_count), toy_statistics)


def _simulate_toys(
    model: ParametricRatioModel,
    simulate: Simulator,
    point: Array,
    event_count: int,
    rng: np.random.Generator,
) -> Iterator[LogRatioFunction]:
    """Yield toys from the user's simulator at the parameter values `point`."""
    while True:
        simulated = simulate(point.copy(), event_count, rng)
        events = model.features.read_events(simulated, "the result of simulate")
        if len(events) != event_count:
            raise InputError(f"simulate returned {len(events)} events for size={event_count}.")
        yield model.build_log_ratio_functions(events)[0]


def _resample_toys(
    model: ParametricRatioModel, point: Array, event_count: int, rng: np.random.Generator
) -> Iterator[LogRatioFunction]:
    """Yield toys by importance resampling of the reference sample to the values `point`.

    The distribution of each toy differs from the learned one by a random training error.
    """
    events, weights = _remove_negative_weights(model.reference_sample)
    functions = model.build_log_ratio_functions(events)
    log_ratio = functions[0]
    log_ratios = log_ratio.evaluate(point)
    importance_weights = weights * np.exp(log_ratios - log_ratios.max())
    if (ess := compute_ess(importance_weights)) < MIN_REFERENCE_ESS:
        raise InputError(
            f"The training events have an effective sample size of {ess:.0f} under the null "
            f"hypothesis; toys need {MIN_REFERENCE_ESS}. Pass simulate=, or train with a reference "
            "that is larger or closer to the null hypothesis."
        )
    basis = model.space.compute_tangent_basis(point, {})
    tilt = _build_tilt(importance_weights, log_ratio.compute_scores(point, basis))
    training_cov = model.compute_mean_score_cov(functions, importance_weights, point, basis)
    training_scale = compute_matrix_power(training_cov, 0.5)
    while True:
        cumulative_weights = np.cumsum(tilt(training_scale @ rng.normal(size=len(basis))))
        quantiles = np.sort(rng.random(event_count))  # sorted queries are faster
        rows = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
        yield log_ratio._replace(event_terms=log_ratio.event_terms[rng.permutation(rows)])


def _remove_negative_weights(sample: Sample) -> Sample:
    """Return the same distribution with positive weights, from a learned ratio of w to abs(w)."""
    events, weights = sample
    if not (weights < 0).any():
        return sample
    abs_weights = np.abs(weights)
    log_ratios = Ratio().fit(events, events, weights, abs_weights).log_ratio(events)
    return Sample(events, abs_weights * np.exp(log_ratios))


def _build_tilt(weights: Array, scores: Array) -> Callable[[Array], Array]:
    """Return a map from a mean of ``scores[event, direction]`` to probabilities with that mean.

    They differ from `weights` by a factor that is linear in the scores. It also removes the
    fluctuation of the reference sample, which would bias all toys in the same direction.
    """
    probabilities = weights / weights.sum()
    sample_mean = probabilities @ scores
    slopes = np.linalg.pinv(compute_score_cov(scores, probabilities)) @ (scores - sample_mean).T
    return lambda mean: probabilities * np.maximum(1 + (mean - sample_mean) @ slopes, 0)
