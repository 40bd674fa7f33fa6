"""Profile-likelihood intervals, scans and contours, against Minuit and exact results."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import xlogy
from scipy.stats import chi2

import hepunfold as hu
from hepunfold.likelihood import newton_profile
from hepunfold.likelihood.profile import ProfileLikelihood
from tests.cases.coverage import build_case, build_migration_matrix, build_response
from tests.cases.profile import (
    EXPECTED_COUNTS,
    MATRIX,
    SYSTEMATIC_COUNT,
    TRUTH,
    build_unfolder,
    build_unfolder_with_systematics,
    draw_counts,
    fit_systematics_with_minuit,
    fit_with_minuit,
    maximize_likelihood,
)

DATA = draw_counts(EXPECTED_COUNTS)
EXACT_ONE_SIGMA = 0.682689492


@pytest.fixture(scope="module", params=["minuit", "newton"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def result(backend):
    return build_unfolder_with_systematics(interval_backend=backend).unfold(DATA)


@pytest.fixture(scope="module")
def minuit():
    return fit_systematics_with_minuit(DATA)


def compute_minos_limits(minuit):
    """Return the MINOS intervals as [lower or upper, parameter]."""
    errors = np.array([[error.lower, error.upper] for error in minuit.minos().merrors.values()])
    return errors.T + minuit.values


@pytest.fixture(scope="module")
def minos_limits(minuit):
    return compute_minos_limits(minuit)


def test_intervals_match_minos(result, minuit, minos_limits):
    errors = np.array(minuit.errors)[SYSTEMATIC_COUNT:]
    expected_limits = minos_limits[:, SYSTEMATIC_COUNT:]

    assert np.abs((result.interval() - expected_limits) / errors).max() < 0.01


@pytest.mark.parametrize(("parameter", "minuit_name"), [(9, "x12"), ("rate", "x2")])
def test_scan_matches_mnprofile(result, minuit, parameter, minuit_name):
    values, deviances = result.scan(parameter, points=7, sigmas=2)

    expected_deviances = minuit.mnprofile(minuit_name, grid=values)[1] - minuit.fval
    np.testing.assert_allclose(deviances, expected_deviances, atol=2e-3)
    np.testing.assert_allclose(deviances[[0, -1]], 4, atol=1e-3)


def test_contour_is_closed_curve_of_constant_deviance(backend):
    matrix, data = np.array([[0.8, 0.2], [0.2, 0.8]]), np.array([30.0, 50.0])

    curve = build_unfolder(matrix, interval_backend=backend).unfold(data).contour(0, 1, 0.9)

    expected_counts = curve @ matrix.T
    deviances = 2 * (expected_counts - data + data * np.log(data / expected_counts)).sum(1)
    # mncontour finds each radius to 0.05%, and thus the deviance to 0.1%.
    tolerance = {"minuit": 4.6e-3, "newton": 1e-3}[backend]
    np.testing.assert_allclose(deviances, -2 * np.log(0.1), atol=tolerance)
    angles = np.unwrap(np.arctan2(*(curve - curve.mean(0)).T))
    assert abs(angles[-1] - angles[0]) == pytest.approx(2 * np.pi)


@pytest.mark.parametrize("level", [0.01, EXACT_ONE_SIGMA, 0.95, 0.999999])
def test_diagonal_response_gives_poisson_likelihood_intervals(level, backend):
    data, max_deviance, efficiency = np.array([0.0, 1.0, 7.0, 1e6]), chi2.ppf(level, 1), 0.5

    def compute_excess_deviance(mean, count):
        return 2 * (mean - count - count * np.log(mean / count)) - max_deviance

    result = build_unfolder(efficiency * np.eye(4), interval_backend=backend).unfold(data)
    limits = efficiency * np.transpose(result.interval(level))

    assert result.values[0] == 0
    assert limits[0].tolist() == [0, pytest.approx(max_deviance / 2, rel=2e-3)]
    assert result.diagnostics["at_bound"] == [0]
    assert 1 < result.errors[0] < 3  # about one event, divided by the efficiency
    for count, bin_limits in zip(data[1:], limits[1:], strict=True):
        lower = brentq(compute_excess_deviance, 1e-12, count, args=(count,))
        upper = brentq(compute_excess_deviance, count, 100 * count, args=(count,))
        np.testing.assert_allclose(bin_limits - count, [lower - count, upper - count], rtol=2e-3)


def test_intervals_match_minos_with_bins_at_bound(backend):
    matrix, truth = build_migration_matrix(0.6), 30 * np.exp(-np.arange(10) / 2.5)
    data = draw_counts(matrix @ truth, seed=3)
    minuit = fit_with_minuit(data, lambda theta, spectrum: matrix @ spectrum, truth)

    result = build_unfolder(matrix, interval_backend=backend).unfold(data)
    lower, upper = result.interval()

    assert result.diagnostics["at_bound"]
    assert np.abs(([lower, upper] - compute_minos_limits(minuit)) / (upper - lower)).max() < 0.02


def test_interval_contains_truth_if_and_only_if_deviance_is_below_one():
    """The undercoverage at low counts, 58% in a bin of one event, is thus the definition's."""
    matrix, (_, _, truth, _) = build_migration_matrix(0.45), build_case("low counts")
    datasets = draw_counts(np.tile(matrix @ truth, (40, 1)))

    def maximize_log_likelihood(fixed_bins):
        spectra = np.tile(truth, (len(datasets), 1))
        for _ in range(2000):  # expectation maximization
            spectra *= datasets / np.maximum(spectra @ matrix.T, 1e-300) @ matrix / matrix.sum(0)
            spectra[:, fixed_bins] = truth[fixed_bins]
        return (xlogy(datasets, spectra @ matrix.T) - spectra @ matrix.T).sum(1)

    profiled = np.array([maximize_log_likelihood([index]) for index in range(truth.size)])
    deviances = 2 * (maximize_log_likelihood([]) - profiled).T

    unfolder = build_unfolder(matrix, interval_backend="newton")
    intervals = [unfolder.unfold(data).interval() for data in datasets]

    lower, upper = np.swapaxes(intervals, 0, 1)
    is_covered, is_unambiguous = (lower <= truth) & (truth <= upper), np.abs(deviances - 1) > 0.005
    np.testing.assert_array_equal(is_covered[is_unambiguous], deviances[is_unambiguous] < 1)


@pytest.mark.parametrize("total", [1e2, 1e5, 1e11])
def test_intervals_span_range_of_degenerate_direction(total):
    result = build_unfolder(np.full((2, 2), 0.5)).unfold([total / 2, total / 2])
    lower, upper = result.interval()

    assert result.diagnostics["degenerate"] == [0, 1]
    assert result.diagnostics["ndf"] == pytest.approx(1, abs=0.05)
    np.testing.assert_array_equal(lower, 0)
    np.testing.assert_allclose(upper - total, np.sqrt(total), rtol=0.05)
    np.testing.assert_allclose(result.errors, total / 2, rtol=0.4)
    assert result.rebin(2).errors == pytest.approx(np.sqrt(total), rel=0.02)


def test_luminosity_dominates_intervals_at_billion_events():
    unfolder = build_unfolder_with_systematics(background_scale=1e6)

    result = unfolder.unfold(draw_counts(1e6 * EXPECTED_COUNTS))
    lower, upper = result.interval(EXACT_ONE_SIGMA)

    # The data constrain all else, so t is proportional to 1 / (1 + 0.05 theta).
    np.testing.assert_allclose(lower / result.values, 1 / 1.05, rtol=2e-3)
    np.testing.assert_allclose(upper / result.values, 1 / 0.95, rtol=2e-3)


@pytest.mark.parametrize("seed", range(8))
def test_interval_limits_have_unit_deviance_in_random_problems(seed):
    rng = np.random.default_rng(seed)
    resolution, luminosity = [0.4, 1.5][seed % 2], [1e-2, 1e1, 1e5, 1e9][seed // 2]
    matrix = build_migration_matrix(resolution, measured_bin_count=rng.choice([7, 10, 20]))
    truth, slope_shift = luminosity * TRUTH, 0.1 * np.linspace(-1, 1, len(matrix))[:, None]
    systematics = [
        hu.Systematic("lumi", scale=0.05),
        hu.Systematic("slope", response=hu.Response.from_matrix(matrix * (1 + slope_shift))),
    ]
    unfolder = hu.Unfolder(
        build_response(matrix, truth, 0.01),
        "profile",
        systematics=systematics,
        interval_backend="newton",
    )

    result = unfolder.unfold(draw_counts(matrix @ truth, seed))
    lower, upper = result.interval(EXACT_ONE_SIGMA)

    assert np.all((lower >= 0) & (lower <= result.values) & (result.values < upper))
    for index in rng.choice(truth.size, 2):
        lower_deviance, upper_deviance = result.scan(index, values=[lower[index], upper[index]])[1]
        assert upper_deviance == pytest.approx(1, abs=5e-3)
        if lower[index] > 0:
            assert lower_deviance == pytest.approx(1, abs=5e-3)
        else:
            assert lower_deviance < 1


def test_intervals_survive_pickling_and_saving(backend, tmp_path):
    result = build_unfolder(MATRIX, interval_backend=backend).unfold(DATA)
    result.interval()
    unpickled_result = pickle.loads(pickle.dumps(result))
    hu.save(result, tmp_path / "result.root")

    np.testing.assert_allclose(unpickled_result.interval(0.9), result.interval(0.9))
    np.testing.assert_allclose(hu.load(tmp_path / "result.root").interval(), result.interval())


@pytest.mark.parametrize(
    ("call_method", "message"),
    [
        (lambda result: result.scan("lumy"), "Did you mean 'lumi'"),
        (lambda result: result.scan(10), "from 0 to 9"),
        (lambda result: result.scan(0, values=[-1.0]), "not negative"),
        (lambda result: result.scan(0, points=10**9), "points"),
        (lambda result: result.scan(0, sigmas=0), "sigmas"),
        (lambda result: result.contour(1, 1), "different"),
        (lambda result: result.contour(0, 1, 68), "probability"),
    ],
)
def test_invalid_scan_or_contour_raises_input_error(result, call_method, message):
    with pytest.raises(hu.InputError, match=message):
        call_method(result)


def test_scan_above_the_maximum_raises():
    fit = maximize_likelihood(build_unfolder_with_systematics(), DATA)
    profile = ProfileLikelihood(replace(fit, point=1.05 * fit.point))

    with pytest.raises(hu.FitError, match="several maxima"):
        profile.scan(0, values=[TRUTH[0]], points=2, sigmas=1)


def test_limit_on_the_wrong_side_raises(monkeypatch):
    """A solver that leaves the maximum's basin can converge to the opposite extremum."""
    fit = maximize_likelihood(build_unfolder(MATRIX), DATA)
    solve = newton_profile.maximize_log_posterior

    def solve_opposite_side(*arguments):
        points, converged = solve(*arguments)
        return np.roll(points, len(points) // 2, axis=0), converged

    monkeypatch.setattr(newton_profile, "maximize_log_posterior", solve_opposite_side)
    with pytest.raises(hu.FitError, match="wrong side"):
        ProfileLikelihood(fit).compute_interval(0.9)
