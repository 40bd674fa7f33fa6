import numpy as np
import pytest

from hepunfold.likelihood.intervals import find_interval_limit


def compute_lognormal_deviance(value):
    return np.log(value) ** 2


@pytest.mark.parametrize(
    ("bound", "expected_limit"), [(1e-3, np.exp(-2)), (np.inf, np.exp(2)), (3.0, 3.0)]
)
def test_limit_is_root_of_asymmetric_deviance_or_bound(bound, expected_limit):
    limit = find_interval_limit(
        compute_lognormal_deviance, best_value=1.0, error=1.0, sigmas=2, bound=bound
    )

    assert limit == pytest.approx(expected_limit, abs=1e-4)
