"""Run the tutorials, and the examples in the README and the manual, each in a new process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]
EXAMPLE_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]

pytestmark = pytest.mark.slow


def assert_script_succeeds(script, working_directory):
    environment = os.environ | {"MPLBACKEND": "agg"}
    process = subprocess.run(
        [sys.executable, script],
        cwd=working_directory,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-3000:]


@pytest.mark.parametrize(
    "script", sorted(REPOSITORY.glob("tutorials/*.py")), ids=lambda path: path.stem
)
def test_tutorial_runs(script, tmp_path):
    assert_script_succeeds(script, tmp_path)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE_PATTERN.search(page.read_text("utf-8"))],
    ids=lambda path: path.stem,
)
def test_manual_examples_run(page, tmp_path):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(EXAMPLE_PATTERN.findall(page.read_text("utf-8"))), "utf-8")
    assert_script_succeeds(script, tmp_path)
