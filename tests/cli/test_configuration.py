"""A YAML configuration means what it says, or is refused before the work starts."""

from pathlib import Path

import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.systematics import BUILTIN_SOURCES
from tests.fixtures import run_command  # noqa: F401  # overrides that of conftest.py

BACKGROUND = "{qcd: in.root:qcd}"


def get_systematic_errors(result):
    errors = result["uncertainties"]
    return {name: errors[name] for name in errors.keys() - BUILTIN_SOURCES}


@pytest.mark.parametrize(
    ("up_key", "down_key", "pattern"),
    [
        ("jesUp", "jesDown", "*"),
        ("jesUp", "jesDown", "jes*"),
        ("JESup", "JESdown", "*"),
        ("jesUp_2018", "jesDown_2018", "*"),
        ("jes_UP", "jes_DN", "*"),
        ("jes_plus", "jes_minus", "*"),
    ],
)
def test_up_and_down_variations_are_paired(run_analysis, read_result, up_key, down_key, pattern):
    """A pattern that matches an up and a down variation gives one two-sided systematic."""
    with uproot.open("in.root") as source, uproot.recreate("varied.root") as target:
        target[up_key], target[down_key] = source["raised"], source["lowered"]
    explicit = "{jes: {response: {up: in.root:raised, down: in.root:lowered}}}"
    expected = get_systematic_errors(read_result(run_analysis(systematics=explicit)))["jes"]
    outcome = run_analysis(systematics=f'{{jes: {{response: "varied.root:{pattern}"}}}}')
    errors = get_systematic_errors(read_result(outcome))
    assert len(errors) == 1, sorted(errors)
    assert_allclose(*errors.values(), expected)


@pytest.mark.parametrize(("word", "expected"), [("off", []), ("No", []), ("ON", ["non_closure"])])
def test_uncertainty_accepts_yaml_booleans(run_analysis, read_result, word, expected):
    outcome = run_analysis(studies=f"{{non_closure: {{uncertainty: {word}}}}}")
    assert list(get_systematic_errors(read_result(outcome))) == expected


def test_background_scale_of_ten_is_refused(run_analysis, assert_refused):
    """`scale: {qcd: 10}` is not applied as a 1000% uncertainty; the error suggests 10%."""
    outcome = run_analysis(background=BACKGROUND, systematics="{rate: {scale: {qcd: 10}}}")
    assert_refused(outcome, "%|fraction|relative")


@pytest.mark.parametrize(
    ("title", "pattern"),
    [
        pytest.param("Z #rightarrow #mu#mu", "comment|quot", id="comment"),
        pytest.param(r'"$\tau$, $\eta$"', "escape|backslash|quot", id="escape"),
    ],
)
def test_title_altered_by_yaml_is_refused(run_analysis, assert_refused, title, pattern):
    """A title that YAML truncates at ' #', or in which it decodes escapes, is refused."""
    assert_refused(run_analysis(title=title), pattern)


def test_infinite_edge_is_accepted(run_analysis, read_result):
    """`.inf` as the last edge gives the same result as np.inf does in Python."""
    edges = [0, 10, 20, 40, np.inf]
    response = hu.Response.empty(edges, edges).fill_from("in.root:mc", measured="reco", truth="gen")
    data = hu.Spectrum(edges).fill_from("in.root:observed", "reco")
    outcome = run_analysis(
        binning="[0, 10, 20, 40, .inf]",
        response="{files: in.root:mc, measured: reco, truth: gen}",
        data="{files: in.root:observed, values: reco}",
    )
    assert_allclose(read_result(outcome)["value"], hu.Unfolder(response, "ibu").unfold(data).values)


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        pytest.param(
            {"data": "{files: in.root:observed, values: reco, cut: 'reco >'}"},
            "expression",
            id="expression_syntax",
        ),
        pytest.param(
            {"data": "{files: in.root:observed, values: sqroot(reco)}"},
            "sqroot",
            id="expression_function",
        ),
        pytest.param(
            {"result": "{keywords: {cmenergy: 13000}}", "outputs": "{hepdata: submission}"},
            "cmenergy",
            id="hepdata_keyword",
        ),
        pytest.param(
            {"background": BACKGROUND, "systematics": "{rate: {scale: {wjets: 10%}}}"},
            "wjets",
            id="scale_target",
        ),
    ],
)
def test_check_reports_errors_of_full_run(run_analysis, assert_refused, overrides, pattern):
    """--check refuses every configuration error that needs no input file to be detected."""
    assert_refused(run_analysis(**overrides), pattern)
    assert_refused(run_analysis("--check", **overrides), pattern)


TREE_INPUTS = {
    "binning": "{pt: [0, 10, 20, 40, 100]}",
    "response": "{files: in.root:mc, measured: reco, truth: gen}",
    "data": "{files: in.root:observed, values: reco}",
}


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"data": "{files: in.root:observed, values: rceo}"}, "branch"),
        ({"data": "{files: in.root:observed, values: [reco, reco]}"}, "expression"),
        ({"data": "{files: in.root:absent, values: reco}"}, "absent"),
        ({"data": "in.root:daat"}, "daat"),
        ({"response": "{files: in.root:mc, measured: reco}"}, "truth"),
        ({"binning": "[0, 20, 10]"}, "edges"),
        ({"binning": "[0, 20, nan]"}, "nan"),
        ({"method": "{ibu: {iterations: many}}"}, "iterations"),
        ({"studies": "{closure: {level: 95}}"}, "level"),
        ({"studies": "{coverage: {toys: 0}}"}, "toys"),
        ({"studies": "{stress: {tolerance: high}}"}, "tolerance"),
        ({"studies": "{compare: {methods: [svt]}}"}, "svt"),
        ({"studies": "{non_closure: {uncertainty: maybe}}"}, "true or false"),
        ({"systematics": "{jes: {response: {measured: 1.01 * rceo}}}"}, "branch"),
        ({"options": "{errors: none}", "studies": "{non_closure: {uncertainty: on}}"}, "errors"),
        ({"systematics": "{jes: {group: a}}"}, "varies nothing"),
        ({"systematics": "{jes: {response: in.root:raised, only: a}}"}, "only"),
        ({"systematics": "{jesUp: in.root:raised, jesDn: in.root:lowered}"}, "independent"),
        ({"systematics": "{lumi: {scale: 1.05}}"}, "105%"),
        ({"result": "{luminosity: {value: 140, uncertainty: 0.83}}"}, r"0\.83%"),
        ({"result": "{keywords: {cmenergies: 13 TeV}}"}, "GeV"),
        ({"result": "{project: eta}"}, "eta"),
        ({"outputs": "{plot: spectrum.gif}"}, "gif"),
        ({"outputs": "{report: yes}"}, "path"),
        ({"outputs": "{csv: in.root}"}, "one of the inputs"),
        ({"response": "[in.root:migration, in.root:migration]"}, "counted twice"),
    ],
)
def test_check_finds_errors_in_inputs_and_options(run_analysis, assert_refused, overrides, pattern):
    assert_refused(run_analysis("--check", **TREE_INPUTS | overrides), pattern)


@pytest.mark.parametrize(
    "overrides",
    [
        {"method": "[ibu, invert, bin_by_bin, svd, tikhonov, ids, gp, wiener_svd, profile]"},
        {"measured_binning": "[0, 5, 10, 15, 20, 30, 40, 100]", "method": "[invert, bin_by_bin]"},
        {"systematics": "{jes: {response: [in.root:raised, in.root:lowered]}}"},
        {"response": "{files: in.root:mc, measured: reco, truth: gen, flow: on}"},
        {"binning": "{pt: [0, 10, 20, 40, .inf], mask: {pt: [40, .inf]}}"},
        {"cov": "cov.npy"},
        {"data": "in.root:data", "background": "in.root:qcd", "options": "{prior: in.root:gen}"},
        {"response": "in.root:migration", "systematics": "{a: {data: {values: 1.01 * reco}}}"},
        {"method": "profile", "outputs": "{histfactory: workspace.json}"},
        {"background": "{files: in.root:observed, values: reco, scale: 0.01}"},
        {"result": "{normalize: on}", "outputs": "{hepdata: out, plot: a.png, report: a.html}"},
    ],
)
def test_check_accepts_valid_trees_and_writes_nothing(run_analysis, overrides):
    np.save("cov.npy", np.diag([1300.0, 900, 1000, 700]))
    outcome = run_analysis("--check", **TREE_INPUTS | overrides)
    assert outcome.exit_code == 0, outcome.stderr
    assert {path.name for path in Path().iterdir()} == {"analysis.yaml", "cov.npy", "in.root"}


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"title": "Run #2"}, "'#2' as a comment"),
        ({"title": "Yield by # of jets"}, "comment"),
        ({"title": "#mu pairs"}, "comment"),
        ({"result": "\n  units: #mub"}, "comment"),
        ({"result": "\n  keywords:\n    phrases:\n      - Z #rightarrow ee"}, "comment"),
        ({"binning": "\n  pt:\n    edges: [0, 100]\n    label: Jet #eta"}, "comment"),
        ({"title": r'"$\nu$"'}, "single quotes"),
        ({"title": r'"$\Lambda$"'}, "single quotes"),
        ({"title": r'"$\mu$"'}, "single quotes"),
        ({"title": r'"$\xi$"'}, "single quotes"),
        ({"title": r'"$a\ b$"'}, "single quotes"),
        ({"title": r'"\\\tau"'}, "single quotes"),
        ({"predictions": r'{"$\alpha_s$": simulation}'}, "single quotes"),
        ({"result": "\n  density:\xa0true"}, "line 6.*non-breaking"),
        ({"result": "\n\xa0\xa0density: true"}, "non-breaking"),
        ({"title": "Jets\xa0# comment"}, "non-breaking"),
    ],
)
def test_text_altered_by_yaml_is_refused(run_analysis, assert_refused, overrides, pattern):
    assert_refused(run_analysis(**overrides), pattern)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("Z mass # a comment", "Z mass"),
        ("'Z #rightarrow #mu#mu' #comment", "Z #rightarrow #mu#mu"),
        (r"'$\tau$'", r"$\tau$"),
        (r"$\tau$, d#sigma", r"$\tau$, d#sigma"),
        (r'"$\\tau$ \"\u03b7\""', '$\\tau$ "\u03b7"'),
        ("13\xa0TeV", "13\xa0TeV"),
    ],
)
def test_text_is_preserved(run_analysis, read_result, source, expected):
    result = read_result(run_analysis(title=source, seed="1 #comment"))
    assert result["settings"]["provenance"]["configuration"]["title"] == expected


def test_output_set_to_off_is_not_written(run_analysis):
    assert run_analysis(outputs="{json: result.json, csv: off, report: no}").exit_code == 0
    assert {path.name for path in Path().iterdir()} == {"analysis.yaml", "in.root", "result.json"}


@pytest.mark.parametrize(("up", "down"), [("Up", "Down"), ("UP", "dn"), ("plus", "minus")])
def test_direction_keys_accept_usual_spellings(run_analysis, read_result, up, down):
    def run_with_variations(variations):
        outcome = run_analysis(systematics=f"{{jes: {{response: {variations}}}}}")
        return read_result(outcome)["shifts"]

    expected = run_with_variations("[in.root:raised, in.root:lowered]")
    assert run_with_variations(f"{{{down}: in.root:lowered, {up}: in.root:raised}}") == expected


def test_background_scale_above_one_is_accepted_as_percentage(run_analysis, read_result):
    def compute_errors(scale):
        systematics = f"{{rate: {{scale: {{qcd: {scale}}}}}}}"
        outcome = run_analysis(method="invert", background=BACKGROUND, systematics=systematics)
        return np.array(read_result(outcome)["uncertainties"]["rate"])

    assert_allclose(compute_errors("150 %"), 15 * compute_errors("0.1"))


def test_variation_with_more_samples_inherits_nominal_scale(run_analysis, read_result):
    """The two halves of the nominal sample, at the nominal scale, shift nothing."""
    with uproot.open("in.root") as source, uproot.recreate("half.root") as target:
        target["a"] = target["b"] = source["migration"].to_hist() * 0.5
    outcome = run_analysis(
        response="{migration: in.root:migration, truth: in.root:gen, scale: 0.5}",
        systematics="{split: {response: {up: [half.root:a, half.root:b]}}}",
    )
    assert_allclose(read_result(outcome)["uncertainties"]["split"], 0, atol=1e-9)


@pytest.mark.parametrize(
    "response",
    [
        "[{migration: in.root:migration, scale: 0.5}, in.root:lowered]",
        "{files: in.root:mc, measured: reco, truth: gen, scale: 0.5}",
    ],
)
def test_variation_with_ambiguous_scale_is_refused(run_analysis, assert_refused, response):
    overrides = {"response": response, "systematics": "{jes: in.root:raised}"}
    assert_refused(run_analysis(**TREE_INPUTS | overrides), "scale")
