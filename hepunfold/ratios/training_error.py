"""The error of a fit from the training of its likelihood ratio.

A fit sets the mean score of the observed events to zero. Under a learned ratio, the expectation of
that mean is not exactly zero: it differs between trainings, with a covariance G. A fit to m events,
with the Hessian H of -log L, thus has the training covariance ``m^2 H^-1 G H^-1``.

G has two terms. That of the finite training samples follows from their influence functions. That
of the randomness of the training follows from the scores of the members of an ensemble.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from hepunfold.linalg import compute_matrix_power
from hepunfold.ratios.events import Sample
from hepunfold.typing import Array


class TrainingStatistics(Protocol):
    """The term of G that is due to the finite training samples."""

    def compute_mean_score_cov(self, point: Array, basis: Array, score_cov: Array) -> Array:
        """Return it along the rows of `basis`; `score_cov` is the covariance of one event."""


@dataclass(frozen=True)
class MixtureStatistics:
    """``G = sum_c f_c^2 Cov_c(score) / n_c`` for components of `effective_sizes` n_c.

    The covariance is over the `samples` of each component, weighted by their squared weights.
    That is exact also if the weights depend on the features. Those of each sample sum to 1.
    """

    samples: Sequence[Sample]
    effective_sizes: Array
    predict_component_ratios: Callable[[Array], Array]

    @cached_property
    def _component_ratios(self) -> list[Array]:
        return [self.predict_component_ratios(sample.events) for sample in self.samples]

    def compute_mean_score_cov(self, point: Array, basis: Array, score_cov: Array) -> Array:
        """Return G at the fractions `point`.

        Near a fraction of 0, the scores have tails that only the large training samples reach. G
        is therefore rescaled from their covariance of the scores to that of the fitted events.
        """
        cov, sample_score_cov = np.zeros((2, *score_cov.shape))
        for fraction, size, (_, weights), ratios in zip(
            point, self.effective_sizes, self.samples, self._component_ratios, strict=True
        ):
            scores = ratios @ basis.T / (ratios @ point)[:, None]
            residuals = fraction * weights[:, None] * (scores - weights @ scores)
            cov += residuals.T @ residuals / (size * weights @ weights)
            sample_score_cov += fraction * (scores.T * weights) @ scores
        scale = compute_matrix_power(score_cov, 0.5) @ compute_matrix_power(sample_score_cov, -0.5)
        return scale @ cov @ scale.T


@dataclass(frozen=True)
class RegressionStatistics:
    """``G = leverage * Cov(score)``, the covariance of a regression of the score on theta.

    ``compute_leverages(point, basis)`` returns a leverage for each direction. It is at least the
    inverse of the effective number of training events.
    """

    compute_leverages: Callable[[Array, Array], Array]

    def compute_mean_score_cov(self, point: Array, basis: Array, score_cov: Array) -> Array:
        """Return G at the parameter values `point`."""
        scales = np.sqrt(self.compute_leverages(point, basis))
        return score_cov * np.outer(scales, scales)


def compute_score_cov(scores: Array, probabilities: Array) -> Array:
    """Return the covariance of ``scores[event, direction]``, for signed `probabilities`."""
    residuals = scores - probabilities @ scores
    return compute_matrix_power(
        (residuals.T * probabilities) @ residuals, 1
    )  # drops negative modes
