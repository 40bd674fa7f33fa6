"""The detector response, from histograms or from events."""

from hepunfold.response.counts import MigrationCounts
from hepunfold.response.response import Response

__all__ = ["MigrationCounts", "Response"]
