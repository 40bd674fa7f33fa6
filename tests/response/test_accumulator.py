"""The buffering of small chunks."""

import numpy as np
import pytest

import hepunfold as hu
from hepunfold.response.accumulator import CHUNKS_PER_BUFFER, MAX_BUFFERED_CHUNK_SIZE

EDGES = [0, 0.5, 1]


@pytest.mark.parametrize("flow", [False, True])
def test_counts_do_not_depend_on_chunk_sizes(flow):
    chunk_sizes = [10] * (CHUNKS_PER_BUFFER + 1) + [MAX_BUFFERED_CHUNK_SIZE + 1, 10]
    rng = np.random.default_rng(0)
    columns = rng.normal(0.5, 0.5, (3, sum(chunk_sizes)))
    columns[:2][rng.random(columns[:2].shape) < 0.2] = np.nan

    response = hu.Response.empty(EDGES, EDGES, flow=flow)
    for chunk in np.split(columns, np.cumsum(chunk_sizes)[:-1], axis=1):
        response.fill(*chunk)

    assert response == hu.Response.empty(EDGES, EDGES, flow=flow).fill(*columns)


def test_buffer_does_not_alias_filled_arrays():
    values = np.array([0.2, 0.7])
    response = hu.Response.empty(EDGES, EDGES).fill(values, values)
    values[:] = 0.7
    assert response.simulation.counts.tolist() == [[1, 0], [0, 1]]
