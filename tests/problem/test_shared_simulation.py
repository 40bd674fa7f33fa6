"""One simulation that several channels use counts once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu

COUNTS, TRUTH = np.array([[7000, 900, 0], [1100, 5200, 400], [0, 700, 3100]]), [10_000, 8000, 5000]
DATA = np.array([15_800, 13_400, 7600])


@pytest.mark.parametrize("method", ["ibu", "invert", "profile"])
@pytest.mark.parametrize("scale", [1, 0.37])
def test_splitting_data_into_periods_keeps_errors(method, scale):
    response = hu.Response(COUNTS, truth=TRUTH)
    expected = hu.Unfolder(response, method).unfold(DATA)
    responses = {"a": response, "b": response * scale}

    unfolder = hu.Unfolder(responses, method, luminosity={"a": 30, "b": 70})
    result = unfolder.replace(seed=1).unfold({"a": 0.3 * DATA, "b": 0.7 * DATA})

    assert_allclose(
        result.uncertainties["response"].diagonal(),
        expected.uncertainties["response"].diagonal(),
        rtol=0.03,
    )


def test_different_simulations_stay_independent():
    responses = {"a": hu.Response(COUNTS, truth=TRUTH), "b": hu.Response(COUNTS + 1, truth=TRUTH)}
    single = hu.Unfolder(responses["a"], "profile").unfold(DATA)

    result = hu.Unfolder(responses, "profile").unfold({"a": DATA, "b": DATA})

    assert_allclose(
        result.uncertainties["response"].diagonal(),
        single.uncertainties["response"].diagonal() / 2,
        rtol=0.03,
    )
