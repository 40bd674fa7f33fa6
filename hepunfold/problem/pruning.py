"""Remove the systematics whose effect is small compared with the statistical error."""

from dataclasses import replace

import numpy as np

from hepunfold.families import REPLICAS
from hepunfold.linalg import safe_divide
from hepunfold.matrices import clip_negative
from hepunfold.problem.dataset import Dataset
from hepunfold.problem.free_rates import scale_to_fitted_rates
from hepunfold.problem.problem import Problem
from hepunfold.problem.template_fit import estimate_reference_truth
from hepunfold.problem.variation import Variation
from hepunfold.problem.varied_signal import VariedSignal
from hepunfold.progress import track_progress
from hepunfold.statistics import compute_event_weights
from hepunfold.typing import Array


def prune_systematics(
    problem: Problem, data: Dataset, threshold: float, *, uses_simulated_truth: bool
) -> Problem:
    """Return `problem` without the systematics below `threshold` statistical errors in every bin.

    The test applies to each measured bin, and to the weighted mean of the measured bins of each
    truth bin, which is more precise if there are several. If the method `uses_simulated_truth` as
    a prior, it also applies to the change of that spectrum's shape.
    """
    if not (threshold and problem.systematics):
        return problem
    data = data.mean_dataset
    scaled_problem = scale_to_fitted_rates(problem, data)
    truth = estimate_reference_truth(scaled_problem, data)
    signal = VariedSignal(scaled_problem, truth)
    variances = np.maximum(data.variances, compute_event_weights(data.values, data.variances) ** 2)
    weights, matrix = problem.likelihood_bin_mask / variances, clip_negative(problem.matrix)
    # The inverse square of each truth bin's relative error, without migrations.
    precisions = truth * ((weights * signal.nominal[0]) @ matrix)
    truth_weights = safe_divide(truth, np.sqrt(precisions.clip(0)))

    def compute_significances(variation: Variation) -> Array:
        shift = signal.compute_residual_shift(variation, data)
        parts = [shift * np.sqrt(weights), truth_weights * ((weights * shift) @ matrix)]
        if uses_simulated_truth:
            parts.append(_compute_prior_change(problem, variation) * np.sqrt(precisions.clip(0)))
        return np.concatenate(parts)

    retained = []
    for systematic, scaled in zip(
        track_progress(problem.systematics, "Pruning"), scaled_problem.systematics, strict=True
    ):
        significances = np.array(list(map(compute_significances, scaled.variations)))
        if systematic.combine == REPLICAS:
            significances = significances.std(0, ddof=1)
        if np.abs(significances).max() >= threshold:
            retained.append(systematic)
    return replace(problem, systematics=tuple(retained))


def _compute_prior_change(problem: Problem, variation: Variation) -> Array:
    """Return the relative change of the normalized simulated truth spectrum."""
    nominal = problem.simulated_truth
    if not variation.simulations:
        return np.zeros(nominal.size)
    varied = problem.apply_variation(variation).simulated_truth
    return safe_divide(varied * nominal.sum(), nominal * varied.sum(), fill=1) - 1
