import awkward as ak
import numpy as np
import pytest

from hepunfold.events.columns import match_objects

MISSING = -1


@pytest.mark.parametrize("block_size", [1, 2, 100])
def test_match_objects_is_independent_of_block_size(block_size):
    measured = ak.Array([[11, 12, 13], [], [None, 14, 15], [16], None])
    match = ak.Array([[1, -1, 7], [], [0, 0, 0], [0], [0]])
    truth = ak.Array([[21, 22], [23], [24], None, [25]])

    blocks = match_objects([measured], [truth], [1, 2, 3, 4, 5], match, block_size)

    columns = np.hstack([[*block.measured, *block.truth, block.weights] for block in blocks])
    is_missing_on_both_sides = np.isnan(columns[:2]).all(axis=0)
    entries = np.nan_to_num(columns[:, ~is_missing_on_both_sides], nan=MISSING).T.tolist()
    pairs = [[11, 22, 1], [14, 24, 3]]
    fakes = [[12, MISSING, 1], [13, MISSING, 1], [15, MISSING, 3], [16, MISSING, 4]]
    misses = [[MISSING, 21, 1], [MISSING, 23, 2], [MISSING, 25, 5]]
    assert sorted(entries) == sorted(pairs + fakes + misses)
