"""An order-preserving map over the workers of an executor."""

from collections.abc import Callable, Sequence

from hepunfold.errors import InputError
from hepunfold.progress import track_progress
from hepunfold.typing import Executor

MAX_TASKS = 64  # each task serializes its own copy of the function and of the data bound to it


def map_in_order[Item, Value](
    function: Callable[[Item], Value],
    items: Sequence[Item],
    executor: Executor | None = None,
    description: str = "Solving",
) -> list[Value]:
    """Return ``[function(item) for item in items]``, computed by `executor` if it is given.

    For a process pool, `function` and `items` must be picklable. A random function must take its
    seed from its item, so that the result does not depend on the workers. `description` labels
    the progress display.
    """
    if executor is None:
        return [function(item) for item in track_progress(items, description)]
    if not hasattr(executor, "submit"):
        raise InputError(
            f"executor={executor!r} has no submit method. "
            "Pass a concurrent.futures executor or a Dask client."
        )
    chunk_size = len(items) // MAX_TASKS + 1
    futures = [
        executor.submit(_map_serially, function, items[start : start + chunk_size])
        for start in range(0, len(items), chunk_size)
    ]
    values = (value for future in futures for value in future.result())
    return list(track_progress(values, description, len(items)))


def _map_serially[Item, Value](
    function: Callable[[Item], Value], items: Sequence[Item]
) -> list[Value]:
    return [function(item) for item in items]
