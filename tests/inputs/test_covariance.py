import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu

pytestmark = pytest.mark.parametrize("scale", [1e-76, 1, 1e24])


def read_dataset(cov):
    return hu.Unfolder(hu.Response.from_matrix(np.eye(2)), "ibu").read([1, 2], cov)


@pytest.mark.parametrize("cov", [[[4, 1], [1, 9]], [[4, 6], [6, 9]]], ids=["regular", "singular"])
def test_valid_covariance_is_accepted_at_any_scale(cov, scale):
    scaled_cov = scale * np.array(cov)
    assert_allclose(read_dataset(scaled_cov).cov, scaled_cov)


@pytest.mark.parametrize(
    ("cov", "message"),
    [
        ([[4, 7], [7, 9]], "positive"),
        ([[-4, 0], [0, 9]], "positive"),
        ([[4, 1], [0, 9]], "symmetric"),
        (np.eye(3), "2 by 2"),
        ([4, 9], "2 by 2"),
    ],
)
def test_invalid_covariance_is_rejected_at_any_scale(cov, message, scale):
    with pytest.raises(hu.InputError, match=message):
        read_dataset(scale * np.array(cov))
