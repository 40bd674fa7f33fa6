"""Families of variations and the other options of systematics, from YAML and from flags."""

import json
from pathlib import Path

import awkward as ak
import hist
import numpy as np
import pytest
import uhi.io.json
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu
from hepunfold.cli.ranges import expand_ranges
from tests.cli.example_inputs import BACKGROUND, DATA, MIGRATION, TRUTH, build_histogram

FACTORS = 1 + 0.02 * np.random.default_rng(0).normal(size=(12, 3))
EDGES = [0, 1, 2, 4]
STORED_YAML = """
response: {migration: family.root:nominal, truth: family.root:gen}
data: family.root:data
background: family.root:bkg
method: invert
outputs: result.root
systematics:
"""
TREE_YAML = """
binning: [0, 1, 2, 4]
response: {files: events.root, measured: reco, truth: gen, weight: w, scale: 0.5%s}
data: {files: events.root, values: reco}
background: {files: events.root, values: gen, weight: w, scale: 0.1}
method: invert
outputs: result.root
systematics:
"""


@pytest.fixture
def family_file(tmp_path):
    with uproot.recreate(tmp_path / "family.root") as file:
        nominal = {"nominal": MIGRATION, "gen": TRUTH, "data": DATA, "bkg": BACKGROUND}
        for key, contents in nominal.items():
            file[key] = build_histogram(contents)
        for index, factors in enumerate(FACTORS):
            file[f"pdf_{index}"] = build_histogram(MIGRATION * factors)
            file[f"bkg_{index}"] = build_histogram(BACKGROUND * factors)


@pytest.fixture
def events(tmp_path):
    rng = np.random.default_rng(0)
    gen = rng.uniform(0, 4, 2000)
    columns = {"gen": gen, "reco": rng.normal(gen, 0.3), "w": rng.uniform(0.5, 1.5, gen.size)}
    weights = 1 + 0.03 * np.outer(columns["reco"], rng.normal(size=12))
    with uproot.recreate(tmp_path / "events.root") as file:
        file["Events"] = columns | {"pdf": ak.from_regular(weights)}
    return columns | {"pdf": weights}


def run_yaml(run_command, text, *arguments, **options):
    Path("analysis.yaml").write_text(text)
    return run_command("run", "analysis.yaml", *arguments, **options)


def compute_expected_cov(build_systematic):
    systematic = build_systematic(
        "pdf", MIGRATION * FACTORS[:, None], background=BACKGROUND * FACTORS
    )
    response = hu.Response(MIGRATION, truth=TRUTH)
    unfolder = hu.Unfolder(response, "invert", background=BACKGROUND, systematics=[systematic])
    return unfolder.unfold(DATA).uncertainties["pdf"]


@pytest.mark.usefixtures("family_file")
@pytest.mark.parametrize("combine", ["envelope", "replicas"])
@pytest.mark.parametrize(
    "inputs",
    [
        "response: 'family.root:pdf_*', background: 'family.root:bkg_*'",
        "response: 'family.root:pdf_{0..11}', background: 'family.root:bkg_{0..11}'",
        f"response: {[f'family.root:pdf_{index}' for index in range(12)]}, "
        f"background: {[f'family.root:bkg_{index}' for index in range(12)]}",
    ],
    ids=["wildcard", "range", "list"],
)
def test_stored_family_matches_python(run_command, inputs, combine):
    run_yaml(run_command, f"{STORED_YAML}  pdf: {{combine: {combine}, {inputs}}}")
    expected = compute_expected_cov(getattr(hu.Systematic, f"from_{combine}"))
    assert_allclose(hu.load("result.root").uncertainties["pdf"], expected)


@pytest.mark.usefixtures("family_file")
def test_numbered_matches_require_combine(run_command):
    text = f"{STORED_YAML}  pdf: {{response: 'family.root:pdf_*'%s}}"
    output = run_yaml(run_command, text % "", exit_status=2)
    assert "`combine: replicas` to the systematic 'pdf'" in " ".join(output.split())
    run_yaml(run_command, text % ", combine: quadrature")
    assert hu.load("result.root").group_of == {str(index): "pdf" for index in range(12)}


@pytest.mark.usefixtures("family_file")
def test_flags_set_options_of_systematics(run_command):
    run_command(
        *("unfold", "--response=family.root:nominal", "--truth=family.root:gen", "-o", "out.root"),
        *("--data=family.root:data", "--method=invert", "--prune-threshold=0.01"),
        *("--systematic=pdf=family.root:pdf_*", "--combine=pdf=replicas", "--smooth=pdf"),
        *("--systematic=lumi=10%,-5%", "--systematic=small=1e-5"),
    )
    result = hu.load("out.root")
    assert result.diagnostics["pruned"] == ["small"] and "pdf" in result.uncertainties
    expected = np.mean((1 / np.array([1.1, 0.95]) - 1) ** 2) * result.values**2
    assert_allclose(np.diag(result.uncertainties["lumi"]), expected)


@pytest.mark.parametrize("is_variations_key", [False, True])
def test_weight_column_gives_sample_covariance(run_command, events, is_variations_key):
    variation = "{weight: 'w * pdf[{0..11}]'}"
    text = (
        TREE_YAML % ""
        + f"  pdf: {{combine: replicas, response: {variation}, background: {variation}}}"
    )
    if is_variations_key:
        text = TREE_YAML % f", variations: {{pdf: {variation}}}"
        text += (
            f"  pdf: {{combine: replicas}}\n  other: {{combine: replicas, background: {variation}}}"
        )
    run_yaml(run_command, text, "--check")
    run_yaml(run_command, text)

    def unfold_replica(factors):
        weights = events["w"] * factors
        response = hu.Response.empty(EDGES, EDGES).fill(events["reco"], events["gen"], weights)
        background_weights = events["w"] if is_variations_key else weights
        background = 0.1 * np.histogram(events["gen"], EDGES, weights=background_weights)[0]
        unfolder = hu.Unfolder(response, "invert", background=background, response_errors=None)
        return unfolder.unfold(np.histogram(events["reco"], EDGES)[0]).values

    expected = np.cov(list(map(unfold_replica, events["pdf"].T)), rowvar=False)
    assert_allclose(hu.load("result.root").uncertainties["pdf"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("value", "message"),
    [("a{3..1}", "must have 1 to"), (["a{1..3}", "b{1,2}"], "same length"), ("{a,a}", "twice")],
)
def test_invalid_range_raises(value, message):
    with pytest.raises(hu.InputError, match=message):
        expand_ranges(value)


@pytest.mark.usefixtures("family_file")
def test_top_level_entry_combines_category_axes_of_channels(run_command):
    labels = ["nominal", *(f"pdf{index}" for index in range(len(FACTORS)))]
    factors = np.vstack([np.ones(3), FACTORS])
    contents = {"migration": MIGRATION * factors[:, None], "background": BACKGROUND * factors}
    histograms = {}
    for key, values in contents.items():
        axes = [hist.axis.Variable(EDGES) for _ in values.shape[1:]]
        histograms[key] = hist.Hist(hist.axis.StrCategory(labels, name="variation"), *axes)
        histograms[key][...] = values
    Path("axes.json").write_text(json.dumps(histograms, default=uhi.io.json.default))
    text = """
channels:
  ee: &channel
    response: {migration: axes.json:migration, truth: family.root:gen, variations: variation}
    background: {histogram: axes.json:background, variations: variation}
    data: family.root:data
  mumu: *channel
method: invert
outputs: result.root
"""
    assert "numbered family" in " ".join(run_yaml(run_command, text, exit_status=2).split())
    run_yaml(run_command, text + "systematics: {pdf: {combine: replicas}}")
    expected = compute_expected_cov(hu.Systematic.from_replicas)
    assert_allclose(hu.load("result.root").uncertainties["pdf"], expected, rtol=0.01)
