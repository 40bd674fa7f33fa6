"""The closure test on simulated events that are independent of the response."""

import numpy as np

from hepunfold.errors import InputError, check_open_interval
from hepunfold.linalg import safe_divide
from hepunfold.problem import Dataset, Problem
from hepunfold.progress import report_progress
from hepunfold.response import MigrationCounts
from hepunfold.result import Estimate, get_estimate
from hepunfold.result.chi2 import format_chi2
from hepunfold.statistics import MAX_POISSON_MEAN
from hepunfold.studies import unfolder_variants
from hepunfold.studies.deviations import compute_pulls, compute_ridge_chi2
from hepunfold.studies.pseudo_data import (
    AsimovDataset,
    draw_dataset,
    estimate_event_weights,
    read_or_simulate_data,
)
from hepunfold.studies.shapes import SimulationLike, replace_responses
from hepunfold.studies.study import (
    Study,
    build_bin_table,
    defer_plot,
    reshape_arrays,
    unpack_chi2,
)
from hepunfold.typing import Array, DataLike, HistogramLike
from hepunfold.unfolder import Unfolder

MIN_ENTRY_COUNT = 10  # in a truth bin, for its pull to be approximately normal
COUNT_RTOL = 1e-12  # keeps an integer S^2 / Q from being rounded down
MIN_REMAINDER_FRACTION = 1e-6  # of the common weight; a smaller remainder is a rounding error


@report_progress("Study closure")
def closure(
    unfolder: Unfolder,
    data: DataLike | None = None,
    *,
    cov: HistogramLike | None = None,
    sample: SimulationLike | None = None,
    level: float = 0.01,
    seed: int | None = None,
) -> Study:
    """Unfold simulated events that are not in the response, and compare with their truth.

    The simulation is split into random halves: one for the response, the other for the
    pseudo-data. The pseudo-data are scaled to the data, added to the backgrounds, and fluctuated.
    The difference from their truth has the covariance ``C_data + (1 + n / n') C_response``, for
    n and n' effective entries in the response and in the other sample. Systematics are excluded,
    and so are bins with fewer than 10 expected entries.

    Parameters
    ----------
    data
        Sets the size and the event weights of the pseudo-data. The default is the simulation.
    sample
        An independent `Response`, or one for each channel, to use instead of a split.
    level
        The test fails if its p-value is below this false positive rate.
    seed
        The default is the seed of `unfolder`.

    Returns
    -------
    Study
        With ``unfolded``, ``truth``, ``errors``, ``pulls``, ``chi2``, ``ndf`` and ``p_value``.
    """
    check_open_interval("level", level, 0, 1)
    unfolder = unfolder_variants.enable_errors(unfolder)
    if any(simulation.has_unknown_variances for simulation in unfolder.problem.simulations):
        raise InputError(
            "The closure test needs the simulation's squared weights. "
            "Fill the response with storage=hist.storage.Weight()."
        )
    rng = np.random.default_rng(unfolder_variants.resolve_seed(seed, unfolder))
    reference_data = read_or_simulate_data(unfolder, data, cov)
    unfolder = unfolder_variants.remove_systematics(unfolder, response_errors="full")
    if sample is None:
        # Both halves have one shape, so there is no regularization bias to allow for.
        unfolder = unfolder_variants.remove_bias_uncertainty(unfolder)
        problem, test_sample = _split_problem(unfolder.problem, rng)
    else:
        problem, test_sample = unfolder.problem, replace_responses(unfolder.problem, sample)

    asimov = AsimovDataset.from_simulation(test_sample, problem, reference_data)
    unfolder = unfolder.replace(problem=problem, max_unexpected=1)
    unfolder = unfolder_variants.freeze_regularization(unfolder, reference_data)
    # Errors from the fluctuated data would be too small where the data fluctuate down.
    total_cov = _compute_total_cov(get_estimate(unfolder.unfold(asimov.data)), problem, test_sample)
    unfolded = unfolder_variants.unfold_values(unfolder, draw_dataset(asimov.data, rng))

    errors, residual = np.sqrt(np.diag(total_cov)), unfolded - asimov.truth
    entry_counts = _count_limiting_entries(problem, test_sample, asimov.truth, reference_data)
    is_tested = (entry_counts >= MIN_ENTRY_COUNT) & (errors > 0)
    if not is_tested.any():
        raise InputError(f"No truth bin has {MIN_ENTRY_COUNT} entries to test. Use wider bins.")
    chi2 = compute_ridge_chi2(residual[is_tested], total_cov[np.ix_(is_tested, is_tested)])
    pulls = np.where(is_tested, compute_pulls(residual, errors), np.nan)

    test = unpack_chi2(chi2)
    summary = f"Unfolded independent simulation against its truth: {format_chi2(**test)}"
    if skipped_count := np.sum(~is_tested & (asimov.truth != 0)):
        summary += f"; bins too sparse to test: {skipped_count}"
    binning = problem.truth_binning
    columns = {"truth": asimov.truth, "unfolded": unfolded, "errors": errors, "pulls": pulls}
    spectra = {"Unfolded pseudo-data": unfolded, "Its truth": asimov.truth}
    return Study(
        bool(chi2.p_value >= level),
        summary + ".",
        reshape_arrays(columns, binning) | test,
        build_bin_table("Closure", binning, columns | {"pulls": pulls.round(2)}),
        defer_plot("draw_agreement", binning, spectra, errors, pulls),
    )


def split_counts(
    simulation: MigrationCounts, rng: np.random.Generator
) -> tuple[MigrationCounts, MigrationCounts]:
    """Assign the entries of each cell at random to two independent halves.

    A cell with the sum of weights S and of squared weights Q is modeled as k = floor(S^2 / Q)
    entries of a common weight, and one entry whose weight reproduces both sums. This is exact for
    unweighted entries.
    """
    sumw, sumw2 = simulation.sumw, simulation.sumw2
    counts = np.floor(safe_divide(sumw**2, sumw2) * (1 + COUNT_RTOL)).clip(1, MAX_POISSON_MEAN)
    # Solve k w + r = S and k w^2 + r^2 = Q for the common weight w and the remainder r.
    discriminant = counts * ((counts + 1) * sumw2 - sumw**2).clip(0)
    weights = (counts * sumw + np.copysign(np.sqrt(discriminant), sumw)) / (counts * (counts + 1))
    remainders = sumw - counts * weights
    remainders[np.abs(remainders) < MIN_REMAINDER_FRACTION * np.abs(weights)] = 0

    def build_half(half_counts: Array, has_remainder: Array) -> MigrationCounts:
        half = simulation.replace_cells(
            np.where(sumw2 > 0, half_counts * weights + has_remainder * remainders, sumw / 2),
            np.where(sumw2 > 0, half_counts * weights**2 + has_remainder * remainders**2, 0),
        )
        return half.replace_components(out_of_range_counts=simulation.out_of_range_counts / 2)

    first_counts = rng.binomial(counts.astype(np.int64), 0.5)
    first_has_remainder = rng.integers(2, size=counts.shape)
    return (
        build_half(first_counts, first_has_remainder),
        build_half(counts - first_counts, 1 - first_has_remainder),
    )


def _split_problem(problem: Problem, rng: np.random.Generator) -> tuple[Problem, Problem]:
    halves = [split_counts(simulation, rng) for simulation in problem.simulations]
    first, second = zip(*halves, strict=True)
    return problem.replace_simulations(first), problem.replace_simulations(second)


def _compute_total_cov(estimate: Estimate, problem: Problem, test_sample: Problem) -> Array:
    """Add the statistics of `test_sample` to the covariance of `estimate`."""
    response_size = _count_effective_entries(problem).sum()
    test_size = _count_effective_entries(test_sample).sum()
    size_ratio = response_size / test_size if np.isfinite(response_size) else 1.0
    return estimate.cov + size_ratio * estimate.sum_covariances(["response"])


def _count_limiting_entries(
    problem: Problem, test_sample: Problem, truth: Array, reference_data: Dataset
) -> Array:
    """Return each truth bin's effective entries in the smallest of both samples and the data."""
    data_counts = truth * (safe_divide(1, estimate_event_weights(reference_data)) @ problem.matrix)
    simulated_counts = map(_count_effective_entries, (problem, test_sample))
    return np.min([data_counts, *simulated_counts], 0)


def _count_effective_entries(problem: Problem) -> Array:
    """Return the effective matched entries of each truth bin; infinite for an exact response."""
    counts_by_channel = [
        safe_divide(simulation.matched_truth**2, simulation.count_variances.sum(0))
        for simulation in problem.simulations
    ]
    counts = np.sum(counts_by_channel, 0)
    return counts if counts.any() else np.full(counts.size, np.inf)
