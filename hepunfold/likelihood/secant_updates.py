"""Correct an approximate Hessian by the observed changes of the gradient (limited-memory BFGS).

The Gauss-Newton Hessian omits terms that grow with the number of bins, such as that between the
rate of a background and its statistics. They matter in few directions, which the steps reveal. See
Nocedal and Wright, Numerical Optimization, 2nd edition, section 7.2.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hepunfold.linalg import safe_divide
from hepunfold.typing import Array, BoolArray

MAX_PAIR_COUNT = 8  # each pair takes the memory of two batches of points


@dataclass(frozen=True, eq=False)
class SecantUpdates:
    """The latest steps of each point of a batch, and the decrease of the gradient over each.

    All arrays are [point, parameter].
    """

    pairs: tuple[tuple[Array, Array], ...] = ()

    def __getitem__(self, index: BoolArray) -> Self:
        pairs = tuple((step[index], change[index]) for step, change in self.pairs)
        return replace(self, pairs=pairs)

    def restrict_pairs(self, is_free: BoolArray, added_diagonal: Array) -> Self:
        """Return the pairs in the parameters `is_free`, for a Hessian with one more diagonal."""
        pairs = tuple(
            (step * is_free, (change + added_diagonal * step) * is_free)
            for step, change in self.pairs
        )
        return replace(self, pairs=pairs)

    def append_pair(self, step: Array, gradient_decrease: Array) -> Self:
        """Return a copy that includes one more step."""
        return replace(self, pairs=(*self.pairs, (step, gradient_decrease))[-MAX_PAIR_COUNT:])

    def solve(
        self,
        solve_initial: Callable[[list[Array]], Sequence[Array]],
        gradients: list[Array],
    ) -> list[Array]:
        """Multiply each of `gradients` by the corrected inverse Hessian.

        `solve_initial` multiplies by the inverse Hessian without corrections.
        """
        terms, residuals = [], np.array(gradients)
        for step, change in reversed(self.pairs):
            # A pair with negative curvature is ignored, so that the matrix is positive definite.
            weights = safe_divide(1, np.maximum(np.vecdot(step, change), 0))[:, None]
            coefficients = weights * np.vecdot(step, residuals)[..., None]
            residuals -= coefficients * change
            terms.append((step, change, weights, coefficients))
        solutions = np.array(solve_initial(list(residuals)))
        for step, change, weights, coefficients in reversed(terms):
            solutions += (coefficients - weights * np.vecdot(change, solutions)[..., None]) * step
        return list(solutions)
