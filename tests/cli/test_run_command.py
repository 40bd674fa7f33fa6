# ruff: noqa: E501
import json
from pathlib import Path

import hist
import numpy as np
import pytest
import uhi.io.json
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cli.example_inputs import (
    BACKGROUND,
    DATA,
    DATA_COV,
    EDGES,
    FAKES,
    MEASURED,
    MIGRATION,
    TRUTH,
    build_histogram,
)

pytestmark = pytest.mark.usefixtures("input_files")

BASE_CONFIG = """\
response:
  migration: mc.root:nominal/migration
  truth: mc.root:gen
  fakes: mc.root:fakes
data: data.root:data
background:
  qcd: mc.root:nominal/bkg
method: ibu
"""
JES = hu.Systematic("jes", response=(MIGRATION * 1.03, MIGRATION * 0.98))


def write_config(config):
    Path("a.yaml").write_text(config + "\noutputs: out.root\n")
    return "a.yaml"


@pytest.fixture
def run_config(run_command):
    """A function that runs a YAML configuration and returns the main result."""

    def run_and_load(config):
        run_command("run", write_config(config))
        return hu.load("out.root")

    return run_and_load


def build_response():
    return hu.Response(build_histogram(MIGRATION), truth=TRUTH, fakes=FAKES)


def unfold_in_python(*systematics, method="ibu", **options):
    """Return the result of `BASE_CONFIG`, computed with the Python interface."""
    unfolder = hu.Unfolder(
        build_response(), method, background={"qcd": BACKGROUND}, systematics=systematics, **options
    )
    return unfolder.unfold(DATA)


def assert_results_close(result, expected):
    assert_allclose(result.values, expected.values, rtol=1e-9)
    assert result.uncertainties.keys() == expected.uncertainties.keys()
    for name, cov in expected.uncertainties.items():
        assert_allclose(result.uncertainties[name], cov, rtol=1e-7, atol=1e-12 * expected.cov.max())


@pytest.mark.parametrize(
    ("entry", "systematics"),
    [
        ("jes: {response: [mc.root:jesUp/migration, mc.root:jesDown/migration]}", [JES]),
        ("jes: {response: {down: mc.root:jesDown/migration, up: mc.root:jesUp/migration}}", [JES]),
        ("all: {response: mc.root:*/migration, exclude: sh*}", [JES]),
        ("all: {response: mc.root:*/migration, only: [jes*]}", [JES]),
        ("all: {response: {up: mc.root:*Up/migration, down: mc.root:*Down/migration}}", [JES]),
        ("all: varied_*.root:h", [JES]),
        (
            "all: {response: mc.root:*/migration, background: mc.root:*/bkg}",
            [JES, hu.Systematic("shower", response=MIGRATION * 0.95, background=2 * BACKGROUND)],
        ),
        ("rate: {scale: {qcd: 10%}}", [hu.Systematic("rate", scale={"qcd": 0.1})]),
        ("other: {data: mc.root:reco}", [hu.Systematic("other", data=MEASURED)]),
    ],
)
def test_systematics_match_python_interface(run_config, entry, systematics):
    for name, factor in {"jes_up": 1.03, "jes_down": 0.98}.items():
        with uproot.recreate(f"varied_{name}.root") as file:
            file["h"] = build_histogram(MIGRATION * factor)

    result = run_config(f"{BASE_CONFIG}systematics:\n  {entry}")

    assert_results_close(result, unfold_in_python(*systematics))
    assert ("all" in result.groups) == entry.startswith("all")


@pytest.mark.parametrize(
    "entry", ["jes: {response: mc.root:jesUp/migration", "all: {response: mc.root:jes*/migration"]
)
def test_constrain_key_keeps_systematic_out_of_the_fit(run_config, entry):
    config = BASE_CONFIG.replace("method: ibu", "method: profile")
    result = run_config(f"{config}systematics:\n  {entry}, constrain: false}}")
    assert result.diagnostics["unfitted"] == list(result.pulls) != []


def test_additional_methods_are_saved_in_subdirectories(run_config):
    methods = "method:\n  long: {method: ibu, iterations: 20}\n  IBU:\n  invert: {weighted: no}"

    main_result = run_config(BASE_CONFIG.replace("method: ibu", methods))

    assert_results_close(main_result, unfold_in_python(iterations=20))
    assert_results_close(hu.load("out.root:ibu"), unfold_in_python())
    assert_results_close(
        hu.load("out.root:invert"), unfold_in_python(method="invert", weighted=False)
    )


def test_channels_match_python_interface(run_config):
    config = """
channels:
  ee: &ee
    response: {migration: mc.root:nominal/migration, truth: mc.root:gen, fakes: mc.root:fakes}
    data: data.root:data
  mm:
    <<: *ee
    data: mc.root:reco
    cov: data.root:cov
    background: {qcd: mc.root:nominal/bkg}
    systematics: {j: {response: mc.root:*/migration, only: jes*}}
systematics: {lumi: {scale: 0.02}}
method: invert
"""
    unfolder = hu.Unfolder(
        {"ee": build_response(), "mm": build_response()},
        "invert",
        background={"mm": {"qcd": BACKGROUND}},
        systematics=[
            hu.Systematic("jes", response={"mm": JES.response}),
            hu.Systematic("lumi", scale=0.02),
        ],
    )
    expected = unfolder.unfold({"ee": DATA, "mm": MEASURED}, cov={"mm": DATA_COV})
    assert_results_close(run_config(config), expected)


def test_samples_are_summed_with_their_scales(run_config):
    config = """
response:
  - {migration: mc.root:nominal/migration, truth: mc.root:gen, scale: 3}
  - {migration: mc.root:shower/migration, truth: mc.root:gen}
data: data.root:data
background: {histogram: mc.root:nominal/bkg, scale: 0.5}
truth_binning: [0, 2, 4]
method: invert
"""
    nominal_sample = hu.Response(build_histogram(MIGRATION), truth=TRUTH)
    shower_sample = hu.Response(build_histogram(0.95 * MIGRATION), truth=TRUTH)
    response = (3 * nominal_sample + shower_sample).rebin(truth=[0, 2, 4])
    background = build_histogram(BACKGROUND / 2, BACKGROUND / 4)
    expected = hu.Unfolder(response, "invert", background=background).unfold(DATA)
    assert_results_close(run_config(config), expected)


def test_luminosity_and_density_give_differential_cross_section(run_config):
    postprocessing = "result: {luminosity: {value: 50, uncertainty: 2%}, density: true}"
    result = run_config(BASE_CONFIG + postprocessing)
    assert_allclose(result.values, unfold_in_python().values / 50 / np.diff(EDGES))
    assert_allclose(np.sqrt(np.diag(result.uncertainties["luminosity"])), 0.02 * result.values)


def test_normalize_matches_python_interface(run_config):
    result = run_config(BASE_CONFIG + "result: {normalize: yes}")
    assert_results_close(result, unfold_in_python().normalized())


def build_categorized_histogram(contents_by_categories, *axis_names):
    histogram = hist.Hist(
        hist.axis.StrCategory(["signal", "qcd", "2018"], name="dataset"),
        hist.axis.StrCategory(["nominal", "jesUp", "jesDown"], name="systematic"),
        *(hist.axis.Variable(EDGES, name=name) for name in axis_names),
    )
    for (dataset, systematic), contents in contents_by_categories.items():
        histogram[dataset, systematic, ...] = contents
    return histogram


def test_category_axes_select_datasets_and_variations(run_config):
    factors = {"nominal": 1, "jesUp": 1.03, "jesDown": 0.98}
    migrations = {("signal", name): MIGRATION * factor for name, factor in factors.items()}
    backgrounds = {("qcd", name): BACKGROUND * factor for name, factor in factors.items()}
    histograms = {
        "matrix": build_categorized_histogram(migrations, "reco", "gen"),
        "gen": build_categorized_histogram({("signal", name): TRUTH for name in factors}, "gen"),
        "reco": build_categorized_histogram(backgrounds | {("2018", "nominal"): DATA}, "reco"),
    }
    Path("h.json").write_text(json.dumps(histograms, default=uhi.io.json.default))
    config = """
response: {migration: h.json:matrix, truth: h.json:gen, select: {dataset: signal}, variations: systematic}
data: {histogram: h.json:reco, select: {dataset: 2018, systematic: nominal}}
background: {qcd: {histogram: h.json:reco, select: {dataset: qcd}, variations: systematic}}
method: {ibu: {bias_uncertainty: false}}
"""
    systematic = hu.Systematic(
        "jes", response=JES.response, background=(BACKGROUND * 1.03, BACKGROUND * 0.98)
    )
    response = hu.Response(MIGRATION, truth=TRUTH)
    unfolder = hu.Unfolder(
        response, "ibu", background=BACKGROUND, systematics=[systematic], bias_uncertainty=False
    )
    assert_results_close(run_config(config), unfolder.unfold(DATA))


def test_trees_with_masked_bins_and_variations_match_python_interface(run_config):
    rng = np.random.default_rng(0)
    x, y, weights = rng.random((3, 5000)) + np.array([[0], [0], [0.5]])
    reco_x = x + rng.normal(0, 0.05, x.size)
    branches = {"x": x, "y": y, "rx": reco_x, "w": weights}
    for index in range(2):
        with uproot.recreate(f"job{index}.root") as file:
            file["events"] = {name: column[index::2] for name, column in branches.items()}
    config = """
binning:
  x: {bins: 3, range: [0, 1], label: X}
  y: [0, 0.5, 1]
  mask: {x: [0, 0.3333333], y: [0, 0.5]}
response:
  files: job*.root:events
  measured: [rx, y]
  truth: [x, y]
  weight: w
  measured_cut: w < 1.4
  variations: {tilt: {weight: w * (1 + x)}}
data: {files: [job0.root], values: [rx, y], cut: w < 1.4}
systematics: {shift: {response: {measured: [rx + 0.01, y]}}}
method: ibu
"""
    edges = [np.linspace(0, 1, 4), [0, 0.5, 1]]
    binning = hu.Binning.of(edges).masked({0: (0, 1 / 3), 1: (0, 0.5)})
    selected_x = np.where(weights < 1.4, reco_x, np.nan)

    def fill_response(measured_x, weights):
        return hu.Response.empty(binning, binning).fill((measured_x, y), (x, y), weights)

    systematics = [
        hu.Systematic("tilt", response=fill_response(selected_x, weights * (1 + x))),
        hu.Systematic("shift", response=fill_response(selected_x + 0.01, weights)),
    ]
    unfolder = hu.Unfolder(fill_response(selected_x, weights), "ibu", systematics=systematics)
    expected = unfolder.unfold(np.histogram2d(selected_x[::2], y[::2], edges))

    result = run_config(config)

    assert_results_close(result, expected)
    assert (result.values.size, result.binning.axes[0].label) == (5, "X")


def test_study_adds_uncertainty_on_request(run_config):
    result = run_config(BASE_CONFIG + "studies: [non_closure: {uncertainty: true}]")
    assert "non_closure" in result.uncertainties


def test_untested_study_and_missing_second_simulation_are_reported(run_command):
    config = BASE_CONFIG.replace("ibu", "invert") + "studies: refolding\n"
    output = run_command("run", write_config(config))
    assert "not tested  refolding" in output
    assert "No second simulation" in output
    config += "systematics: {shower: {response: mc.root:shower/migration, group: model}}"
    assert "No second simulation" not in run_command("run", write_config(config))


def test_failed_study_exits_with_status_3_and_writes_outputs(run_command):
    with uproot.recreate("data.root") as file:
        file["data"] = build_histogram([9000, 10, 9000])
    # Another shape inside the bins could explain this dip, so the test must not allow for one.
    config = BASE_CONFIG.replace("ibu", "{ibu: {bias_uncertainty: false}}") + "studies: refolding"
    output = run_command("run", write_config(config), exit_status=3)
    assert "failed  refolding" in output
    assert hu.load("out.root").diagnostics["p_value"] < 1e-6


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_run_accepts_unusual_encodings_paths_and_scalars(run_command, encoding, newline):
    directory = Path("12:30 données [v2]")
    directory.mkdir()
    Path("mc.root").rename(directory / "my mc: é.root")
    config = """---
title: 2018
response:
    migration: "my mc: é.root:nominal/migration"   # comment
    truth: './my mc: é.root:/gen;1'
    fakes: "my mc: é.root: fakes"
    misses:
    flow: off
data: ../data.root:data
background: {qcd: "my mc: é.root:nominal/bkg"}
systematics:
    no: {scale: 1e-3}
method: IBU
options: {iterations: 010, fake_model: Share}
outputs: {result: out put.root}
"""
    (directory / "a.yml").write_text(config, encoding, newline=newline)

    run_command("run", directory / "a.yml")

    expected = unfold_in_python(hu.Systematic("no", scale=0.001), iterations=10)
    assert_results_close(hu.load(directory / "out put.root"), expected)


@pytest.mark.parametrize(
    ("substring", "replacement", "message"),
    [
        ("truth:", "truht:", "line 3, response.truht: Unknown key 'truht'. Did you mean 'truth'?"),
        ("migration:", "migraton:", "line 2, response.migraton: Unknown key 'migraton'. Did you mean 'migration'?"),
        ("background:", "backgrounds:", "line 6, backgrounds: Unknown key 'backgrounds'. Did you mean 'background'?"),
        ("qcd: mc", "qcd: nc", "line 7, background.qcd: There is no file 'nc.root'"),
        ("data: data.root:data", "", "line 1: The key 'data' is missing"),
        ("ibu", "ibo", "line 8, method: Unknown method 'ibo'. Did you mean 'ibu'?"),
        (" ibu", "\n  ibu:\n    iteration: 3", "line 10, method.ibu.iteration: Unknown option of ibu 'iteration'. Did you mean 'iterations'?"),
        ("ibu", "ibu\nstudies: [closur]", "line 9, studies: Unknown study 'closur'. Did you mean 'closure'?"),
        ("ibu", "ibu\nstudies: {closure: {levl: 1}}", "line 9, studies.closure.levl"),
        ("ibu", "ibu\nseed: 1.5", "line 9, seed: Input should be a valid integer"),
        ("ibu", "ibu\nsystematics: [a]", "line 9, systematics: Input should be a mapping"),
        ("ibu", "ibu\nsystematics: {a: {scale: 2 percent}}", "line 9, systematics.a.scale"),
        ("ibu", "ibu\nsystematics: {a: mc.root:x*}", "matches no variation"),
        ("ibu", "ibu\nmethod: invert", "line 9: duplicate key 'method'"),
        ("  truth", "\ttruth", "line 3: not valid YAML"),
        ("ibu", "&a [*a]", "recursive alias"),
        ("ibu", "!!python/object/apply:os.getcwd []", "line 8: quote a string that starts with !"),
        ("data.root:data", "{files: data.root, values: x, cut: ! bad}", "line 5: quote a string"),
        (BASE_CONFIG, "", "The key 'response' is missing"),
    ],
)  # fmt: skip
def test_invalid_config_prints_one_line_with_location(run_command, substring, replacement, message):
    config_file = write_config(BASE_CONFIG.replace(substring, replacement))
    output = run_command("run", config_file, exit_status=2)
    assert message in output
    assert output.count("\n") == 1
    assert not Path("out.root").exists()


def test_check_flag_writes_no_output(run_command):
    assert "is valid" in run_command("run", "--check", write_config(BASE_CONFIG))
    assert not Path("out.root").exists()


def test_output_cannot_overwrite_config_file(run_command):
    Path("a.yaml").write_text(BASE_CONFIG + "outputs: {result: out.root, csv: a.yaml}")
    assert "one of the inputs" in run_command("run", "a.yaml", exit_status=2)
    assert not Path("out.root").exists()


@pytest.mark.parametrize(
    ("file", "message"), [("mc.root", "not UTF-8 text"), ("b.yaml", "Cannot read b.yaml")]
)
def test_unreadable_config_file_is_rejected(run_command, file, message):
    assert message in run_command("run", file, exit_status=2)
