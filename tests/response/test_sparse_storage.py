import copy
import pickle
import tracemalloc

import hist
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import hepunfold as hu
from hepunfold.linalg import to_dense
from hepunfold.matrices import is_sparse
from tests.cases.large import BandedProblem
from tests.cases.storage import compute_with_both_storages, force_sparse_storage

MEASURED_AXIS, TRUTH_AXIS = hist.axis.Regular(24, 0, 12), hist.axis.Regular(12, 0, 12)
LARGE = BandedProblem(600, 200, 3)


def draw_events(rng, count=400):
    """Return weighted entries with misses, fakes, negative weights and entries out of range."""
    truth = rng.uniform(-1, 13, count)
    measured = truth + rng.normal(0, 0.5, count)
    truth[rng.random(count) < 0.1], measured[rng.random(count) < 0.1] = np.nan, np.nan
    return measured, truth, rng.normal(1, 0.5, count)


def fill_response(rng, flow=False):
    response = hu.Response.empty(MEASURED_AXIS, TRUTH_AXIS, flow=flow)
    for _ in range(3):
        measured, truth, weights = draw_events(rng)
        response.fill(measured, truth, weights)
        response.fill(measured + 0.2, truth, weights, variation="shift")
    return response


def read_histograms(rng, **options):
    measured, truth, weights = draw_events(rng, 1000)
    fine_axis = hist.axis.Regular(24, 0, 12, name="gen")
    is_matched = np.isfinite(measured + truth)
    migration = hist.Hist(MEASURED_AXIS, fine_axis, storage=hist.storage.Weight())
    migration.fill(measured[is_matched], truth[is_matched], weight=weights[is_matched])
    total = hist.Hist(fine_axis, storage=hist.storage.Weight()).fill(truth, weight=weights)
    return hu.Response(migration, truth=total, **options)


def save_and_load(response, directory):
    hu.save(response, directory / "response.root")
    return hu.load(directory / "response.root")


OPERATIONS = {
    "fill": lambda rng, _: fill_response(rng),
    "fill with flow": lambda rng, _: fill_response(rng, flow=True),
    "read": lambda rng, _: read_histograms(rng),
    "read into coarser bins": lambda rng, _: read_histograms(rng, truth_binning=TRUTH_AXIS),
    "add": lambda rng, _: fill_response(rng) + 0.3 * fill_response(rng),
    "rebin": lambda rng, _: fill_response(rng).rebin(measured=[1, 2, 4, 9], truth=3),
    "rebin histograms": lambda rng, _: read_histograms(rng).rebin(truth=[2, 4, 6, 12]),
    "pickle": lambda rng, _: pickle.loads(pickle.dumps(fill_response(rng))),
    "save": lambda rng, directory: save_and_load(fill_response(rng), directory),
    "probabilities": lambda rng, _: hu.Response.from_matrix(
        np.triu(rng.random((12, 12))) / 12, truth=rng.integers(0, 4, 12)
    ),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("operation", OPERATIONS)
def test_sparse_response_equals_dense_response(tmp_path, operation, seed):
    dense, stored = compute_with_both_storages(  # a copy converts the buffered entries
        lambda: copy.copy(OPERATIONS[operation](np.random.default_rng(seed), tmp_path))
    )
    assert is_sparse(stored.simulation.counts)
    assert not is_sparse(dense.simulation.counts)
    assert stored == dense
    for name in "matrix", "efficiency", "acceptance", "purity", "stability":
        assert isinstance(getattr(stored, name), np.ndarray)
        assert_allclose(getattr(stored, name), getattr(dense, name), atol=1e-12)
    for name in "truth", "measured":
        assert_allclose(getattr(stored, name).variances(), getattr(dense, name).variances())
    assert_allclose(stored.sparse_matrix.toarray(), dense.matrix, atol=1e-12)
    assert_allclose((stored + dense).matrix, dense.matrix, atol=1e-12)
    if sub_bins := dense.simulation.sub_bins:
        assert_allclose(to_dense(stored.simulation.sub_bins.sumw), sub_bins.sumw, atol=1e-12)


def test_sparse_toys_have_the_variances_of_the_cells():
    with force_sparse_storage():
        simulation = fill_response(np.random.default_rng(0)).simulation
    rng = np.random.default_rng(1)
    toys = np.array([simulation.draw_toy(rng).measured for _ in range(300)])
    pulls = (toys - simulation.measured) / np.sqrt(simulation.measured_variances)
    assert pulls.mean() == pytest.approx(0, abs=0.05)
    assert pulls.std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("problem", [BandedProblem(12, 6), LARGE], ids=["small", "large"])
@pytest.mark.parametrize(
    "convert",
    [sparse.csr_array, sparse.csc_array, sparse.coo_matrix, sparse.lil_array, sparse.dok_matrix],
)
def test_scipy_input_equals_dense_input(problem, convert):
    counts, truth = problem.counts.astype(np.int32), problem.truth_counts
    assert hu.Response(convert(counts), truth=truth) == hu.Response(counts.toarray(), truth=truth)
    response = hu.Response.from_matrix(convert(problem.matrix))
    assert_allclose(response.matrix, problem.matrix.toarray())


def test_duplicate_cells_of_scipy_input_are_added_in_a_copy():
    matrix = sparse.coo_array(([7.0, -2.0, 3.0], ([0, 0, 1], [0, 0, 1])))
    assert_array_equal(hu.Response(matrix).simulation.count_variances, [[5, 0], [0, 3]])
    assert matrix.nnz == 3


def test_response_does_not_share_memory_with_scipy_arrays():
    counts = LARGE.counts.copy()
    response = hu.Response(counts)
    counts.data[:], counts.indices[:], response.sparse_matrix.data[:] = 0, 0, 0
    assert response == hu.Response(LARGE.counts)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (sparse.csr_array(([np.nan], ([400], [7])), (600, 200)), "nan in bin 400 x 7"),
        (sparse.csr_array((600, 200)), "no entries"),
        (sparse.eye_array(3, dtype=complex), "real numbers"),
        (sparse.coo_array(np.ones(3)), "one axis"),
        (LARGE.matrix, "already normalized"),
    ],
)
def test_invalid_scipy_input_raises_input_error(matrix, message):
    with pytest.raises(hu.InputError, match=message):
        hu.Response(matrix)


def test_mostly_empty_dense_inputs_become_sparse(tmp_path):
    expected, counts = hu.Response(LARGE.counts).simulation, LARGE.counts.toarray()
    histogram = hist.Hist(*LARGE.axes, storage=hist.storage.Weight())
    histogram.view().value = histogram.view().variance = counts
    with uproot.recreate(tmp_path / "inputs.root") as file:
        file["migration"] = histogram
    sparse.save_npz(tmp_path / "counts.npz", LARGE.counts)
    for source in counts, histogram, f"{tmp_path}/inputs.root:migration", tmp_path / "counts.npz":
        simulation = hu.Response(source).simulation
        assert is_sparse(simulation.counts)
        assert simulation.is_close(expected)
    assert not is_sparse(hu.Response(counts + 1).simulation.counts)


def measure_memory(function):
    """Return the result of `function`, the bytes that it retains, and its peak."""
    tracemalloc.start()
    try:
        return function(), *tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_variation_with_the_nominal_pattern_costs_one_number_for_each_cell(tmp_path):
    problem = BandedProblem(2000, 200, 20)
    response, cell_count = problem.build_response(), problem.counts.nnz
    problem.build_variation(0)  # caches the derivatives
    unfolder, retained_bytes, _ = measure_memory(
        lambda: hu.Unfolder(response, "ibu", systematics=problem.generate_systematics())
    )
    assert retained_bytes < 1.5 * 8 * cell_count * problem.systematic_count

    hu.save(unfolder, tmp_path / "unfolder.root")
    loaded = hu.load(tmp_path / "unfolder.root").problem
    for before, after in zip(unfolder.problem.systematics, loaded.systematics, strict=True):
        varied = after.variations[0].simulations[0]
        assert varied.is_close(before.variations[0].simulations[0])
        assert np.shares_memory(varied.counts.data, varied.count_variances.data)
        assert varied.counts.indices is loaded.simulations[0].counts.indices


def test_filling_detects_coordinates_that_changed_in_place(rng):
    """Variations of the weight reuse the cells of the previous fill."""
    axes = MEASURED_AXIS, TRUTH_AXIS
    truth, weights = rng.uniform(0, 12, 3000), rng.uniform(0.5, 1.5, (3, 3000))
    measured = np.where(rng.random(3000) < 0.8, rng.normal(truth, 0.3), np.nan)
    with force_sparse_storage():
        response, expected = hu.Response.empty(*axes), {}
        for name, shift, weight in zip("abc", (0, 0, 0.4), weights, strict=True):
            measured += shift
            response.fill(measured, truth, weight, variation=name)
            expected[name] = hist.Hist(*axes, storage="weight").fill(measured, truth, weight=weight)
        for name, counts in response.variations.items():
            assert_allclose(to_dense(counts.counts), expected[name].values())
            assert_allclose(to_dense(counts.count_variances), expected[name].variances())


def test_filling_ten_thousand_bins_needs_no_dense_array():
    axis, rng = hist.axis.Regular(10_000, 0, 10_000), np.random.default_rng(0)
    truth = rng.uniform(0, 10_000, 30_000)
    measured = truth + rng.normal(0, 0.5, truth.size)

    def fill_and_add():
        response = hu.Response.empty(axis, axis).fill(measured, truth)
        return response.fill(measured, truth, 1.1, variation="weight") + response

    response, _, peak_bytes = measure_memory(fill_and_add)
    assert peak_bytes < 20e6
    assert_array_equal(response.truth.values(), 2 * np.histogram(truth, axis.edges)[0])
    assert_allclose(response.variations["weight"].truth, 1.1 * response.truth.values())
    # 2 Phi(2) - 1 + phi(2) - phi(0), for a resolution of half a bin
    stability = np.average(response.stability, weights=response.truth.values())
    assert stability == pytest.approx(0.6095, abs=0.01)


def test_axis_of_variations_is_read_without_copying_the_histogram():
    case = BandedProblem(600, 200, 12)
    matrices = dict(map(case.build_variation, range(12)), nominal=case.counts)
    labels = hist.axis.StrCategory([*matrices, "unfilled"], name="systematic")
    histogram = hist.Hist(*case.axes, labels)
    for index, matrix in enumerate(matrices.values()):
        histogram.view()[..., index] = matrix.toarray()
    response, _, peak_bytes = measure_memory(
        lambda: hu.Response(histogram, variations="systematic")
    )
    assert peak_bytes < histogram.view().nbytes / 4
    assert response.variations.keys() == matrices.keys() - {"nominal"}
    for name, varied in response.variations.items():
        assert_array_equal(varied.counts.toarray(), matrices[name].toarray())
