"""Add a source of uncertainty to a finished estimate: to its covariance, samples and intervals."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hepunfold.binning import Binning
from hepunfold.covariance import compute_covariance_root
from hepunfold.errors import InputError
from hepunfold.inputs import read_histogram
from hepunfold.inputs.covariance import read_covariance
from hepunfold.result.estimate import Estimate, IntervalFunction
from hepunfold.result.intervals import widen_limits
from hepunfold.result.lineage import Dependency, InputSummary, Origin, create_generator
from hepunfold.result.mappings import chain_mappings
from hepunfold.result.normalizations import find_relative_shifts
from hepunfold.result.transforms import add_relative_uncertainty, draw_source_normals
from hepunfold.statistics import convert_level_to_sigmas
from hepunfold.typing import Array, HistogramLike

type ShiftLike = HistogramLike | tuple[HistogramLike, HistogramLike]


def read_shift(shift: Any, binning: Binning, unconstrained_bins: tuple[int, ...]) -> Array:
    """Return one shift, or the pair (up, down), as rows over the flat bins."""
    if isinstance(shift, int | float | np.number):
        if binning.size > 1:
            raise InputError(
                f"shift must have a value for each bin, not the number {shift!r}. For a relative "
                f"uncertainty, pass {shift!r} * result.values."
            )
        shift = [shift]
    sides = _split_directions(shift, binning)
    rows = np.array(
        [
            read_histogram(side, "shift", validate=False).rebin_to(binning, "truth")[0]
            for side in sides
        ]
    )
    rows[:, list(unconstrained_bins)] = 0
    if not np.isfinite(rows).all():
        raise InputError("shift is NaN or infinite in a bin that is measured.")
    return rows


def read_source_covariance(
    cov: HistogramLike, bin_count: int, unconstrained_bins: tuple[int, ...]
) -> Array:
    """Return the validated covariance over the flat bins, with zeros in the unconstrained ones."""
    if isinstance(cov, np.ndarray | list):
        if np.shape(cov) != (bin_count, bin_count):
            raise InputError(
                f"cov must be a {bin_count} by {bin_count} matrix over values.ravel(), not of "
                f"shape {np.shape(cov)}. For uncorrelated errors, pass np.diag(variances)."
            )
        cov = _clear_bins(np.array(cov, dtype=float), unconstrained_bins)
    return _clear_bins(read_covariance(cov, bin_count), unconstrained_bins)


def add_shift(estimate: Estimate, source: str, rows: Array) -> Estimate:
    """Add a source that shifts all bins by one symmetrized row, or by the rows (up, down)."""
    relative_shifts = find_relative_shifts(rows, estimate.values)
    shifts = {**estimate.shifts, source: rows}
    if relative_shifts is not None and len(rows) == 1:
        scaled = add_relative_uncertainty(estimate, source, float(relative_shifts[0]))
        return replace(scaled, shifts=shifts)
    if relative_shifts is not None:
        normalizations = {**estimate.normalizations, source: relative_shifts}
        estimate = replace(estimate, normalizations=normalizations)
    if (samples := estimate.samples) is not None:
        # The odd and the even part of a pair have the covariance of its two rows.
        factor = rows if len(rows) == 1 else np.array([[1, -1], [1, 1]]) @ rows / 2
        normals = draw_source_normals(source, len(samples), len(factor))
        estimate = replace(
            estimate,
            samples=samples + normals @ factor,
            nuisance_samples={**estimate.nuisance_samples, source: normals[:, 0]},
        )
    return _widen_intervals(replace(estimate, shifts=shifts), np.sqrt(np.mean(rows**2, 0)))


def add_covariance(estimate: Estimate, source: str, cov: Array) -> Estimate:
    """Add a source that is independent of all others, in this result and in any other."""
    origin = Origin(estimate.values, {source: cov}, inputs=InputSummary(added_sources=(source,)))
    if (samples := estimate.samples) is not None:
        normals = create_generator(source, estimate.values).standard_normal(samples.shape)
        normals -= normals.mean(0)
        samples = samples + normals @ compute_covariance_root(cov)
    extended = replace(
        estimate,
        covariance_by_source=chain_mappings(estimate.covariance_by_source, {source: cov}),
        samples=samples,
        dependencies=(*estimate.origin_dependencies, Dependency.from_origin(origin)),
    )
    return _widen_intervals(extended, np.sqrt(np.diag(cov)))


def _split_directions(shift: Any, binning: Binning) -> list[HistogramLike]:
    """Return the two shifts of a pair, or else the one shift."""
    is_sequence = isinstance(shift, list | tuple | np.ndarray)
    if not is_sequence or len(shift) != 2:
        return [shift]
    sides = list(shift)
    shapes = {np.shape(side) for side in sides if isinstance(side, list | tuple | np.ndarray)}
    if all(isinstance(side, int | float | np.number) for side in sides):
        return [[side] for side in sides] if binning.size == 1 else [shift]
    return sides if shapes <= {binning.shape, (binning.size,)} else [shift]


def _clear_bins(cov: Array, bins: tuple[int, ...]) -> Array:
    cov[list(bins)] = cov[:, list(bins)] = 0
    return cov


def _widen_intervals(estimate: Estimate, errors: Array) -> Estimate:
    if not estimate.compute_interval:
        return estimate
    widen = partial(_widen_interval, estimate.compute_interval, estimate.values, errors)
    return replace(estimate, compute_interval=widen)


def _widen_interval(
    compute_interval: IntervalFunction, values: Array, errors: Array, level: float
) -> tuple[Array, Array]:
    """Add `errors` to both limits in quadrature. A non-negative limit remains so."""
    limits = compute_interval(level)
    lower, upper = widen_limits(limits, values, convert_level_to_sigmas(level) * errors)
    return np.where(limits[0] >= 0, lower.clip(0), lower), upper
