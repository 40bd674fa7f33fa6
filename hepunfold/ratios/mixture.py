"""Likelihood ratios between mixtures of the same components."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.errors import InputError
from hepunfold.progress import report_progress
from hepunfold.ratios.base import Learner
from hepunfold.ratios.classifier import MAX_LOG_RATIO, CalibratedClassifier
from hepunfold.ratios.events import EventsLike, FeatureSchema, Sample
from hepunfold.ratios.fit import Fit
from hepunfold.ratios.folds import FOLD_COUNT, count_validation_events
from hepunfold.ratios.likelihood import (
    LogRatioFunction,
    ParametricRatioModel,
    draw_reference_samples,
)
from hepunfold.ratios.parameter_spaces import ByParameter, ParameterValues, SimplexSpace
from hepunfold.ratios.training_error import MixtureStatistics
from hepunfold.statistics import compute_ess
from hepunfold.typing import Array, FloatArray, Record

MAX_COMPONENT_COUNT = 50
STEP_MULTIPLIER = 1.5  # a fit of fractions needs a more precise ratio than reweighting does


class MixtureRatio(Learner):
    """Ratios of ``p(x | f) = sum_c f_c p_c(x)``, for any fractions f, from one training.

    One classifier of all components gives each ``p_c(x)`` up to a common factor, which cancels.
    This is the pairwise decomposition of arXiv:1506.02169, with mutually consistent pairs.
    See `Learner` for the parameters.
    """

    _FITTED_ATTRIBUTES = "features", "names", "_model", "_statistics"

    @report_progress("Training")
    def fit(
        self,
        components: Iterable[EventsLike] | Mapping[str, EventsLike],
        weights: Sequence[ArrayLike | None] | Mapping[str, ArrayLike | None] | None = None,
    ) -> Self:
        """Train on a list of samples, or on ``{name: sample}``, with `weights` in the same form."""
        if not isinstance(components, Mapping):
            components = {f"component {index}": events for index, events in enumerate(components)}
        names = tuple(map(str, components))
        if not 2 <= len(names) <= MAX_COMPONENT_COUNT:
            raise InputError(
                f"components must have 2 to {MAX_COMPONENT_COUNT} samples, not {len(names)}."
            )
        if weights is None:
            weights = [None] * len(names)
        elif isinstance(weights, Mapping) and set(weights) <= set(components):
            weights = [weights.get(name) for name in components]
        if isinstance(weights, Mapping) or len(weights) != len(names):
            raise InputError(f"weights must have an array or None for each component of {names}.")
        features = FeatureSchema.from_events(next(iter(components.values())), names[0])
        samples = list(map(features.read_sample, components.values(), weights, names, strict=True))

        self._model, _ = CalibratedClassifier.fit_samples(samples, self, STEP_MULTIPLIER)
        self.features = features
        self.names = names
        sizes = np.array([compute_ess(sample.weights) for sample in samples])
        if self.classifier is not None and any(
            table is not None for table in self._model.calibration_tables
        ):  # the validation events alone then determine the normalization of each component
            min_size = min(len(sample.events) for sample in samples)
            sizes *= FOLD_COUNT * count_validation_events(min_size) / min_size
        self._set_statistics(draw_reference_samples(samples, self.seed), sizes)
        return self

    def _set_statistics(self, samples: list[Sample], effective_sizes: Array) -> None:
        predict_ratios = partial(_predict_component_ratios, self._model)
        self._statistics = MixtureStatistics(samples, effective_sizes, predict_ratios)

    def log_ratio(
        self, x: EventsLike, fractions: ParameterValues, reference_fractions: ParameterValues
    ) -> FloatArray:
        """Return ``log p(x | fractions) - log p(x | reference_fractions)`` for each event.

        Both sets of fractions must sum to 1.
        """
        return self._predict_log_ratios(x, fractions, reference_fractions)[0]

    def log_ratio_error(
        self, x: EventsLike, fractions: ParameterValues, reference_fractions: ParameterValues
    ) -> FloatArray:
        """Return the standard deviation of `log_ratio` among the members of the ensemble."""
        return self._predict_log_ratios(x, fractions, reference_fractions)[1:].std(0, ddof=1)

    def mle(
        self,
        observed: EventsLike,
        weight: ArrayLike | None = None,
        *,
        fixed: ByParameter[float] | None = None,
        constraints: ByParameter[tuple[float, float]] | None = None,
    ) -> Fit:
        """Fit the fractions to the `observed` events. See `Fit` for the parameters."""
        component_count = len(self.names)
        model = ParametricRatioModel(
            features=self.features,
            space=SimplexSpace(self.names),
            build_log_ratio_functions=self._build_log_ratio_functions,
            # Halfway between the center of the simplex and each vertex.
            starting_points=(np.eye(component_count) + 1 / component_count) / 2,
            reference_sample=Sample.concatenate(self._statistics.samples),
            training_statistics=self._statistics,
            member_variance_factor=1 / FOLD_COUNT,
        )
        return Fit(model, observed, weight, fixed, constraints)

    def _predict_log_ratios(
        self, x: EventsLike, fractions: ParameterValues, reference_fractions: ParameterValues
    ) -> Array:
        """Return the log ratios of the ensemble in row 0, and those of its members below."""
        space = SimplexSpace(self.names)
        point, reference_point = space.read_point(fractions), space.read_point(reference_fractions)
        functions = self._build_log_ratio_functions(self.features.read_events(x, "x"))
        return np.array(
            [
                function.evaluate(point) - function.evaluate(reference_point)
                for function in functions
            ]
        )

    def _build_log_ratio_functions(self, events: Array) -> list[LogRatioFunction]:
        """Return the ratio to the equal mixture for the ensemble, and then for each member."""
        member_log_densities = _predict_log_densities(self._model, events)
        return [
            LogRatioFunction(_compute_component_ratios(log_densities), _compute_mixture_log_ratio)
            for log_densities in (member_log_densities.mean(0), *member_log_densities)
        ]

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        return {
            "options": self._options_to_record(),
            "features": self.features.to_record(),
            "names": list(self.names),
            "model": self._model.to_record(),
            "samples": [list(sample) for sample in self._statistics.samples],
            "sizes": self._statistics.effective_sizes,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        ratio = cls(**cls._options_from_record(record["options"]))
        ratio.features = FeatureSchema.from_record(record["features"])
        ratio.names = tuple(record["names"])
        ratio._model = CalibratedClassifier.from_record(record["model"])
        ratio._set_statistics([Sample(*sample) for sample in record["samples"]], record["sizes"])
        return ratio


def _predict_log_densities(model: CalibratedClassifier, events: Array) -> Array:
    """Return ``log p[member, event, component]``, up to a constant for each event."""
    return model.compute_log_densities(model.ensemble.predict_logits(events)).astype(float)


def _predict_component_ratios(model: CalibratedClassifier, events: Array) -> Array:
    return _compute_component_ratios(_predict_log_densities(model, events).mean(0))


def _compute_component_ratios(log_densities: Array) -> Array:
    """Return the ratios [event, component] of each component's density to the equal mixture."""
    from scipy.special import softmax

    min_log_densities = log_densities.max(1, keepdims=True) - MAX_LOG_RATIO
    component_count = log_densities.shape[1]
    return component_count * softmax(np.maximum(log_densities, min_log_densities), axis=1)


def _compute_mixture_log_ratio(component_ratios: Array, fractions: Array) -> Array:
    # A finite difference at a bound evaluates just beyond it, where the sum can be negative.
    return np.log(np.maximum(component_ratios @ fractions, np.finfo(float).tiny))
