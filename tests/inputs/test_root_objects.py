"""Objects that ROOT wrote are read with the meaning that they have in ROOT."""

import json
from pathlib import Path

import hist
import numpy as np
import pytest
import uhi.io
import uhi.io.json
import uproot
from numpy.testing import assert_allclose, assert_array_equal
from uproot.writing.identify import to_TAxis, to_TH1x

import hepunfold as hu
from hepunfold.inputs import read_histogram
from tests.inputs.helpers import make_identity_response, unfold_exactly

VARIANTS_PATH = Path(__file__).parents[1] / "data" / "root_variants.root"
MATRIX = [[4, 1, 0], [1, 5, 0.25], [0, 0.25, 6]]


def test_th1_buffer_entries_are_counted(root_objects):
    result = unfold_exactly(make_identity_response(2), f"{root_objects}:unflushed")
    assert_allclose([result.values, result.errors**2], [[60, 90]] * 2)


@pytest.mark.parametrize("axis_count", [2, 3])
def test_weighted_buffer_entries_are_counted(axis_count):
    histogram = read_histogram(f"{VARIANTS_PATH}:buffered_{axis_count}d", "data")
    counts = np.zeros((4,) * axis_count)
    counts[(1, 2, 2)[:axis_count]], counts[(3, 0, 1)[:axis_count]] = 2, 1
    assert_array_equal([histogram.sumw, histogram.sumw2], [3 * counts, 9 * counts])


def test_buffer_without_axis_limits_is_refused():
    with pytest.raises(hu.InputError, match="BufferEmpty"):
        read_histogram(f"{VARIANTS_PATH}:buffered_without_limits", "data")


def test_covariance_is_read_from_every_matrix_class(root_objects):
    paths = [f"{root_objects}:cov_TMatrix{suffix}" for suffix in ("D", "DSparse", "FSym")]
    paths += [f"{VARIANTS_PATH}:TMatrix{suffix}" for suffix in ("F", "FSparse", "DSym")]
    for path in paths:
        result = unfold_exactly(make_identity_response(3), [4, 5, 6], cov=path)
        assert_allclose(result.cov, MATRIX, atol=1e-9)


def test_saturated_th2s_is_refused(root_objects):
    with pytest.raises(hu.InputError, match=r"saturated.*32,767"):
        hu.Response(f"{root_objects}:short_migration")


@pytest.mark.parametrize(
    ("dtype", "limit"), [("i1", 127), ("i2", 2**15 - 1), ("i4", 2**31 - 1), ("f4", 2**24)]
)
def test_cell_at_limit_is_refused_only_if_entries_are_missing(tmp_path, dtype, limit):
    path, cells = tmp_path / "data.root", np.array([0, limit, 5, 0], f">{dtype}")
    with uproot.recreate(path) as file:
        for key, entry_count in {"complete": limit + 5.0, "saturated": limit + 6.0}.items():
            axis = to_TAxis("xaxis", "", 2, 0.0, 2.0)
            file[key] = to_TH1x(None, "", cells, entry_count, 0.0, 0.0, 0.0, 0.0, None, axis)
    assert_array_equal(read_histogram(f"{path}:complete", "data").sumw, cells)
    with pytest.raises(hu.InputError, match="saturated"):
        read_histogram(f"{path}:saturated", "data")


def test_fine_thnsparse_is_merged_into_coarse_bins(root_objects):
    edges = [np.linspace(0, 10, 6)] * 2
    response = hu.Response(f"{root_objects}:fine", measured_binning=edges, truth_binning=edges)
    assert_allclose(response.truth.values(), np.arange(1, 26).reshape(5, 5))
    assert_allclose(response.matrix, np.eye(25))


def test_fine_thnsparse_keeps_entries_outside_the_bins(root_objects):
    measured, truth = [[2, 4, 6], [0, 10]], [np.linspace(0, 10, 6), [0, 10]]
    response = hu.Response(f"{root_objects}:fine", measured_binning=measured, truth_binning=truth)
    assert_allclose(response.efficiency.ravel(), [0, 1, 1, 0, 0])
    assert_allclose(response.truth.values().ravel(), [15, 40, 65, 90, 115])


def test_fine_thnsparse_without_binning_keeps_its_filled_cells(root_objects):
    response = hu.Response(f"{root_objects}:fine")
    assert response.sparse_matrix.shape == (80_000, 80_000)
    assert response.truth.sum().value == 325


def test_unused_axes_of_thnsparse_are_summed_out(root_objects):
    path, edges = f"{root_objects}:fine", np.linspace(0, 10, 6)
    unused = {"axis1": sum, "axis3": "*"}
    response = hu.Response(path, select=unused, measured_binning=edges, truth_binning=edges)
    assert_allclose(response.simulation.counts, np.diag([15, 40, 65, 90, 115]))
    assert response.like(path) == response
    assert hu.select(path, axis0=sum, **unused)[::80j].values().tolist() == [15, 40, 65, 90, 115]


@pytest.mark.parametrize(("scale", "has_flow"), [(1, True), (0.3, True), (1, False)])
def test_tefficiency_gives_the_generated_spectrum(root_objects, scale, has_flow):
    with uproot.open(root_objects) as file:
        migration, expected = file["selected_migration"].to_hist(), file["generated"].values()
    if not has_flow:  # the passed entries are then exactly those within range
        cells = migration.view(flow=True)
        cells[1] += cells[0]
        cells[-2] += cells[-1]
        cells[[0, -1]] = 0
    response = hu.Response(scale * migration, efficiency=f"{root_objects}:selection")
    assert_allclose(response.truth.values(), scale * expected)


def test_tefficiency_of_other_events_is_refused_with_flow_entries(root_objects):
    with uproot.open(root_objects) as file:
        migration = file["selected_migration"].to_hist()
    migration[2, 2] += 500
    with pytest.raises(hu.InputError, match=r"ambiguous.*flow"):
        hu.Response(migration, efficiency=f"{root_objects}:selection")


@pytest.mark.parametrize("seed", range(20))
def test_random_histogram_is_read_back_from_every_format(tmp_path, seed):
    rng = np.random.default_rng(seed)
    edges = [np.cumsum(rng.uniform(0.1, 2, rng.integers(2, 7))) for _ in range(rng.integers(1, 4))]
    points, weights = rng.uniform(-1, 7, (60, len(edges))), rng.normal(1, 1, 60)
    histogram = hist.Hist(*map(hist.axis.Variable, edges), storage=hist.storage.Weight())
    histogram.fill(*points.T, weight=weights)
    with uproot.recreate(tmp_path / "data.root") as file:
        file["directory/data"] = histogram
    document = {"dense": histogram, "sparse": uhi.io.to_sparse(histogram._to_uhi_())}
    (tmp_path / "data.json").write_text(json.dumps(document, default=uhi.io.json.default))

    cell_edges = [[-np.inf, *axis_edges, np.inf] for axis_edges in edges]
    expected = [np.histogramdd(points, cell_edges, weights=weights**power)[0] for power in (1, 2)]
    for path in ("data.root:directory/data", "data.json:dense", "data.json:sparse"):
        actual = read_histogram(f"{tmp_path}/{path}", "data")
        assert_allclose([actual.sumw, actual.sumw2], expected, atol=1e-12)
        for axis, axis_edges in zip(actual.axes, edges, strict=True):
            assert_array_equal(axis.edges, axis_edges)


def test_roounfold_response_of_densities_is_converted_to_counts():
    response = hu.Response(f"{VARIANTS_PATH.parent}/roounfold/density.root:response")
    truth = [1000, 1600, 500]
    assert_allclose(response.truth.values(), truth)
    assert_allclose(response.measured.values(), [800, 1000, 600])
    assert_allclose(response.matrix * truth, [[600, 100, 0], [200, 700, 50], [0, 100, 400]])
