"""The handling of arguments that all writers share."""

import pytest

import hepunfold as hu
from tests.outputs.example_results import unfold_with_latin1_label


@pytest.mark.parametrize("writer", ["write_csv", "write_json", "write_hepdata", "write_report"])
def test_writer_rejects_object_that_is_not_a_result(writer, tmp_path):
    with pytest.raises(hu.InputError, match="must be a Result"):
        getattr(hu, writer)(hu.Response([[80, 20], [20, 80]]), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("writer", ["write_csv", "write_json", "write_report"])
def test_writer_produces_valid_utf8_for_latin1_label(writer, tmp_path):
    getattr(hu, writer)(unfold_with_latin1_label(), tmp_path / "out")
    assert (tmp_path / "out").read_text(encoding="utf-8")
