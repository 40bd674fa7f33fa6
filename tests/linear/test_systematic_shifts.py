"""Systematics in the classical methods, computed serially and by executors."""

import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import hepunfold as hu
from tests.cases.classical import (
    assert_covariances_close,
    build_response,
    draw_cells,
    draw_data,
)

BACKGROUND = np.full(6, 200.0)
DATA = draw_data(draw_cells()) + BACKGROUND
VARIED_RESPONSES = tuple(build_response(draw_cells(seed=seed)) for seed in (3, 4))
REGULARIZATION_OPTIONS = ["iterations", "k", "tau", "amplitude", "length"]


def build_unfolder(method, **options):
    systematics = [
        hu.Systematic("detector", response=VARIED_RESPONSES),
        hu.Systematic("luminosity", scale=0.02),
        hu.Systematic("shape", background=1.2 * BACKGROUND),
    ]
    response = build_response(draw_cells())
    return hu.Unfolder(response, method, background=BACKGROUND, systematics=systematics, **options)


@pytest.mark.parametrize("method", ["ibu", "svd", "tikhonov", "gp", "ids"])
def test_variations_are_unfolded_with_nominal_regularization(method):
    cov = np.diag(DATA)  # the same weights for every response
    result = build_unfolder(method).unfold(DATA, cov=cov)

    diagnostics = result.diagnostics
    options = {name: diagnostics[name] for name in REGULARIZATION_OPTIONS if name in diagnostics}
    varied_values = [
        hu.Unfolder(response, method, background=BACKGROUND, **options).unfold(DATA, cov=cov).values
        for response in VARIED_RESPONSES
    ]
    shifts = varied_values - result.values
    assert_covariances_close(result.uncertainties["detector"], shifts.T @ shifts / 2, 1e-8)
    relative_errors = np.sqrt(np.diag(result.uncertainties["luminosity"])) / result.values
    np.testing.assert_allclose(relative_errors, 0.02, rtol=0.1 if method == "ids" else 1e-3)
    np.testing.assert_allclose(sum(result.uncertainties.values()), result.cov)


def test_covariance_is_independent_of_executor():
    unfolder = build_unfolder("ibu", errors="toys", toys=300)
    expected = unfolder.unfold(DATA).cov
    for executor in (ThreadPoolExecutor(3), ProcessPoolExecutor(1, get_context("spawn"))):
        with executor:
            result = unfolder.replace(executor=executor).unfold(DATA)
        np.testing.assert_array_equal(result.cov, expected)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).cov, expected)


@pytest.mark.slow
def test_covariance_is_identical_with_dask():
    distributed = pytest.importorskip("distributed")
    unfolder = build_unfolder("tikhonov", errors="toys", toys=600)
    expected = unfolder.unfold(DATA).cov
    with distributed.Client(n_workers=2, processes=False, dashboard_address=None) as client:
        for executor in (client, client.get_executor()):
            actual = unfolder.replace(executor=executor).unfold(DATA).cov
            np.testing.assert_array_equal(actual, expected)
