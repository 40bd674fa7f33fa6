"""Replace a file or directory atomically: write to a temporary path, then rename it."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock

from hepunfold.errors import InputError
from hepunfold.typing import FilePath

type _Rename = tuple[Path, Path]  # source, target

LOCK_FILE_MODE = 0o666  # every user who can write to a shared directory must be able to lock


class WriteError(InputError, OSError):
    """A write failed, and the target is unchanged."""


@contextmanager
def atomic_write(path: FilePath, obsolete_files: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a temporary path, whose file or directory is renamed to `path` on success.

    Missing parent directories are created. If `path` is an existing directory, the new files are
    moved into it, `obsolete_files` are deleted, and its other files are preserved.

    The block holds a lock on `path`, so it can read the old content and extend it while other
    threads and processes wait. `obsolete_files` is iterated under that lock.
    """
    with (
        _resolve_target(path) as target,
        _create_parents(target),
        _lock_target(target),
        _create_temporary_directory(target) as temporary_directory,
    ):
        initial_signature = _get_file_signature(target)
        temporary_path = temporary_directory / target.name
        yield temporary_path
        renames = _prepare_renames(temporary_path, target)
        if _get_file_signature(target) != initial_signature:  # a program that does not lock
            raise OSError("Another process modified it during the write")
        deletions = {file.resolve() for file in obsolete_files} - {file for _, file in renames}
        try:
            _commit_changes(renames, deletions)
        except KeyboardInterrupt, SystemExit:
            # A partial commit would leave a directory with both old and new files.
            _commit_changes([rename for rename in renames if rename[0].exists()], deletions)
            raise


def check_writable(path: FilePath, *, is_directory: bool = False) -> None:
    """Raise a `WriteError` if `atomic_write` would fail at `path`. Nothing is created."""
    with _resolve_target(path) as target, tempfile.TemporaryFile(dir=_find_directory(target)):
        _check_file_type(target, is_directory)


@contextmanager
def _resolve_target(path: FilePath) -> Iterator[Path]:
    """Yield the resolved `path`, and convert an `OSError` in the block to a `WriteError`."""
    target = Path(path).expanduser().resolve()
    try:
        if "://" in os.fspath(path):
            raise OSError("It is not a local path")
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError("It is read-only")
        yield target
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(
            f"Cannot write {os.fspath(path)!r}: {error.strerror or error}. It is unchanged. "
            "Check the disk space and permissions, or choose another path."
        ) from error


@contextmanager
def _create_parents(target: Path) -> Iterator[None]:
    """Create the missing parents of `target`, and remove those that are empty after a failure."""
    missing_parents = list(takewhile(lambda parent: not parent.exists(), target.parents))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        with suppress(OSError):
            for parent in missing_parents:
                parent.rmdir()
        raise


@contextmanager
def _lock_target(target: Path) -> Iterator[None]:
    """Wait for the exclusive lock on `target`. The kernel releases it if the process is killed."""
    is_parent_writable = os.access(target.parent, os.W_OK)
    directory = target.parent if is_parent_writable else _find_directory(target)
    lock_file = directory / f"{_format_temporary_prefix(target)}.lock"
    with FileLock(lock_file, mode=LOCK_FILE_MODE):
        try:
            yield
        finally:
            # This is safe before the release: filelock retries if it has locked an unlinked file.
            with suppress(OSError):
                lock_file.unlink()


@contextmanager
def _create_temporary_directory(target: Path) -> Iterator[Path]:
    """Yield a new directory, after removing those of killed writers. Requires the lock."""
    # A rename is atomic only within one file system, and `target` may be a mount point.
    parent, prefix = _find_directory(target), f"{_format_temporary_prefix(target)}-"
    for stale_directory in parent.glob(f"{prefix}*"):
        shutil.rmtree(stale_directory, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as directory:
        yield Path(directory)


def _find_directory(target: Path) -> Path:
    """Return `target` if it is a directory, and otherwise its nearest existing parent."""
    return target if target.is_dir() else next(filter(Path.exists, target.parents))


def _format_temporary_prefix(target: Path) -> str:
    """Return a hidden name for `target`. It is a hash, as file names have a maximum length."""
    return f".hepunfold-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}"


def _check_file_type(target: Path, is_directory: bool) -> None:
    if target.exists() and not (target.is_dir() if is_directory else target.is_file()):
        raise OSError(f"{target.name} is not a {'directory' if is_directory else 'regular file'}")


def _get_file_signature(path: Path) -> tuple[int, int] | None:
    """Return the inode and the modification time, of which a write changes at least one."""
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.is_file() else None


def _prepare_renames(source: Path, target: Path) -> list[_Rename]:
    """Flush the files of `source` to disk, and list the renames that move them to `target`."""
    _check_file_type(target, source.is_dir())
    if source.is_dir():
        child_renames = [
            rename
            for child in source.iterdir()
            for rename in _prepare_renames(child, target / child.name)
        ]
        return child_renames if target.exists() else [(source, target)]
    with source.open("rb+") as stream:
        os.fsync(stream.fileno())  # network file systems report a full disk only here
    if target.exists():
        shutil.copymode(target, source)
    return [(source, target)]


def _commit_changes(renames: list[_Rename], deletions: set[Path]) -> None:
    for source, target in renames:
        source.replace(target)
    for file in deletions:
        file.unlink(missing_ok=True)
