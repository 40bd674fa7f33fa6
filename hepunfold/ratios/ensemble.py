"""Ensembles of multiclass classifiers: the default networks, or clones of a scikit-learn one.

Both train on ``events[event, feature]`` and ``weights[event, member, class]``, and predict
``logits[member, event, class]``: log probabilities up to a constant for each event. Member m
trains on fold ``m % FOLD_COUNT``. Members beyond the first `FOLD_COUNT` are bootstrap replicas,
which differ from the nominal member of their fold only by their weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from hepunfold.neural.classifier_network import (
    compute_cross_entropy,
    evaluate_network,
    initialize_network,
)
from hepunfold.ratios.base import SklearnClassifier
from hepunfold.ratios.folds import FOLD_COUNT, Folds
from hepunfold.ratios.scaling import FeatureScaler
from hepunfold.statistics import compute_ess, resample_systematically
from hepunfold.typing import Array, Record

ALL_MEMBERS = slice(None)
SEED_LIMIT = 2**31  # scikit-learn requires 32-bit seeds

# The default number of steps grows as the square root of the number of events, within limits.
# At the reference size it is 13 epochs.
REFERENCE_EVENT_COUNT, REFERENCE_STEPS = 100_000, 2500
MIN_DEFAULT_STEPS, MAX_DEFAULT_STEPS = 600, 12_000
MAX_EXTENSIONS = 4
# Samples below SMALL_EVENT_COUNT use small batches, so that an epoch still has many steps.
SMALL_EVENT_COUNT = 10_000
SMALL_BATCH_SIZE, LARGE_BATCH_SIZE = 128, 512

LEARNING_RATE = 0.1
WARM_START_LEARNING_RATE = 0.05  # a warm start is already near its optimum


class TrainingConfig(NamedTuple):
    """The steps of a training, repeated up to `max_extensions` times while the loss decreases."""

    steps: int
    batch_size: int
    max_extensions: int = 0

    @classmethod
    def from_event_count(
        cls, event_count: int, steps: int | None = None, step_multiplier: float = 1
    ) -> Self:
        """Use `steps` without extensions, or else `step_multiplier` times the default."""
        batch_size = SMALL_BATCH_SIZE if event_count < SMALL_EVENT_COUNT else LARGE_BATCH_SIZE
        if steps:
            return cls(steps, batch_size)
        scaled_steps = REFERENCE_STEPS * (event_count / REFERENCE_EVENT_COUNT) ** 0.5
        default_steps = min(max(scaled_steps, MIN_DEFAULT_STEPS), MAX_DEFAULT_STEPS)
        max_extensions = MAX_EXTENSIONS if default_steps < MAX_DEFAULT_STEPS else 0
        return cls(round(step_multiplier * default_steps), batch_size, max_extensions)


@dataclass(frozen=True)
class NetworkEnsemble:
    """Networks that are trained together as batched matrices. Only `fit` imports TensorFlow.

    Attributes
    ----------
    parameters
        The arrays of `initialize_network`, with the members along their first axis.
    checkpoints
        The parameters from which each penalty schedule resumes in a warm start. Not saved.
    """

    scaler: FeatureScaler
    parameters: list[Array]
    checkpoints: Sequence[list[Array]] = ()

    @classmethod
    def fit(
        cls,
        events: Array,
        weights: Array,
        folds: Folds,
        rng: np.random.Generator,
        config: TrainingConfig,
        warm_start: NetworkEnsemble | None = None,
    ) -> Self:
        """Train the networks, from the scaler and checkpoints of `warm_start` if it is given.

        The members of one fold have the same initial parameters and the same batches.
        """
        from hepunfold.neural.classifier import (
            SCHEDULE_COUNT,
            compute_multiclass_loss,
            train_with_penalty_search,
        )

        _, member_count, class_count = weights.shape
        effective_event_count = compute_ess(weights[:, 0].sum(1).astype(float))
        if warm_start:
            scaler, initial_parameters = warm_start.scaler, warm_start.checkpoints
        else:
            scaler = FeatureScaler.fit(events, rng)
            nominal = initialize_network(rng, FOLD_COUNT, events.shape[1], class_count - 1)
            tiled = [np.tile(array, (member_count // FOLD_COUNT, 1, 1)) for array in nominal]
            initial_parameters = [tiled] * SCHEDULE_COUNT

        def compute_validation_loss(parameters: list[Array]) -> float:
            predict_logits = cls(scaler, parameters).predict_logits
            logits, validation_weights = folds.predict_out_of_fold(predict_logits, events, weights)
            loss = compute_cross_entropy(logits, validation_weights).sum()
            return loss * effective_event_count / class_count  # rescales to a mean weight of 1

        scaled_events = np.concatenate([*scaler.transform_in_batches(events)])
        parameters, checkpoints = train_with_penalty_search(
            compute_multiclass_loss,
            initial_parameters,
            _build_training_data(scaled_events, weights, folds, config, rng),
            compute_validation_loss,
            effective_event_count=effective_event_count,
            steps=config.steps,
            batch_size=config.batch_size,
            max_extensions=config.max_extensions,
            learning_rate=WARM_START_LEARNING_RATE if warm_start else LEARNING_RATE,
            seed=int(rng.integers(SEED_LIMIT)),
        )
        return cls(scaler, parameters, checkpoints)

    def predict_logits(self, events: Array, members: slice = ALL_MEMBERS) -> Array:
        """Return ``logits[member, event, class]``. The logit of class 0 is zero."""
        parameters = [array[members] for array in self.parameters]
        outputs = predict_network_outputs(parameters, self.scaler, events)
        return np.pad(outputs, [(0, 0), (0, 0), (1, 0)])

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        return {"scaler": self.scaler.to_record(), "parameters": self.parameters}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        return cls(FeatureScaler.from_record(record["scaler"]), record["parameters"])


def predict_network_outputs(
    parameters: Sequence[Array], scaler: FeatureScaler, events: Array
) -> Array:
    """Return ``outputs[member, event, output]`` for unscaled ``events[event, feature]``."""
    parameters_by_member = list(zip(*parameters, strict=True))
    outputs = [
        [evaluate_network(member, batch.T).T for member in parameters_by_member]
        for batch in scaler.transform_in_batches(events)
    ]
    return np.concatenate(outputs, axis=1)


def _build_training_data(
    events: Array, weights: Array, folds: Folds, config: TrainingConfig, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return shuffled ``events[row, fold, feature]`` and ``weights[row, member, class]``."""
    _, member_count, class_count = weights.shape
    indices, weight_divisors = folds.shuffle_training_events(
        np.abs(weights[:, 0]).sum(1), config.steps * config.batch_size, rng
    )
    weights_by_fold = [
        weights[:, fold::FOLD_COUNT].take(indices[:, fold], 0) for fold in range(FOLD_COUNT)
    ]
    # The axes [row, replica, fold, class] flatten to member = replica * FOLD_COUNT + fold.
    scaled_weights = np.stack(weights_by_fold, 2) / weight_divisors[:, None, :, None]
    return events.take(indices, 0), scaled_weights.reshape(-1, member_count, class_count)


@dataclass(frozen=True)
class SklearnEnsemble:
    """One fitted clone of a scikit-learn classifier for each member.

    Few classifiers accept negative weights. The events of class c therefore have the label 2c if
    their weight is positive and 2c + 1 if it is negative, and the two probabilities are subtracted.
    """

    estimators: list[Any]
    class_count: int
    min_probability: float

    @classmethod
    def fit(
        cls,
        classifier: SklearnClassifier,
        events: Array,
        weights: Array,
        folds: Folds,
        rng: np.random.Generator,
    ) -> Self:
        """Fit the clones. The members of one fold have the same random seed."""
        _, member_count, class_count = weights.shape
        seeds = rng.integers(SEED_LIMIT, size=FOLD_COUNT).tolist()
        estimators = []
        for member in range(member_count):
            fold = member % FOLD_COUNT
            rows, classes = np.nonzero(weights[folds.training[:, fold], member])
            indices = folds.training[rows, fold]
            signed_weights = weights[indices, member, classes].astype(float)
            labels = 2 * classes + (signed_weights < 0)
            estimator = _clone_with_seed(classifier, seeds[fold])
            _fit_weighted(estimator, events[indices], labels, np.abs(signed_weights), seeds[fold])
            estimators.append(estimator)
        return cls(estimators, class_count, min_probability=1 / len(events))

    def predict_logits(self, events: Array, members: slice = ALL_MEMBERS) -> Array:
        """Return ``logits[member, event, class]``."""
        estimators = self.estimators[members]
        label_probabilities = np.zeros((len(estimators), len(events), 2 * self.class_count))
        if len(events):  # scikit-learn rejects an empty array
            for probabilities, estimator in zip(label_probabilities, estimators, strict=True):
                probabilities[:, estimator.classes_] = _predict_probabilities(estimator, events)
        class_probabilities = label_probabilities[..., ::2] - label_probabilities[..., 1::2]
        return np.log(np.maximum(class_probabilities, self.min_probability))


def _clone_with_seed(classifier: SklearnClassifier, seed: int) -> Any:
    """Return an unfitted copy in which every unset `random_state` is `seed`."""
    from sklearn.base import clone

    estimator = clone(classifier)
    unset_names = [name for name, value in estimator.get_params().items() if value is None]
    estimator.set_params(**{name: seed for name in unset_names if "random_state" in name})
    return estimator


def _fit_weighted(estimator: Any, events: Array, labels: Array, weights: Array, seed: int) -> None:
    """Fit with `sample_weight`, or on resampled events if the estimator does not accept it."""
    from sklearn.utils.validation import has_fit_parameter

    final_estimator, prefix = estimator, ""
    while hasattr(final_estimator, "steps"):  # a pipeline
        step_name, final_estimator = final_estimator.steps[-1]
        prefix += f"{step_name}__"
    if has_fit_parameter(final_estimator, "sample_weight"):
        estimator.fit(events, labels, **{f"{prefix}sample_weight": weights / weights.mean()})
    else:
        rng = np.random.default_rng(seed)
        indices = rng.permutation(resample_systematically(weights, len(events), rng))
        estimator.fit(events[indices], labels[indices])


def _predict_probabilities(estimator: Any, events: Array) -> Array:
    from scipy.special import softmax

    if hasattr(estimator, "predict_proba"):
        return estimator.predict_proba(events)
    scores = estimator.decision_function(events)
    if scores.ndim == 1:  # a binary classifier scores only its second label
        scores = np.column_stack([np.zeros_like(scores), scores])
    return softmax(scores, axis=1)
