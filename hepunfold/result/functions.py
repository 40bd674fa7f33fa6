"""Apply a function of the bins to several results: to their values, sources and samples."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hepunfold.binning import Binning
from hepunfold.errors import InputError, warn
from hepunfold.result.combination import check_estimates, combine_estimates
from hepunfold.result.contents import ResultContents
from hepunfold.result.estimate import Estimate
from hepunfold.result.sample_coupling import couple_samples
from hepunfold.result.smearing import transform_smearing
from hepunfold.sparse_low_rank import AnyMatrix
from hepunfold.typing import Array, BoolArray, Record

# Maps one array [spectrum, flat bin] for each result to [spectrum, new flat bin].
type BatchFunction = Callable[..., Array]


class UndefinedResultError(InputError):
    """A function of results is not finite in any bin."""


def apply_function[Result: ResultContents](
    function: BatchFunction,
    results: Sequence[Result],
    derivatives: Sequence[AnyMatrix],
    is_defined: BoolArray,
    binning: Binning,
    **units: Any,
) -> Result:
    """Return `function` of `results`, which it receives with NaN in their unconstrained bins.

    Parameters
    ----------
    derivatives
        For each result, as [its bin, new bin]. They are finite.
    is_defined
        False for the new bins without a finite value and derivative, which become unconstrained.
    **units
        Fields of the new result.
    """
    if not is_defined.any():
        raise UndefinedResultError(
            "The derived result is NaN or infinite in every bin, or has no derivative there. The "
            "bins in result.unconstrained are NaN: skip them, as np.nansum does."
        )
    undefined_bins = np.flatnonzero(~is_defined).tolist()
    if len(undefined_bins) > sum(len(result.unconstrained) for result in results):
        warn(f"The derived result is not finite or has no derivative in the bins {undefined_bins}.")

    def evaluate(arrays: Sequence[Array]) -> Array:
        with np.errstate(all="ignore"):
            spectra = function(*map(mask_unconstrained_bins, results, arrays, strict=True))
        return np.where(is_defined, spectra, 0)

    estimates = _get_estimates(results)
    (values,) = evaluate([estimate.values[None] for estimate in estimates])
    derivatives = [block * is_defined.astype(float) for block in derivatives]
    combined = combine_estimates(estimates, derivatives, values)
    check_estimates(estimates, combined)
    combined = replace(combined, smearing=transform_smearing(estimates, derivatives, values))
    if any(estimate.samples is not None for estimate in estimates):
        samples, draw = couple_samples(estimates)
        combined = replace(combined, samples=_replace_nonfinite(evaluate(samples)), draw=draw)
        if not draw.members:  # the rows are those of one posterior
            thetas = {
                name: theta for item in estimates for name, theta in item.nuisance_samples.items()
            }
            combined = replace(combined, nuisance_samples=thetas)
    modes = [estimate.mode[None] for estimate in estimates if estimate.mode is not None]
    if len(modes) == len(estimates):
        combined = replace(combined, mode=evaluate(modes)[0])
    return type(results[0])(
        binning,
        _copy_fit_parameters(combined, estimates),
        " and ".join(dict.fromkeys(result.method for result in results)),
        _merge_settings(results),
        tuple(undefined_bins),
        {name: group for result in results for name, group in result.group_of.items()},
        **units,
    )


def mask_unconstrained_bins(result: ResultContents, spectra: Array) -> Array:
    """Return a copy of `spectra`, [..., flat bin], with NaN in the unconstrained bins."""
    spectra = np.array(spectra, dtype=float)
    spectra[..., list(result.unconstrained)] = np.nan
    return spectra


def _get_estimates(results: Sequence[ResultContents]) -> list[Estimate]:
    """Return the estimates, with the samples that the user sees."""
    if len({bool(result._estimate.sources) for result in results}) > 1:
        raise InputError(
            "Only some of the results have uncertainties. Unfold without errors=None, or use the "
            "values of such a result as exact numbers, as in a / b.values."
        )
    estimates = []
    for result in results:
        estimate, samples = result._estimate, result._flat_samples
        is_clipped = samples is not estimate.samples
        estimates.append(replace(estimate, samples=samples) if is_clipped else estimate)
    return estimates


def _replace_nonfinite(samples: Array) -> Array:
    """Replace infinities by the extremes of their bin, and NaN by other samples of it."""
    columns = np.flatnonzero(~np.isfinite(samples).all(0))
    if columns.size:
        warn(
            f"Up to {np.mean(~np.isfinite(samples), 0).max():.2%} of the derived samples are NaN "
            f"or infinite in the bins {columns.tolist()}. They are replaced by finite ones, so "
            "intervals that should include them are too narrow."
        )
    for index in columns:
        column = samples[:, index]
        finite = column[np.isfinite(column)] if np.isfinite(column).any() else np.zeros(1)
        column[np.isnan(column)] = np.resize(finite, np.isnan(column).sum())
        column[:] = column.clip(finite.min(), finite.max())
    return samples


def _copy_fit_parameters(combined: Estimate, estimates: Sequence[Estimate]) -> Estimate:
    """Keep the pulls and the rates if all `estimates` come from one fit."""
    first = estimates[0]
    if any((item.pulls, item.rates) != (first.pulls, first.rates) for item in estimates):
        return combined
    diagnostics = dict(combined.diagnostics)
    if "unfitted" in first.diagnostics:
        diagnostics["unfitted"] = first.diagnostics["unfitted"]
    return replace(combined, pulls=first.pulls, rates=first.rates, diagnostics=diagnostics)


def _merge_settings(results: Sequence[ResultContents]) -> Record:
    """Return the settings of a single result, or list those of each distinct unfolding."""
    if len(results) == 1:
        return dict(results[0].settings)
    settings_by_text = {
        repr(settings): settings
        for result in results
        for settings in result.settings.get("operands")
        or [{"method": result.method, **result.settings}]
    }
    return {"operands": list(settings_by_text.values())}
