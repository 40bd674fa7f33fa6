"""A prior given as a function. It is called for each spectrum, unless declared vectorized."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.errors import InputError
from hepunfold.likelihood.parameters import ParameterSet
from hepunfold.typing import Array, FloatArray


@dataclass(frozen=True)
class VectorizedPrior:
    """A `prior` that evaluates many spectra in one call, which is much faster.

    Parameters
    ----------
    log_density
        Maps spectra of shape ``(count, *truth_shape)`` to their log densities, of shape
        ``(count,)``. It returns ``-inf`` where the density is zero.

    Examples
    --------
    >>> prior = VectorizedPrior(lambda t: -0.5 * (t[:, 0] - t[:, 1]) ** 2)
    >>> prior(np.array([[3.0, 1.0], [2.0, 1.0]])).tolist()
    [-2.0, -0.5]
    """

    log_density: Callable[[FloatArray], ArrayLike]

    def __post_init__(self) -> None:
        if not callable(self.log_density):
            raise InputError(f"log_density must be a function, not {self.log_density!r}.")

    def __call__(self, spectra: FloatArray) -> FloatArray:
        """Return the log density of each of the `spectra` along the first axis."""
        log_densities = np.asarray(self.log_density(spectra), dtype=float)
        if log_densities.shape != spectra.shape[:1]:
            raise InputError(
                f"The log_density of a VectorizedPrior returned the shape {log_densities.shape} "
                f"for spectra of shape {spectra.shape}. Return one number for each spectrum along "
                "the first axis."
            )
        return log_densities


@dataclass(frozen=True, eq=False)
class UserLogDensity:
    """A user's log density of truth spectra, as a function of the yield parameters."""

    function: Callable[[FloatArray], ArrayLike]
    parameters: ParameterSet
    truth_shape: tuple[int, ...]

    def __call__(self, yields: Array) -> Array:
        """Return the log density at `yields[..., yield parameter]`."""
        spectra = self.parameters.expand_to_truth_bins(yields).reshape(-1, *self.truth_shape)
        if isinstance(self.function, VectorizedPrior):
            log_densities = self.function(spectra)
        else:
            log_densities = np.array([self._evaluate_spectrum(spectrum) for spectrum in spectra])
        if np.isnan(log_densities).any() or np.isposinf(log_densities).any():
            raise InputError(
                "The function given as prior returned a log density of NaN or +inf. Return -inf "
                "where the density is 0."
            )
        return log_densities.reshape(yields.shape[:-1])

    def _evaluate_spectrum(self, spectrum: FloatArray) -> float:
        try:
            log_density = np.asarray(self.function(spectrum), dtype=float)
        except IndexError as error:  # includes NumPy's AxisError
            raise InputError(
                f"The function given as prior raised {error!r} for one spectrum of shape "
                f"{self.truth_shape}. If it expects many spectra along a first axis, pass "
                "prior=hepunfold.VectorizedPrior(function)."
            ) from error
        if log_density.size != 1:
            raise InputError(
                f"The function given as prior returned {log_density.size} numbers for one spectrum "
                f"of shape {self.truth_shape}. Return their sum."
            )
        return log_density.item()
