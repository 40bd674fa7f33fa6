"""Remove credentials and absolute paths from the metadata of outputs, which users publish."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from hepunfold.inputs.root_files import split_path

URL_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
URL_QUERY = re.compile(r"""(://[^\s?]*)\?[^\s'"]*""")  # it can hold an access token
# An absolute path as a word of a longer string, such as a command line.
EMBEDDED_PATH = re.compile(r"""(?<![^\s='",(\[])(?:file://)?/[^\s'",)\]]+""")


def remove_credentials(text: str) -> str:
    """Remove the user name, the password and the query from each URL in `text`.

    Examples
    --------
    >>> remove_credentials("https://user:password@example.org/data.root:pt")
    'https://example.org/data.root:pt'
    """
    return URL_QUERY.sub(r"\1", URL_USER_INFO.sub("", text))


def redact_paths(value: Any) -> Any:
    """Return a copy of `value` without credentials, and with file names for absolute paths.

    This applies to all strings in nested dicts and lists. Keys that become equal are numbered.
    """
    if isinstance(value, str):
        return _redact_string(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(redact_paths, value))
    if not isinstance(value, Mapping):
        return value
    redacted_items = {}
    duplicate_counts: Counter[object] = Counter()
    for key, item in value.items():
        unique_key = redacted_key = redact_paths(key)
        while unique_key in redacted_items:
            duplicate_counts[redacted_key] += 1
            unique_key = f"{redacted_key} ({duplicate_counts[redacted_key] + 1})"
        redacted_items[unique_key] = redact_paths(item)
    return redacted_items


def _redact_string(text: str) -> str:
    text = remove_credentials(text)
    if len(EMBEDDED_PATH.findall(text)) <= 1:
        text = _remove_directory(text)  # as a whole, since a directory name can contain spaces
    return EMBEDDED_PATH.sub(lambda match: _remove_directory(match[0]), text)


def _remove_directory(path: str) -> str:
    """Return the file name and the key of an absolute path, and any other string unchanged."""
    local_path = path.removeprefix("file://")
    if not os.path.isabs(local_path):
        return path
    file, key = split_path(local_path)
    top_directory = file.lstrip("/").partition("/")[0]
    # A CMS dataset name and a unit such as "/GeV" start with a slash too.
    has_extension = os.path.splitext(file)[1][1:2].isalpha()
    if not (has_extension or (top_directory and os.path.isdir(f"/{top_directory}"))):
        return path
    return os.path.basename(file.rstrip("/")) + (f":{key}" if key else "")
