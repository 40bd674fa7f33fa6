"""Read TTrees and RNTuples in chunks, serially or as tasks of an executor."""

import glob
import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import uproot

from hepunfold.errors import InputError, check_choice
from hepunfold.events.operands import Operand
from hepunfold.events.typing import TreeFiles
from hepunfold.inputs.root_files import is_url, open_root_file, split_path
from hepunfold.progress import track_progress
from hepunfold.typing import Executor, Future

logger = logging.getLogger(__name__)

# Two limits on the memory of a chunk. The first is the stored size of its branches; the arrays
# are several times larger. The second applies to branches that compress very well.
MAX_CHUNK_SIZE = "10 MB"
MAX_CHUNK_ENTRIES = 500_000
CHUNKS_PER_TASK = 10  # amortizes opening the file and returning the sums
MAX_PENDING_TASKS = 256  # bounds the memory of results that wait for earlier tasks
TREE_CLASS_PREFIXES = "TTree", "TNtuple", "ROOT::RNTuple"


class Chunk(NamedTuple):
    """A range of a tree's entries by branch name, and the factor from ``TTree::SetWeight``."""

    branches: Mapping[str, Operand]
    tree_weight: float


@dataclass(frozen=True)
class _Task:
    """Consecutive chunks of one tree. The step of `chunk_starts` is the entry count of a chunk."""

    path: str
    file_uuid: str
    tree_name: str
    branch_names: Sequence[str]
    chunk_starts: range

    def read_chunks(self) -> Iterator[Chunk]:
        with open_root_file(self.path) as file:
            tree = file[self.tree_name]
            weight = tree.member("fWeight") if isinstance(tree, uproot.TTree) else 1.0
            for start in self.chunk_starts:
                stop = min(start + self.chunk_starts.step, self.chunk_starts.stop)
                branches = {
                    name: _read_branch(tree, name, start, stop) for name in self.branch_names
                }
                yield Chunk(branches, weight)


def map_tree_tasks[Value](
    function: Callable[[Iterator[Chunk]], Value],
    files: TreeFiles,
    tree: str | None,
    branch_names: Sequence[str],
    executor: Executor | None,
    max_chunk_entries: int = MAX_CHUNK_ENTRIES,
) -> Iterator[Value]:
    """Split trees into tasks, and yield the result of `function` on the chunks of each task.

    All files are validated before any entries are read. The tasks and the order of their results
    do not depend on `executor`, so sums of the results are reproducible bit for bit.

    Parameters
    ----------
    function
        Receives an iterator over the chunks of one task. A process pool must be able to pickle it.
    files
        ``"file.root:tree"`` or a glob pattern, or several of them.
    tree
        The name of the tree in files that are given without one and have several.
    branch_names
        The branches to read.
    executor
        Runs the tasks. By default they run in this thread.
    max_chunk_entries
        The maximum number of entries in a chunk.
    """
    tasks = [
        task
        for path, key in track_progress(_expand_files(files), "Opening files")
        for task in _plan_tasks(path, key or tree, branch_names, max_chunk_entries)
    ]
    _check_no_duplicate_trees(tasks)
    yield from track_progress(_run_tasks(function, tasks, executor), "Reading trees", len(tasks))


def _run_tasks[Value](
    function: Callable[[Iterator[Chunk]], Value], tasks: Sequence[_Task], executor: Executor | None
) -> Iterator[Value]:
    pending: deque[Future[Value]] = deque()
    try:
        for number, task in enumerate(tasks, 1):
            logger.info("Reading %s (part %d of %d)", task.path, number, len(tasks))
            if executor is None:
                yield _run_task(function, task)
                continue
            pending.append(executor.submit(_run_task, function, task))
            if len(pending) > MAX_PENDING_TASKS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:  # tasks remain only after an error or an interrupt
        for future in pending:
            future.cancel()


def _run_task[Value](function: Callable[[Iterator[Chunk]], Value], task: _Task) -> Value:
    return function(task.read_chunks())


def _expand_files(files: TreeFiles) -> list[tuple[str, str]]:
    """Expand glob patterns, and return the canonical path and the key of each file."""
    paths_and_keys = []
    for source in [files] if isinstance(files, str | os.PathLike) else files:
        pattern, key = split_path(source)
        is_literal = is_url(pattern) or os.path.isfile(pattern)
        paths = [pattern] if is_literal else sorted(glob.glob(pattern, recursive=True))
        if not paths:
            raise InputError(f"No file matches {pattern!r}. Check the path.")
        paths_and_keys += [
            (path if is_url(path) else os.path.realpath(path), key) for path in paths
        ]
    if not paths_and_keys:
        raise InputError("files is empty. Pass at least one file.")
    return paths_and_keys


def _check_no_duplicate_trees(tasks: Sequence[_Task]) -> None:
    """Reject a tree that is listed twice, under any path or as a copy of its file."""
    first_tasks_by_tree: dict[tuple[str, str], list[_Task]] = {}
    for task in tasks:
        if task.chunk_starts.start > 0:
            continue
        candidates = first_tasks_by_tree.setdefault((task.file_uuid, task.tree_name), [])
        # Copies of one file keep their UUID even if different trees are written to them later.
        for other in candidates:
            if _have_equal_first_chunks(task, other):
                alias = "" if task.path == other.path else f", also as {task.path!r} (same UUID)"
                raise InputError(
                    f"The tree {task.tree_name!r} of {other.path!r} is listed twice in files"
                    f"{alias}, which would duplicate its events. List each tree once."
                )
        candidates.append(task)


def _have_equal_first_chunks(*tasks: _Task) -> bool:
    first, second = (next(task.read_chunks()).branches for task in tasks)
    return all(
        np.array_equal(first[name].values, second[name].values, equal_nan=True) for name in first
    )


def _plan_tasks(
    path: str, tree_name: str | None, branch_names: Sequence[str], max_chunk_entries: int
) -> list[_Task]:
    """Check that a file has the tree and the branches, and split its entries into tasks."""
    with open_root_file(path) as file:
        tree_name = _resolve_tree_name(file, path, tree_name)
        tree = file[tree_name]
        _check_branch_names(tree, path, branch_names)
        entry_count, file_uuid = tree.num_entries, str(file.file.uuid)
        if not entry_count:
            return []
        size_limit = tree.num_entries_for(MAX_CHUNK_SIZE, filter_name=branch_names)
    chunk_entries = max(min(size_limit or max_chunk_entries, max_chunk_entries), 1)
    task_entries = chunk_entries * CHUNKS_PER_TASK
    tasks = []
    for start in range(0, entry_count, task_entries):
        stop = min(start + task_entries, entry_count)
        chunk_starts = range(start, stop, chunk_entries)
        tasks.append(_Task(path, file_uuid, tree_name, branch_names, chunk_starts))
    return tasks


def _resolve_tree_name(file: uproot.ReadOnlyDirectory, path: str, tree_name: str | None) -> str:
    """Validate `tree_name`, or return the name of the file's only tree."""
    tree_names = [
        key
        for key, class_name in file.classnames(cycle=False).items()
        if class_name.startswith(TREE_CLASS_PREFIXES)
    ]
    if tree_name:
        check_choice(f"tree in {path}:", tree_name, tree_names)
        return tree_name
    if len(tree_names) != 1:
        raise InputError(f"{path} has the trees {tree_names}. Name one, as in 'file.root:Events'.")
    return tree_names[0]


def _check_branch_names(tree: Any, path: str, branch_names: Sequence[str]) -> None:
    # A short name must be unique: uproot would read the first of the nested branches that have it.
    full_names = tree.keys()
    short_name_counts = Counter(full_name.rpartition("/")[2] for full_name in full_names)
    unique_short_names = [name for name, count in short_name_counts.items() if count == 1]
    valid_names = dict.fromkeys([*full_names, *unique_short_names])
    for name in branch_names:
        check_choice(f"branch in {path}:", name, valid_names)


def _read_branch(tree: Any, name: str, start: int, stop: int) -> Operand:
    array = tree[name].array(entry_start=start, entry_stop=stop, array_cache=None)
    if array.fields or "string" in str(array.type):
        raise InputError(f"The branch {name!r} holds {array.type.content}. Use a numeric branch.")
    return Operand.from_branch(array)
