"""Checks of a learned ratio that do not need the exact one. `hepunfold.plot.ratios` plots them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.errors import InputError, check_count
from hepunfold.linalg import safe_divide
from hepunfold.ratios.base import SklearnClassifier
from hepunfold.ratios.calibration import sum_in_quantile_bins
from hepunfold.ratios.events import EventsLike, FeatureSchema, Sample
from hepunfold.ratios.fit import Fit
from hepunfold.ratios.ratio import Ratio
from hepunfold.result import Chi2
from hepunfold.statistics import compute_ess
from hepunfold.typing import Array, BoolArray, FloatArray

MAX_CALIBRATION_BINS = 1000
ROC_POINT_COUNT = 500  # makes the discretization error of the area negligible


@dataclass(frozen=True)
class CalibrationCurve:
    """A reliability diagram, in bins of the score ``r / (1 + r)``.

    Attributes
    ----------
    chi2, p_value
        The agreement of `observed` with `predicted`.
    predicted
        The mean score in each bin.
    observed, errors
        The numerator's fraction of the weight in each bin, and its standard deviation.
    """

    chi2: Chi2
    p_value: float
    predicted: FloatArray = field(repr=False)
    observed: FloatArray = field(repr=False)
    errors: FloatArray = field(repr=False)


def calibration_curve(
    numerator: ArrayLike,
    denominator: ArrayLike,
    numerator_weight: ArrayLike | None = None,
    denominator_weight: ArrayLike | None = None,
    bins: int = 20,
) -> CalibrationCurve:
    """Compare a model's log ratios with those observed in test events.

    Parameters
    ----------
    numerator, denominator
        The model's `log_ratio` of events from each distribution that it was not trained on.
    numerator_weight, denominator_weight
        The weights of those events.
    bins
        The number of bins, which have equal numbers of events.
    """
    from scipy.special import expit

    check_count("bins", bins, 2, MAX_CALIBRATION_BINS)
    schema = FeatureSchema(count=1)
    log_ratios, weights, is_numerator = _pool_log_ratios(
        schema.read_sample(denominator, denominator_weight, "denominator"),
        schema.read_sample(numerator, numerator_weight, "numerator"),
    )
    scores = expit(log_ratios)
    squared_residuals = (weights * (is_numerator - scores)) ** 2
    columns = [weights, weights * scores, weights * is_numerator, squared_residuals]
    _, sums = sum_in_quantile_bins(log_ratios, np.column_stack(columns), bins)
    totals, predicted, observed, variances = sums[sums[:, 0] > 0].T
    # A bin in which one class is empty is still uncertain by the weight of one event.
    variances = variances + np.mean(weights**2)
    chi2 = Chi2(np.sum((observed - predicted) ** 2 / variances), max(len(totals) - 1, 1))
    return CalibrationCurve(
        chi2, chi2.p_value, predicted / totals, observed / totals, np.sqrt(variances) / totals
    )


@dataclass(frozen=True)
class Roc:
    """A receiver operating characteristic (ROC) curve.

    Attributes
    ----------
    auc, error
        The area under the curve, which is ``0.5 +- error`` if the two distributions are equal.
    original, target
        The fraction of each sample's weight above each threshold of the score.
    """

    auc: float
    error: float
    original: FloatArray = field(repr=False)
    target: FloatArray = field(repr=False)


def adversary_roc(
    original: EventsLike,
    target: EventsLike,
    original_weight: ArrayLike | None = None,
    target_weight: ArrayLike | None = None,
    *,
    classifier: SklearnClassifier | None = None,
    seed: int = 0,
) -> Roc:
    """Run a classifier two-sample test: train on half of the events, and test on the others.

    Parameters
    ----------
    original, target
        Events that the reweighter was not trained on.
    original_weight, target_weight
        Their weights. Pass the result of `Reweighter.predict_weights` as `original_weight`.
    classifier, seed
        See `Learner`.
    """
    features, rng = FeatureSchema.from_events(original, "original"), np.random.default_rng(seed)
    original_sample = features.read_sample(original, original_weight, "original")
    target_sample = features.read_sample(target, target_weight, "target")
    original_training, original_test = _split_in_half(original_sample, rng)
    target_training, target_test = _split_in_half(target_sample, rng)
    adversary = Ratio(classifier, calibration=None, uncovered=1, seed=seed).fit(
        target_training.events,
        original_training.events,
        target_training.weights,
        original_training.weights,
    )
    log_ratios, weights, is_target = _pool_log_ratios(
        Sample(adversary.log_ratio(original_test.events), original_test.weights),
        Sample(adversary.log_ratio(target_test.events), target_test.weights),
    )
    class_weights = np.column_stack([weights * ~is_target, weights * is_target])
    _, sums = sum_in_quantile_bins(-log_ratios, class_weights, ROC_POINT_COUNT)
    false_positive_rate, true_positive_rate = np.pad(sums.cumsum(0), [(1, 0), (0, 0)]).T
    auc = np.trapezoid(true_positive_rate, false_positive_rate)
    # The variance of the Mann-Whitney statistic for equal distributions.
    variance = (1 / compute_ess(original_test.weights) + 1 / compute_ess(target_test.weights)) / 12
    return Roc(float(auc), float(np.sqrt(variance)), false_positive_rate, true_positive_rate)


@dataclass(frozen=True)
class ReferenceScans:
    """The profile scans of one parameter, by the label of each fit.

    Attributes
    ----------
    parameter
        The name of the parameter.
    largest_shift
        The range of the best-fit values, in units of their mean error.
    best
        The best-fit values.
    values, deviances
        The scanned values, and each fit's deviance at them.
    """

    parameter: str
    largest_shift: float
    best: dict[str, float]
    values: FloatArray = field(repr=False)
    deviances: dict[str, FloatArray] = field(repr=False)


def reference_independence(fits: Mapping[str, Fit], parameter: int | str = 0) -> ReferenceScans:
    """Compare fits to the same events by models that were trained with different references.

    The reference adds only a constant to an exact log likelihood, so any difference between the
    scans is an error of the estimators.
    """
    if not isinstance(fits, Mapping) or len({fit.names for fit in fits.values()}) != 1:
        raise InputError("fits must be {label: fit}, with the same parameter names in every fit.")
    first_fit = next(iter(fits.values()))
    index = first_fit.index(parameter)
    grid, _ = first_fit.scan(index)
    best_values = {label: float(fit.values[index]) for label, fit in fits.items()}
    mean_error = np.mean([fit.errors[index] for fit in fits.values()])
    largest_shift = float(safe_divide(np.ptp([*best_values.values()]), mean_error))
    deviances = {label: fit.scan(index, grid)[1] for label, fit in fits.items()}
    return ReferenceScans(first_fit.names[index], largest_shift, best_values, grid, deviances)


def _split_in_half(sample: Sample, rng: np.random.Generator) -> list[Sample]:
    halves = np.array_split(rng.permutation(len(sample.events)), 2)
    return [Sample(sample.events[rows], sample.weights[rows]) for rows in halves]


def _pool_log_ratios(denominator: Sample, numerator: Sample) -> tuple[Array, Array, BoolArray]:
    """Concatenate two samples of log ratios, with the weights of each normalized to 1.

    Returns the log ratios, the weights, and the mask of the numerator's events.
    """
    log_ratios = np.append(denominator.events, numerator.events)
    weights = np.concatenate([w / w.sum() for w in (denominator.weights, numerator.weights)])
    return log_ratios, weights, np.arange(len(weights)) >= len(denominator.weights)
