"""One result over the bins of several, with the covariance between them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from hepunfold.binning import Axis, Binning
from hepunfold.result.contents import ResultContents
from hepunfold.result.estimate import Estimate
from hepunfold.result.functions import apply_function, mask_unconstrained_bins
from hepunfold.result.sample_coupling import build_embeddings
from hepunfold.typing import Array, IndexArray, Record

PART_AXIS_NAME = "observable"
MIXED_QUANTITY = "Value"  # of parts with different units


def join_parts[Result: ResultContents](parts: Mapping[str, Result]) -> Result:
    """Return the concatenation of the flat bins of `parts`."""
    results = list(parts.values())
    values = [mask_unconstrained_bins(result, result._estimate.values) for result in results]
    binning = _build_sliced_binning(parts)
    units = _get_common_units(results, is_sliced=binning is not None)
    joined = apply_function(
        lambda *spectra: np.hstack(spectra),
        results,
        build_embeddings([result.binning.size for result in results]),
        np.isfinite(np.concatenate(values)),
        binning or _build_labeled_binning(parts),
        parts=parts,
        **units,
    )
    estimates = [replace(result._estimate, samples=result._flat_samples) for result in results]
    profiled = next((estimate for estimate in estimates if estimate.compute_interval), None)
    if not profiled:
        return joined
    backend = {"interval_backend": profiled.diagnostics.get("interval_backend")}
    estimate = replace(
        joined._estimate,
        diagnostics={**joined._estimate.diagnostics, **backend},
        compute_interval=partial(_concatenate_limits, estimates),
        is_interval_deferred=partial(_has_deferred_interval, estimates),
    )
    return replace(joined, _estimate=estimate)


def transform_parts[Result: ResultContents](
    joined: Result, transform: Callable[[Result], Result]
) -> Result:
    """Apply `transform` to each part of `joined`, and join the outcomes."""
    parts = {name: transform(cast(Result, part)) for name, part in joined.parts.items()}
    return replace(join_parts(parts), settings=joined.settings)


def get_part_bins(joined: ResultContents) -> dict[str, IndexArray]:
    """Return the flat bins of each part of `joined`."""
    bins_by_name, start = {}, 0
    for name, part in joined.parts.items():
        bins_by_name[name] = start + np.arange(part.binning.size)
        start += part.binning.size
    return bins_by_name


def _build_sliced_binning(parts: Mapping[str, ResultContents]) -> Binning | None:
    """Return a slice for each part, if all are consecutive bins of one numeric axis."""
    inner_axes = []
    for part in parts.values():
        axis, *other_axes = part.binning.axes
        lower_edges, upper_edges = part.binning.bounds()
        is_consecutive = np.array_equal(lower_edges[1:], upper_edges[:-1])
        if other_axes or axis.bin_labels or not (axis.has_coordinates and is_consecutive):
            return None
        inner_axes.append(Axis(np.append(lower_edges, upper_edges[-1])))
    axes = [part.binning.axes[0] for part in parts.values()]
    name, label = (
        texts[0] if len(set(texts)) == 1 else ""
        for texts in zip(*((axis.name, axis.label) for axis in axes), strict=True)
    )
    name = "" if name == PART_AXIS_NAME else name
    outer_axis = _build_category_axis(list(parts))
    return Binning.sliced(outer_axis, inner_axes, name=name, label=label or name or "Bin")


def _build_labeled_binning(parts: Mapping[str, ResultContents]) -> Binning:
    labels = [
        f"{name}: {part.binning.describe(index)}" if part.binning.size > 1 else name
        for name, part in parts.items()
        for index in range(part.binning.size)
    ]
    return Binning.of(_build_category_axis(labels))


def _build_category_axis(labels: Sequence[str]) -> Axis:
    edges = np.arange(len(labels) + 1.0)
    return Axis(edges, "category", PART_AXIS_NAME, categories=tuple(labels))


def _get_common_units(results: Sequence[ResultContents], is_sliced: bool) -> Record:
    """Return the fields for the units of the parts, if these agree and apply to the new bins."""
    names = "is_density", "is_normalized", "luminosity", "quantity", "is_additive"
    first, *others = ({name: getattr(result, name) for name in names} for result in results)
    needs_slices = first["is_density"] or first["is_normalized"]
    if any(units != first for units in others) or (needs_slices and not is_sliced):
        return {"quantity": MIXED_QUANTITY, "is_additive": False}
    return first | {"normalized_per": (0,) if first["is_normalized"] else ()}


def _concatenate_limits(estimates: Sequence[Estimate], level: float) -> tuple[Array, Array]:
    lower, upper = np.hstack([estimate.compute_limits(level) for estimate in estimates])
    return lower, upper


def _has_deferred_interval(estimates: Sequence[Estimate]) -> bool:
    return any(estimate.has_deferred_interval for estimate in estimates)
