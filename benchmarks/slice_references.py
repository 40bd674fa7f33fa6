"""Write the tests' reference posteriors of the large cases, from parallel slice-sampling chains.

Run as `python -m benchmarks.slice_references [case_prior ...]`, which by default renews all. Only
the scales of the prior come from hepunfold.

A sweep slice-samples the second-order expansion of the Poisson likelihood within the bounds, along
one direction for each bin in a random order. A Metropolis step with the exact likelihood then
accepts or rejects the sweep, so the chains are exact (the surrogate transition method).
"""

import sys

import numpy as np

from tests.cases.posterior import DATA_DIRECTORY, LARGE_CASES, load_case

CHAIN_COUNT = 256
BURN_IN_SWEEP_COUNT, SWEEPS_PER_BATCH = 40, 20  # the autocorrelation times are 3 to 7 sweeps
MIN_ESS = 10_000  # in every bin; gives means to 0.01 sigma
MIN_RELATIVE_COMPONENT = 1e-3  # smaller components of a direction are dropped, which saves time
KEYS = [*(f"{name}_gamma" for name in LARGE_CASES), "narrow100_flat"]


def generate_states(case, prior_scales, rng):
    """Yield the truth after each sweep, [bin, chain], under an exponential prior."""
    matrix, measured, center = case.matrix, case.measured, case.compute_wide_prior_means()
    background = np.zeros(len(matrix)) if case.background is None else case.background
    matrix = matrix * (matrix > 1e-100)  # denormal numbers are slow
    for _ in range(100):  # expectation maximization, towards the maximum of the likelihood
        center = center * (measured / (matrix @ center + background) @ matrix) / matrix.sum(0)
    expected = matrix @ center + background
    information = measured / expected**2
    hessian = matrix.T * information @ matrix
    linear = (measured / expected - 1) @ matrix + hessian @ center - 1 / prior_scales

    def compute_log_correction(truth):
        change = matrix @ (truth - center[:, None]) / expected[:, None]
        return measured @ (np.log1p(change) - change + change**2 / 2)

    # The symmetric root of a covariance has localized columns, each of which meets few bounds.
    widths = case.compute_wide_prior_means()
    precisions, axes = np.linalg.eigh(hessian * np.outer(widths, widths) + np.eye(widths.size))
    root = axes / np.sqrt(precisions) @ axes.T
    root *= np.abs(root) > MIN_RELATIVE_COMPONENT * np.abs(root).max(1, keepdims=True)
    directions = root * widths
    gradient_changes = directions @ hessian

    truth = np.repeat(center[:, None], CHAIN_COUNT, axis=1)
    log_correction = compute_log_correction(truth)
    while True:
        proposal = truth.copy()
        for index in rng.permutation(widths.size):
            direction = directions[index]
            curvature = gradient_changes[index] @ direction
            peak = (linear @ direction - gradient_changes[index] @ proposal) / curvature
            half_width = np.sqrt(peak**2 + 2 * rng.standard_exponential(CHAIN_COUNT) / curvature)
            rows = np.flatnonzero(direction)
            components, values = direction[rows, None], proposal[rows]
            rates = components / values
            lower = np.maximum(peak - half_width, -1 / np.maximum(rates.max(0), 1e-300))
            upper = np.minimum(peak + half_width, -1 / np.minimum(rates.min(0), -1e-300))
            proposal[rows] = values + components * rng.uniform(lower, upper)
        proposed_correction = compute_log_correction(proposal)
        is_accepted = proposed_correction - log_correction > -rng.standard_exponential(CHAIN_COUNT)
        truth = np.where(is_accepted, proposal, truth)
        log_correction = np.where(is_accepted, proposed_correction, log_correction)
        yield truth


def compute_moments(case, prior_scales, min_ess=MIN_ESS):
    """Return the mean, the standard deviation and the ESS of each bin.

    The chains are independent, so the variance between their means gives the ESS.
    """
    sums, square_sums = np.zeros((2, case.simulated.size, CHAIN_COUNT))
    states = generate_states(case, prior_scales, np.random.default_rng(0))
    for count, truth in enumerate(states, start=1 - BURN_IN_SWEEP_COUNT):
        if count <= 0:
            continue
        sums += truth
        square_sums += truth**2
        if count % SWEEPS_PER_BATCH == 0:
            mean = sums.mean(1) / count
            variance = square_sums.mean(1) / count - mean**2
            ess = CHAIN_COUNT * variance / (sums / count).var(1, ddof=1)
            if ess.min() > min_ess:
                return np.array([mean, np.sqrt(variance), ess])


if __name__ == "__main__":
    path = DATA_DIRECTORY / "slice.npz"
    moments_by_key = dict(np.load(path)) if path.exists() else {}
    for key in sys.argv[1:] or KEYS:
        name, prior = key.split("_")
        case, scales = load_case(name), np.inf
        if prior == "gamma":
            shapes, scales = case.compute_gamma_prior()
            assert shapes.min() == 1
        moments_by_key[key] = compute_moments(case, scales).astype(np.float32)
        print(f"{key}: {moments_by_key[key][2].min():.0f} effective samples", flush=True)
        np.savez(path, **moments_by_key)
