"""Conversion of user-supplied titles to strings that matplotlib can always render."""

import re
from collections.abc import Iterable
from functools import lru_cache

from matplotlib.mathtext import MathTextParser

from hepunfold.binning import Axis
from hepunfold.latex import convert_tlatex_to_latex

MAX_LABEL_LENGTH = 160  # in characters: about twice the width of a figure
MAX_TICK_LABEL_LENGTH = 44  # longer tick labels leave too little width for the axes


def format_label(label: object, max_length: int = MAX_LABEL_LENGTH) -> str:
    r"""Return valid mathtext for ``$\eta$`` or ROOT's ``#eta``, and escape any other string."""
    literal = "".join(character if character.isprintable() else " " for character in str(label))
    if len(literal) > max_length:
        start, end = literal[: max_length // 2], literal[-max_length // 2 :]
        literal = f"{start}\N{HORIZONTAL ELLIPSIS}{end}"
    if literal.startswith("_"):  # matplotlib omits such labels from legends
        literal = " " + literal
    mathtext = convert_tlatex_to_latex(literal)
    # As in Markdown, a closing $ follows no space and precedes no digit: "$5 or $6" is literal.
    if re.search(r"\S\$(?!\d)", mathtext) and _is_valid_mathtext(mathtext):
        return mathtext
    return literal.replace("$", r"\$")


def format_tick_labels(labels: Iterable[object]) -> list[str]:
    """Return `format_label` of each label, shortened to `MAX_TICK_LABEL_LENGTH`."""
    return [format_label(label, MAX_TICK_LABEL_LENGTH) for label in labels]


def format_axis_title(axis: Axis, default: str = "") -> str:
    """Return the label of `axis`, or else its name, `default` or a generic title."""
    generic_title = "Bin" if axis.kind == "index" else "Value"
    return format_label(axis.label or axis.name or default or generic_title)


@lru_cache(maxsize=256)
def _is_valid_mathtext(mathtext: str) -> bool:
    try:
        MathTextParser("path").parse(mathtext)
    except ValueError, RecursionError:
        return False
    return True
