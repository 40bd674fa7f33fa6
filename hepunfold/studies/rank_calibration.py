"""Simulation-based calibration of a posterior (Talts et al., arXiv:1804.06788)."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from hepunfold.errors import InputError, check_open_interval
from hepunfold.inputs import read_bins
from hepunfold.likelihood.user_prior import VectorizedPrior
from hepunfold.progress import report_progress
from hepunfold.studies.pseudo_data import interpolate_truth
from hepunfold.studies.study import Study, build_bin_table, defer_plot
from hepunfold.studies.toys import (
    ToyGenerator,
    format_failures,
    prepare_method,
    prepare_toys,
    run_toys,
)
from hepunfold.studies.unfolder_variants import enable_errors, resolve_seed
from hepunfold.typing import Array, DataLike, Executor, HistogramLike
from hepunfold.unfolder import Unfolder

MAX_SAMPLE_COUNT = 500  # resolves a rank to 0.2%
MAX_PRIOR_FACTOR = 1e6  # a wider prior gives toys that are empty or overflow

type TruthSampler = Callable[[np.random.Generator], HistogramLike]


@report_progress("Study calibration")
def calibration(
    unfolder: Unfolder,
    data: DataLike | None = None,
    *,
    cov: HistogramLike | None = None,
    truth: HistogramLike | None = None,
    toys: int = 300,
    factor: float = 1.5,
    draw: TruthSampler | None = None,
    level: float = 0.01,
    seed: int | None = None,
    executor: Executor | None = None,
) -> Study:
    """Draw truths from a prior, unfold a toy of each, and rank the truth among the samples.

    The ranks are uniform if the posterior is computed correctly, for any event count and
    resolution. The built-in priors depend on the data and cannot be sampled, so the study uses a
    prior that is log-uniform in each bin from ``truth / factor`` to ``truth * factor``.

    Parameters
    ----------
    data, cov, truth, toys, seed, executor
        As for `coverage`.
    draw
        Takes a NumPy generator and returns a truth spectrum. The `prior` and `bounds` of
        `unfolder` are then used, and should be the distribution that this function samples.
    level
        The test fails if its p-value is below this, which bounds the false positive rate.

    Returns
    -------
    Study
        With ``ranks`` from 0 to 1 for each toy and bin, ``total_ranks`` for the sum of the bins,
        each bin's Kolmogorov-Smirnov ``p_values``, and ``p_value``: the smallest of those and of
        the total's, times their number.
    """
    from scipy.stats import kstest

    check_open_interval("level", level, 0, 1)
    check_open_interval("factor", factor, 1, MAX_PRIOR_FACTOR)
    if "samples" not in enable_errors(unfolder).estimator.get_option_names():
        raise InputError(
            f"Calibration needs posterior samples, which {unfolder.method} does not provide. "
            'Use "npu" or "fbu", or study its coverage.'
        )
    unfolder, generator = prepare_toys(unfolder, data, cov, truth)
    # The model must not depend on the data, so the shape correction is that of the central truth.
    problem = interpolate_truth(generator.problem, generator.truth, generator.reference_data)
    generator = replace(generator, problem=problem)
    sample_count = min(unfolder.options.get("samples", MAX_SAMPLE_COUNT), MAX_SAMPLE_COUNT)
    unfolder = unfolder.replace(samples=sample_count)
    if draw is None:
        unfolder, draw = _apply_log_uniform_prior(unfolder, generator, factor)
    compute_ranks = partial(_compute_toy_ranks, unfolder, generator, draw)
    ranks, failures = run_toys(compute_ranks, toys, resolve_seed(seed, unfolder), executor)

    # The last column is the sum of the bins.
    binning = generator.problem.truth_binning
    is_tested = np.append(generator.problem.truth_bin_mask, True)
    p_values = np.where(is_tested, kstest(ranks, "uniform").pvalue, np.nan)
    p_value = min(float(np.nanmin(p_values) * is_tested.sum()), 1.0)
    ranks = np.where(is_tested, ranks, np.nan)
    columns = {"mean rank": ranks.mean(0), "rank width": ranks.std(0), "p": p_values}
    columns = {name: values[:-1].round(3) for name, values in columns.items()}
    notes = "Uniform ranks have the mean 0.5 and the width 0.289.", *format_failures(failures)
    return Study(
        p_value >= level and len(failures) <= level * toys,
        f"The truth's ranks among the posterior samples of {toys} toys, against a uniform "
        f"distribution: p = {p_value:.2g}.",
        {
            "ranks": ranks[:, :-1].reshape(-1, *binning.shape),
            "total_ranks": ranks[:, -1],
            "p_values": p_values[:-1].reshape(binning.shape),
            "p_value": p_value,
            "failures": len(failures),
        },
        build_bin_table("Calibration", binning, columns, *notes),
        defer_plot("draw_ranks", ranks[:, is_tested], level),
    )


def _apply_log_uniform_prior(
    unfolder: Unfolder, generator: ToyGenerator, factor: float
) -> tuple[Unfolder, TruthSampler]:
    """Return `unfolder` with a log-uniform prior, and a function that samples that prior."""
    binning, bin_mask = generator.problem.truth_binning, generator.problem.truth_bin_mask
    if np.any(is_empty := bin_mask & (generator.truth <= 0)):
        raise InputError(
            f"truth is empty in bin {binning.describe(int(is_empty.argmax()))}, so a log-uniform "
            "prior cannot be centered on it. Give a truth that is positive there."
        )
    center = generator.truth.reshape(binning.shape)
    log_density = partial(_compute_log_uniform_density, bin_mask.reshape(binning.shape))
    unfolder = unfolder.replace(
        prior=VectorizedPrior(log_density), bounds=(center / factor, center * factor)
    )
    _, asimov_data = generator.build_asimov_inputs()
    return prepare_method(unfolder, asimov_data), partial(_draw_log_uniform, center, factor)


def _compute_log_uniform_density(bin_mask: Array, spectra: Array) -> Array:
    """Return the log density. It is scale-invariant, so it is the same on t and on y = g t."""
    return -np.log(spectra[..., bin_mask]).sum(-1)


def _draw_log_uniform(center: Array, factor: float, rng: np.random.Generator) -> Array:
    return center * factor ** rng.uniform(-1, 1, center.shape)


def _compute_toy_ranks(
    unfolder: Unfolder, generator: ToyGenerator, draw_truth: TruthSampler, rng: np.random.Generator
) -> Array:
    """Return the fraction of the samples below the truth, in each bin and then in their sum."""
    problem = generator.problem
    truth = read_bins(draw_truth(rng), problem.truth_binning, "drawn truth", "truth")[0]
    toy_generator = ToyGenerator.from_truth(problem, truth, generator.reference_data)
    samples = toy_generator.unfold_toy(unfolder, rng).samples.reshape(-1, truth.size)
    residuals = np.where(problem.truth_bin_mask, samples - truth, 0)
    counts_below = np.append((residuals < 0).sum(0), (np.nansum(residuals, 1) < 0).sum())
    # The jitter makes the discrete ranks continuous, as the Kolmogorov-Smirnov test requires.
    return (counts_below + rng.uniform(size=counts_below.size)) / (len(samples) + 1)
