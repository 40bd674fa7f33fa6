"""Helpers for the tests of responses that are read from histograms."""

import numpy as np
from numpy.testing import assert_allclose

import hepunfold as hu


def build_response(histograms, *forms, **options):
    """Build a response from the migration histogram and the totals named in `forms`."""
    totals = {form: histograms[form] for form in forms}
    return hu.Response(histograms["migration"], **totals, **options)


def assert_sums_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-9, atol=1e-11 * np.abs(expected).max())


def assert_counts_close(response, expected_response):
    assert_sums_close(response.simulation.sumw, expected_response.simulation.sumw)
    assert_sums_close(response.simulation.sumw2, expected_response.simulation.sumw2)
