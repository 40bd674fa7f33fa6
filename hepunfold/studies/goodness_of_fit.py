"""Tests in the measured bins: refolding and the bottom-line test."""

from collections.abc import Mapping

import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.errors import check_open_interval
from hepunfold.families import ENVELOPE, combine_shifts, compute_envelope_factors
from hepunfold.inputs import read_bins
from hepunfold.linalg import compute_chi2, safe_divide, to_dense
from hepunfold.problem import Dataset, Problem
from hepunfold.problem.free_rates import scale_to_fitted_rates
from hepunfold.progress import report_progress
from hepunfold.result import Chi2, Estimate, get_estimate
from hepunfold.result.chi2 import format_chi2
from hepunfold.result.summary import MISMATCH_NOTICE, describe_untested_fit
from hepunfold.sparse_low_rank import to_array
from hepunfold.studies.deviations import compute_ridge_chi2
from hepunfold.studies.pseudo_data import (
    AsimovDataset,
    build_expected_dataset,
    estimate_event_weights,
)
from hepunfold.studies.study import Study, defer_plot, mark_untested, unpack_chi2
from hepunfold.studies.unfolder_variants import enable_errors, remove_systematics
from hepunfold.table import Table
from hepunfold.typing import Array, DataLike, HistogramLike
from hepunfold.unfolder import Unfolder

MIN_INFORMATIVE_NDF = 0.5  # fewer degrees of freedom round to zero
# The source "regularization" grows with the residuals, so it would excuse any. Beyond this RMS in
# units of the statistical errors, the result does not describe the data, whatever its errors.
MAX_FOLDED_BIAS_SIGMAS = 3
# The unfolded chi-square may exceed the measured one by this factor and this offset, which allow
# for the nonlinearity of a method and for sampling noise.
CHI2_TOLERANCE_FACTOR = 1.1
CHI2_TOLERANCE_OFFSET = 1.0


@report_progress("Study refolding")
def refolding(
    unfolder: Unfolder, data: DataLike, *, cov: HistogramLike | None = None, level: float = 0.01
) -> Study:
    """Fold the result with the response, and compare it with the data.

    The study has two tests. The goodness of fit, as in `Result.diagnostics`, tests that some truth
    spectrum describes the data. A regularized result must also describe them itself, within its
    uncertainties; the degrees of freedom of that chi-square are the number of measured bins minus
    the trace of the smearing matrix. Without degrees of freedom, the verdict is "not tested".

    Returns
    -------
    Study
        With ``data``, ``refolded`` and ``pulls`` over the flat measured bins of all channels,
        and ``chi2``, ``ndf`` and ``p_value``. It fails if a p-value is below `level`. The numbers
        are those of the goodness of fit, unless only the second test applies or fails.
    """
    check_open_interval("level", level, 0, 1)
    unfolder = enable_errors(unfolder)
    dataset = unfolder.read(data, cov)
    problem, result = unfolder.prepare_systematics(dataset), unfolder.unfold(dataset)
    estimate, bin_mask = get_estimate(result), problem.likelihood_bin_mask
    assert estimate.expected is not None
    residual = dataset.values - estimate.expected
    statistical_cov = _compute_statistical_cov(problem, dataset, estimate.values, estimate.expected)

    test = {key: result.diagnostics[key] for key in ("chi2", "ndf", "p_value")}
    summary = f"The best fit against the data: {format_chi2(**test)}."
    if test["p_value"] < level:
        summary += f" {MISMATCH_NOTICE}"
    elif (chi2 := _test_regularization(problem, dataset, estimate, statistical_cov)).ndf:
        is_rejected = chi2.p_value < level
        if is_rejected or not test["ndf"]:
            test = unpack_chi2(chi2)
            summary = f"The regularized result against the data: {format_chi2(**test)}."
            summary += " The regularization is too strong." if is_rejected else ""

    pulls = np.where(bin_mask, safe_divide(residual, np.sqrt(np.diag(statistical_cov))), np.nan)
    refolded = np.where(bin_mask, estimate.expected, np.nan)
    columns = {"data": dataset.values, "refolded": refolded, "pulls": pulls}
    bin_labels = [
        f"{channel.name or ''} {channel.binning.describe(bin_index)}".strip()
        for channel in problem.channels
        for bin_index in range(channel.binning.size)
    ]
    spectra = {"Data": dataset.values, "Refolded result": refolded}
    data_errors = np.sqrt(dataset.variances)
    study = Study(
        bool(test["p_value"] >= level),
        summary,
        columns | test,
        Table("Refolding", {"measured bin": bin_labels, **columns, "pulls": pulls.round(2)}),
        defer_plot("draw_agreement", _join_binnings(problem), spectra, data_errors, pulls),
    )
    return study if test["ndf"] else mark_untested(study, describe_untested_fit(test["chi2"]))


def _test_regularization(
    problem: Problem, data: Dataset, estimate: Estimate, statistical_cov: Array
) -> Chi2:
    """Return the chi-square of the refolded result; it has no ndf without regularization."""
    bin_mask = problem.measured_bin_mask
    if estimate.smearing is None:
        return Chi2(0)
    parameter_count = np.trace(to_array(estimate.smearing))
    if min(problem.truth_bin_mask.sum(), bin_mask.sum()) - parameter_count < MIN_INFORMATIVE_NDF:
        return Chi2(0)
    folding = safe_divide(to_dense(problem.matrix), problem.acceptance[:, None])
    bias_cov = folding @ estimate.sum_covariances(["regularization"]) @ folding.T
    cov = statistical_cov + _compute_systematic_cov(problem, data, estimate)
    bias_ratios = safe_divide(np.diag(bias_cov), np.diag(statistical_cov))[bin_mask]
    if bias_ratios.mean() <= MAX_FOLDED_BIAS_SIGMAS**2:
        cov += bias_cov
    residual = data.values - estimate.expected
    chi2, _ = compute_chi2(residual[bin_mask], cov[np.ix_(bin_mask, bin_mask)])
    return Chi2(chi2, max(float(bin_mask.sum() - parameter_count), 1.0))


def _compute_statistical_cov(
    problem: Problem, data: Dataset, truth: Array, expected: Array
) -> Array:
    """Return the statistical covariance of ``data - expected``, for the folded `truth`."""
    bin_mask = problem.likelihood_bin_mask
    model_variances = problem.background.variances + problem.compute_fold_variances(truth)
    if data.cov is not None:
        return (data.cov + np.diag(model_variances)) * np.outer(bin_mask, bin_mask)
    # Observed variances are too small where the data fluctuate down, so expected ones are used.
    # The variance of one more event allows for the Poisson tail in bins with few events.
    data_variances = build_expected_dataset(expected, data).variances
    data_variances = data_variances + estimate_event_weights(data) ** 2
    return np.diag((data_variances + model_variances) * bin_mask)


def _compute_systematic_cov(problem: Problem, data: Dataset, estimate: Estimate) -> Array:
    """Return the covariance of the residuals that the systematics leave after refolding."""
    nominal_expected = problem.fold(estimate.values, data.values) + problem.background.values
    rows = [np.zeros(nominal_expected.size)]
    for systematic in problem.systematics:
        truth_shifts, residual_shifts = estimate.shifts[systematic.name], []
        if systematic.combine == ENVELOPE:
            truth_shifts = truth_shifts / compute_envelope_factors(truth_shifts)
        for variation, truth_shift in zip(systematic.variations, truth_shifts, strict=False):
            varied_problem = problem.apply_variation(variation)
            data_shift = problem.compute_data_shift(variation, data)
            signal = varied_problem.fold(estimate.values + truth_shift, data.values + data_shift)
            expected = signal * variation.signal_scale + varied_problem.background.values
            residual_shifts.append(data_shift - (expected - nominal_expected))
        combined = combine_shifts(np.array(residual_shifts), systematic.combine)
        rows += list(combined * problem.measured_bin_mask / np.sqrt(len(systematic.variations)))
    return np.transpose(rows) @ rows


def _join_binnings(problem: Problem) -> Binning:
    """Return the measured binning, or an axis of bin indices if there are several channels."""
    if len(problem.channels) == 1:
        return problem.channels[0].binning
    label = f"Measured bin number ({', then '.join(problem.channel_names)})"
    return Binning((Axis(np.arange(problem.measured_bin_count + 1.0), "index", label=label),))


@report_progress("Study bottom_line")
def bottom_line(
    unfolder: Unfolder,
    data: DataLike,
    *,
    cov: HistogramLike | None = None,
    prediction: HistogramLike | Mapping[str, HistogramLike] | None = None,
    level: float = 0.01,
) -> Study:
    """Test that unfolding does not increase the power to discriminate a model from the data.

    The test fails if the result rejects a model at `level`, with a chi-square above 1.1 times that
    between the data and the folded model, plus one. Both omit the systematics and the statistics
    of the simulation.

    Parameters
    ----------
    prediction
        The model's truth spectrum in expected entries, or ``{label: spectrum}``. The default is
        the simulated spectrum, scaled to the data.

    Returns
    -------
    Study
        With ``chi2_measured`` and ``chi2_unfolded``, one number for each model.
    """
    check_open_interval("level", level, 0, 1)
    dataset = enable_errors(unfolder).read(data, cov)
    unfolder = remove_systematics(enable_errors(unfolder), response_errors=None)
    problem = unfolder.problem
    models = _resolve_models(prediction, problem, dataset)
    estimate = get_estimate(unfolder.unfold(dataset))
    measured_chi2 = [_compute_measured_chi2(problem, dataset, model) for model in models.values()]
    unfolded_chi2 = [
        compute_ridge_chi2(estimate.values - model, estimate.cov) for model in models.values()
    ]
    chi2_limits = CHI2_TOLERANCE_FACTOR * np.array(measured_chi2) + CHI2_TOLERANCE_OFFSET
    ratios = np.array(unfolded_chi2) / chi2_limits
    is_failed = (ratios > 1) & [chi2.p_value < level for chi2 in unfolded_chi2]
    worst_index, labels = int(np.lexsort([ratios, is_failed])[-1]), list(models)
    columns = {
        "model": labels,
        "chi2 measured": np.round(measured_chi2, 2),
        "bins": [chi2.ndf for chi2 in measured_chi2],
        "chi2 unfolded": np.round(unfolded_chi2, 2),
        "ndf": np.round([chi2.ndf for chi2 in unfolded_chi2], 1),
    }
    chi2_by_label = {"Measured": measured_chi2, "Unfolded": unfolded_chi2}
    study = Study(
        not is_failed.any(),
        f"The chi2 between the data and the {labels[worst_index]} is "
        f"{measured_chi2[worst_index]:.1f} before unfolding and "
        f"{unfolded_chi2[worst_index]:.1f} after.",
        {"chi2_measured": np.array(measured_chi2), "chi2_unfolded": np.array(unfolded_chi2)},
        Table("Bottom-line test", columns),
        defer_plot("draw_chi2_comparison", labels, chi2_by_label),
    )
    # The default model is scaled to the data, which takes one degree of freedom.
    if min(measured_chi2[0].ndf, int(problem.truth_bin_mask.sum())) <= int(prediction is None):
        return mark_untested(study, "The comparison with the model has no degrees of freedom.")
    return study


def _resolve_models(
    prediction: HistogramLike | Mapping[str, HistogramLike] | None, problem: Problem, data: Dataset
) -> dict[str, Array]:
    if prediction is None:
        label = "simulation" if problem.has_simulated_truth else "flat spectrum"
        return {label: AsimovDataset.from_simulation(problem, problem, data).truth}
    predictions = prediction if isinstance(prediction, Mapping) else {"prediction": prediction}
    return {
        str(label): read_bins(spectrum, problem.truth_binning, "prediction", "truth")[0]
        for label, spectrum in predictions.items()
    }


def _compute_measured_chi2(problem: Problem, data: Dataset, truth: Array) -> Chi2:
    """Return the chi-square between `data` and the folded `truth`."""
    cov = np.diag(data.variances) if data.cov is None else data.cov
    # An empty bin has the variance of one event.
    cov = cov + np.diag((data.variances == 0) * estimate_event_weights(data) ** 2)
    problem = scale_to_fitted_rates(problem, data)
    residual = problem.subtract_background(data.values) - problem.fold(truth, data.values)
    bin_mask = problem.measured_bin_mask
    return Chi2(*compute_chi2(residual[bin_mask], cov[np.ix_(bin_mask, bin_mask)]))
