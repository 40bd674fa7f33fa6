"""Apply the correction for the simulated shape inside truth bins to a problem."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.problem import Dataset, Problem
from hepunfold.problem.shape_correction import ShapeCorrection
from hepunfold.problem.template_fit import estimate_reference_truth
from hepunfold.shape.inference import CorrectionMode, infer_correction
from hepunfold.shape.model import ShapeModel, build_shape_model, find_axes_without_interior
from hepunfold.typing import Array, Record

# The correction depends only weakly on the data, so folding converges in a few iterations.
MAX_FOLD_ITERATIONS, FOLD_RTOL = 20, 1e-9
# A dataset of a batch needs its own correction if its chi-square against the mean shape exceeds
# the number of bins by this many standard deviations.
MAX_BATCH_SIGMAS = 6
MAX_SEPARATE_DATASETS = 20  # so few are corrected one by one, which takes a fraction of a second


@dataclass(frozen=True, eq=False)
class ShapeCorrector:
    """Correct the response of `problem` for each dataset. The model is built on first use.

    A correction that `problem` already has is kept.
    """

    problem: Problem
    mode: CorrectionMode = CorrectionMode.EFFECTIVE

    @cached_property
    def _model_and_reasons(self) -> tuple[ShapeModel | None, Mapping[int, str]]:
        return (None, {}) if self.problem.shape else build_shape_model(self.problem)

    @property
    def has_bin_edges(self) -> bool:
        """A necessary condition for `is_applicable`, which does not build the model."""
        return not all(find_axes_without_interior(self.problem).values())

    @property
    def is_applicable(self) -> bool:
        """True if the entries can be located along any truth axis."""
        return self._model_and_reasons[0] is not None

    def infer(self, data: Dataset, mode: CorrectionMode) -> ShapeCorrection | None:
        """Return the correction for the mean of `data`, or None if none is applicable."""
        if (model := self._model_and_reasons[0]) is None:
            return None
        data = data.mean_dataset
        return infer_correction(model, data, estimate_reference_truth(self.problem, data), mode)

    def compute_signal_shifts(self, data: Dataset) -> Array:
        """Return the uncertainty of the expected counts, as [component, measured bin].

        It includes the correction unless `problem` has one.
        """
        problem = self.problem
        if (shape := problem.shape or self.infer(data, CorrectionMode.NONE)) is None:
            return np.zeros((0, problem.measured_bin_count))
        signal = problem.fold_matched(shape.reference_truth)
        return shape.relative_shifts * safe_divide(signal, problem.fake_model.acceptance)

    def correct(self, data: Dataset) -> Problem:
        """Return the problem with the effective response for the mean of `data`."""
        shape = self.infer(data, self.mode)
        return replace(self.problem, shape=shape) if shape else self.problem

    def correct_for_truth(self, truth: Array, event_weights: Array | float = 1.0) -> Problem:
        """Return the problem that `correct` gives for its own expected data of `truth`."""
        problem, previous_signal = self.problem, np.zeros(1)
        for _ in range(MAX_FOLD_ITERATIONS if self.is_applicable else 0):
            signal = problem.compute_expected_signal(truth)
            if np.allclose(signal, previous_signal, rtol=FOLD_RTOL, atol=0):
                break
            values, previous_signal = signal + problem.background.values, signal
            problem = self.correct(Dataset(values, np.abs(values) * event_weights))
        return problem

    def can_share_correction(self, data: Dataset) -> bool:
        """Return True if the correction for the mean of `data` is used for all its datasets."""
        if len(data.values) == 1 or not self.is_applicable:
            return True
        if len(data.values) <= MAX_SEPARATE_DATASETS:
            return False
        mean = data.mean_dataset
        signals, mean_signal = map(self.problem.subtract_background, (data.values, mean.values))
        scales = safe_divide(signals.sum(1, keepdims=True), mean_signal.sum())
        # The larger of both variances keeps the tail short at low counts.
        variances = np.maximum(data.variances, mean.variances * np.maximum(scales, 1))
        chi2 = safe_divide((signals - scales * mean_signal) ** 2, variances).sum(1).max()
        return bool(np.sqrt(2 * chi2) < np.sqrt(2 * mean_signal.size) + MAX_BATCH_SIGMAS)

    def describe(self, corrected_problem: Problem) -> Record:
        """Return the diagnostics that say what was corrected, and how far each bin moved."""
        model, reasons = self._model_and_reasons
        if self.problem.shape:
            return {}
        if model is None:
            return {
                "shape_correction": f"not applied: {'; '.join(dict.fromkeys(reasons.values()))}"
            }
        if corrected_problem.shape is None:
            return {
                "shape_correction": "not applied: no smooth ratio of the data to the simulation"
            }
        axes = self.problem.truth_binning.axes
        text = "from a resolution model" if model.is_estimated else "from sub-bins"
        for index, reason in reasons.items():
            text += f", but not along {axes[index].name or f'axis {index}'}: {reason}"
        return {
            "shape_correction": text,
            "shape_shifts": corrected_problem.shape.bin_shifts.tolist(),
        }
