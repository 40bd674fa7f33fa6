import numpy as np
import pytest
from matplotlib.figure import Figure

import hepunfold as hu
from tests.cases.coverage import (
    build_case,
    build_migration_matrix,
)

MATRIX, TRUTH = build_migration_matrix(0.4), np.linspace(3000, 1000, 10)
EXACT_RESPONSE = hu.Response.from_matrix(MATRIX, truth=TRUTH)


@pytest.mark.parametrize(
    "name",
    [
        "low counts",
        pytest.param("ill-conditioned", marks=pytest.mark.slow),
        pytest.param("systematics", marks=pytest.mark.slow),
    ],
)
def test_fbu_ranks_are_uniform(name):
    response, options, truth, _ = build_case(name)
    study = hu.studies.calibration(hu.Unfolder(response, "fbu", **options), truth=truth, toys=100)
    assert study.passed
    assert study.ranks.std() == pytest.approx(12**-0.5, abs=0.015)
    assert study.plot(Figure()).axes


def test_calibration_fails_if_truths_are_not_drawn_from_prior():
    unfolder = hu.Unfolder(EXACT_RESPONSE, "fbu", bounds=(0.99 * TRUTH, 1.01 * TRUTH))
    study = hu.studies.calibration(unfolder, draw=lambda rng: 1.007 * TRUTH, toys=20)
    assert study.passed is False


def test_calibration_rejects_method_without_samples():
    with pytest.raises(hu.InputError, match="posterior samples"):
        hu.studies.calibration(hu.Unfolder(EXACT_RESPONSE, "profile"))
