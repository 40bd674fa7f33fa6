"""Infer the shape of the truth from the data, and derive the effective response.

The coefficients a of the modes are a Gaussian process, whose amplitudes maximize the marginal
likelihood. Their posterior mean is linear in the logarithm of the signal s, ``da = B ds``. It is
zero where the data show no trend. With ``s = E(a) t``, the effective response is

    ds / dt = (1 - J B)^-1 E,    J = d(E t) / da.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

import numpy as np

from hepunfold.linalg import safe_divide, to_dense
from hepunfold.matrices import is_sparse, scale_columns, scale_rows
from hepunfold.problem import Dataset, Problem
from hepunfold.problem.shape_correction import ShapeCorrection
from hepunfold.shape.basis import ModeKind
from hepunfold.shape.model import ShapeExpansion, ShapeModel
from hepunfold.shape.smoother import RIDGE, compute_gain, fit_prior_variances
from hepunfold.statistics import compute_event_weights
from hepunfold.typing import Array, Matrix

MIN_SIGNAL_FRACTION = 1e-6  # of the scaled simulation; keeps the logarithm of the signal finite
MAX_LOG_CHANGE = 2  # the first-order expansion of that logarithm is meaningless beyond this
FREE_RATE_UNCERTAINTY = 0.1  # relative; limits the weight of the bins that a free rate dominates
# The shape is smoothed with this multiple of the fitted variances. Noise in the shape costs no
# precision, as it offsets that of the unfolding, whereas excess smoothing leaves a bias.
SMOOTHING_VARIANCE_RATIO = 30

# The relative uncertainty of the correction for each axis, with a resolution model or sub-bins.
ESTIMATED_UNCERTAINTY, KNOWN_UNCERTAINTY = 0.10, 0.04
FEW_BINS_UNCERTAINTY = 1.5  # over the squared number of bins, as a few do not show the curvature
# Above this frequency for each bin width, the correction from a mode is uncertain by 100%.
STEP_FREQUENCY = 1.1 * np.pi
# A bias of exactly one standard deviation is covered in only half of all experiments.
UNCORRECTED_BIAS_RATIO = 1.2
# The expansion is invalid, as at a line or a cutoff, above this relative uncertainty of a measured
# bin's signal, or this deviation of the log ratio from its mean in a truth bin.
MAX_RELATIVE_ERROR, MAX_LOG_DEVIATION = 0.4, 1.5
MAX_CG_ITERATIONS = 1000  # for the bin shifts of a sparse response, which are only a diagnostic
MIN_SHIFT_SIGMAS = 0.05  # a component of the uncertainty with a smaller norm is omitted


class CorrectionMode(Enum):
    """The response that a method unfolds with."""

    NONE = auto()  # the simulated one; the uncertainty then includes the correction
    REWEIGHTED = auto()  # E at the inferred shape, for a method that needs probabilities
    EFFECTIVE = auto()  # ds / dt, which has negative elements, and gives the exact errors


@dataclass(frozen=True, eq=False)
class _Observation:
    """The data as ``ln(P t)``, and the matrix that converts its residuals to unit variance."""

    log_signal: Array
    inverse_errors: Array
    projection: Array | None = None

    @classmethod
    def from_data(cls, model: ShapeModel, data: Dataset, truth: Array) -> Self:
        """Expand the logarithm to first order about the signal of the spectrum `truth`."""
        problem = model.problem
        signal, expected = problem.matrix @ truth, problem.fold(truth, data.values)
        errors = np.sqrt(_compute_variances(problem, data, truth, expected))
        is_used = (signal > 0) & (errors > 0) & problem.measured_bin_mask
        inverse_errors = safe_divide(signal * is_used, problem.fake_model.acceptance * errors)
        pulls = safe_divide(problem.subtract_background(data.values) - expected, errors)
        # Data below the background would otherwise be taken for a very steep spectrum.
        log_changes = safe_divide(pulls, inverse_errors).clip(-MAX_LOG_CHANGE, MAX_LOG_CHANGE)
        log_signal = np.log(np.where(is_used, signal, 1)) + log_changes

        # Only the combinations of the data that measure truth bins are used. The others test the
        # response, so a misfit there is no evidence of a shape.
        if problem.truth_bin_mask.sum() >= min(int(is_used.sum()), model.basis.kinds.size):
            return cls(log_signal, inverse_errors)
        columns = safe_divide(inverse_errors, signal)[:, None] * to_dense(problem.matrix) * truth
        return cls(log_signal, inverse_errors, np.linalg.qr(columns[:, problem.truth_bin_mask]).Q.T)

    def whiten(self, changes: Array, signal: Array) -> Array:
        """Convert `changes[measured bin, column]` of `signal` to observations of unit variance."""
        whitened = safe_divide(self.inverse_errors, signal * (signal > 0))[:, None] * changes
        return whitened if self.projection is None else self.projection @ whitened

    def linearize(self, expansion: ShapeExpansion) -> tuple[Array, Array]:
        """Return the design matrix [observation, mode], and the residuals of the observations."""
        signal = expansion.matrix @ expansion.truth
        residuals = signal * (self.log_signal - np.log(np.where(signal > 0, signal, 1)))
        design = self.whiten(expansion.total_jacobian, signal)
        return design, self.whiten(residuals[:, None], signal)[:, 0]


def infer_correction(
    model: ShapeModel, data: Dataset, initial_estimate: Array, mode: CorrectionMode
) -> ShapeCorrection | None:
    """Return the correction for one dataset, or None if it shows no smooth signal.

    Parameters
    ----------
    initial_estimate
        An approximate unfolded spectrum, at which the data's variances are evaluated.
    """
    problem, kinds, simulated = model.problem, model.basis.kinds, model.simulated_expansion
    if not (scale := float(safe_divide(initial_estimate.sum(), simulated.truth.sum()))):
        return None
    truth = np.maximum(initial_estimate, MIN_SIGNAL_FRACTION * scale * simulated.truth)
    observation = _Observation.from_data(model, data, truth)
    simulated = simulated._replace(
        truth=scale * simulated.truth, total_jacobian=scale * simulated.total_jacobian
    )
    design, residuals = observation.linearize(simulated)
    prior_variances, strength = fit_prior_variances(design, residuals, kinds)
    if not strength:
        return ShapeCorrection.from_uncertainty(truth, np.zeros((0, problem.measured_bin_count)))
    variances = prior_variances * np.where(kinds == ModeKind.CONSTANT, 1, SMOOTHING_VARIANCE_RATIO)

    # The model is expanded after one Newton step, and the second step is taken to first order.
    coefficients = compute_gain(design, variances) @ residuals
    if model.compute_max_deviation(coefficients) > MAX_LOG_DEVIATION:
        return None
    truth, matrix, jacobian, _, outside_change = expansion = model.expand(coefficients, scale)
    design, residuals = observation.linearize(expansion)
    gain, signal = compute_gain(design, variances), matrix @ truth
    step_without_data = gain @ (design @ coefficients) - coefficients
    step = step_without_data + gain @ residuals

    simulated_signal = problem.matrix @ truth
    change = signal - simulated_signal + jacobian @ step
    weights = safe_divide(observation.inverse_errors, simulated_signal)
    uncertain_changes = _list_uncertainties(
        model, jacobian, coefficients + step, change, outside_change, weights
    )
    # The data do not show the part ``a - gain design a`` of the shape.
    unresolved = (jacobian - jacobian @ (gain @ design)) * np.sqrt(prior_variances)
    shifts = np.column_stack([*uncertain_changes, unresolved])
    relative_errors = safe_divide(np.linalg.norm(shifts, axis=1), simulated_signal)
    is_measured = observation.inverse_errors * MAX_RELATIVE_ERROR > 1
    if np.any(is_measured & (relative_errors > MAX_RELATIVE_ERROR)):
        return None
    shifts /= np.maximum(relative_errors / MAX_RELATIVE_ERROR, 1)[:, None]
    if mode is CorrectionMode.NONE:
        shifts = np.column_stack([shifts, UNCORRECTED_BIAS_RATIO * change])
        relative_shifts = _compress_shifts(shifts, weights, simulated_signal)
        return ShapeCorrection.from_uncertainty(truth, relative_shifts)

    # The remaining step scales the rows, so that the model stays linear in t.
    is_effective = mode is CorrectionMode.EFFECTIVE and not model.is_large
    remaining_step = step_without_data if is_effective else step
    matrix = scale_rows(matrix, (1 + safe_divide(jacobian @ remaining_step, signal)).clip(0))
    if is_effective:
        columns = np.column_stack([to_dense(matrix), shifts])
        # (1 - J B)^-1 by the Woodbury identity.
        inner = np.eye(len(gain)) - gain @ observation.whiten(jacobian, signal)
        columns += jacobian @ np.linalg.solve(inner, gain @ observation.whiten(columns, signal))
        matrix, shifts = np.split(columns, [truth.size], axis=1)
    return ShapeCorrection(
        truth,
        scale_rows(matrix - problem.matrix, safe_divide(strength, simulated_signal)),
        _compress_shifts(shifts, weights, simulated_signal),
        -_solve_bin_shifts(scale_rows(problem.matrix, weights), truth, weights * change),
    )


def _solve_bin_shifts(design: Matrix, truth: Array, residuals: Array) -> Array:
    """Solve ``design @ (truth * shifts) = residuals``, with a unit constraint on each shift."""
    design = scale_columns(design, truth)
    information = design.T @ design
    constraints = 1 + RIDGE * information.diagonal()
    if not is_sparse(information):
        return np.linalg.solve(information + np.diag(constraints), residuals @ design)
    from scipy.sparse import diags_array
    from scipy.sparse.linalg import cg

    information += diags_array(constraints)
    preconditioner = diags_array(1 / information.diagonal())
    return cg(information, residuals @ design, M=preconditioner, maxiter=MAX_CG_ITERATIONS)[0]


def _compute_variances(problem: Problem, data: Dataset, truth: Array, signal: Array) -> Array:
    """Return the variance of the net data in each measured bin, at the expected `signal`."""
    event_weights = compute_event_weights(data.values, data.variances)
    variances = event_weights * np.maximum(signal + problem.background.values, event_weights)
    variances += problem.background.variances + problem.compute_fold_variances(truth)
    for systematic in problem.systematics:
        varied_backgrounds = systematic.variations[0].backgrounds.items()
        variances += (
            sum(values - problem.backgrounds[name].values for name, values in varied_backgrounds)
            ** 2
        )
    return variances + ((FREE_RATE_UNCERTAINTY * problem.free_rate_templates) ** 2).sum(0)


def _list_uncertainties(
    model: ShapeModel,
    jacobian: Array,
    coefficients: Array,
    change: Array,
    outside_change: Array,
    weights: Array,
) -> list[Array]:
    """Return the uncertain fractions of the `change` from inside and from outside the bins."""
    lengths = [coordinate.length for coordinate in model.basis.coordinates if coordinate]
    uncertainty = len(lengths) * (
        ESTIMATED_UNCERTAINTY if model.is_estimated else KNOWN_UNCERTAINTY
    )
    uncertainty = np.hypot(uncertainty, FEW_BINS_UNCERTAINTY / max(min(lengths), 2) ** 2)
    inside_change = change - outside_change
    # Structure on the scale of one bin may be a step at its edge, which needs no correction.
    rough_change = jacobian @ (
        coefficients * np.minimum(model.basis.frequencies / STEP_FREQUENCY, 1) ** 2
    )
    roughness = safe_divide(*np.linalg.norm([rough_change, inside_change] * weights, axis=1))
    return [
        np.hypot(uncertainty, np.minimum(roughness, 1)) * inside_change,
        uncertainty * outside_change,
    ]


def _compress_shifts(shifts: Array, weights: Array, signal: Array) -> Array:
    """Return the significant principal components of `shifts[measured bin, component]`.

    They are relative to `signal`, as [component, measured bin].
    """
    _, singular_values, vectors = np.linalg.svd(weights[:, None] * shifts, full_matrices=False)
    return safe_divide(vectors[singular_values > MIN_SHIFT_SIGMAS] @ shifts.T, signal)
