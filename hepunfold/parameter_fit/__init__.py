"""Fit the parameters of a model of the truth spectrum to the data, by forward folding."""

from hepunfold.parameter_fit.fitting import fit_parameters
from hepunfold.parameter_fit.result import ParameterFit

__all__ = ["ParameterFit", "fit_parameters"]
