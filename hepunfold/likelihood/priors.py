"""Prior densities of y = g(theta) t. The penalty of the profile fit is a Gaussian prior."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import logsumexp, softmax

from hepunfold.likelihood.parameters import ParameterSet
from hepunfold.typing import Array

# Of the order of the cube root of the float64 epsilon, to balance truncation and rounding errors.
CENTRAL_DIFFERENCE_STEP = 1e-6
MIN_YIELD = np.finfo(float).tiny  # replaces 0, at which a gamma density can be infinite


@dataclass(frozen=True, eq=False)
class Prior:
    """The sum of a linear, a logarithmic, a Gaussian and a user-defined term in ln p(y).

    ``ln p(y) = log_normalization + linear_coefficients @ y + (gamma_shapes - 1) @ ln y
    - |whitening @ (y - mean)|^2 / 2 + user_log_density(y)``. The methods take y as
    [point, yield parameter], and ignore the bounds, which belong to the `ParameterSet`.

    Attributes
    ----------
    scale
        The typical size of each yield parameter.
    background_coefficients
        c in a further term ``c @ b(theta)`` of ln p, for each measured bin; or None without one.
    gamma_shapes
        At most 1, or None if all are 1. The logarithmic term has no maximum, so the derivatives,
        which serve to find one, omit it.
    user_prior_hessian
        A constant approximation to minus the Hessian of `user_log_density`.
    """

    scale: Array
    linear_coefficients: Array
    background_coefficients: Array | None = None
    log_normalization: float = 0.0
    gamma_shapes: Array | None = None
    mean: Array | float = 0.0
    whitening: Array | None = None
    user_log_density: Callable[[Array], Array] | None = None
    user_prior_hessian: Array | float = 0.0

    @cached_property
    def precision(self) -> Array | float:
        """The precision matrix of the Gaussian term, or 0 without one."""
        return 0.0 if self.whitening is None else self.whitening.T @ self.whitening

    @cached_property
    def shapes(self) -> Array:
        """The gamma shape of each yield parameter."""
        return np.ones(self.scale.shape[-1]) if self.gamma_shapes is None else self.gamma_shapes

    def compute_log_density(self, yields: Array) -> Array:
        """Return ln p(y)."""
        log_density = self.log_normalization + yields @ self.linear_coefficients
        if self.gamma_shapes is not None:
            log_density += np.log(np.maximum(yields, MIN_YIELD)) @ (self.gamma_shapes - 1)
        if self.whitening is not None:
            whitened = (yields - self.mean) @ self.whitening.T
            log_density -= 0.5 * np.vecdot(whitened, whitened)
        if self.user_log_density is not None:
            log_density += self.user_log_density(yields)
        return log_density

    def compute_gradient(self, yields: Array) -> Array:
        """Return the gradient of ln p(y)."""
        gradient = self.linear_coefficients + np.zeros_like(yields)
        if self.whitening is not None:
            gradient -= (yields - self.mean) @ self.whitening.T @ self.whitening
        if self.user_log_density is not None:
            steps = CENTRAL_DIFFERENCE_STEP * np.minimum(yields, self.scale)
            gradient += _compute_central_differences(self.user_log_density, yields, steps)
        return gradient

    def compute_hessian(self, yields: Array) -> Array | float:
        """Return a positive semi-definite approximation to the Hessian of -ln p(y)."""
        return self.precision + self.user_prior_hessian


@dataclass(frozen=True, eq=False, kw_only=True)
class MixturePrior(Prior):
    """The sum of the densities of Gaussian priors with the same scale."""

    components: Sequence[Prior]

    @classmethod
    def from_components(cls, components: Sequence[Prior]) -> Self:
        """Mix priors, whose `log_normalization` includes any mixture weight."""
        first = components[0]
        return cls(
            first.scale,
            first.linear_coefficients,
            first.background_coefficients,
            components=components,
        )

    def compute_log_density(self, yields: Array) -> Array:
        """Return ln p(y)."""
        return logsumexp(self._compute_component_log_densities(yields), axis=0)

    def compute_gradient(self, yields: Array) -> Array:
        """Return the gradient of ln p(y)."""
        gradients = [prior.compute_gradient(yields) for prior in self.components]
        return np.einsum("cp,cpk->pk", self._compute_responsibilities(yields), gradients)

    def compute_hessian(self, yields: Array) -> Array:
        """Return the Hessian of -ln p(y) at fixed responsibilities of the components."""
        precisions = np.array([prior.precision for prior in self.components])
        return np.tensordot(self._compute_responsibilities(yields).T, precisions, 1)

    def _compute_component_log_densities(self, yields: Array) -> Array:
        return np.array([prior.compute_log_density(yields) for prior in self.components])

    def _compute_responsibilities(self, yields: Array) -> Array:
        return softmax(self._compute_component_log_densities(yields), axis=0)


def build_flat_prior(scale: Array, parameters: ParameterSet) -> Prior:
    """Return the uniform prior on y, with constraints centered on theta = 0."""
    return Prior(scale, np.zeros(parameters.yield_count))


def _compute_central_differences(
    function: Callable[[Array], Array], points: Array, steps: Array
) -> Array:
    """Estimate the gradient at each of `points`, with 0 where a difference is not finite."""
    offsets = steps[:, None] * np.eye(points.shape[1])
    with np.errstate(invalid="ignore"):
        differences = function(points[:, None] + offsets) - function(points[:, None] - offsets)
    return np.where(np.isfinite(differences), differences, 0) / (2 * steps)
