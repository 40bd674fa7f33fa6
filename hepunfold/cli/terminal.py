"""Print progress, warnings and errors to a terminal or a batch log."""

import logging
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import click

from hepunfold.errors import HepunfoldError, InputError
from hepunfold.outputs.redaction import remove_credentials
from hepunfold.progress import pause_progress, report_progress

EXIT_FIT_FAILED = 1  # also used when memory is exhausted
EXIT_INVALID_INPUT = 2
EXIT_STUDY_FAILED = 3
EXIT_INTERRUPTED = 130  # the shell's convention: 128 + SIGINT

# All except the newline. Names from input files could otherwise inject terminal escape sequences.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def print_message(message: str, *, to_stderr: bool = False) -> None:
    """Print `message` without credentials, and with a question mark for each control character."""
    with pause_progress():
        click.echo(CONTROL_CHARACTERS.sub("?", remove_credentials(message)), err=to_stderr)


class _MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(self.format(record), to_stderr=True)


@contextmanager
def show_progress(description: str, verbose: bool = False) -> Iterator[None]:
    """Declare the outermost task of a command. If `verbose`, print INFO log messages too."""
    with ExitStack() as stack:
        if verbose:
            logger, handler = logging.getLogger("hepunfold"), _MessageHandler()
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, handler)
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
        with report_progress(description):
            yield


@contextmanager
def report_errors() -> Iterator[None]:
    """Print each distinct warning once, and convert exceptions to a message and an exit status."""
    printed_warnings: set[str] = set()

    def print_warning(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in printed_warnings:
            printed_warnings.add(str(message))
            print_message(f"Warning: {message}", to_stderr=True)

    # Batch systems send SIGTERM. As a KeyboardInterrupt, it lets temporary files be deleted.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = print_warning
            yield
    except InputError as error:
        _exit_with_error(str(error), EXIT_INVALID_INPUT)
    except HepunfoldError as error:
        _exit_with_error(str(error), EXIT_FIT_FAILED)
    except MemoryError:
        _exit_with_error("Out of memory. Use fewer bins, samples or variations.", EXIT_FIT_FAILED)
    except KeyboardInterrupt:
        _exit_with_error("Interrupted. No file was partially written.", EXIT_INTERRUPTED)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _exit_with_error(message: str, exit_status: int) -> NoReturn:
    print_message(f"Error: {message}", to_stderr=True)
    sys.exit(exit_status)
