"""The progress display, on a real pseudo-terminal and in a real IPython kernel."""

import logging
import os
import pty
import subprocess
import sys
import termios
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr, suppress
from multiprocessing import get_context
from types import SimpleNamespace

import numpy as np
import pytest

import hepunfold as hu
from hepunfold import progress
from hepunfold.cli import main
from hepunfold.errors import warn
from hepunfold.parallel import map_in_order
from hepunfold.progress import report_progress, track_progress

TIMEOUT_SECONDS = 30
COLUMN_COUNT = 70
REFRESH_SECONDS = 0.002


@contextmanager
def open_terminal():
    """Redirect standard error to a pseudo-terminal, whose output is collected in `text`."""
    controller_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, COLUMN_COUNT))
    terminal = SimpleNamespace(text="")

    def collect_output():
        with suppress(OSError):  # Linux reports the end of the output as an error
            while chunk := os.read(controller_fd, 2**16):
                terminal.text += chunk.decode(errors="replace")

    reader = threading.Thread(target=collect_output)
    reader.start()
    try:
        with open(terminal_fd, "w", encoding="utf-8") as stream, redirect_stderr(stream):
            yield terminal
    finally:
        reader.join()
        os.close(controller_fd)


def wait_for_text(terminal, text):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while text not in terminal.text:
        assert time.monotonic() < deadline, terminal.text
        time.sleep(REFRESH_SECONDS)


def render_screen(text):
    """Return the lines that remain visible after carriage returns have overwritten them."""
    lines = []
    for raw_line in text.split("\n"):
        line = ""
        for part in raw_line.split("\r"):
            line = part + line[len(part) :]
        lines.append(line.rstrip())
    return lines


def run_long_task(_=None):
    progress.DELAY_SECONDS, progress.REFRESH_SECONDS = 0, REFRESH_SECONDS  # for spawned workers
    with report_progress("Inner task"):
        time.sleep(0.3)


@pytest.fixture(autouse=True)
def remove_delay(monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "REFRESH_SECONDS", REFRESH_SECONDS)
    monkeypatch.delenv(progress.ENVIRONMENT_VARIABLE, raising=False)


def test_nested_tasks_are_drawn_and_erased():
    with open_terminal() as terminal, report_progress("Study"):
        wait_for_text(terminal, "00:00 Study")
        for index in track_progress(range(3), "Toys"):
            wait_for_text(terminal, f"Study > Toys {index}/3 |")
            with report_progress("Fit") as task:
                task.advance(index + 1)
                wait_for_text(terminal, f"Fit ({index + 1})")
    assert render_screen(terminal.text) == [""]


def test_line_fits_the_terminal_and_has_no_escape_sequence():
    with open_terminal() as terminal, report_progress("\x1b[31m" + "x" * 200):
        wait_for_text(terminal, "?[31mxxx")
    assert max(map(len, terminal.text.split("\r"))) == COLUMN_COUNT - 1


def test_line_is_erased_after_an_error():
    with open_terminal() as terminal, pytest.raises(hu.FitError):
        for _ in track_progress(range(3), "Toys"):
            wait_for_text(terminal, "Toys")
            raise hu.FitError
    assert render_screen(terminal.text) == [""]


@pytest.mark.filterwarnings("default::hepunfold.UnfoldingWarning")
def test_warning_has_its_own_line(monkeypatch):
    monkeypatch.setattr("warnings.showwarning", lambda text, *_: print(text, file=sys.stderr))
    with open_terminal() as terminal, report_progress("A long description"):
        wait_for_text(terminal, "description")
        warn("Unusual.")
    assert render_screen(terminal.text) == ["Unusual.", ""]


def test_short_job_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", TIMEOUT_SECONDS)
    with open_terminal() as terminal, report_progress("Fit"):
        time.sleep(0.3)
    assert terminal.text == ""


def test_environment_variable_disables_the_display(monkeypatch):
    monkeypatch.setenv("HEPUNFOLD_PROGRESS", "0")
    with open_terminal() as terminal:
        run_long_task()
    assert terminal.text == ""


def test_batch_log_has_no_progress(capfd):
    run_long_task()
    assert capfd.readouterr() == ("", "")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start_method", [None, "fork"])
def test_workers_are_counted_and_draw_nothing(start_method):
    def create_executor():
        if start_method:
            return ProcessPoolExecutor(1, get_context(start_method))
        return ThreadPoolExecutor(1)

    with open_terminal() as terminal, create_executor() as executor:
        map_in_order(run_long_task, range(3), executor, "Toys")
    assert "Toys 2/3" in terminal.text and "Inner task" not in terminal.text


@pytest.mark.slow
def test_spawned_worker_draws_nothing():
    code = (
        "from multiprocessing import get_context; from tests.test_progress import run_long_task; "
        "get_context('spawn').Process(target=run_long_task).start()"
    )
    with open_terminal() as terminal:
        subprocess.run([sys.executable, "-c", code], stderr=sys.stderr, check=True)
    assert terminal.text == ""


def test_repeated_tasks_are_not_logged(caplog):
    with caplog.at_level(logging.INFO, "hepunfold"):
        for _ in track_progress(range(3), "Toys"):
            with report_progress("Fit"):
                pass
    assert caplog.messages == ["Toys"]


def test_unfolder_shows_the_systematics_that_it_reads():
    counts = np.array([[80.0, 10.0], [10.0, 80.0]])

    def generate_systematics():
        for index in range(1, 3):
            yield hu.Systematic(f"scale{index}", response=1.01 * counts)
            wait_for_text(terminal, f"Reading systematics ({index})")

    with open_terminal() as terminal:
        hu.Unfolder(
            hu.Response(counts, truth=[100, 100]), "ibu", systematics=generate_systematics()
        )
    assert render_screen(terminal.text) == [""]


def test_command_shows_its_stages(tmp_path, monkeypatch):
    np.save(tmp_path / "response.npy", [[80.0, 10.0], [10.0, 80.0]])
    np.save(tmp_path / "data.npy", [90.0, 100.0])
    monkeypatch.chdir(tmp_path)
    read_data = hu.Unfolder.read

    def read_after_drawing(*arguments, **options):
        wait_for_text(terminal, "Running")
        return read_data(*arguments, **options)

    monkeypatch.setattr(hu.Unfolder, "read", read_after_drawing)
    arguments = "unfold --response response.npy --data data.npy --method ibu -v"
    with open_terminal() as terminal:
        main(arguments.split(), standalone_mode=False)
    lines = render_screen(terminal.text)
    assert "Method ibu" in lines and not any("00:0" in line for line in lines)


@pytest.mark.slow
def test_notebook_shows_progress_in_the_running_cell():
    manager_module = pytest.importorskip("jupyter_client.manager")
    cells = [
        "import time; from hepunfold import progress; progress.DELAY_SECONDS = 0.1",
        "for _ in progress.track_progress(range(2), 'First'): time.sleep(0.6)",
        "for _ in progress.track_progress(range(2), 'Second'): time.sleep(0.6)",
    ]
    manager, client = manager_module.start_new_kernel()
    outputs = []
    try:
        for cell in cells:
            messages = []
            client.execute_interactive(cell, output_hook=messages.append, timeout=TIMEOUT_SECONDS)
            streams = [message["content"] for message in messages if "text" in message["content"]]
            assert all(stream["name"] == "stdout" for stream in streams), streams
            outputs.append("".join(stream["text"] for stream in streams))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert outputs[0] == "" and "First 1/2" in outputs[1] and "Second 1/2" in outputs[2]
    assert [render_screen(output) for output in outputs] == [[""]] * len(cells)
