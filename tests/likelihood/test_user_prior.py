"""The calling convention of a prior that is given as a function."""

import numpy as np
import pytest

import hepunfold as hu
from hepunfold.likelihood.user_prior import VectorizedPrior

# With three bins on each axis, a batch of three spectra would have an ambiguous shape.
TRUTH_SHAPE = (3, 3)
RESPONSE = hu.Response.from_matrix(np.eye(9).reshape(TRUTH_SHAPE * 2))
DATA = np.arange(30.0, 39).reshape(TRUTH_SHAPE)


def unfold_data(prior):
    return hu.Unfolder(RESPONSE, "fbu", prior=prior, samples=200).unfold(DATA)


def compute_log_density(spectra):
    return -0.5 * ((spectra[..., 0, 0] - 20) / 5) ** 2


def test_plain_function_receives_single_spectra_in_truth_shape():
    shapes = set()

    def record_shape(spectrum):
        shapes.add(spectrum.shape)
        return compute_log_density(spectrum)

    unfold_data(record_shape)

    assert shapes == {TRUTH_SHAPE}


def test_vectorized_prior_gives_same_samples_as_plain_function():
    expected_samples = unfold_data(compute_log_density).samples

    result = unfold_data(VectorizedPrior(compute_log_density))

    np.testing.assert_allclose(result.samples, expected_samples)
    assert result.values[0, 0] < 27  # 31 with a flat prior


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (lambda spectra: -spectra[:, 0, 0], "VectorizedPrior"),
        (lambda spectrum: -spectrum, "9 numbers"),
        (lambda spectrum: np.nan, "NaN"),
        (VectorizedPrior(lambda spectra: -spectra.sum()), "one number for each spectrum"),
    ],
)
def test_function_that_violates_convention_raises_input_error(prior, message):
    with pytest.raises(hu.InputError, match=message):
        unfold_data(prior)


def test_vectorized_prior_rejects_string():
    with pytest.raises(hu.InputError, match="log_density must be a function"):
        VectorizedPrior("wide")
