"""The unfoldings that a result is a function of, which determine its correlation with others.

Shifts are correlated by their names. Any other source has no sign, so a result keeps that
covariance of each original unfolding, and its own derivatives with respect to those bins.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from hepunfold.covariance import (
    Covariance,
    compute_covariance_root,
    deserialize_covariances,
    serialize_covariances,
)
from hepunfold.inputs.replicas import Replicas
from hepunfold.sparse_low_rank import (
    AnyMatrix,
    SparseLowRankMatrix,
    deserialize_matrix,
    serialize_matrix,
)
from hepunfold.typing import Array, Record

MAX_DENSE_BIN_COUNT = 300  # above it, sparse derivatives are smaller and faster than dense ones
DIGEST_BYTES = 12
VARIANCE_RTOL = 1e-9  # a loaded covariance may be summed in another order


@dataclass(frozen=True)
class InputSummary:
    """What identifies the statistical inputs of one unfolding.

    Attributes
    ----------
    data_digests
        The digest of each channel's data.
    digest_by_source
        For ``"response"`` and ``"background"``, a digest of the inputs that cause the source.
    rate_sources
        The sources of the free rates. They are shifts, but come from the statistics of the data.
    added_sources
        For the origin of a covariance that the user added, its name.
    """

    data_digests: tuple[str, ...] = ()
    digest_by_source: Mapping[str, str] = field(default_factory=dict)
    rate_sources: tuple[str, ...] = ()
    added_sources: tuple[str, ...] = ()

    def to_record(self) -> Record:
        """Return the record for a saved file."""
        return {
            "data": list(self.data_digests),
            "sources": dict(self.digest_by_source),
            "rates": list(self.rate_sources),
            "added": list(self.added_sources),
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        return cls(
            tuple(record["data"]), record["sources"], tuple(record["rates"]), tuple(record["added"])
        )


@dataclass(frozen=True, eq=False)
class Origin:
    """The values of one unfolding, and its sources that no name correlates with other unfoldings.

    Attributes
    ----------
    rate_shifts
        The shifts of ``inputs.rate_sources``.
    replicas
        The unfolded replicas of the data, if they have any.
    """

    values: Array
    covariance_by_source: Mapping[str, Covariance]
    rate_shifts: Mapping[str, Array] = field(default_factory=dict)
    inputs: InputSummary = field(default_factory=InputSummary)
    replicas: Replicas | None = None

    def get_covariance_root(self, source: str) -> Array:
        """Return `compute_covariance_root` of `source`, which is computed once."""
        if source not in self._root_by_source:
            self._root_by_source[source] = compute_covariance_root(
                self.covariance_by_source[source]
            )
        return self._root_by_source[source]

    @cached_property
    def _root_by_source(self) -> dict[str, Array]:
        return {}

    def matches(self, other: Origin) -> bool:
        """Return True for the same unfolding, even if it was repeated, or saved and loaded."""
        first, second = self.covariance_by_source, other.covariance_by_source
        if not (np.array_equal(self.values, other.values) and first.keys() == second.keys()):
            return False
        return first is second or all(
            np.allclose(first[source].diagonal(), second[source].diagonal(), VARIANCE_RTOL, atol=0)
            for source in first
        )


@dataclass(frozen=True, eq=False)
class Dependency:
    """An origin, and the derivatives of a result with respect to it, as [origin's bin, bin]."""

    origin: Origin
    derivatives: AnyMatrix

    @classmethod
    def from_origin(cls, origin: Origin) -> Self:
        """Return the dependency of `origin` on itself."""
        return cls(origin, build_diagonal_matrix(np.ones(origin.values.size)))

    def to_record(self) -> Record:
        """Return the record for a saved file."""
        return {
            "values": self.origin.values,
            "parts": serialize_covariances(self.origin.covariance_by_source),
            "rate_shifts": dict(self.origin.rate_shifts),
            "inputs": self.origin.inputs.to_record(),
            "replicas": self.origin.replicas and self.origin.replicas.to_record(),
            "derivatives": serialize_matrix(self.derivatives),
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        origin = Origin(
            record["values"],
            deserialize_covariances(record["parts"]),
            record["rate_shifts"],
            InputSummary.from_record(record["inputs"]),
            record["replicas"] and Replicas.from_record(record["replicas"]),
        )
        return cls(origin, deserialize_matrix(record["derivatives"]))


def transform_dependencies(
    dependencies: Sequence[Dependency], apply_jacobian: Callable[[Any], Any]
) -> tuple[Dependency, ...]:
    """Apply the chain rule, for a function that applies a Jacobian to the last axis."""
    return tuple(
        replace(dependency, derivatives=apply_jacobian(dependency.derivatives))
        for dependency in dependencies
    )


def build_diagonal_matrix(diagonal: Array) -> AnyMatrix:
    """Return the square matrix with `diagonal`, which is sparse if it is large."""
    if diagonal.size <= MAX_DENSE_BIN_COUNT:
        return np.diag(diagonal)
    return SparseLowRankMatrix.from_diagonal(diagonal)


def compute_digest(*items: Array | str) -> str:
    """Return a hexadecimal hash of the contents of float arrays and strings."""
    digest = hashlib.blake2b(digest_size=DIGEST_BYTES)
    for item in items:
        digest.update(item.encode() if isinstance(item, str) else np.asarray(item, "<f8").tobytes())
        digest.update(b"\0")
    return digest.hexdigest()


def create_generator(*items: Array | str) -> np.random.Generator:
    """Return a random number generator whose seed is the digest of `items`."""
    return np.random.default_rng(int(compute_digest(*items), 16))
