"""Neural posterior unfolding (NPU): importance sampling with a normalizing flow in the proposal.

The flow acts on the latent variables of FBU's transport map, and adds what that map misses. It is
pretrained for all problems, and can be fine-tuned for one.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from hepunfold.errors import InputError, check_choice, check_count
from hepunfold.likelihood.log_posterior import LogPosterior
from hepunfold.likelihood.model_builder import compute_scaled_simulation
from hepunfold.methods.fbu import FullyBayesian, summarize_samples
from hepunfold.methods.npu_flow import (
    FlowPilot,
    build_flow,
    fine_tune_flow,
    is_fine_tuning_faster,
    is_flow_faster,
    is_flow_reusable,
)
from hepunfold.methods.npu_reference import (
    build_reference_estimate,
    is_reference_flow_reusable,
    sample_reference_flow,
    train_reference_flow,
)
from hepunfold.methods.offsets import OffsetPropagator
from hepunfold.problem import Dataset
from hepunfold.progress import report_progress
from hepunfold.result import BatchResult, Estimate
from hepunfold.sampling.importance import draw_weighted_sample, sample_posterior
from hepunfold.sampling.sample import PosteriorSample
from hepunfold.sampling.transport import TransportMap
from hepunfold.typing import Record

# The datasets for fine-tuning: the observed one, and some simulated from its posterior.
OBSERVED_DATASET_REPEATS = 4
SIMULATED_DATASET_COUNT = 12
MIN_TRAINING_LUMINOSITY, MAX_TRAINING_LUMINOSITY = 0.5, 5.0  # relative to the observed dataset
CANDIDATE_SPECTRUM_COUNT = 500  # the draws with the largest weights are simulated

TRAINING_STREAM, PILOT_STREAM = 1, 2  # random streams that are independent of the sample's


@dataclass(kw_only=True, eq=False)
class NeuralPosterior(FullyBayesian):
    """Sample the posterior of `FullyBayesian` through a conditional normalizing flow.

    Parameters
    ----------
    exact
        Correct the flow's draws by importance weights. False returns them uncorrected.
    recipe
        ``"guided"`` for a pretrained flow on top of a transport map, or ``"paper"`` for the
        original recipe: a flat prior, a small flow on raw counts, and no correction. The posteriors
        of ``"paper"`` can be many times too wide.
    epochs
        The number of training epochs for ``recipe="paper"``.
    """

    exact: bool = True
    recipe: str = "guided"
    epochs: int = 1000
    # The record of saved files. It has "recipe", the prior's "scale" in training, and either the
    # fine-tuned "flow" or the keys of `train_reference_flow`. A study's copy has "is_batch".
    _state: Record = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        check_choice("recipe", self.recipe, ["guided", "paper"])
        check_choice("value of exact", self.exact, [True, False])
        check_count("epochs", self.epochs, 1, 100_000)
        if self.recipe == "paper":
            if self.prior not in (None, "flat") or self.bounds is not None:
                raise InputError(
                    f'recipe="paper" always uses a flat prior, but prior={self.prior!r} and '
                    f"bounds={self.bounds!r}. Omit prior and bounds."
                )
            if names := [item.name for item in self.problem.systematics if item.constrain is False]:
                raise InputError(
                    f'recipe="paper" fits every systematic, but {names} have constrain=False. Use '
                    "the default recipe."
                )
            self.prior = "flat"
        super().__post_init__()

    @property
    def corrects_shape_by_default(self) -> bool:
        """True, except for the recipe of the paper."""
        return self.recipe != "paper"

    def get_state(self) -> Record | None:
        """Return the trained flow and the description of its training set."""
        return self._state or None

    def set_state(self, state: Record) -> None:
        """Load a trained flow, unless it belongs to the other recipe."""
        self._state = state if state["recipe"] == self.recipe else {}

    def enable_batch_mode(self) -> None:
        """Let `unfold` use the flow only where that saves time, as `unfold_many` does."""
        self._state = self._state | {"recipe": self.recipe, "is_batch": True}

    def fit(self, data: Dataset) -> None:
        """Train for datasets similar to `data`, with from half to five times its events."""
        self._train(data.mean_dataset, *self._build_mean_proposal(data))

    def unfold(self, data: Dataset) -> Estimate:
        """Sample the posterior of one dataset."""
        rng, offsets = np.random.default_rng(self.seed), self._split_inputs(data)
        flat_posterior = self._build_flat_posterior(offsets)
        transport_map = self._build_transport_map(flat_posterior, data, rng)
        previous_state = self._state

        if self.recipe == "paper":
            state = self._get_or_train_reference_flow(data, flat_posterior, transport_map)
            diagnostics = {"retrained": bool(previous_state) and state is not previous_state}
            sample, statistics = sample_posterior(transport_map, self.samples, rng)
            exact_estimate = self._build_estimate(
                transport_map, sample, statistics, offsets, rng, diagnostics
            )
            return build_reference_estimate(state, flat_posterior.model, data, exact_estimate, rng)

        pilot = FlowPilot(transport_map, [self.seed, PILOT_STREAM])
        uses_flow = self._prepare_flow(data, flat_posterior, pilot, dataset_count=1)
        flow = (
            build_flow(self._get_parameters(flat_posterior), transport_map) if uses_flow else None
        )
        sample, statistics = sample_posterior(
            transport_map, self.samples, rng, flow, exact=self.exact
        )
        flow_diagnostics = {
            "guide_efficiency": pilot.map_efficiency,
            "retrained": self._state is not previous_state,
        }
        return self._build_estimate(
            transport_map, sample, statistics, offsets, rng, flow_diagnostics
        )

    def unfold_many(self, data: Dataset) -> BatchResult:
        """Return the posterior mean and standard deviation for each dataset, from one flow."""
        mean_data = data.mean_dataset
        flat_posterior, transport_map = self._build_mean_proposal(data)
        if self.recipe == "paper":
            state = self._get_or_train_reference_flow(mean_data, flat_posterior, transport_map)
            model, rng = flat_posterior.model, np.random.default_rng(self.seed)
            truth_samples = sample_reference_flow(state, model, data, self.samples, rng)
            return summarize_samples(truth_samples, model.parameters)

        pilot = FlowPilot(transport_map, [self.seed, PILOT_STREAM])
        if not self._prepare_flow(mean_data, flat_posterior, pilot, len(data.values)):
            return super().unfold_many(data)
        parameters = self._get_parameters(flat_posterior)
        return self._unfold_batch(data, partial(self._draw_with_flow, parameters))

    def _split_inputs(self, data: Dataset) -> OffsetPropagator:
        if self.recipe == "paper":  # its flow learns the posterior with every uncertainty fitted
            return OffsetPropagator(self.problem, self.problem, data, None)
        return super()._split_inputs(data)

    def _build_mean_proposal(self, data: Dataset) -> tuple[LogPosterior, TransportMap]:
        """Return the flat posterior and the transport map of the mean of the datasets."""
        mean_data, rng = data.mean_dataset, np.random.default_rng(self.seed)
        flat_posterior = self._build_flat_posterior(self._split_inputs(mean_data))
        return flat_posterior, self._build_transport_map(flat_posterior, mean_data, rng)

    def _draw_with_flow(
        self, parameters: Record | None, transport_map: TransportMap, rng: np.random.Generator
    ) -> PosteriorSample:
        flow = build_flow(parameters, transport_map)
        return sample_posterior(transport_map, self.samples, rng, flow, exact=self.exact)[0]

    def _get_parameters(self, flat_posterior: LogPosterior) -> Record | None:
        """Return the fine-tuned parameters if they apply, or None for the pretrained ones."""
        state = self._state
        is_reusable = "flow" in state and is_flow_reusable(state["scale"], flat_posterior)
        return state["flow"] if is_reusable else None

    def _prepare_flow(
        self, data: Dataset, flat_posterior: LogPosterior, pilot: FlowPilot, dataset_count: int
    ) -> bool:
        """Return whether to sample with the flow, and first fine-tune it if that saves time."""
        if not self.exact:
            return True
        is_batch = dataset_count > 1 or "is_batch" in self._state
        if is_batch and not is_flow_faster(pilot.map_efficiency, self.samples):
            return False
        parameters = self._get_parameters(flat_posterior)
        if parameters is None and is_fine_tuning_faster(pilot, dataset_count * self.samples):
            self._train(data, flat_posterior, pilot.transport_map)
            parameters = self._state["flow"]
        return pilot.accepts(parameters)

    def _get_or_train_reference_flow(
        self, data: Dataset, flat_posterior: LogPosterior, transport_map: TransportMap
    ) -> Record:
        """Return the current state if its flow covers `data`, and otherwise train a new one."""
        state = self._state
        if not (
            state
            and state["scale"].shape == flat_posterior.prior.scale.shape
            and is_reference_flow_reusable(state, flat_posterior, data)
        ):
            self._train(data, flat_posterior, transport_map)
        return self._state

    def _train(
        self, data: Dataset, flat_posterior: LogPosterior, transport_map: TransportMap
    ) -> None:
        rng = np.random.default_rng([self.seed, TRAINING_STREAM])
        if self.recipe == "paper":
            state = train_reference_flow(flat_posterior, data, self.epochs, rng)
        else:
            training_maps = [transport_map] * OBSERVED_DATASET_REPEATS
            training_maps += self._simulate_training_maps(data, flat_posterior, transport_map, rng)
            state = {"flow": fine_tune_flow(training_maps, rng)}
        self._state = state | {"recipe": self.recipe, "scale": flat_posterior.prior.scale}

    @report_progress("Simulating datasets")
    def _simulate_training_maps(
        self,
        data: Dataset,
        flat_posterior: LogPosterior,
        transport_map: TransportMap,
        rng: np.random.Generator,
    ) -> list[TransportMap]:
        """Simulate datasets from the posterior at several luminosities, and build their maps."""
        model, likelihood = flat_posterior.model, flat_posterior.likelihood
        candidates = draw_weighted_sample(transport_map, CANDIDATE_SPECTRUM_COUNT, rng)
        truth = candidates.truth[np.argsort(candidates.log_weights)[-SIMULATED_DATASET_COUNT:]]
        luminosity_range = MIN_TRAINING_LUMINOSITY, MAX_TRAINING_LUMINOSITY
        luminosities = np.geomspace(*luminosity_range, len(truth))[:, None]
        theta = np.zeros((len(truth), model.parameters.nuisance_count))
        expected = model.compute_expected(theta, truth * luminosities)
        simulated_posterior = LogPosterior(
            model,
            likelihood.draw_datasets(expected, rng),
            replace(flat_posterior.prior, scale=flat_posterior.prior.scale * luminosities),
        )
        scaled_simulation = compute_scaled_simulation(self.problem, data, likelihood) * luminosities
        return list(self._build_transport_maps(simulated_posterior, scaled_simulation, rng))
