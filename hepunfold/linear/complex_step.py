"""Complex-step differentiation (Squire and Trapp 1998): ``f'(x) = Im f(x + ih) / h``.

The derivative is exact to rounding if the function accepts complex vectors along the last axis,
and branches on real parts only. A solver must also access the matrix only through
`LinearSystem.fold` and `LinearSystem.back`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple, cast

import numpy as np

from hepunfold.linear.jacobians import Jacobians
from hepunfold.linear.system import LinearSystem, Solver
from hepunfold.typing import Array

RELATIVE_STEP = 1e-40  # can be far below rounding, as the method subtracts nothing


def compute_jacobian(function: Callable[[Array], Array], point: Array) -> Array:
    """Return d function[a] / d point[k], from one call with a batch of perturbed points."""
    step = RELATIVE_STEP * (np.abs(point).max() or 1)
    return function(point + 1j * step * np.eye(point.size)).imag.T / step


def differentiate_solver(solve: Solver, system: LinearSystem, jacobians: Jacobians) -> Array:
    """Fill in the `jacobians` of `solve` for one dataset, and return its solution."""
    tracer = _TracingSystem(system, system.data, system.spectrum)

    def solve_traced(traced_system: _TracingSystem) -> Array:
        return solve(cast(LinearSystem, traced_system))

    def solve_with_product(index: int, product: Array) -> Array:
        return solve_traced(replace(tracer, product_overrides={index: product}))

    solution = solve_traced(tracer)
    jacobians.wrt_data = compute_jacobian(
        lambda data: solve_traced(replace(tracer, data=data)), system.data
    )
    if jacobians.includes_simulation:
        jacobians.wrt_spectrum = compute_jacobian(
            lambda spectrum: solve_traced(replace(tracer, spectrum=spectrum)), system.spectrum
        )
        for index, (operation, vector, product) in enumerate(tracer.calls):
            jacobian = jacobians.wrt_fold if operation == "fold" else jacobians.wrt_back
            jacobian.add_term(compute_jacobian(partial(solve_with_product, index), product), vector)
    return solution


type _Operation = Literal["fold", "back"]


class _ProductCall(NamedTuple):
    operation: _Operation
    vector: Array
    product: Array


@dataclass(eq=False)
class _TracingSystem:
    """A proxy of `system` that records its matrix products, and overrides some by call index."""

    system: LinearSystem
    data: Array
    spectrum: Array
    product_overrides: dict[int, Array] = field(default_factory=dict)
    calls: list[_ProductCall] = field(default_factory=list, init=False)

    def __getattr__(self, name: str) -> object:
        return getattr(self.system, name)

    def fold(self, truth: Array) -> Array:
        return self._record_product("fold", self.system.fold, truth)

    def back(self, measured: Array) -> Array:
        return self._record_product("back", self.system.back, measured)

    def _record_product(
        self, operation: _Operation, multiply: Callable[[Array], Array], vector: Array
    ) -> Array:
        product = self.product_overrides.get(len(self.calls))
        if product is None:
            product = multiply(vector.real)
            if np.iscomplexobj(vector):  # separately, or NumPy would cast the matrix to complex
                product = product + 1j * multiply(vector.imag)
        self.calls.append(_ProductCall(operation, vector, product))
        return product
