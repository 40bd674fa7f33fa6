"""Convert labels to LaTeX source that compiles without packages and executes no user command."""

import re
import unicodedata
from collections import deque

from hepunfold.latex import FORMULA_PATTERN, convert_latex_to_tlatex, convert_tlatex_to_latex

MAX_GROUP_DEPTH = 20  # TeX allows 255 levels in total

_SYMBOL_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega "
    "varepsilon varphi vartheta varsigma varrho ell hbar infty partial nabla prime dagger Re Im "
    "pm mp times cdot div circ bullet ast star oplus otimes odot wedge vee cap cup sum int prod "
    "le leq ge geq ne neq ll gg sim simeq approx equiv propto perp parallel in notin not subset "
    "supset angle forall exists aleph to rightarrow leftarrow leftrightarrow uparrow downarrow "
    "Rightarrow Leftarrow Leftrightarrow langle rangle vert mid ldots cdots quad qquad "
    "log ln exp sin cos tan cot sinh cosh tanh arccos arcsin arctan min max rm it bf cal"
)
# The commands without arguments that a formula may contain, and their output.
_OUTPUT_BY_SYMBOL = {
    **{rf"\{name}": rf"\{name} " for name in _SYMBOL_NAMES.split()},
    **{rf"\{character}": rf"\{character}" for character in ",;:! %#&_${}|"},
    **dict.fromkeys([r"\lvert", r"\rvert"], "|"),
    r"\lt": "<",
    r"\gt": ">",
}
_UNARY_NAMES = (
    "sqrt bar hat vec tilde dot ddot check acute grave overline widehat widetilde "
    "mathrm mathit mathbf mathsf mathcal mathtt"
)
_TEXT_COMMANDS = r"\text", r"\textrm", r"\mbox", r"\mathregular", r"\operatorname"
_SIZE_COMMANDS = r"\left", r"\right", r"\big", r"\Big"  # dropped, so they need not be balanced
_ARGUMENT_COUNT_BY_COMMAND = {r"\frac": 2} | {rf"\{name}": 1 for name in _UNARY_NAMES.split()}

_FORMULA_BY_CHARACTER = {
    **{character: character for character in "<>|"},
    **dict(
        zip(
            "≤≥≠≈±∓→∞√\N{SCRIPT SMALL L}",
            [
                r"\leq",
                r"\geq",
                r"\neq",
                r"\approx",
                r"\pm",
                r"\mp",
                r"\to",
                r"\infty",
                r"\surd",
                r"\ell",
            ],
            strict=True,
        )
    ),
    "\N{MINUS SIGN}": "-",
    "\N{MULTIPLICATION SIGN}": r"\times",
    "·": r"\cdot",
    "°": r"{}^\circ",
    "⁻": "{}^-",
    "⁺": "{}^+",
    **{character: f"{{}}^{digit}" for digit, character in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
}
_TEXT_BY_CHARACTER = {
    **{character: rf"\{character}" for character in "#$%&_{}"},
    # After a row of a table, LaTeX reads these as options of its line break.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "\N{EN DASH}": "--",
    "\N{EM DASH}": "---",
    "…": r"\ldots{}",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "ł": r"\l{}",
}
_ACCENT_BY_COMBINING_CHARACTER = dict(
    zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True)
)


class _FormulaError(ValueError):
    """A formula is malformed, or has a command that is not a known mathematical one."""


def escape_latex(label: object) -> str:
    r"""Return ASCII source that typesets `label`.

    Formulas in LaTeX or TLatex remain formulas if all are well-formed and have only mathematical
    commands. Otherwise the label is printed literally.

    Examples
    --------
    >>> print(escape_latex(r"jes_1 & p_{T}"), escape_latex(r"$\input x$"))
    jes\_1 \& $p_{T}$ \$\textbackslash{}input x\$
    """
    text = " ".join(str(label).split())
    parts = re.split(FORMULA_PATTERN, convert_tlatex_to_latex(text))
    try:
        parts[1::2] = [f"${_convert_formula(formula) or '{}'}$" for formula in parts[1::2]]
    except _FormulaError:
        return _escape_text(text)
    parts[::2] = map(_escape_text, parts[::2])
    return "".join(parts)


def _escape_text(text: str) -> str:
    # "{}" prevents the ligature of two hyphens.
    return "{}".join(
        "".join(map(_escape_character, unicodedata.normalize("NFC", part)))
        for part in re.split(r"(?<=-)(?=-)", text)
    )


def _escape_character(character: str) -> str:
    if character in _TEXT_BY_CHARACTER:
        return _TEXT_BY_CHARACTER[character]
    if formula := _find_symbol(character):
        return f"${formula}$"
    if character.isascii() and character.isprintable():
        return character
    letter, accent = (decomposed := unicodedata.normalize("NFD", character))[0], decomposed[1:]
    if letter.isascii() and accent in _ACCENT_BY_COMBINING_CHARACTER:
        return rf"\{_ACCENT_BY_COMBINING_CHARACTER[accent]}{{{letter}}}"
    return f"{{[U+{ord(character):04X}]}}"


def _find_symbol(character: str) -> str:
    """Return the formula of a Greek letter or a mathematical character, or ``""``."""
    if character in _FORMULA_BY_CHARACTER or character.isascii():
        return _FORMULA_BY_CHARACTER.get(character, "")
    command = convert_latex_to_tlatex(character).replace("#", "\\")
    return command if command in _OUTPUT_BY_SYMBOL else ""


def _convert_formula(formula: str) -> str:
    formula = re.sub(r"(\\left|\\right) *\.", "", formula)
    tokens = deque([*re.findall(r"\\[A-Za-z]+|\\.|.", formula), "}"])
    output = _convert_group(tokens, depth=0, is_text=False)
    if tokens:
        raise _FormulaError(f"{formula!r} has an unmatched closing brace.")
    return output


def _convert_group(tokens: deque[str], depth: int, is_text: bool) -> str:
    """Consume `tokens` through the closing brace. Spaces are preserved if `is_text`."""
    parts: list[str] = []
    used_scripts: set[str] = set()
    while tokens and tokens[0] != "}":
        if tokens[0] == " ":
            tokens.popleft()
            parts.append(r"\ " if is_text else "")
        elif tokens[0] in ("_", "^", "'"):
            script = tokens.popleft()
            if ("^" if script == "'" else script) in used_scripts:
                parts.append("{}")  # TeX rejects a second subscript or superscript on one symbol
                used_scripts.clear()
            used_scripts.add("^" if script == "'" else script)
            argument = r"{\prime}" if script == "'" else _convert_argument(tokens, depth, is_text)
            parts.append(("_" if script == "_" else "^") + argument)
        else:
            parts.append(atom := _convert_atom(tokens, depth, is_text))
            if atom.startswith(("\\", "{}")) and atom.rstrip().endswith(("rm", "it", "bf", "cal")):
                parts.append("{}")  # a font declaration cannot carry a script
            used_scripts.clear()
    if not tokens:
        raise _FormulaError("A formula has an unmatched opening brace.")
    tokens.popleft()
    return "".join(parts)


def _convert_argument(tokens: deque[str], depth: int, is_text: bool) -> str:
    """Consume one argument, and return it in braces."""
    while tokens and tokens[0] == " ":
        tokens.popleft()
    is_group = bool(tokens) and tokens[0] == "{"
    atom = _convert_atom(tokens, depth + 1, is_text)
    return atom if is_group else f"{{{atom}}}"


def _convert_atom(tokens: deque[str], depth: int, is_text: bool) -> str:
    """Consume one character, group, or command with its arguments."""
    if not tokens or depth > MAX_GROUP_DEPTH:
        raise _FormulaError(f"A formula is incomplete, or has over {MAX_GROUP_DEPTH} levels.")
    token = tokens.popleft()
    if token == "{":
        return f"{{{_convert_group(tokens, depth + 1, is_text)}}}"
    if token in _SIZE_COMMANDS:
        return "{}"
    if token in _TEXT_COMMANDS:
        return rf"\mathrm{_convert_argument(tokens, depth, is_text=True)}"
    if count := _ARGUMENT_COUNT_BY_COMMAND.get(token):
        arguments = "".join(_convert_argument(tokens, depth, is_text) for _ in range(count))
        return f"{{{token}{arguments}}}" if token == r"\frac" else token + arguments
    if token in _OUTPUT_BY_SYMBOL:
        return _OUTPUT_BY_SYMBOL[token]
    if re.fullmatch(r"[-A-Za-z0-9+*/=<>|.,:;!?()\[\]~]", token):
        return token
    if len(token) == 1 and (symbol := _find_symbol(token)):
        return f"{{{symbol}}}"
    raise _FormulaError(f"{token!r} is not allowed in a formula.")
