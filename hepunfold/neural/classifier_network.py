"""The network of the classifiers, as functions that both NumPy and TensorFlow can evaluate.

This module does not import TensorFlow, so a saved model predicts without it. The argument `xp`
is the array namespace. Arrays have the members of an ensemble along their first axis, and the
events along their last.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from hepunfold.typing import Array

type ArrayOrTensor = Any

HIDDEN_WIDTH = 32
QUADRATIC_RANK = 8
LEARNED_BASIS_SIZE = 24  # the outputs of the network of theta in a factorized model

# Adam gives every parameter a similar step size. These factors multiply the kernels, and so
# reduce the effective learning rate of all but the first layer, which needs large weights to
# resolve narrow structure.
DEEP_LAYER_SCALE = 0.1
SKIP_CONNECTION_SCALE = 0.3

# Without an upper bound, the loss of an event with a negative weight would have no minimum.
MAX_EVENT_LOSS = 12.0


class NetworkParameters(NamedTuple):
    """The arrays of one network, in the order of saved files. Kernels are [member, out, in]."""

    input_kernel: ArrayOrTensor
    input_bias: ArrayOrTensor
    hidden_kernel: ArrayOrTensor
    hidden_bias: ArrayOrTensor
    output_kernel: ArrayOrTensor
    output_bias: ArrayOrTensor
    linear_kernel: ArrayOrTensor
    projection_kernel: ArrayOrTensor
    quadratic_kernel: ArrayOrTensor


def initialize_network(
    rng: np.random.Generator,
    member_count: int,
    input_count: int,
    output_count: int,
    output_scale: float = 0.0,
) -> list[Array]:
    """Draw the `NetworkParameters` of networks whose outputs are of the order of `output_scale`."""

    def draw_normal(row_count: int, column_count: int, scale: float) -> Array:
        shape = member_count, row_count, column_count
        return rng.normal(0, scale / np.sqrt(column_count), shape).astype(np.float32)

    parameters = NetworkParameters(
        input_kernel=draw_normal(HIDDEN_WIDTH, input_count, scale=1),
        input_bias=draw_normal(HIDDEN_WIDTH, 1, scale=0.2),
        hidden_kernel=draw_normal(HIDDEN_WIDTH, HIDDEN_WIDTH, scale=0.5 / DEEP_LAYER_SCALE),
        hidden_bias=draw_normal(HIDDEN_WIDTH, 1, scale=0),
        output_kernel=draw_normal(
            output_count, HIDDEN_WIDTH, scale=output_scale / DEEP_LAYER_SCALE
        ),
        output_bias=draw_normal(output_count, 1, scale=0),
        linear_kernel=draw_normal(output_count, input_count, scale=0),
        projection_kernel=draw_normal(
            QUADRATIC_RANK, input_count, scale=0.5 / SKIP_CONNECTION_SCALE
        ),
        quadratic_kernel=draw_normal(output_count, QUADRATIC_RANK, scale=0),
    )
    return list(parameters)


def evaluate_network(
    parameters: Sequence[ArrayOrTensor], x: ArrayOrTensor, xp: ModuleType = np
) -> ArrayOrTensor:
    """Return the sum of a perceptron with two hidden layers, a linear and a quadratic term."""
    network = NetworkParameters(*parameters)

    def apply_activation(z: ArrayOrTensor) -> ArrayOrTensor:
        """Apply a function that resembles swish and needs no exponential."""
        z_squared = z * z
        return z + z_squared / xp.sqrt(1 + z_squared)

    first_hidden = apply_activation(network.input_kernel @ x + network.input_bias)
    second_hidden = apply_activation(
        (DEEP_LAYER_SCALE * network.hidden_kernel) @ first_hidden + network.hidden_bias
    )
    perceptron = (DEEP_LAYER_SCALE * network.output_kernel) @ second_hidden + network.output_bias
    linear = (SKIP_CONNECTION_SCALE * network.linear_kernel) @ x
    projections = (SKIP_CONNECTION_SCALE * network.projection_kernel) @ x
    quadratic = (SKIP_CONNECTION_SCALE * network.quadratic_kernel) @ (projections * projections)
    return perceptron + (linear + quadratic)


def compute_cross_entropy(logits: Array, weights: Array) -> Array:
    """Return the weighted loss of each event. Both arguments have the axes [event, class]."""
    from scipy.special import log_softmax

    return np.vecdot(weights, np.minimum(-log_softmax(logits, axis=1), MAX_EVENT_LOSS))


def compute_binary_cross_entropy(log_odds: Array, weights: Array) -> Array:
    """Return `compute_cross_entropy` for ``log_odds[event]`` of class 1 against class 0."""
    from scipy.special import log_expit

    log_probabilities = log_expit(np.column_stack([-log_odds, log_odds]))
    return np.vecdot(weights, np.minimum(-log_probabilities, MAX_EVENT_LOSS))


def split_factorized_parameters[Item](parameters: list[Item]) -> tuple[list[Item], list[Item]]:
    """Return the parameters of the network of x and those of the network of theta."""
    array_count = len(NetworkParameters._fields)
    return parameters[:array_count], parameters[array_count:]


def count_basis_functions(theta_count: int) -> int:
    """Return the number of functions of `evaluate_theta_basis` for `theta_count` parameters."""
    return 1 + theta_count + theta_count**2 + LEARNED_BASIS_SIZE


def evaluate_theta_basis(
    parameters: Sequence[ArrayOrTensor], theta: ArrayOrTensor, xp: ModuleType = np
) -> ArrayOrTensor:
    """Return ``g[member, k, point]`` of the factorization ``log r = sum_k f_k(x) g_k(theta)``.

    The functions are 1, theta_i, theta_i theta_j / 2, and the outputs of a network.
    """
    products = [theta * theta[:, index : index + 1] / 2 for index in range(theta.shape[1])]
    learned_basis = evaluate_network(parameters, theta, xp)
    return xp.concat([xp.ones_like(theta[:, :1]), theta, *products, learned_basis], 1)
