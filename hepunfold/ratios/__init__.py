"""Likelihood ratios from classifiers: inference, reweighting and unbinned unfolding."""

from hepunfold.ratios.base import Learner, SklearnClassifier
from hepunfold.ratios.diagnostics import (
    CalibrationCurve,
    ReferenceScans,
    Roc,
    adversary_roc,
    calibration_curve,
    reference_independence,
)
from hepunfold.ratios.events import EventsLike, effective_sample_size
from hepunfold.ratios.fit import Fit
from hepunfold.ratios.hypothesis_test import HypothesisTest
from hepunfold.ratios.mixture import MixtureRatio
from hepunfold.ratios.omnifold import OmniFold
from hepunfold.ratios.omnifold_result import Unfolded
from hepunfold.ratios.parameterized import ParameterizedRatio
from hepunfold.ratios.ratio import Ratio, Reweighter

__all__ = [
    "CalibrationCurve",
    "EventsLike",
    "Fit",
    "HypothesisTest",
    "Learner",
    "MixtureRatio",
    "OmniFold",
    "ParameterizedRatio",
    "Ratio",
    "ReferenceScans",
    "Reweighter",
    "Roc",
    "SklearnClassifier",
    "Unfolded",
    "adversary_roc",
    "calibration_curve",
    "effective_sample_size",
    "reference_independence",
]
