"""`RooUnfoldErrors` and `RooUnfoldParms`, which summarize repeated unfoldings as histograms."""

import math
from dataclasses import dataclass

import numpy as np

from hepunfold.binning import Axis
from hepunfold.errors import InputError
from hepunfold.inputs import Histogram
from hepunfold.roounfold.arguments import is_null
from hepunfold.roounfold.base import RooUnfold
from hepunfold.roounfold.converters import HistogramOutput, VectorOutput
from hepunfold.roounfold.named import TNamedMixin
from hepunfold.roounfold.toys import check_toy_count
from hepunfold.roounfold.vector_layout import VectorLayout, extend_axis
from hepunfold.typing import Array, HistogramLike

MAX_CHI2 = 1e10  # RooUnfoldParms omits a larger value, which comes from a singular covariance
STEP_TOLERANCE = 1e-9  # in steps: a range such as 0.3 / 0.1 rounds to just below an integer


class RooUnfoldErrors(TNamedMixin):
    """Compare the propagated errors of `unfold` with the spread of `NToys` toys.

    With `Truth`, the propagated errors are the means over the toys, and `Chi2` is available.
    """

    def __init__(self, NToys: int, unfold: RooUnfold, Truth: HistogramLike | None = None) -> None:
        check_toy_count(NToys)
        self._converter = unfold.converter
        self._layout = VectorLayout((_build_element_axis(unfold.response().truth_layout),))
        self._chi2_values: Array | None = None
        if is_null(Truth):
            unfold.SetNToys(NToys)
            self._errors = np.array(unfold.EunfoldV(unfold.kErrors))
            self._spreads = np.array(unfold.EunfoldV(unfold.kErrorsToys))
            self._spread_variances = np.zeros_like(self._spreads)
        else:
            values, errors, self._chi2_values = unfold.compute_toys(NToys, Truth)
            self._errors, self._spreads = errors.mean(axis=0), values.std(axis=0)
            self._spread_variances = self._spreads**2 / (2 * NToys)

    def UnfoldingError(self) -> HistogramOutput:
        """Return the propagated error of each bin."""
        histogram = self._layout.build_histogram(self._errors, np.zeros_like(self._errors))
        return self._converter.to_histogram(histogram, "unferr", "Unfolding errors")

    def RMSResiduals(self) -> HistogramOutput:
        """Return the standard deviation of the toys in each bin."""
        histogram = self._layout.build_histogram(self._spreads, self._spread_variances)
        return self._converter.to_histogram(histogram, "toyerr", "Toy MC RMS")

    def Chi2(self) -> VectorOutput | None:
        """Return each toy's bin-by-bin chi-square as a TNtuple or an array; None without truth."""
        if self._chi2_values is None:
            return None
        return self._converter.to_ntuple(self._chi2_values, "chi2")


@dataclass(frozen=True, eq=False)
class _ScanPoint:
    """The results for one value of the regularization parameter. The arrays need a truth."""

    mean_error: float
    residuals: Array
    chi2_values: Array


class RooUnfoldParms(TNamedMixin):
    """Scan the regularization parameter of `unfold`, by default over the range that it suggests.

    Each bin of an output starts at its value of the parameter, so the maximum is in the overflow.
    The chi-square and the residuals need `truth`.
    """

    def __init__(
        self,
        unfold: RooUnfold,
        err: int = RooUnfold.kCovariance,
        truth: HistogramLike | None = None,
    ) -> None:
        self._unfolding, self._error_treatment = unfold, err
        self._truth = None if is_null(truth) else truth
        self._minimum, self._maximum = unfold.GetMinParm(), unfold.GetMaxParm()
        self._step = unfold.GetStepSizeParm()
        self._points: list[_ScanPoint] = []

    def SetMinParm(self, minimum: float) -> None:
        """Set the first value of the parameter."""
        self._minimum, self._points = minimum, []

    def SetMaxParm(self, maximum: float) -> None:
        """Set the last value of the parameter."""
        self._maximum, self._points = maximum, []

    def SetStepSizeParm(self, step: float) -> None:
        """Set the difference between successive values of the parameter."""
        self._step, self._points = step, []

    def GetRMSError(self) -> HistogramOutput:
        """Return the profile of the mean error of the bins."""
        samples = [np.array([point.mean_error]) for point in self._get_points()]
        return self._to_profile(samples, "herr", "Mean error vs regparm")

    def GetChi2(self) -> HistogramOutput:
        """Return the profile of the chi-square between the result and the truth."""
        samples = [point.chi2_values for point in self._get_points()]
        return self._to_profile(samples, "hch2", "#chi^{2} vs regparm")

    def GetMeanResiduals(self) -> HistogramOutput:
        """Return the profile of the result minus the truth."""
        samples = [point.residuals for point in self._get_points()]
        return self._to_profile(samples, "hres", "Mean residual vs regparm")

    def GetRMSResiduals(self) -> HistogramOutput:
        """Return the errors of `GetMeanResiduals`: the standard deviation over sqrt(bins)."""
        samples = [point.residuals for point in self._get_points()]
        errors = [sample.std() / math.sqrt(sample.size) if sample.size else 0 for sample in samples]
        cells = np.array([0.0, *errors])
        histogram = Histogram((self._build_axis(),), cells, np.zeros_like(cells), "")
        return self._unfolding.converter.to_histogram(histogram, "hrms", "RMS of residuals")

    def _build_axis(self) -> Axis:
        minimum, maximum, step = self._minimum, self._maximum, self._step
        step_count = math.floor((maximum - minimum) / step + STEP_TOLERANCE) if step > 0 else 0
        if step_count < 1:
            raise InputError(
                f"The scan from {minimum:g} to {maximum:g} in steps of {step:g} has no step. "
                "Call SetMinParm, SetMaxParm and SetStepSizeParm."
            )
        return Axis.from_range(step_count, minimum, minimum + step_count * step)

    def _get_points(self) -> list[_ScanPoint]:
        if not self._points:
            parameters = self._minimum + self._step * np.arange(len(self._build_axis()) + 1)
            self._points = list(map(self._compute_point, parameters.tolist()))
        return self._points

    def _compute_point(self, parameter: float) -> _ScanPoint:
        unfolding = self._unfolding.Clone()
        unfolding.SetRegParm(parameter)
        errors = np.array(unfolding.EunfoldV(self._error_treatment))
        if self._truth is None:
            return _ScanPoint(errors.mean(), np.empty(0), np.empty(0))
        values = np.array(unfolding.Vunfold())
        truth, _ = unfolding.response().truth_layout.read_vectors(self._truth, "truth", "truth")
        chi2 = np.array([unfolding.Chi2(self._truth, self._error_treatment)])
        residuals = (values - truth)[(values != 0) | (errors > 0)]
        return _ScanPoint(errors.mean(), residuals, chi2[chi2 <= MAX_CHI2])

    def _to_profile(self, samples: list[Array], name: str, title: str) -> HistogramOutput:
        axis = self._build_axis()
        centers = np.repeat(axis.edges + self._step / 2, list(map(len, samples)))
        converter = self._unfolding.converter
        return converter.to_profile(axis, centers, np.concatenate(samples), name, title)


def _build_element_axis(layout: VectorLayout) -> Axis:
    """Return an axis with one bin for each element of a vector."""
    if len(layout.axes) > 1:
        return Axis.from_size(layout.size)
    (axis,) = layout.axes
    return extend_axis(axis) if layout.flow else axis
