"""Fill sums of weights from arrays and trees of events."""

from hepunfold.events.event_sample import EventSample
from hepunfold.events.spectrum import Spectrum
from hepunfold.events.typing import (
    AxisColumns,
    AxisExpressions,
    ColumnLike,
    ExpressionSource,
    TreeFiles,
)

__all__ = [
    "AxisColumns",
    "AxisExpressions",
    "ColumnLike",
    "EventSample",
    "ExpressionSource",
    "Spectrum",
    "TreeFiles",
]
