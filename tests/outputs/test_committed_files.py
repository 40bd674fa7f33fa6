import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.outputs.store import KINDS
from tests.outputs.saved_examples import (
    DATA,
    EXAMPLES,
    REFERENCE_FILE,
    SAVED_DIRECTORY,
    compute_reference_values,
)


@pytest.mark.parametrize("name", EXAMPLES)
def test_committed_file_reproduces_reference_values(name):
    expected = json.loads(REFERENCE_FILE.read_text())[name]
    # Networks compute in float32, whose rounding depends on the machine.
    is_network = "ratio" in name or name == "reweighter"
    tolerances = {"rtol": 1e-4, "atol": 1e-6} if is_network else {}
    values = compute_reference_values(name, hu.load(SAVED_DIRECTORY / f"{name}.root"))
    assert_allclose(values, expected, **tolerances)


def test_each_kind_has_committed_file():
    assert {type(hu.load(path)).__name__ for path in SAVED_DIRECTORY.glob("*.root")} == set(KINDS)


@pytest.mark.slow
def test_format_1_npu_unfolder_unfolds_without_training(caplog):
    unfolder = hu.load(SAVED_DIRECTORY / "unfolder_npu.root")
    with caplog.at_level("INFO", "hepunfold"):
        result = unfolder.unfold(DATA)
    assert "Fine-tuning" not in caplog.text and not result.diagnostics["retrained"]
    assert result.diagnostics["efficiency"] > 0.8
    expected = unfolder.replace(method="fbu").unfold(DATA)
    assert np.all(np.abs(result.values - expected.values) < 0.06 * expected.errors)
