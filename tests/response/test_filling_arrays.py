import copy
import pickle

import awkward as ak
import hist
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hepunfold as hu

EDGES = [0, 1, 2]
NAN = np.nan
NO_BIN = -1  # indexes the last row (misses) or the last column (fakes)


def create_empty_response(flow=False):
    return hu.Response.empty(EDGES, EDGES, flow=flow)


def fill_sumw(*args, **kwargs):
    """Return rows of 2 measured bins and the misses, by columns of 2 truth bins and the fakes."""
    return create_empty_response().fill(*args, **kwargs).simulation.sumw.tolist()


def get_shape(axes, flow):
    return [len(axis) + 2 * flow for axis in axes]


def find_flat_bin(point, axes, flow):
    shape = get_shape(axes, flow)
    indices = [
        np.sum(value >= axis.edges) - 1 + flow for value, axis in zip(point, axes, strict=True)
    ]
    is_in_range = all(0 <= index < size for index, size in zip(indices, shape, strict=True))
    if np.isnan(point).any() or not is_in_range:
        return NO_BIN
    return np.ravel_multi_index(indices, shape)


def compute_reference_sums(measured, truth, weights, measured_axes, truth_axes, flow):
    """Return the sums of weights and of squared weights, from a loop over entries."""
    shape = [np.prod(get_shape(axes, flow)) + 1 for axes in (measured_axes, truth_axes)]
    sums = np.zeros((2, *shape))
    for measured_point, truth_point, weight in zip(measured.T, truth.T, weights, strict=True):
        measured_bin = find_flat_bin(measured_point, measured_axes, flow)
        truth_bin = find_flat_bin(truth_point, truth_axes, flow)
        sums[:, measured_bin, truth_bin] += weight, weight**2
    sums[:, NO_BIN, NO_BIN] = 0
    return sums


@pytest.mark.parametrize("flow", [False, True])
@pytest.mark.parametrize("dimensions", [(1, 1), (2, 1), (2, 2), (1, 3), (4, 4)])
def test_fill_matches_reference_loop(dimensions, flow):
    axes = [
        hist.axis.Regular(2, -1, 1),
        hist.axis.Variable([-2, 0.3, 2]),
        hist.axis.Integer(-1, 1),
        hist.axis.Regular(1, -1, 2),
    ]
    measured_axes, truth_axes = (axes[:axis_count] for axis_count in dimensions)
    rng = np.random.default_rng(sum(dimensions))
    measured, truth = (rng.normal(size=(axis_count, 400)) for axis_count in dimensions)
    for values in (measured, truth):
        for non_finite_value in (NAN, np.inf, -np.inf):
            values[rng.random(values.shape) < 0.04] = non_finite_value
    weights = rng.normal(1, 1, 400)

    response = hu.Response.empty(measured_axes, truth_axes, flow=flow)
    simulation = response.fill(tuple(measured), tuple(truth), weights).simulation

    expected = compute_reference_sums(measured, truth, weights, measured_axes, truth_axes, flow)
    assert_allclose([simulation.sumw, simulation.sumw2], expected, atol=1e-12)


def convert_to_masked_array(values, dtype):
    return np.ma.array([value or 0 for value in values], dtype, mask=np.equal(values, None))


COLUMN_CONVERTERS = {
    "list": list,
    "awkward": ak.Array,
    "float64": lambda values: np.array(values, dtype=float),
    "float32": lambda values: np.array(values, dtype=np.float32),
    "big-endian": lambda values: np.array(values, dtype=">f8"),
    "object": lambda values: np.array(values, dtype=object),
    "masked integers": lambda values: convert_to_masked_array(values, int),
    "jagged": lambda values: ak.Array([values[:1], [], values[1:]]),
    "doubly jagged": lambda values: ak.Array([[values[:1], []], [], [values[1:3], values[3:]]]),
    "nested list": lambda values: [values[:1], values[1:]],
    "2D": lambda values: np.array(values, dtype=float).reshape(2, 2),
    "masked 2D": lambda values: convert_to_masked_array(values, float).reshape(2, 2),
    "pandas": lambda values: pd.Series(values, dtype=float),
}


@pytest.mark.parametrize("convert", COLUMN_CONVERTERS.values(), ids=COLUMN_CONVERTERS)
def test_fill_recognizes_missing_values_in_every_array_type(convert):
    sumw = fill_sumw(convert([0.5, None, 1.5, None]), convert([1.5, 0.5, None, None]))
    assert sumw == [[0, 1, 0], [0, 0, 1], [1, 0, 0]]


def test_fill_broadcasts_scalars_and_none():
    assert fill_sumw(0.5, 1.5, 2) == [[0, 2, 0], [0, 0, 0], [0, 0, 0]]
    assert fill_sumw(0.5, None, [1, 2]) == [[0, 0, 3], [0, 0, 0], [0, 0, 0]]
    assert fill_sumw(None, [0.5, 0.5, 1.5]) == [[0, 0, 0], [0, 0, 0], [2, 1, 0]]
    assert fill_sumw(ak.Array([[0.5, 1.5], []]), None, [3, 5]) == [[0, 0, 3], [0, 0, 3], [0, 0, 0]]
    with_flow = create_empty_response(flow=True).fill(None, [0.5, 7]).fill(0.5, 0.5)
    assert with_flow.simulation.truth.tolist() == [0, 2, 0, 1]


@pytest.mark.parametrize("empty", [[], np.array([]), ak.Array([[], []]), ak.Array([[1.0]])[:0]])
def test_empty_array_adds_no_entries(empty):
    assert not np.any(fill_sumw(empty, empty, 2.0))
    assert not np.any([fill_sumw(0.5, empty), fill_sumw(empty, 0.5)])
    assert not hu.Spectrum(EDGES).fill(empty).values.any()


def test_event_that_is_none_on_one_side_yields_misses_or_fakes():
    measured = ak.Array([[0.5], None, [1.5, 1.5], None])
    truth = ak.Array([[0.5], [0.5, 1.5], None, None])
    assert fill_sumw(measured, truth, [1, 2, 4, None]) == [[1, 0, 0], [0, 0, 8], [2, 2, 0]]


@pytest.mark.parametrize(
    "convert", [np.array, ak.Array, lambda values: ak.to_regular(ak.Array(values))]
)
def test_event_weights_broadcast_along_first_dimension_of_square_array(convert):
    values = convert([[0.5, 0.5], [1.5, 1.5]])
    assert fill_sumw(values, values, np.array([1, 10])) == [[2, 0, 0], [0, 20, 0], [0, 0, 0]]


def test_per_event_axis_broadcasts_with_per_object_axis():
    jets, event_values = ak.Array([[0.5, 1.5], [0.5]]), np.array([1, 0])
    response = hu.Response.empty([EDGES, EDGES], EDGES).fill((event_values, jets), jets)
    assert response.measured.values().tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("measured", "truth", "weight", "message"),
    [
        ([1, 1], [1], None, "lengths are"),
        (ak.Array([[1, 1], [1]]), ak.Array([[1], [1, 1]]), None, "Event 1 has 1 .* match="),
        (ak.Array([[1, 1], [1]]), [1, 1], None, "truth values are per event"),
        ([1, 1], [1, 1], ak.Array([[1, 1], [1]]), "measured values are per event"),
        (ak.Array([[{"pt": 1.0}]]), ak.Array([[1.0]]), None, "records.*'pt'"),
        (["1"], [1], None, "numbers"),
        (np.array([1j]), [1], None, "numbers"),
        ({"pt": [1]}, [1], None, "numbers"),
        (([1], [1]), [1], None, "1 axes but got 2"),
        ([1, 1], [1, 1], [1, NAN], "weight"),
        ([1, None], [1, 1], [1, None], "weight"),
        ([1, 1], [1, 1], np.inf, "weight"),
    ],
)
def test_invalid_entries_raise_and_leave_response_unchanged(measured, truth, weight, message):
    response = create_empty_response().fill([0.5], [0.5])
    with pytest.raises(hu.InputError, match=message):
        response.fill(measured, truth, weight)
    assert response.simulation.sumw.sum() == 1


MEASURED_OBJECTS = ak.Array([[0.5, 1.5, 1.5], [], [None, 0.5, 1.5], [0.5], None])
MATCH_INDICES = ak.Array([[1, -1, 7], [], [0, 0, 0], [0], [0]])
TRUTH_OBJECTS = ak.Array([[0.5, 1.5], [1.5], [0.5], None, [0.5]])


def test_match_yields_pairs_fakes_and_misses():
    weights = [1, 10, 100, 1000, 10000]
    sumw = fill_sumw(MEASURED_OBJECTS, TRUTH_OBJECTS, weights, match=MATCH_INDICES)
    assert sumw == [[100, 1, 1000], [0, 0, 102], [10001, 10, 0]]


def test_match_accepts_zero_events():
    assert not np.any(fill_sumw(MEASURED_OBJECTS[:0], TRUTH_OBJECTS[:0], match=MATCH_INDICES[:0]))


def test_match_rejects_per_object_weights():
    with pytest.raises(hu.InputError, match="one number for each event"):
        fill_sumw(MEASURED_OBJECTS, TRUTH_OBJECTS, MEASURED_OBJECTS, match=MATCH_INDICES)


def test_match_rejects_different_event_counts():
    with pytest.raises(hu.InputError, match="lengths are"):
        fill_sumw(MEASURED_OBJECTS, TRUTH_OBJECTS[1:], match=MATCH_INDICES)


@pytest.mark.parametrize("flow", [False, True])
@pytest.mark.parametrize("dtype", [int, np.uint8, np.float32, float])
def test_integer_axis_bins_integers_exactly(dtype, flow):
    axis, values = hist.axis.Integer(0, 100), np.arange(100).astype(dtype)
    response = hu.Response.empty(axis, axis, flow=flow).fill(values, values)
    assert_array_equal(response.truth.values(), 1)


@pytest.mark.parametrize("flow", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, float])
@pytest.mark.parametrize(
    "axis",
    [
        hist.axis.Regular(100, 0, 100),
        hist.axis.Regular(7, 0.1, 0.8),
        hist.axis.Variable([0.1, 0.3, 0.7]),
    ],
)
def test_values_on_edges_are_binned_as_by_hist(axis, dtype, flow):
    values = axis.edges.astype(dtype)
    response = hu.Response.empty(axis, axis, flow=flow).fill(values, values)
    assert_array_equal(response.measured.values(flow), hist.Hist(axis).fill(values).values(flow))


def test_misses_are_not_counted_as_overflow_in_array_of_several_blocks():
    axis, rng = hist.axis.Regular(3, 0.1, 0.7), np.random.default_rng(0)
    truth = rng.choice([0.2, 0.7, np.nextafter(0.7, 0), 5], 600_001)
    weights = 10 ** rng.uniform(-9, 9, truth.size)
    original_weights = weights.copy()

    response = hu.Response.empty(axis, axis, flow=True).fill(truth * NAN, truth, weights)

    expected_misses = hist.Hist(axis).fill(truth, weight=weights).values(flow=True)
    assert_allclose(response.simulation.misses, expected_misses, rtol=1e-12)
    assert not response.simulation.counts.any()
    assert not response.simulation.fakes.any()
    assert_array_equal(weights, original_weights)


@pytest.mark.parametrize("slice_count", [2, 30])  # with 30, there are far more cells than bins
def test_fill_counts_irregular_bins_with_infinite_edges(slice_count):
    inner_edges = [
        [0, (index + 1) / (slice_count + 1), 1] + ([] if index % 2 else [np.inf])
        for index in range(slice_count)
    ]
    binning = hu.Binning.sliced(np.arange(slice_count + 1), inner_edges)
    rng = np.random.default_rng(slice_count)
    # The first dimension is (measured, truth).
    x, y = rng.uniform(-1, slice_count + 1, (2, 2000)), rng.uniform(-0.2, 1.5, (2, 2000))
    y[rng.random(y.shape) < 0.2] = NAN

    simulation = hu.Response.empty(binning, binning).fill((x[0], y[0]), (x[1], y[1])).simulation

    (x_low, x_high), (y_low, y_high) = binning.bounds(0), binning.bounds(1)
    is_in_bin = (x_low <= x[..., None]) & (x[..., None] < x_high)
    is_in_bin &= (y_low <= y[..., None]) & (y[..., None] < y_high)
    assert_array_equal(simulation.counts, is_in_bin[0].T @ is_in_bin[1].astype(int))
    assert_array_equal([simulation.measured, simulation.truth], is_in_bin.sum(axis=1))


def test_float32_weights_are_squared_in_double_precision():
    weights = np.float32([1e-30])
    response = create_empty_response().fill([0.5], [0.5], weights)
    assert_allclose(response.simulation.count_variances[0, 0], 1e-60, rtol=1e-6)
    assert_allclose(hu.Spectrum(EDGES).fill([0.5], weights).cov[0, 0], 1e-60, rtol=1e-6)


def test_sum_of_pickled_chunks_equals_single_fill_with_variations():
    def fill_with_variations(measured, truth, weights):
        response = create_empty_response().fill(measured, truth, weights)
        response.fill(measured * 1.1, truth, weights, variation="scaleUp")
        return response.fill(measured * 0.9, truth, weights, variation="scaleDown")

    columns = 2 * np.random.default_rng(0).random((3, 300))
    chunk_responses = [
        pickle.loads(pickle.dumps(fill_with_variations(*chunk)))
        for chunk in np.split(columns, 3, axis=1)
    ]

    total = sum(chunk_responses, create_empty_response())

    assert total == fill_with_variations(*columns) == sum(chunk_responses) != chunk_responses[0]
    result = hu.Unfolder(total, "invert").unfold([50, 60])
    assert list(result.uncertainties)[-1] == "scale"
    with pytest.raises(hu.InputError, match="scaleDown"):
        total + create_empty_response().fill([1], [1])


@pytest.mark.parametrize(
    "derive_response",
    [
        copy.copy,
        copy.deepcopy,
        lambda response: sum([response]),
        lambda response: response * 1,
        lambda response: response.rebin(),
    ],
)
def test_derived_response_is_filled_independently(derive_response):
    original = create_empty_response().fill([0.5], [0.5])
    derived = derive_response(original)
    original.fill([0.5], [0.5], 10)
    derived.fill([0.5], [0.5], 100)
    assert (original.simulation.sumw.sum(), derived.simulation.sumw.sum()) == (11, 101)


def test_oversized_binning_is_rejected_at_construction():
    axes = [hist.axis.Regular(3000, 0, 1)] * 4
    with pytest.raises(hu.InputError, match="limit"):
        hu.Response.empty(axes, axes)
    with pytest.raises(hu.InputError, match="limit"):
        hu.Spectrum(axes)
