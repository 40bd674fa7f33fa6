"""The regularization bias for truth spectra that differ from the simulated one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hepunfold.errors import InputError, check_open_interval
from hepunfold.linalg import safe_divide
from hepunfold.methods.goodness_of_fit import compute_goodness_of_fit
from hepunfold.parallel import map_in_order
from hepunfold.problem import Dataset, Problem
from hepunfold.progress import report_progress
from hepunfold.result import Result, get_estimate, replace_estimate
from hepunfold.result.summary import MIN_P_VALUE, MISMATCH_NOTICE
from hepunfold.result.transforms import add_relative_uncertainty
from hepunfold.result.units import is_rescaled
from hepunfold.studies.deviations import (
    apply_error_floor,
    compute_data_chi2,
    compute_pulls,
    find_largest_pull,
)
from hepunfold.studies.pseudo_data import AsimovDataset, read_or_simulate_data
from hepunfold.studies.reweighting_fit import fit_truth_weights
from hepunfold.studies.shapes import ShapeLike, ShapesLike, compute_truth_weights, resolve_shapes
from hepunfold.studies.study import (
    Study,
    build_bin_table,
    defer_plot,
    mark_untested,
    reshape_arrays,
)
from hepunfold.studies.unfolder_variants import (
    disable_errors,
    enable_errors,
    freeze_regularization,
    remove_data_variations,
    remove_executor,
    unfold_values,
)
from hepunfold.typing import Array, DataLike, Executor, HistogramLike
from hepunfold.unfolder import Unfolder

DATA_SHAPE_LABEL = "like the data"


def compute_biases(unfolder: Unfolder, asimov_datasets: Sequence[AsimovDataset]) -> Array:
    """Return ``unfolded - truth``, of shape (datasets, flat truth bins)."""
    unfolder = remove_data_variations(unfolder)
    return np.array(
        [unfold_values(unfolder, asimov.data) - asimov.truth for asimov in asimov_datasets]
    )


@report_progress("Study stress")
def stress(
    unfolder: Unfolder,
    data: DataLike | None = None,
    *,
    cov: HistogramLike | None = None,
    shapes: ShapesLike | None = None,
    size: float = 0.2,
    tolerance: float = 1.0,
) -> Study:
    """Unfold Asimov data of reweighted truths, and compare the bias with the uncertainty.

    Parameters
    ----------
    data
        Sets the size and the event weights of the pseudo-data. The default is the simulation.
    shapes
        ``{label: shape}``. A shape is a truth spectrum of any scale, a function that returns
        weights for the bin centers (an array for each axis), or a reweighted `Response`. The
        default is the shape that the data suggest, and two slopes and a bump on each axis.
    size
        The relative size of the default slopes and bumps.
    tolerance
        The test fails if a bias exceeds this multiple of the total uncertainty of the same
        pseudo-data.

    Returns
    -------
    Study
        With ``biases``, by label and in entries, and ``largest``, in units of the uncertainty.
    """
    check_open_interval("tolerance", tolerance, 0, np.inf)
    unfolder = enable_errors(unfolder)
    problem, reference_data = unfolder.problem, read_or_simulate_data(unfolder, data, cov)
    shapes_by_label = resolve_shapes(shapes, problem, size)
    if shapes is None and data is not None:
        shapes_by_label[DATA_SHAPE_LABEL] = fit_truth_weights(problem, reference_data)
    unfolder = freeze_regularization(remove_data_variations(unfolder), reference_data)
    biases, pulls = {}, {}
    for label, shape in shapes_by_label.items():
        asimov = AsimovDataset.from_shape(shape, problem, reference_data)
        result = unfolder.unfold(asimov.data)
        biases[label] = result.values.ravel() - asimov.truth
        errors = apply_error_floor(result.errors.ravel(), problem, asimov.data)
        pulls[label] = compute_pulls(biases[label], errors)
    numbers = {"biases": reshape_arrays(biases, problem.truth_binning)}
    study = _build_tolerance_study("Stress test", "bias", pulls, tolerance, problem, numbers)
    return _report_mismatch(study, problem, reference_data) if DATA_SHAPE_LABEL in pulls else study


@report_progress("Study prior_dependence")
def prior_dependence(
    unfolder: Unfolder,
    data: DataLike,
    *,
    cov: HistogramLike | None = None,
    shapes: ShapesLike | None = None,
    size: float = 0.2,
    tolerance: float = 1.0,
    executor: Executor | None = None,
) -> Study:
    """Unfold the data with other simulated spectra and the same migration probabilities.

    `shapes`, `size` and `tolerance` are as for `stress`. A shape may also be a string that the
    method accepts as its `prior`, such as ``"flat"``.

    Returns
    -------
    Study
        With ``shifts`` by label, ``largest`` in units of the uncertainty, and the ``shift`` with
        the largest norm, which `with_uncertainty` adds to a result.
    """
    check_open_interval("tolerance", tolerance, 0, np.inf)
    unfolder = enable_errors(unfolder)
    problem, dataset = unfolder.problem, unfolder.read(data, cov)
    priors = {
        label: _resolve_prior(shape, problem)
        for label, shape in resolve_shapes(shapes, problem, size).items()
    }
    result = unfolder.unfold(dataset)
    value_unfolder = remove_executor(freeze_regularization(disable_errors(unfolder), dataset))
    unfold_with_prior = partial(_unfold_with_prior, value_unfolder, dataset)
    values = map_in_order(
        unfold_with_prior, list(priors.values()), executor, "Unfolding with priors"
    )
    shifts = dict(zip(priors, values - result.values.ravel(), strict=True))
    errors = apply_error_floor(result.errors.ravel(), problem, dataset)
    pulls = {label: compute_pulls(shift, errors) for label, shift in shifts.items()}
    largest_label = max(pulls, key=lambda label: np.nansum(pulls[label] ** 2))
    binning = problem.truth_binning
    reshaped_shifts = reshape_arrays(shifts, binning)
    numbers = {"shifts": reshaped_shifts, "shift": reshaped_shifts[largest_label]}
    study = _build_tolerance_study("Prior dependence", "shift", pulls, tolerance, problem, numbers)
    return _report_mismatch(study, problem, dataset)


def _report_mismatch(study: Study, problem: Problem, data: Dataset) -> Study:
    """Name the cause of a failure if the response cannot describe `data` for any truth."""
    if study.passed is False and compute_goodness_of_fit(problem, data).p_value < MIN_P_VALUE:
        return replace(study, summary=f"{MISMATCH_NOTICE} {study.summary}")
    return study


def _resolve_prior(shape: ShapeLike, problem: Problem) -> Array | str:
    """Return the name of a prior unchanged, and convert any other shape to truth weights."""
    if isinstance(shape, str) and shape.isidentifier():  # any other string is a file path
        return shape
    return compute_truth_weights(shape, problem)


def _unfold_with_prior(unfolder: Unfolder, data: Dataset, prior: Array | str) -> Array:
    if isinstance(prior, str):
        return unfold_values(unfolder.replace(prior=prior), data)
    # The shape correction is fixed, as the weights do not change the shape inside a bin.
    problem, simulated_truth = unfolder.get_problem(data), unfolder.problem.simulated_truth
    # The total is preserved. A weight of zero would delete a column of the response.
    weights = np.where(prior > 0, prior * simulated_truth.sum() / (prior @ simulated_truth), 1)
    simulations = tuple(
        channel.simulation.reweight(
            weights, problem.fake_model.compute_fake_weights(channel, weights)
        )
        for channel in problem.channels
    )
    reweighted_options: dict[str, Any] = {
        name: value * weights
        for name, value in unfolder.options.items()
        if name in ("prior", "bias") and isinstance(value, np.ndarray)
    }
    reweighted_problem = problem.replace_simulations(simulations)
    return unfold_values(unfolder.replace(problem=reweighted_problem, **reweighted_options), data)


def _build_tolerance_study(
    title: str,
    quantity: str,
    pulls_by_label: Mapping[str, Array],
    tolerance: float,
    problem: Problem,
    numbers: dict[str, Any],
) -> Study:
    """Return a study that passes if no absolute pull exceeds `tolerance`."""
    binning = problem.truth_binning
    max_pull, location = find_largest_pull(pulls_by_label, binning)
    columns = {label: pulls.round(2) for label, pulls in pulls_by_label.items()}
    note = f"Each {quantity} is in units of the total uncertainty."
    study = Study(
        bool(max_pull <= tolerance),
        f"The largest {quantity} is {max_pull:.2f} of the uncertainty ({location}); "
        f"{tolerance:g} is allowed.",
        numbers | {"largest": max_pull},
        build_bin_table(title, binning, columns, note),
        defer_plot("draw_deviations", binning, pulls_by_label, quantity, tolerance),
    )
    # Shapes are scaled to the data, so they differ only if there are two bins.
    if np.isfinite(list(pulls_by_label.values())).any(0).sum() < 2:
        return mark_untested(study, "With fewer than two truth bins, there is no shape to vary.")
    return study


@report_progress("Study non_closure")
def non_closure(
    unfolder: Unfolder,
    data: DataLike,
    *,
    cov: HistogramLike | None = None,
    reweighted: ShapeLike | None = None,
) -> Study:
    """Estimate the bias of the method for a truth spectrum that describes the data.

    The simulated truth is reweighted until its measured spectrum describes the data.
    That spectrum is unfolded with the nominal response. Its relative difference from the
    reweighted truth, times the result, is the uncertainty. The study has no verdict.

    Parameters
    ----------
    reweighted
        Replaces the fitted reweighting. It is a shape as for `stress`; for event weights, pass a
        `Response` that was filled with them.

    Returns
    -------
    Study
        With ``relative``, ``largest`` in units of the uncertainty, the reweighted ``truth``, and
        the ``shift`` that `with_uncertainty` adds to a result.
    """
    unfolder = enable_errors(unfolder)
    problem, dataset = unfolder.problem, unfolder.read(data, cov)
    shape = fit_truth_weights(problem, dataset) if reweighted is None else reweighted
    nominal = AsimovDataset.from_simulation(problem, problem, dataset)
    asimov = AsimovDataset.from_shape(shape, problem, dataset)
    result = unfolder.unfold(dataset)
    values, errors = result.values.ravel(), result.errors.ravel()
    bias = compute_biases(freeze_regularization(unfolder, dataset), [asimov])[0]
    relative_bias = safe_divide(bias, asimov.truth)
    shift = relative_bias * values
    pulls = compute_pulls(shift, apply_error_floor(errors, problem, dataset))
    max_pull = float(np.abs(np.nan_to_num(pulls)).max())
    chi2_before, chi2_after = (
        compute_data_chi2(problem, dataset, expected.data) for expected in (nominal, asimov)
    )
    binning = problem.truth_binning
    arrays = {"truth": asimov.truth, "relative": relative_bias, "shift": shift}
    columns = {
        "shift": shift,
        "shift [%]": (100 * relative_bias).round(3),
        "in uncertainties": pulls.round(2),
    }
    relative_errors = safe_divide(errors, np.abs(values), np.nan)
    return Study(
        None,
        f"The non-closure is up to {max_pull:.2f} of the uncertainty. Reweighting changes the chi2 "
        f"of simulation against data from {chi2_before:.1f} to "
        f"{chi2_after:.1f} ({problem.measured_bin_mask.sum()} bins).",
        reshape_arrays(arrays, binning) | {"largest": max_pull},
        build_bin_table("Data-driven non-closure", binning, columns),
        defer_plot("draw_non_closure", binning, relative_bias, relative_errors),
    )


def with_uncertainty(result: Result, study: Study, name: str = "non_closure") -> Result:
    """Add the ``shift`` of `non_closure` or `prior_dependence` as a symmetric source.

    Call it before normalizing or scaling the result. Samples and intervals widen accordingly.
    """
    estimate = get_estimate(result)
    if "shift" not in study.numbers or np.shape(study.shift) != result.binning.shape:
        raise InputError(
            f"study must be a non_closure or prior_dependence on the same bins as the result "
            f"(shape {result.binning.shape}), not this {study.title!r}."
        )
    if is_rescaled(result):
        raise InputError("Add the uncertainty before normalizing or scaling the result.")
    if not estimate.sources:
        raise InputError("The result has no uncertainties: it was made with errors=None.")
    if name in estimate.sources:
        raise InputError(f"The result has a source {name!r} already. Pass another name.")
    shift = np.nan_to_num(study.shift).ravel()
    widened = add_relative_uncertainty(estimate, name, safe_divide(shift, estimate.values))
    # A bin whose value is zero has no relative shift, so the absolute one is stored.
    shifts = {**estimate.shifts, name: shift[None]}
    return replace_estimate(
        result, replace(widened, shifts=shifts, log_prob=None, profile=None, history=())
    )
