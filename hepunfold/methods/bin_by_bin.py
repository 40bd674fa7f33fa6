"""Unfolding with a multiplicative correction factor for each truth bin."""

from dataclasses import dataclass

import numpy as np

from hepunfold.binning import Binning
from hepunfold.errors import InputError
from hepunfold.linalg import safe_divide, to_dense
from hepunfold.linear.jacobians import Jacobians
from hepunfold.linear.products import apply_matrix, multiply_matrices
from hepunfold.linear.system import LinearSystem
from hepunfold.matrices import build_matrix, list_cells
from hepunfold.methods.classical import Classical
from hepunfold.shape.inference import CorrectionMode
from hepunfold.sparse_low_rank import AnyMatrix, SparseLowRankMatrix, build_diagonal_like
from hepunfold.typing import Array, IndexArray


@dataclass(kw_only=True, eq=False)
class BinByBin(Classical):
    """Return ``x = data T / (P T)``, for the simulated truth spectrum T.

    Finer measured bins, and those of several channels, are first summed into the truth bins.
    Where entries migrate, the result is biased toward the simulated spectrum.
    """

    SHAPE_CORRECTION_MODE = CorrectionMode.REWEIGHTED
    VALUE_MATRIX_COUNT = 2
    differentiates_batches = True
    solves_sparse_response = True
    has_sparse_jacobians = True

    def __post_init__(self) -> None:
        super().__post_init__()
        problem, truth_binning = self.problem, self.problem.truth_binning
        target_bins = [
            self._map_to_truth_bins(channel.binning)
            if channel.has_signal
            else np.full(channel.binning.size, truth_binning.size)
            for channel in problem.channels
        ]
        # The truth bin that contains each measured bin, or the number of truth bins if none does.
        self._target_bins = np.concatenate(target_bins)
        if not problem.has_simulated_truth and self._has_migrations:
            raise InputError(
                "The response has migrations, so the correction factors of bin_by_bin depend on "
                "the simulated spectrum. Pass it as Response.from_matrix(..., truth=)."
            )
        has_signal = np.isin(
            np.arange(truth_binning.size), self._target_bins[problem.measured_bin_mask]
        )
        lacks_factor = problem.truth_bin_mask & ~has_signal
        if lacks_factor.any() and not self.roounfold_bins:
            bin_label = truth_binning.describe(lacks_factor.argmax())
            raise InputError(
                f"No simulated signal is measured in bin {bin_label}, so its correction factor is "
                'undefined. Use a method that models migrations, such as "ibu".'
            )

    def solve(self, system: LinearSystem) -> Array:
        """Apply the correction factors."""
        summation_matrix, simulated_totals = self._sum_simulation(system)
        factors = safe_divide(system.spectrum, simulated_totals)
        return factors * apply_matrix(summation_matrix, system.data)

    def differentiate(self, system: LinearSystem, jacobians: Jacobians) -> Array:
        """Differentiate ``x = data T / (P T)``."""
        summation_matrix, simulated_totals = self._sum_simulation(system)
        factors = safe_divide(system.spectrum, simulated_totals)
        jacobians.wrt_data = factors[:, None] * summation_matrix
        solution = apply_matrix(jacobians.wrt_data, system.data)
        if jacobians.includes_simulation:
            wrt_fold = -safe_divide(solution, simulated_totals)[..., None] * summation_matrix
            jacobians.wrt_fold.add_term(wrt_fold, system.spectrum)
            ratios = safe_divide(solution, system.spectrum)
            jacobians.wrt_spectrum = multiply_matrices(wrt_fold, system.matrix)
            jacobians.wrt_spectrum += build_diagonal_like(summation_matrix, ratios)
        return solution

    @property
    def _has_migrations(self) -> bool:
        rows, columns, values = list_cells(self.problem.matrix)
        return bool(values[self._target_bins[rows] != columns].any())

    def _map_to_truth_bins(self, measured_binning: Binning) -> IndexArray:
        """Return the index of the truth bin that contains each measured bin."""
        truth_binning = self.problem.truth_binning
        matches_by_index = self.roounfold_bins and measured_binning.size == truth_binning.size
        if matches_by_index or measured_binning.matches(truth_binning):
            return np.arange(truth_binning.size)
        try:
            return measured_binning.merged_into(truth_binning)
        except InputError:
            raise InputError(
                f"bin_by_bin requires measured bins that equal or subdivide the truth bins "
                f"({truth_binning}), not {measured_binning}. Use another method."
            ) from None

    def _sum_simulation(self, system: LinearSystem) -> tuple[AnyMatrix, Array]:
        """Return the summation matrix [unknown, measured], and its sums of the simulation."""
        truth_bin_count = system.truth_bin_count
        contained_bins = np.flatnonzero(self._target_bins < truth_bin_count)
        fake_bins, fake_indices = np.nonzero(to_dense(system.matrix[:, truth_bin_count:]))
        rows = np.append(self._target_bins[contained_bins], truth_bin_count + fake_indices)
        columns = np.append(contained_bins, fake_bins)
        is_active = system.unknown_mask[rows] & system.measured_bin_mask[columns]
        cells = build_matrix(rows, columns, is_active, system.matrix.shape[::-1])
        matrix = SparseLowRankMatrix.from_matrix(cells) if system.is_sparse else to_dense(cells)
        simulated = system.fold(system.spectrum) + system.problem.out_of_range_counts
        return matrix, matrix @ simulated
