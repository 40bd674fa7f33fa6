"""The posterior of an unfolding problem by parallel Metropolis chains, independent of hepunfold.

It serves the ill-conditioned problems, for which NUTS needs a thousand gradients for each draw.
"""

import numpy as np

CHAIN_COUNT = 1000
WARMUP_SWEEPS, SAMPLING_SWEEPS = 150, 350
MIN_STEP, MAX_STEP = 0.3, 2.5  # in standard deviations


def compute_moments(case, prior_shapes, prior_scales):
    """Return the mean and the standard deviation of the truth, and the smallest ESS of any bin."""
    rng, matrix = np.random.default_rng(0), case.matrix
    background = 0.0 if case.background is None else case.background
    initial_yields, bin_count = case.compute_wide_prior_means(), matrix.shape[1]
    # The systematics matter only through the log factors, which have at most one dimension a bin.
    log_shifts = np.log1p(np.reshape(case.relative_shifts, (-1, len(matrix))))
    log_shifts = np.linalg.qr(log_shifts, mode="r")

    def evaluate(points):
        yields, theta = np.split(points, [bin_count], axis=1)
        signal_factors = np.exp(theta @ log_shifts)
        truth = yields / (signal_factors @ (matrix / matrix.sum(0)))
        expected = signal_factors * (truth @ matrix.T) + background
        log_prior = ((prior_shapes - 1) * np.log(yields) - yields / prior_scales).sum(1)
        log_likelihood = np.log(expected) @ case.measured - expected.sum(1)
        return log_likelihood + log_prior - (theta**2).sum(1) / 2, truth, expected

    # The first steps follow the Gaussian approximation, and later ones the spread of the chains.
    start = np.append(initial_yields, np.zeros(len(log_shifts)))
    widths = np.append(initial_yields, np.ones(len(log_shifts)))
    points = np.tile(start, (CHAIN_COUNT, 1))
    log_density, _, expected = evaluate(points)
    jacobian = (evaluate(start + 1e-6 * np.diag(widths))[2] - expected[0]) / 1e-6
    precision = jacobian / expected[0] @ jacobian.T + np.eye(start.size)
    cov = np.linalg.inv(precision) * np.outer(widths, widths)

    states = []
    for sweep in range(WARMUP_SWEEPS + SAMPLING_SWEEPS):
        if sweep in (WARMUP_SWEEPS // 2, WARMUP_SWEEPS):
            cov = np.cov(points.T)
        order = rng.permutation(start.size)
        directions = np.linalg.cholesky(cov[np.ix_(order, order)])[np.argsort(order)].T
        for direction in directions:
            steps = rng.normal(0, rng.uniform(MIN_STEP, MAX_STEP, CHAIN_COUNT))
            proposed = points + steps[:, None] * direction
            rows = np.flatnonzero(proposed[:, :bin_count].min(1) > 0)
            new_log_density = evaluate(proposed[rows])[0]
            is_accepted = new_log_density - log_density[rows] > -rng.exponential(size=rows.size)
            rows = rows[is_accepted]
            points[rows], log_density[rows] = proposed[rows], new_log_density[is_accepted]
        if sweep >= WARMUP_SWEEPS:
            states.append(evaluate(points)[1])

    means, stds = np.mean(states, (0, 1)), np.std(states, (0, 1))
    return (means, stds), CHAIN_COUNT * (stds**2 / np.mean(states, 0).var(0)).min()
