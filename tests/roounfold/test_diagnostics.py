"""Toys, scans, the SVD's decomposition and the table, on problems with analytic answers."""

import io

import hist
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose, assert_array_equal

import hepunfold as hu
from hepunfold import roounfold as ru

COUNTS = np.array([400.0, 900.0, 1600.0, 2500.0])
TRUTH, ERRORS = 2 * COUNTS, 2 * np.sqrt(COUNTS)


@pytest.fixture
def response():
    """Return a diagonal response with 100 matched entries and 100 misses in each bin."""
    response = ru.RooUnfoldResponse(hist.Hist.new.Reg(4, 0, 4).Double(), np.zeros(4))
    for center in np.repeat(np.arange(4) + 0.5, 100):
        response.Fill(center, center)
        response.Miss(center)
    return response


def test_toys_have_mean_and_spread_of_result(response):
    values, errors, chi2 = [], [], []
    ru.RooUnfoldInvert(response, COUNTS).RunToys(200, values, errors, chi2)
    assert np.abs((np.mean(values, axis=0) - TRUTH) / ERRORS).max() < 4 / np.sqrt(200)
    assert_allclose(np.std(values, axis=0), ERRORS, rtol=0.2)
    assert_allclose(errors, np.sqrt(2 * np.array(values)))
    assert_allclose(chi2, np.sum(((np.array(values) - 200) / errors) ** 2, axis=1))


def test_each_toy_is_new_and_seed_repeats_them(response):
    unfolding, values, errors = ru.RooUnfoldBayes(response, COUNTS), np.zeros(4), []
    first, second = unfolding.RunToy().Vreco(), unfolding.RunToy().Vreco()
    unfolding.SetSeed(0)
    assert unfolding.RunToy(values, errors) > 0 and len(errors) == 4
    assert_array_equal(values, first)
    assert (first != second).any()
    assert_allclose(unfolding.Vunfold(), TRUTH)


def test_toys_fluctuate_simulation_if_included(response):
    unfolding = ru.RooUnfoldInvert(response, COUNTS)
    unfolding.IncludeSystematics(2)
    values = [unfolding.RunToy().Vunfold() for _ in range(200)]
    assert_allclose(np.std(values, axis=0) / TRUTH, np.sqrt(0.25 / 200) / 0.5, rtol=0.2)


@pytest.mark.parametrize("has_fakes", [False, True])
@pytest.mark.filterwarnings("ignore::hepunfold.UnfoldingWarning")
def test_poisson_toys_follow_data_covariance(response, has_fakes):
    response.Fake(0.5, float(has_fakes))
    unfolding = ru.RooUnfoldPoisson(response, COUNTS, handleFakes=True)
    cov = np.diag(COUNTS) + 0.1 * np.sqrt(np.outer(COUNTS, COUNTS))
    unfolding.SetMeasuredCov(cov)
    unfolding.SetNToys(100)
    assert_allclose(unfolding.EunfoldV(ru.kCovToys), 2 * np.sqrt(np.diag(cov)), rtol=0.25)


@pytest.mark.parametrize("truth", [None, TRUTH])
def test_errors_class_compares_errors_with_toys(response, truth):
    study = ru.RooUnfoldErrors(200, ru.RooUnfoldInvert(response, COUNTS), truth)
    assert_allclose(study.UnfoldingError().values(), ERRORS, rtol=0.01)
    assert_allclose(study.RMSResiduals().values(), ERRORS, rtol=0.2)
    assert study.Chi2() is None if truth is None else abs(study.Chi2().mean() - 4) < 0.8


def test_parms_class_scans_parameter(response):
    residuals = np.array([40.0, -60.0, 80.0, 100.0])
    scan = ru.RooUnfoldParms(ru.RooUnfoldBayes(response, COUNTS), truth=TRUTH - residuals)
    scan.SetMaxParm(4)
    assert_array_equal(scan.GetChi2().axes[0].edges, [1, 2, 3, 4])
    for histogram, expected in (
        (scan.GetRMSError(), ERRORS.mean()),
        (scan.GetChi2(), 4),
        (scan.GetMeanResiduals(), residuals.mean()),
        (scan.GetRMSResiduals(), residuals.std() / 2),
    ):
        assert_allclose(histogram.values(flow=True), [0, *[expected] * 4])


def test_parms_class_rejects_empty_range(response):
    with pytest.raises(hu.InputError, match="SetStepSizeParm"):
        ru.RooUnfoldParms(ru.RooUnfoldInvert(response, COUNTS)).GetRMSError()


def test_svd_amplitudes_are_rotation_of_whitened_data(response):
    amplitudes = ru.RooUnfoldSvd(response, COUNTS, 2).Impl().GetD().values()
    assert amplitudes.size == 4 and amplitudes @ amplitudes == pytest.approx(COUNTS.sum())


def test_convert_th1_fills_template_x_fastest():
    template = hist.Hist.new.Reg(2, 0, 2).Reg(3, 0, 3).Double()
    histogram = ru.RooUnfolding.convertTH1(np.arange(6), np.full(6, 2), template)
    assert_array_equal(histogram.values(), [[0, 2, 4], [1, 3, 5]])
    assert_array_equal(histogram.variances(), 4)
    with pytest.raises(hu.InputError, match="6 bins"):
        ru.RooUnfolding.convertTH1(np.arange(5), template)


@pytest.mark.parametrize(
    ("err", "expected"),
    [
        (ru.kNoError, "Bin-by-bin Chi^2/NDF=0/0"),
        (ru.kErrors, "Bin-by-bin Chi^2/NDF=1/2"),
        (ru.kCovariance, "Chi^2/NDF=5/2 (bin-by-bin Chi^2=1)"),
    ],
)
def test_table_skips_bins_with_empty_truth_or_result(response, err, expected):
    stream = io.StringIO()
    unfolding = ru.RooUnfoldBinByBin(response, np.array([4.0, 9.0, 0.0, 1.0]))
    unfolding.PrintTable(stream, np.array([0.0, 12.0, 5.0, 2.0]), err)
    assert stream.getvalue().splitlines()[-1] == expected


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        (hist.axis.Integer(-1, 2), [2, 1, 2, 0, 3]),
        (hist.axis.IntCategory([7, 3]), [2, 0, 6]),
        (hist.axis.StrCategory(["b", "a"]), [2, 0, 6]),
    ],
)
def test_shared_histogram_with_discrete_axis_receives_entries(axis, expected):
    response = ru.RooUnfoldResponse(hist.Hist(axis), hist.Hist(axis))
    truth, migration = response.Htruth(), response.Hresponse()
    for coordinate in (-np.inf, -1.5, -0.5, 0, 0.5, 2, np.inf, np.nan):
        response.Fill(coordinate, coordinate)
    assert_array_equal(truth.values(flow=True), expected)
    assert_array_equal(migration.values(flow=True), np.diag(expected))
    response.Add(response.Clone())
    assert_array_equal(truth.values(flow=True), 2 * np.array(expected))


@pytest.mark.parametrize("edges", [[0, 1, np.inf], [-np.inf, 0, 1], [-np.inf, 0, np.inf]])
def test_matrix_with_infinite_edge_has_flow_bins_as_indices(edges):
    histogram = hist.Hist(hist.axis.Variable(edges))
    response = ru.RooUnfoldResponse(histogram, histogram, overflow=True)
    for measured, truth in ((-1, 0.5), (0.5, 2), (2, 2)):
        response.Fill(measured, truth)
    matrix = response.HresponseNoOverflow()
    assert_array_equal(matrix.values(), response.Mresponse(False))
    assert matrix.shape == (4, 4) and matrix.values().sum() == 3


def test_categories_are_matched_by_label():
    forward, backward = (hist.axis.StrCategory(labels) for labels in (["a", "b"], ["b", "a"]))
    matrix = hist.Hist(forward, forward).fill(["a", "b"], ["a", "b"])
    data = hist.Hist(backward).fill(["a", "b", "b"])
    assert_allclose(ru.RooUnfoldInvert(ru.RooUnfoldResponse(0, 0, matrix), data).Vunfold(), [1, 2])
    with pytest.raises(hu.InputError, match="same order"):
        ru.RooUnfoldResponse(None, data, matrix)


def test_response_of_densities_is_rejected(response, tmp_path):
    path = tmp_path / "response.root"
    with uproot.recreate(path, compression=None) as file:
        file["response"] = response.to_contents().to_model()
    with uproot.open(path) as file:
        key = file.key("response")
    contents = bytearray(path.read_bytes())
    contents[key.fSeekKey + key.fNbytes - 1] = True  # the last member is _density
    path.write_bytes(contents)
    with pytest.raises(hu.InputError, match="_density"):
        ru.RooUnfoldResponse(f"{path}:response")
