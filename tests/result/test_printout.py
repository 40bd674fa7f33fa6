import re

import numpy as np
import pytest

import hepunfold as hu
from hepunfold.result.summary import covers_model_dependence
from hepunfold.table import format_with_error
from tests.cases.toy_problems import build_matrix

TRUTH = 20_000 * np.exp(-np.arange(4.0))
MATRIX = build_matrix(4, 8, 0.45)
RESPONSE = hu.Response.from_matrix(MATRIX, truth=TRUTH)


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (20034.7, 171.2, ("20030", "170")),
        (1.23456, 0.0996, ("1.23", "0.10")),
        (-0.004, 3.21, ("0.0", "3.2")),
        (1.234567e12, 3.21e8, ("1.23457e12", "0.00032e12")),
        (12.5, np.nan, ("12.5", "-")),
        (np.nan, np.inf, ("-", "inf")),
    ],
)
def test_value_is_rounded_to_two_digits_of_its_error(value, error, expected):
    assert format_with_error(value, error) == expected


def test_printout_shows_pulls_and_constraints_without_raw_diagnostics():
    background = np.tile([400.0, 0], 4)
    systematics = [hu.Systematic("top rate", scale={"top": 0.2}), hu.Systematic("lumi", scale=0.02)]
    unfolder = hu.Unfolder(
        RESPONSE, "profile", background={"top": background}, systematics=systematics
    )
    result = unfolder.unfold(np.round(MATRIX @ TRUTH + 1.2 * background))
    text = str(result)

    pull, constraint = result.pulls["top rate"]
    assert re.search(rf"top rate .* \+{pull:.2f} +{constraint:.2f}", text)
    assert re.search(r"lumi .* 0\.00 +1\.00", text)
    assert "Goodness of fit: chi2 / ndf = " in text
    assert not re.search(r"\w_\w|\d{7}|[{}]", text)
    assert "top rate" in result._repr_html_()


def test_printout_shows_free_rate_and_unfitted_systematic():
    background = np.tile([4000.0, 0], 4)
    unfolder = hu.Unfolder(
        RESPONSE,
        "profile",
        background={"top": background},
        free_rates=["top"],
        systematics=[hu.Systematic("lumi", scale=0.02, constrain=False)],
    )
    text = str(unfolder.unfold(MATRIX @ TRUTH + 1.3 * background))
    assert re.search(r"Free rates\n.*\ntop +1\.300 +0\.0\d\d\n", text)
    assert re.search(r"lumi .* not fitted", text)


def test_printout_warns_of_large_pull():
    background = np.tile([4000.0, 0], 4)
    systematics = [hu.Systematic("top rate", scale={"top": 0.05})]
    unfolder = hu.Unfolder(
        RESPONSE, "profile", background={"top": background}, systematics=systematics
    )
    result = unfolder.unfold(np.round(MATRIX @ TRUTH + 1.3 * background))
    assert "The data pull top rate by more than 3 sigma" in str(result)


@pytest.mark.parametrize(
    ("name", "group", "is_covered"),
    [("jes", None, False), ("generator", None, True), ("herwig", "Model", True)],
)
def test_name_or_group_marks_second_simulation(name, group, is_covered):
    assert covers_model_dependence(["data", name], {name: group} if group else {}) == is_covered
