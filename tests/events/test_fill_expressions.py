"""Tree expressions have the value that ROOT gives them, or are refused.

The expected values are those of TTree::Draw, except for `20.f`, `true`, `false` and % above 2**53,
which follow C++ as in RDataFrame, and for the forms that only hepunfold's manual defines.
"""

import shutil
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu

CHAIN_PATTERN = "(?i)chain|parenthes|bracket|ambiguous"
ENTRY_EDGES = np.arange(5.0)
BRANCHES = {
    "entry": np.arange(4) + 0.5,
    "pt": np.array([10.0, 30.0, 45.0, 80.0]),
    "eta": np.array([-2.5, 1.0, -0.5, 3.0]),
    "w": np.array([0.5, 1.5, 0.25, 2.0]),
    "charge": np.array([-1, 1, -3, -2], np.int32),
    "flags": np.array([4, 3, 6, 0], np.int32),
    "event": 2**55 + np.arange(4),
    "bits": np.array([1, 2**63, 7000, 2**63 + 2**20], np.uint64),
    "Jet_pt": ak.Array([[], [40.0], [50.0, 10.0], [60.0, 35.0, 5.0]]),
}


def write_tree(path, branches):
    types = {name: ak.type(values).content for name, values in branches.items()}
    with uproot.recreate(path) as file:
        file.mktree("Events", types).extend(branches)
    return str(path)


@pytest.fixture
def tree_path(tmp_path):
    return write_tree(tmp_path / "events.root", BRANCHES)


def compute_entry_weights(tree_path, cut):
    """Return the weight with which each of the four entries is filled."""
    return hu.Spectrum(ENTRY_EDGES).fill_from(tree_path, "entry", cut=cut).values


@pytest.mark.parametrize("cut", ["w*(pt>20)", "w", "flags & 4", "charge", "2", 0.5])
def test_numeric_cut_is_refused(tree_path, cut):
    """ROOT would use the value as a weight, so the error refers to `weight`."""
    with pytest.raises(hu.InputError, match="weight"):
        compute_entry_weights(tree_path, cut)


def test_tree_weight_is_applied(root_objects):
    """The factor from TTree::SetWeight multiplies every entry."""
    spectrum = hu.Spectrum([0, 1]).fill_from(f"{root_objects}:quarter", "x")
    assert_allclose(spectrum.values, [8 * 0.25])


@pytest.mark.parametrize(
    ("cut", "expected"), [("Jet_pt[1] != 10", [0, 0, 0, 1]), ("!(Jet_pt[0] > 45)", [0, 1, 0, 0])]
)
def test_missing_object_fails_cut(tree_path, cut, expected):
    """An entry without the indexed object fails the cut, also under != and !."""
    assert_allclose(compute_entry_weights(tree_path, cut), expected)


@pytest.mark.parametrize(
    ("cut", "expected"),
    [
        pytest.param("charge % 2 == 1", [0, 1, 0, 0], id="positive_remainder"),
        pytest.param("charge % 2 == -1", [1, 0, 1, 0], id="negative_remainder"),
        pytest.param("event % 2 == 0", [1, 0, 1, 0], id="remainder_above_2**53"),
        pytest.param("bits > 5000", [0, 1, 1, 1], id="ulong64_comparison"),
        pytest.param("(bits >> 63) == 1", [0, 1, 0, 1], id="ulong64_shift"),
    ],
)
def test_integer_arithmetic_follows_cpp(tree_path, cut, expected):
    """% is exact and has the sign of the dividend, and a ULong64_t is never negative."""
    assert_allclose(compute_entry_weights(tree_path, cut), expected)


@pytest.mark.parametrize("cut", ["eta>0 == charge>0", "flags == 4 == 0"])
def test_chained_equality_is_refused(tree_path, cut):
    """A chain with == is refused, since its value differs in Python, C++ and TTreeFormula."""
    with pytest.raises(hu.InputError, match=CHAIN_PATTERN):
        compute_entry_weights(tree_path, cut)


def test_chained_inequality_is_range(tree_path):
    assert_allclose(compute_entry_weights(tree_path, "20 < pt < 50"), [0, 1, 1, 0])


def test_comment_ends_at_line_break(tree_path):
    cut = "pt > 20  # trigger\n&& abs(eta) < 2  # barrel\n"
    assert_allclose(compute_entry_weights(tree_path, cut), [0, 1, 1, 0])


def test_count_of_condition_is_refused(tree_path):
    with pytest.raises(hu.InputError, match=r"sum\(condition"):
        compute_entry_weights(tree_path, "count(Jet_pt > 30) >= 2")


def test_match_with_filtered_truth_is_refused(tmp_path):
    jet_pt = ak.Array([[10.0, 30.0, 100.0]] * 10)
    path = write_tree(tmp_path / "jets.root", {"pt": jet_pt, "index": ak.local_index(jet_pt)})
    response = hu.Response.empty([25, 50, 200], [25, 50, 200])
    with pytest.raises(hu.InputError, match="truth_cut"):
        response.fill_from(path, measured="pt", truth="pt[pt > 25]", match="index")


@pytest.mark.parametrize(
    ("cut", "expected"),
    [
        ("TMath::Abs(eta) < 2", [0, 1, 1, 0]),
        ("Sum$(Jet_pt) > 50", [0, 0, 1, 1]),
        ("Length$(Jet_pt) == 1", [0, 1, 0, 0]),
        ("Alt$(Jet_pt[1], 99) > 20", [1, 1, 0, 1]),
        ("(eta > 0 ? pt : 2 * pt) > 50", [0, 0, 1, 1]),
        ("pt > 20.f", [0, 1, 1, 1]),
        ("(flags & (1<<2)) != 0", [1, 0, 1, 0]),
        ("max(pt, 50) == 50", [1, 1, 1, 0]),
        ("1", [1, 1, 1, 1]),
        ("pt > 20 && true", [0, 1, 1, 1]),
        ("pt > 40 || false", [0, 0, 1, 1]),
    ],
)
def test_root_syntax_is_supported(tree_path, cut, expected):
    """Common syntax of TTreeFormula and of C++ is evaluated."""
    assert_allclose(compute_entry_weights(tree_path, cut), expected)


def test_constant_cut_in_yaml_selects_all_entries(run_analysis, read_result):
    """`cut: 1` gives the same result as no cut."""
    expected = read_result(run_analysis(data="{files: in.root:observed, values: reco}"))
    actual = read_result(run_analysis(data="{files: in.root:observed, values: reco, cut: 1}"))
    assert actual["value"] == expected["value"]


@pytest.mark.parametrize("cut", [1, 1.0, True, "", "kTRUE"])
def test_constant_cut_selects_all_entries(tree_path, cut):
    assert_allclose(compute_entry_weights(tree_path, cut), 1)
    assert hu.Spectrum([0, 100]).fill_from(tree_path, "Jet_pt", cut=cut).values == [6]
    assert_allclose(compute_entry_weights(tree_path, 0), 0)


def test_tree_weight_multiplies_weight_of_response_and_variations(root_objects):
    response = hu.Response.empty([0, 1], [0, 1]).fill_from(
        f"{root_objects}:quarter", "x", "x", variations={"up": {"weight": "3 + 0 * x"}}
    )
    assert_allclose(response.simulation.counts, [[8 * 0.25]])
    assert_allclose(response.variations["up"].counts, [[8 * 0.25 * 3]])


@pytest.mark.parametrize("argument", ["values", "weight", "cut"])
def test_division_by_zero_is_refused_unless_cut_excludes_it(tree_path, argument):
    source = "pt / flags < 8" if argument == "cut" else "pt / flags"
    arguments = {"values": "entry", "cut": "true", argument: source}
    with pytest.raises(hu.InputError, match="divisor is 0"):
        hu.Spectrum([0, 100]).fill_from(tree_path, **arguments)

    arguments["cut"] += " && flags != 0"
    expected = {"values": 3, "weight": 10 / 4 + 30 / 3 + 45 / 6, "cut": 2}[argument]
    assert_allclose(hu.Spectrum([0, 100]).fill_from(tree_path, **arguments).values, [expected])


@pytest.mark.parametrize(
    "duplicate",
    ["events.root:Events", "./events.root", "ev*.root", "symlink.root", "link.root", "copy.root"],
)
def test_tree_listed_twice_is_refused(tree_path, working_directory, duplicate):
    Path("symlink.root").symlink_to(tree_path)
    Path("link.root").hardlink_to(tree_path)
    shutil.copy(tree_path, "copy.root")
    with pytest.raises(hu.InputError, match="listed twice"):
        hu.Spectrum(ENTRY_EDGES).fill_from([tree_path, duplicate], "entry")


def test_distinct_trees_are_not_duplicates(tree_path, working_directory):
    """Neither equal entries in separately written files nor an equal UUID alone is a duplicate."""
    shutil.copy(tree_path, "copy.root")
    for path, entry in [(tree_path, 0.5), ("copy.root", 1.5)]:
        with uproot.update(path) as file:
            file.mktree("Added", {"entry": float}).extend({"entry": [entry]})
    files = [f"{tree_path}:Events", f"{tree_path}:Added", "copy.root:Added"]
    files.append(write_tree("rewritten.root", BRANCHES))
    assert_allclose(hu.Spectrum(ENTRY_EDGES).fill_from(files, "entry").values, [3, 3, 2, 2])
