"""The values of expressions: numbers for each event or object, some of which may be missing."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import awkward as ak
import numpy as np

from hepunfold.errors import InputError
from hepunfold.typing import Array

type AwkwardLike = Any  # a NumPy or awkward array; awkward has no type annotations


@dataclass(frozen=True)
class Operand:
    """A scalar, a flat array or nested lists, as NumPy arrays.

    Attributes
    ----------
    values
        The flattened numbers, as bool, int64, uint64 or float64. Zero-dimensional for a scalar.
    list_lengths
        For each level of nesting, outermost first, the lengths of its lists.
    is_present
        False for the values that depend on a missing object. It broadcasts to `values`.
    """

    values: Array
    list_lengths: tuple[Array, ...] = ()
    is_present: Array = field(default_factory=lambda: np.array(True))

    @classmethod
    def from_branch(cls, branch: ak.Array) -> Self:
        """Convert a branch to 64 bits, so that cuts and differences are not rounded."""
        list_lengths = []
        while branch.ndim > 1:
            list_lengths.append(np.ma.filled(ak.to_numpy(ak.num(branch, axis=1)), 0))
            branch = ak.flatten(branch, axis=1)
        masked_values = ak.to_numpy(branch)
        values = np.ma.filled(masked_values, 0)
        is_uint64 = values.dtype.kind == "u" and values.dtype.itemsize == 8
        dtype = {"f": float, "b": bool}.get(values.dtype.kind, np.uint64 if is_uint64 else np.int64)
        is_present = np.asarray(~np.ma.getmask(masked_values))
        return cls(values.astype(dtype, copy=False), tuple(list_lengths), is_present)

    @property
    def depth(self) -> int:
        """The number of list levels: 0 for one value per event, 1 for one per object."""
        return len(self.list_lengths)

    def to_array(self, fill_value: float = np.nan) -> AwkwardLike:
        """Return a NumPy array, or an awkward array for lists, with `fill_value` where missing."""
        array = self.values
        if not self.is_present.all():
            array = np.where(self.is_present, array, fill_value)
        for lengths in reversed(self.list_lengths):
            array = ak.unflatten(array, lengths)
        return array[()] if array.ndim == 0 else array

    def broadcast_to(self, list_lengths: tuple[Array, ...]) -> Operand:
        """Repeat the values for each object of the deeper levels in `list_lengths`."""
        if not all(map(np.array_equal, self.list_lengths, list_lengths, strict=False)):
            raise InputError(
                "it combines lists of different lengths, which ROOT would truncate. Use branches "
                "of one collection, an index or a reduction."
            )
        arrays = [self.values, self.is_present]
        for lengths in list_lengths[self.depth :]:
            arrays = [np.repeat(array, lengths) if array.ndim else array for array in arrays]
        return Operand(arrays[0], list_lengths, arrays[1])

    def filter_objects(self, is_selected: Array) -> Operand:
        """Remove the innermost objects for which the flat mask `is_selected` is False."""
        *outer_lengths, lengths = self.list_lengths
        selected_counts = reduce_lists(np.add, is_selected.astype(np.int64), lengths)
        is_present = self.is_present[is_selected] if self.is_present.ndim else self.is_present
        return Operand(self.values[is_selected], (*outer_lengths, selected_counts), is_present)

    def select_object(self, index: int) -> Operand:
        """Return each event's element at `index`: missing, or an empty list, if there is none."""
        lengths, *inner_lengths = self.list_lengths
        has_object = lengths > index
        indices = (np.cumsum(lengths) - lengths)[has_object] + index
        is_present = np.broadcast_to(self.is_present, self.values.shape)
        if not inner_lengths:
            values = _scatter(self.values[indices], has_object)
            return Operand(values, (), _scatter(is_present[indices], has_object))

        is_selected = np.zeros(lengths.sum(), bool)
        is_selected[indices] = True
        selected_lengths = []
        for level_lengths in inner_lengths:
            selected_lengths.append(level_lengths[is_selected])
            is_selected = np.repeat(is_selected, level_lengths)
        selected_lengths[0] = _scatter(selected_lengths[0], has_object)
        return Operand(self.values[is_selected], tuple(selected_lengths), is_present[is_selected])

    def flatten_to_event_lists(self) -> Operand:
        """Return one list for each event, with all its values. A flat array gives lists of one."""
        lengths = self.list_lengths[-1] if self.depth else np.ones(self.values.size, np.int64)
        for outer_lengths in reversed(self.list_lengths[:-1]):
            lengths = reduce_lists(np.add, lengths, outer_lengths)
        return replace(self, list_lengths=(lengths,))


def broadcast_operands(*operands: Operand) -> list[Operand]:
    """Return the operands with the list structure of the deepest one."""
    list_lengths = max((operand.list_lengths for operand in operands), key=len, default=())
    return [operand.broadcast_to(list_lengths) for operand in operands]


def reduce_lists(ufunc: np.ufunc, values: Array, lengths: Array) -> Array:
    """Reduce consecutive lists of `values` with `ufunc`. The result for an empty list is 0."""
    is_filled = lengths > 0
    starts = (np.cumsum(lengths) - lengths)[is_filled]
    return _scatter(ufunc.reduceat(values, starts), is_filled)


def _scatter(values: Array, mask: Array) -> Array:
    """Return an array with `values` where `mask` is True, and 0 elsewhere."""
    result = np.zeros(mask.size, values.dtype)
    result[mask] = values
    return result
