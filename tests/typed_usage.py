"""A program that mypy checks against the public interface. It is never run."""

# mypy: warn-unused-ignores
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import assert_type

import hist
import numpy as np

import hepunfold as hu
from hepunfold.plot import Drawn
from hepunfold.ratios import OmniFold, Unfolded
from hepunfold.studies import Study
from hepunfold.typing import FloatArray


def use_valid_arguments(events: FloatArray, histogram: hist.Hist) -> None:
    axis = hist.axis.Regular(10, 0, 1)
    response = hu.Response.empty(axis, axis).fill(events, events)
    assert_type(response, hu.Response)
    hu.Response(histogram, truth="mc.root:gen", measured=np.ones(10))
    systematics = [hu.Systematic("lumi", scale=0.02), hu.Systematic("jes", response=response)]
    unfolder = hu.Unfolder(response, "ibu", systematics=systematics, iterations=4)
    result = unfolder.unfold(histogram)
    assert_type(result.normalized().values, FloatArray)
    assert_type(hu.studies.scan(unfolder, [1.0, 2.0], executor=ThreadPoolExecutor()), Study)
    assert_type(hu.plot.spectrum(result, {"Truth": histogram}), Drawn)
    assert_type(hu.OmniFold(events, events), OmniFold)
    assert_type(hu.OmniFold(events, events).unfold(events), Unfolded)
    hu.write_csv(result, Path("result.csv"))


def use_invalid_arguments(unfolder: hu.Unfolder, result: hu.Result) -> None:
    """Each ignore comment is an error if mypy accepts its line."""
    unfolder.unfold(object())  # type: ignore[arg-type]
    hu.Unfolder("mc.root:migration")  # type: ignore[arg-type]
    hu.studies.closure(result)  # type: ignore[arg-type]
    hu.write_csv(unfolder, "result.csv")  # type: ignore[arg-type]
    result.method = "ibu"  # type: ignore[misc]
