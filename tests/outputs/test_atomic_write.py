import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import uproot

import hepunfold as hu
from hepunfold.outputs.atomic_write import atomic_write, check_writable

TIMEOUT_SECONDS = 170
# The delay in os.replace simulates a network file system, so that the saves overlap.
SAVE_SCRIPT = """
import os, sys, time
import hepunfold as hu

response = hu.Response([[80, 20], [20, 80]], truth=[125, 125])
save, replace_file = hu.save, os.replace
os.replace = lambda *paths: (time.sleep(0.3), replace_file(*paths))
print("ready", flush=True)
sys.stdin.read()
save(response, sys.argv[1])
"""
KILLED_WRITER_SCRIPT = """
import os, sys
from hepunfold.outputs.atomic_write import atomic_write

with atomic_write(sys.argv[1]) as temporary_path:
    temporary_path.write_text("partial")
    os._exit(9)
"""


def read_directory(directory):
    """Return the content of each file, and None for each subdirectory, by relative path."""
    return {
        str(path.relative_to(directory)): path.read_text() if path.is_file() else None
        for path in directory.rglob("*")
    }


@pytest.mark.parametrize(
    ("injected_error", "expected_type"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (OSError(errno.ENOSPC, "No space left on device"), hu.InputError),
    ],
)
@pytest.mark.parametrize("name", ["old.txt", "new.txt", "new/directory/new.txt"])
def test_failed_write_changes_nothing(tmp_path, injected_error, expected_type, name):
    (tmp_path / "old.txt").write_text("old")
    with pytest.raises(expected_type), atomic_write(tmp_path / name) as temporary_path:
        temporary_path.write_text("partial")
        raise injected_error
    assert read_directory(tmp_path) == {"old.txt": "old"}


def test_write_preserves_symlink_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    with atomic_write(link) as temporary_path:
        temporary_path.write_text("new")
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o640)


def test_directory_write_deletes_only_obsolete_files(tmp_path):
    for name in ("notes", "table1", "table2"):
        (tmp_path / name).write_text("old")
    with atomic_write(tmp_path, obsolete_files=tmp_path.glob("table*")) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / "table1").write_text("new")
    assert read_directory(tmp_path) == {"notes": "old", "table1": "new"}


def test_commit_completes_after_interrupt_between_renames(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).write_text("old")

    def rename_then_interrupt(source, target):
        monkeypatch.undo()
        os.replace(source, target)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", rename_then_interrupt)
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path) as temporary_path:
        temporary_path.mkdir()
        for name in "ab":
            (temporary_path / name).write_text("new")
    assert read_directory(tmp_path) == {"a": "new", "b": "new"}


def test_concurrent_write_is_not_overwritten(tmp_path):
    target = tmp_path / "file"
    with (
        pytest.raises(hu.InputError, match="Another process"),
        atomic_write(target) as temporary_path,
    ):
        temporary_path.write_text("this process")
        target.write_text("other process")
    assert read_directory(tmp_path) == {"file": "other process"}


@pytest.mark.parametrize(
    ("name", "is_directory"), [(".", False), ("file", True), ("file/child", False)]
)
def test_check_writable_rejects_wrong_file_type(tmp_path, name, is_directory):
    (tmp_path / "file").write_text("old")
    with pytest.raises(hu.InputError, match="Cannot write"):
        check_writable(tmp_path / name, is_directory=is_directory)


def test_threads_lose_no_update(tmp_path):
    target = tmp_path / "new" / "log"

    def append_line(number):
        with atomic_write(target) as temporary_path:
            old_text = target.read_text() if target.exists() else ""
            time.sleep(0.002)
            temporary_path.write_text(f"{old_text}{number}\n")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(append_line, range(80)))
    assert sorted(map(int, target.read_text().split())) == list(range(80))
    assert list(target.parent.iterdir()) == [target]


def test_processes_lose_no_saved_object(tmp_path):
    target, names = tmp_path / "shared.root", ["job0", "job1", "job2"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, "-c", SAVE_SCRIPT, f"{target}:{name}"], **options)
        for name in names
    ]
    first_lines = [process.stdout.readline() for process in processes]
    for process in processes:
        process.stdin.close()
        process.stdout.close()
    assert [process.wait(TIMEOUT_SECONDS) for process in processes] == [0] * 3
    assert first_lines == ["ready\n"] * 3
    with uproot.open(target) as file:
        assert sorted(file.keys(recursive=False, cycle=False)) == names
    assert list(tmp_path.iterdir()) == [target]


def test_write_removes_files_of_killed_writer_only(tmp_path):
    command = [sys.executable, "-c", KILLED_WRITER_SCRIPT, tmp_path / "file"]
    assert subprocess.run(command, timeout=TIMEOUT_SECONDS).returncode == 9
    assert "partial" in read_directory(tmp_path).values()

    with atomic_write(tmp_path / "other") as other_path:
        other_path.write_text("other")
        with atomic_write(tmp_path / "file") as temporary_path:
            temporary_path.write_text("new")

    assert read_directory(tmp_path) == {"file": "new", "other": "other"}
