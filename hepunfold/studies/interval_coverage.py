"""The frequentist coverage of a method's intervals, measured with toys."""

from collections.abc import Collection
from functools import partial

import numpy as np

from hepunfold.errors import check_choice, check_open_interval
from hepunfold.linalg import safe_divide
from hepunfold.progress import report_progress
from hepunfold.statistics import ONE_SIGMA, convert_level_to_sigmas
from hepunfold.studies.deviations import compute_pulls
from hepunfold.studies.study import Study, build_bin_table, defer_plot, reshape_arrays
from hepunfold.studies.toys import SOURCES, ToyGenerator, format_failures, prepare_toys, run_toys
from hepunfold.studies.unfolder_variants import resolve_seed
from hepunfold.typing import Array, DataLike, Executor, HistogramLike
from hepunfold.unfolder import Unfolder

# The probability of failing a method whose coverage is exactly at the tolerance in every bin.
FALSE_POSITIVE_RATE = 0.01


@report_progress("Study coverage")
def coverage(
    unfolder: Unfolder,
    data: DataLike | None = None,
    *,
    cov: HistogramLike | None = None,
    truth: HistogramLike | None = None,
    toys: int = 300,
    level: float = ONE_SIGMA,
    tolerance: float = 0.03,
    redraw: str | Collection[str] = SOURCES,
    seed: int | None = None,
    executor: Executor | None = None,
) -> Study:
    """Repeat the analysis on toys of a known truth, and count the intervals that contain it.

    Each toy draws the nuisance parameters and then the data, and is unfolded with a resampled
    simulation and resampled backgrounds. A pull is ``(value - truth) / error``.

    Parameters
    ----------
    data, cov
        Set the event weights or correlations of the toys, and their size if `truth` is None.
    truth
        The expected truth counts. The default is the simulated spectrum, scaled to the data.
        With `truth` and without `data`, the toys are unweighted counts.
    level
        The probability level of `Result.interval`.
    tolerance
        The study fails if the coverage, of one bin or of all bins pooled, is significantly below
        ``level - tolerance``. Overcoverage passes.
    redraw
        The sources that fluctuate, of ``"data"``, ``"response"``, ``"background"`` and
        ``"systematics"``.
    seed, executor
        The default seed is that of `unfolder`. The results do not depend on the workers.

    Returns
    -------
    Study
        For each bin ``truth``, ``bias`` (the mean of value - truth), ``pull_mean``,
        ``pull_width`` and ``coverage``; over all bins ``pooled_pull_mean``,
        ``pooled_pull_width`` and ``pooled_coverage``. Each has its ``..._error``.
        ``total_pull_mean`` is the mean pull of the sum of all bins, and ``pair_pull_mean`` that
        of each flat bin plus the next. Also the ``pulls`` of all toys, and ``failures``, the
        number of toys that could not be unfolded. Those count as not covering.
    """
    check_open_interval("level", level, 0, 1)
    check_open_interval("tolerance", tolerance, -level, level)
    sources = [redraw] if isinstance(redraw, str) else list(redraw)
    for source in sources:
        check_choice("source to redraw", source, SOURCES)
    unfolder, generator = prepare_toys(unfolder, data, cov, truth)
    evaluate_toy = partial(_evaluate_toy, unfolder, generator, sources, level)
    outputs, failures = run_toys(evaluate_toy, toys, resolve_seed(seed, unfolder), executor)

    binning, is_tested = generator.problem.truth_binning, generator.problem.truth_bin_mask
    residuals, errors, is_covered, sum_pulls = np.where(is_tested, outputs.swapaxes(0, 1), np.nan)
    *pair_pull_mean, total_pull_mean = _compute_mean_and_error(sum_pulls[:, None])[0][is_tested]
    pulls = compute_pulls(residuals, errors)
    failed_rows = np.tile(np.where(is_tested, 0, np.nan), (len(failures), 1))
    is_covered = np.concatenate([is_covered, failed_rows])

    bias, bias_error = _compute_mean_and_error(residuals[:, None])
    by_bin = {"truth": generator.truth, "bias": bias, "bias_error": bias_error}
    by_bin |= _summarize_toys(pulls[:, None], is_covered[:, None])
    pooled = {
        f"pooled_{name}": value.item()
        for name, value in _summarize_toys(pulls[..., None], is_covered[..., None]).items()
    }
    columns = {
        name.replace("_", " "): list(
            map(_format_value, by_bin[name], by_bin[f"{name}_error"], strict=True)
        )
        for name in ("bias", "pull_mean", "pull_width", "coverage")
    }
    worst_index = int(np.nanargmin(by_bin["coverage"]))
    numbers = {
        **reshape_arrays(by_bin, binning),
        **pooled,
        "total_pull_mean": float(total_pull_mean),
        "pair_pull_mean": np.array(pair_pull_mean),
        "level": level,
        "toys": toys,
        "failures": len(failures),
        "pulls": pulls.reshape(-1, *binning.shape),
    }
    plotted = [by_bin[name] for name in ("coverage", "coverage_error", "pull_mean", "pull_width")]
    return Study(
        _has_min_coverage(by_bin["coverage"][is_tested], pooled, toys, level - tolerance),
        f"In {toys} toys the {level:.1%} intervals cover {pooled['pooled_coverage']:.1%} ± "
        f"{pooled['pooled_coverage_error']:.1%}, least in bin {binning.describe(worst_index)} with "
        f"{by_bin['coverage'][worst_index]:.1%}; the pull width is "
        f"{pooled['pooled_pull_width']:.3f} ± {pooled['pooled_pull_width_error']:.3f}, and "
        f"the mean pull of the total {total_pull_mean:+.2f}.",
        numbers,
        build_bin_table(
            "Coverage", binning, {"truth": generator.truth, **columns}, *format_failures(failures)
        ),
        defer_plot("draw_coverage", binning, *plotted, level),
    )


def _evaluate_toy(
    unfolder: Unfolder,
    generator: ToyGenerator,
    sources: Collection[str],
    level: float,
    rng: np.random.Generator,
) -> Array:
    """Return rows over flat bins: residuals, errors, whether intervals cover, and pulls of sums."""
    result, truth = generator.unfold_toy(unfolder, rng, sources), generator.truth
    lower, upper = (limits.ravel() for limits in result.interval(level))
    is_covered = (lower <= truth) & (truth <= upper)
    residuals, is_tested = result.values.ravel() - truth, generator.problem.truth_bin_mask
    sum_pulls = np.zeros_like(truth)
    cov = result.cov[np.ix_(is_tested, is_tested)]
    sum_pulls[is_tested] = _compute_sum_pulls(residuals[is_tested], cov)
    return np.array([residuals, result.errors.ravel(), is_covered, sum_pulls])


def _compute_sum_pulls(residuals: Array, cov: Array) -> Array:
    """Return the pull of the sum of each bin and the next, followed by that of the total."""
    sums = np.append(residuals[:-1] + residuals[1:], residuals.sum())
    pair_variances = cov.diagonal()[:-1] + cov.diagonal()[1:] + 2 * cov.diagonal(1)
    return compute_pulls(sums, np.sqrt(np.append(pair_variances, cov.sum()).clip(0)))


def _summarize_toys(pulls: Array, is_covered: Array) -> dict[str, Array]:
    """Reduce arrays of shape (toys, pooled bins, outputs) over their first two axes."""
    mean, mean_error = _compute_mean_and_error(pulls)
    variance, variance_error = _compute_mean_and_error((pulls - mean) ** 2)
    width = np.sqrt(variance * len(pulls) / (len(pulls) - 1))
    covered_fraction, covered_fraction_error = _compute_mean_and_error(is_covered)
    return {
        "pull_mean": mean,
        "pull_mean_error": mean_error,
        "pull_width": width,
        "pull_width_error": safe_divide(variance_error, 2 * width),
        "coverage": covered_fraction,
        "coverage_error": covered_fraction_error,
    }


def _compute_mean_and_error(values: Array) -> tuple[Array, Array]:
    """Average over the first two axes, ignoring NaN.

    The standard error is clustered by toy, as the bins of one toy are correlated.
    """
    counts = np.isfinite(values).sum((0, 1))
    mean = safe_divide(np.nansum(values, (0, 1)), counts, np.nan)
    residuals_by_toy = np.nansum(values - mean, 1)
    return mean, safe_divide(np.linalg.norm(residuals_by_toy, axis=0), counts, np.nan)


def _format_value(value: float, error: float) -> str:
    return "-" if np.isnan(value) else f"{value:.3g} ± {error:.2g}"


def _has_min_coverage(
    bin_coverages: Array, pooled: dict[str, float], toy_count: int, min_coverage: float
) -> bool:
    """Run two one-sided tests, each at half of `FALSE_POSITIVE_RATE`.

    The lowest bin has a binomial test with the Bonferroni correction, and the pooled coverage a
    z-test.
    """
    from scipy.special import bdtr

    min_covered_count = round(bin_coverages.min() * toy_count)
    p_value = bdtr(min_covered_count, toy_count, min(min_coverage, 1)) * bin_coverages.size
    margin = convert_level_to_sigmas(1 - FALSE_POSITIVE_RATE) * pooled["pooled_coverage_error"]
    return bool(
        p_value > FALSE_POSITIVE_RATE / 2 and pooled["pooled_coverage"] + margin >= min_coverage
    )
