"""The profile likelihood of a fit: intervals, scans and contours, by either of two backends.

An interval is the range in which the deviance -2 ln(L / L_max), maximized over all other
parameters, is at most z^2 (Wilks' theorem).
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.errors import InputError, check_choice, check_count, check_level
from hepunfold.likelihood.fit_result import FitResult
from hepunfold.likelihood.minuit_profile import MinuitProfile, is_suited_to_minuit
from hepunfold.likelihood.newton_profile import NewtonProfile
from hepunfold.likelihood.parameters import NOT_FITTED
from hepunfold.progress import report_progress
from hepunfold.result.bin_maps import DerivedBins
from hepunfold.statistics import ONE_SIGMA, convert_level_to_sigmas
from hepunfold.typing import Array, IndexArray

if TYPE_CHECKING:
    from iminuit import Minuit

INTERVAL_BACKENDS = "minuit", "newton"
MAX_POINTS = 10_000  # each point of a scan or contour is one fit
MAX_SCAN_SIGMAS = 100  # a larger value is more likely a mistake than a range of interest
# If a bin is fewer sigmas above zero, MINOS takes seconds for a sum or fraction, and often fails.
MIN_DERIVED_MINOS_SIGNIFICANCE = 3
# With more truth bins, the intervals can take far longer than the fit, so outputs omit them.
MAX_BINS_WITH_DEFAULT_INTERVALS = 200


@dataclass(frozen=True, eq=False)
class ProfileLikelihood:
    """The profiles of a fit. A parameter is a flat truth bin index or a systematic's name.

    Attributes
    ----------
    requested_backend
        One of `INTERVAL_BACKENDS`, or None for Minuit where it is suited.
    coordinates
        The (origin, unit) of each systematic whose public value is ``origin + unit * theta``.
    """

    fit: FitResult
    requested_backend: str | None = None
    coordinates: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    _intervals: dict[tuple[DerivedBins | None, float], Array] = field(default_factory=dict)

    @cached_property
    def backend(self) -> str:
        """The backend that computes the intervals, scans and contours."""
        return self.requested_backend or ("minuit" if is_suited_to_minuit(self.fit) else "newton")

    @cached_property
    def derived_backend(self) -> str:
        """The backend for sums and fractions of the truth bins."""
        is_yield = self.fit.posterior.parameters.is_yield
        significances = self.fit.evaluation.truth[0] / self.fit.approximation.errors[is_yield]
        if self.requested_backend or significances.min() > MIN_DERIVED_MINOS_SIGNIFICANCE:
            return self.backend
        return "newton"

    @property
    def minuit(self) -> Minuit:
        """The `Minuit` object at the maximum, with either backend."""
        return self._minuit_profile.minuit

    def compute_interval(
        self, level: float, bins: DerivedBins | None = None
    ) -> tuple[Array, Array]:
        """Return the lower and upper limits of `bins`, or of each flat truth bin, at `level`."""
        if (bins, level) not in self._intervals:
            parameters, sigmas = self.fit.posterior.parameters, convert_level_to_sigmas(level)
            truth_bins = parameters.truth_bin_indices
            backend = self.backend if bins is None else self.derived_backend
            algorithm = "MINOS" if backend == "minuit" else "Newton's method"
            with report_progress(f"Finding profile-likelihood intervals by {algorithm}"):
                if bins is None:
                    limits = np.zeros((2, parameters.index_by_truth_bin.size))
                    indices = parameters.index_by_truth_bin[truth_bins]
                    limits[:, truth_bins] = self._find_limits(self._solver, indices, sigmas)
                else:
                    limits = self._find_derived_limits(bins, sigmas)
            self._intervals[bins, level] = limits
        lower, upper = self._intervals[bins, level]
        return lower, upper

    def is_interval_deferred(self, bins: DerivedBins | None = None) -> bool:
        """Return True if the fit is large, and nobody has requested the one-sigma intervals."""
        bin_count = self.fit.posterior.parameters.truth_bin_indices.size
        is_requested = bool(self.requested_backend) or (bins, ONE_SIGMA) in self._intervals
        return bin_count > MAX_BINS_WITH_DEFAULT_INTERVALS and not is_requested

    @report_progress("Scanning the likelihood")
    def scan(
        self, parameter: int | str, *, values: ArrayLike | None, points: int, sigmas: float
    ) -> tuple[Array, Array]:
        """Return values of `parameter`, and the profiled deviance at each.

        Without `values`, `points` equidistant ones span the interval of `sigmas` sigmas.
        """
        index = self._get_parameter_index(parameter)
        origin, unit = self._get_coordinates(parameter)
        if values is None:
            if not 0 < sigmas <= MAX_SCAN_SIGMAS:
                raise InputError(
                    f"sigmas must be above 0 and at most {MAX_SCAN_SIGMAS}, not {sigmas!r}."
                )
            check_count("points", points, 3, MAX_POINTS)
            lower, upper = self._find_limits(NewtonProfile(self.fit), np.array([index]), sigmas)
            values = origin + unit * np.linspace(lower, upper, points)
        grid = np.array(values, dtype=float).ravel()
        lower_bound = 0 if isinstance(parameter, Integral) else -np.inf
        if not (is_valid := np.isfinite(grid) & (grid >= lower_bound)).all():
            raise InputError(
                "The values of a scan must be finite, and not negative for a bin, but values "
                f"contains {grid[~is_valid][0]}."
            )
        check_count("The number of values", grid.size, 1, MAX_POINTS)

        return grid, self._compute_deviances(index, (grid - origin) / unit)

    @report_progress("Tracing a contour")
    def contour(self, first: int | str, second: int | str, level: float, *, points: int) -> Array:
        """Return the closed boundary of the joint confidence region at `level`, as [point, 2]."""
        indices = np.array([self._get_parameter_index(first), self._get_parameter_index(second)])
        if indices[0] == indices[1]:
            raise InputError(f"A contour needs two different parameters, not {first!r} twice.")
        check_level(level)
        check_count("points", points, 3, MAX_POINTS)

        max_deviance = -2 * np.log1p(-level)  # the chi-square quantile for two degrees of freedom
        curve = self._find_contour(indices, max_deviance, points - 1)
        origins, units = np.transpose([self._get_coordinates(item) for item in (first, second)])
        return origins + units * np.concatenate([curve, curve[:1]])

    @cached_property
    def _minuit_profile(self) -> MinuitProfile:
        return MinuitProfile(self.fit, self.coordinates)

    @cached_property
    def _solver(self) -> NewtonProfile:
        return self._minuit_profile if self.backend == "minuit" else NewtonProfile(self.fit)

    def _find_limits(self, solver: NewtonProfile, indices: IndexArray, sigmas: float) -> Array:
        return solver.find_limits(indices, sigmas)

    def _find_derived_limits(self, bins: DerivedBins, sigmas: float) -> Array:
        solver = self._solver if self.derived_backend == "minuit" else NewtonProfile(self.fit)
        return solver.find_derived_limits(bins, sigmas)

    def _compute_deviances(self, index: int, values: Array) -> Array:
        return self._solver.compute_deviances(index, values)

    def _find_contour(self, indices: IndexArray, max_deviance: float, size: int) -> Array:
        return self._solver.find_contour(indices, max_deviance, size)

    def _get_coordinates(self, parameter: int | str) -> tuple[float, float]:
        return self.coordinates.get(parameter, (0, 1)) if isinstance(parameter, str) else (0, 1)

    def _get_systematic_indices(self) -> dict[str, int]:
        parameters = self.fit.posterior.parameters
        indices = range(parameters.size)[parameters.systematic_slice]
        return dict(zip(parameters.systematic_names, indices, strict=True))

    def _get_parameter_index(self, parameter: int | str) -> int:
        parameters = self.fit.posterior.parameters
        if not isinstance(parameter, Integral):
            index_by_name = self._get_systematic_indices()
            check_choice("flat bin index or systematic", parameter, list(index_by_name))
            return index_by_name[str(parameter)]
        truth_bin, bin_count = int(parameter), parameters.index_by_truth_bin.size
        if not 0 <= truth_bin < bin_count or parameters.index_by_truth_bin[truth_bin] == NOT_FITTED:
            raise InputError(
                f"Bin {truth_bin} is not fitted. Pass the flat index, from 0 to {bin_count - 1}, "
                "of a truth bin with nonzero efficiency."
            )
        return int(parameters.index_by_truth_bin[truth_bin])
