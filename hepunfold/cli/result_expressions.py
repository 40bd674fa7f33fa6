"""Evaluate an expression whose variables are results, and the bin centers of their axes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hepunfold.errors import InputError, check_choice
from hepunfold.events.expression_parser import (
    REDUCER_ARGUMENT_COUNTS,
    Expression,
    Node,
    parse_expression,
)
from hepunfold.events.expressions import Evaluator
from hepunfold.events.operands import Operand
from hepunfold.result import Result
from hepunfold.result.arithmetic import OPERATORS, apply_operator, check_same_bins
from hepunfold.result.derived import DEFAULT_QUANTITY, derive_from_batches, select_output_binning
from hepunfold.typing import Array

_ARITHMETIC_OPERATIONS = {"branch", "constant", "unary -", *OPERATORS}


def evaluate_results(source: str, result_by_name: Mapping[str, Result]) -> Result:
    """Return the result of the expression `source`.

    A result is a list of its flat bins, so ``sum(a)``, ``a[0]`` and ``a[pt > 100]`` reduce, index
    and filter them. The name of an axis is the list of its bin centers.
    """
    expression = parse_expression(source)
    results = {
        name: item for name, item in result_by_name.items() if name in expression.branch_names
    }
    if not results:
        raise InputError(f"{expression} uses none of the results {list(result_by_name)}.")
    is_arithmetic = all(
        node.operation in _ARITHMETIC_OPERATIONS for node in expression.root.iterate_nodes()
    )
    if is_arithmetic and expression.branch_names <= results.keys():
        return _apply_operators(expression.root, results)
    return _derive_from_lists(expression, results)


def _apply_operators(node: Node, results: Mapping[str, Result]) -> Any:
    """Evaluate with the operators of `Result`, which keep the units and the smearing matrix."""
    operands = [_apply_operators(operand, results) for operand in node.operands]
    match node.operation:
        case "branch":
            return results[str(node.value)]
        case "constant":
            return np.float64(node.value)
        case "unary -":
            return -operands[0]
        case symbol if any(isinstance(operand, Result) for operand in operands):
            return apply_operator(symbol, *operands)
    with np.errstate(all="ignore"):
        return OPERATORS[node.operation].compute(*operands)


def _derive_from_lists(expression: Expression, results: Mapping[str, Result]) -> Result:
    centers = {
        name: _get_bin_centers(name, results) for name in expression.branch_names - results.keys()
    }

    def evaluate_batch(*spectra: Array) -> Array:
        row_count = len(spectra[0])
        arrays = {name: np.tile(values, (row_count, 1)) for name, values in centers.items()}
        arrays |= dict(zip(results, spectra, strict=True))
        output = Evaluator({name: _to_operand(arrays[name]) for name in arrays}).evaluate(
            expression
        )
        if not output.is_present.all():
            raise InputError(f"{expression} uses a bin that does not exist.")
        if output.depth and np.ptp(output.list_lengths[0]):
            raise InputError(f"{expression} selects bins by their values. Select them by an axis.")
        return output.values.astype(float).reshape(row_count, -1)

    operands = list(results.values())
    bin_count = evaluate_batch(*(result.values.reshape(1, -1) for result in operands)).size
    if not bin_count:
        raise InputError(f"{expression} selects no bin.")
    shapes = (result.binning.shape for result in operands if result.binning.size == bin_count)
    binning = select_output_binning(next(shapes, (bin_count,)), operands)
    if bin_count > 1:
        _check_operand_bins(
            expression, [item for item in operands if item.binning.size == bin_count]
        )
    return derive_from_batches(evaluate_batch, operands, binning, DEFAULT_QUANTITY)


def _check_operand_bins(expression: Expression, results: list[Result]) -> None:
    """Refuse results with equally many but different bins, unless they are reduced or indexed."""
    has_only_functions = not any(
        node.operation in ("index", "filter", *REDUCER_ARGUMENT_COUNTS)
        for node in expression.root.iterate_nodes()
    )
    for result in results[1:] if has_only_functions else ():
        check_same_bins(results[0].binning, result.binning)


def _to_operand(spectra: Array) -> Operand:
    """Return one list for each row, or one number if the rows have a single bin."""
    row_count, bin_count = spectra.shape
    return Operand(spectra.ravel(), (np.full(row_count, bin_count),) if bin_count > 1 else ())


def _get_bin_centers(name: str, results: Mapping[str, Result]) -> Array:
    """Return the center of each flat bin on the axis `name`, or on the only axis for ``x``."""
    centers_by_name: dict[str, list[Array]] = {}
    for result in results.values():
        for index, axis in enumerate(result.binning.axes):
            if result.binning.size > 1:
                centers = np.mean(result.binning.bounds(index), axis=0)
                for key in {axis.name, "x" if len(result.binning.axes) == 1 else ""} - {""}:
                    centers_by_name.setdefault(key, []).append(centers)
    check_choice("result or axis", name, [*results, *centers_by_name])
    first, *others = centers_by_name[name]
    if not all(np.array_equal(first, other) for other in others):
        raise InputError(
            f"The results have different bins on the axis {name!r}. Derive from each separately."
        )
    return first
