"""Convert the variations of a problem's systematics to factors on the signal and backgrounds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hepunfold.likelihood.interpolation import EffectBuilder, NuisanceEffect
from hepunfold.linalg import safe_divide
from hepunfold.problem import Dataset, Problem
from hepunfold.problem.free_rates import FreeRate
from hepunfold.problem.varied_signal import VariedSignal
from hepunfold.progress import track_progress
from hepunfold.typing import Array, BoolArray, IndexArray

# The factor of a variation that empties a bin, or makes it negative. A smaller one on the signal
# would give t an extremely long upper tail.
MIN_FACTOR = 0.1
# The opposite of a single variation of the signal is its reciprocal, but at most the linear
# opposite of an emptied bin.
MAX_RECIPROCAL_FACTOR = 2
# A larger ratio of a background to its nominal value comes from a nearly empty bin. It would be
# extrapolated to absurd counts, so the change is added instead.
MAX_BACKGROUND_FACTOR = 10


class BackgroundEffects(NamedTuple):
    """The fields of a `BackgroundTerm` that follow from its variations."""

    bins: slice
    nominal: Array
    log_effect: NuisanceEffect
    additive_effect: NuisanceEffect


class SystematicEffects(NamedTuple):
    """The effects of the systematics in the measured bins of the likelihood.

    Attributes
    ----------
    signal
        The effect on the logarithm of the folded signal.
    backgrounds
        By background name. The subtracted fakes have the name None.
    """

    signal: NuisanceEffect
    backgrounds: dict[str | None, BackgroundEffects]


def compute_backgrounds(problem: Problem, net_data: Array) -> dict[str | None, Array]:
    """Return the values of each background by name, and any subtracted fakes under None."""
    backgrounds: dict[str | None, Array] = {
        name: background.values for name, background in problem.backgrounds.items()
    }
    if problem.fake_model.is_subtracted:
        backgrounds[None] = problem.fake_model.compute_subtracted_fakes(net_data)
    return backgrounds


def build_systematic_effects(
    problem: Problem, data: Dataset, reference_truth: Array, bin_mask: BoolArray
) -> SystematicEffects:
    """Return the effects of the systematics, for the signal that `reference_truth` folds to.

    The systematics are the first parameters of theta. Each costs only the inputs that it varies.
    """
    net_data, bins = problem.subtract_background(data.values), np.flatnonzero(bin_mask)
    signal = VariedSignal(problem, reference_truth, net_data)
    backgrounds = compute_backgrounds(problem, net_data)
    total = sum(backgrounds.values(), signal.nominal[0])

    signal_builder = EffectBuilder(bins.size, is_logarithm=True)
    builders = {
        name: _BackgroundBuilder(backgrounds[name], bins, is_filled)
        for name, is_filled in _find_filled_bins(problem, backgrounds).items()
    }
    for index, systematic in enumerate(track_progress(problem.systematics, "Folding variations")):
        variations = systematic.variations
        # A factor on the data is equivalent to its reciprocal on the signal and backgrounds.
        varies_data = any(variation.data for variation in variations)
        data_factors = np.broadcast_to(1.0, (2, bins.size))
        if varies_data:
            shifts = np.array([problem.compute_data_shift(side, data) for side in variations])
            data_factors = np.maximum(1 + safe_divide(shifts, total), MIN_FACTOR)[:, bins]
            data_factors = np.concatenate([data_factors, 1 / data_factors])[:2]

        signals, fakes = zip(*map(signal.predict_varied, variations), strict=True)
        factors = [
            np.maximum(safe_divide(varied, signal.nominal[0], 1) * side.signal_scale, MIN_FACTOR)
            for varied, side in zip(signals, variations, strict=True)
        ]
        if len(factors) == 1:
            factors.append(np.minimum(1 / factors[0], MAX_RECIPROCAL_FACTOR))
        signal_builder.add_variations(index, *np.log(np.take(factors, bins, 1) / data_factors))

        varied_names = {None, *(name for side in variations for name in side.backgrounds)}
        for name in backgrounds.keys() if varies_data else varied_names & backgrounds.keys():
            varied_values = fakes
            if name is not None:
                nominal = backgrounds[name]
                varied_values = tuple(side.backgrounds.get(name, nominal) for side in variations)
            builders[name].add_variations(
                index, varied_values, data_factors, is_linear=isinstance(systematic, FreeRate)
            )
    return SystematicEffects(
        signal_builder.build_effect(),
        {name: builder.build_effects() for name, builder in builders.items()},
    )


def _find_filled_bins(
    problem: Problem, backgrounds: dict[str | None, Array]
) -> dict[str | None, BoolArray]:
    """Return the mask of the bins in which each background has a value, variance or variation."""
    masks = {
        name: np.ones(values.size, dtype=bool)
        if name is None
        else (values != 0) | (problem.background_variances[name] > 0)
        for name, values in backgrounds.items()
    }
    for systematic in problem.systematics:
        for variation in systematic.variations:
            for name, values in variation.backgrounds.items():
                masks[name] |= values != 0
    return masks


class _BackgroundBuilder:
    """Collects the variations of one background, within the range of its filled bins."""

    def __init__(self, nominal: Array, likelihood_bins: IndexArray, is_filled: BoolArray) -> None:
        filled = np.flatnonzero(is_filled[likelihood_bins])
        self._range = slice(int(filled[0]), int(filled[-1]) + 1) if filled.size else slice(0, 1)
        self._bins = likelihood_bins[self._range]
        self._nominal = nominal[self._bins]
        self._log_builder = EffectBuilder(self._bins.size, is_logarithm=True)
        self._additive_builder = EffectBuilder(self._bins.size, is_logarithm=False)

    def add_variations(
        self, index: int, varied_values: Sequence[Array], data_factors: Array, *, is_linear: bool
    ) -> None:
        """Add one or two variations over all measured bins.

        The opposite of a single one changes the background by the same amount in the other
        direction. `data_factors` is [up or down, bin of the likelihood].
        """
        nominal, varied = self._nominal, np.array([values[self._bins] for values in varied_values])
        factors = safe_divide(varied, nominal, 1)
        is_additive = is_linear | (nominal == 0) | (np.abs(factors) > MAX_BACKGROUND_FACTOR)
        factors = np.where(is_additive, 1, np.maximum(factors, MIN_FACTOR))
        additions = np.where(is_additive, varied - nominal, 0)
        if len(varied) == 1:
            factors = np.concatenate([factors, np.maximum(2 - factors, MIN_FACTOR)])
            additions = np.concatenate([additions, -additions])
        self._log_builder.add_variations(index, *np.log(factors / data_factors[:, self._range]))
        if additions.any():
            self._additive_builder.add_variations(index, *additions)

    def build_effects(self) -> BackgroundEffects:
        """Return the effects of all variations."""
        effects = self._log_builder.build_effect(), self._additive_builder.build_effect()
        return BackgroundEffects(self._range, self._nominal, *effects)
