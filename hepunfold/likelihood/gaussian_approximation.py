"""A Gaussian approximation to the posterior, and its covariance by source of uncertainty.

The profile fit obtains it from the Hessian at the maximum (Laplace's approximation), and the
samplers from expectation propagation. The decomposition needs no further fit: the impact of a
nuisance parameter with a unit constraint is its covariance with t (Pinto et al., arXiv:2307.04007).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hepunfold.likelihood.elimination import Elimination, InverseHessian, eliminate_statistics
from hepunfold.likelihood.interpolation import compute_smooth_abs
from hepunfold.likelihood.log_posterior import ModelEvaluation
from hepunfold.likelihood.parameters import SOURCE_BY_KIND
from hepunfold.linalg import compute_matrix_power, safe_divide, split_covariance, split_rows
from hepunfold.matrices import compute_gram_matrix
from hepunfold.problem import Problem
from hepunfold.systematics import SHAPE_SOURCE
from hepunfold.typing import Array

# A Gauss-Hermite rule for means over a standard normal. The integrands are only piecewise smooth.
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(31)
_NODE_WEIGHTS /= _NODE_WEIGHTS.sum()
STEP_ARRAY_COUNT = 4  # a batch of steps is sized as if it had this many arrays in one chunk


@dataclass(frozen=True, eq=False)
class GaussianApproximation:
    """A Gaussian distribution of the point (theta, y / prior.scale).

    Attributes
    ----------
    center
        The model at the mean.
    covariance_factor
        F, for which ``F.T @ F`` is the covariance of the retained parameters of the point. It has a
        row for each free parameter.
    jacobian
        ``d expected / d point`` in standard units, as [measured bin, retained parameter].
    data_precision
        The precision of each measured bin, in standard units.
    elimination
        That of `jacobian` and `data_precision`, if it is already computed.
    """

    center: ModelEvaluation
    covariance_factor: Array
    jacobian: Array
    data_precision: Array
    elimination: Elimination | None = None

    @cached_property
    def inverse_hessian(self) -> InverseHessian:
        """The covariance of all parameters of the point, as an operator."""
        elimination = self.elimination or eliminate_statistics(
            self.center, self.jacobian, self.data_precision
        )
        return InverseHessian(self.covariance_factor, elimination)

    @cached_property
    def cov(self) -> Array:
        """The covariance of the retained parameters of (theta, t)."""
        factor = self._compute_parameter_factor()
        return factor.T @ factor

    @cached_property
    def errors(self) -> Array:
        """The standard deviations of (theta, t). An eliminated parameter has its upper bound, 1."""
        factor = self._compute_parameter_factor()
        errors = np.sqrt(np.einsum("ij,ij->j", factor, factor))
        return self.center.posterior.parameters.expand_retained(errors, 1)

    def propagate_data_shifts(self, data_shifts: Array) -> Array:
        """Return the change of (theta, t) for each row of `data_shifts`, in standard units.

        That of an eliminated parameter is given as 0.
        """
        return self.center.posterior.parameters.expand_retained(self._fit_shifts(data_shifts))

    def decompose_by_source(
        self, problem: Problem, *, is_about_mean: bool
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Split the covariance of the flat truth bins into its sources.

        Parameters
        ----------
        is_about_mean
            The values are a posterior mean, which an asymmetric systematic has already moved.

        Returns
        -------
        covariance_by_source
            For ``"data"``, which is the remainder after all nuisance parameters, and for
            ``"response"``, ``"background"`` and ``"shape"`` if `problem` has these uncertainties.
        shifts_by_source
            For each systematic, the rows (up, down), or one row if the model is symmetric.
        """
        model, parameters = self.center.posterior.model, self.center.posterior.parameters
        truth_factor = parameters.expand_to_truth_bins(
            self._compute_parameter_factor()[:, parameters.retained.yield_slice]
        )
        point_cov_with_truth = truth_factor.T @ self.covariance_factor

        # The eliminated parameters follow the retained ones, and t depends on the latter only.
        elimination = self.inverse_hessian.elimination
        impacts = np.empty((parameters.nuisance_count, len(point_cov_with_truth)))
        for bins in split_rows(len(point_cov_with_truth), STEP_ARRAY_COUNT * parameters.size):
            steps = elimination.expand_step(point_cov_with_truth[bins])
            impacts[:, bins] = steps[:, parameters.nuisance_slice].T
        self._scale_impacts(impacts)

        covariance_by_source = {}
        is_present = {
            "response": problem.response_errors,
            "background": problem.backgrounds,
            SHAPE_SOURCE: problem.shape,
        }
        remainder = truth_factor.T @ truth_factor
        remainder -= compute_gram_matrix(impacts[parameters.systematic_slice])
        for source, is_reported in is_present.items():
            kinds = [kind for kind, name in SOURCE_BY_KIND.items() if name == source]
            source_impacts = impacts[parameters.get_slice(*kinds)]
            if is_reported or source_impacts.size:
                remainder -= (cov := compute_gram_matrix(source_impacts))
            if is_reported:
                covariance_by_source[source] = cov
        covariance_by_source = {"data": remainder} | covariance_by_source

        odd_impacts = impacts[parameters.systematic_slice].copy()  # a view would retain all rows
        if model.is_asymmetric:
            even_impacts = self.compute_even_impacts(is_about_mean=is_about_mean)
            shifts = np.stack([even_impacts + odd_impacts, even_impacts - odd_impacts], axis=1)
        else:
            shifts = odd_impacts[:, None]
        return covariance_by_source, dict(zip(parameters.systematic_names, shifts, strict=True))

    def _compute_parameter_factor(self) -> Array:
        """Return F, for which ``F.T @ F`` is `cov`. It is not cached, to save memory."""
        return self.center.propagate_steps(self.covariance_factor)

    def _fit_shifts(self, data_shifts: Array) -> Array:
        """Return the change of the retained parameters of (theta, t) for each of `data_shifts`."""
        gradients = self.inverse_hessian.elimination.apply_precision(data_shifts) @ self.jacobian
        steps = gradients @ self.covariance_factor.T @ self.covariance_factor
        return self.center.propagate_steps(steps)

    def _scale_impacts(self, impacts: Array) -> None:
        """Convert the covariances of theta with the flat truth bins to impacts, in place.

        The impacts of the unconstrained parameters are the part of the data's covariance that
        fixing them would remove. The symmetric root of their correlation matrix divides it.
        """
        parameters, factor = self.center.posterior.parameters, self.covariance_factor
        precisions = parameters.nuisance_precisions
        free_indices = np.flatnonzero(precisions == 0)
        cross_cov = impacts[free_indices]
        impacts *= np.sqrt(precisions)[:, None]
        if not free_indices.size:
            return
        cov = self.inverse_hessian.elimination.expand_step(factor[:, free_indices].T @ factor)
        impacts_on_free = cov[:, parameters.nuisance_slice] * np.sqrt(precisions)
        free_cov = cov[:, free_indices] - impacts_on_free @ impacts_on_free.T
        cross_cov -= impacts_on_free @ impacts
        correlation, errors = split_covariance(free_cov)
        whitening = compute_matrix_power(correlation, -0.5)
        impacts[free_indices] = whitening @ safe_divide(cross_cov, errors[:, None])

    def compute_even_impacts(self, *, is_about_mean: bool) -> Array:
        """Return the impact of the even part of each systematic, as [systematic, flat truth bin].

        The linearized model omits it, so two variations on the same side of the nominal would
        otherwise contribute no uncertainty.
        """
        posterior = self.center.posterior
        parameters, systematics = posterior.parameters, posterior.parameters.systematic_slice
        centers, errors = self.center.theta[0, systematics, None], self.errors[systematics, None]
        if is_about_mean:
            # The variance of smooth_abs(theta) that a linear regression on theta does not explain.
            even_terms = compute_smooth_abs(centers + errors * _NODES)
            variances = even_terms**2 @ _NODE_WEIGHTS - (even_terms @ _NODE_WEIGHTS) ** 2
            explained_variances = (even_terms @ (_NODE_WEIGHTS * _NODES)) ** 2
            residual_sigmas = np.sqrt(np.maximum(variances - explained_variances, 0))
        else:  # the mean change at one error up and down
            residual_sigmas = compute_smooth_abs(centers + errors * [-1, 0, 1]) @ [0.5, -1, 0.5]

        shifts = posterior.model.compute_even_effects(self.center.truth[0])
        shifts *= -residual_sigmas[:, None]
        impacts = np.zeros((len(shifts), parameters.yield_count))
        is_asymmetric = shifts.any(1)
        changes = self._fit_shifts(posterior.likelihood.standardize(shifts[is_asymmetric]))
        impacts[is_asymmetric] = changes[:, parameters.retained.yield_slice]
        return parameters.expand_to_truth_bins(impacts)
