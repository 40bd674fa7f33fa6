"""The linear system ``matrix @ x = data`` that a classical method solves."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from hepunfold.linalg import safe_divide, to_dense
from hepunfold.linear.expectation import Expectation, estimate_expectation
from hepunfold.linear.products import append_columns, apply_matrix, as_row
from hepunfold.matrices import compute_column_sums, is_sparse, scale_columns, scale_rows
from hepunfold.problem import Dataset, Problem
from hepunfold.problem.total_variance import split_total_variance
from hepunfold.typing import Array, BoolArray, Matrix

# A truth bin with more than this fraction of its reconstructed entries in data bins of zero
# variance has a noticeably underestimated error.
MIN_EMPTY_FRACTION = 1 / 3
# Eigenvalues of the data's correlation matrix below this fraction of the largest are zero.
CORRELATION_RANK_RTOL = 1e-13


@dataclass(frozen=True, eq=False)
class LinearSystem:
    """A problem and its data, corrected for backgrounds and fakes.

    The unknowns x are the truth bins, followed by each channel's yield of fakes if the fake model
    fits them. W is the whitening matrix: W'W is the inverse covariance of `data`.

    Attributes
    ----------
    observed
        The uncorrected data. Their values may hold many datasets along a first axis, with
        variances for each dataset or shared by all.
    matrix
        P[measured, unknown], which is zero in excluded rows and columns. If the method
        `solves_response_batches`, it may hold toys along a first axis. If the method
        `solves_sparse_response`, it may be sparse.
    spectrum
        The simulated value of each unknown.
    measured_bin_mask, unknown_mask
        The active rows and columns of `matrix`.
    roounfold_bins
        If True, all bins are active, and measured bins with zero variance have zero weight.
    tunfold_conventions
        If True, all measured bins are active, those with zero variance in the data have zero
        weight, and the shifts from a varied response are of first order.
    background_shifts
        Rows s, over the measured bins, that each add ``outer(s, s)`` to `covariance`.
    simulation_variances
        Added to the variances in `errors`.
    has_penalty
        False if the method fits without any regularization.
    nominal
        For a toy or a variation, the system whose `expectation` it keeps.
    """

    problem: Problem
    observed: Dataset
    matrix: Any
    spectrum: Array
    measured_bin_mask: BoolArray
    unknown_mask: BoolArray
    roounfold_bins: bool
    tunfold_conventions: bool = False
    background_shifts: Array | None = None
    simulation_variances: Array | float = 0.0
    has_penalty: bool = True
    nominal: LinearSystem | None = None

    @classmethod
    def from_problem(
        cls,
        problem: Problem,
        observed: Dataset,
        roounfold_bins: bool = False,
        tunfold_conventions: bool = False,
        keeps_sparse: bool = False,
    ) -> Self:
        """Append the columns of fitted fakes, and exclude the bins without simulated entries."""
        matrix = problem.matrix if keeps_sparse else to_dense(problem.matrix)
        spectrum = problem.simulated_truth
        measured_bin_mask, unknown_mask = problem.measured_bin_mask, problem.truth_bin_mask
        if roounfold_bins or tunfold_conventions:
            problem = problem.with_observed_variances()
            measured_bin_mask = np.ones_like(measured_bin_mask)
        if roounfold_bins:
            unknown_mask = np.ones_like(unknown_mask)

        fakes = problem.fake_model.fitted_fakes
        if fakes.size:
            fake_yields = fakes.sum(-2)
            matrix = append_columns(matrix, safe_divide(fakes, as_row(fake_yields)))
            spectrum = np.append(spectrum, fake_yields * problem.channel_scales, -1)
            measured_bin_mask = measured_bin_mask | (np.atleast_2d(fakes.sum(-1)) > 0).any(0)
            unknown_mask = np.append(unknown_mask, (np.atleast_2d(fake_yields) > 0).any(0))

        if not (measured_bin_mask.all() and unknown_mask.all()):
            matrix = scale_columns(scale_rows(matrix, measured_bin_mask), unknown_mask)
        return cls(
            problem,
            observed,
            matrix,
            spectrum,
            measured_bin_mask,
            unknown_mask,
            roounfold_bins,
            tunfold_conventions,
        )

    def replace_problem(self, problem: Problem) -> Self:
        """Return the system for another problem, with the same data and conventions."""
        system = self.from_problem(
            problem, self.observed, self.roounfold_bins, self.tunfold_conventions, self.is_sparse
        )
        return replace(
            system, background_shifts=self.background_shifts, nominal=self.nominal or self
        )

    def replace_matrix(self, matrix: Matrix) -> Self:
        """Return the system for another matrix, with the same weights."""
        return replace(self, matrix=matrix, nominal=self.nominal or self)

    def replace_observed_values(self, values: Array) -> Self:
        """Return the system for other observed values, with the same weights."""
        observed = replace(self.observed, values=values)
        return replace(self, observed=observed, nominal=self.nominal or self)

    @cached_property
    def expectation(self) -> Expectation:
        """The fit that estimates the expectation of the nominal data."""
        if self.nominal:
            return self.nominal.expectation
        return estimate_expectation(self.problem, self.observed, self.matrix, self.spectrum)

    @property
    def is_sparse(self) -> bool:
        """True if `matrix` is sparse. Its Jacobians are then of type `SparseLowRankMatrix`."""
        return is_sparse(self.matrix)

    @property
    def uses_observed_variances(self) -> bool:
        """True under the conventions of RooUnfold and TUnfold."""
        return self.roounfold_bins or self.tunfold_conventions

    @property
    def expected(self) -> Dataset:
        """The uncorrected data at which variances and derivatives are evaluated."""
        return self.observed if self.uses_observed_variances else self.expectation.dataset

    @cached_property
    def decomposition_cache(self) -> dict[Hashable, Any]:
        """The factorizations of this system that a method reuses between its calls."""
        return {}

    @property
    def truth_bin_count(self) -> int:
        """The number of truth bins, which are the first unknowns."""
        return self.problem.truth_binning.size

    @property
    def unknown_count(self) -> int:
        """The number of unknowns, active or not."""
        return self.unknown_mask.size

    @property
    def has_fitted_fakes(self) -> bool:
        """True if the unknowns include yields of fakes."""
        return self.unknown_count > self.truth_bin_count

    @property
    def truth_bin_mask(self) -> BoolArray:
        """The active truth bins."""
        return self.unknown_mask[: self.truth_bin_count]

    @property
    def active_matrix(self) -> Array:
        """The active columns of P."""
        return self.matrix if self.unknown_mask.all() else self.matrix[:, self.unknown_mask]

    @cached_property
    def efficiency(self) -> Array:
        """The column sums of P."""
        return compute_column_sums(self.matrix)

    @property
    def net_data(self) -> Array:
        """The observed values minus the backgrounds."""
        return self.problem.subtract_background(self.observed.values)

    @cached_property
    def data(self) -> Array:
        """The data corrected for backgrounds and fakes, of shape (..., measured)."""
        return self.problem.fake_model.correct_data(self.net_data) * self.measured_bin_mask

    def fold(self, truth: Array) -> Array:
        """Return ``P @ truth`` for vectors along the last axis."""
        return apply_matrix(self.matrix, truth)

    def back(self, measured: Array) -> Array:
        """Return the back projection ``P' @ measured`` for vectors along the last axis."""
        return apply_matrix(self.matrix.T if self.is_sparse else self.matrix.mT, measured)

    def scale_to_data(self, unknowns: Array) -> Array:
        """Scale `unknowns` so that their folded total equals that of each corrected dataset."""
        return unknowns * safe_divide(self.data.sum(-1, keepdims=True), self.efficiency @ unknowns)

    def expand_rows(self, active_rows: Array) -> Array:
        """Insert a row of zeros for each excluded unknown."""
        if self.unknown_mask.all():
            return active_rows
        rows = np.zeros((*active_rows.shape[:-2], self.unknown_count, active_rows.shape[-1]))
        rows[..., self.unknown_mask, :] = active_rows
        return rows

    def chain_data_jacobian(self, jacobian_wrt_data: Any) -> Any:
        """Convert a Jacobian with respect to `data` to one with respect to the observed values."""
        masked_jacobian = jacobian_wrt_data * self.measured_bin_mask
        return self.problem.fake_model.chain_data_jacobian(masked_jacobian)

    def find_bins_with_empty_data(self) -> list[int]:
        """Return the truth bins that depend substantially on data bins with zero variance."""
        empty_efficiency = self.back(self.expected.variances == 0)
        is_affected = empty_efficiency > MIN_EMPTY_FRACTION * self.efficiency
        return np.flatnonzero(is_affected[: self.truth_bin_count]).tolist()

    @cached_property
    def errors(self) -> Array:
        """The standard deviations that weight `data`. Derivatives treat them as constants."""
        variances = self.observed.variances
        if not self.uses_observed_variances:
            variances = self.expectation.weighting_variances
        variances = variances + self.problem.background.variances + self.simulation_variances
        if self.background_shifts is not None:
            variances = variances + (self.background_shifts**2).sum(0)
        if self.tunfold_conventions:
            variances = variances * (self.observed.variances > 0)
        elif not self.roounfold_bins:
            # A bin to which the user gives no variance gets the smallest positive one.
            min_variance = np.where(variances > 0, variances, np.inf).min(-1, keepdims=True)
            variances = np.where(variances > 0, variances, min_variance)
        return np.sqrt(variances) * np.abs(self._masked_acceptance)

    @property
    def covariance(self) -> Array:
        """The covariance that weights `data`, for a single dataset.

        It lacks the part of the observed covariance that would pull the total down.
        """
        observed_cov = 0 if self.observed.cov is None else self.observed.cov
        if self.background_shifts is not None:
            shifts = self.background_shifts * (self.errors > 0)
            observed_cov = observed_cov + shifts.T @ shifts
        covariance = observed_cov * np.outer(self._masked_acceptance, self._masked_acceptance)
        np.fill_diagonal(covariance, self.errors**2)
        if (shift := self._total_shift) is not None:
            covariance -= np.outer(shift * self._masked_acceptance, shift * self._masked_acceptance)
        return covariance

    @property
    def is_correlated(self) -> bool:
        """True if `covariance` may have off-diagonal elements."""
        return self.observed.cov is not None or self.background_shifts is not None

    @property
    def whitened_matrix(self) -> Array:
        """The active columns of W P."""
        return self.whiten(self.active_matrix)

    def whiten(self, matrix: Any) -> Any:
        """Return ``W @ matrix``."""
        standardized = scale_rows(matrix, safe_divide(1, self.errors))
        if not self.is_correlated:
            return standardized
        return self._inverse_sqrt_correlation @ standardized

    def whiten_vector(self, measured: Array) -> Array:
        """Return ``W @ measured`` for vectors along the last axis."""
        return self.whiten(measured[..., None])[..., 0]

    def postmultiply_whitening(self, matrix: Array) -> Array:
        """Return ``matrix @ W``."""
        if self.is_correlated:
            matrix = matrix @ self._inverse_sqrt_correlation
        return matrix * as_row(safe_divide(1, self.errors))

    @property
    def _masked_acceptance(self) -> Array:
        return self.measured_bin_mask * self.problem.fake_model.acceptance

    @cached_property
    def _total_shift(self) -> Array | None:
        if self.nominal:
            return self.nominal._total_shift
        if self.uses_observed_variances:
            return None
        _, shift = split_total_variance(
            self.problem, self.observed, self.measured_bin_mask, has_prior=self.has_penalty
        )
        return shift.values if shift else None

    @cached_property
    def _inverse_sqrt_correlation(self) -> Array:
        correlation = safe_divide(safe_divide(self.covariance, self.errors), self.errors[:, None])
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        # A combination with zero variance, such as a fixed total, gets the weight of one bin.
        # A pseudo-inverse would discard it.
        eigenvalues[eigenvalues < CORRELATION_RANK_RTOL * eigenvalues.max()] = 1
        return eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T


# Returns the unknowns, of shape (..., unknowns), for `data` of shape (..., measured).
type Solver = Callable[[LinearSystem], Array]
