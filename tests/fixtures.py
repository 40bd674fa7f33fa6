"""Fixtures for random numbers, ROOT inputs, error messages and the command line."""

import json
import re
import shlex
from contextlib import contextmanager
from pathlib import Path

import hist
import numpy as np
import pytest
import uproot
from click.testing import CliRunner

import hepunfold as hu
from hepunfold.cli import main


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def root_objects():
    """Return the path of the file that data/make_root_objects.py writes."""
    return Path(__file__).parent / "data" / "root_objects.root"


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Make tmp_path the current directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def allow_input_error(tmp_path):
    """Return a context manager that accepts only an InputError whose message matches pattern."""

    @contextmanager
    def check_error(pattern):
        try:
            yield
        except hu.InputError as error:
            message = str(error).replace(str(tmp_path), "")  # tmp_path contains the test's name.
            assert re.search(pattern, message, re.IGNORECASE), message

    return check_error


@pytest.fixture
def run_command(working_directory):
    """Return a function that runs `hepunfold <arguments>` in tmp_path."""

    def invoke_main(arguments):
        return CliRunner().invoke(main, shlex.split(arguments), catch_exceptions=False)

    return invoke_main


@pytest.fixture
def assert_refused(tmp_path):
    """Return a function that asserts exit status 2 and an error message that matches pattern."""

    def check_outcome(outcome, pattern):
        assert outcome.exit_code == 2, outcome.output
        message = outcome.stderr.partition("Error:")[2].replace(str(tmp_path), "")
        assert re.search(pattern, message, re.IGNORECASE), outcome.stderr

    return check_outcome


@pytest.fixture
def analysis_inputs(working_directory):
    """Write in.root with histograms, two shifted migrations and the trees `mc` and `observed`."""
    rng = np.random.default_rng(1)
    axis = hist.axis.Variable([0, 10, 20, 40, 100])
    truth = rng.exponential(25, 40_000)
    measured = truth * rng.normal(1, 0.1, truth.size)
    observed = rng.exponential(25, 4000) * rng.normal(1, 0.1, 4000)
    with uproot.recreate("in.root") as file:
        for key, factor in {"migration": 1, "raised": 1.02, "lowered": 0.98}.items():
            file[key] = hist.Hist(axis, axis).fill(factor * measured, truth)
        file["gen"] = hist.Hist(axis).fill(truth)
        file["data"] = hist.Hist(axis).fill(observed)
        file["qcd"] = hist.Hist(axis).fill(observed[:200])
        file.mktree("mc", {"reco": "f8", "gen": "f8"}).extend({"reco": measured, "gen": truth})
        file.mktree("observed", {"reco": "f8"}).extend({"reco": observed})


@pytest.fixture
def run_analysis(analysis_inputs, run_command):
    """Return a function that runs an IBU analysis of in.root; keywords are YAML text by key."""

    def run_yaml(flags="", **overrides):
        entries = {
            "response": "{migration: in.root:migration, truth: in.root:gen}",
            "data": "in.root:data",
            "method": "ibu",
            "outputs": "{json: result.json}",
        } | overrides
        Path("analysis.yaml").write_text("".join(f"{k}: {v}\n" for k, v in entries.items()))
        return run_command(f"run analysis.yaml {flags}")

    return run_yaml


@pytest.fixture
def read_result(working_directory):
    """Return a function that asserts exit status 0 and parses result.json."""

    def parse_json(outcome):
        assert outcome.exit_code == 0, outcome.stderr
        return json.loads((working_directory / "result.json").read_text())

    return parse_json
