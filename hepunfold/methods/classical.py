"""The base class of the classical methods, which adds uncertainties to their point estimates."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import ClassVar, NamedTuple, Self

import numpy as np

from hepunfold.covariance import Covariance, get_variances, to_matrix, transform_covariance
from hepunfold.errors import check_choice, check_count
from hepunfold.inputs.replicas import Replicas
from hepunfold.linalg import symmetrize_matrix
from hepunfold.linear.complex_step import differentiate_solver
from hepunfold.linear.error_propagation import compute_smearing_matrix, propagate_statistical_errors
from hepunfold.linear.jacobians import Jacobians
from hepunfold.linear.products import apply_matrix
from hepunfold.linear.regularization_bias import RegularizationBias
from hepunfold.linear.system import LinearSystem
from hepunfold.linear.systematic_shifts import propagate_systematics
from hepunfold.linear.toys import estimate_toy_covariances
from hepunfold.linear.truth_posterior import MAX_COMPLETE_BIN_COUNT, TruthPrior
from hepunfold.matrices import is_sparse
from hepunfold.memory import FLOAT_BYTES, check_memory
from hepunfold.methods.base import Method
from hepunfold.parallel import map_in_order
from hepunfold.problem import Dataset
from hepunfold.result import BatchResult, Estimate
from hepunfold.shape.bias import ShapeBias
from hepunfold.shape.corrector import ShapeCorrector
from hepunfold.sparse_low_rank import AnyMatrix
from hepunfold.typing import Array, Executor, Record

MAX_TOYS = 1_000_000  # errors are then precise to 0.1%, so a larger count is an input mistake
# Matrix cells in one batch of datasets, where each dataset has a separate weighted matrix. The
# first bounds the memory. The second keeps the dozens of Jacobians in the CPU cache.
MAX_SOLVE_BATCH_CELLS = 4_000_000
MAX_JACOBIAN_BATCH_CELLS = 12_000
# Sparse Jacobians are faster than dense ones up to this fraction of filled cells in the response.
# Above the number of cells, they are used for their smaller memory.
MAX_SPARSE_JACOBIAN_FILL, MAX_DENSE_JACOBIAN_CELLS = 0.01, 10_000_000

USER_SELECTION = "the user"  # ``diagnostics["chosen_by"]`` for a regularization set by an option


class _Propagation(NamedTuple):
    solution: Array
    smearing: AnyMatrix
    covariance_by_source: Mapping[str, Covariance]
    shifts: dict[str, Array]
    replicas: Replicas | None


@dataclass(kw_only=True, eq=False)
class Classical(Method):
    """A method that implements `solve`, and inherits the propagation of all uncertainties.

    Parameters
    ----------
    errors
        ``"analytic"`` for first-order propagation, ``"toys"``, or None for values only.
    toys
        The number of toys for each statistical source.
    executor
        A `concurrent.futures` executor or Dask client for toys and systematics.
    roounfold_bins
        Treat empty bins as RooUnfold does: keep the bins without simulated entries or without
        efficiency, and give zero weight to measured bins with zero variance. Use the observed
        variances, and evaluate the derivatives at the observed data.
    bias_uncertainty
        Add the sources ``"regularization"`` and ``"shape"``. By default True, except under the
        conventions of RooUnfold or TUnfold.
    """

    TRUTH_PRIOR: ClassVar[TruthPrior] = TruthPrior()  # for the source "regularization"
    is_linear: ClassVar[bool] = False  # the derivative with respect to the data is constant
    # The measured peak memory on a dense square response, in matrices of its size.
    VALUE_MATRIX_COUNT: ClassVar[int] = 22
    ERROR_MATRIX_COUNT: ClassVar[int] = 34

    errors: str | None = "analytic"
    toys: int = 1000
    executor: Executor | None = None
    roounfold_bins: bool = False
    bias_uncertainty: bool | None = None

    def __post_init__(self) -> None:
        check_choice("errors", self.errors, ["analytic", "toys", None])
        check_count("toys", self.toys, 2, MAX_TOYS)
        check_choice("roounfold_bins", self.roounfold_bins, [False, True])
        check_choice("bias_uncertainty", self.bias_uncertainty, [False, True, None])
        if not self._keeps_sparse_response:
            self._check_dense_memory()

    @property
    def is_regularized(self) -> bool:
        """True unless the estimate is unbiased for every truth spectrum."""
        return True

    @property
    def corrects_shape_by_default(self) -> bool:
        """False, as these methods are defined on the simulated response."""
        return False

    @property
    def has_data_dependent_regularization(self) -> bool:
        """True if the result of `tune` depends on the data, so each dataset needs a call."""
        return False

    @property
    def uses_data_weights(self) -> bool:
        """True if `solve` builds a matrix from the errors of each dataset."""
        return False

    @property
    def differentiates_batches(self) -> bool:
        """True if `differentiate` accepts a batch of datasets."""
        return False

    @property
    def solves_response_batches(self) -> bool:
        """True if `solve` accepts a batch of matrices and spectra."""
        return False

    @property
    def solves_sparse_response(self) -> bool:
        """True if `solve` accepts a sparse matrix."""
        return False

    @property
    def has_sparse_jacobians(self) -> bool:
        """True if `differentiate` accepts a sparse matrix."""
        return False

    @abstractmethod
    def solve(self, system: LinearSystem) -> Array:
        """Return the unknowns, of shape (..., unknowns), for ``system.data`` of (..., measured)."""

    def differentiate(self, system: LinearSystem, jacobians: Jacobians) -> Array:
        """Fill in the `jacobians` of `solve`, and return the unknowns.

        The default is complex-step differentiation, so `solve` must meet the requirements of
        `hepunfold.linear.complex_step`. An analytic override is several times faster.
        """
        return differentiate_solver(self.solve, system, jacobians)

    def tune(self, system: LinearSystem) -> tuple[Record, Record]:
        """Select the regularization for one dataset.

        Returns
        -------
        attributes
            Set on a copy of this method, which then solves the system, its toys and its variations.
        diagnostics
            Added to `Result.diagnostics`.
        """
        return {}, {}

    def diagnose_solution(self, system: LinearSystem, solution: Array) -> Record:
        """Return further entries of `Result.diagnostics`. It is called on the tuned copy."""
        return {}

    def compute_prior_covariance(self, system: LinearSystem) -> Array | None:
        """Return the prior's contribution to the posterior covariance, for a Bayesian method."""
        return None

    def compute_correction(self, system: LinearSystem, solution: Array) -> Array | None:
        """Return any matrix that removes from `solution` the bias from a noisy simulation.

        A method that overrides this also overrides `_solve_corrected`.
        """
        return None

    def unfold(self, data: Dataset) -> Estimate:
        """Unfold one dataset."""
        system = self._build_system(data)
        tuned_method, diagnostics = self._fix_regularization(system)
        if not data.variances.all():
            diagnostics["empty"] = system.find_bins_with_empty_data()
        return self._compute_estimate(tuned_method, system, diagnostics)

    def unfold_many(self, data: Dataset) -> BatchResult:
        """Unfold each dataset as `unfold` would, in batches where the method permits."""
        if self._requires_separate_solves(data):
            solutions = self._solve_separately(data)
        else:
            solutions = self._solve_in_batches(data)
        values = solutions[:, : self.problem.truth_binning.size]
        return BatchResult(values, partial(self._compute_all_errors, data))

    def _requires_separate_solves(self, data: Dataset) -> bool:
        return self.has_data_dependent_regularization or self._build_system(data).is_correlated

    def _solve_separately(self, data: Dataset) -> Array:
        systems = map(self._build_system, _split_datasets(data))
        return np.array(
            [self._fix_regularization(system)[0]._solve_corrected(system) for system in systems]
        )

    def _solve_in_batches(self, data: Dataset) -> Array:
        tuned_method, _ = self._fix_regularization(self._build_system(data.mean_dataset))
        batch_size = len(data.values)
        if self.uses_data_weights:
            batch_size = max(MAX_SOLVE_BATCH_CELLS // self._nominal_system.matrix.size, 1)
        systems = map(self._build_system, _split_datasets(data, batch_size))
        return np.concatenate([tuned_method._solve_corrected(system) for system in systems])

    def _solve_corrected(self, system: LinearSystem) -> Array:
        """Return the solution with any `compute_correction` applied."""
        return self.solve(system)

    def _compute_all_errors(self, data: Dataset) -> Array:
        """Return the total errors of every dataset, as [dataset, truth bin]."""
        if self.errors is None:
            return np.full((len(data.values), self.problem.truth_binning.size), np.nan)
        batch_size = None
        is_vectorized = self.differentiates_batches and self.errors == "analytic"
        has_own_shapes = self._has_shape_source and not self._shape_corrector.can_share_correction(
            data
        )
        is_vectorized &= self.problem.truth_binning.size <= MAX_COMPLETE_BIN_COUNT
        is_vectorized &= not self._keeps_sparse_response
        if is_vectorized and not (has_own_shapes or self._requires_separate_solves(data)):
            batch_size = MAX_JACOBIAN_BATCH_CELLS // self._nominal_system.matrix.size + 1
        serial_method = self._copy_with(executor=None)  # an executor cannot be sent to a worker
        compute_errors = partial(
            serial_method._compute_batch_errors, data.mean_dataset, has_own_shapes
        )
        batches = _split_datasets(data, batch_size)
        return np.vstack(map_in_order(compute_errors, batches, self.executor))

    def _compute_batch_errors(
        self, mean_data: Dataset, has_own_shape: bool, batch: Dataset
    ) -> Array:
        tuning_data = batch if self.has_data_dependent_regularization else mean_data
        tuned_method, _ = self._fix_regularization(self._build_system(tuning_data))
        propagation = self._propagate_errors(
            tuned_method, self._build_system(batch), mean_data, has_own_shape
        )
        variances = list(map(get_variances, propagation.covariance_by_source.values()))
        variances += [(shifts**2).mean(0) for shifts in propagation.shifts.values()]
        return np.sqrt(sum(variances))

    @property
    def _keeps_sparse_response(self) -> bool:
        if not (self.solves_sparse_response and is_sparse(matrix := self.problem.matrix)):
            return False
        cell_count = math.prod(matrix.shape)
        is_narrow = matrix.nnz <= MAX_SPARSE_JACOBIAN_FILL * cell_count
        prefers_sparse = is_narrow or cell_count > MAX_DENSE_JACOBIAN_CELLS
        return self.errors is None or (self.has_sparse_jacobians and prefers_sparse)

    def _check_dense_memory(self) -> None:
        truth_count, measured_count = (
            self.problem.truth_binning.size,
            self.problem.measured_bin_count,
        )
        matrix_count = self.ERROR_MATRIX_COUNT if self.errors else self.VALUE_MATRIX_COUNT
        # About half of the matrices have truth bins on both axes.
        cell_count = truth_count * (truth_count + max(truth_count, measured_count)) / 2
        check_memory(
            matrix_count * FLOAT_BYTES * cell_count,
            f"This method, on dense matrices of {measured_count:,} by {truth_count:,} bins,",
            'Merge bins, or use "ibu" without smoothing, "bin_by_bin" or "profile" on a sparse '
            "response.",
        )

    @property
    def _has_shape_source(self) -> bool:
        return self._has_bias_sources and self._shape_corrector.has_bin_edges

    @property
    def _has_bias_sources(self) -> bool:
        if self.bias_uncertainty is None:
            return not self._nominal_system.uses_observed_variances
        return self.bias_uncertainty

    @cached_property
    def _shape_corrector(self) -> ShapeCorrector:
        return ShapeCorrector(self.problem)

    @cached_property
    def _nominal_system(self) -> LinearSystem:
        """The system with placeholder data, and without systematics, which workers get singly."""
        zeros = np.zeros(self.problem.measured_bin_count)
        return self.create_system(Dataset(zeros, zeros))

    def create_system(self, data: Dataset) -> LinearSystem:
        """Return the system of `data`, with this method's treatment of empty bins."""
        return LinearSystem.from_problem(
            self.problem.without_systematics(),
            data,
            self.roounfold_bins,
            keeps_sparse=self._keeps_sparse_response,
        )

    def _build_system(self, data: Dataset) -> LinearSystem:
        return replace(self._nominal_system, observed=data)

    def _fix_regularization(self, system: LinearSystem) -> tuple[Self, Record]:
        """Return a picklable copy with the attributes from `tune`, and the diagnostics."""
        attributes, diagnostics = self.tune(system)
        return self._copy_with(problem=system.problem, executor=None, **attributes), diagnostics

    def _copy_with(self, **attributes: object) -> Self:
        # `dataclasses.replace` would repeat the warnings and the factorizations of __post_init__.
        method = copy(self)
        for name, value in attributes.items():
            setattr(method, name, value)
        return method

    def _compute_estimate(
        self, tuned_method: Self, system: LinearSystem, diagnostics: Record
    ) -> Estimate:
        if self.errors is None:
            solution = tuned_method._solve_corrected(system)
            diagnostics = diagnostics | tuned_method.diagnose_solution(system, solution)
            return build_estimate(system, solution, diagnostics)
        propagation = self._propagate_errors(tuned_method, system, system.observed)
        diagnostics = diagnostics | tuned_method.diagnose_solution(system, propagation.solution)
        return replace(
            build_estimate(system, propagation.solution, diagnostics),
            covariance_by_source=propagation.covariance_by_source,
            shifts=propagation.shifts,
            smearing=propagation.smearing,
            replicas=propagation.replicas,
        )

    def _propagate_errors(
        self,
        tuned_method: Self,
        system: LinearSystem,
        reference_data: Dataset,
        has_own_shape: bool = False,
    ) -> _Propagation:
        problem, truth_bins = system.problem, slice(system.truth_bin_count)
        jacobians = Jacobians(
            includes_simulation=problem.has_response_errors and self.errors != "toys"
        )
        linearized_system = system
        if not (self.is_linear or system.uses_observed_variances):
            linearized_system = system.replace_observed_values(system.expected.values)
        solution = tuned_method.differentiate(linearized_system, jacobians)
        smearing = compute_smearing_matrix(linearized_system, jacobians, solution)[
            ..., truth_bins, :
        ]
        if linearized_system is not system:
            solution = tuned_method.solve(system)

        if self.errors == "toys":
            covariance_by_source = estimate_toy_covariances(
                tuned_method.solve,
                linearized_system,
                toy_count=self.toys,
                seed=self.seed,
                executor=self.executor,
                solves_response_batches=self.solves_response_batches,
            )
        else:
            covariance_by_source = propagate_statistical_errors(linearized_system, jacobians)
            if system.has_fitted_fakes:
                covariance_by_source = {
                    source: transform_covariance(cov, itemgetter((..., truth_bins)))
                    for source, cov in covariance_by_source.items()
                }
        if (prior_covariance := tuned_method.compute_prior_covariance(system)) is not None:
            covariance_by_source["data"] += prior_covariance
        correction = tuned_method.compute_correction(system, solution)
        shifts = propagate_systematics(
            tuned_method.solve,
            system,
            solution[..., truth_bins],
            self.problem.systematics,
            reference_data,
            self.executor,
            None if correction is None else correction[..., truth_bins, truth_bins],
        )
        if correction is not None:
            solution = apply_matrix(correction, solution)
            # The attenuation is part of the smearing of the true response, which is not known.
            identity = np.diag(system.unknown_mask)[truth_bins]
            correction = correction[..., truth_bins, truth_bins]
            smearing = identity + correction @ (smearing - identity)
            for source, cov in covariance_by_source.items():
                covariance_by_source[source] = symmetrize_matrix(
                    correction @ to_matrix(cov) @ correction.mT
                )

        sources: Mapping[str, Covariance] = covariance_by_source
        if self._has_bias_sources and self.is_regularized:
            bias = RegularizationBias(system, smearing, self.TRUTH_PRIOR)
            sources = bias.append_to(covariance_by_source)
        replicas = system.observed.replicas
        if self._has_shape_source or replicas:
            wrt_observed = system.chain_data_jacobian(jacobians.wrt_data)[..., truth_bins, :]
        if replicas:
            replicas = replicas.transform(partial(apply_matrix, wrt_observed))
            if correction is not None:
                replicas = replicas.transform(partial(apply_matrix, correction))
        if self._has_shape_source:
            shape_data = system.observed if has_own_shape else reference_data
            shape_bias = ShapeBias(self._shape_corrector, shape_data, system.observed, wrt_observed)
            sources = shape_bias.append_to(sources)
        return _Propagation(solution, smearing[..., truth_bins], sources, shifts, replicas)


def build_estimate(system: LinearSystem, solution: Array, diagnostics: Record) -> Estimate:
    """Return the truth bins of `solution`, without errors. Fitted fakes enter `expected` only."""
    expected = None
    if system.has_fitted_fakes:
        expected = system.fold(solution) + system.problem.background.values
    return Estimate(
        solution[: system.truth_bin_count],
        diagnostics=diagnostics,
        expected=expected,
        interpolates_unconstrained_bins=system.roounfold_bins,
    )


def _split_datasets(data: Dataset, batch_size: int | None = None) -> list[Dataset]:
    """Split along the first axis: into batches, or into single datasets without that axis."""
    variances = np.broadcast_to(data.variances, data.values.shape)
    indices = [
        start if batch_size is None else slice(start, start + batch_size)
        for start in range(0, len(data.values), batch_size or 1)
    ]
    return [Dataset(data.values[index], variances[index], data.cov) for index in indices]
