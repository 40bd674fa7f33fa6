"""Every expression that is accepted has the value that TTree::Draw gives it."""

import random

import awkward as ak
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.events.expression_functions import FUNCTIONS
from tests.events.expression_cases import (
    EVENT_COUNT,
    ExpressionGenerator,
    create_chunk,
    evaluate_values,
    generate_branches,
)

ROOT = pytest.importorskip("ROOT")
pytestmark = pytest.mark.filterwarnings("ignore:The selected TTree subset is empty")

EXPRESSION_COUNT = 300
MIN_COMPARED_FRACTION = 0.6  # the others are ambiguous, use no branch or are invalid in ROOT
BRANCHES = generate_branches()
CHUNK = create_chunk(BRANCHES)


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    path = tmp_path_factory.mktemp("expressions") / "events.root"
    types = {name: ak.type(values).content for name, values in BRANCHES.items()}
    with uproot.recreate(path) as file:
        file.mktree("Events", types).extend(BRANCHES)
    with ROOT.TFile(str(path)) as file:
        yield file.Get("Events")


def draw_rows(tree, source, cut):
    """Return rows of the entry number, the value and the weight, or None if ROOT refuses."""
    if ">>" in source:  # outside of a cut, it names the output histogram
        return None
    # ROOT does not load a branch whose first use is in the operand that ?: skips.
    load_branches = "0*(pt+eta+charge+flags+run+passed+Sum$(Jet_pt+Jet_id))"
    cut = f"{load_branches}+({cut})" if "?" in cut else cut
    row_count = tree.Draw(f"Entry$+{load_branches}:({source})", cut, "goff")
    if row_count < 0:
        return None
    columns = tree.GetV1(), tree.GetV2(), tree.GetW()
    rows = np.array([[column[row] for column in columns] for row in range(row_count)])
    return remove_nan_rows(rows.reshape(-1, 3))


def evaluate_rows(source, cut):
    """Return the rows of `draw_rows` from hepunfold, or None if it refuses."""
    try:
        values = ak.Array(evaluate_values(source, CHUNK, cut))
    except hu.InputError:
        return None
    rows = [
        (entry, value, 1)
        for entry, entry_values in enumerate(values.tolist())
        for value in np.array(entry_values, float).ravel()
    ]
    return remove_nan_rows(np.reshape(rows, (-1, 3)))


def remove_nan_rows(rows):
    return rows[~np.isnan(rows[:, 1])]


def count_agreeing_cases(tree, cases):
    """Assert agreement for each (values, cut) that both programs accept, and count those."""
    compared_count, mismatches = 0, []
    for source, cut in cases:
        actual = evaluate_rows(source, cut)
        if actual is None or (expected := draw_rows(tree, source, cut)) is None:
            continue
        compared_count += 1
        if actual.shape != expected.shape or not np.allclose(actual, expected, 1e-9, 1e-12):
            mismatches.append((source, cut))
    assert mismatches == []
    return compared_count


@pytest.mark.parametrize("per_object", [False, True])
def test_generated_values_agree_with_draw(tree, per_object):
    generator = ExpressionGenerator(random.Random(1))
    cases = [
        (generator.generate_number(1 + index % 3, per_object), "")
        for index in range(EXPRESSION_COUNT)
    ]
    assert count_agreeing_cases(tree, cases) > MIN_COMPARED_FRACTION * EXPRESSION_COUNT


@pytest.mark.parametrize(("source", "per_object"), [("pt", False), ("Jet_pt", True)])
def test_generated_cuts_agree_with_draw(tree, source, per_object):
    generator = ExpressionGenerator(random.Random(2))
    cases = [
        (source, generator.generate_condition(1 + index % 3, per_object))
        for index in range(EXPRESSION_COUNT)
    ]
    assert count_agreeing_cases(tree, cases) > MIN_COMPARED_FRACTION * EXPRESSION_COUNT


def test_every_function_agrees_with_draw(tree):
    cases = [
        (f"pt + {name}({', '.join([argument, 'charge'][: function.argument_count])})", "")
        for name, function in FUNCTIONS.items()
        if name not in ("minimum", "maximum")  # ROOT does not have them
        for argument in ("eta", "pt / 64", "pt + 1", "charge")
    ]
    assert count_agreeing_cases(tree, cases) > MIN_COMPARED_FRACTION * len(cases)


def test_tree_weights_agree_with_chain(tmp_path):
    chain = ROOT.TChain("Events")
    for weight in (0.25, 3.0):
        path = str(tmp_path / f"weight{weight}.root")
        with ROOT.TFile(path, "RECREATE"):
            ntuple = ROOT.TNtuple("Events", "", "x")
            for entry in range(EVENT_COUNT):
                ntuple.Fill(entry)
            ntuple.SetWeight(weight)
            ntuple.Write()
        chain.Add(path)
    histogram = ROOT.TH1D("weighted", "", 2, 0, EVENT_COUNT)
    chain.Draw("x>>weighted", "x*(x>2)", "goff")

    spectrum = hu.Spectrum([0, EVENT_COUNT / 2, EVENT_COUNT])
    spectrum.fill_from(tmp_path / "weight*.root", "x", weight="x", cut="x>2")
    assert_allclose(spectrum.values, [histogram.GetBinContent(index) for index in (1, 2)])
    assert_allclose(np.diag(spectrum.cov), [histogram.GetBinError(index) ** 2 for index in (1, 2)])
