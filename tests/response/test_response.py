"""The derived quantities, rebinning and arithmetic of a response."""

import copy
import pickle

import hist
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cases.sample import generate_sample
from tests.response.helpers import build_response


def test_derived_quantities_match_definitions():
    response = hu.Response([[60, 10], [20, 70]], truth=[100, 160], fakes=[30, 10])
    assert_allclose(response.matrix, [[0.6, 10 / 160], [0.2, 70 / 160]])
    assert_allclose(response.efficiency, [0.8, 0.5])
    assert_allclose(response.acceptance, [0.7, 0.9])
    assert_allclose(response.purity, [0.6, 0.7])
    assert_allclose(response.stability, [0.75, 0.875])
    assert_allclose(response.fold([200, 0]), [120, 40])
    assert_allclose(response.fold(response.truth, fakes=True), [100, 100])


def test_purity_and_stability_are_nan_unless_truth_bin_is_union_of_measured_bins():
    response = hu.Response.empty([1, 1.5, 2, 3.5, 4], [0, 1, 2, 3, 4])
    response.fill([1.2, 1.7, 1.7, 1.2, 3, 3.7], [1.1, 1.1, 0.5, None, 1.9, 3.7])
    assert_allclose(response.purity, [np.nan, 2 / 4, np.nan, np.nan])
    assert_allclose(response.stability, [np.nan, 2 / 3, np.nan, np.nan])


def test_empty_accepts_5000_bins_per_side():
    axis = hist.axis.Regular(5000, 0, 1)
    assert hu.Response.empty(axis, axis).truth_binning.size == 5000


def test_rebin_by_factor_equals_filling_coarse_bins():
    coarse, fine = (generate_sample(bin_counts=counts) for counts in [(4, 3), (8, 6)])
    assert fine.fill_response().rebin(2, 2) == coarse.fill_response()


@pytest.mark.parametrize("flow", [False, True])
def test_rebin_by_edges_equals_filling_new_bins(flow):
    sample = generate_sample((2, 2), weight_mean_std=(1, 1), bin_counts=(5, 5))
    measured_edges = [[0.2, 0.6, 1], [0, 0.5, 1]]
    truth_edges = [np.linspace(0, 1, 6), [0, 0.25, 0.75]]

    rebinned = sample.fill_response(flow).rebin((measured_edges[0], 2), {"t1": truth_edges[1]})

    assert rebinned == sample.fill_response(flow, (measured_edges, truth_edges))
    with pytest.raises(hu.InputError, match="old edge"):
        rebinned.rebin(truth={"t1": [0, 0.3]})


def test_linear_combination_equals_response_of_combined_histograms():
    first, second = (generate_sample(weight_mean_std=(1, 2), seed=seed) for seed in (1, 2))
    first_histograms, second_histograms = first.fill_histograms(), second.fill_histograms()
    combined_histograms = {
        name: 0.3 * histogram + 2 * second_histograms[name]
        for name, histogram in first_histograms.items()
    }
    second_response = build_response(second_histograms, "misses", "fakes")

    combination = np.float64(0.3) * first.fill_response() + second_response * 2

    assert combination == build_response(combined_histograms, "misses", "fakes")
    assert pickle.loads(pickle.dumps(combination)) == combination


def test_equality_has_relative_tolerance():
    response = generate_sample(weight_mean_std=(1, 2)).fill_response()
    assert response != response * 1.000001
    assert response * 1e-38 != response * 2e-38
    assert response != "response"


def test_arithmetic_rejects_other_bins_and_nan_factor():
    response = generate_sample().fill_response()
    with pytest.raises(hu.InputError, match="different bins"):
        response + response.rebin(2)
    with pytest.raises(hu.InputError, match="scaled"):
        response * np.nan


@pytest.mark.parametrize(
    "derive_response",
    [copy.copy, lambda response: 2 * response, lambda response: sum([response, response])],
)
def test_derived_response_still_reads_variations_as_probabilities(derive_response):
    probabilities = np.array([[0.7, 0.2], [0.1, 0.6]])
    derived = derive_response(hu.Response.from_matrix(probabilities))
    assert not derived.has_simulated_truth
    assert_allclose(derived.like(1.05 * probabilities).matrix, 1.05 * probabilities)
