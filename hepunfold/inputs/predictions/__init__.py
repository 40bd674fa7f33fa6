"""Theory predictions with their uncertainties, from histograms, HEPData tables and YODA files."""

from hepunfold.inputs.predictions.prediction import Prediction, VariationGroup
from hepunfold.inputs.predictions.reader import PredictionLike, read_prediction, to_prediction

__all__ = ["Prediction", "PredictionLike", "VariationGroup", "read_prediction", "to_prediction"]
