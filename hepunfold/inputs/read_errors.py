"""Name the cause of a failure to read a local or remote ROOT file."""

import re
from urllib.parse import urlsplit

from hepunfold.errors import InputError

MAX_CAUSE_LENGTH = 200  # characters of a library's exception that an error message quotes
EXTRA_BY_SCHEME = {"http": "http", "https": "http", "root": "xrootd", "roots": "xrootd"}

_URL_CREDENTIALS_PATTERN = re.compile(r"(?<=://)[^/\s]*@")


def convert_read_error(path: str, error: Exception) -> InputError:
    """Return the error to raise for `error`, which uproot raised while it read `path`."""
    return InputError(_URL_CREDENTIALS_PATTERN.sub("", _describe_failure(path, error)))


def _describe_failure(path: str, error: Exception) -> str:
    causes = _list_causes(error)
    detail = f"{type(error).__name__}: {_summarize_error(error)}"
    scheme = urlsplit(path).scheme if "://" in path else ""
    # fsspec raises a ValueError for a protocol that no installed package registers.
    if any(isinstance(cause, ImportError) for cause in causes) or "Protocol not known" in detail:
        if extra := EXTRA_BY_SCHEME.get(scheme):
            return f"{path!r} needs the extra {extra}: pip install 'hepunfold[{extra}]'. ({detail})"
        return f"{path!r} needs a package that is not installed. ({detail})"
    for cause in causes:
        if isinstance(status := getattr(cause, "status", None), int):
            return (
                f"The server answered with HTTP status {status} for {path!r}. "
                "Check the URL and your access to it."
            )
    if isinstance(causes[-1], FileNotFoundError):
        suffix = " (HTTP status 404)" if scheme.startswith("http") else ""
        return f"{path!r} was not found{suffix}. Check the path."
    # uproot itself raises an OSError without errno for a file that is too short.
    for cause in causes:
        if isinstance(cause, OSError) and (scheme or cause.errno is not None):
            remedy = "the URL, your access and the network" if scheme else "its permissions"
            return (
                f"{path!r} cannot be accessed. Check {remedy}. "
                f"({type(causes[-1]).__name__}: {_summarize_error(causes[-1])})"
            )
    return (
        f"{path!r} cannot be read: it is not a ROOT file, or is truncated, or was never closed. "
        f"Copy or write it again. ({detail})"
    )


def _list_causes(error: BaseException) -> list[BaseException]:
    """Return `error` and the exceptions that it was raised from, outermost first."""
    return [error, *_list_causes(error.__cause__)] if error.__cause__ else [error]


def _summarize_error(error: BaseException) -> str:
    text = _URL_CREDENTIALS_PATTERN.sub("", str(error))
    return " ".join(text.split())[:MAX_CAUSE_LENGTH]
