"""One Newton step towards the maximum of the log posterior, optionally under a constraint.

The profile of a quantity q is the path of the maximum of the Lagrangian ``log_density + lambda q``.
Each step chooses the multiplier lambda at which its quadratic model satisfies the constraint, so
the limit of an interval costs about one fit (Venzon and Moolgavkar, Applied Statistics 37, 1988).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from hepunfold.likelihood.log_posterior import ModelEvaluation
from hepunfold.typing import Array

# The largest `NewtonStep.profile_change` at convergence: 0.01% of a one-sigma interval's width.
PROFILE_CHANGE_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class LinearConstraint:
    """The constraint ``q = weights @ (theta, t) = targets``, with one row for each point.

    Attributes
    ----------
    weights
        Normalized so that q has a standard deviation of about 1.
    min_log_density
        If given, q increases towards its target only until the profile has fallen to this value.
    """

    weights: Array
    targets: Array
    min_log_density: float | None = None

    def __getitem__(self, index: Array | slice) -> Self:
        return replace(self, weights=self.weights[index], targets=self.targets[index])

    def evaluate(self, evaluation: ModelEvaluation) -> Array:
        """Return q at each point."""
        return np.vecdot(self.weights, evaluation.parameter_values)


class NewtonStep(NamedTuple):
    """A Newton step for each point."""

    direction: Array
    lagrangian_gradient: Array
    lagrange_multiplier: Array
    decrement: Array  # the squared Newton decrement: twice the predicted rise of the Lagrangian
    profile_change: Array  # lambda times the change of q


def compute_newton_step(
    evaluation: ModelEvaluation,
    gradient: Array,
    apply_inverse_hessian: Callable[[list[Array]], Sequence[Array]],
    constraint: LinearConstraint | None,
) -> NewtonStep:
    """Maximize the quadratic model of the log posterior, subject to the linearized constraint.

    `apply_inverse_hessian` multiplies each of a list of arrays [point, parameter] by the inverse
    Hessian of its point.
    """
    if constraint is None:
        (direction,) = apply_inverse_hessian([gradient])
        zeros = np.zeros(len(gradient))
        return NewtonStep(direction, gradient, zeros, np.vecdot(gradient, direction), zeros)

    constraint_gradient = evaluation.transform_gradient(constraint.weights)
    free_step, constraint_step = apply_inverse_hessian([gradient, constraint_gradient])
    constraint_variance = np.vecdot(constraint_gradient, constraint_step)

    # The step free_step + lambda constraint_step takes q to its target.
    residual = constraint.targets - constraint.evaluate(evaluation)
    multiplier = (residual - np.vecdot(constraint_gradient, free_step)) / constraint_variance
    if constraint.min_log_density is not None:
        # The step ends lambda^2 constraint_variance / 2 below the maximum of the quadratic model.
        allowed_deviance = 2 * (evaluation.log_density - constraint.min_log_density)
        allowed_deviance = np.maximum(allowed_deviance + np.vecdot(gradient, free_step), 0)
        multiplier = np.minimum(multiplier, np.sqrt(allowed_deviance / constraint_variance))

    direction = free_step + multiplier[:, None] * constraint_step
    lagrangian_gradient = gradient + multiplier[:, None] * constraint_gradient
    return NewtonStep(
        direction,
        lagrangian_gradient,
        multiplier,
        decrement=np.vecdot(lagrangian_gradient, direction),
        profile_change=multiplier * np.vecdot(constraint_gradient, direction),
    )
