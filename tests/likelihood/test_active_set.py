"""The limits of large fits by the active-set method, against the interior-point method."""

import numpy as np
import pytest

from hepunfold.likelihood import active_set, model_builder, newton_profile
from tests.cases.large import BandedProblem


def compute_limits(problem, monkeypatch, *, use_active_set):
    """Return the intervals of the bins, of their sums and of the fractions, over the errors."""
    threshold = 0 if use_active_set else np.inf
    monkeypatch.setattr(newton_profile, "MIN_ACTIVE_SET_PARAMETER_COUNT", threshold)
    unfolder = problem.build_unfolder("profile").replace(
        interval_backend="newton", max_unexpected=1
    )
    result = unfolder.unfold(problem.draw_data())
    results = result, result.rebin(4), result.rebin(4).normalized()
    return np.hstack([item.interval() / item.errors for item in results])


@pytest.mark.parametrize(
    ("event_count", "is_structured"),
    [
        (1e4, True),
        pytest.param(3, False, marks=pytest.mark.slow),
        pytest.param(3, True, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    ],
)
def test_limits_match_the_interior_point_method(monkeypatch, event_count, is_structured):
    problem = BandedProblem(24, 12, 2, event_count=event_count)
    monkeypatch.setattr(model_builder, "MAX_DENSE_STAT_COUNT", -1 if is_structured else np.inf)
    expected_limits = compute_limits(problem, monkeypatch, use_active_set=False)
    converged = []

    def find_limit_points(*arguments):
        points, is_converged = active_set.find_limit_points(*arguments)
        converged.extend(is_converged)
        return points, is_converged

    monkeypatch.setattr(newton_profile, "find_limit_points", find_limit_points)
    monkeypatch.setattr(newton_profile, "MAX_BATCH_BIN_COUNT", 5)
    limits = compute_limits(problem, monkeypatch, use_active_set=True)

    assert (expected_limits[0] == 0).any() == (event_count == 3)
    assert np.mean(converged) > 0.9
    np.testing.assert_allclose(limits, expected_limits, atol=1e-3)
