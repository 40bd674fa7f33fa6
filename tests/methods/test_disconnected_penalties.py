"""The regularized methods on truth bins that the penalty does not connect."""

import hist
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.response import MigrationCounts

FLAVORS = hist.axis.StrCategory(["ee", "mumu", "emu"], name="flavor")
AXIS = hist.axis.Regular(4, 0, 4, name="pt")
# Each binning, with the connected component of each bin.
BINNINGS = {
    "categories": (hu.Binning.of(FLAVORS), np.arange(3)),
    "categories by pt": (hu.Binning.of([FLAVORS, AXIS]), np.repeat(np.arange(3), 4)),
    "masked": (hu.Binning.of(np.arange(9.0)).masked({0: (3, 4)}), np.repeat([0, 1], [3, 4])),
    "sliced": (hu.Binning.sliced([0, 1, 2], [[0, 1, 2, 6], [0, 3, 4, 6]]), np.repeat([0, 1], 3)),
}


def build_probabilities(bin_count):
    return 0.7 * np.eye(bin_count) + 0.1 * (np.eye(bin_count, k=1) + np.eye(bin_count, k=-1))


def build_response(binning, counts, misses):
    simulation = MigrationCounts.from_components(
        counts, counts, misses=misses, miss_variances=misses
    )
    return hu.Response.from_simulation(binning, binning, simulation)


def build_flat_response(binning):
    counts = 1e5 * build_probabilities(binning.size)
    return build_response(binning, counts, 1e5 - counts.sum(0))


@pytest.mark.parametrize("name", BINNINGS)
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("svd", {}),
        ("svd", {"k": 2}),
        ("wiener_svd", {}),
        ("wiener_svd", {"penalty": "derivative"}),
        ("tikhonov", {}),
        ("tikhonov", {"tau": 1, "penalty": "derivative"}),
    ],
)
def test_normalization_of_each_component_is_unbiased(name, method, options):
    binning, components = BINNINGS[name]
    response, truth = build_flat_response(binning), np.array([3000.0, 1000, 200])[components]
    result = hu.Unfolder(response, method, **options).unfold(response.fold(truth))
    assert_allclose(result.values.ravel(), truth, rtol=1e-6)


def test_svd_fits_small_component_beside_large_one():
    binning = hu.Binning.of(np.arange(42.0)).masked({0: (39, 40)})
    truth = np.append(np.full(39, 1e7), 5)
    response = build_response(binning, np.diag(truth), np.zeros(40))
    assert_allclose(hu.Unfolder(response, "svd", k=2).unfold(truth).values, truth, rtol=1e-6)


@pytest.mark.parametrize(
    ("bin_count", "unseen_index", "options"), [(3, 1, {}), (10, 7, {"k": 2})], ids=["3", "10"]
)
def test_svd_closes_with_zero_efficiency_bin(bin_count, unseen_index, options):
    migration = 10_000 * build_probabilities(bin_count)
    migration[:, unseen_index] = 0
    response = hu.Response(migration, truth=[10_000] * bin_count)
    result = hu.Unfolder(response, "svd", **options).unfold(migration.sum(axis=1) / 10)
    assert_allclose(np.delete(result.values, unseen_index), 1000, rtol=1e-6)


def test_svd_response_errors_match_finite_differences():
    binning, _ = BINNINGS["masked"]
    rng = np.random.default_rng(3)
    cells = np.vstack([build_probabilities(7), np.full(7, 0.2)]) * rng.uniform(500, 2000, 7)
    data = rng.poisson(np.linspace(900, 200, 7))

    def unfold_cells(varied):
        response = build_response(binning, varied[:-1], varied[-1])
        return hu.Unfolder(response, "svd", k=3).unfold(data, cov=np.diag(data))

    nominal, step, shifts = unfold_cells(cells), 1e-3, []
    for index in zip(*cells.nonzero(), strict=True):
        varied = cells.copy()
        varied[index] += step * np.sqrt(cells[index])
        shifts.append((unfold_cells(varied).values - nominal.values) / step)
    variances = np.square(shifts).sum(0)
    assert_allclose(np.diag(nominal.uncertainties["response"]), variances, rtol=1e-3)


def test_svd_refuses_k_of_one():
    with pytest.raises(hu.InputError, match=r"3 components.*k=1"):
        hu.Unfolder(build_flat_response(hu.Binning.of(FLAVORS)), "svd", k=1)


def test_svd_refuses_undetermined_components():
    response = build_response(hu.Binning.of(FLAVORS), np.full((3, 3), 100.0), np.zeros(3))
    with pytest.raises(hu.InputError, match="do not determine the normalization"):
        hu.Unfolder(response, "svd")


@pytest.mark.parametrize("method", ["svd", "wiener_svd", "tikhonov"])
def test_normalization_of_each_region_is_unbiased(root_objects, method):
    response = build_flat_response(hu.read_binning(f"{root_objects}:regions"))
    truth = np.repeat([3000.0, 500.0], 3)
    assert_allclose(hu.Unfolder(response, method).unfold(response.fold(truth)).values, truth)
