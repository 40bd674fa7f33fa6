"""The factorized model ``log r(x | theta) = sum_k f_k(x) g_k(theta)``.

The event network gives the factors f, and the theta network the basis g. A fit evaluates f once
for its events, and afterwards only g.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from hepunfold.neural.classifier_network import (
    LEARNED_BASIS_SIZE,
    compute_binary_cross_entropy,
    count_basis_functions,
    evaluate_network,
    evaluate_theta_basis,
    initialize_network,
    split_factorized_parameters,
)
from hepunfold.ratios.base import Learner
from hepunfold.ratios.calibration import apply_calibration, fit_calibration
from hepunfold.ratios.ensemble import (
    ALL_MEMBERS,
    SEED_LIMIT,
    TrainingConfig,
    predict_network_outputs,
)
from hepunfold.ratios.events import Sample
from hepunfold.ratios.folds import FOLD_COUNT, Folds
from hepunfold.ratios.likelihood import LogRatioFunction
from hepunfold.ratios.normalization import Normalization, choose_nodes
from hepunfold.ratios.polynomial_refit import PolynomialRefit
from hepunfold.ratios.scaling import FeatureScaler
from hepunfold.statistics import compute_ess
from hepunfold.typing import Array, Record

BATCH_SIZE = 256  # events of the sample, and as many of the reference
LEARNING_RATE = 0.05
# The factors start at zero, so the learned basis must not, or neither would have a gradient.
INITIAL_BASIS_SCALE = 0.3
PREDICTION_CHUNK_SIZE = 20_000  # limits the memory of factors[member, event, k]
MAX_REFIT_EVENTS = 1_000_000  # limits the time and the memory of the refit


@dataclass(frozen=True)
class FactorizedNetworks:
    """An ensemble of factorized models, with their calibration and normalization.

    Attributes
    ----------
    parameters
        The arrays of the event network, followed by those of the theta network.
    refit
        If not None, it replaces the theta network, and the members differ only in their factors.
    """

    scaler: FeatureScaler
    theta_scaler: FeatureScaler
    parameters: list[Array]
    calibration_table: Array | None
    normalization: Normalization
    refit: PolynomialRefit | None

    @classmethod
    def fit(cls, sample: Sample, theta: Array, reference: Sample, learner: Learner) -> Self:
        """Train on a `sample` that was simulated at ``theta[event, parameter]``."""
        rng = np.random.default_rng(learner.seed)
        scaler = FeatureScaler.fit(np.concatenate([sample.events, reference.events]), rng)
        # Theta is not clipped, as a derivative at the edge of its range evaluates just beyond it.
        theta_scaler = replace(
            FeatureScaler.fit(theta, rng), low=np.array(-np.inf), high=np.array(np.inf)
        )
        scaled_sample, scaled_reference = (
            Sample(np.concatenate([*scaler.transform_in_batches(events)]), weights)
            for events, weights in (sample, reference)
        )
        parameters, validation_data = _train_networks(
            scaled_sample, theta_scaler.transform(theta), scaled_reference, learner.steps, rng
        )
        event_network, theta_network = split_factorized_parameters(parameters)
        predict_factors = partial(predict_network_outputs, event_network, scaler)

        def predict_basis(points: Array) -> Array:
            return _predict_basis(theta_network, theta_scaler.transform(points).astype(np.float32))

        # A refit replaces the optional calibration, but not a requested one.
        if learner.calibration in ("auto", None) and (
            refitted := _refit(predict_factors, predict_basis, sample, theta, theta_scaler, rng)
        ):
            return cls(scaler, theta_scaler, parameters, None, *refitted)

        calibration_table = fit_calibration(
            learner.calibration, *_predict_validation_scores(parameters, validation_data)
        )

        def predict_unnormalized_log_ratios(events: Array, points: Array) -> Array:
            scores = predict_factors(events) @ predict_basis(points)
            return apply_calibration(calibration_table, scores)

        nodes = choose_nodes(theta, rng)
        normalization = Normalization.estimate(
            nodes, predict_unnormalized_log_ratios, sample, theta, reference, theta_scaler, rng
        )
        return cls(scaler, theta_scaler, parameters, calibration_table, normalization, None)

    def predict_log_ratios(self, events: Array, theta: Array) -> Array:
        """Return ``log r[member, event]``. `theta` has one row, or one for each event."""
        chunk_count = 1 + len(events) // PREDICTION_CHUNK_SIZE
        event_chunks = np.array_split(events, chunk_count)
        theta_chunks = (
            [theta] * chunk_count if len(theta) <= 1 else np.array_split(theta, chunk_count)
        )
        log_ratios = [
            self._compute_log_ratios(self._predict_factors(event_chunk), theta_chunk)
            for event_chunk, theta_chunk in zip(event_chunks, theta_chunks, strict=True)
        ]
        return np.concatenate(log_ratios, 1)

    def build_log_ratio_functions(self, events: Array) -> list[LogRatioFunction]:
        """Return the function of the ensemble's mean, followed by that of each member.

        A refit has no members: it is unbiased to first order for any learned factors.
        """
        factors = np.moveaxis(self._predict_factors(events), 0, 1).astype(float, order="C")

        def compute_mean_log_ratio(members: slice, event_terms: Array, point: Array) -> Array:
            member_factors = event_terms.swapaxes(0, 1)
            return self._compute_log_ratios(member_factors, point[None], members).mean(0)

        if self.refit:
            mean_factors = factors.mean(1, keepdims=True)
            return [LogRatioFunction(mean_factors, partial(compute_mean_log_ratio, ALL_MEMBERS))]
        selections = [ALL_MEMBERS, *(slice(member, member + 1) for member in range(FOLD_COUNT))]
        return [
            LogRatioFunction(factors[:, members], partial(compute_mean_log_ratio, members))
            for members in selections
        ]

    def _predict_factors(self, events: Array) -> Array:
        event_network, _ = split_factorized_parameters(self.parameters)
        factors = predict_network_outputs(event_network, self.scaler, events)
        return self.refit.project_factors(factors) if self.refit else factors

    def _compute_log_ratios(
        self, factors: Array, theta: Array, members: slice = ALL_MEMBERS
    ) -> Array:
        """Combine ``factors[member, event, k]`` of the selected `members` with `theta`."""
        scaled_theta = self.theta_scaler.transform(theta)
        log_normalizations = self.normalization.interpolate(scaled_theta)
        if self.refit:
            return np.vecdot(factors, self.refit.evaluate_basis(theta).T) - log_normalizations
        _, theta_network = split_factorized_parameters(self.parameters)
        basis = _predict_basis(theta_network, scaled_theta)[members]
        scores = np.vecdot(factors, basis.swapaxes(1, 2))
        return apply_calibration(self.calibration_table, scores) - log_normalizations[members]

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        return {
            "scaler": self.scaler.to_record(),
            "theta_scaler": self.theta_scaler.to_record(),
            "parameters": self.parameters,
            "table": self.calibration_table,
            "normalization": [self.normalization.nodes, self.normalization.log_values],
            "refit": self.refit.to_record() if self.refit else None,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        nodes, log_values = record["normalization"]
        return cls(
            scaler=FeatureScaler.from_record(record["scaler"]),
            theta_scaler=FeatureScaler.from_record(record["theta_scaler"]),
            parameters=record["parameters"],
            calibration_table=record["table"],
            normalization=Normalization(nodes, log_values),
            refit=PolynomialRefit.from_record(record["refit"]) if record["refit"] else None,
        )


def _refit(
    predict_factors: Callable[[Array], Array],
    predict_basis: Callable[[Array], Array],
    sample: Sample,
    theta: Array,
    theta_scaler: FeatureScaler,
    rng: np.random.Generator,
) -> tuple[Normalization, PolynomialRefit] | None:
    """Return a polynomial refit with its normalization, or None if it is not accurate."""
    rows = rng.permutation(len(theta))[:MAX_REFIT_EVENTS]
    sample, theta = sample.select(rows), theta[rows]
    if not (result := PolynomialRefit.fit(predict_factors, predict_basis, sample, theta)):
        return None
    refit, factors = result

    def predict_log_ratios(event_factors: Array, points: Array) -> Array:
        # A function of x cancels in the estimate. Subtracting the maximum prevents overflow.
        scores = event_factors @ refit.evaluate_basis(points)[:-1].astype(np.float32)
        return (scores - scores.max(1, keepdims=True))[None]

    projected = Sample(factors.astype(np.float32), sample.weights)
    nodes = choose_nodes(theta, rng)
    normalization = Normalization.estimate(
        nodes, predict_log_ratios, projected, theta, None, theta_scaler, rng
    )
    # Most of log Z is noise in the polynomials, whose curvature an interpolation would miss.
    refit, residuals = refit.subtract_fitted_polynomial(nodes, normalization.log_values[:, 0])
    return replace(normalization, log_values=residuals[:, None]), refit


def _predict_basis(theta_network: list[Array], scaled_theta: Array) -> Array:
    """Return ``g[member, k, point]`` for ``scaled_theta[point, parameter]``."""
    return evaluate_theta_basis(theta_network, np.tile(scaled_theta.T, (FOLD_COUNT, 1, 1)))


def _train_networks(
    sample: Sample, theta: Array, reference: Sample, steps: int | None, rng: np.random.Generator
) -> tuple[list[Array], tuple[Array, ...]]:
    """Train on scaled inputs, and return the parameters and the validation data."""
    from hepunfold.neural.classifier import (
        SCHEDULE_COUNT,
        compute_contrastive_loss,
        train_with_penalty_search,
    )

    config = TrainingConfig.from_event_count(len(sample.events) + len(reference.events), steps)
    max_length = config.steps * BATCH_SIZE
    sample_training, sample_validation = _split_into_folds(
        [sample.events, theta], sample.weights, max_length, rng
    )
    reference_training, reference_validation = _split_into_folds(
        [reference.events], reference.weights, max_length, rng
    )
    validation_data = _repeat_to_equal_length(sample_validation + reference_validation)

    feature_count, theta_count = sample.events.shape[1], theta.shape[1]
    initial_parameters = [
        *initialize_network(rng, FOLD_COUNT, feature_count, count_basis_functions(theta_count)),
        *initialize_network(rng, FOLD_COUNT, theta_count, LEARNED_BASIS_SIZE, INITIAL_BASIS_SCALE),
    ]

    def compute_validation_loss(parameters: list[Array]) -> float:
        scores, class_weights = _predict_validation_scores(parameters, validation_data)
        return compute_binary_cross_entropy(scores, class_weights).sum()

    parameters, _ = train_with_penalty_search(
        compute_contrastive_loss,
        [initial_parameters] * SCHEDULE_COUNT,
        _repeat_to_equal_length(sample_training + reference_training),
        compute_validation_loss,
        effective_event_count=min(compute_ess(sample.weights), compute_ess(reference.weights)),
        steps=config.steps,
        batch_size=BATCH_SIZE,
        max_extensions=config.max_extensions,
        learning_rate=LEARNING_RATE,
        seed=int(rng.integers(SEED_LIMIT)),
    )
    return parameters, validation_data


def _split_into_folds(
    arrays: list[Array], weights: Array, max_length: int, rng: np.random.Generator
) -> tuple[list[Array], list[Array]]:
    """Return the training and the validation rows of `arrays` and of the weights, of mean 1.

    Every returned array has the axes [row, fold, column].
    """
    folds = Folds.from_sample_sizes([len(weights)], rng)
    relative_weights = weights / weights.mean()
    abs_weights = np.abs(relative_weights)
    indices, weight_divisors = folds.shuffle_training_events(abs_weights, max_length, rng)
    training_weights = relative_weights[indices] / weight_divisors * abs_weights.mean()
    training = [*(array[indices] for array in arrays), training_weights[..., None]]
    validation = [array[folds.validation] for array in (*arrays, relative_weights[:, None])]
    return training, validation


def _repeat_to_equal_length(arrays: list[Array]) -> tuple[Array, ...]:
    """Convert to float32, and repeat the rows of shorter arrays cyclically."""
    length = max(map(len, arrays))
    return tuple(
        np.resize(array.astype(np.float32), (length, *array.shape[1:])) for array in arrays
    )


def _predict_validation_scores(
    parameters: list[Array], validation_data: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Return ``scores[event]`` and ``weights[event, class]`` of a binary classification.

    Class 1 is the sample events with their theta. Class 0 is the reference events, paired with
    the same values of theta.
    """
    x, theta, weights, reference, reference_weights = (
        array.transpose(1, 2, 0) for array in validation_data
    )
    event_network, theta_network = split_factorized_parameters(parameters)
    basis = evaluate_theta_basis(theta_network, theta)
    scores = [(evaluate_network(event_network, events) * basis).sum(1) for events in (reference, x)]
    zeros = np.zeros_like(weights)
    class_weights = [[weights * reference_weights, zeros], [zeros, weights]]
    return np.ravel(scores).astype(float), np.reshape(class_weights, (2, -1)).T.astype(float)
