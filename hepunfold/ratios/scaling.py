"""Feature preprocessing for the networks: clipping, arcsinh compression and ZCA whitening."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hepunfold.linalg import compute_matrix_power, safe_divide
from hepunfold.typing import Array, Record

BATCH_SIZE = 2048  # the activations of this many events fit in the processor's cache
# Subsamples of these sizes determine the whitening and the compression precisely enough.
MAX_WHITENING_EVENTS, MAX_COMPRESSION_EVENTS = 100_000, 10_000
WHITENING_RIDGE = 1e-6  # prevents amplifying the rounding errors of a redundant feature

# Compression distorts linear relations between features, so it must raise the Gaussian log
# likelihood by this many nats per event.
MIN_COMPRESSION_IMPROVEMENT = 0.2
COMPRESSION_SCALE_GRID = np.array([3, 1, 0.3, 0.1, 0.02])  # in median absolute deviations


@dataclass(frozen=True)
class FeatureScaler:
    """The transform ``(arcsinh((clip(x) - center) / scale) - mean) @ whitening``.

    Clipping to the training range keeps every ratio finite. The arcsinh compresses heavy tails,
    and is skipped for a feature whose `compression_scale` is zero.
    """

    low: Array
    high: Array
    compression_center: Array
    compression_scale: Array
    mean: Array
    whitening: Array

    @classmethod
    def fit(cls, events: Array, rng: np.random.Generator) -> Self:
        """Estimate the transform from ``events[event, feature]``."""
        feature_count = events.shape[1]
        subsample = events[rng.permutation(len(events))[:MAX_WHITENING_EVENTS]]
        centers, scales = np.transpose(
            [_select_compression(column) for column in subsample[:MAX_COMPRESSION_EVENTS].T]
        )
        compressor = cls(
            low=events.min(0),
            high=events.max(0),
            compression_center=centers,
            compression_scale=scales,
            mean=np.zeros(feature_count),
            whitening=np.eye(feature_count),
        )
        compressed = compressor.transform(subsample)
        return replace(
            compressor, mean=compressed.mean(0), whitening=_compute_whitening_matrix(compressed)
        )

    def transform(self, events: Array) -> Array:
        """Return the transformed `events`, whose last axis indexes the features."""
        compressed = np.clip(events, self.low, self.high)
        for index in np.flatnonzero(self.compression_scale):
            centered = compressed[..., index] - self.compression_center[index]
            compressed[..., index] = np.arcsinh(centered / self.compression_scale[index])
        return (compressed - self.mean) @ self.whitening

    def transform_in_batches(self, events: Array) -> Iterator[Array]:
        """Yield the transformed `events` as float32 arrays of at most `BATCH_SIZE` rows."""
        for batch in np.array_split(events, 1 + len(events) // BATCH_SIZE):
            yield self.transform(batch).astype(np.float32)

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        return {
            "low": self.low,
            "high": self.high,
            "anchor": self.compression_center,
            "knee": self.compression_scale,
            "mean": self.mean,
            "whitening": self.whitening,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        return cls(
            low=record["low"],
            high=record["high"],
            compression_center=record["anchor"],
            compression_scale=record["knee"],
            mean=record["mean"],
            whitening=record["whitening"],
        )


def _select_compression(column: Array) -> tuple[float, float]:
    """Return the (center, scale) that maximizes the Gaussian likelihood, or (0, 0) for none."""
    values = np.unique(column)  # repeated values would favor an arbitrarily small scale
    best_improvement, best_compression = MIN_COMPRESSION_IMPROVEMENT, (0.0, 0.0)
    if len(values) <= 2:  # any monotonic transform of a binary feature is affine
        return best_compression
    median = np.median(values)
    median_deviation = np.median(np.abs(values - median))
    for center in (median, values[0], values[-1]):
        for scale in median_deviation * COMPRESSION_SCALE_GRID:
            u = (values - center) / scale
            mean_log_jacobian = -np.log1p(u * u).mean() / 2
            improvement = np.log(u.std() / np.arcsinh(u).std()) + mean_log_jacobian
            if improvement > best_improvement:
                best_improvement, best_compression = improvement, (center, scale)
    return best_compression


def _compute_whitening_matrix(events: Array) -> Array:
    """Return the matrix that standardizes and decorrelates; it maps a constant feature to 0."""
    sigma = events.std(0) * (np.ptp(events, axis=0) > 0)
    standardized = safe_divide(events - events.mean(0), sigma)
    correlation = standardized.T @ standardized / len(events) + WHITENING_RIDGE * np.eye(len(sigma))
    return safe_divide(compute_matrix_power(correlation, -0.5), sigma[:, None])
