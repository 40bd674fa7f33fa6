"""Draw from a transport map in chunks, which bound the memory and can run in threads."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import numpy as np

from hepunfold.linalg import count_blas_threads, limit_blas_threads
from hepunfold.sampling.sample import PosteriorSample
from hepunfold.sampling.transport import Flow, TransportMap
from hepunfold.typing import Array

# Maps standard normal noise, [latent variable, draw], to draws. It may use the generator for more.
type ChunkTransform = Callable[[Array, np.random.Generator], PosteriorSample]

# A chunk of draws fits in the CPU cache, and is long enough to amortize the Python overhead.
CHUNK_VALUE_COUNT, MIN_CHUNK_SIZE, MAX_CHUNK_SIZE = 150_000, 1000, 12_000
FLOW_CHUNK_SIZE = 4096  # amortizes one call of TensorFlow for each yield
# A structured model has thousands of values for each draw, and is faster in smaller chunks.
STRUCTURED_CHUNK_SIZE = 260
MAX_CONCURRENT_VALUES = 25_000_000  # draws times bins and parameters, in all threads: about 1 GB


def generate_chunks(
    transport_map: TransportMap, draw_count: int, rng: np.random.Generator, flow: Flow | None
) -> Iterator[PosteriorSample]:
    """Yield `draw_count` independent weighted draws in all."""
    latent_size, posterior = transport_map.latent_size, transport_map.dominant_component.posterior
    if flow is not None:
        sizes = split_count(draw_count, FLOW_CHUNK_SIZE)
    elif posterior.model.is_structured:
        yield from transform_in_threads(
            transport_map,
            lambda noise, _: transport_map.transform(noise),
            split_count(draw_count, STRUCTURED_CHUNK_SIZE),
            rng,
            is_thread_safe=posterior.prior.user_log_density is None,
        )
        return
    else:
        chunk_size = int(np.clip(CHUNK_VALUE_COUNT // latent_size, MIN_CHUNK_SIZE, MAX_CHUNK_SIZE))
        chunks = np.array_split(np.arange(draw_count), math.ceil(draw_count / chunk_size))
        sizes = [indices.size for indices in chunks]
    for size in sizes:
        yield transport_map.transform(rng.standard_normal((latent_size, size)), flow)


def transform_in_threads(
    transport_map: TransportMap,
    transform: ChunkTransform,
    sizes: list[int],
    rng: np.random.Generator,
    *,
    is_thread_safe: bool,
) -> Iterator[PosteriorSample]:
    """Yield a chunk for each of `sizes`, from as many threads as BLAS is allowed to use.

    Each chunk has its own random stream, so the draws do not depend on the number of threads.
    """
    seed, model = int(rng.integers(2**63)), transport_map.dominant_component.posterior.model

    def draw_chunk(index: int) -> PosteriorSample:
        chunk_rng = np.random.default_rng([seed, index])
        noise = chunk_rng.standard_normal((transport_map.latent_size, sizes[index]))
        return transform(noise, chunk_rng)

    yield draw_chunk(0)  # computes the cached constants of the map, once
    max_thread_count = MAX_CONCURRENT_VALUES // (
        sizes[0] * (model.parameters.size + model.bin_count)
    )
    thread_count = min(count_blas_threads(), max_thread_count) if is_thread_safe else 1
    if thread_count < 2:
        yield from map(draw_chunk, range(1, len(sizes)))
        return
    with ThreadPoolExecutor(thread_count) as executor:
        for indices in batched(range(1, len(sizes)), thread_count, strict=False):
            with limit_blas_threads():
                chunks = list(executor.map(draw_chunk, indices))
            yield from chunks


def split_count(count: int, chunk_size: int) -> list[int]:
    """Return the sizes of the chunks of `count` draws. Only the last one may be smaller."""
    return [min(chunk_size, count - start) for start in range(0, count, chunk_size)]
