"""The detection of a normalized matrix where counts are required."""

import hist
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cases.sample import generate_sample


@pytest.mark.parametrize("has_variances", [False, True])
@pytest.mark.parametrize("truth_scale", [1e-9, 1, 1e6])
@pytest.mark.parametrize("normalization", ["truth", "columns", "rows", "per cent", "total"])
def test_normalized_matrix_is_rejected(normalization, truth_scale, has_variances):
    histograms = generate_sample().fill_histograms()
    counts = histograms["migration"].values()
    divisor = {
        "truth": histograms["truth"].values(),
        "columns": counts.sum(0),
        "rows": counts.sum(1, keepdims=True),
        "per cent": counts.sum(0) / 100,
        "total": counts.sum(),
    }[normalization]
    matrix = counts / divisor
    if has_variances:
        matrix = hist.Hist(*histograms["migration"].axes, storage=hist.storage.Weight())
        matrix[...] = np.stack([counts / divisor, counts / divisor**2], axis=-1)

    message = "already normalized" if truth_scale >= 1 else "already normalized|allows only"
    with pytest.raises(hu.InputError, match=message):
        hu.Response(matrix, truth=histograms["truth"] * truth_scale * 7)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [([[0.8, 0.2], [0.2, 0.8]], "from_matrix"), ([[0.6, 0.2], [0.1, 0.4]], "like efficiencies")],
)
def test_probabilities_are_rejected_without_totals(matrix, message):
    with pytest.raises(hu.InputError, match=message):
        hu.Response(matrix)


@pytest.mark.parametrize("counts", [np.eye(2), 100 * np.array([[0.71, 0.29], [0.29, 0.71]])])
def test_integer_counts_that_sum_to_one_or_100_are_accepted(counts):
    assert_allclose(hu.Response(counts).efficiency, 1)
