"""The base class of the iterative methods: the iteration count, and each iteration's estimate."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, ClassVar, Self, overload

from hepunfold.errors import InputError, check_choice, check_count
from hepunfold.linear.stopping_rules import STOPPING_RULES, find_stopping_iteration
from hepunfold.linear.system import LinearSystem
from hepunfold.methods.classical import USER_SELECTION, Classical, build_estimate
from hepunfold.result import Estimate, LazyMapping
from hepunfold.shape.inference import CorrectionMode
from hepunfold.typing import Array, Record

MAX_ITERATIONS = 100_000  # error propagation stores every iterate
DEFAULT_ITERATION_LIMIT = 100  # for a stopping rule; by then little regularization remains


@dataclass(kw_only=True, eq=False)
class Iterative(Classical):
    """A method that implements `iterate`, and is regularized by its number of iterations.

    Parameters
    ----------
    iterations
        The number of iterations. With `stop`, their maximum, 100 by default.
    stop, tolerance
        Stop at the first iteration whose statistic is at most `tolerance`: ``"chi2"``, the
        refolded chi-square per bin (default 1); ``"change"``, the chi-square per bin between two
        refolded iterations (0.01); or ``"ks"``, their Kolmogorov distance in truth (0.01).
    """

    DEFAULT_ITERATIONS: ClassVar[int]
    VALUE_MATRIX_COUNT = 2
    SHAPE_CORRECTION_MODE = CorrectionMode.REWEIGHTED

    iterations: int | None = None
    stop: str | None = None
    tolerance: float | None = None

    solves_response_batches = True
    solves_sparse_response = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.iterations is not None:
            check_count("iterations", self.iterations, 1, MAX_ITERATIONS)
        check_choice("stop", self.stop, [*STOPPING_RULES, None])
        if self.tolerance is not None and not self.stop:
            raise InputError(
                f"tolerance={self.tolerance!r} requires a stopping rule. "
                f"Set stop to one of {list(STOPPING_RULES)}."
            )

    @property
    def has_data_dependent_regularization(self) -> bool:
        """True if a stopping rule selects the iteration count."""
        return self.stop is not None

    @abstractmethod
    def iterate(self, system: LinearSystem) -> Iterator[Array]:
        """Yield the unknowns after each iteration, indefinitely."""

    def build_initial_spectrum(self, system: LinearSystem) -> Array:
        """Return the unknowns before the first iteration."""
        return system.spectrum

    def tune(self, system: LinearSystem) -> tuple[Record, Record]:
        """Select the number of iterations."""
        if self.stop:
            count, reason = find_stopping_iteration(
                STOPPING_RULES[self.stop],
                self.tolerance,
                system,
                self.build_initial_spectrum(system),
                islice(self.iterate(system), self.iterations or DEFAULT_ITERATION_LIMIT),
            )
        elif self.iterations is None:
            count, reason = self.DEFAULT_ITERATIONS, "convention"
        else:
            count, reason = self.iterations, USER_SELECTION
        return {"iterations": count}, {"iterations": count, "chosen_by": reason}

    def solve(self, system: LinearSystem) -> Array:
        """Return the unknowns after the last iteration."""
        assert self.iterations is not None
        return next(islice(self.iterate(system), self.iterations - 1, None))

    def _compute_estimate(
        self, tuned_method: Self, system: LinearSystem, diagnostics: Record
    ) -> Estimate:
        estimate = super()._compute_estimate(tuned_method, system, diagnostics)
        # The user's executor may be shut down before the history is read.
        serial_method = self._copy_with(executor=None)
        return replace(estimate, history=_History(serial_method, tuned_method, system, estimate))


@dataclass(eq=False, repr=False)
class _History(Sequence[Estimate]):
    """The estimate after each iteration. Values and errors are computed on first access."""

    method: Iterative
    tuned_method: Iterative
    system: LinearSystem
    final_estimate: Estimate

    def __post_init__(self) -> None:
        self._errors_by_iteration: dict[int, dict[str, Any]] = {}

    def __len__(self) -> int:
        return self.tuned_method.iterations or 0

    @overload
    def __getitem__(self, index: int) -> Estimate: ...
    @overload
    def __getitem__(self, index: slice) -> list[Estimate]: ...
    def __getitem__(self, index: int | slice) -> Estimate | list[Estimate]:
        return self._estimates[index]

    @cached_property
    def _estimates(self) -> list[Estimate]:
        solutions = islice(self.tuned_method.iterate(self.system), len(self) - 1)
        return [
            *(self._build_lazy_estimate(count, x) for count, x in enumerate(solutions, 1)),
            replace(self.final_estimate, diagnostics={"iterations": len(self)}),
        ]

    def _build_lazy_estimate(self, iteration_count: int, solution: Array) -> Estimate:
        compute_errors = partial(self._compute_source_errors, iteration_count)
        covariance_by_source, shifts = (
            LazyMapping(compute_errors, {source: source for source in sources})
            for sources in (self.final_estimate.covariance_by_source, self.final_estimate.shifts)
        )
        estimate = build_estimate(self.system, solution, {"iterations": iteration_count})
        return replace(estimate, covariance_by_source=covariance_by_source, shifts=shifts)

    def _compute_source_errors(self, iteration_count: int, source: str) -> Any:
        """Return the covariance or the shifts of `source`, and cache those of all sources."""
        if iteration_count not in self._errors_by_iteration:
            tuned_method = self.tuned_method._copy_with(iterations=iteration_count)
            errors = self.method._propagate_errors(tuned_method, self.system, self.system.observed)
            self._errors_by_iteration[iteration_count] = {
                **errors.covariance_by_source,
                **errors.shifts,
            }
        return self._errors_by_iteration[iteration_count][source]
