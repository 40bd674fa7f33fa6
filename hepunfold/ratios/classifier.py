"""Density ratios from a calibrated classifier (Cranmer, Pavez and Louppe, arXiv:1506.02169).

If the weights of each class sum to 1, the optimal class probabilities are proportional to the
densities of the classes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hepunfold.progress import report_progress
from hepunfold.ratios.base import Learner
from hepunfold.ratios.calibration import apply_calibration, fit_calibration
from hepunfold.ratios.ensemble import NetworkEnsemble, SklearnEnsemble, TrainingConfig
from hepunfold.ratios.events import Sample
from hepunfold.ratios.folds import FOLD_COUNT, Folds
from hepunfold.typing import Array, Record

MAX_LOG_RATIO = 40.0  # far above what a sample can resolve, and far below overflow
# Regularizes the Hessian of the offsets, which is singular along their common shift and for
# classes that do not overlap.
OFFSET_RIDGE = 1e-3


@dataclass(frozen=True)
class CalibratedClassifier:
    """An ensemble with a one-vs-rest calibration and a normalization of each class.

    Attributes
    ----------
    calibration_tables
        One for each class, or None where the class is not calibrated.
    offsets
        Of shape (members, 1, classes). They are added to the log densities.
    """

    ensemble: NetworkEnsemble | SklearnEnsemble
    calibration_tables: list[Array | None]
    offsets: Array

    @classmethod
    def fit(
        cls,
        events: Array,
        weights: Array,
        folds: Folds,
        rng: np.random.Generator,
        learner: Learner,
        config: TrainingConfig,
        warm_start: NetworkEnsemble | None = None,
    ) -> Self:
        """Train and calibrate on ``weights[event, member, class]``, which sum to 1 over events."""
        ensemble: NetworkEnsemble | SklearnEnsemble
        if learner.classifier is None:
            ensemble = NetworkEnsemble.fit(events, weights, folds, rng, config, warm_start)
        else:
            ensemble = SklearnEnsemble.fit(learner.classifier, events, weights, folds, rng)
        logits, class_weights = folds.predict_out_of_fold(ensemble.predict_logits, events, weights)
        log_odds = _compute_one_vs_rest_log_odds(logits)
        _, member_count, class_count = weights.shape
        calibration_tables = []
        for index in range(class_count):
            rest_weights = class_weights.sum(1) - class_weights[:, index]
            binary_weights = np.column_stack([rest_weights, class_weights[:, index]])
            table = fit_calibration(learner.calibration, log_odds[:, index], binary_weights)
            calibration_tables.append(table)
        offsets = np.zeros((member_count, 1, class_count), np.float32)
        return cls(ensemble, calibration_tables, offsets)

    @classmethod
    @report_progress("Training a classifier")
    def fit_samples(
        cls,
        samples: Sequence[Sample],
        learner: Learner,
        step_multiplier: float = 1,
        split_folds: Callable[[list[int], np.random.Generator], Folds] = Folds.from_sample_sizes,
    ) -> tuple[Self, Array]:
        """Train, calibrate and normalize on one sample for each class.

        Returns the classifier and ``logits[member, event, class]`` of the concatenated samples.
        """
        from scipy.linalg import block_diag

        rng = np.random.default_rng(learner.seed)
        events = np.concatenate([sample.events for sample in samples])
        folds = split_folds([len(sample.events) for sample in samples], rng)
        class_weights = block_diag(*(weights[:, None] / weights.sum() for _, weights in samples))
        member_weights = np.broadcast_to(
            class_weights[:, None].astype(np.float32), (len(events), FOLD_COUNT, len(samples))
        )
        config = TrainingConfig.from_event_count(len(events), learner.steps, step_multiplier)
        classifier = cls.fit(events, member_weights, folds, rng, learner, config)
        logits = classifier.ensemble.predict_logits(events)
        # A scikit-learn classifier may overfit, so its logits of training events are not used.
        if learner.classifier is None:
            classifier = classifier._normalize_densities(logits, class_weights.sum(1))
        return classifier, logits

    def _normalize_densities(self, logits: Array, event_weights: Array) -> Self:
        """Return a copy whose offsets normalize each member, and then the ensemble's mean."""
        log_densities = self.compute_log_densities(logits)
        offsets = np.array([[_solve_offsets(member, event_weights)] for member in log_densities])
        offsets += _solve_offsets(log_densities.mean(0) + offsets.mean(0), event_weights)
        return replace(self, offsets=offsets)

    def compute_log_densities(self, logits: Array) -> Array:
        """Convert `logits` to ``log p[member, event, class]``, up to a constant for each event."""
        from scipy.special import log_expit

        if all(table is None for table in self.calibration_tables):
            return logits + self.offsets
        log_odds = _compute_one_vs_rest_log_odds(logits)
        calibrated_log_odds = [
            apply_calibration(table, log_odds[..., index])
            for index, table in enumerate(self.calibration_tables)
        ]
        return log_expit(np.stack(calibrated_log_odds, -1)) + self.offsets

    def compute_log_ratios(self, logits: Array) -> Array:
        """Convert `logits` to ``log(p_1 / p_0)[member, event]``."""
        log_densities = self.compute_log_densities(logits)
        return np.clip(log_densities[..., 1] - log_densities[..., 0], -MAX_LOG_RATIO, MAX_LOG_RATIO)

    def predict_log_ratios(self, events: Array) -> Array:
        """Return ``log(p_1 / p_0)[member, event]`` for ``events[event, feature]``."""
        return self.compute_log_ratios(self.ensemble.predict_logits(events))

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        assert isinstance(self.ensemble, NetworkEnsemble)
        return {
            "ensemble": self.ensemble.to_record(),
            "tables": self.calibration_tables,
            "offsets": self.offsets,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        ensemble = NetworkEnsemble.from_record(record["ensemble"])
        return cls(ensemble, record["tables"], record["offsets"])


def _compute_one_vs_rest_log_odds(logits: Array) -> Array:
    """Return ``log(p_c / (1 - p_c))`` for each class c along the last axis."""
    rest_logits = [
        np.logaddexp.reduce(np.delete(logits, index, -1), -1) for index in range(logits.shape[-1])
    ]
    return logits - np.stack(rest_logits, -1).astype(float)


def _solve_offsets(log_densities: Array, event_weights: Array) -> Array:
    """Return the offsets of ``log_densities[event, class]`` that give each class a total of 1.

    Training leaves small errors in the totals, to which a fit of fractions is most sensitive.
    One Newton step removes them.
    """
    from scipy.special import softmax

    probabilities = softmax(log_densities.T.astype(float, order="C"), axis=0)
    weighted_probabilities = probabilities * event_weights
    class_totals = weighted_probabilities.sum(1)
    hessian = np.diag(class_totals) - weighted_probabilities @ probabilities.T
    return np.linalg.solve(hessian + OFFSET_RIDGE * np.eye(len(hessian)), 1 - class_totals)
