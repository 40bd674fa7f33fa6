"""Run one computation with dense and with sparse matrices, whatever their size."""

from contextlib import contextmanager

import pytest

from hepunfold import matrices
from hepunfold.response import accumulator, entry_buffer, sub_bins


@contextmanager
def force_sparse_storage():
    """Store every response that is created within a ``with`` block as a sparse matrix."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrices, "MIN_SPARSE_CELL_COUNT", 0)
        patch.setattr(matrices, "MAX_SPARSE_FILL_FRACTION", 1)
        patch.setattr(accumulator, "MAX_DENSE_CELLS", 0)
        patch.setattr(entry_buffer, "MIN_BUFFER_SIZE", 100)
        patch.setattr(sub_bins, "MAX_DENSE_CELLS", 0)
        yield


def compute_with_both_storages(function):
    """Return ``function()`` with dense storage, which a small problem has, and with sparse."""
    dense = function()
    with force_sparse_storage():
        return dense, function()
