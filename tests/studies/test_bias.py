import numpy as np
import pytest

import hepunfold as hu
from hepunfold import studies
from hepunfold.response import MigrationCounts
from tests.cases.reports import (
    PT_AXIS,
    simulate_data,
    simulate_response,
)
from tests.cases.toy_problems import (
    assert_not_inflated,
    build_excess_problem,
    compute_unbiased_errors,
    draw_response,
    stack_bins,
)

STUDY_NAMES = ["closure", "refolding", "bottom_line", "stress", "prior_dependence", "compare"]
RESPONSE = simulate_response(1)
DATA = simulate_data(2, slope=35)
TWO_BIN_MATRIX = np.array([[0.8, 0.2], [0.2, 0.8]])


def test_stress_matches_analytic_bias_of_one_iteration():
    unfolder = hu.Unfolder(
        hu.Response.from_matrix(TWO_BIN_MATRIX, truth=[1e4, 1e4]),
        "ibu",
        iterations=1,
        bias_uncertainty=False,
    )
    study = studies.stress(unfolder, [1e4, 1e4])
    # From a flat prior one iteration gives P' P t, which retains 0.6^2 of a slope of 2000.
    assert study.biases["rising"] == pytest.approx([1280, -1280])
    assert not study.passed
    assert studies.stress(unfolder.replace(bias_uncertainty=True), [1e4, 1e4]).passed
    exact = studies.stress(unfolder.replace(method="invert"), [1e4, 1e4])
    assert exact.passed
    assert exact.largest < 1e-9


def test_stress_accepts_spectrum_function_and_response_as_shape():
    unfolder, centers = hu.Unfolder(RESPONSE, "ibu"), PT_AXIS.centers
    spectrum = RESPONSE.truth.values() * (1 + centers / 100)
    sumw = RESPONSE.simulation.sumw * np.append(1 + centers / 100, 1)
    sumw[:-1, -1] *= sumw[:-1, :-1].sum(1) / RESPONSE.simulation.matched_measured
    binning = RESPONSE.truth_binning
    response = hu.Response.from_simulation(
        binning, binning, MigrationCounts.from_padded(sumw, sumw)
    )
    shapes = {"spectrum": 7 * spectrum, "function": lambda pt: 1 + pt / 100, "response": response}
    biases = studies.stress(unfolder, DATA, shapes=shapes).biases
    assert np.abs(biases["spectrum"]).max() > 1
    np.testing.assert_allclose(biases["function"], biases["spectrum"], atol=1e-5)
    # A response has its own shape inside the bins, which here is the simulated one.
    truth = spectrum * DATA.values().sum() / RESPONSE.fold(spectrum, fakes=True).sum()
    expected = unfolder.unfold(RESPONSE.fold(truth, fakes=True)).values - truth
    np.testing.assert_allclose(biases["response"], expected, atol=1e-5)


def test_non_closure_recovers_bias_of_true_spectrum():
    response = simulate_response(1, 400_000, resolution=10)
    truth = response.truth.values() * np.exp(-np.linspace(-1, 1, 8) * 0.4)
    data = hu.Unfolder(response, "profile").fold(truth)
    unfolder = hu.Unfolder(response, "ibu", iterations=2)
    study, values = studies.non_closure(unfolder, data), unfolder.unfold(data).values
    assert study.truth == pytest.approx(truth, rel=1e-3)
    assert study.relative == pytest.approx(values / truth - 1, abs=1e-4)
    assert np.abs(study.relative).max() > 0.01


def test_prior_dependence_matches_ibu_prior_option():
    unfolder, prior = hu.Unfolder(RESPONSE, "ibu", iterations=1), np.arange(1.0, 9)
    study = studies.prior_dependence(unfolder, DATA, shapes={"linear": prior, "flat": "flat"})
    for name, option in {"linear": prior, "flat": "flat"}.items():
        expected = unfolder.replace(prior=option).unfold(DATA).values - unfolder.unfold(DATA).values
        assert study.shifts[name] == pytest.approx(expected)
    assert not study.passed
    assert studies.prior_dependence(unfolder.replace(method="invert"), DATA).largest < 1e-9


@pytest.mark.parametrize("method", ["ibu", "fbu", "profile"])
def test_with_uncertainty_adds_outer_product_of_shift(method):
    study = studies.non_closure(hu.Unfolder(RESPONSE, "ibu", iterations=1), DATA)
    before = hu.Unfolder(RESPONSE, method).unfold(DATA)
    after = studies.with_uncertainty(before, study)
    assert after.values == pytest.approx(before.values)
    assert after.cov == pytest.approx(before.cov + np.outer(study.shift, study.shift))
    lower, upper = after.interval()
    assert (upper - lower) / 2 == pytest.approx(after.errors, rel=0.04)
    with pytest.raises(hu.InputError, match="before normalizing"):
        studies.with_uncertainty(before.normalized(), study)


def test_stress_uses_regularization_selected_on_data():
    # The selected tau depends on the errors of the background.
    background = simulate_response(3, 50).measured * 20
    unfolder, data = hu.Unfolder(RESPONSE, "tikhonov", background=background), DATA + background
    fixed_unfolder = unfolder.replace(tau=unfolder.unfold(data).diagnostics["tau"])
    assert studies.stress(unfolder, data).largest == studies.stress(fixed_unfolder, data).largest


def test_stress_finds_bias_at_narrow_excess_in_data(rng):
    matrix, simulated, truth = build_excess_problem()
    simulated, truth = 10 * simulated, 10 * truth  # the data then resolve the excess
    response, data = hu.Response.from_matrix(matrix, truth=simulated), rng.poisson(matrix @ truth)
    unfolder = hu.Unfolder(response, "ibu", bias_uncertainty=False)
    expected_bias = unfolder.unfold(matrix @ truth).values[6] - truth[6]

    study = studies.stress(unfolder, data, size=0.01)

    assert study.passed is False
    assert study.biases["like the data"][6] == pytest.approx(expected_bias, rel=0.3)
    assert studies.stress(unfolder, rng.poisson(matrix @ simulated), size=0.01).passed
    assert studies.stress(unfolder.replace(bias_uncertainty=True), data).largest < study.largest / 3


@pytest.mark.slow
def test_studies_detect_bias(rng):
    """Either the total error covers the truth within 3 sigma or a study fails."""
    matrix, simulated, truth = build_excess_problem()

    def run_toy(method):
        unfolder = hu.Unfolder(draw_response(rng, matrix, 10 * simulated), method)
        data = rng.poisson(matrix @ truth)
        outcomes = (getattr(studies, name)(unfolder, data) for name in STUDY_NAMES)
        return unfolder.unfold(data), all(study.passed in (True, None) for study in outcomes)

    results, has_passed = zip(*(run_toy("ibu") for _ in range(30)), strict=True)
    values, errors = stack_bins(results)
    pulls = ((values - truth) / errors)[:, 6]
    assert np.sum(~(np.abs(pulls) <= 3) & has_passed) <= 3
    assert_not_inflated(errors, compute_unbiased_errors(matrix, truth))
    assert sum(run_toy("invert")[1] for _ in range(20)) >= 14
