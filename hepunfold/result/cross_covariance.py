"""The covariance of a function of several unfoldings, from the sources that have no sign.

Two unfoldings are independent, unless they have the same response or their data have the same
replicas. Each then has a factor F[latent variable, bin] of its own covariance, over common latent
variables, and the cross-covariance is F1' F2. So the joint covariance is positive semi-definite,
and each unfolding keeps its errors.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

import numpy as np

from hepunfold.covariance import (
    Covariance,
    FactoredCovariance,
    compute_covariance_root,
    transform_covariance,
)
from hepunfold.errors import InputError, warn
from hepunfold.linalg import safe_divide
from hepunfold.result.lineage import Dependency, Origin
from hepunfold.sparse_low_rank import AnyMatrix, to_array
from hepunfold.typing import Array

# A sum below this fraction of its terms is their rounding error, or that of a numerical derivative.
CANCELLATION_RTOL = 1e-8
MAX_FACTORIZED_BIN_COUNT = 2000  # the root of a correlation matrix then takes about 2 s
# With n bins and R rows of replicas, whitening weakens a correlation by about n / (4 R).
MIN_REPLICAS_PER_BIN = 2
REPLICA_RANK_RTOL = 1e-13  # smaller singular values are the rounding errors of empty directions


def merge_dependencies(dependencies: Iterable[Dependency]) -> tuple[Dependency, ...]:
    """Add the derivatives with respect to the same origin."""
    groups: list[list[Dependency]] = []
    for dependency in dependencies:
        matching_groups = (group for group in groups if group[0].origin.matches(dependency.origin))
        if group := next(matching_groups, None):
            group.append(dependency)
        else:
            groups.append([dependency])
    return tuple(
        Dependency(group[0].origin, sum_matrices([item.derivatives for item in group]))
        for group in groups
    )


def sum_matrices(matrices: Sequence[AnyMatrix]) -> AnyMatrix:
    """Add dense or sparse matrices. Dense elements that cancel are exactly zero."""
    first, *others = matrices
    if not (others and any(isinstance(matrix, np.ndarray) for matrix in matrices)):
        return sum(others, first)
    arrays = list(map(to_array, matrices))
    total = sum(arrays[1:], arrays[0])
    return np.where(np.abs(total) > CANCELLATION_RTOL * sum(map(np.abs, arrays)), total, 0)


def propagate_origins(dependencies: Sequence[Dependency]) -> dict[str, Covariance]:
    """Return the covariance from each source of distinct origins, with their correlations."""
    terms_by_source: dict[str, list[Covariance]] = defaultdict(list)
    groups: dict[tuple[str, str | None], list[Dependency]] = defaultdict(list)
    for dependency in dependencies:
        origin = dependency.origin
        for source, digest in origin.inputs.digest_by_source.items():
            if source in origin.covariance_by_source:
                groups[source, digest].append(dependency)
        if origin.replicas:
            groups["data", None].append(dependency)

    for dependency in dependencies:
        origin = dependency.origin
        # The replicas do not separate the rates from the remainder of the data's covariance.
        merges_rates = origin.replicas is not None and len(groups["data", None]) > 1
        for source, cov in _iterate_covariances(origin, merges_rates):
            terms_by_source[source].append(_propagate_covariance(cov, dependency))
    for (source, _), group in groups.items():
        if len(group) > 1 and (factors := _compute_factors(source, group)):
            cross_terms = ((2 * first.T, second.T) for first, second in combinations(factors, 2))
            terms_by_source[source].append(FactoredCovariance(tuple(cross_terms)))
    return {source: sum(terms[1:], terms[0]) for source, terms in terms_by_source.items()}


def check_shared_data(dependencies: Sequence[Dependency]) -> None:
    """Refuse replicas that do not correspond, and warn if shared data have none."""
    origins = [dependency.origin for dependency in dependencies]
    if len(streams := {origin.replicas.stream for origin in origins if origin.replicas}) > 1:
        raise InputError(
            f"The data of the results have different replicas ({' and '.join(sorted(streams))}), "
            "so their statistical correlation is unknown. Fill all with the same replicas."
        )
    for first, second in combinations(origins, 2):
        has_same_data = set(first.inputs.data_digests) & set(second.inputs.data_digests)
        if has_same_data and not (first.replicas and second.replicas):
            warn(
                "Two different unfoldings use the same data in a channel, but their statistical "
                "errors are treated as independent. Fill the data with Spectrum(replicas=200) to "
                "correlate them."
            )
            return


def _iterate_covariances(origin: Origin, merges_rates: bool) -> Iterator[tuple[str, Covariance]]:
    yield from origin.covariance_by_source.items()
    for source, rows in origin.rate_shifts.items():
        cov = FactoredCovariance.from_factor(rows / len(rows) ** 0.5)
        yield "data" if merges_rates else source, cov


def _propagate_covariance(cov: Covariance, dependency: Dependency) -> Covariance:
    return transform_covariance(cov, lambda rows: rows @ dependency.derivatives)


def _compute_factors(source: str, group: Sequence[Dependency]) -> list[Array]:
    """Return F[latent variable, bin] for each dependency, or nothing if that is too expensive."""
    bin_count = max(min(item.derivatives.shape) for item in group)
    if source != "data":
        bin_count = group[0].origin.values.size
    if bin_count > MAX_FACTORIZED_BIN_COUNT:
        warn(
            f"The source {source!r} is treated as independent between the results, as its "
            f"correlation is computed for at most {MAX_FACTORIZED_BIN_COUNT:,} bins, not "
            f"{bin_count:,}."
        )
        return []
    if source == "data":
        return list(map(_compute_replica_factor, group))
    # With one simulation, the errors of two unfoldings are nearly proportional in each bin.
    return [item.origin.get_covariance_root(source) @ item.derivatives for item in group]


def _compute_replica_factor(dependency: Dependency) -> Array:
    """Return the replicas of the derived bins, matched to the origin's covariance of the data."""
    origin, derivatives = dependency.origin, dependency.derivatives
    assert origin.replicas
    deviations = origin.replicas.deviations
    terms = [cov for source, cov in _iterate_covariances(origin, True) if source == "data"]
    cov = sum(terms[1:], terms[0])
    origin_bin_count, bin_count = derivatives.shape
    if origin_bin_count <= max(len(deviations) / MIN_REPLICAS_PER_BIN, bin_count):
        return _match_replicas(deviations, cov) @ derivatives
    return _match_replicas(deviations @ derivatives, _propagate_covariance(cov, dependency))


def _match_replicas(deviations: Array, cov: Covariance) -> Array:
    """Return the factor of `cov` that is nearest to a multiple of `deviations`[replica, bin]."""
    root = compute_covariance_root(cov)
    sigma = np.linalg.norm(root, axis=0)
    standardized_root, standardized = safe_divide(root, sigma), safe_divide(deviations, sigma)
    # This is the orthogonal Procrustes problem.
    left, singular_values, right = np.linalg.svd(standardized @ standardized_root, False)
    is_retained = singular_values > REPLICA_RANK_RTOL * singular_values[0]
    if (bin_count := np.count_nonzero(sigma)) * MIN_REPLICAS_PER_BIN > len(deviations):
        warn(
            f"The replicas are too few for {bin_count:,} bins, and underestimate their statistical "
            "correlation with another result. Use more, or first rebin or project the results."
        )
    return left[:, is_retained] @ right[is_retained] @ root
