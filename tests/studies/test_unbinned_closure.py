import numpy as np
import pytest
from scipy import stats

import hepunfold as hu
from tests.cases.omnifold import EDGES, SIMULATION, build_omnifold, draw_events

BINS = {"x": EDGES[::2], "y": EDGES[::2]}
SMALL_SIMULATION = draw_events(np.random.default_rng(1), 6000)
MODEL = build_omnifold(SMALL_SIMULATION, iterations=3)


def test_closure_passes_and_compares_with_truth_of_one_half():
    study = hu.studies.omnifold_closure(MODEL, BINS)
    assert isinstance(study, hu.studies.Study) and study.passed
    assert "Closure [passed]" in repr(study) and study.plot().figure
    simulated = np.histogram(
        SMALL_SIMULATION.truth["x"], BINS["x"], weights=SMALL_SIMULATION.weight
    )[0]
    np.testing.assert_allclose(study.truth["x"], simulated / 2, rtol=0.1)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_stress_fails_only_for_observable_that_is_no_feature():
    """The features do not show a reweighting in y at fixed x."""
    factors = 1 + 0.9 * np.tanh(
        3 * (SMALL_SIMULATION.observables["y"] - SMALL_SIMULATION.truth["x"])
    )
    model = build_omnifold(SMALL_SIMULATION, iterations=3, bootstraps=24)
    study = hu.studies.omnifold_closure(model, BINS, reweight=factors)
    assert study.passed is False and study.title == "Stress test"
    assert study.chi2["y"].p_value < 0.005 < study.chi2["x"].p_value


def test_closure_fails_for_sample_with_another_response():
    sample = hu.EventSample(SMALL_SIMULATION.measured["x"] + 0.5)
    assert hu.studies.omnifold_closure(MODEL, {"x": EDGES[::2]}, sample=sample).passed is False


@pytest.mark.slow
@pytest.mark.exhaustive
def test_closure_has_unit_pulls_and_uniform_p_values():
    studies = [
        hu.studies.omnifold_closure(
            build_omnifold(
                draw_events(np.random.default_rng(seed), 6000),
                iterations=3,
                bootstraps=24,
                seed=seed,
            ),
            {"x": EDGES},
        )
        for seed in range(60)
    ]
    assert 0.8 < np.std([study.pulls["x"] for study in studies]) < 1.15
    assert (
        stats.kstest([study.p_value for study in studies], "uniform", alternative="greater").pvalue
        > 0.01
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bins": EDGES}, "axes of each spectrum"),
        ({"bins": {"z": EDGES}}, "Unknown feature 'z'"),
        ({"reweight": SIMULATION.weight}, "each of the 6000 events"),
        ({"sample": SIMULATION.measured}, "hu.EventSample"),
    ],
)
def test_closure_rejects_invalid_arguments(arguments, message):
    with pytest.raises(hu.InputError, match=message):
        hu.studies.omnifold_closure(MODEL, **{"bins": BINS} | arguments)
