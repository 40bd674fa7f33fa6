import re

import boost_histogram as bh
import hist
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose
from uhi.numpy_plottable import ensure_plottable_histogram

import hepunfold as hu
from hepunfold.inputs import read_bins
from tests.cases.sample import generate_sample

MEMORY_FORMATS = ["boost", "int64", "no flow", "tuple", "histogramdd", "uhi", "array", "list"]
FILE_FORMATS = ["path", "uproot", "float32"]


def convert_histogram(histogram, input_format, path):
    values, edges = histogram.values(), [axis.edges for axis in histogram.axes]
    if input_format in FILE_FORMATS:
        with uproot.recreate(path) as file:
            file["dir/h"] = (
                (values.astype("f4"), *edges) if input_format == "float32" else histogram
            )
        return uproot.open(path)["dir/h"] if input_format == "uproot" else f"{path}:dir/h"
    with_int64_storage = bh.Histogram(*map(bh.axis.Variable, edges), storage=bh.storage.Int64())
    with_int64_storage[...] = values
    without_flow = hist.Hist(*(hist.axis.Variable(axis_edges, flow=False) for axis_edges in edges))
    without_flow[...] = values
    return {
        "boost": bh.Histogram(histogram),
        "int64": with_int64_storage,
        "no flow": without_flow,
        "tuple": (values, *edges),
        "histogramdd": (values, edges),
        "uhi": ensure_plottable_histogram((values, *edges)),
        "array": values,
        "list": values.astype(int).tolist(),
    }[input_format]


def read_values(source, axes):
    values, _ = read_bins(source, hu.Binning.of(axes), "data", "measured")
    return values.tolist()


@pytest.mark.parametrize(
    ("input_format", "dimensions"),
    [(name, dimensions) for name in MEMORY_FORMATS for dimensions in [(1, 1), (2, 1), (2, 2)]]
    + [(name, dimensions) for name in FILE_FORMATS for dimensions in [(1, 1), (2, 1)]],
)
def test_result_is_independent_of_input_format(input_format, dimensions, tmp_path):
    sample = generate_sample(dimensions)
    data = generate_sample(dimensions, seed=1).fill_histograms()["measured"]
    expected = hu.Unfolder(sample.fill_response(), "ibu").unfold(data)
    inputs = {
        name: convert_histogram(histogram, input_format, tmp_path / f"{name}.root")
        for name, histogram in (sample.fill_histograms() | {"data": data}).items()
    }

    response = hu.Response(inputs["migration"], truth=inputs["truth"], measured=inputs["measured"])
    result = hu.Unfolder(response, "ibu").unfold(inputs["data"])

    assert_allclose(result.values, expected.values, rtol=1e-12)
    assert_allclose(result.cov, expected.cov, rtol=1e-9)


@pytest.mark.parametrize("scale", [1e-38, 1e-3, 1, 1e12])
def test_edges_match_only_within_float32_precision(scale):
    edges = scale * np.array([-0.3, 0, 0.1, 0.11, 700.3, 9000.1])
    counts = np.arange(5.0)
    assert read_values((counts, edges.astype("f4").astype(float)), edges) == [0, 1, 2, 3, 4]
    for index, shift in [(2, 1e-4), (1, 1e-3), (5, 1)]:
        shifted_edges = edges.copy()
        shifted_edges[index] += scale * shift
        with pytest.raises(hu.InputError, match=re.escape(f"edge {edges[index]:.9g} is missing")):
            read_values((counts, shifted_edges), edges)


def test_finer_and_wider_histogram_is_rebinned():
    fine_histogram = np.arange(6.0), np.arange(7.0)
    assert read_values(fine_histogram, [1, 3, 4]) == [3, 3]
    assert read_values(fine_histogram, [-np.inf, 2, 5, np.inf]) == [1, 9, 5]
    with pytest.raises(hu.InputError, match="same edges"):
        read_values(fine_histogram, [1, 3.5, 4])


def test_named_axes_are_reordered():
    x_axis, y_axis = (hist.axis.Regular(2, 0, 2, name=name) for name in "xy")
    transposed = hist.Hist(y_axis, x_axis).fill(x=0.5, y=1.5)
    assert read_values(transposed, [x_axis, y_axis]) == [0, 1, 0, 0]


def test_overflow_is_added_to_bin_with_infinite_edge():
    histogram = hist.Hist(hist.axis.Regular(2, 0, 2)).fill([-1, 0.5, 1.5, 7])
    assert read_values(histogram, [0, 1, np.inf]) == [1, 2]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([1, np.nan], "content nan in bin 1"),
        ((np.array([np.inf, 1]), np.array([0, 1, 2])), r"content inf in bin \[0, 1\)"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked"),
        (np.array([1j, 2]), "not a histogram"),
        (3.0, "not a histogram"),
        ({"a": 1}, "not a histogram"),
        ([], "not a histogram"),
        ([1, 2, 3], "3 bins, but"),
        (hist.Hist(hist.axis.Regular(2, 0, 2), storage=hist.storage.Mean()), "profile"),
        (hist.Hist(hist.axis.Regular(2, 2, 0)), "increasing"),
        (np.broadcast_to(1.0, (10**6, 10**6)), "limit"),
        ("missing.root:h", "no file"),
    ],
)
def test_invalid_histogram_raises_input_error(source, message):
    with pytest.raises(hu.InputError, match=message):
        read_values(source, [0, 1, 2])


def test_weighted_histogram_without_sumw2_is_rejected_where_errors_are_needed():
    axis = hist.axis.Regular(2, 0, 2)
    migration = hist.Hist(axis, axis).fill([0.5, 1.5], [0.5, 1.5], weight=[30, 40])
    with pytest.raises(hu.InputError, match="squared weights"):
        hu.Unfolder(hu.Response(migration), "invert")

    unfolder = hu.Unfolder(hu.Response(migration, truth=[60, 50]), "invert", response_errors=None)
    assert_allclose(unfolder.unfold([3, 4]).values, [6, 5])
    with pytest.raises(hu.InputError, match="squared weights"):
        unfolder.unfold(migration.project(0))


def test_data_must_have_flow_bins_that_response_fills():
    response = hu.Response.empty([0, 1, 2], [0, 1, 2], flow=True).fill([0.5, 1.5, 3], [0.5, 1.5, 3])
    unfolder = hu.Unfolder(response, "invert")
    without_overflow = hist.Hist(hist.axis.Regular(2, 0, 2, overflow=False)).fill([0.5])
    without_underflow = hist.Hist(hist.axis.Regular(2, 0, 2, underflow=False)).fill([0.5, 1.5, 3])

    for data in ([4, 5], without_overflow):
        with pytest.raises(hu.InputError, match="overflow"):
            unfolder.unfold(data)
    assert_allclose(unfolder.unfold([0, 4, 5, 6]).values, [0, 4, 5, 6])
    assert_allclose(unfolder.unfold(without_underflow).values, [0, 1, 1, 1])
