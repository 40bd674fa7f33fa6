import json

import pytest
import uproot

import hepunfold as hu
from hepunfold.outputs.redaction import redact_paths


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/user/mc.root:jets/pt", "mc.root:jets/pt"),
        ("/home/user/my data/mc.root", "mc.root"),
        ("file:///home/user/mc.root", "mc.root"),
        ("/tmp/user/submission/", "submission"),
        ("fill.py --in=/data/user/a.root -o /tmp/b.root", "fill.py --in=a.root -o b.root"),
        ("https://user:p@ss@example.org/a.root:h", "https://example.org/a.root:h"),
        ("root://example.org//store/a.root?authz=token", "root://example.org//store/a.root"),
    ],
)
def test_private_details_are_removed(text, expected):
    assert redact_paths({"key": [text]}) == {"key": [expected]}


@pytest.mark.parametrize(
    "text", ["data/mc.root:/gen", "/TTTo2L2Nu/RunII/NANOAODSIM", "/GeV", "pt / 1000", "a /1.5", "/"]
)
def test_other_strings_are_unchanged(text):
    assert redact_paths(text) == text


def test_files_with_one_name_keep_their_checksums():
    checksums = {"/tmp/a/mc.root": "1", "/tmp/b/mc.root": "2"}
    assert redact_paths(checksums) == {"mc.root": "1", "mc.root (2)": "2"}


def test_save_redacts_provenance(tmp_path):
    provenance = {"inputs": [str(tmp_path / "mc.root"), "https://user:password@example.org/a.root"]}
    hu.save(hu.Response([[8, 2], [2, 8]]), tmp_path / "out.root", provenance=provenance)
    with uproot.open(tmp_path / "out.root") as file:
        inputs = json.loads(file["hepunfold"])["provenance"]["inputs"]
    assert inputs == ["mc.root", "https://example.org/a.root"]
    assert bytes(tmp_path) not in (tmp_path / "out.root").read_bytes()
