"""The density ratio that OmniFold fits again in each iteration."""

from dataclasses import replace

import numpy as np

from hepunfold.errors import InputError
from hepunfold.ratios.base import Learner
from hepunfold.ratios.classifier import CalibratedClassifier
from hepunfold.ratios.ensemble import MIN_DEFAULT_STEPS, NetworkEnsemble, TrainingConfig
from hepunfold.ratios.folds import FOLD_COUNT, NOMINAL_MEMBERS, Folds
from hepunfold.ratios.residual_correction import ResidualCorrection
from hepunfold.typing import Array

BATCH_SIZE = 256
STEP_DIVISOR = 5  # each training is short, because the next iteration resumes and corrects it


class WarmStartedRatio:
    """A density ratio of fixed events under changing weights. Each fit resumes the previous one.

    Parameters
    ----------
    training_samples
        The events of the denominator and of the numerator, or one array if they are the same.
    prediction_events
        Further events at which the ratio is evaluated.
    """

    def __init__(
        self,
        training_samples: list[Array],
        prediction_events: Array,
        learner: Learner,
        rng: np.random.Generator,
    ) -> None:
        sample_sizes = [len(events) for events in training_samples]
        self._events = np.concatenate([*training_samples, prediction_events])
        self._training_count = sum(sample_sizes)
        self._folds = Folds.from_sample_sizes(sample_sizes, rng)
        self._correction = ResidualCorrection(self._events, self._training_count)
        default_steps = TrainingConfig.from_event_count(self._training_count).steps // STEP_DIVISOR
        steps = learner.steps or max(MIN_DEFAULT_STEPS, default_steps)
        self._config = TrainingConfig(steps, BATCH_SIZE)
        self._learner = learner
        self._rng = rng
        self._warm_start: NetworkEnsemble | None = None

    def fit_log_ratios(self, denominator_weights: Array, numerator_weights: Array) -> Array:
        """Return ``log r[event, member]`` for the training samples and the prediction events."""
        member_count = denominator_weights.shape[1]
        denominator_totals = denominator_weights.sum(0, dtype=float)
        numerator_totals = numerator_weights.sum(0, dtype=float)
        if not (denominator_totals > 0).all() or not (numerator_totals > 0).all():
            raise InputError(
                "Negative weights or the background cancel the events within their statistical "
                "error, so nothing can be unfolded. Use more events, or a purer selection."
            )
        weights = np.zeros((self._training_count, member_count, 2), np.float32)
        weights[: len(denominator_weights), :, 0] = denominator_weights / denominator_totals
        weights[-len(numerator_weights) :, :, 1] = numerator_weights / numerator_totals

        classifier = self._classifier = CalibratedClassifier.fit(
            self._events[: self._training_count],
            weights,
            self._folds,
            self._rng,
            self._learner,
            self._config,
            self._warm_start,
        )
        if isinstance(classifier.ensemble, NetworkEnsemble):
            self._warm_start = classifier.ensemble
        log_ratios = np.ascontiguousarray(classifier.predict_log_ratios(self._events).T, np.float32)
        return self._correction.apply(
            log_ratios, weights, has_unsmoothed_replica=member_count > FOLD_COUNT
        )

    def predict_log_ratios(self, events: Array) -> Array:
        """Return ``log r[event, nominal member]`` of the last fit, at other `events`."""
        classifier = replace(self._classifier, offsets=self._classifier.offsets[NOMINAL_MEMBERS])
        logits = classifier.ensemble.predict_logits(events, NOMINAL_MEMBERS)
        return classifier.compute_log_ratios(logits).T + self._correction.predict_corrections(
            events
        )
