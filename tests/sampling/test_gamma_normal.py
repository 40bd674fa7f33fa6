import numpy as np
import pytest
from scipy.special import gammaln, pbdv
from scipy.stats import norm

from hepunfold.sampling.gamma_normal import compute_gamma_normal_moments, map_to_gamma_normal

pytestmark = [
    pytest.mark.parametrize("shape", [2.5e-4, 0.03, 0.4, 0.99]),
    pytest.mark.parametrize("mean", [-25.0, 0.0, 3.0, 20.0]),
]


def test_moments_match_parabolic_cylinder_functions(shape, mean):
    cylinder = pbdv(-shape - np.arange(3), -mean)[0]
    expected_mean = shape * cylinder[1] / cylinder[0]
    expected_variance = shape * (shape + 1) * cylinder[2] / cylinder[0] - expected_mean**2
    moments = compute_gamma_normal_moments(np.array(shape), np.array(mean))
    assert moments == pytest.approx((expected_mean, expected_variance), rel=1e-3)


def test_importance_weights_of_map_are_nearly_one(shape, mean):
    latent = norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    values, log_derivatives = map_to_gamma_normal(latent, shape, np.full(latent.size, mean))
    log_normalization = gammaln(shape) - mean**2 / 4 + np.log(pbdv(-shape, -mean)[0])
    log_density = (shape - 1) * np.log(values) - (values - mean) ** 2 / 2 - log_normalization
    weights = np.exp(log_density + log_derivatives - norm.logpdf(latent))
    assert weights.mean() == pytest.approx(1, abs=0.002)
    assert 1 / np.mean(weights**2) > 0.97  # the efficiency
