"""Adaptive tempered sequential Monte Carlo (SMC) from a transport map to the posterior.

The particles are latent vectors u of the map and its flow, with the importance weights w(u). They
follow the density ``N(u) w(u)^beta`` while the inverse temperature beta rises from 0 to 1
(Del Moral, Doucet and Jasra, J. R. Stat. Soc. B 68 (2006) 411). Each stage has three steps:

1. Reweight: raise beta as far as the effective sample size (ESS) allows.
2. Resample.
3. Move: run preconditioned Crank-Nicolson (pCN) Metropolis steps (Cotter, Roberts, Stuart and
   White, arXiv:1202.0709) until the particles have decorrelated.

At beta = 1, the particles continue as parallel Markov chains, whose states form the sample.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Self

import numpy as np

from hepunfold.errors import FitError
from hepunfold.linalg import safe_divide
from hepunfold.progress import report_progress
from hepunfold.sampling.normal import compute_normal_log_density
from hepunfold.sampling.sample import PosteriorSample
from hepunfold.sampling.transport import Flow, TransportMap
from hepunfold.sampling.weights import (
    compute_log_mean_weight,
    increase_inverse_temperature,
    resample_indices,
)
from hepunfold.typing import Array, BoolArray

PARTICLE_COUNT = 2000
MIN_STAGE_EFFICIENCY = 0.5  # the conventional ESS fraction of adaptive tempering
MAX_METROPOLIS_STEPS = 6000  # in total; chains that need more do not mix

# The autocorrelation at which a run of Metropolis steps ends.
STAGE_AUTOCORRELATION = 0.7  # after each resampling, to separate duplicates
BURN_IN_AUTOCORRELATION = 0.2  # before the first state of the sample
THINNING_AUTOCORRELATION = 0.45  # between the states of the sample
MIN_STATE_COUNT = 2  # the test for drift compares two states
DRIFT_THRESHOLD_SIGMAS = 4.5  # rarely exceeded by the largest of thousands of normal values

# The tuning of the two kinds of proposal, in the order (global, block).
INITIAL_STEP_SIZES = 0.5, 0.3
MAX_STEP_SIZE = 2  # with the jitter, most proposals are then independent draws
LOG_STEP_SIZE_JITTER = 0.7  # occasional short steps move particles out of narrow regions
TARGET_ACCEPTANCE_RATE = 0.3
JUMP_DISTANCE_EXPONENT = 3  # favors the better kind more than proportionally
MIN_PROPOSAL_FRACTION = 0.15  # both kinds stay in use, so that both can be tuned

MIN_VARIANCE = 1e-12  # keeps the whitening finite if resampling leaves few distinct particles
EIGENVALUE_ATOL = 1e-9  # separates null directions from a threshold of zero


@report_progress("Sampling by sequential Monte Carlo")
def run_smc(
    transport_map: TransportMap,
    sample_count: int,
    rng: np.random.Generator,
    flow: Flow | None = None,
) -> tuple[PosteriorSample, float, float]:
    """Return `sample_count` equally weighted draws, their ESS and the log evidence."""
    particles, log_evidence = _ParticleSystem(transport_map, rng, flow), 0.0
    while particles.beta < 1:
        log_evidence += particles.reweight_and_resample()
        particles.decorrelate(_GaussianReference.fit(particles.latent), STAGE_AUTOCORRELATION)

    states = _collect_stationary_states(particles, sample_count)
    draws = PosteriorSample.concatenate(states)
    indices = rng.permutation(len(draws))[:sample_count]
    return draws[indices].drop_weights(), _estimate_ess(draws, sample_count), log_evidence


def has_moment_drift(first: PosteriorSample, last: PosteriorSample) -> bool:
    """Return True if a mean or a mean absolute deviation differs significantly between states.

    Underdispersed particles decorrelate from their start long before they reach the right width.
    """
    before, after = np.split(_standardize_parameters(PosteriorSample.concatenate([first, last])), 2)
    changes = np.column_stack([after - before, np.abs(after) - np.abs(before)])
    standard_errors = changes.std(0) / np.sqrt(len(changes))
    return bool(np.any(np.abs(changes.mean(0)) > DRIFT_THRESHOLD_SIGMAS * standard_errors))


@dataclass(frozen=True, eq=False)
class _GaussianReference:
    """The Gaussian that pCN proposals leave invariant. It has unit variance outside `axes`."""

    mean: Array
    axes: Array
    stds: Array

    @classmethod
    def fit(cls, latent: Array) -> Self:
        """Fit the mean, and the principal components whose variance is incompatible with 1."""
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(latent)))
        # The Marchenko-Pastur range of noise eigenvalues, if half of the particles are independent.
        noise = np.sqrt(2 * len(latent) / PARTICLE_COUNT)
        min_variance, max_variance = max(1 - noise, 0) ** 2 - EIGENVALUE_ATOL, (1 + noise) ** 2
        is_significant = (variances < min_variance) | (variances > max_variance)
        stds = np.sqrt(np.maximum(variances[is_significant], MIN_VARIANCE))
        return cls(latent.mean(1, keepdims=True), axes[:, is_significant], stds[:, None])

    def whiten(self, latent: Array) -> Array:
        return self._scale_axes(latent - self.mean, 1 / self.stds)

    def unwhiten(self, whitened: Array) -> Array:
        return self.mean + self._scale_axes(whitened, self.stds)

    def _scale_axes(self, vectors: Array, factors: Array) -> Array:
        return vectors + self.axes @ ((factors - 1) * (self.axes.T @ vectors))


class _ParticleSystem:
    """The particles, their inverse temperature and the tuning of their proposals.

    A *global* proposal is a short pCN step in all latent variables, which suits strong
    correlations. A *block* proposal redraws consecutive latent variables, which suits many bins at
    their bounds. Most particles use the kind with the larger mean squared jump distance.
    """

    def __init__(
        self, transport_map: TransportMap, rng: np.random.Generator, flow: Flow | None
    ) -> None:
        self._transport_map, self._rng, self._flow = transport_map, rng, flow
        self.latent = rng.standard_normal((transport_map.latent_size, PARTICLE_COUNT))
        self._draws = transport_map.transform(self.latent, flow)
        self.beta = 0.0
        self._step_count = 0
        self._step_sizes = np.array(INITIAL_STEP_SIZES)
        self._block_proposal_count = PARTICLE_COUNT // 2

    def reweight_and_resample(self) -> float:
        """Raise `beta` and resample. Returns the increment of the log evidence."""
        self.beta, beta_increment = increase_inverse_temperature(
            self.beta, self._draws.log_weights, MIN_STAGE_EFFICIENCY
        )
        incremental_log_weights = beta_increment * self._draws.log_weights
        indices = resample_indices(incremental_log_weights, PARTICLE_COUNT, self._rng)
        self.latent, self._draws = self.latent[:, indices], self._draws[indices]
        return compute_log_mean_weight(incremental_log_weights)

    def decorrelate(
        self, reference: _GaussianReference, max_autocorrelation: float
    ) -> PosteriorSample:
        """Move until no autocorrelation exceeds `max_autocorrelation`, and copy the state."""
        start = _standardize_parameters(self._draws)
        while (start * _standardize_parameters(self._draws)).mean(0).max() > max_autocorrelation:
            self._take_metropolis_step(reference)
        return self._draws[np.arange(PARTICLE_COUNT)]

    def _take_metropolis_step(self, reference: _GaussianReference) -> None:
        self._step_count += 1
        if self._step_count > MAX_METROPOLIS_STEPS:
            raise FitError(
                f"The posterior could not be sampled: the Markov chains did not mix in "
                f"{MAX_METROPOLIS_STEPS} steps (inverse temperature {self.beta:.3g}). "
                'Merge bins, or use prior="smooth".'
            )
        is_block = self._rng.permutation(PARTICLE_COUNT) < self._block_proposal_count
        noise_scales = self._draw_noise_scales(is_block)
        whitened = reference.whiten(self.latent)
        noise = self._rng.standard_normal(whitened.shape)
        proposed_whitened = np.sqrt(1 - noise_scales**2) * whitened + noise_scales * noise
        proposed_latent = reference.unwhiten(proposed_whitened)
        proposed_draws = self._transport_map.transform(proposed_latent, self._flow)

        log_acceptance_ratio = self._compute_log_target_over_reference(
            proposed_draws, proposed_latent, proposed_whitened
        ) - self._compute_log_target_over_reference(self._draws, self.latent, whitened)
        is_accepted = log_acceptance_ratio > -self._rng.standard_exponential(PARTICLE_COUNT)

        previous_parameters = self._draws.stack_parameters()
        self.latent[:, is_accepted] = proposed_latent[:, is_accepted]
        self._draws[is_accepted] = proposed_draws[is_accepted]
        self._tune_proposals(is_block, is_accepted, previous_parameters)

    def _compute_log_target_over_reference(
        self, draws: PosteriorSample, latent: Array, whitened: Array
    ) -> Array:
        log_target = compute_normal_log_density(latent) + self.beta * draws.log_weights
        return log_target - compute_normal_log_density(whitened)

    def _draw_noise_scales(self, is_block: BoolArray) -> Array:
        """Return the pCN coefficient of the noise, [latent variable, particle].

        The step size of a block proposal is the fraction of the variables that it redraws.
        """
        latent_size = len(self.latent)
        jitter = np.exp(LOG_STEP_SIZE_JITTER * self._rng.standard_normal(PARTICLE_COUNT))
        step_sizes = self._step_sizes[is_block.astype(int)] * jitter
        block_offsets = self._rng.integers(latent_size, size=PARTICLE_COUNT)
        index_in_block = (np.arange(latent_size)[:, None] + block_offsets) % latent_size
        is_redrawn = index_in_block < step_sizes * latent_size
        return np.where(is_block, is_redrawn, np.minimum(step_sizes, 1))

    def _tune_proposals(
        self, is_block: BoolArray, is_accepted: BoolArray, previous_parameters: Array
    ) -> None:
        """Adapt the step sizes to the acceptance rates, and the mix to the jump distances."""
        averaging_matrix = np.array([~is_block / (~is_block).sum(), is_block / is_block.sum()])
        acceptance_rates = averaging_matrix @ is_accepted
        step_sizes = self._step_sizes * np.exp(acceptance_rates - TARGET_ACCEPTANCE_RATE)
        self._step_sizes = np.minimum(step_sizes, MAX_STEP_SIZE)

        squared_jumps = (self._draws.stack_parameters() - previous_parameters) ** 2
        relative_jumps = safe_divide(
            averaging_matrix @ squared_jumps, previous_parameters.var(0), 1
        )
        scores = relative_jumps.mean(1) ** JUMP_DISTANCE_EXPONENT
        block_fraction = safe_divide(scores[1], scores.sum())
        self._block_proposal_count = int(
            PARTICLE_COUNT
            * np.clip(block_fraction, MIN_PROPOSAL_FRACTION, 1 - MIN_PROPOSAL_FRACTION)
        )


def _collect_stationary_states(
    particles: _ParticleSystem, sample_count: int
) -> list[PosteriorSample]:
    """Run the chains until their latest states hold `sample_count` draws and show no drift."""
    state_count = max(math.ceil(sample_count / PARTICLE_COUNT), MIN_STATE_COUNT)
    reference = _GaussianReference.fit(particles.latent)
    states = deque([particles.decorrelate(reference, BURN_IN_AUTOCORRELATION)], state_count)
    while len(states) < state_count or has_moment_drift(states[0], states[-1]):
        states.append(particles.decorrelate(reference, THINNING_AUTOCORRELATION))
    return list(states)


def _estimate_ess(draws: PosteriorSample, sample_count: int) -> float:
    """Return the smallest ESS of any parameter, for `sample_count` of the concatenated states.

    The chains are nearly independent, so the variance between their means gives the error.
    """
    parameters = _standardize_parameters(draws)
    chain_means = parameters.reshape(-1, PARTICLE_COUNT, parameters.shape[1]).mean(0)
    variance_of_mean = float(chain_means.var(0).max()) / PARTICLE_COUNT
    subsampling_variance = 1 / sample_count - 1 / len(draws)
    return min(1 / (variance_of_mean + subsampling_variance), sample_count)


def _standardize_parameters(draws: PosteriorSample) -> Array:
    """Return the parameters with a mean of 0 and a standard deviation of 1."""
    parameters = draws.stack_parameters()
    parameters -= parameters.mean(0)
    return parameters / np.maximum(parameters.std(0), np.finfo(float).tiny)
