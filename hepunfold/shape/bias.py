"""The source of uncertainty ``"shape"`` of a method that is linear in the data."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

from hepunfold.covariance import Covariance, FactoredCovariance
from hepunfold.linalg import safe_divide
from hepunfold.problem import Dataset
from hepunfold.result.mappings import LazyMapping, chain_mappings
from hepunfold.shape.corrector import ShapeCorrector
from hepunfold.systematics import SHAPE_SOURCE
from hepunfold.typing import Array


@dataclass(frozen=True, eq=False)
class ShapeBias:
    """What the shape correction leaves, and the correction itself if it is not applied.

    Attributes
    ----------
    reference_data
        The dataset that the shape is inferred from.
    data, jacobian
        Datasets of that shape, and the derivative of their estimates with respect to their
        values, as [..., truth bin, measured bin].
    """

    corrector: ShapeCorrector
    reference_data: Dataset
    data: Dataset
    jacobian: Array

    @cached_property
    def covariance(self) -> FactoredCovariance:
        """The covariance of the source, for each dataset."""
        problem = self.corrector.problem
        shifts = self.corrector.compute_signal_shifts(self.reference_data)
        totals = problem.subtract_background(self.data.values).sum(-1, keepdims=True)
        scales = safe_divide(
            totals, problem.subtract_background(self.reference_data.values).sum(), 1
        )
        biases = scales[..., None] * (self.jacobian @ shifts.T)
        return FactoredCovariance.from_factor(biases.mT)

    def append_to(self, covariance_by_source: Mapping[str, Covariance]) -> Mapping[str, Covariance]:
        """Return the sources followed by this one, which is computed on first access."""
        lazy_source = LazyMapping(attrgetter("covariance"), {SHAPE_SOURCE: self})
        return chain_mappings(covariance_by_source, lazy_source)
