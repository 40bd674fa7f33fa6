"""Evaluate the expression arguments of `fill_from` to the array arguments of `fill`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import awkward as ak
import numpy as np

from hepunfold.errors import InputError
from hepunfold.events.expression_parser import Expression, parse_expression
from hepunfold.events.expressions import ALT_WITH_LISTS_MESSAGE, Evaluator
from hepunfold.events.jagged import JaggedColumn, broadcast_columns
from hepunfold.events.operands import AwkwardLike, Operand, broadcast_operands
from hepunfold.events.trees import Chunk
from hepunfold.events.typing import ExpressionSource
from hepunfold.typing import Array


class FillExpressions:
    """The parsed and validated expressions of one fill. The constructor reads no file.

    Parameters
    ----------
    sources
        The expressions by argument name. A *side*, such as ``"measured"``, has one for each axis.
        The other names are ``"weight"``, ``"match"``, ``"cut"``, ``"<side>_cut"`` and ``"event"``,
        which may have several.
    axis_counts
        The number of axes of each side.

    Attributes
    ----------
    branch_names
        The branches that the expressions read.
    """

    def __init__(
        self, sources: Mapping[str, ExpressionSource], axis_counts: Mapping[str, int]
    ) -> None:
        self._sources = sources
        self._expressions: dict[str, list[Expression]] = {}
        self.branch_names: set[str] = set()
        for key, source in sources.items():
            source_list = source if isinstance(source, list | tuple) else [source]
            is_cut = key.endswith("cut")
            if (source_list == [None] and key not in axis_counts) or (is_cut and source == ""):
                continue
            expressions = [
                parse_expression(str(item)) for item in source_list if source is not None
            ]
            expected_count = axis_counts.get(key, 1)
            if key == "event":
                expected_count = max(len(expressions), 1)
            if len(expressions) != expected_count:
                raise InputError(f"{key} needs {expected_count} expressions, not {source!r}.")
            self._expressions[key] = expressions
            branch_names = {name for item in expressions for name in item.branch_names}
            self.branch_names |= branch_names
            if not branch_names and is_cut:
                self._evaluate_cut(key, Evaluator({}))
            elif not branch_names and key != "weight":
                raise InputError(f"{key}={source!r} uses no branch.")

        if "match" in self._expressions:
            for expression in self._expressions["truth"]:
                if expression.root.has_outer_operation("filter"):
                    raise InputError(
                        f"truth={expression} removes objects, which shifts the indices that match "
                        "refers to. Select the objects with truth_cut."
                    )

    def has_same_columns(self, other: FillExpressions, side: str) -> bool:
        """Return True if `evaluate_columns` of `side` has the same expressions in `other`."""
        keys = side, "cut", f"{side}_cut", "match"
        return all(self._sources.get(key) == other._sources.get(key) for key in keys)

    def evaluate_weight(self, chunk: Chunk) -> AwkwardLike | None:
        """Return the product of ``weight`` and the weight of the tree, or None if it is 1."""
        weight = self._evaluate_optional("weight", chunk)
        if chunk.tree_weight == 1:
            return weight
        return chunk.tree_weight if weight is None else chunk.tree_weight * weight

    def evaluate_match(self, chunk: Chunk) -> AwkwardLike | None:
        """Return the indices of ``match``, or None if there is no such expression."""
        return self._evaluate_optional("match", chunk)

    def evaluate_event(self, chunk: Chunk) -> tuple[AwkwardLike, ...] | None:
        """Return the columns of ``event``, or None if there is no such expression."""
        evaluator, expressions = Evaluator(chunk.branches), self._expressions.get("event", [])
        return tuple(evaluator.evaluate(item).to_array() for item in expressions) or None

    def evaluate_columns(self, side: str, chunk: Chunk) -> tuple[AwkwardLike, ...]:
        """Return a column for each axis of `side`, masked where ``cut`` or its own cut fails."""
        evaluator = Evaluator(chunk.branches)
        columns = self._compute_columns(side, evaluator)
        if evaluator.deviations:
            compute = partial(self._compute_flat_coordinates, side)
            self._check_root_agrees(compute, chunk, [side, "cut", f"{side}_cut"])
        return tuple(columns)

    def _evaluate_optional(self, key: str, chunk: Chunk) -> AwkwardLike | None:
        if key not in self._expressions:
            return None
        evaluator = Evaluator(chunk.branches)
        operand = evaluator.evaluate(self._expressions[key][0])
        if evaluator.deviations:
            self._check_root_agrees(partial(self._compute_selected_values, key), chunk, [key])
        return operand.to_array()

    def _compute_columns(self, side: str, evaluator: Evaluator) -> list[AwkwardLike]:
        columns = [evaluator.evaluate(item).to_array() for item in self._expressions[side]]
        # One missing coordinate makes the entry missing, so masking the deepest column suffices.
        deepest = max(range(len(columns)), key=lambda index: columns[index].ndim)
        for cut_key in ("cut", f"{side}_cut"):
            if cut_key in self._expressions:
                columns[deepest] = self._apply_cut(columns[deepest], cut_key, side, evaluator)
        return columns

    def _evaluate_cut(self, key: str, evaluator: Evaluator) -> Operand:
        """Return True where a cut passes. It fails if it needs a missing object."""
        (cut,) = self._expressions[key]
        operand = evaluator.evaluate(cut)
        values = operand.values
        if values.dtype.kind != "b":
            is_numeric = (values != 0) & (values != 1) & operand.is_present
            if np.any(is_numeric):
                raise InputError(
                    f"{key}={cut} has the value {values[is_numeric][0]:g}, which TTree::Draw would "
                    "use as a weight. Pass the factor as weight, or write a condition such as "
                    "(...) != 0."
                )
        return Operand((values != 0) & operand.is_present, operand.list_lengths)

    def _apply_cut(
        self, column: AwkwardLike, cut_key: str, side: str, evaluator: Evaluator
    ) -> AwkwardLike:
        (cut,) = self._expressions[cut_key]
        is_passing = self._evaluate_cut(cut_key, evaluator).to_array()
        # With match, the two sides have different objects, so their common cut is per event.
        max_ndim = 1 if cut_key == "cut" and "match" in self._expressions else column.ndim
        if is_passing.ndim > max_ndim:
            raise InputError(
                f"{cut_key}={cut} is per object, but must be per event here. "
                "Use any(...) or an index, or with match, measured_cut or truth_cut."
            )
        # ROOT evaluates a cut with an index once for each object.
        if column.ndim > 1 and all(map(cut.root.has_outer_operation, ("Alt$", "index"))):
            raise InputError(f"{cut_key}={cut} cannot be evaluated: {ALT_WITH_LISTS_MESSAGE}")
        try:
            return ak.mask(
                column, is_passing if is_passing.ndim else np.full(len(column), is_passing)
            )
        except ValueError:
            raise InputError(
                f"{cut_key}={cut} applies to other objects than the {side} values."
            ) from None

    def _compute_flat_coordinates(self, side: str, evaluator: Evaluator) -> Array:
        """Return the flat coordinates of `side`, with NaN on all axes for a missing entry."""
        columns = map(JaggedColumn.from_array_like, self._compute_columns(side, evaluator))
        coordinates = np.array(broadcast_columns(list(columns)), float)
        return np.where(np.isnan(coordinates).any(axis=0), np.nan, coordinates)

    def _compute_selected_values(self, key: str, evaluator: Evaluator) -> Array:
        """Return the flat values of ``weight`` or ``match`` for the entries that pass ``cut``."""
        operand = evaluator.evaluate(self._expressions[key][0])
        is_selected = operand.is_present
        if "cut" in self._expressions:
            operand, cut = broadcast_operands(operand, self._evaluate_cut("cut", evaluator))
            is_selected = operand.is_present & cut.values
        return np.where(is_selected, operand.values, np.nan)

    def _check_root_agrees(
        self, compute: Callable[[Evaluator], Array], chunk: Chunk, keys: Sequence[str]
    ) -> None:
        """Raise an `InputError` if `compute` depends on a value that differs in ROOT and Python."""
        evaluator = Evaluator(chunk.branches)
        root_evaluator = Evaluator(chunk.branches, use_root_values=True)
        if np.array_equal(compute(evaluator), compute(root_evaluator), equal_nan=True):
            return
        arguments = ", ".join(
            f"{key}={item}" for key in keys for item in self._expressions.get(key, [])
        )
        raise InputError(
            f"The result of {arguments} is ambiguous, since it differs in TTree::Draw and in "
            f"Python: {'; or '.join(sorted(evaluator.deviations))}. Exclude those entries with a "
            "cut, or give their value with where(condition, a, b)."
        )
