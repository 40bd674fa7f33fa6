"""The finest truth cells in which the counts of a simulation are known."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hepunfold.binning import Binning
from hepunfold.linalg import safe_divide
from hepunfold.matrices import build_matrix, compute_column_sums, list_cells
from hepunfold.response import MigrationCounts
from hepunfold.typing import Array, Matrix


@dataclass(frozen=True, eq=False)
class TruthCells:
    """The truth bins themselves, or their sub-bins and the finite cells outside them.

    Attributes
    ----------
    binning
        The cells.
    bins
        The truth bin of each cell; the number of truth bins for a cell outside them.
    counts, totals
        The measured entries as [measured bin, cell], and all entries of each cell.
    fakes
        The entries of each measured bin that are in no cell, and may come from beyond the cells.
    event_weights
        The mean weight of the entries in each cell.
    """

    binning: Binning
    bins: Array
    counts: Matrix
    totals: Array
    fakes: Array
    event_weights: Array

    @classmethod
    def from_simulation(cls, simulation: MigrationCounts, truth_binning: Binning) -> Self:
        """Distribute each count of `simulation` over its sub-bins, if it has any."""
        bin_count, sub_bins = truth_binning.size, simulation.sub_bins
        weights = _estimate_event_weights(simulation)
        if sub_bins is None:
            counts, fakes = simulation.counts, simulation.fakes
            return cls(
                truth_binning, np.arange(bin_count), counts, simulation.truth, fakes, weights[:-1]
            )

        grid, bins = sub_bins.grid, sub_bins.find_truth_bins(truth_binning)
        is_finite = np.isfinite([grid.bounds(axis) for axis in range(len(grid.axes))]).all((0, 1))
        is_used = is_finite | (bins < bin_count)
        sumw, is_inside = sub_bins.sumw[:, np.flatnonzero(is_used)], bins[is_used] < bin_count
        bins, counts = bins[is_used], _distribute_counts(simulation, sumw[:-1], bins[is_used])

        # Misses from another histogram are distributed like the whole truth bin.
        misses, magnitudes = compute_column_sums(sumw[-1:]), compute_column_sums(abs(sumw))
        sums, norms = (np.bincount(bins, terms, bin_count + 1) for terms in (misses, magnitudes))
        fractions = safe_divide(np.append(simulation.misses - sums[:-1], 0), norms)
        totals = compute_column_sums(counts) + misses + fractions[bins] * magnitudes

        # If the flow cells are filled, they hold all entries from outside the grid.
        fakes, flow_counts = simulation.fakes - counts @ ~is_inside, (sub_bins.sumw @ ~is_used)[:-1]
        fakes = np.minimum(fakes, flow_counts) if flow_counts.any() else fakes
        return cls(grid.masked(~is_used), bins, counts, totals, fakes, weights[bins])


def _distribute_counts(simulation: MigrationCounts, sumw: Matrix, bins: Array) -> Matrix:
    """Adjust `sumw[measured bin, cell]` to the matched counts, as those of a toy differ from it."""
    rows, cells, values = list_cells(sumw)
    shape, is_inside = simulation.counts.shape, bins[cells] < simulation.counts.shape[1]
    indices, magnitudes = (rows[is_inside], bins[cells[is_inside]]), np.abs(values[is_inside])
    sums, norms = (
        build_matrix(*indices, terms, shape) for terms in (values[is_inside], magnitudes)
    )
    adjusted = values.copy()
    adjusted[is_inside] += magnitudes * safe_divide(
        simulation.counts[indices] - sums[indices], norms[indices]
    )
    return build_matrix(rows, cells, adjusted, sumw.shape)


def _estimate_event_weights(simulation: MigrationCounts) -> Array:
    """Return the mean weight in each truth bin and of the fakes. It is tiny for an exact matrix."""
    sums = np.abs(np.append(simulation.truth, simulation.fakes.sum()))
    variances = np.nan_to_num(
        np.append(simulation.truth_variances, simulation.fake_variances.sum())
    )
    return np.maximum(safe_divide(variances, sums), np.finfo(float).eps * sums.max())
