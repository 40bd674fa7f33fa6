"""Arrange the posterior samples of several estimates as draws of their joint distribution.

Samples of one unfolding already agree row by row. Those of another one are shuffled, and then moved
along the canonical directions of the joint covariance until they have its correlations. That keeps
their mean and covariance. An estimate without samples gets normal ones.

A result remembers the moved samples of its operands in its `JointDraw`, so that an operand keeps
its rows when it is used again, as in ``a / (a + b)``.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from hepunfold.linalg import decompose_range, safe_divide, split_covariance
from hepunfold.result.combination import combine_estimates
from hepunfold.result.estimate import Estimate, JointDraw
from hepunfold.result.lineage import build_diagonal_matrix, compute_digest, create_generator
from hepunfold.sparse_low_rank import AnyMatrix
from hepunfold.typing import Array, BoolArray

RANK_RTOL = 1e-10  # smaller eigenvalues of a correlation matrix are exact constraints
MIN_CORRELATION = 1e-3  # far below the sampling noise, so such a direction is left unchanged
# A shared factor cancels exactly between logarithms. A bin is therefore moved on that scale, unless
# its logarithm is more skewed by this margin, which is twice the noise of 10,000 samples.
SKEWNESS_MARGIN = 0.05


def couple_samples(estimates: Sequence[Estimate]) -> tuple[list[Array], JointDraw]:
    """Return the samples of each estimate, [sample, bin], and the joint draw of their rows.

    At least one estimate must have samples. The result does not depend on the order of `estimates`.
    """
    digests = list(map(_compute_estimate_digest, estimates))
    pending = dict(sorted(zip(digests, estimates, strict=True), key=_get_priority))
    draw = next(iter(pending.values())).joint_draw
    aligned = _pop_aligned_estimates(pending)
    sample_count = len(_get_samples(next(iter(aligned.values()))))
    while pending:
        # An operand with a further source is no function of the members of the draw.
        known_sources = _list_member_sources(draw)
        members = dict(draw.members) | {
            digest: _reduce_estimate(item, item.samples)
            for digest, item in aligned.items()
            if not (draw.members and known_sources.issuperset(item.sources))
        }
        has_samples = next(iter(pending.values())).samples is not None
        group = _pop_aligned_estimates(pending) if has_samples else _pop_all_estimates(pending)
        key = compute_digest(*draw.keys, *sorted(members), *group)
        moved = _move_samples(list(members.values()), list(group.values()), sample_count, key)
        for (digest, item), samples in zip(group.items(), moved, strict=True):
            aligned[digest] = members[digest] = _reduce_estimate(item, samples)
        draw = JointDraw((*(draw.keys if draw.members else ()), key), members)
    return [_get_samples(aligned[digest]) for digest in digests], draw


def build_embeddings(bin_counts: Sequence[int]) -> list[AnyMatrix]:
    """Return the derivatives of a concatenation with respect to each of its parts."""
    identity, ends = build_diagonal_matrix(np.ones(sum(bin_counts))), np.cumsum(bin_counts)
    return [identity[end - count : end, :] for count, end in zip(bin_counts, ends, strict=True)]


def _compute_estimate_digest(estimate: Estimate) -> str:
    arrays = [estimate.values]
    for dependency in estimate.dependencies:
        matrix = dependency.derivatives
        elements = matrix if isinstance(matrix, np.ndarray) else matrix.sparse.data
        arrays += [dependency.origin.values, elements]
    return compute_digest(*arrays, *estimate.sources, *estimate.shifts.values())


def _get_priority(item: tuple[str, Estimate]) -> tuple[bool, int, tuple[str, ...], str]:
    """Sort the draw with the most members first, and the estimates without samples last."""
    digest, estimate = item
    draw = estimate.joint_draw
    return estimate.samples is None, -len(draw.members), draw.keys, digest


def _get_samples(estimate: Estimate) -> Array:
    assert estimate.samples is not None
    return estimate.samples


def _list_member_sources(draw: JointDraw) -> set[str]:
    return {source for member in draw.members.values() for source in member.sources}


def _reduce_estimate(estimate: Estimate, samples: Array | None) -> Estimate:
    """Return `estimate` with `samples`, and otherwise only what determines its correlations."""
    return Estimate(
        estimate.values,
        estimate.covariance_by_source,
        estimate.shifts,
        samples=samples,
        inputs=estimate.inputs,
        dependencies=estimate.origin_dependencies,
    )


def _pop_aligned_estimates(pending: dict[str, Estimate]) -> dict[str, Estimate]:
    """Remove and return the estimates whose rows are known in the draw of the first one."""
    draw, aligned = next(iter(pending.values())).joint_draw, {}
    for digest, estimate in pending.items():
        own_draw = estimate.joint_draw
        is_earlier_draw = draw.keys[: len(own_draw.keys)] == own_draw.keys
        is_determined = is_earlier_draw and {*estimate.sources} <= _list_member_sources(own_draw)
        if estimate.samples is not None and (own_draw.keys == draw.keys or is_determined):
            aligned[digest] = estimate
        elif digest in draw.members:
            aligned[digest] = draw.members[digest]
    for digest in aligned:
        del pending[digest]
    return aligned


def _pop_all_estimates(pending: dict[str, Estimate]) -> Mapping[str, Estimate]:
    estimates = dict(pending)
    pending.clear()
    return estimates


def _move_samples(
    members: Sequence[Estimate], group: Sequence[Estimate], sample_count: int, key: str
) -> list[Array]:
    """Return samples of each estimate of `group`, correlated with those of `members`."""
    estimates, rng = [*members, *group], create_generator(key)
    bin_counts = [estimate.values.size for estimate in estimates]
    values = np.concatenate([estimate.values for estimate in estimates])
    joint = combine_estimates(estimates, build_embeddings(bin_counts), values)
    correlation, sigma = split_covariance(joint.cov)
    fixed, new = slice(start := sum(bin_counts[: len(members)])), slice(start, None)
    fixed_eigenvalues, fixed_vectors = decompose_range(correlation[fixed, fixed], RANK_RTOL)
    eigenvalues, vectors = decompose_range(correlation[new, new], RANK_RTOL)

    if group[0].samples is None:
        normals = rng.standard_normal((sample_count, eigenvalues.size))
        normals = (normals - normals.mean(0)) / normals.std(0, ddof=1)
        samples = values[new] + normals @ (vectors * np.sqrt(eigenvalues)).T * sigma[new]
    else:
        samples = np.hstack(list(map(_get_samples, group)))
        samples = samples[np.resize(rng.permutation(len(samples)), sample_count)]

    fixed_whitening, whitening = fixed_vectors / fixed_eigenvalues**0.5, vectors / eigenvalues**0.5
    cross_correlation = fixed_whitening.T @ correlation[fixed, new] @ whitening
    left, correlations, right = np.linalg.svd(cross_correlation, full_matrices=False)
    if (is_correlated := correlations > MIN_CORRELATION).any():
        fixed_samples = np.hstack(list(map(_get_samples, members)))
        samples = _correlate_samples(
            samples,
            whitening @ right[is_correlated].T,
            _standardize_samples(fixed_samples)[0] @ (fixed_whitening @ left[:, is_correlated]),
            np.minimum(correlations[is_correlated], 1),
        )
    return np.split(samples, np.cumsum(bin_counts[len(members) : -1], dtype=int), axis=1)


def _correlate_samples(
    samples: Array, directions: Array, fixed_variates: Array, correlations: Array
) -> Array:
    """Give the variate along each of `directions` its correlation with one of `fixed_variates`."""
    standardized, scales, is_logarithmic = _standardize_samples(samples)
    variates, fixed_variates = map(_whiten_columns, (standardized @ directions, fixed_variates))
    changes = fixed_variates * correlations + variates * (np.sqrt(1 - correlations**2) - 1)
    steps = changes @ (variates.T @ standardized / len(samples)) * scales
    moved = np.where(is_logarithmic, samples * np.exp(steps * is_logarithmic), samples + steps)
    minima = samples.min(0)
    return np.where((minima >= 0) & (moved <= 0), minima, moved)


def _standardize_samples(samples: Array) -> tuple[Array, Array, BoolArray]:
    """Return the standardized samples or logarithms, their scales, and a mask of the latter."""
    is_positive = samples.min(0) > 0
    candidates = np.array([samples, np.log(np.where(is_positive, samples, 1))])
    candidates -= candidates.mean(1, keepdims=True)
    scales = candidates.std(1, keepdims=True)
    candidates = safe_divide(candidates, scales)
    skewness, log_skewness = np.abs(np.mean(np.square(candidates) * candidates, axis=1))
    is_logarithmic = is_positive & (log_skewness < skewness + SKEWNESS_MARGIN)
    return (
        np.where(is_logarithmic, candidates[1], candidates[0]),
        np.where(is_logarithmic, scales[1, 0], scales[0, 0]),
        is_logarithmic,
    )


def _whiten_columns(variates: Array) -> Array:
    """Orthogonalize the columns in order, and scale them to unit variance."""
    orthonormal, triangular = np.linalg.qr(variates)
    whitened = orthonormal * np.sign(np.diag(triangular)) * np.sqrt(len(variates))
    return np.pad(whitened, [(0, 0), (0, variates.shape[1] - whitened.shape[1])])
