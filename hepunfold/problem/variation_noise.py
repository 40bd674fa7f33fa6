"""The statistical noise of variations, and which systematics the data may therefore constrain."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hepunfold.linalg import factorize_inverse, safe_divide, split_rows
from hepunfold.matrices import compute_gram_matrix, scale_columns, scale_rows
from hepunfold.problem.dataset import Dataset
from hepunfold.problem.noise_fraction import (
    Sums,
    estimate_histogram_noise,
    estimate_response_noise,
    fold_simulations,
)
from hepunfold.problem.problem import Problem
from hepunfold.problem.template_fit import (
    compute_statistical_variances,
    estimate_reference_truth,
)
from hepunfold.problem.variation import ResolvedSystematic, Variation
from hepunfold.problem.varied_signal import VariedSignal
from hepunfold.progress import track_progress
from hepunfold.response import MigrationCounts
from hepunfold.statistics import compute_inflation_factors
from hepunfold.typing import Array

# Noise is negligible if the true variance of a fitted nuisance parameter exceeds the reported one
# by at most this fraction. Its 68% interval then covers 66%.
MAX_VARIANCE_EXCESS = 0.1
# Noise with a smaller chi-square against the data cannot reach that excess, whatever is fitted.
NEGLIGIBLE_NOISE_CHI2 = 0.08
# The nominal noise is in the even part of every (up, down) pair, and a posterior mean moves by the
# sum of those. In units of the statistical error, this sum of their noise keeps that below 0.5.
MAX_SUMMED_PAIR_NOISE = 1.0
# A pair with a larger even part moves a posterior mean, which propagating it would omit.
MAX_EVEN_FRACTION = 0.1
WOODBURY_JITTER = 1e-12  # relative; keeps the normal matrix of a degenerate response invertible

type NoiseEstimator = Callable[[MigrationCounts, MigrationCounts, tuple[int, ...]], float]
# Upper bounds on the noise fraction of a response, by increasing cost. One often suffices.
_NOISE_BOUNDS: tuple[NoiseEstimator, ...] = (
    lambda *_: 1.0,
    partial(estimate_response_noise, uses_cells=False),
)


class VariedHistogram(NamedTuple):
    """A varied background or data histogram of one channel, and its noise fraction."""

    background_name: str | None
    channel_index: int
    nominal: Sums
    varied: Sums
    noise_fraction: float


def list_varied_histograms(
    problem: Problem, variation: Variation, data: Dataset
) -> Iterator[VariedHistogram]:
    """Yield the histograms of `variation`, other than the rescaled nominal ones."""
    if not (variation.background_variances or variation.data_variances):
        return
    for index, channel in enumerate(problem.channels):
        bins = channel.bin_slice
        pairs: dict[str | None, tuple[Sums, Sums]] = {
            name: (
                Sums(
                    problem.backgrounds[name].values[bins],
                    problem.backgrounds[name].variances[bins],
                ),
                Sums(variation.backgrounds[name][bins], variances[bins]),
            )
            for name, variances in variation.background_variances.items()
            if variances[bins].any() or problem.backgrounds[name].variances[bins].any()
        }
        if index in variation.data_variances:
            pairs[None] = (
                Sums(data.values[bins], data.variances[bins]),
                Sums(variation.data[index], variation.data_variances[index]),
            )
        for name, (nominal, varied) in pairs.items():
            fraction = estimate_histogram_noise(nominal, varied, channel.binning.shape)
            yield VariedHistogram(name, index, nominal, varied, fraction)


def compute_noise_variances(
    problem: Problem,
    variation: Variation,
    data: Dataset,
    truth: Array,
    estimate_fraction: NoiseEstimator = estimate_response_noise,
) -> Array:
    """Return the variance of the varied minus the nominal expectation, in each measured bin."""
    # Smoothing hides the noise from its estimate, but leaves a part of it and adds a bias.
    if variation.unsmoothed_noise is not None:
        return variation.unsmoothed_noise
    variances = np.zeros(problem.measured_bin_count)
    for index, varied in variation.simulations.items():
        channel = problem.channels[index]
        if not (channel.simulation.has_variances or varied.has_variances):
            continue
        if fraction := estimate_fraction(channel.simulation, varied, channel.binning.shape):
            folded = fold_simulations(
                channel.simulation, varied, channel.luminosity_fraction * truth
            )
            variances[channel.bin_slice] += fraction * (folded[0].variances + folded[1].variances)
    for histogram in list_varied_histograms(problem, variation, data.mean_dataset):
        variances[problem.channels[histogram.channel_index].bin_slice] += (
            histogram.noise_fraction * (histogram.nominal.variances + histogram.varied.variances)
        )
    return variances


def select_fitted_systematics(
    problem: Problem, data: Dataset, *, has_prior: bool = False, is_regularized: bool = False
) -> Problem:
    """Return `problem` without the systematics that `data` must not constrain.

    Parameters
    ----------
    data
        One dataset, or many, for whose mean the selection is made.
    has_prior
        The fit has any prior or penalty.
    is_regularized
        A penalty or an informative prior keeps the truth bins from absorbing noise.
    """
    data = data.mean_dataset
    unfitted = [item for item in problem.systematics if item.constrain is False]
    candidates = [
        item for item in problem.systematics if item.constrain is None and _may_have_noise(item)
    ]
    if candidates:
        metric = _build_residual_metric(problem, data, is_regularized)
        unfitted += _find_noisy_systematics(problem, candidates, data, metric, has_prior)
    excluded = set(unfitted)
    systematics = tuple(item for item in problem.systematics if item not in excluded)
    if len(systematics) == len(problem.systematics):
        return problem
    return replace(problem, systematics=systematics)


class _ResidualMetric(NamedTuple):
    """The inverse covariance W of the measured bins, when each truth bin is uncertain by 100%.

    `apply_weights` multiplies by W, and `noise_weights` is its diagonal. `inverse_variances` are
    those of the bins in the likelihood at a fixed truth, and 0 in the others.
    """

    signal: VariedSignal
    apply_weights: Callable[[Array], Array]
    noise_weights: Array
    inverse_variances: Array


def _build_residual_metric(
    problem: Problem, data: Dataset, is_regularized: bool
) -> _ResidualMetric:
    truth = estimate_reference_truth(problem, data)
    variances = compute_statistical_variances(problem, data, truth)
    if data.cov is not None:  # noise competes with each bin's variance given the other bins
        inflation_factors = np.maximum(compute_inflation_factors(data.cov), 1)
        variances = variances - np.diag(data.cov) * (1 - 1 / inflation_factors)
    inverse_errors = problem.likelihood_bin_mask * safe_divide(1, np.sqrt(variances.clip(0)))
    row_factors = safe_divide(inverse_errors, problem.acceptance)
    design = scale_rows(scale_columns(problem.matrix, truth), row_factors)

    # By the Woodbury identity, W = 1 - design F' F design' in units of the errors.
    normal_matrix = compute_gram_matrix(design)
    normal_matrix += np.diag(1 + WOODBURY_JITTER * np.diag(normal_matrix))
    factor = factorize_inverse(normal_matrix)

    def apply_weights(residuals: Array) -> Array:
        pulls = inverse_errors * residuals
        return inverse_errors * (pulls - design @ (factor @ (pulls @ design) @ factor))

    leverages = np.zeros(inverse_errors.size)
    if not is_regularized:
        for rows in split_rows(*design.shape):
            projections = design[rows] @ factor.T
            leverages[rows] = np.vecdot(projections, projections)
    return _ResidualMetric(
        VariedSignal(problem, truth),
        apply_weights,
        inverse_errors**2 * (1 - leverages),
        inverse_errors**2,
    )


def _may_have_noise(systematic: ResolvedSystematic) -> bool:
    return any(
        variation.simulations or variation.background_variances or variation.data_variances
        for variation in systematic.variations
    )


def _find_noisy_systematics(
    problem: Problem,
    candidates: list[ResolvedSystematic],
    data: Dataset,
    metric: _ResidualMetric,
    has_prior: bool,
) -> list[ResolvedSystematic]:
    """Return the `candidates` whose noise would constrain them, or would move a posterior mean."""
    noisy_systematics, noise_by_pair = [], {}
    for systematic in track_progress(candidates, "Testing variations for noise"):
        if _is_constrained_by_interpolation(systematic, metric):
            noisy_systematics.append(systematic)
            continue
        is_pair = has_prior and len(systematic.variations) == 2
        for variation in systematic.variations:
            compute_noise = partial(
                compute_noise_variances, problem, variation, data, metric.signal.truth
            )
            estimators = () if is_pair or not variation.simulations else _NOISE_BOUNDS
            bounds = map(compute_noise, estimators)
            if any(bound @ metric.noise_weights < NEGLIGIBLE_NOISE_CHI2 for bound in bounds):
                continue
            variances = compute_noise()
            excess = _compute_variance_excess(variation, data, metric, variances)
            if excess > MAX_VARIANCE_EXCESS:
                noisy_systematics.append(systematic)
                break
        else:
            if is_pair:
                bin_count = np.count_nonzero(metric.inverse_variances)
                noise_by_pair[systematic] = np.sqrt(
                    variances @ metric.inverse_variances / bin_count
                )

    pairs = sorted(noise_by_pair, key=noise_by_pair.__getitem__)
    summed_noise = np.cumsum([noise_by_pair[pair] for pair in pairs])
    return noisy_systematics + pairs[np.searchsorted(summed_noise, MAX_SUMMED_PAIR_NOISE) :]


def _is_constrained_by_interpolation(
    systematic: ResolvedSystematic, metric: _ResidualMetric
) -> bool:
    """Return True if the data would constrain `systematic` through an artifact of the model.

    The truth bins can absorb a change of their efficiencies, r - 1 in each measured bin, but not
    the model's slope ln r. The chi-square F that a fit leaves of the difference is false
    information. It moves the fraction F of the systematic's variance to the source "data", whose
    own variance in these units is 1 over the chi-square of the change at a fixed truth.
    """
    if np.count_nonzero(metric.inverse_variances) <= np.count_nonzero(metric.signal.truth):
        return False
    nominal = metric.signal.nominal[0]
    varied = np.array([metric.signal.predict_varied(side)[0] for side in systematic.variations])
    ratios = safe_divide(varied, nominal, 1)
    ratios = np.where(ratios > 0, ratios, 1)
    ratios /= safe_divide(ratios @ nominal, nominal.sum(), 1)[:, None]  # a normalization is exact
    side_weights = np.array([1] if len(ratios) == 1 else [0.5, -0.5])
    shift = nominal * (side_weights @ (ratios - 1))
    artifact = nominal * (side_weights @ np.log(ratios)) - shift
    shift_chi2, artifact_chi2 = np.square([shift, artifact]) @ metric.inverse_variances
    if artifact_chi2 * shift_chi2 < MAX_VARIANCE_EXCESS:
        return False
    even_chi2 = (nominal * (ratios.mean(0) - 1)) ** 2 @ metric.inverse_variances
    if len(ratios) == 2 and even_chi2 > MAX_EVEN_FRACTION**2 * shift_chi2:
        return False
    false_information, *side_information = (
        safe_divide(metric.apply_weights(item) ** 2, metric.inverse_variances).sum()
        for item in (artifact, *(nominal * (ratios - 1)))
    )
    return bool(false_information > max(*side_information, MAX_VARIANCE_EXCESS / shift_chi2))


def _compute_variance_excess(
    variation: Variation,
    data: Dataset,
    metric: _ResidualMetric,
    noise_variances: Array,
) -> float:
    """Return the true over the reported variance of a parameter fitted to `variation`, minus 1.

    Let the variation's effect be s + e, with noise e of the variances N. The fit has the real
    information I = s' W s and the false information F = trace(W N). It reports the variance
    1 / (1 + I + F), and the excess is ``(F (1 + F) + s' W N W s) / (1 + I + F)``.
    """
    false_information = float(noise_variances @ metric.noise_weights)
    if false_information < NEGLIGIBLE_NOISE_CHI2:
        return 0.0
    shift = metric.signal.compute_residual_shift(variation, data)
    weighted_shift = metric.apply_weights(shift)
    information = max(float(shift @ weighted_shift), false_information)
    excess = false_information * (1 + false_information) + noise_variances @ weighted_shift**2
    return float(excess / (1 + information))
