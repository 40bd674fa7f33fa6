import json

import numpy as np
import pytest
import uproot
import yaml

import hepunfold as hu
from tests.cli.example_inputs import DATA, EDGES, FAKES, MIGRATION, TRUTH, build_histogram
from tests.theory.test_prediction_files import format_yoda_histogram

pytestmark = pytest.mark.usefixtures("input_files")

INPUTS = """
response: {migration: mc.root:nominal/migration, truth: mc.root:gen, fakes: mc.root:fakes}
data: data.root:data
method: invert
"""
SLOPE = np.array([-100.0, 0, 100])
FIT = """
fit:
  parameters: mass
  templates: {171: templates.root:m171, 172: templates.root:m172, 174: templates.root:m174}
  free_normalization: true
"""


def build_unfolder():
    response = hu.Response(build_histogram(MIGRATION), truth=TRUTH, fakes=FAKES)
    return hu.Unfolder(response, "invert")


@pytest.fixture
def run_yaml(run_command, tmp_path):
    with uproot.recreate(tmp_path / "templates.root") as file:
        for mass in 171, 172, 174:
            file[f"m{mass}"] = build_histogram(TRUTH + (mass - 172.5) * SLOPE)

    def run_text(text, *flags, exit_status=0):
        (tmp_path / "analysis.yaml").write_text(INPUTS + text, "utf-8")
        return run_command("run", "analysis.yaml", *flags, exit_status=exit_status)

    return run_text


def test_chi2_table_equals_python_interface(run_yaml, tmp_path):
    contents_by_key = {"/A/pt": TRUTH / 10, "/A/pt[MUR2]": TRUTH / 9, "/A/pt[MUR0.5]": TRUTH / 11}
    text = "".join(format_yoda_histogram(key, item, EDGES) for key, item in contents_by_key.items())
    (tmp_path / "rivet.yoda").write_text(text, "utf-8")
    output = run_yaml("""
predictions:
  Simulation: simulation
  Rivet: {histogram: rivet.yoda:pt, envelope: MUR*}
  Templates: {histogram: mc.root:gen, replicas: templates.root:m*}
result: {luminosity: {value: 10, uncertainty: 5%}, density: true}
""")
    result = build_unfolder().unfold(DATA).cross_section(10, 0.05).density()
    options = {"scale": 0.1, "density": False, "replicas": "templates.root:m*"}
    for label, prediction in {
        "Simulation": hu.read_prediction(TRUTH / 10, density=False),
        "Rivet": hu.read_prediction("rivet.yoda:pt", envelope="MUR*"),
        "Templates": hu.read_prediction("mc.root:gen", **options),
    }.items():
        (row,) = (line for line in output.splitlines() if line.startswith(label))
        assert row.split()[1] == f"{result.chi2(prediction):.1f}"


def test_prediction_flag_prints_chi2(run_command):
    inputs = ["--response", "mc.root:nominal/migration", "--truth", "mc.root:gen"]
    flags = ["--data", "data.root:data", "--method", "invert", "--prediction", "LO=mc.root:gen"]
    assert "Comparison with predictions" in run_command("unfold", *inputs, *flags)


def test_template_fit_equals_fit_of_function(run_yaml, tmp_path):
    def compute_truth(mass, normalization):
        return normalization * (TRUTH + (mass - 172.5) * SLOPE)

    assert "Fitted parameters" in run_yaml(FIT + "outputs: {fit: fit.json}")
    start = {"mass": 172, "normalization": 1}
    expected = hu.fit_parameters(compute_truth, start, build_unfolder(), DATA)
    document = json.loads((tmp_path / "fit.json").read_text("utf-8"))
    assert document["values"] == pytest.approx(dict(expected.values), abs=1e-3)
    assert document["errors"] == pytest.approx(expected.errors, rel=0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FIT.replace("171:", "light:"), "must be a number"),
        (FIT + "  degree: 3", "do not determine"),
        (FIT + "  fixed: mass", "a value in start"),
        (FIT + "  start: {mas: 172}", "Did you mean 'mass'"),
        ("outputs: {fit: fit.json}", "top-level key 'fit'"),
        ("predictions: {NLO: {histogram: mc.root:gen, envelop: x}}", "Did you mean 'envelope'"),
    ],
    ids=lambda value: value[-12:],
)
def test_check_reports_invalid_keys(text, message, run_yaml):
    assert message in run_yaml(text, "--check", exit_status=2)


def test_variations_of_prediction_are_correlated_in_ratio(run_command, tmp_path):
    contents_by_key = {"/A/a": TRUTH, "/A/a[up]": 1.2 * TRUTH}
    contents_by_key |= {"/A/b": TRUTH / 2, "/A/b[up]": 0.55 * TRUTH}
    text = "".join(format_yoda_histogram(key, item, EDGES) for key, item in contents_by_key.items())
    (tmp_path / "rivet.yoda").write_text(text, "utf-8")
    measurements = {
        name: yaml.safe_load(INPUTS)
        | {"predictions": {"NLO": {"histogram": f"rivet.yoda:{name}", "envelope": "up"}}}
        for name in "ab"
    }
    measurements["b"]["data"] = "mc.root:reco"
    config = {"measurements": measurements, "derive": {"ratio": "a / b"}, "outputs": "out.root"}
    (tmp_path / "analysis.yaml").write_text(yaml.safe_dump(config), "utf-8")
    *_, row = (
        line for line in run_command("run", "analysis.yaml").splitlines() if line[:3] == "NLO"
    )
    expected = hu.load("out.root").chi2([2, 2, 2], np.full((3, 3), 0.2**2))
    assert row.split()[1] == f"{expected:.1f}"
