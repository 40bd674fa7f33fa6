"""Read the data of a problem, and check them against its simulation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.binning import Binning
from hepunfold.errors import InputError
from hepunfold.inputs import Histogram
from hepunfold.inputs.converters import read_counts
from hepunfold.inputs.covariance import read_covariance
from hepunfold.inputs.densities import (
    check_not_density,
    create_density_error,
    is_inverse_to_volumes,
)
from hepunfold.inputs.variances import (
    MISSING_SUMW2_MESSAGE,
    check_exceeds_one_event,
    check_unweighted_counts,
)
from hepunfold.problem.background import check_label_order
from hepunfold.problem.channel import Channel, find_channel_index
from hepunfold.problem.data_replicas import attach_replicas
from hepunfold.problem.dataset import Dataset
from hepunfold.problem.problem import Problem
from hepunfold.typing import Array, BoolArray, DataLike, HistogramLike

# An array with datasets along its first axis, or one such array for each channel.
type BatchLike = ArrayLike | Mapping[str, ArrayLike]


def read_dataset(data: DataLike, cov: DataLike | None, problem: Problem) -> Dataset:
    """Read one dataset. `cov` is one matrix, or a matrix for each of some channels."""
    histograms = [
        read_counts(source, "data") for source in _split_by_channel(data, problem, "data")
    ]
    values, variances = np.concatenate(
        [
            _read_channel_data(histogram, channel, problem.truth_binning)
            for histogram, channel in zip(histograms, problem.channels, strict=True)
        ],
        axis=1,
    )
    name = histograms[0].name
    if not values.any():
        raise InputError(f"{name} is empty within the measured range.")

    for histogram, channel in zip(histograms, problem.channels, strict=True):
        check_label_order(histogram, channel, problem.backgrounds)
        has_covariance = channel.name in cov if isinstance(cov, Mapping) else cov is not None
        check_not_density(histogram, channel.binning, has_covariance=has_covariance)
        if not has_covariance:
            bins = channel.bin_slice
            check_exceeds_one_event(values[bins], variances[bins], histogram.name)
            if problem.has_simulated_truth:
                _check_shape_is_not_density(values[bins], channel, histogram.name)

    if cov is None or isinstance(cov, Mapping):
        matrix = _read_block_covariance(cov, histograms, variances, problem)
    else:
        matrix = _read_joint_covariance(cov, histograms, problem)
    if matrix is None:
        dataset = Dataset(values, _complete_variances(values, variances, name))
    elif np.isnan(matrix).any():
        raise InputError(
            f"The data of a channel {MISSING_SUMW2_MESSAGE}, or pass its covariance too."
        )
    else:
        dataset = Dataset(values, np.diag(matrix).copy(), matrix)
    return attach_replicas(dataset, histograms, problem.channels)


def _split_by_channel(argument: object, problem: Problem, role: str) -> list[Any]:
    names = list(problem.channel_names)
    if not names:
        return [argument]
    if not isinstance(argument, Mapping) or set(argument) != set(names):
        raise InputError(f"Pass the {role} as a dict with the channels {names} as its keys.")
    return [argument[name] for name in names]


def _read_channel_data(
    histogram: Histogram, channel: Channel, truth_binning: Binning
) -> tuple[Array, Array]:
    """Return the values and the variances of `histogram` in the bins of `channel`."""
    binning = channel.binning
    try:
        values, variances = histogram.rebin_to(binning, "measured")
    except InputError as error:
        if histogram.map_cells_to_bins(truth_binning) is None:
            raise
        raise InputError(
            f"{error} It matches the truth side: if the matrix is transposed, "
            "specify truth_axes (--truth-axes)."
        ) from None
    if binning.flow or any(np.isinf(axis.edges).any() for axis in binning.axes):
        is_missing = histogram.get_missing_flow_mask(binning) & (channel.simulation.measured != 0)
        if is_missing.any():
            raise InputError(
                f"{histogram.name} has no flow bins, but the response expects entries in "
                f"{binning.describe(is_missing.argmax())}. Pass data with flow bins, or use "
                "flow=False."
            )
    return values, variances


def _check_shape_is_not_density(values: Array, channel: Channel, name: str) -> None:
    """Raise an `InputError` if fractional data follow the simulation per bin volume."""
    if np.array_equal(values, np.rint(values)):
        return
    simulated = channel.simulation.measured
    is_filled = (values > 0) & (simulated > 0)
    ratios = values[is_filled] / simulated[is_filled]
    if is_inverse_to_volumes(ratios, channel.binning.volumes[is_filled]):
        raise create_density_error(name, "it follows the simulation divided by the bin widths")


def _complete_variances(values: Array, variances: Array, name: str) -> Array:
    """Replace unknown variances by Poisson variances, and check the result."""
    is_unknown = np.isnan(variances)
    if is_unknown.any():
        remedy = ", or pass cov=. Pass Asimov data as an array"
        check_unweighted_counts(values[is_unknown], name, remedy)
        variances = np.where(is_unknown, values, variances)
    if not variances.any():
        raise InputError(f"{name} has errors of zero. Set them, or pass cov=.")
    return variances


def _read_joint_covariance(
    cov: HistogramLike, histograms: Sequence[Histogram], problem: Problem
) -> Array:
    """Read one matrix over the concatenated bins of `histograms`, and merge it like the data."""
    bin_count = problem.measured_bin_count
    target_bins = []
    for histogram, channel in zip(histograms, problem.channels, strict=True):
        channel_bins = histogram.map_bins(channel.binning)
        is_in_range = channel_bins < channel.binning.size
        target_bins.append(np.where(is_in_range, channel_bins + channel.bin_slice.start, bin_count))
    binnings = (channel.binning for channel in problem.channels)
    channels = list(zip(histograms, binnings, strict=True))
    return read_covariance(cov, bin_count, np.concatenate(target_bins), channels)


def _read_block_covariance(
    cov_by_channel: Mapping[str, HistogramLike] | None,
    histograms: Sequence[Histogram],
    variances: Array,
    problem: Problem,
) -> Array | None:
    """Return the block-diagonal covariance, or None if neither argument has correlations.

    A channel's block is that of `cov_by_channel`, or else that of its histogram, or else diagonal.
    """
    blocks = {}
    for name, source in (cov_by_channel or {}).items():
        index = find_channel_index(problem.channels, name)
        binning = problem.channels[index].binning
        data = histograms[index]
        blocks[index] = read_covariance(
            source, binning.size, data.map_bins(binning), [(data, binning)]
        )
    for index, (histogram, channel) in enumerate(zip(histograms, problem.channels, strict=True)):
        if index in blocks:
            continue
        if (block := histogram.rebin_covariance(channel.binning)) is not None:
            blocks[index] = read_covariance(block, channel.binning.size)
    if not blocks and cov_by_channel is None:
        return None
    matrix = np.diag(variances)
    for index, block in blocks.items():
        bins = problem.channels[index].bin_slice
        matrix[bins, bins] = block
    return matrix


def read_batch(counts: BatchLike, variances: BatchLike | None, problem: Problem) -> Dataset:
    """Read datasets along a first axis. Without `variances` they are Poisson counts."""
    values = _read_batch_array(counts, "counts", problem)
    is_empty = ~values.any(1)
    if is_empty.any():
        raise InputError(f"Dataset {is_empty.argmax()} is empty.")
    if variances is None:
        flat_variances = np.abs(values)
    else:
        flat_variances = _read_batch_array(variances, "variances", problem)
    if flat_variances.shape != values.shape or flat_variances.min() < 0:
        raise InputError("The variances must have the shape of the counts and not be negative.")
    index = int(values.sum(1).argmin())
    check_exceeds_one_event(values[index], flat_variances[index], f"Dataset {index}")
    if variances is None:
        for channel in problem.channels:
            first_dataset = read_counts(values[0, channel.bin_slice], "first dataset")
            check_not_density(first_dataset, channel.binning)
    return Dataset(values, flat_variances)


def _read_batch_array(argument: BatchLike, role: str, problem: Problem) -> Array:
    """Return an array of shape (datasets, measured bins of all channels)."""
    flat_arrays = []
    sources = _split_by_channel(argument, problem, role)
    for source, channel in zip(sources, problem.channels, strict=True):
        binning = channel.binning
        try:
            array = np.asarray(source, dtype=float)
        except TypeError, ValueError:
            raise InputError(
                f"The {role} must be one array of shape (datasets, *{binning.shape}). "
                "Stack the values() of histograms, and pass their variances() as variances=."
            ) from None
        if array.shape[1:] not in (binning.shape, (binning.size,)) or not len(array):
            raise InputError(
                f"The {role} have shape {array.shape}; expected (datasets, *{binning.shape})."
            )
        if not np.isfinite(array).all():
            raise InputError(f"The {role} hold NaN or infinity.")
        flat_arrays.append(array.reshape(len(array), -1))
    return np.concatenate(flat_arrays, axis=1)


def check_data_are_modeled(data: Dataset, problem: Problem, max_unexpected: float) -> None:
    """Raise an `InputError` if the data lie in bins where the model predicts nothing."""
    has_signal = problem.measured_bin_mask
    if has_signal.all():
        return
    magnitudes = np.abs(data.mean_dataset.values)
    is_modeled = has_signal | (problem.simulated_measured != 0) | (problem.background.values != 0)
    unmodeled_counts = magnitudes * ~is_modeled
    if unmodeled_counts.sum() > max_unexpected * magnitudes.sum():
        raise InputError(
            f"{unmodeled_counts.sum() / magnitudes.sum():.1%} of the data lies where no signal, "
            "fakes or background are expected, most in bin "
            f"{_describe_measured_bin(problem, int(unmodeled_counts.argmax()))}; max_unexpected is "
            f"{max_unexpected:g}. Narrow the measured range, or add the missing background."
        )
    if not magnitudes[has_signal].any():
        raise InputError("The data are empty in every bin with simulated signal.")


def list_ignored_counts(data: Dataset, used_bin_mask: BoolArray) -> dict[int, float]:
    """Return the nonzero data outside `used_bin_mask`, by flat bin index."""
    indices = np.flatnonzero(~used_bin_mask & (data.values != 0))
    return {int(index): float(data.values[index]) for index in indices}


def _describe_measured_bin(problem: Problem, index: int) -> str:
    channel = next(channel for channel in problem.channels if index < channel.bin_slice.stop)
    description = channel.binning.describe(index - channel.bin_slice.start)
    return f"{description} of {channel.name}" if channel.name else description
