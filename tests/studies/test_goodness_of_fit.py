import numpy as np
import pytest

import hepunfold as hu
from hepunfold import studies
from hepunfold.response import MigrationCounts
from tests.cases.reports import (
    FINE_PT_AXIS,
    simulate_response,
)
from tests.cases.toy_problems import build_excess_problem

TWO_BIN_MATRIX = np.array([[0.8, 0.2], [0.2, 0.8]])


@pytest.mark.parametrize("method", ["ibu", "fbu", "profile"])
def test_refolding_fails_for_wrong_response_without_systematic(method):
    response = simulate_response(1, 400_000, measured=FINE_PT_AXIS)
    efficiency_factors = 1 + 0.04 * (-1) ** np.arange(25)[:, None]
    simulation = MigrationCounts.from_padded(
        response.simulation.sumw * efficiency_factors, response.simulation.sumw2
    )
    true_response = hu.Response.from_simulation(
        response.measured_binning, response.truth_binning, simulation
    )
    data = np.random.default_rng(0).poisson(simulation.measured / 2)
    options = {"iterations": 30} if method == "ibu" else {}
    assert not studies.refolding(hu.Unfolder(response, method, **options), data).passed
    systematics = [hu.Systematic("alternating efficiency", response=true_response)]
    assert studies.refolding(
        hu.Unfolder(response, method, systematics=systematics, **options), data
    ).passed


def test_bottom_line_passes_for_inverse_and_fails_for_one_iteration():
    response = hu.Response.from_matrix(TWO_BIN_MATRIX, truth=[1000, 1000])
    study = studies.bottom_line(hu.Unfolder(response, "invert"), [900, 1100])
    assert study.chi2_measured == pytest.approx([100**2 / 900 + 100**2 / 1100])
    assert study.chi2_unfolded == pytest.approx(study.chi2_measured, rel=0.005)
    # The data equal the folded model. One iteration remains near the prior, with small errors.
    biased = hu.Unfolder(response, "ibu", iterations=1, bias_uncertainty=False)
    study = studies.bottom_line(biased, [700, 1300], prediction=[500, 1500])
    assert study.chi2_measured == pytest.approx([0], abs=1e-20)
    assert not study.passed


@pytest.mark.parametrize("method", ["invert", "profile", "fbu"])
def test_refolding_without_degrees_of_freedom_is_not_tested(method):
    response = hu.Response.from_matrix(TWO_BIN_MATRIX, truth=[1000, 1000])
    study = studies.refolding(hu.Unfolder(response, method), [900, 1100])
    assert (study.passed, study.verdict, study.ndf) == (None, "not tested", 0)
    assert "[not tested]" in str(study)


@pytest.mark.parametrize("study", [studies.bottom_line, studies.stress, studies.prior_dependence])
def test_shape_of_one_bin_is_not_tested(study):
    unfolder = hu.Unfolder(hu.Response.from_matrix([[0.5]], truth=[100]), "ibu")
    assert study(unfolder, [400]).verdict == "not tested"


def test_refolding_fails_for_bias_that_errors_omit_or_that_dominates():
    matrix, simulated, truth = build_excess_problem()
    unfolder = hu.Unfolder(hu.Response.from_matrix(matrix, truth=simulated), "ibu", iterations=2)
    data = 2 * matrix @ truth
    assert studies.refolding(unfolder, data).passed
    study = studies.refolding(unfolder.replace(bias_uncertainty=False), data)
    assert study.passed is False
    assert "regularization is too strong" in study.summary
    assert studies.refolding(unfolder, 100 * matrix @ truth).passed is False


def test_mismatch_is_not_attributed_to_regularization_or_prior():
    matrix = [[0.5, 0.1], [0.2, 0.2], [0.1, 0.5]]
    response = hu.Response.from_matrix(matrix, truth=[1e4, 1e4])
    unfolder = hu.Unfolder(response, "ibu", iterations=1, bias_uncertainty=False)
    for study in (studies.refolding, studies.stress, studies.prior_dependence):
        outcome = study(unfolder, [7000, 2000, 6000])
        assert outcome.passed is False
        assert "No truth spectrum describes the data" in outcome.summary
