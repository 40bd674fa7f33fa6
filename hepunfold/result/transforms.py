"""Transformations of an `Estimate`, with linear error propagation and profiled intervals."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hepunfold.binning import Binning
from hepunfold.covariance import transform_covariance
from hepunfold.errors import InputError
from hepunfold.linalg import safe_divide
from hepunfold.result.bin_maps import BinMap, Normalization, Summation
from hepunfold.result.estimate import Estimate, IntervalFunction
from hepunfold.result.intervals import widen_limits
from hepunfold.result.lineage import build_diagonal_matrix, create_generator, transform_dependencies
from hepunfold.result.normalizations import cancel_normalizations
from hepunfold.result.smearing import normalize_smearing, transform_smearing
from hepunfold.result.source_rescaling import rescale_sources_to_samples
from hepunfold.statistics import convert_level_to_sigmas
from hepunfold.typing import Array, IndexArray

# These diagnostics hold indices of truth bins, so they depend on the binning.
BIN_INDEX_DIAGNOSTICS = "prior_dominated", "at_bound", "degenerate", "empty", "unsimulated"


def scale_bins(estimate: Estimate, factors: Array) -> Estimate:
    """Multiply each bin by its positive factor. Intervals and the smearing matrix are retained."""
    scaled = _propagate_map(
        estimate, Summation.from_factors(factors), lambda spectra: spectra * factors
    )
    if estimate.compute_interval:
        compute_interval = partial(_scale_interval, estimate.compute_interval, factors)
        scaled = replace(scaled, compute_interval=compute_interval)
    if estimate.smearing is not None:
        smearing = factors[:, None] * estimate.smearing * safe_divide(1, factors)
        scaled = replace(scaled, smearing=smearing)
    return scaled


def sum_bins(
    estimate: Estimate, target_indices: IndexArray, volumes: Array, new_volumes: Array
) -> Estimate:
    """Add each bin to its target bin. The target index ``new_volumes.size`` discards a bin.

    The input is a density over `volumes` and the output one over `new_volumes`; both are ones
    for counts.
    """
    factors = volumes / np.append(new_volumes, 1)[target_indices]
    summation = Summation(target_indices, factors, new_volumes.size)
    summed = _profile_bins(_propagate_summation(estimate, summation, summation.apply))
    diagnostics = {
        key: value
        for key, value in summed.diagnostics.items()
        if key not in (*BIN_INDEX_DIAGNOSTICS, "shape_shifts")
    }
    return replace(summed, diagnostics=diagnostics)


def get_slice_indices(binning: Binning, axis_indices: Sequence[int]) -> IndexArray:
    """Return the index of each bin in the projection onto `axis_indices`; zeros for no axes."""
    if not axis_indices:
        return np.zeros(binning.size, dtype=np.intp)
    return binning.projected(axis_indices)[1]


def normalize_slices(
    estimate: Estimate, slice_indices: IndexArray, volumes: Array, new_volumes: Array
) -> Estimate:
    """Divide each bin by the total of its slice. The volumes are as in `sum_bins`."""
    normalization = Normalization(slice_indices, volumes, new_volumes)
    if not normalization.integrate_slices(estimate.values).any():
        raise InputError("The result sums to zero, so it cannot be normalized.")
    apply_jacobian = partial(normalization.apply_jvp, estimate.values)
    normalized = cancel_normalizations(
        _propagate_map(estimate, normalization, apply_jacobian),
        dict.fromkeys(estimate.normalizations, np.ones(slice_indices.size, dtype=bool)),
    )
    smearing = normalize_smearing(estimate, normalization)
    normalized = _profile_bins(replace(normalized, smearing=smearing))
    if normalized.samples is None:
        return normalized
    return rescale_sources_to_samples(normalized, normalized.samples)


def select_bins(estimate: Estimate, bin_indices: IndexArray) -> Estimate:
    """Return the estimate of the bins `bin_indices`. Intervals are retained."""
    diagnostics = dict(estimate.diagnostics)
    for key in diagnostics.keys() & BIN_INDEX_DIAGNOSTICS:
        diagnostics[key] = np.flatnonzero(np.isin(bin_indices, diagnostics[key])).tolist()
    if "shape_shifts" in diagnostics:
        diagnostics["shape_shifts"] = np.take(diagnostics["shape_shifts"], bin_indices).tolist()
    selection = Summation.from_selection(bin_indices, estimate.values.size)
    selected = _propagate_summation(estimate, selection, lambda spectra: spectra[..., bin_indices])
    compute_interval = estimate.compute_interval
    return replace(
        selected,
        diagnostics=diagnostics,
        compute_interval=compute_interval
        and partial(_select_interval, compute_interval, bin_indices),
    )


def add_relative_uncertainty(
    estimate: Estimate, source: str, relative_shifts: Array | float
) -> Estimate:
    """Add an independent source that shifts each bin by a signed fraction of its value.

    Samples are multiplied by log-normal factors, so they remain positive.
    """
    samples, nuisance_samples = estimate.samples, dict(estimate.nuisance_samples)
    if samples is not None:
        normals = draw_source_normals(source, len(samples), 1)
        nuisance_samples[source] = normals[:, 0]
        log_sigmas = np.sign(relative_shifts) * np.sqrt(np.log1p(np.square(relative_shifts)))
        factors = np.exp(normals * log_sigmas)
        samples = samples * factors / factors.mean(0)
    compute_interval = estimate.compute_interval
    if compute_interval:
        compute_interval = partial(
            _widen_interval, compute_interval, estimate.values, relative_shifts
        )
    if derivation := estimate.derivation:
        derivation = replace(derivation, relative_sources=derivation.relative_sources | {source})
    normalizations = dict(estimate.normalizations)
    if np.ndim(relative_shifts) == 0:
        normalizations[source] = np.array([relative_shifts], dtype=float)
    return replace(
        estimate,
        derivation=derivation,
        normalizations=normalizations,
        shifts={**estimate.shifts, source: (relative_shifts * estimate.values)[None]},
        samples=samples,
        nuisance_samples=nuisance_samples,
        compute_interval=compute_interval,
    )


def draw_source_normals(source: str, sample_count: int, column_count: int) -> Array:
    """Return standardized normal columns, which are the same in every result that adds `source`."""
    normals = create_generator(source).standard_normal((column_count, sample_count)).T
    return (normals - normals.mean(0)) / normals.std(0, ddof=1)


def _propagate_summation(
    estimate: Estimate, summation: Summation, apply_summation: Callable[[Array], Array]
) -> Estimate:
    """Call `_propagate_map`, and retain the smearing matrix if the new bins have one."""
    summed = _propagate_map(estimate, summation, apply_summation)
    if estimate.smearing is None:
        return summed
    identity: Any = build_diagonal_matrix(np.ones(estimate.values.size))
    smearing = transform_smearing([estimate], [apply_summation(identity)], summed.values)
    return replace(summed, smearing=smearing)


def _propagate_map(
    estimate: Estimate, bin_map: BinMap, apply_jacobian: Callable[[Array], Array]
) -> Estimate:
    """Apply `bin_map` to the values and samples, and its Jacobian to the uncertainties.

    Attributes that do not transform are dropped.
    """
    function = bin_map.apply if isinstance(bin_map, Normalization) else apply_jacobian
    return replace(
        estimate,
        values=function(estimate.values),
        covariance_by_source={
            source: transform_covariance(cov, apply_jacobian)
            for source, cov in estimate.covariance_by_source.items()
        },
        shifts={source: apply_jacobian(rows) for source, rows in estimate.shifts.items()},
        samples=None if estimate.samples is None else function(estimate.samples),
        mode=None if estimate.mode is None else function(estimate.mode),
        replicas=estimate.replicas and estimate.replicas.transform(apply_jacobian),
        smearing=None,
        history=(),
        compute_interval=None,
        derivation=estimate.derivation and estimate.derivation.append_map(bin_map),
        log_prob=None,
        profile=None,
        dependencies=transform_dependencies(estimate.origin_dependencies, apply_jacobian),
        draw=None if estimate.samples is None else estimate.joint_draw,
    )


def _profile_bins(estimate: Estimate) -> Estimate:
    """Give new bins their own profile-likelihood intervals, if the likelihood is available."""
    diagnostics = dict(estimate.diagnostics)
    if not (derivation := estimate.derivation):
        diagnostics.pop("interval_backend", None)
        return replace(estimate, diagnostics=diagnostics, is_interval_deferred=None)
    return replace(
        estimate,
        diagnostics=diagnostics | {"interval_backend": derivation.profile.derived_backend},
        compute_interval=partial(_compute_derived_interval, estimate),
        is_interval_deferred=partial(derivation.profile.is_interval_deferred, derivation.bins),
    )


def _compute_derived_interval(estimate: Estimate, level: float) -> tuple[Array, Array]:
    """Profile the bins of `estimate`, and add the sources that the likelihood lacks."""
    derivation, values = estimate.derivation, estimate.values
    assert derivation is not None
    variances = np.zeros((2, values.size))
    for source in estimate.sources:
        if source not in derivation.profiled_sources:
            is_relative = source in derivation.relative_sources
            variances[int(is_relative)] += estimate.compute_variances(source)
    additive_errors, multiplicative_errors = np.sqrt(variances)
    sigmas, maxima = convert_level_to_sigmas(level), derivation.bins.maxima
    limits = derivation.profile.compute_interval(level, derivation.bins)
    lower, upper = widen_limits(limits, values, sigmas * additive_errors).clip(0, maxima)
    relative_widths = sigmas * safe_divide(multiplicative_errors, values)
    lower, upper = _widen_by_factor(lower, upper, values, relative_widths).clip(0, maxima)
    return lower, upper


def _scale_interval(
    compute_interval: IntervalFunction, factors: Array, level: float
) -> tuple[Array, Array]:
    lower, upper = compute_interval(level)
    return lower * factors, upper * factors


def _select_interval(
    compute_interval: IntervalFunction, bin_indices: IndexArray, level: float
) -> tuple[Array, Array]:
    lower, upper = compute_interval(level)
    return lower[bin_indices], upper[bin_indices]


def _widen_interval(
    compute_interval: IntervalFunction, values: Array, relative_shifts: Array | float, level: float
) -> tuple[Array, Array]:
    relative_widths = convert_level_to_sigmas(level) * relative_shifts
    lower, upper = _widen_by_factor(*compute_interval(level), values, relative_widths)
    return lower, upper


def _widen_by_factor(
    lower: Array, upper: Array, values: Array, relative_widths: Array | float
) -> Array:
    """Add a relative width to each limit in quadrature; a lower limit of zero remains zero."""
    scales = np.array([np.sqrt(np.abs(values * lower)), values])
    return widen_limits((lower, upper), values, relative_widths * scales)
