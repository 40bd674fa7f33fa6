import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu

DATA, SHIFT = np.array([400.0, 900, 100]), np.array([30.0, -20, 5])
COV = np.array([[400.0, 100, 0], [100, 900, 0], [0, 0, 0]])


def unfold(method, **options):
    return hu.Unfolder(hu.Response.from_matrix(np.eye(3)), method, **options).unfold(DATA)


def test_shifts_are_the_changes_for_each_direction():
    varied = np.diag([1.25, 1, 0.5]), np.diag([0.5, 1, 1])
    response = hu.Response.from_matrix(np.eye(3) / 2)
    systematic = hu.Systematic("jes", response=(varied[0] / 2, varied[1] / 2))
    result = hu.Unfolder(response, "invert", systematics=[systematic]).unfold(DATA)
    assert list(result.shifts) == ["jes"]
    assert_allclose(result.shifts["jes"], [-160, 0, 200], atol=1e-9)
    assert_allclose(result.down_shifts["jes"], [800, 0, 0], atol=1e-9)


@pytest.mark.parametrize("method", ["invert", "profile", "fbu"])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"shift": SHIFT}, np.outer(SHIFT, SHIFT)),
        ({"shift": (SHIFT, -2 * SHIFT)}, 2.5 * np.outer(SHIFT, SHIFT)),
        ({"cov": COV}, COV),
    ],
)
def test_added_source_widens_errors_and_intervals(method, arguments, expected):
    original = unfold(method)
    result = original.add_uncertainty("model", **arguments, group="theory")
    assert_allclose(result.groups["theory"], expected)
    assert_allclose(result.cov, original.cov + expected)
    assert_allclose(result.values, original.values)
    assert "model" not in original.uncertainties
    for item in (result, result.normalized()):
        assert_allclose(np.diff(item.interval(), axis=0)[0] / 2, item.errors, rtol=0.04)


def test_proportional_shift_cancels_in_normalized_samples():
    original = unfold("fbu", samples=500)
    result = original.add_uncertainty("trigger", 0.1 * original.values)
    assert_allclose(result.shifts["trigger"], 0.1 * original.values)
    assert_allclose(result.normalized().samples, original.normalized().samples)
    theta = hu.derive_result(np.sqrt, result).nuisance_samples["trigger"]
    assert_allclose(np.corrcoef(theta, np.log(result.samples / original.samples)[:, 0])[0, 1], 1)
    assert not result.normalized().uncertainties["trigger"].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("data", SHIFT), "name must"),
        (("x",), "needs a shift or a cov"),
        (("x", 0.02), r"0.02 \* result.values"),
        (("x", [1, 2, 3, 4]), "shift"),
        (("x", [1, np.nan, 2]), "NaN"),
        (("x", None, SHIFT), "np.diag"),
        (("x", None, -COV), "not positive"),
    ],
)
def test_invalid_source_raises_input_error(arguments, message):
    with pytest.raises(hu.InputError, match=message):
        unfold("invert").add_uncertainty(*arguments)
