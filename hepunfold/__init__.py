"""Correct measured histograms for detector effects."""

from importlib import import_module
from typing import TYPE_CHECKING

from hepunfold.binning import Binning
from hepunfold.errors import FitError, HepunfoldError, InputError, UnfoldingWarning
from hepunfold.events import EventSample, Spectrum
from hepunfold.inputs import read_binning, select, select_variations
from hepunfold.inputs.predictions import Prediction, read_prediction
from hepunfold.response import Response
from hepunfold.result import Result
from hepunfold.result.derived import derive_result, join_results
from hepunfold.systematics import Systematic
from hepunfold.unfolder import Unfolder

if TYPE_CHECKING:
    from hepunfold import plot as plot
    from hepunfold import ratios as ratios
    from hepunfold import studies as studies
    from hepunfold.likelihood.user_prior import VectorizedPrior
    from hepunfold.outputs.event_weights import write_event_weights
    from hepunfold.outputs.hepdata import write_hepdata
    from hepunfold.outputs.histfactory import histfactory_workspace, write_histfactory
    from hepunfold.outputs.latex_tables import write_latex
    from hepunfold.outputs.report import write_report
    from hepunfold.outputs.store import load, save
    from hepunfold.outputs.tables import write_csv, write_json
    from hepunfold.parameter_fit import ParameterFit, fit_parameters
    from hepunfold.ratios import OmniFold
    from hepunfold.studies.binning_optimizer import optimize_binning

__version__ = "0.1.0"
__all__ = [
    "Binning",
    "EventSample",
    "FitError",
    "HepunfoldError",
    "InputError",
    "OmniFold",
    "ParameterFit",
    "Prediction",
    "Response",
    "Result",
    "Spectrum",
    "Systematic",
    "Unfolder",
    "UnfoldingWarning",
    "VectorizedPrior",
    "derive_result",
    "fit_parameters",
    "histfactory_workspace",
    "join_results",
    "load",
    "optimize_binning",
    "read_binning",
    "read_prediction",
    "save",
    "select",
    "select_variations",
    "write_csv",
    "write_event_weights",
    "write_hepdata",
    "write_histfactory",
    "write_json",
    "write_latex",
    "write_report",
]

# These import matplotlib, SciPy, uproot or YAML, so they are imported on first use.
_LAZY_MODULES = "plot", "ratios", "studies"
_MODULE_BY_LAZY_NAME = {
    "OmniFold": "ratios",
    "ParameterFit": "parameter_fit",
    "VectorizedPrior": "likelihood.user_prior",
    "fit_parameters": "parameter_fit",
    "histfactory_workspace": "outputs.histfactory",
    "load": "outputs.store",
    "save": "outputs.store",
    "optimize_binning": "studies.binning_optimizer",
    "write_csv": "outputs.tables",
    "write_event_weights": "outputs.event_weights",
    "write_hepdata": "outputs.hepdata",
    "write_histfactory": "outputs.histfactory",
    "write_json": "outputs.tables",
    "write_latex": "outputs.latex_tables",
    "write_report": "outputs.report",
}


def __getattr__(name: str) -> object:
    if name in _LAZY_MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _MODULE_BY_LAZY_NAME:
        return getattr(import_module(f"{__name__}.{_MODULE_BY_LAZY_NAME[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY_MODULES, *_MODULE_BY_LAZY_NAME})
