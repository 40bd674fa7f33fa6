"""A likelihood ratio that depends on continuous parameters."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from hepunfold.errors import InputError
from hepunfold.progress import report_progress
from hepunfold.ratios.base import Learner
from hepunfold.ratios.classifier import CalibratedClassifier
from hepunfold.ratios.ensemble import SEED_LIMIT
from hepunfold.ratios.events import EventsLike, FeatureSchema, Sample, read_weights
from hepunfold.ratios.factorized import FactorizedNetworks
from hepunfold.ratios.fit import Fit
from hepunfold.ratios.folds import FOLD_COUNT, Folds
from hepunfold.ratios.likelihood import (
    LogRatioFunction,
    ParametricRatioModel,
    draw_reference_samples,
)
from hepunfold.ratios.parameter_spaces import BoundedSpace, ByParameter, ParameterValues
from hepunfold.ratios.training_error import RegressionStatistics
from hepunfold.statistics import compute_ess
from hepunfold.typing import Array, FloatArray, Record

MAX_PARAMETER_COUNT = 20
MIN_DISTINCT_VALUES = 3  # a log likelihood is at least quadratic in each parameter
STARTING_POINT_COUNT = 64  # training values of theta, from the best of which a fit starts
SMOOTH_CALIBRATIONS = "auto", "smooth", None

# The polynomial surrogate has the highest degree that needs at most MAX_MONOMIAL_COUNT terms,
# since each term costs POINTS_PER_MONOMIAL predictions for all events.
MIN_POLYNOMIAL_DEGREE, MAX_POLYNOMIAL_DEGREE = 2, 6
MAX_MONOMIAL_COUNT = 20
POINTS_PER_MONOMIAL = 8
SURROGATE_CHUNK_SIZE = 50_000  # pairs of an event and a point in one prediction; limits the memory


class ParameterizedRatio(Learner):
    """The ratio ``r(x | theta) = p(x | theta) / p_reference(x)``, for all theta from one training.

    A classifier separates simulated pairs (x, theta) from reference events that are paired with
    the same values of theta (arXiv:1506.02169). See `Learner` for the parameters.
    """

    _FITTED_ATTRIBUTES = (
        "features",
        "names",
        "_model",
        "_theta_schema",
        "_space",
        "_starting_points",
        "_reference_sample",
        "_training_sizes",
    )

    _model: FactorizedNetworks | CalibratedClassifier
    # Clones of a scikit-learn classifier on disjoint subsets of the events. The members of `_model`
    # share most events, so only these show the statistical error of an arbitrary classifier.
    _subset_model: CalibratedClassifier

    @report_progress("Training")
    def fit(
        self,
        x: EventsLike,
        theta: EventsLike,
        reference: EventsLike,
        weight: ArrayLike | None = None,
        reference_weight: ArrayLike | None = None,
    ) -> Self:
        """Train on events `x`, of which ``x[i]`` was simulated at ``theta[i]``.

        Parameters
        ----------
        theta
            Of shape (events, parameters) or (events,). Column names become parameter names.
        reference
            Events from one fixed distribution whose support includes that at every theta, such
            as `x` itself.
        weight, reference_weight
            Event weights, which may be negative.
        """
        features = FeatureSchema.from_events(x, "x")
        theta_schema = FeatureSchema.from_events(theta, "theta")
        events, points = features.read_events(x, "x"), theta_schema.read_events(theta, "theta")
        if len(points) != len(events):
            raise InputError(f"x has {len(events)} events, but theta has {len(points)} rows.")
        weights = read_weights(weight, len(events), "x")
        sample, points = features.read_sample(events, weights, "x"), points[weights != 0]
        reference_sample = features.read_sample(reference, reference_weight, "reference")
        names = tuple(theta_schema.names or (f"theta {i}" for i in range(theta_schema.count)))
        _validate_training_points(points, names)

        rng = np.random.default_rng(self.seed)
        if self.classifier is None:
            self._model = FactorizedNetworks.fit(sample, points, reference_sample, self)
        else:
            joint_samples = _append_theta_to_features(sample, points, reference_sample, rng)
            self._model, _ = CalibratedClassifier.fit_samples(joint_samples, self)
            self._subset_model, _ = CalibratedClassifier.fit_samples(
                _build_joint_subsets(sample, points, reference_sample, rng),
                self,
                split_folds=Folds.from_disjoint_subsets,
            )
        self.features = features
        self.names = names
        self._theta_schema = theta_schema
        self._space = BoundedSpace(names, points.min(0), points.max(0))
        self._starting_points = rng.choice(points, STARTING_POINT_COUNT)
        [self._reference_sample] = draw_reference_samples([reference_sample], self.seed)
        training_size = min(compute_ess(sample.weights), compute_ess(reference_sample.weights))
        self._training_sizes = np.array([training_size])
        return self

    def log_ratio(self, x: EventsLike, theta: ParameterValues | EventsLike) -> FloatArray:
        """Return log r for each event of `x`. `theta` is one point, or one for each event."""
        return self._predict_member_log_ratios(*self._read_inputs(x, theta)).mean(0)

    def log_ratio_error(self, x: EventsLike, theta: ParameterValues | EventsLike) -> FloatArray:
        """Return the standard deviation of `log_ratio` among the members of the ensemble."""
        return self._predict_member_log_ratios(*self._read_inputs(x, theta)).std(0, ddof=1)

    def mle(
        self,
        observed: EventsLike,
        weight: ArrayLike | None = None,
        *,
        fixed: ByParameter[float] | None = None,
        constraints: ByParameter[tuple[float, float]] | None = None,
    ) -> Fit:
        """Fit theta within its training range. See `Fit` for the parameters.

        With a scikit-learn classifier, or a histogram or isotonic calibration, the likelihood is
        not smooth. Minuit then minimizes a polynomial that approximates it over the whole range.
        """
        build_functions = self._fit_polynomial_surrogates
        if isinstance(self._model, FactorizedNetworks) and self.calibration in SMOOTH_CALIBRATIONS:
            build_functions = self._model.build_log_ratio_functions
        model = ParametricRatioModel(
            features=self.features,
            space=self._space,
            build_log_ratio_functions=build_functions,
            starting_points=self._starting_points,
            reference_sample=self._reference_sample,
            training_statistics=RegressionStatistics(self._compute_leverages),
            # The networks train on nearly the same events. Their mean varies between training
            # samples about as much as they do among each other.
            member_variance_factor=1 if self.classifier is None else 1 / FOLD_COUNT,
        )
        return Fit(model, observed, weight, fixed, constraints)

    def _compute_leverages(self, point: Array, basis: Array) -> Array:
        """Return the leverages of a polynomial refit, or else their lower limit."""
        if isinstance(self._model, FactorizedNetworks) and self._model.refit:
            return self._model.refit.compute_leverages(point, basis)
        return np.full(len(basis), 1 / self._training_sizes[0])

    def _read_inputs(self, x: EventsLike, theta: Any) -> tuple[Array, Array]:
        """Return the events and ``points[row, parameter]``, with one row or one for each event."""
        events = self.features.read_events(x, "x")
        shape = np.shape(next(iter(theta.values()), 0) if isinstance(theta, Mapping) else theta)
        is_single_point = not shape or (
            shape == (len(self.names),) and np.isscalar(next(iter(theta)))
        )
        if is_single_point:
            return events, self._space.read_point(theta)[None]
        points = self._theta_schema.read_events(theta, "theta")
        if len(points) not in (1, len(events)):
            raise InputError(
                f"theta has {len(points)} rows. It must have 1, or {len(events)} as x does."
            )
        for index, values in enumerate(points.T):
            self._space.validate_range(index, values)
        return events, points

    def _predict_member_log_ratios(self, events: Array, points: Array) -> Array:
        """Return ``log r[member, event]``."""
        if isinstance(self._model, FactorizedNetworks):
            return self._model.predict_log_ratios(events, points)
        event_points = np.broadcast_to(points, (len(events), points.shape[1]))
        return self._model.predict_log_ratios(np.hstack([events, event_points]))

    def _predict_mean_and_members(self, events: Array, points: Array) -> Array:
        """Return ``log r[row, event, point]``: the mean, then those of its training error."""
        pairs = np.repeat(events, len(points), 0), np.tile(points, (len(events), 1))
        log_ratios = self._predict_member_log_ratios(*pairs)
        mean = log_ratios.mean(0)
        if self.classifier is not None:
            log_ratios = self._subset_model.predict_log_ratios(np.hstack(pairs))
        return np.vstack([mean, log_ratios]).reshape(-1, len(events), len(points))

    def _fit_polynomial_surrogates(self, events: Array) -> list[LogRatioFunction]:
        """Approximate each event's log ratio by a least-squares polynomial in theta.

        Returns the function of the ensemble's mean, followed by that of each member.
        """
        low, high = self._space.low, self._space.high
        factor_indices = _list_monomial_factors(len(self.names))

        def evaluate_monomials(point: Array) -> Array:
            centered_point = (2 * point - low - high) / (high - low)
            return np.append(centered_point, 1)[factor_indices].prod(1)

        def evaluate_polynomials(coefficients: Array, point: Array) -> Array:
            return coefficients @ evaluate_monomials(point)

        point_count = POINTS_PER_MONOMIAL * len(factor_indices)
        points = np.random.default_rng(self.seed).uniform(low, high, (point_count, len(low)))
        pseudo_inverse = np.linalg.pinv([evaluate_monomials(point) for point in points])
        chunks = np.array_split(events, math.ceil(len(events) * point_count / SURROGATE_CHUNK_SIZE))
        coefficients = [
            self._predict_mean_and_members(chunk, points) @ pseudo_inverse.T for chunk in chunks
        ]
        return [LogRatioFunction(rows, evaluate_polynomials) for rows in np.hstack(coefficients)]

    def to_record(self) -> Record:
        """Return the record for `hepunfold.save`."""
        return {
            "options": self._options_to_record(),
            "features": self.features.to_record(),
            "theta": self._theta_schema.to_record(),
            "space": {"names": self._space.names, "low": self._space.low, "high": self._space.high},
            "model": self._model.to_record(),
            "starts": self._starting_points,
            "pool": list(self._reference_sample),
            "sizes": self._training_sizes,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        ratio = cls(**cls._options_from_record(record["options"]))
        ratio.features = FeatureSchema.from_record(record["features"])
        ratio.names = tuple(record["space"]["names"])
        ratio._model = FactorizedNetworks.from_record(record["model"])
        ratio._theta_schema = FeatureSchema.from_record(record["theta"])
        ratio._space = BoundedSpace(ratio.names, record["space"]["low"], record["space"]["high"])
        ratio._starting_points = record["starts"]
        ratio._reference_sample = Sample(*record["pool"])
        ratio._training_sizes = record["sizes"]
        return ratio


def _validate_training_points(points: Array, names: tuple[str, ...]) -> None:
    if len(names) > MAX_PARAMETER_COUNT:
        raise InputError(f"theta has {len(names)} parameters; the limit is {MAX_PARAMETER_COUNT}.")
    for name, values in zip(names, points.T, strict=True):
        if (distinct_count := len(np.unique(values))) < MIN_DISTINCT_VALUES:
            raise InputError(
                f"{name} has {distinct_count} distinct values; interpolation needs at least "
                f"{MIN_DISTINCT_VALUES}. Simulate more values, remove the parameter, or use Ratio."
            )


def _append_theta_to_features(
    sample: Sample, points: Array, reference: Sample, rng: np.random.Generator
) -> list[Sample]:
    """Return the denominator and the numerator of a ratio in the joint space (x, theta).

    Each reference event gets the theta, and the weight, of a random event of `sample`.
    """
    rows = np.resize(rng.permutation(len(points)), len(reference.events))
    return [
        Sample(
            np.hstack([reference.events, points[rows]]), reference.weights * sample.weights[rows]
        ),
        Sample(np.hstack([sample.events, points]), sample.weights),
    ]


def _build_joint_subsets(
    sample: Sample, points: Array, reference: Sample, rng: np.random.Generator
) -> list[Sample]:
    """Return `_append_theta_to_features` of `FOLD_COUNT` disjoint subsets, concatenated.

    As in the whole training, the two classes of a subset have the same values of theta, and the
    same events if `reference` is `sample`. Either cancels some of the statistical error.
    """
    seed = rng.integers(SEED_LIMIT)
    sample_subsets, reference_subsets = (
        np.random.default_rng(seed).permutation(size)[size % FOLD_COUNT :].reshape(FOLD_COUNT, -1)
        for size in (len(points), len(reference.events))
    )
    subsets = [
        _append_theta_to_features(
            sample.select(rows), points[rows], reference.select(reference_rows), rng
        )
        for rows, reference_rows in zip(sample_subsets, reference_subsets, strict=True)
    ]
    return [Sample.concatenate(samples) for samples in zip(*subsets, strict=True)]


def _list_monomial_factors(parameter_count: int) -> Array:
    """Return ``indices[monomial, factor]`` of parameters; `parameter_count` is the factor 1."""
    allowed_degrees = [
        degree
        for degree in range(MIN_POLYNOMIAL_DEGREE, MAX_POLYNOMIAL_DEGREE + 1)
        if math.comb(parameter_count + degree, degree) <= MAX_MONOMIAL_COUNT
    ]
    degree = max(allowed_degrees, default=MIN_POLYNOMIAL_DEGREE)
    return np.array([*itertools.combinations_with_replacement(range(parameter_count + 1), degree)])
