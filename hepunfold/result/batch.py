"""The result of unfolding many datasets."""

from collections.abc import Callable
from functools import cached_property

from hepunfold.typing import FloatArray


class BatchResult:
    """Values and errors of shape (datasets, *truth shape). Errors are computed on first use."""

    def __init__(self, values: FloatArray, compute_errors: Callable[[], FloatArray]) -> None:
        self.values = values
        self._compute_errors = compute_errors

    @cached_property
    def errors(self) -> FloatArray:
        """The total uncertainty of each value."""
        return self._compute_errors()

    def __len__(self) -> int:
        return len(self.values)
