"""The training and validation events of each member of an ensemble."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from hepunfold.typing import Array, IndexArray

FOLD_COUNT = 4
NOMINAL_MEMBERS = slice(FOLD_COUNT)  # one for each fold; further members are bootstrap replicas

# A fold validates on 1/8 of the smallest sample, within these limits and at most 1/FOLD_COUNT.
# Fewer events make the validation loss noisy, and more only cost time.
VALIDATION_DIVISOR = 8
MIN_VALIDATION_COUNT, MAX_VALIDATION_COUNT = 2500, 25_000


def count_validation_events(min_size: int) -> int:
    """Return the number of validation events of one fold in the smallest sample."""
    count = max(min_size // VALIDATION_DIVISOR, MIN_VALIDATION_COUNT)
    return min(count, MAX_VALIDATION_COUNT, min_size // FOLD_COUNT)


@dataclass(frozen=True)
class Folds:
    """Event indices of shape (rows, folds). The validation sets of the folds are disjoint."""

    training: IndexArray
    validation: IndexArray

    @classmethod
    def from_sample_sizes(cls, sample_sizes: Sequence[int], rng: np.random.Generator) -> Self:
        """Split concatenated samples at random.

        The split is stratified: every sample has the same validation fraction, so that the
        classes stay balanced.
        """
        min_size = min(sample_sizes)
        min_size_validation_count = count_validation_events(min_size)
        training, validation, offset = [], [], 0
        for size in sample_sizes:
            permutation = offset + rng.permutation(size)
            validation_count = min_size_validation_count * size // min_size
            blocks = np.arange(FOLD_COUNT * validation_count).reshape(FOLD_COUNT, validation_count)
            training.append(np.column_stack([np.delete(permutation, block) for block in blocks]))
            validation.append(permutation[blocks.T])
            offset += size
        return cls(np.concatenate(training), np.concatenate(validation))

    @classmethod
    def from_disjoint_subsets(cls, sample_sizes: Sequence[int], _: np.random.Generator) -> Self:
        """Split each sample into `FOLD_COUNT` equal blocks. A fold validates on the next block."""
        samples = np.split(np.arange(sum(sample_sizes)), np.cumsum(sample_sizes[:-1]))
        subsets = np.concatenate([rows.reshape(FOLD_COUNT, -1).T for rows in samples])
        return cls(subsets, np.roll(subsets, -1, axis=1))

    def shuffle_training_events(
        self, abs_weights: Array, max_length: int, rng: np.random.Generator
    ) -> tuple[IndexArray, Array]:
        """Draw up to `max_length` training events for each fold, in random order.

        An event with k times the mean absolute weight is repeated k times, at 1/k of its weight.
        That reduces the variance of a batch's gradient.

        Returns
        -------
        indices, weight_divisors
            Both of shape (rows, folds). The divided weights have a mean absolute value of 1.
        """
        relative_weights = abs_weights / abs_weights.mean(dtype=float)
        repeats = np.maximum(1, np.round(relative_weights)).astype(np.intp)
        permutations = [rng.permutation(np.repeat(rows, repeats[rows])) for rows in self.training.T]
        length = min(max_length, max(map(len, permutations)))
        indices = np.column_stack([np.resize(permutation, length) for permutation in permutations])
        weight_divisors = repeats[indices] * abs_weights.sum(dtype=float) / repeats.sum()
        return indices, weight_divisors.astype(np.float32)

    def predict_out_of_fold(
        self, predict_logits: Callable[[Array, slice], Array], events: Array, weights: Array
    ) -> tuple[Array, Array]:
        """Evaluate each fold's member on its validation events.

        Parameters
        ----------
        predict_logits
            ``predict_logits(events, members)`` returns ``logits[member, event, class]``.
        weights
            Of shape (events, members, classes).

        Returns
        -------
        logits, weights
            Both of shape (validation events, classes).
        """
        logits, validation_weights = [], []
        for fold, rows in enumerate(self.validation.T):
            logits.append(predict_logits(events[rows], slice(fold, fold + 1))[0])
            validation_weights.append(weights[rows, fold])
        return np.concatenate(logits, dtype=float), np.concatenate(validation_weights, dtype=float)
