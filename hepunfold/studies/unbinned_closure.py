"""The closure test of OmniFold, on simulated events that are not in its simulation."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.binning import Binning, BinningLike
from hepunfold.errors import InputError, check_open_interval, check_seed
from hepunfold.events.event_sample import EventSample
from hepunfold.linalg import compute_chi2, safe_divide
from hepunfold.progress import report_progress
from hepunfold.ratios.events import SimulatedEvents, read_weights, sum_by_bin
from hepunfold.ratios.folds import FOLD_COUNT
from hepunfold.ratios.omnifold import OmniFold
from hepunfold.ratios.omnifold_result import (
    FeatureSelection,
    Unfolded,
    compute_replica_shifts,
    find_truth_bins,
)
from hepunfold.ratios.omnifold_variation import TruthEvents
from hepunfold.result import Chi2, Estimate, get_estimate
from hepunfold.result.bootstrap import (
    MIN_RESPONSE_FRACTION,
    MIN_RESPONSE_REPLICAS_PER_BIN,
    correct_chi2,
)
from hepunfold.result.chi2 import format_chi2
from hepunfold.studies.deviations import compute_pulls
from hepunfold.studies.split_closure import MIN_ENTRY_COUNT
from hepunfold.studies.study import Study, build_bin_table, defer_plot
from hepunfold.systematics import REGULARIZATION_SOURCE
from hepunfold.table import Table
from hepunfold.typing import Array

# Above the relative rounding error of float32 weights. The total may have no other error.
ROUNDING_RTOL = 1e-5


class _Comparison(NamedTuple):
    """The unfolded and the true spectrum of one observable, over flat bins."""

    binning: Binning
    truth: Array
    unfolded: Array
    errors: Array
    pulls: Array
    chi2: Chi2

    @property
    def columns(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in ("truth", "unfolded", "errors", "pulls")}


@report_progress("Study omnifold_closure")
def omnifold_closure[Selection: FeatureSelection](
    omnifold: OmniFold,
    bins: Mapping[Selection, BinningLike],
    *,
    sample: EventSample | None = None,
    reweight: ArrayLike | None = None,
    level: float = 0.01,
    seed: int | None = None,
) -> Study:
    """Unfold simulated events as data, and compare spectra with the truth of the same events.

    The simulation is split into random halves: one is trained on, the other is the pseudo-data.
    The errors are those of the difference: each bootstrap replica of the data resamples their truth
    too. Backgrounds, systematics and bins with fewer than 10 effective entries are excluded. There
    are at least 4.5 bootstraps for each bin of the largest binning.

    Parameters
    ----------
    bins
        ``{features: axes}``, with the arguments of `Unfolded.result` for each spectrum. A spectrum
        with several axes has a tuple of features.
    sample
        Another simulation as the pseudo-data, instead of a split. A variation of the nominal
        events is applied to the half that is the pseudo-data.
    reweight
        A factor for each event, as a function of its truth, which distorts the pseudo-data: a
        stress test. Fakes have no such factor, so they are removed from both samples.
    level
        The test fails if its p-value is below this false positive rate.
    seed
        Of the split. The default is the seed of `omnifold`.

    Returns
    -------
    Study
        With ``unfolded``, ``truth``, ``errors``, ``pulls`` and ``chi2``, by the keys of `bins`.
        ``p_value`` is the smallest p-value times the number of spectra. The figure is of that
        spectrum.
    """
    if not isinstance(omnifold, OmniFold):
        raise InputError(f"omnifold must be an hu.OmniFold, not a {type(omnifold).__name__}.")
    if not (isinstance(bins, Mapping) and bins):
        raise InputError("bins must have the axes of each spectrum, such as {'pt': [0, 50, 100]}.")
    check_open_interval("level", level, 0, 1)
    # The second integer makes the split independent of the random numbers of the training.
    rng = np.random.default_rng([omnifold.seed if seed is None else check_seed(seed), 1])
    simulated, test_sample = _build_samples(omnifold.simulated, sample, reweight, rng)
    binnings = {features: Binning.of(axes) for features, axes in bins.items()}
    test_events = TruthEvents.from_simulation(test_sample)
    test_bin_indices = {
        features: find_truth_bins(test_events, simulated.truth_features, binning, features)
        for features, binning in binnings.items()
    }

    max_bin_count = max(binning.size for binning in binnings.values())
    bootstraps = math.ceil(max_bin_count * MIN_RESPONSE_REPLICAS_PER_BIN / MIN_RESPONSE_FRACTION)
    model = omnifold.with_simulation(simulated, max(bootstraps, omnifold.bootstraps))
    is_data = test_sample.has_measured & (test_sample.weight != 0)
    unfolded, data_factors = model.unfold_with_replicas(
        test_sample.measured[is_data], test_sample.weight[is_data]
    )
    factors = rng.poisson(size=(len(is_data), data_factors.shape[1])).astype(np.float32)
    factors[is_data] = data_factors
    test_weights = test_sample.weight[test_events.indices, None]
    columns = np.hstack(
        [test_weights, test_weights**2, test_weights * (factors[test_events.indices] - 1)]
    )
    has_same_shape = sample is None and reweight is None
    comparisons = {
        features: _compare_spectra(
            unfolded,
            binning,
            features,
            sum_by_bin(test_bin_indices[features], columns, binning.size + 1)[:-1].T,
            has_same_shape,
        )
        for features, binning in binnings.items()
    }
    return _build_study("Closure" if reweight is None else "Stress test", comparisons, level)


def _build_samples(
    simulated: SimulatedEvents,
    sample: EventSample | None,
    reweight: ArrayLike | None,
    rng: np.random.Generator,
) -> tuple[SimulatedEvents, SimulatedEvents]:
    """Return the simulation to train on, and the independent one that is the pseudo-data."""
    if not isinstance(sample, EventSample | None):
        raise InputError(f"sample must be an hu.EventSample, not a {type(sample).__name__}.")
    test_sample = simulated.replace_inputs(sample) if sample else simulated
    is_training = np.ones(len(simulated.weight), bool)
    is_test = np.ones(len(test_sample.weight), bool)
    truth, test_truth = (events.truth[events.has_truth] for events in (simulated, test_sample))
    if np.array_equal(truth, test_truth):
        # A variation can have other fakes, so those are counted from the end.
        is_in_first_half = rng.random(max(len(is_training), len(is_test))) < 0.5
        is_training, is_test = (
            is_in_first_half[np.where(mask, mask.cumsum() - 1, -(~mask).cumsum())]
            for mask in (simulated.has_truth, test_sample.has_truth)
        )
        is_test = ~is_test
    if reweight is not None:
        is_training &= simulated.has_truth
        is_test &= test_sample.has_truth
        if np.shape(reweight) != is_test.shape:
            raise InputError(
                f"reweight has the shape {np.shape(reweight)}. It must have a factor for each of "
                f"the {len(is_test)} events."
            )
        factors = read_weights(np.where(is_test, reweight, 0), len(is_test), "reweight")
        test_sample = replace(test_sample, weight=test_sample.weight * factors)
    return simulated.select(is_training).validate(), test_sample.select(is_test).validate()


def _compare_spectra(
    unfolded: Unfolded,
    binning: Binning,
    features: FeatureSelection,
    test_sums: Array,
    has_same_shape: bool,
) -> _Comparison:
    """Compare with ``test_sums[row, bin]``: the truth, its variance and each replica's shift."""
    [truth], [truth_variances], truth_shifts = np.split(test_sums, [1, 2])
    result = unfolded.result(binning, features)
    estimate, events = get_estimate(result), unfolded.truth_events
    bin_indices = find_truth_bins(events, unfolded.simulated.truth_features, binning, features)
    table = unfolded.table[events.indices]
    spectra = unfolded.unit * sum_by_bin(bin_indices, table, binning.size + 1)[:-1].T
    shifts = compute_replica_shifts(*np.split(spectra[1:], [FOLD_COUNT]))
    data_shifts = shifts[np.equal(unfolded.sources, "data")] - truth_shifts

    covariances = {name: estimate.sum_covariances([name]) for name in estimate.sources}
    covariances["data"] = data_shifts.T @ data_shifts / len(data_shifts)
    covariances["rounding"] = np.diag((ROUNDING_RTOL * truth) ** 2)
    if has_same_shape:  # there is no regularization bias to allow for
        del covariances[REGULARIZATION_SOURCE]
    matched_counts = np.bincount(
        bin_indices, unfolded.simulated.is_matched[events.indices], binning.size + 1
    )[:-1]
    is_tested = (
        np.minimum(safe_divide(truth**2, truth_variances), matched_counts) >= MIN_ENTRY_COUNT
    )
    if not is_tested.any():
        raise InputError(f"No bin of {binning} has {MIN_ENTRY_COUNT} entries. Use wider bins.")
    residual = estimate.values - truth
    tested = Estimate(
        residual[is_tested],
        {name: cov[np.ix_(is_tested, is_tested)] for name, cov in covariances.items()},
        diagnostics=estimate.diagnostics,
    )
    chi2 = correct_chi2(Chi2(*compute_chi2(tested.values, tested.cov)), tested)
    errors = np.sqrt(sum(map(np.diag, covariances.values())))
    pulls = np.where(is_tested, compute_pulls(residual, errors), np.nan)
    return _Comparison(binning, truth, result.values.ravel(), errors, pulls, chi2)


def _build_study[Selection](
    title: str, comparisons: Mapping[Selection, _Comparison], level: float
) -> Study:
    worst_features = min(comparisons, key=lambda features: comparisons[features].chi2.p_value)
    worst = comparisons[worst_features]
    p_value = min(1.0, len(comparisons) * worst.chi2.p_value)  # the Bonferroni correction
    test = format_chi2(worst.chi2, worst.chi2.ndf, worst.chi2.p_value)
    label = _format_label(worst_features)
    summary = f"Unfolded independent simulation against its truth, in {label}: {test}"
    if len(comparisons) > 1:
        summary += f", which is the worst of {len(comparisons)} spectra (p = {p_value:.2g} for all)"
    chi2s = {features: item.chi2 for features, item in comparisons.items()}
    arrays = {
        name: {
            features: item.columns[name].reshape(item.binning.shape)
            for features, item in comparisons.items()
        }
        for name in worst.columns
    }
    table = Table(
        title,
        {
            "spectrum": list(map(_format_label, comparisons)),
            "chi2": [round(chi2, 1) for chi2 in chi2s.values()],
            "ndf": [chi2.ndf for chi2 in chi2s.values()],
            "p": [chi2.p_value for chi2 in chi2s.values()],
        },
        subtables=tuple(
            build_bin_table(
                _format_label(features), item.binning, item.columns | {"pulls": item.pulls.round(2)}
            )
            for features, item in comparisons.items()
        ),
    )
    spectra = {"Unfolded pseudo-data": worst.unfolded, "Its truth": worst.truth}
    return Study(
        bool(p_value >= level),
        summary + ".",
        arrays | {"chi2": chi2s, "p_value": p_value},
        table,
        defer_plot("draw_agreement", worst.binning, spectra, worst.errors, worst.pulls),
    )


def _format_label(features: object) -> str:
    if isinstance(features, tuple):
        return ", ".join(map(_format_label, features))
    if isinstance(features, int):
        return f"feature {features}"
    return getattr(features, "__name__", str(features))
