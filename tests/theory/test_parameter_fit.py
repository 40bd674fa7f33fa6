import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.parameter_fit.templates import TemplateInterpolation
from tests.cases.large import BandedProblem
from tests.cases.parameter_fits import PULL_CASES, PeakToys
from tests.cases.toy_problems import build_matrix

MATRIX = build_matrix(4, 8, 0.6)
BASIS = 1000 * np.array([[4.0, 3, 2, 1], [-1, 0, 1, 2]])
TRUE_VALUES = {"rate": 10.0, "slope": 3.0}
START = {"rate": 7.0, "slope": 1.0}
SIGNAL = MATRIX @ ([10, 3] @ BASIS)
BACKGROUND = np.geomspace(4000.5, 100.5, 8)
RESPONSE = hu.Response.from_matrix(MATRIX)
UNFOLDER = hu.Unfolder(RESPONSE, "ibu")


def compute_truth(rate, slope):
    return [rate, slope] @ BASIS


def compute_linear_covariance(data_cov, *templates):
    """Return the covariance of a generalized least-squares fit."""
    design = np.column_stack([MATRIX @ BASIS.T, *templates])
    return np.linalg.inv(design.T @ np.linalg.solve(data_cov, design))


def assert_true_values(fit, true_values=TRUE_VALUES):
    pulls = [(fit.values[name] - value) / fit.errors[name] for name, value in true_values.items()]
    assert_allclose(pulls, 0, atol=0.01)


def test_linear_model_has_least_squares_covariance():
    fit = hu.fit_parameters(compute_truth, START, UNFOLDER, SIGNAL)
    assert_true_values(fit)
    assert_allclose(fit.cov, compute_linear_covariance(np.diag(SIGNAL)), rtol=1e-3)
    assert (fit.chi2, fit.chi2.ndf) == (pytest.approx(0, abs=1e-4), 6)
    assert_allclose(fit.folded, SIGNAL, rtol=1e-4)
    assert fit.minuit.parameters == ("rate", "slope")


def test_interval_of_three_counts_is_poisson_profile_interval():
    unfolder = hu.Unfolder(hu.Response.from_matrix([[0.5]]), "invert")
    fit = hu.fit_parameters(lambda count: [2 * count], {"count": 10}, unfolder, [3])
    assert fit.interval()["count"] == pytest.approx((1.58, 5.08), abs=0.01)


def test_fitted_and_propagated_systematics_follow_linear_formulas():
    varied = MATRIX * (1 + 0.01 * np.cos(np.arange(8)))[:, None]
    shift = (varied - MATRIX) @ compute_truth(**TRUE_VALUES)
    fitted, propagated = (
        hu.fit_parameters(
            compute_truth,
            START,
            hu.Unfolder(RESPONSE, "ibu", systematics=[systematic]),
            SIGNAL,
        )
        for systematic in (
            hu.Systematic("wave", response=hu.Response.from_matrix(varied), constrain=constrain)
            for constrain in (True, False)
        )
    )
    expected = compute_linear_covariance(np.diag(SIGNAL) + np.outer(shift, shift))
    assert_allclose(fitted.cov, expected, rtol=0.02)
    statistical_cov = compute_linear_covariance(np.diag(SIGNAL))
    offset = statistical_cov @ (BASIS @ MATRIX.T) @ (shift / SIGNAL)
    assert_allclose(propagated.uncertainties["wave"], np.outer(offset, offset), rtol=0.01)
    assert_allclose(propagated.uncertainties["data"], statistical_cov, rtol=0.01)
    assert (fitted.unfitted, propagated.unfitted) == ((), ("wave",))
    lower, upper = propagated.interval()["slope"]
    assert upper - lower == pytest.approx(2 * propagated.errors["slope"], rel=0.01)

    # Both goodness-of-fit tests allow for a shift of two standard deviations.
    for constrain in True, False:
        systematic = hu.Systematic(
            "wave", response=hu.Response.from_matrix(varied), constrain=constrain
        )
        unfolder = hu.Unfolder(RESPONSE, "ibu", systematics=[systematic])
        fit = hu.fit_parameters(compute_truth, START, unfolder, SIGNAL + 2 * shift)
        covariance = (
            np.diag(SIGNAL) + np.outer(shift, shift) + 1e4 * MATRIX @ BASIS.T @ BASIS @ MATRIX.T
        )
        assert fit.chi2 == pytest.approx(4 * shift @ np.linalg.solve(covariance, shift), rel=0.03)


def test_replicas_give_their_standard_deviation():
    factors = 1 + 0.01 * np.random.default_rng(0).normal(size=30)
    responses = [hu.Response.from_matrix(MATRIX * factor) for factor in factors]
    unfolder = hu.Unfolder(
        RESPONSE, "ibu", systematics=[hu.Systematic.from_replicas("pdf", responses)]
    )
    fit = hu.fit_parameters(compute_truth, START, unfolder, SIGNAL)
    assert fit.uncertainties["pdf"][0, 0] ** 0.5 == pytest.approx(
        10 * factors.std(ddof=1), rel=0.01
    )


def test_free_rate_is_fitted_without_control_region():
    unfolder = hu.Unfolder(
        hu.Response.from_matrix(MATRIX), "ibu", background={"top": BACKGROUND}, free_rates="top"
    )
    data = SIGNAL + 2.5 * BACKGROUND
    fit = hu.fit_parameters(compute_truth, START, unfolder, data)
    expected = compute_linear_covariance(np.diag(data), BACKGROUND)
    assert_true_values(fit)
    assert_allclose(fit.cov, expected[:2, :2], rtol=0.01)
    assert fit.rates["top"] == pytest.approx((2.5, expected[2, 2] ** 0.5), rel=0.01)
    assert (fit.chi2.ndf, dict(fit.pulls)) == (5, {})


def test_channels_with_luminosities_and_control_region():
    unfolder = hu.Unfolder(
        {"first": RESPONSE, "second": RESPONSE, "sideband": None},
        "profile",
        background={"first": {"top": BACKGROUND}, "sideband": {"top": [900.5]}},
        free_rates="top",
        luminosity={("first", "sideband"): 1, "second": 3},
    )
    data = {"first": SIGNAL / 4 + BACKGROUND / 2, "second": 0.75 * SIGNAL, "sideband": [450.25]}
    fit = hu.fit_parameters(compute_truth, START, unfolder, data)
    assert_true_values(fit)
    assert fit.rates["top"][0] == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize("fake_model", ["share", "bin", "subtract"])
def test_folded_model_closes_with_fakes(fake_model):
    counts = np.rint(50 * MATRIX * BASIS[0])
    response = hu.Response(counts, truth=50 * BASIS[0], fakes=np.rint(BACKGROUND))
    unfolder = hu.Unfolder(response, "profile", fake_model=fake_model)
    data = unfolder.fold(compute_truth(**TRUE_VALUES))
    assert_true_values(hu.fit_parameters(compute_truth, START, unfolder, data))


def test_normalization_term_of_covariance_does_not_pull_total_down():
    data = SIGNAL * (1 + 0.02 * (-1) ** np.arange(8))
    cov = np.diag(SIGNAL) + np.outer(0.1 * data, 0.1 * data)
    fit = hu.fit_parameters(compute_truth, START, UNFOLDER, data, cov=cov)
    assert fit.folded.sum() == pytest.approx(data.sum(), rel=0.005)
    assert fit.errors["rate"] == pytest.approx(1, rel=0.02)


def test_model_covariance_is_propagated():
    truth = compute_truth(**TRUE_VALUES)
    fit = hu.fit_parameters(
        compute_truth, START, UNFOLDER, SIGNAL, model_cov=np.outer(0.05 * truth, 0.05 * truth)
    )
    assert_allclose(np.diag(fit.uncertainties["model"]) ** 0.5, [0.5, 0.15], rtol=0.01)


def test_eliminated_statistics_equal_dense_ones(monkeypatch):
    problem = BandedProblem(40, 20, systematic_count=3, simulation_factor=1)
    unfolder, position = problem.build_unfolder("ibu"), np.linspace(-1, 1, 20)

    def run_fit():
        def compute_tilted_truth(rate, tilt):
            return rate * problem.truth * np.exp(tilt * position)

        start = {"rate": 0.8, "tilt": 0.1}
        return hu.fit_parameters(compute_tilted_truth, start, unfolder, problem.draw_data())

    dense = run_fit()
    monkeypatch.setattr("hepunfold.likelihood.model_builder.MAX_DENSE_STAT_COUNT", 0)
    structured = run_fit()
    assert_true_values(structured, dense.values)
    for source, cov in dense.uncertainties.items():
        assert_allclose(np.diag(structured.uncertainties[source]), np.diag(cov), rtol=0.01)


def test_shape_is_corrected_for_any_method():
    toys = PeakToys(event_count=1e6, simulation_factor=1e4, background_fraction=0)
    data = toys.compute_migration(**toys.true_values).sum(1)[1:-1]
    pulls = {}
    for label, method, options in [
        ("profile", "profile", {}),
        ("ibu", "ibu", {}),
        ("off", "profile", {"shape_correction": False}),
    ]:
        unfolder = toys.draw_unfolder(np.random.default_rng(0), method, **options)
        fit = hu.fit_parameters(toys.compute_truth, toys.true_values, unfolder, data)
        pulls[label] = (fit.values["width"] - toys.width) / fit.errors["width"]
    assert pulls["ibu"] == pytest.approx(pulls["profile"])
    assert abs(pulls["profile"]) < 0.3 and abs(pulls["off"]) > 3


@pytest.mark.parametrize(("unit", "origin"), [(1e-38, 0), (1, 1e5)])
def test_errors_do_not_depend_on_units_of_parameters(unit, origin):
    def compute_shifted_truth(rate, slope):
        return compute_truth(rate / unit - origin, slope).astype(np.float32)

    start = {"rate": (7 + origin) * unit, "slope": 1}
    fit = hu.fit_parameters(compute_shifted_truth, start, UNFOLDER, SIGNAL)
    errors = np.diag(compute_linear_covariance(np.diag(SIGNAL))) ** 0.5
    assert_allclose([fit.errors["rate"] / unit, fit.errors["slope"]], errors, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("start", [(1.5, 2, 100), (-1, 0.5, 1e7)])
def test_fit_converges_from_distant_start(start):
    toys, rng = PeakToys(), np.random.default_rng(0)
    inputs = toys.draw_unfolder(rng), toys.draw_data(rng)
    expected = hu.fit_parameters(toys.compute_truth, toys.true_values, *inputs)
    start = dict(zip(toys.true_values, start, strict=True))
    assert_true_values(hu.fit_parameters(toys.compute_truth, start, *inputs), expected.values)


def test_limits_and_fixed_parameters():
    fit = hu.fit_parameters(compute_truth, TRUE_VALUES, UNFOLDER, SIGNAL, fixed="slope")
    assert (fit.values["slope"], fit.errors["slope"], fit.chi2.ndf) == (3, 0, 7)
    assert fit.interval()["slope"] == (3, 3)
    with pytest.warns(hu.UnfoldingWarning, match="limits of .'slope'"):
        fit = hu.fit_parameters(
            compute_truth, START, UNFOLDER, SIGNAL, limits={"slope": (None, 2.9)}
        )
    assert fit.interval()["slope"][1] == pytest.approx(2.9)


def test_fit_survives_saving_and_pickling(tmp_path):
    fit = hu.fit_parameters(lambda rate: compute_truth(rate, 3), {"rate": 7}, UNFOLDER, SIGNAL)
    hu.save(fit, tmp_path / "fit.root")
    for copy in hu.load(tmp_path / "fit.root"), pickle.loads(pickle.dumps(fit)):
        assert (repr(copy), copy.interval()) == (repr(fit), fit.interval())
        assert not hasattr(copy, "minuit")


@pytest.mark.parametrize(
    ("model", "start", "options", "error", "message"),
    [
        (compute_truth, {"rate": 1}, {}, hu.InputError, "slope"),
        (compute_truth, [1, 2], {}, hu.InputError, "start must be"),
        (compute_truth, START, {"fixed": ["slop"]}, hu.InputError, "Did you mean 'slope'"),
        (compute_truth, START, {"limits": {"rate": (8, 9)}}, hu.InputError, "initial value 7"),
        (lambda rate: [rate] * 3, {"rate": 1}, {}, hu.InputError, "truth side"),
        (lambda rate: [np.nan] * 4, {"rate": 1}, {}, hu.InputError, "finite counts"),
        (lambda rate, slope: rate * BASIS[0], START, {}, hu.InputError, "by 'slope' is zero"),
        (lambda rate, slope: rate * slope * BASIS[0], START, {}, hu.FitError, "do not determine"),
    ],
)
def test_invalid_fit_names_its_cause(model, start, options, error, message):
    with pytest.raises(error, match=message):
        hu.fit_parameters(model, start, UNFOLDER, SIGNAL, **options)


def test_template_interpolation_reproduces_polynomials():
    points = np.array([[3.0], [0], [1], [2]])
    weights = TemplateInterpolation(["mass"], points).compute_weights(np.array([1.5]))
    assert weights @ points**3 == pytest.approx(1.5**3)
    grid = np.indices((3, 3)).reshape(2, -1).T
    weights = TemplateInterpolation(["a", "b"], grid).compute_weights(np.array([0.5, 1.7]))
    assert weights @ (grid.prod(1) + grid[:, 0] ** 2) == pytest.approx(0.85 + 0.25)
    with pytest.raises(hu.InputError, match="do not determine"):
        TemplateInterpolation(["a", "b"], grid[:5], degree=2)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("case", PULL_CASES)
def test_pulls_of_toys_have_unit_width(case):
    toys, toy_count, seed = PULL_CASES[case]
    pulls, p_values = toys.measure_pulls(toy_count, seed)
    assert_allclose(pulls.std(0), 1, atol=0.1)
    assert_allclose(pulls.mean(0), 0, atol=0.2)
    assert np.mean(p_values < 0.1) == pytest.approx(0.1, abs=0.04)
