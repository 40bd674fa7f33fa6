"""The result of an unfolding, and its transformations."""

from hepunfold.result.batch import BatchResult
from hepunfold.result.chi2 import Chi2
from hepunfold.result.estimate import Estimate
from hepunfold.result.mappings import LazyMapping
from hepunfold.result.result import Result, build_summary_table, get_estimate, replace_estimate

__all__ = [
    "BatchResult",
    "Chi2",
    "Estimate",
    "LazyMapping",
    "Result",
    "build_summary_table",
    "get_estimate",
    "replace_estimate",
]
