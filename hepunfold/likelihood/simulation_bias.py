"""Remove from the model the biases that the statistical noise of the simulation causes.

1. The attenuation of `hepunfold.linear.attenuation`: the response is multiplied by that matrix, so
   that the fitted parameters are the corrected truth, with their larger errors.
2. A log-normal factor has the wrong skew for a count, which lowers a yield by half an event for
   each measured bin whose factor the data constrain. A factor on each row compensates.
3. A posterior averages over the factors, whose mean is not their median. So does another factor.

The first two are proportional to the chi-square of a linearized fit, so data that equal the folded
simulation still give the simulated truth. They vanish unless there are more measured than truth
bins.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hepunfold.likelihood.distributions import ScaledPoissonLikelihood
from hepunfold.likelihood.log_posterior import LogPosterior
from hepunfold.likelihood.model import Model, append_columns
from hepunfold.likelihood.parameters import ParameterKind
from hepunfold.linalg import (
    factorize_inverse,
    factorize_semidefinite,
    invert_lower_triangular,
    safe_divide,
    split_rows,
)
from hepunfold.linear.attenuation import MAX_CHI2_RATIO, compute_attenuation
from hepunfold.matrices import build_matrix, is_sparse, list_cells, scale_rows
from hepunfold.problem import Dataset, Problem
from hepunfold.progress import report_progress
from hepunfold.typing import Array, Matrix

# The simulation's variances are evaluated at a fit with constraints of this relative width, and
# with this relative minimum. An unconstrained fit can oscillate, which would inflate them.
REFERENCE_WIDTH, MIN_REFERENCE_FRACTION = 0.5, 0.01
# With fewer than ten simulated events the posterior is so skewed that centering its mean would move
# its median and its intervals far from the best fit.
MAX_LOG_FACTOR = 0.05
MIN_EXPECTED_EVENTS = 0.01  # limits the weight of a bin
HESSIAN_JITTER = 1e-12  # relative, so that the Hessian can be factorized at any number of events
# A structured model keeps the combinations of systematics that have more information than this, in
# units of their constraints. The others change neither the weights nor the errors of a bin visibly.
MIN_SYSTEMATIC_INFORMATION = 0.01
# A sparse response stays sparse, as the attenuation moves smaller relative contributions to the
# diagonal. That keeps the correction of the values, and changes errors by about this fraction.
MIN_ATTENUATION_ELEMENT = 1e-4


@report_progress("Correcting for the noise of the simulation")
def correct_simulation_bias(
    posterior: LogPosterior,
    problem: Problem,
    data: Dataset,
    initial_estimate: Array,
    *,
    is_marginalized: bool,
) -> LogPosterior:
    """Return the result of `build_log_posterior` with a corrected model.

    Parameters
    ----------
    is_marginalized
        True if the nuisance parameters will be integrated out, and False if profiled.
    """
    model, parameters = posterior.model, posterior.parameters
    is_overdetermined = model.bin_count > parameters.yield_count
    has_statistics = bool(parameters.get_names(ParameterKind.SIGNAL_STAT))
    if not has_statistics or not (is_overdetermined or is_marginalized):
        return posterior

    scale = np.atleast_2d(posterior.prior.scale).mean(0)
    truth = scale.copy()
    truth[parameters.truth_bin_columns] = np.maximum(
        np.atleast_2d(initial_estimate).mean(0)[parameters.truth_bin_indices],
        MIN_REFERENCE_FRACTION * scale[parameters.truth_bin_columns],
    )
    cell_variances = _compute_cell_variances(problem, model)
    initial_variances, response = model.compute_log_signal_variances(), model.response
    fit = _LinearizedFit(posterior, data, cell_variances, scale, truth, initial_variances)
    shifts = np.zeros(model.bin_count)  # of ln(signal), in units of half its variance
    if is_overdetermined:
        fit = fit.update_truth()
        response = _attenuate_response(response, fit.attenuation, fit.truth)
        shifts -= fit.chi2_ratio * fit.residual_weights * fit.signal_variances
    log_variances = fit.log_variances
    if is_marginalized:
        # The variance of the factor itself, not of its logarithm, then equals that of the count.
        log_variances = np.log1p(log_variances)
        # The mean of 1 / kappa must be 1 where t follows the bin, and that of kappa elsewhere.
        other_variances = fit.variances - fit.signal_variances
        shifts += 1 - fit.residual_weights * (fit.variances + other_variances)
    log_factors = np.minimum(shifts * log_variances / 2, MAX_LOG_FACTOR)

    model = model.scale_stat_errors(np.sqrt(safe_divide(log_variances, initial_variances)))
    model = replace(model, response=scale_rows(response, np.exp(log_factors)))
    return replace(posterior, model=model)


def _compute_cell_variances(problem: Problem, model: Model) -> Matrix:
    """Return the variance of each element of the model's response, at fixed truth totals."""
    parameters, bins = model.parameters, model.measured_bin_indices
    variances = problem.matrix_variances[bins][:, parameters.truth_bin_indices]
    variances = scale_rows(variances, safe_divide(1, problem.fake_model.acceptance[bins] ** 2))
    fake_columns = np.zeros((bins.size, parameters.yield_count - variances.shape[1]))
    return append_columns(variances, fake_columns)


def _attenuate_response(response: Matrix, attenuation: Array, truth: Array) -> Matrix:
    """Return ``response @ attenuation``. For a sparse one, it is exact in the fold of `truth`."""
    if not is_sparse(response):
        return response @ attenuation
    is_minor = np.abs(attenuation) * truth < MIN_ATTENUATION_ELEMENT * truth[:, None]
    minor_sums = np.where(is_minor, attenuation, 0) @ truth
    attenuation = np.where(is_minor, 0, attenuation) + np.diag(minor_sums / truth)
    product = response @ build_matrix(*list_cells(attenuation), attenuation.shape)
    return build_matrix(*list_cells(product), product.shape)


def _find_constrained_combinations(jacobian: Array, precisions: Array) -> Array | None:
    """Return orthonormal columns that span the systematics that the data constrain.

    Thousands of systematics often have few such combinations. The result is None if that would
    not halve their number. Those without a constraint in `precisions` are the last columns.

    Parameters
    ----------
    jacobian
        The whitened derivatives, as [measured bin, systematic].
    """
    is_free = precisions == 0
    information = (jacobian.T @ jacobian)[np.ix_(~is_free, ~is_free)]
    factor = factorize_semidefinite(information, MIN_SYSTEMATIC_INFORMATION)
    if 2 * len(factor) >= len(information):
        return None
    basis = np.zeros((is_free.size, len(factor) + is_free.sum()))
    basis[~is_free, : len(factor)] = np.linalg.qr(factor.T).Q
    basis[is_free, len(factor) :] = np.eye(is_free.sum())
    return basis


@dataclass(frozen=True, eq=False)
class _LinearizedFit:
    """A least-squares fit of the yields and systematics, linearized at theta = 0 and `truth`.

    The statistics of the simulation are variances of the measured bins. The yields have Gaussian
    constraints of the width `scale`, which removes the directions that only the bounds limit.

    Attributes
    ----------
    log_variances
        The variance of the logarithm of each bin's signal.
    known_basis
        The result of `_find_constrained_combinations` for an earlier fit.
    """

    posterior: LogPosterior
    data: Dataset
    cell_variances: Matrix
    scale: Array
    truth: Array
    log_variances: Array
    known_basis: Array | None = None

    def update_truth(self) -> _LinearizedFit:
        """Return the fit at a better estimate of the truth than the initial one."""
        parameters, response = self.posterior.parameters, self.posterior.model.response
        factor = self._factorize_covariance(REFERENCE_WIDTH)
        gradient = self._whiten(self._residuals.mean(0)[:, None])[:, 0] @ self._whitened_jacobian
        truth = self.truth + (factor @ (gradient @ factor))[-parameters.yield_count :]
        truth = np.linalg.solve(self.attenuation, truth)
        truth = np.maximum(truth, MIN_REFERENCE_FRACTION * self.scale)
        truth *= safe_divide((response @ self.truth).sum(), (response @ truth).sum(), 1)

        old_variances, new_variances = (
            safe_divide(self.cell_variances @ spectrum**2, (response @ spectrum) ** 2)
            for spectrum in (self.truth, truth)
        )
        log_variances = self.log_variances * safe_divide(new_variances, old_variances, 1)
        return replace(
            self,
            truth=truth,
            log_variances=np.minimum(log_variances, 1),
            known_basis=self._design[1],
        )

    @cached_property
    def signal_variances(self) -> Array:
        """The variance of each bin's signal from the statistics of the simulation."""
        return self.log_variances * (self.posterior.model.response @ self.truth) ** 2

    @cached_property
    def variances(self) -> Array:
        """The variance of each residual, from the data and from the simulation."""
        model, likelihood = self.posterior.model, self.posterior.likelihood
        if isinstance(likelihood, ScaledPoissonLikelihood):
            weights = np.atleast_2d(likelihood.event_weights).mean(0)
            variances = weights * np.maximum(self._expected, MIN_EXPECTED_EVENTS * weights)
        elif self.data.cov is None:
            variances = likelihood.whitening**-2
        else:
            variances = np.diag(self._data_cov)
        _, bins, slopes = model.compute_background_stat_slopes(self._theta)
        return variances + self.signal_variances + np.bincount(bins, slopes**2, model.bin_count)

    @cached_property
    def residual_weights(self) -> Array:
        """The diagonal of the precision of the residuals, without the fitted directions."""
        whitening, jacobian = self._whitening, self._whitened_jacobian
        if whitening.ndim == 1:
            chunks = (
                jacobian[rows] @ self._covariance_factor for rows in split_rows(*jacobian.shape)
            )
            leverages = np.concatenate([np.vecdot(chunk, chunk) for chunk in chunks])
            return whitening**2 * np.maximum(1 - leverages, 0)
        projection = jacobian @ self._covariance_factor
        return np.maximum((whitening**2).sum(0) - ((projection.T @ whitening) ** 2).sum(0), 0)

    @cached_property
    def chi2_ratio(self) -> float:
        """The mean chi-square of the datasets over its degrees of freedom, within a limit."""
        residuals = self._whiten(self._residuals.T)
        jacobian, factor = self._whitened_jacobian, self._factorize_covariance(np.inf)
        fitted = jacobian @ (factor @ (factor.T @ (jacobian.T @ residuals)))
        chi2 = ((residuals - fitted) * residuals).sum(0).mean()
        # The sum of the leverages is that of the fractions of each precision that the data give.
        constraint_fractions = self._compute_precisions(np.inf) * np.vecdot(factor, factor)
        ndf = max(len(jacobian) - np.sum(1 - constraint_fractions), 1)
        return float(np.clip(chi2 / ndf, 0, MAX_CHI2_RATIO))

    @cached_property
    def attenuation(self) -> Array:
        """The result of `compute_attenuation`."""
        yield_count = self.truth.size
        return compute_attenuation(
            self.posterior.model.response,
            self.cell_variances,
            self.truth,
            self.chi2_ratio * self.residual_weights,
            self._covariance_factor[-yield_count:, -yield_count:],
            self.scale,
        )

    @cached_property
    def _theta(self) -> Array:
        return np.zeros(self.posterior.parameters.nuisance_count)

    @cached_property
    def _expected(self) -> Array:
        return self.posterior.model.compute_expected(self._theta, self.truth)

    @cached_property
    def _residuals(self) -> Array:
        """The data minus the expected counts, as [dataset, measured bin]."""
        bins = self.posterior.model.measured_bin_indices
        return np.atleast_2d(self.data.values)[:, bins] - self._expected

    @cached_property
    def _data_cov(self) -> Array:
        """The covariance of a Gaussian likelihood."""
        factor = self.posterior.likelihood.unstandardize(np.eye(self._expected.size))
        return factor.T @ factor

    @cached_property
    def _whitening(self) -> Array:
        """The inverse errors, or the inverse Cholesky factor if the data are correlated."""
        if self.data.cov is None:
            return 1 / np.sqrt(self.variances)
        cov = self._data_cov.copy()
        np.fill_diagonal(cov, self.variances)
        return invert_lower_triangular(np.linalg.cholesky(cov))

    def _whiten(self, matrix: Array) -> Array:
        whitening = self._whitening
        return whitening[:, None] * matrix if whitening.ndim == 1 else whitening @ matrix

    @cached_property
    def _design(self) -> tuple[Array, Array | None]:
        """`_whitened_jacobian`, and the combinations of the systematics in it, if not all."""
        model, retained = self.posterior.model, self.posterior.parameters.retained
        jacobian, basis = model.linearize(self._theta, self.truth).jacobian, self.known_basis
        if self._whitening.ndim == 1:
            jacobian *= self._whitening[:, None]
        else:
            jacobian = self._whitening @ jacobian
        wrt_systematics = jacobian[:, retained.systematic_slice]
        if model.is_structured and basis is None:
            precisions = retained.constraint_precisions[retained.systematic_slice]
            basis = _find_constrained_combinations(wrt_systematics, precisions)
        if basis is not None:
            wrt_systematics = wrt_systematics @ basis
        return np.column_stack([wrt_systematics, jacobian[:, retained.yield_slice]]), basis

    @property
    def _whitened_jacobian(self) -> Array:
        """The derivatives with respect to the systematics, followed by the yields."""
        return self._design[0]

    @cached_property
    def _information(self) -> Array:
        return self._whitened_jacobian.T @ self._whitened_jacobian

    @cached_property
    def _covariance_factor(self) -> Array:
        return self._factorize_covariance(1.0)

    def _compute_precisions(self, relative_width: float) -> Array:
        """Return the diagonal that the constraints add to `_information`."""
        parameters, basis = self.posterior.parameters, self._design[1]
        precisions = parameters.constraint_precisions[parameters.systematic_slice]
        if basis is not None:
            precisions = precisions @ basis**2
        precisions = np.append(precisions, (relative_width * self.scale) ** -2.0)
        return precisions + HESSIAN_JITTER * np.diag(self._information)

    def _factorize_covariance(self, relative_width: float) -> Array:
        """Return an upper triangular F for which ``F @ F.T`` is the covariance of the fit."""
        precisions = self._compute_precisions(relative_width)
        return factorize_inverse(self._information + np.diag(precisions)).T
