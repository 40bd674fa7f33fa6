"""Iterative Bayesian unfolding (D'Agostini 1995), with the error propagation of Adye (2011).

The iteration is expectation maximization for a Poisson likelihood. Its Jacobians are accumulated
in reverse mode, from the last iteration to the first.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from hepunfold.errors import InputError, check_choice, warn
from hepunfold.linalg import to_dense
from hepunfold.linear.complex_step import compute_jacobian
from hepunfold.linear.jacobians import Jacobians
from hepunfold.linear.products import as_row, multiply_matrices
from hepunfold.linear.smoothing import smooth_spectrum
from hepunfold.linear.system import LinearSystem
from hepunfold.linear.truth_posterior import TruthPrior
from hepunfold.methods.iterative import Iterative
from hepunfold.problem import Dataset
from hepunfold.sparse_low_rank import build_diagonal_like, wrap_sparse
from hepunfold.typing import Array, FloatArray, Record

MIN_DENOMINATOR = 1e-290  # a count divided by a smaller number could overflow


class _Iteration(NamedTuple):
    """The intermediate values of one iteration."""

    prior: Array
    inverse_folded: Array  # 1 / (P prior)
    data_ratio: Array  # data / (P prior)
    update_factor: Array
    solution: Array  # prior * update_factor


@dataclass(kw_only=True, eq=False)
class IterativeBayes(Iterative):
    """Repeat ``x <- x / efficiency * P' (data / P x)``, starting from the prior.

    Data below the background give negative bins, for which ``P x`` could cross zero. The next
    iteration then starts from ``|x|``.

    Parameters
    ----------
    prior
        A truth spectrum with any normalization, or ``"flat"``. By default the simulated one.
    smoothing
        Smooth the spectrum between iterations. Requires a single truth axis.
    """

    DEFAULT_ITERATIONS = 4
    # Keeps the growth of the errors below 25% for data that agree with the simulation.
    TRUTH_PRIOR = TruthPrior(null_probability=0.85, length_exponent=0)

    prior: FloatArray | str | None = None
    smoothing: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("smoothing", self.smoothing, [False, True])
        binning = self.problem.truth_binning
        if self.smoothing and len(binning.axes) > 1:
            raise InputError(
                f"smoothing=True requires one truth axis, not {len(binning.axes)}. "
                'Omit it, or use the method "tikhonov".'
            )
        if isinstance(self.prior, np.ndarray):
            self._validate_prior(self.prior)
        else:
            check_choice("prior of ibu (or pass a spectrum)", self.prior, ["flat", None])
            self.prior = np.ones(binning.size) if self.prior == "flat" else None

    def _validate_prior(self, prior: Array) -> None:
        binning, truth_bin_mask = self.problem.truth_binning, self.problem.truth_bin_mask
        if prior.min() < 0:
            raise InputError(
                f"prior must not be negative, but is {prior.min():g} in bin "
                f"{binning.describe(prior.argmin())}."
            )
        if not prior[truth_bin_mask].any():
            raise InputError("prior must be positive in a truth bin with nonzero efficiency.")
        is_zero = truth_bin_mask & (prior == 0)
        if is_zero.any():
            bin_label = binning.describe(is_zero.argmax())
            warn(f"The prior is 0 in bin {bin_label}, so the result is 0 there for any data.")

    @property
    def differentiates_batches(self) -> bool:
        """True without smoothing, whose Jacobian is computed for one spectrum at a time."""
        return not self.smoothing

    @property
    def has_sparse_jacobians(self) -> bool:
        """True without smoothing, whose Jacobian is an array."""
        return not self.smoothing

    def tune(self, system: LinearSystem) -> tuple[Record, Record]:
        """Select the number of iterations, and reject data that would give 0 +- 0 in every bin."""
        if (total := system.data.sum()) <= 0 and not self.roounfold_bins:
            raise InputError(
                f"The data sum to {total:.4g} after background subtraction, but ibu requires a "
                'positive signal. Use "fbu" or "profile" for an upper limit, or "invert".'
            )
        return super().tune(system)

    def build_initial_spectrum(self, system: LinearSystem) -> Array:
        """Return the prior, normalized to the simulation so that it is comparable to the fakes."""
        if not isinstance(self.prior, np.ndarray):
            return system.spectrum
        truth, fake_yields = np.split(system.spectrum, [system.truth_bin_count], -1)
        scaled_prior = self.prior / self.prior.sum() * truth.sum(-1, keepdims=True)
        return np.append(scaled_prior, fake_yields, -1)

    def iterate(self, system: LinearSystem) -> Iterator[Array]:
        """Yield the unknowns after each iteration."""
        return (iteration.solution for iteration in self._trace_iterations(system))

    def compute_unfolding_matrix(self, data: Dataset) -> Array:
        """Return the last iteration's M[truth, measured], which maps the data to the result."""
        system = self._build_system(data)
        tuned_method, _ = self._fix_regularization(system)
        *_, last = islice(self._trace_iterations(system), tuned_method.iterations)
        scales = np.outer(last.prior * _invert_positive(system.efficiency), last.inverse_folded)
        return (to_dense(system.matrix).T * scales)[: system.truth_bin_count]

    def differentiate(self, system: LinearSystem, jacobians: Jacobians) -> Array:
        """Backpropagate through all iterations."""
        iterations = list(islice(self._trace_iterations(system), self.iterations))
        self._backpropagate(system, iterations, jacobians)
        return iterations[-1].solution

    def _trace_iterations(self, system: LinearSystem) -> Iterator[_Iteration]:
        data, inverse_efficiency = system.data, _invert_positive(system.efficiency)
        has_negative_bins = not self.roounfold_bins and data.min() < 0  # RooUnfold has no such rule
        prior = self.build_initial_spectrum(system)
        while True:
            inverse_folded = _invert_positive(system.fold(prior))
            data_ratio = data * inverse_folded
            update_factor = system.back(data_ratio) * inverse_efficiency
            solution = prior * update_factor
            yield _Iteration(prior, inverse_folded, data_ratio, update_factor, solution)
            prior = smooth_spectrum(solution) if self.smoothing else solution
            if has_negative_bins:
                prior = np.where((data < 0).any(-1, keepdims=True), np.abs(prior), prior)

    def _backpropagate(
        self, system: LinearSystem, iterations: list[_Iteration], jacobians: Jacobians
    ) -> None:
        """Fill in `jacobians`. Large arrays are updated in place, to limit the peak memory."""
        matrix, inverse_efficiency = wrap_sparse(system.matrix), _invert_positive(system.efficiency)
        transposed_matrix = matrix.T if system.is_sparse else np.ascontiguousarray(matrix.T)
        # The Jacobian of the final solution with respect to the solution of the current iteration.
        wrt_iterate = build_diagonal_like(matrix, np.ones(iterations[-1].solution.shape))
        jacobians.wrt_data = 0.0

        for index, iteration in reversed(list(enumerate(iterations))):
            scale = iteration.prior * inverse_efficiency
            wrt_back = wrt_iterate * as_row(scale)
            if iteration is iterations[-1]:  # wrt_back is diagonal, which saves a matrix product
                wrt_data = transposed_matrix * (scale * np.ones_like(iteration.solution))[..., None]
            else:
                wrt_data = multiply_matrices(wrt_back, transposed_matrix)
            wrt_data *= as_row(iteration.inverse_folded)
            jacobians.wrt_data += wrt_data
            if index == 0 and not jacobians.includes_simulation:
                return

            wrt_fold = wrt_data
            wrt_fold *= as_row(-iteration.data_ratio)
            if jacobians.includes_simulation:
                jacobians.wrt_fold.add_term(wrt_fold, iteration.prior)
                jacobians.wrt_back.add_term(wrt_back, iteration.data_ratio)
                efficiency_slope = as_row(iteration.solution * inverse_efficiency)
                jacobians.wrt_efficiency = jacobians.wrt_efficiency - wrt_iterate * efficiency_slope
            wrt_iterate *= as_row(iteration.update_factor)
            wrt_iterate += multiply_matrices(wrt_fold, matrix)
            if self.smoothing and index > 0:
                smoother_jacobian = compute_jacobian(
                    smooth_spectrum, iterations[index - 1].solution
                )
                wrt_iterate = multiply_matrices(wrt_iterate, smoother_jacobian)

        if self.prior is not None:  # an explicit prior does not depend on the simulation
            wrt_iterate *= np.arange(system.unknown_count) >= system.truth_bin_count
        jacobians.wrt_spectrum = wrt_iterate


def _invert_positive(values: Array) -> Array:
    """Return ``1 / values`` where they exceed `MIN_DENOMINATOR`, and 0 elsewhere."""
    return 1 / np.where(values > MIN_DENOMINATOR, values, np.inf)
