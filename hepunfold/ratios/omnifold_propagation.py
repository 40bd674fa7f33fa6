"""The change of OmniFold's weights under a variation of its inputs, without training.

Networks that are trained again differ by noise, which would count as a shift in every systematic.
The varied simulation therefore starts from the nominal nu(truth). Its moments in the basis
psi(measured) then differ from the nominal ones by a residual r, which further iterations remove.
They are OmniFold's two steps, with linear regressions in place of the classifiers::

    omega = 1 + psi' G^-1 r,    factor(truth) = 1 + phi' c,    c = H^-1 M' G^-1 r

G, H and M are the weighted sums of psi psi', phi phi' and psi phi' over the matched events.
"""

from typing import NamedTuple

import numpy as np

from hepunfold.linalg import safe_divide, symmetrize_matrix
from hepunfold.ratios.events import Sample, SimulatedEvents
from hepunfold.ratios.omnifold_basis import FeatureBasis
from hepunfold.ratios.omnifold_linearization import compute_whitening, invert_moment_covariance
from hepunfold.ratios.omnifold_prior import fit_prior_covariance
from hepunfold.typing import Array

# Once the weights have changed by this fraction (RMS), the matrices are computed again.
MAX_LINEAR_CHANGE = 0.1
MIN_FACTOR, MAX_FACTOR = 0.05, 20.0  # a regression can be negative or huge in a sparse region
MAX_NEWTON_STEPS = 4  # two suffice for the difference between two generators
# Where negative weights cancel all but this fraction, their sum is too noisy to divide by.
MIN_NET_WEIGHT_FRACTION = 0.1


class _LinearModel(NamedTuple):
    """The residual r, M, the matrix ``H^-1 M' G^-1``, and the means of phi and of phi phi'."""

    residual: Array
    response: Array
    gain: Array
    truth_means: Array
    mean_truth_gram: Array

    def is_valid_for(self, coefficients: Array) -> bool:
        """Return True if the factors of `coefficients` hardly change the matrices."""
        return bool(coefficients @ self.mean_truth_gram @ coefficients < MAX_LINEAR_CHANGE**2)


class VariationPropagator:
    """The nominal unfolding, to which each variation is compared.

    Weights are in units of the mean weight of the data.

    Parameters
    ----------
    simulated, nu
        The nominal simulation, and nu for each of its events that has a truth.
    observed
        The data, with the background as negative weights.
    signal_total
        The sum of the unfolded weights of the matched events.
    iterations
        The number of iterations of the nominal unfolding.
    prior_cov
        The prior of its Newton steps, or None if the number of iterations is fixed.

    Attributes
    ----------
    nominal_weights
        The result of `propagate` for the nominal inputs.
    """

    def __init__(
        self,
        simulated: SimulatedEvents,
        nu: Array,
        observed: Sample,
        signal_total: float,
        iterations: int,
        prior_cov: Array | None,
    ) -> None:
        is_matched = simulated.is_matched
        self._measured_basis = FeatureBasis.from_events(simulated.measured[is_matched])
        self._truth_basis = FeatureBasis.from_events(simulated.truth[is_matched])
        self._prior_terms = self._truth_basis.build_prior_terms()
        self._iterations, self._prior_cov = iterations, prior_cov
        self._data_cov = self._measured_basis.compute_gram_matrix(
            observed.events, np.square(observed.weights, dtype=np.float32)
        )
        self.nominal_weights = _normalize_weights(
            simulated, simulated.weight[simulated.has_truth] * nu, signal_total
        )
        matched_weights = self.nominal_weights[is_matched[simulated.has_truth]]
        moments = self._compute_moments(Sample(simulated.measured[is_matched], matched_weights))
        self._refolded_moments = np.append(moments[:-1], signal_total)
        self._signal_moments = self._compute_signal_moments(simulated, observed)

    def propagate(self, simulated: SimulatedEvents, nu: Array, observed: Sample) -> Array:
        """Return the unfolded weight of each event with a truth, for these varied inputs."""
        signal_shift = self._compute_signal_moments(simulated, observed) - self._signal_moments
        target = self._refolded_moments + signal_shift
        weights = simulated.weight[simulated.has_truth] * nu
        weights = _normalize_weights(simulated, weights, target[-1])
        model = self._linearize(simulated, weights, target)
        initial_residual = model.residual

        coefficients = np.zeros(self._truth_basis.size)
        for _ in range(self._iterations):
            coefficients += model.gain @ (model.residual - model.response @ coefficients)
            if not model.is_valid_for(coefficients):
                weights = self._reweight(simulated, weights, coefficients, target[-1])
                model = self._linearize(simulated, weights, target)
                coefficients = np.zeros_like(coefficients)
        if self._prior_cov is None:
            return self._reweight(simulated, weights, coefficients, target[-1])

        inverse_cov = self._invert_noise(simulated, weights)
        response = model.response @ self._build_centering(model)
        weighted_response = response.T @ inverse_cov
        # As in an unfolding with the varied inputs, the prior widens for a significant difference.
        prior_cov = self._prior_cov + fit_prior_covariance(
            self._prior_terms,
            symmetrize_matrix(weighted_response @ response),
            weighted_response @ initial_residual,
        )
        total_step = np.zeros_like(coefficients)
        for step_count in range(1, MAX_NEWTON_STEPS + 1):
            centering = self._build_centering(model)
            response = model.response @ centering
            gain = prior_cov @ response.T @ inverse_cov
            residual = model.residual - model.response @ coefficients
            step = np.linalg.solve(
                np.eye(len(gain)) + gain @ response, gain @ residual - total_step
            )
            total_step += step
            coefficients += centering @ step
            weights = self._reweight(simulated, weights, coefficients, target[-1])
            if model.is_valid_for(coefficients) or step_count == MAX_NEWTON_STEPS:
                break
            model = self._linearize(simulated, weights, target)
            coefficients = np.zeros_like(coefficients)
        return weights

    def _compute_moments(self, sample: Sample) -> Array:
        """Return the weighted sums of psi, followed by the sum of the weights."""
        moments = self._measured_basis.compute_moments(sample.events, sample.weights[:, None])
        return np.append(moments, sample.weights.sum())

    def _compute_signal_moments(self, simulated: SimulatedEvents, observed: Sample) -> Array:
        """Return the moments of `observed` without the simulated fraction of fakes."""
        if not simulated.is_fake.any():
            return self._compute_moments(observed)
        basis, has_measured = self._measured_basis, simulated.has_measured
        events, weights = simulated.measured[has_measured], simulated.weight[has_measured]
        is_fake = simulated.is_fake[has_measured]
        mean_fraction = np.average(is_fake, weights=weights)
        weights /= np.abs(weights).mean()  # input weights can underflow in float32
        gram, excess = _GramAccumulator(basis.size), np.zeros(basis.size)
        for rows, psi in basis.evaluate_in_chunks(events):
            gram.add_events(psi, weights[rows])
            excess += (weights[rows] * (is_fake[rows] - mean_fraction)) @ psi
        coefficients = gram.compute_inverse() @ excess
        moments = np.zeros(basis.size + 1)
        for rows, psi in basis.evaluate_in_chunks(observed.events):
            signal_weights = observed.weights[rows] * (1 - mean_fraction - psi @ coefficients)
            moments += np.append(signal_weights @ psi, signal_weights.sum())
        return moments

    def _linearize(self, simulated: SimulatedEvents, weights: Array, target: Array) -> _LinearModel:
        is_matched = simulated.is_matched
        weights = weights[is_matched[simulated.has_truth]]
        measured, truth = simulated.measured[is_matched], simulated.truth[is_matched]
        response = np.zeros((self._measured_basis.size, self._truth_basis.size))
        measured_gram, truth_gram = map(_GramAccumulator, response.shape)
        residual, truth_sums = target[:-1].copy(), np.zeros(self._truth_basis.size)
        for rows, psi in self._measured_basis.evaluate_in_chunks(measured):
            phi = self._truth_basis.evaluate(truth[rows])
            response += (weights[rows, None].astype(np.float32) * psi).T @ phi
            residual -= weights[rows] @ psi
            truth_sums += weights[rows] @ phi
            measured_gram.add_events(psi, weights[rows])
            truth_gram.add_events(phi, weights[rows])
        gain = truth_gram.compute_inverse() @ response.T @ measured_gram.compute_inverse()
        total = target[-1]
        return _LinearModel(residual, response, gain, truth_sums / total, truth_gram.matrix / total)

    def _invert_noise(self, simulated: SimulatedEvents, weights: Array) -> Array:
        """Return the inverse covariance of the moments of the data and of the simulation."""
        is_matched = simulated.is_matched
        variances = np.square(weights[is_matched[simulated.has_truth]], dtype=np.float32)
        cov = self._measured_basis.compute_gram_matrix(simulated.measured[is_matched], variances)
        return invert_moment_covariance(self._data_cov + cov)

    def _build_centering(self, model: _LinearModel) -> Array:
        """Return the matrix that subtracts the mean of c' phi, so that the total is preserved."""
        centering = np.eye(self._truth_basis.size)
        centering[self._prior_terms[0].columns] -= model.truth_means  # these splines sum to 1
        return centering

    def _reweight(
        self, simulated: SimulatedEvents, weights: Array, coefficients: Array, total: float
    ) -> Array:
        truth = simulated.truth[simulated.has_truth]
        factors = 1 + self._truth_basis.evaluate_series(truth, coefficients)
        return _normalize_weights(simulated, weights * factors.clip(MIN_FACTOR, MAX_FACTOR), total)


def _normalize_weights(simulated: SimulatedEvents, weights: Array, total: float) -> Array:
    """Scale the `weights` of the events with a truth, so that the matched ones sum to `total`."""
    return weights * (total / weights[simulated.is_matched[simulated.has_truth]].sum())


class _GramAccumulator:
    """The weighted sums of the products of `size` functions, over chunks of events."""

    def __init__(self, size: int) -> None:
        self._absolute_sums, self._negative_sums = np.zeros((2, size, size))
        self._entry_counts = np.zeros(size)

    def add_events(self, values: Array, weights: Array) -> None:
        """Add ``values[event, function]``."""
        self._entry_counts += np.einsum("ef,ef->f", values, values)
        scaled_values = values * np.sqrt(np.abs(weights), dtype=np.float32)[:, None]
        negative_values = scaled_values[weights < 0]
        self._absolute_sums += scaled_values.T @ scaled_values
        self._negative_sums += negative_values.T @ negative_values

    @property
    def matrix(self) -> Array:
        """The Gram matrix."""
        return self._absolute_sums - 2 * self._negative_sums

    def compute_inverse(self) -> Array:
        """Invert with a ridge of one event's weight on each function, which damps sparse tails."""
        ridge = safe_divide(np.diag(self._absolute_sums), self._entry_counts)
        whitening = compute_whitening(self._absolute_sums + np.diag(ridge))
        negative_fractions, modes = np.linalg.eigh(whitening @ self._negative_sums @ whitening.T)
        net_fractions = np.maximum(1 - 2 * negative_fractions, MIN_NET_WEIGHT_FRACTION)
        modes = whitening.T @ modes
        return (modes / net_fractions) @ modes.T
