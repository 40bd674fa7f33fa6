"""The Gaussian process prior of the log ratio of the true to the simulated spectrum.

The data enter through the log likelihood ``score' c - c' information c / 2`` of the coefficients c
of the log ratio (Rasmussen and Williams, Gaussian Processes for Machine Learning, chapter 5).
"""

import numpy as np

from hepunfold.linalg import compute_matrix_power
from hepunfold.ratios.omnifold_basis import PriorTerm
from hepunfold.typing import Array

# The hyperprior of a term's amplitude is 0 with the odds `ABSENCE_ODDS`, and otherwise log-uniform
# up to a soft cutoff. Without these two, structure that is finer than the resolution, which no data
# exclude, would dominate the uncertainty even for a correct simulation.
AMPLITUDES = np.append(0, np.geomspace(3e-4, 3, 41))
AMPLITUDE_CUTOFF = 0.3
ABSENCE_ODDS = 0.5
_HYPERPRIOR = 1 / (1 + (AMPLITUDES[1:] / AMPLITUDE_CUTOFF) ** 4)
LOG_HYPERPRIOR = np.log(np.append(ABSENCE_ODDS * _HYPERPRIOR.sum(), _HYPERPRIOR))
SWEEP_COUNT = 3


def fit_prior_covariance(terms: list[PriorTerm], information: Array, score: Array) -> Array:
    """Return the prior covariance of the coefficients, averaged over its hyperparameters.

    The terms are updated in turn. Each is the mean of its kernels and amplitudes, weighted by
    their marginal likelihood at the current covariance of the other terms.
    """
    term_covs = [np.zeros_like(term.kernels[0]) for term in terms]
    for _ in range(SWEEP_COUNT):
        for index, (columns, kernels) in enumerate(terms):
            information, score = _marginalize_term(information, score, columns, -term_covs[index])
            term_covs[index] = _average_kernels(
                kernels, information[columns, columns], score[columns]
            )
            information, score = _marginalize_term(information, score, columns, term_covs[index])
    prior_cov = np.zeros_like(information)
    for term, term_cov in zip(terms, term_covs, strict=True):
        prior_cov[term.columns, term.columns] += term_cov
    return prior_cov


def _marginalize_term(
    information: Array, score: Array, columns: slice, cov: Array
) -> tuple[Array, Array]:
    """Return the information and the score after a term with covariance `cov` joins the noise.

    This is the Woodbury identity, so ``-cov`` removes the term again.
    """
    gain = information[:, columns] @ np.linalg.solve(
        np.eye(len(cov)) + cov @ information[columns, columns], cov
    )
    return information - gain @ information[columns], score - gain @ score[columns]


def _average_kernels(kernels: list[Array], information: Array, score: Array) -> Array:
    """Return the posterior mean of ``amplitude^2 kernel``."""
    from scipy.special import softmax

    log_likelihoods = []
    for kernel in kernels:
        factor = compute_matrix_power(kernel, 0.5)
        eigenvalues, eigenvectors = np.linalg.eigh(factor @ information @ factor)
        signal_to_noise = np.outer(AMPLITUDES**2, eigenvalues.clip(0))
        squared_scores = (score @ factor @ eigenvectors) ** 2
        chi2_reductions = AMPLITUDES**2 * ((1 / (1 + signal_to_noise)) @ squared_scores)
        log_likelihoods.append((chi2_reductions - np.log1p(signal_to_noise).sum(1)) / 2)
    probabilities = softmax(np.array(log_likelihoods) + LOG_HYPERPRIOR)
    return np.tensordot(probabilities @ AMPLITUDES**2, kernels, 1)
