"""OmniFold: iterative unbinned unfolding (Andreassen et al., arXiv:1911.09107).

All weights in this module have the axes [event, member]. The nominal members and the bootstrap
replicas are trained together, through all iterations.
"""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.errors import InputError, check_count, warn
from hepunfold.events.event_sample import EventSample
from hepunfold.events.sentinels import create_sentinel_error, find_unobserved_value
from hepunfold.progress import report_progress, track_progress
from hepunfold.ratios.base import Learner, SklearnClassifier, TrainingOptions
from hepunfold.ratios.events import (
    MIN_EVENT_COUNT,
    EventsLike,
    Sample,
    SimulatedEvents,
    validate_training_weights,
)
from hepunfold.ratios.folds import FOLD_COUNT, NOMINAL_MEMBERS
from hepunfold.ratios.omnifold_inputs import (
    EventSystematic,
    InputVariation,
    name_systematic_in_errors,
    read_backgrounds,
    read_systematics,
    read_whole_sample,
    subtract_backgrounds,
)
from hepunfold.ratios.omnifold_linearization import Convergence, Linearizer
from hepunfold.ratios.omnifold_propagation import VariationPropagator
from hepunfold.ratios.omnifold_ratio import WarmStartedRatio
from hepunfold.ratios.omnifold_result import Unfolded
from hepunfold.ratios.omnifold_variation import TruthEvents, VariedWeights
from hepunfold.ratios.support import validate_support
from hepunfold.result.bootstrap import MIN_RESPONSE_FRACTION
from hepunfold.systematics import Systematic
from hepunfold.typing import Array, Record

MAX_ITERATIONS = 1000
MAX_BOOTSTRAPS = 2000
# The limits without `iterations`. The lower one fits structure that the linearization lacks.
MIN_DEFAULT_ITERATIONS, MAX_DEFAULT_ITERATIONS = 3, 12

logger = logging.getLogger(__name__)


class _Solution(NamedTuple):
    """The end of the iterations.

    Attributes
    ----------
    nu
        ``nu[simulated event, member]``.
    predict_nu
        The mean nu of the nominal members at any ``truth[event, feature]``, up to a factor.
    prior_cov
        The prior of the last Newton step.
    """

    nu: Array
    convergence: Convergence
    predict_nu: Callable[[Array], Array]
    prior_cov: Array


class OmniFold(Learner):
    """Reweight simulated events until they describe the data (arXiv:1911.09107).

    Starting from ``nu = 1``, each iteration learns two ratios with classifiers::

        omega(measured) = data / (simulation weighted by nu)
        nu(truth) = the mean of nu * omega over the events at that truth

    This is iterative Bayes without bins. A miss gets the `nu` of measured events at the same truth.
    Fakes keep their simulated fraction of the data at each measured point. Each ratio is corrected
    for narrow structure along single features, which its classifier smooths away.

    Parameters
    ----------
    measured, truth, weight
        The simulation, event by event. NaN in `measured` marks a miss, and in `truth` a fake.
        The two levels may have different features. Weights may be negative.
    iterations
        A fixed number of plain iterations. By default, Newton steps accelerate the iterations,
        which end when a further step would shift the reweighted simulation by less than the
        statistical noise. The source ``"regularization"`` covers the bias that is left.
    background, background_weight
        Events at the measured level, with weights that sum to the yield expected in the data.
        Several backgrounds are a dict of `EventSample` by name.
    observables
        Further named columns at the truth level, for `Unfolded.result`. They are not trained on.
    systematics
        `Systematic` objects whose variations are `EventSample` objects, or scales. Each is
        propagated without further training, and becomes a source of every result.
    bootstraps
        The number of replicas that are trained with the ensemble to estimate the covariance.
        One of them estimates the smoothing uncertainty. With 0 there are no uncertainties, and
        the training is several times faster.
    classifier, calibration, steps, seed
        See `Learner`. `steps` applies to each classifier.
    """

    def __init__(
        self,
        measured: EventsLike,
        truth: EventsLike,
        weight: ArrayLike | None = None,
        iterations: int | None = None,
        *,
        background: EventsLike | Mapping[str, EventSample] | None = None,
        background_weight: ArrayLike | None = None,
        observables: EventsLike | None = None,
        systematics: Systematic | Iterable[Systematic] = (),
        bootstraps: int = 24,
        classifier: SklearnClassifier | None = None,
        **options: Unpack[TrainingOptions],
    ) -> None:
        super().__init__(classifier, **options)
        if iterations is not None:
            check_count("iterations", iterations, 1, MAX_ITERATIONS)
        check_count("bootstraps", bootstraps, 0, MAX_BOOTSTRAPS)
        self.iterations = iterations
        self.bootstraps = bootstraps
        self.simulated = SimulatedEvents.from_inputs(measured, truth, weight, observables)
        features = self.simulated.measured_features
        self._backgrounds = read_backgrounds(background, background_weight, features)
        if self._backgrounds:
            weights = [sample.weights for sample in self._backgrounds.values()]
            validate_training_weights(np.concatenate(weights), "background")
        self._systematics = read_systematics(systematics, self.simulated, self._backgrounds)
        if self._systematics and not bootstraps:
            raise InputError(
                "With bootstraps=0, the errors would have the systematics but no statistical "
                f"uncertainty. Remove the systematics, or pass bootstraps={FOLD_COUNT} or more."
            )

    def unfold(self, data: EventsLike, weight: ArrayLike | None = None) -> Unfolded:
        """Compute a weight for each simulated event from the measured `data` and their `weight`."""
        return self.unfold_with_replicas(data, weight)[0]

    @report_progress("OmniFold")
    def unfold_with_replicas(
        self, data: EventsLike, weight: ArrayLike | None = None
    ) -> tuple[Unfolded, Array]:
        """Return the result of `unfold`, and the Poisson ``factors[data event, replica]``.

        The replicas are those of the source ``"data"``. Events of weight zero are omitted.
        """
        simulated = self.simulated
        whole_data = read_whole_sample(data, weight, simulated.measured_features, "data")
        validate_training_weights(whole_data.weights, "data")
        observed = whole_data.select(np.flatnonzero(whole_data.weights))
        _check_no_unobserved_values(simulated, observed.events)
        difference = subtract_backgrounds(observed, self._backgrounds)
        difference = difference.select(np.flatnonzero(difference.weights))
        validate_training_weights(difference.weights, "data minus background")
        self._validate_systematics(whole_data)
        rng = np.random.default_rng(self.seed)

        # The simulation is normalized to the data, and all weights to the mean data weight.
        signal_yield = difference.weights.sum()
        simulation_scale = signal_yield / simulated.weight[simulated.has_measured].sum()
        weight_unit = observed.weights.mean()
        nominal_weights = {
            "data": observed.weights / weight_unit,
            "response": simulation_scale * simulated.weight / weight_unit,
        }
        if self._backgrounds:
            nominal_weights["background"] = difference.weights[len(observed.events) :] / weight_unit
        sources = _allocate_replicas(nominal_weights, self.bootstraps)
        member_weights = {
            source: _draw_member_weights(weights, source, sources, rng)
            for source, weights in nominal_weights.items()
        }
        prior_weights = member_weights.pop("response")

        # The signal is the data, with the background as negative weights, without the fakes.
        signal_weights = np.concatenate(list(member_weights.values()))
        signal_weights *= self._estimate_acceptance(difference.events, prior_weights, rng)
        signal = Sample(difference.events, signal_weights)
        solution = self._run_iterations(signal, prior_weights, rng)
        convergence = solution.convergence
        if self.iterations is None and not convergence.is_converged:
            warn(
                f"OmniFold has not converged in {convergence.iterations} iterations. Check that "
                "the simulated detector response and the background describe the data."
            )

        table = _build_weight_table(
            solution.nu, prior_weights, signal_weights, simulated.is_matched
        )
        settings = self._get_options() | {"iterations": self.iterations, "bootstraps": len(sources)}
        unfolded = Unfolded(simulated, table, float(weight_unit), sources, settings, convergence)
        if self._systematics:
            systematics = self._propagate_systematics(unfolded, solution, whole_data)
            unfolded = replace(unfolded, systematics=systematics)
        data_replicas = member_weights["data"][:, FOLD_COUNT:][:, np.isin(sources, "data")]
        return unfolded, data_replicas / member_weights["data"][:, :1]

    def with_simulation(self, simulated: SimulatedEvents, bootstraps: int) -> Self:
        """Return a model with the same options, without backgrounds and systematics."""
        check_count("bootstraps", bootstraps, 0, MAX_BOOTSTRAPS)
        model = copy.copy(self)
        model.simulated, model.bootstraps = simulated, bootstraps
        model._backgrounds, model._systematics = {}, []
        return model

    def _validate_systematics(self, data: Sample) -> None:
        """Check each variation against the data, before the training."""
        for systematic in self._systematics:
            with name_systematic_in_errors(systematic.name):
                for variation in systematic.variations:
                    observed, simulated = variation.build_observed(data), variation.simulated
                    validate_training_weights(observed.weights, "data minus background")
                    if simulated.measured is not self.simulated.measured:
                        validate_support(
                            observed,
                            simulated.measured[simulated.has_measured],
                            simulated.measured_features,
                            names=("the data", "the varied simulation"),
                            scores=None,
                        )

    def _propagate_systematics(
        self, unfolded: Unfolded, solution: _Solution, data: Sample
    ) -> list[EventSystematic[VariedWeights]]:
        simulated, nominal_events = self.simulated, unfolded.truth_events
        nominal_column = unfolded.table[simulated.has_truth, 0]
        nominal_nu = _compute_mean_nu(solution.nu[simulated.has_truth]).astype(float)
        nominal_observed = subtract_backgrounds(data, self._backgrounds)

        def convert_units(sample: Sample) -> Sample:
            return Sample(sample.events, sample.weights / unfolded.unit)

        propagator = VariationPropagator(
            simulated,
            nominal_nu,
            convert_units(nominal_observed),
            unfolded.table[simulated.is_matched, 0].sum(dtype=float),
            solution.convergence.iterations,
            None if self.iterations else solution.prior_cov,
        )

        def propagate_variation(variation: InputVariation) -> VariedWeights:
            unit, observed = unfolded.unit / variation.signal_scale, variation.build_observed(data)
            is_same_data = all(map(np.array_equal, observed, nominal_observed, strict=True))
            if variation.simulated is simulated and is_same_data:  # only the signal scale varies
                return VariedWeights(nominal_column, unit, None)
            events = TruthEvents.from_simulation(variation.simulated)
            is_nominal = events.has_same_values(nominal_events)
            nu = nominal_nu if is_nominal else solution.predict_nu(events.features)
            weights = propagator.propagate(variation.simulated, nu, convert_units(observed))
            if is_nominal:  # the rounding errors of the nominal column are no shift
                weights += nominal_column - propagator.nominal_weights
            return VariedWeights(weights.astype(np.float32), unit, None if is_nominal else events)

        return [
            item.replace_variations(map(propagate_variation, item.variations))
            for item in track_progress(self._systematics, "Propagating systematics")
        ]

    def _estimate_acceptance(
        self, events: Array, prior_weights: Array, rng: np.random.Generator
    ) -> Array:
        """Return the fraction of the simulation that is not fake, at each of `events`."""
        simulated = self.simulated
        is_matched, is_fake = simulated.is_matched, simulated.is_fake
        matched_weights, fake_weights = prior_weights[is_matched], prior_weights[is_fake]
        fake_totals = fake_weights.sum(0)
        mean_fake_fraction = fake_totals / prior_weights[simulated.has_measured].sum(0)
        is_proper_fraction = (mean_fake_fraction > 0) & (mean_fake_fraction < 1)
        if is_fake.sum() < MIN_EVENT_COUNT or not is_proper_fraction.all():
            return 1 - mean_fake_fraction

        logger.info("OmniFold: learning the fraction of fakes")
        training_samples = [simulated.measured[is_matched], simulated.measured[is_fake]]
        estimator = WarmStartedRatio(training_samples, events, self, rng)
        density_ratios = np.exp(estimator.fit_log_ratios(matched_weights, fake_weights))
        fake_odds = mean_fake_fraction / (1 - mean_fake_fraction) * density_ratios
        simulated_fractions, fake_fractions = np.split(fake_odds / (1 + fake_odds), [-len(events)])
        # Rescale the fractions so that they reproduce the simulated total of fakes.
        simulated_weights = np.concatenate([matched_weights, fake_weights])
        predicted_totals = (simulated_weights * simulated_fractions).sum(0)
        return 1 - fake_fractions * fake_totals / predicted_totals

    def _run_iterations(
        self, signal: Sample, prior_weights: Array, rng: np.random.Generator
    ) -> _Solution:
        """Iterate the two steps, from nu = 1.

        A fake gets the omega of the first iteration, which preserves the fraction of fakes.
        """
        simulated = self.simulated
        is_matched, is_fake = simulated.is_matched, simulated.is_fake
        has_truth = simulated.has_truth
        is_miss = has_truth & ~is_matched
        matched_events, matched_weights = simulated.measured[is_matched], prior_weights[is_matched]
        matched_count = len(matched_events)
        measured_ratio = WarmStartedRatio(
            [matched_events, signal.events], simulated.measured[is_fake], self, rng
        )
        truth_ratio = WarmStartedRatio(
            [simulated.truth[is_matched]], simulated.truth[is_miss], self, rng
        )
        linearizer = Linearizer(simulated, signal, prior_weights)

        nu = np.ones_like(prior_weights)
        # The product of the Newton steps. The classifier of the truth learns the rest of nu.
        newton_factors = np.ones_like(nu)
        last_iteration = self.iterations or MAX_DEFAULT_ITERATIONS
        iterations = range(1, last_iteration + 1)
        # Without `self.iterations`, the loop ends at convergence, so its length is unknown.
        for iteration in track_progress(iter(iterations), "Iterations", self.iterations):
            logger.info("OmniFold: iteration %d", iteration)
            # Step 1: reweight the simulation to the data at the measured level.
            pushed_weights = matched_weights * nu[is_matched]
            log_omega, signal_log_omega, fake_log_omega = np.split(
                measured_ratio.fit_log_ratios(pushed_weights, signal.weights),
                [matched_count, matched_count + len(signal.events)],
            )
            if iteration == 1:
                self._validate_support(signal, matched_events, signal_log_omega, log_omega)
                nu[is_fake] = np.exp(fake_log_omega)
            # Step 2: express the new weights as a function of the truth.
            pulled_weights = pushed_weights * np.exp(log_omega)
            base_weights = matched_weights * newton_factors[is_matched]
            log_nu = truth_ratio.fit_log_ratios(base_weights, pulled_weights)
            log_nu += np.log(matched_weights.sum(0, dtype=float) / base_weights.sum(0, dtype=float))
            nu[is_matched], nu[is_miss] = np.split(np.exp(log_nu), [matched_count])
            nu[has_truth] *= newton_factors[has_truth]

            if iteration < (self.iterations or 0):
                continue
            linearization = linearizer.linearize(nu[is_matched])
            logger.info("OmniFold: chi2 of the next step %.3g", linearization.step_chi2)
            is_finished = linearization.is_converged and iteration >= MIN_DEFAULT_ITERATIONS
            if is_finished or iteration == last_iteration:
                break
            if linearizer.has_stepped or not linearization.is_converged:
                factors = linearizer.take_newton_step(linearization, simulated.truth[has_truth])
                nu[has_truth] *= factors
                newton_factors[has_truth] *= factors

        def predict_nu(truth: Array) -> Array:
            log_nu = truth_ratio.predict_log_ratios(truth) + linearizer.predict_log_factors(truth)
            return np.exp(log_nu.mean(1, dtype=float))

        convergence = linearizer.assess_convergence(linearization, iteration)
        return _Solution(nu, convergence, predict_nu, linearization.prior_cov)

    def _validate_support(
        self, signal: Sample, matched_events: Array, signal_log_omega: Array, log_omega: Array
    ) -> None:
        scores = (
            signal_log_omega[:, NOMINAL_MEMBERS].mean(1),
            log_omega[:, NOMINAL_MEMBERS].mean(1),
        )
        validate_support(
            Sample(signal.events, signal.weights[:, 0]),
            matched_events,
            self.simulated.measured_features,
            names=("the data", "the simulation"),
            # A scikit-learn classifier may overfit, so its scores of training events are not used.
            scores=scores if self.classifier is None else None,
        )

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`: the simulation and the options."""
        options = {"iterations": self.iterations, "bootstraps": self.bootstraps}
        return {
            "options": self._options_to_record() | options,
            "simulated": self.simulated.to_record(),
            "backgrounds": {name: list(sample) for name, sample in self._backgrounds.items()},
            "systematics": [item.to_record(InputVariation.to_record) for item in self._systematics],
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        simulated, options = SimulatedEvents.from_record(record["simulated"]), record["options"]
        omnifold = cls(
            simulated.measured,
            simulated.truth,
            simulated.weight,
            iterations=options["iterations"],
            bootstraps=options["bootstraps"],
            **cls._options_from_record(options),
        )
        omnifold.simulated = simulated  # restores the feature names
        omnifold._backgrounds = {
            name: Sample(*item) for name, item in record["backgrounds"].items()
        }
        omnifold._systematics = [
            EventSystematic.from_record(item, InputVariation.from_record)
            for item in record["systematics"]
        ]
        return omnifold


def _check_no_unobserved_values(simulated: SimulatedEvents, data: Array) -> None:
    """Raise an `InputError` if the simulation repeats a measured value that the data never have."""
    weights = simulated.weight[simulated.has_measured]
    for index, column in enumerate(simulated.measured[simulated.has_measured].T):
        if (sentinel := find_unobserved_value(column, weights, data[:, index])) is not None:
            raise create_sentinel_error(
                f"{simulated.measured_features.get_label(index)} of measured",
                sentinel,
                "The data never have that value. Mark a miss with NaN.",
            )


def _allocate_replicas(weights_by_source: dict[str, Array], bootstraps: int) -> list[str]:
    """Return the source of uncertainty that each replica estimates.

    `bootstraps` is rounded up to a multiple of `FOLD_COUNT`. The last replica is ``"smoothing"``.
    Each of the others resamples one sample. They are allocated in proportion to the variances of
    the samples, at least one each, which minimizes the error of the total variance. The response
    has at least the fraction that the inversion of the covariance needs.
    """
    if not bootstraps:
        return []
    replica_count = FOLD_COUNT * math.ceil(bootstraps / FOLD_COUNT)
    variances = np.array([weights @ weights for weights in weights_by_source.values()])
    counts = np.ones(len(variances), int)
    counts[list(weights_by_source).index("response")] = min(
        math.ceil(MIN_RESPONSE_FRACTION * replica_count), replica_count - len(counts)
    )
    while counts.sum() < replica_count - 1:
        # One more replica lowers the squared error, variance^2 / count, by this amount.
        counts[np.argmax(variances**2 / (counts * (counts + 1)))] += 1
    return [*np.repeat(list(weights_by_source), counts).tolist(), "smoothing"]


def _draw_member_weights(
    weights: Array, source: str, replica_sources: list[str], rng: np.random.Generator
) -> Array:
    """Repeat `weights` for each member, with a Poisson bootstrap in the replicas of `source`."""
    member_weights = np.tile(weights.astype(np.float32)[:, None], FOLD_COUNT + len(replica_sources))
    for member, replica_source in enumerate(replica_sources, start=FOLD_COUNT):
        if replica_source == source:
            member_weights[:, member] *= rng.poisson(size=len(weights))
    return member_weights


def _compute_mean_nu(nu: Array) -> Array:
    """Return the geometric mean of the nominal members."""
    return np.exp(np.log(nu[:, NOMINAL_MEMBERS]).mean(1))


def _build_weight_table(
    nu: Array, prior_weights: Array, signal_weights: Array, is_matched: Array
) -> Array:
    """Return `Unfolded.table`, whose first column is the geometric mean of the nominal members.

    In each column, the weights of the matched events sum to the total signal.
    """
    table = np.column_stack([_compute_mean_nu(nu) * prior_weights[:, 0], nu * prior_weights])
    member_totals = signal_weights.sum(0, dtype=float)
    signal_totals = np.append(member_totals[NOMINAL_MEMBERS].mean(), member_totals)
    table *= signal_totals / table[is_matched].sum(0, dtype=float)
    return table
