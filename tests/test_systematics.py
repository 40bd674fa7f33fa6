"""The declaration of systematics."""

import pytest

import hepunfold as hu
from hepunfold.systematics import pair_up


def test_pair_up_combines_up_and_down_suffixes():
    names = ["jesUp", "jesDown", "b_1up", "b_1down", "pileup", "PS", "isrUp"]
    assert pair_up({name: name for name in names}) == {
        "jes": ("jesUp", "jesDown"),
        "b": ("b_1up", "b_1down"),
        **{name: name for name in ("pileup", "PS", "isrUp")},
    }


def test_systematic_rejects_name_of_statistical_source():
    with pytest.raises(hu.InputError, match="not 'data'"):
        hu.Systematic("data", scale=0.1)


def test_systematic_requires_varied_input():
    with pytest.raises(hu.InputError, match="varies nothing"):
        hu.Systematic("jes")


@pytest.mark.parametrize(
    ("up", "down", "expected_name"),
    [
        ("JESup", "JESdown", "JES"),
        ("jesup", "jesdn", "jes"),
        ("jes_UP", "jes_DN", "jes"),
        ("jesUp", "jes_down", "jes"),
        ("jesUp", "jesDo", "jes"),
        ("jes_up", "jes_dw", "jes"),
        ("jes up", "jes down", "jes"),
        ("jesUp_2018", "jesDown_2018", "jes_2018"),
        ("jes_up_barrel", "jes_down_barrel", "jes_barrel"),
        ("up_jes", "down_jes", "jes"),
        ("JET_NP_1__1up", "JET_NP_1__1down", "JET_NP_1"),
        ("NP_1Up", "NP_1Down", "NP_1"),
        ("pileupUp", "pileupDown", "pileup"),
        ("pileUp_up", "pileUp_down", "pileUp"),
        ("muR_up_muF_up", "muR_down_muF_down", "muR_muF"),
        ("jes_plus", "jes_minus", "jes"),
        ("JESPlus", "JESMinus", "JES"),
        ("jesplus", "jesminus", "jes"),
        ("jes_plus_2018", "jes_minus_2018", "jes_2018"),
        ("jes_plus1sigma", "jes_minus1sigma", "jes"),
        ("jesHigh", "jesLow", "jes"),
        ("jes_hi", "jes_lo", "jes"),
        ("jes_pos", "jes_neg", "jes"),
        ("jes_p1", "jes_m1", "jes"),
        ("jes+", "jes-", "jes"),
        ("jes_+1sigma", "jes_-1sigma", "jes"),
        ("Up", "Down", "variation"),
        ("1up", "1down", "variation"),
    ],
)
def test_pair_up_accepts_usual_spellings(up, down, expected_name):
    assert pair_up({down: -1, up: 1}) == {expected_name: (1, -1)}


@pytest.mark.parametrize(
    "names",
    [
        ["jes_highPt", "jes_lowPt"],
        ["xsec_Wplus", "xsec_Wminus"],
        ["NLO", "NHI"],
        ["top", "tom"],
        ["jesUp_2017", "jesDown_2018"],
        ["jesUp", "jerDown", "pileup"],
    ],
)
def test_pair_up_keeps_independent_sources(names):
    assert pair_up({name: name for name in names}) == {name: name for name in names}


def test_pair_up_prefers_up_and_down_to_other_directions():
    names = ["b_up_high", "b_down_high", "b_up_low", "b_down_low"]
    assert pair_up(dict(zip(names, range(4), strict=True))) == {"b_high": (0, 1), "b_low": (2, 3)}


@pytest.mark.parametrize(
    "names",
    [
        ["jes", "jesUp", "jesDown"],
        ["jesUp", "jes_up", "jesDown"],
        ["jesUp", "jesDown", "jes_plus", "jes_minus"],
    ],
)
def test_pair_up_rejects_ambiguous_names(names):
    with pytest.raises(hu.InputError, match="Rename or exclude"):
        pair_up(dict.fromkeys(names))
