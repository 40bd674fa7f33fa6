"""Run the examples in docstrings. Only modules with examples are imported, as some need ROOT."""

import doctest
from importlib import import_module
from pathlib import Path

import pytest

import hepunfold

PACKAGE_DIRECTORY = Path(hepunfold.__file__).parent
MODULE_NAMES = [
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    if ">>>" in path.read_text("utf-8")
]


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_docstring_examples_pass(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(import_module(module_name.removesuffix(".__init__")))
    assert results.attempted > 0
    assert results.failed == 0
