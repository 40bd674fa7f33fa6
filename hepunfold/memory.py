"""Refuse a job that needs more memory than the process can get, before it is allocated."""

import math
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from hepunfold.errors import InputError

LIMIT_VARIABLE = "HEPUNFOLD_MEMORY_LIMIT"  # in GB
BYTES_PER_GB = 1e9
FLOAT_BYTES = 8
# A smaller request is not compared with the limit, which would slow down small jobs.
MIN_CHECKED_BYTES = 2**24
CGROUP_ROOT = Path("/sys/fs/cgroup")


def check_memory(
    byte_count: float, subject: str, remedy: str, *, min_checked_bytes: int = MIN_CHECKED_BYTES
) -> None:
    """Raise an `InputError` if `byte_count` more bytes would exceed the memory limit.

    Parameters
    ----------
    byte_count
        The estimated peak of the allocations that follow.
    subject
        What needs them, with its sizes, such as ``"The fit of 6,000 parameters"``.
    remedy
        A sentence that says how to need less.
    min_checked_bytes
        A smaller `byte_count` is accepted without reading the memory in use.
    """
    if byte_count < min_checked_bytes:
        return
    limit = get_memory_limit()
    available = max(limit - _read_resident_bytes(), 0)
    if byte_count > available:
        raise InputError(
            f"{subject} needs about {_format_bytes(byte_count)} of memory, but only "
            f"{_format_bytes(available)} of the limit of {_format_bytes(limit)} "
            f"are left. {remedy} The environment variable {LIMIT_VARIABLE} sets the limit in GB."
        )


def _format_bytes(byte_count: float) -> str:
    gigabytes = byte_count / BYTES_PER_GB
    return f"{gigabytes:,.2f} GB" if gigabytes >= 1 else f"{1000 * gigabytes:.0f} MB"


def get_memory_limit() -> float:
    """Return the bytes that this process may use: as the user set them, or else as the system."""
    if not (text := os.environ.get(LIMIT_VARIABLE)):
        return _read_system_limit()
    with suppress(ValueError):
        if float(text) > 0:
            return float(text) * BYTES_PER_GB
    raise InputError(f"{LIMIT_VARIABLE} must be a positive number of GB, not {text!r}.")


@cache
def _read_system_limit() -> float:
    """Return the lowest of the physical memory and the limits of ulimit and of control groups."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _list_cgroup_limit_files():
        with suppress(OSError, ValueError):  # "max" means no limit
            limits.append(int(path.read_text()))
    return min(limit for limit in limits if limit > 0)


def _list_cgroup_limit_files() -> list[Path]:
    """Return the limit files of the process's control groups and their parents, version 1 or 2."""
    paths = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in ("", "memory"):
                name = "memory.limit_in_bytes" if controller else "memory.max"
                relative = Path(group.lstrip("/"))
                paths += [
                    CGROUP_ROOT / controller / p / name for p in (relative, *relative.parents)
                ]
    return paths


def _read_resident_bytes() -> int:
    """Return the memory that the process holds, or 0 if the system does not report it."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0
