"""The user's model of the truth spectrum, as a function of an array of parameters."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np

from hepunfold.binning import Binning
from hepunfold.errors import InputError, check_choice
from hepunfold.inputs import read_histogram
from hepunfold.typing import Array, BoolArray, HistogramLike

type ModelFunction = Callable[..., HistogramLike]
type Limits = Mapping[str, tuple[float | None, float | None]]


@dataclass(frozen=True, eq=False)
class TruthModel:
    """A validated model, whose parameters are in the order of `names`.

    Attributes
    ----------
    bin_mask
        True for the truth bins that contribute to the data. The model may be NaN in the others.
    bounds
        As [lower or upper, parameter].
    """

    function: ModelFunction
    binning: Binning
    bin_mask: BoolArray
    names: tuple[str, ...]
    start: Array
    bounds: Array
    is_fixed: BoolArray

    @classmethod
    def from_arguments(
        cls,
        function: ModelFunction,
        start: Mapping[str, float],
        limits: Limits,
        fixed: str | Iterable[str],
        binning: Binning,
        bin_mask: BoolArray,
    ) -> Self:
        """Validate the arguments of `fit_parameters`."""
        _check_start(function, start)
        fixed_names = [fixed] if isinstance(fixed, str) else list(fixed)
        for name in fixed_names:
            check_choice("parameter in fixed", name, start)
        for name in limits:
            check_choice("parameter in limits", name, start)
        is_fixed = np.array([name in fixed_names for name in start])
        if is_fixed.all():
            raise InputError(f"fixed={fixed_names} leaves no parameter to fit.")
        bounds = [_read_limits(name, limits.get(name, (None, None)), start[name]) for name in start]
        values = np.array([*start.values()], dtype=float)
        model = cls(
            function, binning, bin_mask, tuple(start), values, np.transpose(bounds), is_fixed
        )
        truth = model.compute_fitted_bins(values)
        if not (np.isfinite(truth).all() and truth.sum() > 0):
            raise InputError(
                f"The model must return finite counts with a positive sum at start={dict(start)}, "
                f"but their sum is {truth.sum():g}."
            )
        return model

    def name_values(self, values: Array) -> dict[str, float]:
        """Return the keyword arguments of `function`."""
        return dict(zip(self.names, map(float, values), strict=True))

    def compute_spectrum(self, values: Array) -> Array:
        """Return the counts in all flat truth bins."""
        spectrum = self.function(**self.name_values(values))
        if isinstance(spectrum, np.ndarray) and spectrum.shape == self.binning.shape:
            return spectrum.astype(float).ravel()
        histogram = read_histogram(spectrum, "spectrum of the model", validate=False)
        return histogram.rebin_to(self.binning, "truth")[0]

    def compute_fitted_bins(self, values: Array) -> Array:
        """Return the counts in the bins of `bin_mask`."""
        return self.compute_spectrum(values)[self.bin_mask]

    def compute_derivatives(self, values: Array, steps: Array) -> Array:
        """Return the central differences within the bounds, as [free parameter, fitted bin]."""
        derivatives = []
        for index in np.flatnonzero(~self.is_fixed):
            offsets = np.outer([-1, 1], steps * (np.arange(values.size) == index))
            low, high = (values + offsets).clip(*self.bounds)
            change = self.compute_fitted_bins(high) - self.compute_fitted_bins(low)
            derivatives.append(change / (high[index] - low[index]))
        return np.array(derivatives)


def _check_start(function: ModelFunction, start: Mapping[str, float]) -> None:
    if not callable(function):
        raise InputError(f"model must be a function of the parameters, not {function!r:.80}.")
    if not (isinstance(start, Mapping) and start):
        raise InputError(f"start must be {{parameter name: initial value}}, not {start!r:.80}.")
    for name, value in start.items():
        if not (isinstance(value, Real) and np.isfinite(float(value))):
            raise InputError(f"start[{name!r}] must be a finite number, not {value!r:.80}.")
    try:
        inspect.signature(function).bind(**start)
    except TypeError as error:
        raise InputError(f"The model cannot be called with {list(start)}: {error}.") from None
    except ValueError:  # a compiled function may have no signature
        pass


def _read_limits(name: str, limits: object, start: float) -> tuple[float, float]:
    match limits:
        case [None | Real() as low, None | Real() as high]:
            lower = -np.inf if low is None else float(low)
            upper = np.inf if high is None else float(high)
            if lower <= start <= upper and lower < upper:
                return lower, upper
    raise InputError(
        f"limits[{name!r}] must be (lower, upper) around the initial value {start:g}, each a "
        f"number or None, not {limits!r:.80}."
    )
