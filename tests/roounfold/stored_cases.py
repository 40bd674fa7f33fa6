"""Inputs and results stored from RooUnfold 3.1, and the tolerances for agreement with them."""

import json
from functools import cache
from pathlib import Path

import numpy as np

from hepunfold import roounfold as ru

DATA_DIRECTORY = Path(__file__).parents[1] / "data" / "roounfold"
CASE_PATHS = sorted(f"{path.parent.name}/{path.stem}" for path in DATA_DIRECTORY.glob("*/*.root"))
MODE_BY_PENALTY = {"size": 1, "derivative": 2, "curvature": 3}
ROUNDING_RTOL = 1e-12  # relative to the largest element


@cache
def load_reference(case_path):
    return json.loads((DATA_DIRECTORY / "expected" / f"{Path(case_path).name}.json").read_text())


def list_defined_results(case_path):
    results = load_reference(case_path)["results"]
    return [key for key, result in results.items() if "undefined" not in result]


def create_unfolding(reference_result, response, get_histogram):
    """Configure the algorithm of a stored result; `get_histogram` returns an input by its key."""
    method, parameters = reference_result["method"], reference_result["params"]
    data = get_histogram("data")
    if method == "bayes":
        arguments = parameters["iterations"], parameters["smoothing"], parameters["handle_fakes"]
        unfolding = ru.RooUnfoldBayes(response, data, *arguments)
        if parameters["prior"]:
            unfolding.SetPriors(get_histogram("prior"))
        return unfolding
    if method == "tunfold":
        tau = [] if parameters["tau"] is None else [parameters["tau"]]
        mode = MODE_BY_PENALTY[parameters["mode"]]
        return ru.RooUnfoldTUnfold(response, data, *tau, mode, parameters["handle_fakes"])
    class_name = next(name for name in ru.__all__ if name.lower() == f"roounfold{method}")
    return getattr(ru, class_name)(response, data, *parameters.values())


def assert_values_close(actual, reference_result):
    expected = np.array(reference_result["values"])
    magnitudes = np.abs(expected)
    variances = np.diag(reference_result["cov"]) if "cov" in reference_result else magnitudes + 1
    tolerances = reference_result["tol"] * (magnitudes + np.sqrt(variances))
    assert (np.abs(actual - expected) / (tolerances + ROUNDING_RTOL * magnitudes.max())).max() <= 1


def assert_covariance_close(actual, expected, rtol):
    """Compare each element in units of the product of the two expected errors."""
    errors = np.sqrt(np.diag(expected))
    tolerances = rtol * np.outer(errors, errors) + ROUNDING_RTOL * np.abs(expected).max()
    assert (np.abs(actual - np.array(expected)) / tolerances).max() <= 1
