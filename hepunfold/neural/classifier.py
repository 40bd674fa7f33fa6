"""The TensorFlow losses of the classifiers, and the search for their weight penalty."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from hepunfold.neural.backend import Tensor, tf
from hepunfold.neural.classifier_network import (
    DEEP_LAYER_SCALE,
    MAX_EVENT_LOSS,
    SKIP_CONNECTION_SCALE,
    NetworkParameters,
    evaluate_network,
    evaluate_theta_basis,
    split_factorized_parameters,
)
from hepunfold.neural.training import LossFunction, minimize_loss
from hepunfold.typing import Array

GROUP_LASSO_COEFFICIENT = 0.5  # relative to the L2 penalty
GROUP_LASSO_SMOOTHING = 1e-4  # makes the norm differentiable at zero

CONTRASTIVE_GROUP_SIZE = 32  # must divide the batch size
MAX_LOG_RATIO = 30.0  # the square of the ratio still fits in float32
# With negative weights, the contrastive loss would be unbounded or undefined without these limits.
MAX_CONTRASTIVE_LOSS = 15.0
MIN_NORMALIZER = 0.1


class Stage(NamedTuple):
    """One call of the optimizer. The penalty is relative to the loss summed over all events."""

    penalty: float
    step_fraction: float
    learning_rate_factor: float


SCHEDULE_COUNT = 2
WEAK_SCHEDULE = Stage(0.4, 0.5, 1.0), Stage(10, 0.25, 0.4)
STRONG_FIRST_STAGE = Stage(30, 0.15, 1.0)
# The penalty of the second strong stage grows with sqrt(events * features), like the norm of the
# statistical noise in the gradient of a first-layer unit.
MIN_STRONGEST_PENALTY, STRONGEST_PENALTY_FACTOR = 60, 0.3

# In fewer epochs than this, networks of this size do not overfit, and one stage suffices.
MIN_OVERFITTING_EPOCHS = 4
SINGLE_STAGE = Stage(0.1, 1.0, 0.4)

EXTENSION_STAGE = Stage(0.4, 1.0, 0.5)
MIN_EXTENSION_IMPROVEMENT = 3.0  # in validation log likelihood; a smaller one ends the training


def compute_multiclass_loss(parameters: list[Tensor], batch: tuple[Tensor, ...]) -> Tensor:
    """Return the penalized cross entropy, summed over the members of the ensemble.

    The batch is ``x[event, fold, feature]``, ``weights[event, member, class]`` and
    ``penalties[event]``, which is constant. Member m gets the events of fold ``m % fold_count``.
    The logit of class 0 is zero.
    """
    x, weights, penalties = batch
    batch_size, replica_count = penalties.shape[0], weights.shape[1] // x.shape[1]
    member_inputs = tf.tile(tf.transpose(x, [1, 2, 0]), [replica_count, 1, 1])
    logits = [0.0, *tf.unstack(evaluate_network(parameters, member_inputs, tf), axis=1)]
    # XLA compiles and runs a pairwise log-sum-exp about 10% faster than `tf.reduce_logsumexp`.
    log_normalizer = reduce(lambda total, logit: total + tf.nn.softplus(logit - total), logits)
    losses = sum(
        class_weights * tf.minimum(log_normalizer - logit, MAX_EVENT_LOSS)
        for logit, class_weights in zip(logits, tf.unstack(tf.transpose(weights)), strict=True)
    )
    return tf.reduce_sum(losses) / batch_size + penalties[0] * _compute_weight_penalty(parameters)


def compute_contrastive_loss(parameters: list[Tensor], batch: tuple[Tensor, ...]) -> Tensor:
    """Return the penalized contrastive loss of ``log r(x | theta) = sum_k f_k(x) g_k(theta)``.

    The batch is split into groups of K events. Each event is classified as coming from the
    reference, or from one of the K values of theta in its group, with the odds
    ``1 : r(x | theta_1) / K : ... : r(x | theta_K) / K``. Compare Miller, Weniger and Forré,
    arXiv:2210.06170. A fit is most sensitive to how the normalization of r depends on theta. A
    binary classifier learns that only from the events near each theta; this loss uses all.

    The batch is x, theta, weights, reference events and reference weights, each with the axes
    [event, member, column], and the constant ``penalties[event]``.
    """
    *arrays, penalties = batch
    x, theta, weights, reference, reference_weights = (
        tf.transpose(array, [1, 2, 0]) for array in arrays
    )
    event_network, theta_network = split_factorized_parameters(parameters)
    group_size = CONTRASTIVE_GROUP_SIZE

    # The last axis of `factors` has a group's K sample events, then its K reference events.
    outputs = _split_into_groups(evaluate_network(event_network, tf.concat([x, reference], 2), tf))
    factors = tf.concat(tf.split(outputs, 2, 1), 3)
    basis = _split_into_groups(evaluate_theta_basis(theta_network, theta, tf))
    group_weights = _split_into_groups(weights)
    # ratios[member, group, theta, event]; a matched pair is an event with its true theta.
    ratios = tf.exp(tf.minimum(tf.matmul(basis, factors, transpose_a=True), MAX_LOG_RATIO))
    matched_log_ratios = tf.minimum(
        tf.reduce_sum(basis * factors[..., :group_size], 2, keepdims=True), MAX_LOG_RATIO
    )

    # Each theta counts with the weight of its event. That of a matched pair counts with the mean
    # weight 1 instead, because the event's weight already multiplies the loss.
    is_unmatched = 1 - tf.eye(group_size, 2 * group_size)
    theta_weights = tf.transpose(group_weights, [0, 1, 3, 2]) * is_unmatched
    unmatched_odds = tf.reduce_sum(theta_weights * ratios, 2, keepdims=True) / group_size
    partial_normalizers, reference_normalizers = tf.split(
        tf.maximum(1 + unmatched_odds, MIN_NORMALIZER), 2, 3
    )
    sample_normalizers = partial_normalizers + tf.exp(matched_log_ratios) / group_size

    sample_losses = tf.math.log(sample_normalizers) - matched_log_ratios
    losses = group_weights * tf.minimum(sample_losses, MAX_CONTRASTIVE_LOSS)
    losses += _split_into_groups(reference_weights) * tf.math.log(reference_normalizers)
    weight_penalty = _compute_weight_penalty(event_network) + _compute_weight_penalty(theta_network)
    return tf.reduce_sum(losses) / (2 * penalties.shape[0]) + penalties[0] * weight_penalty


def _split_into_groups(tensor: Tensor) -> Tensor:
    """Reshape [member, column, event] to [member, group, column, event within the group]."""
    grouped = tf.reshape(tensor, [*tensor.shape[:2], -1, CONTRASTIVE_GROUP_SIZE])
    return tf.transpose(grouped, [0, 2, 1, 3])


def _compute_weight_penalty(parameters: Sequence[Tensor]) -> Tensor:
    """Return a group lasso on the first layer's units, plus L2 on the other nonlinear kernels.

    The group lasso prunes unused units. The linear term is not penalized.
    """
    network = NetworkParameters(*parameters)
    kernels = (
        DEEP_LAYER_SCALE * network.hidden_kernel,
        DEEP_LAYER_SCALE * network.output_kernel,
        SKIP_CONNECTION_SCALE * network.projection_kernel,
        SKIP_CONNECTION_SCALE * network.quadratic_kernel,
    )
    squared_unit_norms = tf.reduce_sum(network.input_kernel * network.input_kernel, 2)
    group_lasso = tf.reduce_sum(tf.sqrt(GROUP_LASSO_SMOOTHING + squared_unit_norms))
    l2_penalty = sum(tf.reduce_sum(kernel * kernel) for kernel in kernels)
    return GROUP_LASSO_COEFFICIENT * group_lasso + l2_penalty


def train_with_penalty_search(
    loss: LossFunction,
    initial_parameters: Sequence[list[Array]],
    data: tuple[Array, ...],
    compute_validation_loss: Callable[[list[Array]], float],
    *,
    effective_event_count: float,
    steps: int,
    batch_size: int,
    max_extensions: int,
    learning_rate: float,
    seed: int,
) -> tuple[list[Array], list[list[Array]]]:
    """Train under two schedules of increasing penalty, and select a stage by its validation loss.

    Neither schedule suffices alone. A strong initial penalty prunes units before they have found
    narrow structure: for integer features, it triples the error of the log ratio. After a weak
    initial penalty, a network keeps the noise that it has fitted, even if the penalty then rises:
    for 30 features and 5,000 events in each sample, that doubles the error.

    Parameters
    ----------
    initial_parameters
        The parameters from which the weak and the strong schedule start.
    data
        The arrays of a batch of `loss`, without the penalties.
    compute_validation_loss
        Returns the negative log likelihood of the validation events, at a mean weight of 1.
    steps
        The total of both schedules.
    max_extensions
        Unless the strong schedule is selected, the training continues for `steps` steps up to
        this many times, while that lowers the validation loss.

    Returns
    -------
    parameters, checkpoints
        The selected parameters, and the `initial_parameters` for a warm start on similar data.
    """
    seeds = itertools.count(seed)

    def run_stage(parameters: list[Array], stage: Stage) -> list[Array]:
        penalties = np.full(len(data[0]), stage.penalty / effective_event_count, np.float32)
        return minimize_loss(
            loss,
            parameters,
            (*data, penalties),
            step_count=math.ceil(stage.step_fraction * steps),
            batch_size=batch_size,
            learning_rate=stage.learning_rate_factor * learning_rate,
            seed=next(seeds),
        )

    def run_schedule(parameters: list[Array], schedule: Sequence[Stage]) -> list[list[Array]]:
        """Return the parameters after each stage."""
        return list(itertools.accumulate(schedule, run_stage, initial=parameters))[1:]

    weak_start, strong_start = initial_parameters
    if steps * batch_size < MIN_OVERFITTING_EPOCHS * effective_event_count:
        best_parameters = run_stage(weak_start, SINGLE_STAGE)
        checkpoints = [best_parameters, strong_start]
    else:
        strong_schedule = _build_strong_schedule(effective_event_count, data[0].shape[-1])
        weak_candidates = run_schedule(weak_start, WEAK_SCHEDULE)
        strong_candidates = run_schedule(strong_start, strong_schedule)
        best_parameters = min(weak_candidates + strong_candidates, key=compute_validation_loss)
        checkpoints = [weak_candidates[0], strong_candidates[0]]
        if any(best_parameters is candidate for candidate in strong_candidates):
            return best_parameters, checkpoints

    for _ in range(max_extensions):
        candidate = run_stage(best_parameters, EXTENSION_STAGE)
        improvement = compute_validation_loss(best_parameters) - compute_validation_loss(candidate)
        if improvement > 0:
            best_parameters = candidate
        if not improvement > MIN_EXTENSION_IMPROVEMENT:
            break
    return best_parameters, checkpoints


def _build_strong_schedule(effective_event_count: float, feature_count: int) -> tuple[Stage, Stage]:
    scaled_penalty = STRONGEST_PENALTY_FACTOR * math.sqrt(effective_event_count * feature_count)
    penalty = max(MIN_STRONGEST_PENALTY, scaled_penalty)
    return STRONG_FIRST_STAGE, Stage(penalty, step_fraction=0.1, learning_rate_factor=0.3)
