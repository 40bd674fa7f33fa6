"""Accumulate Poisson bootstrap replicas, whose weights depend only on the event number.

With the weight w[e, r] of event e in replica r and its vector of bin weights v[e], replica r
deviates by the sum of ``(w[e, r] - 1) v[e]``. The mean product of the deviations of two spectra
estimates their cross-covariance. Its noise comes from the products of different events, so the
events are hashed into groups whose sums are stored separately: that removes most such products,
and needs no further random numbers.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from hepunfold.errors import InputError, warn
from hepunfold.events.event_keys import draw_random_words
from hepunfold.inputs.replicas import Replicas
from hepunfold.memory import FLOAT_BYTES, check_memory
from hepunfold.typing import Array, Record

if TYPE_CHECKING:
    from scipy.sparse import csr_array

GROUP_COUNT = 16  # divides the noise of a correlation by 4, for 26 kB a bin at 200 replicas
MAX_REPLICA_COUNT = 100_000  # the noise is then below 0.001, so a larger count is an input mistake
BLOCK_WEIGHT_COUNT = 2**17  # the weights of one block of events fit in the CPU cache
SUM_COPY_COUNT = 3  # two summands and their sum are in memory together
# The number of 16-bit values that give each weight 0, 1, 2, ...: the Poisson probabilities,
# rounded so that the mean is exactly 1.
POISSON_FREQUENCIES = 24109, 24110, 12055, 4018, 1004, 201, 33, 5, 1
WEIGHTS_PER_WORD = 4
# The variance of (w - 1)^2, which bounds the noise of a variance from the replicas.
SQUARED_DEVIATION_VARIANCE = 3
MAX_VARIANCE_EXCESS_SIGMAS = 6

_DEVIATION_BY_VALUE = np.repeat(np.arange(len(POISSON_FREQUENCIES)) - 1.0, POISSON_FREQUENCIES)


def draw_weight_deviations(keys: Array, replica_count: int) -> Array:
    """Return the Poisson weights minus 1 of the events with `keys`, as [event, replica]."""
    words = draw_random_words(keys, -(-replica_count // WEIGHTS_PER_WORD))
    values = words.astype("<u8", copy=False).view("<u2")[:, :replica_count]
    return _DEVIATION_BY_VALUE.take(values, mode="wrap")  # this mode skips the bounds check


@dataclass(eq=False)
class ReplicaSums:
    """The deviations of the replicas from a spectrum.

    Attributes
    ----------
    deviations
        [flat bin, group of events, replica].
    identifier_count
        The number of columns that identify an event; 0 until the first fill.
    """

    deviations: Array
    identifier_count: int = 0

    @classmethod
    def create_empty(cls, bin_count: int, replica_count: int) -> Self:
        """Allocate the sums, or raise an `InputError` if they do not fit in memory."""
        check_memory(
            SUM_COPY_COUNT * FLOAT_BYTES * bin_count * GROUP_COUNT * replica_count,
            f"A spectrum of {bin_count:,} bins with replicas={replica_count}",
            "Use fewer bins or replicas.",
        )
        return cls(np.zeros((bin_count, GROUP_COUNT, replica_count)))

    @property
    def replica_count(self) -> int:
        """The number of replicas."""
        return self.deviations.shape[-1]

    def fill(self, event_vectors: csr_array, keys: Array, identifier_count: int) -> None:
        """Add the rows of `event_vectors`, [event, flat bin], which belong to `keys`."""
        from scipy.sparse import csc_array

        self.identifier_count = self._merge_identifier_count(identifier_count)
        replica_count = self.replica_count
        sums = self.deviations.reshape(-1, replica_count)
        groups = (keys % GROUP_COUNT).astype(np.uint8)
        order = np.argsort(groups, kind="stable")  # so that a block updates few rows of the sums
        vectors, keys = event_vectors[order], keys[order]
        offsets = vectors.indptr
        row_indices = GROUP_COUNT * vectors.indices + np.repeat(groups[order], np.diff(offsets))

        block_size = BLOCK_WEIGHT_COUNT // replica_count
        for start in range(0, keys.size, block_size):
            block_offsets = offsets[start : start + block_size + 1]
            entries = slice(block_offsets[0], block_offsets[-1])
            rows, local_rows = np.unique(row_indices[entries], return_inverse=True)
            weights = draw_weight_deviations(keys[start : start + block_size], replica_count)
            block = csc_array(
                (vectors.data[entries], local_rows, block_offsets - entries.start),
                shape=(rows.size, len(weights)),
            )
            sums[rows] += block @ weights

    def to_replicas(self) -> Replicas:
        """Return one row for each group and replica, scaled to the size of a whole replica."""
        rows = self.deviations.reshape(len(self.deviations), -1).T * GROUP_COUNT**0.5
        stream = f"{self.replica_count} replicas by {self.identifier_count} event identifiers"
        return Replicas(rows, stream)

    def check_unique_events(self, total_variance: float, name: str) -> None:
        """Warn if the total of the replicas varies by more than `total_variance`, the exact one."""
        variance = (self.deviations.sum(0) ** 2).sum() / self.replica_count
        relative_noise = (SQUARED_DEVIATION_VARIANCE / self.replica_count) ** 0.5
        if variance > total_variance * (1 + MAX_VARIANCE_EXCESS_SIGMAS * relative_noise) > 0:
            warn(
                f"{name} has replicas whose variance is {variance / total_variance:.2g} times that "
                "of its events, so event numbers repeat between fills, and its correlations with "
                "other spectra are unreliable. Pass unique numbers, such as event=(run, event)."
            )

    def __add__(self, other: ReplicaSums) -> Self:
        identifier_count = self._merge_identifier_count(other.identifier_count)
        return type(self)(self.deviations + other.deviations, identifier_count)

    def __mul__(self, factor: float) -> Self:
        return replace(self, deviations=self.deviations * factor)

    def _merge_identifier_count(self, count: int) -> int:
        if count and self.identifier_count not in (0, count):
            raise InputError(
                f"event has {count} columns, but the earlier entries of this spectrum had "
                f"{self.identifier_count}. Identify all events by the same columns."
            )
        return count or self.identifier_count

    def to_record(self) -> Record:
        """Return the record for a saved file."""
        return {"deviations": self.deviations, "identifier_count": self.identifier_count}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Invert `to_record`."""
        return cls(np.array(record["deviations"], order="C"), record["identifier_count"])
