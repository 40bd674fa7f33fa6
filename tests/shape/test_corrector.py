"""Folding, batches, diagnostics and studies under the shape correction."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cases.shape import PROBLEMS, build_inputs

RESPONSE, DATA, TRUTH = build_inputs(PROBLEMS["jet_pt"], 2)


@pytest.mark.parametrize(
    "options",
    [{"method": "profile"}, {"method": "invert"}, {"method": "invert", "shape_correction": True}],
)
def test_fold_and_unfold_close(options):
    unfolder = hu.Unfolder(RESPONSE, background=np.full(20, 10.5), **options)
    truth = TRUTH * (1 + 0.2 * np.sin(np.arange(10)))
    assert_allclose(unfolder.unfold(unfolder.fold(truth)).values, truth, rtol=1e-6)


def test_fold_predicts_data_of_a_smooth_truth():
    errors = np.sqrt(DATA.values())
    assert np.abs((hu.Unfolder(RESPONSE, "fbu").fold(TRUTH) - DATA.values()) / errors).max() < 3
    assert np.abs((RESPONSE.fold(TRUTH, fakes=True) - DATA.values()) / errors).max() > 30


def test_fold_is_keyed_by_channel():
    response = hu.Response.from_matrix([[0.5, 0.25], [0, 0.5]])
    unfolder = hu.Unfolder(
        {"a": response, "b": response},
        "fbu",
        background={"b": [0.5, 1.5]},
        luminosity={"a": 1, "b": 3},
    )
    expected = unfolder.fold([80, 160])
    assert_allclose([expected["a"], expected["b"]], [[20, 20], [60.5, 61.5]])


@pytest.mark.parametrize("method", ["profile", "ibu"])
@pytest.mark.parametrize("slope", [0, 0.2])
def test_batch_agrees_with_single_datasets(rng, method, slope):
    means = RESPONSE.measured.values() / 1000 if slope else DATA.values()
    datasets = rng.poisson(
        means * np.exp(slope * np.outer(np.linspace(-1, 1, 21), np.arange(20) / 2))
    )
    unfolder = hu.Unfolder(RESPONSE, method)
    batch, results = unfolder.unfold_many(datasets), list(map(unfolder.unfold, datasets[::10]))
    values, errors = np.stack([(result.values, result.errors) for result in results], 1)
    assert np.abs((batch.values[::10] - values) / errors).max() < 0.2
    assert_allclose(batch.errors[::10], errors, rtol=0.1)


def test_diagnostics_give_the_shift_of_each_bin():
    corrected, uncorrected = (
        hu.Unfolder(RESPONSE, "profile", shape_correction=value).unfold(DATA)
        for value in (True, False)
    )
    shifts = corrected.diagnostics["shape_shifts"]
    assert_allclose(shifts, 1 - uncorrected.values / corrected.values, atol=0.004)
    assert "from a resolution model. It moved bin [100, 125.893) most" in str(corrected)
    assert "shape_shifts" not in corrected.rebin(2).diagnostics


@pytest.mark.parametrize("method", ["profile", "ibu"])
def test_result_and_unfolder_survive_saving(tmp_path, method):
    unfolder = hu.Unfolder(build_inputs(PROBLEMS["jet_pt"], 2, 4)[0], method)
    result = unfolder.unfold(DATA)
    hu.save(result, tmp_path / "result.root")
    hu.save(unfolder, tmp_path / "unfolder.root")
    copies = hu.load(tmp_path / "result.root"), hu.load(tmp_path / "unfolder.root").unfold(DATA)
    for copy in (*copies, pickle.loads(pickle.dumps(unfolder.unfold(DATA)))):
        assert_allclose(copy.uncertainties["shape"], result.uncertainties["shape"])


def test_non_closure_measures_the_bias_of_an_uncorrected_method():
    unfolder = hu.Unfolder(RESPONSE, "invert", bias_uncertainty=False)
    bias = unfolder.unfold(DATA).values[0] / TRUTH[0] - 1
    assert hu.studies.non_closure(unfolder, DATA).relative[0] == pytest.approx(bias, rel=0.15)
    assert hu.studies.non_closure(hu.Unfolder(RESPONSE, "profile"), DATA).largest < 0.01


def test_toys_are_smooth_inside_the_bins():
    unfolder = hu.Unfolder(RESPONSE, "invert", bias_uncertainty=False)
    study = hu.studies.coverage(unfolder, truth=TRUTH, toys=10)
    assert study.bias[0] == pytest.approx(unfolder.unfold(DATA).values[0] - TRUTH[0], rel=0.1)


def test_prior_dependence_keeps_the_correction_fixed():
    assert hu.studies.prior_dependence(hu.Unfolder(RESPONSE, "profile"), DATA).largest < 0.05


@pytest.mark.parametrize("background_factor", [1, 1.01])
def test_data_without_signal_are_not_corrected(rng, background_factor):
    background = background_factor * DATA.values()
    unfolder = hu.Unfolder(RESPONSE, "profile", background=background)
    data = rng.poisson(DATA.values())
    expected = unfolder.replace(shape_correction=False).unfold(data)
    assert_allclose(unfolder.unfold(data).errors, expected.errors, rtol=0.01)


@pytest.mark.parametrize("is_filled", [np.arange(10) == 5, np.arange(10) < 5, np.arange(10) != 3])
def test_line_cutoff_or_gap_is_not_corrected(rng, is_filled):
    data = rng.poisson(RESPONSE.fold(TRUTH * is_filled, fakes=True))
    unfolder = hu.Unfolder(RESPONSE, "profile")
    result, expected = unfolder.unfold(data), unfolder.replace(shape_correction=False).unfold(data)
    assert_allclose(result.values, expected.values)
    assert "no smooth ratio" in result.diagnostics["shape_correction"]


def test_invalid_option_raises_input_error():
    with pytest.raises(hu.InputError, match="shape_correction"):
        hu.Unfolder(RESPONSE, "fbu", shape_correction="spline")
