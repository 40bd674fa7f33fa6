"""Forward folding of a parametric truth spectrum, for a fit to the data.

The mean of the function in each truth bin is computed by tensor-product Gauss-Legendre quadrature.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from hepunfold.inputs.root_objects import import_pyroot, is_pyroot_object
from hepunfold.roounfold.converters import release_ownership
from hepunfold.roounfold.vector_layout import VectorLayout
from hepunfold.typing import Array, RootObject

QUADRATURE_NODE_COUNT = 8  # along each axis; exact for polynomials up to degree 15

# A TF1 does not own its Python callback, which must therefore be referenced here.
_RETAINED_CALLBACKS: list[Callable[..., float]] = []


class FoldedFunction:
    """A function of ``(*coordinates, *parameters)``: the folded content of a measured bin.

    Parameters
    ----------
    truth_function
        A TF1, TF2 or TF3, or a Python function of ``(*coordinates, *parameters)``.
    matrix
        The probabilities P[measured, truth] over the elements of the two layouts.
    node_count
        The number of quadrature nodes along each axis of a truth bin.
    """

    def __init__(
        self,
        truth_function: Any,
        matrix: Array,
        measured_layout: VectorLayout,
        truth_layout: VectorLayout,
        node_count: int,
    ) -> None:
        self._truth_function, self._matrix = truth_function, matrix
        self._measured_layout = measured_layout
        self._nodes, self._weights = _build_quadrature(truth_layout, node_count)
        # A fit evaluates every bin with the same parameters.
        self._get_folded_cells = lru_cache(maxsize=1)(self._compute_folded_cells)

    def __call__(self, *arguments: Any) -> Any:
        """Evaluate at ``(*coordinates, *parameters)``; the coordinates may be arrays."""
        axes = self._measured_layout.axes
        coordinates, parameters = arguments[: len(axes)], arguments[len(axes) :]
        cell_index = tuple(
            np.searchsorted(axis.edges, coordinate, side="right")
            for axis, coordinate in zip(axes, coordinates, strict=True)
        )
        return self._get_folded_cells(parameters)[cell_index]

    def _compute_folded_cells(self, parameters: tuple[float, ...]) -> Array:
        bin_means = self._evaluate_at_nodes(parameters) @ self._weights
        folded = self._matrix @ bin_means
        return self._measured_layout.build_histogram(folded, folded).sumw

    def _evaluate_at_nodes(self, parameters: tuple[float, ...]) -> Array:
        function = self._truth_function
        if is_pyroot_object(function):
            function.SetParameters(np.array(parameters))
            return np.array([[function.Eval(*node) for node in nodes] for nodes in self._nodes])
        return np.array([[function(*node, *parameters) for node in nodes] for nodes in self._nodes])

    def to_root_function(self) -> RootObject:
        """Return a TF1, TF2 or TF3 with the parameters of the truth function."""
        axes, truth_function = self._measured_layout.axes, self._truth_function
        parameter_indices = range(truth_function.GetNpar())

        def evaluate_buffers(coordinates: Any, parameters: Any) -> float:
            return self(
                *(coordinates[index] for index in range(len(axes))),
                *(parameters[index] for index in parameter_indices),
            )

        limits = [float(edge) for axis in axes for edge in axis.edges[[0, -1]]]
        function_class = getattr(import_pyroot(), f"TF{len(axes)}")
        folded_function = function_class(
            f"{truth_function.GetName()}_folded", evaluate_buffers, *limits, len(parameter_indices)
        )
        for index in parameter_indices:
            folded_function.SetParameter(index, truth_function.GetParameter(index))
            folded_function.SetParName(index, truth_function.GetParName(index))
        _RETAINED_CALLBACKS.append(evaluate_buffers)
        return release_ownership(folded_function)


def _build_quadrature(layout: VectorLayout, node_count: int) -> tuple[Array, Array]:
    """Return the nodes [bin, node, axis], and the weights [node], which sum to 1."""
    axis_count, binning = len(layout.axes), layout.to_binning()
    nodes, weights = np.polynomial.legendre.leggauss(node_count)  # on [-1, 1]
    unit_nodes = (np.array(list(product(nodes, repeat=axis_count))) + 1) / 2
    unit_weights = np.prod(list(product(weights / 2, repeat=axis_count)), axis=1)
    bounds = np.array([binning.bounds(index) for index in reversed(range(axis_count))])
    low, high = bounds.transpose(1, 2, 0)  # each [bin, axis]
    return low[:, None] + unit_nodes * (high - low)[:, None], unit_weights
