"""Fully Bayesian unfolding (FBU; Choudalakis, arXiv:1201.4612), by importance sampling."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from hepunfold.errors import check_count
from hepunfold.likelihood.log_posterior import LogPosterior
from hepunfold.likelihood.model_builder import (
    build_log_posterior,
    check_problem_size,
    compute_scaled_simulation,
    needs_structured_model,
)
from hepunfold.likelihood.parameter_shifts import ParameterShifts
from hepunfold.likelihood.parameters import ParameterSet
from hepunfold.likelihood.prior_builder import (
    BoundsSpec,
    build_prior,
    resolve_bounds,
    resolve_prior,
)
from hepunfold.likelihood.replicas import propagate_replicas
from hepunfold.likelihood.simulation_bias import correct_simulation_bias
from hepunfold.methods.base import Method
from hepunfold.methods.initial_estimate import compute_initial_estimate
from hepunfold.methods.offsets import OffsetPropagator
from hepunfold.problem import Dataset
from hepunfold.progress import track_progress
from hepunfold.result import BatchResult, Estimate
from hepunfold.result.source_rescaling import rescale_sources_to_samples
from hepunfold.sampling.density import MarginalDensity, find_mode
from hepunfold.sampling.gamma_prior import build_gamma_maps
from hepunfold.sampling.gaussian_fit import fit_gaussians
from hepunfold.sampling.importance import SamplerStatistics, sample_posterior
from hepunfold.sampling.nuisance_proposal import adapt_nuisance_proposal
from hepunfold.sampling.sample import PosteriorSample
from hepunfold.sampling.shifted_posterior import ShiftedDensity, remove_bounds, shift_sample
from hepunfold.sampling.transport import GaussianTransportMap, TransportMap
from hepunfold.typing import Array, PriorSpec

MAX_SAMPLE_VALUES = 200_000_000  # samples times bins: 1.6 GB
MIN_VALUES_PER_SAMPLE = 20  # counted for fewer bins too, for the sampler's own arrays
EP_BATCH_VALUES = 300_000  # matrix elements of the datasets fitted together; fits the CPU cache

# The wide prior's mean is raised where the data alone exceed a multiple of it significantly.
PRIOR_CONFLICT_RATIO, PRIOR_CONFLICT_SIGMAS = 3, 4
MAX_PRIOR_RESCALINGS = 12

PRIOR_DOMINATED_WIDTH_RATIO = 0.5  # the posterior's standard deviation over the wide prior's


@dataclass(kw_only=True, eq=False)
class FullyBayesian(Method):
    """Sample ``p(t, theta | data)``, where data ~ Poisson(kappa(theta) R t + b(theta)).

    Parameters
    ----------
    samples
        The number of equally weighted draws, which is about their effective number.
    prior
        ``"gamma"`` (the default), ``"wide"``, ``"flat"``, ``"smooth"``, or a function that returns
        the log density of a spectrum.
    bounds
        ``(lower, upper)``, each a number, a spectrum or None. They truncate the prior.
    """

    samples: int = 10_000
    prior: PriorSpec | None = None
    bounds: BoundsSpec | None = None

    def __post_init__(self) -> None:
        check_problem_size(self.problem)
        values_per_sample = max(self.problem.truth_binning.size, MIN_VALUES_PER_SAMPLE)
        check_count("samples", self.samples, 2, MAX_SAMPLE_VALUES // values_per_sample)
        self._prior_spec = resolve_prior(self.prior, self.problem)
        self._truth_bounds = resolve_bounds(self.bounds, self.problem)

    def unfold(self, data: Dataset) -> Estimate:
        """Sample the posterior of one dataset."""
        rng, offsets = np.random.default_rng(self.seed), self._split_inputs(data)
        transport_map = self._build_transport_map(self._build_flat_posterior(offsets), data, rng)
        sample, statistics = sample_posterior(transport_map, self.samples, rng)
        return self._build_estimate(transport_map, sample, statistics, offsets, rng, {})

    def unfold_many(self, data: Dataset) -> BatchResult:
        """Return the posterior mean and standard deviation for each dataset."""
        return self._unfold_batch(
            data, lambda transport_map, rng: sample_posterior(transport_map, self.samples, rng)[0]
        )

    def build_transport_map(self, data: Dataset) -> TransportMap:
        """Return the proposal of one dataset. Its `posterior` has the prior that `unfold` uses."""
        flat_posterior = self._build_flat_posterior(self._split_inputs(data))
        return self._build_transport_map(flat_posterior, data, np.random.default_rng(self.seed))

    def _unfold_batch(
        self,
        data: Dataset,
        draw_sample: Callable[[TransportMap, np.random.Generator], PosteriorSample],
    ) -> BatchResult:
        """Summarize the equally weighted sample that `draw_sample` gives for each dataset."""
        rng, offsets = np.random.default_rng(self.seed), self._split_inputs(data)
        posterior = self._build_flat_posterior(offsets)
        scaled_simulation = compute_scaled_simulation(self.problem, data, posterior.likelihood)
        transport_maps = self._build_transport_maps(posterior, scaled_simulation, rng)
        truth_samples = (
            _add_offsets(draw_sample(transport_map, rng), transport_map, offsets, rng)[0].truth
            for transport_map in track_progress(transport_maps, "Datasets", len(data.values))
        )
        return summarize_samples(truth_samples, posterior.parameters)

    def _split_inputs(self, data: Dataset) -> OffsetPropagator:
        is_regularized = (
            self._prior_spec not in ("gamma", "wide", "flat") or self.bounds is not None
        )
        return OffsetPropagator.from_inputs(
            self.problem, data, has_prior=True, is_regularized=is_regularized
        )

    def _build_flat_posterior(self, offsets: OffsetPropagator) -> LogPosterior:
        """Build the model and the likelihood of one dataset or many, with a flat prior."""
        problem, data = offsets.fitted_problem, offsets.fitted_data
        initial_estimate = compute_initial_estimate(problem, data)
        is_structured = needs_structured_model(problem, data)
        posterior = build_log_posterior(
            problem, data, initial_estimate, self._truth_bounds, is_structured=is_structured
        )
        return correct_simulation_bias(
            posterior, problem, data, initial_estimate, is_marginalized=True
        )

    def _build_transport_map(
        self, flat_posterior: LogPosterior, data: Dataset, rng: np.random.Generator
    ) -> TransportMap:
        """Build the transport map of one dataset, under the selected prior."""
        likelihood, prior = flat_posterior.likelihood, flat_posterior.prior
        scaled_simulation = compute_scaled_simulation(self.problem, data, likelihood)
        batch_posterior = replace(
            flat_posterior,
            likelihood=likelihood[None],
            prior=replace(prior, scale=prior.scale[None]),
        )
        return next(self._build_transport_maps(batch_posterior, scaled_simulation[None], rng))

    def _build_transport_maps(
        self, flat_posterior: LogPosterior, scaled_simulation: Array, rng: np.random.Generator
    ) -> Iterator[TransportMap]:
        """Yield the transport map of each dataset, under the selected prior."""
        matrix_size = flat_posterior.parameters.size + flat_posterior.model.bin_count
        batch_size = max(1, EP_BATCH_VALUES // matrix_size**2)
        for start in range(0, len(scaled_simulation), batch_size):
            batch = slice(start, start + batch_size)
            gaussian_maps = self._fit_gaussian_maps(flat_posterior[batch])
            if self._prior_spec == "gamma":
                likelihood = flat_posterior.likelihood[batch]
                gaussian_maps = build_gamma_maps(
                    gaussian_maps, scaled_simulation[batch], likelihood, self.problem
                )
            for gaussian_map, simulation in zip(
                gaussian_maps, scaled_simulation[batch], strict=True
            ):
                if self._prior_spec == "smooth":
                    # Imported here, as scipy.spatial is slow to import.
                    from hepunfold.sampling.smooth_prior import build_smooth_transport_map

                    yield build_smooth_transport_map(gaussian_map, simulation, self.problem, rng)
                else:
                    yield from adapt_nuisance_proposal([gaussian_map], rng)

    def _fit_gaussian_maps(self, flat_posterior: LogPosterior) -> list[GaussianTransportMap]:
        """Run expectation propagation, and rescale a wide prior that conflicts with the data."""
        model, likelihood = flat_posterior.model, flat_posterior.likelihood
        scales, truth_shape = flat_posterior.prior.scale, self.problem.truth_binning.shape
        for _ in range(MAX_PRIOR_RESCALINGS):
            priors = [
                build_prior(self._prior_spec, scale, model, likelihood[index], truth_shape)
                for index, scale in enumerate(scales)
            ]
            fits = fit_gaussians(model, likelihood, priors)
            if self._prior_spec not in ("gamma", "wide", "smooth"):
                break
            moments = [fit.compute_moments_without_wide_prior() for fit in fits]
            ratios, ratio_errors = np.swapaxes(moments, 0, 1)
            is_conflicting = ratios - PRIOR_CONFLICT_SIGMAS * ratio_errors > PRIOR_CONFLICT_RATIO
            if not is_conflicting.any():
                break
            scales = np.where(is_conflicting, ratios * scales, scales)
        return [
            GaussianTransportMap(LogPosterior(model, likelihood[index], prior), fit)
            for index, (prior, fit) in enumerate(zip(priors, fits, strict=True))
        ]

    def _build_estimate(
        self,
        transport_map: TransportMap,
        sample: PosteriorSample,
        statistics: SamplerStatistics,
        offsets: OffsetPropagator,
        rng: np.random.Generator,
        extra_diagnostics: Mapping[str, object],
    ) -> Estimate:
        """Summarize an equally weighted `sample` of the fitted posterior, and add the offsets."""
        posterior = transport_map.posterior
        approximation = transport_map.dominant_component.approximation
        parameters = posterior.parameters
        mode_evaluation = find_mode(posterior, approximation, sample.truth)
        mode = np.clip(mode_evaluation.truth[0], *parameters.yield_bounds)
        stds = sample.truth.std(0)

        is_prior_dominated = stds > PRIOR_DOMINATED_WIDTH_RATIO * posterior.prior.scale
        diagnostics = {
            "prior": self._prior_spec if isinstance(self._prior_spec, str) else "user",
            **statistics.build_diagnostics(),
            "prior_dominated": np.flatnonzero(
                parameters.expand_to_truth_bins(is_prior_dominated)
            ).tolist(),
            **extra_diagnostics,
        }
        density = MarginalDensity(posterior, approximation, statistics.log_evidence)
        log_prob, fitted_truth = density.compute_log_prob, sample.truth
        sample, offset_shifts, normals = _add_offsets(sample, transport_map, offsets, rng)
        if offsets.has_offsets:
            log_prob = ShiftedDensity.from_sample(
                log_prob, fitted_truth, offset_shifts, parameters
            ).compute_log_prob
        pulls = {
            name: (float(theta.mean()), float(theta.std(ddof=1)))
            for name, theta in zip(parameters.systematic_names, sample.systematics.T, strict=True)
        }
        covariance_by_source, shifts = approximation.decompose_by_source(
            self.problem, is_about_mean=True
        )
        gaussian_estimate = Estimate(
            values=np.zeros(self.problem.truth_binning.size),  # replaced by the samples' mean
            covariance_by_source=covariance_by_source,
            shifts=shifts,
            diagnostics=diagnostics,
            mode=parameters.expand_to_truth_bins(mode),
            pulls=pulls,
            nuisance_samples=offsets.collect_nuisance_samples(
                parameters, sample.systematics, offset_shifts, normals
            ),
            expected=mode_evaluation.expand_expected(self.problem.background.values),
            log_prob=log_prob,
            replicas=propagate_replicas(approximation, offsets.fitted_data),
        )
        # Under the smooth prior, excess variance is due to the other components of its mixture.
        return rescale_sources_to_samples(
            offsets.extend_estimate(gaussian_estimate, offset_shifts, parameters),
            parameters.expand_to_truth_bins(sample.truth),
            separate_excess=self._prior_spec != "smooth",
        )


def _add_offsets(
    sample: PosteriorSample,
    transport_map: TransportMap,
    offsets: OffsetPropagator,
    rng: np.random.Generator,
) -> tuple[PosteriorSample, ParameterShifts, Array]:
    """Return `sample` with the uncertainties that were not fitted, their shifts and their draws."""
    if not offsets.has_offsets:
        shifts = ParameterShifts({}, transport_map.posterior.parameters.size)
        return sample, shifts, np.zeros((len(sample), 0))
    approximation = transport_map.dominant_component.approximation
    shifts = offsets.compute_shifts(remove_bounds(approximation))
    shifted_sample, normals = shift_sample(sample, shifts, approximation, rng)
    return shifted_sample, shifts, normals


def summarize_samples(truth_samples: Iterable[Array], parameters: ParameterSet) -> BatchResult:
    """Return the mean and the standard deviation of each dataset's draws of the yields."""
    moments = [[truth.mean(0), truth.std(0, ddof=1)] for truth in truth_samples]
    values, errors = parameters.expand_to_truth_bins(np.swapaxes(moments, 0, 1))
    return BatchResult(values, lambda: errors)
