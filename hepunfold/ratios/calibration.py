"""Score calibration: a map from a classifier's log odds to those observed in validation events.

A calibration table has two rows, scores and calibrated log odds, and is interpolated linearly.
The methods are histogram binning, isotonic regression (Zadrozny and Elkan, KDD 2002), and a
generalization of Platt scaling. Each takes ``scores[event]`` and ``weights[event, class]``, where
class 1 is the numerator.
"""

from collections.abc import Callable

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.neural.classifier_network import compute_binary_cross_entropy
from hepunfold.ratios.events import sum_by_bin
from hepunfold.statistics import compute_ess
from hepunfold.typing import Array

# "auto" calibrates only if the loss falls by this many standard errors, since calibrating an
# accurate classifier adds noise.
MIN_IMPROVEMENT_SIGMAS = 2.5
PSEUDOCOUNT = 0.5  # keeps the log odds finite in a bin that lacks one class
MIN_ISOTONIC_WEIGHT = 1e-9  # isotonic regression requires positive weights

# These two methods bin the scores only for speed, much finer than the structure that they fit.
ISOTONIC_BIN_COUNT = 2000
SMOOTH_BIN_COUNT = 300
SMOOTH_GRID_SIZE = 100  # extra table nodes for the tails, where the quantile bins are wide

SIGMOID_CENTERS = np.arange(-2, 3)  # in standard deviations of the score
# With few events, the larger penalty removes the sigmoid terms and leaves Platt scaling.
LINEAR_RIDGE, SIGMOID_RIDGE = 0.01, 4.0


def fit_calibration(method: str | None, scores: Array, weights: Array) -> Array | None:
    """Return the calibration table of `method`, or None for the identity."""
    if method is None or (method == "auto" and not _is_calibration_significant(scores, weights)):
        return None
    return CALIBRATION_METHODS[method](scores, weights)


def apply_calibration(table: Array | None, scores: Array) -> Array:
    """Return the calibrated scores. They are constant beyond the ends of `table`, hence finite."""
    return scores if table is None else np.interp(scores, *table)


def sum_in_quantile_bins(scores: Array, weights: Array, bin_count: int) -> tuple[Array, Array]:
    """Histogram ``weights[event, column]`` in bins of `scores` with equal numbers of events.

    Returns ``mean_scores[bin]`` and ``sums[bin, column]``, without empty bins.
    """
    edges = np.unique(np.quantile(scores, np.linspace(0, 1, bin_count + 1)[1:-1]))
    columns = np.column_stack([np.ones(len(scores)), scores, weights])
    sums = sum_by_bin(np.searchsorted(edges, scores), columns, len(edges) + 1)
    sums = sums[sums[:, 0] > 0]
    event_counts, score_sums, weight_sums = sums[:, 0], sums[:, 1], sums[:, 2:]
    return score_sums / event_counts, weight_sums


def _count_effective_events(scores: Array, weights: Array, bin_count: int) -> tuple[Array, Array]:
    """Return ``mean_scores[bin]`` and non-negative effective ``counts[bin, class]``."""
    mean_scores, weight_sums = sum_in_quantile_bins(scores, weights, bin_count)
    events_per_unit_weight = compute_ess(np.abs(weights)) / np.abs(weights).sum()
    return mean_scores, np.maximum(weight_sums * events_per_unit_weight, 0)


def _compute_empirical_log_odds(counts: Array) -> Array:
    return np.log((counts[:, 1] + PSEUDOCOUNT) / (counts[:, 0] + PSEUDOCOUNT))


def _fit_histogram(scores: Array, weights: Array) -> Array:
    bin_count = round(len(scores) ** (1 / 3))  # the rate that balances bias and variance
    mean_scores, counts = _count_effective_events(scores, weights, bin_count)
    return np.array([mean_scores, _compute_empirical_log_odds(counts)])


def _fit_isotonic(scores: Array, weights: Array) -> Array:
    from scipy.optimize import isotonic_regression

    mean_scores, counts = _count_effective_events(scores, weights, ISOTONIC_BIN_COUNT)
    totals = counts.sum(1) + MIN_ISOTONIC_WEIGHT
    block_starts = isotonic_regression(counts[:, 1] / totals, weights=totals).blocks[:-1]
    block_totals = np.add.reduceat(totals, block_starts)
    block_scores = np.add.reduceat(mean_scores * totals, block_starts) / block_totals
    block_log_odds = _compute_empirical_log_odds(np.add.reduceat(counts, block_starts))
    return np.array([block_scores, np.maximum.accumulate(block_log_odds)])


def _fit_smooth(scores: Array, weights: Array) -> Array:
    """Fit log odds that are linear in the score, plus one sigmoid at each `SIGMOID_CENTERS`."""
    mean_scores, counts = _count_effective_events(scores, weights, SMOOTH_BIN_COUNT)
    center, scale = mean_scores.mean(), mean_scores.std()

    def build_design_matrix(points: Array) -> Array:
        z = safe_divide(points - center, scale)[:, None]
        return np.column_stack([np.ones(len(z)), z, np.tanh(z - SIGMOID_CENTERS)])

    ridge = np.repeat([LINEAR_RIDGE, SIGMOID_RIDGE], [2, len(SIGMOID_CENTERS)])
    coefficients = _fit_logistic_regression(build_design_matrix(mean_scores), counts, ridge)
    grid = np.union1d(mean_scores, np.linspace(scores.min(), scores.max(), SMOOTH_GRID_SIZE))
    max_log_odds = np.log(len(scores))  # n events cannot resolve odds above n
    log_odds = (build_design_matrix(grid) @ coefficients).clip(-max_log_odds, max_log_odds)
    return np.array([grid, np.maximum.accumulate(log_odds)])


def _fit_logistic_regression(design: Array, counts: Array, ridge: Array) -> Array:
    """Return the coefficients that maximize the ridge-penalized binomial likelihood."""
    from scipy.optimize import root
    from scipy.special import expit

    totals = counts.sum(1)

    def compute_gradient_and_hessian(coefficients: Array) -> tuple[Array, Array]:
        p = expit(design @ coefficients)
        gradient = (totals * p - counts[:, 1]) @ design + ridge * coefficients
        hessian = design.T * (totals * p * (1 - p)) @ design + np.diag(ridge)
        return gradient, hessian

    return root(compute_gradient_and_hessian, np.zeros(len(ridge)), jac=True, method="lm").x


def _is_calibration_significant(scores: Array, weights: Array) -> bool:
    """Return True if the smooth calibration lowers the loss in two-fold cross-validation."""

    def compute_loss_improvements(training: slice, validation: slice) -> Array:
        table = _fit_smooth(scores[training], weights[training])
        raw_loss, calibrated_loss = (
            compute_binary_cross_entropy(log_odds, weights[validation])
            for log_odds in (scores[validation], apply_calibration(table, scores[validation]))
        )
        return raw_loss - calibrated_loss

    even, odd = slice(0, None, 2), slice(1, None, 2)
    improvements = np.append(
        compute_loss_improvements(odd, even), compute_loss_improvements(even, odd)
    )
    standard_error = improvements.std() / np.sqrt(len(improvements))
    return bool(improvements.mean() > MIN_IMPROVEMENT_SIGMAS * standard_error)


CALIBRATION_METHODS: dict[str, Callable[[Array, Array], Array]] = {
    "auto": _fit_smooth,
    "smooth": _fit_smooth,
    "histogram": _fit_histogram,
    "isotonic": _fit_isotonic,
}
