"""Problems with an exactly known likelihood ratio, for the tests and the benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import logsumexp

# The five-dimensional generator of arXiv:1506.02169: x = MIXING_MATRIX z.
MIXING_MATRIX = np.array(
    [
        [1.31, 0.10, 0.48, -0.32, -0.26],
        [0.10, 1.16, -0.56, 0.25, -0.40],
        [0.48, -0.56, 2.26, -0.52, -0.39],
        [-0.32, 0.25, -0.52, 1.40, -0.64],
        [-0.26, -0.40, -0.39, -0.64, 1.00],
    ]
)


def compute_rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def compute_latent_variables(x):
    """Return z[variable, event] of the five-dimensional generator."""
    return np.linalg.solve(MIXING_MATRIX, x.T)


def _draw_bimodal(rng, size, left_fraction):
    is_left = rng.random(size) < left_fraction
    return np.where(is_left, rng.normal(-2, 1, size), rng.normal(2, 0.5, size))


def simulate_events(rng, size, alpha=0.0, beta=0.0):
    """Draw from the five-dimensional generator, in which alpha and beta are two latent means."""
    z = [rng.normal(alpha, 1, size), rng.normal(beta, 3, size), _draw_bimodal(rng, size, 0.5)]
    return (MIXING_MATRIX @ [*z, rng.exponential(1 / 3, size), rng.exponential(2, size)]).T


def compute_exact_log_ratio(x, alpha, beta):
    """Return log p(x | alpha, beta) - log p(x | 0, 0) of `simulate_events`."""
    z = compute_latent_variables(x)
    return alpha * z[0] - alpha**2 / 2 + (beta * z[1] - beta**2 / 2) / 9


@dataclass
class ReweightingProblem:
    """Two samplers, called with (rng, size), and the exact log ratio of target to original."""

    draw_original: Callable
    draw_target: Callable
    compute_log_weights: Callable

    @classmethod
    def from_marginals(cls, *distribution_pairs):
        """Build independent features from (original, target) pairs of SciPy distributions."""
        originals, targets = zip(*distribution_pairs, strict=True)

        def build_sampler(distributions):
            return lambda rng, size: np.column_stack(
                [distribution.rvs(size, random_state=rng) for distribution in distributions]
            )

        def compute_log_density(distributions, x):
            return sum(
                marginal.logpmf(column)
                if hasattr(marginal.dist, "pmf")
                else marginal.logpdf(column)
                for marginal, column in zip(distributions, x.T, strict=True)
            )

        def compute_log_weights(x):
            return compute_log_density(targets, x) - compute_log_density(originals, x)

        return cls(build_sampler(originals), build_sampler(targets), compute_log_weights)

    def measure_rms_error(self, predict_weights, rng, size=100_000):
        """Return the RMS error of the log weights on new target events, at equal normalization."""
        original, target = self.draw_original(rng, size), self.draw_target(rng, size)
        exact_mean = np.exp(self.compute_log_weights(original)).mean()
        normalization = predict_weights(original).mean() / exact_mean
        log_weights = np.log(predict_weights(target) / normalization)
        return compute_rms(log_weights - self.compute_log_weights(target))


_CORRELATED_NORMAL = stats.multivariate_normal([0.3, 0], [[0.64, 0.8], [0.8, 6.25]])


def _draw_reshaped_events(rng, size):
    z = [*_CORRELATED_NORMAL.rvs(size, random_state=rng).T, _draw_bimodal(rng, size, 0.35)]
    return (MIXING_MATRIX @ [*z, rng.exponential(1 / 4, size), rng.exponential(1 / 0.6, size)]).T


def _compute_reshaped_log_weights(x):
    z = compute_latent_variables(x)
    original_normal = stats.norm.logpdf(z[0]) + stats.norm.logpdf(z[1], 0, 3)
    normal_term = _CORRELATED_NORMAL.logpdf(z[:2].T) - original_normal
    left_mode, right_mode = stats.norm.pdf(z[2], -2, 1), stats.norm.pdf(z[2], 2, 0.5)
    bimodal_term = np.log((0.7 * left_mode + 1.3 * right_mode) / (left_mode + right_mode))
    exponential_term = np.log(4 / 3 * 1.2) - z[3] - 0.1 * z[4]
    return normal_term + bimodal_term + exponential_term


REWEIGHTING_PROBLEMS = {
    "shifted": ReweightingProblem(
        lambda rng, size: simulate_events(rng, size, 0.5, -0.5),
        simulate_events,
        lambda x: -compute_exact_log_ratio(x, 0.5, -0.5),
    ),
    "reshaped": ReweightingProblem(
        simulate_events, _draw_reshaped_events, _compute_reshaped_log_weights
    ),
    "heavy tails": ReweightingProblem.from_marginals(
        (stats.cauchy(), stats.cauchy(0.5, 1.2)),
        (stats.pareto(1.5, scale=100), stats.pareto(2, scale=100)),
        (stats.lognorm(2), stats.lognorm(2, scale=1.8)),
    ),
    "integers": ReweightingProblem.from_marginals(
        (stats.poisson(3), stats.poisson(3.6)),
        (stats.bernoulli(0.1), stats.bernoulli(0.2)),
        (stats.randint(0, 5), stats.rv_discrete(values=(range(5), [0.3, 0.1, 0.3, 0.1, 0.2]))()),
        (stats.norm(), stats.norm(0.2, 0.9)),
    ),
    "30 features": ReweightingProblem.from_marginals(
        *[(stats.norm(), stats.norm(0.1 * (-1) ** i, 0.85 if i < 4 else 1)) for i in range(30)]
    ),
}


@dataclass
class MixtureProblem:
    """A mixture in which each component is an equal mixture of SciPy distributions.

    `expected_errors` are those of all fractions but the last, for 5,000 observed events.
    """

    components: list
    fractions: np.ndarray
    reference_fractions: np.ndarray
    expected_errors: np.ndarray | None = None

    def draw_component(self, rng, index, size):
        distributions = self.components[index]
        counts = rng.multinomial(size, np.full(len(distributions), 1 / len(distributions)))
        samples = [
            distribution.rvs(count, random_state=rng)
            for distribution, count in zip(distributions, counts, strict=True)
        ]
        return rng.permutation(np.concatenate(samples))

    def draw_training_samples(self, rng, size):
        return [self.draw_component(rng, index, size) for index in range(len(self.components))]

    def draw_observed(self, rng, size):
        counts = rng.multinomial(size, self.fractions)
        samples = [self.draw_component(rng, index, count) for index, count in enumerate(counts)]
        return np.concatenate(samples)

    def compute_densities(self, x):
        """Return densities[event, component]."""
        log_densities = [
            logsumexp([distribution.logpdf(x) for distribution in component], 0, 1 / len(component))
            for component in self.components
        ]
        return np.exp(log_densities).T

    def compute_exact_log_ratio(self, x):
        densities = self.compute_densities(x)
        return np.log(densities @ self.fractions / (densities @ self.reference_fractions))

    def fit_exact_likelihood(self, x):
        """Return all fractions but the last, and their errors, by Newton's method."""
        densities, free_fractions = self.compute_densities(x), self.fractions[:-1]
        for _ in range(6):
            fractions = np.append(free_fractions, 1 - free_fractions.sum())
            scores = (densities[:, :-1] - densities[:, -1:]) / (densities @ fractions)[:, None]
            cov = np.linalg.inv(scores.T @ scores)
            free_fractions = free_fractions + cov @ scores.sum(0)
        return free_fractions, np.sqrt(np.diag(cov))


def _build_autoregressive_cov(size, sigma, rho):
    return sigma**2 * rho ** np.abs(np.subtract.outer(range(size), range(size)))


def _build_normal_pair(axis, mean, sigma, rho):
    """Return two 10-dimensional normal distributions, displaced by +-1 along `axis`."""
    displacement, cov = np.eye(10)[axis], _build_autoregressive_cov(10, sigma, rho)
    return [stats.multivariate_normal(mean + sign * displacement, cov) for sign in (1, -1)]


MIXTURE_PROBLEMS = {
    "1 feature": MixtureProblem(
        components=[[stats.norm(1, 0.5)], [stats.norm(-2, 0.75), stats.norm(0, 2)]],
        fractions=np.array([0.05, 0.95]),
        reference_fractions=np.array([0, 1.0]),
        expected_errors=np.array([0.00676]),
    ),
    "10 features": MixtureProblem(
        components=[
            _build_normal_pair(0, 0.5, 0.8, 0.5),
            _build_normal_pair(1, 0, 1, 0.2),
            _build_normal_pair(2, 0.3 * (-1) ** np.arange(10), 1.2, -0.3),
        ],
        fractions=np.array([0.05, 0.285, 0.665]),
        reference_fractions=np.array([0, 0.3, 0.7]),
        expected_errors=np.array([0.00435, 0.0105]),
    ),
}


class GaussianUnfoldingProblem:
    """A normal truth with normal detector noise, for which every OmniFold iterate is known."""

    RESOLUTION = 0.5

    def __init__(self, feature_count):
        self.feature_count = feature_count
        self.true_mean = np.full(feature_count, 0.2)
        self.true_cov = _build_autoregressive_cov(feature_count, 0.8, 0.3)

    def draw_simulation(self, rng, size):
        """Return (measured, truth) with a standard normal truth."""
        truth = rng.normal(size=(size, self.feature_count))
        return rng.normal(truth, self.RESOLUTION), truth

    def draw_data(self, rng, size):
        truth = rng.multivariate_normal(self.true_mean, self.true_cov, size)
        return rng.normal(truth, self.RESOLUTION)

    def compute_exact_iterate(self, iterations=3):
        mean, cov = np.zeros(self.feature_count), np.eye(self.feature_count)
        noise_cov = self.RESOLUTION**2 * np.eye(self.feature_count)
        for _ in range(iterations):
            gain_matrix = cov @ np.linalg.inv(cov + noise_cov)
            mean = mean + gain_matrix @ (self.true_mean - mean)
            cov = (
                cov - gain_matrix @ cov + gain_matrix @ (self.true_cov + noise_cov) @ gain_matrix.T
            )
        return stats.multivariate_normal(mean, cov)

    def measure_rms_error(self, truth, weights):
        """Return the RMS error of the log weights, over events distributed as the third iterate."""
        log_prior = stats.norm.logpdf(truth).sum(1)
        exact_weights = np.exp(self.compute_exact_iterate().logpdf(truth) - log_prior)
        residuals = np.log(weights / weights.mean() * exact_weights.mean() / exact_weights)
        return float(np.sqrt(np.average(residuals**2, weights=exact_weights)))


def compute_statistical_errors(result):
    """Return the errors of a `Result` without the source "regularization"."""
    sources = result.uncertainties.keys() - {"regularization"}
    return np.sqrt(sum(np.diag(result.uncertainties[source]) for source in sources))
