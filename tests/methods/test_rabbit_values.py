"""The profile fit against the values that `benchmarks.rabbit_reference` stored."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_less

import hepunfold as hu
from tests.cases.large import BandedProblem

RABBIT = json.loads((Path(__file__).parents[1] / "data" / "rabbit.json").read_text())


# With fixed totals, the statistics of the simulation are those of Barlow-Beeston lite.
@pytest.mark.parametrize(
    ("rabbit_option", "response_errors"), [("default", "cells"), ("noBinByBinStat", None)]
)
def test_profile_agrees_with_rabbit(rabbit_option, response_errors):
    problem = BandedProblem(**RABBIT["problem"])
    systematics = problem.generate_systematics(constrain=True)
    unfolder = hu.Unfolder(
        problem.build_response(),
        "profile",
        systematics=systematics,
        response_errors=response_errors,
    )

    result = unfolder.unfold(problem.draw_data())

    expected = RABBIT[rabbit_option]
    assert_array_less(np.abs(result.values - expected["values"]) / expected["errors"], 0.1)
    assert_allclose(result.errors, expected["errors"], rtol=0.02)
