"""The keys of the latest file format. A change needs a new format version and a migration."""

import json
from pathlib import Path

import pytest

import hepunfold as hu

SAVED_DIRECTORY = Path(__file__).parents[1] / "data" / "saved"
EXPECTED_KEYS = SAVED_DIRECTORY / "keys.json"


def list_key_paths(record, prefix=""):
    """Return the path of every key in a record, with `*` for a list index."""
    if isinstance(record, dict):
        children = record.items()
    elif isinstance(record, list | tuple):
        children = [("*", item) for item in record]
    else:
        children = []
    paths = {path for key, child in children for path in list_key_paths(child, f"{prefix}/{key}")}
    return sorted(paths) or [prefix]


@pytest.mark.parametrize("path", sorted(SAVED_DIRECTORY.glob("*.root")), ids=lambda path: path.stem)
def test_to_record_writes_pinned_keys(path):
    expected = json.loads(EXPECTED_KEYS.read_text())[path.stem]
    assert list_key_paths(hu.load(path).to_record()) == expected
