r"""Convert labels between ROOT's TLatex (``p_{T}^{#mu}``) and LaTeX (``$p_T^\mu$``)."""

import re
import unicodedata
from collections import deque

_GREEK_LETTERS = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega"
)
_OTHER_SYMBOLS = (
    "varepsilon varphi vartheta varsigma pm mp times circ bullet leq geq neq approx equiv "
    "propto infty partial nabla perp parallel sum int prod oplus otimes hbar in notin "
    "cap cup subset supset wedge vee angle forall exists aleph odot "
    "rightarrow leftarrow leftrightarrow uparrow downarrow Rightarrow Leftarrow Leftrightarrow"
)
# The symbols that have the same name in both languages.
_SYMBOLS = frozenset(f"{_GREEK_LETTERS} {_GREEK_LETTERS.title()} {_OTHER_SYMBOLS}".split())
_ARGUMENT_COUNT_BY_COMMAND = {"frac": 2} | dict.fromkeys(
    ["sqrt", "bar", "hat", "vec", "tilde", "dot", "ddot", "check", "acute", "grave"], 1
)
# ROOT lacks these symbols, but labels that were translated from LaTeX often have them.
_LATEX_ONLY_SYMBOLS = ("ell", "cdot", "to", "prime", "ll", "gg", "sim", "div", "dagger", "Re", "Im")
_LATEX_BY_TLATEX = {
    **{name: rf"\{name} " for name in (*_SYMBOLS, *_LATEX_ONLY_SYMBOLS)},
    **{name: rf"\{name}" for name in (*_ARGUMENT_COUNT_BY_COMMAND, "left", "right", "overline")},
    **{name: rf"\math{name}" for name in ("it", "bf", "rm")},
    "LT": r"\langle ",
    "GT": r"\rangle ",
    "divide": r"\div ",
    "upoint": r"\cdot ",
    "slash": r"\not",
    "minus": "-",
    "plus": "+",
    "splitline": "",
}
# TLatex reads "#DeltaR" as a symbol and a letter. Other names end at a delimiter, unlike "#total".
_COMMAND_PATTERN = "#({})".format(
    "|".join(
        name if name in {*_SYMBOLS, "LT", "GT", "upoint", "divide"} else f"{name}(?![A-Za-z])"
        for name in sorted(_LATEX_BY_TLATEX, key=len, reverse=True)
    )
)
_STYLE_PATTERN = r"#(?:font|color|scale|kern|lower)\[[^\]]*\]"

# Any other LaTeX command, such as \log, is written as its name.
_TLATEX_BY_LATEX = {
    **{name: f"#{name}" for name in _SYMBOLS},
    **dict.fromkeys([",", ";", ":", " ", "quad", "qquad", "\\"], " "),
    **dict.fromkeys(["!", "left", "right", "big", "Big", "rm", "it", "bf", "cal"], ""),
    **dict.fromkeys(["mathrm", "mathcal", "mathsf", "mathbb", "mathregular", "mbox"], ""),
    **dict.fromkeys(["text", "textrm", "operatorname", "displaystyle"], ""),
    **dict.fromkeys(["vert", "lvert", "rvert", "mid"], "|"),
    "langle": "#LT",
    "rangle": "#GT",
    "cdot": "#upoint",
    "to": "#rightarrow",
    "div": "#divide",
    "sim": "~",
    "ll": "<<",
    "gg": ">>",
    "le": "#leq",
    "ge": "#geq",
    "ne": "#neq",
    "lt": "<",
    "gt": ">",
    "ell": "#it{l}",
    "prime": "'",
    "ast": "*",
    "star": "*",
}
_TLATEX_BY_UNARY_LATEX = {
    **dict.fromkeys(["mathit", "textit"], "it"),
    **dict.fromkeys(["mathbf", "textbf", "boldsymbol"], "bf"),
    **dict.fromkeys(["not", "slashed"], "slash"),
    "overline": "bar",
    "widetilde": "tilde",
    "widehat": "hat",
}
# As in Markdown, a closing $ precedes no digit: "$5 or $6" is literal.
FORMULA_PATTERN = r"(?<!\\)\$((?:\\.|[^$\\])*(?:\\.|[^$\\\s])|[^$]+(?=\$(?!\d)))\$"
# Parentheses also enclose arguments and remarks, so they hold units only if one of these occurs.
UNIT_PATTERN = r"(?<![A-Za-z])([kMGTP]?eV|[afpnm]b|m?rad|deg|sr|[fnmck]m|[fpnm]s|mu[ $}]*[bms])\b|%"


def _is_tlatex(label: str) -> bool:
    """Return True if `label` has TLatex markup and no LaTeX formula."""
    pattern = rf"{_COMMAND_PATTERN}|{_STYLE_PATTERN}|[_^]\{{"
    return "$" not in label and re.search(pattern, label) is not None


def _convert_tlatex_to_math(label: str) -> str:
    """Return TLatex as the content of one LaTeX formula, without dollar signs."""
    label = re.sub(_STYLE_PATTERN, "", label)
    # The second alternative has the characters that are literal in TLatex and special in TeX.
    return re.sub(
        rf"{_COMMAND_PATTERN}|_(?!\{{)|[% #]",
        lambda match: _LATEX_BY_TLATEX[match[1]] if match[1] else f"\\{match[0]}",
        label,
    )


def convert_tlatex_to_latex(label: str) -> str:
    r"""Return `label` with each word that has markup as a formula. LaTeX is unchanged.

    >>> print(convert_tlatex_to_latex("Jet #eta_{lab}"))
    Jet $\eta_{\mathrm{lab}}$
    """
    if "$" in label:
        return label
    words: list[str] = []
    for word in label.split(" "):
        if words and _count_open_groups(words[-1]) > 0:
            words[-1] += f" {word}"
        else:
            words.append(word)
    return " ".join(map(_convert_word_to_latex, words))


def convert_latex_to_tlatex(label: str) -> str:
    r"""Return `label` with its formulas and Greek letters in TLatex. TLatex is unchanged.

    >>> convert_latex_to_tlatex(r"$p_T^\mu$ [GeV]")
    'p_{T}^{#mu} [GeV]'
    """
    label = re.sub(FORMULA_PATTERN, lambda match: _convert_formula(match[1]), label)
    return re.sub(r"[^\x00-\x7f]", lambda match: _convert_greek_letter(match[0]), label)


def convert_latex_to_unicode(label: str) -> str:
    r"""Return `label` as plain text, for a page that cannot typeset formulas.

    >>> convert_latex_to_unicode(r"d$^2N$ / d$p_T$ d$|\eta|$")
    'd²N / dp_T d|η|'
    """
    text = re.sub(r"([_^])\{(\w)\}", r"\1\2", convert_latex_to_tlatex(label))
    text = text.replace("^2", "\N{SUPERSCRIPT TWO}").replace("^3", "\N{SUPERSCRIPT THREE}")

    def convert_letter(match: re.Match[str]) -> str:
        name = match[1].upper().replace("LAMBDA", "LAMDA")
        case = "SMALL" if match[1].islower() else "CAPITAL"
        return unicodedata.lookup(f"GREEK {case} LETTER {name}")

    names = f"{_GREEK_LETTERS} {_GREEK_LETTERS.title()}".replace(" ", "|")
    return re.sub(f"#({names})", convert_letter, text)


def split_units(label: str) -> tuple[str, str]:
    """Split ``"name [units]"`` or ``"name (units)"``. The units are empty for any other label."""
    match = re.fullmatch(r"(.+?) *\[([^\[\]]+)\]\s*", label)
    if not match:
        match = re.fullmatch(r"(.+) +\(((?:[^()]|\([^()]*\))+)\)\s*", label)
        # A remark such as "(pT > 30 GeV)" or "(13 TeV)" is part of the name.
        is_remark = match and re.search(r"[<>=,]|\d\$? +[A-Za-z]*eV|\d%", match[2])
        if not match or is_remark or not re.search(UNIT_PATTERN, match[2]):
            return label, ""
    is_inside_formula = match[1].count("$") % 2
    return (label, "") if is_inside_formula else (match[1].rstrip(), match[2])


def _count_open_groups(text: str) -> int:
    delimiters = re.findall(r"[{}]|[#\\](?:left|right)(?![a-z])", text)
    return sum(1 if item.endswith(("{", "left")) else -1 for item in delimiters)


def _convert_word_to_latex(word: str) -> str:
    # ROOT also accepts LaTeX commands without dollar signs.
    has_latex = any(name in _LATEX_BY_TLATEX for name in re.findall(r"\\([A-Za-z]+)", word))
    if not (_is_tlatex(word) or has_latex) or _count_open_groups(word):
        return word
    # Words such as "GeV" are upright. Commands, their text and differentials such as "dp" stay.
    formula = re.sub(
        r"\\(?:math|text)[a-z]*\{[A-Za-z]*|\\[A-Za-z]+|d[A-Za-z](?![A-Za-z])|([A-Za-z]{2,})",
        lambda match: rf"\mathrm{{{match[1]}}}" if match[1] else match[0],
        _convert_tlatex_to_math(word),
    )
    return "${}$".format(re.sub(r"(?<!\\) (?![A-Za-z])", "", formula))


def _convert_formula(formula: str) -> str:
    tokens = deque(re.findall(r"\\[A-Za-z]+ *|\\.|.", formula))
    return _convert_group(tokens)


def _convert_group(tokens: deque[str]) -> str:
    """Consume `tokens` through the closing brace, and return them as TLatex."""
    parts = []
    while tokens and tokens[0] != "}":
        parts.append(_convert_atom(tokens))
    if tokens:
        tokens.popleft()
    return "".join(parts)


def _convert_atom(tokens: deque[str]) -> str:
    """Consume one character, group, or command with its arguments, and return it as TLatex."""
    token = tokens.popleft() if tokens else ""
    if token == "{":
        return _convert_group(tokens)
    if token in ("_", "^"):
        return f"{token}{{{_convert_argument(tokens)}}}"
    if not token.startswith("\\"):
        return " " if token == "~" else token
    name = token[1:].rstrip() or " "
    if name in _ARGUMENT_COUNT_BY_COMMAND or name in _TLATEX_BY_UNARY_LATEX:
        count = _ARGUMENT_COUNT_BY_COMMAND.get(name, 1)
        arguments = "".join(f"{{{_convert_argument(tokens)}}}" for _ in range(count))
        return f"#{_TLATEX_BY_UNARY_LATEX.get(name, name)}{arguments}"
    return _TLATEX_BY_LATEX.get(name, token[1:])


def _convert_argument(tokens: deque[str]) -> str:
    r"""Consume one argument. Spaces and font commands, as in ``p_\mathrm{T}``, belong to it."""
    argument = ""
    while tokens and tokens[0] != "}" and not argument.strip():
        is_group = tokens[0] == "{"
        argument = _convert_atom(tokens)
        if is_group:
            break
    return argument


def _convert_greek_letter(character: str) -> str:
    unicode_name = unicodedata.name(unicodedata.normalize("NFKC", character)[0], "")
    match = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicode_name)
    if not match:
        return character
    name = match[2].replace("LAMDA", "LAMBDA")
    return f"#{name.lower() if match[1] == 'SMALL' else name.title()}"
