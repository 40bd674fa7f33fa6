"""Convert a prediction to the bins and the units of a result, for a chi-square or a figure.

A histogram does not store its units. They are identified by comparing it with the result under
each possible interpretation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import add
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from hepunfold.binning import Binning
from hepunfold.covariance import Covariance, FactoredCovariance, transform_covariance
from hepunfold.errors import InputError, warn
from hepunfold.families import compute_envelope_factors
from hepunfold.inputs.predictions import Prediction, VariationGroup
from hepunfold.inputs.predictions.rows import DENSITIES, RowMap
from hepunfold.linalg import safe_divide
from hepunfold.result.bin_maps import Normalization, Summation
from hepunfold.typing import Array, IndexArray

CONTENTS, COUNTS, VALUES = "bin contents", "counts", "values"
NORMALIZATION_RTOL = 0.05  # allows for the rounding of a published, normalized table
# Mean absolute log ratios to the result. Predictions in the right units are usually within the
# first; beyond the second, a chi-square says no more than that the units differ.
AGREEMENT_LOG_RATIO, MAX_LOG_RATIO = np.log(1.3), np.log(3)
MIN_DECISIVE_DISTANCE_RATIO = 2  # of the second closest interpretation to the closest one
EQUIVALENCE_RTOL = 1e-3  # interpretations that are closer differ by the rounding of the bin edges


class ConvertedPrediction(NamedTuple):
    """A prediction over the flat bins of a result, in its units.

    Attributes
    ----------
    values
        NaN in a bin that the result does not measure and the prediction does not cover.
    independent_cov
        The covariance from all but the variations, or None.
    factors
        F[component, bin] for each group of variations, whose covariance is F'F.
    errors
        The total errors as [down or up, bin], or None without uncertainties.
    mismatch
        An error message if the prediction is evidently in other, unknown units.
    """

    values: Array
    independent_cov: Covariance | None = None
    factors: Mapping[str, Array] = MappingProxyType({})
    errors: Array | None = None
    mismatch: str = ""

    @property
    def cov(self) -> Covariance | None:
        """The total covariance, or None without uncertainties."""
        terms: list[Covariance] = list(map(FactoredCovariance.from_factor, self.factors.values()))
        if self.independent_cov is not None:
            terms.append(self.independent_cov)
        return reduce(add, terms) if terms else None


@dataclass(frozen=True, eq=False)
class ResultUnits:
    """The flat values of a result, which are NaN in unmeasured bins, and their divisors.

    Attributes
    ----------
    slice_indices
        The slice of each bin if the result is normalized, and None otherwise.
    is_spectrum
        False for a quantity such as a ratio, to which no prediction is converted.
    """

    binning: Binning
    values: Array
    volumes: Array
    luminosity: float | None
    slice_indices: IndexArray | None
    is_spectrum: bool = True

    def convert_prediction(self, prediction: Prediction) -> ConvertedPrediction:
        """Merge the rows of `prediction` into the bins, and convert them to these units.

        Each variation is normalized separately, so a change of the total alone cancels.
        """
        row_map = prediction.rows.map_to_bins(self.binning, prediction.name)
        is_missing = self._find_missing_bins(prediction, row_map)
        row_values = np.nan_to_num(prediction.values, posinf=0, neginf=0)
        summations = self._list_summations(prediction, row_map)
        sums = {units: item.apply(row_values) for units, item in summations.items()}
        units, mismatch = self._select_units(prediction, sums)
        summation, values = summations[units], self._normalize(sums[units])

        covariances = [transform_covariance(cov, summation.apply) for cov in prediction.covariances]
        if self._has_unit_totals:
            apply_jacobian = partial(self._normalize_changes, sums[units])
            covariances = [transform_covariance(cov, apply_jacobian) for cov in covariances]
        variances = np.zeros((2, values.size))
        if covariances:
            variances += [cov.diagonal().clip(0) for cov in covariances]
            covariances = [_scale_covariance(cov, 1 / len(covariances)) for cov in covariances]
        factors = {}
        for name, group in prediction.variations.items():
            members = summation.apply(np.nan_to_num(group.members, posinf=0, neginf=0))
            factor, errors = _combine_deviations(group, self._normalize(members) - values)
            if self._has_unit_totals:  # scaling to an envelope changes the totals
                factor = self._normalize_changes(values, factor)
            factors[name] = factor
            variances += errors**2
        return ConvertedPrediction(
            np.where(is_missing, np.nan, values),
            reduce(add, covariances) if covariances else None,
            factors,
            np.sqrt(variances) if covariances or factors else None,
            mismatch,
        )

    def _find_missing_bins(self, prediction: Prediction, row_map: RowMap) -> Array:
        """Return the mask of the bins without a value; raise an error if one is measured."""
        is_invalid = np.isin(
            np.arange(self.binning.size), row_map.target_indices[~np.isfinite(prediction.values)]
        )
        for is_missing, cause in (
            (~row_map.is_covered, "has no bins that fill"),
            (is_invalid, "is missing, NaN or infinite in"),
        ):
            if (bins := np.flatnonzero(is_missing & ~np.isnan(self.values))).size:
                raise InputError(
                    f"{prediction.name} {cause} the measured bin {self.binning.describe(bins[0])}. "
                    "It needs values on the edges of the result, or on finer ones that include "
                    "them; rebin the result to the bins that both have."
                )
        return is_invalid | ~row_map.is_covered

    def _list_summations(self, prediction: Prediction, row_map: RowMap) -> dict[str, Summation]:
        """Return the map from the rows to `values` for each possible meaning of the rows."""
        if not self.is_spectrum:
            if np.bincount(row_map.target_indices)[: self.binning.size].max() > 1:
                raise InputError(
                    f"{prediction.name} has finer bins, which cannot be added for this quantity."
                )
            ones = np.ones(row_map.target_indices.size)
            return {VALUES: Summation(row_map.target_indices, ones, self.binning.size)}
        factors: dict[str, Array | float] = {}
        may_be_density = prediction.is_tabulated or np.any(self.volumes != 1)
        if prediction.is_density or (prediction.is_density is None and may_be_density):
            factors |= row_map.volumes_by_units
        if not prediction.is_density:
            factors[CONTENTS] = 1.0
            if self.luminosity is not None and self.slice_indices is None:
                factors[COUNTS] = 1 / self.luminosity
        volumes = np.append(self.volumes, 1)[row_map.target_indices]
        return {
            units: Summation(row_map.target_indices, factor / volumes, self.binning.size)
            for units, factor in factors.items()
        }

    def _select_units(self, prediction: Prediction, sums: dict[str, Array]) -> tuple[str, str]:
        """Return the key of `sums` that describes the prediction, and any `mismatch`.

        The closest of the usual interpretations is selected. Any other one must agree with the
        result, and be much closer.
        """
        converted = {units: self._normalize(values) for units, values in sums.items()}
        distances = {units: self._compute_distance(values) for units, values in converted.items()}
        usual_units = self._list_usual_units(prediction, sums)
        selected = min(usual_units, key=distances.__getitem__)
        closest = min(sums, key=distances.__getitem__)
        if distances[closest] < min(AGREEMENT_LOG_RATIO, distances[selected] - AGREEMENT_LOG_RATIO):
            warn(
                f"{prediction.name} agrees with the result only in other units, and is read as "
                f"{closest}."
            )
            return closest, ""
        if distances[selected] > MAX_LOG_RATIO and not self._has_unit_totals:
            is_unknown = prediction.is_density is None and (
                len(sums) > 1 or self.slice_indices is not None
            )
            return selected, is_unknown * (
                f"{prediction.name} differs from the result by a factor of about "
                f"{np.exp(distances[selected]):.3g}, so it is not in the units of the result. "
                "Convert it, or state its units with density and scale of read_prediction."
            )
        for units in usual_units:
            if np.allclose(converted[units], converted[selected], EQUIVALENCE_RTOL, 0):
                continue
            is_plausible = distances[units] < MIN_DECISIVE_DISTANCE_RATIO * distances[selected]
            if units == usual_units[0] and distances[units] < MAX_LOG_RATIO:
                # With equal widths, a prediction that is wrong by the width agrees as contents.
                ratios = safe_divide(converted[units], converted[selected], np.nan)
                is_plausible |= np.nanmax(ratios) < np.exp(AGREEMENT_LOG_RATIO) * np.nanmin(ratios)
            if is_plausible:
                warn(
                    f"{prediction.name} is read as {selected}, which are closest to the result, "
                    f"but may hold {units}. State its units with density of read_prediction."
                )
                break
        return selected, ""

    def _list_usual_units(self, prediction: Prediction, sums: dict[str, Array]) -> list[str]:
        """Return the interpretations that need no warning, starting with the most usual one."""
        if (
            self._has_unit_totals
            and {DENSITIES, CONTENTS} <= sums.keys()
            and not prediction.is_tabulated
        ):
            totals = self._compute_totals(sums[DENSITIES])
            is_density = np.allclose(totals[totals != 0], 1, rtol=NORMALIZATION_RTOL)
            return [DENSITIES if is_density else CONTENTS]
        return [units for units in sums if units != COUNTS]

    @cached_property
    def _has_unit_totals(self) -> bool:
        """False also for a subset of a normalized result, whose total is unknown."""
        if self.slice_indices is None:
            return False
        totals = self._compute_totals(np.nan_to_num(self.values))
        return np.allclose(totals[totals != 0], 1)

    def _compute_totals(self, spectra: Array) -> Array:
        """Return the integral of each bin's slice over the measured bins."""
        assert self.slice_indices is not None
        volumes = self.volumes * ~np.isnan(self.values)
        return Normalization(self.slice_indices, volumes, volumes).integrate_slices(spectra)

    def _normalize(self, spectra: Array) -> Array:
        if not self._has_unit_totals:
            return spectra
        return safe_divide(spectra, self._compute_totals(spectra))

    def _normalize_changes(self, spectrum: Array, changes: Array) -> Array:
        """Apply the Jacobian of `_normalize` at `spectrum` to `changes`."""
        inverse_totals = safe_divide(1, self._compute_totals(spectrum))
        total_changes = self._compute_totals(changes)
        return changes * inverse_totals - total_changes * (spectrum * inverse_totals**2)

    def _compute_distance(self, values: Array) -> float:
        """Return the mean absolute log ratio to the result, weighted by its bin contents."""
        is_positive = (values > 0) & (self.values > 0)
        if not is_positive.any():
            return 0.0
        log_ratios = np.log(values[is_positive] / self.values[is_positive])
        weights = (self.values * self.volumes)[is_positive]
        return float(np.average(np.abs(log_ratios), weights=weights))


def convert_to_contents(prediction: Prediction, binning: Binning) -> ConvertedPrediction:
    """Return the contents of the bins. Without a stated `is_density`, the rows hold contents."""
    ones = np.ones(binning.size)
    units = ResultUnits(binning, ones, ones, None, None)
    return units.convert_prediction(replace(prediction, is_density=bool(prediction.is_density)))


def _scale_covariance(cov: Covariance, factor: float) -> Covariance:
    return transform_covariance(cov, lambda rows: rows * factor**0.5)


def _combine_deviations(group: VariationGroup, deviations: Array) -> tuple[Array, Array]:
    """Return F[component, bin] of the covariance F'F, and the errors as [down or up, bin]."""
    match group.combination:
        case "pair" | "envelope":
            errors = np.array([-deviations.min(0), deviations.max(0)]).clip(0)
            scales = compute_envelope_factors(deviations) if group.combination == "envelope" else 1
            return deviations * scales / np.sqrt(len(deviations)), errors
        case "replicas":
            factor = (deviations - deviations.mean(0)) / np.sqrt(len(deviations) - 1)
        case "hessian_pairs":
            factor = (deviations[::2] - deviations[1::2]) / 2
        case "hessian":
            factor = deviations
    return factor, np.tile(np.linalg.norm(factor, axis=0), (2, 1))
