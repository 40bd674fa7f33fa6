"""Run expectation propagation (EP), and restart it at the mode of the posterior if it diverges.

Data that the model cannot describe push many bins thousands of sigmas beyond their bounds, and the
parallel updates of EP then oscillate. An interior-point method finds the active bounds reliably.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hepunfold.errors import FitError
from hepunfold.likelihood.distributions import Likelihood
from hepunfold.likelihood.interior_point import run_interior_point
from hepunfold.likelihood.log_posterior import LogPosterior
from hepunfold.likelihood.model import Model
from hepunfold.likelihood.priors import Prior
from hepunfold.sampling.expectation_propagation import (
    EPFit,
    EPState,
    GaussianFactors,
    run_expectation_propagation,
)

MAX_FINAL_CHANGE = 3.0  # in standard deviations; a fit that still moves this far is no proposal


def fit_gaussians(
    model: Model,
    likelihood: Likelihood,
    priors: Sequence[Prior],
    initial_states: Sequence[EPState] | None = None,
) -> list[EPFit]:
    """Fit one Gaussian for each prior, with the arguments of `run_expectation_propagation`."""
    dataset_count = len(likelihood.observed)
    if model.is_structured and len(priors) > 1:
        return [
            fit_gaussians(
                model,
                likelihood[index % dataset_count][None],
                [prior],
                initial_states and [initial_states[index]],
            )[0]
            for index, prior in enumerate(priors)
        ]
    fits: Sequence[EPFit | None]
    try:
        fits = run_expectation_propagation(model, likelihood, priors, initial_states)
    except FitError:
        fits = [None] * len(priors)
    return [
        fit
        if fit and fit.final_change < MAX_FINAL_CHANGE
        else _fit_from_mode(model, likelihood[index % dataset_count], prior)
        for index, (fit, prior) in enumerate(zip(fits, priors, strict=True))
    ]


def _fit_from_mode(model: Model, likelihood: Likelihood, prior: Prior) -> EPFit:
    """Start EP from Laplace's approximation, with an exponential density at each active bound."""
    posterior = LogPosterior(
        model, likelihood, replace(prior, gamma_shapes=None, user_log_density=None)
    )
    yield_slice, (lower, upper) = model.parameters.yield_slice, posterior.point_bounds
    start = posterior.initial_point
    start[yield_slice] = lower + np.minimum(1, (upper - lower) / 2)
    points, _ = run_interior_point(posterior, start[None], is_conservative=True)
    mode = posterior.evaluate(points)

    expected = mode.standardized_expected[0]
    information = likelihood.compute_information(expected)
    data_linear = likelihood.compute_score(expected) + information * expected

    # The mean and the width of that exponential are both 1 / |gradient|.
    gradient, mean = mode.compute_gradient()[0, yield_slice], points[0].copy()
    precision = 1 + gradient**2
    mean[yield_slice] -= gradient / precision
    bound_sites = GaussianFactors(precision, precision * mean[yield_slice] - gradient)
    state = EPState(mean, GaussianFactors(information, data_linear), bound_sites)
    return run_expectation_propagation(model, likelihood[None], [prior], [state])[0]
