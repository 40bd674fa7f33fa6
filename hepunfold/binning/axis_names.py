"""Decide from their names whether two axes hold different variables."""

import re
from functools import lru_cache

# The words in an axis name or label that identify its side.
KEYWORDS_BY_SIDE = {
    "truth": {"gen", "generated", "generator", "truth", "true", "particle", "parton"},
    "measured": {"reco", "rec", "reconstructed", "measured", "meas", "det", "detector", "smeared"},
}
# Words that identify no variable.
GENERIC_WORDS = {"bin", "data", "mc", "sim", "obs", "observed", "level", "part", "unfolded"}.union(
    *KEYWORDS_BY_SIDE.values()
)
COORDINATE_NAMES = "x", "y", "z"

_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_a-zA-Z]+")
_DEFAULT_NAME_PATTERN = re.compile(r"[xyz]?_?axis_?\d*|[a-z]\d")  # these only number the axes
_SIDE_AFFIX_PATTERN = re.compile(r"^(reco|gen|truth|true)|(reco|rec|gen|truth|true|det|part)$")


@lru_cache
def are_names_compatible(first: str, second: str) -> bool:
    """Return True if the words of one name include those of the other, apart from generic words.

    Examples
    --------
    >>> are_names_compatible("reco_jet_pt", "ptGen"), are_names_compatible("jet_pt", "jet_mass")
    (True, False)
    """
    first_words, second_words = _split_words(first), _split_words(second)
    if "".join(first_words) == "".join(second_words):  # "pT" and "pt"
        return True
    return set(first_words) <= set(second_words) or set(second_words) <= set(first_words)


def _split_words(name: str) -> list[str]:
    if _DEFAULT_NAME_PATTERN.fullmatch(name):
        return []
    words = (word.lower() for word in _WORD_PATTERN.findall(re.sub("p_?T", "_pt_", name)))
    return [_SIDE_AFFIX_PATTERN.sub("", word) for word in words if word not in GENERIC_WORDS]
