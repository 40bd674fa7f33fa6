"""The validated inputs of an unfolding, as float64 arrays over flat bins."""

from hepunfold.problem.background import Background
from hepunfold.problem.channel import Channel
from hepunfold.problem.dataset import Dataset
from hepunfold.problem.fake_models import FakeModel
from hepunfold.problem.problem import Problem
from hepunfold.problem.variation import ResolvedSystematic, Variation

__all__ = [
    "Background",
    "Channel",
    "Dataset",
    "FakeModel",
    "Problem",
    "ResolvedSystematic",
    "Variation",
]
