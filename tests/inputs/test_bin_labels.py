"""ROOT's bin labels are matched by label, and reach the result and its files."""

import json
import pickle
from itertools import count
from pathlib import Path

import hist
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.binning import Axis
from hepunfold.inputs import read_bins, read_histogram
from tests.inputs.helpers import unfold_exactly

VARIANTS_PATH = Path(__file__).parents[1] / "data" / "root_variants.root"
LABELS = ["ee", "mumu", "emu"]


@pytest.fixture
def write_labeled(tmp_path):
    """Return a function that writes a ROOT histogram with labels and returns its path."""
    numbers = count()

    def write_histogram(values, *labels_by_axis):
        path = tmp_path / f"{next(numbers)}.root"
        axes = (hist.axis.StrCategory(list(labels)) for labels in labels_by_axis)
        with uproot.recreate(path) as file:
            file["h"] = hist.Hist(*axes, data=np.array(values, float))
        return f"{path}:h"

    return write_histogram


def test_labels_are_matched_and_survive(root_objects, tmp_path):
    response = hu.Response(f"{root_objects}:channel_migration")
    result = unfold_exactly(response, f"{root_objects}:channel_data")
    hu.save(result, tmp_path / "result.root")
    for copy in (result, hu.load(tmp_path / "result.root"), pickle.loads(pickle.dumps(result))):
        assert_allclose(copy.values, [100, 200, 300])
        assert list(copy.hist.axes[0]) == LABELS
    with uproot.open(tmp_path / "result.root") as file:
        key = next(key for key in file.keys(cycle=False) if key.endswith("unfolded"))
        assert file[key].axis().labels() == LABELS
    hu.write_json(result, tmp_path / "result.json")
    assert json.loads((tmp_path / "result.json").read_text())["axes"][0]["value"] == LABELS


@pytest.mark.parametrize("seed", range(10))
def test_order_of_labels_does_not_change_the_result(write_labeled, seed):
    rng = np.random.default_rng(seed)
    labels = np.array(list("abcd"))

    def shuffle_labels(values):
        orders = [rng.permutation(4) for _ in range(values.ndim)]
        return write_labeled(values[np.ix_(*orders)], *(labels[order] for order in orders))

    migration = rng.integers(10, 100, (4, 4)) + 1000 * np.eye(4)
    truth, varied = migration.sum(0) + rng.integers(50, 500, 4), migration + 20 * np.eye(4)[0]
    data, background = rng.integers(500, 900, 4), rng.integers(10, 90, 4)
    cov = np.diag(data) + np.outer(background, background) / 100
    results = []
    for convert, nominal in [
        (np.asarray, migration),
        (shuffle_labels, write_labeled(migration, labels, labels)),
    ]:
        unfolder = hu.Unfolder(
            hu.Response(nominal, truth=convert(truth)),
            "invert",
            background={"qcd": convert(background)},
            systematics=[hu.Systematic("scale", response=convert(varied))],
        )
        result = unfolder.unfold(convert(data), cov=convert(cov))
        results.append((result.values, result.cov, float(result.chi2(convert(truth)))))
    for expected, actual in zip(*results, strict=True):
        assert_allclose(actual, expected)


@pytest.mark.parametrize(
    ("labels", "pattern"),
    [
        (["ee", "mumu"], "lacks 'emu'"),
        ([*LABELS, "tautau"], "tautau"),
        (["ee", "mumu", "x"], "emu"),
    ],
)
def test_missing_or_extra_label_is_refused(root_objects, write_labeled, labels, pattern):
    response = hu.Response(f"{root_objects}:channel_migration")
    with pytest.raises(hu.InputError, match=pattern):
        unfold_exactly(response, write_labeled([100] * len(labels), labels))


@pytest.mark.parametrize("key", ["labels_spare", "labels_sparse"])
def test_labels_match_a_category_axis(key):
    binning = hu.Binning.of(hist.axis.StrCategory(["a", "b"]))
    assert_allclose(read_bins(f"{VARIANTS_PATH}:{key}", binning, "data", "measured")[0], [20, 10])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [((), [10, 20, 30]), (("a", "c", "b"), [10, 20, 30]), (("b", "", "a"), [30, 20, 10])],
)
def test_partly_labeled_axis_is_matched(labels, expected):
    binning = hu.Binning.of(Axis(np.arange(4.0), bin_labels=labels))
    values, _ = read_bins(f"{VARIANTS_PATH}:labels_partial", binning, "data", "measured")
    assert_allclose(values, expected)


@pytest.mark.parametrize(("key", "labels"), [("partial", "bca"), ("twice", "ba")])
def test_ambiguous_labels_are_refused(key, labels):
    binning = hu.Binning.of(Axis(np.arange(len(labels) + 1.0), bin_labels=tuple(labels)))
    with pytest.raises(hu.InputError, match="matched by label"):
        read_histogram(f"{VARIANTS_PATH}:labels_{key}", "data").rebin_to(binning, "measured")


def test_labeled_axis_keeps_its_widths():
    axis = Axis(np.array([0.0, 10, 50]), bin_labels=("low", "high"))
    response = hu.Response.empty(axis, axis).fill([5, 20], [5, 20])
    assert_allclose(unfold_exactly(response, [100, 200]).density().values, [10, 5])


def test_conflicting_labels_are_refused_if_the_response_has_none(write_labeled):
    background = write_labeled([10, 21], "ab")
    unfolder = hu.Unfolder(hu.Response(1000 * np.eye(2)), "invert", background=background)
    assert_allclose(unfolder.unfold(write_labeled([101, 200], "ab")).values, [91, 179])
    with pytest.raises(hu.InputError, match="Label the response"):
        unfolder.unfold(write_labeled([200, 101], "ba"))
