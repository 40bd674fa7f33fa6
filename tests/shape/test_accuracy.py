"""The bias that the shape correction removes, on problems whose true bin contents are known."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import hist
import numpy as np
import pytest
import uproot
from scipy.sparse import issparse
from scipy.stats import gmean

import hepunfold as hu
from tests.cases.shape import (
    FURTHER_PROBLEMS,
    PROBLEMS,
    ShapeProblem,
    build_exponential_density,
    build_inputs,
    build_product_inputs,
    measure_correction,
)
from tests.cases.toy_problems import compute_rms

JET_EDGES = {
    "width": [0, 0.015, 0.025, 0.04, 0.06, 0.08, 0.105, 0.13, 0.16, 0.25],
    "pt": [200, 220, 245, 275, 310, 360, 430, 550, 800],
    "mult": [0, 12, 17, 23, 30, 40, 80],
    "mass": [0, 8, 12, 16, 21, 27, 35, 45, 60, 100],
}
# Functions of the standardized true values.
JET_WEIGHTS = (
    lambda z: np.exp(0.6 * np.tanh(z / 2).sum(0)),
    lambda z: 1 + 0.5 * np.exp(-0.4 * ((z - 0.3) ** 2).sum(0)),
)


@pytest.mark.parametrize(("truth_factor", "min_reduction"), [(1, 10), (4, 12)])
def test_bias_is_reduced_and_covered(truth_factor, min_reduction):
    inputs = (
        build_inputs(problem, measured_factor, truth_factor)
        for problem, measured_factor in product(PROBLEMS.values(), (1, 2))
    )
    before, after, pulls, error_ratios = np.transpose(
        [measure_correction(*item) for item in inputs]
    )
    assert gmean(before / after) >= min_reduction
    assert pulls.max() <= 1
    assert np.all(error_ratios <= np.maximum(1.2, before / 3))


@pytest.mark.parametrize("name", FURTHER_PROBLEMS)
def test_other_spectra_resolutions_and_binnings(name):
    before, after, pull, _ = measure_correction(*build_inputs(FURTHER_PROBLEMS[name], 2))
    assert after < before / 4
    assert pull < 1


@pytest.mark.parametrize("fake_model", ["share", "subtract"])
def test_large_response_is_corrected_and_stays_sparse(fake_model):
    problems = [
        ShapeProblem(
            np.linspace(0, 10, bin_count + 1),
            np.linspace(-3, 14, 2001),
            lambda x, bin_count=bin_count: 4.5 / bin_count,
            *map(build_exponential_density, lengths),
            event_count=1,
        )
        for bin_count, lengths in [(20, (5, 3.5)), (15, (4, 5))]
    ]
    response, data, truth = build_product_inputs(problems, 2, 1e8)
    options = {"method": "invert", "fake_model": fake_model}
    before, after, pull, _ = measure_correction(response, data, truth, **options)
    assert after < before / 10
    assert pull < 1
    bare_result = hu.Unfolder(response, bias_uncertainty=False, **options).unfold(data)
    assert compute_rms((bare_result.values - truth) / bare_result.errors) > 1
    unfolder = hu.Unfolder(response, shape_correction=True, **options)
    assert issparse(unfolder.get_problem(unfolder.read(data)).matrix)


def test_default_posterior_is_corrected():
    response, data, truth = build_inputs(PROBLEMS["jet_pt"])
    result = hu.Unfolder(response, "fbu", samples=2000).unfold(data)
    assert compute_rms((result.values - truth) / result.errors) < 1
    assert result.uncertainties["shape"].diagonal().max() > 0
    np.testing.assert_allclose(sum(result.uncertainties.values()), result.cov, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("event_count", [1e3, 1e4, 1e6])
def test_intervals_cover_in_toys(rng, event_count):
    is_covered = []
    for index, problem in enumerate(PROBLEMS.values()):
        response, data, truth = build_inputs(
            replace(problem, event_count=event_count), 1 + index % 2
        )
        unfolder = hu.Unfolder(response, "fbu", samples=1000)
        for counts in rng.poisson(data.values(), (15, data.values().size)):
            lower, upper = unfolder.unfold(counts).interval()
            is_covered.append((lower <= truth) & (truth <= upper))
    assert 0.62 <= np.mean(is_covered) <= 0.85


def test_statistical_errors_match_scatter_of_toys(rng):
    """The effective response predicts errors below those of the uncorrected fit."""
    response, data, _ = build_inputs(PROBLEMS["peak"])
    unfolder = hu.Unfolder(response, "invert", shape_correction=True, errors=None)
    values = [unfolder.unfold(counts).values for counts in rng.poisson(data.values(), (100, 10))]
    cov = unfolder.replace(errors="analytic").unfold(data).uncertainties["data"]
    assert np.mean(np.std(values, 0) / np.sqrt(cov.diagonal())) == pytest.approx(1, abs=0.12)
    assert (
        np.median(np.sqrt(cov.diagonal()) / hu.Unfolder(response, "invert").unfold(data).errors)
        < 0.85
    )


@pytest.mark.parametrize("method", ["ibu", "invert", "svd", "tikhonov", "bin_by_bin"])
def test_classical_method_covers_the_correction_that_it_omits(method):
    response, data, truth = build_inputs(PROBLEMS["jet_pt"])
    result = hu.Unfolder(response, method).unfold(data)
    bare_result = hu.Unfolder(response, method, bias_uncertainty=False).unfold(data)
    assert "shape" not in bare_result.uncertainties
    np.testing.assert_array_equal(result.values, bare_result.values)
    assert compute_rms((result.values - truth) / bare_result.errors) > 10
    assert compute_rms((result.values - truth) / result.errors) < 1
    if method == "invert":  # the only one without a second bias
        shape_error = result.uncertainties["shape"][0, 0] ** 0.5
        assert shape_error == pytest.approx(1.2 * abs(result.values[0] - truth[0]), rel=0.1)


@pytest.mark.parametrize("method", ["ibu", "invert", "tikhonov"])
def test_classical_method_corrects_on_request(method):
    options = {"iterations": 50} if method == "ibu" else {}
    response, data, truth = build_inputs(PROBLEMS["jet_pt"], 2)
    uncorrected, corrected = (
        hu.Unfolder(response, method, shape_correction=value, **options).unfold(data)
        for value in (None, True)
    )
    assert abs(corrected.values[0] - truth[0]) < 0.1 * abs(uncorrected.values[0] - truth[0])
    assert compute_rms((corrected.values - truth) / corrected.errors) < 1.2
    assert uncorrected.diagnostics["p_value"] > 0.01


@pytest.fixture(scope="module")
def jets():
    path = Path(__file__).parents[2] / "tutorials" / "data" / "pythia.root"
    events = uproot.open({path: "jets"}).arrays(library="np")
    is_matched = (events["gen_pass"] & events["reco_pass"] & events["matched"]).astype(bool)
    return {name: values[is_matched].astype(float) for name, values in events.items()}


@pytest.mark.parametrize(
    "observables",
    [[["width"], ["pt"], ["mult"], ["mass"]], [["pt", "width"], ["pt", "mass"], ["mult", "width"]]],
    ids=["1D", "2D"],
)
def test_reweighted_jets(jets, observables):
    reductions = []
    for names, compute_weights in product(observables, JET_WEIGHTS):
        measured, truth = (
            np.array([jets[level + name] for name in names]) for level in ("reco_", "gen_")
        )
        weights = compute_weights((truth - truth.mean(1)[:, None]) / truth.std(1)[:, None])
        axes = [hist.axis.Variable(JET_EDGES[name][:: len(names)]) for name in names]
        data, expected = (
            hist.Hist(*axes, storage="weight").fill(*values, weight=weights)
            for values in (measured, truth)
        )
        filled = hu.Response.empty(axes, axes).fill(tuple(measured), tuple(truth))
        before, after, *_ = measure_correction(filled, data, expected.values())
        reductions.append(before / after)
        coarse = hu.Response(hist.Hist(*axes, *axes).fill(*measured, *truth))
        before, after, *_ = measure_correction(coarse, data, expected.values())
        assert after < before + 0.1
    assert gmean(reductions) >= 5
