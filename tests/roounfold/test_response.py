"""`RooUnfoldResponse` without ROOT: construction, filling, copying and folding."""

import array
import copy
import ctypes
import pickle

import hist
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hepunfold as hu
from hepunfold import roounfold as ru
from hepunfold.roounfold.filling import BUFFER_SIZE
from tests.roounfold.generated_cases import CELLS, build_roounfold_response


def create_template(*bin_counts):
    """Return an empty histogram with bins of unit width from 0."""
    return hist.Hist(*(hist.axis.Regular(count, 0, count) for count in bin_counts))


@pytest.fixture
def filled_response():
    response = ru.RooUnfoldResponse(create_template(2), create_template(2))
    assert BUFFER_SIZE < 40_000
    for _ in range(40_000):
        response.Fill(0.5, 0.5)
    response.Fill(1.5, 0.5, 2.0)
    response.Fill(1.5, 1.5, w=3.0)
    response.Fill(7.0, 1.5)
    response.Miss(1.5, 2.0)
    response.Fake(1.5)
    return response


def test_getters_include_all_entries(filled_response):
    assert_array_equal(filled_response.Mresponse(False), [[40_000, 0], [2, 3]])
    assert_array_equal(filled_response.Vtruth(), [40_002, 6])
    assert_array_equal(filled_response.Emeasured(), np.sqrt([40_000, 14]))
    assert_array_equal(filled_response.Vpurity(), [1, 0.5])
    assert filled_response(1, 1) == 0.5
    assert filled_response.HasFakes() and filled_response.FakeEntries() == 1
    assert filled_response.HresponseNoOverflow().sum(flow=True).value == 40_005


def test_merge_adds_entries_including_flow_bins(filled_response):
    total = pickle.loads(pickle.dumps(filled_response))
    total.Merge([filled_response, filled_response.Clone()])
    assert_array_equal(total.Vtruth(), 3 * filled_response.Vtruth())
    total.UseOverflow()
    assert_array_equal(total.Vmeasured(), [0, 120_000, 18, 3])


def test_reset_removes_entries_and_keeps_bins(filled_response):
    filled_response.Reset()
    assert not filled_response.Mresponse(False).any()
    assert filled_response.GetNbinsTruth() == 2


def test_fill_takes_one_coordinate_for_each_axis():
    response = ru.RooUnfoldResponse(create_template(2, 3), create_template(2, 3))
    response.Miss(0.5, 2.5)
    response.Fill(1.5, 0.5, 1.5, 1.5, 4.0)
    assert_array_equal(response.Vtruth(), [0, 0, 0, 4, 1, 0])
    assert response.Mresponse(False)[1, 3] == 4


@pytest.mark.parametrize(
    ("method", "arguments", "keywords", "message"),
    [
        ("Fill", (1, 1, 1), {}, r"missing .* 'yt'"),
        ("Miss", (1, 1, 1, 1), {}, "4 were given"),
        ("Miss", (1, 1), {"weight": 2}, "unknown .*'weight'"),
        ("Fake", (1, 1, 1), {"w": 2}, "repeated .*'w'"),
    ],
)
def test_invalid_call_raises_type_error_and_adds_no_entry(method, arguments, keywords, message):
    response = ru.RooUnfoldResponse(create_template(2, 3), create_template(2, 3))
    response.Miss(0.5, 0.5)
    with pytest.raises(TypeError, match=message):
        getattr(response, method)(*arguments, **keywords)
    assert (response.Vtruth().sum(), response.Vmeasured().sum()) == (1, 0)


def test_methods_accept_roounfold_keywords_in_1d():
    response = ru.RooUnfoldResponse(nb=2, xlo=0, xhi=2, name="jets")
    response.Fill(xt=1.5, xr=0.5, w=2)
    response.Miss(xt=0.5)
    response.Fake(xr=1.5, w=0.25)
    assert_array_equal(response.Mresponse(False), [[0, 2], [0, 0]])
    assert_array_equal(response.Vtruth(), [1, 2])
    assert_array_equal(response.Vfakes(), [0, 0.25])
    assert (response.GetName(), response.FakeEntries()) == ("jets", 1)


def test_methods_accept_roounfold_keywords_in_2d():
    response = ru.RooUnfoldResponse(measured=create_template(2, 2), truth=create_template(2, 2))
    response.Fill(xr=1.5, yr=0.5, xt=0.5, yt=1.5, w=3)
    assert response.Mresponse(False)[1, 2] == 3


def test_unknown_constructor_keyword_raises_input_error():
    with pytest.raises(hu.InputError, match="'nbins'"):
        ru.RooUnfoldResponse(nbins=2)


def test_integer_after_title_enables_overflow():
    response = ru.RooUnfoldResponse(create_template(6), create_template(6), "name", "title", 1)
    assert response.Vtruth().size == 8


def test_missing_totals_default_to_projections():
    response = ru.RooUnfoldResponse(None, None, build_roounfold_response().Hresponse())
    assert_array_equal(response.Vmeasured(), CELLS[:-1, :-1].sum(1))
    assert_allclose(response.Vefficiency(), 1)


def test_first_out_of_range_axis_determines_matrix_flow_bin():
    response = ru.RooUnfoldResponse(create_template(2, 3, 2), create_template(1))
    points = [(-1, 9, 9), (0, 9, -1), (0, 0, -1), (9, -1, 0), (1.5, 2.5, 0.5)]
    for exponent, point in enumerate(points):
        response.Fill(*point, 0.5, 10**exponent)
    expected = np.zeros(14)
    expected[[0, 6, 13]] = 101, 10_000, 1010
    assert_array_equal(response.Hresponse().values(flow=True)[:, 1], expected)


def test_integer_axis_is_binned_as_in_hist():
    # On a regular axis from 0 to 49, rounding puts 1, 2, 4 and others in the bin below.
    template = hist.Hist(hist.axis.Integer(0, 49))
    response = ru.RooUnfoldResponse(template, template)
    for value in range(49):
        response.Fill(value, value)
    assert_array_equal(response.Mresponse(False), np.eye(49))


def test_bound_and_overridden_methods_fill_after_reset_and_setup():
    class DoubleWeightResponse(ru.RooUnfoldResponse):
        def Miss(self, x):
            super().Miss(x, 2)

    response = DoubleWeightResponse(1, 0, 1)
    bound_fill = response.Fill
    for reinitialize in (response.Reset, lambda: response.Setup(1, 0, 2)):
        bound_fill(0.5, 0.5, 1000)
        reinitialize()
        for _ in range(2):
            bound_fill(0.5, 0.5)
            response.Miss(0.5)
        assert response.Vtruth() == 6


@pytest.mark.parametrize("copy_response", [copy.copy, copy.deepcopy, ru.RooUnfoldResponse])
def test_copies_are_independent(copy_response):
    original = ru.RooUnfoldResponse(1, 0, 1)
    original.Fill(0.5, 0.5)
    clone = copy_response(original)
    original.Fill(0.5, 0.5, 10)
    clone.Fill(0.5, 0.5, 100)
    assert (original.Vtruth(), clone.Vtruth()) == (11, 101)


@pytest.mark.parametrize("axis_count", [1, 2])
def test_shared_histograms_receive_later_entries(axis_count):
    template = create_template(*[2] * axis_count)
    shared_response, buffered_response = (
        ru.RooUnfoldResponse(template, template) for _ in range(2)
    )
    getters = "Hmeasured", "Htruth", "Hfakes", "Hresponse"
    shared_histograms = {getter: getattr(shared_response, getter)() for getter in getters}
    for entry in np.random.default_rng(0).uniform(-0.5, 2.5, (30, 2 * axis_count + 1)):
        for response in (shared_response, buffered_response):
            response.Fill(*entry)
            response.Miss(*entry[axis_count:])
            response.Fake(*entry[:axis_count])
    for getter, histogram in shared_histograms.items():
        expected = getattr(buffered_response, getter)()
        assert_allclose(histogram.values(flow=True), expected.values(flow=True))
    assert_allclose(shared_response.Mresponse(), buffered_response.Mresponse())


@pytest.mark.parametrize("shape", [(), (1,)])
def test_fill_copies_value_of_reused_branch_buffer(shape):
    response, branch_buffer = ru.RooUnfoldResponse(3, 0, 3), np.zeros(shape)
    for value in (0.5, 1.5, 2.5):
        branch_buffer[...] = value
        response.Fill(branch_buffer, branch_buffer)
    assert_array_equal(response.Vtruth(), [1, 1, 1])


def test_fill_accepts_numeric_scalars_and_rejects_other_types():
    response = ru.RooUnfoldResponse(1, 0, 2)
    for value in (1, True, np.float32(1), np.int8(1), ctypes.c_double(1), array.array("f", [1])):
        response.Fill(value, value, value)
    for invalid_value in (None, "1"):
        with pytest.raises(hu.InputError, match="one number"):
            response.Fill(1, invalid_value)
    assert response.Mresponse(False) == 6


@pytest.mark.parametrize(("weight", "message"), [(np.ones(3), "arrays"), (np.nan, "NaN")])
def test_invalid_weight_raises_input_error(weight, message):
    response = ru.RooUnfoldResponse(2, 0, 2)
    with pytest.raises(hu.InputError, match=message):
        response.Fill(1, 1, weight)
        response.Vtruth()


def test_folding_function_uses_bin_means_of_python_function():
    response, edges = build_roounfold_response(), np.linspace(0, 1, 7)
    folded_function = response.MakeFoldingFunction(lambda x, scale: scale * x**2)
    expected = response.Vfolded(5 * np.diff(edges**3) / 3 / np.diff(edges))
    assert_allclose(folded_function(edges[:-1] + 0.01, 5), expected)
