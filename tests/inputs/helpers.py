"""Problems whose result equals their data, so that a test sees how the data were read."""

import numpy as np

import hepunfold as hu


def unfold_exactly(response, data, **options):
    return hu.Unfolder(response, "invert", response_errors=None).unfold(data, **options)


def make_identity_response(bin_count):
    edges = np.arange(bin_count + 1.0)
    return hu.Response((1000 * np.eye(bin_count), edges, edges))
