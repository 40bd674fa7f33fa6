import pickle

import hist
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hepunfold as hu
from tests.cases.sample import generate_sample

INF = np.inf
OUTER_AXIS = hist.axis.Variable([0, 0.25, 1], name="pt")
GRID = hu.Binning.of([hist.axis.Regular(4, 0, 1, name="pt"), hist.axis.Regular(3, 0, 1, name="m")])
GRID_WITH_FLOW = hu.Binning.of(GRID, flow=True)
IRREGULAR_BINNINGS = {
    "sliced": hu.Binning.sliced(OUTER_AXIS, [[0, 1 / 3, 2 / 3], [0, 2 / 3, INF]], name="m"),
    "masked": GRID.masked({"pt": (0.5, 1), "m": (0, 0.33333333)}, {"pt": (0, 0.25), 1: (2 / 3, 9)}),
    "merged": GRID.merged({"pt": (0.5, 1), "m": (1 / 3, 1)}, {"pt": (0, 0.25)}),
    "flow": GRID_WITH_FLOW.masked({"m": (-INF, 0)}).merged({"pt": (0.75, INF)}),
}


@pytest.fixture(params=IRREGULAR_BINNINGS)
def irregular_binning(request):
    return IRREGULAR_BINNINGS[request.param]


@pytest.fixture(scope="module")
def sample():
    return generate_sample((2, 2), bin_counts=(4, 4))


def get_bin_boxes(binning):
    """Return the edges as [bin, axis, lower or upper]."""
    return np.array([binning.bounds(axis) for axis in range(len(binning.axes))]).transpose(2, 0, 1)


def count_points_in_bins(binning, points):
    lower_edges, upper_edges = get_bin_boxes(binning).transpose(2, 0, 1)[..., None]
    return ((lower_edges <= points) & (points < upper_edges)).all(axis=1).sum(axis=1)


def test_sliced_binning_has_expected_bounds_volumes_and_labels():
    binning = IRREGULAR_BINNINGS["sliced"]
    assert (binning.shape, binning.is_grid) == ((4,), False)
    assert_allclose(binning.bounds("m"), [[0, 1 / 3, 0, 2 / 3], [1 / 3, 2 / 3, 2 / 3, INF]])
    assert_allclose(binning.volumes, [1 / 12, 1 / 12, 1 / 2, 3 / 4])
    bins_by_label = {bin_slice.label: bin_slice.bins.tolist() for bin_slice in binning.slices()}
    assert bins_by_label == {"0 ≤ pt < 0.25": [0, 1], "0.25 ≤ pt < 1": [2, 3]}
    assert binning.describe(3) == "[0.25, 1) x [0.666667, inf)"


def test_irregular_binnings_have_expected_sizes():
    sizes = {name: binning.size for name, binning in IRREGULAR_BINNINGS.items()}
    assert sizes == {"sliced": 4, "masked": 9, "merged": 7, "flow": 17}


def test_merged_bin_is_ordered_by_its_first_cell():
    assert_allclose(get_bin_boxes(IRREGULAR_BINNINGS["merged"])[0], [[0, 0.25], [0, 1]])


@pytest.mark.parametrize("axis", [0, "m"])
@pytest.mark.parametrize("binning", [*IRREGULAR_BINNINGS.values(), GRID, GRID_WITH_FLOW])
def test_slices_partition_the_bins(binning, axis):
    slices = binning.slices(axis)
    all_bins = np.concatenate([bin_slice.bins for bin_slice in slices])
    assert sorted(all_bins) == list(range(binning.size))
    assert len({bin_slice.label for bin_slice in slices}) == len(slices)
    for bin_slice in slices:
        expected_bounds = np.array(binning.bounds(axis))[:, bin_slice.bins]
        assert_array_equal(bin_slice.binning.bounds(), expected_bounds)


def test_fill_counts_entries_within_bin_bounds(irregular_binning, sample):
    response = sample.fill_response(binnings=[irregular_binning] * 2)
    simulation = response.simulation
    truth, measured = sample.truth[:, sample.has_truth], sample.measured[:, sample.is_measured]
    assert_array_equal(simulation.truth, count_points_in_bins(irregular_binning, truth))
    assert_array_equal(simulation.measured, count_points_in_bins(irregular_binning, measured))
    assert_allclose(response.purity, np.diag(simulation.counts) / simulation.measured)


def test_response_from_histograms_arrays_or_rebin_equals_filled_one(irregular_binning, sample):
    expected = sample.fill_response(binnings=[irregular_binning] * 2)
    histograms, simulation = sample.fill_histograms(), expected.simulation
    binnings = {"measured_binning": irregular_binning, "truth_binning": irregular_binning}

    from_histograms = hu.Response(
        histograms["migration"], truth=histograms["truth"], fakes=histograms["fakes"], **binnings
    )
    from_arrays = hu.Response(
        simulation.counts, truth=simulation.truth, fakes=simulation.fakes, **binnings
    )
    rebinned = sample.fill_response(flow=True).rebin(irregular_binning, irregular_binning)

    assert from_histograms == expected
    assert from_arrays == expected
    assert rebinned == expected


def test_unfold_accepts_data_on_grid_bin_numbers_or_flat(irregular_binning, sample):
    response = sample.fill_response(binnings=[irregular_binning] * 2)
    unfolder = hu.Unfolder(response, "invert")
    on_grid = sample.fill_histograms()["measured"]
    for data in (on_grid, response.measured, response.simulation.measured):
        assert_allclose(unfolder.unfold(data).values, response.simulation.truth)


def test_irregular_binning_round_trips_through_file(irregular_binning, sample, tmp_path):
    response = sample.fill_response(binnings=[irregular_binning] * 2)
    hu.save(response, tmp_path / "response.root")
    assert hu.load(tmp_path / "response.root") == response


@pytest.mark.parametrize(
    "copy_binning",
    [
        lambda binning: binning,
        lambda binning: pickle.loads(pickle.dumps(binning)),
        lambda binning: hu.Binning.from_record(pickle.loads(pickle.dumps(binning.to_record()))),
    ],
    ids=["original", "unpickled", "from_record"],
)
def test_binning_arrays_are_read_only(copy_binning):
    binning = copy_binning(IRREGULAR_BINNINGS["sliced"])
    assert binning.matches(IRREGULAR_BINNINGS["sliced"])
    for array in (binning.cells, binning.lookup, binning.axes[0].edges, *binning.bounds()):
        assert not array.flags.writeable


def test_to_hist_keeps_axes_of_masked_binning():
    histogram = IRREGULAR_BINNINGS["masked"].to_hist(np.arange(1, 10), np.ones(9))
    assert histogram.axes.name == ("pt", "m")
    assert histogram.values().tolist() == [[1, 2, 0], [3, 4, 5], [0, 6, 7], [0, 8, 9]]


def test_to_hist_uses_bin_indices_for_merged_binning():
    assert IRREGULAR_BINNINGS["merged"].to_hist(np.ones(7), np.ones(7)).axes.name == ("bin",)


def test_to_hist_keeps_edges_of_merged_one_dimensional_binning():
    binning = hu.Binning.of([0, 1, 2, 3], flow=True).merged({0: (-INF, 1)}, {0: (2, INF)})
    assert binning.to_hist(np.ones(3), np.ones(3)).axes[0].edges.tolist() == [-INF, 1, 2, INF]


def test_subrange_of_axis_is_not_read_as_bin_numbers():
    binning = hu.Binning.of([0, 1, 2, 3]).masked({0: (0, 1)})
    response = hu.Response.empty(binning, binning).fill([1, 2], [1, 2])
    with pytest.raises(hu.InputError, match="measured side"):
        response.like((np.eye(2), np.arange(3.0), np.arange(3.0)))


@pytest.mark.parametrize(
    ("region", "message"),
    [
        ({"pt": (0, 0.3)}, "nearest edge is 0.25"),
        ({"p": (0, 1)}, "Did you mean 'pt'"),
        ({"pt": (2, 3)}, "No bin"),
        ({"pt": 1}, r"\(low, high\)"),
        ({"pt": (0, 1)}, "mask all"),
        (np.zeros((3, 4), bool), "boolean array"),
    ],
)
def test_masked_rejects_invalid_region(region, message):
    with pytest.raises(hu.InputError, match=message):
        GRID.masked(region)


@pytest.mark.parametrize(
    ("binning", "regions", "message"),
    [
        (GRID, [np.eye(4, 3, dtype=bool)], "box"),
        (GRID, [{"pt": (0, 0.5)}, {"m": (0, 1 / 3)}], "overlap"),
        (IRREGULAR_BINNINGS["masked"], [{"pt": (0, 0.5)}], "box"),
    ],
)
def test_merged_rejects_invalid_regions(binning, regions, message):
    with pytest.raises(hu.InputError, match=message):
        binning.merged(*regions)


@pytest.mark.parametrize(("name", "message"), [("masked", "masked cells"), ("merged", "old edge")])
def test_merged_into_rejects_finer_binning(name, message):
    with pytest.raises(hu.InputError, match=message):
        IRREGULAR_BINNINGS[name].merged_into(GRID)


def test_sliced_rejects_wrong_number_of_inner_axes():
    with pytest.raises(hu.InputError, match="2 slices"):
        hu.Binning.sliced(OUTER_AXIS, [[0, 1]])
