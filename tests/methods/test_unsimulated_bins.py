"""Truth bins without simulated entries: honest errors where data could fill them, else none."""

import pickle

import numpy as np
import pytest

import hepunfold as hu
from tests.cases.toy_problems import build_matrix, build_unfolder, draw_response, stack_bins

RESPONSE = hu.Response([[80, 5, 0], [10, 20, 0], [0, 2, 0]], truth=[100, 30, 0])
METHODS = ["fbu", "profile", "ibu", "invert", "bin_by_bin", "svd", "tikhonov", "ids", "gp"]


@pytest.mark.parametrize("method", [*METHODS, "wiener_svd"])
def test_truth_bin_without_simulation(method):
    result = build_unfolder(RESPONSE, method).unfold([85, 30, 9])
    assert result.values[2] == 0 and 7 < result.errors[2] < 40
    assert result.errors[0] < 0.3 * result.values[0]
    assert result.diagnostics["unsimulated"] == [2]
    assert result.interval()[1][2] == pytest.approx(result.errors[2], rel=0.15)
    np.testing.assert_allclose(sum(result.uncertainties.values()), result.cov, atol=1e-9)


@pytest.mark.parametrize("method", ["fbu", "profile", "ibu"])
def test_error_survives_batches_files_and_transforms(method, tmp_path):
    unfolder = build_unfolder(RESPONSE, method)
    result = unfolder.unfold([85, 30, 9])
    batch = unfolder.unfold_many([[85, 30, 9], [85, 30, 0]])
    assert batch.errors[0, 2] == pytest.approx(result.errors[2], rel=0.05)
    assert 0 < batch.errors[1, 2] < batch.errors[0, 2] / 2
    hu.save(result, tmp_path / "result.root")
    for restored in (hu.load(tmp_path / "result.root"), pickle.loads(pickle.dumps(result))):
        np.testing.assert_allclose(restored.interval(), result.interval())
    expected = result.errors[2] / result.values.sum()
    assert result.interval()[0][2] == 0 or method not in ("fbu", "profile")
    assert result.normalized().errors[2] == pytest.approx(expected, rel=0.3)


def test_roounfold_bins_keep_zero_errors():
    assert hu.Unfolder(RESPONSE, "ibu", roounfold_bins=True).unfold([85, 30, 9]).errors[2] == 0


@pytest.mark.parametrize("measured_count", [12, 24])
def test_errors_cover_the_tail_beyond_a_small_simulation(rng, measured_count):
    truth, matrix = 20_000 * np.exp(-np.arange(12) / 1.4), build_matrix(12, measured_count, 0.4)
    responses = [draw_response(rng, matrix, truth / 100) for _ in range(40)]
    values, errors = stack_bins(
        hu.Unfolder(response, "ibu", max_unexpected=1).unfold(rng.poisson(matrix @ truth))
        for response in responses
    )
    is_empty = np.array([response.truth.values() == 0 for response in responses])
    ratios = (np.abs(values - truth) / errors)[is_empty]
    assert ratios.size > 80 and np.mean(ratios <= 1) > 0.68 and np.median(ratios) > 0.3


@pytest.mark.parametrize("method", ["fbu", "profile", "ibu", "invert"])
@pytest.mark.parametrize("resolution", [0.25, 0.5])
def test_errors_cover_a_bin_beyond_a_generator_cut_and_its_neighbor(method, resolution):
    truth, matrix = 20_000 * np.exp(-np.arange(6) / 2), build_matrix(6, 6, resolution)
    simulated = np.round(10 * truth) * (np.arange(6) < 5)
    response = hu.Response(np.round(matrix * simulated), truth=simulated)
    result = build_unfolder(response, method).unfold(matrix @ truth)
    assert np.all(np.abs(result.values - truth)[4:] < 1.2 * result.errors[4:])
    assert result.errors[5] < 2.5 * truth[5] and result.diagnostics["unsimulated"] == [5]


def build_triangular_problem(rng):
    """Return a response and a function for data on two axes, where y > x is forbidden."""
    edges = [np.linspace(0, 1, 5)] * 2

    def draw_events(count):
        truth = np.sort(rng.uniform(0, 1, (2, count)), axis=0)[::-1]
        return rng.normal(truth, 0.06), truth

    measured, truth = draw_events(50_000)
    response = hu.Response.empty(edges, edges).fill(tuple(measured), tuple(truth))
    return response, np.histogram2d(*draw_events(10_000)[0], edges)[0]


@pytest.mark.parametrize("method", ["fbu", "profile", "ibu"])
def test_forbidden_corner_stays_empty(rng, method):
    """Entries migrate into the corner, as simulated, so it adds no variance and no freedom."""
    response, data = build_triangular_problem(rng)
    result = build_unfolder(response, method).unfold(data)
    is_forbidden = response.truth.values() == 0
    assert is_forbidden.sum() == 6 and data[is_forbidden].sum() > 100
    assert not result.errors[is_forbidden].any() and "unsimulated" not in result.uncertainties
    assert result.normalized().values.sum() == pytest.approx(1, abs=1e-3)
    assert result.chi2(response.truth.values() / 5).ndf == 10


def test_excess_in_the_corner_is_covered(rng):
    response, data = build_triangular_problem(rng)
    data[0, 3] += 50
    result = hu.Unfolder(response, "ibu").unfold(data)
    assert result.diagnostics["unsimulated"] == [3] and 50 < result.errors[0, 3] < 250


def test_measured_axis_of_another_quantity():
    """Without common coordinates, the data that no simulated signal reaches bound the bin."""
    response = hu.Response.empty([100, 200, 300, 400], [0, 1, 2, 3])
    response.fill(np.repeat([150, 250], 500), np.repeat([0.5, 1.5], 500))
    result = hu.Unfolder(response, "invert").unfold([1000, 1000, 10])
    assert 10 < result.errors[2] < 30
