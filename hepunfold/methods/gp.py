"""Unfolding with a Gaussian process (Bozson, Cowan and Spano 2018).

The hyperparameters maximize the marginal likelihood. For each length, one eigendecomposition
diagonalizes the covariance of the data, which makes the search for the amplitude inexpensive.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from hepunfold.binning import Binning
from hepunfold.errors import InputError, check_choice, check_number
from hepunfold.linalg import compute_matrix_power
from hepunfold.linear.grid_search import minimize_on_log_grid
from hepunfold.linear.jacobians import Jacobians
from hepunfold.linear.least_squares import (
    LinearEstimator,
    compute_unweighted_inverse,
    differentiate_reference_spectrum,
    solve_with_gaussian_prior,
    unwhiten_estimator,
)
from hepunfold.linear.system import LinearSystem
from hepunfold.methods.classical import USER_SELECTION
from hepunfold.methods.least_squares import LeastSquares
from hepunfold.typing import Array, Record

MAX_LENGTH = 100.0  # in ranges of an axis, where the kernel is constant to 5e-5
MIN_LENGTH_DIVISOR = 5  # at the bin spacing over this, neighbors have a correlation of 4e-6
LENGTHS_PER_DECADE = 5  # the marginal likelihood is smooth in log(length) at this spacing
# Relative to the amplitude that reproduces the total power of the data. The lower limit prevents
# a result of 0 +- 0 for a dataset of a few events.
RELATIVE_AMPLITUDES = np.geomspace(1 / 5, 1e4, 40)
AMPLITUDE_RTOL = 1e-9  # keeps the profiled likelihood smooth enough for the search in length


@dataclass(kw_only=True, eq=False)
class GaussianProcess(LeastSquares):
    """The posterior mean under the prior covariance ``amplitude^2 exp(-(z - z')^2 / 2 length^2)``.

    The prior has mean zero, and applies to the spectrum divided by the simulated shape,
    T / mean(T). Along each axis, z is the bin index divided by (bins - 2). The uncertainty from
    the data is the posterior covariance.

    Parameters
    ----------
    amplitude, length
        The prior's standard deviation in a bin of mean content, and its correlation length. By
        default they maximize the marginal likelihood.
    relative
        False applies the prior to the bin contents, as RooUnfold does. That is biased for a
        steep spectrum or unequal bins.
    weighted
        False first reduces the data with the unweighted pseudo-inverse, as RooUnfold does. That
        loses precision if there are more measured bins than truth bins.
    """

    amplitude: float | None = None
    length: float | None = None
    relative: bool = True
    weighted: bool = True

    differentiates_batches = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("relative", self.relative, [True, False])
        check_choice("weighted", self.weighted, [True, False])
        for name, value in (("amplitude", self.amplitude), ("length", self.length)):
            if value is not None and check_number(name, value) == 0:
                raise InputError(f"{name} must be greater than 0, not {value!r}.")
        self._squared_distances = _compute_squared_distances(self.problem.truth_binning)

    @property
    def has_data_dependent_regularization(self) -> bool:
        """True if a hyperparameter is not set, or if the unweighted reduction is used."""
        return self.amplitude is None or self.length is None or not self.weighted

    def tune(self, system: LinearSystem) -> tuple[Record, Record]:
        """Select the amplitude and the length."""
        matrix, data = self._reduce_system(system)
        squared_distances = self._select_active_distances(system)

        def profile_amplitude(length: float) -> tuple[float, float]:
            signal_covariance = matrix @ _evaluate_kernel(squared_distances, length) @ matrix.T
            eigenvalues, eigenvectors = np.linalg.eigh(signal_covariance)
            squared_data = (data @ eigenvectors) ** 2
            return _fit_amplitude(np.maximum(eigenvalues, 0), squared_data, self.amplitude)

        length = self.length
        if length is None:
            cost = np.vectorize(lambda length: profile_amplitude(length)[1], otypes=[float])
            min_distance = (
                self._squared_distances[self._squared_distances > 0].min(initial=1) ** 0.5
            )
            min_length = min_distance / MIN_LENGTH_DIVISOR
            point_count = round(LENGTHS_PER_DECADE * np.log10(MAX_LENGTH / min_length))
            length = minimize_on_log_grid(cost, min_length, MAX_LENGTH, point_count)[0]
        hyperparameters = {"amplitude": profile_amplitude(length)[0], "length": length}
        is_fixed = self.amplitude is not None and self.length is not None
        reason = USER_SELECTION if is_fixed else "the greatest marginal likelihood"
        return hyperparameters, hyperparameters | {"chosen_by": reason}

    def build_estimator(self, system: LinearSystem) -> LinearEstimator:
        """Return the posterior mean's gain matrix, and a factor of the posterior covariance."""
        key = "gp", self.amplitude, self.length
        if key not in system.decomposition_cache:
            system.decomposition_cache[key] = self._solve_posterior(system)
        return system.decomposition_cache[key]

    def compute_weighted_residual(self, system: LinearSystem, solution: Array) -> Array:
        """Return ``W'W (data - P x)``, with W of the reduced data if `weighted` is False."""
        if self.weighted:
            return super().compute_weighted_residual(system, solution)
        whitening = _build_reduced_whitening(system)
        return whitening @ (system.data - system.fold(solution)) @ whitening

    def differentiate(self, system: LinearSystem, jacobians: Jacobians) -> Array:
        """Add the dependence of the prior's shape and of the reduction on the simulation."""
        solution = super().differentiate(system, jacobians)
        if jacobians.includes_simulation and self.relative:
            jacobians.wrt_spectrum = differentiate_reference_spectrum(system, jacobians, solution)
            # The shape T / mean(T) does not depend on the normalization of T.
            truth = system.spectrum[: system.truth_bin_count]
            wrt_truth = jacobians.wrt_spectrum[:, : system.truth_bin_count]
            wrt_truth -= (wrt_truth @ (truth / truth.sum()))[:, None]
        if jacobians.includes_simulation and not self.weighted:
            _add_reduction_terms(system, jacobians)
        return solution

    def compute_prior_covariance(self, system: LinearSystem) -> Array:
        """Return the posterior covariance minus the propagated covariance of the data."""
        gain_matrix, factor = (
            matrix[: system.truth_bin_count] for matrix in self.build_estimator(system)
        )
        prior_columns = factor[:, -system.truth_bin_mask.sum() :]  # see `solve_penalized`
        covariance = prior_columns @ prior_columns.T
        has_subtracted_fakes = system.problem.fake_model.is_subtracted
        if has_subtracted_fakes and self.roounfold_bins and self.errors == "analytic":
            # RooUnfold's posterior treats the normalization of subtracted fakes as a constant.
            wrt_observed = system.chain_data_jacobian(gain_matrix)
            covariance += gain_matrix @ system.covariance @ gain_matrix.T
            covariance -= wrt_observed @ system.covariance @ wrt_observed.T
        return covariance

    def _select_active_distances(self, system: LinearSystem) -> Array:
        return self._squared_distances[np.ix_(system.truth_bin_mask, system.truth_bin_mask)]

    def _compute_prior_shape(self, system: LinearSystem) -> Array:
        truth = system.spectrum[: system.truth_bin_count]
        shape = truth / truth.mean() if self.relative else np.ones(truth.size)
        return shape[system.truth_bin_mask]

    def _reduce_system(self, system: LinearSystem) -> tuple[Array, Array]:
        """Return the whitened matrix on ``x / shape``, and the data, in its column space."""
        augmented = np.column_stack([system.active_matrix, system.data])
        if self.weighted:
            whitened = system.whiten(augmented)
        else:
            whitened = _build_reduced_whitening(system) @ augmented
        truth_columns, fake_columns = np.split(whitened[:, :-1], [system.truth_bin_mask.sum()], 1)
        if fake_columns.size:  # the yields of fakes are free, so their columns are projected out
            fake_projection = np.linalg.pinv(fake_columns) @ truth_columns
            truth_columns = truth_columns - fake_columns @ fake_projection
        q, r = np.linalg.qr(truth_columns * self._compute_prior_shape(system))
        return r, whitened[:, -1] @ q

    def _solve_posterior(self, system: LinearSystem) -> LinearEstimator:
        assert self.amplitude is not None and self.length is not None
        kernel = _evaluate_kernel(self._select_active_distances(system), self.length)
        eigenvalues, eigenvectors = np.linalg.eigh(kernel)
        mode_sigmas = self.amplitude * np.sqrt(np.maximum(eigenvalues, 0))
        prior_factor = self._compute_prior_shape(system)[:, None] * eigenvectors * mode_sigmas
        if self.weighted:
            estimator = solve_with_gaussian_prior(system.whitened_matrix, prior_factor)
            return unwhiten_estimator(estimator, system)
        whitening = _build_reduced_whitening(system)
        gain, factor = solve_with_gaussian_prior(whitening @ system.active_matrix, prior_factor)
        return LinearEstimator(system.expand_rows(gain @ whitening), system.expand_rows(factor))


def _compute_squared_distances(binning: Binning) -> Array:
    """Return ``|z - z'|^2`` for each pair of bins. Different categories are infinitely distant."""
    squared_distances = np.zeros((binning.size, binning.size))
    for axis_index, axis in enumerate(binning.axes):
        bounds = binning.bounds(axis_index)
        edges = np.unique(bounds)
        bin_count = edges.size - 1
        z = np.searchsorted(edges, bounds).mean(0) / max(bin_count - 2, 1)  # RooUnfold's scale
        axis_term = np.subtract.outer(z, z) ** 2
        squared_distances += np.where(axis_term > 0, np.inf, 0) if axis.categories else axis_term
    return squared_distances


def _evaluate_kernel(squared_distances: Array, length: float) -> Array:
    return np.exp(squared_distances * (-0.5 / length**2))


def _fit_amplitude(
    eigenvalues: Array, squared_data: Array, fixed_amplitude: float | None
) -> tuple[float, float]:
    """Return the amplitude and -2 ln L, for modes of variance ``1 + amplitude^2 eigenvalues``."""

    def compute_cost(squared_amplitude: Array | float) -> Array:
        variances = 1 + np.multiply.outer(squared_amplitude, eigenvalues)
        return (squared_data / variances + np.log(variances)).sum(-1)

    def differentiate_cost(squared_amplitude: float) -> float:
        precisions = 1 / (1 + squared_amplitude * eigenvalues)
        return float((eigenvalues * precisions) @ (1 - squared_data * precisions))

    if fixed_amplitude is not None:
        return fixed_amplitude, float(compute_cost(fixed_amplitude**2))
    grid = RELATIVE_AMPLITUDES**2 * (squared_data.sum() + 1) / eigenvalues.sum()
    index = int(compute_cost(grid).argmin())
    low, high = grid[max(index - 1, 0)], grid[min(index + 1, grid.size - 1)]
    squared_amplitude = grid[index]
    if differentiate_cost(low) < 0 < differentiate_cost(high):
        squared_amplitude = brentq(differentiate_cost, low, high, xtol=AMPLITUDE_RTOL * low)
    return float(np.sqrt(squared_amplitude)), float(compute_cost(squared_amplitude))


def _build_reduced_whitening(system: LinearSystem) -> Array:
    """Return W for the orthogonal projection of the data on the column space of P."""
    basis = np.linalg.qr(system.active_matrix)[0]
    return compute_matrix_power(basis.T @ system.covariance @ basis, -0.5) @ basis.T


def _add_reduction_terms(system: LinearSystem, jacobians: Jacobians) -> None:
    """Add the derivative of `_build_reduced_whitening` with respect to P."""
    inverse, covariance = compute_unweighted_inverse(system), system.covariance
    residual_projector = np.eye(len(system.matrix)) - system.matrix @ inverse
    gain_matrix, weighted_residual = jacobians.wrt_data, jacobians.wrt_back.terms[0].vector
    jacobians.wrt_back.add_term(
        gain_matrix @ inverse.T, residual_projector @ (system.data - covariance @ weighted_residual)
    )
    jacobians.wrt_fold.add_term(
        -gain_matrix @ covariance @ residual_projector, inverse @ weighted_residual
    )
