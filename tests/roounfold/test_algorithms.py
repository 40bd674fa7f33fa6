"""The algorithm classes without ROOT: arguments, setters, errors, toys and warnings."""

import io
from statistics import NormalDist

import hist
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hepunfold as hu
from hepunfold import roounfold as ru
from tests.cases.classical import build_histogram, build_response, draw_cells, draw_data
from tests.roounfold.generated_cases import CELLS, DATA, build_roounfold_response


@pytest.fixture
def response():
    return build_roounfold_response()


@pytest.fixture
def bayes(response):
    return ru.RooUnfoldBayes(response, DATA)


@pytest.mark.parametrize(
    ("algorithm", "algorithm_class", "regparms"),
    [
        (ru.kBayes, ru.RooUnfoldBayes, [7]),
        (ru.kSVD, ru.RooUnfoldSvd, [4]),
        (ru.kTUnfold, ru.RooUnfoldTUnfold, [0.01]),
        (ru.kIDS, ru.RooUnfoldIds, [2]),
        (ru.kBinByBin, ru.RooUnfoldBinByBin, []),
        (ru.kInvert, ru.RooUnfoldInvert, []),
        (ru.kGP, ru.RooUnfoldGP, []),
        (ru.kPoisson, ru.RooUnfoldPoisson, [1e-6]),
    ],
)
def test_new_matches_constructor(response, algorithm, algorithm_class, regparms):
    unfolding = ru.RooUnfold.New(algorithm, response, DATA, *map(float, regparms))
    expected = algorithm_class(response, DATA, *regparms, "name", "title")
    assert type(unfolding) is algorithm_class and expected.GetName() == "name"
    assert not regparms or unfolding.GetRegParm() == regparms[0]
    assert_array_equal(unfolding.Vreco(), expected.Vunfold())
    unfolding.SetNToys(200)
    if algorithm_class is not ru.RooUnfoldPoisson:  # its Hessian errors exceed those of toys
        assert_allclose(unfolding.EunfoldV(ru.kCovToys), unfolding.EunfoldV(), rtol=0.2)


def test_algorithm_none_returns_data(response):
    assert_array_equal(ru.New(ru.kNone, response, DATA).Vunfold(), DATA)


def test_tunfold_reads_integer_as_tau_if_mode_follows(response):
    positional = ru.RooUnfoldTUnfold(response, DATA, 0, ru.TUnfold.kRegModeCurvature)
    for unfolding in (positional, ru.RooUnfoldTUnfold(response, DATA, 0, reg=3)):
        assert (unfolding.GetTau(), unfolding.GetRegMethod(), unfolding.GetAlgorithm()) == (0, 3, 4)


def test_cpp_keywords_and_enumeration_types_are_accepted(response, bayes):
    errors = ru.RooUnfoldBayes(res=response, meas=DATA).EunfoldV(ru.RooUnfold.ErrorTreatment(1))
    assert_array_equal(errors, bayes.EunfoldV(ru.RooUnfolding.ErrorTreatment.kErrors))


def test_module_exports_all_constants():
    names = [name for name in dir(ru.RooUnfolding) if name.startswith("k")]
    assert names and all(getattr(ru, name) is getattr(ru.RooUnfolding, name) for name in names)


def test_scan_range_matches_roounfold(response, bayes):
    scan_range = bayes.GetMinParm(), bayes.GetMaxParm(), bayes.GetStepSizeParm()
    assert (*scan_range, bayes.GetDefaultParm()) == (1, 15, 1, 4)
    assert ru.RooUnfoldSvd(response, DATA).GetMaxParm() == 6


def test_zero_iterations_give_zeros_with_warning(response):
    with pytest.warns(hu.UnfoldingWarning, match="no iterations"):
        unfolded = ru.RooUnfoldBayes(response, DATA, 0).Hunfold()
    assert not unfolded.values().any() and not unfolded.variances().any()


@pytest.mark.parametrize("storage", [hist.storage.Double(), hist.storage.Weight()])
def test_constructors_copy_input_histograms(storage):
    axis = hist.axis.Regular(1, 0, 1)
    measured, truth, data = (hist.Hist(axis, storage=storage).fill(0.5) for _ in range(3))
    migration = hist.Hist(axis, axis, storage=storage).fill(0.5, 0.5)
    response = ru.RooUnfoldResponse(measured, truth, migration)
    unfolding = ru.RooUnfoldBayes(response, data)
    for histogram in (measured, truth, migration, data):
        histogram.reset()
    assert response.Vtruth() == response.Mresponse(False) == unfolding.Vunfold() == 1


def test_unfolding_ignores_later_entries_of_response(response, bayes):
    expected = ru.RooUnfoldBayes(response, DATA).Vunfold()
    response.Miss(0.1, 1e6)
    assert_array_equal(bayes.Vunfold(), expected)


def test_new_unfolding_uses_current_response_and_data():
    response = ru.RooUnfoldResponse(1, 0, 1)
    response.Fill(0.5, 0.5)
    for miss_count in range(3):
        for count in (10, 40):
            unfolding = ru.RooUnfoldBayes(response, [count])
            assert unfolding.Vunfold() == pytest.approx(count * (1 + miss_count))
            assert unfolding.EunfoldV() == pytest.approx(count**0.5 * (1 + miss_count))
        response.Miss(0.5)


def test_setters_invalidate_cached_results(bayes):
    prior = np.linspace(1, 2, 6)
    bayes.Vunfold()
    bayes.SetPriors(prior)
    bayes.SetIterations(2)
    bayes.SetMeasured(2 * DATA, np.full(6, 50.0))
    native_unfolder = hu.Unfolder(build_response(CELLS), "ibu", iterations=2, prior=prior)
    expected = native_unfolder.unfold(2 * DATA, cov=2500 * np.eye(6))
    assert_allclose(bayes.Vunfold(), expected.values)
    assert_allclose(bayes.Eunfold(), expected.uncertainties["data"])


@pytest.mark.parametrize("copy_unfolding", [ru.RooUnfoldBayes, ru.RooUnfoldBayes.Clone])
def test_copy_keeps_inputs_and_settings_after_reset_of_original(bayes, copy_unfolding):
    bayes.SetIterations(2)
    bayes.IncludeSystematics()
    expected_cov, clone = bayes.Eunfold(), copy_unfolding(bayes)
    bayes.Reset()
    assert_array_equal(clone.Eunfold(), expected_cov)
    assert (bayes.GetIterations(), bayes.SystematicsIncluded()) == (4, 0)
    with pytest.raises(hu.InputError, match="SetMeasured"):
        bayes.Vunfold()


def test_data_with_finer_bins_are_rebinned(response):
    fine_data = hist.Hist(hist.axis.Regular(12, 0, 1), data=np.repeat(DATA / 2, 2))
    assert_array_equal(ru.RooUnfoldBayes(response, fine_data).Vmeasured(), DATA)


def test_data_with_other_edges_are_matched_by_bin_number_with_warning(response):
    data = hist.Hist(hist.axis.Regular(6, 0, 6), data=DATA)
    with pytest.warns(hu.UnfoldingWarning, match="matched by their numbers"):
        assert_array_equal(ru.RooUnfoldBayes(response, data).Vmeasured(), DATA)


def test_data_with_wrong_bin_count_raise_input_error(response):
    with pytest.raises(hu.InputError, match="5 bins"):
        ru.RooUnfoldBayes(response, DATA[:5])


def test_data_require_flow_bins_that_response_populates():
    response = ru.RooUnfoldResponse(2, 0, 2, overflow=True)
    for x in (0.5, 1.5, 2.5):
        response.Fill(x, x)
    for data in (np.array([5, 6]), np.histogram([0.5, 1.5], 2, (0, 2))):
        with pytest.raises(hu.InputError, match="no flow bins"):
            ru.RooUnfoldBayes(response, data)
    no_underflow = hist.Hist(hist.axis.Regular(2, 0, 2, underflow=False)).fill([0.5, 1.5, 9, 9])
    assert_allclose(ru.RooUnfoldBayes(response, no_underflow).Vunfold(), [0, 1, 1, 2])


@pytest.mark.parametrize("scale", [0, 1])
def test_data_without_errors_are_unfolded_with_warning(response, bayes, scale):
    unfolding = ru.RooUnfoldBayes(response, build_histogram(scale * DATA, 0 * DATA))
    with pytest.warns(hu.UnfoldingWarning, match="errors of zero"):
        assert_allclose(unfolding.Hunfold().values(), scale * bayes.Vunfold())


@pytest.mark.parametrize(
    "algorithm_class", [ru.RooUnfoldBayes, ru.RooUnfoldTUnfold, ru.RooUnfoldSvd]
)
def test_fakes_are_corrected_by_default_with_warning(algorithm_class):
    cells = draw_cells(measured_bin_count=9)
    inputs = build_roounfold_response(cells), draw_data(cells)
    with pytest.warns(hu.UnfoldingWarning, match="RooUnfold 3 would ignore"):
        default_values = algorithm_class(*inputs).Vunfold()
    assert_array_equal(default_values, algorithm_class(*inputs, handleFakes=True).Vunfold())
    assert algorithm_class(*inputs, handleFakes=False).Vunfold().sum() > 1.1 * default_values.sum()


def test_entries_from_outside_truth_range_cause_warning(response):
    response.Fill(0.1, -1, 500)
    with pytest.warns(hu.UnfoldingWarning, match="outside the truth range"):
        ru.RooUnfoldInvert(response, DATA).Vunfold()


def test_error_treatment_selects_covariance(bayes):
    cov, toy_cov = bayes.Eunfold(), bayes.Eunfold(ru.kCovToys)
    assert_allclose(bayes.EunfoldV(ru.kNoError) ** 2, bayes.Vunfold())
    assert_array_equal(bayes.Eunfold(ru.kErrors), np.diag(np.diag(cov)))
    assert_array_equal(bayes.Eunfold(ru.kErrorsToys), np.diag(np.diag(toy_cov)))
    assert_array_equal(bayes.Eunfold(ru.RooUnfold.kCovToy), toy_cov)
    assert_array_equal(bayes.Ereco(3), toy_cov)
    assert_allclose(bayes.Hunfold(ru.kCovToys).variances(), np.diag(toy_cov))


def test_wunfold_is_inverse_of_covariance(bayes):
    assert_allclose(bayes.Wunfold() @ bayes.Eunfold(), np.eye(6), atol=1e-10)


def test_unfolding_matrix_maps_data_to_result(bayes):
    assert_allclose(bayes.UnfoldingMatrix() @ DATA, bayes.Vunfold())


def test_toys_use_specified_truth_and_background(response):
    unfolding, truth = ru.RooUnfoldInvert(response, DATA), np.full(6, 4000.0)
    unfolding.SetTruth(truth)
    unfolding.SetBkg(np.full(6, 5000.0))
    unfolding.SetNToys(2000)
    variances = np.linalg.inv(response.Mresponse()) ** 2 @ (response.Vfolded(truth) + 5000)
    assert_allclose(unfolding.EunfoldV(ru.kErrorsToys), np.sqrt(variances), rtol=0.06)


def test_bias_study_matches_asimov_unfolding(response):
    unfolding = ru.RooUnfoldBayes(response, DATA, 1)
    truth = 0.3 * response.Vtruth() * np.linspace(0.8, 1.3, 6)
    asimov = ru.RooUnfoldBayes(response, response.Vfolded(truth), 1)
    bias, errors = asimov.Vunfold() - truth, asimov.EunfoldV()

    unfolding.CalculateBias(400, truth)

    assert np.all(np.abs(unfolding.Vbias() - bias) < 4 * unfolding.Ebias())
    assert_allclose(unfolding.Ebias(ru.kBiasSD), errors, rtol=0.15)
    assert_allclose(unfolding.Ebias(ru.kBiasRMS), np.hypot(bias, errors), rtol=0.15)
    assert_allclose(unfolding.VAvgPull(), bias / errors, atol=0.25)
    assert unfolding.Pull(2).std() == pytest.approx(1, rel=0.15)


def test_coverage_and_scans_use_last_bias_study(response):
    unfolding = ru.RooUnfoldBayes(response, DATA, 1)
    unfolding.CalculateBias(400, 0.3 * response.Vtruth() * np.linspace(0.8, 1.3, 6))
    bias, errors, cdf = unfolding.Vbias(), unfolding.EunfoldV(), NormalDist().cdf

    expected_coverage = cdf(bias[2] / errors[2] + 2) - cdf(bias[2] / errors[2] - 2)
    assert unfolding.CoverageProbV(2)[2] == pytest.approx(expected_coverage)
    expected_scan = [unfolding.CoverageProbV().mean(), 0.68]
    assert unfolding.ScanCoverage([1, 30]) == pytest.approx(expected_scan, rel=0.02)
    assert unfolding.ScanBias2Var([1], 0)[0] == pytest.approx(bias[0] ** 2 + errors[0] ** 2)


def test_print_table_writes_all_measured_bins_to_stream():
    cells, stream = draw_cells(measured_bin_count=9, fake_ratio=0), io.StringIO()
    unfolding = ru.RooUnfoldBayes(build_roounfold_response(cells), draw_data(cells))
    unfolding.PrintTable(stream, None, ru.kCovariance)
    lines = stream.getvalue().splitlines()
    assert lines[12].split()[0] == "9" and lines[-1].startswith("Chi^2/NDF=")


@pytest.mark.slow
def test_npu_matches_matrix_inversion(response):
    npu, inversion = ru.RooUnfoldNPU(response, DATA), ru.RooUnfoldInvert(response, DATA)
    assert np.abs((npu.Hunfold().values() - inversion.Vunfold()) / inversion.EunfoldV()).max() < 0.1
    assert_allclose(npu.EunfoldV(), inversion.EunfoldV(), rtol=0.05)
    assert npu.result.samples.shape == (10000, 6)
