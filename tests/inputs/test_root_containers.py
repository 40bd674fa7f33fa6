"""Histograms inside collections and canvases that ROOT wrote are read and listed by path."""

from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import hepunfold as hu
from hepunfold.inputs import read_histogram
from hepunfold.inputs.root_files import list_keys

VARIANTS_PATH = Path(__file__).parents[1] / "data" / "root_variants.root"
CONTENT_BY_PATH = {
    "task/output/jets/leaves/pt": 1,
    "task/output/jets/pt/eta": 2,
    "task/output/jets/twice[0]": 3,
    "task/output/jets/twice[1]": 4,
    "task/output/pt": 5,
    "canvas/canvas_1/first": 6,
    "canvas/canvas_2/stack/second": 7,
}


@pytest.mark.parametrize("class_name", ["TList", "THashList", "TObjArray", "TCanvas"])
def test_histogram_in_container_is_read_by_path(root_objects, class_name):
    histogram = read_histogram(f"{root_objects}:in_{class_name}/spectrum", "data")
    assert_array_equal(histogram.sumw, [0, 60, 90, 0])


@pytest.mark.parametrize(("path", "content"), CONTENT_BY_PATH.items())
def test_nested_histogram_is_read_by_path(path, content):
    histogram = read_histogram(f"{VARIANTS_PATH}:{path}", "data")
    assert_array_equal(histogram.sumw, [0, content, 2 * content, 0])


def test_nested_histograms_are_listed():
    nested_keys = {key for key in list_keys(str(VARIANTS_PATH)) if key.count("/") > 1}
    assert nested_keys == set(CONTENT_BY_PATH)


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        ("task/output/jets/twice", r"several objects.*twice\[0\]"),
        ("task/output/pT", "task/output/pt"),
        ("TMatrixF/pt", "TMatrixF/pt"),
        ("task/output", "TList"),
    ],
)
def test_path_that_names_no_single_histogram_is_refused(path, pattern):
    with pytest.raises(hu.InputError, match=pattern):
        read_histogram(f"{VARIANTS_PATH}:{path}", "data")
