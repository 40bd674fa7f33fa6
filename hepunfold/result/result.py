"""The public `Result`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import hist
import numpy as np
from numpy.typing import ArrayLike

from hepunfold.binning import Binning
from hepunfold.errors import HepunfoldError, InputError, check_choice, check_level, warn
from hepunfold.families import compute_family_limits, is_envelope
from hepunfold.inputs import read_bins
from hepunfold.inputs.predictions import PredictionLike, to_prediction
from hepunfold.linalg import make_read_only, split_covariance, symmetrize_matrix
from hepunfold.result import transforms
from hepunfold.result.added_sources import (
    ShiftLike,
    add_covariance,
    add_shift,
    read_shift,
    read_source_covariance,
)
from hepunfold.result.arithmetic import apply_operator
from hepunfold.result.bootstrap import compute_inflation_bias
from hepunfold.result.chi2 import Chi2
from hepunfold.result.combination import expand_directions
from hepunfold.result.comparison import compute_prediction_chi2, smear_estimate
from hepunfold.result.contents import ResultContents, describe_density
from hepunfold.result.estimate import Estimate
from hepunfold.result.joining import PART_AXIS_NAME, get_part_bins, transform_parts
from hepunfold.result.mappings import FrozenMapping, LazyMapping
from hepunfold.result.predictions import ConvertedPrediction, ResultUnits
from hepunfold.result.printout import build_source_tables, format_bin_columns
from hepunfold.result.records import deserialize_estimate, serialize_estimate
from hepunfold.result.summary import describe_diagnostics, list_recommendations
from hepunfold.sparse_low_rank import to_array
from hepunfold.statistics import ONE_SIGMA, compute_inflation_factors
from hepunfold.systematics import RESERVED_NAMES
from hepunfold.table import Table
from hepunfold.typing import Array, AxisLike, FloatArray, HistogramLike, IndexArray, Record

if TYPE_CHECKING:
    from iminuit import Minuit

BIN_WIDTH_RTOL = 1e-3  # covers edges that were rounded to float32 or typed with few digits

_REQUIRES_MODEL = "it needs the model of a likelihood method, which loaded and derived results lack"


class UnavailableAttributeError(HepunfoldError, AttributeError):
    """The method of a result does not provide an attribute, so `hasattr` returns False."""


@dataclass(frozen=True, eq=False, repr=False)
class Result(ResultContents):
    """An unfolded spectrum with its uncertainties. It is immutable.

    `values` and `errors` have the shape of the truth histogram. Matrices and the bin indices in
    `diagnostics` are over ``values.ravel()``. A bin with zero efficiency is NaN, with an
    infinite error.

    The operators ``+``, ``-``, ``*``, ``/`` and ``**`` act bin by bin on results, numbers and
    arrays, with the correlations of `derive_result`.

    Attributes
    ----------
    binning
        The truth bins.
    method, settings
        The name of the method, and its seed and options.
    unconstrained
        The flat indices of the bins with zero efficiency.
    group_of
        The group of each systematic that has one.
    is_density, is_normalized, luminosity
        The divisors of the values: bin widths, totals, or this luminosity.
    normalized_per
        The indices of the axes in each of whose bins the result was normalized.
    quantity
        The name of a derived quantity, such as ``"Ratio"``. It is empty for a spectrum.
    is_additive
        False if a sum of bins may have no meaning, as for a ratio.
    parts
        The results that `join_results` joined, by name, in the order of the flat bins.
    """

    __array_ufunc__ = None  # makes NumPy call the reflected operators

    @cached_property
    def values(self) -> FloatArray:
        """The unfolded spectrum; the posterior mean for a posterior method."""
        return self._reshape_bins(self._estimate.values)

    @cached_property
    def cov(self) -> FloatArray:
        """The total covariance."""
        return self._sum_covariances(self._estimate.sources)

    @cached_property
    def errors(self) -> FloatArray:
        """The total standard deviations; NaN if the errors were skipped."""
        if not self._estimate.sources:
            return self._reshape_bins(np.full(self.binning.size, np.nan))
        return self._reshape_bins(np.sqrt(self._estimate.variances), np.inf)

    @property
    def correlation(self) -> FloatArray:
        """The correlation matrix of the total covariance."""
        return symmetrize_matrix(split_covariance(self._estimate.cov)[0])

    @property
    def uncertainties(self) -> Mapping[str, FloatArray]:
        """The covariance from the data, the response, the background and each systematic."""
        sources = self._estimate.sources
        return LazyMapping(self._sum_covariances, {source: [source] for source in sources})

    @property
    def groups(self) -> Mapping[str, FloatArray]:
        """Like `uncertainties`, with the systematics of each group summed."""
        sources_by_group: dict[str, list[str]] = {}
        for source in self._estimate.sources:
            sources_by_group.setdefault(self.group_of.get(source, source), []).append(source)
        return LazyMapping(self._sum_covariances, sources_by_group)

    @property
    def shifts(self) -> Mapping[str, FloatArray]:
        """The signed change of `values` when each systematic moves up by one sigma.

        For an envelope it is the largest increase of each bin, and in `down_shifts` the largest
        decrease. A set of replicas has no direction, and is omitted.
        """
        return self._get_shifts(0)

    @property
    def down_shifts(self) -> Mapping[str, FloatArray]:
        """Like `shifts`, for one sigma down. For a symmetric systematic it is ``-shifts[name]``."""
        return self._get_shifts(1)

    @cached_property
    def pulls(self) -> Mapping[str, tuple[float, float]]:
        """The (pull, constraint) of each nuisance parameter, which are (0, 1) before the fit."""
        return FrozenMapping(self._estimate.pulls)

    @cached_property
    def rates(self) -> Mapping[str, tuple[float, float]]:
        """The fitted factor on each background of ``free_rates``, and its error."""
        return FrozenMapping(self._estimate.rates)

    @cached_property
    def diagnostics(self) -> Mapping[str, Any]:
        """Indicators of the quality of the result, such as the goodness of fit."""
        diagnostics = {**self._estimate.diagnostics, "unconstrained": list(self.unconstrained)}
        return FrozenMapping(diagnostics)

    @property
    def hist(self) -> hist.Hist:
        """The values and variances on the truth axes."""
        return self.binning.to_hist(self.values.ravel(), self.errors.ravel() ** 2)

    @property
    def samples(self) -> FloatArray:
        """Equally weighted posterior draws, of shape (samples, *truth shape)."""
        return self._reshape_bins(
            self._require_attribute("samples", self._flat_samples, "use npu or fbu")
        )

    @property
    def nuisance_samples(self) -> Mapping[str, FloatArray]:
        """The nuisance parameter of each systematic in each draw of `samples`, fitted or not.

        Its prior is a standard normal. An envelope or replicas have the shape (samples, members).
        For a free rate, it is the factor on the background.
        """
        self._require_attribute("nuisance_samples", self._estimate.samples, "use npu or fbu")
        samples = self._estimate.nuisance_samples.items()
        return FrozenMapping({name: make_read_only(values) for name, values in samples})

    @property
    def mode(self) -> FloatArray:
        """The spectrum at which the posterior density is largest."""
        mode = self._estimate.mode
        return self._reshape_bins(self._require_attribute("mode", mode, "use npu or fbu"))

    @property
    def smearing(self) -> FloatArray:
        """A[i, k]: ``A @ prediction.ravel()`` has the bias of a regularized result."""
        hint = "regularized methods provide one, unless errors are skipped or bins are mixed"
        smearing = self._require_attribute("smearing matrix", self._estimate.smearing, hint)
        return make_read_only(to_array(smearing))

    @property
    def folded(self) -> FloatArray:
        """The expected counts in the flat measured bins, including fakes and backgrounds."""
        hint = "only the result of Unfolder.unfold has one"
        return make_read_only(
            self._require_attribute("folded spectrum", self._estimate.expected, hint)
        )

    @property
    def history(self) -> tuple[Result, ...]:
        """The result after each iteration of an iterative method."""
        inputs = self._estimate.inputs
        steps = (replace(step, inputs=inputs) for step in self._estimate.history)
        return tuple(replace_estimate(self, step) for step in steps)

    @property
    def minuit(self) -> Minuit:
        """The `iminuit.Minuit` of a profile fit, at its minimum.

        Its parameters are ``truth_<flat bin>`` in counts, followed by the fitted systematics.
        Modifying it does not change this result.
        """
        hint = 'only the result of Unfolder.unfold with method="profile" has one'
        return self._require_attribute("minuit", self._estimate.profile, hint).minuit

    @property
    def volumes(self) -> FloatArray:
        """The divisor of each flat bin if the result is a density, and ones otherwise."""
        if not self.is_density:
            return np.ones(self.binning.size)
        return np.delete(self.binning.widths, self.normalized_per, axis=0).prod(0)

    def interval(self, level: float = ONE_SIGMA) -> tuple[FloatArray, FloatArray]:
        """Return the lower and upper limits of each bin at the probability `level`.

        They are central credible intervals for a posterior method, profile-likelihood intervals
        for ``"profile"`` and results derived from it, and ``values ± z errors`` otherwise.
        """
        check_level(level)
        estimate = self._estimate
        if (samples := self._flat_samples) is not None:
            estimate = replace(estimate, samples=samples)
        elif not estimate.compute_interval:
            require_uncertainties(self)
        lower, upper = estimate.compute_limits(level)
        return self._reshape_bins(lower, -np.inf), self._reshape_bins(upper, np.inf)

    def global_correlation(self, *sources: str) -> FloatArray:
        """Return each bin's largest correlation with a linear combination of the other bins.

        It is ``sqrt(1 - 1 / (C_ii (C^-1)_ii))`` for the covariance C from `sources`, which are keys
        of `uncertainties`; by default from all. It is NaN for a bin without variance.
        """
        for source in sources:
            check_choice("source", source, self._estimate.sources)
        selected_sources = list(sources or self._estimate.sources)
        cov = self._sum_covariances(selected_sources)
        factors = compute_inflation_factors(np.where(np.isinf(cov), 0, cov))
        factors /= compute_inflation_bias(self._estimate, selected_sources)
        correlations = np.sqrt(1 - 1 / np.maximum(factors, 1))
        return self._reshape_bins(np.where(factors > 0, correlations, np.nan))

    def log_prob(self, truth: HistogramLike) -> FloatArray | float:
        """Return the log posterior density of one spectrum, or of many along a first axis."""
        log_prob = self._require_attribute("log_prob", self._estimate.log_prob, _REQUIRES_MODEL)
        shape = self.binning.shape
        if isinstance(truth, np.ndarray | list) and np.shape(truth)[-len(shape) :] == shape:
            spectra = np.asarray(truth, dtype=float)
        else:
            spectra = read_bins(truth, self.binning, "spectrum", "truth")[0].reshape(shape)
        batch_shape = spectra.shape[: -len(shape)]
        return log_prob(spectra.reshape(-1, self.binning.size)).reshape(batch_shape)[()]

    def scan(
        self,
        parameter: int | str,
        values: ArrayLike | None = None,
        points: int = 41,
        sigmas: float = 3.0,
    ) -> tuple[FloatArray, FloatArray]:
        """Return values of a parameter, and the profiled ``-2 ln(L / L_max)`` at each.

        `parameter` is a flat bin index or the name of a systematic. Without `values`, `points`
        values span the interval of `sigmas` standard deviations.
        """
        profile = self._require_attribute("scan", self._estimate.profile, _REQUIRES_MODEL)
        return profile.scan(parameter, values=values, points=points, sigmas=sigmas)

    def contour(
        self, first: int | str, second: int | str, level: float = ONE_SIGMA, points: int = 60
    ) -> FloatArray:
        """Return points, of shape (points, 2), on the profile contour of two parameters."""
        profile = self._require_attribute("contour", self._estimate.profile, _REQUIRES_MODEL)
        return profile.contour(first, second, level, points=points)

    def chi2(
        self,
        prediction: PredictionLike | Result,
        prediction_cov: HistogramLike | None = None,
        *,
        smear: bool = False,
    ) -> Chi2:
        """Return ``r' C^+ r`` for r = values - prediction, with the rank of C as its `ndf`.

        C is the sum of both covariances. If it comes from bootstrap replicas, the value is
        corrected for their noise; too few for the number of bins raise an `InputError`.

        Parameters
        ----------
        prediction
            A histogram, which is taken as exact; a HEPData table, a YODA object or the output of
            `read_prediction`, with their uncertainties; or a `Result` in the same units, which is
            correlated with this one as in their difference. Bin contents and densities are
            converted to the units of `values`, and other units raise an `InputError`.
        prediction_cov
            The covariance or the variances of `prediction`, in its own bins and units. They
            replace its other uncertainties.
        smear
            Multiply the prediction by `smearing`. It then has the same bias as the values, so C
            omits the source ``"regularization"``.
        """
        smearing = self.smearing if smear else None
        if (
            not isinstance(prediction, Result)
            or prediction_cov is not None
            or not prediction.uncertainties
        ):
            converted = convert_prediction(self, prediction, prediction_cov)
            self._warn_skipped_bins("chi2")
            return compute_result_chi2(self, converted, smearing)
        check_comparable("The prediction", prediction, self)
        smeared, bias_cov = smear_estimate(prediction._estimate, smearing)
        difference = self - replace_estimate(prediction, smeared)
        difference._warn_skipped_bins("chi2")
        zeros = ConvertedPrediction(np.zeros(self.binning.size), bias_cov)
        return compute_result_chi2(difference, zeros, smearing)

    def add_uncertainty(
        self,
        name: str,
        shift: ShiftLike | None = None,
        cov: HistogramLike | None = None,
        *,
        group: str | None = None,
    ) -> Result:
        """Return this result with one more source. Its samples and intervals widen accordingly.

        Parameters
        ----------
        name
            The key in `uncertainties`.
        shift
            The signed change of each bin at one sigma, in the units of `values`, or the pair
            ``(up, down)``. It is correlated with the systematics of that name in other results.
        cov
            A covariance over ``values.ravel()``, which is independent of any other result.
        group
            The name under which `groups` sums it.
        """
        require_uncertainties(self)
        estimate = self._estimate
        if not isinstance(name, str) or name in ("", *RESERVED_NAMES, *estimate.sources):
            raise InputError(
                f"name must be a non-empty string other than {RESERVED_NAMES} and the sources "
                f"that the result already has, not {name!r}."
            )
        if shift is None and cov is None:
            raise InputError(f"The uncertainty {name!r} needs a shift or a cov.")
        if shift is not None:
            rows = read_shift(shift, self.binning, self.unconstrained)
            estimate = add_shift(estimate, name, rows)
        if cov is not None:
            matrix = read_source_covariance(cov, self.binning.size, self.unconstrained)
            estimate = add_covariance(estimate, name, matrix)
        estimate = replace(estimate, log_prob=None, profile=None, history=())
        group_of = {**self.group_of, name: group} if group else self.group_of
        parts = {
            key: replace(
                self.parts[key], _estimate=transforms.select_bins(estimate, bins), group_of=group_of
            )
            for key, bins in get_part_bins(self).items()
        }
        return replace(self, _estimate=estimate, group_of=group_of, parts=parts)

    def normalized(self, per: int | str | Sequence[int | str] | None = None) -> Result:
        """Divide by the total, or by the total of each slice of the axis or axes `per`.

        As a density, each slice then integrates to 1 over the other axes. Each of `parts` is
        normalized separately.
        """
        if self.parts:
            per = None if per in (0, PART_AXIS_NAME) else per
            return transform_parts(self, lambda part: part.normalized(per))
        axis_keys: Sequence[Any] = (
            [] if per is None else per if isinstance(per, tuple | list) else [per]
        )
        axis_indices = tuple(map(self.binning.position, axis_keys))
        self._validate_normalization_axes(axis_indices)
        slice_indices = transforms.get_slice_indices(self.binning, axis_indices)
        normalized = replace(self, is_normalized=True, normalized_per=axis_indices)
        estimate = transforms.normalize_slices(
            self._estimate, slice_indices, self.volumes, normalized.volumes
        )
        return replace_estimate(normalized, self._report_skipped_bins("normalized", estimate))

    def cross_section(self, luminosity: float, uncertainty: float = 0.0) -> Result:
        """Divide by the integrated luminosity.

        Parameters
        ----------
        luminosity
            In the inverse of the unit of the cross section.
        uncertainty
            Its relative uncertainty d, such as 0.02. The source ``"luminosity"`` has the shift
            -d x for the cross sections x. Each sample has its own log-normal luminosity.
        """
        if self.parts:
            return transform_parts(self, lambda part: part.cross_section(luminosity, uncertainty))
        if self.is_normalized or self.luminosity is not None:
            raise InputError("This result is already normalized, or already a cross section.")
        if not (isinstance(luminosity, Real) and 0 < luminosity < np.inf):
            raise InputError(f"luminosity must be a positive number, not {luminosity!r}.")
        if not (isinstance(uncertainty, Real) and 0 <= uncertainty < 1):
            raise InputError(
                f"uncertainty must be a fraction, such as 0.02 for 2%, not {uncertainty!r}."
            )
        estimate = transforms.scale_bins(self._estimate, np.full(self.binning.size, 1 / luminosity))
        if uncertainty and estimate.sources:
            if {"lumi", "luminosity"} & {source.lower() for source in estimate.sources}:
                raise InputError(
                    "The result already has a systematic for the luminosity, which would be "
                    f"counted twice with uncertainty={uncertainty}. Omit one of the two."
                )
            estimate = transforms.add_relative_uncertainty(estimate, "luminosity", -uncertainty)
        return replace(self, _estimate=estimate, luminosity=float(luminosity))

    def density(self) -> Result:
        """Divide each bin by its width, area or volume. Flow bins have a width of 1."""
        if self.is_density:
            return self
        if self.parts:
            return transform_parts(self, Result.density)
        quantity = self.quantity and describe_density(self.quantity, self.binning)
        density = replace(self, is_density=True, quantity=quantity)
        return replace_estimate(density, transforms.scale_bins(self._estimate, 1 / density.volumes))

    def project(self, *axes: int | str) -> Result:
        """Sum over all axes except `axes`, which are given by name or index."""
        binning, target_indices = self.binning.projected(axes)
        axis_indices = list(map(self.binning.position, axes))
        self._validate_normalization_axes(axis_indices)
        normalized_per = tuple(map(axis_indices.index, self.normalized_per))
        return self._sum_bins("project", binning, target_indices, normalized_per)

    def rebin(
        self, *bins: int | AxisLike | Binning | None, **named: int | AxisLike | None
    ) -> Result:
        """Merge bins: for each axis, in order or by name, a factor, edges, an axis or None.

        A `Binning` specifies the new bins of all axes.
        """
        binning = self.binning.rebinned(*bins, **named)
        target_indices = self.binning.merged_into(binning)
        if self.normalized_per:
            is_retained = target_indices < binning.size
            new_widths = binning.widths[:, target_indices[is_retained]]
            old_widths = self.binning.widths[:, is_retained]
            is_unchanged = np.isclose(new_widths, old_widths, BIN_WIDTH_RTOL, atol=0).all(1)
            self._validate_normalization_axes(np.flatnonzero(is_unchanged).tolist())
        return self._sum_bins("rebin", binning, target_indices, self.normalized_per)

    def slices(self, axis: int | str = -1) -> dict[str, Result]:
        """Return the results along `axis` in each bin of the other axes, keyed by their ranges.

        The correlations between slices are only in the `cov` of the complete result. Those
        of a joined result are its `parts`.
        """
        if self.parts:
            return dict(self.parts)
        normalized_per = (0,) if self.binning.position(axis) in self.normalized_per else ()
        return {
            row.label: replace(
                self,
                binning=row.binning,
                _estimate=transforms.select_bins(self._estimate, row.bins),
                unconstrained=tuple(np.flatnonzero(np.isin(row.bins, self.unconstrained)).tolist()),
                normalized_per=normalized_per,
            )
            for row in self.binning.slices(axis)
        }

    def to_record(self) -> Record:
        """Return the record that `hepunfold.save` writes."""
        return {
            "binning": self.binning.to_record(),
            "estimate": serialize_estimate(self._estimate),
            "method": self.method,
            "settings": dict(self.settings),
            "unconstrained": list(self.unconstrained),
            "group_of": dict(self.group_of),
            "is_density": self.is_density,
            "is_normalized": self.is_normalized,
            "luminosity": self.luminosity,
            "normalized_per": list(self.normalized_per),
            "quantity": self.quantity,
            "is_additive": self.is_additive,
            "parts": {name: part.to_record() for name, part in self.parts.items()},
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        return cls(
            binning=Binning.from_record(record["binning"]),
            _estimate=deserialize_estimate(record["estimate"]),
            method=record["method"],
            settings=record["settings"],
            unconstrained=tuple(record["unconstrained"]),
            group_of=record["group_of"],
            is_density=record["is_density"],
            is_normalized=record["is_normalized"],
            luminosity=record["luminosity"],
            normalized_per=tuple(record["normalized_per"]),
            quantity=record["quantity"],
            is_additive=record["is_additive"],
            parts={name: cls.from_record(part) for name, part in record["parts"].items()},
        )

    def __add__(self, other: Result | ArrayLike) -> Result:
        return apply_operator("+", self, other)

    def __radd__(self, other: ArrayLike) -> Result:
        return apply_operator("+", other, self)

    def __sub__(self, other: Result | ArrayLike) -> Result:
        return apply_operator("-", self, other)

    def __rsub__(self, other: ArrayLike) -> Result:
        return apply_operator("-", other, self)

    def __mul__(self, other: Result | ArrayLike) -> Result:
        return apply_operator("*", self, other)

    def __rmul__(self, other: ArrayLike) -> Result:
        return apply_operator("*", other, self)

    def __truediv__(self, other: Result | ArrayLike) -> Result:
        return apply_operator("/", self, other)

    def __rtruediv__(self, other: ArrayLike) -> Result:
        return apply_operator("/", other, self)

    def __pow__(self, other: Result | ArrayLike) -> Result:
        return apply_operator("**", self, other)

    def __neg__(self) -> Result:
        return 0 - self

    def __repr__(self) -> str:
        return build_summary_table(self).text()

    def _repr_html_(self) -> str:
        return build_summary_table(self).html()

    def __getstate__(self) -> dict[str, Any]:
        # Cached arrays would be writable after unpickling, so they are computed again.
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def _reshape_bins(self, flat: Array, unconstrained_value: float = np.nan) -> Array:
        """Return a read-only array in the truth shape, with the unconstrained bins replaced."""
        if self.unconstrained:
            flat = np.array(flat, dtype=float)
            flat[..., list(self.unconstrained)] = unconstrained_value
        return make_read_only(flat.reshape(flat.shape[:-1] + self.binning.shape))

    def _get_shifts(self, direction: int) -> Mapping[str, FloatArray]:
        rows_by_source = {
            source: compute_family_limits(rows) if is_envelope(rows) else expand_directions(rows)
            for source, rows in self._estimate.shifts.items()
        }
        return FrozenMapping(
            {
                source: self._reshape_bins(rows[direction])
                for source, rows in rows_by_source.items()
                if len(rows) == 2
            }
        )

    def _sum_covariances(self, sources: list[str]) -> Array:
        require_uncertainties(self)
        cov = self._estimate.sum_covariances(sources)
        # The first source alone carries the infinite variances.
        if self.unconstrained and self._estimate.sources[0] in sources:
            cov = cov.copy()
            cov[self.unconstrained, self.unconstrained] = np.inf
        return make_read_only(cov)

    def _require_attribute[Value](self, name: str, value: Value | None, hint: str) -> Value:
        if value is None:
            raise UnavailableAttributeError(f"This {self.method} result has no {name}: {hint}.")
        return value

    def _validate_normalization_axes(self, retained_axes: Sequence[int]) -> None:
        if not set(self.normalized_per) <= set(retained_axes):
            raise InputError(
                f"This result is normalized in each slice (normalized_per={self.normalized_per}), "
                "so slices cannot be added. Normalize last."
            )

    def _sum_bins(
        self,
        operation: str,
        binning: Binning,
        target_indices: IndexArray,
        normalized_per: tuple[int, ...],
    ) -> Result:
        """Return the result on `binning`, with each bin added to the bin of its target index."""
        if self.parts:
            raise InputError(f"A joined result has no {operation}. Apply it to one of its parts.")
        if not self.is_additive and np.bincount(target_indices)[: binning.size].max(initial=0) > 1:
            warn(
                f"{operation} adds the bins of a derived quantity ({self.quantity}), which may not "
                f"be additive. Apply {operation} to the results that it is derived from instead."
            )
        # A new bin is unconstrained if it contains an unconstrained bin and no measured content.
        is_filled = (self._estimate.values != 0) | (self._estimate.variances != 0)
        unconstrained = np.setdiff1d(
            target_indices[list(self.unconstrained)], [*target_indices[is_filled], binning.size]
        )
        summed = replace(
            self,
            binning=binning,
            unconstrained=tuple(unconstrained.tolist()),
            normalized_per=normalized_per,
        )
        estimate = transforms.sum_bins(self._estimate, target_indices, self.volumes, summed.volumes)
        return replace_estimate(summed, self._report_skipped_bins(operation, estimate))

    def _report_skipped_bins(self, operation: str, estimate: Estimate) -> Estimate:
        """Warn about the unconstrained bins, and list them in the diagnostics of `estimate`."""
        self._warn_skipped_bins(operation)
        skipped = {"skipped": list(self.unconstrained)} if self.unconstrained else {}
        return replace(estimate, diagnostics={**estimate.diagnostics, **skipped})

    def _warn_skipped_bins(self, operation: str) -> None:
        if self.unconstrained:
            warn(f"{operation} skips the bins that are not measured: {list(self.unconstrained)}.")


def require_uncertainties(result: Result) -> None:
    """Raise a `HepunfoldError` if the errors of `result` were skipped."""
    if not result._estimate.sources:
        raise HepunfoldError("This result has no uncertainties: it was made with errors=None.")


def get_estimate(result: Result) -> Estimate:
    """Return the flat arrays of `result`, which must not be modified. For use within hepunfold."""
    return result._estimate


def replace_estimate(result: Result, estimate: Estimate) -> Result:
    """Return a copy of `result` that holds `estimate`. For use within hepunfold."""
    return replace(result, _estimate=estimate)


def check_comparable(name: str, other: Result, result: Result) -> None:
    """Raise an `InputError` unless `other` has the bins and the units of `result`."""
    units, result_units = (
        f"is_density={item.is_density}, is_normalized={item.is_normalized}, "
        f"normalized_per={item.normalized_per}, "
        f"{'no' if item.luminosity is None or item.is_normalized else 'a'} luminosity"
        for item in (other, result)
    )
    if not other.binning.matches(result.binning) or units != result_units:
        raise InputError(
            f"{name} has {other.binning} and the units ({units}), but the result has "
            f"{result.binning} and the units ({result_units}). Transform both in the same way."
        )


def convert_prediction(
    result: Result,
    prediction: PredictionLike | Result,
    cov: HistogramLike | None = None,
    label: str = "",
) -> ConvertedPrediction:
    """Return `prediction` in the bins and units of `result`. A `Result` gives only its values."""
    slice_indices = None
    if result.is_normalized and not result.quantity:
        slice_indices = transforms.get_slice_indices(result.binning, result.normalized_per)
    units = ResultUnits(
        result.binning,
        result.values.ravel(),
        result.volumes,
        result.luminosity,
        slice_indices,
        is_spectrum=not (result.quantity or result.parts or isinstance(prediction, Result)),
    )
    if isinstance(prediction, Result):
        check_comparable(f"The prediction {label}".rstrip(), prediction, result)
        prediction = prediction.values
    return units.convert_prediction(to_prediction(prediction, cov, label))


def compute_result_chi2(
    result: Result, prediction: ConvertedPrediction, smearing: Array | None = None
) -> Chi2:
    """Return the chi-square of the output of `convert_prediction`."""
    require_uncertainties(result)
    is_measured = ~np.isnan(result.values.ravel())
    return compute_prediction_chi2(result._estimate, is_measured, prediction, smearing)


def build_summary_table(result: Result) -> Table:
    """Return the printout: the bins, the uncertainties and pulls, and the diagnostics."""
    binning, diagnostics = result.binning, result.diagnostics
    return Table(
        f"Result of {result.method}" + (f": {result.quantity}" if result.quantity else ""),
        format_bin_columns(binning, result.values.ravel(), result.errors.ravel()),
        (
            *describe_diagnostics(diagnostics, binning),
            *list_recommendations(diagnostics, binning, result.pulls),
        ),
        tuple(build_source_tables(result._estimate, result.group_of)),
    )
