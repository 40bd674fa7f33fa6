"""Evaluate parsed expressions on a chunk of a tree."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from hepunfold.errors import InputError
from hepunfold.events.expression_functions import (
    CAST_TO_BOOL,
    FUNCTIONS,
    OPERATORS,
    Function,
    select_values,
)
from hepunfold.events.expression_parser import REDUCER_ARGUMENT_COUNTS, Expression, Node
from hepunfold.events.operands import Operand, broadcast_operands, reduce_lists
from hepunfold.typing import Array

MAX_INTEGER_SUMMAND = 2**32  # a sum of smaller integers cannot overflow int64
ALT_WITH_LISTS_MESSAGE = (
    "Alt$ is combined with a list of objects, where ROOT uses the alternative for all objects but "
    "the first. Write where(count(Jet_pt) > 1, Jet_pt[1], 0) instead of Alt$(Jet_pt[1], 0)."
)


@dataclass
class Evaluator:
    """Evaluates expressions, and records where ROOT and Python would give different values.

    Attributes
    ----------
    branches
        The entries of each branch.
    use_root_values
        Use the values of ROOT where they differ, such as 0 for a division by 0.
    deviations
        A description of each kind of difference that has occurred.
    """

    branches: Mapping[str, Operand]
    use_root_values: bool = False
    deviations: set[str] = field(default_factory=set)

    def evaluate(self, expression: Expression) -> Operand:
        """Return the value of `expression` for each event or object."""
        try:
            with np.errstate(all="ignore"):
                return self._evaluate_root(expression.root)
        except InputError as error:
            raise InputError(f"{expression} cannot be evaluated: {error}") from None

    def _evaluate_root(self, node: Node) -> Operand:
        """Evaluate a whole expression, or the argument of a reduction."""
        operand = self._evaluate_node(node)
        if operand.depth and node.has_outer_operation("Alt$"):
            raise InputError(ALT_WITH_LISTS_MESSAGE)
        return operand

    def _evaluate_node(self, node: Node) -> Operand:
        is_reduction = node.operation in REDUCER_ARGUMENT_COUNTS
        evaluate = self._evaluate_root if is_reduction else self._evaluate_node
        operands = list(map(evaluate, node.operands))
        match operation := node.operation:
            case "branch":
                return self.branches[str(node.value)]
            case "constant":
                return Operand(np.array(node.value))
            case "index":
                return _require_lists(operands[0], "an index").select_object(int(str(node.value)))
            case "filter":
                return _filter_objects(*operands)
            case "unary !" | "unary not":
                return self._apply(OPERATORS["unary ~"], self._cast_to_bool(*operands))
            case "&&" | "||" | "and" | "or" | "range":
                return _combine_conditions(operation, list(map(self._cast_to_bool, operands)))
            case "?:" | "where":
                return _choose_values(operation, self._cast_to_bool(operands[0]), *operands[1:])
            case "Alt$":
                return _replace_missing_values(*operands)
            case "any" | "all":
                return _reduce_like_python(operation, self._cast_to_bool(*operands))
            case "sum" | "min" | "max" | "count":
                return _reduce_like_python(operation, *operands)
            case _ if is_reduction:
                conditions = map(self._cast_to_bool, operands[1:])
                return _reduce_like_root(operation, operands[0], *conditions)
        return self._apply(OPERATORS.get(operation) or FUNCTIONS[operation], *operands)

    def _cast_to_bool(self, operand: Operand) -> Operand:
        return operand if operand.values.dtype.kind == "b" else self._apply(CAST_TO_BOOL, operand)

    def _apply(self, function: Function, *operands: Operand) -> Operand:
        """Apply `function` element by element. A missing argument makes the result missing."""
        broadcast = broadcast_operands(*operands)
        arguments = [operand.values for operand in broadcast]
        values = np.asarray(function.compute(*arguments))
        is_present = _compute_presence(broadcast)
        deviation = function.deviation
        if deviation and np.any(mask := deviation.compute_mask(*arguments) & is_present):
            self.deviations.add(deviation.description)
            if self.use_root_values:
                values = np.where(mask, deviation.compute_value(*arguments), values)
        return Operand(values, broadcast[0].list_lengths if broadcast else (), is_present)


def _compute_presence(operands: list[Operand]) -> Array:
    """Return a mask of the elements that are present in all of the broadcast `operands`."""
    return reduce(np.logical_and, (operand.is_present for operand in operands), np.array(True))


def _require_lists(operand: Operand, operation: str) -> Operand:
    if not operand.depth:
        raise InputError(f"{operation} needs a list of objects in each event.")
    return operand


def _filter_objects(objects: Operand, condition: Operand) -> Operand:
    _require_lists(objects, "an index")
    if condition.values.dtype.kind != "b" or condition.depth != objects.depth:
        raise InputError(
            "an index must be a non-negative integer or a cut on the objects; "
            "to pair objects, use match."
        )
    objects, condition = broadcast_operands(objects, condition)
    return objects.filter_objects(condition.values & condition.is_present)


def _combine_conditions(operator: str, conditions: list[Operand]) -> Operand:
    """Apply a logical operator. ``&&`` and ``||`` need all operands, as in ROOT."""
    conditions = broadcast_operands(*conditions)
    is_disjunction = operator in ("||", "or")
    # One true operand determines a disjunction, and one false operand a conjunction.
    is_determined = reduce(
        np.logical_or, ((item.values == is_disjunction) & item.is_present for item in conditions)
    )
    is_present = _compute_presence(conditions)
    if operator in ("and", "or"):
        is_present = is_present | is_determined
    return Operand(is_determined == is_disjunction, conditions[0].list_lengths, is_present)


def _choose_values(operation: str, *operands: Operand) -> Operand:
    """Apply ``?:``, which needs all its operands, or ``where``, which needs the chosen one."""
    condition, if_true, if_false = broadcast = broadcast_operands(*operands)
    is_true = condition.values & condition.is_present
    if operation == "where":
        is_present = np.where(is_true, if_true.is_present, if_false.is_present)
    else:
        is_present = _compute_presence(broadcast)
    values = select_values(is_true, if_true.values, if_false.values)
    return Operand(values, condition.list_lengths, is_present)


def _replace_missing_values(primary: Operand, alternative: Operand) -> Operand:
    if primary.depth or alternative.depth:
        raise InputError("Alt$ needs one value for each event, as in Alt$(Jet_pt[1], 0).")
    values = select_values(primary.is_present, primary.values, alternative.values)
    return Operand(values, (), primary.is_present | alternative.is_present)


def _reduce_values(ufunc: np.ufunc, values: Array, lengths: Array) -> Array:
    if ufunc is np.add and values.dtype.kind != "f":
        is_small = np.all(np.abs(values) < MAX_INTEGER_SUMMAND)
        values = values.astype(np.int64 if is_small else float)
    return reduce_lists(ufunc, values, lengths)


def _reduce_like_python(name: str, objects: Operand) -> Operand:
    """Reduce the innermost lists. The minimum and maximum of an empty list are missing."""
    *outer_lengths, lengths = _require_lists(objects, name).list_lengths
    if name == "count":
        if objects.values.dtype.kind == "b":
            raise InputError(
                "count of a condition would also count the objects that fail it. Write "
                "sum(condition) for those that pass."
            )
        return Operand(lengths, tuple(outer_lengths))
    if name in ("any", "all"):
        true_counts = _reduce_values(np.add, objects.values & objects.is_present, lengths)
        values = true_counts > 0 if name == "any" else true_counts == lengths
        return Operand(values, tuple(outer_lengths))

    is_present = np.array(True) if name == "sum" else lengths > 0
    if not objects.is_present.all():
        is_missing = np.broadcast_to(~objects.is_present, objects.values.shape)
        is_present = is_present & ~reduce_lists(np.logical_or, is_missing, lengths)
    ufunc = {"sum": np.add, "min": np.fmin, "max": np.fmax}[name]
    return Operand(_reduce_values(ufunc, objects.values, lengths), tuple(outer_lengths), is_present)


def _reduce_like_root(name: str, objects: Operand, condition: Operand | None = None) -> Operand:
    """Reduce all values of an event that are present and pass `condition`. No values give 0."""
    if not objects.values.ndim:
        raise InputError(f"the argument of {name} uses no branch.")
    is_selected = objects.is_present
    if condition is not None:
        if condition.depth != objects.depth:
            raise InputError(f"{name} needs a condition on the objects of its first argument.")
        objects, condition = broadcast_operands(objects, condition)
        is_selected = is_selected & condition.values & condition.is_present
    objects = objects.flatten_to_event_lists()
    if not is_selected.all():
        objects = objects.filter_objects(np.broadcast_to(is_selected, objects.values.shape))
    (lengths,) = objects.list_lengths
    if name == "Length$":
        return Operand(lengths)
    ufunc = {"Sum": np.add, "Min": np.fmin, "Max": np.fmax}[name[:3]]
    values = _reduce_values(ufunc, objects.values, lengths)
    if name != "Sum$":  # ROOT starts from the first value, which no comparison replaces if NaN
        first_values = objects.select_object(0).values
        values = np.where(np.isnan(first_values), first_values, values)
    return Operand(values)
