"""Validation studies of an unfolding, for any method."""

from collections.abc import Callable

from hepunfold.studies.bias import non_closure, prior_dependence, stress, with_uncertainty
from hepunfold.studies.comparison import compare
from hepunfold.studies.goodness_of_fit import bottom_line, refolding
from hepunfold.studies.interval_coverage import coverage
from hepunfold.studies.rank_calibration import calibration
from hepunfold.studies.regularization_scan import scan
from hepunfold.studies.split_closure import closure
from hepunfold.studies.study import Study
from hepunfold.studies.unbinned_closure import omnifold_closure

__all__ = [
    "STUDIES",
    "Study",
    "bottom_line",
    "calibration",
    "closure",
    "compare",
    "coverage",
    "non_closure",
    "omnifold_closure",
    "prior_dependence",
    "refolding",
    "scan",
    "stress",
    "with_uncertainty",
]

# Each function takes an unfolder and the data as positional arguments.
STUDIES: dict[str, Callable[..., Study]] = {
    "closure": closure,
    "refolding": refolding,
    "bottom_line": bottom_line,
    "stress": stress,
    "non_closure": non_closure,
    "prior_dependence": prior_dependence,
    "scan": scan,
    "compare": compare,
    "coverage": coverage,
    "calibration": calibration,
}
