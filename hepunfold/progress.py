"""Show the progress of long jobs on a terminal or in a notebook.

Code declares nested tasks with `report_progress` and `track_progress`, which cost microseconds. A
background thread draws them on one line, so the elapsed time advances during a long library call
too. Only the main thread of the main process has tasks.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TextIO

ENVIRONMENT_VARIABLE = "HEPUNFOLD_PROGRESS"  # "0" disables the display
DELAY_SECONDS = 2.0  # a shorter job shows nothing, and does not import tqdm
REFRESH_SECONDS = 0.25  # a shorter task is omitted from the line, where it would flicker
DEFAULT_COLUMN_COUNT = 100  # for notebooks, and terminals that report no width
BAR_FORMAT = "{desc} {n_fmt}/{total_fmt} |{bar:10}| {elapsed}<{remaining}{postfix}"

_logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Task:
    """One stage of a job. `total` is its number of steps, if that is known."""

    description: str
    total: int | None = None
    completed: int = 0
    start_time: float = field(default_factory=time.monotonic)

    def advance(self, step_count: int = 1) -> None:
        """Count `step_count` more steps as completed."""
        self.completed += step_count

    def __str__(self) -> str:
        if self.total:
            return f"{self.description} {self.completed}/{self.total}"
        return f"{self.description} ({self.completed})" if self.completed else self.description


@contextmanager
def report_progress(description: str, total: int | None = None) -> Iterator[Task]:
    """Declare a task for the duration of a ``with`` block, or of a decorated function.

    `description` is also logged at level INFO, unless the task is repeated by an enclosing one.
    """
    task = Task(description, total)
    if threading.current_thread() is not threading.main_thread():
        yield task
        return
    if not any(parent.total or parent.completed for parent in _display.tasks):
        _logger.info("%s", description)
    _display.add_task(task)
    try:
        yield task
    finally:
        _display.remove_task(task)


def track_progress[Item](
    items: Iterable[Item], description: str, total: int | None = None
) -> Iterator[Item]:
    """Yield `items` as the steps of a task. `total` defaults to their number, if they have one."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    if total == 0:
        yield from items
        return
    with report_progress(description, total) as task:
        for item in items:
            yield item
            task.advance()


@contextmanager
def pause_progress() -> Iterator[None]:
    """Erase the line and do not redraw it in this block, which may then print a message."""
    with _display.lock:
        _display.write_line("")
        yield


class _Display:
    """The stack of running tasks, and the thread that draws it."""

    def __init__(self, is_forked: bool = False) -> None:
        self.tasks: list[Task] = []
        self.lock = threading.RLock()
        self._is_forked = is_forked
        self._stream: TextIO | None = None
        self._has_thread = False
        self._line_length = 0

    def add_task(self, task: Task) -> None:
        with self.lock:
            if not self.tasks:
                self._stream = None if self._is_forked else _get_interactive_stream()
            self.tasks.append(task)
            if self._stream and not self._has_thread:
                self._has_thread = True
                with suppress(RuntimeError):  # the process is at its limit of threads
                    threading.Thread(target=self._refresh_until_idle, daemon=True).start()

    def remove_task(self, task: Task) -> None:
        with self.lock:
            if task in self.tasks:  # a forked child has dropped the tasks of its parent
                self.tasks.remove(task)
            if not self.tasks:
                self.write_line("")

    def write_line(self, line: str) -> None:
        """Overwrite the previous line."""
        if not self._stream or not (line or self._line_length):
            return
        # A closed terminal must not fail the job.
        with suppress(OSError, ValueError):
            self._stream.write("\r" + line.ljust(self._line_length) + ("" if line else "\r"))
            self._stream.flush()
        self._line_length = len(line)

    def _refresh_until_idle(self) -> None:
        while True:
            time.sleep(REFRESH_SECONDS)
            with self.lock:
                if not (self.tasks and self._stream):
                    self._has_thread = False
                    return
                if time.monotonic() - self.tasks[0].start_time < DELAY_SECONDS:
                    continue
                line = _format_line(self.tasks, self._stream)
                # Standard error is redirected while TensorFlow is imported.
                if _get_interactive_stream() is self._stream:
                    self.write_line(line)


def _get_interactive_stream() -> TextIO | None:
    """Return the stream to draw on, or None in a batch job, a worker process or if disabled."""
    # Every worker has imported this module. The main thread may be importing it right now.
    get_parent = getattr(sys.modules.get("multiprocessing"), "parent_process", None)
    if get_parent and get_parent():
        return None
    if os.environ.get(ENVIRONMENT_VARIABLE) == "0":
        return None
    if type(sys.stderr).__module__.startswith("ipykernel."):
        return sys.stdout  # notebooks highlight standard error like a failure
    with suppress(AttributeError, ValueError):  # standard error is None or closed
        if sys.stderr.isatty():
            return sys.stderr
    return None


def _format_line(tasks: list[Task], stream: TextIO) -> str:
    """Return the outermost task that has a total as a bar, between its parents and its children."""
    from tqdm import tqdm

    now = time.monotonic()
    tasks = [tasks[0], *(task for task in tasks[1:] if now - task.start_time >= REFRESH_SECONDS)]
    bar_index = next((index for index, task in enumerate(tasks) if task.total), None)
    if bar_index is None:
        line = f"{tqdm.format_interval(now - tasks[0].start_time)} {' > '.join(map(str, tasks))}"
    else:
        task = tasks[bar_index]
        line = tqdm.format_meter(
            task.completed,
            task.total,
            now - task.start_time,
            prefix=" > ".join([*map(str, tasks[:bar_index][-1:]), task.description]),
            postfix=" > ".join(map(str, tasks[bar_index + 1 :])),
            ascii="utf" not in (getattr(stream, "encoding", None) or "").lower(),
            bar_format=BAR_FORMAT,
        )
    column_count = 0
    with suppress(AttributeError, OSError, ValueError):
        column_count = os.get_terminal_size(stream.fileno()).columns
    # A line that wraps cannot be overwritten. Names from files may contain escape sequences.
    line = line[: (column_count or DEFAULT_COLUMN_COUNT) - 1]
    return "".join(character if character.isprintable() else "?" for character in line)


def _reset_after_fork() -> None:
    global _display
    _display = _Display(is_forked=True)


_display = _Display()
if hasattr(os, "register_at_fork"):
    # The lock is held across a fork, so the child does not inherit a stream in mid-write.
    os.register_at_fork(
        before=lambda: _display.lock.acquire(),
        after_in_parent=lambda: _display.lock.release(),
        after_in_child=_reset_after_fork,
    )
