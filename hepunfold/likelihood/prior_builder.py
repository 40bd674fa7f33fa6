"""Validate the options `prior` and `bounds` of the posterior methods, and build the prior."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.errors import InputError, check_choice
from hepunfold.likelihood.distributions import Likelihood
from hepunfold.likelihood.model import Model
from hepunfold.likelihood.parameters import ParameterKind
from hepunfold.likelihood.priors import Prior, build_flat_prior
from hepunfold.likelihood.user_prior import UserLogDensity
from hepunfold.linalg import to_dense
from hepunfold.problem import Problem
from hepunfold.typing import Array, PriorSpec

# (lower, upper), each a number, a flat spectrum or None.
type BoundsSpec = tuple[ArrayLike | None, ArrayLike | None]

PRIOR_NAMES = "gamma", "wide", "flat", "smooth"


def resolve_prior(prior: PriorSpec | None, problem: Problem) -> PriorSpec:
    """Validate the option `prior`, and replace None by the default."""
    if prior is None:
        return "gamma"
    if callable(prior):
        return prior
    check_choice("prior", prior, PRIOR_NAMES)
    if prior == "smooth" and not problem.has_simulated_truth:
        raise InputError(
            'prior="smooth" acts on the ratio to the simulated spectrum, which this response does '
            "not have. Pass it as Response.from_matrix(..., truth=)."
        )
    return prior


def resolve_bounds(bounds: BoundsSpec | None, problem: Problem) -> Array:
    """Validate the option `bounds`, and return it as [lower or upper, flat truth bin]."""
    lower, upper = (None, None) if bounds is None else bounds
    resolved = np.empty((2, problem.truth_binning.size))
    resolved[0] = 0 if lower is None else lower
    resolved[1] = np.inf if upper is None else upper
    is_invalid = ~((resolved[0] >= 0) & (resolved[0] < resolved[1])) & problem.truth_bin_mask
    if is_invalid.any():
        truth_bin = int(is_invalid.argmax())
        raise InputError(
            f"The bounds of bin {problem.truth_binning.describe(truth_bin)} are "
            f"{resolved[:, truth_bin].tolist()}. They must satisfy 0 <= lower < upper."
        )
    return resolved


def build_prior(
    prior_spec: PriorSpec,
    scale: Array,
    model: Model,
    likelihood: Likelihood,
    truth_shape: tuple[int, ...],
) -> Prior:
    """Build the prior for the likelihood of one dataset.

    For ``"gamma"`` and ``"smooth"`` this is the wide prior, from whose posterior they are built.
    """
    flat_prior = build_flat_prior(scale, model.parameters)
    if callable(prior_spec):
        log_density = UserLogDensity(prior_spec, model.parameters, truth_shape)
        return replace(flat_prior, user_log_density=log_density)
    if prior_spec == "flat":
        return flat_prior
    return build_gamma_prior(scale, np.ones_like(scale), np.ones_like(scale), model, likelihood)


def build_gamma_prior(
    scale: Array, shapes: Array, relative_scales: Array, model: Model, likelihood: Likelihood
) -> Prior:
    """Return independent gamma distributions that are neutral to the backgrounds.

    Their scales are ``scale * relative_scales``. Those of shape 1 are exponentials, which favor
    less signal in every bin: at 40 bins, that pulls the rate of a background by two sigma. Terms
    that are linear in the expected backgrounds and fakes cancel that pull.
    """
    gamma_shapes, gamma_scales = shapes if shapes.min() < 1 else None, scale * relative_scales
    parameters = model.parameters
    linear_coefficients = -1 / gamma_scales
    if not model.variable_backgrounds and not parameters.get_names(ParameterKind.FAKE_YIELD):
        return Prior(scale, linear_coefficients, gamma_shapes=gamma_shapes)

    jacobian = likelihood.standardize_jacobian(to_dense(model.response))
    truth_columns = parameters.get_yield_columns(ParameterKind.TRUTH_BIN)
    fake_columns = parameters.get_yield_columns(ParameterKind.FAKE_YIELD)
    wrt_truth, wrt_fakes = jacobian[:, truth_columns], jacobian[:, fake_columns]
    wrt_scaled_truth = wrt_truth * (np.sqrt(shapes) * gamma_scales)[truth_columns]

    # The increase of ln p when a ridge regression removes one count of signal from a measured bin.
    data_precision = likelihood.compute_initial_sites()[0]
    weighted_jacobian = wrt_scaled_truth * data_precision[:, None]
    bin_count = wrt_truth.shape[1]
    hessian = wrt_scaled_truth.T @ weighted_jacobian + np.eye(bin_count)
    gradient_wrt_background = weighted_jacobian @ np.linalg.solve(
        hessian, shapes[truth_columns] == 1
    )

    linear_coefficients[fake_columns] -= gradient_wrt_background @ wrt_fakes
    background_coefficients = -likelihood.unstandardize_gradient(gradient_wrt_background)
    return Prior(scale, linear_coefficients, background_coefficients, gamma_shapes=gamma_shapes)
