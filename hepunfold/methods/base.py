"""The interface of an unfolding method."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import ClassVar, Self

from hepunfold.problem import Dataset, Problem
from hepunfold.result import BatchResult, Estimate
from hepunfold.shape.inference import CorrectionMode
from hepunfold.typing import Record


@dataclass(kw_only=True, eq=False)
class Method(ABC):
    """An unfolding method. A subclass is a dataclass whose additional fields are its options."""

    SHAPE_CORRECTION_MODE: ClassVar[CorrectionMode] = CorrectionMode.EFFECTIVE

    problem: Problem
    seed: int

    @classmethod
    @cache
    def get_option_names(cls) -> tuple[str, ...]:
        """Return the names of the options that `Unfolder` passes to this method."""
        names = [field.name for field in fields(cls) if field.init]
        return tuple(name for name in names if name not in ("problem", "seed"))

    @property
    def corrects_shape_by_default(self) -> bool:
        """The default of the option ``shape_correction``."""
        return True

    @contextmanager
    def use_problem(self, problem: Problem) -> Iterator[Self]:
        """Yield this method for another problem. What it learns there is kept afterwards."""
        if problem is self.problem:
            yield self
            return
        method = replace(self, problem=problem)
        if state := self.get_state():
            method.set_state(state)
        yield method
        if state := method.get_state():
            self.set_state(state)

    @abstractmethod
    def unfold(self, data: Dataset) -> Estimate:
        """Unfold one dataset."""

    @abstractmethod
    def unfold_many(self, data: Dataset) -> BatchResult:
        """Unfold the datasets along the first axis. The result is over flat truth bins."""

    def fit(self, data: Dataset) -> None:  # noqa: B027
        """Train an amortized method for datasets similar to `data`."""

    def get_state(self) -> Record | None:
        """Return the trained parameters, or None if the method is not trained."""
        return None

    def set_state(self, state: Record) -> None:  # noqa: B027
        """Load the trained parameters that `get_state` returned."""
