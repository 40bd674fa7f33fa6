"""Sampling importance resampling (SIR), with a transport map as the proposal.

Weighted draws are added until their effective sample size (ESS) reaches the requested sample count,
and are then resampled to equal weights. They come from the first of these samplers that needs few
enough draws:

1. Importance sampling (Owen, *Monte Carlo theory, methods and examples* (2013), chapter 9).
2. In a structured model whose yields are weakly coupled, the Metropolis sweeps of `local_moves`.
3. If many yields are near a bound, independent runs of the particle filter of `yield_map`. The
   draws that descend from one initial draw are correlated, so their summed weight counts as one
   weight in the ESS (Chan and Lai, Ann. Statist. 41 (2013) 2877).
4. Tempered sequential Monte Carlo (`smc`). Where that is too slow, 2 is used with a warning.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from hepunfold.errors import FitError
from hepunfold.progress import Task, report_progress
from hepunfold.result.mappings import LazyValue
from hepunfold.sampling.chunks import generate_chunks
from hepunfold.sampling.local_moves import LocalMoves
from hepunfold.sampling.sample import PosteriorSample
from hepunfold.sampling.smc import run_smc
from hepunfold.sampling.transport import Flow, TransportMap
from hepunfold.sampling.weights import compute_log_mean_weight, estimate_pareto_k, resample_indices
from hepunfold.statistics import compute_ess_from_log_weights, normalize_log_weights
from hepunfold.typing import Array

MIN_TARGET_ESS = 1000  # fewer draws cannot reveal heavy-tailed weights
OVERSAMPLING_FACTOR = 1.04  # a few more draws than estimated avoid another iteration
MIN_DRAW_BUDGET_RATIO, MAX_DRAW_BUDGET_RATIO = 3, 25  # to the target ESS; beyond, SMC is cheaper
MIN_SMC_COST = 100_000  # in draws, however few samples are requested
MAX_STORED_VALUES = 80_000_000  # draws times parameters: 640 MB
# The estimate of the required draws is noisy, so it rejects a sampler only after this fraction of
# the budget has been drawn.
MIN_BUDGET_FRACTION_SPENT = 0.25
ESS_TOLERANCE = 0.999  # accept an ESS up to 0.1% below the target
VARIANCE_ESS_RATIO = 2  # variances need half the ESS of means
# Under a small gamma shape, a few draws make up a variance even with equal weights.
MAX_TESTED_KURTOSIS = 50

# With fewer yields this close to a bound, the particle filter gains too little.
MIN_BOUNDED_YIELD_COUNT, BOUNDED_YIELD_SIGMAS = 25, 3
PARTICLE_COUNT = 4096  # of one run, which then has an ESS of 50 or more for up to 1,000 yields
# The filter replaces importance sampling below this efficiency. It adds less to a flow, which
# already looks ahead.
MIN_EFFICIENCY, MIN_EFFICIENCY_WITH_FLOW = 0.3, 0.15
PILOT_DRAW_COUNT = 3000  # the first draws, after which that efficiency is tested
# Tempered SMC costs about this multiple of the target ESS in draws for each bounded yield.
FILTER_BUDGET_RATIO_PER_YIELD = 1
THINNING_RATIO = 3  # draws that are stored of each run, over its ESS; fewer would add variance
MAX_SMC_LATENT_SIZE = 1000  # with more parameters, the thousands of SMC steps take too long
# With that many, a draw costs so much that local moves are faster below this efficiency.
MIN_LARGE_EFFICIENCY = 0.5


@dataclass(frozen=True, eq=False)
class SamplerStatistics:
    """How a sample was obtained.

    Attributes
    ----------
    sampler
        ``"uncorrected"`` if the draws come from the proposal, without their weights.
    ess
        The effective number of independent draws behind the sample.
    efficiency
        The ESS of the importance weights over their number, whichever sampler was used.
    log_evidence
        The log of the integral of the unnormalized posterior density.
    log_weights
        The weights behind `ess`. For a Markov chain, those behind `efficiency`.
    """

    sampler: Literal["importance", "local_moves", "particle_filter", "tempered_smc", "uncorrected"]
    used_flow: bool
    ess: float
    efficiency: float
    log_evidence: float
    log_weights: Array

    @property
    def used_smc(self) -> bool:
        """True if the sample comes from tempered SMC."""
        return self.sampler == "tempered_smc"

    def build_diagnostics(self) -> dict[str, object]:
        """Return the sampler's entries of `Result.diagnostics`."""
        return {
            "sampler": self.sampler,
            "flow_used": self.used_flow,
            "ess": self.ess,
            "efficiency": self.efficiency,
            # Lazy, as importing the library takes longer than most unfoldings.
            "pareto_k": LazyValue(partial(estimate_pareto_k, self.log_weights)),
            "mended": self.used_smc,
        }


def sample_posterior(
    transport_map: TransportMap,
    sample_count: int,
    rng: np.random.Generator,
    flow: Flow | None = None,
    *,
    exact: bool = True,
) -> tuple[PosteriorSample, SamplerStatistics]:
    """Return `sample_count` equally weighted draws from the posterior.

    With ``exact=False``, they are draws from the proposal, and the weights are only diagnostics.
    """
    target_ess, component = max(sample_count, MIN_TARGET_ESS), transport_map.dominant_component
    used_flow = flow is not None and flow(component) is not None
    bounded_count = int((component.bound_distances.min(0) < BOUNDED_YIELD_SIGMAS).sum())
    can_filter = exact and bounded_count >= MIN_BOUNDED_YIELD_COUNT
    min_efficiency = MIN_EFFICIENCY_WITH_FLOW if used_flow else MIN_EFFICIENCY
    smc_cost = max(MAX_DRAW_BUDGET_RATIO * target_ess, MIN_SMC_COST)
    max_stored_count = max(
        MAX_STORED_VALUES // transport_map.latent_size, MIN_DRAW_BUDGET_RATIO * target_ess
    )

    local_moves = LocalMoves.from_map(transport_map) if exact else None
    can_move = local_moves is not None and local_moves.is_mixing
    is_large = local_moves is not None and transport_map.latent_size > MAX_SMC_LATENT_SIZE
    has_alternative = can_filter or can_move or is_large
    if is_large and can_move:
        min_efficiency = MIN_LARGE_EFFICIENCY

    with report_progress("Drawing effective samples", target_ess) as task:
        sampler = _ImportanceSampler(transport_map, rng, flow, task)
        is_sufficient = sampler.add_draws(
            int(OVERSAMPLING_FACTOR * target_ess), min_efficiency if has_alternative else 0
        )
        if exact and is_sufficient:
            budget = (
                int(VARIANCE_ESS_RATIO * target_ess / min_efficiency)
                if has_alternative
                else smc_cost
            )
            is_sufficient = sampler.extend(target_ess, min(budget, max_stored_count))
        if local_moves and can_move and not is_sufficient:
            can_move = local_moves.is_accurate
            if not (can_move or can_filter or is_large):
                is_sufficient = sampler.extend(target_ess, min(smc_cost, max_stored_count))
        efficiency, importance_log_weights = sampler.compute_efficiency(), sampler.log_weights

        if can_filter and not (is_sufficient or can_move):
            sampler = _ParticleFilterSampler(transport_map, rng, flow, task)
            sampler.add_draws(2 * target_ess)
            budget = max(smc_cost, FILTER_BUDGET_RATIO_PER_YIELD * bounded_count * target_ess)
            is_sufficient = sampler.extend(target_ess, smc_cost if is_large else budget)
        if local_moves and (can_move or is_large) and not is_sufficient:
            sampler = _LocalMoveSampler(local_moves, rng, task)
            sampler.add_draws(target_ess)
            is_sufficient = sampler.extend(target_ess, max_stored_count)
            if is_sufficient:
                local_moves.warn_unless_accurate()

    if not is_sufficient:
        del sampler  # frees its draws
        sample, ess, log_evidence = run_smc(transport_map, sample_count, rng, flow)
        return sample, SamplerStatistics(
            "tempered_smc", used_flow, ess, efficiency, log_evidence, importance_log_weights
        )

    draws = sampler.draws
    if exact:
        indices = rng.permutation(resample_indices(draws.log_weights, sample_count, rng))
    elif efficiency > 0:
        indices = np.arange(sample_count)
    else:
        raise FitError(f"The posterior density is zero at all {len(draws)} draws. Check the prior.")
    log_weights = importance_log_weights if sampler.name == "local_moves" else sampler.log_weights
    log_evidence = compute_log_mean_weight(log_weights)
    return draws[indices].drop_weights(), SamplerStatistics(
        sampler.name if exact else "uncorrected",
        used_flow and sampler.name != "local_moves",
        draws.compute_ess(),
        efficiency,
        log_evidence,
        log_weights,
    )


def draw_weighted_sample(
    transport_map: TransportMap,
    draw_count: int,
    rng: np.random.Generator,
    flow: Flow | None = None,
) -> PosteriorSample:
    """Return independent weighted draws from `transport_map`, with `flow` inside it."""
    return PosteriorSample.concatenate(list(generate_chunks(transport_map, draw_count, rng, flow)))


def estimate_sample_size_ratio(
    draws: PosteriorSample, target_ess: int, prior_shapes: Array | float = 1.0
) -> float:
    """Return the multiple of `draws` at which means and standard deviations reach `target_ess`.

    Returns infinity if every weight is zero.
    """
    if not np.isfinite(draws.log_weights.max()):
        return np.inf
    weights = normalize_log_weights(draws.log_weights)

    # A large weight in a tail barely changes the Kish ESS but dominates the variance estimate.
    influence = draws.truth - weights @ draws.truth
    influence *= influence
    influence /= np.maximum(weights @ influence, np.finfo(float).tiny)
    influence -= 1
    influence_variances = np.einsum("i,ij,ij->j", weights, influence, influence)
    error_terms = draws.sum_by_ancestor(influence, weights)
    inverse_ess_of_variance = np.einsum("ij,ij->j", error_terms, error_terms) / influence_variances
    inverse_ess_of_variance *= (prior_shapes == 1) | (influence_variances < MAX_TESTED_KURTOSIS)

    inverse_ess = max(
        ESS_TOLERANCE / draws.compute_ess(), inverse_ess_of_variance.max() / VARIANCE_ESS_RATIO
    )
    return target_ess * float(inverse_ess)


class _ImportanceSampler:
    """A growing weighted sample.

    Attributes
    ----------
    log_weights
        One for each initial draw. Their mean estimates the evidence.
    """

    name: Literal["importance", "local_moves", "particle_filter"] = "importance"

    def __init__(
        self, transport_map: TransportMap, rng: np.random.Generator, flow: Flow | None, task: Task
    ) -> None:
        self._transport_map, self._rng, self._flow, self._task = transport_map, rng, flow, task
        self._chunks: list[PosteriorSample] = []
        self.log_weights = np.empty(0)

    @property
    def draws(self) -> PosteriorSample:
        """The draws that are stored."""
        if len(self._chunks) > 1:
            self._chunks = [PosteriorSample.concatenate(self._chunks)]
        return self._chunks[0]

    def add_draws(self, draw_count: int, min_efficiency: float = 0.0) -> bool:
        """Add at least `draw_count` draws, or return False once below `min_efficiency`."""
        for chunk, log_weights in self._generate_chunks(draw_count):
            self._chunks.append(chunk)
            self.log_weights = np.concatenate([self.log_weights, log_weights])
            ess, total_count = compute_ess_from_log_weights(self.log_weights), self.log_weights.size
            self._task.completed = min(int(ess), self._task.total or 0)
            if total_count >= PILOT_DRAW_COUNT and ess < min_efficiency * total_count:
                return False
        return True

    def extend(self, target_ess: int, max_draw_count: int) -> bool:
        """Add draws up to `max_draw_count` in all, and return True if they reach `target_ess`."""
        shapes = self._transport_map.dominant_component.posterior.prior.shapes
        while (ratio := estimate_sample_size_ratio(self.draws, target_ess, shapes)) > 1:
            draw_count = self.log_weights.size
            is_estimate_reliable = draw_count >= MIN_BUDGET_FRACTION_SPENT * max_draw_count
            is_over_budget = is_estimate_reliable and ratio * draw_count > max_draw_count
            if is_over_budget or self.compute_efficiency() < target_ess / max_draw_count:
                return False
            total_count = int(min(OVERSAMPLING_FACTOR * ratio, 2) * draw_count)
            self.add_draws(min(total_count, max_draw_count) - draw_count)
        return True

    def compute_efficiency(self) -> float:
        """Return the ESS of `log_weights` over their number."""
        return compute_ess_from_log_weights(self.log_weights) / self.log_weights.size

    def _generate_chunks(self, draw_count: int) -> Iterator[tuple[PosteriorSample, Array]]:
        """Yield draws to store, and the log weight of each initial draw behind them."""
        for chunk in generate_chunks(self._transport_map, draw_count, self._rng, self._flow):
            yield chunk, chunk.log_weights


class _LocalMoveSampler(_ImportanceSampler):
    """The weights are those of the systematics alone. The moves make a flow unnecessary."""

    name = "local_moves"

    def __init__(self, local_moves: LocalMoves, rng: np.random.Generator, task: Task) -> None:
        super().__init__(local_moves.transport_map, rng, None, task)
        self._local_moves = local_moves

    def _generate_chunks(self, draw_count: int) -> Iterator[tuple[PosteriorSample, Array]]:
        for chunk in self._local_moves.generate_chunks(draw_count, self._rng):
            yield chunk, chunk.log_weights


class _ParticleFilterSampler(_ImportanceSampler):
    """Each chunk is a run of the filter. An initial draw has the weight of all its descendants."""

    name = "particle_filter"

    def _generate_chunks(self, draw_count: int) -> Iterator[tuple[PosteriorSample, Array]]:
        rng, shape = self._rng, (self._transport_map.latent_size, PARTICLE_COUNT)
        for _ in range(math.ceil(draw_count / PARTICLE_COUNT)):
            particles = self._transport_map.transform(rng.standard_normal(shape), self._flow, rng)
            log_weights = np.full(PARTICLE_COUNT, -np.inf)
            np.logaddexp.at(log_weights, particles.ancestors, particles.log_weights)
            yield _thin_particles(particles, rng), log_weights


def _thin_particles(particles: PosteriorSample, rng: np.random.Generator) -> PosteriorSample:
    """Resample to a few draws for each effective one, keeping the total weight."""
    count = math.ceil(THINNING_RATIO * particles.compute_ess())
    if not 0 < count < len(particles):
        return particles
    log_weight = compute_log_mean_weight(particles.log_weights) + np.log(len(particles) / count)
    indices = resample_indices(particles.log_weights, count, rng)
    return particles[indices].drop_weights().reweight(np.full(count, log_weight))
