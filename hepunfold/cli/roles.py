"""Infer the role of a histogram in an unfolding from its name and contents."""

import re
from collections.abc import Iterable
from pathlib import PurePath

import numpy as np

from hepunfold.binning.cells import strip_flow_cells
from hepunfold.inputs.sparse import AnyHistogram, SparseHistogram
from hepunfold.linalg import split_covariance
from hepunfold.typing import Array

# In order of priority. A role applies if its pattern matches a whole token of the key.
TOKEN_PATTERN_BY_ROLE = {
    "unfolded": r"h?(un|re)?folded.*|h?unfold(?!ing).*|h?unf",
    "covariance": r"h?(cov|covariance|corr|correlation)|.*cov(mat.*)?|h?(e|err|error)matrix",
    "other": r".*(probab|purity|stability|pull|coverage).*|.*(num|den)",
    "background": r"h?(bkg|bgr|bg|background)s?",
    "acceptance": r"h?acc(eptance)?",
    "efficiency": r"h?eff(iciency)?",
    "fakes": r"h?fakes?",
    "misses": r"h?miss(es|ed)?",
    "data": r"h?(data|da|raw|obs|observed)",
    "truth": r"h?(truth.*|true.*|gen|generated|particle|parton)",
    "measured": r"h?(rec|reco.*|meas.*|smeared|det|detector)",
}
UNKNOWN_SPECTRUM_ROLE = "truth or data"
FRACTION_ROLES = "efficiency", "acceptance"
# A histogram with a larger content is a spectrum, in whose name "LepEff" denotes a systematic.
MAX_EFFICIENCY_CONTENT = 2
# Measured and true values are more correlated than this, unlike two unrelated observables.
MIN_RESPONSE_CORRELATION = 0.5
STORED_RTOL = 1e-3  # published covariances are rounded to a few digits


def tokenize_key(key: str) -> list[str]:
    """Split `key` into lowercase tokens at separators, case changes and digits.

    >>> tokenize_key("nominal/hRecoMC_2018")
    ['nominal', 'h', 'reco', 'mc', '2018']
    """
    return [token.lower() for token in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", key)]


def match_roles(name: str) -> list[str]:
    """Return the roles that the tokens of `name` indicate, in order of priority."""
    tokens = tokenize_key(name)
    return [
        role
        for role, pattern in TOKEN_PATTERN_BY_ROLE.items()
        if any(re.fullmatch(pattern, token) for token in tokens)
    ]


def has_response_name(key: str) -> bool:
    """Return True if the last component of `key` explicitly names a response."""
    return bool(re.search(r"(?<!cor)resp|migr", PurePath(key).name, re.IGNORECASE))


def is_data_file(file: str) -> bool:
    """Return True if the name of `file` denotes data, and not also simulation."""
    tokens = set(tokenize_key(PurePath(file).name))
    return "data" in tokens and not tokens & {"mc", "sim", "simulation"}


def infer_role(key: str, histogram: AnyHistogram) -> str:
    """Return the most likely role of a histogram, or ``""`` if it is not an unfolding input."""
    if not histogram.sumw.any():
        return "empty"
    roles = match_roles(key)
    if histogram.sumw.max() > MAX_EFFICIENCY_CONTENT:
        roles = [role for role in roles if role not in FRACTION_ROLES]
    role = next(iter(roles), UNKNOWN_SPECTRUM_ROLE)

    if len(histogram.axes) > 1 and role != "covariance":
        names_both_levels = role == "truth" and "measured" in roles
        if has_response_name(key) or names_both_levels:
            return "response"
        if role == UNKNOWN_SPECTRUM_ROLE and ("matrix" in key.lower() or _is_correlated(histogram)):
            return "response"
    if role == "data" and "truth" in roles:
        return "truth of pseudo-data"
    return "" if role == "other" else role


def is_covariance(matrix: Array, spectrum_variances: Iterable[Array]) -> bool:
    """Return True if the contents of `matrix` show that it is a covariance or a correlation.

    It must be symmetric, and either have negative correlations, or have ones or the variances of
    a spectrum on its diagonal.
    """
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        return False
    if not np.allclose(matrix, matrix.T, rtol=STORED_RTOL, atol=0):
        return False
    diagonal = np.diag(matrix)
    return bool((split_covariance(matrix)[0] < 0).any()) or any(
        variances.size == diagonal.size
        and np.allclose(variances.ravel(), diagonal, rtol=STORED_RTOL, atol=0)
        for variances in (np.ones(diagonal.size), *spectrum_variances)
    )


def _is_correlated(histogram: AnyHistogram) -> bool:
    """Return True if the bin index on the first axis is correlated with that on its counterpart."""
    if isinstance(histogram, SparseHistogram):
        in_range = histogram.strip_flow_cells()
        cells, contents = in_range.cells, in_range.sumw.clip(0)
    else:
        grid = strip_flow_cells(histogram.sumw).clip(0)
        cells = np.nonzero(grid)
        contents = grid[cells]
    if np.count_nonzero(contents) < 2:
        return False
    cov = np.cov(cells[0], cells[len(cells) // 2], aweights=contents, ddof=0)
    return bool(split_covariance(cov)[0][0, 1] > MIN_RESPONSE_CORRELATION)
