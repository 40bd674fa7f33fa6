from pathlib import Path

import numpy as np
import pytest
import uproot
import yaml
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cli.example_inputs import DATA, build_histogram

pytestmark = pytest.mark.usefixtures("input_files")

MEASUREMENTS = """
response: {migration: mc.root:nominal/migration, truth: mc.root:gen}
systematics:
  lumi: {scale: 3%}
method: ibu
predictions: {Pythia: simulation}
measurements:
  ee:
    data: data.root:data
    systematics: {electron id: {scale: 2%}}
    outputs: ee.root
  mumu: {data: other.root:data, result: {uncertainties: {trigger: 1%}}}
"""


@pytest.fixture
def run_yaml(run_command, tmp_path):
    with uproot.recreate(tmp_path / "other.root") as file:
        file["data"] = build_histogram((DATA * np.linspace(0.5, 0.6, DATA.size)).round())

    def run_text(text, *arguments, **options):
        Path("analysis.yaml").write_text(text)
        return run_command("run", "analysis.yaml", *arguments, **options)

    return run_text


@pytest.mark.slow
def test_derived_results_equal_those_of_python(run_yaml):
    text = (
        MEASUREMENTS
        + """
derive:
  inverse: 1 / (ee - mumu)
  mean: sum(x * ee) / sum(ee)
  log: log(ee / mumu) - mean
  ratio: {expression: ee / mumu, quantity: R}
outputs: {result: out.root, hepdata: hepdata}
"""
    )
    assert "is valid" in run_yaml(text, "--check")
    output = run_yaml(text)
    assert "Result of ibu: R" in output and "'Pythia' is omitted" in output
    ratio, ee, mumu = map(hu.load, ["out.root", "ee.root", "out.root:mumu"])
    assert_allclose(ratio.cov, (ee / mumu).cov)
    assert not ratio.shifts["lumi"].any()
    assert_allclose(ratio.shifts["trigger"], -0.01 * ratio.values)
    centers = np.mean(ee.binning.bounds(), axis=0)
    expected = hu.derive_result(lambda a, b: np.log(a / b) - a @ centers / a.sum(), ee, mumu)
    assert_allclose(hu.load("out.root:log").cov, expected.cov, rtol=1e-6)
    documents = list(yaml.safe_load_all(Path("hepdata/submission.yaml").read_text()))
    assert {item["name"].split(":")[0] for item in documents[1:]} == {
        "inverse",
        "mean",
        "log",
        "ratio",
    }


def test_saved_results_are_joined(run_yaml):
    run_yaml(MEASUREMENTS + "join: [ee, mumu]\noutputs: first.root")
    run_yaml(
        "measurements: {a: 'first.root:ee', b: {load: 'first.root:mumu'}}\n"
        "result: {normalize: true}\njoin: a, b\noutputs: {result: second.root, csv: table.csv}"
    )
    assert_allclose(hu.load("second.root").cov, hu.load("first.root").normalized().cov)


def test_uncertainty_flag_adds_sources(run_command):
    arguments = (
        "--response mc.root:nominal/migration --data data.root:data --method ibu -o out.root"
    )
    run_command(
        "unfold", *arguments.split(), "--uncertainty=a=2%", "--uncertainty=b=mc.root:misses"
    )
    result = hu.load("out.root")
    assert_allclose(result.shifts["a"], 0.02 * result.values)
    assert_allclose(result.shifts["b"], uproot.open("mc.root:misses").values())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "specify 'derive' or 'join'"),
        ("join: [ee, muu]", "Did you mean 'mumu'"),
        ("derive: {r: ee / muu}", "derive.r: Unknown result or axis 'muu'"),
        ("derive: {ee: 2 * mumu}", "already used"),
        ("derive: {r: 'ee[99]'}", "does not exist"),
        ("derive: {r: __import__('os')}", "Unknown function"),
        ("join: [ee]\noutputs: ee.root", "Both ee and the top level"),
        ("join: [ee]\noutputs: {response: r.root}", "in a measurement"),
        ("  tau: {data: data.root:data, free_rates: top}\njoin: [ee]", "tau.free_rates"),
    ],
)
def test_invalid_combination_is_reported_by_check(run_yaml, text, message):
    assert message in run_yaml(MEASUREMENTS + text, "--check", exit_status=2)
