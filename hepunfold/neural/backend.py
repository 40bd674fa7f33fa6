"""Import TensorFlow and TensorFlow Probability quietly, and limit their threads and memory."""

import contextlib
import functools
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from hepunfold.errors import InputError

__all__ = ["Tensor", "import_tfp", "raise_if_forked", "tf", "tf_keras"]

type Tensor = Any  # TensorFlow has no type annotations

STDERR_DESCRIPTOR = 2
# A record of TensorFlow's C++ logging, or the notice that precedes the first one.
STARTUP_MESSAGE_PATTERN = re.compile(
    rb"(?:[IWE]\d{4} [\d:.]+ +\d+ \S+:\d+\] |WARNING: All log messages before absl::).*\n"
)


@contextlib.contextmanager
def _filter_stderr() -> Iterator[None]:
    """Buffer standard error, then write it out without TensorFlow's start-up messages.

    The redirection is process-wide, so the buffer also receives the output of other threads. It
    must not be nested across threads: only the import of this module, which runs once, uses it.
    """
    sys.stderr.flush()
    with (
        open(os.dup(STDERR_DESCRIPTOR), "wb") as original_stderr,
        tempfile.TemporaryFile() as buffer,
    ):
        os.dup2(buffer.fileno(), STDERR_DESCRIPTOR)
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            sys.stderr.flush()
            os.dup2(original_stderr.fileno(), STDERR_DESCRIPTOR)
            buffer.seek(0)
            output = buffer.read()
            original_stderr.write(
                output if has_failed else STARTUP_MESSAGE_PATTERN.sub(b"", output)
            )


def _limit_thread_pools() -> None:
    """Apply ``OMP_NUM_THREADS`` to each thread pool whose size the program has not set."""
    # The variable may list one count for each nesting level.
    first_entry = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if not first_entry.isdecimal():
        return
    config, thread_count = tf.config.threading, int(first_entry)
    if not (config.get_intra_op_parallelism_threads() or os.getenv("TF_NUM_INTRAOP_THREADS")):
        config.set_intra_op_parallelism_threads(thread_count)
    if not (config.get_inter_op_parallelism_threads() or os.getenv("TF_NUM_INTEROP_THREADS")):
        config.set_inter_op_parallelism_threads(thread_count)


def _enable_memory_growth() -> None:
    """Allocate GPU memory on demand, unless the program has configured the allocation."""
    gpus = tf.config.list_physical_devices("GPU")
    is_configured = "TF_FORCE_GPU_ALLOW_GROWTH" in os.environ or any(
        tf.config.experimental.get_memory_growth(gpu) is not None
        or tf.config.get_logical_device_configuration(gpu)
        for gpu in gpus
    )
    if not is_configured:
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)


os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
with _filter_stderr():
    import tensorflow as tf
    import tf_keras

    # Device discovery writes further messages, so trigger it while they are filtered.
    tf.config.list_physical_devices()

# The settings are immutable if the program has already run a TensorFlow operation.
with contextlib.suppress(RuntimeError):
    _limit_thread_pools()
    _enable_memory_growth()


@functools.cache
def import_tfp() -> ModuleType:
    """Import TensorFlow Probability on first use, as only the flows need it."""
    # TFP imports distutils. The .pth file of setuptools that provides it does not run from
    # PYTHONPATH, but importing setuptools has the same effect.
    import setuptools  # noqa: F401
    import tensorflow_probability

    return tensorflow_probability


@functools.cache
def _get_initial_pid() -> int:
    """Return the ID of the first process that called this function. A fork inherits the cache."""
    return os.getpid()


def raise_if_forked() -> None:
    """Raise an `InputError` in a fork of a process that has run TensorFlow, where it would hang.

    Call this before any TensorFlow computation.
    """
    if _get_initial_pid() != os.getpid():
        raise InputError(
            "TensorFlow cannot run in a forked worker. Use threads, Dask, or a process pool that "
            'starts its workers by "forkserver" or "spawn".'
        )
