"""A scan of the regularization parameter, with a recommended value."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.errors import InputError, check_count
from hepunfold.linalg import safe_divide
from hepunfold.linear.system import LinearSystem
from hepunfold.linear.systematic_shifts import propagate_systematics
from hepunfold.methods.iterative import MAX_ITERATIONS, Iterative
from hepunfold.parallel import map_in_order
from hepunfold.problem import Dataset
from hepunfold.progress import report_progress
from hepunfold.studies import unfolder_variants
from hepunfold.studies.bias import compute_biases
from hepunfold.studies.deviations import apply_error_floor, compute_data_chi2, compute_pulls
from hepunfold.studies.pseudo_data import AsimovDataset, build_expected_dataset
from hepunfold.studies.reweighting_fit import fit_truth_weights
from hepunfold.studies.shapes import ShapeLike, ShapesLike, resolve_shapes
from hepunfold.studies.study import Study, defer_plot
from hepunfold.table import Table
from hepunfold.typing import Array, DataLike, Executor, HistogramLike
from hepunfold.unfolder import Unfolder

TITLE = "Regularization scan"
# The default grids are approximately logarithmic.
ITERATION_GRID = 1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 50, 100
LENGTH_GRID = np.geomspace(0.01, 2, 12).round(3)  # in units of the axis range
RANK_GRID_SIZE = 24
TAU_GRID_SIZE = 17
TAU_GRID_DECADES = 2  # on either side of the automatic value


class _FiguresOfMerit(NamedTuple):
    """One value for each grid point. The relative ones are truth-weighted RMS over the bins."""

    relative_uncertainty: Array
    relative_bias: Array
    max_bias_pull: Array
    refolded_chi2: Array


@report_progress("Study scan")
def scan(
    unfolder: Unfolder,
    data: DataLike,
    *,
    cov: HistogramLike | None = None,
    option: str | None = None,
    values: ArrayLike | None = None,
    shapes: ShapesLike | None = None,
    size: float = 0.2,
    executor: Executor | None = None,
) -> Study:
    """Compare the uncertainty with the bias, for each value of the regularization parameter.

    A value is admissible if no bias exceeds the total uncertainty, in any bin, for the truth of
    `non_closure` and for the `shapes` of `stress`. The admissible value with the smallest
    ``sum (uncertainty^2 + non-closure^2) / truth`` is recommended. If none is admissible, the
    value with the smallest maximum bias is. The uncertainty excludes the source
    ``"regularization"``, which estimates the same bias. The study has no verdict.

    Parameters
    ----------
    option, values
        The default is the method's ``iterations``, ``k``, ``tau`` or ``length``, on a logarithmic
        grid.

    Returns
    -------
    Study
        With ``option`` and its ``recommended`` value, which are None for a method without
        regularization, and for each of the ``values``: the relative ``uncertainty``, ``bias`` and
        ``total``, and the ``largest_bias`` in units of the uncertainty.
    """
    unfolder = unfolder_variants.remove_executor(unfolder_variants.enable_errors(unfolder))
    unfolder = unfolder_variants.remove_bias_uncertainty(unfolder)
    problem, dataset = unfolder.problem, unfolder.read(data, cov)
    option = option or next(reversed(unfolder_variants.list_regularization_options(unfolder)), None)
    if option is None:
        summary = f"The method {unfolder.method} has no regularization parameter."
        return Study(None, summary, {"option": None, "recommended": None}, Table(TITLE, {}))
    grid = np.unique(_build_default_grid(unfolder, dataset, option) if values is None else values)
    if grid.size < 2 or grid.dtype.kind not in "iuf":
        raise InputError(f"values must hold two or more different numbers, not {values!r}.")
    all_shapes = [
        fit_truth_weights(problem, dataset),
        *resolve_shapes(shapes, problem, size).values(),
    ]
    uncertainty, bias, max_pull, chi2 = _compute_figures_of_merit(
        unfolder, dataset, all_shapes, option, grid, executor
    )

    total = np.hypot(uncertainty, bias)
    best_index, reason = _select_grid_point(total, max_pull)
    recommended = grid[best_index].item()
    curves = {"Uncertainty": 100 * uncertainty, "Non-closure": 100 * bias, "Total": 100 * total}
    columns = {
        option: grid,
        **{f"{label.lower()} [%]": curve.round(3) for label, curve in curves.items()},
        "largest bias / uncertainty": max_pull.round(2),
        "refolded chi2": chi2.round(1),
    }
    numbers = {
        "option": option,
        "recommended": recommended,
        "values": grid,
        "largest_bias": max_pull,
        "uncertainty": uncertainty,
        "bias": bias,
        "total": total,
    }
    return Study(
        None,
        f"{option} = {recommended:.3g} is recommended: {reason}.",
        numbers,
        Table(TITLE, columns),
        defer_plot("draw_regularization_scan", option, grid, curves, max_pull, recommended),
    )


def _select_grid_point(total_errors: Array, max_pulls: Array) -> tuple[int, str]:
    """Return the index of the recommended value, and the reason for it."""
    is_admissible = max_pulls <= 1
    if is_admissible.any():
        reason = (
            "it has the smallest total error of the values whose bias is within the uncertainty"
        )
        return int(np.where(is_admissible, total_errors, np.inf).argmin()), reason
    reason = (
        f"no value keeps the bias within the uncertainty, and its {max_pulls.min():.1f} is closest"
    )
    return int(max_pulls.argmin()), reason


def _build_default_grid(unfolder: Unfolder, data: Dataset, option: str) -> ArrayLike:
    if option == "iterations":
        return ITERATION_GRID
    if option == "length":
        return LENGTH_GRID
    if option == "k":
        problem = unfolder.problem
        max_rank = min(problem.truth_bin_mask.sum(), problem.measured_bin_mask.sum())
        return np.geomspace(1, max_rank, RANK_GRID_SIZE).round().astype(int)
    if option != "tau":
        raise InputError(f"option={option!r} has no default grid. Give the values to scan.")
    # The likelihood's tau corresponds to the square of the others, so it spans twice the decades.
    is_profile = unfolder.method == "profile"
    decades = 2 * TAU_GRID_DECADES if is_profile else TAU_GRID_DECADES
    automatic = unfolder_variants.disable_errors(unfolder).replace(
        tau="sure" if is_profile else None
    )
    central_tau = automatic.unfold(data).diagnostics["tau"] or 1
    taus = central_tau * np.logspace(-decades, decades, TAU_GRID_SIZE)
    return [float(f"{tau:.2g}") for tau in taus]


def _compute_figures_of_merit(
    unfolder: Unfolder,
    data: Dataset,
    shapes: Sequence[ShapeLike],
    option: str,
    grid: Array,
    executor: Executor | None,
) -> _FiguresOfMerit:
    """Unfold `data` and the Asimov data of each shape at each grid point.

    The first shape describes the data, and its bias is compared with their errors. The others are
    compared with the errors of the simulated spectrum.
    """
    problem = unfolder.problem
    asimov_datasets = [AsimovDataset.from_shape(shape, problem, data) for shape in shapes]
    nominal_data = AsimovDataset.from_simulation(problem, problem, data).data
    data_systematic: Array | float = 0.0
    nominal_systematic: Array | float = 0.0
    if option == "iterations" and isinstance(unfolder.estimator, Iterative):
        # One pass for each variation gives its shifts at all grid points.
        data_systematic = _compute_systematic_errors(unfolder, data, grid, executor)
        nominal_systematic = _compute_systematic_errors(
            unfolder_variants.remove_data_variations(unfolder), nominal_data, grid, executor
        )
        unfolder = unfolder.replace(problem=problem.without_systematics())

    evaluate = partial(_evaluate_grid_point, unfolder, data, nominal_data, asimov_datasets, option)
    outputs = zip(
        *map_in_order(evaluate, grid.tolist(), executor, "Scanning the regularization"), strict=True
    )
    data_errors, nominal_errors, biases, chi2 = map(np.array, outputs)
    data_errors = np.hypot(data_errors, data_systematic)
    nominal_errors = np.hypot(nominal_errors, nominal_systematic)

    # Axes: [grid point, shape, truth bin].
    reference_errors = np.stack(
        [apply_error_floor(data_errors, problem, data)]
        + [apply_error_floor(nominal_errors, problem, nominal_data)] * (len(shapes) - 1),
        axis=1,
    )
    bin_mask = np.isfinite(reference_errors[0, 0])
    truth = np.abs(asimov_datasets[0].truth[bin_mask])

    def compute_relative_rms(deviations: Array) -> Array:
        return np.sqrt(safe_divide(deviations[:, bin_mask] ** 2, truth).sum(1) / truth.sum())

    return _FiguresOfMerit(
        relative_uncertainty=compute_relative_rms(data_errors),
        relative_bias=compute_relative_rms(biases[:, 0]),
        max_bias_pull=np.nanmax(np.abs(compute_pulls(biases, reference_errors)), (1, 2)),
        refolded_chi2=chi2,
    )


def _evaluate_grid_point(
    unfolder: Unfolder,
    data: Dataset,
    nominal_data: Dataset,
    asimov_datasets: list[AsimovDataset],
    option: str,
    value: float,
) -> tuple[Array, Array, Array, float]:
    """Return the errors for `data` and `nominal_data`, the biases, and the refolded chi-square."""
    unfolder = unfolder_variants.set_regularization(unfolder, {option: value})
    unfolder = unfolder_variants.freeze_regularization(unfolder, data)
    result = unfolder.unfold(data)
    nominal_result = unfolder_variants.remove_data_variations(unfolder).unfold(nominal_data)
    biases = compute_biases(unfolder, asimov_datasets)
    chi2 = compute_data_chi2(unfolder.problem, data, build_expected_dataset(result.folded, data))
    return result.errors.ravel(), nominal_result.errors.ravel(), biases, chi2


def _compute_systematic_errors(
    unfolder: Unfolder, data: Dataset, iteration_counts: Array, executor: Executor | None
) -> Array:
    """Return the total systematic error after each iteration count, as [count, truth bin]."""
    for iteration_count in iteration_counts.tolist():
        check_count("iterations", iteration_count, 1, MAX_ITERATIONS)
    value_unfolder = unfolder_variants.disable_errors(unfolder)
    method = value_unfolder.estimator
    assert isinstance(method, Iterative)
    solve = partial(_collect_iterates, method, iteration_counts.tolist())
    system = LinearSystem.from_problem(value_unfolder.problem, data, method.roounfold_bins)
    values = solve(system)[:, : system.truth_bin_count]
    systematics = unfolder.prepare_systematics(data).systematics
    shifts = propagate_systematics(solve, system, values, systematics, data, executor)
    return np.sqrt(sum((np.mean(rows**2, 0) for rows in shifts.values()), np.zeros_like(values)))


def _collect_iterates(
    method: Iterative, iteration_counts: list[int], system: LinearSystem
) -> Array:
    iterates = enumerate(islice(method.iterate(system), max(iteration_counts)), 1)
    return np.stack([values for count, values in iterates if count in iteration_counts], -2)
