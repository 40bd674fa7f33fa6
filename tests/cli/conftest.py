import warnings

import pytest
import uproot
from click.testing import CliRunner

from hepunfold.cli import main
from tests.cli.example_inputs import (
    ACCEPTANCE,
    BACKGROUND,
    DATA,
    DATA_COV,
    FAKES,
    MEASURED,
    MIGRATION,
    PROBABILITIES,
    TRUTH,
    build_histogram,
)


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """A function that runs a command in `tmp_path`, checks its status and returns its output."""
    monkeypatch.chdir(tmp_path)

    def invoke_main(*arguments, exit_status=0):
        with warnings.catch_warnings(action="default"):
            outcome = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert outcome.exit_code == exit_status, outcome.output
        return outcome.output

    return invoke_main


@pytest.fixture
def input_files(tmp_path):
    """The files mc.root and data.root in `tmp_path`."""
    contents_by_key = {
        "nominal/migration": MIGRATION,
        "jesUp/migration": 1.03 * MIGRATION,
        "jesDown/migration": 0.98 * MIGRATION,
        "shower/migration": 0.95 * MIGRATION,
        "nominal/bkg": BACKGROUND,
        "shower/bkg": 2 * BACKGROUND,
        "gen": TRUTH,
        "reco": MEASURED,
        "misses": TRUTH - MIGRATION.sum(0),
        "fakes": FAKES,
        "efficiency": MIGRATION.sum(0) / TRUTH,
        "acceptance": ACCEPTANCE,
        "p": PROBABILITIES,
        "p_low": 0.95 * PROBABILITIES,
        "transposed": MIGRATION.T,
    }
    with uproot.recreate(tmp_path / "mc.root") as file:
        for key, contents in contents_by_key.items():
            file[key] = build_histogram(contents)
        file["note"] = "a string"
    with uproot.recreate(tmp_path / "data.root") as file:
        file["data"], file["cov"] = build_histogram(DATA), build_histogram(DATA_COV)
