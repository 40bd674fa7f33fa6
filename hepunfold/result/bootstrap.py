"""The inversion of a covariance that was estimated from few bootstrap replicas.

Such an estimate has about a Wishart distribution, so its inverse is too large. The diagnostic
``"replicas"`` of an `Estimate` gives the number of replicas behind each source.
"""

import math
from collections.abc import Sequence

import numpy as np

from hepunfold.errors import InputError
from hepunfold.linalg import CHI2_RANK_RTOL, decompose_range, safe_divide, split_covariance
from hepunfold.result.chi2 import Chi2
from hepunfold.result.estimate import Estimate

# With fewer bootstraps, a chi-square test has little power.
MIN_BOOTSTRAPS_PER_BIN = 3
# Between neighboring bins, the noise of the data is smoothed and that of the simulation is not. The
# other replicas therefore cannot replace those of the response.
MIN_RESPONSE_REPLICAS_PER_BIN = 1.5
MIN_RESPONSE_FRACTION = 1 / 3  # of the bootstraps


def correct_chi2(chi2: Chi2, estimate: Estimate) -> Chi2:
    """Return the chi-square whose p-value is that of Hotelling's T^2 = `chi2`."""
    from scipy.special import chdtri, fdtrc

    if not (wishart_dof := _estimate_wishart_dof(estimate, estimate.sources, "chi2")):
        return chi2
    dof, rank = wishart_dof
    denominator_dof = dof - rank + 1
    p_value = fdtrc(rank, denominator_dof, chi2 * denominator_dof / (dof * rank))
    # The p-value can underflow, and the correction never increases a large chi-square.
    return Chi2(float(chdtri(rank, p_value)) if p_value > 0 else float(chi2), rank)


def compute_inflation_bias(estimate: Estimate, sources: Sequence[str]) -> float:
    """Return the factor by which the replicas overestimate ``C_ii (C^-1)_ii`` for `sources`."""
    if not (wishart_dof := _estimate_wishart_dof(estimate, sources, "global_correlation")):
        return 1.0
    dof, rank = wishart_dof
    return dof / (dof - rank + 1)


def _estimate_wishart_dof(
    estimate: Estimate, sources: Sequence[str], operation: str
) -> tuple[float, int] | None:
    """Return the degrees of freedom and the rank of a covariance, or None if it has no replicas.

    For the whitened covariance S and the n replicas of each source, and the rank p, they are
    ``p (p + 1) / sum((tr(S^2) + tr(S)^2) / n)`` (Krishnamoorthy and Yu, 2004).
    """
    replicas = estimate.diagnostics.get("replicas", {})
    replica_counts = {source: replicas[source] for source in sources if source in replicas}
    if not replica_counts:
        return None
    correlation, sigma = split_covariance(estimate.sum_covariances(sources))
    eigenvalues, eigenvectors = decompose_range(correlation, CHI2_RANK_RTOL)
    rank = eigenvalues.size
    _check_replica_counts(replica_counts, rank, int(np.count_nonzero(sigma)), operation)

    whitening = safe_divide((eigenvectors / np.sqrt(eigenvalues)).T, sigma)
    noise = 0.0
    for source, count in replica_counts.items():
        whitened = whitening @ estimate.sum_covariances([source]) @ whitening.T
        noise += (np.sum(whitened**2) + np.trace(whitened) ** 2) / count
    return (max(rank * (rank + 1) / noise, rank), rank) if noise else None


def _check_replica_counts(
    replica_counts: dict[str, int], rank: int, bin_count: int, operation: str
) -> None:
    # One of the bootstraps estimates the smoothing, and resamples nothing.
    max_rank = int(
        min(
            (sum(replica_counts.values()) + 1) / MIN_BOOTSTRAPS_PER_BIN,
            replica_counts.get("response", math.inf) / MIN_RESPONSE_REPLICAS_PER_BIN,
        )
    )
    if rank > max_rank:
        bootstraps = math.ceil(bin_count * MIN_RESPONSE_REPLICAS_PER_BIN / MIN_RESPONSE_FRACTION)
        raise InputError(
            f"{operation} inverts the covariance of {bin_count} bins, but its bootstrap replicas "
            f"{replica_counts} determine that of at most {max_rank}. Merge bins, or unfold with "
            f"bootstraps={bootstraps} or more."
        )
