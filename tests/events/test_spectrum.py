import pickle

import awkward as ak
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu

EDGES = [0, 1, 2, 3]
JETS = ak.Array([[0.5, 0.5, 1.5], [], [1.5, None, 9], None, [2.5]])
WEIGHTS = [1, 7, 2, 7, -3]
EXPECTED_COV = [[4, 2, 0], [2, 5, 0], [0, 0, 9]]


@pytest.fixture
def spectrum():
    return hu.Spectrum(EDGES).fill(JETS, WEIGHTS)


def test_fill_accumulates_values_and_covariance(spectrum):
    assert spectrum.values.tolist() == [2, 3, -3]
    assert spectrum.cov.tolist() == EXPECTED_COV
    assert spectrum.hist.variances().tolist() == [4, 5, 9]


def test_fill_groups_flat_entries_by_event_number(spectrum):
    event_numbers = np.array([5, 2**60, 5, 2**60 + 1, 5])  # float64 would merge the large ones
    values, weights = [0.5, 1.5, 0.5, 2.5, 1.5], [1, 2, 1, -3, 1]
    assert hu.Spectrum(EDGES).fill(values, weights, event=event_numbers) == spectrum


def test_sum_of_spectra_round_trips_through_pickle():
    spectra = [
        hu.Spectrum(EDGES).fill(JETS[index : index + 1], weight)
        for index, weight in enumerate(WEIGHTS)
    ]
    assert pickle.loads(pickle.dumps(sum(spectra))).cov.tolist() == EXPECTED_COV


def test_multiplication_scales_covariance_quadratically(spectrum):
    assert (np.float64(2) * spectrum).cov.tolist() == (4 * np.array(EXPECTED_COV)).tolist()


def test_loaded_spectrum_can_be_filled(spectrum, tmp_path):
    hu.save(spectrum, tmp_path / "data.root")
    assert hu.load(tmp_path / "data.root").fill([0.5]) == spectrum + hu.Spectrum(EDGES).fill(0.5)


def test_addition_rejects_different_binning(spectrum):
    with pytest.raises(hu.InputError, match="different bins"):
        spectrum + hu.Spectrum([0, 1, 2, 4])


def test_covariance_matches_sample_covariance_of_toys():
    rng = np.random.default_rng(1)

    def generate_toy():
        jet_counts = rng.integers(1, 4, rng.poisson(100))
        event_means = np.repeat(3 * rng.random(jet_counts.size), jet_counts)
        jets = event_means + rng.normal(0, 0.6, jet_counts.sum())
        return hu.Spectrum(EDGES).fill(
            jets, event=np.repeat(np.arange(jet_counts.size), jet_counts)
        )

    toys = [generate_toy() for _ in range(1500)]
    mean_cov = np.mean([toy.cov for toy in toys], axis=0)
    sample_cov = np.cov([toy.values for toy in toys], rowvar=False)
    assert mean_cov[0, 1] > 0.15 * mean_cov[0, 0]
    assert_allclose(sample_cov, mean_cov, atol=0.1 * mean_cov[0, 0])


def test_unfold_uses_rebinned_covariance_of_spectrum():
    rng = np.random.default_rng(2)
    jets = 4 * rng.random((200, 3))
    smeared_jets = jets + rng.normal(0, 0.5, jets.shape)
    response = hu.Response.empty([0, 2, 4], [0, 2, 4]).fill(smeared_jets, jets)
    unfolder = hu.Unfolder(response, "invert")
    event_counts = np.stack([(jets < 2).sum(axis=1), (jets >= 2).sum(axis=1)], axis=1)
    expected = unfolder.unfold(event_counts.sum(axis=0), cov=event_counts.T @ event_counts)

    result = unfolder.unfold(hu.Spectrum([0, 1, 2, 3, 4]).fill(jets))

    assert_allclose(result.values, expected.values)
    assert_allclose(result.cov, expected.cov)
    # With one jet per event, the bins are uncorrelated.
    assert unfolder.read(hu.Spectrum([0, 2, 4]).fill(jets[:, 0])).cov is None


@pytest.mark.parametrize(
    "binning", [hu.Binning.of(EDGES), hu.Binning.of(EDGES, flow=True).masked({0: (0, 1)})]
)
def test_unfold_rejects_spectrum_that_lacks_bins_of_response(binning):
    response = hu.Response.empty(EDGES, EDGES, flow=True).fill([-1, 0.5, 1.5], [-1, 0.5, 1.5])
    with pytest.raises(hu.InputError, match="measured side"):
        hu.Unfolder(response, "ibu").unfold(hu.Spectrum(binning).fill([1.5]))


def test_large_spectrum_stores_filled_cells(tmp_path):
    edges = np.arange(100_001)
    spectrum = hu.Spectrum(edges).fill([0.5, 7.5], weight=[2, 3]) + hu.Spectrum(edges).fill([7.5])
    hu.save(2 * spectrum, tmp_path / "spectrum.root")

    assert hu.load(tmp_path / "spectrum.root") == 2 * spectrum != spectrum
    assert spectrum.variances[[0, 7]].tolist() == [4, 10]
    assert spectrum.to_histogram("data").cov is None


def test_sparse_covariance_equals_dense_one():
    spectrum = hu.Spectrum(np.arange(1001)).fill(JETS[[0, 1, 4]]).fill([[1.5, 2.5]])
    assert spectrum.cov[:3, :3].tolist() == [[4, 2, 0], [2, 2, 1], [0, 1, 2]]
    assert np.array_equal(spectrum.to_histogram("data").cov, spectrum.cov)
