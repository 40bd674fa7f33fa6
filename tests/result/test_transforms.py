import pickle
from dataclasses import replace

import hist
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.result import Estimate, get_estimate, replace_estimate
from hepunfold.result.result import convert_prediction
from hepunfold.result.source_rescaling import rescale_sources_to_samples

AXES = [hist.axis.Variable([0, 1, 3], name="pt"), hist.axis.Variable([0, 2, 5], name="m")]
VALUES = np.array([10.0, 20, 30, 40])
DATA_COV = np.array([[4.0, 1, 0, 0], [1, 9, -2, 0], [0, -2, 16, 3], [0, 0, 3, 25]]) / 10
SHIFT = np.array([[1.0, 0, -1, 2]]) / 2
COV = DATA_COV + SHIFT.T @ SHIFT


def build_result(scale=1, samples=False, binning=AXES):
    estimate = Estimate(scale * VALUES, {"data": scale**2 * DATA_COV}, {"jes": scale * SHIFT})
    if samples:
        draws = scale * np.random.default_rng(0).multivariate_normal(VALUES, COV, 20000)
        estimate = rescale_sources_to_samples(replace(estimate, mode=scale * VALUES), draws)
    return hu.Result(hu.Binning.of(binning), estimate, "test")


def build_result_with_unconstrained_bin():
    response = hu.Response.from_matrix(
        [[1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], truth=np.ones((2, 2))
    )
    return hu.Unfolder(response, "invert").unfold([10, 30, 40])


def compute_complex_step_jacobian(function):
    return np.array([function(VALUES + 1e-20j * step).imag.ravel() * 1e20 for step in np.eye(4)]).T


AREAS = np.array([[2, 3], [4, 6]])
CASES = {
    "density": (lambda result: result.density().density(), lambda t: t / AREAS),
    "normalized": (lambda result: result.normalized(), lambda t: t / t.sum()),
    "per slice": (
        lambda result: result.normalized(per="pt"),
        lambda t: t / t.sum(1, keepdims=True),
    ),
    "shape": (lambda result: result.normalized().density(), lambda t: t / t.sum() / AREAS),
    "shape, other order": (
        lambda result: result.density().normalized(),
        lambda t: t / t.sum() / AREAS,
    ),
    "shape in slices": (
        lambda result: result.normalized(per="pt").density(),
        lambda t: t / t.sum(1, keepdims=True) / [2, 3],
    ),
    "shape in slices, other order": (
        lambda result: result.density().normalized(per="pt"),
        lambda t: t / t.sum(1, keepdims=True) / [2, 3],
    ),
    "project": (lambda result: result.project("m"), lambda t: t.sum(0)),
    "swap": (lambda result: result.project(1, 0), lambda t: t.T),
    "project a density": (lambda result: result.density().project(0), lambda t: t.sum(1) / [1, 2]),
    "rebin": (lambda result: result.rebin(m=2), lambda t: t.sum(1, keepdims=True)),
    "crop a density": (
        lambda result: result.density().rebin([1, 3], 2),
        lambda t: t[1:].sum(1, keepdims=True) / 10,
    ),
    "slice": (lambda result: result.slices("pt")["2 ≤ m < 5"], lambda t: t[:, 1]),
    "cross section": (lambda result: result.cross_section(4), lambda t: t / 4),
    "luminosity cancels": (
        lambda result: result.cross_section(4, 0.1).normalized(),
        lambda t: t / t.sum(),
    ),
}


@pytest.mark.parametrize("scale", [1e-38, 1, 1e12])
@pytest.mark.parametrize("case", CASES)
def test_derived_values_covariances_and_samples_match_formula(case, scale):
    derive, formula = CASES[case]
    jacobian = compute_complex_step_jacobian(lambda t: formula(scale * t.reshape(2, 2)))
    derived, expected = derive(build_result(scale)), jacobian @ COV @ jacobian.T
    tolerances = {"rtol": 1e-9, "atol": 1e-12 * expected.max()}
    assert_allclose(derived.values, formula(scale * VALUES.reshape(2, 2)))
    assert_allclose(derived.cov, expected, **tolerances)
    assert_allclose(derived.uncertainties["data"], jacobian @ DATA_COV @ jacobian.T, **tolerances)
    assert_allclose(derived.hist.variances(), derived.errors**2)
    assert_allclose(
        hu.Result.from_record(derived.to_record()).density().values, derived.density().values
    )
    sampled = build_result(scale, samples=True)
    derived = derive(sampled)
    assert_allclose(derived.samples[7], formula(sampled.samples[7]))
    assert_allclose(derived.mode, formula(sampled.mode))
    assert_allclose(derived.values, derived.samples.mean(0))
    flat_samples = derived.samples.reshape(20000, -1)
    assert_allclose(
        sum(derived.uncertainties.values()), np.cov(flat_samples, rowvar=False), **tolerances
    )


def test_cross_section_adds_luminosity_source():
    cross_section = build_result().cross_section(50, 0.02)
    expected = 0.02**2 * np.outer(VALUES, VALUES) / 50**2
    assert_allclose(cross_section.uncertainties["luminosity"], expected)
    assert_allclose(cross_section.cov, COV / 50**2 + expected)
    assert pickle.loads(pickle.dumps(cross_section)).luminosity == 50
    sampled = build_result(samples=True).cross_section(50, 0.1)
    assert_allclose(sampled.samples.std(0), sampled.errors, rtol=0.02)
    assert_allclose(np.diff(sampled.interval(), axis=0)[0] / 2, sampled.errors, rtol=0.03)


def test_cross_section_widens_asymmetric_intervals():
    def compute_interval(level):
        return VALUES - [10, 1, 1, 1], VALUES + 2

    gaussian_result = build_result()
    profiled = replace_estimate(
        gaussian_result, replace(get_estimate(gaussian_result), compute_interval=compute_interval)
    )
    lower, upper = profiled.cross_section(1, 0.05).slices()["0 ≤ pt < 1"].interval()
    assert_allclose(upper - VALUES[:2], np.hypot(2, [0.5, 1]), rtol=1e-4)
    assert_allclose(VALUES[:2] - lower, [10, np.hypot(1, 1)], rtol=0.02)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda result: result.cross_section(0), "positive"),
        (lambda result: result.cross_section(np.nan), "positive"),
        (lambda result: result.cross_section(100, 2), "fraction"),
        (lambda result: result.cross_section(1).cross_section(1), "already"),
        (lambda result: result.normalized().cross_section(1), "already"),
        (lambda result: result.normalized(per="pt").project("m"), "slice"),
        (lambda result: result.normalized(per="pt").rebin(pt=2), "slice"),
        (lambda result: result.project(), "one or more"),
        (lambda result: result.project("mass"), "Unknown axis"),
        (lambda result: result.rebin(pt=[0, 2, 3]), "old edge"),
        (lambda result: result.rebin(pt=3), "groups of 3"),
        (lambda result: result.interval(68), "between 0 and 1"),
        (lambda result: result.chi2([1, 2]), "truth side"),
    ],
)
def test_invalid_argument_raises_input_error(operation, message):
    with pytest.raises(hu.InputError, match=message):
        operation(build_result())


def test_cross_section_rejects_second_luminosity_source():
    luminosity = hu.Systematic("Lumi", scale=0.02)
    unfolder = hu.Unfolder(hu.Response.from_matrix(np.eye(2)), "invert", systematics=[luminosity])
    with pytest.raises(hu.InputError, match="counted twice"):
        unfolder.unfold([4, 9]).cross_section(10, 0.02)


@pytest.mark.parametrize("scale", [1e-38, 1, 1e12])
def test_chi2_and_interval_match_gaussian_formulas(scale):
    residual = np.array([1, -2, 0, 1])
    chi2 = build_result(scale).chi2(scale * (VALUES - residual))
    assert (chi2, chi2.ndf) == (pytest.approx(residual @ np.linalg.solve(COV, residual)), 4)
    assert chi2.p_value == pytest.approx(np.exp(-chi2 / 2) * (1 + chi2 / 2))
    assert build_result(scale).normalized().chi2(np.full(4, 0.25)).ndf == 3
    assert build_result(scale, samples=True).normalized(per=0).chi2(np.full(4, 0.5)).ndf == 2
    upper = build_result(scale).interval(0.95)[1].ravel()
    assert_allclose(upper, scale * (VALUES + 1.959964 * np.sqrt(np.diag(COV))))


def test_chi2_of_density_merges_finer_prediction():
    density = build_result(binning=[0, 2, 4, 6, 8]).density()
    assert density.chi2(density.hist) == 0
    finer = hu.read_prediction((np.repeat(density.values, 2), np.arange(9.0)), density=True)
    assert density.chi2(finer) == 0


def test_irregular_binning_is_normalized_projected_and_rebinned():
    sliced = build_result(binning=hu.Binning.sliced(AXES[0], [[0, 1, 2, 5], [0, 5]], name="m"))
    assert_allclose(sliced.density().values, VALUES / [1, 1, 3, 10])
    assert_allclose(sliced.normalized(per="pt").density().values, [1 / 6, 2 / 6, 1 / 6, 1 / 5])
    assert_allclose(sliced.project("pt").values, [60, 40])
    assert_allclose(sliced.project("m").cov, [[COV.sum()]])
    assert_allclose(
        sliced.rebin(sliced.binning.merged({"pt": (0, 1), "m": (0, 2)})).values, [30, 30, 40]
    )
    assert sliced.slices()["0 ≤ pt < 1"].hist.axes[0].edges.tolist() == [0, 1, 2, 5]


def test_derived_results_skip_unconstrained_bin_with_warning():
    result = build_result_with_unconstrained_bin()
    assert_allclose(result.values, [[10, np.nan], [30, 40]])
    assert_allclose(result.cov, np.diag([10, np.inf, 30, 40]))
    assert_allclose(result.interval()[1][0], [10 + 10**0.5, np.inf], rtol=1e-4)
    assert_allclose(result.cross_section(10, 0.1).errors[0], [0.11**0.5, np.inf])
    first, second = result.slices().values()
    assert (first.diagnostics["unconstrained"], second.diagnostics["unconstrained"]) == ([1], [])
    with pytest.warns(hu.UnfoldingWarning, match=r"skips .* \[1\]"):
        assert_allclose(result.normalized().values, [[1 / 8, np.nan], [3 / 8, 4 / 8]])
        assert_allclose(result.project(1).errors ** 2, [40, 40])
        assert result.project(1).diagnostics["skipped"] == [1]
        assert_allclose(result.project(1, 0).values, [[10, 30], [np.nan, 40]])
        assert result.chi2(result.hist) == 0
        chi2 = result.chi2([[20, np.nan], [30, 40]])
    assert (chi2, chi2.ndf) == (pytest.approx(10), 3)


@pytest.mark.parametrize("case", ["density", "normalized", "per slice", "shape", "shape in slices"])
def test_convert_prediction_applies_the_formula_of_the_result(case):
    derive, formula = CASES[case]
    prediction = np.array([3.0, 1, 4, 1.5])
    converted = convert_prediction(
        derive(build_result()), hu.read_prediction(prediction, density=False)
    ).values
    assert_allclose(converted, formula(prediction.reshape(2, 2)).ravel())
