"""Parse expressions in the syntax of ``TTree::Draw`` or of Python.

One grammar covers both. Where they would group the same operators differently, the parser requires
parentheses. The result is a tree of table keys and numbers, so it cannot execute code.
"""

import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache

import numpy as np
from lark import Lark, Token, Transformer, UnexpectedInput, v_args

from hepunfold.errors import InputError, check_choice
from hepunfold.events.expression_functions import FUNCTIONS

MAX_LENGTH = 50_000  # characters; parsing them takes less than a second
MAX_DEPTH = 200  # nested operations; keeps the evaluation within Python's recursion limit
MAX_QUOTED_LENGTH = 200  # characters of an expression in an error message

GRAMMAR = r"""
?start: ternary
?ternary: disjunction | disjunction "?" ternary ":" ternary -> build_ternary
?disjunction: conjunction | conjunction (OR conjunction)+ -> build_logical
?conjunction: negation | negation (AND negation)+ -> build_logical
?negation: comparison | NOT negation -> build_unary
?comparison: bit_or | bit_or (COMPARISON bit_or)+ -> build_comparison
?bit_or: bit_and | bit_or BIT_OR bit_and -> build_binary
?bit_and: shift | bit_and BIT_AND shift -> build_binary
?shift: sum | shift SHIFT sum -> build_binary
?sum: product | sum SIGN product -> build_binary
?product: unary | product PRODUCT unary -> build_binary
?unary: power | (SIGN | INVERSION) unary -> build_unary
?power: atom | atom POWER unary -> build_binary
?atom: NUMBER -> build_number
    | NAME -> build_name
    | STRING -> build_quoted_name
    | NAME "(" (ternary ("," ternary)*)? ")" -> build_call
    | atom "[" ternary "]" -> build_subscript
    | "(" ternary ")" -> build_group

OR.2: /\|\||or\b/
AND.2: /&&|and\b/
NOT.2: /not\b/
SHIFT.2: /<<|>>/
POWER.2: /\*\*|\^/
COMPARISON: /[<>=!]=|[<>]/
BIT_OR: "|"
BIT_AND: "&"
SIGN: /[+-]/
PRODUCT: /\/\/|[*\/%]/
INVERSION: /[!~]/
NUMBER: /(0x[\da-f]+|0b[01]+|(\d[\d_]*(\.\d*)?|\.\d+)(e[+-]?\d+)?)[ful]*/i
NAME: /[^\W\d]\w*((\.|::)\w+)*\$?/
STRING: /'[^'\n]*'|"[^"\n]*"/
COMMENT.3: /#[^\n]*|\/\*(.|\n)*?\*\//
%ignore COMMENT
%ignore /\s+/
"""

BOOLEAN_LITERALS = {
    **dict.fromkeys(("true", "True", "kTRUE"), np.True_),
    **dict.fromkeys(("false", "False", "kFALSE"), np.False_),
}
ARITHMETIC_OPERATORS = {"+", "-", "*", "/", "//", "%", "**", "unary -"}
# For each operator, the operators of its operands that TTreeFormula and Python group differently.
AMBIGUOUS_OPERANDS = {
    **{name: {"%"} for name in ("*", "/", "//", "%")},
    **{name: {"<<", ">>", *ARITHMETIC_OPERATORS} for name in ("<<", ">>")},
    **{name: {"&", "|"} for name in ("==", "!=")},
    **{name: {"&", "|", "<<"} for name in ("<", "<=")},
    **{name: {"&", "|", ">>"} for name in (">", ">=")},
    "**": {"**"},
    "unary !": {"**"},
}
# The numbers of arguments of the functions that are not applied element by element.
REDUCER_ARGUMENT_COUNTS = {
    **dict.fromkeys(("sum", "min", "max", "count", "any", "all"), 1),
    **dict.fromkeys(("Sum$", "Min$", "Max$", "Length$"), 1),
    **dict.fromkeys(("MinIf$", "MaxIf$"), 2),
}
ARGUMENT_COUNTS = {
    **{name: function.argument_count for name, function in FUNCTIONS.items()},
    **REDUCER_ARGUMENT_COUNTS,
    "Alt$": 2,
    "where": 3,
}


@dataclass(frozen=True)
class Node:
    """A node of the syntax tree.

    Attributes
    ----------
    operation
        An operator, a function name, ``"branch"``, ``"constant"``, ``"index"``, ``"filter"`` or
        ``"range"``.
    operands
        The child nodes.
    value
        The name of a branch, the value of a constant, or the integer of an index.
    is_grouped
        Whether the node is in parentheses.
    depth
        The number of levels of nodes, including this one.
    """

    operation: str
    operands: tuple[Node, ...] = ()
    value: str | np.generic | None = None
    is_grouped: bool = False
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        depth = 1 + max((operand.depth for operand in self.operands), default=0)
        if depth > MAX_DEPTH:
            raise InputError(f"it has more than {MAX_DEPTH} nested operations.")
        object.__setattr__(self, "depth", depth)

    def iterate_nodes(self) -> Iterator[Node]:
        """Yield this node and all its descendants."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += node.operands

    def has_outer_operation(self, operation: str) -> bool:
        """Return True if `operation` occurs outside of all reductions, indices and ``Alt$``."""
        if self.operation == operation:
            return True
        if self.operation in ("index", "Alt$", *REDUCER_ARGUMENT_COUNTS):
            return False
        return any(operand.has_outer_operation(operation) for operand in self.operands)


class Expression:
    """A parsed expression.

    Attributes
    ----------
    source
        The expression as the user wrote it.
    root
        Its syntax tree.
    branch_names
        The branches that it reads.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.root = _parse_syntax_tree(source)
        self.branch_names = frozenset(
            str(node.value) for node in self.root.iterate_nodes() if node.operation == "branch"
        )

    def __str__(self) -> str:
        return _quote_source(self.source)


@lru_cache  # variations repeat most of the nominal expressions
def parse_expression(source: str) -> Expression:
    """Parse and validate an expression without reading any file.

    Raises
    ------
    InputError
        If the syntax is invalid or ambiguous, or a function is unknown or has wrong arguments.

    Examples
    --------
    >>> sorted(parse_expression("Sum$(Jet_pt > 30) >= 2 && TMath::Abs(eta) < 2.4").branch_names)
    ['Jet_pt', 'eta']
    """
    return Expression(source)


def _parse_syntax_tree(source: str) -> Node:
    prefix = f"{_quote_source(source)} is not a valid expression"
    if len(source) > MAX_LENGTH:
        raise InputError(f"{prefix}: it has {len(source):,} characters, more than {MAX_LENGTH:,}.")
    try:
        return _create_parser().parse(source)  # type: ignore[return-value]
    except UnexpectedInput as error:
        is_at_end = getattr(getattr(error, "token", None), "type", None) == "$END"
        remainder = _quote_source(source[error.pos_in_stream :])
        cause = "it is incomplete" if is_at_end else f"syntax error at {remainder}"
        hint = " A comment starts with #, since // is a division." if "//" in source else ""
        raise InputError(f"{prefix}: {cause}.{hint}") from None
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from None


def _quote_source(source: str) -> str:
    return reprlib.Repr(maxstring=MAX_QUOTED_LENGTH).repr(source)


@cache
def _create_parser() -> Lark:
    callbacks = {"COMMENT": _check_comment}
    return Lark(GRAMMAR, parser="lalr", transformer=_NodeBuilder(), lexer_callbacks=callbacks)


def _check_comment(comment: Token) -> Token:
    """Reject ``a # text && b``, which results when YAML or a shell joins commented lines."""
    if re.match(r"#\s*[^\s&|].*(&&|\|\|)", comment):
        raise InputError(
            f"the comment {_quote_source(str(comment))} contains && or ||, so it may include a "
            "part of the expression. End it with a line break, or write /* comment */."
        )
    return comment


def _parse_number(text: str) -> np.generic:
    """Convert a literal of Python or C++. An integer above 64 bits becomes a float."""
    text = text.lower()
    if not text.startswith("0x") and text.endswith("f"):
        with np.errstate(over="ignore"):
            return np.float64(np.float32(text[:-1]))
    digits = text.rstrip("ul")
    if not digits.startswith("0x") and ("." in digits or "e" in digits):
        return np.float64(digits)
    integer = int(digits, 0)  # rejects 010, which is 8 in C++ and 10 in TTreeFormula
    if integer >= 2**64:
        return np.float64(integer)
    return np.int64(integer) if integer < 2**63 else np.uint64(integer)


def _build_operation(operator: str, *operands: Node) -> Node:
    """Return the node of an operator, unless its operands need parentheses."""
    for operand in operands:
        if operator == "**":  # a ** -b ** c is a chain too
            while operand.operation.startswith("unary") and not operand.is_grouped:
                (operand,) = operand.operands
        if not operand.is_grouped and operand.operation in AMBIGUOUS_OPERANDS.get(operator, ()):
            raise InputError(
                f"the order of {operand.operation} and {operator} is ambiguous, since ROOT and "
                "Python have different precedence. Add parentheses, and join conditions with && "
                "and ||."
            )
    return Node(operator, operands)


@v_args(inline=True)
class _NodeBuilder(Transformer[Token, Node]):
    """Build a `Node` for each rule of `GRAMMAR`."""

    def build_number(self, token: Token) -> Node:
        try:
            return Node("constant", value=_parse_number(token))
        except ValueError, OverflowError:
            raise InputError(
                f"{_quote_source(str(token))} is not a valid number. Write it without leading "
                "zeros, or with an exponent."
            ) from None

    def build_name(self, name: Token) -> Node:
        if name in BOOLEAN_LITERALS:
            return Node("constant", value=BOOLEAN_LITERALS[name])
        if name.endswith("$"):
            raise InputError(f"the variable {name} is not supported. Use a branch.")
        return Node("branch", value=str(name))

    def build_quoted_name(self, string: Token) -> Node:
        return Node("branch", value=string[1:-1])

    def build_group(self, node: Node) -> Node:
        return replace(node, is_grouped=True)

    def build_ternary(self, *operands: Node) -> Node:
        return Node("?:", operands)

    def build_unary(self, operator: Token, operand: Node) -> Node:
        if operator == "-" and operand.operation == "unary -" and not operand.is_grouped:
            raise InputError("-- is a decrement in C++. Add parentheses.")
        return _build_operation(f"unary {operator}", operand)

    def build_binary(self, left: Node, operator: Token, right: Node) -> Node:
        is_bare_name = right.operation == "branch" and not right.is_grouped
        if operator == "//" and left.operation == "constant" and is_bare_name:
            raise InputError(
                f"// {right.value} is a comment in C++ and a division in Python. Start a comment "
                f"with #, or write // ({right.value})."
            )
        return _build_operation("**" if operator == "^" else str(operator), left, right)

    def build_logical(self, *children: Node) -> Node:
        # The two spellings differ for missing objects. In a mixture, that of Python applies.
        operators = list(map(str, children[1::2]))
        return Node(next(filter(str.isalpha, operators), operators[0]), children[::2])

    def build_comparison(self, *children: Node) -> Node:
        operands, operators = children[::2], list(map(str, children[1::2]))
        comparisons = tuple(
            map(_build_operation, operators, operands[:-1], operands[1:], strict=True)
        )
        if len(comparisons) == 1:
            return comparisons[0]
        if not (set(operators) <= {"<", "<="} or set(operators) <= {">", ">="}):
            raise InputError(
                f"the chain of {' and '.join(operators[:3])} is ambiguous. Add parentheses; only a "
                "range such as 20 < pt < 50 may be chained."
            )
        # Both comparisons evaluate a middle operand, so nested ranges would take exponential time.
        if any(node.operation == "range" for item in operands for node in item.iterate_nodes()):
            raise InputError("a chained comparison contains another one. Write it with &&.")
        return Node("range", comparisons)

    def build_subscript(self, objects: Node, index: Node) -> Node:
        if isinstance(index.value, np.int64):
            return Node("index", (objects,), index.value)
        if all(node.operation != "branch" for node in index.iterate_nodes()):
            raise InputError("a constant index must be a non-negative integer, as in Jet_pt[0].")
        return Node("filter", (objects, index))

    def build_call(self, token: Token, *arguments: Node) -> Node:
        name = str(token)
        if name in ("min", "max") and len(arguments) == 2:
            name = f"std::{name}"
        check_choice("function", name, ARGUMENT_COUNTS)
        if len(arguments) != ARGUMENT_COUNTS[name]:
            raise InputError(
                f"{name} takes {ARGUMENT_COUNTS[name]} arguments, not {len(arguments)}."
            )
        if name.endswith("$") and any(item.has_outer_operation("filter") for item in arguments):
            raise InputError(
                f"in {name}, [...] is an index in ROOT and a filter in Python. Use sum, count, min "
                "or max with a filter, or multiply by the condition."
            )
        return Node(name, arguments)
