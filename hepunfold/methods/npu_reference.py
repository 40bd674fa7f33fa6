"""NPU as first published, ``recipe="paper"``: a flat prior, a small flow and no correction.

The flow is trained on simulated pairs of spectra and counts, which is neural posterior estimation.
Its saved state has the keys "made", the flow, and "upper", the upper limits of the uniform prior.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from hepunfold.errors import warn
from hepunfold.likelihood.log_posterior import LogPosterior
from hepunfold.likelihood.model import Model
from hepunfold.likelihood.parameters import ParameterKind
from hepunfold.problem import Dataset
from hepunfold.result import Estimate
from hepunfold.result.source_rescaling import rescale_sources_to_samples
from hepunfold.sampling.importance import SamplerStatistics
from hepunfold.statistics import compute_ess_from_log_weights
from hepunfold.typing import Array, IndexArray, Record

if TYPE_CHECKING:
    from hepunfold.neural.reference_flow import ReferenceFlow

TRAINING_PAIR_COUNT = 50_000
MAX_COUNT_SIGMAS = 5  # the largest plausible expectation, above the observed counts
PRIOR_RANGE_FACTOR = 1.5  # the margin of the prior's upper limits, for reuse on other datasets
MIN_PRIOR_RANGE_FRACTION = 0.1  # the flow cannot resolve spectra far below its training range
MIN_EFFICIENCY = 0.1  # below this, the flow differs visibly from the exact posterior

_logger = logging.getLogger(__name__)


def train_reference_flow(
    posterior: LogPosterior, data: Dataset, epochs: int, rng: np.random.Generator
) -> Record:
    """Train on spectra from a uniform prior and their simulated counts, and return the state."""
    from hepunfold.neural.reference_flow import ReferenceFlow

    model, likelihood, parameters = posterior.model, posterior.likelihood, posterior.parameters
    upper_limits = PRIOR_RANGE_FACTOR * _compute_max_yields(posterior, data)
    yields = upper_limits * rng.random((TRAINING_PAIR_COUNT, parameters.yield_count))
    theta = rng.normal(size=(TRAINING_PAIR_COUNT, parameters.nuisance_count))
    truth = yields / model.compute_yield_scale(model.compute_signal_factors(theta))
    toys = likelihood.draw_datasets(model.compute_expected(theta, truth), rng)
    _logger.info("Training the flow")
    flow = ReferenceFlow.train(
        truth[:, parameters.get_yield_columns(ParameterKind.TRUTH_BIN)],
        likelihood.unstandardize(toys.observed),
        epochs,
        seed=int(rng.integers(2**31)),
    )
    return {"made": flow.to_record(), "upper": upper_limits}


def is_reference_flow_reusable(state: Record, posterior: LogPosterior, data: Dataset) -> bool:
    """Return True if `data` has the measured bins of the training, and lies in its range."""
    trained_bin_count = state["made"]["count_moments"].shape[1]
    range_fraction = (_compute_max_yields(posterior, data) / state["upper"]).max()
    return bool(
        trained_bin_count == posterior.model.measured_bin_indices.size
        and MIN_PRIOR_RANGE_FRACTION < range_fraction < 1
    )


def sample_reference_flow(
    state: Record, model: Model, data: Dataset, sample_count: int, rng: np.random.Generator
) -> Iterator[Array]:
    """Yield the flow's draws of the fitted truth bins for each of the datasets in `data`."""
    flow = _load_flow(state)
    for counts in data.values[:, model.measured_bin_indices]:
        yield flow.sample(counts, sample_count, rng)


def build_reference_estimate(
    state: Record, model: Model, data: Dataset, exact_estimate: Estimate, rng: np.random.Generator
) -> Estimate:
    """Replace the draws, the mode and the density of `exact_estimate` by those of the flow.

    The efficiency is that of the importance weights from the flow to the exact posterior.
    """
    assert exact_estimate.samples is not None and exact_estimate.log_prob is not None
    flow, parameters = _load_flow(state), model.parameters
    counts = data.values[model.measured_bin_indices]
    truth = flow.sample(counts, len(exact_estimate.samples), rng)
    samples = parameters.expand_to_truth_bins(truth)
    log_prob = partial(_compute_log_prob, flow, counts, parameters.truth_bin_indices)

    log_weights = exact_estimate.log_prob(samples) - log_prob(samples)
    ess = compute_ess_from_log_weights(log_weights)
    efficiency = ess / len(samples)
    if efficiency < MIN_EFFICIENCY:
        warn(
            f'recipe="paper" is far from the exact posterior: its efficiency is {efficiency:.2g} '
            f"(minimum {MIN_EFFICIENCY}). Publish the result of the default recipe instead."
        )
    statistics = SamplerStatistics("uncorrected", True, ess, efficiency, np.nan, log_weights)
    estimate = replace(
        exact_estimate,
        mode=parameters.expand_to_truth_bins(flow.find_mode(counts, truth)),
        log_prob=log_prob,
        nuisance_samples={},  # this flow draws the truth alone
        diagnostics={**exact_estimate.diagnostics, **statistics.build_diagnostics()},
    )
    return rescale_sources_to_samples(estimate, samples, separate_excess=False)


def _compute_max_yields(posterior: LogPosterior, data: Dataset) -> Array:
    """Fit each yield parameter alone, by least squares, to the largest plausible expectation."""
    measured_bins, mean_data = posterior.model.measured_bin_indices, data.mean_dataset
    max_expected = (
        np.abs(mean_data.values[measured_bins])
        + MAX_COUNT_SIGMAS * np.sqrt(mean_data.variances[measured_bins])
        + posterior.likelihood.event_weights
    )
    response = np.maximum(posterior.model.response, 0)
    return max_expected @ response / (response**2).sum(0)


def _load_flow(state: Record) -> ReferenceFlow:
    from hepunfold.neural.reference_flow import ReferenceFlow

    return ReferenceFlow.from_record(state["made"])


def _compute_log_prob(
    flow: ReferenceFlow, counts: Array, truth_bin_indices: IndexArray, spectra: Array
) -> Array:
    """Return the flow's log density of `spectra`, [spectrum, flat truth bin]."""
    return flow.compute_log_prob(counts, spectra[:, truth_bin_indices])
