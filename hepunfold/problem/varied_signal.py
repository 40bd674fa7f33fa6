"""The folded signal of many variations, each at the cost of the channels that it changes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.problem.dataset import Dataset
from hepunfold.problem.problem import Problem
from hepunfold.problem.variation import Variation
from hepunfold.typing import Array


@dataclass(frozen=True, eq=False)
class VariedSignal:
    """Folds `truth` with the responses of `problem`, as `Problem.fold` does.

    A prediction is [signal or subtracted fakes, measured bin]. The signal includes all other fakes.

    Attributes
    ----------
    net_data
        The data in which the fake model expects the fakes. Without them, the fakes are the
        simulated fraction of each bin.
    """

    problem: Problem
    truth: Array
    net_data: Array | None = None

    @cached_property
    def nominal(self) -> Array:
        """The prediction of the nominal responses."""
        prediction = np.zeros((2, self.problem.measured_bin_count))
        self._predict_channels(Variation(), range(len(self.problem.channels)), prediction)
        return prediction

    def predict_varied(self, variation: Variation) -> Array:
        """Return the prediction of the responses of `variation`."""
        if not variation.simulations:
            return self.nominal
        indices = range(len(self.problem.channels)) if self._has_coupled_channels else None
        prediction = self.nominal.copy()
        self._predict_channels(variation, indices or sorted(variation.simulations), prediction)
        return prediction

    def compute_residual_shift(self, variation: Variation, data: Dataset) -> Array:
        """Return the change of the data minus their expectation that `variation` causes."""
        change = self.predict_varied(variation)[0] * variation.signal_scale - self.nominal[0]
        for name, values in variation.backgrounds.items():
            change += values - self.problem.backgrounds[name].values
        return self.problem.compute_data_shift(variation, data) - change

    def _predict_channels(
        self, variation: Variation, indices: Sequence[int], prediction: Array
    ) -> None:
        """Overwrite the bins of the channels `indices` in `prediction`."""
        problem, shape = self.problem, self.problem.shape
        channels = tuple(
            # A shallow copy, so that the variation does not retain cached sums.
            replace(problem.channels[index], simulation=replace(variation.simulations[index]))
            if index in variation.simulations
            else problem.channels[index]
            for index in indices
        )
        bins: slice | Array = channels[0].bin_slice
        if len(channels) > 1:
            bins = np.r_[tuple(channel.bin_slice for channel in channels)]
        subset = Problem(problem.truth_binning, channels, fake_model_name=problem.fake_model_name)
        folded = subset.fold_matched(self.truth)
        if shape:
            folded += subset.fold_matched(shape.reference_truth) * self._relative_changes[bins]
        if self.net_data is None:
            prediction[0, bins] = safe_divide(folded, subset.acceptance)
        elif subset.fake_model.is_subtracted:
            prediction[:, bins] = folded, subset.fake_model.compute_subtracted_fakes(self.net_data)
        else:
            prediction[0, bins] = subset.fake_model.add_fakes(folded, self.net_data)

    @cached_property
    def _has_coupled_channels(self) -> bool:
        """True if a control region has fakes, which the signal of the other channels scales."""
        return any(
            not channel.has_signal and channel.simulation.fakes.any()
            for channel in self.problem.channels
        )

    @cached_property
    def _relative_changes(self) -> Array:
        """The shape correction of each measured bin, relative to the reference signal."""
        assert self.problem.shape
        return self.problem.shape.relative_matrix @ self.truth
