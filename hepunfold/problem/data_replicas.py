"""Assemble the bootstrap replicas of the data over the measured bins of all channels."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hepunfold.errors import InputError
from hepunfold.inputs import Histogram
from hepunfold.inputs.replicas import Replicas
from hepunfold.linalg import compute_matrix_power
from hepunfold.problem.channel import Channel, concatenate_channels
from hepunfold.problem.dataset import Dataset
from hepunfold.typing import Array

MIN_UNCOVERED_FRACTION = 1e-6  # a smaller part of a variance is a rounding error


def attach_replicas(
    data: Dataset, histograms: Sequence[Histogram], channels: Sequence[Channel]
) -> Dataset:
    """Return `data` with the replicas of `histograms`, if any of them has replicas."""
    sources = [histogram.replicas for histogram in histograms if histogram.replicas]
    if not sources:
        return data
    if len(streams := sorted({source.stream for source in sources})) > 1:
        raise InputError(
            f"The data of the channels have {' and '.join(streams)}. Fill them with the same "
            "replicas, and the same columns as event."
        )
    deviations = concatenate_channels(
        _build_deviations(data, histogram, channel, len(sources[0].deviations))
        for histogram, channel in zip(histograms, channels, strict=True)
    )
    return replace(data, replicas=Replicas(deviations, streams[0]))


def _build_deviations(
    data: Dataset, histogram: Histogram, channel: Channel, row_count: int
) -> Array:
    """Return fluctuations [row, measured bin] with the covariance of `data` in `channel`.

    The part that the replicas of `histogram` do not cover, if any, is drawn as a normal variable.
    """
    bins, binning = channel.bin_slice, channel.binning
    variances = data.variances[bins]
    if histogram.replicas:
        deviations = _sum_columns(
            histogram.replicas.deviations, histogram.map_bins(binning), binning.size
        )
        covered_variances = histogram.rebin_to(binning, "measured")[1]
    else:
        deviations, covered_variances = np.zeros((row_count, binning.size)), np.zeros(binning.size)
    indices = np.flatnonzero(variances - covered_variances > MIN_UNCOVERED_FRACTION * variances)
    if not indices.size:
        return deviations

    # Equal histograms, such as a control region that two unfoldings share, get equal draws.
    rng = np.random.default_rng(zlib.crc32(data.values[bins].tobytes()))
    normals = rng.standard_normal((row_count, indices.size))
    sigmas = np.sqrt(
        variances - covered_variances,
        where=variances > covered_variances,
        out=np.zeros(binning.size),
    )[indices]
    if data.cov is not None:
        covered = histogram.rebin_covariance(binning) if histogram.replicas else None
        cov = data.cov[bins, bins] - (np.diag(covered_variances) if covered is None else covered)
        correlation = cov[np.ix_(indices, indices)] / np.outer(sigmas, sigmas)
        normals = normals @ compute_matrix_power(correlation, 0.5)
    deviations[:, indices] += sigmas * normals
    return deviations


def _sum_columns(rows: Array, target_bins: Array, bin_count: int) -> Array:
    """Add column i of `rows` to column ``target_bins[i]``; the index `bin_count` drops it."""
    from scipy.sparse import csc_array

    summation = csc_array(
        (np.ones(target_bins.size), target_bins, np.arange(target_bins.size + 1)),
        shape=(bin_count + 1, target_bins.size),
    )
    return (summation @ rows.T)[:-1].T
