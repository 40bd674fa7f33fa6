from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.stats import poisson

import hepunfold as hu
from tests.cases.coverage import (
    WELL_CONDITIONED_CASES,
    build_histogram,
    build_migration_matrix,
    build_response,
    measure_coverage,
)

MATRIX, TRUTH = build_migration_matrix(0.4), np.linspace(3000, 1000, 10)
EXACT_RESPONSE = hu.Response.from_matrix(MATRIX, truth=TRUTH)


def assert_nominal_coverage(study, sigmas=3.5):
    assert abs(study.pooled_pull_width - 1) < sigmas * study.pooled_pull_width_error
    assert abs(study.pooled_coverage - 0.6827) < sigmas * study.pooled_coverage_error
    assert study.passed
    assert not study.failures


@pytest.mark.slow
@pytest.mark.parametrize("name", WELL_CONDITIONED_CASES)
@pytest.mark.parametrize("method", ["fbu", "profile", "invert"])
@pytest.mark.exhaustive
def test_methods_cover_on_well_conditioned_problems(name, method):
    study = measure_coverage(name, method, 400)
    assert 0.93 < study.pooled_pull_width < 1.07
    assert study.pooled_coverage == pytest.approx(0.68, abs=0.03)
    assert not study.failures


@pytest.mark.slow
def test_npu_covers_with_systematics():
    assert_nominal_coverage(measure_coverage("systematics", "npu", 200))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fbu", "profile", "invert", "ibu"])
@pytest.mark.parametrize(("event_count", "distortion"), [(10, "wave"), (1000, "bump")])
def test_methods_cover_truth_that_differs_from_simulation(method, event_count, distortion):
    study = measure_coverage(event_count, method, 100, distortion=distortion)
    assert 0.62 <= study.pooled_coverage <= (1 if method == "ibu" else 0.75)
    assert np.abs([study.total_pull_mean, *study.pair_pull_mean]).max() < 1


def test_standard_errors_match_independent_gaussian_pulls():
    unfolder = hu.Unfolder(hu.Response.from_matrix(np.eye(10)), "invert")
    study = hu.studies.coverage(unfolder, truth=np.full(10, 1e4), toys=400)
    assert_nominal_coverage(study)
    assert study.bias_error.mean() == pytest.approx(100 / 20, rel=0.05)
    assert study.pull_width_error.mean() == pytest.approx(800**-0.5, rel=0.1)
    assert study.pooled_coverage_error == pytest.approx(np.sqrt(0.683 * 0.317 / 4000), rel=0.1)
    assert "coverage" in str(study)
    assert study.plot(Figure()).axes


def test_pulls_of_sums_match_half_normal_posteriors():
    response = hu.Response.from_matrix(np.eye(4))
    truth = np.full(4, 1e4)
    study = hu.studies.coverage(
        hu.Unfolder(response, "fbu", bounds=(truth, None)), truth=truth, toys=10, redraw=[]
    )
    pull = np.sqrt(2 / (np.pi - 2))
    assert study.pair_pull_mean == pytest.approx(np.full(3, np.sqrt(2) * pull), rel=0.03)
    assert study.total_pull_mean == pytest.approx(2 * pull, rel=0.03)


def test_coverage_at_low_counts_matches_poisson_sum():
    unfolder = hu.Unfolder(hu.Response.from_matrix(np.eye(10)), "invert")
    study = hu.studies.coverage(unfolder, truth=np.full(10, 2.5), toys=300)
    counts = np.arange(30)
    expected_coverage = poisson.pmf(counts, 2.5) @ (np.abs(counts - 2.5) <= np.sqrt(counts))
    assert abs(study.pooled_coverage - expected_coverage) < 3 * study.pooled_coverage_error


def test_coverage_detects_missing_and_overestimated_response_errors():
    study = measure_coverage("simulation as small as the data", "invert", 150, response_errors=None)
    assert study.passed is False
    assert study.pooled_pull_width > 1.15
    name = "nearly diagonal, fully efficient"
    assert measure_coverage(name, "invert", 150, response_errors="cells").pooled_pull_width < 0.8


def test_coverage_fails_for_biased_method_and_matches_asimov_bias():
    truth = TRUTH * (1 + 0.3 * np.cos(2 * np.arange(10)))
    unfolder = hu.Unfolder(EXACT_RESPONSE, "ibu", iterations=1, bias_uncertainty=False)
    study = hu.studies.coverage(unfolder, truth=truth, toys=100)
    bias = unfolder.unfold(MATRIX @ truth).values - truth
    assert study.passed is False
    assert np.all(np.abs(study.bias - bias) < 4 * study.bias_error)


@pytest.mark.parametrize("kind", ["correlated", "picobarns", "varied data", "subtract", "channels"])
def test_coverage_is_nominal_for_each_input_kind(kind):
    mean, response, options = MATRIX @ TRUTH, EXACT_RESPONSE, {}
    data, cov = mean, None
    if kind == "correlated":
        cov = np.diag(2 * mean) + np.outer(0.02 * mean, 0.02 * mean)
    elif kind == "picobarns":
        response, data = (
            build_response(MATRIX, 1e-30 * TRUTH, 1e-30),
            build_histogram(1e-30 * mean, 3e-30),
        )
    elif kind == "varied data":
        options["systematics"] = [hu.Systematic("trigger", data=mean * np.linspace(0.95, 1.05, 10))]
    elif kind == "subtract":
        response = build_response(MATRIX, TRUTH, 0.1, np.full(10, 100.0))
        options["fake_model"] = "subtract"
    else:
        response = {
            "e": build_response(MATRIX, TRUTH),
            "mu": build_response(build_migration_matrix(0.3, 0.5), TRUTH),
        }
        data = None
    unfolder = hu.Unfolder(response, "profile", **options)
    assert_nominal_coverage(hu.studies.coverage(unfolder, data, cov=cov, toys=80))


def test_coverage_excludes_unconstrained_bins():
    matrix = MATRIX * (np.arange(10) != 3)
    unfolder = hu.Unfolder(hu.Response.from_matrix(matrix, truth=TRUTH), "invert")
    study = hu.studies.coverage(unfolder, toys=50)
    assert np.flatnonzero(np.isnan(study.coverage)).tolist() == [3]
    assert_nominal_coverage(study)


def test_failed_toys_count_as_not_covering():
    unfolder = hu.Unfolder(hu.Response.from_matrix([[1.0]]), "invert")
    study = hu.studies.coverage(unfolder, truth=[1.0], toys=200, level=0.999999)
    assert study.failures == pytest.approx(200 / np.e, abs=20)
    assert study.pooled_coverage == pytest.approx(1 - study.failures / 200)
    assert "could not be unfolded" in str(study)


def test_pulls_do_not_depend_on_executor():
    serial_study = measure_coverage("systematics", "profile", 10)
    for executor in ThreadPoolExecutor(3), ProcessPoolExecutor(1, get_context("spawn")):
        with executor:
            parallel_study = measure_coverage("systematics", "profile", 10, executor)
        np.testing.assert_array_equal(parallel_study.pulls, serial_study.pulls)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"toys": 1}, "toys"),
        ({"level": 68}, "level"),
        ({"redraw": ["dat"]}, "Did you mean 'data'"),
        ({"truth": -TRUTH}, "negative"),
        ({"cov": np.eye(10)}, "data is None"),
    ],
)
def test_invalid_option_raises_input_error(options, message):
    with pytest.raises(hu.InputError, match=message):
        hu.studies.coverage(hu.Unfolder(EXACT_RESPONSE, "invert"), **options)
