"""Toys redraw the noise of the variations."""

import hist
import numpy as np
import pytest

import hepunfold as hu
from hepunfold.studies.toys import prepare_toys
from tests.cases.toy_problems import build_matrix, draw_events, draw_response

pytestmark = pytest.mark.filterwarnings("ignore::hepunfold.UnfoldingWarning")

TRUTH = 20_000 * np.exp(-np.arange(5) / 2)
MATRIX = build_matrix(5, 30, 0.4)
EDGES = np.linspace(20, 120, 31), np.linspace(20, 120, 6)


def compute_correlation(toys):
    """Return the mean over bins of the correlation in `toys`, [toy, nominal or varied, bin]."""
    residuals = np.array(toys) - np.mean(toys, 0)
    return np.mean(np.mean(residuals.prod(1), 0) / residuals.std(0).prod(0))


@pytest.mark.parametrize(
    ("kind", "limits"),
    [("independent", (-0.1, 0.1)), ("shifted", (0.7, 0.97)), ("rescaled", (0.999, 1.001))],
)
def test_varied_response_is_correlated_as_far_as_it_shares_events(rng, kind, limits):
    measured, truth = draw_events(rng, 50_000, 0, 30)
    columns = {
        "independent": draw_events(rng, 50_000, 0, 30, 1.005),
        "shifted": (1.005 * measured, truth),
        "rescaled": (measured, truth, 1.05),
    }[kind]
    nominal = hu.Response.empty(*EDGES).fill(measured, truth)
    systematic = hu.Systematic("a", response=hu.Response.empty(*EDGES).fill(*columns))
    _, generator = prepare_toys(
        hu.Unfolder(nominal, "ibu", systematics=systematic), None, None, None
    )

    toys = []
    for _ in range(100):
        problem, _ = generator.draw_inputs(rng)
        varied = problem.systematics[0].variations[0].simulations[0]
        toys.append([problem.simulated_measured, varied.measured])

    assert limits[0] < compute_correlation(toys) < limits[1]
    variances = systematic.response.measured.variances()
    assert np.mean(np.var(toys, 0)[1] / variances) == pytest.approx(1, abs=0.1)


def test_independent_background_and_data_are_redrawn(rng):
    nominal, varied = (
        hist.new.Reg(30, 0, 30).Weight().fill(rng.uniform(0, 30, rng.poisson(count)), weight=0.5)
        for count in (20_000, 22_000)
    )
    data, varied_data = rng.poisson(MATRIX @ TRUTH + 333, (2, 30))
    unfolder = hu.Unfolder(
        hu.Response.from_matrix(MATRIX, truth=TRUTH),
        "ibu",
        background=nominal,
        systematics=[hu.Systematic("a", background=varied, data=varied_data)],
    )
    _, generator = prepare_toys(unfolder, data, None, TRUTH)

    backgrounds, datasets = [], []
    for _ in range(100):
        problem, toy_data = generator.draw_inputs(rng, ["data", "background"])
        (variation,) = problem.systematics[0].variations
        backgrounds.append([problem.background.values, variation.backgrounds["background"]])
        datasets.append([toy_data.values, variation.data[0]])

    assert compute_correlation(backgrounds) == pytest.approx(0, abs=0.1)
    assert compute_correlation(datasets) == pytest.approx(0, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("constrain", [None, True])
def test_coverage_fails_only_if_noise_is_fitted(rng, constrain):
    nominal, varied = (draw_response(rng, scale * MATRIX, 2 * TRUTH) for scale in (1, 1.1))
    systematic = hu.Systematic("efficiency", response=varied, constrain=constrain)
    unfolder = hu.Unfolder(nominal, "profile", systematics=systematic)
    study = hu.studies.coverage(unfolder, truth=TRUTH, toys=60)
    assert study.passed == (constrain is None)
