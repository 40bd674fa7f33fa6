"""Select the truth bins from limits on their purity and their statistical error."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.binning.binning import NO_BIN
from hepunfold.binning.cells import find_cell_ranges, rebin_covariance
from hepunfold.binning.partition import Migrations, PartitionSearch, find_layers
from hepunfold.errors import InputError, check_number, check_open_interval, warn
from hepunfold.linalg import safe_divide
from hepunfold.matrices import compute_column_sums, list_cells
from hepunfold.methods.initial_estimate import compute_initial_estimate
from hepunfold.methods.invert import Invert
from hepunfold.problem import Dataset, Problem
from hepunfold.problem.background import Background, BackgroundsLike
from hepunfold.problem.builder import build_problem, validate_problem
from hepunfold.problem.channel import create_channels
from hepunfold.problem.dataset_reader import read_dataset
from hepunfold.progress import report_progress
from hepunfold.response import Response
from hepunfold.response.metrics import locate_measured_bins
from hepunfold.typing import Array, BoolArray, DataLike, IndexArray
from hepunfold.unfolder import Unfolder

# Each search is followed by an unfolding, which calibrates the approximate errors of the next.
# After the first few, they are only raised, so that the searches converge.
CALIBRATION_ROUND_COUNT, MAX_ROUND_COUNT = 3, 40
SLICING_ROUND_COUNT = 2  # later searches, which are much faster, only merge slices
MARGIN_PER_ROUND = 0.01  # the errors of failing bins are raised by this much more in each round
MAX_ERROR_STEP = 2  # a bin with a larger or an infinite error is widened in several rounds
MAX_LISTED_BINS = 5  # keeps a message short

_logger = logging.getLogger(__name__)


@report_progress("Optimizing the binning")
def optimize_binning(
    response: Response | Mapping[str, Response | None] | Unfolder,
    data: DataLike | Dataset,
    min_purity: float = 0.5,
    max_relative_error: float = 0.1,
    *,
    background: BackgroundsLike | None = None,
) -> Binning:
    """Merge truth bins into as many bins as a search finds that meet two limits.

    With several axes, each slice has its own edges on the later axes. Categories, and the flow
    bins, are not merged with their neighbors.

    Parameters
    ----------
    response
        A response with fine bins, or ``{channel: response}``. An `Unfolder` gives its responses,
        backgrounds and luminosities.
    data
        The expected or the observed data.
    min_purity
        The lower limit on `Response.purity`.
    max_relative_error
        The upper limit on the statistical error over the value, for unfolding without
        regularization. It includes the statistics of the simulation and of the backgrounds, and
        holds whether or not the measured bins are merged too.
    background
        As for `Unfolder`.

    Returns
    -------
    binning
        The argument for ``response.rebin(truth=binning)`` or ``truth_binning=``.

    Raises
    ------
    InputError
        If no bin meets the limits. If only some cannot, there is a warning.

    Examples
    --------
    >>> response = Response(1e6 * np.eye(4))
    >>> optimize_binning(response, [400, 150, 80, 40]).axes[0].edges
    array([0., 1., 2., 4.])
    """
    if check_number("min_purity", min_purity) > 1:
        raise InputError(f"min_purity must be a fraction from 0 to 1, not {min_purity!r}.")
    check_open_interval("max_relative_error", max_relative_error, 0, np.inf)
    if not isinstance(response, Unfolder):
        problem = validate_problem(build_problem(response, background, ()))
    elif background is None:
        problem = response.problem
    else:
        raise InputError("background needs a hu.Response. An Unfolder has its own backgrounds.")
    dataset = data if isinstance(data, Dataset) else read_dataset(data, None, problem)

    search, truth_bins = _build_search(problem, dataset, min_purity, max_relative_error)
    box_indices, is_failing = _find_best_boxes(search, problem, dataset, truth_bins)
    binning = _build_merged_binning(problem.truth_binning, box_indices)
    if is_failing.any():
        labels = ", ".join(map(binning.describe, np.flatnonzero(is_failing)[:MAX_LISTED_BINS]))
        message = (
            f"{is_failing.sum()} of {binning.size} merged bins miss min_purity={min_purity} or "
            f"max_relative_error={max_relative_error}: {labels}. Loosen the limits, or change the "
            "range of the truth bins."
        )
        if is_failing[box_indices][~search.is_flow].all():
            raise InputError(message)
        warn(message)
    return binning


def _build_search(
    problem: Problem, data: Dataset, min_purity: float, max_relative_error: float
) -> tuple[PartitionSearch, list[IndexArray | None]]:
    """Return the search, and the truth bin that contains each measured bin of each channel."""
    binning, bin_count = problem.truth_binning, problem.truth_binning.size
    extents = np.array(find_cell_ranges(binning.lookup, bin_count))
    truth_bins: list[IndexArray | None] = []
    cells, measured = [], np.zeros(bin_count)
    for channel in problem.channels:
        location = locate_measured_bins(channel.binning, binning) if channel.has_signal else None
        truth_bins.append(location and location[0])
        if location:
            bins, ranges = location
            rows, columns, counts = list_cells(channel.simulation.counts)
            is_inside = bins[rows] < bin_count
            cells.append((bins[rows[is_inside]], columns[is_inside], counts[is_inside]))
            measured += np.bincount(bins, channel.simulation.measured, bin_count + 1)[:-1]
            _extend_ranges(extents, bins[bins < bin_count], ranges[:, :, bins < bin_count])
    if cells:
        migrations = Migrations(*map(np.concatenate, zip(*cells, strict=True)))
    elif min_purity:
        raise InputError(
            f"min_purity={min_purity} needs measured and truth bins on the same axes, but they are "
            f"{problem.channels[0].binning} and {binning}. Pass min_purity=0."
        )
    else:  # every box has a purity of 1
        measured += 1
        migrations = Migrations(np.arange(bin_count), np.arange(bin_count), measured)

    truth = compute_initial_estimate(problem, data)
    signal = compute_column_sums(problem.matrix) * truth
    variances = data.variances + problem.background.variances
    variances_per_entry = safe_divide(variances * problem.acceptance**2, problem.matrix @ truth)
    search = PartitionSearch(
        binning,
        extents,
        migrations,
        measured,
        signal,
        (variances_per_entry @ problem.matrix) * truth,
        min_purity,
        max_relative_error,
    )
    return search, truth_bins


def _extend_ranges(extents: Array, bins: IndexArray, measured_ranges: Array) -> None:
    """Extend the truth `bins` to their measured bins in place, so that a box splits none."""
    for (starts, stops), (measured_starts, measured_stops) in zip(
        extents, measured_ranges, strict=True
    ):
        # Without any common edge, the measured bins are assigned by their centers alone.
        if find_layers(measured_starts, measured_stops).any():
            np.minimum.at(starts, bins, measured_starts)
            np.maximum.at(stops, bins, measured_stops)


def _find_best_boxes(
    search: PartitionSearch, problem: Problem, data: Dataset, truth_bins: list[IndexArray | None]
) -> tuple[IndexArray, BoolArray]:
    """Return the box of each truth bin, and a mask of the boxes that miss a limit."""
    limit, candidates = search.max_relative_error, []
    for round_index in range(MAX_ROUND_COUNT):
        box_indices = search.find_boxes()
        purity, approximate_errors = search.evaluate_boxes(box_indices)
        is_flow = np.bincount(box_indices, ~search.is_flow) == 0
        is_predicted_to_pass = (approximate_errors <= limit) & (purity >= search.min_purity)
        limits = np.where(is_predicted_to_pass & ~is_flow, limit, np.inf)
        errors = _compute_box_errors(problem, data, box_indices, truth_bins, limits)
        is_failing = ~((errors <= limit) & (purity >= search.min_purity) | is_flow)
        candidates.append((box_indices, is_failing))
        _logger.debug("Round %d: %d of %d bins fail", round_index, is_failing.sum(), errors.size)

        is_calibrated: BoolArray = np.isfinite(approximate_errors) & (approximate_errors > 0)
        margin = 1.0
        if round_index >= CALIBRATION_ROUND_COUNT:
            is_calibrated &= is_failing & is_predicted_to_pass
            margin += MARGIN_PER_ROUND * (round_index - CALIBRATION_ROUND_COUNT + 1)
        is_repeated = round_index > 0 and np.array_equal(box_indices, candidates[-2][0])
        is_final = (is_repeated or errors.size == box_indices.size) and not is_failing.any()
        if is_final or not is_calibrated.any():
            break
        targets = margin * np.minimum(errors, MAX_ERROR_STEP * np.fmax(approximate_errors, limit))
        factors = np.divide(targets, approximate_errors, np.ones(errors.size), where=is_calibrated)
        search = replace(search, variances=search.variances * factors[box_indices] ** 2)
        if round_index + 1 == SLICING_ROUND_COUNT:
            search = search.freeze_slices(box_indices)
    return min(candidates, key=lambda item: (item[1][item[0]].sum(), -item[1].size))


def _compute_box_errors(
    problem: Problem,
    data: Dataset,
    box_indices: IndexArray,
    truth_bins: list[IndexArray | None],
    limits: Array,
) -> Array:
    """Return the larger relative error of two inversions: with and without merged measured bins.

    The second is slower, and is skipped if the first already exceeds any of the `limits`.
    """
    errors = _compute_relative_errors(*_merge_problem(problem, data, box_indices, truth_bins))
    if errors is not None and (errors > limits).any():
        return errors
    unmerged_inputs = _merge_problem(problem, data, box_indices, [None] * len(truth_bins))
    if (unmerged_errors := _compute_relative_errors(*unmerged_inputs)) is None:
        return np.full(limits.size, np.inf)
    # Flow bins on the truth side alone are determined only by the unmerged measured bins.
    return unmerged_errors if errors is None else np.maximum(errors, unmerged_errors)


def _merge_problem(
    problem: Problem, data: Dataset, box_indices: IndexArray, truth_bins: list[IndexArray | None]
) -> tuple[Problem, Dataset]:
    """Merge the truth bins into their boxes, and likewise the measured bins where possible."""
    box_count = int(box_indices.max()) + 1
    binnings: list[Binning] = []
    simulations, target_bins = [], []
    for channel, bins in zip(problem.channels, truth_bins, strict=True):
        bin_count = channel.binning.size if bins is None else box_count
        targets = np.arange(bin_count) if bins is None else np.append(box_indices, box_count)[bins]
        simulation = replace(channel.simulation, sub_bins=None)
        simulations.append(simulation.rebin(targets, box_indices, (bin_count, box_count)))
        start = sum(binning.size for binning in binnings)
        target_bins.append(np.where(targets < bin_count, start + targets, -1))
        binnings.append(Binning((Axis.from_size(bin_count),)))
    measured_count = sum(binning.size for binning in binnings)
    measured_targets = np.concatenate(target_bins) % (measured_count + 1)

    def merge_bins(values: Array) -> Array:
        return np.bincount(measured_targets, values, measured_count + 1)[:-1]

    names = problem.channel_names or [""]
    background = Background(
        merge_bins(problem.background.values), merge_bins(problem.background.variances)
    )
    merged_problem = replace(
        problem,
        truth_binning=Binning((Axis.from_size(box_count),)),
        channels=create_channels(
            names, binnings, simulations, problem.luminosity_fractions.tolist()
        ),
        backgrounds={"background": background} if problem.backgrounds else {},
        systematics=(),
        free_rates=(),
    )
    if data.cov is None:
        return merged_problem, Dataset(merge_bins(data.values), merge_bins(data.variances))
    cov = rebin_covariance(data.cov, measured_targets, measured_count)
    return merged_problem, Dataset(merge_bins(data.values), cov.diagonal().copy(), cov)


def _compute_relative_errors(problem: Problem, data: Dataset) -> Array | None:
    """Invert the response, or return None if it is singular. A bin at or below 0 is infinite."""
    method = Invert(problem=problem, seed=0, weighted=False, bias_uncertainty=False)
    if method.is_regularized:
        return None
    estimate = replace(method, weighted=True).unfold(data)
    return safe_divide(np.sqrt(estimate.variances), estimate.values.clip(0), np.inf)


def _build_merged_binning(binning: Binning, box_indices: IndexArray) -> Binning:
    """Return the boxes on the edges that bound any of them, as a plain grid if they form one."""
    box_count = int(box_indices.max()) + 1
    if box_count == binning.size:
        return binning
    cells = np.append(box_indices, NO_BIN)[binning.lookup]
    axes = []
    for index, axis in enumerate(binning.axes):
        is_edge = (
            np.moveaxis(np.diff(cells, axis=index), index, 0).reshape(len(axis) + 1, -1).any(1)
        )
        is_edge[[0, -1]] |= is_edge.sum() < 2 or binning.is_grid
        cells = cells.compress(np.append(True, is_edge), index)
        is_unchanged = is_edge.all() and axis.kind != "index"
        axes.append(axis if is_unchanged or axis.categories else axis.rebin(axis.edges[is_edge]))
    grid = Binning(tuple(axes), binning.flow)
    is_grid = np.array_equal(np.where(cells == NO_BIN, box_count, cells), grid.lookup)
    return grid if is_grid else Binning(tuple(axes), cells=cells)
