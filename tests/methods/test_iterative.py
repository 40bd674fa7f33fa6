"""The history and the stopping rules of the iterative methods."""

import numpy as np
import pytest

import hepunfold as hu
from tests.cases.classical import build_response, draw_cells, draw_data

CELLS = draw_cells()
RESPONSE, DATA = build_response(CELLS), draw_data(CELLS)


@pytest.mark.parametrize("method", ["ibu", "ids"])
def test_history_matches_unfolding_with_fewer_iterations(method):
    unfolder = hu.Unfolder(RESPONSE, method, systematics=[hu.Systematic("scale", scale=0.1)])

    history = unfolder.replace(iterations=3).unfold(DATA).history

    assert len(history) == 3
    for iteration_count, actual in enumerate(history, 1):
        expected = unfolder.replace(iterations=iteration_count).unfold(DATA)
        np.testing.assert_allclose(actual.values, expected.values, rtol=1e-12)
        np.testing.assert_allclose(actual.cov, expected.cov, rtol=1e-12)


@pytest.mark.parametrize(("stop", "tolerance"), [("chi2", 0.3), ("change", 0.001), ("ks", 1e-4)])
def test_stopping_rule_selects_first_iteration_within_tolerance(stop, tolerance):
    unfolder = hu.Unfolder(RESPONSE, "ibu", prior="flat")
    history = unfolder.replace(iterations=99).unfold(DATA).history
    iterates = np.array([result.values for result in history])
    folded = iterates @ RESPONSE.matrix.T / RESPONSE.acceptance
    cdfs = iterates.cumsum(1) / iterates.sum(1, keepdims=True)
    statistics = {  # from the second iteration
        "chi2": ((folded[1:] - DATA) ** 2 / DATA).mean(1),
        "change": (np.diff(folded, axis=0) ** 2 / DATA).mean(1),
        "ks": np.abs(np.diff(cdfs, axis=0)).max(1),
    }[stop]
    expected_count = 2 + np.argmax(statistics <= tolerance)

    result = unfolder.replace(stop=stop, tolerance=tolerance).unfold(DATA)

    assert result.diagnostics["iterations"] == expected_count > 2
    np.testing.assert_allclose(result.values, iterates[expected_count - 1])
    with pytest.warns(hu.UnfoldingWarning, match="limit of 2 iterations"):
        unfolder.replace(stop=stop, tolerance=tolerance, iterations=2).unfold(DATA)
