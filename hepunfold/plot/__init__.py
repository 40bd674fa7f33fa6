"""Figures. Each function accepts ``ax=``, returns a `Drawn`, and leaves ``rcParams`` unchanged."""

from hepunfold.plot import ratios
from hepunfold.plot.corner_plot import corner
from hepunfold.plot.detector_plot import detector_level
from hepunfold.plot.figure import Drawn
from hepunfold.plot.matrices import correlation, efficiency, response
from hepunfold.plot.spectrum_plot import spectrum
from hepunfold.plot.uncertainty_plots import pulls, uncertainties

__all__ = [
    "Drawn",
    "corner",
    "correlation",
    "detector_level",
    "efficiency",
    "pulls",
    "ratios",
    "response",
    "spectrum",
    "uncertainties",
]
