import numpy as np
import pytest
from scipy import stats

from hepunfold.sampling.normal import compute_truncated_moments, map_to_truncated_normal

INTERVALS = [(-1, 2), (0, np.inf), (-np.inf, -3), (12, 13), (-21, -20)]


@pytest.mark.parametrize(("lower", "upper"), INTERVALS)
def test_truncated_moments_match_scipy(lower, upper):
    expected = stats.truncnorm(lower, upper).stats()
    assert compute_truncated_moments(np.array(lower), np.array(upper)) == pytest.approx(expected)


@pytest.mark.parametrize(("lower", "upper"), [*INTERVALS, (15, None)])
def test_map_to_truncated_normal_preserves_quantiles(lower, upper):
    values = np.linspace(-3, 3, 7)
    expected = stats.truncnorm(lower, np.inf if upper is None else upper)
    quantiles, log_mass = map_to_truncated_normal(values, lower, upper)
    assert expected.cdf(quantiles) == pytest.approx(stats.norm.cdf(values))
    assert stats.norm.logpdf(quantiles) - log_mass == pytest.approx(expected.logpdf(quantiles))
