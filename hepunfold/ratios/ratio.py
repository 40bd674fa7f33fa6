"""The ratio of two densities, and reweighting with it."""

from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.errors import InputError
from hepunfold.events import AxisColumns
from hepunfold.progress import report_progress
from hepunfold.ratios.base import Learner, SklearnClassifier, TrainingOptions
from hepunfold.ratios.classifier import CalibratedClassifier
from hepunfold.ratios.events import EventsLike, FeatureSchema, Sample, read_weights
from hepunfold.ratios.support import MAX_OUT_OF_SUPPORT_FRACTION, validate_support
from hepunfold.response import Response
from hepunfold.statistics import compute_ess
from hepunfold.typing import FloatArray, Record


class _TwoSampleRatio(Learner):
    """The base of `Ratio` and `Reweighter`, whose `fit` methods order the samples differently."""

    _FITTED_ATTRIBUTES = "features", "effective_fraction", "_model", "_log_mean_ratio"

    def __init__(
        self,
        classifier: SklearnClassifier | None = None,
        *,
        uncovered: float = MAX_OUT_OF_SUPPORT_FRACTION,
        **options: Unpack[TrainingOptions],
    ) -> None:
        super().__init__(classifier, **options)
        if not isinstance(uncovered, int | float) or not 0 <= uncovered <= 1:
            raise InputError(f"uncovered must be a fraction from 0 to 1, not {uncovered!r}.")
        self.uncovered = uncovered

    def _fit_samples(
        self,
        numerator: Sample,
        denominator: Sample,
        features: FeatureSchema,
        names: tuple[str, str],
    ) -> Self:
        """Learn the ratio. `names` identify the numerator and the denominator in messages."""

        def check_support(scores: tuple[FloatArray, FloatArray] | None = None) -> None:
            validate_support(
                numerator,
                denominator.events,
                features,
                names=names,
                max_fraction=self.uncovered,
                scores=scores,
            )

        check_support()  # fails early, before the training
        model, logits = CalibratedClassifier.fit_samples([denominator, numerator], self)
        denominator_size = len(denominator.events)
        # A scikit-learn classifier may overfit, so its logits of training events are not used.
        if self.classifier is None:
            log_odds = (logits[..., 1] - logits[..., 0]).mean(0)
            check_support((log_odds[denominator_size:], log_odds[:denominator_size]))

        log_ratios = model.compute_log_ratios(logits[:, :denominator_size]).mean(0, dtype=float)
        new_weights = denominator.weights * np.exp(log_ratios)
        self.features = features
        self.effective_fraction = compute_ess(new_weights) / compute_ess(denominator.weights)
        self._model = model
        self._log_mean_ratio = float(np.log(new_weights.sum() / denominator.weights.sum()))
        return self

    def _predict_member_log_ratios(self, x: EventsLike) -> FloatArray:
        events = self.features.read_events(x, "x")
        return self._model.predict_log_ratios(events).astype(float)

    def log_ratio(self, x: EventsLike) -> FloatArray:
        """Return the logarithm of the ratio of the normalized densities, for each event of `x`."""
        return self._predict_member_log_ratios(x).mean(0)

    def log_ratio_error(self, x: EventsLike) -> FloatArray:
        """Return the standard deviation of `log_ratio` among the members of the ensemble."""
        return self._predict_member_log_ratios(x).std(0, ddof=1)

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        return {
            "options": self._options_to_record() | {"uncovered": self.uncovered},
            "features": self.features.to_record(),
            "model": self._model.to_record(),
            "effective_fraction": self.effective_fraction,
            "log_mean": self._log_mean_ratio,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        options = record["options"]
        ratio = cls(uncovered=options["uncovered"], **cls._options_from_record(options))
        ratio.features = FeatureSchema.from_record(record["features"])
        ratio.effective_fraction = record["effective_fraction"]
        ratio._model = CalibratedClassifier.from_record(record["model"])
        ratio._log_mean_ratio = record["log_mean"]
        return ratio


class Ratio(_TwoSampleRatio):
    """The ratio of two densities, from a classifier s: ``r = s / (1 - s)`` (arXiv:1506.02169).

    Events are arrays of shape (events, features) or (events,), data frames or awkward records.

    Parameters
    ----------
    classifier, calibration, steps, seed
        See `Learner`.
    uncovered
        The fraction of the numerator's weight that may lie where the denominator has no events.

    Attributes
    ----------
    effective_fraction
        The denominator's effective sample size after weighting by r, relative to that before.
    """

    @report_progress("Training")
    def fit(
        self,
        numerator: EventsLike,
        denominator: EventsLike,
        numerator_weight: ArrayLike | None = None,
        denominator_weight: ArrayLike | None = None,
    ) -> Self:
        """Train on two samples. Weights may be negative, and each sample is normalized."""
        features = FeatureSchema.from_events(numerator, "numerator")
        return self._fit_samples(
            features.read_sample(numerator, numerator_weight, "numerator"),
            features.read_sample(denominator, denominator_weight, "denominator"),
            features,
            names=("the numerator", "the denominator"),
        )


class Reweighter(_TwoSampleRatio):
    """Event weights that transform one distribution into another: the `Ratio` target / original.

    It has the parameters and attributes of `Ratio`, and the methods of hep_ml's reweighters.
    """

    @report_progress("Training")
    def fit(
        self,
        original: EventsLike,
        target: EventsLike,
        original_weight: ArrayLike | None = None,
        target_weight: ArrayLike | None = None,
    ) -> Self:
        """Train on two samples. Weights may be negative, and each sample is normalized."""
        features = FeatureSchema.from_events(original, "original")
        return self._fit_samples(
            features.read_sample(target, target_weight, "target"),
            features.read_sample(original, original_weight, "original"),
            features,
            names=("the target", "the original"),
        )

    def predict_weights(
        self, x: EventsLike, original_weight: ArrayLike | None = None
    ) -> FloatArray:
        """Return ``original_weight * r(x)`` for each event of `x`.

        The ratio is normalized so that the total weight of the training sample is unchanged.
        """
        ratios = np.exp(self.log_ratio(x) - self._log_mean_ratio)
        return ratios * read_weights(original_weight, len(ratios), "x")

    def response(
        self,
        like: Response,
        x: EventsLike,
        measured: AxisColumns,
        truth: AxisColumns,
        weight: ArrayLike | None = None,
    ) -> Response:
        """Fill a response in the binning of `like` with reweighted simulation.

        Pass it to ``hu.Systematic(name, response=...)`` or ``studies.non_closure(reweighted=...)``.

        Parameters
        ----------
        x
            The features that the weights depend on, which need not be binned. An event with NaN
            in any of them, such as a miss or a fake, keeps its weight.
        measured, truth, weight
            As in `Response.fill`.
        """
        events = self.features.read_events(x, "x", allow_nan=True)
        weights = read_weights(weight, len(events), "x").copy()
        is_complete = ~np.isnan(events).any(1)
        weights[is_complete] = self.predict_weights(events[is_complete], weights[is_complete])
        response = Response.empty(like.measured_binning, like.truth_binning)
        return response.fill(measured, truth, weights)
