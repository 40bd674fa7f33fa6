"""Smooth the ratio of a noisy variation to the nominal input."""

from dataclasses import replace

import numpy as np

from hepunfold.binning import Binning
from hepunfold.errors import warn
from hepunfold.linalg import arrays_are_close, safe_divide
from hepunfold.matrices import compute_column_sums, compute_row_sums, scale_columns, scale_rows
from hepunfold.problem.bin_smoothing import smooth_values
from hepunfold.problem.channel import Channel
from hepunfold.problem.dataset import Dataset
from hepunfold.problem.noise_fraction import (
    Sums,
    estimate_histogram_noise,
    estimate_response_noise,
    fold_simulations,
    has_inherited_truth,
    read_sample_variances,
)
from hepunfold.problem.problem import Problem
from hepunfold.problem.template_fit import estimate_reference_truth
from hepunfold.problem.variation import ResolvedSystematic, Variation
from hepunfold.problem.variation_noise import compute_noise_variances
from hepunfold.problem.varied_signal import VariedSignal
from hepunfold.progress import track_progress
from hepunfold.response import MigrationCounts
from hepunfold.typing import Array

# The spectrum that is folded has at least this fraction of the simulation, scaled to its total, so
# that the ratio is defined in every measured bin.
MIN_SIMULATION_FRACTION = 1e-3
# Smoothing warns if it leaves less than this fraction of a variation that the data could resolve.
MIN_REMAINING_FRACTION, MIN_RELEVANT_CHI2 = 0.5, 1


def smooth_systematics(problem: Problem, data: Dataset, truth: Array | None = None) -> Problem:
    """Return `problem` with smoothed variations for the systematics that have ``smooth``.

    A response is compared with the nominal one by folding `truth`, by default an estimate from
    `data`. The simulated spectrum would hide the migrations if it is flatter than that.
    """
    if not any(systematic.smooth for systematic in problem.systematics):
        return problem
    data = data.mean_dataset
    truth = estimate_reference_truth(problem, data) if truth is None else truth
    simulated = problem.simulated_truth.clip(0)
    floor = MIN_SIMULATION_FRACTION * max(truth.sum(), 1) * safe_divide(simulated, simulated.sum())
    spectrum = np.where(truth > 0, truth, floor)

    def smooth_systematic(systematic: ResolvedSystematic) -> ResolvedSystematic:
        if not systematic.smooth:
            return systematic
        variations = tuple(
            _smooth_variation(problem, variation, data, spectrum)
            for variation in systematic.variations
        )
        smoothed = replace(systematic, variations=variations, smooth=False)
        _warn_if_removed(systematic, smoothed, VariedSignal(problem, spectrum), data)
        return smoothed

    systematics = map(smooth_systematic, track_progress(problem.systematics, "Smoothing"))
    return replace(problem, systematics=tuple(systematics))


def _warn_if_removed(
    original: ResolvedSystematic, smoothed: ResolvedSystematic, signal: VariedSignal, data: Dataset
) -> None:
    """Warn if little remains of a variation of the nominal events, whose noise is only bounded."""
    simulations = signal.problem.simulations
    if not any(
        arrays_are_close(simulations[index].truth, varied.truth) and not has_inherited_truth(varied)
        for variation in original.variations
        for index, varied in variation.simulations.items()
    ):
        return
    original_chi2, smoothed_chi2 = (
        sum(
            safe_divide(signal.compute_residual_shift(variation, data) ** 2, data.variances).sum()
            for variation in systematic.variations
        )
        for systematic in (original, smoothed)
    )
    fraction = np.sqrt(safe_divide(smoothed_chi2, original_chi2, 1))
    if original_chi2 > MIN_RELEVANT_CHI2 and fraction < MIN_REMAINING_FRACTION:
        warn(
            f"Smoothing leaves only {fraction:.0%} of the systematic {original.name!r}. It varies "
            "the nominal events, so a real change from bin to bin cannot be told from its noise. "
            "Use smooth=False unless you know that it is noise."
        )


def _smooth_variation(
    problem: Problem, variation: Variation, data: Dataset, truth: Array
) -> Variation:
    backgrounds = dict(variation.backgrounds)
    for name, variances in variation.background_variances.items():
        nominal, varied = problem.backgrounds[name], backgrounds[name]
        backgrounds[name] = np.concatenate(
            [
                _smooth_histogram(
                    Sums(nominal.values[channel.bin_slice], nominal.variances[channel.bin_slice]),
                    Sums(varied[channel.bin_slice], variances[channel.bin_slice]),
                    channel.binning,
                )
                for channel in problem.channels
            ]
        )
    varied_data = {}
    for index, values in variation.data.items():
        bins, binning = problem.channels[index].bin_slice, problem.channels[index].binning
        varied_data[index] = _smooth_histogram(
            Sums(data.values[bins], data.variances[bins]),
            Sums(values, variation.data_variances.get(index, np.zeros(values.size))),
            binning,
        )
    return replace(
        variation,
        simulations={
            index: _smooth_simulation(problem.channels[index], varied, truth, problem.truth_binning)
            for index, varied in variation.simulations.items()
        },
        backgrounds=backgrounds,
        data=varied_data,
        unsmoothed_noise=compute_noise_variances(problem, variation, data, truth),
    )


def _smooth_histogram(nominal: Sums, varied: Sums, binning: Binning) -> Array:
    """Return the smoothed `varied`. It keeps its values where `nominal` is not positive."""
    noise_fraction = estimate_histogram_noise(nominal, varied, binning.shape)
    ratios = _smooth_ratios(nominal, varied, noise_fraction, binning)
    return np.where(nominal.values > 0, ratios * nominal.values, varied.values)


def _smooth_simulation(
    channel: Channel, varied: MigrationCounts, truth: Array, truth_binning: Binning
) -> MigrationCounts:
    """Return the nominal counts, reweighted by four smoothed ratios of `varied` to them.

    They are those of the truth spectrum, of the efficiency, of the matched entries that `truth`
    then folds to, and of the fakes for each matched entry.
    """
    nominal, binning = channel.simulation, channel.binning
    noise_fraction = estimate_response_noise(nominal, varied, binning.shape)
    if not noise_fraction and varied.has_variances:
        return varied

    def read_sums(values: Array, variances: Array, factors: Array | float = 1.0) -> Sums:
        return Sums(values * factors, read_sample_variances(values, variances) * factors**2)

    truth_ratios = _smooth_ratios(
        read_sums(nominal.truth, nominal.truth_variances),
        read_sums(varied.truth, varied.truth_variances, nominal.truth.sum() / varied.truth.sum()),
        noise_fraction,
        truth_binning,
    )
    is_truth_fixed = has_inherited_truth(varied)
    efficiency_ratios = _smooth_ratios(
        _compute_matched_sums(nominal, nominal.truth, is_truth_fixed=is_truth_fixed),
        _compute_matched_sums(varied, nominal.truth, is_truth_fixed=is_truth_fixed),
        noise_fraction,
        truth_binning,
    )
    matched = [item.replace_components(fakes=0, fake_variances=0) for item in (nominal, varied)]
    nominal_rows, varied_rows = fold_simulations(matched[0], matched[1], truth)
    nominal_rows = Sums(nominal.matrix @ (efficiency_ratios * truth), nominal_rows.variances)
    row_ratios = _smooth_ratios(nominal_rows, varied_rows, noise_fraction, binning)
    size_ratios = safe_divide(nominal.matched_measured, varied.matched_measured, fill=1)
    fake_ratios = _smooth_ratios(
        read_sums(nominal.fakes, nominal.fake_variances),
        read_sums(varied.fakes, varied.fake_variances, size_ratios),
        noise_fraction,
        binning,
    )

    counts = scale_rows(scale_columns(nominal.counts, truth_ratios * efficiency_ratios), row_ratios)
    fake_ratios *= safe_divide(compute_row_sums(counts), nominal.matched_measured, fill=1)
    smoothed = nominal.replace_components(
        counts=counts,
        misses=nominal.truth * truth_ratios - compute_column_sums(counts),
        fakes=np.where(nominal.fakes > 0, nominal.fakes * fake_ratios, varied.fakes * size_ratios),
    )
    return replace(smoothed, sub_bins=None)


def _compute_matched_sums(
    simulation: MigrationCounts, truth: Array, *, is_truth_fixed: bool
) -> Sums:
    """Return the efficiency times `truth`, with its variances at fixed or fluctuating totals."""
    matched = simulation.matched_truth
    variances = read_sample_variances(matched, compute_column_sums(simulation.count_variances))
    efficiency = safe_divide(matched, simulation.truth)
    if not is_truth_fixed:
        miss_variances = read_sample_variances(simulation.misses, simulation.miss_variances)
        variances = (1 - efficiency) ** 2 * variances + efficiency**2 * miss_variances
    return Sums(efficiency * truth, variances * safe_divide(truth, simulation.truth) ** 2)


def _smooth_ratios(nominal: Sums, varied: Sums, noise_fraction: float, binning: Binning) -> Array:
    """Return the smoothed ratio of `varied` to `nominal`, or 1 where that is not positive.

    The weights follow from the nominal bins alone, as observed variances would favor the bins of
    `varied` that fluctuate down. If neither has variances, the noise is estimated from the
    scatter of the ratios.
    """
    is_filled = nominal.values > 0
    ratios = np.where(is_filled, safe_divide(varied.values, nominal.values), 1)
    total_variance = np.sum(nominal.variances + varied.variances, where=is_filled)
    has_variances = bool(total_variance)
    if not is_filled.any() or (has_variances and not noise_fraction):
        return ratios
    variances = nominal.variances if nominal.variances.any() else nominal.values
    weights = is_filled * safe_divide(nominal.values**2, variances)
    if has_variances and weights.any():
        weights *= variances[is_filled].sum() / (noise_fraction * total_variance)
    return smooth_values(ratios, weights, binning, is_absolute=has_variances).clip(0)
