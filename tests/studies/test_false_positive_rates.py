import numpy as np
import pytest
from scipy import stats

import hepunfold as hu
from hepunfold import studies
from tests.cases.reports import (
    FINE_PT_AXIS,
    simulate_data,
    simulate_response,
)


def compute_toy_p_values(
    study,
    method,
    toy_count,
    simulated_count=30_000,
    observed_count=20_000,
    options=None,
    **detector_options,
):
    p_values = []
    for seed in range(toy_count):
        response = simulate_response(1000 + seed, simulated_count, **detector_options)
        unfolder = hu.Unfolder(response, method, seed=seed, **(options or {}))
        p_values.append(
            study(unfolder, simulate_data(5000 + seed, observed_count, **detector_options)).p_value
        )
    return np.array(p_values)


@pytest.mark.parametrize(
    ("study", "method"), [(studies.closure, "ibu"), (studies.refolding, "invert")]
)
def test_p_values_are_uniform_under_null_hypothesis(study, method):
    assert (
        stats.kstest(
            compute_toy_p_values(study, method, 80, measured=FINE_PT_AXIS), "uniform"
        ).pvalue
        > 0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize("study", [studies.closure, studies.refolding])
@pytest.mark.parametrize(
    ("method", "toy_count", "case"),
    [
        ("ibu", 300, {"weighted": True}),
        ("ibu", 300, {"simulated_count": 20_000, "observed_count": 100_000}),
        ("ibu", 300, {"options": {"fake_model": "bin"}}),
        ("svd", 200, {}),
        ("tikhonov", 200, {}),
        ("profile", 200, {}),
        ("fbu", 200, {"options": {"samples": 2000}}),
    ],
)
@pytest.mark.exhaustive
def test_false_positive_rate_equals_level(study, method, toy_count, case):
    p_values = compute_toy_p_values(study, method, toy_count, measured=FINE_PT_AXIS, **case)
    assert stats.binomtest(int(np.sum(p_values < 0.1)), toy_count, 0.1).pvalue > 0.001
    assert stats.binomtest(int(np.sum(p_values < 0.01)), toy_count, 0.01, "greater").pvalue > 0.001


@pytest.mark.slow
@pytest.mark.parametrize("study", [studies.closure, studies.refolding])
def test_false_positive_rate_is_bounded_at_low_counts(study):
    p_values = compute_toy_p_values(study, "ibu", 400, 5000, 300, measured=FINE_PT_AXIS)
    assert stats.binomtest(int(np.sum(p_values < 0.01)), 400, 0.01, "greater").pvalue > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ibu", "invert", "svd", "profile"])
def test_unbiased_methods_pass_bottom_line_and_comparison(method):
    failures = np.zeros(2)
    for seed in range(100):
        unfolder, data = (
            hu.Unfolder(simulate_response(seed, 30_000), method),
            simulate_data(500 + seed, slope=37),
        )
        failures[0] += not studies.bottom_line(unfolder, data).passed
        failures[1] += not studies.compare(unfolder, data, methods=["ibu", "invert"]).passed
    assert failures.max() <= 2
