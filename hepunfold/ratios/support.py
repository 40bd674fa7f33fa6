"""The check that the numerator of a ratio lies within the support of its denominator."""

import numpy as np

from hepunfold.errors import InputError
from hepunfold.ratios.events import FeatureSchema, Sample
from hepunfold.typing import Array

MAX_OUT_OF_SUPPORT_FRACTION = 0.01  # the default of `uncovered`
TAIL_EVENT_COUNT = 4  # the spacing of this many extreme events extrapolates the end of a tail

# Even with equal distributions, the weight of about one event lies beyond each of the two edges
# of each feature. This many further events allow for fluctuations.
FLUCTUATION_EVENT_COUNT = 10
# Events beyond the highest score also have the largest ratio, so the allowance is multiplied.
SCORE_ALLOWANCE_FACTOR = 3

# The error message names one edge if it explains this fraction of the weight out of support.
# Otherwise it gives the central 90% ranges of the few most discriminating features.
MIN_EDGE_FRACTION = 0.25
REGION_QUANTILES = 0.05, 0.95
MAX_LISTED_FEATURES = 3


def validate_support(
    numerator: Sample,
    denominator_events: Array,
    features: FeatureSchema,
    *,
    names: tuple[str, str],
    max_fraction: float = MAX_OUT_OF_SUPPORT_FRACTION,
    scores: tuple[Array, Array] | None = None,
) -> None:
    """Raise an `InputError` if too much of the numerator's weight is out of support.

    Parameters
    ----------
    names
        The names of the numerator and the denominator in the error message.
    max_fraction
        The fraction of the weight that may lie beyond the denominator's range in any feature.
    scores
        A classifier's log odds for the numerator and the denominator. If given, events beyond the
        denominator's highest score also count, which detects empty regions inside the ranges.
    """
    is_below = numerator.events < -_extrapolate_maximum(-denominator_events)
    is_above = numerator.events > _extrapolate_maximum(denominator_events)
    is_outside = (is_below | is_above).any(1)
    allowed_event_count = FLUCTUATION_EVENT_COUNT + 2 * features.count
    if scores is not None:
        numerator_scores, denominator_scores = scores
        is_outside |= numerator_scores > _extrapolate_maximum(denominator_scores)
        allowed_event_count *= SCORE_ALLOWANCE_FACTOR
    total_weight = numerator.weights.sum()
    outside_fraction = numerator.weights[is_outside].sum() / total_weight
    if outside_fraction <= max(max_fraction, allowed_event_count / len(denominator_events)):
        return

    edge_fractions = numerator.weights @ np.hstack([is_below, is_above]) / total_weight
    if edge_fractions.max() > MIN_EDGE_FRACTION * outside_fraction:
        region = _describe_edge(int(edge_fractions.argmax()), denominator_events, features)
    else:
        region = _describe_region(numerator.events[is_outside], denominator_events, features)
    numerator_name, denominator_name = names
    raise InputError(
        f"{outside_fraction:.1%} of the weight of {numerator_name} lies where {denominator_name} "
        f"has no events, mostly where {region}. The ratio cannot be learned there: remove that "
        f"region from both samples, or add events to {denominator_name}."
    )


def _extrapolate_maximum(values: Array) -> Array:
    """Return the maximum along axis 0, plus the range of the `TAIL_EVENT_COUNT` largest values."""
    tail_count = min(TAIL_EVENT_COUNT, len(values))
    tail = np.partition(values, -tail_count, axis=0)[-tail_count:]
    return 2 * tail.max(0) - tail.min(0)


def _describe_edge(edge_index: int, denominator_events: Array, features: FeatureSchema) -> str:
    """Describe one edge. The lower edges of all features are indexed before the upper ones."""
    is_upper_edge, feature_index = divmod(edge_index, features.count)
    column = denominator_events[:, feature_index]
    condition = f"above {column.max():g}" if is_upper_edge else f"below {column.min():g}"
    return f"{features.get_label(feature_index)} is {condition}"


def _describe_region(events: Array, denominator_events: Array, features: FeatureSchema) -> str:
    """Describe `events` by their ranges in the features that best separate the denominator."""
    low, high = np.quantile(events, REGION_QUANTILES, axis=0)
    overlap = np.mean((denominator_events >= low) & (denominator_events <= high), axis=0)
    return " and ".join(
        f"{features.get_label(index)} is from {low[index]:.4g} to {high[index]:.4g}"
        for index in overlap.argsort()[:MAX_LISTED_FEATURES]
    )
