"""The output of a method, over flat truth bins. Users see it only through `Result`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.covariance import Covariance, check_covariance_memory, to_matrix
from hepunfold.inputs.replicas import Replicas
from hepunfold.linalg import make_read_only, symmetrize_matrix
from hepunfold.result.intervals import Derivation
from hepunfold.result.lineage import Dependency, InputSummary, Origin, compute_digest
from hepunfold.sparse_low_rank import AnyMatrix
from hepunfold.statistics import convert_level_to_sigmas
from hepunfold.typing import Array

if TYPE_CHECKING:
    from iminuit import Minuit

# Maps a probability level to the lower and upper limits of all flat truth bins.
type IntervalFunction = Callable[[float], tuple[Array, Array]]


class SupportsProfiling(Protocol):
    """A profile likelihood. A parameter is a flat bin index or the name of a systematic."""

    @property
    def minuit(self) -> Minuit:
        """The `Minuit` object at the maximum."""

    def scan(
        self, parameter: int | str, *, values: ArrayLike | None, points: int, sigmas: float
    ) -> tuple[Array, Array]:
        """Return values of `parameter`, and -2 ln(L / L_max) at each."""

    def contour(self, first: int | str, second: int | str, level: float, *, points: int) -> Array:
        """Return the confidence contour of two parameters, of shape (points, 2)."""


@dataclass(frozen=True, eq=False)
class JointDraw:
    """What the rows of posterior samples are draws of. With equal `keys`, they correspond.

    Attributes
    ----------
    keys
        The digest of one posterior, or of each step that added `members`.
    members
        By digest, the estimates whose samples were coupled, with their rows in this draw.
    """

    keys: tuple[str, ...]
    members: Mapping[str, Estimate] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Estimate:
    """Finite arrays over all flat truth bins. Bins that were not fitted hold zeros.

    Attributes
    ----------
    values
        The unfolded spectrum.
    covariance_by_source
        The covariance from each source of uncertainty, as a matrix or as factors. Empty if errors
        were not requested.
    shifts
        For sources that shift all bins coherently, the change of `values`: two rows (up, down),
        one row that is symmetrized, or more for the members of a `hepunfold.families` source.
        The covariance is the mean of the rows' outer products.
        The incoherent remainder of such a source is in `covariance_by_source`.
    diagnostics
        The entries of `Result.diagnostics`.
    samples, mode
        Posterior draws, of shape (samples, bins), and the maximum of the posterior.
    smearing
        A[i, k], which maps a true spectrum to the expectation of a regularized estimate.
    replicas
        The bootstrap fluctuations of the source ``"data"``, if the data had replicas.
    history
        The estimate after each iteration.
    pulls
        The fitted value and error of each nuisance parameter.
    nuisance_samples
        The parameter of each systematic in each row of `samples`; for a family, one for each row
        of its `shifts`. That of a free rate is the factor on its background.
    rates
        The fitted factor on each background with a free rate, and its error.
    expected
        The refolded estimate in each measured bin, including fakes and backgrounds.
    compute_interval
        The intervals, if they are neither Gaussian nor quantiles of `samples`.
    is_interval_deferred
        Returns True while outputs must not call `compute_interval`, as for a large fit.
    derivation
        Gives sums and fractions of these bins their profile-likelihood intervals.
    log_prob
        The log posterior density of spectra of shape (spectra, bins).
    profile
        The profile likelihood.
    interpolates_unconstrained_bins
        True if the regularization assigns values to truth bins with zero efficiency.
    inputs
        Identifies the data and the simulation of the unfolding.
    normalizations
        For each source that multiplies all bins by one factor, the relative shift of each row.
    dependencies, draw
        Set once the values are no longer those of the unfolding. Read `origin_dependencies` and
        `joint_draw`.
    """

    values: Array
    covariance_by_source: Mapping[str, Covariance] = field(default_factory=dict)
    shifts: Mapping[str, Array] = field(default_factory=dict)
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    samples: Array | None = None
    mode: Array | None = None
    smearing: AnyMatrix | None = None
    replicas: Replicas | None = None
    history: Sequence[Estimate] = ()
    pulls: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    nuisance_samples: Mapping[str, Array] = field(default_factory=dict)
    rates: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    expected: Array | None = None
    compute_interval: IntervalFunction | None = None
    is_interval_deferred: Callable[[], bool] | None = None
    derivation: Derivation | None = None
    log_prob: Callable[[Array], Array] | None = None
    profile: SupportsProfiling | None = None
    interpolates_unconstrained_bins: bool = False
    inputs: InputSummary = field(default_factory=InputSummary)
    normalizations: Mapping[str, Array] = field(default_factory=dict)
    dependencies: tuple[Dependency, ...] = ()
    draw: JointDraw | None = None

    @property
    def sources(self) -> list[str]:
        """The names of all sources of uncertainty."""
        return list(dict.fromkeys([*self.covariance_by_source, *self.shifts]))

    @property
    def shared_shifts(self) -> dict[str, Array]:
        """The `shifts` that are correlated with those of the same name in another unfolding."""
        rate_sources = self.inputs.rate_sources
        return {name: self.shifts[name] for name in self.shifts if name not in rate_sources}

    @cached_property
    def origin_dependencies(self) -> tuple[Dependency, ...]:
        """The unfoldings that the values are a function of, which is by default this one."""
        if self.dependencies or not self.covariance_by_source:
            return self.dependencies
        rate_sources = filter(self.shifts.__contains__, self.inputs.rate_sources)
        rate_shifts = {source: self.shifts[source] for source in rate_sources}
        origin = Origin(
            self.values, self.covariance_by_source, rate_shifts, self.inputs, self.replicas
        )
        return (Dependency.from_origin(origin),)

    @property
    def joint_draw(self) -> JointDraw:
        """The draw of `samples`, which is by default that of this posterior."""
        return self.draw or JointDraw((compute_digest(self.values),))

    @property
    def has_deferred_interval(self) -> bool:
        """True if outputs must omit the intervals."""
        return bool(self.is_interval_deferred and self.is_interval_deferred())

    @cached_property
    def cov(self) -> Array:
        """The total covariance."""
        return self.sum_covariances(self.sources)

    @cached_property
    def variances(self) -> Array:
        """The diagonal of `cov`, computed without that matrix."""
        variances = np.zeros(self.values.size)
        for cov in self.covariance_by_source.values():
            variances += cov.diagonal()
        if self.shifts:
            variances += (self._stack_shifts(list(self.shifts)) ** 2).sum(0)
        return make_read_only(np.maximum(variances, 0))

    def compute_limits(self, level: float) -> tuple[Array, Array]:
        """Return the limits at `level`: `compute_interval`, quantiles, or else Gaussian ones."""
        if self.compute_interval:
            return self.compute_interval(level)
        if self.samples is not None:
            lower, upper = np.quantile(self.samples, [0.5 - level / 2, 0.5 + level / 2], 0)
            return lower, upper
        half_width = convert_level_to_sigmas(level) * np.sqrt(self.variances)
        return self.values - half_width, self.values + half_width

    def sum_covariances(self, sources: Sequence[str]) -> Array:
        """Return the sum of the covariances of `sources`; an absent source contributes zero."""
        check_covariance_memory(self.values.size)
        total = np.zeros((self.values.size,) * 2)
        for source in sources:
            if source in self.covariance_by_source:
                total += to_matrix(self.covariance_by_source[source])
        if shift_sources := [source for source in sources if source in self.shifts]:
            covariance_factor = self._stack_shifts(shift_sources)
            total += covariance_factor.T @ covariance_factor
        return make_read_only(symmetrize_matrix(total))

    def _stack_shifts(self, sources: Sequence[str]) -> Array:
        """Return F[component, bin], for which F'F is the covariance of the shifts of `sources`."""
        shifts = (self.shifts[source] for source in sources)
        return np.concatenate([rows / len(rows) ** 0.5 for rows in shifts])

    def compute_variances(self, source: str) -> Array:
        """Return the diagonal of the covariance of `source`, without building the matrix."""
        variances = np.zeros(self.values.size)
        if source in self.covariance_by_source:
            variances += np.maximum(self.covariance_by_source[source].diagonal(), 0)
        if source in self.shifts:
            variances += np.mean(self.shifts[source] ** 2, 0)
        return variances
