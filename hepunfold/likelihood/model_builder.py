"""Build the forward model and the log posterior of a problem and its data."""

from dataclasses import replace

import numpy as np

from hepunfold.likelihood.background_term import BackgroundTerm
from hepunfold.likelihood.distributions import Likelihood, build_likelihood
from hepunfold.likelihood.log_posterior import LogPosterior
from hepunfold.likelihood.model import Model, append_columns
from hepunfold.likelihood.parameters import ParameterKind, ParameterSet
from hepunfold.likelihood.priors import build_flat_prior
from hepunfold.likelihood.simulation_statistics import (
    build_signal_stat_matrix,
    build_signal_statistics,
)
from hepunfold.likelihood.systematic_effects import build_systematic_effects
from hepunfold.linalg import safe_divide, to_dense
from hepunfold.matrices import (
    clip_negative,
    compute_column_sums,
    get_values,
    is_sparse,
    replace_values,
    scale_rows,
)
from hepunfold.memory import FLOAT_BYTES, check_memory
from hepunfold.problem import Dataset, Problem
from hepunfold.problem.control_bins import add_control_background
from hepunfold.problem.families import expand_families
from hepunfold.problem.free_rates import FreeRate
from hepunfold.typing import Array, BoolArray, IndexArray

# With more parameters for the statistics of the simulation, eliminating them is faster.
MAX_DENSE_STAT_COUNT = 300
# The peak memory of a fit, in arrays of the size of its Jacobian and of its Hessian.
JACOBIAN_COPIES, HESSIAN_COPIES = 2.5, 5
CHANNEL_COPIES = 4  # the matrices over its truth bins that the elimination keeps for a channel
# Smaller elements, from Gaussian tails, give denormal products, which are several times slower.
MIN_RESPONSE_ELEMENT = 1e-150
# The reference spectrum is at least this fraction of the prior scale, so that the relative effect
# of a systematic is defined in every bin.
MIN_REFERENCE_FRACTION = 0.01
# The simulation is scaled to at least this many standard deviations of the total background.
# Otherwise data below the background would shrink the prior scale to one event.
MIN_SIGNAL_SIGMAS = 2


def needs_structured_model(problem: Problem, data: Dataset) -> bool:
    """Return True if a fit is faster with eliminated statistics and a sparse response.

    The elimination needs independent measured bins.
    """
    if data.cov is not None:
        return False
    return _estimate_stat_count(problem) > MAX_DENSE_STAT_COUNT or is_sparse(
        problem.simulated_matrix
    )


def check_problem_size(problem: Problem, *, is_structured: bool = True) -> None:
    """Raise an `InputError` if a fit of `problem` would need more memory than is available."""
    bin_count = int(problem.likelihood_bin_mask.sum())
    truth_count = int(problem.truth_bin_mask.sum())
    parameter_count = truth_count + sum(len(item.parameter_names) for item in problem.systematics)
    remedy = 'Merge bins, pass fewer systematics, or use method="ibu".'
    if not is_structured and (stat_count := _estimate_stat_count(problem)):
        parameter_count += stat_count
        remedy += (
            " With a covariance of the data, the statistics of the simulation add a parameter for "
            "each measured bin, which response_errors=None omits."
        )
    element_count = (
        JACOBIAN_COPIES * bin_count + HESSIAN_COPIES * parameter_count
    ) * parameter_count
    if is_structured and problem.has_response_errors:
        total_counts = (np.count_nonzero(item.matched_truth) for item in problem.simulations)
        element_count += sum(
            count * (CHANNEL_COPIES * count + truth_count) for count in total_counts
        )
    check_memory(
        FLOAT_BYTES * element_count,
        f"The likelihood of {bin_count:,} measured bins and {parameter_count:,} parameters",
        remedy,
    )


def _estimate_stat_count(problem: Problem) -> int:
    """Return the approximate number of parameters for the statistics of the simulation."""
    has_background_errors = bool(problem.backgrounds) and problem.background.variances.any()
    source_count = problem.has_response_errors + int(has_background_errors)
    return source_count * int(problem.likelihood_bin_mask.sum())


def build_log_posterior(
    problem: Problem,
    data: Dataset,
    initial_estimate: Array,
    bounds: Array | None = None,
    *,
    is_structured: bool = False,
) -> LogPosterior:
    """Build the log posterior of one dataset or many, with a flat prior.

    The prior's scale is the largest of `initial_estimate`, the simulation scaled to the data, and
    one event. It has a row for each dataset if there are many.

    Parameters
    ----------
    initial_estimate
        An approximate unfolded spectrum of each dataset, over all flat truth bins.
    bounds
        [lower or upper, flat truth bin]. By default the bins are non-negative.
    is_structured
        See `build_model`.
    """
    check_problem_size(problem, is_structured=is_structured)
    likelihood = build_likelihood(data, np.flatnonzero(problem.likelihood_bin_mask))
    positive_matrix = clip_negative(problem.matrix[problem.likelihood_bin_mask])
    one_event = safe_divide(
        likelihood.event_weights @ positive_matrix, compute_column_sums(positive_matrix)
    )
    scaled_simulation = _scale_simulated_truth(problem, data, likelihood)
    truth_scale = np.maximum(np.maximum(initial_estimate, scaled_simulation), one_event)

    reference_truth = np.maximum(initial_estimate, MIN_REFERENCE_FRACTION * truth_scale)
    model = build_model(
        problem, data, np.atleast_2d(reference_truth).mean(0), is_structured=is_structured
    )
    if bounds is not None:
        parameters = model.parameters
        yield_bounds = parameters.yield_bounds.copy()
        yield_bounds[:, parameters.truth_bin_columns] = bounds[:, parameters.truth_bin_indices]
        model = model.replace_yield_bounds(yield_bounds)

    scale = convert_truth_to_yield_parameters(problem, truth_scale, data.values)
    scale = np.where(scale > 0, scale, likelihood.event_weights.mean())
    return LogPosterior(model, likelihood, build_flat_prior(scale, model.parameters))


def build_model(
    problem: Problem, data: Dataset, reference_truth: Array, *, is_structured: bool = False
) -> Model:
    """Build the model for datasets like `data`.

    The effects of the systematics and of the simulation statistics are evaluated at
    `reference_truth`, a positive spectrum over all flat truth bins. A structured model keeps a
    sparse response sparse, and eliminates the statistics: see `needs_structured_model`.
    """
    problem = add_control_background(expand_families(problem, data, reference_truth), data)
    data, bin_mask, fake_model = data.mean_dataset, problem.likelihood_bin_mask, problem.fake_model
    net_data = problem.subtract_background(data.values)
    reference_truth = np.where(problem.truth_bin_mask, reference_truth, 0)

    matrix = problem.matrix if is_structured else to_dense(problem.matrix)
    signal_matrix = scale_rows(
        matrix[:, problem.truth_bin_mask], safe_divide(1, fake_model.acceptance)
    )
    values = get_values(signal_matrix)
    signal_matrix = replace_values(signal_matrix, values * (np.abs(values) > MIN_RESPONSE_ELEMENT))
    fitted_fakes = fake_model.fitted_fakes[:, _find_channels_with_fitted_fakes(problem)]
    response = append_columns(signal_matrix, fitted_fakes / fitted_fakes.sum(0))

    # The rows of the parameters that follow the systematics in the logarithm of kappa.
    no_rows = np.zeros((0, bin_mask.size))
    shape_matrix = problem.shape.relative_shifts if problem.shape else no_rows
    if is_structured:
        statistics = build_signal_statistics(problem, net_data, reference_truth)
        stat_matrix, signal_stat_count = no_rows, statistics.parameter_count
    else:
        statistics, stat_matrix = None, build_signal_stat_matrix(problem, net_data, reference_truth)
        signal_stat_count = len(stat_matrix)
    symmetric_rows = np.concatenate([shape_matrix, stat_matrix])[:, bin_mask]

    fake_variances = np.zeros_like(net_data)
    if problem.response_errors == "full":
        fake_variances = fake_model.compute_subtracted_variances(net_data)
    stat_variances_by_kind = {
        ParameterKind.FAKE_STAT: fake_variances[bin_mask],
        ParameterKind.BACKGROUND_STAT: problem.background.variances[bin_mask],
    }

    parameters = ParameterSet.from_counts(
        [systematic.name for systematic in problem.systematics],
        {ParameterKind.SHAPE: len(shape_matrix), ParameterKind.SIGNAL_STAT: signal_stat_count}
        | {kind: int(np.sum(variances > 0)) for kind, variances in stat_variances_by_kind.items()},
        problem.truth_bin_mask,
        fake_yield_count=fitted_fakes.shape[1],
    ).remove_constraints([isinstance(systematic, FreeRate) for systematic in problem.systematics])
    effects = build_systematic_effects(problem, data, reference_truth, bin_mask)

    backgrounds = []
    for name, background in effects.backgrounds.items():
        kind = ParameterKind.FAKE_STAT if name is None else ParameterKind.BACKGROUND_STAT
        variances = fake_variances if name is None else problem.background_variances[name]
        bins, *stat_terms = _share_stat_errors(
            variances[bin_mask], stat_variances_by_kind[kind], parameters.get_slice(kind)
        )
        stat_bins = bins - background.bins.start
        backgrounds.append(BackgroundTerm(name, *background, stat_bins, *stat_terms))
    row_indices = len(problem.systematics) + np.arange(len(symmetric_rows))
    return Model(
        parameters=replace(parameters, eliminates_statistics=is_structured),
        measured_bin_indices=np.flatnonzero(bin_mask),
        response=response[bin_mask],
        signal_effect=effects.signal.append_symmetric_rows(row_indices, symmetric_rows),
        backgrounds=tuple(backgrounds),
        statistics=statistics if signal_stat_count else None,
    )


def compute_scaled_simulation(problem: Problem, data: Dataset, likelihood: Likelihood) -> Array:
    """Return the yield parameters of the simulation, scaled to the signal in each dataset."""
    truth = _scale_simulated_truth(problem, data, likelihood)
    return convert_truth_to_yield_parameters(problem, truth, data.values)


def convert_truth_to_yield_parameters(problem: Problem, truth: Array, data_values: Array) -> Array:
    """Select the fitted bins of flat spectra, and append the fake yields that the data imply."""
    fitted_truth = truth[..., problem.truth_bin_mask]
    if not (has_fitted_fakes := _find_channels_with_fitted_fakes(problem)).any():
        return fitted_truth
    net_data = problem.subtract_background(data_values)
    fake_yields = problem.fake_model.compute_fitted_yields(net_data)[..., has_fitted_fakes]
    fake_yields = np.broadcast_to(fake_yields, (*truth.shape[:-1], fake_yields.shape[-1]))
    return np.concatenate([fitted_truth, fake_yields], axis=-1)


def _find_channels_with_fitted_fakes(problem: Problem) -> BoolArray:
    """Return the mask of the columns of `fitted_fakes` that contribute to the likelihood."""
    return problem.likelihood_bin_mask @ problem.fake_model.fitted_fakes > 0


def _scale_simulated_truth(problem: Problem, data: Dataset, likelihood: Likelihood) -> Array:
    """Scale the simulated truth spectrum so that it folds to the net data's total."""
    bin_mask = problem.measured_bin_mask
    signal_yield = problem.subtract_background(data.values)[..., bin_mask].sum(-1)
    signal_yield = np.maximum(signal_yield, _compute_min_signal_yield(problem, likelihood))
    truth = np.maximum(problem.simulated_truth, 0) * problem.truth_bin_mask
    return truth * signal_yield[..., None] / problem.fold(truth)[bin_mask].sum()


def _compute_min_signal_yield(problem: Problem, likelihood: Likelihood) -> Array:
    """Return a multiple of the Poisson, statistical and systematic error of the background."""
    background, bin_mask = problem.background, problem.measured_bin_mask
    variance = (
        likelihood.event_weights @ np.abs(background.values * bin_mask)[problem.likelihood_bin_mask]
    )
    variance += background.variances[bin_mask].sum()
    for systematic in problem.systematics:
        shift = sum(
            (varied_values - problem.backgrounds[name].values)[bin_mask].sum()
            for name, varied_values in systematic.variations[0].backgrounds.items()
        )
        variance += shift**2
    return MIN_SIGNAL_SIGMAS * np.sqrt(variance)


def _share_stat_errors(
    variances: Array, total_variances: Array, rows: slice
) -> tuple[IndexArray, IndexArray, Array]:
    """Return the bins, parameter indices and errors of one background's statistical terms.

    The backgrounds of a bin share one of the parameters `rows`. Each one changes by its expected
    part of a fluctuation of their sum, which is proportional to its variance.
    """
    bins = np.flatnonzero(variances > 0)
    indices = rows.start + np.cumsum(total_variances > 0)[bins] - 1
    return bins, indices, variances[bins] / np.sqrt(total_variances[bins])
